"""How well a classifier's probabilities match the observed frequencies."""

from typing import Any

import numpy as np

_BIN_COUNT = 10


def compute_calibration_metrics(confidences: np.ndarray, is_correct: np.ndarray) -> dict[str, Any]:
    """Return the expected calibration error (Naeini et al., 2015) and the reliability diagram.

    Over equal-width confidence bins, ECE = Σ_b (n_b / n) |confidence_b - accuracy_b|. Neither
    depends on the decision rule.

    Args:
        confidences: Predicted probabilities of n events, shape (n,).
        is_correct: Whether each event occurred, shape (n,).

    Returns:
        "calibration_error" (the ECE), "overconfidence" (the same sum without absolute values) and
        "calibration" (the mean confidence, accuracy and size of each non-empty bin).
    """
    bin_indices = np.minimum((confidences * _BIN_COUNT).astype(int), _BIN_COUNT - 1)
    bin_sizes = np.bincount(bin_indices, None, _BIN_COUNT)
    confidence_sums = np.bincount(bin_indices, confidences, _BIN_COUNT)
    correct_counts = np.bincount(bin_indices, is_correct, _BIN_COUNT)
    differences = confidence_sums - correct_counts
    return {
        "calibration_error": float(np.abs(differences).sum() / len(bin_indices)),
        "overconfidence": float(differences.sum() / len(bin_indices)),
        "calibration": [
            {
                "confidence": float(confidence_sum / bin_size),
                "accuracy": float(correct_count / bin_size),
                "nodes": int(bin_size),
            }
            for bin_size, confidence_sum, correct_count in zip(
                bin_sizes, confidence_sums, correct_counts, strict=True
            )
            if bin_size
        ],
    }
