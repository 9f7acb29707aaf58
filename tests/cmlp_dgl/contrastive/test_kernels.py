"""The matrix products and dropout, against plain torch operations."""

import pytest
import scipy.sparse as sp
import torch

from cmlp_dgl.contrastive import kernels
from cmlp_dgl.contrastive.kernels import (
    SparseDenseBatch,
    SparseMatrix,
    apply_dropout,
    multiply_with_dropout,
)


def compute_output_and_gradients(output, reduction, inputs):
    return output, *torch.autograd.grad(reduction(output), inputs)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
# The gradient of a sum is an expanded tensor, with strides of 0.
@pytest.mark.parametrize("reduction", [torch.sum, torch.linalg.norm])
def test_onednn_product_matches_matmul_in_value_and_gradient(monkeypatch, reduction):
    monkeypatch.setattr(kernels, "_USE_ONEDNN", True)
    x = torch.randn(131, 200, requires_grad=True)
    weight = torch.randn(200, 129, requires_grad=True)
    actual = compute_output_and_gradients(multiply_with_dropout(x, weight), reduction, (x, weight))
    expected = compute_output_and_gradients(x @ weight, reduction, (x, weight))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)
    with torch.inference_mode():
        output = multiply_with_dropout(x, weight)
        torch.testing.assert_close(output, expected[0], atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("output_count", [3, 40])
def test_product_matches_matmul_for_dense_sparse_and_mixed_batches(output_count):
    x = torch.randn(50, 30).relu()
    weight = torch.randn(30, output_count, requires_grad=True)
    mixed_batch = SparseDenseBatch(SparseMatrix.from_tensor(x[:, :20]), x[:, 20:])
    expected = compute_output_and_gradients(x @ weight, torch.linalg.norm, weight)
    for batch in (x, SparseMatrix.from_tensor(x), mixed_batch):
        output = multiply_with_dropout(batch, weight)
        actual = compute_output_and_gradients(output, torch.linalg.norm, weight)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_large_product_matches_matmul_in_value_and_gradient(is_sparse):
    csr = sp.random(300, 200, 0.05, "csr", dtype="f", random_state=0)
    x = torch.from_numpy(csr.toarray())
    batch = SparseMatrix(csr, torch.device("cpu")) if is_sparse else x
    weight = torch.randn(200, 100, generator=torch.Generator().manual_seed(0), requires_grad=True)
    output = multiply_with_dropout(batch, weight)
    actual = compute_output_and_gradients(output.square(), torch.sum, weight)
    expected = compute_output_and_gradients((x @ weight).square(), torch.sum, weight)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_dropout_preserves_mean_and_follows_torch_seed():
    outputs = []
    for _ in range(2):
        torch.manual_seed(3)
        outputs.append(apply_dropout(torch.ones(200_000), 0.3))
    assert torch.equal(*outputs)
    assert (outputs[0] == 0).float().mean() == pytest.approx(0.3, abs=0.01)
    assert outputs[0].mean() == pytest.approx(1, abs=0.01)
