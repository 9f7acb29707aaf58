"""The truncated singular value decomposition that reduces wide node features."""

import numpy as np

from cmlp_dgl.data.dataset import Features


def fit_svd_basis(
    sample: Features, component_count: int, iteration_count: int | str = "auto"
) -> np.ndarray:
    """Return the top right singular vectors of `sample` as columns, without centering it.

    Args:
        sample: Shape (row_count, feature_count).
        component_count: With no more features than this, the basis is the identity.
        iteration_count: The `n_iter` of scikit-learn's `randomized_svd`.
    """
    from sklearn.utils.extmath import randomized_svd  # takes a second to import

    if 0 < component_count < sample.shape[1]:
        _, _, rows = randomized_svd(sample, component_count, n_iter=iteration_count, random_state=0)
        return np.asarray(rows.T)
    return np.eye(sample.shape[1], min(sample.shape[1], component_count))
