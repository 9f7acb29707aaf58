"""Updates refit the link network's output layer: its gain, its invariants and its bounded state."""

from dataclasses import replace

import numpy as np
import pytest

from runtime import ModelFileError, Predictor
from runtime.aggregation import learning
from runtime.aggregation.linear_fit import fit_linear_correction
from runtime.engines.numpy_ops import compute_sigmoid, compute_softmax
from runtime.modelfile.head import Head
from runtime.modelfile.model import ModelFile
from tests.graph_support import CLASS_COUNT, OLD_COUNT, build_model, get_links, make_graph

NODE_COUNT = 460
ADDED_NODES = range(OLD_COUNT, 360)
TEST_NODES = range(360, NODE_COUNT)
OUTPUT_LAYER_NAMES = ("input.weight", "output.weight", "output.bias")


@pytest.fixture(scope="module")
def graph():
    """A graph in which each node links to earlier nodes of the next class."""
    graph = make_graph("text ids", NODE_COUNT)
    rng = np.random.default_rng(0)
    sources = np.arange(CLASS_COUNT, NODE_COUNT).repeat(3)
    targets = CLASS_COUNT * rng.integers(sources // CLASS_COUNT) + (sources + 1) % CLASS_COUNT
    graph.edges = np.stack([sources, targets])
    return graph


@pytest.fixture(scope="module")
def model(graph):
    model = build_model(graph)
    tensors = model.links.tensors | {"gates": np.ones((2, 3), np.float32)}
    return replace(model, links=replace(model.links, tensors=tensors))


def add_nodes(predictor, graph, nodes):
    """Add `nodes`, of which every tenth has no label."""
    predictor.add_nodes(
        graph.features[nodes],
        [get_links(graph, node) for node in nodes],
        labels=[predictor.classes[graph.labels[node]] if node % 10 else None for node in nodes],
        ids=list(map(graph.to_id, nodes)),
    )


def predict_nodes(predictor, graph, nodes=TEST_NODES):
    return predictor.predict_proba(graph.features[nodes], [get_links(graph, i) for i in nodes])


def get_tensors(predictor):
    return predictor.state.to_model_file().links.tensors


def test_added_nodes_teach_a_relation_that_the_network_lacks(graph, model):
    predictor = Predictor(model, "cpu", backend="numpy")
    add_nodes(predictor, graph, ADDED_NODES)
    updated_links = predictor.state.to_model_file().links
    weights = {name: model.links.tensors[name] for name in OUTPUT_LAYER_NAMES}
    frozen_links = replace(updated_links, tensors=updated_links.tensors | weights)
    frozen_predictor = Predictor(replace(model, links=frozen_links), "cpu", backend="numpy")
    loss, frozen_loss = (
        Head().compute_log_loss(predict_nodes(candidate, graph), graph.labels[TEST_NODES])
        for candidate in (predictor, frozen_predictor)
    )
    assert loss < 0.7 * frozen_loss


def test_few_examples_leave_the_network_unchanged(graph, model):
    predictor = Predictor(model, "cpu", backend="numpy")
    add_nodes(predictor, graph, ADDED_NODES[:100])
    tensors = get_tensors(predictor)
    assert tensors["state.example_count"] == len(tensors["state.examples"]) == 90
    for name in OUTPUT_LAYER_NAMES:
        np.testing.assert_array_equal(tensors[name], model.links.tensors[name])


@pytest.mark.parametrize("batch_size", [1, 70])
def test_batches_with_a_reload_equal_all_at_once_in_a_bounded_sample(
    graph, model, batch_size, monkeypatch
):
    monkeypatch.setattr(learning, "_MAX_SAMPLE_SIZE", 100)
    expected_predictor = Predictor(model, "cpu", backend="numpy")
    add_nodes(expected_predictor, graph, ADDED_NODES)
    predictor = Predictor(model, "cpu", backend="numpy")
    for start in range(0, len(ADDED_NODES), batch_size):
        add_nodes(predictor, graph, ADDED_NODES[start : start + batch_size])
        if start == 210:
            predictor = Predictor(predictor.state.to_model_file().to_bytes(), backend="numpy")
    examples = get_tensors(predictor)["state.examples"]
    assert len(examples) == 68  # every fourth of 270
    np.testing.assert_allclose(examples, get_tensors(expected_predictor)["state.examples"], 0, 1e-3)
    np.testing.assert_allclose(
        predict_nodes(predictor, graph), predict_nodes(expected_predictor, graph), atol=1e-4
    )


def test_repeated_or_invalid_batch_adds_no_example(graph, model):
    predictor = Predictor(model, "cpu", backend="numpy")
    add_nodes(predictor, graph, ADDED_NODES[:140])
    expected_bytes = predictor.state.to_model_file().to_bytes()
    add_nodes(predictor, graph, ADDED_NODES[:140])
    features = graph.features[:3] * [[1], [1], [np.nan]]
    with pytest.raises(ValueError, match="row 2"):
        predictor.add_nodes(features, labels=predictor.classes, ids=["a", "b", "c"])
    assert predictor.state.to_model_file().to_bytes() == expected_bytes


@pytest.mark.parametrize("backend", ["numpy", "numba"])
def test_every_prediction_path_reads_the_refitted_network(graph, model, backend):
    predictor = Predictor(model, "cpu", backend=backend)
    arguments = (graph.features[-1:], [get_links(graph, NODE_COUNT - 1)])
    predictor.predict_proba(*arguments)  # fills the caches
    predictor.explain_predictions(*arguments)
    original_bytes = model.to_bytes()
    add_nodes(predictor, graph, ADDED_NODES)
    reloaded = Predictor(predictor.state.to_model_file().to_bytes(), "cpu", backend="numpy")
    expected = predict_nodes(reloaded, graph)
    np.testing.assert_allclose(predict_nodes(predictor, graph), expected, atol=1e-5)
    np.testing.assert_allclose(predictor.predict_proba(*arguments), expected[-1:], atol=1e-5)
    assert predictor.explain_predictions(*arguments) == reloaded.explain_predictions(*arguments)
    assert predictor.model.to_bytes() == original_bytes


def test_examples_of_the_wrong_shape_are_rejected(graph, model):
    predictor = Predictor(model, "cpu", backend="numpy")
    add_nodes(predictor, graph, ADDED_NODES[:5])
    tensors = get_tensors(predictor)
    tensors["state.examples"] = tensors["state.examples"][:, 1:].copy()
    links = replace(predictor.state.to_model_file().links, tensors=tensors)
    with pytest.raises(ModelFileError, match=r"links\.state\.examples"):
        ModelFile.load(replace(model, links=links).to_bytes())


@pytest.mark.parametrize(
    ("head", "activate"),
    [
        (Head(), compute_softmax),
        (Head(label_noise=0.1), compute_softmax),
        (Head(kind="sigmoid"), compute_sigmoid),
    ],
)
def test_linear_fit_recovers_the_weight_behind_soft_labels(head, activate):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(600, 4))
    logits = rng.normal(size=(600, 3))
    weight = rng.normal(0, 0.3, (4, 3))
    weight -= weight.mean(1, keepdims=True)
    labels = head.add_label_noise(activate(logits + features @ weight))
    fitted_weight = fit_linear_correction(head, features, logits, labels, penalty=0.01)
    np.testing.assert_allclose(fitted_weight, weight, atol=0.05)


def test_linear_fit_ignores_a_trend_in_rows_that_are_sorted_by_label():
    labels = np.eye(3)[np.arange(768) // 256]
    features = np.linspace(-1.7, 1.7, len(labels))[:, None]
    weight = fit_linear_correction(Head(), features, np.zeros(labels.shape), labels, penalty=50)
    assert np.abs(weight).max() < 0.1
