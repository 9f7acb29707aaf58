"""Import OGB without the version check that it starts over the network."""

import sys
from importlib import import_module
from types import ModuleType


def import_ogb(name: str = "ogb.nodeproppred") -> ModuleType:
    """Import and return the OGB module `name`, with the package `outdated` hidden from it."""
    if "outdated" in sys.modules:
        return import_module(name)
    sys.modules["outdated"] = None  # type: ignore[assignment]
    try:
        return import_module(name)
    finally:
        del sys.modules["outdated"]
