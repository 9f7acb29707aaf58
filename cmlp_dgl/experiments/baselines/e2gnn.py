"""E2GNN, "Efficient Graph Neural Network Ensembles" (arXiv 2405.03401), after its 2022 code.

An MLP is distilled from five GNNs. For each node a policy, one graph convolution over the student's
hidden layer, selects a teacher or none. With p_k = softmax(z_k / 0.07), teacher k's soft labels:

    student loss = mean_i (CE(y_i, s_i) if i is a training node, else KL(p_policy(i) || s_i))
    reward(i, k) = (+1 if teacher k is right on i, else -5) * KL(p_k || s_i)

REINFORCE trains the policy on two thirds of the validation nodes. The other third selects the
checkpoint. Selecting no teacher is right if all are wrong, and its reward has the teachers' mean
KL. Such a node has no student loss.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from dgl.nn import GraphConv
from torch import Tensor, nn

from cmlp_dgl.contrastive.kernels import FeatureBatch
from cmlp_dgl.training.features import compute_logits
from cmlp_dgl.training.loop import MetricRecord
from cmlp_dgl.training.validation import score_logits

from .base import Baseline, NetworkHyperparameters, TrainedBaseline
from .context import BaselineContext
from .layers import Projection
from .trainer import NetworkTrainer

_TEACHER_TEMPERATURE = 0.07
_WRONG_REWARD = -5.0
_POLICY_STEP_COUNT = 5  # for each step of the student
_POLICY_LEARNING_RATE = 0.005
# The weight of the policy's entropy bonus falls linearly between these fractions of the run.
_ENTROPY_SCHEDULE = ((0.0, 0.2), (0.2, 0.01))


class _Student(nn.Module):
    def __init__(self, feature_count: int, class_count: int, width: int, dropout: float) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            Projection(feature_count, width), nn.BatchNorm1d(width), nn.ReLU()
        )
        self.output = nn.Sequential(nn.Dropout(dropout), nn.Linear(width, class_count))

    def forward(self, x: FeatureBatch) -> Tensor:
        return self.output(self.encoder(x))


class _E2gnnObjective:
    """The student's full-batch loss. The policy is trained before each of the student's steps."""

    steps_per_epoch = 1

    def __init__(
        self, model: _Student, trainer: NetworkTrainer, teacher_logits: Tensor, width: int
    ) -> None:
        """`teacher_logits` has shape (node_count, teacher_count, class_count)."""
        self.model = model
        self.source = trainer.features
        self.training_data = trainer.context.training_data
        self.graph = trainer.context.training_graph
        self.x = self.source.get_batch(self.training_data.graph_nodes)
        self.soft_labels = (teacher_logits / _TEACHER_TEMPERATURE).softmax(2)
        self.val_nodes, self.policy_nodes = trainer.context.split_validation_nodes("e2gnn")
        labels = self.training_data.targets[self.policy_nodes]
        is_correct = teacher_logits[self.policy_nodes].argmax(2) == labels[:, None]
        # The last action selects no teacher.
        is_correct_action = torch.hstack([is_correct, ~is_correct.any(1, keepdim=True)])
        self.action_rewards = torch.where(is_correct_action, 1.0, _WRONG_REWARD)
        # The policy's convolution is split, so that its steps share one aggregation.
        self.aggregation = GraphConv(width, width, weight=False, bias=False)
        self.policy = nn.Linear(width, is_correct_action.shape[1])
        self.policy_optimizer = torch.optim.Adam(self.policy.parameters(), _POLICY_LEARNING_RATE)

    def _train_policy(self, states: Tensor, divergences: Tensor, entropy_weight: float) -> None:
        """Take REINFORCE steps, on the states of `policy_nodes` and their KL to each teacher."""
        divergences = torch.hstack([divergences, divergences.mean(1, keepdim=True)])
        for _ in range(_POLICY_STEP_COUNT):
            distribution = torch.distributions.Categorical(logits=self.policy(states))
            actions = distribution.sample()
            rewards = (self.action_rewards * divergences).gather(1, actions[:, None])[:, 0]
            advantages = (rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-8)
            gains = advantages * distribution.log_prob(actions)
            self.policy_optimizer.zero_grad()
            (-gains - entropy_weight * distribution.entropy()).mean().backward()
            self.policy_optimizer.step()

    def iter_batch_losses(
        self, rng: np.random.Generator, progress: float
    ) -> Iterator[dict[str, Tensor]]:
        training_data = self.training_data
        train_nodes = training_data.train_nodes
        policy_nodes = self.policy_nodes
        h = self.model.encoder(self.x)
        logits = self.model.output(h)
        log_probabilities = logits.log_softmax(1)[:, None].expand_as(self.soft_labels)
        divergences = F.kl_div(log_probabilities, self.soft_labels, reduction="none").sum(2)
        states = self.aggregation(self.graph, h.detach())
        entropy_weight = float(np.interp(progress, *_ENTROPY_SCHEDULE))
        self._train_policy(states[policy_nodes], divergences[policy_nodes].detach(), entropy_weight)
        actions = self.policy(states).argmax(1, keepdim=True)
        losses = F.pad(divergences, (0, 1)).gather(1, actions)[:, 0]
        losses[train_nodes] = F.cross_entropy(
            logits[train_nodes], training_data.targets[train_nodes], reduction="none"
        )
        yield {"loss": losses.mean()}

    def validate(self) -> MetricRecord:
        logits = compute_logits(self.model, self.source, self.val_nodes)
        return score_logits(logits, self.training_data, self.val_nodes)


def _train_e2gnn(
    context: BaselineContext, hyperparameters: NetworkHyperparameters, *teachers: TrainedBaseline
) -> TrainedBaseline:
    teacher_logits = torch.stack(list(map(context.compute_teacher_logits, teachers)), 1)
    trainer = NetworkTrainer(context, hyperparameters)
    width = hyperparameters.width
    model = _Student(
        trainer.features.feature_count, context.class_count, width, hyperparameters.dropout
    )
    return trainer.train_mlp(model, _E2gnnObjective(model, trainer, teacher_logits, width))


_PUBLISHED = NetworkHyperparameters(
    width=128, dropout=0.5, weight_decay=0.005, learning_rate=0.008, step_count=150
)
_LOW_REGULARIZATION = replace(_PUBLISHED, dropout=0.2, weight_decay=1e-4, step_count=300)

E2GNN_BASELINE = Baseline(
    train=_train_e2gnn,
    grid=[_PUBLISHED, _LOW_REGULARIZATION],
    large_graph_grid=[replace(_LOW_REGULARIZATION, width=256)],
    teachers=["gcn", "sage", "gat", "appnp", "sgc"],
    trains_on_validation_labels=True,
    head_kinds=["softmax"],
    is_default=False,
)
