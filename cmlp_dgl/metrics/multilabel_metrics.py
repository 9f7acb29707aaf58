"""Metrics of a multi-label classifier."""

from typing import Any, Self

import numpy as np

from runtime.modelfile.head import Head
from runtime.modelfile.model import Label

from .calibration import compute_calibration_metrics
from .intervals import compute_bootstrap_intervals, compute_wilson_interval
from .summaries import build_metric_summary, compute_per_class_metrics

_RESAMPLE_COUNT = 200
_MAX_RESAMPLE_CELL_COUNT = 1_000_000  # rows times classes of one bootstrap resample
_MIN_RESAMPLE_SIZE = 1000  # rows; takes precedence over `_MAX_RESAMPLE_CELL_COUNT`


def _compute_point_estimates(labels: np.ndarray, predicted_labels: np.ndarray) -> dict[str, float]:
    """Return micro F1, macro F1 and subset accuracy of two (row_count, class_count) masks."""
    f1_numerators = 2 * (labels & predicted_labels).sum(0)
    f1_denominators = labels.sum(0) + predicted_labels.sum(0)
    f1_scores = f1_numerators / np.maximum(f1_denominators, 1)
    return {
        "micro_f1": float(f1_numerators.sum() / max(f1_denominators.sum(), 1)),
        "macro_f1": float(f1_scores.sum() / max((f1_denominators > 0).sum(), 1)),
        "accuracy": float((labels == predicted_labels).all(1).mean()),
    }


def _pad_columns(mask: np.ndarray, column_count: int) -> np.ndarray:
    return np.pad(mask, ((0, 0), (0, column_count - mask.shape[1])))


class MultilabelScorer:
    """Accumulates multi-label predictions batch by batch, and computes their metrics.

    Args:
        classes: The model's classes.
        head: The decision rule that turns probabilities into label sets.
    """

    def __init__(self, classes: list[Label], head: Head) -> None:
        self._classes = classes
        self._head = head
        self._batches: list[tuple[np.ndarray, np.ndarray]] = []

    def add_batch(
        self,
        probabilities: np.ndarray,
        labels: np.ndarray,
        interval_masses: np.ndarray | None = None,
    ) -> Self:
        """Add a batch of rows, and return this scorer.

        Args:
            probabilities: Shape (row_count, class_count).
            labels: A boolean mask with `row_count` rows. Columns from `class_count` on are classes
                that the model lacks, and their number may differ between batches.
            interval_masses: Only a regression's scorer reads it.
        """
        self._batches.append((probabilities, labels))
        return self

    def select_rows(self, selection: np.ndarray | slice) -> "MultilabelScorer":
        """Return a scorer of the rows in `selection`, a mask, indices or a slice."""
        probabilities, labels = self._merge_batches()
        scorer = MultilabelScorer(self._classes, self._head)
        return scorer.add_batch(probabilities[selection], labels[selection])

    def compute_point_estimates(self) -> dict[str, float]:
        """Return the primary metrics by name, without confidence intervals."""
        probabilities, labels = self._merge_batches()
        predicted_labels = _pad_columns(self._head.decide(probabilities), labels.shape[1])
        return _compute_point_estimates(labels, predicted_labels)

    def compute_metrics(self) -> dict[str, Any] | None:
        """Return all metrics under the keys of metrics.json, or None if there is no row.

        "accuracy" is subset accuracy: a row is correct only if its whole label set is. The
        baseline predicts just the most frequent label for every row.
        """
        if not any(len(labels) for _, labels in self._batches):
            return None
        probabilities, labels = self._merge_batches()
        row_count, column_count = labels.shape
        class_count = len(self._classes)
        model_predictions = self._head.decide(probabilities)
        predicted_labels = _pad_columns(model_predictions, column_count)
        estimates = _compute_point_estimates(labels, predicted_labels)
        majority_predictions = np.zeros_like(labels)
        majority_predictions[:, labels.sum(0).argmax()] = True
        baselines = _compute_point_estimates(labels, majority_predictions)

        intervals = compute_bootstrap_intervals(
            lambda rows: _compute_point_estimates(labels[rows], predicted_labels[rows]),
            row_count,
            max(_MAX_RESAMPLE_CELL_COUNT // column_count, _MIN_RESAMPLE_SIZE),
            _RESAMPLE_COUNT,
        )
        primary_metrics = []
        for metric, estimate in estimates.items():
            bounds = intervals[metric]
            if metric == "accuracy" or estimate in (0, 1):  # no resample changes a 0 or a 1
                bounds = compute_wilson_interval(estimate, row_count)
            summary = build_metric_summary(metric, estimate, bounds, baselines[metric])
            primary_metrics.append(summary)

        model_labels = labels[:, :class_count]
        return {
            "nodes": row_count,
            "unknown_labels": int(labels[:, class_count:].sum()),
            "roc_auc": None,
            "average_precision": None,
            **estimates,
            "leading": primary_metrics,
            **compute_calibration_metrics(probabilities.ravel(), model_labels.ravel()),
            "per_class": compute_per_class_metrics(
                self._classes,
                true_positive_counts=(model_labels & model_predictions).sum(0),
                label_counts=model_labels.sum(0),
                predicted_counts=model_predictions.sum(0),
            ),
            "confusion": None,
        }

    def _merge_batches(self) -> tuple[np.ndarray, np.ndarray]:
        """Replace the stored batches with their concatenation: (probabilities, labels)."""
        if len(self._batches) > 1:
            probability_batches, label_batches = zip(*self._batches, strict=True)
            column_count = max(batch.shape[1] for batch in label_batches)
            labels = np.concatenate([_pad_columns(batch, column_count) for batch in label_batches])
            self._batches = [(np.concatenate(probability_batches), labels)]
        return self._batches[0]
