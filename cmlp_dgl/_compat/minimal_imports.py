"""Import NumPy and pyarrow without the parts that a process of `cmlp predict` does not need."""

import os
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple


class _ModuleBlocker(NamedTuple):
    """An import finder that reports `module_names` as missing."""

    module_names: Collection[str]

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        if name in self.module_names:
            raise ModuleNotFoundError(f"{name} is hidden from pyarrow", name=name)


@contextmanager
def _hide_modules(*module_names: str) -> Iterator[None]:
    """Within the block, importing one of `module_names` fails, unless it is already imported."""
    blocker = _ModuleBlocker(module_names)
    sys.meta_path.insert(0, blocker)
    try:
        yield
    finally:
        sys.meta_path.remove(blocker)


def import_single_threaded_numpy() -> None:
    """Load OpenBLAS without its threads, which would compete with those that process the chunks."""
    is_default = "OPENBLAS_NUM_THREADS" not in os.environ
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    import numpy  # noqa: F401

    if is_default:  # the variable also limits the runtime's thread pool
        del os.environ["OPENBLAS_NUM_THREADS"]


def import_minimal_pyarrow() -> None:
    """Import pyarrow for local files, in a process that passes it no pandas object.

    pyarrow tries to import pandas once, on its first conversion of any value. After a failure it
    works as if pandas were not installed, until `enable_arrow_pandas`.
    """
    remote_file_systems = (f"pyarrow._{name}" for name in ("azurefs", "gcsfs", "hdfs", "s3fs"))
    # `docscrape` imports `pydoc`, only to complete the docstrings of the compute functions.
    docscrape: Any = SimpleNamespace(NumpyDocString=lambda docstring: defaultdict(list))
    sys.modules.setdefault("pyarrow.vendored.docscrape", docscrape)
    with _hide_modules("pandas", "cloudpickle", "dateutil", *remote_file_systems):
        import pyarrow.compute
        import pyarrow.fs

        pyarrow.array([])


def enable_arrow_pandas() -> None:
    """Let pyarrow use pandas after `import_minimal_pyarrow`."""
    import pyarrow as pa

    pa.table({}).to_pandas()
