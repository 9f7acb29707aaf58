"""The number of usable CPU cores, and the process-wide thread pool."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING

from . import cgroups

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

_QUEUED_ITEM_COUNT = 2  # keep the pool busy while the caller of `map_parallel` reads or writes


class _ThreadState(threading.local):
    is_pool_thread = False


_thread_state = _ThreadState()


def get_core_count() -> int:
    """Return the number of cores within this process's CPU affinity and cgroup quota."""
    core_count = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        core_count = len(os.sched_getaffinity(0))
    return min(core_count, cgroups.get_cpu_limit() or core_count)


@cache
def _get_pool_size() -> int:
    """Return the core count, capped by OPENBLAS_NUM_THREADS and OMP_NUM_THREADS."""
    settings = (os.environ.get(name, "") for name in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"))
    thread_limits = [int(setting) for setting in settings if setting.isdecimal()]
    return max(min([get_core_count(), *thread_limits]), 1)


def get_thread_count() -> int:
    """Return how many threads the caller may use: 1 on a pool thread, so tasks do not nest."""
    return 1 if _thread_state.is_pool_thread else _get_pool_size()


def _mark_pool_thread() -> None:
    _thread_state.is_pool_thread = True


@cache
def _get_pool() -> "ThreadPoolExecutor":
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(_get_pool_size(), "cmlp", initializer=_mark_pool_thread)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_pool.cache_clear)


def try_submit(task: Callable[[], None]) -> "Future[None] | None":
    """Submit `task` to the pool, or return None if it rejects it, as after the main thread ends."""
    try:
        return _get_pool().submit(task)
    except RuntimeError:
        return None


def run_parallel[T](
    process_item: Callable[[T], None], items: Sequence[T], *, allow_nesting: bool = False
) -> None:
    """Call `process_item` on every item, on the calling thread and on the pool.

    The caller never waits for a pool task that has not started. An exception skips the items that
    have not started. If several calls raise, the exception of the lowest item index propagates.
    With `allow_nesting`, a pool thread also uses the others, which pays off for slow items.
    """
    queue = iter(enumerate(items))
    error_by_index: dict[int, Exception] = {}

    def drain_queue() -> None:
        for index, item in queue:
            try:
                process_item(item)
            except Exception as error:
                error_by_index[index] = error
                deque(queue, maxlen=0)  # exhausts the iterator for every thread

    thread_count = _get_pool_size() if allow_nesting else get_thread_count()
    futures = [try_submit(drain_queue) for _ in range(min(thread_count, len(items)) - 1)]
    try:
        drain_queue()
    finally:
        deque(queue, maxlen=0)
        for future in futures:
            if future and not future.cancel():
                future.result()
    if error_by_index:
        raise error_by_index[min(error_by_index)]


def run_parallel_if_in_pool[T](process_item: Callable[[T], None], items: Sequence[T]) -> None:
    """Call `process_item` on every item: serially, or on a pool thread with the idle ones."""
    if _thread_state.is_pool_thread:
        run_parallel(process_item, items, allow_nesting=True)
        return
    for item in items:
        process_item(item)


def map_parallel[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield `function(item)` in order, computing one item per pool thread and a few more ahead.

    The pool works while the caller produces the next item or consumes the last result.
    """
    if get_thread_count() == 1:
        yield from map(function, items)
        return
    pending: deque[Future[R]] = deque()
    for item in items:
        pending.append(_get_pool().submit(function, item))
        if len(pending) > _get_pool_size() + _QUEUED_ITEM_COUNT:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
