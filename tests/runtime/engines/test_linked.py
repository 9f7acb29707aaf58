"""Prediction with links, compared with a direct implementation of the link network's formula."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.special import softmax

from runtime import InputError, Predictor
from runtime.modelfile.gate_sets import BAND_KEY_STRIDE, GateSelector
from runtime.modelfile.link_validation import validate_links
from runtime.modelfile.links import IdSpace, LinkModel, PoolingChannel
from runtime.modelfile.regression_head import RegressionHead
from tests.support import compute_reference_logits, make_random_model

FEATURE_COUNT = 12
HIDDEN_WIDTH = 21
VECTOR_SIZE = 9
NODE_COUNT = 300
USER_COUNT = 5
ABSENT_NODE = 7
LINKS = [
    [],
    [ABSENT_NODE, -1, NODE_COUNT, 10**30, None, np.nan],
    [3],
    [3, 3, "4", 5.0, np.int64(6), ABSENT_NODE],
    list(range(250)),
    {"user": "u1"},
    {"node": [1, 2], "cites": [2, 9], "user": ["u0", "u4", "nobody"]},
]


def make_linked_model(class_count=2, depth=1, uses_row_features=True):
    rng = np.random.default_rng(0)
    model = make_random_model(FEATURE_COUNT, 16, class_count, depth)
    shapes = {
        "input.weight": (class_count + 3 * (VECTOR_SIZE + 2), HIDDEN_WIDTH + class_count),
        "input.bias": HIDDEN_WIDTH + class_count,
        "output.weight": (HIDDEN_WIDTH, class_count),
        "output.bias": class_count,
        "gates": (3 * 4, 3),
    }
    if uses_row_features:
        shapes |= {"row.weight": (FEATURE_COUNT, HIDDEN_WIDTH), "row.bins": (0, HIDDEN_WIDTH)}
    tensors = {name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    tensors |= {
        "vectors": rng.integers(-5, 5, (NODE_COUNT + USER_COUNT, VECTOR_SIZE), np.int8),
        "absent": np.array([ABSENT_NODE]),
        "ids.1": LinkModel.encode_ids([f"u{i}" for i in range(USER_COUNT)]),
    }
    links = LinkModel(
        spaces=[
            IdSpace(name="node", id_count=NODE_COUNT, has_index_ids=True),
            IdSpace(name="user", id_count=USER_COUNT, has_index_ids=False),
        ],
        channels=[PoolingChannel("node", 0), PoolingChannel("user", 1), PoolingChannel("cites", 0)],
        edge_types=["cites"],
        edge_type_column=None,
        graph_node_count=NODE_COUNT,
        tensors=tensors,
        gate_sets=GateSelector([1, 2, 0], [0, 0, 2, 1]),
    )
    return replace(model, links=links)


def compute_reference_linked_logits(model, x, row_links):
    tensors = model.links.tensors
    ids_by_name = row_links if isinstance(row_links, dict) else {"node": row_links}
    nodes, cited_nodes = (
        {int(i) for i in ids_by_name.get(name, []) if i is not None and i == i}
        & set(range(NODE_COUNT)) - {ABSENT_NODE}
        for name in ("node", "cites")
    )
    users = {NODE_COUNT + i for i in range(USER_COUNT) if f"u{i}" in ids_by_name.get("user", [])}
    base_logits = compute_reference_logits(model, x[None])[1][0]
    if not (link_count := len(nodes | cited_nodes | users)):
        return base_logits
    inputs = [base_logits]
    for vector_indices in (nodes | cited_nodes, users, cited_nodes):
        pooled = tensors["vectors"][list(vector_indices)].sum(0) / (len(vector_indices) + 1)
        inputs += [pooled, [bool(vector_indices), np.log1p(len(vector_indices))]]
    projected = np.concatenate(inputs) @ tensors["input.weight"] + tensors["input.bias"]
    if model.links.uses_row_features:
        standardized = (x - model.tensors["input.shift"]) * model.tensors["input.scale"]
        projected[:HIDDEN_WIDTH] += standardized @ tensors["row.weight"]
    correction = projected[:HIDDEN_WIDTH].clip(0) @ tensors["output.weight"]
    set_index = 0 if not users else 1 if nodes | cited_nodes else 2
    gates = tensors["gates"][4 * set_index + min(int(np.log2(link_count)), 3)]
    return gates @ (base_logits, correction, projected[HIDDEN_WIDTH:]) + tensors["output.bias"]


@pytest.mark.parametrize("backend", ["numpy", "numba"])
@pytest.mark.parametrize(
    ("class_count", "depth", "uses_row_features"), [(2, 1, True), (40, 2, False), (9, 3, True)]
)
def test_batch_and_single_row_match_reference(backend, class_count, depth, uses_row_features):
    model = make_linked_model(class_count, depth, uses_row_features)
    predictor = Predictor(model, "cpu", backend=backend)
    x = np.random.default_rng(1).normal(size=(len(LINKS), FEATURE_COUNT))
    expected_logits = [
        compute_reference_linked_logits(model, row, row_links)
        for row, row_links in zip(x, LINKS, strict=True)
    ]
    expected = softmax(expected_logits, axis=1)
    np.testing.assert_allclose(predictor.predict_proba(x, LINKS), expected, atol=1e-4)
    for i, row_links in enumerate(LINKS):
        for row in (x[i : i + 1], sp.csr_matrix(x[i : i + 1])):
            probabilities = predictor.predict_proba(row, [row_links])
            np.testing.assert_allclose(probabilities, expected[i : i + 1], atol=1e-4)
            assert predictor.predict(row, [row_links]).tolist() == [f"c{expected[i].argmax()}"]


def test_interval_of_a_single_row_uses_the_band_of_its_gate_set_and_distinct_link_count():
    head = RegressionHead(
        edges=[0.0, 1.0, 2.0, 3.0],
        band_starts=[0, 1, 2, BAND_KEY_STRIDE + 5, BAND_KEY_STRIDE + 6, 2 * BAND_KEY_STRIDE],
        interval_masses=[[0.0, mass] for mass in (0.9, 0.7, 0.5, 0.3, 0.1, 0.6)],
    )
    predictor = Predictor(replace(make_linked_model(3), head=head), "cpu", backend="numpy")
    x = np.random.default_rng(1).normal(size=(len(LINKS), FEATURE_COUNT))
    expected = np.transpose(predictor.predict_with_interval(x, LINKS))
    for i, row_links in enumerate(LINKS):
        actual = predictor.predict_with_interval(x[i : i + 1], [row_links])
        np.testing.assert_allclose(np.ravel(actual), expected[i], atol=1e-3)


def test_link_name_is_case_insensitive():
    predictor = Predictor(make_linked_model(), "cpu")
    x = np.ones((1, FEATURE_COUNT))
    probabilities = predictor.predict_proba(x, [{"User": "u1"}])
    expected = predictor.predict_proba(x, [{"user": "u1"}])
    np.testing.assert_allclose(probabilities, expected, atol=1e-5)
    assert not np.allclose(probabilities, predictor.predict_proba(x), atol=1e-3)


@pytest.mark.parametrize("invalid_links", [[3, 5.5], {"user": [["u1"]]}])
def test_invalid_id_error_reports_its_row(invalid_links):
    predictor = Predictor(make_linked_model(), "cpu")
    with pytest.raises(InputError, match=r"row 1: the id (5.5|\['u1'\]) in its links is not"):
        predictor.predict(np.ones((2, FEATURE_COUNT)), [[1], invalid_links])


@pytest.mark.parametrize("links", [np.array(3), b"ab", [[1]]])
def test_links_without_an_entry_for_each_row_are_rejected(links):
    predictor = Predictor(make_linked_model(), "cpu", backend="numpy")
    with pytest.raises(InputError, match="links must be a list with an entry for each of the 2"):
        predictor.predict(np.ones((2, FEATURE_COUNT)), links)


def test_validate_rejects_negative_id_count():
    links = make_linked_model(uses_row_features=False).links
    # The sum matches the vectors, but the node space alone would index past them.
    id_counts = {"node": NODE_COUNT + USER_COUNT + 1, "user": -1}
    spaces = [
        IdSpace(name=name, id_count=id_count, has_index_ids=True)
        for name, id_count in id_counts.items()
    ]
    with pytest.raises(ValueError, match="negative"):
        validate_links(replace(links, spaces=spaces), FEATURE_COUNT, 0, 2)


@pytest.mark.parametrize(
    "selector",
    [
        GateSelector([1, 2], [0, 0, 2, 1]),
        GateSelector([1, 4, 0], [0, 0, 2, 1]),
        GateSelector([1, 2, 0], [0, 2, 1]),
        GateSelector([1, 2, 0], [0, -1, 2, 1]),
        GateSelector([1, 2, 0], [0, 0, 4, 1]),
    ],
)
def test_validate_rejects_gate_sets_that_would_index_out_of_bounds(selector):
    links = make_linked_model(uses_row_features=False).links
    with pytest.raises(ValueError, match="expected gate sets for 3 channels"):
        validate_links(replace(links, gate_sets=selector), FEATURE_COUNT, 0, 2)
