"""Take a deterministic, evenly spread sample of a matrix's rows."""

from typing import Any

import numpy as np

from ..sparse import MixedRows, SparseRows

_GOLDEN_RATIO = (1 + 5**0.5) / 2


def sample_rows(x: Any, max_row_count: int) -> Any:
    """Return at most `max_row_count` rows of an array, `MixedRows` or a CSR matrix, in order.

    The sample has one row of each stride. Its offset within the stride is irregular, because a
    constant offset would miss every other row of data with a periodic order.
    """
    if (row_count := x.shape[0]) <= max_row_count:
        return x
    starts = np.arange(max_row_count + 1) * row_count // max_row_count
    offsets = np.arange(max_row_count) * _GOLDEN_RATIO % 1 * np.diff(starts)
    return _select_rows(x, starts[:-1] + offsets.astype(int))


def _select_rows(x: Any, row_indices: np.ndarray) -> Any:
    """Return `x[row_indices]` for an array, `MixedRows` or a CSR matrix."""
    if isinstance(x, np.ndarray):
        return x[row_indices]
    if isinstance(x, MixedRows):
        sparse_features = _select_rows(x.sparse_features, row_indices)
        return MixedRows(x.dense_features[row_indices], sparse_features)
    lengths = x.indptr[row_indices + 1] - x.indptr[row_indices]
    indptr = np.append(0, lengths.cumsum())
    positions = np.arange(indptr[-1]) + (x.indptr[row_indices] - indptr[:-1]).repeat(lengths)
    shape = (len(row_indices), x.shape[1])
    return SparseRows(x.data[positions], x.indices[positions], indptr, shape)
