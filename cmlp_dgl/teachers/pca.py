"""Principal component analysis of node features, fitted on a sample and applied in chunks."""

import numpy as np

from cmlp_dgl.data.dataset import Features
from cmlp_dgl.support.sampling import subsample_evenly
from cmlp_dgl.training.features import iter_node_chunks, to_host_matrix
from cmlp_dgl.training.sample_sizes import STATISTICS_SAMPLE_SIZE
from cmlp_dgl.training.svd import fit_svd_basis
from cmlp_dgl.training.training_data import TrainingData


def compute_principal_components(
    training_data: TrainingData, component_count: int, columns: np.ndarray | slice = slice(None)
) -> np.ndarray:
    """Return the graph nodes' centered float16 scores, shape (graph_node_count, component_count).

    As in latent semantic analysis, features have IDF weights, a bag of words has unit norm, and the
    SVD does not center sparse rows.

    Args:
        training_data: Supplies the graph's nodes and their features.
        component_count: With no more `columns` than this, they are only centered.
        columns: Selects the features to reduce.
    """
    features = training_data.build_features(training_data.scaling.apply_idf_weights(1))

    def get_rows(nodes: np.ndarray) -> Features:
        if training_data.scaling.is_bag_of_words:
            return features.get_normalized_rows(nodes)[:, columns]
        return to_host_matrix(features.get_batch(nodes))[:, columns]

    sample = get_rows(subsample_evenly(training_data.graph_nodes, STATISTICS_SAMPLE_SIZE))
    basis = np.ascontiguousarray(fit_svd_basis(sample, component_count), np.float32)
    mean_scores = (sample @ basis).mean(0)
    chunks = iter_node_chunks(training_data.graph_nodes)
    return np.concatenate(
        [(get_rows(nodes) @ basis - mean_scores).astype(np.float16) for nodes in chunks]
    )
