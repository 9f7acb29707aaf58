"""Conversions and checks on Arrow columns of any type."""

import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runtime import InputError, limits
from runtime.encoders import columnar, values
from runtime.encoders.columnar.arrays import is_text

type ArrowColumn = pa.Array | pa.ChunkedArray
type ColumnBatch = list[pa.Array]  # consecutive rows of a table, as one array for each column


def decode_column(column: pa.Array) -> pa.Array:
    """Convert `column` to a type that `pyarrow.compute` supports.

    Extension types, such as UUID, become text.
    """
    if isinstance(column.type, pa.BaseExtensionType):
        texts = [None if cell is None else _format_cell(cell) for cell in column.to_pylist()]
        return pa.array(texts, pa.string())
    return columnar.decode_arrow_array(column)


def get_decoded_type(data_type: pa.DataType) -> pa.DataType:
    """Return the type that `decode_column` gives a column of `data_type`."""
    return decode_column(pa.nulls(0, data_type)).type


def _format_cell(cell: Any) -> str:
    """Return a Python value as text; a list becomes JSON."""
    if isinstance(cell, np.ndarray):
        cell = cell.tolist()
    if values.is_period(cell):  # Parquet stores a pandas Period as its ordinal
        cell = cell.ordinal
    return json.dumps(cell, default=str) if isinstance(cell, list | tuple) else values.to_text(cell)


def combine_chunks(column: ArrowColumn) -> pa.Array:
    """Return `column` as one contiguous array."""
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def to_array(cells: Any) -> pa.Array:
    """Convert Python values or an Arrow column to one decoded array.

    Values of mixed types become text, which the encoders parse to the same features.
    """
    try:
        is_arrow = isinstance(cells, pa.Array | pa.ChunkedArray)
        column = cells if is_arrow else pa.array(cells, from_pandas=True)
    except (pa.ArrowException, OverflowError, UnicodeError):
        column = pa.array([_format_cell(cell) for cell in cells], pa.string())
    return decode_column(combine_chunks(column))


def concatenate_chunks(chunks: list[pa.Array]) -> pa.ChunkedArray:
    """Return `chunks` as one column, which is text unless they have one non-null type."""
    data_types = {chunk.type for chunk in chunks} - {pa.null()}
    if len(data_types) > 1:
        return pa.chunked_array([to_text(chunk) for chunk in chunks])
    data_type = data_types.pop() if data_types else pa.string()
    return pa.chunked_array([chunk.cast(data_type) for chunk in chunks], data_type)


def to_text(column: ArrowColumn) -> ArrowColumn:
    """Convert `column` to text without surrounding whitespace. A missing value becomes ""."""
    if is_text(column) or pa.types.is_integer(column.type) or pa.types.is_boolean(column.type):
        return pc.utf8_trim_whitespace(column.cast(pa.string())).fill_null("")
    return pa.array([_format_cell(cell) for cell in column.to_pylist()], pa.string())


def to_chunked_text(column: ArrowColumn) -> pa.ChunkedArray:
    """Apply `to_text` to one chunk at a time, keeping the result chunked."""
    return concatenate_chunks(list(map(to_text, column.chunks)))


def factorize_text(column: ArrowColumn) -> tuple[list[str], np.ndarray]:
    """Return the distinct values of `to_text(column)`, and each row's index among them."""
    texts = to_text(column)
    distinct_texts = pc.unique(texts)
    return distinct_texts.to_pylist(), pc.index_in(texts, distinct_texts).to_numpy()


def check_cell_lengths(location: str, column: ArrowColumn) -> None:
    """Raise `InputError` if a cell of `column` exceeds `limits.MAX_TEXT_LENGTH` characters.

    Call it for a column that no encoder reads, such as the labels. `location` names the column.
    """
    max_length = pc.max(pc.utf8_length(column)).as_py() if is_text(column) else 0
    if (max_length or 0) > limits.MAX_TEXT_LENGTH:
        raise InputError(
            f"{location} has a cell of over {limits.MAX_TEXT_LENGTH:,} characters, which is the "
            f"limit: got {max_length:,}"
        )


def mark_blank_cells(column: pa.Array) -> pa.Array:
    """Return a boolean array that is true where a cell is null, NaN or only whitespace."""
    if not is_text(column):
        return column.is_null(nan_is_null=True)
    return pc.or_(pc.equal(column, ""), pc.utf8_is_space(column)).fill_null(True)


def has_unique_rows(table: pa.Table) -> bool:
    """Return whether no two rows of `table` are equal in all its columns."""
    return len(table.group_by(table.column_names).aggregate([])) == len(table)


def has_line_break(column: pa.Array) -> bool:
    """Return whether the data buffer of the string array `column` contains CR or LF."""
    data_buffer = column.buffers()[2]
    content = b"" if data_buffer is None else data_buffer.to_pybytes()
    return b"\n" in content or b"\r" in content
