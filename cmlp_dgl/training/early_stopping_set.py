"""The nodes that an inductive student does not train on, for early stopping and model selection.

A few dozen validation labels are too few to detect overfitting. The teachers predict every node,
so the set is filled up with unlabeled nodes and the teachers' soft labels.
"""

import numpy as np
import torch
from torch import Tensor, nn

from . import stacking, validation
from .features import FeatureSource, compute_logits
from .loop import MetricRecord
from .training_data import TrainingData

# Unlabeled nodes are added until the set has this many nodes, but at most half of them, and at most
# this fraction of the graph's nodes.
_TARGET_NODE_COUNT = 2000
_MAX_GRAPH_FRACTION = 1 / 7


class EarlyStoppingSet:
    """Nodes that are excluded from the student's training, with the targets that score it.

    Args:
        training_data: The graph and labels.
        soft_labels: The teachers' probabilities, shape (graph_node_count, class_count).
        seed: Seeds the sample of unlabeled nodes.

    Attributes:
        nodes: Validation nodes, followed by unlabeled nodes.
        targets: Shape (len(nodes), class_count): one-hot labels for the validation nodes, and
            `soft_labels` for the rest.
        student_train_nodes: The graph's nodes that are neither validation nodes nor in `nodes`,
            in random order.
    """

    def __init__(self, training_data: TrainingData, soft_labels: Tensor, seed: int) -> None:
        self.training_data = training_data
        self._val_nodes = validation.subsample_nodes(training_data, training_data.all_val_nodes)
        rng = np.random.default_rng([seed, 2])
        unlabeled_nodes = np.flatnonzero(training_data.labels[: len(soft_labels)] < 0)
        added_count = min(
            len(unlabeled_nodes) / 2,
            _MAX_GRAPH_FRACTION * len(soft_labels),
            max(_TARGET_NODE_COUNT - len(self._val_nodes), 0),
        )
        added_nodes, other_nodes = np.split(rng.permutation(unlabeled_nodes), [int(added_count)])
        self.nodes = np.concatenate([self._val_nodes, added_nodes])
        self.targets = np.vstack(
            [
                training_data.get_one_hot_labels(self._val_nodes),
                soft_labels[added_nodes].float().cpu().numpy(),
            ]
        )
        self.student_train_nodes = rng.permutation(
            np.concatenate([training_data.train_nodes, other_nodes])
        )

    def compute_losses(self, logits: np.ndarray) -> np.ndarray:
        """Return the cross-entropy on each of `nodes`, from their `logits`."""
        return stacking.compute_row_losses(self.training_data.task, logits, self.targets)

    def compute_validation_metrics(self, logits: np.ndarray) -> dict[str, float]:
        """Return `validation.compute_metrics` of the validation nodes, from logits for `nodes`."""
        val_logits = logits[: len(self._val_nodes)]
        return validation.compute_metrics(val_logits, self.training_data, self._val_nodes)

    def score_model(self, model: nn.Module, source: FeatureSource) -> MetricRecord:
        """Return the metrics, and as "score" the negative cross-entropy at the best temperature.

        The temperature is free because the logits are calibrated after training.
        """
        logits = compute_logits(model, source, self.nodes)
        targets = torch.from_numpy(self.targets).to(logits)
        calibrated_logits = logits / self.training_data.task.fit_temperature(logits, targets)
        return {
            "score": -self.training_data.task.compute_mean_loss(calibrated_logits, targets).item(),
            **validation.compute_task_metrics(
                logits[: len(self._val_nodes)], self.training_data, self._val_nodes
            ),
        }
