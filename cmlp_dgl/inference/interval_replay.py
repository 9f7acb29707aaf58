"""Recalibrate a regression's intervals along a file, as updates in time order would."""

from itertools import pairwise

import numpy as np

from runtime.modelfile.regression_head import MAX_SCORE_COUNT, RegressionHead
from runtime.state.calibration import MIN_STEP_LABEL_COUNT, update_calibration
from runtime.tools.sampling import sample_rows

from .replay import RowTimeline


def replay_interval_masses(
    head: RegressionHead,
    probabilities: np.ndarray,
    band_keys: np.ndarray,
    timeline: RowTimeline,
    coverage: float,
) -> np.ndarray:
    """Return each row's interval mass, calibrated on the labels known before its timestamp.

    The rows may be in any order. Labels that become known at the same time enter in one step.

    Args:
        head: The model's head, which has the calibration before the first label.
        probabilities: The rows' outputs, shape (row_count, bin_count).
        band_keys: The key that selects each row's band, shape (row_count,).
        timeline: When each row and its label became known.
        coverage: The intervals' coverage.
    """
    label_count = np.isfinite(timeline.label_times).sum()
    indices = sample_rows(
        timeline.label_times.argsort(kind="stable")[:label_count], MAX_SCORE_COUNT
    )
    label_times = timeline.label_times[indices]
    step_times = np.unique(label_times[MIN_STEP_LABEL_COUNT - 1 :: MIN_STEP_LABEL_COUNT])
    masses_by_step = [head.get_interval_masses(coverage)]
    if len(step_times):
        labels = head.decode_labels(timeline.label_values[indices])
        scores = head.compute_scores(probabilities[indices], labels)
        for start, stop in pairwise([0, *label_times.searchsorted(step_times, "right")]):
            head = update_calibration(head, scores[start:stop], band_keys[indices[start:stop]])
            masses_by_step.append(head.get_interval_masses(coverage))
    steps = step_times.searchsorted(timeline.times)
    return np.asarray(np.array(masses_by_step)[steps, head.find_bands(band_keys)])
