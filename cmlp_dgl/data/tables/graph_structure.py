"""`GraphStructure`: the edges and entity sets that link a dataset's nodes."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cmlp_dgl.data.relations import EdgeTypes, EntitySet
from runtime import InputError
from runtime.modelfile.links import NODE_SPACE

_MAX_MEMBERSHIP_EDGE_COUNT = 2**21  # edges of each `EdgeGroup` that `ClusterFinder` receives


class EdgeGroup(NamedTuple):
    """The edges between nodes that have one edge type and come from one table."""

    edge_type: str
    edges: np.ndarray  # (2, edge_count): source and target node indices
    weights: np.ndarray | None  # (edge_count,)


@dataclass
class GraphStructure:
    """Everything that links a dataset's nodes.

    Attributes:
        edge_groups: The edges between nodes.
        entity_sets: The entities that nodes share.
        edge_type_column: The edge tables' edge type column, if there is one.
        time_column_names: The edge tables' time columns.
        dropped_edge_counts: For each node, its edges to external ids, if those were dropped.
    """

    edge_groups: list[EdgeGroup] = field(default_factory=list)
    entity_sets: list[EntitySet] = field(default_factory=list)
    edge_type_column: str | None = None
    time_column_names: list[str] = field(default_factory=list)
    dropped_edge_counts: np.ndarray | None = None

    def get_memberships(self) -> list[np.ndarray]:
        """Return (2, count) arrays that pair nodes with their entities, and with their edges."""
        memberships = [entity_set.edges for entity_set in self.entity_sets]
        for group in self.edge_groups:
            edges = group.edges[:, :_MAX_MEMBERSHIP_EDGE_COUNT]
            memberships.append(np.stack([edges.ravel(), np.tile(np.arange(edges.shape[1]), 2)]))
        return memberships

    def concatenate_edges(self) -> np.ndarray:
        """Return the edges of all groups, shape (2, edge_count)."""
        edge_arrays = [group.edges for group in self.edge_groups] or [np.zeros((2, 0), np.int64)]
        return edge_arrays[0] if len(edge_arrays) == 1 else np.hstack(edge_arrays)

    def concatenate_weights(self) -> np.ndarray | None:
        """Return the weights of all groups, with 1 in an unweighted one; None if all are."""
        if all(group.weights is None for group in self.edge_groups):
            return None
        return np.concatenate(
            [
                np.ones(group.edges.shape[1]) if group.weights is None else group.weights
                for group in self.edge_groups
            ]
        )

    def build_edge_types(self) -> EdgeTypes | None:
        """Return the type of each edge, or None if there are fewer than two types."""
        type_names = sorted({group.edge_type for group in self.edge_groups})
        if len(type_names) < 2:
            return None
        type_indices = [
            np.full(group.edges.shape[1], type_names.index(group.edge_type), np.int16)
            for group in self.edge_groups
        ]
        return EdgeTypes(type_names, np.concatenate(type_indices), self.edge_type_column)

    def check_unique_names(self) -> None:
        """Raise `InputError` if two edge types or entity sets share a name: it keys their links."""
        edge_types = self.build_edge_types()
        names = [NODE_SPACE, *(edge_types.names if edge_types else ())]
        names += [entity_set.name for entity_set in self.entity_sets]
        if duplicate_names := [name for name in names if names.count(name) > 1]:
            raise InputError(
                f"two link types would both be named {duplicate_names[0]!r}: rename one",
                value=duplicate_names[0],
            )
