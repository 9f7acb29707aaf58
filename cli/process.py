"""Shorten the start and the end of a process that runs only `cmlp predict`."""

import gc
import os
import sys
from typing import NoReturn

from cmlp_dgl._compat import minimal_imports

# The click context's `obj` if the process runs only this command, and so may be configured for it.
DEDICATED_PROCESS = object()


def configure_for_prediction() -> None:
    """Skip work that a short process does not need. It must precede the import of NumPy."""
    # Arrow's own allocator zeroes huge pages for each thread, and cannot reuse NumPy's memory.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    gc.set_threshold(1_000_000)  # more than the objects that the imports create
    minimal_imports.import_single_threaded_numpy()
    minimal_imports.import_minimal_pyarrow()


def skip_teardown_and_exit() -> NoReturn:
    """End the process successfully, without freeing its modules and objects one by one."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    os._exit(0)
