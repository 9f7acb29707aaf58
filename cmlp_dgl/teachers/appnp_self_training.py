"""The teacher "spread", for scarce labels: APPNP with self-training.

It combines APPNP (Gasteiger et al. 2019) with the node dropout and sharpened targets of GRAND (Feng
et al. 2020). The hyperparameters were tuned jointly on the Planetoid datasets' validation nodes.
"""

import copy
from collections.abc import Iterator

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor

from cmlp_dgl.contrastive.kernels import FeatureBatch, SparseMatrix, apply_dropout
from cmlp_dgl.contrastive.mlp import MLP
from cmlp_dgl.training import defaults
from cmlp_dgl.training.loop import MetricRecord, Schedule, train_model
from cmlp_dgl.training.training_data import TrainingData

from .base import TeacherContext
from .pagerank import propagate_pagerank

_RUN_COUNT = 3  # on a small graph
_STEP_COUNT = 150  # full-batch optimizer steps
_STEPS_PER_TARGET_UPDATE = 5
_SHARPENING_FACTOR = 4.0  # inverse temperature of the pseudo-labels
_CONSISTENCY_WEIGHT = 0.55
_NODE_DROPOUT = 0.35
_INPUT_DROPOUT = 0.82
_LEARNING_RATE = 0.042  # high, because there are few steps and each is full-batch
# The weight decay applies up to the reference label count, and falls quadratically above it.
_WEIGHT_DECAY = 0.002
_REFERENCE_LABEL_COUNT = 140
# The consistency weight rises linearly over this fraction of the run: early pseudo-labels are poor.
_CONSISTENCY_WARMUP_FRACTION = 0.8


class _SelfTrainingObjective:
    """Cross-entropy on the training labels, plus a consistency loss on all nodes.

        z = model(x),  h = pagerank(node_dropout(z))
        loss = CE(h[train], labels) + weight * (CE(z, targets) + CE(h, targets)) / 2

    `targets` are the sharpened `ema_logits`: the propagated predictions of a moving average of the
    weights.
    """

    steps_per_epoch = _STEPS_PER_TARGET_UPDATE

    def __init__(self, model: MLP, x: FeatureBatch, training_data: TrainingData) -> None:
        self._model = model
        self._x = x
        self._training_data = training_data
        self._ema_model = copy.deepcopy(model).eval().requires_grad_(False)
        self._step_count = 0
        self.ema_logits: Tensor = self._ema_model(x)

    def iter_batch_losses(
        self, rng: np.random.Generator, progress: float
    ) -> Iterator[dict[str, Tensor]]:
        adjacency = self._training_data.normalized_adjacency
        train_nodes = self._training_data.train_nodes
        # With few classes, softmax is much faster along the first axis.
        targets = (self.ema_logits.T * _SHARPENING_FACTOR).softmax(0)
        consistency_weight = _CONSISTENCY_WEIGHT * min(progress / _CONSISTENCY_WARMUP_FRACTION, 1)
        for _ in range(_STEPS_PER_TARGET_UPDATE):
            logits = self._model(self._x)
            node_weights = apply_dropout(logits.new_ones(len(logits), 1), _NODE_DROPOUT)
            propagated = propagate_pagerank(adjacency, logits * node_weights)
            loss = F.cross_entropy(
                propagated[train_nodes], self._training_data.targets[train_nodes]
            )
            log_probabilities = logits.T.log_softmax(0) + propagated.T.log_softmax(0)
            log_likelihood = (targets * log_probabilities).sum() / (2 * len(logits))
            yield {"loss": loss - consistency_weight * log_likelihood}
            self._step_count += 1
            for average, parameter in zip(
                self._ema_model.parameters(), self._model.parameters(), strict=True
            ):
                average.lerp_(parameter.detach(), max(0.1, 1 / self._step_count))
        self.ema_logits = propagate_pagerank(adjacency, self._ema_model(self._x))

    def validate(self) -> MetricRecord:
        """Return a constant score: the result is the last `ema_logits`, without early stopping."""
        return {"score": 0.0}


def _run_self_training(
    training_data: TrainingData, x: FeatureBatch, input_dropout: float, seed: int
) -> Tensor:
    """Train full-batch, which suits small graphs, and return (node_count, class_count) logits."""
    model = MLP(
        x.shape[1],
        len(training_data.class_indices),
        width=64,
        dropout=0.5,
        input_dropout=input_dropout,
        layer_norm=False,
    ).to(training_data.device)
    objective = _SelfTrainingObjective(model, x, training_data)
    schedule = Schedule(
        epochs=_STEP_COUNT // _STEPS_PER_TARGET_UPDATE,
        learning_rate=_LEARNING_RATE,
        weight_decay=_WEIGHT_DECAY
        * min(_REFERENCE_LABEL_COUNT / len(training_data.train_nodes), 1) ** 2,
        seed=seed,
        lr_decay_fraction=0.01,
    )
    train_model(model, objective, schedule)
    return objective.ema_logits


def predict_logits(context: TeacherContext) -> Tensor:
    """Average the logits of self-training runs, which vary between seeds."""
    training_data = context.training_data
    features = training_data.build_features(training_data.scaling.rescale_to_row_length(1))
    x = features.get_batch(training_data.graph_nodes)
    input_dropout = 0.0
    if training_data.scaling.is_bag_of_words:
        input_dropout = _INPUT_DROPOUT
        rows = features.get_normalized_rows(training_data.graph_nodes)
        x = SparseMatrix(sp.csr_matrix(rows), features.device)
    run_count = _RUN_COUNT if defaults.is_in_regimes(context.profile, "small") else 1
    seeds = range(context.seed * run_count, (context.seed + 1) * run_count)
    logits = [_run_self_training(training_data, x, input_dropout, seed) for seed in seeds]
    return torch.stack(logits).mean(0)
