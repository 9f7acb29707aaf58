"""Fit and describe a model's decision rule.

The rule is a `Head`: it predicts argmax over classes c of (log p_c + offset_c). The offsets are
fitted on validation nodes.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from runtime.modelfile.head import Head
from runtime.modelfile.model import ModelFile
from runtime.modelfile.regression_head import RegressionHead

from .ranking import ScoreHistogram

# Shape (2, point_count, 4): the validation precision-recall curve with each class as the positive.
CURVES_TENSOR = "validation.curves"
_CURVE_POINT_COUNT = 256
# A relative prior is class_prior * class_count, so 1 for a uniform distribution. Below the first
# bound, argmax would hardly ever predict the class. Between the two, its offset is scaled down.
_MAX_RARE_RELATIVE_PRIOR = 0.25
_MIN_COMMON_RELATIVE_PRIOR = 0.5
# Of two classes, class 0 is the positive one if its prior is below this. Otherwise class 1 is.
_MIN_BALANCED_PRIOR = 0.45
# A rare class has few validation labels, so F1 is computed against soft labels. In those, the
# calibrated probabilities have at least this weight, and count as at least this many labels.
_MIN_SMOOTHING_WEIGHT = 0.5
_SMOOTHING_PSEUDO_COUNT = 10
# With three or more classes, the offsets may lower accuracy by this / class_count². Without the
# bound, each class of a long tail would cost a little, and together several percentage points.
_ACCURACY_BUDGET = 0.2
# Rows with links keep this fraction of their best F1, whichever offset suits rows without links.
_MIN_RELATIVE_F1 = 0.9
MIN_PROBABILITY = 1e-30  # keeps logarithms and quotients finite
MAX_PROBABILITY = 1 - 1e-12  # keeps log(1 - p) finite


class ValidationSet(NamedTuple):
    """A model's predicted probabilities for validation nodes, and those nodes' labels."""

    probabilities: np.ndarray  # (row_count, class_count)
    labels: np.ndarray  # (row_count,) class indices, or a (row_count, class_count) mask


def has_rare_class(class_prior: np.ndarray) -> bool:
    """Return True if a class's prior is under a quarter of the uniform prior, 1 / class_count."""
    return bool(class_prior.min() < _MAX_RARE_RELATIVE_PRIOR / len(class_prior))


def fit_head(
    probabilities: np.ndarray,
    labels: np.ndarray,
    class_prior: np.ndarray,
    unlinked: ValidationSet | None = None,
) -> Head:
    """Return the head whose offsets maximize each rare class's F1 on validation nodes.

    Without a rare class, the head has no offsets and predicts the most probable class.

    Args:
        probabilities: Predictions for validation nodes, shape (row_count, class_count).
        labels: Class indices, shape (row_count,), or a multi-label mask like `probabilities`.
        class_prior: Each class's fraction of the training labels, shape (class_count,).
        unlinked: For a model with links, its predictions without them. One head serves both.
    """
    validation_sets = [ValidationSet(probabilities, labels), *([unlinked] if unlinked else [])]
    if labels.ndim == 2:
        return _fit_multilabel_head(validation_sets)
    class_count = len(class_prior)
    positive_index = 0 if class_count == 2 and class_prior[0] < _MIN_BALANCED_PRIOR else 1
    rarity = _compute_rarity(class_prior)
    if not rarity.any() or not len(labels):
        return Head(positive_index=positive_index)
    log_probabilities = [
        np.log(np.maximum(validation_set.probabilities, MIN_PROBABILITY), dtype=float)
        for validation_set in validation_sets
    ]
    margins_by_set = list(map(_compute_margins, log_probabilities))
    soft_labels_by_set = list(map(_smooth_labels, validation_sets))
    offsets = np.zeros(class_count)
    for class_index in np.flatnonzero(rarity):
        offset = _find_best_offset(
            [margins[:, class_index] for margins in margins_by_set],
            [soft_labels[:, class_index] for soft_labels in soft_labels_by_set],
        )
        offsets[class_index] = rarity[class_index] * max(offset, 0.0)

    def compute_accuracy(offset_scale: float) -> float:
        predicted_labels = (log_probabilities[0] + offset_scale * offsets).argmax(1)
        return float(soft_labels_by_set[0][np.arange(len(labels)), predicted_labels].mean())

    if class_count > 2:
        min_accuracy = compute_accuracy(0) - rarity.max() * _ACCURACY_BUDGET / class_count**2
        scales = np.linspace(1, 0, 9)
        offsets *= next(scale for scale in scales if compute_accuracy(scale) >= min_accuracy)
    return Head(offsets=offsets.tolist() if offsets.any() else None, positive_index=positive_index)


def _compute_rarity(class_prior: np.ndarray) -> np.ndarray:
    """Return each class's offset scale: 1 if it is rare, 0 if it is common, linear in between."""
    relative_prior = class_prior * len(class_prior)
    return np.interp(relative_prior, [_MAX_RARE_RELATIVE_PRIOR, _MIN_COMMON_RELATIVE_PRIOR], [1, 0])


def _compute_margins(log_probabilities: np.ndarray) -> np.ndarray:
    """Return, for each row and class, the largest other log-probability minus this class's."""
    runner_up, maximum = np.partition(log_probabilities, -2, axis=1)[:, -2:].T[:, :, None]
    other_maximum = np.where(log_probabilities == maximum, runner_up, maximum)
    return np.asarray(other_maximum - log_probabilities)


