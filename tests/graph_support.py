"""A random graph, and an updatable link model of its first nodes."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import torch

from cmlp_dgl import Config
from cmlp_dgl.data.array_dataset import build_dataset
from cmlp_dgl.data.relations import EntitySet
from cmlp_dgl.links.aggregator import NeighborAggregator
from cmlp_dgl.links.serialization import assemble_link_model
from cmlp_dgl.training.training_data import TrainingData
from tests.support import make_random_model

OLD_COUNT = 60
CLASS_COUNT = 3
VECTOR_SIZE = 5


def make_graph(kind, node_count):
    """Return a graph with timestamps and shops, of which later nodes use more."""
    rng = np.random.default_rng(0)
    has_edges = kind != "entities only"
    return SimpleNamespace(
        features=rng.normal(size=(node_count, 12)).astype("f"),
        labels=np.arange(node_count) % CLASS_COUNT,
        probabilities=rng.dirichlet(np.ones(CLASS_COUNT), node_count).astype("f"),
        edges=rng.integers(node_count, size=(2, 500 * has_edges)),
        shops=rng.integers(5 + np.arange(node_count) * 20 // node_count),
        to_id=int if kind == "index ids" else "n{}".format,
    )


def get_label_mask(nodes):
    return np.asarray(nodes) % 5 < 3


def build_model(graph, node_count=OLD_COUNT):
    """Return a model of the first `node_count` nodes, with a random link network."""
    nodes = np.arange(node_count)
    masks = {"train": get_label_mask(nodes), "val": nodes % 5 == 3, "test": nodes % 5 == 4}
    edges = graph.edges[:, graph.edges.max(0) < node_count]
    dataset = build_dataset(
        "graph", graph.features[nodes], edges, graph.labels[nodes], Config(holdout=0), masks=masks
    )
    shops = EntitySet(
        name="shop",
        edges=np.stack([nodes, graph.shops[nodes]]),
        entity_count=30,
        ids=pa.array([f"s{i}" for i in range(30)]),
    )
    ids = None if graph.to_id is int else pa.array(map(graph.to_id, nodes))
    dataset = replace(dataset, ids=ids, entities=[shops], timestamps=nodes.astype(float))
    training_data = TrainingData.from_dataset(dataset, torch.device("cpu"))
    probabilities = training_data.set_train_labels(torch.tensor(graph.probabilities[nodes]))
    channels = training_data.relations.build_channels()
    aggregator = NeighborAggregator(training_data, channels, 0, probabilities.numpy(), 4)
    rng = np.random.default_rng(0)
    shapes = {
        "input.weight": (CLASS_COUNT + len(channels) * (VECTOR_SIZE + 2), 4 + CLASS_COUNT),
        "input.bias": 4 + CLASS_COUNT,
        "output.weight": (4, CLASS_COUNT),
        "output.bias": CLASS_COUNT,
        "gates": (2, 3),
    }
    weights = {name: rng.normal(0, 0.1, shape) for name, shape in shapes.items()}
    encoders = [
        rng.normal(0, 4, (len(sums.scaler.mean) + len(sums.scaler.teacher_mean), VECTOR_SIZE - 1))
        for sums in aggregator.space_sums
    ]
    links = assemble_link_model(aggregator, dataset, encoders, weights)
    return replace(make_random_model(), links=links)


def get_links(graph, node):
    """Return the shop of `node`, and all of its edges."""
    edges = graph.edges
    neighbors = list(map(graph.to_id, edges[::-1][edges == node]))
    return {"shop": [f"s{graph.shops[node]}"]} | ({"node": neighbors} if neighbors else {})
