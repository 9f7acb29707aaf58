"""The inputs, the served logits and the memory use of `fit_link_model`."""

import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from scipy.special import log_softmax

import cmlp_dgl
from cmlp_dgl.links import fitting, network, selection
from cmlp_dgl.links.aggregator import NeighborAggregator
from cmlp_dgl.recipes import inductive
from runtime import InputError, Predictor
from runtime.modelfile.model import ModelFile
from tests.support import make_numeric_table, make_small_graph, make_training_data, save_arrays

SETTINGS = {"width": 64, "depth": 1, "bins": 0, "boosted": 0, "teachers": "far"}


def test_link_model_receives_base_logits_that_do_not_overfit(monkeypatch):
    arrays = make_numeric_table(600, [0.5, 0.5])[0]
    words = np.random.default_rng(0).random((600, 1500)) < 0.02
    words[:, :10] = np.random.default_rng(1).random((600, 10)) < 0.1 + 0.2 * arrays["y"][:, None]
    accuracy_by_split = {}
    original_fit = fitting.fit_link_model

    def record_accuracy(training_data, base_inputs, *arguments):
        nodes_by_split = {"train": training_data.train_nodes, "val": training_data.all_val_nodes}
        for split, nodes in nodes_by_split.items():
            predicted_labels = base_inputs.logits[nodes].argmax(1)
            accuracy_by_split[split] = np.mean(predicted_labels == training_data.labels[nodes])
        return original_fit(training_data, base_inputs, *arguments)

    monkeypatch.setattr(fitting, "fit_link_model", record_accuracy)
    cmlp_dgl.fit(save_arrays("words.npz", arrays | {"x": words.astype("f")}), **SETTINGS)
    assert 0.55 < accuracy_by_split["train"] < accuracy_by_split["val"] + 0.08


def test_link_network_excludes_uninformative_node_features():
    arrays = make_numeric_table(1500, [0.95, 0.05], column_count=60, signal=0)[0]
    run = cmlp_dgl.fit(save_arrays("noise.npz", arrays), epochs=5, **SETTINGS)
    assert not ModelFile.load(run.export(links=True)).links.uses_row_features
    assert run.metrics["scores"]["linked_node"]["roc_auc"] > 0.9


def test_served_link_logits_equal_fitted_logits(monkeypatch):
    arrays = make_numeric_table(600, [0.4, 0.3, 0.3], column_count=4)[0]
    rng = np.random.default_rng(0)
    is_noisy = rng.random(600) < 0.6
    shops = np.where(is_noisy, rng.integers(30, size=600), 10 * arrays["y"] + np.arange(600) % 10)
    columns = {f"x{index}": column for index, column in enumerate(arrays["x"].T)}
    nodes = pa.table(columns | {"id": np.arange(600), "shop": shops, "label": arrays["y"]})
    sources, targets = arrays["edge_index"][:, :900]
    targets = np.where(rng.random(900) < 0.4, rng.permutation(targets), targets)
    edges = pa.table({"source": sources, "target": targets})
    calls = []
    original_fit = fitting.fit_link_model

    def record_fit(training_data, *arguments):
        calls.append((training_data, original_fit(training_data, *arguments)))
        return calls[-1][1]

    monkeypatch.setattr(fitting, "fit_link_model", record_fit)
    # A refit would serve different base logits from those that the links were validated with.
    monkeypatch.setattr(inductive, "retrain_network", lambda base_network, *arguments: base_network)
    run = cmlp_dgl.fit(
        cmlp_dgl.Tables(nodes, edges, "label", link_by="shop"), epochs=5, refit=False, **SETTINGS
    )
    ((training_data, fitted_links),) = calls
    validation_nodes, logits = fitted_links.validation
    is_new = validation_nodes >= training_data.graph.node_count
    new_nodes = validation_nodes[is_new]
    node_space = training_data.relations.spaces[0]
    links = [
        node_space.target_indices[node_space.adjacency[node].indices].tolist() for node in new_nodes
    ]
    records = nodes.take(training_data.dataset_indices[new_nodes]).to_pylist()
    predictor = Predictor(run.export(links=True), "cpu", backend="numpy")
    expected = log_softmax(logits[is_new], axis=1)
    assert len(records) >= 20
    # The tolerance allows for the vectors' int8 quantization.
    np.testing.assert_allclose(np.log(predictor.predict_proba(records, links)), expected, atol=0.06)
    assert np.abs(np.log(predictor.predict_proba(records)) - expected).max() > 0.5


