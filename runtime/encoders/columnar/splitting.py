"""The implementations of `TermEncoder.split_column`, for text and for lists of tokens."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ... import limits
from .. import placeholders
from .arrays import is_list, is_text


def _clear_missing_values(column: pa.Array, missing_values: list[str]) -> pa.Array:
    """Return the text `column` with null for each cell that is one of `missing_values`."""
    if not missing_values:
        return column
    is_short = pc.less_equal(pc.binary_length(column), placeholders.MAX_LENGTH)
    short_cells = column.filter(is_short)
    keys = pc.utf8_lower(pc.utf8_trim_whitespace(short_cells))
    markers = short_cells.filter(pc.is_in(keys, pa.array(filter(None, missing_values), keys.type)))
    return pc.if_else(pc.is_in(column, markers), None, column) if len(markers) else column


def _has_any_suffix(column: pa.Array, suffixes: tuple[str, ...]) -> bool:
    """Return whether some cell of the text `column` ends with one of `suffixes`."""
    return any(pc.any(pc.ends_with(column, suffix)).as_py() for suffix in suffixes)


def _is_splittable_text(column: Any) -> bool:
    """Return whether `column` is text, with no cell longer than `limits.MAX_TEXT_LENGTH` bytes."""
    return (
        is_text(column)
        and (pc.max(pc.binary_length(column)).as_py() or 0) <= limits.MAX_TEXT_LENGTH
    )


def split_words(column: Any, missing_values: list[str]) -> pa.Array | None:
    """Split each cell on whitespace. A cell in `missing_values` has no items."""
    if not _is_splittable_text(column):
        return None
    column = _clear_missing_values(column, missing_values)
    if _has_any_suffix(pc.utf8_rtrim_whitespace(column), (".0", ",0")):
        return None  # the cell parser normalizes "3.0" to "3"
    return pc.ascii_split_whitespace(column)


def split_tokens(column: Any, missing_values: list[str], separators: str) -> pa.Array | None:
    """Split each cell on the only one of `separators` in `column`, unless cells are lists."""
    if not _is_splittable_text(column):
        return column if is_list(column) else None
    column = pc.utf8_trim_whitespace(_clear_missing_values(column, missing_values))
    used_separators = [
        separator
        for separator in separators
        if pc.any(pc.match_substring(column, separator)).as_py()
    ]
    if len(used_separators) > 1 or _has_any_suffix(column, ("]", "}", ")")):
        return None
    return pc.split_pattern(column, (used_separators or separators)[0])
