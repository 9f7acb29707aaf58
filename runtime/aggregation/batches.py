"""The ids and the links that a batch of rows adds to a link model, and the sums that result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..errors import RowError
from ..links.id_index import UNKNOWN_INDEX, IdIndex, TextIdIndex
from ..links.resolver import ResolvedLinks
from .batch_kernels import add_messages, apply_labels
from .columns import MessageLayout


@dataclass(slots=True)
class PendingIds:
    """The ids that an update adds, and the indices that they will have.

    Attributes:
        id_indexes: The model's spaces, which stay unchanged.
        start: The index of the first added id.
        space_indices: The space of each added id, in the order of their indices.
        index_by_id_by_space: The added ids of each space that has any.
    """

    id_indexes: Sequence[IdIndex]
    start: int
    space_indices: list[int] = field(default_factory=list)
    index_by_id_by_space: dict[int, dict[Any, int]] = field(default_factory=dict)
    _added_nodes: TextIdIndex | None = None

    def find_index(self, space_index: int, link_id: Any, row_index: int, *, add: bool) -> int:
        """Return the index of an id that the model lacks. With `add`, a new id gets one.

        Returns `UNKNOWN_INDEX` for a missing value, or for a new id without `add`.

        Raises:
            RowError: The id is to be added, but cannot be stored.
        """
        id_index = self.id_indexes[space_index]
        try:
            stored_id = id_index.to_stored_id(link_id)
        except ValueError as error:
            if not add:
                return UNKNOWN_INDEX
            raise RowError(row_index, f"the id {link_id!r:.60} {error}", value=link_id) from None
        if stored_id is None:
            return UNKNOWN_INDEX
        is_rewritten = str(stored_id) != str(link_id)
        if is_rewritten and (index := id_index.find_indices([stored_id])[0]) >= 0:
            return index
        index_by_id = self.index_by_id_by_space.setdefault(space_index, {})
        if add and stored_id not in index_by_id:
            index_by_id[stored_id] = self.start + len(self.space_indices)
            self.space_indices.append(space_index)
        return index_by_id.get(stored_id, UNKNOWN_INDEX)

    def find_linked_node(self, space_index: int, link_id: Any, row_index: int) -> int:
        """As `find_index` without `add`, but `link_id` matches as it would a stored node.

        7 thus finds "007". Call it after the batch's last node has been added.
        """
        index = self.find_index(space_index, link_id, row_index, add=False)
        if index != UNKNOWN_INDEX or isinstance(link_id, str):  # text matches a node only as text
            return index
        if isinstance(self.id_indexes[space_index], TextIdIndex):
            if self._added_nodes is None:
                index_by_id = self.index_by_id_by_space.get(space_index, {})
                self._added_nodes = TextIdIndex(index_by_id, is_record_column=False)
            (index,) = self._added_nodes.find_or_raise([link_id], [row_index], " in its links")
        return index

    def mark_added(self, indices: Sequence[int]) -> list[bool]:
        """Return a mask of each added id's first occurrence, given the results of `find_index`."""
        is_added = []
        next_index = self.start
        for index in indices:
            is_added.append(index == next_index)
            next_index += index == next_index
        return is_added


def collect_links(
    links: ResolvedLinks, is_new: Sequence[bool], pending_ids: PendingIds, node_space_index: int
) -> np.ndarray:
    """Return the row, channel and vector index of each link, shape (3, link_count).

    A link may occur more than once, or have `UNKNOWN_INDEX`. The unknown ids of the rows in the
    mask `is_new` are looked up among the batch's nodes or, if entities, added to `pending_ids`.
    """
    groups = [(channels, rows, vectors) for channels, rows, vectors, _, _ in links.groups]
    for space_index, channel_indices, row_indices, ids in links.unknown_links:
        find_index: Callable[[int, Any, int], int] = pending_ids.find_linked_node
        if space_index != node_space_index:
            find_index = partial(pending_ids.find_index, add=True)
        vector_indices = [
            find_index(space_index, link_id, row_index) if is_new[row_index] else UNKNOWN_INDEX
            for row_index, link_id in zip(row_indices.tolist(), ids, strict=True)
        ]
        groups.append((channel_indices, row_indices, vector_indices))
    rows: list[int] = []
    channels: list[int] = []
    targets: list[int] = []
    for channel_indices, row_indices, vector_indices in groups:
        for channel_index in channel_indices:
            rows += row_indices.tolist()
            channels += [channel_index] * len(vector_indices)
            targets += vector_indices
    return np.array([rows, channels, targets], np.int64)


class NodeBatch(NamedTuple):
    """The rows of an update.

    Attributes:
        node_indices: Each row's index in `StoredRows.node_states`, or a distinct negative number.
        is_new: Whether each row adds its node.
        states: Each row's state without a label. `compute_changes` overwrites it.
        labels: Label indicators, shape (row_count, class_count).
        is_labeled: Shape (row_count,).
        links: The result of `collect_links`.
    """

    node_indices: np.ndarray
    is_new: np.ndarray
    states: np.ndarray
    labels: np.ndarray
    is_labeled: np.ndarray
    links: np.ndarray


class StoredRows(NamedTuple):
    """The arrays that a batch is added to, including spare rows for the batch's new ids.

    Attributes:
        layout: Defines the messages.
        node_space_index: The id space of the nodes.
        spaces: Each vector's id space.
        sums: Each vector's sum of messages.
        states: Each vector's state.
        node_states: Each node's state. It is `states` if links may refer to nodes.
    """

    layout: MessageLayout
    node_space_index: int
    spaces: np.ndarray
    sums: np.ndarray
    states: np.ndarray
    node_states: np.ndarray


class BatchChanges(NamedTuple):
    """The vectors that a batch changes, with their spaces, sums and states.

    Attributes:
        added_label_count: The nodes that got a label, or a different one.
        decay: The factor for the recent columns of all other sums.
    """

    vector_indices: np.ndarray
    spaces: np.ndarray
    sums: np.ndarray
    states: np.ndarray
    added_label_count: int
    decay: float

    def write_rows(self, layout: MessageLayout, sums: np.ndarray, states: np.ndarray) -> None:
        """Apply the changes to the `sums` and `states` of all vectors."""
        if self.decay != 1:
            sums[:, layout.recent_start : layout.probability_start] *= self.decay
        sums[self.vector_indices] = self.sums
        states[self.vector_indices] = self.states


def compute_changes(
    stored: StoredRows, batch: NodeBatch, totals: np.ndarray, label_count: int, half_life: float
) -> BatchChanges:
    """Return the sums and states after adding `batch` to `stored`, which stays unchanged.

    It updates `batch.states` and `totals` in place. `apply_labels` and `add_messages` describe the
    other arguments.
    """
    layout, node_space_index, stored_spaces, stored_sums, stored_states, node_states = stored
    nodes, is_new, states, labels, is_labeled, links = batch
    messages, is_changed, added_label_count, decay = apply_labels(
        layout, node_states, nodes, is_new, states, labels, is_labeled, label_count, half_life
    )
    stored_arguments = (layout, node_space_index, stored_spaces, stored_sums, stored_states)
    vector_indices, spaces, sums, vector_states = add_messages(
        *stored_arguments, decay, nodes, is_new, is_changed, states, messages, links, totals
    )
    return BatchChanges(vector_indices, spaces, sums, vector_states, int(added_label_count), decay)
