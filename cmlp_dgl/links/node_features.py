"""Fit the few feature columns that each node contributes to its neighbors' vectors."""

import numpy as np

from cmlp_dgl.support.sampling import subsample_evenly
from cmlp_dgl.training.features import iter_node_chunks
from cmlp_dgl.training.sample_sizes import STATISTICS_SAMPLE_SIZE
from cmlp_dgl.training.svd import fit_svd_basis
from cmlp_dgl.training.training_data import TrainingData
from runtime.aggregation.encoders import FeatureProjection


def fit_feature_projection(training_data: TrainingData, component_count: int) -> FeatureProjection:
    """Return a map from unscaled features to at most `component_count` standardized components.

    As in latent semantic analysis, features have IDF weights, and sparse rows are not centered.
    """
    scaling = training_data.scaling.apply_idf_weights(1)
    nodes = subsample_evenly(training_data.graph_nodes, STATISTICS_SAMPLE_SIZE)
    sample = scaling.apply(training_data.raw_features[training_data.dataset_indices[nodes]])
    basis = fit_svd_basis(sample, component_count, iteration_count=4)
    scores = sample @ basis
    # A component without variance is scaled to 0.
    scale = scores.std(0) / (scores.var(0) + 1e-6)
    weight = scaling.scale[:, None] * basis * scale
    return FeatureProjection(weight, -scaling.shift @ weight - scores.mean(0) * scale)


def reduce_node_features(training_data: TrainingData, projection: FeatureProjection) -> np.ndarray:
    """Return the graph nodes' components, shape (graph_node_count, component_count)."""
    chunks = iter_node_chunks(training_data.dataset_indices[training_data.graph_nodes])
    blocks = [projection.transform(training_data.raw_features[rows]) for rows in chunks]
    return np.concatenate(blocks, dtype=np.float32)
