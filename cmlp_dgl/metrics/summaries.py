"""The entries of metrics.json that several scorers write."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from runtime.modelfile.model import Label


def build_metric_summary(
    metric: str, value: float, bounds: Sequence[float], baseline: float
) -> dict[str, Any]:
    """Return one item of the "leading" list of metrics.json.

    Args:
        metric: The metric's key, such as "macro_f1".
        value: Its point estimate.
        bounds: Interval bounds. The reported interval spans all of them and `value`.
        baseline: The metric of a model that predicts a constant, such as the majority class.
    """
    return {
        "metric": metric,
        "value": float(value),
        "interval": [float(min(*bounds, value)), float(max(*bounds, value))],
        "baseline": float(baseline),
    }


def compute_per_class_metrics(
    classes: list[Label],
    true_positive_counts: np.ndarray,
    label_counts: np.ndarray,
    predicted_counts: np.ndarray,
) -> list[dict[str, Any]]:
    """Return each class's precision, recall, F1 and support, from (class_count,) row counts."""
    return [
        {
            "class": label,
            "precision": true_positive_count / max(predicted_count, 1),
            "recall": true_positive_count / max(label_count, 1),
            "f1": 2 * true_positive_count / max(predicted_count + label_count, 1),
            "nodes": label_count,
        }
        for label, true_positive_count, label_count, predicted_count in zip(
            classes,
            true_positive_counts.tolist(),
            label_counts.tolist(),
            predicted_counts.tolist(),
            strict=True,
        )
    ]
