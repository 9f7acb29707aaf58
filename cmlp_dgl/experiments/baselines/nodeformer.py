"""NodeFormer (Wu et al., 2022): attention over all pairs of nodes, in linear time.

Random features phi approximate the softmax kernel. With Gumbel noise g in training, each head gives

    out_u = phi(q_u) . sum_v w_v phi(k_v) v_v / phi(q_u) . sum_v w_v phi(k_v),  w_v = exp(g_v / tau)

plus sum_r sigmoid(b_r) A_r v, where A_r is the normalized adjacency of 1, 2 or 4 hops. The loss is

    cross_entropy - mean over layers, heads and edges (v, u) of log(attention_uv) / degree_u
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import dgl
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cmlp_dgl.contrastive.kernels import (
    FeatureBatch,
    SparseMatrix,
    apply_dropout,
    multiply_with_dropout,
)
from cmlp_dgl.data.graph import Graph
from cmlp_dgl.support import memory
from runtime.errors import Argument

from .base import Baseline, NetworkHyperparameters, TrainedBaseline
from .context import BaselineContext
from .layers import Projection
from .trainer import GnnObjective, NetworkTrainer

_HEAD_COUNT = 4
_RANDOM_FEATURE_COUNT = 30  # at most the width, so that they can be orthogonal
_TAU = 0.25
_GUMBEL_SAMPLE_COUNT = 10
_MAX_ORDER_COUNT = 3
_MAX_NONZERO_COUNT = 5_000_000  # an order of the adjacency that may have more is left out
_TRAINING_BYTES_PER_NODE = 50_000
_TRAINING_BYTES_PER_EDGE = 200


def _build_adjacency_orders(graph: dgl.DGLGraph, order_count: int | None) -> list[SparseMatrix]:
    """Return each A_r. If `order_count` is None, return as many as `_MAX_NONZERO_COUNT` allows."""
    node_count = graph.num_nodes()
    orders = [Graph(torch.stack(graph.edges()).numpy(), node_count)]
    while len(orders) < (order_count or _MAX_ORDER_COUNT):
        adjacency = orders[-1].adjacency
        max_nonzero_count = np.minimum(adjacency @ orders[-1].degrees, node_count).sum()
        if order_count is None and max_nonzero_count > _MAX_NONZERO_COUNT:
            break
        orders.append(Graph(np.stack((adjacency @ adjacency).nonzero()), node_count))
    return [SparseMatrix(order.normalized_adjacency, torch.device("cpu")) for order in orders]


def _sample_directions(width: int) -> Tensor:
    """Return orthogonal columns with the norms of Gaussian vectors, (width, random features)."""
    gaussian = torch.randn(width, _RANDOM_FEATURE_COUNT)
    return torch.linalg.qr(gaussian).Q * gaussian.norm(dim=0)


def _compute_random_features(x: Tensor, directions: Tensor, max_dims: tuple[int, ...]) -> Tensor:
    """Return phi(x), up to a constant factor. `x` has shape (head_count, node_count, width).

    The maximum over `max_dims` is subtracted to keep exp() finite. It cancels in the attention.
    """
    x = x.contiguous() / (_TAU**0.5 * x.shape[2] ** 0.25)
    projections = x @ directions
    offsets = x.square().sum(2, keepdim=True) / 2 + projections.amax(max_dims, keepdim=True)
    return (projections - offsets).exp() + 1e-6


def compute_attention(queries: Tensor, keys: Tensor, values: Tensor, key_weights: Tensor) -> Tensor:
    """Return out_u, as a mean over samples of w, without a matrix of all pairs.

    Args:
        queries: phi(q), shape (head_count, node_count, random_feature_count).
        keys: phi(k), of the same shape.
        values: Shape (head_count, node_count, width), like the result.
        key_weights: w, shape (head_count, node_count, sample_count).
    """
    weighted_keys = (key_weights[..., None] * keys[:, :, None]).flatten(2)
    denominators = queries @ (keys.mT @ key_weights)
    scaled_queries = (denominators.reciprocal()[..., None] * queries[:, :, None]).flatten(2)
    return scaled_queries @ (weighted_keys.mT @ values) / key_weights.shape[2]


class _Layer(nn.Module):
    def __init__(self, width: int, order_count: int) -> None:
        super().__init__()
        self.input = nn.Linear(width, 3 * _HEAD_COUNT * width)
        self.order_biases = nn.Parameter(torch.full((order_count, _HEAD_COUNT, 1), 0.1))
        self.output = nn.Linear(_HEAD_COUNT * width, width)
        self.norm = nn.LayerNorm(width)
        # Training samples new directions in each pass. Fixed ones make predictions repeatable.
        self.eval_directions = _sample_directions(width)

    def forward(
        self, graph: dgl.DGLGraph, orders: list[SparseMatrix], h: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the next `h`, and this layer's term of the edge loss, which is 0 in eval mode."""
        node_count, width = h.shape
        queries, keys, values = self.input(h).view(node_count, 3, _HEAD_COUNT, -1).unbind(1)
        directions = _sample_directions(width) if self.training else self.eval_directions
        queries = _compute_random_features(queries.transpose(0, 1), directions, (2,))
        keys = _compute_random_features(keys.transpose(0, 1), directions, (1, 2))
        key_weights = torch.ones(_HEAD_COUNT, node_count, 1)
        edge_loss = h.new_zeros(())
        if self.training:
            uniform = torch.rand(_HEAD_COUNT, _GUMBEL_SAMPLE_COUNT, node_count).clamp_min(1e-20)
            gumbel_noise = -(-uniform.log()).log()
            # Normalizing w keeps it finite, and cancels in the attention.
            key_weights = (gumbel_noise / _TAU).softmax(2).mT.contiguous()
            edge_loss = _compute_edge_loss(graph, queries, keys)
        messages = compute_attention(queries, keys, values.transpose(0, 1), key_weights)
        messages = messages.transpose(0, 1)
        for adjacency, bias in zip(orders, self.order_biases, strict=True):
            neighbor_values = multiply_with_dropout(adjacency, values.flatten(1))
            messages = messages + bias.sigmoid() * neighbor_values.view_as(values)
        return self.norm(h + self.output(messages.flatten(1))), edge_loss


