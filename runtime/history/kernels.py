"""The loops over events and queries. Numba compiles them; without it they run as Python.

Each id has a *state row*: the time of its newest event, then its sums as of that time. With
`level, column = sums[key, j]`, sum j adds `values[column]` of each event, times `decays[level]` for
the event's age:

- level 0 weights the events of the newest timestamp by 1, and all others by 0
- level 1 has the longest half-life, and each further level a quarter of the one before

State row 0 stands for every missing or unknown id, and is never written.
"""

import math

import numpy as np

from ..engines.optional_jit import compile_kernel, inline_kernel
from .events import EXPIRY_HALF_LIFE_COUNT, HALF_LIFE_RATIO

PSEUDO_COUNT = 0.5  # shrinks a mean of few or old events toward 0, the mean of all events
NO_INDEX = -1
_MIN_DECAY = 1e-9  # smaller weights would lead to subnormal numbers, which are slow


@inline_kernel
def _compute_decays(age: float, half_life: float, decays: np.ndarray) -> None:
    decays[0] = age == 0
    decay = 0.0 if age > EXPIRY_HALF_LIFE_COUNT * half_life else math.exp2(-age / half_life)
    for level in range(1, len(decays)):
        decays[level] = decay
        decay = decay**HALF_LIFE_RATIO if decay > _MIN_DECAY else 0.0


@inline_kernel
def _add_event(
    state: np.ndarray,
    row: int,
    key: int,
    time: float,
    values: np.ndarray,
    event: int,
    sums: np.ndarray,
    half_life: float,
    decays: np.ndarray,
) -> None:
    """Add `values[:, event]` to `state[row]`. The order of events does not change the result."""
    gap = time - state[row, 0]
    _compute_decays(abs(gap), half_life, decays)
    state[row, 0] = max(state[row, 0], time)
    for j in range(sums.shape[1]):
        level = sums[key, j, 0]
        if level == NO_INDEX:
            break
        value = values[sums[key, j, 1], event]
        if gap > 0:
            state[row, 1 + j] = state[row, 1 + j] * decays[level] + value
        else:
            state[row, 1 + j] += decays[level] * value


@compile_kernel
def fold_events(
    state: np.ndarray,
    sums: np.ndarray,
    half_life: float,
    level_count: int,
    times: np.ndarray,
    slots: np.ndarray,
    values: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Add the events from `start` to `stop` to `state`.

    Args:
        state: Shape (slot_count, 1 + sum_count).
        sums: Shape (key_count, sum_count, 2). A key with fewer sums is padded with `NO_INDEX`.
        half_life: The half-life of level 1.
        level_count: The number of levels, including level 0.
        times: Shape (event_count,).
        slots: Each event's state row under each key, shape (key_count, event_count).
        values: Shape (value_count, event_count).
        start: The index of the first event.
        stop: The index after the last event.
    """
    decays = np.empty(level_count)
    for event in range(start, stop):
        for key in range(len(slots)):
            if slots[key, event]:
                row = slots[key, event]
                _add_event(state, row, key, times[event], values, event, sums, half_life, decays)


@compile_kernel
def replay_events(
    state: np.ndarray,
    sums: np.ndarray,
    half_life: float,
    level_count: int,
    times: np.ndarray,
    slots: np.ndarray,
    values: np.ndarray,
    start: int,
    stop: int,
    query_order: np.ndarray,
    query_limits: np.ndarray,
    query_times: np.ndarray,
    query_slots: np.ndarray,
    features: np.ndarray,
    output: np.ndarray,
    output_offset: int,
) -> None:
    """Write each query's features, from `state` and the events before its limit.

    `state` is not changed. The first arguments are those of `fold_events`, with sorted `times`.

    Args:
        query_order: The indices of the queries to answer, by ascending limit.
        query_limits: A query sees the events before its limit. Shape (query_count,).
        query_times: The time to which a query's sums decay. Shape (query_count,).
        query_slots: Shape (key_count, query_count).
        features: Rows of (key, sum index, index of the sum to divide by), sorted by key. Without
            a divisor, the feature is log(1 + sum). Without a sum, it is the newest event's recency.
        output: Zeros, shape (query_count, column_count).
        output_offset: The column of the first feature.
    """
    copy_index_by_slot = {0: 0}
    for query in query_order:
        for key in range(len(query_slots)):
            if query_slots[key, query] not in copy_index_by_slot:
                copy_index_by_slot[query_slots[key, query]] = len(copy_index_by_slot)
    copies = np.empty((len(copy_index_by_slot), state.shape[1]))
    for slot, row in copy_index_by_slot.items():
        for j in range(state.shape[1]):
            copies[row, j] = state[slot, j]

    decays = np.empty(level_count)
    expiry = EXPIRY_HALF_LIFE_COUNT * half_life
    time_unit = half_life / HALF_LIFE_RATIO ** (level_count - 1)
    event = start
    for query in query_order:
        while event < stop and times[event] < query_limits[query]:
            for key in range(len(slots)):
                if slots[key, event] and slots[key, event] in copy_index_by_slot:
                    row = copy_index_by_slot[slots[key, event]]
                    _add_event(
                        copies, row, key, times[event], values, event, sums, half_life, decays
                    )
            event += 1
        key = NO_INDEX
        row = 0
        age = 0.0
        for i in range(len(features)):
            if features[i, 0] != key:
                key = features[i, 0]
                row = copy_index_by_slot[query_slots[key, query]]
                age = max(query_times[query] - copies[row, 0], 0.0)
                _compute_decays(age, half_life, decays)
                decays[0] = 1
            if age > expiry:
                continue
            sum_index = features[i, 1]
            divisor_index = features[i, 2]
            if sum_index == NO_INDEX:
                feature = math.log((expiry + time_unit) / (age + time_unit))
            else:
                decay = decays[sums[key, sum_index, 0]]
                total = decay * copies[row, 1 + sum_index]
                if divisor_index == NO_INDEX:
                    feature = math.log1p(total)
                else:
                    feature = total / (decay * copies[row, 1 + divisor_index] + PSEUDO_COUNT)
            output[query, output_offset + i] = feature
