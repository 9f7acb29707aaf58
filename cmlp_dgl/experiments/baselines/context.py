"""The data that the baselines share for one split and seed: features, graphs and soft labels."""

from dataclasses import replace
from functools import cached_property

import dgl
import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from cmlp_dgl.data.dataset import Dataset
from cmlp_dgl.data.graph import Graph
from cmlp_dgl.training.profile import LARGE_GRAPH_MIN_NODE_COUNT
from cmlp_dgl.training.training_data import TrainingData
from runtime import InputError
from runtime.errors import Argument

from .aggregates import compute_neighbor_aggregates
from .base import TrainedBaseline

# DGL's wheels have no CUDA support, so the GNNs need the CPU, and all baselines use it.
_CPU = torch.device("cpu")
_SELECTION_DIVISOR = 3  # one in this many validation nodes is never trained on


def _to_dgl_graph(graph: Graph) -> dgl.DGLGraph:
    """Return `graph` with its self-loops, and without edge weights."""
    return dgl.graph(graph.adjacency.nonzero(), num_nodes=graph.node_count)


def _normalize_feature_rows(training_data: TrainingData) -> TrainingData:
    """Return a copy whose sparse feature rows have unit L2 norm, without per-feature scaling."""
    x = sp.csr_matrix(training_data.raw_features, dtype=np.float32)
    x = sp.diags(1 / np.maximum(sp.linalg.norm(x, axis=1), 1e-9)) @ x
    scaling = training_data.scaling
    unit_scaling = replace(
        scaling,
        scale=np.where(scaling.scale > 0, 1.0, 0.0),
        mean_squares=np.full(len(scaling.scale), 1 / len(scaling.scale)),  # makes `row_length` 1
    )
    return replace(training_data, raw_features=x.tocsr(), scaling=unit_scaling)


class BaselineContext:
    """The inputs of every baseline on one split of `dataset`.

    Attributes:
        seed: Seeds the weights and the training.
        training_data: The graph, features and labels. Bag-of-words rows have unit L2 norm.
        row_count: The number of dataset rows, including the held-out nodes.
        class_count: The number of classes that have a training node.
        is_bag_of_words: Whether the features are mostly words of a large vocabulary.
        is_large: Whether the graph is too large for a grid search over networks.
    """

    def __init__(self, dataset: Dataset, seed: int) -> None:
        self._dataset = dataset
        self._unnormalized_data = TrainingData.from_dataset(dataset, _CPU)
        self.seed = seed
        self.training_data = self._unnormalized_data
        self.row_count = len(dataset.labels)
        self.class_count = len(self.training_data.class_indices)
        self.is_bag_of_words = self.training_data.scaling.is_bag_of_words
        self.is_large = self.training_data.graph.node_count >= LARGE_GRAPH_MIN_NODE_COUNT
        if self.is_bag_of_words and not self.training_data.scaling.shift.any():
            self.training_data = _normalize_feature_rows(self.training_data)

    @cached_property
    def training_graph(self) -> dgl.DGLGraph:
        """The graph of `training_data`."""
        return _to_dgl_graph(self.training_data.graph)

    @cached_property
    def validation_graph(self) -> dgl.DGLGraph:
        """`training_graph`, followed by the held-out validation nodes."""
        if not len(self.training_data.new_val_nodes):
            return self.training_graph
        rows = self.training_data.dataset_indices
        graph = _to_dgl_graph(self._dataset.build_graph(np.isin(np.arange(self.row_count), rows)))
        return dgl.node_subgraph(graph, rows.argsort().argsort())  # from row order to node order

    @cached_property
    def full_graph(self) -> dgl.DGLGraph:
        """The graph of all dataset rows, including the held-out nodes."""
        return _to_dgl_graph(self._dataset.build_graph(np.ones(self.row_count, bool)))

    @cached_property
    def neighbor_aggregates(self) -> np.ndarray:
        """The result of `compute_neighbor_aggregates`, with one row for each dataset row."""
        # The aggregates need the per-feature statistics that `_normalize_feature_rows` discards.
        return compute_neighbor_aggregates(self._dataset, self._unnormalized_data)

    @property
    def graph_rows(self) -> np.ndarray:
        """The dataset row of each node of `training_graph`."""
        return self.training_data.dataset_indices[: self.training_data.graph.node_count]

    def split_validation_nodes(self, method: str) -> tuple[np.ndarray, np.ndarray]:
        """Split the validation nodes, for a `method` that trains on their labels.

        Returns:
            The nodes that select checkpoints and hyperparameters: a random third of those in the
            graph, and the held-out ones. Then the other two thirds, to train on.

        Raises:
            InputError: The third would be empty.
        """
        nodes = np.random.default_rng(self.seed).permutation(self.training_data.val_nodes)
        selection_count = len(nodes) // _SELECTION_DIVISOR
        if not selection_count:
            raise InputError(
                f"the {method} baseline needs at least {_SELECTION_DIVISOR} validation nodes in "
                f"the graph, got {len(nodes)}: add some to a predefined split, or else raise ",
                Argument("val_share"),
                " or lower ",
                Argument("holdout"),
                parameter="methods",
                value=method,
            )
        selection_nodes = np.append(nodes[:selection_count], self.training_data.new_val_nodes)
        return selection_nodes, nodes[selection_count:]

    def compute_teacher_logits(self, teacher: TrainedBaseline) -> Tensor:
        """Return `teacher`'s logits on `training_graph`, shape (graph_node_count, class_count)."""
        return teacher.compute_logits(False)[self.graph_rows]
