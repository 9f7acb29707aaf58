"""Updates of a link model: their sums, their independence of batching, and their errors."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from runtime import InputError, ModelFileError, Predictor
from runtime.aggregation.updates import LinkUpdater
from runtime.links.resolver import ResolvedLinks
from runtime.modelfile.model import ModelFile
from tests.graph_support import (
    CLASS_COUNT,
    OLD_COUNT,
    build_model,
    get_label_mask,
    get_links,
    make_graph,
)
from tests.support import ROOT, run_python

NODE_COUNT = 160
ADDED_NODES = range(OLD_COUNT, NODE_COUNT)


@pytest.fixture(params=["text ids", "index ids", "entities only"])
def graph(request):
    return make_graph(request.param, NODE_COUNT)


class UpdatedModel:
    """Adds the nodes of `graph` to `model`. Each node lists all of its edges."""

    def __init__(self, graph, model=None, backend="numpy"):
        self.graph = graph
        self.predictor = Predictor(model or build_model(graph), "cpu", backend=backend)
        self.updater = LinkUpdater(self.predictor.model.links, self.predictor.link_resolver)

    def get_links(self, node):
        return get_links(self.graph, node)

    def resolve_links(self, links):
        resolved = ResolvedLinks(len(links), self.predictor.link_resolver.gate_selector)
        self.predictor.link_resolver.add_row_links(resolved, links)
        return resolved

    def add_nodes(self, nodes, with_labels=True, ids=None):
        nodes = list(nodes)
        update = self.updater.prepare_nodes(
            ids or list(map(self.graph.to_id, nodes)),
            self.graph.features[nodes],
            self.graph.probabilities[nodes],
            self.resolve_links(list(map(self.get_links, nodes))),
            np.eye(CLASS_COUNT, dtype=bool)[self.graph.labels[nodes]],
            get_label_mask(nodes) & with_labels,
        )
        self.updater.apply_update(update)
        return update

    def add_labels(self, nodes, labels, ids="stored"):
        update = self.updater.prepare_labels(
            list(map(self.graph.to_id, nodes)) if ids == "stored" else ids,
            self.resolve_links(list(map(self.get_links, nodes))),
            np.eye(CLASS_COUNT, dtype=bool)[labels],
        )
        self.updater.apply_update(update)
        return update

    def to_bytes(self):
        return replace(self.predictor.model, links=self.updater.to_link_model()).to_bytes()

    def predict_all(self):
        links = list(map(self.get_links, range(NODE_COUNT)))
        return self.predictor.predict_proba(self.graph.features, links)


def get_sums_by_id(links, columns):
    """Return the sums of every id, sorted by space and id."""
    blocks = []
    for index, space in enumerate(links.spaces):
        ids = range(space.id_count) if space.has_index_ids else links.decode_ids(index)
        blocks.append(links.tensors["state.sums"][links.get_vector_indices(index)[np.argsort(ids)]])
    return np.concatenate(blocks)[:, columns]


# The counts, the labels and the probabilities. The others depend on fitted values.
GRAPH_COLUMNS = np.r_[0:5, 9:12]


def test_update_gives_the_sums_of_training_on_the_full_graph(graph):
    model = UpdatedModel(graph)
    update = model.add_nodes(ADDED_NODES)
    np.testing.assert_allclose(
        get_sums_by_id(model.updater.to_link_model(), GRAPH_COLUMNS),
        get_sums_by_id(build_model(graph, NODE_COUNT).links, GRAPH_COLUMNS),
        atol=1e-4,
    )
    assert update.added_node_count == len(ADDED_NODES)
    shop_counts = [
        links.spaces[-1].id_count
        for links in (model.predictor.model.links, model.updater.to_link_model())
    ]
    assert shop_counts[0] < shop_counts[1] == len(set(graph.shops))
    assert update.added_label_count == get_label_mask(ADDED_NODES).sum()


def test_row_by_row_with_a_reload_equals_all_at_once(graph):
    expected_model = UpdatedModel(graph)
    initial_probabilities = expected_model.predict_all()
    expected_model.add_nodes(ADDED_NODES)
    model = UpdatedModel(graph)
    for node in ADDED_NODES:
        model.add_nodes([node])
        if node == 100:
            model = UpdatedModel(graph, ModelFile.load(model.to_bytes()))
    np.testing.assert_allclose(model.predict_all(), expected_model.predict_all(), atol=1e-6)
    assert np.abs(model.predict_all() - initial_probabilities).max() > 0.05


def test_repeated_nodes_count_once(graph):
    expected_model = UpdatedModel(graph)
    expected_model.add_nodes(ADDED_NODES)
    model = UpdatedModel(graph)
    model.add_nodes([*ADDED_NODES, *ADDED_NODES])
    update = model.add_nodes(range(NODE_COUNT))
    model.add_nodes(ADDED_NODES, with_labels=False)
    assert (update.added_node_count, update.added_label_count) == (0, 0)
    assert model.to_bytes() == expected_model.to_bytes()


def test_late_and_corrected_labels_equal_immediate_labels(graph):
    expected_model = UpdatedModel(graph)
    expected_model.add_nodes(ADDED_NODES)
    model = UpdatedModel(graph)
    model.add_nodes(ADDED_NODES, with_labels=False)
    nodes = np.array(ADDED_NODES)[get_label_mask(ADDED_NODES)]
    model.add_labels(nodes, graph.labels[nodes])
    np.testing.assert_allclose(model.predict_all(), expected_model.predict_all(), atol=1e-6)
    model.add_labels(nodes, (graph.labels[nodes] + 1) % CLASS_COUNT)
    assert np.abs(model.predict_all() - expected_model.predict_all()).max() > 0.01
    model.add_labels(nodes, graph.labels[nodes])
    np.testing.assert_allclose(
        get_sums_by_id(model.updater.to_link_model(), GRAPH_COLUMNS),
        get_sums_by_id(expected_model.updater.to_link_model(), GRAPH_COLUMNS),
        atol=1e-4,
    )


def test_labels_that_are_not_recent_leave_the_recent_sums_unchanged(graph):
    model = UpdatedModel(graph)
    nodes = np.flatnonzero(~get_label_mask(range(OLD_COUNT)))
    links = model.resolve_links(list(map(model.get_links, nodes)))
    labels = np.eye(CLASS_COUNT, dtype=bool)[graph.labels[nodes]]
    ids = list(map(graph.to_id, nodes))
    model.updater.apply_update(model.updater.prepare_labels(ids, links, labels, is_recent=False))
    sums = model.updater.to_link_model().tensors["state.sums"]
    np.testing.assert_array_equal(sums[:, 1], sums[:, 0])
    np.testing.assert_array_equal(
        sums[:, 5:9], model.predictor.model.links.tensors["state.sums"][:, 5:9]
    )


def test_labels_without_ids_need_a_model_without_node_links(graph):
    model = UpdatedModel(graph)
    if graph.edges.size:
        with pytest.raises(InputError, match="expected a node id for each of the 1 rows"):
            model.add_labels([3], [0], ids=None)
        return
    model.add_labels([3], [0], ids=None)
    assert model.updater.to_link_model().tensors["state.sums"][:, 1].sum() == 0.6 * OLD_COUNT + 1


@pytest.mark.parametrize("graph", ["index ids"], indirect=True)
def test_retried_batch_without_ids_counts_once_even_after_a_reload(graph):
    def add_batch(predictor, start, stop):
        links = list(map(UpdatedModel(graph, model).get_links, range(start, stop)))
        return predictor.add_nodes(graph.features[start:stop], links).added

    model = build_model(graph)
    predictor = Predictor(model, "cpu", backend="numpy")
    assert add_batch(predictor, 60, 80) == 20
    assert add_batch(predictor, 80, 83) == 3
    expected_bytes = predictor.state.to_model_file().to_bytes()
    predictor = Predictor(expected_bytes, "cpu", backend="numpy")
    assert (add_batch(predictor, 80, 83), add_batch(predictor, 60, 80)) == (0, 0)
    assert predictor.state.to_model_file().to_bytes() == expected_bytes
    assert (add_batch(predictor, 83, 84), add_batch(predictor, 83, 84)) == (1, 1)
    assert (add_batch(predictor, 84, 86), add_batch(predictor, 80, 83)) == (2, 3)


@pytest.mark.parametrize("graph", ["entities only"], indirect=True)
def test_retried_labels_without_ids_count_once_unless_their_features_differ(graph):
    predictor = Predictor(build_model(graph), "cpu", backend="numpy")
    arguments = {"links": [["s1"], ["s2"]], "labels": predictor.classes[:2]}
    added_counts = [
        predictor.add_labels(graph.features[start : start + 2], **arguments).added
        for start in (0, 0, 2)
    ]
    assert added_counts == [2, 0, 2]


@pytest.mark.parametrize("graph", ["index ids"], indirect=True)
def test_batch_allocates_nothing_in_proportion_to_the_model(graph):
    model = build_model(graph)
    tensors = model.links.tensors | {
        name: np.pad(model.links.tensors[name], ((0, 50_000), (0, 0)))
        for name in ("vectors", "state.sums", "state.targets")
    }
    # The batch is then too small for a step of growth or decay, which changes every vector.
    for name in ("state.totals", "state.fitted_totals"):
        tensors[name] = 1000 * tensors[name]
    aggregation = replace(model.links.aggregation, half_life=1e6)
    links = replace(model.links, tensors=tensors, aggregation=aggregation)
    updated_model = UpdatedModel(graph, replace(model, links=links))
    updated_model.add_nodes([60])
    tracemalloc.start()
    try:
        updated_model.add_nodes([61, 62])
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 50_000


def test_state_tensor_of_the_wrong_shape_is_rejected(graph):
    model = build_model(graph)
    tensors = model.links.tensors | {
        "state.means": model.links.tensors["state.means"][:, 1:].copy()
    }
    with pytest.raises(ModelFileError, match=r"links\.state\.means"):
        ModelFile.load(replace(model, links=replace(model.links, tensors=tensors)).to_bytes())


@pytest.mark.parametrize("graph", ["text ids"], indirect=True)
def test_update_without_numba_equals_the_compiled_update(graph, tmp_path):
    model = build_model(graph)
    model.save(tmp_path / "model")
    nodes = range(OLD_COUNT, 90)
    arguments = {
        "rows": graph.features[nodes].tolist(),
        "links": list(map(UpdatedModel(graph, model).get_links, nodes)),
        "labels": [model.classes[label] for label in graph.labels[nodes]],
        "ids": list(map(graph.to_id, nodes)),
    }
    code = f"""
