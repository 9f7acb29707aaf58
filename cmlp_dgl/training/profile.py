"""The summary statistics of a dataset from which settings and teachers are selected."""

from dataclasses import dataclass

import numpy as np

from .bins import find_binnable_features
from .training_data import TrainingData

# From this many nodes, a pass over the full graph is too slow to repeat for several teachers.
LARGE_GRAPH_MIN_NODE_COUNT = 50_000
# A few labeled edges give a noisy estimate of homophily, so it is shrunk toward a typical value,
# which has the weight of this many edges.
_PRIOR_HOMOPHILY = 0.6
_PRIOR_EDGE_COUNT = 5


@dataclass(frozen=True, kw_only=True)
class DatasetProfile:
    """The size, label and feature statistics of a training graph."""

    node_count: int
    edge_count: int
    is_heterogeneous: bool  # whether there are edge types or entities
    target_kind: str  # `TargetSpec.name`: "single-label", "multi-label" or "regression"
    feature_count: int
    embedding_feature_count: int = 0  # of `feature_count`, the components of embedding columns
    binnable_feature_count: int = 0
    class_count: int
    train_node_count: int
    homophily: float  # agreement of neighbors' labels: 0 is chance, and 1 is perfect
    is_bag_of_words: bool
    row_length: float  # the root-mean-square L2 norm of a scaled feature row

    @classmethod
    def from_training_data(cls, training_data: TrainingData) -> "DatasetProfile":
        """Compute the profile. Homophily is estimated on training and validation nodes."""
        graph = training_data.graph
        labeled_nodes = np.concatenate([training_data.train_nodes, training_data.val_nodes])
        measured_homophily, labeled_edge_count = graph.compute_homophily(
            labeled_nodes, training_data.labels[labeled_nodes]
        )
        agreement = labeled_edge_count * measured_homophily + _PRIOR_EDGE_COUNT * _PRIOR_HOMOPHILY
        return cls(
            node_count=graph.node_count,
            edge_count=graph.edge_count,
            is_heterogeneous=training_data.relations.is_heterogeneous,
            target_kind=training_data.target.name,
            feature_count=training_data.raw_features.shape[1],
            embedding_feature_count=int(training_data.scaling.schema.embedding_mask.sum()),
            binnable_feature_count=len(find_binnable_features(training_data.scaling)),
            class_count=len(training_data.class_indices),
            train_node_count=len(training_data.train_nodes),
            homophily=agreement / (labeled_edge_count + _PRIOR_EDGE_COUNT),
            is_bag_of_words=training_data.scaling.is_bag_of_words,
            row_length=training_data.scaling.row_length,
        )

    @property
    def is_large(self) -> bool:
        return self.node_count >= LARGE_GRAPH_MIN_NODE_COUNT

    @property
    def unlabeled_node_count(self) -> int:
        """The number of graph nodes without a training label."""
        return self.node_count - self.train_node_count
