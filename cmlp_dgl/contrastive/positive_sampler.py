"""Sample the edge loss's positive pairs from the multi-hop graph of Eq. 13.

Their weights are a = (D^-1/2 (A + I) D^-1/2)^hops without its diagonal, as in Graph-MLP (Hu et
al., 2021).
"""

from typing import Any, Literal, NamedTuple

import dgl
import numpy as np
import scipy.sparse as sp
import torch

from cmlp_dgl.data.graph import Graph
from cmlp_dgl.data.readers.dgl_graph import extract_edges
from cmlp_dgl.support import memory
from runtime import InputError, limits
from runtime.errors import Argument

from .kernels import SparseMatrix

# Mode "auto" is exact only if `a` has at most this many non-zeros, and the graph's nodes fill at
# most this many batches.
_MAX_EXACT_NONZERO_COUNT = 30_000_000
_MAX_EXACT_BATCH_COUNT = 20
_BYTES_PER_NONZERO = 40  # the memory that building `a` needs
_WEIGHT_KEY = "w"  # in the DGL graph's `edata`


class PositiveBatch(NamedTuple):
    """The nodes to encode for one batch, and the positive pairs among them."""

    nodes: Any  # node indices, as an array or a tensor: the anchors, then any sampled positives
    pairs: SparseMatrix  # the weights a_ij, shape (anchor_count, len(nodes))


