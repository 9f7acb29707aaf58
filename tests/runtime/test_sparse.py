"""The NumPy product of `SparseRows` with a dense matrix."""

import numpy as np
import pytest

from runtime.sparse import SparseRows


@pytest.mark.parametrize("row_lengths", [[1, 1, 1], [4, 4, 4], [0, 1, 9, 1, 7], [0, 0]])
def test_product_equals_dense_product(row_lengths):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(len(row_lengths), 10)).astype(np.float32)
    x = rng.permuted(x * (np.arange(10) < np.array(row_lengths)[:, None]), axis=1)
    weight = rng.normal(size=(10, 6)).astype(np.float32)
    product = SparseRows.from_dense(x) @ weight
    assert product.dtype == np.float32
    np.testing.assert_allclose(product, x @ weight, atol=1e-5)
