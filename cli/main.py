"""The `cmlp` command group: logging, error reporting and process-wide settings."""

import atexit
import errno
import gc
import logging
import os
import signal
import sys
from importlib import import_module
from typing import Any

import click

from cmlp_dgl.support.version import VERSION
from runtime.errors import CmlpError

from . import process
from .errors import FlagFormatter, format_flag

# In the order of the help. A module is imported only for its commands, which shortens the start-up.
_MODULE_BY_COMMAND = {
    "train": "cli.training",
    "export": "cli.artifacts",
    "predict": "cli.prediction",
    "evaluate": "cli.evaluation",
    "update": "cli.updating",
    "serve": "runtime.serve.command",
    "compare": "cli.training",
    "tune": "cli.training",
    "report": "cli.artifacts",
    "info": "cli.artifacts",
    "datasets": "cli.training",
}


class _CommandGroup(click.Group):
    """Imports commands on demand, and reports an error that users can fix without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULE_BY_COMMAND)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        """Load a command. An unknown name loads all, among which click suggests similar ones."""
        for name in [cmd_name] if cmd_name in _MODULE_BY_COMMAND else _MODULE_BY_COMMAND:
            self.add_command(getattr(import_module(_MODULE_BY_COMMAND[name]), name))
        return super().get_command(ctx, cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except CmlpError as error:
            raise click.ClickException(error.render_message(format_flag)) from error
        except KeyboardInterrupt:
            advice = " Add --resume to continue." if ctx.invoked_subcommand == "train" else ""
            click.echo(f"\nStopped.{advice}", err=True)
            ctx.exit(130)
        except ModuleNotFoundError as error:
            if error.name != "dgl":
                raise
            raise click.ClickException(str(error)) from error
        except MemoryError as error:
            raise click.ClickException("out of memory: lower --batch-size or --width") from error
        except OSError as error:
            if error.errno == errno.EPIPE:
                raise
            advice = ""
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                advice = ". Free some disk space and rerun the command; `cmlp train` takes --resume"
            raise click.ClickException(f"{error}{advice}") from error


@click.group(cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION)
def cli() -> None:
    """Train a node classifier or regressor with the graph, and serve it without the graph."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(FlagFormatter())
    logger = logging.getLogger("cmlp_dgl")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO)


def _skip_final_collection() -> None:
    """Shorten the exit, unless Triton is loaded: it would report its objects as leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    """Configure the process for a single command, and run the command."""
    # SIGTERM raises KeyboardInterrupt, so that temporary files are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Spin iterations of an idle OpenMP thread. With the default, concurrent runs starve each other.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    # Imports create a million long-lived objects, which frequent garbage collections would rescan.
    gc.set_threshold(100_000)
    atexit.register(_skip_final_collection)
    cli(prog_name="cmlp", obj=process.DEDICATED_PROCESS)
