"""Calibrate a `RegressionHead` on validation rows: its intervals, and its treatment of outliers.

The intervals are distributional conformal prediction (Chernozhukov, Wüthrich and Zhu, 2021). A
row's score is the least mass of its predicted distribution whose central interval holds its label.
"""

from dataclasses import replace

import numpy as np

from runtime.modelfile.gate_sets import BAND_KEY_STRIDE
from runtime.modelfile.regression_head import MAX_SCORE_COUNT, RegressionHead

from .decision_rule import ValidationSet

_COVERAGES = np.linspace(0, 1, 201)
_MIN_BAND_ROW_COUNT = 80  # the coverage of this many rows has a standard error of 3.4 points
_MIN_OUTLIER_Z_SCORE = 3.0  # outliers are predictable if a rank-sum test exceeds this z-score


def fit_regression_head(head: RegressionHead, validation_set: ValidationSet) -> RegressionHead:
    """Return the `head` of a `RegressionTarget`, calibrated on rows that no training has seen."""
    head = replace(head, bounds=_include_predictable_outliers(head, validation_set))
    return replace(head, interval_masses=[_compute_masses(head, validation_set)])


def add_link_bands(
    head: RegressionHead, linked_set: ValidationSet, band_keys: np.ndarray
) -> RegressionHead:
    """Return a `head` that is calibrated without links, with bands for rows that have links.

    Each gate set has the bands 1 link, 2 to 3, 4 to 7 and so on, merged until each has enough rows.
    `band_keys` has the result of `compute_band_keys` for each row of `linked_set`.
    """
    if not band_keys.any():
        return head

    def select_rows(mask: np.ndarray) -> ValidationSet:
        return ValidationSet(*(array[mask] for array in linked_set))

    set_indices, link_counts = np.divmod(band_keys, BAND_KEY_STRIDE)
    starts = [
        BAND_KEY_STRIDE * set_index + start
        for set_index in np.unique(set_indices[link_counts > 0]).tolist()
        for start in _find_band_starts(link_counts[set_indices == set_index])
    ]
    bands = np.searchsorted(starts, band_keys, "right") - 1
    head = replace(head, bounds=_include_predictable_outliers(head, select_rows(set_indices == 0)))
    masses = [_compute_masses(head, select_rows(bands == band)) for band in range(len(starts))]
    return replace(head, band_starts=[0, *starts], interval_masses=head.interval_masses + masses)


def _find_band_starts(link_counts: np.ndarray) -> list[int]:
    """Return the least link count of each band, from 1."""
    starts = [1]
    for exponent in range(1, int(link_counts.max()).bit_length()):
        is_above = link_counts >= 2**exponent
        band_row_count = np.count_nonzero((link_counts >= starts[-1]) & ~is_above)
        if min(band_row_count, is_above.sum()) >= _MIN_BAND_ROW_COUNT:
            starts.append(2**exponent)
    return starts


def widen_intervals(head: RegressionHead, retrained_set: ValidationSet) -> RegressionHead:
    """Return `head` with at least the masses that a retrained network needs.

    `retrained_set` has that network's predictions without links for the rows that calibrated its
    predecessor. It has trained on them, so they give only a lower bound. The bound applies to a
    label with little noise, whose errors are mostly those of the particular network.
    """
    masses = np.array(head.interval_masses)
    masses += (_compute_masses(head, retrained_set) - masses[0]).clip(min=0)
    masses = np.maximum.accumulate(masses.clip(max=1), axis=1)
    return replace(head, interval_masses=masses.round(6).tolist())


def _compute_masses(head: RegressionHead, validation_set: ValidationSet) -> list[float]:
    """Return the conformal quantile of the rows' scores for each of `_COVERAGES`."""
    step = len(validation_set.labels) // MAX_SCORE_COUNT + 1
    scores = head.compute_scores(*(array[::step] for array in validation_set))
    # A new row's score is equally likely to fall between any two of these.
    boundaries = np.concatenate([[0], np.sort(scores), [1]])
    masses = np.interp(_COVERAGES, np.linspace(0, 1, len(boundaries)), boundaries)
    return list(masses.round(6).tolist())


def _include_predictable_outliers(
    head: RegressionHead, validation_set: ValidationSet
) -> tuple[float, float]:
    """Extend `head.bounds` on each side whose outliers the model ranks ahead of other rows.

    Those are a subpopulation, such as large customers. Any others are taken for errors, each of
    which would otherwise shift the mean of every row.
    """
    probabilities, labels = validation_set
    bounds = list(head.bounds)
    for index, sign in ((0, -1), (-1, 1)):
        scores = sign * probabilities[:, index]
        bin_width = min(abs(head.edges[index] - bounds[index]), np.ptp(head.bounds))
        is_outlier = sign * (labels - bounds[index]) > bin_width / 2
        ranks = scores.argsort().argsort() / len(scores) - 0.5  # their variance is 1 / 12
        if ranks[is_outlier].sum() > _MIN_OUTLIER_Z_SCORE * (is_outlier.sum() / 12) ** 0.5:
            bounds[index] = head.edges[index]
    return bounds[0], bounds[1]
