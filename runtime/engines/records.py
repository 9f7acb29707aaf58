"""Encode records or a data frame block by block, in parallel for a large frame."""

import sys
from collections.abc import Callable, Collection, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from ..encoders.preprocessor import Preprocessor
from ..encoders.record_columns import select_series
from ..errors import InputError, RowError
from . import threads

_MIN_COLUMNAR_ROW_COUNT = 64  # for fewer rows, Arrow's call overhead exceeds the saving
_MAX_RECORD_BLOCK_ROW_COUNT = 4096  # of a block that is encoded without Arrow


def convert_large_frame(
    records: Any, column_names: list[str], optional_names: Collection[str]
) -> list[Any] | None:
    """Return `column_names` as `convert_series` does, or None to parse `records` without Arrow.

    An absent one of `optional_names` has None in every cell. Raises `InputError` for any other.
    """
    is_large = len(records) >= _MIN_COLUMNAR_ROW_COUNT and not isinstance(records, list | tuple)
    if not (is_large and find_spec("pyarrow")):
        return None
    from ..encoders import columnar

    return [
        [None] * len(records) if series is None else columnar.convert_series(series)
        for series in select_series(records, column_names, optional_names)
    ]


def encode_columns(
    preprocessor: Preprocessor, columns: Sequence[Any], history: np.ndarray | None
) -> Any:
    """Return `columnar.transform`, with a compiled kernel if an engine has loaded Numba."""
    from ..encoders import columnar

    compiled_engine = sys.modules.get(f"{__package__}.compiled.engine")
    term_merger = getattr(compiled_engine, "merge_terms", columnar.merge_terms)
    return columnar.transform(preprocessor, columns, history, term_merger)


def map_record_blocks[T](
    preprocessor: Preprocessor | None,
    feature_count: int,
    records: Any,
    process_block: Callable[[Any], T],
    history: np.ndarray | None = None,
) -> list[T]:
    """Encode `records` in blocks of rows, and return the result of `process_block` for each.

    Args:
        preprocessor: The model's preprocessor.
        feature_count: The model's input width, for the error if `preprocessor` is None.
        records: A list or tuple of dicts, or a data frame. If empty, there is one empty block.
        process_block: Takes one block's features. It may run on several threads at once.
        history: The history features of `records`, if the model has any.

    Raises:
        InputError: `preprocessor` is None, or a column is missing.
        RowError: A row is invalid. Its index is relative to `records`.
    """
    if preprocessor is None:
        raise InputError(
            f"this model was trained on arrays: expected rows of {feature_count} numbers, "
            "got records"
        )
    if type(records) is list and len(records) == 1 and type(records[0]) is dict:
        return [process_block(preprocessor.transform_record(records[0], history))]
    row_count = len(records)
    block_row_count = preprocessor.chunk_row_count
    arrow_columns = convert_large_frame(
        records, preprocessor.column_names, preprocessor.optional_columns
    )
    if arrow_columns is None:
        block_row_count = min(block_row_count, _MAX_RECORD_BLOCK_ROW_COUNT)

    def run_block(start: int) -> T:
        rows = slice(start, start + block_row_count)
        block_history = None if history is None else history[rows]
        try:
            if arrow_columns is not None:
                block_columns = [column[rows] for column in arrow_columns]
                return process_block(encode_columns(preprocessor, block_columns, block_history))
            block_records = getattr(records, "iloc", records)[rows]
            cells = preprocessor.cells(block_records)
            return process_block(preprocessor.transform(cells, block_history))
        except RowError as error:
            raise error.add_row_offset(start) from None

    starts = range(0, max(row_count, 1), block_row_count)
    if arrow_columns and row_count > block_row_count:
        return list(threads.map_parallel(run_block, starts))
    return list(map(run_block, starts))
