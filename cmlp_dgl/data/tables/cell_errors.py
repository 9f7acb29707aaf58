"""Add the table's name, the data row and advice to the error of an unparsable cell."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from runtime import InputError
from runtime.encoders.values import AmbiguousDateError, AmbiguousNumberError, FormatMismatchError
from runtime.errors import Argument, RowError


def _make_kind_argument(kind: str) -> Argument:
    return Argument("columns", {"NAME": kind})


_DEFAULT_ADVICE: list[str | Argument] = [
    "Correct or empty that cell, or set the column's kind with ",
    _make_kind_argument("KIND"),
]
_ADVICE_BY_ERROR_TYPE: dict[type, list[str | Argument]] = {
    FormatMismatchError: [
        "Correct that cell. If the entire column has that format, set it, as in ",
        _make_kind_argument("date-dmy"),
        " or ",
        _make_kind_argument("number-comma"),
    ],
    AmbiguousDateError: [
        "Set the date order with ",
        _make_kind_argument("date-dmy"),
        ", ",
        _make_kind_argument("date-mdy"),
        " or ",
        _make_kind_argument("date-ymd"),
    ],
    AmbiguousNumberError: [
        "Set the decimal mark with ",
        _make_kind_argument("number-point"),
        " or ",
        _make_kind_argument("number-comma"),
    ],
}


def get_advice_segments(error: RowError) -> list[str | Argument]:
    """Return message segments that say how to fix the cause of `error`; empty if none apply."""
    cause: BaseException | None = error
    while isinstance(cause, RowError):
        cause = cause.__cause__
    return list(_ADVICE_BY_ERROR_TYPE.get(type(cause), ()))


@contextmanager
def locate_row_errors(
    table_name: str, row_indices: Sequence[int] | np.ndarray, advice: Sequence[str | Argument] = ()
) -> Iterator[None]:
    """Re-raise a `RowError` as an `InputError` that names the table's data row, with advice.

    Args:
        table_name: The table's name in messages.
        row_indices: The index in the table of each row that the `with` block processes.
        advice: Replaces the advice about column kinds, for a column that has none.
    """
    try:
        yield
    except RowError as error:
        row = int(row_indices[error.row])
        raise InputError(
            f"{table_name}, data row {row + 1}: {error.reason}. ",
            *(advice or get_advice_segments(error) or _DEFAULT_ADVICE),
            value=error.value,
            row=row,
        ) from None
