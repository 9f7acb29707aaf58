"""Events as arrays, the constants of their decay, and a queue of them in time order."""

from typing import NamedTuple

import numpy as np

HALF_LIFE_RATIO = 4  # between consecutive levels
# An id whose newest event is this many of the longest half-lives old counts as unknown.
EXPIRY_HALF_LIFE_COUNT = 8


class EventBatch(NamedTuple):
    """Parsed events, each a column of these arrays.

    Attributes:
        times: The time from which each event is known, shape (event_count,).
        slots: Each event's state row under each key, shape (key_count, event_count).
        values: Centered float32 values, shape (value_count, event_count). Value 0 is always 1.
    """

    times: np.ndarray
    slots: np.ndarray
    values: np.ndarray

    def take(self, indices: np.ndarray) -> "EventBatch":
        """Return a copy of the events at `indices`."""
        return EventBatch(*(array.take(indices, -1) for array in self))


class EventQueue:
    """The events `buffer[start:stop]`, sorted by time. Appending in order takes constant time."""

    def __init__(self, key_count: int, value_count: int) -> None:
        self.buffer = EventBatch(
            np.empty(0), np.empty((key_count, 0), np.int64), np.empty((value_count, 0), np.float32)
        )
        self.start = 0
        self.stop = 0

    def to_batch(self) -> EventBatch:
        """Return a copy of the queued events."""
        return self.buffer.take(np.arange(self.start, self.stop))

    def push(self, events: EventBatch) -> None:
        """Insert `events`, in any order. The queue may keep their arrays."""
        times, slots, values = self.buffer
        stop = self.stop
        if len(events.times) == 1 and 0 < stop < len(times) and times[stop - 1] <= events.times[0]:
            times[stop] = events.times[0]
            slots[:, stop] = events.slots[:, 0]
            values[:, stop] = events.values[:, 0]
            self.stop += 1
            return
        spare_count = stop - self.start + 64 if len(events.times) == 1 else 0
        if self.start < stop:
            pairs = zip(self.to_batch(), events, strict=True)
            events = EventBatch(*(np.concatenate(pair, -1) for pair in pairs))
        self.start = 0
        self.stop = len(events.times)
        if spare_count or (events.times[1:] < events.times[:-1]).any():
            order = events.times.argsort(kind="stable")
            events = events.take(np.concatenate([order, np.zeros(spare_count, np.int64)]))
        self.buffer = events

    def find_stop(self, time: float) -> int:
        """Return the index in `buffer` after the last event before `time`."""
        return self.start + int(self.buffer.times[self.start : self.stop].searchsorted(time))
