"""Metrics of a classifier that predicts one class per row."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from runtime.modelfile.head import Head
from runtime.modelfile.model import Label

from .calibration import compute_calibration_metrics
from .intervals import INTERVAL_QUANTILES, compute_wilson_interval
from .ranking import ScoreHistogram
from .summaries import build_metric_summary, compute_per_class_metrics

_MAX_CONFUSION_CLASS_COUNT = 200  # with more classes, the confusion matrix is omitted
# From this ratio of the largest to the smallest class size, macro F1 is listed before accuracy.
_MIN_IMBALANCE_RATIO = 3
_RESAMPLE_COUNT = 300
_RESAMPLE_GRID_SIZE = 1000  # recall steps that a bootstrap resample of the scores resolves
_CURVE_POINT_COUNT = 50  # points of the reported precision-recall curve
_MIN_BOOTSTRAP_SAMPLE_SIZE = 30  # rows; below it, the bootstrap underestimates the variance


class _RowPredictions(NamedTuple):
    """What the scorer keeps of each row. Every field has shape (row_count,)."""

    labels: np.ndarray  # -1, -2, ... for the classes that the model lacks
    predicted_labels: np.ndarray  # by the decision rule
    argmax_labels: np.ndarray
    confidences: np.ndarray  # probability of `argmax_labels`
    positive_probabilities: np.ndarray


class _SparseConfusionMatrix(NamedTuple):
    """The non-zero cells of a confusion matrix. Classes that the model lacks come last."""

    labels: np.ndarray  # (cell_count,), like `predicted_labels` and `counts`
    predicted_labels: np.ndarray
    counts: np.ndarray
    class_count: int

    @classmethod
    def from_predictions(cls, predictions: _RowPredictions, model_class_count: int) -> Self:
        labels = predictions.labels
        labels = np.where(labels < 0, model_class_count - 1 - labels, labels)
        class_count = max(int(labels.max()) + 1, model_class_count)
        cell_indices, counts = np.unique(
            labels * class_count + predictions.predicted_labels, return_counts=True
        )
        cell_labels, cell_predicted_labels = np.divmod(cell_indices, class_count)
        return cls(cell_labels, cell_predicted_labels, counts, class_count)

    def compute_macro_f1(self) -> float:
        """Return the mean F1 of the classes that occur. A class that the model lacks scores 0."""
        labels, predicted_labels, counts, class_count = self
        correct_counts = np.where(labels == predicted_labels, counts, 0)
        true_positive_counts = np.bincount(predicted_labels, correct_counts, class_count)
        predicted_counts = np.bincount(predicted_labels, counts, class_count)
        denominators = predicted_counts + np.bincount(labels, counts, class_count)
        occurs = denominators > 0
        return float((2 * true_positive_counts[occurs] / denominators[occurs]).mean())

    def resample(self, rng: np.random.Generator) -> Self:
        """Return the confusion matrix of one bootstrap resample of the rows."""
        row_count = self.counts.sum()
        return self._replace(counts=rng.multinomial(row_count, self.counts / row_count))


class SingleLabelScorer:
    """Accumulates predictions batch by batch, and computes their metrics.

    Args:
        classes: The model's classes.
        head: The decision rule that turns probabilities into labels.
    """

    def __init__(self, classes: list[Label], head: Head) -> None:
        self._classes = classes
        self._head = head
        self._batches: list[_RowPredictions] = []

    def add_batch(
        self,
        probabilities: np.ndarray,
        labels: np.ndarray,
        interval_masses: np.ndarray | None = None,
    ) -> Self:
        """Add a batch of rows, and return this scorer.

        Args:
            probabilities: Shape (row_count, class_count).
            labels: Class indices, shape (row_count,). Each class that the model lacks has its own
                negative index.
            interval_masses: Only a regression's scorer reads it.
        """
        batch = _RowPredictions(
            labels=labels,
            predicted_labels=self._head.decide(probabilities),
            argmax_labels=probabilities.argmax(1),
            confidences=probabilities.max(1),
            positive_probabilities=probabilities[:, self._head.positive_index].copy(),
        )
        self._batches.append(batch)
        return self

    def select_rows(self, selection: np.ndarray | slice) -> "SingleLabelScorer":
        """Return a scorer of the rows in `selection`, a mask, indices or a slice."""
        scorer = SingleLabelScorer(self._classes, self._head)
        scorer._batches = [_RowPredictions(*(field[selection] for field in self._merge_batches()))]
        return scorer

    def compute_point_estimates(self) -> dict[str, float]:
        """Return the primary metrics by name, without confidence intervals."""
        predictions = self._merge_batches()
        confusion = _SparseConfusionMatrix.from_predictions(predictions, len(self._classes))
        estimates = {
            "accuracy": _compute_accuracy(predictions),
            "macro_f1": confusion.compute_macro_f1(),
        }
        if histogram := self._build_score_histogram(predictions):
            estimates["average_precision"] = float(histogram.compute_average_precision())
            estimates["roc_auc"] = float(histogram.compute_roc_auc())
        return estimates

    def compute_metrics(self) -> dict[str, Any] | None:
        """Return all metrics under the keys of metrics.json, or None if there is no row.

        "leading" lists the primary metrics, each as `build_metric_summary` returns it. The most
        informative one for this class distribution comes first.
        """
        if not any(len(batch.labels) for batch in self._batches):
            return None
        predictions = self._merge_batches()
        labels = predictions.labels
        class_count = len(self._classes)
        rng = np.random.default_rng(0)
        correct_labels = labels[labels == predictions.predicted_labels]
        true_positive_counts = np.bincount(correct_labels, minlength=class_count)
        label_counts = np.bincount(labels[labels >= 0], minlength=class_count)
        predicted_counts = np.bincount(predictions.predicted_labels, minlength=class_count)
        class_sizes = np.unique(labels, return_counts=True)[1]
        majority_fraction = int(class_sizes.max()) / len(labels)
        primary_metrics = [
            _summarize_accuracy(predictions, majority_fraction),
            _summarize_macro_f1(predictions, class_count, class_sizes, majority_fraction, rng),
        ]
        if class_sizes.max() >= _MIN_IMBALANCE_RATIO * class_sizes.min():
            primary_metrics.reverse()
        binary_metrics: dict[str, Any] = {"roc_auc": None, "average_precision": None}
        if class_count == 2:
            binary_metrics["positive"] = self._classes[self._head.positive_index]
            binary_metrics["positives"] = int(label_counts[self._head.positive_index])
            if histogram := self._build_score_histogram(predictions):
                primary_metrics = _summarize_ranking_metrics(histogram, rng) + primary_metrics
                curve = histogram.compute_precision_recall_curve(_CURVE_POINT_COUNT)
                binary_metrics["precision_recall"] = curve[:, 1:3].tolist()
        is_argmax_correct = labels == predictions.argmax_labels
        return {
            "nodes": len(labels),
            "unknown_labels": int((labels < 0).sum()),
            **binary_metrics,
            **{summary["metric"]: summary["value"] for summary in primary_metrics},
            "leading": primary_metrics,
            **compute_calibration_metrics(predictions.confidences, is_argmax_correct),
            "per_class": compute_per_class_metrics(
                self._classes, true_positive_counts, label_counts, predicted_counts
            ),
            "confusion": _compute_confusion_matrix(predictions, class_count),
        }

    def _merge_batches(self) -> _RowPredictions:
        """Replace the stored batches with their concatenation, and return it."""
        if len(self._batches) > 1:
            fields = map(np.concatenate, zip(*self._batches, strict=True))
            self._batches = [_RowPredictions(*fields)]
        return self._batches[0]

    def _build_score_histogram(self, predictions: _RowPredictions) -> ScoreHistogram | None:
        """Return None unless the model has two classes and both occur in the labels."""
        labels = predictions.labels
        if len(self._classes) != 2 or not all((labels == label).any() for label in (0, 1)):
            return None
        positive_mask = labels == self._head.positive_index
        return ScoreHistogram.from_scores(predictions.positive_probabilities, positive_mask)


def _compute_bootstrap_bounds(
    estimate: float, resampled_estimates: np.ndarray, sample_size: int
) -> list[float]:
    """Return the percentile bounds, and the Wilson bounds where the bootstrap is too narrow.

    It is for a small `sample_size`, and for an `estimate` of 0 or 1, which no resample changes.
    """
    bounds: list[float] = np.quantile(resampled_estimates, INTERVAL_QUANTILES).tolist()
    if sample_size < _MIN_BOOTSTRAP_SAMPLE_SIZE or estimate in (0, 1):
        bounds += compute_wilson_interval(estimate, sample_size)
    return bounds


def _compute_accuracy(predictions: _RowPredictions) -> float:
    return float(np.mean(predictions.labels == predictions.predicted_labels))


def _summarize_accuracy(predictions: _RowPredictions, majority_fraction: float) -> dict[str, Any]:
    accuracy = _compute_accuracy(predictions)
    bounds = compute_wilson_interval(accuracy, len(predictions.labels))
    return build_metric_summary("accuracy", accuracy, bounds, majority_fraction)


def _summarize_macro_f1(
    predictions: _RowPredictions,
    model_class_count: int,
    class_sizes: np.ndarray,
    majority_fraction: float,
    rng: np.random.Generator,
) -> dict[str, Any]:
    """Return macro F1 with a bootstrap interval. `class_sizes` covers the classes that occur."""
    confusion = _SparseConfusionMatrix.from_predictions(predictions, model_class_count)
    macro_f1 = confusion.compute_macro_f1()
    resampled_estimates = np.array(
        [confusion.resample(rng).compute_macro_f1() for _ in range(_RESAMPLE_COUNT)]
    )
    observed_class_count = len(class_sizes)
    baseline = 2 * majority_fraction / (1 + majority_fraction) / observed_class_count
    # The sample size at which one proportion has the variance of the mean of per-class recalls.
    effective_sample_size = math.ceil(observed_class_count**2 / (1 / class_sizes).sum())
    bounds = _compute_bootstrap_bounds(macro_f1, resampled_estimates, effective_sample_size)
    # A larger sample would contain unobserved classes, whose F1 may all be 0.
    total_class_count = observed_class_count + _estimate_unobserved_class_count(class_sizes)
    lower_bound = observed_class_count / total_class_count * min(bounds)
    return build_metric_summary("macro_f1", macro_f1, [lower_bound, max(bounds)], baseline)


def _estimate_unobserved_class_count(class_sizes: np.ndarray) -> float:
    """Return the bias-corrected Chao1 estimate, from the row counts of the observed classes."""
    singleton_count = np.count_nonzero(class_sizes == 1)
    doubleton_count = np.count_nonzero(class_sizes == 2)
    return float(singleton_count * (singleton_count - 1) / (2 * (doubleton_count + 1)))


def _summarize_ranking_metrics(
    histogram: ScoreHistogram, rng: np.random.Generator
) -> list[dict[str, Any]]:
    """Return average precision and ROC AUC, each with a bootstrap interval."""
    resamples = histogram.resample(_RESAMPLE_COUNT, _RESAMPLE_GRID_SIZE, rng)
    positive_count = histogram.positive_counts.sum()
    negative_count = histogram.negative_counts.sum()
    positive_fraction = positive_count / (positive_count + negative_count)
    minority_count = int(min(positive_count, negative_count))
    summaries = []
    for metric, compute_metric, baseline in (
        ("average_precision", ScoreHistogram.compute_average_precision, positive_fraction),
        ("roc_auc", ScoreHistogram.compute_roc_auc, 0.5),
    ):
        estimate = float(compute_metric(histogram))
        bounds = _compute_bootstrap_bounds(estimate, compute_metric(resamples), minority_count)
        summaries.append(build_metric_summary(metric, estimate, bounds, baseline))
    return summaries


def _compute_confusion_matrix(
    predictions: _RowPredictions, class_count: int
) -> list[list[int]] | None:
    """Return row counts by [label][predicted label], without the classes that the model lacks."""
    if class_count > _MAX_CONFUSION_CLASS_COUNT:
        return None
    model_class_mask = predictions.labels >= 0
    cell_indices = predictions.labels * class_count + predictions.predicted_labels
    counts = np.bincount(cell_indices[model_class_mask], minlength=class_count**2)
    return list(counts.reshape(class_count, class_count).tolist())
