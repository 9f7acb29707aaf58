"""Running items on the thread pool."""

import threading
from concurrent.futures import ThreadPoolExecutor

from runtime.engines import threads


def test_run_parallel_if_in_pool_uses_an_idle_thread_only_from_the_pool(monkeypatch):
    pool = ThreadPoolExecutor(2, initializer=threads._mark_pool_thread)
    monkeypatch.setattr(threads, "_get_pool", lambda: pool)
    monkeypatch.setattr(threads, "_get_pool_size", lambda: 2)
    barrier = threading.Barrier(2, timeout=60)  # raises unless two threads reach it
    thread_ids = []
    with pool:
        pool.submit(threads.run_parallel_if_in_pool, lambda _: barrier.wait(), range(2)).result()
        threads.run_parallel_if_in_pool(
            lambda _: thread_ids.append(threading.get_ident()), range(3)
        )
    assert thread_ids == [threading.get_ident()] * 3