class PositiveSampler(dgl.dataloading.Sampler):
    """Samples weighted positives for a batch of anchor nodes, as input to `edge_loss`.

    Args:
        graph: The graph, which is not modified.
        hops: The exponent of the normalized adjacency in `a`.
        mode: "exact" takes the submatrix of `a` among the anchors, as in Eq. 14. "sampled" takes
            the end nodes of random walks, an unbiased estimate of each anchor's full row of `a`;
            the walks follow `dgl.seed`. "auto" is exact if `a` is small enough to build and a
            batch holds at least 1/20 of the nodes, so that anchors have positives within it.
        walks: The number of random walks per anchor, in mode "sampled".
        batch_size: The expected number of anchors in a batch. Only mode "auto" uses it.
        device: The device of the returned `pairs`.

    Raises:
        InputError: `hops`, `mode` or `walks` is invalid, or the exact `a` does not fit in memory.
    """

    def __init__(
        self,
        graph: dgl.DGLGraph | Graph,
        hops: int = 2,
        *,
        mode: Literal["auto", "exact", "sampled"] = "auto",
        walks: int = 2,
        batch_size: int = 2000,
        device: torch.device | str = "cpu",
    ) -> None:
        for parameter, value in (("hops", hops), ("walks", walks)):
            if value < 1:
                raise InputError(
                    f"{parameter} must be at least 1, got {value}", parameter=parameter, value=value
                )
        limits.check_limit("hops", hops, limits.MAX_HOP_COUNT)
        if mode not in ("auto", "exact", "sampled"):
            raise InputError(
                f"mode must be auto, exact or sampled, got {mode!r}", parameter="mode", value=mode
            )
        if not isinstance(graph, Graph):
            edges, weights = extract_edges(graph)
            graph = Graph(edges, graph.num_nodes(), weights=weights)
        self.hops = hops
        self.walks = walks
        self.device = torch.device(device)
        self._degrees = graph.degrees
        self._is_weighted = graph.is_weighted
        adjacency = graph.adjacency
        csr: Any = (torch.from_numpy(adjacency.indptr), torch.from_numpy(adjacency.indices), [])
        self._graph = dgl.graph(("csr", csr), num_nodes=graph.node_count)
        if graph.is_weighted:
            self._graph.edata[_WEIGHT_KEY] = torch.from_numpy(adjacency.data).float()
        if mode == "auto":
            is_exact = (
                batch_size * _MAX_EXACT_BATCH_COUNT >= graph.node_count
                and self._estimate_nonzero_count(graph) <= _MAX_EXACT_NONZERO_COUNT
            )
            mode = "exact" if is_exact else "sampled"
        self.mode = mode
        if mode == "exact":
            memory.require_memory(
                _BYTES_PER_NONZERO * self._estimate_nonzero_count(graph),
                f"The exact {hops}-hop graph",
                "Use ",
                Argument("positives", "sampled"),
                ", or lower ",
                Argument("hops"),
            )
            self._adjacency_power = self._build_adjacency_power()

    def _estimate_nonzero_count(self, graph: Graph) -> float:
        """Return an upper bound on the non-zeros of `a`: sum_i min(walks from i, node_count)."""
        binary_adjacency = graph.adjacency.astype(bool)
        walk_counts = np.ones(graph.node_count, np.float32)
        for _ in range(self.hops):
            walk_counts = np.minimum(binary_adjacency @ walk_counts, graph.node_count)
        return float(walk_counts.sum())

    def _build_adjacency_power(self) -> sp.csr_matrix:
        """Return `a`, shape (node_count, node_count)."""
        normalized_graph = dgl.GCNNorm(_WEIGHT_KEY)(self._graph)
        power_graph = normalized_graph
        for _ in range(self.hops - 1):
            power_graph = dgl.adj_product_graph(power_graph, normalized_graph, _WEIGHT_KEY)
        sources, destinations = (nodes.numpy() for nodes in power_graph.edges())
        weights = np.where(sources == destinations, 0, power_graph.edata[_WEIGHT_KEY].numpy())
        shape = (normalized_graph.num_nodes(),) * 2
        matrix = sp.csr_matrix((weights, (sources, destinations)), shape=shape)
        matrix.eliminate_zeros()
        return matrix

    def _sample_walk_ends(self, start_nodes: np.ndarray) -> np.ndarray:
        """Return the end node of one walk from each start. With self-loops, none stops early."""
        traces, _ = dgl.sampling.random_walk(
            self._graph,
            torch.from_numpy(start_nodes).to(self._graph.idtype),
            length=self.hops,
            prob=_WEIGHT_KEY if self._is_weighted else None,
        )
        return traces[:, -1].numpy().astype(np.int64)

    def sample(self, anchors: Any, loader_anchors: Any = None) -> PositiveBatch:
        """Return the `nodes` to encode and the weighted `pairs` for `edge_loss`.

        Args:
            anchors: Distinct node indices, as a tensor, array or list.
            loader_anchors: For DGL's `DataLoader`, which calls `sample(graph, anchors)`. In that
                call the first argument is ignored, and `nodes` is a tensor instead of an array.

        Raises:
            InputError: `anchors` is a mask, or one is not a node of the graph.
        """
        if loader_anchors is not None:
            nodes, pairs = self.sample(loader_anchors)
            return PositiveBatch(torch.from_numpy(nodes), pairs)
        anchors = np.asarray(anchors.cpu().numpy() if torch.is_tensor(anchors) else anchors)
        if anchors.dtype == bool:
            raise InputError("anchors must be node indices, got a mask", parameter="anchors")
        anchors = anchors.astype(np.int64)
        node_count = len(self._degrees)
        if anchors.size and not 0 <= anchors.min() <= anchors.max() < node_count:
            invalid_anchor = int(anchors.min() if anchors.min() < 0 else anchors.max())
            raise InputError(
                f"anchors must be node indices from 0 to {node_count - 1}, got {invalid_anchor}",
                parameter="anchors",
                value=invalid_anchor,
            )
        if self.mode == "exact":
            pair_weights = self._adjacency_power[anchors][:, anchors]
            return PositiveBatch(anchors, SparseMatrix(pair_weights, self.device))
        end_nodes, weights = (array.ravel() for array in self.sample_walks(anchors))
        nodes = np.concatenate([anchors, end_nodes])
        column_indices = np.arange(len(anchors), len(nodes))
        indptr = np.arange(0, len(end_nodes) + 1, self.walks)
        pair_weights = sp.csr_matrix((weights, column_indices, indptr), (len(anchors), len(nodes)))
        pair_weights.eliminate_zeros()
        return PositiveBatch(nodes, SparseMatrix(pair_weights, self.device))

    def sample_walks(
        self, anchors: np.ndarray, allowed_mask: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Sample `walks` random walks of `hops` steps from each anchor.

        Args:
            anchors: Node indices, of any shape.
            allowed_mask: Which nodes may be positives, shape (node_count,). By default, all.

        Returns:
            Each walk's end node and weight, both of shape (*anchors.shape, walks). The weight is
            0 if the walk ends at its anchor or outside `allowed_mask`.
        """
        start_nodes = np.repeat(anchors, self.walks)
        end_nodes = self._sample_walk_ends(start_nodes)
        # A walk from i ends in j with probability (D^-1 (A + I))^hops[i, j]. Multiplied by
        # sqrt(d_i / d_j), that is a_ij.
        weights = np.sqrt(self._degrees[start_nodes] / self._degrees[end_nodes]) / self.walks
        weights[start_nodes == end_nodes] = 0
        if allowed_mask is not None:
            weights[~allowed_mask[end_nodes]] = 0
        shape = (*anchors.shape, self.walks)
        return end_nodes.reshape(shape), weights.reshape(shape)
