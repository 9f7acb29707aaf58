"""Denoise the student's targets with gradient-boosted trees on the node features.

Labels and teacher probabilities vary in ways that the features cannot predict. Trees fitted to
those targets keep the predictable component, thresholds included, which an MLP then learns faster.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .features import NodeFeatures, get_dense_batch, iter_node_chunks
from .task import RegressionTask, Task
from .trees import RegressionTrees, count_trees, create_boosted_trees

# Limits the size of the problem, and so the time, when trees are fitted to produce soft targets.
# A cell is one value of the input matrix, counted once for each class that is fitted.
MAX_CELL_COUNT = 2_000_000
# The ridge regression on embeddings: a limit on row_count * component_count, and so on its memory,
# and the L2 strengths from which leave-one-out cross-validation selects.
_MAX_EMBEDDING_VALUE_COUNT = 8_000_000
_RIDGE_L2_STRENGTHS = np.logspace(-1, 6, 15)


def _fit_input_transform(
    source: NodeFeatures, soft_labels: np.ndarray, nodes: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from node indices to the trees' dense input rows.

    A tree splits on one feature at a time, which extracts little from an embedding. So embeddings
    are replaced by one score per class, from a ridge regression on the `soft_labels` of `nodes`.
    """
    from sklearn.linear_model import RidgeCV

    is_embedding = source.scaling.schema.embedding_mask
    if not is_embedding.any():
        return partial(get_dense_batch, source)
    nodes = nodes[: max(_MAX_EMBEDDING_VALUE_COUNT // is_embedding.sum(), 2)]
    embeddings = get_dense_batch(source, nodes)[:, is_embedding]
    regression = RidgeCV(_RIDGE_L2_STRENGTHS).fit(embeddings, soft_labels[nodes])

    def get_inputs(batch_nodes: np.ndarray) -> np.ndarray:
        x = get_dense_batch(source, batch_nodes)
        return np.column_stack([x[:, ~is_embedding], regression.predict(x[:, is_embedding])])

    return get_inputs


def compute_boosted_targets(
    task: Task, source: NodeFeatures, targets: Tensor, nodes: np.ndarray, seed: int
) -> Tensor:
    """Fit trees to the soft labels `targets`, and return their probabilities for every node.

    Args:
        task: Selects the kind of trees.
        source: The node features.
        targets: Class probabilities, shape (node_count, class_count).
        nodes: The only nodes that the trees train on, in random order: a long list is truncated.
        seed: The trees' random seed.

    Returns:
        Probabilities with the shape, dtype and device of `targets`.
    """
    class_count = targets.shape[1]
    soft_labels = targets.float().cpu().numpy()
    get_inputs = _fit_input_transform(source, soft_labels, nodes)
    row_copy_count = 1 if isinstance(task, RegressionTask) else class_count
    cells_per_row = get_inputs(nodes[:1]).size * max(count_trees(task, class_count), row_copy_count)
    nodes = nodes[: max(MAX_CELL_COUNT // cells_per_row, 1)]
    trees = create_boosted_trees(
        task,
        seed,
        max_iter=150,
        learning_rate=0.05,
        max_leaf_nodes=15,
        min_samples_leaf=30 * row_copy_count,
        max_features=0.5,
        l2_regularization=1,
    )
    x = np.concatenate([get_inputs(chunk) for chunk in iter_node_chunks(nodes)])
    if isinstance(trees, RegressionTrees):
        trees.fit(x, soft_labels[nodes])
    else:  # each row is repeated once per class, weighted by that class's probability
        labels = np.arange(class_count).repeat(len(x))
        trees.fit(np.tile(x, (class_count, 1)), labels, soft_labels[nodes].T.ravel() + 1e-6)
    probability_chunks = [
        trees.predict_proba(get_inputs(chunk))
        for chunk in iter_node_chunks(np.arange(len(targets)))
    ]
    return torch.from_numpy(np.concatenate(probability_chunks)).to(targets)
