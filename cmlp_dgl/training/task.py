"""The link function, loss and score of each kind of target.

"Log-odds" here are normalized logits: log(p) for a single-label task, and log(p / (1 - p)) for a
multi-label task or a regression. Both can be weighted, summed and divided by a temperature.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from scipy.special import entr, expit, softmax
from torch import Tensor

from cmlp_dgl.data.regression_target import RegressionTarget
from cmlp_dgl.data.target import TargetSpec
from cmlp_dgl.metrics import decision_rule
from cmlp_dgl.metrics.conformal import fit_regression_head
from cmlp_dgl.metrics.decision_rule import ValidationSet
from cmlp_dgl.metrics.regression_metrics import compute_errors
from runtime.modelfile.head import Head
from runtime.modelfile.regression_head import RegressionHead

_BRIER_WEIGHT = 0.25  # of the Brier score in the single-label validation score
# Below this many classes, `log_softmax` is much faster on the transposed logits.
_TRANSPOSED_SOFTMAX_THRESHOLD = 16
_MIN_LATER_ROW_COUNT = 100  # which estimate a coverage of 90% with a standard error of 3 points
LOGIT_SCALE_BOUNDS = (0.02, 50.0)


def _find_best_scale(compute_loss: Callable[[float], float]) -> float:
    """Return the factor in `LOGIT_SCALE_BOUNDS` that minimizes the unimodal `compute_loss`."""
    result = minimize_scalar(
        lambda log_scale: compute_loss(float(np.exp(log_scale))),
        bounds=np.log(LOGIT_SCALE_BOUNDS),
        options={"xatol": 1e-3},
    )
    return float(np.exp(result.x))


class Task(ABC):
    """The operations that differ between single-label classification, multi-label and regression.

    Logits, log-odds and probabilities have shape (row_count, class_count). Unless stated
    otherwise, `targets` are probabilities or rows of `TrainingData.targets`.
    """

    is_multilabel: bool  # whether each output is a sigmoid, as in a regression too
    metric_name = "accuracy"

    @abstractmethod
    def compute_probabilities(self, logits: Tensor) -> Tensor:
        """Apply the softmax or the sigmoid."""

    @abstractmethod
    def normalize_logits(self, logits: Tensor) -> Tensor:
        """Convert arbitrary logits to log-odds."""

    @abstractmethod
    def compute_odds[T: (np.ndarray, Tensor)](self, probabilities: T, complements: T) -> T:
        """Return exp(log-odds), from each class's probability and that of its absence."""

    @abstractmethod
    def compute_row_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return each row's cross-entropy, shape (row_count,)."""

    @abstractmethod
    def compute_metric(self, logits: np.ndarray, targets: np.ndarray) -> float:
        """Return the metric `metric_name`, for display. `targets` must be probabilities."""

    @abstractmethod
    def compute_score(self, logits: Tensor, targets: Tensor, class_prior: np.ndarray) -> float:
        """Return the validation score to maximize. `targets` must be true labels."""

    @abstractmethod
    def sum_class_codes(self, class_codes: Tensor, targets: Tensor) -> Tensor:
        """Return the sum of the rows of `class_codes` for each row's true labels, `targets`."""

    def select_head_rows(self, later_mask: np.ndarray) -> np.ndarray | slice:
        """Return the validation rows for `fit_head`, given those after the training period."""
        return slice(None)

    def fit_head(self, validation_set: ValidationSet, class_prior: np.ndarray) -> Head:
        """Return the head that turns probabilities into predictions."""
        return decision_rule.fit_head(*validation_set, class_prior)

    def center_logits[T: (np.ndarray, Tensor)](self, logits: T) -> T:
        """Remove any shift along the last axis that changes no probability."""
        return logits

    def build_centering_matrix(self, class_count: int) -> np.ndarray:
        """Return M such that `logits @ M` is `center_logits(logits)`."""
        return self.center_logits(np.eye(class_count, dtype=np.float32))

    def compute_log_odds(self, probabilities: Tensor, floor: float) -> Tensor:
        """Convert probabilities to log-odds, adding `floor` to the argument of each logarithm."""
        return self.compute_odds(probabilities + floor, (1 - probabilities).clip(0) + floor).log()

    def compute_mean_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the mean cross-entropy over the rows."""
        return self.compute_row_losses(logits, targets).mean()

    def fit_temperature(self, logits: Tensor, targets: Tensor) -> float:
        """Return the T that minimizes the cross-entropy of `logits / T` (Guo et al., 2017).

        `targets` must be probabilities. Label smoothing of 1 / (row_count + 2) assumes one more
        error than was observed, so that T has an optimum even at perfect accuracy.
        """
        uniform = self.compute_probabilities(torch.zeros_like(logits[:1]))
        targets = targets.lerp(uniform, 1 / (len(targets) + 2))
        return _find_best_scale(
            lambda temperature: self.compute_mean_loss(logits / temperature, targets).item()
        )

    def match_confidence(self, logits: np.ndarray, targets: np.ndarray) -> float:
        """Return the scale of `logits` at which the mean confidence equals the accuracy.

        Only exclusive classes have a top class whose confidence to match. Otherwise it is 1.
        """
        return 1.0


class SingleLabelTask(Task):
    """Each node has exactly one class: softmax and categorical cross-entropy."""

    is_multilabel = False

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def normalize_logits(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(1)

    def compute_odds[T: (np.ndarray, Tensor)](self, probabilities: T, complements: T) -> T:
        return probabilities

    def compute_row_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        if targets.ndim == 1:
            return F.cross_entropy(logits, targets, reduction="none")
        if logits.shape[1] < _TRANSPOSED_SOFTMAX_THRESHOLD:
            return -(logits.T.log_softmax(0) * targets.T).sum(0)
        return -(logits.log_softmax(1) * targets).sum(1)

    def compute_metric(self, logits: np.ndarray, targets: np.ndarray) -> float:
        return float(np.mean(logits.argmax(1) == targets.argmax(1)))

    def sum_class_codes(self, class_codes: Tensor, targets: Tensor) -> Tensor:
        return class_codes[targets]

    def center_logits[T: (np.ndarray, Tensor)](self, logits: T) -> T:
        return logits - logits.mean(-1)[..., None]

    def match_confidence(self, logits: np.ndarray, targets: np.ndarray) -> float:
        correct_count = targets[np.arange(len(logits)), logits.argmax(1)].sum()
        accuracy = correct_count / (len(logits) + 1)  # one extra error keeps the scale finite
        return _find_best_scale(
            lambda scale: abs(softmax(scale * logits, axis=1).max(1).mean() - accuracy)
        )

    def compute_score(self, logits: Tensor, targets: Tensor, class_prior: np.ndarray) -> float:
        """Score by accuracy minus a weighted Brier score, which reduces noise on small sets.

        Both are insensitive to a rare class. So the score also subtracts the log loss, with a
        weight that is 0 for balanced classes and grows as the entropy of `class_prior` falls.
        """
        accuracy = (logits.argmax(1) == targets).float().mean().item()
        residuals = logits.softmax(1) - F.one_hot(targets, logits.shape[1])
        score = accuracy - _BRIER_WEIGHT * residuals.square().sum(1).mean().item()
        weight = 1 / entr(class_prior).sum() - 1 / np.log(len(class_prior))
        return score - float(weight) * self.compute_mean_loss(logits, targets).item()


class MultilabelTask(Task):
    """Each node has any number of classes: a sigmoid and binary cross-entropy for each class.

    A row's loss is the sum over classes, and the row is correct only if all its classes are.
    """

    is_multilabel = True

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def normalize_logits(self, logits: Tensor) -> Tensor:
        return logits

    def compute_odds[T: (np.ndarray, Tensor)](self, probabilities: T, complements: T) -> T:
        return probabilities / complements

    def compute_row_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        losses = F.binary_cross_entropy_with_logits(logits, targets.to(logits), reduction="none")
        return losses.sum(1)

    def compute_metric(self, logits: np.ndarray, targets: np.ndarray) -> float:
        return float(((logits > 0) == (targets > 0.5)).all(1).mean())

    def sum_class_codes(self, class_codes: Tensor, targets: Tensor) -> Tensor:
        return (targets.float() @ class_codes.float()).to(class_codes)

    def compute_score(self, logits: Tensor, targets: Tensor, class_prior: np.ndarray) -> float:
        """Score by the negative log loss, divided by the entropy of `class_prior`."""
        prior_entropy = (entr(class_prior) + entr(1 - class_prior)).sum() + 1e-9
        return -self.compute_mean_loss(logits, targets).item() / float(prior_entropy)


class RegressionTask(MultilabelTask):
    """Each node has a number, and a sigmoid for each bin of `head` learns if it is exceeded.

    The summed cross-entropy is a proper scoring rule for the label's whole distribution. It depends
    on little but the labels' ranks, so neither skew nor outliers dominate it.
    """

    metric_name = "r2"

    def __init__(self, head: RegressionHead) -> None:
        self.head = head

    def compute_metric(self, logits: np.ndarray, targets: np.ndarray) -> float:
        bin_widths = self.head.decoding_arrays.bin_widths
        return compute_errors(expit(logits) @ bin_widths, targets @ bin_widths)["r2"]

    def select_head_rows(self, later_mask: np.ndarray) -> np.ndarray | slice:
        """Intervals must hold on later rows, whose errors differ from the training period's."""
        return later_mask if later_mask.sum() >= _MIN_LATER_ROW_COUNT else slice(None)

    def fit_head(self, validation_set: ValidationSet, class_prior: np.ndarray) -> Head:
        return fit_regression_head(self.head, validation_set)


def create_task(target: TargetSpec) -> Task:
    """Return the loss and the score for `target`."""
    if isinstance(target, RegressionTarget):
        return RegressionTask(target.head)
    return SingleLabelTask() if target.head_kind == "softmax" else MultilabelTask()
