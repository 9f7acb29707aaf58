"""`columnar.terms.merge_terms` as a Numba kernel, which is several times faster than SciPy."""

import numpy as np
from numba import int32, int64

from .jit import compile_kernel, make_readonly_array_type

Array = np.ndarray


@compile_kernel(
    (
        make_readonly_array_type(int64, 2),  # row_offsets
        make_readonly_array_type(int32),  # item_indices
        make_readonly_array_type(int64),  # item_offsets
        make_readonly_array_type(int32),  # feature_indices
        int64,  # feature_count
    )
)
def merge_terms(
    row_offsets: Array,
    item_indices: Array,
    item_offsets: Array,
    feature_indices: Array,
    feature_count: int,
) -> tuple[Array, Array]:
    """See `columnar.terms.merge_terms`. Unsigned indices spare Numba's test for negative ones."""
    row_count = row_offsets.shape[1] - 1
    term_count = 0
    for item in item_indices:
        term_count += item_offsets[item + 1] - item_offsets[item]
    indices = np.empty(min(term_count, row_count * feature_count + 1), np.int32)
    indptr = np.zeros(row_count + 1, np.int32)
    end_row_by_feature = np.zeros(feature_count, np.int32)  # 1 + the last row with that feature
    end = np.uint64(0)
    for row in range(row_count):
        for column in range(len(row_offsets)):
            for i in range(row_offsets[column, row], row_offsets[column, row + 1]):
                item = np.uint32(item_indices[np.uint64(i)])
                for k in range(item_offsets[item], item_offsets[item + 1]):
                    feature = np.uint32(feature_indices[np.uint64(k)])
                    indices[end] = feature
                    # Branchless: the next feature overwrites a repeated one.
                    end += np.uint64(end_row_by_feature[feature] <= row)
                    end_row_by_feature[feature] = row + 1
        indptr[row + 1] = end
    return indices[:end], indptr
