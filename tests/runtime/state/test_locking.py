"""The readers-writer lock, across threads and forks."""

import threading

from runtime.state.locking import ReadWriteLock
from tests.support import run_python

PROGRAM = """
import os, threading
from runtime import CmlpError
from runtime.engines import forking
from runtime.state.locking import ReadWriteLock

forking._TIMEOUT_SECONDS = 0.05
lock = ReadWriteLock()
started, finished = threading.Event(), threading.Event()
write = lambda: (started.set(), finished.wait())
threading.Thread(target=lock.run_exclusively, args=[write]).start()
started.wait()
if not (process_id := os.fork()):
    try:
        with lock:
            print("read", flush=True)
    except CmlpError as error:
        print(error, flush=True)
    os._exit(0)
os.waitpid(process_id, 0)
finished.set()
"""


def test_write_waits_for_a_reader_that_may_still_nest():
    lock = ReadWriteLock()
    events = []
    writer = threading.Thread(target=lock.run_exclusively, args=[lambda: events.append("write")])
    with lock:
        writer.start()
        writer.join(0.05)
        with lock:
            events.append("read")
    writer.join()
    assert events == ["read", "write"]


def test_child_of_a_fork_that_timed_out_rejects_the_incomplete_state():
    assert "load the model again" in run_python("-c", PROGRAM)
