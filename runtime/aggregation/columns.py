"""The kernels that compute a node's message, and an id's columns and vector.

A node's *state* is [is_labeled, class probabilities, reduced features], in which a label replaces
the probabilities. An entity's state has its frozen embedding in place of the probabilities.

A node sends a *message*, derived from its state, to each id that it links to:

    [1, is_labeled, label code, recent columns, probabilities, reduced features]

The recent columns are [is_labeled, label code] times the label's recency weight. An id's *sums* add
up the messages that it has received, in any order. Training and updates both compute the columns
here, for one id as for many. docs/links.md gives the formula.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ..engines.optional_jit import HAS_NUMBA, compile_kernel, inline_kernel

Array = np.ndarray

GROWTH_CODE_SCALE = 32  # a vector's last value is this multiple of its space's log growth
# This fraction of the class prior is added to a probability before its logarithm is taken.
_PROBABILITY_FLOOR_FRACTION = 0.1
_RECENT_PSEUDO_COUNT = 0.5  # shrinks the recency-weighted label mean toward the class prior


class MessageLayout(NamedTuple):
    """Defines the messages of a model's nodes. Create it with `create_layout`.

    Attributes:
        class_prior: Shape (class_count,).
        label_basis: Maps label indicators to a label code, shape (class_count, code_size).
        prior_code: The mean label code, shape (code_size,).
        is_multilabel: Whether each class has its own probability.
        recent_start: The index of the first recent column. Only entities read those.
        probability_start: The index of the first probability. It equals `recent_start` if there are
            no recent columns.
    """

    class_prior: Array
    label_basis: Array
    prior_code: Array
    is_multilabel: bool
    recent_start: int
    probability_start: int


def create_layout(
    class_prior: Array, label_basis: Array, is_multilabel: bool, has_recency: bool
) -> MessageLayout:
    """Return the layout of messages, with recent columns if `has_recency`."""
    class_prior = np.array(class_prior, np.float32)
    label_basis = np.array(label_basis, np.float32, order="C")
    label_width = 1 + label_basis.shape[1]
    return MessageLayout(
        class_prior,
        label_basis,
        class_prior @ label_basis,
        is_multilabel,
        recent_start=1 + label_width,
        probability_start=1 + label_width * (1 + has_recency),
    )


@inline_kernel
def _multiply(vector: Array, matrix: Array, out: Array) -> None:
    """Write `vector @ matrix` to the start of `out`. `matrix` may have spare rows."""
    if not HAS_NUMBA:  # Numba's `@` requires SciPy, and these loops are slow in Python
        out[: matrix.shape[1]] = vector @ matrix[: len(vector)]
        return
    for j in range(matrix.shape[1]):
        out[j] = 0
    for i, value in enumerate(vector):
        if value:
            for j in range(matrix.shape[1]):
                out[j] += value * matrix[i, j]


@inline_kernel
def write_message(layout: MessageLayout, state: Array, recency_weight: float, out: Array) -> None:
    """Write the message of a node with `state`. Features that `state` lacks are not written."""
    out[0] = 1
    out[1] = state[0]
    label_size = len(layout.class_prior) if state[0] else 0
    _multiply(state[1 : 1 + label_size], layout.label_basis, out[2:])
    for j in range(layout.probability_start - layout.recent_start):
        out[layout.recent_start + j] = recency_weight * out[1 + j]
    for j in range(len(state) - 1):
        out[layout.probability_start + j] = state[1 + j]


@inline_kernel
def _write_label_mean(layout: MessageLayout, labels: Array, factor: float, out: Array) -> int:
    """Write `factor` * Σ(code - prior_code), given sums of [is_labeled, code]. Return its size."""
    for j, prior_value in enumerate(layout.prior_code):
        out[j] = factor * (labels[1 + j] - labels[0] * prior_value)
    return len(layout.prior_code)


@inline_kernel
def _write_observed(
    layout: MessageLayout, is_node: bool, sums: Array, state: Array, growth: Any, out: Array
) -> int:
    """Write an id's aggregates of labels and counts, then those of features. Return their count.

    `growth` has the factors by which an id's mean neighbor count and mean label count have grown
    since training. The link network extrapolates badly, so counts are divided by them.
    """
    class_count = len(layout.class_prior)
    stop = _write_label_mean(layout, sums[1:], 1 / (sums[1] + 1), out)
    out[stop] = math.log1p(sums[0] / growth[0])
    out[stop + 1] = math.log1p(sums[1] / growth[1])
    stop += 2
    if is_node:
        label_weight = state[0] * growth[0] / growth[1]
        label_size = class_count if state[0] else 0
        _multiply(state[1 : 1 + label_size], layout.label_basis, out[stop:])
        for prior_value in layout.prior_code:
            out[stop] = label_weight * (out[stop] - prior_value)
            stop += 1
        out[stop] = label_weight
        stop += 1
    elif layout.recent_start < layout.probability_start:
        recent_labels = sums[layout.recent_start :]
        recent_count = max(recent_labels[0], 0) + _RECENT_PSEUDO_COUNT
        stop += _write_label_mean(layout, recent_labels, 1 / recent_count, out[stop:])
        out[stop] = math.log(recent_count / _RECENT_PSEUDO_COUNT)
        stop += 1
    for feature_sum in sums[layout.probability_start + class_count :]:
        out[stop] = feature_sum / (sums[0] + 1)
        stop += 1
    if is_node:
        for feature in state[1 + class_count :]:
            out[stop] = feature
            stop += 1
    return stop


@inline_kernel
def _to_log_odds(probability: float, prior: float, is_multilabel: bool) -> float:
    floor = _PROBABILITY_FLOOR_FRACTION * prior
    odds = max(probability, 0) + floor
    return math.log(odds / (max(1 - probability, 0) + floor) if is_multilabel else odds)


@inline_kernel
def _write_teacher(
    layout: MessageLayout, is_node: bool, sums: Array, state: Array, out: Array
) -> int:
    """Write an id's blocks of `class_count` columns that derive from predicted probabilities.

    They depend on every training label, so their weights can be fitted only on validation nodes.
    Returns their count.
    """
    class_count = len(layout.class_prior)
    for j, prior in enumerate(layout.class_prior):
        total = sums[layout.probability_start + j] + (state[1 + j] if is_node else prior)
        out[j] = total / (sums[0] + 1)
        out[class_count + j] = _to_log_odds(out[j], prior, layout.is_multilabel)
        out[2 * class_count + j] = state[1 + j]
        if is_node:
            out[3 * class_count + j] = _to_log_odds(state[1 + j], prior, layout.is_multilabel)
    return (4 if is_node else 3) * class_count


def standardize_columns(values: Any, mean: Any, scale: Any) -> Any:
    """Return the z-scores of `values`, about linear up to 2 and logarithmic beyond.

    A rare class's frequency can be 30 standard deviations from the mean.
    """
    return 2 * np.arcsinh((values - mean) * scale / 2)


_standardize_column = inline_kernel(standardize_columns)


@compile_kernel
def build_messages(layout: MessageLayout, states: Array, recency_weights: Array) -> Array:
    """Return a float32 message for each row of `states` and of `recency_weights`."""
    messages = np.empty((len(states), layout.probability_start + states.shape[1] - 1), np.float32)
    for row in range(len(states)):
        write_message(layout, states[row], recency_weights[row], messages[row])
    return messages


@compile_kernel
def write_raw_columns(
    layout: MessageLayout, is_node: bool, is_teacher: bool, sums: Array, states: Array, out: Array
) -> None:
    """Write each id's teacher or observed columns to `out`, unscaled and without growth."""
    for row in range(len(sums)):
        if is_teacher:
            _write_teacher(layout, is_node, sums[row], states[row], out[row])
        else:
            _write_observed(layout, is_node, sums[row], states[row], (1.0, 1.0), out[row])