def _smooth_labels(validation_set: ValidationSet) -> np.ndarray:
    """Return weight * probabilities + (1 - weight) * one_hot(labels)."""
    probabilities, labels = validation_set
    min_class_size = np.bincount(labels, minlength=probabilities.shape[1]).min()
    pseudo_count_weight = _SMOOTHING_PSEUDO_COUNT / (_SMOOTHING_PSEUDO_COUNT + min_class_size)
    weight = max(_MIN_SMOOTHING_WEIGHT, pseudo_count_weight)
    soft_labels = weight * probabilities
    soft_labels[np.arange(len(labels)), labels] += 1 - weight
    return np.asarray(soft_labels)


def _fit_multilabel_head(validation_sets: list[ValidationSet]) -> Head:
    """Fit one threshold for all classes, which is what maximizes micro F1."""
    weight = _MIN_SMOOTHING_WEIGHT
    margins_by_set = []
    soft_labels_by_set = []
    for probabilities, labels in validation_sets:
        clipped = np.clip(probabilities.astype(float), MIN_PROBABILITY, MAX_PROBABILITY).ravel()
        margins_by_set.append(np.log1p(-clipped) - np.log(clipped))
        soft_labels_by_set.append(weight * clipped + (1 - weight) * labels.ravel())
    offset = _find_best_offset(margins_by_set, soft_labels_by_set)
    return Head(kind="sigmoid", offsets=[offset] * validation_sets[0].labels.shape[1])


def _find_best_offset(
    margins_by_set: list[np.ndarray], soft_labels_by_set: list[np.ndarray]
) -> float:
    """Return the offset that maximizes F1 when rows with margin < offset are predicted positive.

    Both lists hold one (row_count,) array per validation set. With two sets, the objective is the
    sum of each set's F1 divided by its maximum. The offset lies midway between two margins, so that
    no validation row is on the decision boundary.
    """
    distinct_margins, inverse = np.unique(np.concatenate(margins_by_set), return_inverse=True)
    distinct_count = len(distinct_margins)
    if distinct_count < 2:
        return 0.0
    set_ends = np.cumsum([len(margins) for margins in margins_by_set[:-1]], dtype=int)
    indices_by_set = np.split(inverse, set_ends)
    relative_f1_by_set = []
    for margin_indices, soft_labels in zip(indices_by_set, soft_labels_by_set, strict=True):
        true_positive_counts = np.bincount(margin_indices, soft_labels, distinct_count).cumsum()
        predicted_counts = np.bincount(margin_indices, minlength=distinct_count).cumsum()
        denominators = predicted_counts + true_positive_counts[-1] + MIN_PROBABILITY
        f1 = 2 * true_positive_counts / denominators
        f1 = f1[:-1]  # the last candidate would predict every row positive
        relative_f1_by_set.append(f1 / (f1.max() + MIN_PROBABILITY))
    is_allowed = relative_f1_by_set[0] >= min(_MIN_RELATIVE_F1, relative_f1_by_set[0].max())
    best_index = int(np.where(is_allowed, np.sum(relative_f1_by_set, axis=0), -1).argmax())
    return float(distinct_margins[best_index : best_index + 2].mean())


def attach_head(model: ModelFile, head: Head, validation_set: ValidationSet) -> ModelFile:
    """Return a copy of `model` with `head`, which was fitted on `validation_set`.

    A binary model also gets its validation precision-recall curves, from which `ThresholdOverride`
    meets a requested precision without the validation data.
    """
    curve_tensors = {}
    if len(model.classes) == 2 and head.kind == "softmax":
        curve_tensors[CURVES_TENSOR] = _compute_precision_recall_curves(validation_set)
    return replace(replace_head(model, head), extra_tensors=model.extra_tensors | curve_tensors)


def replace_head(model: ModelFile, head: Head) -> ModelFile:
    """Return a copy of `model` with the decision rule of `head` and its existing label noise."""
    return replace(model, head=replace(head, label_noise=model.head.label_noise))


def _compute_precision_recall_curves(validation_set: ValidationSet) -> np.ndarray:
    probabilities, labels = validation_set
    histograms = [ScoreHistogram.from_scores(probabilities[:, i], labels == i) for i in (0, 1)]
    return np.stack(
        [histogram.compute_precision_recall_curve(_CURVE_POINT_COUNT) for histogram in histograms]
    )


def describe_decision_rule(model: ModelFile) -> str:
    """Return a phrase that completes the sentence "The model predicts ..."."""
    head = model.head
    if isinstance(head, RegressionHead):
        return _describe_regression(head)
    if head.is_multilabel:
        return f"every class whose probability is above {head.thresholds.max():.4g}"
    if len(model.classes) == 2:
        positive_class = model.classes[head.positive_index]
        return f"{positive_class!r} when its probability is above {head.threshold:.4g}"
    offset_by_class = zip(model.classes, head.offsets or (), strict=False)
    if rare_classes := ", ".join(repr(label) for label, offset in offset_by_class if offset):
        return f"the most probable class, after upweighting the rare {rare_classes}"
    return "the most probable class"


def _describe_regression(head: RegressionHead) -> str:
    if head.loss == "mae":
        return f"the label's median, {_format_range(head.edges[0], head.edges[-1])}"
    minimum, maximum = np.clip([head.edges[0], head.edges[-1]], *head.bounds)
    description = f"the label's mean, {_format_range(minimum, maximum)}"
    if (minimum, maximum) != (head.edges[0], head.edges[-1]):
        description += ", to which outliers that it cannot predict are clipped"
    return description


def _format_range(minimum: float, maximum: float) -> str:
    """Return the range with six significant digits, or as many as its integer part has."""
    digit_count = int(np.clip(len(f"{max(-minimum, maximum):.0f}"), 6, 15))
    return f"from {minimum:,.{digit_count}g} to {maximum:,.{digit_count}g}"