def _compute_edge_loss(graph: dgl.DGLGraph, queries: Tensor, keys: Tensor) -> Tensor:
    """Return -mean log(attention_uv) / degree_u, with the arguments of `compute_attention`."""
    normalized_queries = queries / (queries @ keys.sum(1)[..., None])
    attention = dgl.ops.u_dot_v(
        graph, keys.transpose(0, 1).contiguous(), normalized_queries.transpose(0, 1).contiguous()
    )
    receiver_degrees = graph.in_degrees()[graph.edges()[1]]
    return -(attention.log() / receiver_degrees[:, None, None]).mean()


class _NodeFormer(nn.Module):
    def __init__(self, context: BaselineContext, hyperparameters: NetworkHyperparameters) -> None:
        super().__init__()
        width = hyperparameters.width
        order_count = len(_build_adjacency_orders(context.training_graph, None))
        self.get_orders = cache(lambda graph: _build_adjacency_orders(graph, order_count))
        self.projection = Projection(context.training_data.raw_features.shape[1], width)
        self.input_bias = nn.Parameter(torch.zeros(width))
        self.norm = nn.LayerNorm(width)
        self.layers = nn.ModuleList(
            _Layer(width, order_count) for _ in range(hyperparameters.depth)
        )
        self.output = nn.Linear(width, context.class_count)
        self.dropout = hyperparameters.dropout

    def compute_outputs(self, graph: dgl.DGLGraph, x: FeatureBatch) -> tuple[Tensor, Tensor]:
        """Return the logits, shape (node_count, class_count), and the edge loss."""
        dropout = self.dropout if self.training else 0.0
        h = F.elu(self.norm(self.projection(x) + self.input_bias))
        edge_losses = []
        for layer in self.layers:
            h, edge_loss = layer(graph, self.get_orders(graph), apply_dropout(h, dropout))
            edge_losses.append(edge_loss)
        return self.output(apply_dropout(h, dropout)), torch.stack(edge_losses).mean()

    def forward(self, graph: dgl.DGLGraph, x: FeatureBatch) -> Tensor:
        return self.compute_outputs(graph, x)[0]


class _NodeFormerObjective(GnnObjective):
    model: _NodeFormer

    def iter_batch_losses(
        self, rng: np.random.Generator, progress: float
    ) -> Iterator[dict[str, Tensor]]:
        logits, edge_loss = self.model.compute_outputs(self.graph, self.x)
        cross_entropy = self.compute_cross_entropy(logits, self.train_nodes)
        yield {"loss": cross_entropy + edge_loss}


def _train_nodeformer(
    context: BaselineContext, hyperparameters: NetworkHyperparameters
) -> TrainedBaseline:
    graph = context.training_graph
    memory.require_memory(
        _TRAINING_BYTES_PER_NODE * graph.num_nodes() + _TRAINING_BYTES_PER_EDGE * graph.num_edges(),
        f"The nodeformer baseline, which trains on all {graph.num_nodes():,} nodes at once,",
        "Remove it from ",
        Argument("methods"),
    )
    trainer = NetworkTrainer(context, hyperparameters)
    objective = _NodeFormerObjective(_NodeFormer(context, hyperparameters), trainer)
    return trainer.train_gnn(objective, hop_count=None)


# The published settings for Cora and for Citeseer, with 200 steps instead of 1,000. The shorter run
# does better on Cora's validation nodes with larger inputs and less weight decay.
_CORA = NetworkHyperparameters(
    width=32, depth=2, dropout=0.0, weight_decay=5e-5, row_length=1.0, early_stopping_fraction=0.25
)
_GRID = [_CORA, replace(_CORA, dropout=0.5, weight_decay=5e-3, row_length=0.25)]

NODEFORMER_BASELINE = Baseline(
    train=_train_nodeformer,
    grid=_GRID,
    large_graph_grid=_GRID[:1],
    needs_graph=True,
    is_default=False,
)
