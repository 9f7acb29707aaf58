"""The edge, feature and node contrastive losses (Eqs. 14, 16 and 18).

docs/method.md lists where they depart from the printed equations, and why.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .kernels import SparseMatrix, compute_pair_dot_products, multiply_with_dropout, to_device


def _normalize_rows(z: Tensor) -> Tensor:
    """Scale each row to unit L2 norm, in at least float32. A row of zeros stays zero."""
    z = z.to(torch.promote_types(z.dtype, torch.float32))  # exp() needs more than half precision
    return z * torch.linalg.vector_norm(z, dim=1, keepdim=True).clamp_min(1e-8).reciprocal()


def edge_loss(
    z: Tensor, pairs: SparseMatrix | Tensor, *, tau: float = 1.0, negatives: int = 256
) -> Tensor:
    """Compute the edge-level contrastive loss (Eq. 14), which attracts each anchor's neighbors.

        s(i, j) = exp(cos(z_i, z_j) / tau)
        loss = -mean_i log(sum_j a_ij s(i, j) / sum_{k != i} s(i, k))

    i and k run over the anchors, and j over all nodes. The mean omits anchors with no positive.

    Args:
        z: Node embeddings, shape (node_count, width), with the anchors first.
        pairs: The weights a_ij, shape (anchor_count, node_count): from `PositiveSampler`, or a
            dense or sparse tensor.
        tau: The temperature.
        negatives: How many anchors, sampled once per batch, estimate the sum over k.

    Returns:
        A scalar, which is 0 if there are no positives or fewer than two anchors.
    """
    pairs = (SparseMatrix.from_tensor(pairs) if isinstance(pairs, Tensor) else pairs).to(z.device)
    z = _normalize_rows(z)
    anchor_count = len(pairs)
    positive_counts = np.diff(pairs.host_matrix.indptr)
    if anchor_count < 2 or not positive_counts.any():
        return z.sum() * 0
    cosines = compute_pair_dot_products(z, pairs)
    # Subtracting 1, the largest cosine, keeps exp() finite at any `tau`. It cancels in the ratio.
    weighted_similarities = pairs.values * ((cosines - 1) / tau).exp()
    anchor_by_pair = to_device(np.repeat(np.arange(anchor_count), positive_counts), z.device)
    positive_sums = z.new_zeros(anchor_count).index_add(0, anchor_by_pair, weighted_similarities)
    losses = _compute_anchor_losses(z[:anchor_count], positive_sums, tau, negatives)
    return losses.index_select(0, to_device(np.flatnonzero(positive_counts), z.device)).mean()


def compute_walk_edge_loss(z: Tensor, weights: Tensor, *, tau: float, negatives: int) -> Tensor:
    """Compute `edge_loss` for random-walk positives, with the same tensor shapes in every batch.

    Args:
        z: Shape (anchor_count * (1 + walk_count), width): the anchors, then the end nodes of each
            anchor's walks.
        weights: Shape (anchor_count, walk_count), 0 where a walk gave no positive.
        tau: As in `edge_loss`.
        negatives: As in `edge_loss`.
    """
    anchor_count, walk_count = weights.shape
    if anchor_count < 2:
        return z.sum() * 0
    anchor_z, end_z = _normalize_rows(z).split([anchor_count, anchor_count * walk_count])
    cosines = (anchor_z[:, None] * end_z.reshape(anchor_count, walk_count, -1)).sum(2)
    positive_sums = (weights * ((cosines - 1) / tau).exp()).sum(1)
    has_positive = weights.sum(1) > 0
    losses = _compute_anchor_losses(anchor_z, positive_sums, tau, negatives)
    return (losses * has_positive).sum() / has_positive.sum().clamp_min(1)


def _compute_anchor_losses(
    anchor_z: Tensor, positive_sums: Tensor, tau: float, negative_count: int
) -> Tensor:
    """Return log(denominator / `positive_sums`) of Eq. 14 for each unit-norm row of `anchor_z`."""
    anchor_count = len(anchor_z)
    device = anchor_z.device
    negative_indices = torch.randperm(anchor_count, device=device)[: max(negative_count, 2)]
    is_other = torch.arange(anchor_count, device=device)[:, None] != negative_indices
    scaled_negative_z = anchor_z.index_select(0, negative_indices).T / tau
    similarities = (multiply_with_dropout(anchor_z, scaled_negative_z) - 1 / tau).exp()
    # Extrapolate the sum from the sampled negatives to all anchor_count - 1 other anchors.
    denominators = (similarities * is_other).sum(1) * ((anchor_count - 1) / is_other.sum(1))
    return denominators.clamp_min(1e-30).log() - positive_sums.clamp_min(1e-30).log()


def feature_loss(z: Tensor, z_again: Tensor) -> Tensor:
    """Compute the feature-level contrastive loss (Eq. 16), as a mean rather than a sum.

        loss = ||z - z_again||_F^2 / (node_count * width)

    Args:
        z: Node embeddings after dropout, shape (node_count, width).
        z_again: The same embeddings after an independent dropout mask (Eq. 15).
    """
    return F.mse_loss(z, z_again)


def node_loss(z: Tensor, shuffle: Tensor | None = None) -> Tensor:
    """Compute the node-level contrastive loss (Eq. 18), which repels random pairs of nodes.

        loss = mean_i cos(z_i, z_shuffle[i])

    Args:
        z: Node embeddings, shape (node_count, width).
        shuffle: A permutation of the row indices (Eq. 17). By default, a random one.
    """
    if shuffle is None:
        shuffle = torch.randperm(len(z), device=z.device)
    normalized_z = _normalize_rows(z)
    return (normalized_z * normalized_z.index_select(0, shuffle)).sum() / len(z)
