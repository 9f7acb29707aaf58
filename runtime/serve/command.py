"""The command line that `cmlp serve` and `python -m runtime.serve` share."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from . import DEFAULT_MAX_BODY_BYTES, DEFAULT_MAX_ROWS, check_installed

_option = partial(click.option, show_default=True)
# Every command that loads a model file has this option.
TEXT_MODEL_OPTION: dict[str, Any] = {
    "metavar": "NAME_OR_DIRECTORY",
    "help": "The directory of the model's text model, or its hub name to download it.  "
    "[default: the Hugging Face cache]",
}


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("path", metavar="MODEL", type=click.Path(path_type=Path))
@_option("--host", default="127.0.0.1", help="Address to listen on. There is no authentication.")
@_option("--port", type=click.IntRange(0, 65535), default=8000, help="0 selects a free port.")
@_option(
    "--workers",
    "worker_count",
    type=click.IntRange(0),
    default=1,
    help="Processes, each with a copy of the model. 0 starts one for each core.",
)
@_option(
    "--max-body-bytes",
    type=click.IntRange(1),
    default=DEFAULT_MAX_BODY_BYTES,
    help="Size limit of a request.",
)
@_option(
    "--max-rows", type=click.IntRange(1), default=DEFAULT_MAX_ROWS, help="Row limit of a request."
)
@_option(
    "--backend",
    type=click.Choice(["auto", "numpy"]),
    default="auto",
    help="auto compiles the network if Numba is installed. numpy starts faster.",
)
@click.option("--text-model", **TEXT_MODEL_OPTION)
def serve(**options: Any) -> None:
    """Serve a model file over HTTP, and reload it when it is replaced."""
    check_installed("uvicorn", "httptools", "msgspec", "prometheus_client")
    from .server import run_server

    run_server(**options)
