"""Find rows that are not independent samples of a column, such as one member's weight each year."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from cmlp_dgl.support.sampling import subsample_evenly

from . import arrow_columns

_MAX_SAMPLED_PAIR_COUNT = 1000  # pairs of rows for each grouping
# A grouping determines a value if Cohen's kappa between two rows of one group exceeds this:
# kappa = (agreement - chance_agreement) / (1 - chance_agreement) (Cohen, 1960).
_MIN_KAPPA = 0.5

type _GroupSource = np.ndarray | pa.ChunkedArray  # a membership array, or a column


class _Grouping(NamedTuple):
    """One way to group the rows: by a column's value, by a shared entity or by an edge."""

    source: _GroupSource
    group_count: float  # infinite for a membership array, so that it is always a candidate
    sampled_pairs: np.ndarray  # (2, pair_count): two rows of one group


class ClusterFinder:
    """Clusters the rows that repeat one observation of a numeric column.

    Args:
        row_indices: The nodes to cluster, shape (row_count,).
        node_count: The number of rows in the node table.
        columns: The node table's columns. Each one that is not nested is a candidate grouping.
        memberships: Arrays of shape (2, count) that pair a node with the index of its entity or
            its edge. Each one is a candidate grouping.
    """

    def __init__(
        self,
        row_indices: np.ndarray,
        node_count: int,
        columns: Mapping[str, pa.ChunkedArray],
        memberships: Sequence[np.ndarray],
    ) -> None:
        self._row_indices = row_indices
        self._node_count = node_count
        flat_columns = (column for column in columns.values() if not column.type.num_fields)
        self._sources = [*memberships, *flat_columns]

    def _get_membership(self, source: _GroupSource) -> np.ndarray:
        """Return (2, count) pairs of a row and its group, sorted by group."""
        if isinstance(source, np.ndarray):
            row_by_node = np.full(self._node_count, -1)
            row_by_node[self._row_indices] = np.arange(len(self._row_indices))
            membership = np.stack([row_by_node[source[0]], source[1]])
            membership = membership[:, membership[0] >= 0]
        else:
            groups = arrow_columns.factorize_text(source.take(self._row_indices))[1]
            membership = np.stack([np.arange(len(groups)), groups])
        return membership[:, membership[1].argsort(kind="stable")]

    @cached_property
    def _groupings(self) -> list[_Grouping]:
        """The groupings in which at least two rows share a group."""
        groupings = []
        for source in self._sources:
            rows, groups = self._get_membership(source)
            pair_starts = np.flatnonzero(groups[1:] == groups[:-1])
            if len(pair_starts):
                pair_starts = subsample_evenly(pair_starts, _MAX_SAMPLED_PAIR_COUNT)
                sampled_pairs = np.stack([rows[pair_starts], rows[pair_starts + 1]])
                group_count = np.inf if isinstance(source, np.ndarray) else groups[-1] + 1
                groupings.append(_Grouping(source, group_count, sampled_pairs))
        return groupings

    def _iter_clusterings(
        self, value_indices: np.ndarray, column: pa.ChunkedArray
    ) -> Iterator[np.ndarray]:
        """Yield each row's cluster index under each grouping that determines `value_indices`."""
        row_count = len(value_indices)
        frequencies = np.bincount(value_indices) / row_count
        value_count = len(frequencies)
        chance_agreement = np.square(frequencies).sum()
        for source, group_count, pairs in self._groupings:
            agreement = np.mean(value_indices[pairs[0]] == value_indices[pairs[1]])
            determines_value = agreement - chance_agreement > _MIN_KAPPA * (1 - chance_agreement)
            # With group_count <= value_count, the grouping is a relabeling of `column`. That has
            # more groups than values itself, if it spells one in two ways, such as "" and "NULL".
            if source is not column and group_count > value_count and determines_value:
                # Clusters are the components of a bipartite graph of rows and (group, value) keys.
                rows, groups = self._get_membership(source)
                keys = groups.astype(np.int64) * value_count + value_indices[rows]
                key_vertices = row_count + np.unique(keys, return_inverse=True)[1]
                vertex_count = key_vertices.max() + 1
                graph = sp.csr_array(
                    (np.ones(len(rows), bool), (rows, key_vertices)), (vertex_count, vertex_count)
                )
                yield connected_components(graph, directed=False)[1][:row_count]

    def find_clusters(self, numbers: np.ndarray, column: pa.ChunkedArray) -> np.ndarray:
        """Return a cluster index for each row. The rows of a cluster have equal `numbers`.

        Both arrays have shape (row_count,). The clusters come from the coarsest grouping that
        determines the number, other than its own `column`. Without one, each row is a cluster.
        """
        value_indices = np.unique(numbers, return_inverse=True)[1]
        return min(
            self._iter_clusterings(value_indices, column),
            key=np.max,
            default=np.arange(len(numbers)),
        )
