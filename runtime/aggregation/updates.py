"""Add nodes and labels to a link model, without retraining.

An update has two phases. `prepare_nodes` or `prepare_labels` validates a batch and computes every
new value, while predictions go on. `apply_update` then stores those values.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..engines.forking import delay_fork
from ..errors import InputError, RowError
from ..links.id_index import UNKNOWN_INDEX
from ..links.resolver import LinkResolver, ResolvedLinks
from ..modelfile.head import Head
from ..modelfile.links import LinkModel
from .batch_kernels import compute_growth
from .batches import NodeBatch, PendingIds, StoredRows, collect_links, compute_changes
from .encoders import FeatureProjection, build_states
from .learning import LearningState, LinkLearner
from .repeats import BatchFilter, compute_batch_digest
from .store import LinkStore, StoreUpdate


class LinkUpdate(NamedTuple):
    """What `LinkUpdater.apply_update` stores.

    Attributes:
        is_new: Whether each row adds a node. It is empty for a batch that is repeated as a whole.
        added_label_count: The nodes that got a label, or a different one.
    """

    is_new: np.ndarray
    added_label_count: int
    store_update: StoreUpdate
    learning_state: LearningState | None
    batch_digest: int | None

    @property
    def added_node_count(self) -> int:
        """The number of nodes that the model did not have."""
        return int(np.count_nonzero(self.is_new))


class LinkUpdater:
    """Updates the ids and vectors of `resolver`, which was created from `links`.

    `links` stays unchanged. The caller serializes updates, from resolving their links to applying
    them, and keeps predictions from overlapping `apply_update`.

    Attributes:
        learner: Refits the link network. None without `head`, or if no link may refer to a node.

    Raises:
        InputError: `links` has no sums.
    """

    def __init__(self, links: LinkModel, resolver: LinkResolver, head: Head | None = None) -> None:
        tensors = links.tensors
        self._store = store = LinkStore(links, resolver)
        self._projection = FeatureProjection(
            np.array(tensors["state.feature_weight"]), np.array(tensors["state.feature_bias"])
        )
        self._batch_filter = BatchFilter(tensors.get("state.batch_digests", np.zeros(0)))
        self.learner = LinkLearner(links, store, head) if head and store.has_node_targets else None

    def get_next_ids(self, row_count: int) -> range | None:
        """Return the ids that new rows get by default, or None if node ids are not indices."""
        first_id = self._store.resolver.graph_node_count
        return range(first_id, first_id + row_count) if self._store.has_index_ids else None

    @delay_fork
    def prepare_nodes(
        self,
        ids: Sequence[Any] | None,
        features: Any,
        probabilities: np.ndarray,
        links: ResolvedLinks,
        labels: np.ndarray | None = None,
        is_labeled: np.ndarray | None = None,
        base_output: np.ndarray | None = None,
        retry_keys: Any = None,
    ) -> LinkUpdate:
        """Return the update that adds a batch of nodes, with their links and labels.

        An edge is added with the later of its two nodes. The rows of a batch may link to each other
        in any order, and a link to a node of a later batch is ignored. A row whose id the model
        has, or an earlier row has, adds only its label, as in `prepare_labels`.

        Args:
            ids: Each row's id. If the model's node ids are indices, None assigns the next ones,
                and a batch that `BatchFilter` recognizes adds nothing.
            features: The rows' unscaled features: an array, a CSR matrix or `MixedRows`.
            probabilities: The base network's output, shape (row_count, class_count).
            links: The rows' links.
            labels: Label indicators, shape (row_count, class_count).
            is_labeled: Shape (row_count,). By default, whether a row of `labels` has a label.
            base_output: The engine's output "linking". Without it, `learner` gets no examples.
            retry_keys: A matrix whose rows are the same in a retry. By default `features`.

        Raises:
            InputError: `ids` is None but required, or has the wrong length.
            RowError: An id is missing or invalid.
        """
        if labels is None:
            labels = np.zeros(probabilities.shape, bool)
        digest = None
        if ids is None and (ids := self.get_next_ids(links.row_count)) is not None:
            retry_keys = features if retry_keys is None else retry_keys
            # With labels, the digest is that of `prepare_labels`, which must not add them again.
            method = b"labels" if labels.any() else b"nodes"
            digest = compute_batch_digest(method, retry_keys, links, labels)
        pending_nodes = PendingIds(self._store.id_indexes, self._store.node_count)
        node_indices = self._find_nodes(ids, links.row_count, pending_nodes, add=True)
        states = build_states(
            np.zeros(links.row_count), probabilities, self._projection.transform(features)
        )
        return self._prepare_update(
            pending_nodes, node_indices, states, links, labels, is_labeled, digest, base_output
        )

    @delay_fork
    def prepare_labels(
        self,
        ids: Sequence[Any] | None,
        links: ResolvedLinks,
        labels: np.ndarray,
        is_labeled: np.ndarray | None = None,
        *,
        retry_keys: Any = None,
        is_recent: bool = True,
    ) -> LinkUpdate:
        """Return the update that labels nodes which the model has. A new label replaces the old.

        A label changes its node's vector, and the sums of the ids in `links`: the model stores no
        edge to find them by. A label that the node already has changes nothing.

        See `prepare_nodes` for the arguments. If no link may refer to a node, `ids` may be None:
        each row then counts as a node without a label, and `retry_keys` serve to recognize a
        repeated batch. With `is_recent`, the labels are the newest in the sums that are weighted by
        recency. Otherwise they are not added to those sums.

        Raises:
            InputError: `ids` is None but required, or has the wrong length.
            RowError: An id is invalid or unknown.
        """
        pending_nodes = PendingIds(self._store.id_indexes, self._store.node_count)
        digest = None
        if ids is None and not self._store.has_node_targets:
            digest = compute_batch_digest(b"labels", retry_keys, links, labels)
            node_indices = list(range(-links.row_count, 0))
        else:
            node_indices = self._find_nodes(ids, links.row_count, pending_nodes, add=False)
        # Only differences of messages are sent, so any features cancel.
        no_features = np.zeros((links.row_count, len(self._projection.bias)))
        states = build_states(np.zeros(links.row_count), labels, no_features)
        return self._prepare_update(
            pending_nodes, node_indices, states, links, labels, is_labeled, digest, None, is_recent
        )

    def apply_update(self, update: LinkUpdate) -> dict[str, np.ndarray]:
        """Store `update`, which must be the first to be applied since it was prepared.

        Returns:
            The link network's tensors that it changes, which the caller passes to the engines.
        """
        self._store.apply_update(update.store_update)
        self._batch_filter.remember(update.batch_digest)
        if not (self.learner and (state := update.learning_state)):
            return {}
        is_refitted = state.weights is not self.learner.state.weights
        self.learner.state = state
        return state.weights if is_refitted else {}

    @delay_fork
    def to_link_model(self) -> LinkModel:
        """Return a copy of the link model, with every update that has been applied."""
        links = self._store.to_link_model()
        tensors = links.tensors | {"state.batch_digests": self._batch_filter.to_tensor()}
        if self.learner:
            tensors |= self.learner.to_tensors()
        return replace(links, tensors=tensors)

    def _find_nodes(
        self, ids: Sequence[Any] | None, row_count: int, pending_nodes: PendingIds, *, add: bool
    ) -> list[int]:
        """Return the index of each id's state. With `add`, new ids join `pending_nodes`."""
        if ids is None or len(ids) != row_count:
            received = "none" if ids is None else f"{len(ids):,}"
            raise InputError(
                f"expected a node id for each of the {row_count:,} rows, got {received}",
                parameter="ids",
            )
        space_index = self._store.node_space_index
        indices = self._store.id_indexes[space_index].find_or_raise(ids, range(row_count))
        for row_index, node_id in enumerate(ids):
            if indices[row_index] == UNKNOWN_INDEX:
                index = pending_nodes.find_index(space_index, node_id, row_index, add=add)
                if index == UNKNOWN_INDEX:
                    problem = "is not a valid node id" if add else "is not a node of the model"
                    raise RowError(row_index, f"the id {node_id!r:.60} {problem}", value=node_id)
                indices[row_index] = index
        return indices

    def _prepare_update(
        self,
        pending_nodes: PendingIds,
        node_indices: list[int],
        states: np.ndarray,
        links: ResolvedLinks,
        labels: np.ndarray,
        is_labeled: np.ndarray | None,
        batch_digest: int | None,
        base_output: np.ndarray | None = None,
        is_recent: bool = True,
    ) -> LinkUpdate:
        """Return the update for a batch. `states` has no labels, and is used for new nodes only.

        If the rows' nodes are not stored, all of `node_indices` are negative.
        """
        store = self._store
        if self._batch_filter.is_repeated(batch_digest, links.row_count):
            # Replace the batch by one without rows.
            no_ids = PendingIds(store.id_indexes, store.node_count)
            no_links = ResolvedLinks(0, links.gate_selector)
            return self._prepare_update(no_ids, [], states[:0], no_links, labels[:0], None, None)
        is_new = pending_nodes.mark_added(node_indices)
        pending_targets = pending_nodes
        if not store.has_node_targets:
            pending_targets = PendingIds(store.id_indexes, store.vector_count)
        batch = NodeBatch(
            np.array(node_indices, np.int64),
            np.array(is_new, bool),
            states,
            np.ascontiguousarray(labels, np.float32),
            labels.any(1) if is_labeled is None else np.ascontiguousarray(is_labeled),
            collect_links(links, is_new, pending_targets, store.node_space_index),
        )
        vector_count = store.reserve_rows(pending_nodes, pending_targets)
        learning_state = None
        if self.learner and base_output is not None:
            learning_state = self.learner.prepare_state(batch, base_output)

        totals = store.totals.copy()
        for space_index, ids in pending_targets.index_by_id_by_space.items():
            totals[space_index, 0] += len(ids)
        stored = StoredRows(
            store.layout,
            store.node_space_index,
            store.spaces.array,
            store.sums.array,
            store.states.array,
            store.node_states.array,
        )
        half_life = store.half_life if is_recent else 0.0
        changes = compute_changes(stored, batch, totals, store.recent_label_count, half_life)
        vector_indices: np.ndarray | slice
        vector_indices, spaces, sums, vector_states, added_label_count, decay = changes
        growth = compute_growth(totals, store.fitted_totals)
        if decay != 1 or growth.tobytes() != store.growth.tobytes():  # every vector changes
            vector_indices = slice(vector_count)
            spaces = stored.spaces[vector_indices]
            sums = stored.sums[vector_indices].copy()
            vector_states = stored.states[vector_indices].copy()
            changes.write_rows(store.layout, sums, vector_states)
        has_stored_nodes = not store.has_node_targets and min(node_indices, default=-1) >= 0
        store_update = StoreUpdate(
            pending_nodes,
            pending_targets,
            (batch.node_indices, states) if has_stored_nodes else None,
            vector_indices,
            sums,
            vector_states,
            store.encoder.encode(spaces, sums, vector_states, growth),
            totals,
            growth,
            added_label_count if is_recent else 0,
        )
        return LinkUpdate(
            batch.is_new, added_label_count, store_update, learning_state, batch_digest
        )
