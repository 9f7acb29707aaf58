"""Soft targets for the link network, from cross-fitted gradient-boosted trees.

Trees find thresholds in the pooled link features, which a small MLP misses under label noise. The
MLP learns them by distillation from the trees' out-of-fold probabilities.
"""

import numpy as np

from cmlp_dgl.metrics.decision_rule import has_rare_class
from cmlp_dgl.training.boosted_targets import MAX_CELL_COUNT
from cmlp_dgl.training.training_data import TrainingData
from cmlp_dgl.training.trees import count_trees, create_boosted_trees

_MAX_CLASS_COUNT = 4
_MIN_EXAMPLE_COUNT = 2000
_FOLD_COUNT = 4
_TREE_TARGET_WEIGHT = 0.7  # of the trees' probabilities; the one-hot label gets the remainder


def compute_boosted_targets(
    training_data: TrainingData, nodes: np.ndarray, feature_matrix: np.ndarray, seed: int
) -> np.ndarray | None:
    """Return a mixture of each example's label and the trees' out-of-fold probabilities.

    Args:
        training_data: Supplies the labels.
        nodes: Each training example's node. Examples of the same node share a fold.
        feature_matrix: The trees' input, shape (example_count, column_count).
        seed: Seeds the folds and the trees.

    Returns:
        Probabilities of shape (example_count, class_count). None for multilabel data, too many
        classes or cells, too few examples, or a class that is rare among them.
    """
    from sklearn.model_selection import GroupKFold, cross_val_predict  # takes a second to import

    feature_matrix = feature_matrix[:, np.ptp(feature_matrix, axis=0) > 0]
    targets = training_data.get_one_hot_labels(nodes)
    if (
        training_data.task.is_multilabel
        or targets.shape[1] > _MAX_CLASS_COUNT
        or len(feature_matrix) < _MIN_EXAMPLE_COUNT
        or has_rare_class(targets.mean(0))  # cross-fitting would leave it fewer examples
        or feature_matrix.size * count_trees(training_data.task, targets.shape[1]) > MAX_CELL_COUNT
    ):
        return None
    trees = create_boosted_trees(
        training_data.task,
        seed,
        max_iter=120,
        learning_rate=0.06,
        max_leaf_nodes=20,
        max_features=0.4,
        max_bins=63,
        l2_regularization=3,
    )
    probabilities = cross_val_predict(
        trees,
        feature_matrix,
        training_data.labels[nodes],
        groups=nodes,
        cv=GroupKFold(_FOLD_COUNT, shuffle=True, random_state=seed % 2**32),
        method="predict_proba",
    )
    return np.asarray(targets + _TREE_TARGET_WEIGHT * (probabilities - targets), np.float32)
