"""The teacher "trees": a tree ensemble on node features, neighbor aggregates and the topology.

Trees capture what the MLPs smooth over: thresholds in skewed features, degrees, and near-duplicate
nodes.
"""

import numpy as np
import torch
from torch import Tensor

from cmlp_dgl.training import defaults
from cmlp_dgl.training.features import iter_node_chunks
from cmlp_dgl.training.trees import count_trees, create_boosted_trees, create_extra_trees

from .base import TeacherContext
from .pca import compute_principal_components
from .relational import compute_neighbor_features
from .topology import compute_topology_features

# Wider features are reduced to principal components: this many or, for a bag of words and for an
# embedding, `_TOPIC_COUNT`.
_MAX_COLUMN_COUNT = 64
_TOPIC_COUNT = 16
_MAX_BOOSTING_CELL_COUNT = 15_000_000  # rows * columns * trees per round; bounds the time
_LABELS_PER_LEAF = 500  # sets the leaf count of a boosted tree
# Added to each class's probability, as a fraction of its prior. A forest's zeros are only
# small-sample estimates.
_PROBABILITY_FLOOR_FRACTION = 0.05


def _build_feature_matrix(context: TeacherContext, rng: np.random.Generator) -> np.ndarray:
    """Return the trees' inputs, shape (graph_node_count, column_count)."""
    training_data = context.training_data
    # Embeddings are reduced separately, so that the other columns keep their thresholds.
    is_embedding = training_data.scaling.schema.embedding_mask
    column_count = _TOPIC_COUNT if context.profile.is_bag_of_words else _MAX_COLUMN_COUNT
    node_features = np.hstack(
        [
            compute_principal_components(training_data, count, mask)
            for count, mask in ((column_count, ~is_embedding), (_TOPIC_COUNT, is_embedding))
            if mask.any()
        ]
    )
    feature_blocks = [
        node_features,
        *compute_topology_features(training_data.graph, node_features, rng),
        compute_neighbor_features(training_data, context.seed, component_count=0),
    ]
    return np.hstack(feature_blocks, dtype=np.float32)


def predict_logits(context: TeacherContext) -> Tensor:
    """Fit extra trees or, with many labels, boosted trees to the training nodes."""
    training_data = context.training_data
    train_nodes = training_data.train_nodes
    class_count = context.profile.class_count
    rng = np.random.default_rng(context.seed)
    seed = int(rng.integers(2**31))
    feature_matrix = _build_feature_matrix(context, rng)
    if not defaults.is_in_regimes(context.profile, "many_labels"):
        model = create_extra_trees(
            training_data.task, seed, n_estimators=150, min_samples_leaf=2, max_features=0.3
        )
    else:
        cells_per_row = feature_matrix.shape[1] * count_trees(training_data.task, class_count)
        train_nodes = rng.permutation(train_nodes)[: _MAX_BOOSTING_CELL_COUNT // cells_per_row]
        model = create_boosted_trees(
            training_data.task,
            seed,
            max_iter=120,
            learning_rate=0.06,
            max_leaf_nodes=min(max(len(train_nodes) // _LABELS_PER_LEAF, 8), 48),
            max_features=0.25,
            max_bins=63,
            l2_regularization=5,
        )
    model.fit(feature_matrix[train_nodes], training_data.targets[train_nodes].cpu().numpy())
    probabilities = np.zeros((len(feature_matrix), class_count), np.float32)
    for nodes in iter_node_chunks(training_data.graph_nodes):
        probabilities[nodes[:, None], model.classes_] = model.predict_proba(feature_matrix[nodes])
    floor = _PROBABILITY_FLOOR_FRACTION * training_data.class_prior
    complements = 1 - probabilities + _PROBABILITY_FLOOR_FRACTION - floor
    odds = training_data.task.compute_odds(probabilities + floor, complements)
    return torch.from_numpy(np.log(odds, dtype=np.float32)).to(training_data.device)
