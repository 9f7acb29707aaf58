"""Calibration for noisy labels, from fitting the rate to serving it."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import cmlp_dgl
from cmlp_dgl.metrics.calibration import compute_calibration_metrics
from cmlp_dgl.recipes.label_noise import estimate_unknown_fraction, fit_label_noise
from cmlp_dgl.training.task import SingleLabelTask
from runtime import Predictor
from runtime.modelfile.head import Head
from tests.support import (
    make_numeric_table,
    make_random_model,
    make_small_graph,
    make_training_data,
    run_onnx,
    save_arrays,
)


def add_label_noise(labels, rate, class_count, rng):
    is_noisy = rng.random(len(labels)) < rate
    return np.where(is_noisy, rng.integers(class_count, size=len(labels)), labels)


@pytest.mark.parametrize("rate", [0, 0.3])
def test_fit_label_noise_recovers_rate_and_scale(rate):
    rng = np.random.default_rng(0)
    logits = 5 * rng.normal(size=(4000, 5))
    labels = add_label_noise((logits + rng.gumbel(size=logits.shape)).argmax(1), rate, 5, rng)
    noise = fit_label_noise(SingleLabelTask(), [(logits / 2, labels)])
    assert noise.rate == pytest.approx(rate, abs=0.03)
    assert noise.scales == pytest.approx([2 if rate else 1], rel=0.2)


def test_unknown_fraction_counts_singleton_classes():
    arrays = make_small_graph()
    assert estimate_unknown_fraction(make_training_data(arrays)) == 0
    arrays["y"][np.flatnonzero(arrays["train_mask"])[:12]] = 3 + np.arange(12)
    assert estimate_unknown_fraction(make_training_data(arrays)) == pytest.approx(12 / 120)


def test_unknown_fraction_calibrates_new_rows_that_include_unknown_classes():
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(100, 12))
    labels = rng.integers(100, size=8000)
    features = centers[labels] + rng.normal(size=(8000, 12))
    logits = features @ centers[:80].T - np.square(centers[:80]).sum(1) / 2  # exact for 80 classes
    is_trained_class = labels < 80
    accuracy = np.mean(logits.argmax(1) == labels)

    def compute_overconfidence(unknown_fraction):
        validation_set = (logits[is_trained_class], labels[is_trained_class])
        noise = fit_label_noise(SingleLabelTask(), [validation_set], unknown_fraction)
        probabilities = noise.compute_probabilities(SingleLabelTask(), torch.tensor(logits))
        return probabilities.max(1).mean() - accuracy

    assert compute_overconfidence(0) > 0.07
    assert abs(compute_overconfidence(0.2)) < 0.04


def test_model_of_noisy_labels_is_calibrated_with_and_without_links():
    rng = np.random.default_rng(0)
    arrays, features, clean_labels = make_numeric_table(2500, [0.25] * 4, signal=0.6)
    nodes_by_class = np.array(
        [rng.choice(np.flatnonzero(arrays["y"] == label), 200) for label in range(4)]
    )
    neighbor_indices = rng.integers(200, size=(len(features), 8))
    links = nodes_by_class[clean_labels[:, None], neighbor_indices].tolist()
    arrays["y"] = add_label_noise(arrays["y"], 0.35, 4, rng)
    labels = add_label_noise(clean_labels, 0.35, 4, rng)
    run = cmlp_dgl.fit(save_arrays("g.npz", arrays), teachers="far", depth=1, bins=0, boosted=0)
    predictor = Predictor(run.export(links=True))
    assert predictor.head.label_noise == pytest.approx(0.35, abs=0.08)
    for row_links in (None, links):
        probabilities = predictor.predict_proba(features, row_links)
        assert np.array_equal(predictor.predict(features, row_links), probabilities.argmax(1))
        metrics = compute_calibration_metrics(
            probabilities.max(1), probabilities.argmax(1) == labels
        )
        assert metrics["calibration_error"] < 0.05

    onnx_probabilities = run_onnx(run.export("m.onnx"), features[:20].astype(np.float32))
    np.testing.assert_allclose(
        onnx_probabilities, predictor.predict_proba(features[:20]), atol=1e-5
    )
    predictions = pd.read_parquet(run.path / "predictions.parquet")
    assert predictions.probability[predictions.split == "test"].max() < 0.82


def test_predict_applies_threshold_to_noisy_probabilities():
    head = replace(Head.from_threshold(0.3, positive_index=1), label_noise=0.4)
    predictor = Predictor(replace(make_random_model(classes=2), head=head), backend="numpy")
    features = np.random.default_rng(0).normal(size=(500, 12))
    probabilities = predictor.predict_proba(features)
    assert probabilities.min() >= 0.2
    assert np.array_equal(predictor.predict(features) == "c1", probabilities[:, 1] > 0.3)
