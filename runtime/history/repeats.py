"""Recognize events that were added before, in bounded memory."""

import math
import struct
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from hashlib import blake2b
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

RECENT_EVENT_COUNT = 16_384  # the last events added, which are recognized individually
_BATCH_COUNT = 1024  # the last batches, which are recognized by their newest event
_MIN_RESENT_EVENT_COUNT = 16  # fewer events of one timestamp may equal later ones by chance


class Identities(NamedTuple):
    """The texts that distinguish events with the same timestamp.

    Attributes:
        texts: One for each event.
        are_unique: False if distinct events may have the same text and timestamp, as those with an
            empty text always may. Such events are distinguished by their occurrence number in the
            batch. In a *continuation*, the numbers follow those of the remembered events, so every
            such event is new. A single event is a continuation. So is a partly new batch whose
            remembered events have one timestamp, unless it resends that timestamp in full.
    """

    texts: list[str]
    are_unique: bool


class Selection(NamedTuple):
    """The result of `RepeatFilter.select_new_events`.

    Attributes:
        is_new: Shape (event_count,). None if every event is new.
        times_by_digest: The new events to remember, oldest first.
        forgotten_until: The newest timestamp of the new events that are too old to remember.
    """

    is_new: np.ndarray | None
    times_by_digest: dict[int, float]
    forgotten_until: float = -math.inf


def _compute_digest(time: float, identity: str) -> int:
    content = struct.pack("<d", time) + identity.encode(errors="surrogatepass")
    return int.from_bytes(blake2b(content, digest_size=8).digest(), signed=True)


class RepeatFilter:
    """Remembers a digest of the timestamp and the identity of the events that were added last.

    That includes all events of the newest timestamp, and so every row of a static table. A batch
    that has a remembered event overlaps with earlier batches, as a retry or a new export of a table
    does. Its events that are too old to be remembered then count as repeated too.
    """

    def __init__(self) -> None:
        self._recent: OrderedDict[int, float] = OrderedDict()  # timestamps by digest
        self._batches: OrderedDict[int, float] = OrderedDict()
        self._forgotten_until = -math.inf

    def _has_digest(self, digest: int) -> bool:
        return digest in self._recent or digest in self._batches

    def _compute_digests(
        self, times: list[float], identities: Identities, *, is_continuation: bool
    ) -> list[int]:
        """Return each event's digest. See `Identities` for `is_continuation`."""
        texts, are_unique = identities
        digests = list(map(_compute_digest, times, texts))
        if are_unique and all(texts):
            return digests
        numbers: dict[int, int] = {}
        for index, (digest, text) in enumerate(zip(digests, texts, strict=True)):
            if not (are_unique and text):
                number = numbers.get(digest, 0)
                while is_continuation and self._has_digest(digest ^ number):
                    number += 1
                digests[index] = digest ^ number
                numbers[digest] = number + 1
        return digests

    def _select_comparable_events(self, times: np.ndarray) -> np.ndarray:
        """Return the indices of the newest events and of those at a known time, in time order."""
        indices = np.arange(len(times))
        if len(times) > RECENT_EVENT_COUNT:
            stored_times = [*self._recent.values(), *self._batches.values()]
            mask = times <= max(stored_times, default=-math.inf)
            mask[mask] = np.isin(times[mask], stored_times)
            mask |= times >= np.partition(times, -RECENT_EVENT_COUNT)[-RECENT_EVENT_COUNT]
            indices = np.flatnonzero(mask)
        return indices[times[indices].argsort(kind="stable")]

    def select_new_events(
        self, times: np.ndarray, get_identities: Callable[[Any], Identities]
    ) -> Selection:
        """Return which events are new. `get_identities` maps their indices to their identities."""
        if len(times) == 1:
            time = times.item()
            (digest,) = self._compute_digests([time], get_identities([0]), is_continuation=True)
            if self._has_digest(digest):
                return Selection(np.zeros(1, bool), {})
            return Selection(None, {digest: time})

        indices = self._select_comparable_events(times)
        digested_times = times[indices].tolist()
        compute_digests = partial(self._compute_digests, digested_times, get_identities(indices))
        digests = compute_digests(is_continuation=False)
        is_stored = list(map(self._has_digest, digests))
        stored_times = set(compress(digested_times, is_stored))
        overlaps_one_time = len(stored_times) == 1 and not all(is_stored)
        if overlaps_one_time and not self._is_resent(digests, stored_times):
            digests = compute_digests(is_continuation=True)
            is_stored = list(map(self._has_digest, digests))

        min_time = self._forgotten_until if any(is_stored) else -math.inf
        is_new = times > min_time
        times_by_digest: dict[int, float] = {}
        for index, time, digest in zip(indices.tolist(), digested_times, digests, strict=True):
            if time <= min_time or digest in times_by_digest or self._has_digest(digest):
                is_new[index] = False
            else:
                times_by_digest[digest] = time
        is_forgotten = is_new.copy()
        is_forgotten[indices] = False
        forgotten_until = float(times.max(initial=-math.inf, where=is_forgotten))
        return Selection(None if is_new.all() else is_new, times_by_digest, forgotten_until)

    def _is_resent(self, digests: list[int], times: set[float]) -> bool:
        """Return whether `digests` include all of several remembered events at `times`."""
        remembered = {digest for digest, time in self._recent.items() if time in times}
        return len(remembered) >= _MIN_RESENT_EVENT_COUNT and remembered.issubset(digests)

    def remember(self, selection: Selection, watermark: float) -> None:
        """Record that the new events of `selection` were added. Those past `watermark` are kept."""
        if not selection.times_by_digest:
            return
        recent = self._recent
        recent.update(selection.times_by_digest)
        newest_digest, newest_time = next(reversed(selection.times_by_digest.items()))
        if len(selection.times_by_digest) > 1:
            self._batches[newest_digest] = newest_time
            if len(self._batches) > _BATCH_COUNT:
                self._batches.popitem(last=False)
        forgotten_until = max(self._forgotten_until, selection.forgotten_until)
        while len(recent) > RECENT_EVENT_COUNT and next(iter(recent.values())) != newest_time:
            digest, time = recent.popitem(last=False)
            if time > watermark:  # every event up to its time would count as forgotten
                recent[digest] = time
            else:
                forgotten_until = max(forgotten_until, time)
        self._forgotten_until = forgotten_until

    def has_event_before(self, time: float) -> bool:
        """Return whether an event before `time` is known to have been added."""
        oldest_time = min(self._recent.values(), default=math.inf)
        return oldest_time < time or -math.inf < self._forgotten_until < time

    def to_tensors(self) -> dict[str, np.ndarray]:
        """Return the remembered digests and timestamps."""
        tensors = {"forgotten_until": np.array([self._forgotten_until])}
        for name, times_by_digest in (("recent", self._recent), ("batches", self._batches)):
            tensors[f"{name}.digests"] = np.array(list(times_by_digest), np.int64)
            tensors[f"{name}.times"] = np.array(list(times_by_digest.values()), np.float64)
        return tensors

    def load_tensors(self, tensors: Mapping[str, np.ndarray]) -> None:
        """Load the result of `to_tensors` into a new filter."""
        self._forgotten_until = tensors["forgotten_until"].item()
        for name, times_by_digest in (("recent", self._recent), ("batches", self._batches)):
            digests = tensors[f"{name}.digests"].tolist()
            times_by_digest.update(zip(digests, tensors[f"{name}.times"].tolist(), strict=True))
