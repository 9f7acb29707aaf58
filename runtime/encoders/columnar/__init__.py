"""A vectorized `Preprocessor.transform` for Arrow columns. Importing it requires pyarrow.

Typed values are converted without parsing. Other cells go through the encoder's parser, once for
each distinct cell or each distinct piece of a cell, such as a word.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...sparse import MixedRows
from ..base import Encoder
from ..category import CategoryEncoder
from ..preprocessor import Preprocessor
from .arrays import convert_series, decode_arrow_array, is_text_dictionary
from .terms import TermMerger, build_sparse_features, merge_terms

__all__ = ["convert_series", "decode_arrow_array", "merge_terms", "transform"]

# glibc returns freed memory to the system, so every chunk's arrays would fault their pages in anew,
# which doubles the time of `transform`. Freeing one block of under 32 MiB raises its thresholds to
# that size: see M_MMAP_THRESHOLD in mallopt(3).
np.empty(31 * 2**20, np.uint8)


def transform(
    preprocessor: Preprocessor,
    cells: Sequence[Any],
    history: np.ndarray | None = None,
    term_merger: TermMerger = merge_terms,
) -> np.ndarray | MixedRows:
    """Return the features of `Preprocessor.transform`, or raise its errors.

    Args:
        preprocessor: The fitted encoders.
        cells: An Arrow array or a list for each of `preprocessor.column_names`.
        history: As for `Preprocessor.transform`.
        term_merger: An implementation of `merge_terms`.
    """
    row_count = len(cells[0] if history is None else history)
    encoders = preprocessor.encoders
    dense_end = preprocessor.dense_encoder_count
    columns = [
        _decode_column(encoder, cells[index])
        for encoder, index in zip(encoders, preprocessor.column_indices, strict=True)
    ]
    parsed_columns = [
        encoders[i].parse_column(columns[i], preprocessor.parsers[i]) for i in range(dense_end)
    ]
    dense_features = preprocessor.build_dense_features(parsed_columns, row_count, history)
    if dense_end == len(encoders):
        return dense_features
    term_columns = dict(enumerate(columns[dense_end:], dense_end))
    sparse_features = build_sparse_features(preprocessor, term_columns, row_count, term_merger)
    return MixedRows(dense_features, sparse_features)


def _decode_column(encoder: Encoder, column: Any) -> Any:
    """Return `column` decoded, unless it is a list or a dictionary that saves `encoder` time."""
    if isinstance(column, list) or (
        type(encoder) is CategoryEncoder and is_text_dictionary(column)
    ):
        return column
    return decode_arrow_array(column)
