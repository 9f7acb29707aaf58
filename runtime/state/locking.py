"""A readers-writer lock that costs a reader almost nothing, and survives a fork."""

import os
import threading
import time
import weakref
from collections.abc import Callable
from threading import get_ident
from typing import Any

from ..engines.forking import delay_fork
from ..errors import CmlpError

_POLL_SECONDS = 0.0001
_locks: "weakref.WeakSet[ReadWriteLock]" = weakref.WeakSet()


class ReadWriteLock:
    """`with lock:` reads, and may nest. `run_exclusively` writes.

    A fork waits only for the writes themselves. Waiting for a writer that waits for readers could
    deadlock, since other fork handlers hold locks that readers need.

    Attributes:
        writer_mutex: Serializes writers while they prepare a write, which does not block readers.
    """

    def __init__(self) -> None:
        self.writer_mutex = threading.RLock()
        self._reader_mutex = threading.Lock()  # a writer holds it to block new readers
        self._readers: list[int] = []  # thread ids; list operations are atomic
        self._blocks_readers = False
        self._is_writing = False
        _locks.add(self)

    def __enter__(self) -> None:
        self._readers.append(get_ident())
        if self._blocks_readers and self._readers.count(thread_id := get_ident()) == 1:
            self._readers.remove(thread_id)
            with self._reader_mutex:
                self._check_complete()
                self._readers.append(thread_id)

    def __exit__(self, error_type: Any, error: Any, traceback: Any) -> None:
        self._readers.remove(get_ident())

    def run_exclusively[T](self, write: Callable[[], T]) -> T:
        """Wait until the readers have left, then return `write()`, which must not take the lock."""
        with self.writer_mutex, self._reader_mutex:
            self._check_complete()
            try:
                self._blocks_readers = True
                while self._readers:
                    time.sleep(_POLL_SECONDS)
                return self._run_write(write)
            finally:
                self._blocks_readers = False

    @delay_fork
    def _run_write[T](self, write: Callable[[], T]) -> T:
        try:
            self._is_writing = True
            return write()
        finally:
            self._is_writing = False

    def _check_complete(self) -> None:
        """Raise `CmlpError` in a child whose fork timed out while it waited for a write."""
        if self._is_writing:
            raise CmlpError(
                "this process was forked during a long update, so its copy of the model is "
                "incomplete: load the model again"
            )

    def _reset_in_child(self) -> None:
        """Forget the other threads, which do not exist after a fork."""
        self.writer_mutex = threading.RLock()
        self._reader_mutex = threading.Lock()
        self._readers[:] = [reader for reader in self._readers if reader == get_ident()]
        self._blocks_readers = self._is_writing


def _reset_locks_in_child() -> None:
    for lock in _locks:
        lock._reset_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_locks_in_child)
