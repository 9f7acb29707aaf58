"""The training graph: undirected, without parallel edges, with a self-loop on every node."""

from functools import cached_property

import numpy as np
import scipy.sparse as sp


class Graph:
    """A symmetric CSR adjacency matrix with self-loops.

    Args:
        edges: Node indices, shape (2, edge_count). Directions and self-loops are discarded.
        node_count: The number of nodes that `edges` indexes.
        weights: Shape (edge_count,). The weights of parallel edges, in either direction, are
            summed and then rescaled to a mean of 1. Without weights, parallel edges count once.
        node_indices: Sorted indices of the nodes to keep, which are renumbered in that order.

    Attributes:
        adjacency: A + I, boolean unless `is_weighted`.
        node_count: The number of nodes kept.
        edge_count: The number of undirected edges, without self-loops.
        degrees: The float32 row sums of `adjacency`.
    """

    def __init__(
        self,
        edges: np.ndarray,
        node_count: int,
        *,
        weights: np.ndarray | None = None,
        node_indices: np.ndarray | None = None,
    ) -> None:
        self.is_weighted = weights is not None
        values = np.ones(edges.shape[1], bool) if weights is None else weights
        values = np.where(edges[0] == edges[1], values.dtype.type(0), values)
        adjacency = sp.csr_matrix((values, tuple(edges)), shape=(node_count, node_count))
        if node_indices is not None and len(node_indices) < node_count:
            adjacency = adjacency[node_indices][:, node_indices]
        adjacency = adjacency + adjacency.T
        adjacency.eliminate_zeros()
        if self.is_weighted and adjacency.nnz:
            adjacency.data = np.maximum(adjacency.data / adjacency.data.mean(), 1e-12)
        self.node_count: int = adjacency.shape[0]
        self.edge_count: int = adjacency.nnz // 2
        self.adjacency = adjacency + sp.identity(self.node_count, adjacency.dtype, format="csr")
        self.degrees = np.add.reduceat(
            self.adjacency.data, self.adjacency.indptr[:-1], dtype=np.float32
        )

    @cached_property
    def normalized_adjacency(self) -> sp.csr_matrix:
        """D^-1/2 (A + I) D^-1/2 in float32, with D = diag(degrees) (Kipf and Welling 2017)."""
        adjacency = self.adjacency
        inverse_sqrt_degrees = self.degrees**-0.5
        values = np.repeat(inverse_sqrt_degrees, np.diff(adjacency.indptr))
        values *= inverse_sqrt_degrees[adjacency.indices]
        values *= adjacency.data
        return sp.csr_matrix((values, adjacency.indices, adjacency.indptr), adjacency.shape)

    def compute_homophily(self, node_indices: np.ndarray, labels: np.ndarray) -> tuple[float, int]:
        """Return the adjusted homophily of an induced subgraph, and that subgraph's edge count.

        Adjusted homophily (Platonov et al. 2023) is (h - c) / (1 - c), where h is the fraction of
        edges within a class, and c = sum_k p_k^2, with p_k the fraction of edge endpoints in
        class k. It is 0 for random edges and 1 if no edge joins two classes.

        Args:
            node_indices: The subgraph's nodes.
            labels: The class index of each of `node_indices`.
        """
        subgraph = sp.triu(self.adjacency[node_indices][:, node_indices], k=1)
        if not subgraph.nnz:
            return 0.0, 0
        source_labels = labels[subgraph.row]
        target_labels = labels[subgraph.col]
        endpoint_counts = np.bincount(np.concatenate([source_labels, target_labels]))
        chance_agreement = np.square(endpoint_counts / (2 * subgraph.nnz)).sum()
        agreement = np.mean(source_labels == target_labels)
        return float((agreement - chance_agreement) / max(1 - chance_agreement, 1e-9)), subgraph.nnz
