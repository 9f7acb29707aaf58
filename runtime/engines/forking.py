"""Delay `fork` while another thread is inside BLAS: OpenBLAS's fork handler would hang."""

import os
import threading
import time
from collections.abc import Callable
from functools import wraps

# Bounds the delay: a signal handler may fork inside a call, which then cannot return first.
_TIMEOUT_SECONDS = 10.0
_POLL_SECONDS = 0.0005

_active_calls: list[None] = []  # a counter without a lock: `append` and `pop` are atomic
_fork_lock = threading.Lock()


def delay_fork[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Return `function`, wrapped so that no call overlaps a fork. Calls must not nest."""

    @wraps(function)
    def call_between_forks(*args: P.args, **kwargs: P.kwargs) -> R:
        _active_calls.append(None)
        if _fork_lock.locked():
            _active_calls.pop()
            with _fork_lock:
                _active_calls.append(None)
        try:
            return function(*args, **kwargs)
        finally:
            if _active_calls:  # empty in a child that was forked during this call
                _active_calls.pop()

    return call_between_forks


def _wait_for_active_calls() -> None:
    _fork_lock.acquire()
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while _active_calls and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _reset_in_child() -> None:
    _active_calls.clear()
    _fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_wait_for_active_calls,
        after_in_parent=_fork_lock.release,
        after_in_child=_reset_in_child,
    )
