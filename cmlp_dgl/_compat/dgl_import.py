"""Resolve `import dgl` to the user's DGL or the bundled one, in worker processes too."""

import os
import runpy
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from .ogb_import import import_ogb

_BUNDLE_PACKAGE = "cmlp_bundled"  # written by hatch_build.py
_MINIMUM_VERSION = "1.1.3"
_WORKER_PATH = str(Path(__file__).with_name("worker_path"))


class DglFinder:
    """A meta path finder for `dgl` and `dgl.graphbolt`. It does nothing until DGL is imported."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Return the spec of the module `name`, or None to defer to the other finders."""
        if name == "dgl":
            return _find_dgl()
        if name == "dgl.graphbolt" and path and not _has_graphbolt_binary(Path(path[0])):
            # DGL 2.1 imports GraphBolt, which cmlp does not use: an empty package replaces it.
            return ModuleSpec(name, None, is_package=True)
        return None


def _find_dgl() -> ModuleSpec:
    """Return the spec of the installed or bundled DGL, and prepare the process to import it."""
    if _WORKER_PATH in sys.path:
        sys.path.remove(_WORKER_PATH)
    spec = _find_installed_dgl() or _find_bundled_dgl()
    if spec is None:
        raise ModuleNotFoundError(
            f"training needs DGL {_MINIMUM_VERSION} or later: none is installed, and this copy of "
            "cmlp bundles none. Run `pip install .` in cmlp's checkout, without CMLP_BUNDLE_DGL=0",
            name="dgl",
        )
    # With no backend named, DGL prints to stdout and writes to the home directory.
    os.environ.setdefault("DGLBACKEND", "pytorch")
    # One docstring has an invalid escape, reported unless the installer compiled the bytecode.
    warnings.filterwarnings("ignore", category=SyntaxWarning, module=r".*dgl.backend.backend")
    with suppress(ImportError):
        import_ogb("ogb")  # before DGL imports it with its version check
    _insert_worker_path()
    return spec


def _find_installed_dgl() -> ModuleSpec | None:
    """Return the spec that the other finders return, unless it is below `_MINIMUM_VERSION`."""
    from packaging.version import Version

    finders = [finder for finder in sys.meta_path if not isinstance(finder, DglFinder)]
    spec = next(filter(None, (finder.find_spec("dgl", None) for finder in finders)), None)
    if spec is None or spec.origin is None:
        return None
    # Unlike distribution metadata, this file also exists in a build from source.
    version_file = Path(spec.origin).parent / "_ffi" / "libinfo.py"
    if not version_file.is_file():
        return None
    version = Version(runpy.run_path(str(version_file))["__version__"])
    return spec if version >= Version(_MINIMUM_VERSION) else None


def _find_bundled_dgl() -> ModuleSpec | None:
    bundle = find_spec(_BUNDLE_PACKAGE)
    if bundle is None:
        return None
    return PathFinder.find_spec("dgl", bundle.submodule_search_locations)


def _insert_worker_path() -> None:
    """Put `worker_path/dgl.py` on `sys.path`, before any other `dgl`.

    A spawn or forkserver worker inherits `sys.path` but not `sys.meta_path`, and may unpickle a
    DGL object before anything has imported cmlp_dgl.
    """
    indices = (i for i, path in enumerate(sys.path) if PathFinder.find_spec("dgl", [path]))
    sys.path.insert(next(indices, len(sys.path)), _WORKER_PATH)


def _has_graphbolt_binary(dgl_directory: Path) -> bool:
    import torch

    torch_version = torch.__version__.partition("+")[0]
    return any(dgl_directory.glob(f"graphbolt/*graphbolt_pytorch_{torch_version}.*"))
