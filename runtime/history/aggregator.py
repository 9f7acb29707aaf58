"""`DecayedAggregator`: time-decayed sums of one table's events, for each id under each key."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from itertools import compress, count, repeat
from typing import Any, NamedTuple, Self

import numpy as np

from .attributes import pack_ids, unpack_ids
from .events import EXPIRY_HALF_LIFE_COUNT, EventBatch, EventQueue
from .fields import IdColumn, expand_values

RECENCY = -1  # the `Aggregate.value_index` of the time since an id's newest event
COUNT = 0  # the `Aggregate.value_index` of the number of an id's events
_MAX_REPLAYED_EVENT_COUNT = 512  # queued events before a query; more are folded into a cached copy
_FIRST_QUERY = np.zeros(1, np.int64)


class Aggregate(NamedTuple):
    """One feature: a statistic of the events that have a row's id under one key.

    Attributes:
        key_index: The key's index in `SourceSpec.keys`.
        value_index: `RECENCY`, `COUNT`, or the row of `EventBatch.values` to average.
        level: 0 for the events of the newest timestamp. Level 1 has the longest half-life.
        is_presence: Divide the value's sum by itself instead of the count. For an indicator that is
            not centered, this tells whether any event had it.
    """

    key_index: int
    value_index: int
    level: int = 0
    is_presence: bool = False


class DecayedAggregator:
    """Computes `aggregates` as of any time from the watermark on.

    Events before the watermark are folded into the sums. The others wait in a queue, so that a
    query does not see an event at its own timestamp, or a label that is not yet known.

    An id's *slot* is the index of its state row. `kernels` describes those rows and the levels.

    Args:
        aggregates: Sorted by key.
        key_count: The number of keys.
        value_count: The rows of `EventBatch.values`.
        half_life: The half-life of level 1, in the unit of the times.
        level_count: The number of levels, including level 0.

    Attributes:
        queue: The events that are not in the sums.
        watermark: The newest timestamp that was added, apart from outliers.
        folded_until: The newest timestamp in the sums.
    """

    def __init__(
        self,
        aggregates: Sequence[Aggregate],
        key_count: int,
        value_count: int,
        half_life: float,
        level_count: int,
    ) -> None:
        sums_by_key: list[dict[tuple[int, int], int]] = [{} for _ in range(key_count)]
        features = []
        for key_index, value_index, level, is_presence in aggregates:
            if not (0 <= key_index < key_count and 0 <= level < level_count):
                raise ValueError(f"an aggregate has the key {key_index} and the level {level}")
            if not RECENCY <= value_index < value_count:
                raise ValueError(f"an aggregate has the value index {value_index}")
            index_by_sum = sums_by_key[key_index]
            sum_index = divisor_index = -1
            if value_index != RECENCY:
                sum_index = index_by_sum.setdefault((level, value_index), len(index_by_sum))
            if value_index > COUNT:
                divisor = value_index if is_presence else COUNT
                divisor_index = index_by_sum.setdefault((level, divisor), len(index_by_sum))
            features.append((key_index, sum_index, divisor_index))
        self._features = np.array(features, np.int64).reshape(-1, 3)
        sums = np.full((key_count, max(map(len, sums_by_key), default=0), 2), -1, np.int64)
        for key_sums, index_by_sum in zip(sums, sums_by_key, strict=True):
            key_sums[: len(index_by_sum)] = np.reshape(list(index_by_sum), (-1, 2))
        self._parameters = (sums, float(half_life), level_count)  # arguments of both kernels
        self._sum_count = sums.shape[1]
        self._expiry_age = EXPIRY_HALF_LIFE_COUNT * half_life
        self._slot_by_id: list[dict[str, int]] = [{} for _ in range(key_count)]
        self._slot_count = 1
        self._state = self._create_rows(1)
        self.queue = EventQueue(key_count, value_count)
        self.watermark = -math.inf
        self.folded_until = -math.inf
        self._cached_fold: tuple[np.ndarray, int] | None = None  # as `_fold_ahead` returns

    @cached_property
    def _kernels(self) -> Any:
        from . import kernels  # imports Numba, which a caller with feature arrays does not need

        return kernels

    def _create_rows(self, row_count: int) -> np.ndarray:
        rows = np.zeros((row_count, 1 + self._sum_count))
        rows[:, 0] = -math.inf
        return rows

    def find_slots(
        self, keys: Sequence[IdColumn], row_count: int, *, register_ids: bool = False
    ) -> np.ndarray:
        """Return the state row of each id, shape (key_count, row_count).

        A missing id has row 0. So has an unknown one, unless `register_ids` gives it an empty row.
        """
        slots = np.empty((len(keys), row_count), np.int64)
        for key_index, (ids, codes) in enumerate(keys):
            slot_by_id = self._slot_by_id[key_index]
            if len(ids) == 1 and ids[0] in slot_by_id:
                slots[key_index] = slot_by_id[ids[0]]
                continue
            id_slots = np.fromiter(map(slot_by_id.get, ids, repeat(0)), np.int64, len(ids))
            if register_ids:
                indices = (id_slots == 0).nonzero()[0]
                new_ids = [ids[index] for index in indices.tolist()]
                self._register_ids(slot_by_id, dict.fromkeys(filter(None, new_ids)))
                id_slots[indices] = list(map(slot_by_id.get, new_ids, repeat(0)))
            slots[key_index] = expand_values(id_slots, codes)
        return slots

    def _register_ids(self, slot_by_id: dict[str, int], new_ids: Collection[str]) -> None:
        slot_by_id.update(zip(new_ids, count(self._slot_count), strict=False))
        self._slot_count += len(new_ids)
        if (missing_count := self._slot_count - len(self._state)) > 0:
            added_rows = self._create_rows(max(missing_count, len(self._state) // 2))
            self._state = np.concatenate([self._state, added_rows])

    def add_events(self, events: EventBatch, watermark: float) -> None:
        """Add `events`, and raise the watermark to at least `watermark`."""
        self._cached_fold = None
        self.watermark = watermark = max(self.watermark, watermark)
        if len(events.times) > 1 and (is_due := events.times < watermark).any():
            queued_events = events.take(np.flatnonzero(~is_due))
            newest_time = events.times.max(initial=self.folded_until, where=is_due)
            self.folded_until = float(newest_time)
            events.slots[:, ~is_due] = 0  # the kernel skips slot 0
            self._kernels.fold_events(self._state, *self._parameters, *events, 0, len(is_due))
            events = queued_events
        queue = self.queue
        if len(events.times):
            queue.push(events)
        if queue.start < queue.stop and queue.buffer.times[queue.start] < watermark:
            stop = queue.find_stop(watermark)
            self._kernels.fold_events(
                self._state, *self._parameters, *queue.buffer, queue.start, stop
            )
            self.folded_until = max(self.folded_until, float(queue.buffer.times[stop - 1]))
            queue.start = stop

    def _fold_ahead(self, limit: float) -> tuple[np.ndarray, int]:
        """Return a state with most queued events before `limit`, and the index of the next one.

        Without updates the watermark stands still, and every query would replay the whole queue.
        """
        queue = self.queue
        stop = queue.find_stop(limit)
        state, start = cached = self._cached_fold or (self._state, queue.start)
        if start > stop:
            return self._state, queue.start
        if stop - start > _MAX_REPLAYED_EVENT_COUNT:
            state = state.copy()  # other threads may be reading it
            self._kernels.fold_events(state, *self._parameters, *queue.buffer, start, stop)
            self._cached_fold = cached = (state, stop)
        return cached

    def compute_features(
        self,
        slots: np.ndarray,
        times: np.ndarray,
        limits: np.ndarray,
        output: np.ndarray,
        output_offset: int,
    ) -> None:
        """Write the aggregates of each query to `output`, from the column `output_offset` on.

        Args:
            slots: From `find_slots`.
            times: The queries' timestamps, shape (query_count,).
            limits: A query sees the sums, and the queued events before its limit.
            output: float32 zeros, which are the features of an id without events.
            output_offset: The column of the first aggregate.
        """
        queue = self.queue
        order = _FIRST_QUERY if len(limits) == 1 else limits.argsort(kind="stable")
        state = self._state
        start = queue.start
        if len(order) and queue.stop - start > _MAX_REPLAYED_EVENT_COUNT:
            state, start = self._fold_ahead(limits[order[0]])
        self._kernels.replay_events(
            state,
            *self._parameters,
            *queue.buffer,
            start,
            queue.stop,
            order,
            limits,
            times,
            slots,
            self._features,
            output,
            output_offset,
        )

    def load_ids(self, other: Self, keys: Sequence[IdColumn], row_count: int) -> None:
        """Copy the sums and queued events that `other` has for `keys` to this new aggregator."""
        self.watermark = other.watermark
        self.folded_until = other.folded_until
        if other._slot_count == 1:
            return
        other_slots = other.find_slots(keys, row_count)
        slots = self.find_slots(keys, row_count, register_ids=True) * (other_slots > 0)
        self._state[slots] = other._state[other_slots]
        slot_by_other_slot = np.zeros(other._slot_count, np.int64)
        slot_by_other_slot[other_slots] = slots
        queued = other.queue.to_batch()
        self.queue.push(queued._replace(slots=slot_by_other_slot[queued.slots]))

    def to_tensors(self) -> dict[str, np.ndarray]:
        """Return the state, without the ids that have expired by the newest folded event."""
        queued = self.queue.to_batch()
        is_kept = self._state[:, 0] > self.folded_until - self._expiry_age
        is_kept[queued.slots] = True
        tensors = {}
        slot_blocks = [np.zeros(1, np.int64)]
        for key_index, slot_by_id in enumerate(self._slot_by_id):
            slots = np.fromiter(slot_by_id.values(), np.int64, len(slot_by_id))
            tensors[f"ids.{key_index}"] = pack_ids(list(compress(slot_by_id, is_kept[slots])))
            slot_blocks.append(slots[is_kept[slots]])
        kept_slots = np.concatenate(slot_blocks)
        new_slots = np.zeros(len(self._state), np.int64)
        new_slots[kept_slots] = np.arange(len(kept_slots))
        return tensors | {
            "state": self._state[kept_slots[1:]],
            "clock": np.array([self.watermark, self.folded_until]),
            "queue.times": queued.times,
            "queue.slots": new_slots[queued.slots],
            "queue.values": queued.values,
        }

    def load_tensors(self, tensors: Mapping[str, np.ndarray]) -> None:
        """Load the result of `to_tensors` into a new aggregator. Raises ValueError if invalid."""
        for key_index, slot_by_id in enumerate(self._slot_by_id):
            self._register_ids(slot_by_id, unpack_ids(tensors[f"ids.{key_index}"]))
        if tensors["state"].shape != (self._slot_count - 1, self._state.shape[1]):
            raise ValueError(f"a history's state has the shape {tensors['state'].shape}")
        self._state[1 : self._slot_count] = tensors["state"]
        self.watermark, self.folded_until = tensors["clock"].tolist()
        queued = EventBatch(*(tensors[f"queue.{name}"].copy() for name in EventBatch._fields))
        for array, empty in zip(queued, self.queue.buffer, strict=True):
            if (array.dtype, array.shape) != (empty.dtype, (*empty.shape[:-1], len(queued.times))):
                raise ValueError(f"a history's queue is {array.dtype} of shape {array.shape}")
        if ((queued.slots < 0) | (queued.slots >= self._slot_count)).any():
            raise ValueError("a history's queue refers to a missing id")
        self.queue.push(queued)
