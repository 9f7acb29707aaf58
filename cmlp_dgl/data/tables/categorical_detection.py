"""Decide from the training labels whether an integer column is categorical or a quantity.

A shop number and a weight are both integers, so the cells alone cannot distinguish them. A
categorical column gets a `CodeEncoder` in addition to its `NumberEncoder`.
"""

from collections.abc import Callable

import numpy as np

_MIN_DISTINCT_VALUE_COUNT = 3  # the numeric feature already separates two values
# If a larger fraction of the rows has a unique value, one-hot features could only memorize rows.
_MAX_SINGLETON_FRACTION = 0.5
_VALUES_PER_SEGMENT = 4  # distinct values in each segment of the piecewise-linear trend
_MAX_SEGMENT_COUNT = 16
_MAX_CLASS_COUNT = 10  # only the most frequent classes are tested
_PERMUTATION_COUNT = 30
_Z_THRESHOLD = 3.0  # standard deviations above the mean of the permuted statistics


def is_categorical(
    numbers: np.ndarray, labels: np.ndarray, find_clusters: Callable[[np.ndarray], np.ndarray]
) -> bool:
    """Return whether rows with equal `numbers` share labels beyond any smooth trend in the number.

    Rows of one entity, such as a customer, repeat its value and its label, so they are not
    independent samples. The test must therefore also pass with one sample for each such cluster.

    Args:
        numbers: The column's values, shape (row_count,); NaN where missing.
        labels: Class indices, shape (row_count,).
        find_clusters: Returns each row's cluster index, from `numbers`.
    """
    is_finite = np.isfinite(numbers)
    finite_numbers = numbers[is_finite]
    if not (finite_numbers == finite_numbers.round()).all():
        return False
    labels = labels[is_finite]
    frequent_classes = np.argsort(-np.bincount(labels))[:_MAX_CLASS_COUNT]
    targets = (labels[:, None] == frequent_classes).astype(float)
    if not _has_per_value_effect(finite_numbers, targets):
        return False
    clusters = find_clusters(numbers)[is_finite]
    _, first_rows, clusters = np.unique(clusters, return_index=True, return_inverse=True)
    if len(first_rows) == len(clusters):
        return True
    mean_targets = _compute_group_sums(targets, clusters) / np.bincount(clusters)[:, None]
    return _has_per_value_effect(finite_numbers[first_rows], mean_targets)


def _compute_group_sums(targets: np.ndarray, group_indices: np.ndarray) -> np.ndarray:
    """Sum the rows of `targets` by group, to shape (group_count, class_count)."""
    return np.stack([np.bincount(group_indices, column) for column in targets.T], 1)


def _has_per_value_effect(numbers: np.ndarray, targets: np.ndarray) -> bool:
    """Run a permutation test on independent samples, with `targets` (sample_count, class_count).

    The statistic is the between-value sum of squares of the detrended targets:
    the sum over values v and classes c of (sum of residuals[numbers == v, c])^2 / count(v).
    """
    _, ranks, value_counts = np.unique(numbers, return_inverse=True, return_counts=True)
    if len(value_counts) < _MIN_DISTINCT_VALUE_COUNT:
        return False
    if np.count_nonzero(value_counts == 1) > _MAX_SINGLETON_FRACTION * len(numbers):
        return False
    residuals = _remove_trend(targets, ranks, value_counts)

    def compute_statistic(groups: np.ndarray) -> float:
        return sum(
            (np.bincount(groups, column) ** 2 / value_counts).sum() for column in residuals.T
        )

    rng = np.random.default_rng(0)
    null_statistics = [compute_statistic(rng.permutation(ranks)) for _ in range(_PERMUTATION_COUNT)]
    threshold = np.mean(null_statistics) + _Z_THRESHOLD * np.std(null_statistics) + 1e-9
    return bool(compute_statistic(ranks) > threshold)


def _remove_trend(targets: np.ndarray, ranks: np.ndarray, value_counts: np.ndarray) -> np.ndarray:
    """Return the residuals of a least-squares fit to `targets`, piecewise linear in `ranks`."""
    segment_count = min(max(len(value_counts) // _VALUES_PER_SEGMENT, 1), _MAX_SEGMENT_COUNT)
    positions = np.linspace(0, segment_count, len(value_counts))[:, None]
    basis = np.clip(positions - np.arange(-1, segment_count), 0, 1)  # column 0 is the intercept
    target_sums = _compute_group_sums(targets, ranks)
    sqrt_counts = np.sqrt(value_counts)[:, None]
    trend = basis @ np.linalg.lstsq(basis * sqrt_counts, target_sums / sqrt_counts)[0]
    return targets - trend[ranks]
