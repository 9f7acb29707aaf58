"""The quantity that is explained: one class's log-odds, or a regression's prediction.

For a sigmoid the log-odds are the class's logit. For a softmax they are that logit minus the
log-sum-exp of the other logits, which does not change if a constant is added to all of them. No
other module here depends on the task.
"""

import math
from typing import NamedTuple

import numpy as np

from ..engines import numpy_ops
from ..modelfile.head import Head
from ..modelfile.model import Label, ModelFile
from ..modelfile.regression_head import RegressionHead

_MASKED_LOGIT = -1e300  # unlike infinity, it can be subtracted from itself
_MIN_DIFFERENCE = 1e-7  # replaces a smaller denominator of a difference quotient


class Target(NamedTuple):
    """The explained quantity of each row.

    Attributes:
        values: Its value for the row, shape (row_count,).
        baseline_values: Its value for the baseline, shape (row_count,).
        multipliers: Shape (row_count, class_count). Their dot product with
            logits - baseline_logits is values - baseline_values.
    """

    values: np.ndarray
    baseline_values: np.ndarray
    multipliers: np.ndarray


def select_target(
    model: ModelFile,
    logits: np.ndarray,
    baseline_logits: np.ndarray,
    class_indices: np.ndarray | None,
) -> tuple[Target, list[Label]]:
    """Return the explained quantity and label of each row, by default those of its prediction.

    `logits` has shape (row_count, class_count), and `baseline_logits` (class_count,).
    """
    head = model.head
    if isinstance(head, RegressionHead):
        target = _compute_prediction_target(head, logits, baseline_logits)
        return target, target.values.tolist()
    if class_indices is None:
        class_indices = _select_classes(head, logits)
    labels = [model.classes[index] for index in class_indices.tolist()]
    return _compute_log_odds_target(head, logits, baseline_logits, class_indices), labels


def _compute_prediction_target(
    head: RegressionHead, logits: np.ndarray, baseline_logits: np.ndarray
) -> Target:
    """Return a regression's prediction as the explained quantity.

    The logits change from the baseline's to the row's, one after another. A logit's multiplier is
    the slope of the prediction in its own step, so the changes add up for a median too.
    """
    row_count, bin_count = logits.shape
    differences = logits - baseline_logits.astype(np.float64)
    differences[np.abs(differences) < _MIN_DIFFERENCE] = _MIN_DIFFERENCE
    path = baseline_logits + np.tri(bin_count + 1, bin_count, -1) * differences[:, None]
    probabilities = numpy_ops.compute_sigmoid(path).reshape(-1, bin_count)
    values = head.compute_unrounded(probabilities).reshape(row_count, -1)
    return Target(values[:, -1], values[:, 0], np.diff(values) / differences)


def _select_classes(head: Head, logits: np.ndarray) -> np.ndarray:
    """Return each row's predicted class or, of a multi-label head, its highest-ranked one."""
    if head.offsets is None:
        return logits.argmax(1)
    if head.label_noise:
        return head.decide(head.add_label_noise(numpy_ops.compute_softmax(logits)))
    return np.asarray((logits + head.offsets).argmax(1))


def _compute_log_odds_target(
    head: Head, logits: np.ndarray, baseline_logits: np.ndarray, class_indices: np.ndarray
) -> Target:
    """Return the log-odds of the class `class_indices[i]` in row i."""
    class_count = len(baseline_logits)
    is_explained = class_indices[:, None] == np.arange(class_count)
    if head.is_multilabel or class_count == 2:  # the log-odds are linear in the logits
        multipliers = np.where(is_explained, 1.0, 0.0 if head.is_multilabel else -1.0)
        values = np.vecdot(multipliers, logits)
        target = Target(values, np.vecdot(multipliers, baseline_logits), multipliers)
    else:
        target = _compare_with_other_classes(logits, baseline_logits, is_explained)
    return _add_label_noise(target, head.label_noise, class_count) if head.label_noise else target


def _compare_with_other_classes(
    logits: np.ndarray, baseline_logits: np.ndarray, is_explained: np.ndarray
) -> Target:
    """Return the explained logit minus the log-sum-exp of the others.

    The change in a log-sum-exp is exactly a weighted mean of the changes in its inputs. An input's
    weight is the logarithmic mean, (p - q) / (log p - log q), of its softmax before and after.
    """
    both_logits = np.empty((2, *logits.shape))
    both_logits[0] = logits
    both_logits[1] = baseline_logits
    log_softmax = np.where(is_explained, _MASKED_LOGIT, both_logits)
    log_sums = np.logaddexp.reduce(log_softmax, 2)
    log_softmax -= log_sums[..., None]
    distances = np.maximum(np.abs(log_softmax[0] - log_softmax[1]), _MIN_DIFFERENCE)
    weights = np.exp(np.maximum(log_softmax[0], log_softmax[1])) * np.expm1(-distances) / distances
    log_odds = np.vecdot(both_logits, is_explained) - log_sums
    multipliers = is_explained - weights / np.add.reduce(weights, 1, keepdims=True)
    return Target(log_odds[0], log_odds[1], multipliers)


def _add_label_noise(target: Target, label_noise: float, class_count: int) -> Target:
    """Return `target` for the probabilities of `Head.add_label_noise`, by the rescale rule."""
    # With noise, the odds r become ((1 - b) r + a) / (b r + 1 - a).
    a = label_noise / class_count
    b = label_noise - a
    differences = target.values - target.baseline_values
    differences[np.abs(differences) < _MIN_DIFFERENCE] = _MIN_DIFFERENCE
    log_odds = np.array([target.baseline_values + differences, target.baseline_values])
    numerators = np.logaddexp(log_odds + math.log1p(-b), math.log(a))
    values, baseline_values = numerators - np.logaddexp(log_odds + math.log(b), math.log1p(-a))
    slopes = (values - baseline_values) / differences
    return Target(values, baseline_values, target.multipliers * slopes[:, None])
