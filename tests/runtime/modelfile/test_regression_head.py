"""Encoding a regression's labels, and decoding its outputs."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import norm

from runtime import InputError, ModelFileError, Predictor
from runtime.encoders.numeric_labels import NumberFormat, encode_numbers
from runtime.modelfile.model import ModelFile
from runtime.modelfile.regression_head import RegressionHead
from tests.support import make_random_model

EDGES = [-2.0, 0.0, 0.0, 0.0, 0.5, 3.0, 10.0, 10.0]  # 0 and 10 are frequent values
X = np.random.default_rng(0).normal(size=(50, 12)).astype("f")


def make_model(**fields):
    return replace(make_random_model(classes=7), head=RegressionHead(edges=EDGES, **fields))


def test_mean_inverts_the_encoding_and_clips_to_the_edges():
    numbers = np.array([-5, -2, -0.5, 0, 0.25, 1.75, 10, 11])
    targets = encode_numbers(numbers, np.array(EDGES))
    assert targets[3].tolist() == [1, 1, 0, 0, 0, 0, 0]
    assert RegressionHead(edges=EDGES).decide(targets).tolist() == numbers.clip(-2, 10).tolist()
    assert not encode_numbers(np.array([np.nan]), np.array(EDGES)).any()


@pytest.mark.parametrize("frequent_value", [0.0, 10.0])
def test_median_and_interval_equal_a_frequent_value_exactly(frequent_value):
    numbers = np.array([frequent_value] * 8 + [-1.3, 2.2])
    probabilities = encode_numbers(numbers, np.array(EDGES)).mean(0, keepdims=True)
    prediction = RegressionHead(edges=EDGES, loss="mae").compute_interval(probabilities, 0.5)
    assert np.ravel(prediction).tolist() == [frequent_value] * 3


def test_interval_recovers_the_quantiles_of_a_normal_distribution():
    edges = np.linspace(-5, 5, 41)
    numbers = norm.ppf(np.linspace(0, 1, 10_001)[1:-1], 0.3)
    probabilities = encode_numbers(numbers, edges).mean(0, keepdims=True)
    prediction = RegressionHead(edges=edges.tolist()).compute_interval(probabilities)
    assert np.ravel(prediction) == pytest.approx([0.3, 0.3 - 1.645, 0.3 + 1.645], abs=0.02)


def test_interval_uses_the_mass_of_the_link_count_band():
    head = RegressionHead(edges=EDGES, band_starts=[0, 4], interval_masses=[[0, 1], [0, 0.5]])
    probabilities = np.tile(np.linspace(0.9, 0.1, 7), (2, 1))
    masses = head.get_row_masses(np.array([3, 4]), 0.8)
    _, lower, upper = head.compute_interval(probabilities, masses)
    for row, mass in enumerate([0.8, 0.4]):
        expected = head.compute_interval(probabilities[:1], mass)
        assert [lower[row], upper[row]] == pytest.approx(np.ravel(expected[1:]))


@pytest.mark.parametrize("loss", ["mse", "mae"])
def test_backends_and_tensors_give_the_same_ordered_intervals(loss):
    model = ModelFile.load(make_model(loss=loss).to_bytes())
    assert model.head == make_model(loss=loss, number_format=NumberFormat("", "", [])).head
    predictor = Predictor(model, backend="numpy")
    expected = predictor.predict_with_interval(X)
    assert (np.diff([expected[1], expected[0], expected[2]], axis=0) >= 0).all()
    assert np.array_equal(predictor.predict(X), expected.prediction)
    assert np.array_equal(predictor.predict_interval(X), expected[1:])
    np.testing.assert_allclose(Predictor(model).predict_with_interval(X), expected, atol=1e-2)
    tensors = model.head.compute_interval(torch.tensor(predictor.compute_outputs(X)))
    np.testing.assert_allclose(torch.stack(tensors).numpy(), expected, atol=1e-6)
    assert predictor.predict_interval(X[:0])[0].shape == (0,)


@pytest.mark.parametrize("loss", ["mse", "mae"])
def test_contributions_add_up_to_the_prediction(loss):
    predictor = Predictor(make_model(loss=loss))
    explanations = predictor.explain_predictions(X, top_k=None)
    totals = [row.baseline_logit + sum(v for _, v in row.contributions) for row in explanations]
    np.testing.assert_allclose(totals, predictor.predict(X), atol=1e-2)
    np.testing.assert_allclose([row.label for row in explanations], totals, atol=1e-2)


def test_methods_of_the_other_task_and_invalid_coverage_raise():
    with pytest.raises(InputError, match="call predict or predict_interval"):
        Predictor(make_model()).predict_proba(X)
    with pytest.raises(InputError, match="only a regression has intervals"):
        Predictor(make_random_model()).predict_interval(X)
    for coverage in (90, 1.0, "0.9", float("nan")):
        with pytest.raises(InputError, match="coverage must be between 0 and 1"):
            Predictor(make_model()).predict_interval(X, coverage=coverage)


@pytest.mark.parametrize(
    "fields",
    [
        {"edges": EDGES[::-1]},
        {"edges": EDGES[1:]},
        {"edges": [*EDGES[:-1], 1e200]},
        {"loss": "huber"},
        {"bounds": (1, 0)},
        {"interval_masses": [[0, 2]]},
        {"band_starts": [0, 1]},
        {"band_starts": [1]},
    ],
)
def test_load_rejects_an_invalid_head(fields):
    model = make_model()
    with pytest.raises(ModelFileError, match="not a valid model file"):
        ModelFile.load(replace(model, head=replace(model.head, **fields)).to_bytes())
