"""`LinkStore`: the writable copy of a link model's ids, sums and vectors."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..errors import InputError
from ..links.id_index import load_id_index
from ..links.resolver import LinkResolver
from ..modelfile.links import NODE_SPACE, LinkModel
from .batch_kernels import compute_growth
from .batches import PendingIds
from .columns import create_layout
from .encoders import VectorEncoder
from .row_buffer import RowBuffer


class StoreUpdate(NamedTuple):
    """The values that `LinkStore.apply_update` writes."""

    pending_nodes: PendingIds
    pending_targets: PendingIds  # the same object, if nodes are link targets
    node_rows: tuple[np.ndarray, np.ndarray] | None  # indices and states of nodes without vectors
    vector_indices: np.ndarray | slice
    sums: np.ndarray
    states: np.ndarray
    vectors: np.ndarray
    totals: np.ndarray
    growth: np.ndarray
    recent_label_count: int


class LinkStore:
    """Holds what updates change in `links`, and shares the ids and vectors with `resolver`.

    docs/model-file.md describes the tensors. `links` stays unchanged.

    Attributes:
        encoder: Computes a vector from an id's sums and state.
        has_node_targets: Whether links may refer to nodes. `node_states` is then `states`.
        id_indexes: One for each of `links.stored_spaces`.
        vector_count: The rows in use of `spaces`, `vectors`, `sums` and `states`.
        node_count: The rows in use of `node_states`.
        totals: Each space's counts of ids, links and labeled links, shape (space_count, 3).
        fitted_totals: `totals` at the time of training.
        growth: The result of `compute_growth`, with which all vectors were encoded.

    Raises:
        InputError: `links` has no sums.
    """

    def __init__(self, links: LinkModel, resolver: LinkResolver) -> None:
        if (aggregation := links.aggregation) is None:
            raise InputError(
                "this model file cannot be updated, because its links have no neighbor sums, as "
                "in formats 1 and 2: train again, then write it with `cmlp export --links`"
            )
        tensors = links.tensors
        self._links = links
        self._aggregation = aggregation
        self.resolver = resolver
        self.half_life = float(aggregation.half_life or 0)
        self.node_space_index = [space.name for space in links.stored_spaces].index(NODE_SPACE)
        self.has_index_ids = links.stored_spaces[self.node_space_index].has_index_ids
        self.layout = create_layout(
            tensors["state.class_prior"],
            tensors["state.label_basis"],
            aggregation.is_multilabel,
            aggregation.half_life is not None,
        )
        self.encoder = VectorEncoder(
            self.layout,
            np.array(tensors["state.means"]),
            np.array(tensors["state.scales"]),
            np.array(tensors["state.weights"]),
            self.node_space_index,
        )
        self.vector_count = len(tensors["vectors"])
        self.spaces = RowBuffer(np.zeros(self.vector_count), np.int64)
        for space_index in range(len(links.spaces)):
            vector_indices = links.get_vector_indices(space_index)
            self.spaces.array[vector_indices[vector_indices >= 0]] = space_index
        self.vectors = RowBuffer(tensors["vectors"], np.int8)
        self.sums = RowBuffer(tensors["state.sums"], np.float32)
        self.states = RowBuffer(tensors["state.targets"], np.float32)
        self.has_node_targets = aggregation.node_space is None
        self.id_indexes = list(resolver.id_indexes)
        self.node_count = self.vector_count
        self.node_states = self.states
        if not self.has_node_targets:
            self.id_indexes.append(load_id_index(links, self.node_space_index))
            self.node_count = len(tensors["state.nodes"])
            self.node_states = RowBuffer(tensors["state.nodes"], np.float32)
        self.totals = np.array(tensors["state.totals"])
        self.fitted_totals = np.array(tensors["state.fitted_totals"])
        self.growth = compute_growth(self.totals, self.fitted_totals)
        self.recent_label_count = aggregation.added_label_count

    def reserve_rows(self, pending_nodes: PendingIds, pending_targets: PendingIds) -> int:
        """Give each pending id a spare row, and return the vector count after the update."""
        vector_count = self.vector_count + len(pending_targets.space_indices)
        if pending_targets.space_indices:
            for buffer in (self.spaces, self.vectors, self.sums, self.states):
                buffer.reserve_rows(vector_count)
            self.spaces.array[self.vector_count : vector_count] = pending_targets.space_indices
        self.node_states.reserve_rows(self.node_count + len(pending_nodes.space_indices))
        return vector_count

    def apply_update(self, update: StoreUpdate) -> None:
        """Write `update`, which must be the first to be applied since `reserve_rows`."""
        pending_nodes = update.pending_nodes
        pending_targets = update.pending_targets
        vector_indices = update.vector_indices
        resolver = self.resolver
        self.vector_count += len(pending_targets.space_indices)
        self.node_count += len(pending_nodes.space_indices)
        self.vectors.array[vector_indices] = update.vectors
        self.sums.array[vector_indices] = update.sums
        self.states.array[vector_indices] = update.states
        resolver.vectors = self.vectors.array[: self.vector_count]
        if update.node_rows:
            node_indices, states = update.node_rows
            self.node_states.array[node_indices] = states[:, : self.node_states.array.shape[1]]
        added_ids = pending_nodes.index_by_id_by_space | pending_targets.index_by_id_by_space
        for space_index, ids in added_ids.items():
            self.id_indexes[space_index].add_ids(ids)
        if self.has_index_ids:
            id_count = len(self.id_indexes[self.node_space_index].get_ids())
            resolver.graph_node_count = max(resolver.graph_node_count, id_count)
        else:
            resolver.graph_node_count += pending_nodes.space_indices.count(self.node_space_index)
        self.totals = update.totals
        self.growth = update.growth
        self.recent_label_count += update.recent_label_count

    def to_link_model(self) -> LinkModel:
        """Return a copy of the link model, with every update that has been applied."""
        tensors = self._links.tensors | {
            "vectors": self.vectors.array[: self.vector_count].copy(),
            "state.sums": self.sums.array[: self.vector_count].copy(),
            "state.targets": self.states.array[: self.vector_count].astype(np.float16),
            "state.totals": self.totals,
        }
        if not self.has_node_targets:
            tensors["state.nodes"] = self.node_states.array[: self.node_count].astype(np.float16)
        spaces = []
        for space_index, space in enumerate(self._links.stored_spaces):
            id_index = self.id_indexes[space_index]
            tensors[f"rows.{space_index}"] = indices = id_index.get_indices()
            if not space.has_index_ids:
                tensors[f"ids.{space_index}"] = LinkModel.encode_ids(id_index.get_ids())
            spaces.append(replace(space, id_count=len(indices)))
        aggregation = replace(
            self._aggregation,
            node_space=None if self.has_node_targets else spaces.pop(),
            added_label_count=self.recent_label_count,
        )
        return replace(
            self._links,
            spaces=spaces,
            graph_node_count=self.resolver.graph_node_count,
            aggregation=aggregation,
            tensors=tensors,
        )
