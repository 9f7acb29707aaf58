from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import norm

from cmlp_dgl.inference.interval_replay import replay_interval_masses
from cmlp_dgl.inference.replay import RowTimeline
from runtime import ModelFileError
from runtime.encoders.labels import Labels
from runtime.encoders.numeric_labels import encode_numbers
from runtime.modelfile.model import ModelFile
from runtime.modelfile.regression_head import RegressionHead
from runtime.state.calibration import IntervalCalibrator

EDGES = np.linspace(-8, 8, 65)
HEAD = RegressionHead(
    edges=EDGES.tolist(), band_starts=[0, 1], interval_masses=[np.linspace(0, 1, 201).tolist()] * 2
)
MODEL = ModelFile(tensors={}, layers=[], classes=[], head=HEAD)


def make_rows(row_count, scale):
    """Return standard normal predictions, link counts of 0, and labels of deviation `scale`."""
    probabilities = np.tile(norm.sf((EDGES[1:] + EDGES[:-1]) / 2), (row_count, 1))
    numbers = np.random.default_rng(0).normal(0, scale, row_count)
    labels = Labels(np.ones(row_count, bool), encode_numbers(numbers, EDGES))
    return probabilities, np.zeros(row_count), labels


def add_rows(calibrator, ids, probabilities, link_counts, labels):
    is_new = np.ones(len(link_counts), bool)
    calibrator.add_predictions(ids, is_new, probabilities, link_counts, labels)


def remove_labels(labels):
    return Labels(~labels.is_labeled, 0 * labels.values)


def compute_expected_mass(scale):
    return 2 * norm.cdf(scale * norm.ppf(0.95)) - 1


@pytest.mark.parametrize("batch_size", [1, 1200])
@pytest.mark.parametrize("scale", [0.5, 1, 1.5])
def test_calibrator_converges_to_the_new_errors_in_their_band_only(scale, batch_size):
    probabilities, link_counts, labels = make_rows(1200, scale)
    calibrator = IntervalCalibrator(MODEL, HEAD)
    for rows in np.arange(1200).reshape(-1, batch_size):
        add_rows(calibrator, None, probabilities[rows], link_counts[rows], labels.take(rows))
        calibrator.update_head()
    masses = calibrator.head.get_interval_masses(0.9)
    assert masses == [pytest.approx(compute_expected_mass(scale), abs=0.03), pytest.approx(0.9)]


def test_calibrator_pairs_a_later_label_with_its_stored_prediction_once():
    probabilities, link_counts, labels = make_rows(500, 0.5)
    immediate, delayed = (IntervalCalibrator(MODEL, HEAD) for _ in range(2))
    add_rows(immediate, None, probabilities, link_counts, labels)
    add_rows(delayed, range(500), probabilities, link_counts, remove_labels(labels))
    stored = delayed.store_state(MODEL)
    assert stored.head == HEAD
    delayed = IntervalCalibrator(stored, HEAD)
    for _ in range(2):
        delayed.add_labels([str(index) for index in range(500)], labels)
    assert delayed.store_state(MODEL).head == immediate.store_state(MODEL).head != HEAD


def test_calibrator_matches_an_id_that_lost_its_leading_zeros():
    probabilities, link_counts, labels = make_rows(20, 0.5)
    immediate, delayed = (IntervalCalibrator(MODEL, HEAD) for _ in range(2))
    add_rows(immediate, None, probabilities, link_counts, labels)
    ids = [f"{index:03}" for index in range(20)]
    add_rows(delayed, ids, probabilities, link_counts, remove_labels(labels))
    delayed.add_labels(range(20), labels)
    assert delayed.store_state(MODEL).head == immediate.store_state(MODEL).head != HEAD


def test_calibrator_bounds_its_pending_rows_and_keeps_some_of_the_oldest():
    probabilities, link_counts, labels = make_rows(4000, 0.5)
    calibrator = IntervalCalibrator(MODEL, HEAD)
    for start in range(0, 40_000, 4000):
        ids = range(start, start + 4000)
        add_rows(calibrator, ids, probabilities, link_counts, remove_labels(labels))
    assert len(calibrator.store_state(MODEL).extra_tensors["calibration.keys"]) <= 8192
    calibrator.add_labels(range(4000), labels)
    assert calibrator.store_state(MODEL).head.get_interval_masses(0.9)[0] < 0.85


def test_calibrator_rejects_pending_rows_without_keys():
    model = replace(MODEL, extra_tensors={"calibration.rows": np.zeros((3, 2))})
    with pytest.raises(ModelFileError, match=r"has shape \(3, 2\)"):
        IntervalCalibrator(model, HEAD)


def test_replay_uses_only_previous_labels_and_ignores_row_order():
    probabilities, link_counts, labels = make_rows(2000, 0.5)
    times = np.random.default_rng(1).integers(20, size=2000).astype(float)
    timeline = RowTimeline(times, np.zeros(2000, bool), times + 3, labels.values)
    masses = replay_interval_masses(HEAD, probabilities, link_counts, timeline, 0.9)
    assert masses[times <= 3] == pytest.approx(0.9)
    assert (masses[times > 3] < 0.88).all()
    assert masses[times == 19] == pytest.approx(compute_expected_mass(0.5), abs=0.03)
    reversed_timeline = timeline.slice_rows(slice(None, None, -1))
    reversed_masses = replay_interval_masses(
        HEAD, probabilities, link_counts, reversed_timeline, 0.9
    )
    np.testing.assert_array_equal(reversed_masses[::-1], masses)
