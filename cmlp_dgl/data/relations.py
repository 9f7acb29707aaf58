"""Graph structure beyond untyped edges: edge types, and entities that nodes share."""

from dataclasses import dataclass
from typing import Any

import numpy as np

# Each node gets edges to this many other nodes of its entity, so cost is linear, not quadratic.
_RING_NEIGHBOR_COUNT = 3
# An entity that exceeds both bounds is a hub, which says little about any one of its nodes.
_MAX_ENTITY_NODE_FRACTION = 0.02
_MAX_ENTITY_NODE_COUNT = 50


@dataclass(frozen=True)
class EdgeTypes:
    """The type of each edge of a dataset.

    Attributes:
        names: The type names.
        type_indices: Indices into `names`, shape (edge_count,).
        column: The edge table's type column, if the types come from one.
    """

    names: list[str]
    type_indices: np.ndarray
    column: str | None = None


@dataclass(frozen=True, kw_only=True)
class EntitySet:
    """Featureless objects, such as devices, that nodes link to. They have their own id space.

    Attributes:
        name: The name of the column or node type that they come from.
        edges: Shape (2, edge_count): node indices, then entity indices.
        entity_count: The number of entities.
        ids: Arrow string array of entity ids, or None if an entity's id is its index.
        is_node_column: Whether the ids come from a column of the node table.
    """

    name: str
    edges: np.ndarray
    entity_count: int
    ids: Any = None
    is_node_column: bool = False

    def build_shared_entity_edges(self, node_mask: np.ndarray) -> np.ndarray:
        """Return edges, shape (2, edge_count), between nodes in `node_mask` that share an entity.

        They replace the entities in the homogeneous graph that most teachers use. Each entity's
        nodes form a ring, in a fixed random order, and each node is joined to the next
        `_RING_NEIGHBOR_COUNT`. Up to seven nodes therefore form a clique. Hubs are skipped.
        """
        nodes, entities = self.edges[:, node_mask[self.edges[0]]].astype(np.int64)
        permutation = np.random.default_rng(0).permutation(np.count_nonzero(node_mask))
        node_ranks = permutation[(node_mask.cumsum() - 1)[nodes]]
        order = np.lexsort((node_ranks, entities))
        nodes = nodes[order]
        entities = entities[order]

        ring_starts = entities.searchsorted(entities, "left")
        ring_sizes = entities.searchsorted(entities, "right") - ring_starts
        max_ring_size = max(_MAX_ENTITY_NODE_FRACTION * len(permutation), _MAX_ENTITY_NODE_COUNT)
        source_indices = np.flatnonzero((ring_sizes > 1) & (ring_sizes <= max_ring_size))
        ring_starts = ring_starts[source_indices]
        ring_sizes = ring_sizes[source_indices]
        target_indices = [
            ring_starts + (source_indices - ring_starts + offset) % ring_sizes
            for offset in range(1, _RING_NEIGHBOR_COUNT + 1)
        ]
        source_nodes = np.tile(nodes[source_indices], _RING_NEIGHBOR_COUNT)
        return np.stack([source_nodes, nodes[np.concatenate(target_indices)]])
