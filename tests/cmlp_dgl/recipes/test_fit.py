"""`cmlp_dgl.fit` end to end: accuracy, reproducibility, leakage and invalid settings."""

import os
from pathlib import Path

import dgl
import numpy as np
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import cmlp_dgl
from cmlp_dgl.data.catalog import get_data_directory
from cmlp_dgl.export.model_export import export_model
from cmlp_dgl.runs.directory import RunDirectory
from cmlp_dgl.teachers import propagated_features
from cmlp_dgl.training import features, profile
from runtime import CmlpError, InputError, Predictor
from tests.support import FAST_SETTINGS, has_same_weights, make_small_graph, save_arrays


def fit_arrays(arrays, **overrides):
    return cmlp_dgl.fit(save_arrays("graph.npz", arrays), device="cpu", **overrides)


def test_graph_improves_accuracy_on_demo_dataset():
    metrics = cmlp_dgl.fit("demo").metrics
    baseline_metrics = cmlp_dgl.fit("demo", teachers="none").metrics
    assert metrics["predictions_accuracy"] > baseline_metrics["predictions_accuracy"] + 0.1
    assert metrics["new_node_accuracy"] > baseline_metrics["new_node_accuracy"] + 0.05
    assert metrics["scores"]["new_node"]["calibration_error"] < 0.08


@pytest.mark.skipif(
    "CMLP_DATA_DIR" not in os.environ
    or not (get_data_directory(None) / "planetoid/ind.cora.y").exists(),
    reason="needs Cora in CMLP_DATA_DIR",
)
@pytest.mark.parametrize(("recipe", "min_accuracy"), [("default", 0.845), ("paper", 0.805)])
def test_cora_reaches_published_accuracy(recipe, min_accuracy):
    """Each bound is about three standard deviations below the mean in docs/benchmarks.md."""
    metrics = cmlp_dgl.fit("cora", recipe=recipe, hops=3, links=False).metrics
    assert metrics["test_accuracy"] >= min_accuracy


def test_random_graph_is_reported_as_not_useful():
    arrays = make_small_graph(600)
    arrays["x"][:, :3] += 2 * np.eye(3)[arrays["y"]]
    arrays["edge_index"] = np.random.default_rng(0).integers(600, size=(2, 3000))
    assert fit_arrays(arrays, **FAST_SETTINGS).metrics["graph_helps"] is False


def test_model_recalls_rare_class():
    arrays = make_small_graph(1500)
    is_rare = np.arange(1500) % 47 == 0
    arrays["y"] = np.where(is_rare, 3, arrays["y"])
    arrays["x"][is_rare, :6] += 1.5
    assert fit_arrays(arrays).metrics["scores"]["test"]["per_class"][3]["recall"] > 0.3


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_training_ignores_test_labels_and_new_test_nodes(recipe):
    arrays = make_small_graph()
    rng = np.random.default_rng(1)
    overrides = {"recipe": recipe, "holdout": 0.3, "epochs": 6}
    original_run = fit_arrays(arrays, **overrides)
    test_mask = arrays["test_mask"]
    is_new = pq.read_table(original_run.path / "split.parquet")["new"].to_numpy() & test_mask
    assert is_new.sum() == pytest.approx(0.3 * test_mask.sum(), rel=0.25)

    arrays["y"][test_mask] = rng.integers(5, size=test_mask.sum())
    arrays["x"][is_new] = 1000 * rng.normal(size=(is_new.sum(), 24))
    extra_edges = [rng.choice(np.flatnonzero(is_new), 500), rng.integers(300, size=500)]
    arrays["edge_index"] = np.hstack([arrays["edge_index"], np.stack(extra_edges)])
    perturbed_run = fit_arrays(arrays, **overrides)
    assert has_same_weights(original_run, perturbed_run)
    expected, actual = (
        pq.read_table(run.path / "predictions.parquet").filter(~is_new)
        for run in (original_run, perturbed_run)
    )
    assert actual == expected
    assert not has_same_weights(original_run, fit_arrays(arrays, seed=1, **overrides))


def test_fit_does_not_modify_graph_or_global_state(trained):
    graph = dgl.graph(tuple(trained.edge_index), num_nodes=300)
    node_data = {
        "feat": trained.x,
        "label": trained.y,
        "train_mask": trained.train_mask,
        "val_mask": trained.val_mask,
        "test_mask": trained.test_mask,
    }
    graph.ndata.update({key: torch.tensor(array) for key, array in node_data.items()})
    random_state = torch.get_rng_state()
    run = cmlp_dgl.fit(graph, holdout=0.2, **FAST_SETTINGS)
    assert has_same_weights(run, trained.run)
    assert set(graph.ndata) == set(node_data)
    assert not graph.edata
    assert all(np.array_equal(graph.ndata[key], array) for key, array in node_data.items())
    assert np.array_equal(torch.stack(graph.edges()), trained.edge_index)
    assert torch.equal(random_state, torch.get_rng_state())
    assert torch.tensor(1e-30) * 1e-10 != 0  # denormals are not flushed to zero


@pytest.mark.parametrize("url", ["file://output/model", Path("file:///output/model")])
def test_output_path_that_is_a_url_is_rejected(trained, url):
    predictor = Predictor(trained.model, backend="numpy")
    for write_output in (
        predictor.save_model,
        trained.run.export,
        trained.run.report,
        lambda path: cmlp_dgl.fit(trained.data, out=path, **FAST_SETTINGS),
    ):
        with pytest.raises(InputError, match="expected a local path"):
            write_output(url)
    assert not list(Path().iterdir())


