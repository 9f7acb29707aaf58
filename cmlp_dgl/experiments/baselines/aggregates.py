"""Neighbor aggregates that give a tabular baseline the same links and labels as cmlp."""

from dataclasses import replace

import numpy as np

from cmlp_dgl.data.dataset import Dataset
from cmlp_dgl.links.aggregator import NeighborAggregator
from cmlp_dgl.training.relations import RelationIndex
from cmlp_dgl.training.training_data import TrainingData


def compute_neighbor_aggregates(dataset: Dataset, training_data: TrainingData) -> np.ndarray:
    """Aggregate the features, labels and degrees of 1-hop and 2-hop neighbors, for each relation.

    For a node in the graph, they are computed out of fold or, with timestamps, only from its past.

    Returns:
        One float32 row for each row of `dataset`. The earliest nodes have no past, and get NaN.
    """
    graph_node_count = training_data.graph.node_count
    # Unlike `training_data`, this covers the held-out test nodes too.
    dataset_indices = np.concatenate(
        [
            training_data.dataset_indices[:graph_node_count],
            np.flatnonzero(dataset.split.new_node_mask),
        ]
    )
    row_count = len(dataset_indices)
    relations = RelationIndex(dataset, dataset_indices, graph_node_count)
    channels = relations.build_channels(by_edge_type=True)
    if not channels:
        return np.zeros((row_count, 0), np.float32)
    all_rows_data = replace(training_data, relations=relations, dataset_indices=dataset_indices)
    aggregator = NeighborAggregator(all_rows_data, channels, 0)
    examples = aggregator.transform(np.arange(row_count))
    example_features = examples.pooled_features
    aggregates = np.full((row_count, example_features.shape[1]), np.nan, np.float32)
    aggregates[dataset_indices[examples.nodes]] = example_features
    return aggregates
