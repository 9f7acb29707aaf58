"""The teacher "ridge": kernel ridge regression from bag-of-words features to soft labels.

As in `cross_fit`, each node is predicted by a model that did not train on it. Here that model
trains on all other nodes, because leave-one-out ridge regression has a closed form.
"""

import torch
from torch import Tensor

from runtime.errors import Argument, InputError

from .base import TeacherContext

_MAX_NODE_COUNT = 10_000  # inverting the node_count² kernel matrix then takes about a gigabyte
_L2_STRENGTH = 4.0  # for unit-norm rows; values from 2 to 6 perform equally


def predict_leave_one_out(kernel: Tensor, targets: Tensor) -> Tensor:
    """Return each row's prediction by the ridge regression on all other rows.

        prediction[i] = targets[i] - (G @ targets)[i] / G[i, i],  G = (kernel + _L2_STRENGTH * I)⁻¹

    Args:
        kernel: Shape (row_count, row_count). It is modified in place.
        targets: Shape (row_count, class_count).
    """
    kernel.diagonal().add_(_L2_STRENGTH)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(kernel))
    return targets - inverse @ targets / inverse.diagonal()[:, None]


def predict_logits(context: TeacherContext) -> Tensor:
    """Return leave-one-out predictions, with the cosine kernel of the IDF-weighted rows.

    Raises:
        InputError: The graph has more than `_MAX_NODE_COUNT` nodes.
    """
    from sklearn.metrics.pairwise import cosine_similarity  # takes a second to import

    training_data = context.training_data
    if training_data.graph.node_count > _MAX_NODE_COUNT:
        raise InputError(
            f"teacher 'ridge' expects at most {_MAX_NODE_COUNT:,} nodes, "
            f"got {training_data.graph.node_count:,}: remove it from ",
            Argument("teachers"),
            parameter="teachers",
            value="ridge",
        )
    features = training_data.build_features(training_data.scaling.apply_idf_weights(0.5))
    kernel = cosine_similarity(features.get_normalized_rows(training_data.graph_nodes))
    targets = context.stack.compute_soft_labels().float().cpu()
    predictions = predict_leave_one_out(torch.from_numpy(kernel), targets - targets.mean(0))
    # Unit variance puts the best temperature within the range that the stack searches.
    return (predictions / (predictions.std() + 1e-9)).to(training_data.device)
