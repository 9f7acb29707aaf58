"""Divide the range of a regression's training labels into bins, and find their outliers."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Decimal
from statistics import NormalDist

import numpy as np

_BIN_COUNT = 12  # before those of frequent values and outliers
# Each outermost bin has this many training labels, within the bounds on their fraction.
_TAIL_ROW_COUNT = 10
_TAIL_FRACTION_BOUNDS = (0.002, 0.1)
_MIN_FREQUENT_FRACTION = 0.1  # a value with this fraction of the labels is predicted exactly
# Outliers are at most this fraction of the labels on their side of the median, and at least this
# many times as far from the median as all the others.
_MAX_OUTLIER_FRACTION = 0.1
_MIN_OUTLIER_RATIO = 3


def find_inlier_range(numbers: np.ndarray) -> tuple[float, float]:
    """Return the smallest and the largest of `numbers` that no wide gap separates from the rest."""
    median = np.quantile(numbers, 0.5, method="lower")
    bounds = []
    for side in (-np.sort(-numbers[numbers < median]), np.sort(numbers[numbers > median])):
        tail = side[-1 - int(_MAX_OUTLIER_FRACTION * len(side)) :]
        distances = np.abs(tail - median)
        is_last_inlier = np.append(distances[1:] > _MIN_OUTLIER_RATIO * distances[:-1], True)
        bounds.append(float(tail[is_last_inlier.argmax()] if len(tail) else median))
    return bounds[0], bounds[1]


def fit_bin_edges(numbers: np.ndarray) -> np.ndarray:
    """Return the edges for `encode_numbers`, from at least two distinct `numbers`.

    They are quantiles at evenly spaced normal scores, so the tails get narrower quantile ranges
    than the center, whatever the skew. Outliers get a bin of their own.
    """
    inlier_range = find_inlier_range(numbers)
    inliers = numbers[numbers == numbers.clip(*inlier_range)]
    normal = NormalDist()
    tail_score = normal.inv_cdf(np.clip(_TAIL_ROW_COUNT / len(inliers), *_TAIL_FRACTION_BOUNDS))
    levels = list(map(normal.cdf, np.linspace(tail_score, -tail_score, _BIN_COUNT - 1)))
    distinct_numbers, counts = np.unique(numbers, return_counts=True)
    extremes = distinct_numbers[[0, -1]]
    frequent_numbers = distinct_numbers[counts >= _MIN_FREQUENT_FRACTION * len(numbers)]
    quantiles = np.quantile(inliers, levels, method="nearest")
    edges = np.unique([*extremes, *inlier_range, *quantiles, *frequent_numbers])
    # A frequent value gets an empty bin on each side that has other labels.
    repeats = [*frequent_numbers, *np.setdiff1d(frequent_numbers, extremes)]
    return np.sort(np.append(edges, repeats))


def round_edges(
    edges: np.ndarray, bounds: tuple[float, float]
) -> tuple[np.ndarray, tuple[float, float]]:
    """Round `edges` and their `bounds`, so that the model file holds no single row's label.

    An edge keeps the leading digit of half its distance to the next edge. The extremes and
    `bounds` are rounded outward. A frequent value, which is a repeated edge, stays exact.
    """
    numbers, indices, counts = np.unique(edges, return_inverse=True, return_counts=True)
    distances = np.diff(numbers, prepend=-np.inf, append=np.inf)
    rounded = []
    for number, distance in zip(
        numbers.tolist(), np.minimum(distances[:-1], distances[1:]), strict=True
    ):
        mode = ROUND_HALF_EVEN
        if not bounds[0] < number < bounds[1]:
            mode = ROUND_FLOOR if number <= bounds[0] else ROUND_CEILING
        step = Decimal(10) ** math.floor(math.log10(distance / 2))
        rounded.append(float((Decimal(repr(number)) / step).to_integral_value(mode) * step))
    rounded_numbers = np.where(counts > 1, numbers, rounded) + 0.0  # without -0.0
    minimum, maximum = rounded_numbers[numbers.searchsorted(bounds)].tolist()
    return rounded_numbers[indices], (minimum, maximum)
