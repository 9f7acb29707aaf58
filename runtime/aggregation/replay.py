"""Find the vectors that some rows of a batch would have read, had the rows come one by one."""

import numpy as np

from .batch_kernels import compute_growth
from .batches import NodeBatch, StoredRows, compute_changes
from .store import LinkStore


def replay_links(
    store: LinkStore, batch: NodeBatch, row_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the links of `row_indices` to ids that precede their row, and each link's vector.

    A vector is as it was just before its row was added, so it holds nothing of that row. The rows
    are added to a copy of the ids that they touch: `store` and `batch` stay unchanged.

    Args:
        store: Has node targets, and reserved rows for the batch's ids.
        batch: The rows.
        row_indices: Ascending, and not empty.

    Returns:
        Columns of `batch.links` whose rows are renumbered as indices into `row_indices`, and int8
        vectors, shape (link_count, vector_size).
    """
    links = batch.links
    if len(batch.node_indices) == 1:
        links = links.compress((links[2] >= 0) & (links[2] < store.vector_count), 1)
        return links, store.vectors.array.take(links[2], 0)
    links = links.compress(links[2] >= 0, 1)
    links = links.take(links[0].argsort(kind="stable"), 1)
    vector_indices = np.union1d(batch.node_indices, links[2])
    node_indices = vector_indices.searchsorted(batch.node_indices)
    links[2] = vector_indices.searchsorted(links[2])
    spaces, sums, states = (
        buffer.array[vector_indices] for buffer in (store.spaces, store.sums, store.states)
    )
    # The row that adds each id: a node's own, an entity's first, or -1 if the model has the id.
    first_rows = np.full(len(vector_indices), len(node_indices))
    np.minimum.at(
        first_rows, links[2], np.where(batch.is_new[links[0]], links[0], len(node_indices))
    )
    first_rows[node_indices[batch.is_new]] = batch.is_new.nonzero()[0]
    first_rows[vector_indices < store.vector_count] = -1
    added_rows_by_space = [
        np.sort(first_rows[(spaces == space_index) & (first_rows >= 0)])
        for space_index in range(len(store.totals))
    ]
    links = links.compress(first_rows[links[2]] <= links[0], 1)
    link_starts = links[0].searchsorted(np.arange(len(node_indices) + 1))

    stored = StoredRows(store.layout, store.node_space_index, spaces, sums, states, states)
    totals = store.totals.copy()
    label_count = store.recent_label_count
    link_chunks = []
    vector_chunks = []
    start = 0
    for position, row in enumerate(row_indices.tolist()):
        rows = slice(start, row)
        earlier_rows = NodeBatch(
            node_indices[rows],
            batch.is_new[rows],
            batch.states[rows].copy(),
            batch.labels[rows],
            batch.is_labeled[rows],
            links[:, link_starts[start] : link_starts[row]] - [[start], [0], [0]],
        )
        changes = compute_changes(stored, earlier_rows, totals, label_count, store.half_life)
        changes.write_rows(store.layout, sums, states)
        label_count += changes.added_label_count
        totals[:, 0] = store.totals[:, 0] + [r.searchsorted(row) for r in added_rows_by_space]
        start = row

        row_links = links[:, link_starts[row] : link_starts[row + 1]]
        row_links = row_links.compress(first_rows[row_links[2]] < row, 1)
        row_links[0] = position
        targets = row_links[2]
        growth = compute_growth(totals, store.fitted_totals)
        link_chunks.append(row_links)
        vector_chunks.append(
            store.encoder.encode(spaces[targets], sums[targets], states[targets], growth)
        )
    return np.concatenate(link_chunks, 1), np.concatenate(vector_chunks)
