"""The edges of one relation, indexed by the row that they belong to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from runtime.modelfile.links import IN_SUFFIX, OUT_SUFFIX


@dataclass(frozen=True)
class RelationEdges:
    """A sparse adjacency matrix from rows to the ids that they link to.

    Attributes:
        name: The link name that the model takes these edges under, such as "node:out".
        adjacency: Shape (row_count, id_count). Its entries are True, or indices of edges.
        neighbor_ids: The id of each column of `adjacency`, or None if its index is its id.
    """

    name: str
    adjacency: sp.csr_matrix
    neighbor_ids: pa.Array | None

    @classmethod
    def from_edges(
        cls, name: str, edges: np.ndarray, shape: tuple[int, int], neighbor_ids: pa.Array | None
    ) -> Self:
        """Index `edges`, of shape (2, edge_count): row indices, then neighbor indices."""
        adjacency = sp.csr_matrix((np.ones(edges.shape[1], bool), tuple(edges)), shape)
        return cls(name, adjacency, neighbor_ids)

    @classmethod
    def from_numbered_edges(
        cls, name: str, edges: np.ndarray, edge_indices: np.ndarray, ids: pa.Array
    ) -> Self:
        """Index `edges` between `ids`, with `edge_indices` as the entries of `adjacency`.

        Of duplicate edges, the first is kept.
        """
        pair_keys = edges[0].astype(np.int64) * len(ids) + edges[1]
        first = np.unique(pair_keys, return_index=True)[1]
        shape = (len(ids), len(ids))
        return cls(name, sp.csr_matrix((edge_indices[first], tuple(edges[:, first])), shape), ids)

    @property
    def edge_type(self) -> str:
        """`name` without its direction suffix."""
        return self.name.removesuffix(OUT_SUFFIX).removesuffix(IN_SUFFIX)

    def get_links(
        self,
        row_indices: np.ndarray,
        mark_visible: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None,
    ) -> tuple[np.ndarray, list[Any]]:
        """Return each link's position in the batch, and the id that it names.

        Args:
            row_indices: Each batch row's index in `adjacency`, or -1 for a row without edges.
            mark_visible: Maps the links' edge indices and positions to a mask of those to return.
        """
        positions = np.flatnonzero(row_indices >= 0)
        batch_adjacency = self.adjacency[row_indices[positions]]
        positions = positions.repeat(np.diff(batch_adjacency.indptr))
        neighbors = batch_adjacency.indices
        if mark_visible:
            link_mask = mark_visible(batch_adjacency.data, positions)
            positions = positions[link_mask]
            neighbors = neighbors[link_mask]
        if self.neighbor_ids is not None:
            neighbors = self.neighbor_ids.take(neighbors)
        return positions, neighbors.tolist()
