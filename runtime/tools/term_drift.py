"""The total variation distance between two samples of one vocabulary, without sampling bias.

With many terms and few rows, the plug-in estimate sum(abs(p - q)) / 2 is large even for two samples
of one distribution. So each sample is split at random into two halves, 1 and 2:

    distance = sign(q1 - p1) @ (q2 - p2) / 2

where p and q are the term frequencies in training and in the batch. In expectation this is a lower
bound on the distance, and 0 if the distributions are equal.
"""

import math

import numpy as np

_SPLIT_COUNT = 8  # random splits whose estimates are averaged, to reduce the variance


def _estimate_discount(counts: np.ndarray) -> float:
    """Return the upward bias of each count, given that a vocabulary term occurs at least twice.

    This is absolute discounting: the total discount is that of the Good-Turing estimate.
    """
    return 2 * int((counts == 2).sum()) / max(int((counts > 1).sum()), 1)


def _subtract_frequencies(counts: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """Return q - p for `counts`, shape (..., 2, term_count), with training's counts first."""
    counts = counts - np.stack([discounts, np.zeros_like(discounts)])
    frequencies = counts / np.maximum(counts.sum(-1, keepdims=True), 1)
    return np.asarray(frequencies[..., 1, :] - frequencies[..., 0, :])


def estimate_distance(
    training_counts: np.ndarray,
    batch_counts: np.ndarray,
    row_counts: tuple[float, float],
    significance_level: float,
    min_distance: float,
) -> float:
    """Return the distance, from 0 to 1, or 0 if it is not significant at `significance_level`.

    Args:
        training_counts: Each term's occurrences in training, shape (term_count,).
        batch_counts: Each term's occurrences in the batch, shape (term_count,).
        row_counts: The rows behind `training_counts` and `batch_counts`. These are the sample
            sizes of the significance test, because the terms of one row are not independent.
        significance_level: The tolerated probability of a false positive.
        min_distance: The result is also 0 if even the plug-in estimate is below it.
    """
    if min(row_counts) < 2:
        return 0.0
    discounts = np.where(training_counts > 1, _estimate_discount(training_counts), 0)
    counts = np.stack([training_counts, batch_counts]).astype(np.int64)
    if np.abs(_subtract_frequencies(counts, discounts)).sum() / 2 < min_distance:
        return 0.0
    rng = np.random.default_rng(0)
    estimates = []
    for _ in range(_SPLIT_COUNT):
        first_half = rng.binomial(counts, 0.5)
        halves = np.stack([first_half, counts - first_half])
        first_change, second_change = _subtract_frequencies(halves, discounts / 2)
        estimates.append(np.sign(first_change) @ second_change / 2)
    distance = min(float(np.mean(estimates)), 1.0)
    max_standard_error = math.sqrt(sum(1 / (2 * row_count) for row_count in row_counts))
    p_value = math.erfc(distance / max_standard_error / math.sqrt(2)) / 2
    return distance if p_value < significance_level else 0.0
