"""Graph-MLP (Hu et al., 2021), which uses the graph only in its training loss.

loss = cross_entropy + edge_loss_weight * edge_loss on the 2-hop graph
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cmlp_dgl.contrastive.kernels import FeatureBatch
from cmlp_dgl.contrastive.losses import edge_loss
from cmlp_dgl.contrastive.positive_sampler import PositiveSampler
from cmlp_dgl.training.loop import MetricRecord
from cmlp_dgl.training.validation import score_model

from .base import Baseline, NetworkHyperparameters, TrainedBaseline
from .context import BaselineContext
from .layers import Projection
from .trainer import NetworkTrainer

_BATCH_SIZE = 2000  # anchors
_MAX_LABELED_COUNT = 1000  # training nodes among those anchors


@dataclass(frozen=True, kw_only=True)
class _Hyperparameters(NetworkHyperparameters):
    edge_loss_weight: float


class _GraphMLP(nn.Module):
    def __init__(self, feature_count: int, class_count: int, width: int, dropout: float) -> None:
        super().__init__()
        self.input_projection = Projection(feature_count, width)
        self.hidden_projection = Projection(width, width, dropout)
        self.input_bias = nn.Parameter(torch.zeros(width))
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.output = nn.Linear(width, class_count)

    def encode(self, x: FeatureBatch) -> Tensor:
        """Return the embeddings Dropout(LayerNorm(GELU(x W0 + b0))) W1, (row_count, width)."""
        h = self.norm(F.gelu(self.input_projection(x) + self.input_bias))
        return self.hidden_projection(h)

    def forward(self, x: FeatureBatch) -> Tensor:
        return self.output(self.encode(x))


class _GraphMlpObjective:
    steps_per_epoch = 1

    def __init__(self, model: _GraphMLP, trainer: NetworkTrainer, edge_loss_weight: float) -> None:
        self.model = model
        self.source = trainer.features
        self.training_data = trainer.context.training_data
        self.edge_loss_weight = edge_loss_weight
        self.sampler = PositiveSampler(self.training_data.graph, hops=2)

    def iter_batch_losses(
        self, rng: np.random.Generator, progress: float
    ) -> Iterator[dict[str, Tensor]]:
        training_data = self.training_data
        labeled_nodes = rng.permutation(training_data.train_nodes)[:_MAX_LABELED_COUNT]
        other_nodes = rng.permutation(np.setdiff1d(training_data.graph_nodes, labeled_nodes))
        anchors = np.concatenate([labeled_nodes, other_nodes])[:_BATCH_SIZE]
        nodes, pairs = self.sampler.sample(anchors)
        z = self.model.encode(self.source.get_batch(nodes))
        logits = self.model.output(z[: len(labeled_nodes)])
        cross_entropy = training_data.task.compute_mean_loss(
            logits, training_data.targets[labeled_nodes]
        )
        yield {"loss": cross_entropy + self.edge_loss_weight * edge_loss(z, pairs, tau=0.5)}

    def validate(self) -> MetricRecord:
        return score_model(
            self.model, self.source, self.training_data, self.training_data.all_val_nodes
        )


def _train_graph_mlp(
    context: BaselineContext, hyperparameters: _Hyperparameters
) -> TrainedBaseline:
    trainer = NetworkTrainer(context, hyperparameters)
    model = _GraphMLP(
        trainer.features.feature_count,
        context.class_count,
        hyperparameters.width,
        hyperparameters.dropout,
    )
    objective = _GraphMlpObjective(model, trainer, hyperparameters.edge_loss_weight)
    return trainer.train_mlp(model, objective)


_PUBLISHED = _Hyperparameters(
    width=256,
    dropout=0.6,
    weight_decay=5e-3,
    row_length=0.25,
    learning_rate=1e-3,
    step_count=400,
    edge_loss_weight=10,
)
_GRID = [
    _PUBLISHED,
    replace(_PUBLISHED, edge_loss_weight=1),
    replace(_PUBLISHED, edge_loss_weight=100, learning_rate=0.01),
]
GRAPH_MLP_BASELINE = Baseline(train=_train_graph_mlp, grid=_GRID, large_graph_grid=_GRID[-1:])
