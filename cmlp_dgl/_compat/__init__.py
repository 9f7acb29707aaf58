"""Workarounds for DGL, OGB and pyarrow."""

import sys

from .dgl_import import DglFinder
from .interrupts import install_unraisable_hook
from .ogb_import import import_ogb

__all__ = ["import_ogb", "install_hooks"]


def install_hooks() -> None:
    """Make `import dgl` work, and keep its finalizers from discarding an interrupt."""
    sys.meta_path.insert(0, DglFinder())
    install_unraisable_hook()
