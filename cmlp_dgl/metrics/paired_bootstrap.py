"""The difference between two models' metrics on the same rows, by a paired bootstrap."""

from typing import Any

import numpy as np

from .intervals import compute_bootstrap_intervals
from .scorers import Scorer


def compute_metric_differences(
    scorer: Scorer, other_scorer: Scorer, row_count: int
) -> list[dict[str, Any]]:
    """Compare two scorers that hold the same `row_count` rows in the same order.

    Returns:
        One dict for each primary metric that both have: "metric", "value" (of `scorer`), "other",
        "difference" (value - other) and "interval" (the 95% interval of the difference). Average
        precision is omitted if the two models have different positive classes.
    """
    estimates = scorer.compute_point_estimates()
    other_estimates = other_scorer.compute_point_estimates()
    metrics = scorer.compute_metrics() or {}
    other_metrics = other_scorer.compute_metrics() or {}
    metric_names = [
        summary["metric"] for summary in metrics["leading"] if summary["metric"] in other_estimates
    ]
    if metrics.get("positive") != other_metrics.get("positive"):
        metric_names = [name for name in metric_names if name != "average_precision"]

    def compute_differences(rows: np.ndarray | slice) -> dict[str, float]:
        first = scorer.select_rows(rows).compute_point_estimates()
        second = other_scorer.select_rows(rows).compute_point_estimates()
        # A resample with only one class has no ranking metrics.
        return {name: first[name] - second[name] for name in first.keys() & second.keys()}

    intervals = compute_bootstrap_intervals(compute_differences, row_count)
    return [
        {
            "metric": name,
            "value": estimates[name],
            "other": other_estimates[name],
            "difference": estimates[name] - other_estimates[name],
            "interval": intervals[name],
        }
        for name in metric_names
    ]
