"""The boosted trees' soft targets for the link network."""

import numpy as np

from cmlp_dgl.links import boosting
from tests.support import make_numeric_table, make_training_data


def test_boosted_targets_follow_features_without_leaking_node_label():
    training_data = make_training_data(make_numeric_table(2400, [0.5, 0.5])[0])
    # Each node occurs at least twice, so folds that split a node's examples would leak its label.
    nodes = np.resize(training_data.train_nodes, 2 * max(len(training_data.train_nodes), 1000))
    labels = training_data.labels[nodes]
    noise = np.random.default_rng(0).normal(size=(training_data.graph.node_count, 5))[nodes]

    def compute_true_class_probability(feature_matrix):
        targets = boosting.compute_boosted_targets(training_data, nodes, feature_matrix, seed=0)
        np.testing.assert_allclose(targets.sum(1), 1, atol=1e-5)
        return targets[np.arange(len(nodes)), labels].mean()

    assert compute_true_class_probability(noise) < 0.67
    assert compute_true_class_probability(noise + 8 * labels[:, None]) > 0.95
