"""Options that several commands share, and their conversion to library objects.

`cli_options` is a command's parsed options by parameter name.
"""

import os
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import click

from cmlp_dgl.data.tables.spec import name_related_tables
from runtime import InputError, atomic
from runtime.serve.command import TEXT_MODEL_OPTION

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]


class _LocalPath(click.Path):
    """Rejects a URL before the command does any work."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            atomic.to_local_path(value)
        except InputError as error:
            self.fail(str(error), param, ctx)
        return super().convert(value, param, ctx)


PATH = _LocalPath(path_type=Path)


def _require_single_value(_: click.Context, option: click.Parameter, values: Sequence[Any]) -> Any:
    """Return the value of an option, or None. Raise UsageError if it has two different values."""
    if len(set(values)) > 1:
        received = " and ".join(repr(str(value)) for value in dict.fromkeys(values))
        raise click.UsageError(f"{option.opts[0]} takes one value, got {received}")
    return values[0] if values else None


def _join_values(_: click.Context, option: click.Parameter, values: Sequence[str]) -> str | None:
    """Return the distinct values of a repeated option joined by commas, or None."""
    if option.name == "teachers" and "none" in values:
        # "none" discards the values before it, and is itself discarded if values follow.
        values = list(takewhile("none".__ne__, reversed(values)))[::-1] or ["none"]
    return ",".join(dict.fromkeys(values)) if values else None


# `click.option` silently keeps only the last value of a repeated option. These two do not.
single_option = partial(click.option, multiple=True, callback=_require_single_value)
list_option = partial(click.option, multiple=True, callback=_join_values)

model_argument = click.argument("model_path", metavar="MODEL", type=PATH)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
device_option = click.option(
    "--device", default="auto", help="auto (a GPU if one is available), cpu, cuda or cuda:N."
)
data_dir_option = click.option(
    "--data-dir", type=PATH, help="Directory of the named datasets.  [default: $CMLP_DATA_DIR]"
)

EDGE_TIME_HELP = (
    "The edge table's time column, or none. A model that is split by time ignores the edges that "
    "are dated after their rows."
)
ENCODING_OPTIONS = [
    single_option(
        "--encoding",
        metavar="NAME",
        help="Text encoding of the tables, such as cp1252 or utf-16.  [default: utf-8]",
    ),
    single_option(
        "--edge-encoding",
        metavar="NAME",
        help="Text encoding of the edge tables.  "
        "[default: --encoding, unless that is utf-16 or utf-32]",
    ),
]
_INPUT_FILE_OPTIONS = [
    click.option(
        "--table",
        metavar="[NAME=]FILE",
        multiple=True,
        help="Later rows of one of training's related tables. Repeat it for other tables.",
    ),
    click.option(
        "--edges",
        type=PATH,
        multiple=True,
        help="An edge table that links the input rows to ids that the model stores.",
    ),
    single_option("--source", metavar="COLUMN", help="The edge table's source column."),
    single_option("--target", metavar="COLUMN", help="The edge table's target column."),
    single_option("--edge-time", metavar="COLUMN", help=EDGE_TIME_HELP),
    click.option(
        "--column",
        multiple=True,
        metavar="NAME=KIND-FORMAT",
        help="A column's value format in this file, as in day=date-dmy or price=number-comma. "
        "A related table's column is TABLE.COLUMN.",
    ),
    *ENCODING_OPTIONS,
]
_THRESHOLD_OPTIONS = [
    click.option(
        "--threshold",
        type=float,
        help="Binary model: predict the positive class above this probability. Multi-label model: "
        "predict every class above it.",
    ),
    click.option(
        "--precision",
        type=float,
        help="Binary model: use the threshold that reached this precision on validation nodes, "
        "with 95% confidence.",
    ),
    click.option(
        "--positive",
        metavar="CLASS",
        help="The positive class for --threshold or --precision.  [default: the minority class]",
    ),
]


def combine_options(options: Sequence[Decorator]) -> Decorator:
    """Return one decorator that adds `options`, which the help then lists in this order."""

    def add_options(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return add_options


threshold_options = combine_options(_THRESHOLD_OPTIONS)
frozen_option = click.option(
    "--frozen",
    is_flag=True,
    help="Do not add the input's rows and labels to the history that its later rows see.",
)
text_model_option = single_option("--text-model", **TEXT_MODEL_OPTION)
input_file_options = combine_options(_INPUT_FILE_OPTIONS)


def parse_input_file_options(cli_options: dict[str, Any]) -> dict[str, Any]:
    """Return the values of `input_file_options` as keyword arguments of `InputFile`."""
    return {
        **{
            name: cli_options[name]
            for name in ("edges", "source", "target", "edge_time", "encoding", "edge_encoding")
        },
        "tables": parse_related_tables(cli_options["table"]),
        "format_overrides": parse_column_overrides(cli_options["column"]),
    }


def parse_related_tables(arguments: Sequence[str]) -> dict[str, Path]:
    """Return the [NAME=]FILE values of `--table` by name. An existing path may contain "="."""
    tables: list[Path | tuple[str, Path]] = []
    for argument in arguments:
        name, separator, path = argument.partition("=")
        has_name = separator and not os.path.exists(argument) and os.sep not in name
        tables.append((name, Path(path)) if has_name else Path(argument))
    return name_related_tables(tables)


def split_assignment(flag: str, syntax: str, argument: str) -> tuple[str, str]:
    """Return the name and the value in a NAME=VALUE `argument`. The name may contain "="."""
    name, separator, value = argument.rpartition("=")
    if not separator:
        raise click.UsageError(f"{flag} takes {syntax}, got {argument!r}")
    return name, value


def parse_assignments(flag: str, syntax: str, arguments: Sequence[str]) -> dict[str, str]:
    """Return the NAME=VALUE `arguments` of `flag` as a dict."""
    value_by_name: dict[str, str] = {}
    for argument in arguments:
        name, value = split_assignment(flag, syntax, argument)
        if value_by_name.setdefault(name, value) != value:
            raise click.UsageError(
                f"{flag} takes one value for {name!r}, got {value_by_name[name]!r} and {value!r}"
            )
    return value_by_name


def parse_column_overrides(overrides: Sequence[str]) -> dict[str, str]:
    """Return the values of `--column` by column name."""
    return parse_assignments("--column", "NAME=KIND, such as --column day=date-dmy", overrides)
