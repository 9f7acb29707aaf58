"""Adjacency matrices of the training nodes, by target type, edge type and direction."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from cmlp_dgl.data.dataset import Dataset
from cmlp_dgl.data.relations import EntitySet
from runtime.modelfile.links import EXTERNAL_SPACE, IN_SUFFIX, NODE_SPACE, OUT_SUFFIX

# If at least this fraction of edges also appear reversed, the edge list is undirected: it merely
# lists each edge from both ends.
_UNDIRECTED_MIN_RECIPROCITY = 0.9


@dataclass(frozen=True)
class RelationSpace:
    """One type of link target: the graph's nodes, or one type of entity."""

    name: str
    adjacency: sp.csr_matrix  # binary, shape (node_count, target_count)
    target_indices: np.ndarray  # each target's index in the dataset, shape (target_count,)
    # The estimated fraction of a new node's links that point to one of these targets.
    in_vocabulary_fraction: float


@dataclass(frozen=True)
class RelationChannel:
    """The links into one space: all of them, or those of one edge type or direction."""

    name: str
    space_index: int  # into `RelationIndex.spaces`
    adjacency: sp.csr_matrix  # binary, with the shape of the space's adjacency


def _build_binary_adjacency(edges: np.ndarray, shape: tuple[int, int]) -> sp.csr_matrix:
    """Return `edges` as a float32 0/1 matrix, without those whose target is outside `shape`."""
    edges = edges[:, edges[1] < shape[1]]
    return sp.csr_matrix((np.ones(edges.shape[1], bool), tuple(edges)), shape).astype(np.float32)


