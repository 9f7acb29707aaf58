"""Metrics of a regression: its errors in the label's units, and its intervals' coverage."""

from typing import Any, Self

import numpy as np

from runtime.modelfile.regression_head import DEFAULT_COVERAGE, Prediction, RegressionHead

from .intervals import compute_bootstrap_intervals, compute_wilson_interval
from .summaries import build_metric_summary

_CALIBRATION_BIN_COUNT = 10


def compute_errors(predictions: Any, labels: np.ndarray) -> dict[str, float]:
    """Return R², MAE and RMSE. R² is 0 for constant `labels`, where it is undefined."""
    residuals = labels - predictions
    squared_error = float(np.square(residuals).mean())
    return {
        "r2": 1 - squared_error / float(labels.var()) if np.ptp(labels) else 0.0,
        "mae": float(np.abs(residuals).mean()),
        "rmse": squared_error**0.5,
    }


class RegressionScorer:
    """Accumulates the predictions of `head` batch by batch, and computes their metrics."""

    def __init__(self, head: RegressionHead) -> None:
        self._head = head
        self._batches = [np.empty((4, 0))]  # rows: the labels, then the fields of `Prediction`

    def add_batch(
        self,
        probabilities: np.ndarray,
        labels: np.ndarray,
        interval_masses: np.ndarray | None = None,
    ) -> Self:
        """Add rows with numbers as `labels`, as for `RegressionHead.compute_interval`."""
        return self.add_predictions(
            self._head.compute_interval(probabilities, interval_masses), labels
        )

    def add_predictions(self, predictions: Prediction, labels: np.ndarray) -> Self:
        """Add rows that have been decoded already, and return this scorer."""
        self._batches.append(np.stack([labels, *predictions]))
        return self

    def select_rows(self, selection: np.ndarray | slice) -> "RegressionScorer":
        """Return a scorer of the rows in `selection`, a mask, indices or a slice."""
        scorer = RegressionScorer(self._head)
        scorer._batches = [self._merge_batches()[:, selection]]
        return scorer

    def compute_point_estimates(self) -> dict[str, float]:
        """Return `compute_errors` of all rows."""
        labels, predictions, _, _ = self._merge_batches()
        return compute_errors(predictions, labels)

    def compute_metrics(self) -> dict[str, Any] | None:
        """Return all metrics under the keys of metrics.json, or None if there is no row.

        "leading" starts with the metric of the head's loss. A baseline is that of the best
        constant for these rows. "calibration" groups the rows by their predictions' deciles.
        """
        labels, predictions, lower_bounds, upper_bounds = self._merge_batches()
        if not (row_count := len(labels)):
            return None
        estimates = compute_errors(predictions, labels)
        baselines = compute_errors(labels.mean(), labels)
        baselines["mae"] = compute_errors(np.median(labels), labels)["mae"]
        intervals = compute_bootstrap_intervals(
            lambda rows: compute_errors(predictions[rows], labels[rows]), row_count
        )
        summaries = [
            build_metric_summary(name, estimates[name], intervals[name], baselines[name])
            for name in (("mae", "r2", "rmse") if self._head.loss == "mae" else estimates)
        ]
        is_covered = (lower_bounds <= labels) & (labels <= upper_bounds)
        coverage = float(is_covered.mean())
        bounds = compute_wilson_interval(coverage, row_count)
        summaries.append(build_metric_summary("coverage", coverage, bounds, DEFAULT_COVERAGE))
        groups = np.array_split(predictions.argsort(), min(_CALIBRATION_BIN_COUNT, row_count))
        return {
            "nodes": row_count,
            **{summary["metric"]: summary["value"] for summary in summaries},
            "leading": summaries,
            "interval_width": float(np.mean(upper_bounds - lower_bounds)),
            "calibration": [
                {
                    "prediction": float(predictions[rows].mean()),
                    "label": float(labels[rows].mean()),
                    "coverage": float(is_covered[rows].mean()),
                    "nodes": len(rows),
                }
                for rows in groups
            ],
        }

    def _merge_batches(self) -> np.ndarray:
        """Replace the stored batches with their concatenation, and return it."""
        if len(self._batches) > 1:
            self._batches = [np.hstack(self._batches)]
        return self._batches[0]