def test_sparse_and_dense_features_give_same_weights():
    arrays = make_small_graph(feature_count=200)
    arrays["x"] = np.where(arrays["x"] > 1.6, 2.0, 0).astype("f")
    dense_run = fit_arrays(arrays, **FAST_SETTINGS)
    matrix = sp.csr_matrix(arrays.pop("x"))
    csr_arrays = {
        f"attr_{name}": getattr(matrix, name) for name in ("data", "indices", "indptr", "shape")
    }
    assert has_same_weights(dense_run, fit_arrays(arrays | csr_arrays, **FAST_SETTINGS))


def test_large_graph_settings_train_on_memory_mapped_features(monkeypatch):
    monkeypatch.setattr(features, "_MAX_CPU_CACHE_BYTES", 0)
    monkeypatch.setattr(profile, "LARGE_GRAPH_MIN_NODE_COUNT", 0)
    monkeypatch.setattr(propagated_features, "_MEMORY_BUDGET_BYTES", 0)
    Path("graph").mkdir()
    for name, array in make_small_graph(2000, 40, 20).items():
        np.save(f"graph/{name}.npy", array)
    metrics = cmlp_dgl.fit("graph", holdout=0, epochs=100, width=128, batch_size=512).metrics
    feature_only_accuracy = metrics["race"][0]["val_accuracy"]
    assert metrics["test_accuracy"] > feature_only_accuracy + 0.2


def test_resolved_config_reproduces_weights(trained):
    run = fit_arrays(make_small_graph(), teachers="far", epochs=20)  # selects bins and depth
    assert has_same_weights(run, fit_arrays(make_small_graph(), config=run.path / "config.toml"))
    assert has_same_weights(
        trained.run, cmlp_dgl.fit(trained.data, config=trained.run.path / "config.toml")
    )


def test_early_stopping_keeps_best_checkpoint():
    run = fit_arrays(
        make_small_graph(),
        recipe="paper",
        holdout=0,
        alpha=0,
        epochs=300,
        patience=2,
        learning_rate=0.02,
    )
    best_record = max(run.history, key=lambda record: record["score"])
    assert run.history[-1]["epoch"] < 300
    assert run.metrics["val_accuracy"] == pytest.approx(best_record["val_accuracy"])


def test_divergence_raises_with_advice_and_leaves_run_unfinished():
    with pytest.raises(CmlpError, match=r"diverged.*learning_rate"):
        fit_arrays(make_small_graph(), recipe="paper", learning_rate=1e25, out="run")
    with pytest.raises(InputError, match="has not finished"):
        cmlp_dgl.Run("run")


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"hops": 11}, "hops must be an integer from 1 to 10, got 11"),
        ({"dropout": float("nan")}, "dropout must be"),
        ({"widht": 8}, "did you mean width"),
        ({"recipe": "paper", "teachers": "far"}, "teachers='far' would have no effect"),
        ({"teachers": "none", "alpha": 1}, r"alpha=1(\.0)? would have no effect"),
        ({"holdout": 0, "bins": 8}, "bins=8 would have no effect"),
        ({"positives": "exact", "walks": 9}, "walks=9 would have no effect"),
        ({"teachers": "gcn"}, "unknown teacher 'gcn'"),
        ({"width": 65_536, "depth": 32}, "GB of memory"),
    ],
)
def test_invalid_settings_raise_before_run_directory_is_created(overrides, expected_message):
    with pytest.raises(InputError, match=expected_message):
        fit_arrays(make_small_graph(), **overrides)
    assert not Path("runs").exists()


@settings(max_examples=28)
@example(
    node_count=12,
    feature_count=1,
    edge_count=0,
    class_count=2,
    scale=1e-20,
    offset=0,
    recipe="default",
    holdout=0,
)
@example(
    node_count=12,
    feature_count=2,
    edge_count=9,
    class_count=2,
    scale=1,
    offset=1e6,
    recipe="paper",
    holdout=None,
)
@given(
    node_count=st.integers(0, 30),
    feature_count=st.integers(0, 4),
    edge_count=st.integers(0, 60),
    class_count=st.integers(1, 4),
    scale=st.sampled_from([0, 1e-20, 1, 1e20]),
    offset=st.sampled_from([0, 1e6]),
    recipe=st.sampled_from(["default", "paper"]),
    holdout=st.sampled_from([None, None, 0]),
)
def test_small_graph_trains_and_exports_or_raises_input_error(
    node_count, feature_count, edge_count, class_count, scale, offset, recipe, holdout
):
    rng = np.random.default_rng(node_count + edge_count)
    arrays = {
        "x": offset + scale * rng.normal(size=(node_count, feature_count)),
        "y": rng.integers(-1, class_count, size=node_count),
        "edge_index": rng.integers(max(node_count, 1), size=(2, edge_count)),
    }
    try:
        run = fit_arrays(
            arrays, recipe=recipe, holdout=holdout, epochs=3, width=32, unlabelled="-1"
        )
    except InputError as error:
        assert "graph.npz" in str(error)
        has_enough_labels = np.count_nonzero(np.bincount(arrays["y"] + 1)[1:] >= 2) >= 2
        has_distinct_rows = node_count > 0 and np.ptp(arrays["x"], axis=0).any()
        assert not (has_enough_labels and has_distinct_rows), error
    else:
        assert export_model(RunDirectory(run.path), Path("model.safetensors"))[0] <= 1e-5
        assert set(Predictor("model.safetensors").predict(arrays["x"])) <= set(arrays["y"])