def test_intervals_cover_rows_that_have_a_link_column_but_no_edges():
    rng = np.random.default_rng(0)
    train_count = 1200
    x, hidden_term = rng.normal(size=(2, 2400))
    shops = rng.integers(30, size=2400)
    labels = x + hidden_term + np.sin(shops)
    nodes = pa.table({"id": np.arange(2400), "x": x, "shop": shops, "y": labels})
    order = hidden_term[:train_count].argsort()  # only the edges reveal the hidden term
    edges = pa.table(
        {"source": np.r_[order[:-1], order[:-2]], "target": np.r_[order[1:], order[2:]]}
    )
    tables = cmlp_dgl.Tables(nodes[:train_count], edges, "y", link_by="shop")
    run = cmlp_dgl.fit(tables, task="regression", epochs=10, refit=False, **SETTINGS)
    lower, upper = Predictor(run.export(links=True), "cpu").predict_interval(nodes[train_count:])
    assert np.mean((lower <= labels[train_count:]) & (labels[train_count:] <= upper)) > 0.85


def test_intervals_cover_rows_whose_informative_link_column_is_unknown():
    rng = np.random.default_rng(0)
    train_count = 1200
    x, noise = rng.normal(size=(2, 2400))
    devices = rng.integers(100, size=2400)
    labels = x + 2 * np.sin(devices) + 0.3 * noise
    columns = {"x": x, "device": devices, "shop": rng.integers(30, size=2400), "y": labels}
    tables = cmlp_dgl.Tables(pa.table(columns)[:train_count], label="y", link_by="device,shop")
    run = cmlp_dgl.fit(tables, task="regression", epochs=10, refit=False, **SETTINGS)
    new_rows = pa.table(columns | {"device": devices + 100})[train_count:]
    lower, upper = Predictor(run.export(links=True), "cpu").predict_interval(new_rows)
    assert np.mean((lower <= labels[train_count:]) & (labels[train_count:] <= upper)) > 0.85


def test_fit_memory_is_small_multiple_of_nodes_times_classes(monkeypatch):
    node_count = 3000
    class_count = 500
    training_data = make_training_data(make_small_graph(node_count, 4, class_count))
    one_hot_labels = training_data.get_one_hot_labels(np.arange(node_count))
    probabilities = 0.5 * one_hot_labels + 0.5 / class_count
    base_inputs = selection.BaseInputs(np.zeros_like(probabilities), None)
    monkeypatch.setattr(network, "_MAX_EPOCH_COUNT", 1)
    # Imports and compiled kernels take memory once, whatever the data.
    NeighborAggregator(training_data, training_data.relations.build_channels(), seed=0)
    tracemalloc.start()
    try:
        fitted_links = fitting.fit_link_model(training_data, base_inputs, probabilities, seed=0)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert fitted_links.validation is not None
    assert peak_bytes < 35 * probabilities.nbytes
    assert peak_bytes < fitting.estimate_required_bytes(training_data)


def test_requested_links_that_exceed_memory_raise_before_training(monkeypatch, tmp_path):
    monkeypatch.setattr(fitting, "estimate_required_bytes", lambda training_data: 2**60)
    with pytest.raises(InputError, match="links=False"):
        cmlp_dgl.fit(save_arrays("graph.npz", make_small_graph()), links=True, **SETTINGS)
    assert not list(tmp_path.glob("runs/*/*.safetensors"))