import sys
sys.modules["numba"] = None
from runtime import Predictor
predictor = Predictor({str(tmp_path / "model")!r}, "cpu")
predictor.add_nodes(**{arguments!r})
predictor.save_model({str(tmp_path / "updated")!r})"""
    run_python("-c", code)
    predictor = Predictor(model, "cpu", backend="numpy")
    predictor.add_nodes(**arguments)
    expected = predictor.state.to_model_file().links.tensors
    tensors = ModelFile.load(tmp_path / "updated").links.tensors
    np.testing.assert_allclose(tensors["state.sums"], expected["state.sums"], atol=1e-4)
    np.testing.assert_allclose(tensors["vectors"], expected["vectors"], atol=1)


def test_invalid_batch_names_its_row_and_changes_nothing(graph):
    model = UpdatedModel(graph)
    expected_bytes = model.to_bytes()
    invalid_id = 2**40 if graph.to_id is int else 1e17
    for second_id in (None, invalid_id):
        with pytest.raises(InputError, match="row 1: the id"):
            model.add_nodes([150, 151], ids=[graph.to_id(150), second_id])
    with pytest.raises(InputError, match=r"row 1: the id .*150.* is not a node of the model"):
        model.add_labels([3, 150], [0, 0])
    assert model.to_bytes() == expected_bytes


@pytest.mark.parametrize("backend", ["numpy", "numba"])
def test_single_row_prediction_reads_the_update_and_other_predictors_do_not(graph, backend):
    model = UpdatedModel(graph, backend=backend)
    original_bytes = model.predictor.model.to_bytes()
    model.add_nodes(ADDED_NODES)
    node = NODE_COUNT - 1
    probabilities = model.predictor.predict_proba(graph.features[node:], [model.get_links(node)])
    np.testing.assert_allclose(probabilities, model.predict_all()[node:], atol=1e-5)
    assert model.predictor.model.to_bytes() == original_bytes


def test_empty_batch_changes_nothing(graph):
    model = UpdatedModel(graph)
    expected_bytes = model.to_bytes()
    model.add_nodes([])
    assert model.to_bytes() == expected_bytes


def test_format_2_model_refuses_updates():
    model = ModelFile.load(ROOT / "tests/fixtures/format-2/run/linked.safetensors")
    with pytest.raises(InputError, match="cannot be updated"):
        UpdatedModel(None, model)
