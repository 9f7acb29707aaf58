"""Convert data frame columns to Arrow arrays, and parse an array's distinct cells."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import RowError
from ..cells import convert_to_list, parse_cells
from .times import clip_times

Parser = Callable[[Any], Any]


def get_arrow_type(column: Any) -> pa.DataType:
    """Return the type of `column`, an Arrow array, or the null type if it is a Python list."""
    return pa.null() if isinstance(column, list) else column.type


def is_text(column: Any) -> bool:
    """Return whether `column`, an Arrow array or a Python list, is an Arrow string array."""
    return not isinstance(column, list) and column.type in (pa.string(), pa.large_string())


def is_text_dictionary(column: Any) -> bool:
    """Return whether `column` is a dictionary array with no more strings than rows."""
    return (
        isinstance(column, pa.DictionaryArray)
        and is_text(column.dictionary)
        and len(column.dictionary) <= len(column)
    )


def is_list(column: Any) -> bool:
    """Return whether `column` has Arrow's list or fixed-size list type."""
    data_type = get_arrow_type(column)
    return bool(pa.types.is_list(data_type) or pa.types.is_fixed_size_list(data_type))


def _get_decoded_type(data_type: pa.DataType) -> pa.DataType:
    """Return `data_type` without dictionary, view and large-list layouts, at any list depth."""
    if pa.types.is_dictionary(data_type):
        return _get_decoded_type(data_type.value_type)
    if pa.types.is_large_list(data_type) or pa.types.is_list(data_type):
        return pa.list_(_get_decoded_type(data_type.value_type))
    if pa.types.is_fixed_size_list(data_type):
        return pa.list_(_get_decoded_type(data_type.value_type), data_type.list_size)
    return {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}.get(data_type, data_type)


def decode_arrow_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return `column` as one array, without the encodings that `pyarrow.compute` does not support.

    Those are dictionary, run-end and view encodings. Dates are clipped by `clip_times`.
    """
    if isinstance(column, pa.ChunkedArray):
        chunks = list(map(decode_arrow_array, column.chunks)) or [pa.nulls(0)]
        return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)
    if pa.types.is_dictionary(column.type):
        return decode_arrow_array(column.dictionary).take(column.indices)
    if pa.types.is_run_end_encoded(column.type):
        return decode_arrow_array(pc.run_end_decode(column))
    decoded_type = _get_decoded_type(column.type)
    return clip_times(column) if decoded_type == column.type else column.cast(decoded_type)


def convert_series(series: Any) -> pa.Array | list[Any]:
    """Return a pandas, Polars or Arrow column in Arrow, or as a list if Arrow would alter it."""
    if isinstance(series, pa.Array | pa.ChunkedArray):
        return series
    try:
        if hasattr(series, "to_arrow") and str(series.dtype) != "Object":  # Polars
            return series.to_arrow()
        if hasattr(series, "iloc") and _can_convert_to_arrow(series):
            return pa.array(series, from_pandas=True)
    except (pa.ArrowException, UnicodeError, OverflowError):
        pass
    return list(series.to_list())


def _can_convert_to_arrow(series: Any) -> bool:
    """Return whether conversion to Arrow, if it succeeds, preserves a pandas `series`' values."""
    if series.dtype == object:  # Arrow rejects a mix of text and numbers, but would round numbers
        return len(series) > 0 and isinstance(series.iloc[0], str)
    value_type = getattr(series.dtype, "categories", series).dtype
    return not value_type.name.startswith(("interval", "period"))  # in Arrow they lose their text


def _find_distinct_cells(column: Any) -> tuple[list[Any], np.ndarray]:
    """Return (cells, cell_indices), so that row r of `column` is `cells[cell_indices[r]]`."""
    if isinstance(column, list):
        return column, np.arange(len(column))
    if is_text_dictionary(column):
        cells = column.dictionary.to_pylist()
        if not column.null_count:
            return cells, column.indices.to_numpy()
        return [*cells, None], column.indices.cast(pa.int32()).fill_null(len(cells)).to_numpy()
    try:
        encoded = column.dictionary_encode(null_encoding="encode")
        return convert_to_list(encoded.dictionary), encoded.indices.to_numpy()
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        return convert_to_list(column), np.arange(len(column))


def parse_distinct_cells(
    column_name: str, column: Any, parser: Parser
) -> tuple[list[Any], np.ndarray]:
    """Call `parser` once for each distinct cell of `column`.

    A Python list, or an array that Arrow cannot dictionary-encode, is parsed cell by cell.

    Returns:
        The parser's results, and each row's index into them, shape (row_count,).

    Raises:
        RowError: A cell is invalid. The error has the first row with that cell.
    """
    cells, cell_indices = _find_distinct_cells(column)
    try:
        return parse_cells(column_name, cells, parser), cell_indices
    except RowError as error:
        if is_text_dictionary(column):  # the invalid cell may be in no row, or not the first one
            return parse_distinct_cells(column_name, decode_arrow_array(column), parser)
        row = int(np.argmax(cell_indices == error.row))
        raise RowError(row, error.reason, value=error.value) from error.__cause__


def parse_to_float64(column_name: str, column: Any, parser: Parser) -> np.ndarray:
    """Return `parser(cell)` for each row, calling it once for each distinct cell."""
    parsed_cells, cell_indices = parse_distinct_cells(column_name, column, parser)
    return np.array(parsed_cells, np.float64).take(cell_indices, 0)
