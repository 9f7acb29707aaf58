"""Sparse input is validated before any engine reads it."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch

from runtime import InputError, Predictor
from tests.support import make_random_model

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
FEATURE_COUNT = 600


@pytest.fixture(scope="module", params=["numpy", "numba"])
def predictor(request):
    return Predictor(make_random_model(FEATURE_COUNT, shift=0), "cpu", backend=request.param)


def make_sparse_matrix(row_count=20, dtype="f"):
    return (9 * sp.random(row_count, FEATURE_COUNT, 0.02, "csr", random_state=0)).astype(dtype)


@pytest.mark.parametrize("row_count", [1, 20])
@pytest.mark.parametrize("layout", ["csr", "csc", "bsr"])
@pytest.mark.parametrize(
    ("array_name", "index", "value"),
    [
        ("indices", 3, FEATURE_COUNT),
        ("indices", 3, -1),
        ("indices", 3, 2**32 + 1),
        ("indptr", 0, 1),
        ("indptr", 1, 10**9),
        ("indptr", 1, -1),
        ("indptr", -1, -1),
    ],
)
def test_predict_rejects_invalid_index(predictor, row_count, layout, array_name, index, value):
    x = make_sparse_matrix(row_count).asformat(layout)
    if value >= 2**31:
        x.indices = x.indices.astype(np.int64)
    getattr(x, array_name)[index] = value
    with pytest.raises(InputError, match="malformed"):
        predictor.predict(x)


@pytest.mark.parametrize("method", ["predict_proba", "embed"])
@pytest.mark.parametrize("shift", [0, 1e6])
def test_large_batch_rejects_invalid_index_pointer(method, shift):
    predictor = Predictor(make_random_model(FEATURE_COUNT, width=128, shift=shift), "cpu")
    x = make_sparse_matrix(4000)
    for row in (1, 1000, 2000, 3999):
        for value in (-(2**31), -1, 0, 2**31 - 1):
            malformed = x.copy()
            malformed.indptr[row : row + 2] = value or [x.indptr[row + 1], x.indptr[row] - 1]
            with pytest.raises(InputError, match="malformed"):
                getattr(predictor, method)(malformed)


def test_predict_rejects_invalid_coo_and_integer_matrices(predictor):
    coo = make_sparse_matrix().tocoo()
    coo.row[3] = 10**9
    integers = make_sparse_matrix(dtype="i")
    integers.indices[3] = -1
    for x in (coo, integers):
        with pytest.raises(InputError, match="expected indices from 0 to"):
            predictor.predict(x)


def test_predict_rejects_invalid_sparse_tensors(predictor):
    shape = (1, FEATURE_COUNT)
    for x in (
        torch.sparse_csr_tensor([0, 1], [10**9], [1.0], shape, check_invariants=False),
        torch.sparse_coo_tensor([[10**9], [0]], [1.0], shape, check_invariants=False),
    ):
        with pytest.raises(InputError, match="got 1000000000"):
            predictor.predict(x)


@pytest.mark.parametrize("row_count", [1, 20])
def test_predict_accepts_strided_arrays_and_unused_storage(predictor, row_count):
    x = make_sparse_matrix(row_count)
    expected = predictor.predict_proba(x.toarray())
    for name in ("data", "indices", "indptr"):
        setattr(x, name, getattr(x, name).repeat(2)[::2])
    np.testing.assert_allclose(predictor.predict_proba(x), expected, atol=1e-5)
    x.data = np.append(x.data, np.float32("nan"))
    x.indices = np.append(x.indices, np.int32(-1))
    np.testing.assert_allclose(predictor.predict_proba(x), expected, atol=1e-5)
