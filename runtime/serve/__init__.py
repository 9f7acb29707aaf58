"""Serve a model file over HTTP. It needs the `serve` extra, which is imported on first use."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Literal

from ..errors import CmlpError

if TYPE_CHECKING:
    from ..atomic import PathLike
    from .app import PredictionApp

__all__ = ["create_app"]

DEFAULT_MAX_BODY_BYTES = 8 * 2**20
DEFAULT_MAX_ROWS = 10_000


def check_installed(*module_names: str) -> None:
    """Raise `CmlpError`, with the install command, if one of `module_names` is missing."""
    if missing_names := [name for name in module_names if not find_spec(name)]:
        raise CmlpError(
            f"the server needs {', '.join(missing_names)}: in cmlp's checkout, run "
            '`pip install ".[serve]"`, or `pip install "./runtime[serve]"` for the runtime alone'
        )


def create_app(
    path: "PathLike",
    *,
    max_body_bytes: int = DEFAULT_MAX_BODY_BYTES,
    max_rows: int = DEFAULT_MAX_ROWS,
    backend: Literal["auto", "numpy", "numba"] = "auto",
    text_model: "PathLike | None" = None,
) -> "PredictionApp":
    """Load a model file, and return the ASGI application that serves it and its replacements.

    The application needs no lifespan events, so it can be mounted in another one:

    >>> api.mount("/fraud", create_app("fraud.safetensors"))

    Args:
        path: The model file.
        max_body_bytes: The size limit of a request body.
        max_rows: The limit on the rows of a request.
        backend: As for `Predictor`.
        text_model: As for `Predictor`.

    Raises:
        CmlpError: The `serve` extra is not installed.
        ModelFileError: The file is missing or invalid.
    """
    check_installed("msgspec", "prometheus_client")
    from .app import PredictionApp

    return PredictionApp(path, max_body_bytes, max_rows, backend, text_model)
