"""A worker thread that busy-waits between short batches that arrive in quick succession.

Waking a sleeping thread takes about as long as such a batch, and so does waiting for the GIL. The
worker therefore stays inside the kernel, where it polls a `mailbox` for parts of a batch.
"""

import os
import threading
import time

import numpy as np

from .. import threads
from . import kernels


class _SpinWorker:
    """Lends one pool thread to one caller at a time."""

    def __init__(self) -> None:
        self._mailbox = np.zeros(kernels.MAILBOX_SHAPE, np.int64)
        self._caller_lock = threading.Lock()
        self._is_running = False
        self._last_end_time = 0.0

    def acquire_mailbox(self, max_idle_seconds: float) -> np.ndarray | None:
        """Start the worker if necessary, and return its mailbox, or None to run without it.

        The result is None if another caller has the mailbox, or if the previous batch ended more
        than `max_idle_seconds` ago. In every case, `release_mailbox` must follow the batch.
        """
        is_in_time = time.perf_counter() - self._last_end_time <= max_idle_seconds
        if not (is_in_time and self._caller_lock.acquire(False)):
            return None
        if not self._is_running:
            self._is_running = True
            threads.try_submit(self._serve_tasks)
        return self._mailbox

    def release_mailbox(self, mailbox: np.ndarray | None) -> None:
        """Record the end of a batch. `mailbox` is the result of `acquire_mailbox`."""
        self._last_end_time = time.perf_counter()
        if mailbox is not None:
            self._caller_lock.release()

    def _serve_tasks(self) -> None:
        kernels.serve_tasks(self._mailbox)
        self._is_running = False


spin_worker = _SpinWorker()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=spin_worker.__init__)  # type: ignore[misc]
