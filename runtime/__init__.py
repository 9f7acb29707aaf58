"""Serve a cmlp model file with NumPy and safetensors: no graph, no DGL, no torch on the CPU."""

from typing import TYPE_CHECKING, Any

from .errors import CmlpError, DeviceError, InputError, ModelFileError

if TYPE_CHECKING:
    from .predictor import Predictor

__all__ = ["CmlpError", "DeviceError", "InputError", "ModelFileError", "Predictor"]


def __getattr__(name: str) -> Any:
    """Import `Predictor`, and NumPy with it, lazily: `cmlp --help` imports this package too."""
    if name != "Predictor":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .predictor import Predictor

    return Predictor
