"""Each contrastive loss against a dense reference implementation, in value and gradient."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
import torch.nn.functional as F

from cmlp_dgl import edge_loss, feature_loss, node_loss
from cmlp_dgl.contrastive.kernels import SparseMatrix
from cmlp_dgl.contrastive.losses import compute_walk_edge_loss


def assert_same_value_and_gradient(loss_function, reference_function, z_shape):
    z = torch.randn(z_shape, generator=torch.Generator().manual_seed(0), requires_grad=True)
    actual, expected = (
        (loss, torch.autograd.grad(loss, z)[0])
        for loss in (loss_function(z), reference_function(z))
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def make_random_pairs(anchor_count, node_count, density):
    """Return random pair weights without self-pairs. Anchor 0 has no positive."""
    weights = sp.random(anchor_count, node_count, density, dtype="f", random_state=1).toarray()
    np.fill_diagonal(weights, 0)
    weights[0] = 0
    return SparseMatrix(sp.csr_matrix(weights), torch.device("cpu"))


@pytest.mark.parametrize("tau", [0.1, 0.5, 2])
@pytest.mark.parametrize(("anchor_count", "node_count"), [(20, 20), (15, 45)])
@pytest.mark.parametrize("density", [0.05, 0.6])
def test_edge_loss_matches_dense_reference(tau, anchor_count, node_count, density):
    pairs = make_random_pairs(anchor_count, node_count, density)
    weights = torch.from_numpy(pairs.host_matrix.toarray())

    def compute_reference_loss(z):
        similarities = (F.cosine_similarity(z[:anchor_count, None], z[None], dim=2) / tau).exp()
        denominators = (similarities[:, :anchor_count] * (1 - torch.eye(anchor_count))).sum(1)
        return -((weights * similarities).sum(1) / denominators)[weights.any(1)].log().mean()

    assert_same_value_and_gradient(
        lambda z: edge_loss(z, pairs, tau=tau, negatives=anchor_count),
        compute_reference_loss,
        (node_count, 8),
    )


def test_walk_edge_loss_equals_edge_loss_on_the_same_pairs():
    weights = torch.rand((15, 2), generator=torch.Generator().manual_seed(1))
    weights[0] = 0  # anchor 0 has no positive
    weights[1, 0] = 0
    pairs = F.pad(torch.block_diag(*weights), (15, 0))
    assert_same_value_and_gradient(
        lambda z: compute_walk_edge_loss(z, weights, tau=0.5, negatives=15),
        lambda z: edge_loss(z, pairs, tau=0.5, negatives=15),
        (45, 8),
    )


def test_edge_loss_with_sampled_negatives_approximates_full_denominator():
    torch.manual_seed(0)
    z = torch.randn(200, 16)
    pairs = make_random_pairs(200, 200, density=0.05)
    estimates = torch.stack([edge_loss(z, pairs, negatives=32) for _ in range(20)])
    assert abs(estimates.mean() - edge_loss(z, pairs, negatives=200)) < 0.01


def test_edge_loss_is_finite_without_positives_and_for_zero_embeddings():
    z = torch.zeros(5, 4, requires_grad=True)
    assert edge_loss(z, make_random_pairs(5, 5, density=0)) == 0
    loss = edge_loss(z, make_random_pairs(5, 5, density=1))
    assert torch.autograd.grad(loss, z)[0].isfinite().all()


def test_feature_loss_is_mean_squared_difference():
    z_again = torch.randn(9, 5)
    assert_same_value_and_gradient(
        lambda z: feature_loss(z, z_again), lambda z: (z - z_again).norm() ** 2 / 45, (9, 5)
    )


def test_node_loss_is_mean_cosine_to_shuffled_rows():
    shuffle = torch.randperm(9)

    def compute_reference_loss(z):
        return sum(z[i] @ z[j] / z[i].norm() / z[j].norm() for i, j in enumerate(shuffle)) / 9

    assert_same_value_and_gradient(lambda z: node_loss(z, shuffle), compute_reference_loss, (9, 5))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-5), (torch.bfloat16, 0.05)])
def test_losses_accept_any_float_dtype_and_pairs_as_dense_or_sparse_tensor(dtype, tolerance):
    torch.manual_seed(0)
    z = torch.randn(30, 8)
    pairs = torch.rand(20, 30) * (torch.rand(20, 30) < 0.2)
    shuffle = torch.randperm(30)

    def compute_loss_and_gradient(z, pairs):
        z = z.clone().requires_grad_()
        loss = edge_loss(z, pairs) + feature_loss(z, z.flip(0)) + node_loss(z, shuffle)
        loss.backward()
        return loss.item(), z.grad.float()

    expected_loss, expected_gradient = compute_loss_and_gradient(z, pairs)
    loss, gradient = compute_loss_and_gradient(z.to(dtype), pairs.to_sparse())
    assert loss == pytest.approx(expected_loss, abs=tolerance)
    torch.testing.assert_close(gradient, expected_gradient, atol=tolerance, rtol=0)


def test_node_loss_is_finite_for_a_float16_row_of_zeros():
    assert node_loss(torch.eye(3, 2, dtype=torch.float16), torch.arange(3)) == pytest.approx(2 / 3)
