"""LTD, "Learning to Distill Graph Neural Networks" (Guo et al., 2023).

A GCN is distilled into another GCN, with a learned temperature for each node i:

    t_i = sigmoid(MLP([s_i, ||s_i||, e_i])) - 0.2
    loss = sum_i CE(softmax(z_i / t_i), s_i) + label_weight * sum_{i in train} CE(y_i, s_i)

s and z are the student's and the teacher's logits, and e_i is the entropy of the mean teacher
probabilities of i's neighbors. The MLP minimizes the student's cross-entropy on two thirds of the
validation nodes, differentiated through one gradient step of the student. The other third selects
the checkpoint. As in the authors' code, the teacher trains on those two thirds too.

The student and the MLP take Adam steps. The authors' plain gradient steps need sizes tuned to each
graph.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import dgl
import numpy as np
import torch
from torch import Tensor, nn

from .base import Baseline, NetworkHyperparameters, TrainedBaseline
from .context import BaselineContext
from .gnn import GCN, LARGE_GRAPH_GCN
from .trainer import GnnObjective, NetworkTrainer

_TEMPERATURE_WIDTH = 64
_TEMPERATURE_DROPOUT = 0.4
_TEMPERATURE_OFFSET = 0.2  # a negative temperature inverts the teacher's prediction
_MIN_TEMPERATURE_MAGNITUDE = 1e-4
_TEMPERATURE_LEARNING_RATE = 0.003
_WARMUP_FRACTION = 0.1  # of the run, in which the temperature network is not trained
_FINITE_DIFFERENCE_NORM = 0.01  # the L2 norm of the weight perturbation


@dataclass(frozen=True, kw_only=True)
class _Hyperparameters(NetworkHyperparameters):
    label_weight: float
    teacher_weight_decay: float


def _compute_neighbor_entropies(graph: dgl.DGLGraph, logits: Tensor) -> Tensor:
    """Return e, shape (node_count, 1). It is 0 for a node without neighbors."""
    mean_probabilities = dgl.ops.copy_u_mean(dgl.remove_self_loop(graph), logits.softmax(1))
    return torch.special.entr(mean_probabilities).sum(1, keepdim=True)


class _LtdObjective(GnnObjective):
    """The student's loss. Before each of its steps, the temperature network takes one."""

    def __init__(
        self, model: GCN, trainer: NetworkTrainer, teacher_logits: Tensor, label_weight: float
    ) -> None:
        super().__init__(model, trainer)
        self.val_nodes, self.meta_nodes = trainer.context.split_validation_nodes("ltd")
        self.teacher_logits = teacher_logits
        self.neighbor_entropies = _compute_neighbor_entropies(self.graph, teacher_logits)
        self.label_weight = label_weight
        self.temperature_network = nn.Sequential(
            nn.Dropout(_TEMPERATURE_DROPOUT),
            nn.Linear(model.class_count + 2, _TEMPERATURE_WIDTH),
            nn.ReLU(),
            nn.Dropout(_TEMPERATURE_DROPOUT),
            nn.Linear(_TEMPERATURE_WIDTH, 1),
            nn.Sigmoid(),
        )
        self.temperature_optimizer = torch.optim.Adam(
            self.temperature_network.parameters(), _TEMPERATURE_LEARNING_RATE
        )

    def compute_soft_labels(self, student_logits: Tensor) -> Tensor:
        """Return softmax(z / t), shape (node_count, class_count)."""
        logit_norms = student_logits.norm(dim=1, keepdim=True)
        inputs = torch.hstack([student_logits, logit_norms, self.neighbor_entropies]).detach()
        temperatures = self.temperature_network(inputs) - _TEMPERATURE_OFFSET
        is_degenerate = temperatures.abs() < _MIN_TEMPERATURE_MAGNITUDE
        temperatures = temperatures.masked_fill(is_degenerate, _MIN_TEMPERATURE_MAGNITUDE)
        return (self.teacher_logits / temperatures).softmax(1)

    def compute_soft_label_gradient(self, logits: Tensor) -> Tensor:
        """Return the gradient of the next step's loss on `meta_nodes`, for the soft labels p.

        A gradient step changes the weights by J^T (p - softmax(s)), where J is the Jacobian of the
        student's `logits` s. The result is therefore proportional to J v, where v is the gradient
        of that loss for the weights. It is a finite difference, because the sparse products have
        no second derivative.
        """
        weights = dict(self.model.named_parameters())
        meta_loss = self.compute_cross_entropy(logits, self.meta_nodes)
        gradients = torch.autograd.grad(meta_loss, list(weights.values()))
        with torch.no_grad():
            scale = _FINITE_DIFFERENCE_NORM / nn.utils.get_total_norm(gradients).clamp_min(1e-12)
            perturbed_weights = {
                name: weight + scale * gradient
                for (name, weight), gradient in zip(weights.items(), gradients, strict=True)
            }
            inputs = (self.graph, self.x)
            difference = torch.func.functional_call(self.model, perturbed_weights, inputs) - logits
        return difference / scale

    def iter_batch_losses(
        self, rng: np.random.Generator, progress: float
    ) -> Iterator[dict[str, Tensor]]:
        """Update the temperature network, and yield the student's loss per node as "loss"."""
        eval_logits = self.model.eval()(self.graph, self.x)
        soft_labels = self.compute_soft_labels(eval_logits)
        if progress >= _WARMUP_FRACTION:
            self.temperature_optimizer.zero_grad()
            soft_labels.backward(self.compute_soft_label_gradient(eval_logits))
            self.temperature_optimizer.step()
        logits = self.model.train()(self.graph, self.x)
        train_nodes = self.train_nodes
        label_loss = (
            self.compute_cross_entropy(logits, train_nodes) * len(train_nodes) / len(logits)
        )
        distillation_loss = nn.functional.cross_entropy(logits, soft_labels.detach())
        yield {"loss": distillation_loss + self.label_weight * label_loss}


