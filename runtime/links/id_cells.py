"""Extract the ids from a record's cell, or from one row's item of the argument `links`."""

from collections.abc import Sequence
from typing import Any

from ..encoders import values
from ..errors import RowError

_COLLECTION_TYPES = (list, tuple, set, frozenset)


def parse_cell_ids(cell: Any) -> Sequence[Any]:
    """Return the ids in a cell, which holds a collection of ids, one id or a missing value."""
    if type(cell) not in (str, int):
        if isinstance(cell, _COLLECTION_TYPES):
            return list(cell)
        if getattr(cell, "ndim", 0):
            return list(cell.tolist())
        if hasattr(cell, "to_list"):  # a cell of a Polars column of lists
            return cell.to_list()
        if values.is_inexact_integer(cell) or values.is_period(cell) or type(cell) is bytes:
            return (cell,)  # not converted to text: `TextIdIndex` needs its type
    text = values.to_text(cell)
    return () if text.lower() in values.MISSING_MARKERS else (text,)


def is_id_list(cell: Any) -> bool:
    """Return whether `cell` is a list written as text, as a CSV file holds one."""
    return isinstance(cell, str) and cell.startswith("[") and cell.endswith("]")


def split_id_list(cell: str) -> list[str]:
    """Return the ids in a `cell` for which `is_id_list` holds, skipping nested lists."""
    return [text for text in map(values.to_text, values.split_list(cell)) if not is_id_list(text)]


def parse_row_ids(row_index: int, row_links: Any) -> Sequence[Any]:
    """Return the ids in a collection or array, or none for None and NaN. Else raise RowError."""
    if row_links is None or (isinstance(row_links, float) and row_links != row_links):
        return ()
    is_collection = isinstance(row_links, _COLLECTION_TYPES)
    if is_collection or len(getattr(row_links, "shape", ())):
        return parse_cell_ids(row_links)
    reason = f"its links must be a list of ids, got {type(row_links).__name__}"
    raise RowError(row_index, reason, value=row_links)
