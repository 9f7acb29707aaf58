"""The kernels that turn a batch of rows into new sums. They change no stored value."""

import math

import numpy as np

from ..engines.optional_jit import compile_kernel, inline_kernel
from .columns import MessageLayout, write_message

Array = np.ndarray

# A change in growth or decay re-encodes every vector, so both are rounded to steps of 2**(1/4).
_STEPS_PER_DOUBLING = 4


@inline_kernel
def _add_row(row: Array, factor: float, out: Array) -> None:
    for j, value in enumerate(row):
        out[j] += factor * value


@inline_kernel
def _copy_row(row: Array, out: Array) -> None:
    for j, value in enumerate(row):
        out[j] = value


@inline_kernel
def _compute_recency_weight(label_count: int, newest_label_count: int, half_life: float) -> float:
    step = label_count * _STEPS_PER_DOUBLING // half_life
    newest_step = newest_label_count * _STEPS_PER_DOUBLING // half_life
    return math.exp2((step - newest_step) / _STEPS_PER_DOUBLING)


@compile_kernel
def apply_labels(
    layout: MessageLayout,
    stored_states: Array,
    node_indices: Array,
    is_new: Array,
    states: Array,
    labels: Array,
    is_labeled: Array,
    label_count: int,
    half_life: float,
) -> tuple[Array, Array, int, float]:
    """Turn the batch's `states` into those after the update, and compute its rows' messages.

    Several rows of one node all get the last label, and only the first counts as changed. A node
    that the model has sends only the change in its message.

    Args:
        layout: Defines the messages.
        stored_states: The model's nodes, which may lack the reduced features.
        node_indices: Each row's index in `stored_states`, or a distinct negative number.
        is_new: Whether a row adds its node.
        states: Each row's state without a label.
        labels: Label indicators, shape (row_count, class_count).
        is_labeled: Shape (row_count,).
        label_count: The recent labels that earlier updates have added.
        half_life: As in `Aggregation`. With 0, the labels stay out of the recent columns.

    Returns:
        The messages, a mask of the rows that change their node, the number of new labels, and the
        factor by which those decay the stored recent columns.
    """
    row_count = len(states)
    first_row_by_node = {}
    label_rows = np.empty(row_count, np.int64)  # the row whose label each row gets, or -1
    for row, node in enumerate(node_indices):
        label_rows[row] = -1
        if node not in first_row_by_node:
            first_row_by_node[node] = row
        if is_labeled[row]:
            label_rows[first_row_by_node[node]] = row
        if node >= 0 and not is_new[row]:
            _copy_row(stored_states[node], states[row])

    newest_label_count = label_count
    for row, label_row in enumerate(label_rows):
        if label_row >= 0:
            is_different = not states[row, 0]
            for j, indicator in enumerate(labels[label_row]):
                is_different |= states[row, 1 + j] != indicator
            label_rows[row] = label_row if is_different else -1
            newest_label_count += is_different

    messages = np.zeros((row_count, layout.probability_start + states.shape[1] - 1), np.float32)
    old_message = np.empty(messages.shape[1], np.float32)
    is_changed = np.empty(row_count, np.bool_)
    added_count = 0
    for row, label_row in enumerate(label_rows):
        is_changed[row] = is_new[row] or label_row >= 0
        weight = 0.0
        if label_row >= 0:
            added_count += 1
            if half_life:
                weight = _compute_recency_weight(
                    label_count + added_count, newest_label_count, half_life
                )
            write_message(layout, states[row], weight, old_message)
            states[row, 0] = 1
            _copy_row(labels[label_row], states[row, 1:])
        if is_changed[row]:
            write_message(layout, states[row], weight, messages[row])
            if not is_new[row]:
                _add_row(old_message, -1.0, messages[row])
        else:
            _copy_row(states[first_row_by_node[node_indices[row]]], states[row])
    decay = _compute_recency_weight(label_count, newest_label_count, half_life) if half_life else 1
    return messages, is_changed, added_count, decay


