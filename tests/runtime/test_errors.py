import pickle

from runtime.errors import Argument, InputError, RowError


def test_str_renders_arguments_for_python_callers():
    error = InputError("set ", Argument("val_share", 0.3), " or ", Argument("label"))
    assert str(error) == "set val_share=0.3 or label"


def test_nested_error_keeps_its_arguments_and_fields():
    inner_error = InputError("bad ", Argument("hops"), parameter="hops", value=0, row=2)
    error = InputError("file.csv: ", inner_error, row=7)
    assert (error.parameter, error.value, error.row) == ("hops", 0, 7)
    assert error.render_message(lambda argument: argument.parameter.upper()) == "file.csv: bad HOPS"


def test_add_row_offset_moves_the_row_in_field_and_message():
    error = RowError(2, "expected a number", value="x").add_row_offset(10)
    assert (error.row, error.value, str(error)) == (12, "x", "row 12: expected a number")


def test_pickle_round_trip_keeps_message_and_fields():
    for error in (RowError(2, "bad", value=1), InputError("set ", Argument("id"), parameter="id")):
        restored_error = pickle.loads(pickle.dumps(error))
        assert type(restored_error) is type(error)
        assert (str(restored_error), vars(restored_error)) == (str(error), vars(error))
