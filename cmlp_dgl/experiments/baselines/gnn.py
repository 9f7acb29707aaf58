"""The classic GNNs, at their published sizes.

Their `forward` maps a graph and its node features to logits, shape (node_count, class_count).
"""

from dataclasses import replace
from functools import partial

import dgl
import torch.nn.functional as F
from dgl.nn import APPNPConv, GATConv, GraphConv
from torch import Tensor, nn

from cmlp_dgl.contrastive.kernels import FeatureBatch, apply_dropout
from cmlp_dgl.contrastive.mlp import MLP

from .base import Baseline, NetworkHyperparameters, TrainedBaseline
from .context import BaselineContext
from .layers import Projection, create_attention_conv
from .trainer import GnnObjective, NetworkTrainer

_GAT_HEAD_COUNT = 8  # in the hidden layer


class Gnn(nn.Module):
    """The base class of the classic GNNs. Only `GCN` reads `hyperparameters.depth`.

    Attributes:
        hop_count: The radius of a node's receptive field.
    """

    hop_count = 2

    def __init__(self, context: BaselineContext, hyperparameters: NetworkHyperparameters) -> None:
        super().__init__()
        self.feature_count: int = context.training_data.raw_features.shape[1]
        self.class_count = context.class_count
        self.width = hyperparameters.width
        self.depth = hyperparameters.depth
        self.dropout = hyperparameters.dropout
        self.input_dropout = self.dropout if context.is_bag_of_words else 0.0
        self.create_layers()

    def create_layers(self) -> None:
        """Add the submodules."""
        raise NotImplementedError


class GCN(Gnn):
    """Graph convolutional network (Kipf and Welling, 2017).

    With more than one hidden layer it has BatchNorm, like OGB's baseline.
    """

    def create_layers(self) -> None:
        sizes = [self.feature_count, *[self.width] * self.depth, self.class_count]
        dropout_rates = [self.input_dropout, *[self.dropout] * self.depth]
        self.hop_count = self.depth + 1
        self.projections = nn.ModuleList(map(Projection, sizes, sizes[1:], dropout_rates))
        self.convs = nn.ModuleList(GraphConv(size, size, weight=False) for size in sizes[1:])
        self.norms = nn.ModuleList(
            nn.BatchNorm1d(self.width) if self.depth > 1 else nn.Identity()
            for _ in range(self.depth)
        )

    def forward(self, graph: dgl.DGLGraph, x: FeatureBatch) -> Tensor:
        h = self.convs[0](graph, self.projections[0](x))
        for i, norm in enumerate(self.norms, 1):
            h = self.convs[i](graph, self.projections[i](norm(h).relu()))
        return h


class GAT(Gnn):
    """Graph attention network (Veličković et al., 2018): eight heads, then one."""

    def create_layers(self) -> None:
        self.projection = Projection(self.feature_count, self.width, self.input_dropout)
        self.hidden_conv = create_attention_conv(self.width, _GAT_HEAD_COUNT, self.dropout)
        self.output_conv = GATConv(self.width, self.class_count, 1, attn_drop=self.dropout)

    def forward(self, graph: dgl.DGLGraph, x: FeatureBatch) -> Tensor:
        h = F.elu(self.hidden_conv(graph, self.projection(x)).flatten(1))
        h = apply_dropout(h, self.dropout if self.training else 0.0)
        return self.output_conv(graph, h)[:, 0]


class APPNP(Gnn):
    """An MLP whose logits are propagated by personalized PageRank (Gasteiger et al., 2019)."""

    hop_count = 10

    def create_layers(self) -> None:
        self.mlp = MLP(
            self.feature_count,
            self.class_count,
            width=self.width,
            dropout=self.dropout,
            input_dropout=self.input_dropout,
            layer_norm=False,
        )
        self.propagation = APPNPConv(k=self.hop_count, alpha=0.1)

    def forward(self, graph: dgl.DGLGraph, x: FeatureBatch) -> Tensor:
        return self.propagation(graph, self.mlp(x))


class GraphSAGE(Gnn):
    """GraphSAGE with the mean aggregator (Hamilton, Ying and Leskovec, 2017), in two layers."""

    def create_layers(self) -> None:
        # Each projection has one half for the node itself, and one for its neighbors.
        self.hidden_projection = Projection(self.feature_count, 2 * self.width, self.input_dropout)
        self.output_projection = Projection(self.width, 2 * self.class_count, self.dropout)
        self.hidden_conv = GraphConv(self.width, self.width, "right", weight=False)
        self.output_conv = GraphConv(self.class_count, self.class_count, "right", weight=False)

    def forward(self, graph: dgl.DGLGraph, x: FeatureBatch) -> Tensor:
        root_h, neighbor_h = self.hidden_projection(x).chunk(2, 1)
        h = (root_h + self.hidden_conv(graph, neighbor_h.contiguous())).relu()
        root_h, neighbor_h = self.output_projection(h).chunk(2, 1)
        return root_h + self.output_conv(graph, neighbor_h.contiguous())


class SGC(Gnn):
    """Simplified graph convolution (Wu et al., 2019): a linear model, propagated over two hops."""

    def create_layers(self) -> None:
        self.projection = Projection(self.feature_count, self.class_count, self.input_dropout)
        self.propagation = APPNPConv(k=self.hop_count - 1, alpha=0.0)
        self.output_conv = GraphConv(self.class_count, self.class_count, weight=False)

    def forward(self, graph: dgl.DGLGraph, x: FeatureBatch) -> Tensor:
        return self.output_conv(graph, self.propagation(graph, self.projection(x)))


def _train_gnn(
    gnn_class: type[Gnn], context: BaselineContext, hyperparameters: NetworkHyperparameters
) -> TrainedBaseline:
    trainer = NetworkTrainer(context, hyperparameters)
    model = gnn_class(context, hyperparameters)
    return trainer.train_gnn(GnnObjective(model, trainer), model.hop_count)


def _define_baseline(gnn_class: type[Gnn], grid: list[NetworkHyperparameters]) -> Baseline:
    train = partial(_train_gnn, gnn_class)
    return Baseline(train=train, grid=grid, large_graph_grid=grid[-1:], needs_graph=True)


# Each grid starts with the method's published hyperparameters.
_GRID = [
    NetworkHyperparameters(width=64, dropout=0.5, weight_decay=5e-4, row_length=0.25),
    NetworkHyperparameters(width=64, dropout=0.5, weight_decay=5e-5),
    NetworkHyperparameters(width=64, dropout=0.2, weight_decay=1e-6),
]
_SGC_GRID = [
    NetworkHyperparameters(width=0, dropout=0.0, weight_decay=weight_decay, learning_rate=0.2)
    for weight_decay in (1e-4, 1e-3, 1e-6)
]
LARGE_GRAPH_GCN = NetworkHyperparameters(
    width=256, dropout=0.5, weight_decay=0, step_count=150, depth=2
)

GCN_BASELINE = replace(_define_baseline(GCN, _GRID), large_graph_grid=[LARGE_GRAPH_GCN])
GAT_BASELINE = _define_baseline(GAT, [replace(_GRID[0], dropout=0.6), *_GRID[1:]])
APPNP_BASELINE = _define_baseline(APPNP, _GRID)
SAGE_BASELINE = replace(_define_baseline(GraphSAGE, _GRID), is_default=False)
SGC_BASELINE = replace(_define_baseline(SGC, _SGC_GRID), is_default=False)