@compile_kernel
def add_messages(
    layout: MessageLayout,
    node_space_index: int,
    stored_spaces: Array,
    stored_sums: Array,
    stored_states: Array,
    decay: float,
    node_indices: Array,
    is_new: Array,
    is_changed: Array,
    row_states: Array,
    messages: Array,
    links: Array,
    totals: Array,
) -> tuple[Array, Array, Array, Array]:
    """Return the indices of the vectors that a batch changes, with their spaces, sums and states.

    A link from a new row to a node is a new edge, along which both nodes send a message. A
    duplicate link counts once.

    Args:
        layout: Defines the messages.
        node_space_index: The space of the rows' nodes. They have vectors if `totals` has its row.
        stored_spaces: The space of each vector, including those that the batch adds.
        stored_sums: Likewise, their sums.
        stored_states: Likewise, their states.
        decay: The factor for the recent columns of `stored_sums`.
        node_indices: As for `apply_labels`.
        is_new: As for `apply_labels`.
        is_changed: From `apply_labels`.
        row_states: From `apply_labels`.
        messages: From `apply_labels`.
        links: As `collect_links` returns.
        totals: Each space's counts of ids, links and labeled links. The last two are increased.
    """
    has_node_vectors = node_space_index < len(totals)
    position_by_vector = {}
    vector_indices = np.empty(len(node_indices) + links.shape[1], np.int64)
    count = 0
    for i in range(len(vector_indices)):
        if i < len(node_indices):
            row = i
            vector_index = node_indices[i] if has_node_vectors else -1
        else:
            row = links[0, i - len(node_indices)]
            vector_index = links[2, i - len(node_indices)]
        if vector_index >= 0 and is_changed[row] and vector_index not in position_by_vector:
            position_by_vector[vector_index] = count
            vector_indices[count] = vector_index
            count += 1

    vector_indices = vector_indices[:count]
    spaces = np.empty(count, np.int64)
    sums = np.empty((count, stored_sums.shape[1]), np.float32)
    states = np.empty((count, stored_states.shape[1]), np.float32)
    for position, vector_index in enumerate(vector_indices):
        spaces[position] = stored_spaces[vector_index]
        _copy_row(stored_sums[vector_index], sums[position])
        _copy_row(stored_states[vector_index], states[position])
        for j in range(layout.recent_start, layout.probability_start):
            sums[position, j] *= decay
    for row, node in enumerate(node_indices):
        if has_node_vectors and is_changed[row]:
            _copy_row(row_states[row], states[position_by_vector[node]])

    edge_message = np.empty(sums.shape[1], np.float32)
    link_by_key = {}
    for link, target in enumerate(links[2]):
        row = links[0, link]
        if target < 0 or not is_changed[row] or (has_node_vectors and target == node_indices[row]):
            continue
        position = position_by_vector[target]
        space = spaces[position]
        is_edge = is_new[row] and space == node_space_index
        source = position_by_vector[node_indices[row]] if is_edge else count + row
        key = max(source, position) * count + min(source, position)
        if key in link_by_key:
            continue
        link_by_key[key] = link
        if is_edge:
            for sender, receiver in ((source, position), (position, source)):
                write_message(layout, states[sender], 0.0, edge_message)
                _add_row(edge_message, 1.0, sums[receiver])
                _add_row(edge_message[:2], 1.0, totals[space, 1:])
        else:
            _add_row(messages[row], 1.0, sums[position])
            _add_row(messages[row, :2], 1.0, totals[space, 1:])
    return vector_indices, spaces, sums, states


@compile_kernel
def compute_growth(totals: Array, fitted_totals: Array) -> Array:
    """Return the factors by which each space's links and labels per id have grown, in steps."""
    growth = np.empty((len(totals), 2))
    steps = np.empty(3)
    for space in range(len(totals)):
        for j in range(3):
            ratio = (totals[space, j] + 1) / (fitted_totals[space, j] + 1)
            steps[j] = round(_STEPS_PER_DOUBLING * math.log2(ratio))
        for j in range(2):
            growth[space, j] = math.exp2((steps[1 + j] - steps[0]) / _STEPS_PER_DOUBLING)
    return growth