class RelationIndex:
    """The links of each node to the graph's nodes and to entities, without self-loops.

    New nodes have links too, but are never targets. An entity is a target only if a node of the
    graph links to it.

    Args:
        dataset: Supplies the edges, edge types and entities.
        dataset_indices: Each node's row in `dataset`, as in `TrainingData`.
        graph_node_count: How many of those nodes are in the graph. They come first.
    """

    def __init__(
        self, dataset: Dataset, dataset_indices: np.ndarray, graph_node_count: int
    ) -> None:
        self._dataset_indices = dataset_indices
        self._node_count = len(dataset_indices)
        self._graph_node_count = graph_node_count
        node_by_row = np.full(len(dataset.labels), -1, np.int32)
        node_by_row[dataset_indices] = np.arange(len(dataset_indices))
        edges = node_by_row[dataset.edges]
        keep_mask = (edges >= 0).all(axis=0) & (edges[0] != edges[1])
        self._edges = edges[:, keep_mask]
        self._edge_mask_by_type: dict[str, np.ndarray] = {}
        if edge_types := dataset.edge_types:
            self._edge_mask_by_type = {
                name: edge_types.type_indices[keep_mask] == type_index
                for type_index, name in enumerate(edge_types.names)
            }
        self._entity_spaces = [
            self._build_entity_space(entity_set, node_by_row) for entity_set in dataset.entities
        ]
        self._in_vocabulary_fraction = self._estimate_in_vocabulary_fraction(dataset, node_by_row)

    def _estimate_in_vocabulary_fraction(self, dataset: Dataset, node_by_row: np.ndarray) -> float:
        """Estimate the fraction of a new node's neighbor ids that the model has a vector for.

        `node_by_row` maps each dataset row to its node index, or -1. The sample is the new nodes
        or, if there are none, the graph's nodes.
        """
        is_in_graph = (node_by_row >= 0) & (node_by_row < self._graph_node_count)
        is_new = node_by_row >= self._graph_node_count
        is_sampled = is_new if is_new.any() else is_in_graph
        is_neighbor = is_sampled[dataset.edges][::-1]  # the endpoint opposite a sampled node
        # Each edge counts half: a sampled node has edges in both directions, whereas a new node
        # often has them in one.
        link_count = float(is_neighbor.sum()) / 2
        in_vocabulary_count = float((is_neighbor & is_in_graph[dataset.edges]).sum()) / 2
        if dataset.dropped_edge_counts is not None:
            link_count += dataset.dropped_edge_counts[is_sampled].sum()
        for entities, space in zip(dataset.entities, self._entity_spaces, strict=True):
            if entities.name == EXTERNAL_SPACE:
                external_count = int(is_sampled[entities.edges[0]].sum())
                link_count += external_count
                in_vocabulary_count += space.in_vocabulary_fraction * external_count
        return float(in_vocabulary_count / link_count) if link_count else 1.0

    def _build_entity_space(self, entity_set: EntitySet, node_by_row: np.ndarray) -> RelationSpace:
        """Build the space of `entity_set`, without the rows whose `node_by_row` is -1."""
        rows, entities = entity_set.edges[:, node_by_row[entity_set.edges[0]] >= 0]
        nodes = node_by_row[rows]
        is_in_graph = nodes < self._graph_node_count
        # Targets are ordered by their first link from the graph, which no held-out row can change.
        unique_entities, first_link_indices = np.unique(entities[is_in_graph], return_index=True)
        target_indices = unique_entities[first_link_indices.argsort()]
        target_count = len(target_indices)
        column_by_entity = np.full(entities.max(initial=0) + 1, target_count)
        column_by_entity[target_indices] = np.arange(target_count)
        adjacency = _build_binary_adjacency(
            np.stack([nodes, column_by_entity[entities]]), (self._node_count, target_count)
        )
        in_vocabulary = column_by_entity[entities[~is_in_graph]] < target_count
        in_vocabulary_fraction = float(in_vocabulary.mean()) if len(in_vocabulary) else 0.0
        return RelationSpace(entity_set.name, adjacency, target_indices, in_vocabulary_fraction)

    @property
    def is_heterogeneous(self) -> bool:
        """Whether the dataset has edge types or entities."""
        return bool(self._edge_mask_by_type or self._entity_spaces)

    @cached_property
    def spaces(self) -> list[RelationSpace]:
        """The node space, if there are edges, and then each entity space that has a target."""
        entity_spaces = [space for space in self._entity_spaces if len(space.target_indices)]
        if not self._edges.size:
            return entity_spaces
        node_space = RelationSpace(
            NODE_SPACE,
            self._build_node_adjacency(self._edges),
            self._dataset_indices[: self._graph_node_count],
            self._in_vocabulary_fraction,
        )
        return [node_space, *entity_spaces]

    def _build_node_adjacency(self, edges: np.ndarray, direction: str = "") -> sp.csr_matrix:
        """Return each node's out-neighbors (`OUT_SUFFIX`), in-neighbors (`IN_SUFFIX`) or both."""
        edge_lists = {OUT_SUFFIX: [edges], IN_SUFFIX: [edges[::-1]], "": [edges, edges[::-1]]}
        shape = (self._node_count, self._graph_node_count)
        return _build_binary_adjacency(np.hstack(edge_lists[direction]), shape)

    def build_channels(
        self, *, by_edge_type: bool = False, by_direction: bool = False
    ) -> list[RelationChannel]:
        """Return one channel for each of `spaces`, followed by subdivisions of the node space.

        Args:
            by_edge_type: Add a channel for each edge type that has an edge.
            by_direction: Add an outgoing and an incoming channel for each directed edge type. If
                edges are not split by type, they count as one type.
        """
        channels = [
            RelationChannel(space.name, space_index, space.adjacency)
            for space_index, space in enumerate(self.spaces)
        ]
        edges_by_type = {
            name: self._edges[:, edge_mask]
            for name, edge_mask in self._edge_mask_by_type.items()
            if by_edge_type and edge_mask.any()
        }
        for name, edges in edges_by_type.items():
            channels.append(RelationChannel(name, 0, self._build_node_adjacency(edges)))
        for name, edges in (edges_by_type or {NODE_SPACE: self._edges}).items():
            if by_direction and self._is_directed(edges):
                channels += [
                    RelationChannel(name + suffix, 0, self._build_node_adjacency(edges, suffix))
                    for suffix in (OUT_SUFFIX, IN_SUFFIX)
                ]
        return channels

    def _is_directed(self, edges: np.ndarray) -> bool:
        """Return False if the edges are mostly reciprocal, or all start at the lower node index."""
        edges = edges[:, (edges < self._graph_node_count).all(axis=0)]
        if (edges[0] < edges[1]).all():
            return False
        adjacency = _build_binary_adjacency(edges, (self._graph_node_count,) * 2)
        reciprocal_count = adjacency.multiply(adjacency.T).nnz
        return bool(reciprocal_count < _UNDIRECTED_MIN_RECIPROCITY * adjacency.nnz)
