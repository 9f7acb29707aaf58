"""Stack the teachers' predictions, with weights and a class bias fitted on validation nodes.

    log_probabilities = log_softmax(Σ_k weights[k] * teacher_log_probabilities[k] + bias)

The bias corrects for training labels whose class frequencies differ from the graph's, as when every
class has the same number of labels. Multilabel data uses logits in place of log-probabilities.
"""

import numpy as np
import torch
from torch import Tensor

from cmlp_dgl.training import stacking, validation
from cmlp_dgl.training.training_data import TrainingData

from .pagerank import propagate_pagerank
from .propagated_features import iter_column_slices

# L2 penalties on (weights - 1 / prediction_count) and on the bias. They are added to the summed
# cross-entropy, so each is worth about that many validation nodes.
_WEIGHT_L2_STRENGTH = 20.0
_BIAS_L2_STRENGTH = 5.0
_MAX_ABS_LOG_ODDS = 12  # clipping to this keeps any one teacher from ruling out a class
_FOLD_COUNT = 3


class TeacherStack:
    """Collects calibrated predictions, each both unchanged and smoothed over the graph.

    Attributes:
        predictions: float16 log-odds by name, shape (graph_node_count, class_count). Logarithms
            preserve a rare class's small probabilities at that precision.
    """

    def __init__(self, training_data: TrainingData) -> None:
        self._training_data = training_data
        self._task = training_data.task
        self._val_nodes = validation.subsample_nodes(training_data, training_data.val_nodes)
        self.predictions: dict[str, Tensor] = {}

    def add_prediction(self, name: str, logits: Tensor) -> None:
        """Calibrate and add `logits`, and a smoothed copy if the graph has edges."""
        self.predictions[name] = self._calibrate_logits(logits)
        if self._training_data.graph.edge_count:
            smoothed_logits = self._smooth_logits(self.predictions[name])
            self.predictions[f"{name}, smoothed"] = self._calibrate_logits(smoothed_logits)

    def _calibrate_logits(self, logits: Tensor) -> Tensor:
        nodes = self._val_nodes
        temperature = validation.fit_temperature(logits[nodes], self._training_data, nodes)
        log_odds = self._task.normalize_logits(logits / temperature)
        return log_odds.clamp_(-_MAX_ABS_LOG_ODDS, _MAX_ABS_LOG_ODDS).half()

    def _smooth_logits(self, logits: Tensor) -> Tensor:
        """Apply the smoothing step of Correct and Smooth (Huang et al. 2021) to the soft labels."""
        adjacency = self._training_data.normalized_adjacency
        row_sums = propagate_pagerank(adjacency, torch.ones(len(logits), 1, device=logits.device))
        output = self._training_data.build_soft_labels(logits)
        for columns in iter_column_slices(output):
            probabilities = propagate_pagerank(adjacency, output[:, columns].float()) / row_sums
            output[:, columns] = self._task.compute_log_odds(probabilities, 1e-4)
        return output

    def _get_logits(self, names: list[str], nodes: np.ndarray) -> np.ndarray:
        """Return predictions as an array of shape (len(names), len(nodes), class_count)."""
        return np.stack([self.predictions[name][nodes].float().cpu().numpy() for name in names])

    def _fit_weights(self, names: list[str], nodes: np.ndarray) -> stacking.StackingModel:
        """Fit weights that are regularized toward the uniform average."""
        return stacking.fit_stacking_model(
            self._task,
            self._get_logits(names, nodes),
            self._training_data.get_one_hot_labels(nodes),
            prior_weights=np.full(len(names), 1 / len(names)),
            l2_strength=_WEIGHT_L2_STRENGTH,
            bias_l2_strength=_BIAS_L2_STRENGTH,
            device=self._training_data.device,
        )

    def compute_cross_validation_loss(self, names: list[str]) -> float:
        """Return the summed out-of-fold loss of stacking the predictions in `names`."""
        total_loss = 0.0
        for fold in range(_FOLD_COUNT):
            indices = slice(fold, None, _FOLD_COUNT)
            model = self._fit_weights(names, np.delete(self._val_nodes, indices))
            nodes = self._val_nodes[indices]
            logits = model.combine_logits(self._get_logits(names, nodes))
            targets = self._training_data.get_one_hot_labels(nodes)
            total_loss += stacking.compute_row_losses(self._task, logits, targets).sum()
        return total_loss

    def combine_predictions(self, names: list[str]) -> tuple[Tensor, dict[str, float]]:
        """Stack the predictions in `names`. Return the float16 log-odds, and each one's weight."""
        model = self._fit_weights(names, self._val_nodes)
        weight_by_name = dict(zip(names, model.weights.tolist(), strict=True))
        logits = torch.from_numpy(model.bias).to(self.predictions[names[0]])
        for name, weight in weight_by_name.items():
            logits = logits.add(self.predictions[name], alpha=weight)
        return self._task.normalize_logits(logits), weight_by_name

    def compute_soft_labels(self) -> Tensor:
        """Return the stack's current probabilities, with the true labels for training nodes."""
        logits, _ = self.combine_predictions(list(self.predictions))
        return self._training_data.build_soft_labels(logits)

    def compute_metrics(self, name: str) -> dict[str, float]:
        """Return the validation metrics of the prediction `name`."""
        (logits,) = self._get_logits([name], self._val_nodes)
        return validation.compute_metrics(logits, self._training_data, self._val_nodes)
