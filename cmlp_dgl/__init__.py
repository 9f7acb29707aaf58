"""Train a graph-free node classifier or regressor with DGL.

Import this package before `dgl`: it makes DGL importable. The public names are imported on
first use, so that commands that do not train never import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import _compat
from .support.version import VERSION

if TYPE_CHECKING:
    from .api import Run, fit
    from .config import Config
    from .contrastive.losses import edge_loss, feature_loss, node_loss
    from .contrastive.mlp import MLP
    from .contrastive.positive_sampler import PositiveSampler
    from .data.tables.spec import Tables

__version__ = VERSION
__all__ = [
    "MLP",
    "Config",
    "PositiveSampler",
    "Run",
    "Tables",
    "edge_loss",
    "feature_loss",
    "fit",
    "node_loss",
]
_MODULE_BY_NAME = {
    "fit": "api",
    "Config": "config",
    "edge_loss": "contrastive.losses",
    "feature_loss": "contrastive.losses",
    "node_loss": "contrastive.losses",
    "MLP": "contrastive.mlp",
    "PositiveSampler": "contrastive.positive_sampler",
    "Run": "api",
    "Tables": "data.tables.spec",
}

_compat.install_hooks()


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULE_BY_NAME[name]}", __name__), name)
