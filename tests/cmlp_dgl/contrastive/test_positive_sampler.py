"""`PositiveSampler` against the dense power of the normalized adjacency."""

import dgl
import numpy as np
import pytest
import torch

from cmlp_dgl import PositiveSampler
from runtime import InputError

# Directed, with a duplicate, a self-loop, a hub (0) and an isolated node (7).
EDGES = np.array([(0, 1), (0, 1), (1, 0), (0, 2), (0, 3), (4, 0), (3, 3), (4, 5), (6, 5)]).T
EDGE_WEIGHTS = np.array([1, 2, 1, 0.5, 4, 1, 9, 2, 0.0])
NODE_COUNT = 8


def make_graph(is_weighted=False):
    graph = dgl.graph(tuple(EDGES), num_nodes=NODE_COUNT)
    if is_weighted:
        graph.edata["weight"] = torch.tensor(EDGE_WEIGHTS)
    return graph


def compute_reference_pair_weights(hops, is_weighted):
    """Return (D^-1/2 (A + I) D^-1/2)^hops without its diagonal."""
    identity = np.eye(NODE_COUNT)
    directed = np.zeros((NODE_COUNT, NODE_COUNT))
    np.add.at(directed, tuple(EDGES), EDGE_WEIGHTS if is_weighted else 1)
    symmetric = (directed + directed.T) * (1 - identity)
    adjacency = symmetric / symmetric[symmetric > 0].mean() if is_weighted else symmetric > 0
    adjacency = adjacency + identity
    degrees = adjacency.sum(1)
    normalized_adjacency = adjacency / np.sqrt(np.outer(degrees, degrees))
    return np.linalg.matrix_power(normalized_adjacency, hops) * (1 - identity)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("hops", [1, 2, 3])
def test_exact_mode_equals_matrix_power_and_sampled_mode_is_unbiased(hops, is_weighted):
    anchors = np.array([5, 0, 7, 3, 1, 2, 6, 4])
    exact_sampler = PositiveSampler(make_graph(is_weighted), hops, mode="exact")
    exact_weights = exact_sampler.sample(anchors).pairs.host_matrix.toarray()
    expected_weights = compute_reference_pair_weights(hops, is_weighted)[anchors][:, anchors]
    np.testing.assert_allclose(exact_weights, expected_weights, atol=1e-6)

    dgl.seed(0)
    walk_sampler = PositiveSampler(make_graph(is_weighted), hops, mode="sampled", walks=20_000)
    nodes, pairs = walk_sampler.sample(anchors)
    estimated_weights = pairs.host_matrix @ (nodes[:, None] == anchors)
    np.testing.assert_allclose(estimated_weights, exact_weights, atol=0.015)


def test_auto_mode_samples_when_a_hub_makes_the_matrix_power_dense():
    leaves = torch.arange(9000, dtype=torch.int32)
    star_graph = dgl.graph((torch.zeros_like(leaves), leaves))
    assert PositiveSampler(star_graph, hops=1).mode == "exact"
    assert PositiveSampler(star_graph, hops=2).mode == "sampled"


@pytest.mark.parametrize("parameter", ["hops", "walks"])
def test_count_below_one_is_rejected_by_name(parameter):
    with pytest.raises(InputError, match=f"{parameter} must be at least 1, got 0") as error_info:
        PositiveSampler(make_graph(), **{parameter: 0})
    assert error_info.value.parameter == parameter


def test_unknown_mode_is_rejected():
    with pytest.raises(InputError, match="mode must be auto, exact or sampled, got 'Exact'"):
        PositiveSampler(make_graph(), mode="Exact")


def test_mask_is_rejected_as_anchors():
    with pytest.raises(InputError, match="got a mask"):
        PositiveSampler(make_graph()).sample(torch.ones(NODE_COUNT, dtype=torch.bool))


@pytest.mark.parametrize("anchor", [-1, NODE_COUNT])
def test_anchor_outside_graph_is_rejected(anchor):
    with pytest.raises(InputError, match=f"from 0 to 7, got {anchor}"):
        PositiveSampler(make_graph()).sample([3, anchor])
