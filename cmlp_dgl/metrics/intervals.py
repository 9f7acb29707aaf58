"""Confidence intervals for metrics."""

import math
from collections.abc import Callable

import numpy as np

INTERVAL_QUANTILES = (0.025, 0.975)  # bounds of a 95% percentile bootstrap interval
_TWO_SIDED_Z = 1.96  # standard normal quantile for a 95% interval


def compute_wilson_interval(
    proportion: float, trial_count: int, z: float = _TWO_SIDED_Z
) -> list[float]:
    """Return the lower and upper Wilson score bounds of a binomial proportion (Wilson, 1927).

    With p = `proportion` and n = `trial_count`, they are
    (p + z² / 2n ± z sqrt(p (1 - p) / n + z² / 4n²)) / (1 + z² / n). Unlike the normal
    approximation, the interval stays wide when a few trials all succeed.
    """
    center = proportion + z**2 / (2 * trial_count)
    variance = max(proportion * (1 - proportion), 0) / trial_count
    half_width = z * math.sqrt(variance + z**2 / (4 * trial_count**2))
    return [
        min(max(bound / (1 + z**2 / trial_count), 0), 1)
        for bound in (center - half_width, center + half_width)
    ]


def compute_bootstrap_intervals(
    compute_estimates: Callable[[np.ndarray | slice], dict[str, float]],
    row_count: int,
    max_resample_size: int = 20_000,
    resample_count: int = 300,
) -> dict[str, list[float]]:
    """Return the 95% percentile bootstrap interval of each metric, by name.

    `compute_estimates` maps row indices to metrics, and omits one that is undefined on those rows.
    If a resample has fewer than `row_count` rows, each bound's distance from the estimate is
    multiplied by sqrt(resample_size / row_count), as in the m-out-of-n bootstrap.
    """
    resample_size = min(row_count, max_resample_size)
    resamples = np.random.default_rng(0).integers(row_count, size=(resample_count, resample_size))
    resampled_estimates = list(map(compute_estimates, resamples))
    scale = (resample_size / row_count) ** 0.5
    intervals = {}
    for name, estimate in compute_estimates(slice(None)).items():
        values = [estimates.get(name, np.nan) for estimates in resampled_estimates]
        bounds = np.nanquantile(values, INTERVAL_QUANTILES)
        intervals[name] = (estimate + (bounds - estimate) * scale).tolist()
    return intervals
