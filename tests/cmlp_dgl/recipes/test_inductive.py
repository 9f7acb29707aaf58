"""The inductive recipe, evaluated on new rows that training never saw."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, roc_auc_score

import cmlp_dgl
from cmlp_dgl.runs import checkpoint
from cmlp_dgl.training import profile
from runtime import Predictor
from tests.support import (
    FAST_SETTINGS,
    has_same_weights,
    make_numeric_table,
    make_small_graph,
    run_onnx,
    save_arrays,
)


def fit_arrays(arrays, **settings):
    return cmlp_dgl.fit(save_arrays("graph.npz", arrays), device="cpu", **settings)


def predict_logistic_baseline(run, arrays, new_features):
    """Return the probabilities of a logistic regression on the training nodes of `run`."""
    train_mask = pd.read_parquet(run.path / "split.parquet").split == "train"
    model = LogisticRegression().fit(arrays["x"][train_mask], arrays["y"][train_mask])
    return model.predict_proba(new_features)


def compute_baseline_accuracy(run, arrays, new_features, new_labels):
    return np.mean(predict_logistic_baseline(run, arrays, new_features).argmax(1) == new_labels)


@pytest.mark.parametrize("has_predefined_split", [False, True])
def test_model_matches_logistic_regression_and_is_calibrated(has_predefined_split):
    arrays, new_features, new_labels = make_numeric_table(1500, [0.25] * 4)
    if has_predefined_split:
        fold = np.arange(1500) % 5
        arrays |= {"train_mask": fold == 0, "val_mask": fold == 1, "test_mask": fold > 1}
    run = fit_arrays(arrays)
    probabilities = Predictor(run.export()).predict_proba(new_features)
    accuracy = np.mean(probabilities.argmax(1) == new_labels)
    assert accuracy > compute_baseline_accuracy(run, arrays, new_features, new_labels) - 0.01
    assert abs(probabilities.max(1).mean() - accuracy) < 0.05

    predictions = pd.read_parquet(run.path / "predictions.parquet")
    assert list(predictions) == ["row", "label", "probability", "split"]
    assert predictions.row.tolist() == list(range(1500))
    is_correct = predictions.label == arrays["y"]
    is_new = pd.read_parquet(run.path / "split.parquet")["new"]
    assert is_correct[predictions.split == "train"].all()
    graph_accuracy = is_correct[(predictions.split == "test") & ~is_new].mean()
    assert graph_accuracy == run.metrics["predictions_accuracy"] > 0.95


def test_decision_rule_raises_rare_class_recall_and_keeps_calibration():
    arrays, new_features, new_labels = make_numeric_table(3000, [0.96, 0.04], signal=0.35)
    run = fit_arrays(arrays)
    predictor = Predictor(run.export())
    probabilities = predictor.predict_proba(new_features)[:, 1]
    baseline_probabilities = predict_logistic_baseline(run, arrays, new_features)[:, 1]
    baseline_auc = roc_auc_score(new_labels, baseline_probabilities)
    assert roc_auc_score(new_labels, probabilities) > baseline_auc - 0.015
    assert probabilities.mean() == pytest.approx(new_labels.mean(), abs=0.012)
    recall = predictor.predict(new_features)[new_labels == 1].mean()
    assert recall > (probabilities > 0.5)[new_labels == 1].mean() + 0.05


def test_model_of_few_labels_on_random_graph_matches_logistic_regression():
    arrays, new_features, new_labels = make_numeric_table(2000, [1 / 3] * 3, signal=0.5)
    arrays["edge_index"] = np.random.default_rng(0).integers(2000, size=(2, 8000))
    run = fit_arrays(arrays, train_share=0.1, depth=1, bins=0, teachers="far", links=False)
    assert [row["model"] for row in run.metrics["candidates"] if row["chosen"]] == ["distilled MLP"]
    accuracy = np.mean(Predictor(run.export()).predict(new_features) == new_labels)
    assert accuracy > compute_baseline_accuracy(run, arrays, new_features, new_labels) - 0.02


def test_weights_do_not_depend_on_edges_without_teachers(caplog):
    caplog.set_level("INFO", "cmlp_dgl")
    arrays = make_small_graph()
    settings = FAST_SETTINGS | {"teachers": "none"}
    assert has_same_weights(
        fit_arrays(arrays, **settings), fit_arrays(arrays | {"edge_index": [[0], [1]]}, **settings)
    )
    assert "training uses no edges" in caplog.text
    assert "edges remain" not in caplog.text


@pytest.mark.parametrize("is_sparse", [False, True])
def test_bins_are_selected_for_threshold_labels_and_export_to_onnx(is_sparse):
    rng = np.random.default_rng(0)
    latent = rng.normal(size=(3000, 3))
    labels = (np.floor(3 * latent[:, 0]) % 2).astype(int)
    indicators = rng.random((3000, 60 if is_sparse else 0)) < 0.01
    features = np.hstack([np.exp(latent), indicators]).astype("f")
    arrays = {"x": features, "y": labels, "edge_index": [[0], [1]]}
    run = fit_arrays(arrays, teachers="none", depth=1, epochs=30)
    assert cmlp_dgl.Config.from_overrides(run.path / "config.toml", {}).bins == 16
    predictor = Predictor(run.export())
    expected = predictor.predict_proba(sp.csr_matrix(features) if is_sparse else features)
    np.testing.assert_allclose(run_onnx(run.export("m.onnx"), features), expected, atol=2e-5)
    assert run.metrics["new_node_accuracy"] > 0.7


def test_model_learns_from_integer_categories_and_hour_of_day():
    rng = np.random.default_rng(0)
    app_ids = rng.integers(80, size=5000)
    minutes = rng.integers(60 * 24 * 30, size=5000)
    app_risk = np.where(rng.random(80) < 0.15, 0.5, 0.01)
    true_probabilities = app_risk[app_ids] * np.where(minutes // 60 % 24 < 8, 1.9, 0.3)
    is_fraud = rng.random(5000) < true_probabilities
    nodes = pd.DataFrame({"id": range(5000), "app": app_ids, "fraud": is_fraud})
    nodes["at"] = np.datetime64("2024-01-01T00:00") + minutes.astype("timedelta64[m]")
    edges = pd.DataFrame({"source": [0], "target": [1]})
    run = cmlp_dgl.fit(cmlp_dgl.Tables(nodes[:3000], edges, "fraud"), teachers="none")
    probabilities = Predictor(run.export()).predict_proba(nodes[3000:])[:, 1]
    oracle_precision = average_precision_score(is_fraud[3000:], true_probabilities[3000:])
    assert average_precision_score(is_fraud[3000:], probabilities) > 0.85 * oracle_precision


def test_large_graph_settings_match_logistic_regression(monkeypatch):
    monkeypatch.setattr(profile, "LARGE_GRAPH_MIN_NODE_COUNT", 0)
    arrays, new_features, new_labels = make_numeric_table(2000, [0.5, 0.5])
    run = fit_arrays(arrays, batch_size=128, epochs=5)
    accuracy = np.mean(Predictor(run.export()).predict(new_features) == new_labels)
    assert accuracy > compute_baseline_accuracy(run, arrays, new_features, new_labels) - 0.01


def test_interrupted_run_resumes_to_same_weights(monkeypatch):
    arrays = make_small_graph()
    original_save = checkpoint.save_checkpoint

    def save_and_interrupt(run_directory, file_name, content):
        original_save(run_directory, file_name, content)
        if file_name == checkpoint.TRAINING_FILE:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint, "save_checkpoint", save_and_interrupt)
        fit_arrays(arrays, out="run", **FAST_SETTINGS)
    resumed_run = fit_arrays(arrays, out="run", resume=True, **FAST_SETTINGS)
    assert has_same_weights(resumed_run, fit_arrays(arrays, **FAST_SETTINGS))
