"""The splits of Cora and the settings behind the published accuracies of three baselines."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components

from cmlp_dgl import Config
from cmlp_dgl.data.dataset import Dataset
from cmlp_dgl.data.sources import load_dataset
from cmlp_dgl.data.splits import TEST, TRAIN, UNASSIGNED, VAL
from cmlp_dgl.experiments.baselines.base import NetworkHyperparameters
from cmlp_dgl.experiments.baselines.registry import BASELINES

_TRAIN_COUNT_PER_CLASS = 20
_SPLIT_SEED = 123  # in the training scripts of both NodeFormer and the tuned GNNs


class Protocol(NamedTuple):
    """A split, and the accuracy that a method's authors report on it, in percent.

    `hyperparameters` are the authors' own. None selects from the baseline's grid.
    """

    description: str
    load_cora: Callable[[Config], Dataset]
    published_accuracy: float
    hyperparameters: NetworkHyperparameters | None = None


def _shuffle_nodes(nodes: np.ndarray, generator: torch.Generator) -> np.ndarray:
    return nodes[torch.randperm(len(nodes), generator=generator).numpy()]


def _shuffle_classes(labels: np.ndarray, generator: torch.Generator) -> list[np.ndarray]:
    """Return the nodes of each class, in random order. The label -1 is no class."""
    class_nodes = (np.flatnonzero(labels == label) for label in range(labels.max() + 1))
    return [_shuffle_nodes(nodes, generator) for nodes in class_nodes]


def _replace_assignments(dataset: Dataset, assignments: np.ndarray) -> Dataset:
    return replace(dataset, split=replace(dataset.split, assignments=assignments))


def _load_random_split(config: Config) -> Dataset:
    """Sample 20 training nodes per class, then 500 validation nodes and 1,000 test nodes."""
    dataset = load_dataset("cora", config)
    generator = torch.Generator().manual_seed(_SPLIT_SEED)
    assignments = np.full(len(dataset.labels), TRAIN, np.int8)
    class_nodes = _shuffle_classes(dataset.labels, generator)
    other_nodes = np.concatenate([nodes[_TRAIN_COUNT_PER_CLASS:] for nodes in class_nodes])
    other_nodes = _shuffle_nodes(other_nodes, generator)
    assignments[other_nodes[:500]] = VAL
    assignments[other_nodes[500:1500]] = TEST
    assignments[other_nodes[1500:]] = UNASSIGNED
    return _replace_assignments(dataset, assignments)


def _load_largest_component_split(config: Config) -> Dataset:
    """Sample 20 training and 30 validation nodes per class, and test on the rest.

    The nodes outside the largest connected component stay in the graph, in no split.
    """
    dataset = load_dataset("cora", config)
    graph = dataset.build_graph(np.ones(len(dataset.labels), bool))
    _, components = connected_components(graph.adjacency)
    is_in_largest = components == np.bincount(components).argmax()
    assignments = np.where(is_in_largest, TEST, UNASSIGNED).astype(np.int8)
    generator = torch.Generator().manual_seed(config.seed)
    for nodes in _shuffle_classes(np.where(is_in_largest, dataset.labels, -1), generator):
        assignments[nodes[:_TRAIN_COUNT_PER_CLASS]] = TRAIN
        assignments[nodes[_TRAIN_COUNT_PER_CLASS:][:30]] = VAL
    return _replace_assignments(dataset, assignments)


PROTOCOLS = {
    "ltd": Protocol(
        "largest component; 20 + 30 random labels per class", _load_largest_component_split, 87.21
    ),
    "nodeformer": Protocol(
        "20 random labels per class, seed 123",
        _load_random_split,
        83.4,
        replace(
            BASELINES["nodeformer"].grid[0],
            weight_decay=5e-4,
            row_length=0.25,
            step_count=1000,
            early_stopping_fraction=1.0,
        ),
    ),
    "tuned-gnn": Protocol(
        "20 random labels per class, seed 123",
        _load_random_split,
        85.1,
        replace(
            BASELINES["tuned-gnn"].grid[0],
            depth=3,
            width=512,
            dropout=0.7,
            input_dropout=0.0,
            row_length=4.26,  # Cora's raw features, with 18.2 words per node
            learning_rate=0.001,
            weight_decay=5e-4,
            step_count=500,
            early_stopping_fraction=1.0,
        ),
    ),
}
