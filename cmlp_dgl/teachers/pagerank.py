"""Personalized PageRank, as in APPNP (Gasteiger et al. 2019)."""

from torch import Tensor

from cmlp_dgl.contrastive.kernels import SparseMatrix, multiply_with_dropout

_STEP_COUNT = 6
_RESTART_PROBABILITY = 0.2


def propagate_pagerank(adjacency: SparseMatrix, initial_values: Tensor) -> Tensor:
    """Return h after a few iterations from h = initial_values, shape (node_count, column_count).

    h = (1 - restart_probability) * adjacency @ h + restart_probability * initial_values
    """
    h = initial_values
    for _ in range(_STEP_COUNT):
        h = multiply_with_dropout(adjacency, h).lerp(initial_values, _RESTART_PROBABILITY)
    return h