@compile_kernel
def encode_vectors(
    layout: MessageLayout,
    means: Array,
    scales: Array,
    weights: Array,
    node_space_index: int,
    growth: Array,
    spaces: Array,
    sums: Array,
    states: Array,
) -> Array:
    """Return the int8 vectors of some ids, shape (id_count, vector_size).

    A row's count of links to nodes grows with the graph too. The last value of a node's vector lets
    the link network subtract that growth from its input log(1 + link_count).

    Args:
        layout: Defines `sums`.
        means: The mean of each observed and teacher column, shape (space_count, column_count).
        scales: The inverse standard deviation of each observed column, in the same shape.
        weights: Shape (space_count, column_count, vector_size).
        node_space_index: The space whose ids are nodes, which may be none of these.
        growth: As for `_write_observed`, shape (space_count, 2).
        spaces: Each id's space, shape (id_count,).
        sums: Shape (id_count, message_size).
        states: Shape (id_count, state_size).
    """
    vectors = np.empty((len(sums), weights.shape[2]), np.int8)
    columns = np.empty(weights.shape[1])
    codes = np.empty(weights.shape[2])
    for row, space in enumerate(spaces):
        is_node = space == node_space_index
        start = _write_observed(layout, is_node, sums[row], states[row], growth[space], columns)
        stop = start + _write_teacher(layout, is_node, sums[row], states[row], columns[start:])
        for j in range(start):
            columns[j] = _standardize_column(columns[j], means[space, j], scales[space, j])
        for j in range(start, stop):
            columns[j] -= means[space, j]
        _multiply(columns[:stop], weights[space], codes)
        codes[-1] = GROWTH_CODE_SCALE * math.log(growth[space, 0]) if is_node else 0.0
        for j, code in enumerate(codes):
            vectors[row, j] = round(min(max(code, -127.0), 127.0))
    return vectors