def _train_teacher(context: BaselineContext, hyperparameters: _Hyperparameters) -> TrainedBaseline:
    """Train a GCN of the student's size, on the training nodes and the MLP's validation nodes."""
    weight_decay = hyperparameters.teacher_weight_decay
    trainer = NetworkTrainer(context, replace(hyperparameters, weight_decay=weight_decay))
    model = GCN(context, hyperparameters)
    objective = GnnObjective(model, trainer)
    objective.val_nodes, meta_nodes = context.split_validation_nodes("ltd")
    objective.train_nodes = np.concatenate([objective.train_nodes, meta_nodes])
    return trainer.train_gnn(objective, model.hop_count)


def _train_ltd(context: BaselineContext, hyperparameters: _Hyperparameters) -> TrainedBaseline:
    teacher_logits = context.compute_teacher_logits(_train_teacher(context, hyperparameters))
    trainer = NetworkTrainer(context, hyperparameters)
    model = GCN(context, hyperparameters)
    objective = _LtdObjective(model, trainer, teacher_logits, hyperparameters.label_weight)
    return trainer.train_gnn(objective, model.hop_count)


_PUBLISHED = _Hyperparameters(
    width=64, dropout=0.8, weight_decay=0, label_weight=1, teacher_weight_decay=5e-4
)

LTD_BASELINE = Baseline(
    train=_train_ltd,
    grid=[
        _PUBLISHED,
        replace(
            _PUBLISHED, dropout=0.5, weight_decay=5e-5, label_weight=20, teacher_weight_decay=5e-5
        ),
        replace(_PUBLISHED, dropout=0.2, teacher_weight_decay=1e-6),
    ],
    large_graph_grid=[
        _Hyperparameters(**vars(LARGE_GRAPH_GCN), label_weight=1, teacher_weight_decay=0)
    ],
    needs_graph=True,
    trains_on_validation_labels=True,
    head_kinds=["softmax"],
    is_default=False,
)
