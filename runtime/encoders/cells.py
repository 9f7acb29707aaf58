"""Convert a column to Python cells, and parse them with errors that name the row."""

from collections.abc import Callable, Sequence
from typing import Any

from ..errors import RowError

_MAX_CELL_REPR_LENGTH = 60  # characters of a cell that an error message quotes


def convert_to_list(series: Any) -> list[Any]:
    """Return a pandas, Polars or Arrow column as Python objects."""
    if not hasattr(series, "to_pylist"):
        return list(series.to_list())
    try:
        return list(series.to_pylist())
    except OverflowError:  # a date outside Python's range
        from .columnar.times import clip_times

        return list(clip_times(series).to_pylist())
    except ValueError:  # without pandas, Python has no type for nanoseconds
        type_name = str(getattr(series.type, "value_type", series.type)).partition("[")[0]
        if type_name not in ("timestamp", "duration", "time64"):
            raise
        return list(series.cast(f"{type_name}[us]", safe=False).to_pylist())  # zones become UTC


def parse_cells[T](column_name: str, cells: Sequence[Any], parser: Callable[[Any], T]) -> list[T]:
    """Return `parser(cell)` for each of `cells`.

    Raises:
        RowError: `parser` raised `ValueError`. The message has the row index, `column_name` and
            the cell, followed by the parser's message, such as "is not a number".
    """
    parsed_cells: list[T] = []
    try:
        parsed_cells.extend(map(parser, cells))  # on failure, it keeps the preceding results
    except ValueError as error:
        row = len(parsed_cells)
        cell = cells[row]
        # `repr` raises for an integer with thousands of digits.
        subject = "the cell" if isinstance(cell, int) else repr(cell)[:_MAX_CELL_REPR_LENGTH]
        raise RowError(row, f"column {column_name!r}: {subject} {error}", value=cell) from error
    return parsed_cells
