"""The vectorized parsers of formatted numbers and timestamps agree with the cell parsers."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime import limits
from runtime.encoders import columnar
from runtime.encoders.category import CategoryEncoder
from runtime.encoders.cells import parse_cells
from runtime.encoders.columnar import terms
from runtime.encoders.date import DateEncoder
from runtime.encoders.number import NumberEncoder
from runtime.encoders.preprocessor import Preprocessor
from runtime.encoders.text import TextEncoder
from runtime.encoders.tokens import TokensEncoder
from runtime.errors import RowError


def build_cells_strategy(*fragment_choices):
    """Return a strategy for lists of cells that join one fragment from each list of choices."""
    cell = st.tuples(*map(st.sampled_from, fragment_choices)).map("".join)
    return st.lists(cell | st.sampled_from([None, "", "NA", "$ -"]), max_size=3)


NUMBER_CELLS = build_cells_strategy(
    ["", "", "$", "-", "-€", "(", " ", "USD "],
    ["0", "7", "012", "1,234", "9.876.543", "1 234", "１2", "12345678901234567", ""],
    ["", ".5", ",25", ".000", ",305", ".０7"],
    ["", "", "", "%", ")", "-", " zł", "e0", "e3", "e-2"],
)
TIMESTAMP_CELLS = build_cells_strategy(
    ["3/14/2024", "14.03.24", "01/02/2024", "2024-03-14", "14 Mar 2024", "1700000000", "NA"],
    [
        "",
        " 9:26",
        " 12:05:59 AM",
        "  23:59:01.25",
        " 7:00 pm +0230",
        " 0926",
        " 3PM EST",
        " ",
        " 25:00",
    ],
)


def assert_matches_cell_parser(encoder, cells):
    def get_result_or_error(parse):
        try:
            return parse()
        except RowError as error:
            return str(error)

    column = pa.array(["skipped", *cells], pa.string())[1:]  # a slice, for a nonzero offset
    parser = encoder.build_parser()
    expected = get_result_or_error(lambda: parse_cells("x", cells, parser))
    actual = get_result_or_error(lambda: encoder.parse_column(column, parser))
    if isinstance(expected, str):
        assert actual == expected
    else:
        np.testing.assert_allclose(actual, expected, rtol=1e-15)


@settings(max_examples=500)
@given(cells=NUMBER_CELLS, value_format=st.sampled_from(["", "point", "comma", "bare-comma"]))
def test_number_template_parser_matches_cell_parser(cells, value_format):
    assert_matches_cell_parser(NumberEncoder("x", value_format=value_format), cells)


@settings(max_examples=300)
@given(cells=TIMESTAMP_CELLS, value_format=st.sampled_from(["", "dmy", "mdy"]))
def test_date_and_time_parser_matches_cell_parser(cells, value_format):
    assert_matches_cell_parser(
        DateEncoder("x", value_format=value_format, has_time_of_day=True), cells
    )


@pytest.mark.parametrize(
    ("encoder", "cells"),
    [
        (NumberEncoder("x", value_format="point"), [f"${i / 7:,.2f}" for i in range(5000, 9000)]),
        (
            DateEncoder("x"),
            [
                f"3/{day}/2024 {hour}:{minute}"
                for day in (13, 14, 15)
                for hour in range(24)
                for minute in range(10, 15)
            ],
        ),
    ],
)
def test_parse_column_calls_cell_parser_for_few_cells(encoder, cells):
    parsed_cells = []
    parser = encoder.build_parser()
    actual = encoder.parse_column(
        pa.array(cells), lambda cell: parsed_cells.append(cell) or parser(cell)
    )
    np.testing.assert_allclose(actual, list(map(parser, cells)), rtol=1e-15)
    assert len(parsed_cells) < len(cells) / 2


class NegatingMixin:
    def build_parser(self, feature_offset=0):
        return lambda cell: -float(cell)


def test_parse_column_uses_an_overridden_parser_instead_of_the_inherited_fast_path():
    class NegatedEncoder(NegatingMixin, NumberEncoder):
        pass

    class RenamedEncoder(NumberEncoder):
        kind = "amount"

    encoder = NegatedEncoder("x")
    assert encoder.parse_column(pa.array([1, 2]), encoder.build_parser()).tolist() == [-1, -2]
    assert RenamedEncoder.parse_column is NumberEncoder.parse_column


def test_transform_uses_an_overridden_term_parser_instead_of_splitting():
    class WholeCellEncoder(TextEncoder):
        def build_parser(self, feature_offset=0):
            return self.build_value_lookup(feature_offset)

    preprocessor = Preprocessor([WholeCellEncoder("x", terms=["a", "b", "a b"])])
    features = columnar.transform(preprocessor, [pa.array(["a b", "b"])])
    assert features.sparse_features.indices.tolist() == [2, 1]


def test_transform_calls_a_custom_parse_column():
    class BatchEncoder(NumberEncoder):
        def parse_column(self, column, parser):
            return np.full(len(column), 3.0)

    features = columnar.transform(Preprocessor([BatchEncoder("x")]), [pa.array([1, 2])])
    assert features[:, 0].tolist() == [3, 3]


@pytest.mark.parametrize("backend", ["scipy", "numba"])
def test_merge_terms_counts_a_repeated_term_once(backend):
    if backend == "numba":
        pytest.importorskip("numba")
        from runtime.engines.compiled.term_kernels import merge_terms
    else:
        merge_terms = terms.merge_terms
    preprocessor = Preprocessor(
        [
            CategoryEncoder("group", terms=["x", "y"]),
            TokensEncoder("tags", terms=["a", "b"], separator="|"),
            TextEncoder("title", terms=["#<ab", "#abc", "ab", "abc"], subwords=True),
        ]
    )
    cells = [["x", None, "z", "y"], ["a|b|a", None, "", "b"], ["ab abc ab", "", None, "abcd ab"]]
    features = columnar.transform(preprocessor, list(map(pa.array, cells)), None, merge_terms)
    np.testing.assert_array_equal(features.toarray(), preprocessor.transform(cells).toarray())


def test_transform_of_a_dictionary_reports_only_invalid_cells_that_occur():
    preprocessor = Preprocessor([CategoryEncoder("x", terms=["", "a"])])
    dictionary = pa.array(["a" * (limits.MAX_TEXT_LENGTH + 1), "a", "b"])

    def transform(indices, dictionary):
        column = pa.DictionaryArray.from_arrays(pa.array(indices, pa.int8()), dictionary)
        return columnar.transform(preprocessor, [column]).toarray().tolist()

    expected = [[0, 1], [1, 0], [0, 0]]
    assert transform([0, None, 1], dictionary[1:]) == expected
    assert transform([1, None, 2], dictionary) == expected
    with pytest.raises(RowError) as error:
        transform([1, 2, 0], dictionary)
    assert error.value.row == 2
