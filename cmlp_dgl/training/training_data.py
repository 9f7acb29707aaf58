"""The view of a dataset that training may read: no test labels, and no held-out test nodes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cmlp_dgl.config import Config
from cmlp_dgl.contrastive.kernels import SparseMatrix
from cmlp_dgl.data.dataset import Dataset, Features
from cmlp_dgl.data.graph import Graph
from cmlp_dgl.data.splits import TRAIN, VAL
from cmlp_dgl.data.target import EncodedLabels, TargetSpec
from cmlp_dgl.metrics.label_encoding import LabelEncoder

from .features import NodeFeatures, iter_node_chunks
from .relations import RelationIndex
from .scaling import FeatureScaling, fit_feature_scaling
from .task import Task, create_task


@dataclass
class TrainingData:
    """The features, graph and labels for training, with nodes and classes renumbered.

    Nodes 0 to `graph.node_count - 1` form the training graph. The new (held-out) validation nodes
    follow them. Only classes that have a training node are numbered.

    Attributes:
        raw_features: The dataset's unscaled features, indexed by dataset row and not by node.
        dataset_indices: Each node's row in the dataset, shape (node_count,).
        graph: The undirected training graph.
        relations: The edges by type and direction, and the links to entities.
        timestamps: Shape (graph.node_count,), if the dataset has them.
        labels: Each node's class, shape (node_count,). It is -1 outside `train_nodes`,
            `val_nodes` and `new_val_nodes`.
        class_indices: Each class's index in the dataset, shape (class_count,).
        train_nodes: The training nodes, all of which are in the graph.
        val_nodes: The validation nodes in the graph.
        new_val_nodes: The validation nodes that are held out of the graph.
        scaling: The feature scaling, fitted on the graph's nodes.
        device: The training device.
        target: The dataset's target, for the nodes that have `labels`.
        task: The loss and the score for `target`.
        external_logits: The logits of the user's teacher, shape (graph.node_count, class_count).
    """

    raw_features: Features
    dataset_indices: np.ndarray
    graph: Graph
    relations: RelationIndex
    timestamps: np.ndarray | None
    labels: np.ndarray
    class_indices: np.ndarray
    train_nodes: np.ndarray
    val_nodes: np.ndarray
    new_val_nodes: np.ndarray
    scaling: FeatureScaling
    device: torch.device
    target: TargetSpec
    task: Task
    external_logits: np.ndarray | None

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, device: torch.device, fitted_data: "TrainingData | None" = None
    ) -> "TrainingData":
        """Remove the held-out test nodes and all test labels, and fit the feature scaling.

        `fitted_data`, from another split of the same rows, supplies the classes, their prior and
        the scaling instead, so that models which were fitted on it apply to the result.
        """
        split = dataset.split
        graph_rows = np.flatnonzero(~split.new_node_mask)
        dataset_indices = np.concatenate([graph_rows, split.get_nodes(VAL, is_new=True)])
        split_ids = split.assignments[dataset_indices]
        dataset_labels = dataset.labels[dataset_indices]
        class_indices = (
            fitted_data.class_indices if fitted_data else dataset.get_trained_class_indices()
        )
        learnable_mask = dataset.target.compute_learnable_mask(dataset_labels, class_indices)
        labeled_mask = np.isin(split_ids, (TRAIN, VAL)) & learnable_mask
        labels = class_indices.searchsorted(dataset_labels).clip(max=len(class_indices) - 1)
        all_val_nodes = np.flatnonzero(labeled_mask & (split_ids == VAL))
        target = dataset.target.select_rows(dataset_indices, labeled_mask)
        external_logits = dataset.external_logits
        if external_logits is not None:
            external_logits = external_logits[graph_rows][:, class_indices]
        training_data = cls(
            raw_features=dataset.features,
            dataset_indices=dataset_indices,
            graph=dataset.build_graph(~split.new_node_mask),
            relations=RelationIndex(dataset, dataset_indices, len(graph_rows)),
            timestamps=None if dataset.timestamps is None else dataset.timestamps[graph_rows],
            labels=np.where(labeled_mask, labels, -1),
            class_indices=class_indices,
            train_nodes=np.flatnonzero(split_ids == TRAIN),
            val_nodes=all_val_nodes[all_val_nodes < len(graph_rows)],
            new_val_nodes=all_val_nodes[all_val_nodes >= len(graph_rows)],
            scaling=fitted_data.scaling
            if fitted_data
            else fit_feature_scaling(dataset.features, graph_rows, dataset.preprocessor),
            device=device,
            target=target.select_classes(class_indices),
            task=create_task(target),
            external_logits=external_logits,
        )
        if fitted_data:
            training_data.class_prior = fitted_data.class_prior
        return training_data

    @property
    def graph_nodes(self) -> np.ndarray:
        """The indices of all nodes in the training graph."""
        return np.arange(self.graph.node_count)

    @property
    def all_val_nodes(self) -> np.ndarray:
        """`val_nodes`, followed by `new_val_nodes`."""
        return np.concatenate([self.val_nodes, self.new_val_nodes])

    def select_head_rows(self, nodes: np.ndarray) -> np.ndarray | slice:
        """Return the index into the validation `nodes` of those that the head is fitted on."""
        is_after_cutoff = (nodes >= self.graph.node_count) & (self.timestamps is not None)
        return self.task.select_head_rows(is_after_cutoff)

    def build_features(self, scaling: FeatureScaling) -> NodeFeatures:
        """Return the features after `scaling`, indexed by node. Each call builds a new cache."""
        return NodeFeatures(self.raw_features, self.dataset_indices, scaling, self.device)

    @cached_property
    def targets(self) -> Tensor:
        """Each node's target for the loss, on `device`."""
        return torch.from_numpy(self.target.get_loss_targets(self.labels)).to(self.device)

    @cached_property
    def normalized_adjacency(self) -> SparseMatrix:
        """D^-1/2 (A + I) D^-1/2 of `graph`, on `device`."""
        return SparseMatrix(self.graph.normalized_adjacency, self.device)

    @cached_property
    def class_prior(self) -> np.ndarray:
        """The fraction of training nodes that have each class, shape (class_count,)."""
        return self.target.count_classes(self.get_labels(self.train_nodes)) / len(self.train_nodes)

    @cached_property
    def prior_logits(self) -> np.ndarray:
        """The float32 logits that predict `class_prior`."""
        return self.task.compute_log_odds(torch.tensor(self.class_prior), 1e-9).float().numpy()

    def get_labels(self, nodes: np.ndarray) -> np.ndarray:
        """Return the classes of `nodes`, their multi-label masks or a regression's numbers."""
        return self.target.get_values(self.labels)[nodes]

    def get_one_hot_labels(self, nodes: np.ndarray) -> np.ndarray:
        """Return float32 label indicators, shape (len(nodes), class_count); 0 if unlabeled."""
        indicators = self.target.to_indicators(self.get_labels(nodes), len(self.class_indices))
        return indicators.astype(np.float32)

    def set_train_labels(self, probabilities: Tensor) -> Tensor:
        """Set the training nodes' rows of `probabilities` to their labels in place; return it."""
        for nodes in iter_node_chunks(self.train_nodes):
            labels = torch.from_numpy(self.get_one_hot_labels(nodes))
            probabilities[nodes] = labels.to(probabilities)
        return probabilities

    def build_soft_labels(self, logits: Tensor) -> Tensor:
        """Return the probabilities of the graph nodes' `logits`, after `set_train_labels`."""
        return self.set_train_labels(self.task.compute_probabilities(logits.to(self.device)))

    def encode_dataset_labels(self, dataset: Dataset) -> np.ndarray:
        """Return the labels of all of `dataset`'s rows in the model's numbering, for a scorer."""
        classes = [dataset.classes[i] for i in self.class_indices]
        labels = EncodedLabels(dataset.labels, dataset.classes, dataset.target)
        return LabelEncoder(classes, Config(label_case="keep")).encode_node_labels(labels)
