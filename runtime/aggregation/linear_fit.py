"""Fit a linear correction to logits, by ridge-penalized cross-entropy."""

import numpy as np

from ..engines.numpy_ops import ACTIVATIONS
from ..modelfile.head import Head

_ITERATION_COUNT = 10
# No eigenvalue of the cross-entropy's Hessian in the logits exceeds this (Böhning, 1992). Newton
# steps with this bound never overshoot.
_MAX_CURVATURE = 0.5
_STRATUM_SIZE = 128  # consecutive rows that share an intercept
_PSEUDO_COUNT = 1.0  # keeps a stratum's intercept finite for a class that it lacks


def fit_linear_correction(
    head: Head, features: np.ndarray, logits: np.ndarray, labels: np.ndarray, penalty: float
) -> np.ndarray:
    """Return the weight for which `logits + features @ weight` predicts `labels` best.

    Each run of consecutive rows has its own intercept, which is discarded, as in a stratified
    case-control study. Rows that are sorted or selected by their label thus do not bias the weight.

    Args:
        head: Turns logits into probabilities.
        features: Standardized, shape (row_count, feature_count).
        logits: Shape (row_count, class_count).
        labels: Indicators or probabilities, in the same shape.
        penalty: The factor of half the squared weight, which is added to the summed loss.

    Returns:
        Shape (feature_count, class_count).
    """
    activate = ACTIVATIONS[head.activation]
    stratum_count = max(len(labels) // _STRATUM_SIZE, 1)
    strata = np.arange(len(labels)) * stratum_count // len(labels)
    starts = strata.searchsorted(np.arange(stratum_count))

    def count_classes(probabilities: np.ndarray) -> np.ndarray:
        return np.add.reduceat(probabilities, starts) + _PSEUDO_COUNT

    hessian = _MAX_CURVATURE * features.T @ features + penalty * np.eye(features.shape[1])
    inverse_hessian = np.linalg.inv(hessian)
    weight = np.zeros((features.shape[1], labels.shape[1]))
    intercepts = np.zeros((stratum_count, labels.shape[1]))
    label_counts = count_classes(labels)
    for _ in range(_ITERATION_COUNT):
        corrected_logits = logits + features @ weight
        probabilities = head.add_label_noise(activate(corrected_logits + intercepts[strata]))
        intercepts += np.log(label_counts / count_classes(probabilities))
        probabilities = head.add_label_noise(activate(corrected_logits + intercepts[strata]))
        weight += inverse_hessian @ (features.T @ (labels - probabilities) - penalty * weight)
    return weight
