"""The options that describe training data, and one flag for each field of `Config`."""

from dataclasses import fields
from typing import Any

import click

from cmlp_dgl.config import LIST_SETTINGS, Config, get_setting_type
from cmlp_dgl.data.tables.spec import Tables

from .options import (
    EDGE_TIME_HELP,
    ENCODING_OPTIONS,
    PATH,
    Decorator,
    combine_options,
    data_dir_option,
    device_option,
    json_option,
    list_option,
    parse_assignments,
    parse_column_overrides,
    parse_related_tables,
    single_option,
    split_assignment,
)

# The fields of `Tables` that name a column.
_HELP_BY_COLUMN_FIELD = {
    "label": "The node table's column to predict.",
    "id": "The node table's id column, or several whose combination is unique, as in store,date.",
    "split": "The column that assigns each node to train, val or test.",
    "source": "The edge table's source column.",
    "target": "The edge table's target column.",
    "weight": "The edge table's weight column.",
    "edge_type": "The edge table's edge type column, or none.",
    "time": "Split by this column: train on the oldest rows; validate and test on the newest. "
    "Detected if the rows are repeated observations of entities; none keeps a random split.",
    "edge_time": EDGE_TIME_HELP,
}
_RELATED_TABLE_OPTIONS = [
    click.option(
        "--table",
        metavar="[NAME=]FILE",
        multiple=True,
        help="A related table of events or attributes, named by its file's stem. Its keys, joins "
        "and time are inferred. Repeat it for other tables.",
    ),
    single_option(
        "--label-delay",
        metavar="DURATION",
        help="How long after a row's time its label is known, such as 2h, 30d or 0. Later rows "
        "then use earlier labels.",
    ),
    click.option(
        "--join",
        metavar="TABLE.COLUMN=TABLE.COLUMN",
        multiple=True,
        help="Correct a column's joins, as in nodes.buyer=users.id or orders.code=none.",
    ),
    click.option(
        "--table-time",
        metavar="TABLE=COLUMN",
        multiple=True,
        help="Correct a related table's time, as in orders=paid_at, results=races.date or, for a "
        "static table, tags=none.",
    ),
    click.option(
        "--table-key",
        metavar="TABLE=COLUMN",
        multiple=True,
        help="Correct a related table's primary key, as in users=login or visits=none.",
    ),
]
_DATA_OPTIONS = [
    single_option(
        "--dataset", metavar="NAME_OR_PATH", help="A name from `cmlp datasets`, or a path."
    ),
    click.option(
        "--nodes",
        type=PATH,
        multiple=True,
        help="A node table: CSV, TSV, Parquet, JSON or a directory. Repeat it to append rows.",
    ),
    click.option(
        "--edges",
        type=PATH,
        multiple=True,
        help="An edge table. Repeat it for other edge types.",
    ),
    click.option(
        "--link-by",
        metavar="COLUMNS",
        multiple=True,
        help="Link the rows that have the same value in one of these columns, such as ip,device.",
    ),
    click.option(
        "--entity",
        metavar="COLUMNS",
        multiple=True,
        help="Edge table columns that hold entities other than nodes, such as users; or none.",
    ),
    *(
        single_option(f"--{name.replace('_', '-')}", metavar="COLUMN", help=help_text)
        for name, help_text in _HELP_BY_COLUMN_FIELD.items()
    ),
    *_RELATED_TABLE_OPTIONS,
    click.option(
        "--column",
        multiple=True,
        metavar="NAME=KIND",
        help="Override a column's type, as in zip=category, day=date-dmy or notes=ignore. "
        "A related table's column is TABLE.COLUMN.",
    ),
    *ENCODING_OPTIONS,
    data_dir_option,
    single_option("--config", type=PATH, help="A TOML file of settings; flags override it."),
    device_option,
    json_option,
]


def make_setting_option(name: str) -> Decorator:
    """Return the option for the `Config` field `name`. Its value is None unless the flag is set."""
    (field,) = (field for field in fields(Config) if field.name == name)
    flag_name = name.replace("_", "-")
    setting_type = get_setting_type(field)
    help_text = field.metadata["help"]
    if field.default is not None:
        help_text += f"  [default: {str(field.default).lower()}]"
    if setting_type is bool:
        return click.option(f"--{flag_name}/--no-{flag_name}", default=None, help=help_text)
    if name in LIST_SETTINGS:  # each repetition of the flag appends to the list
        return list_option(f"--{flag_name}", help=help_text)
    option_type = click.Choice(setting_type) if isinstance(setting_type, tuple) else setting_type
    return click.option(f"--{flag_name}", type=option_type, help=help_text)


all_options = combine_options(
    [*_DATA_OPTIONS, *(make_setting_option(field.name) for field in fields(Config))]
)


def parse_data_source(cli_options: dict[str, Any]) -> str | Tables:
    """Return the training data in `all_options`: a dataset's name or path, or tables.

    Raises:
        click.UsageError: The options describe both or neither.
    """
    names = (*_HELP_BY_COLUMN_FIELD, "link_by", "entity", "encoding", "edge_encoding")
    table_options = {name: cli_options[name] for name in names}
    table_options |= _parse_related_options(cli_options)
    table_options = {name: value for name, value in table_options.items() if value}
    if cli_options["dataset"]:
        if table_options or any(cli_options[name] for name in ("nodes", "edges", "column")):
            raise click.UsageError(
                "pass either --dataset, or --nodes, --edges and their column options, not both"
            )
        return str(cli_options["dataset"])
    if not (cli_options["nodes"] and cli_options["label"]):
        raise click.UsageError(
            "pass --dataset NAME, or --nodes FILE --label COLUMN with --edges, --link-by or --table"
        )
    kind_by_column = parse_column_overrides(cli_options["column"])
    return Tables(
        cli_options["nodes"], cli_options["edges"], columns=kind_by_column, **table_options
    )


def _parse_related_options(cli_options: dict[str, Any]) -> dict[str, Any]:
    """Return the values of `_RELATED_TABLE_OPTIONS` as keyword arguments of `Tables`."""
    joins: dict[str, list[str]] = {}
    for argument in cli_options["join"]:
        column, other_column = split_assignment("--join", "TABLE.COLUMN=TABLE.COLUMN", argument)
        joins.setdefault(column, []).append(other_column)
    return {
        "tables": parse_related_tables(cli_options["table"]),
        "label_delay": cli_options["label_delay"],
        "join": joins,
        "table_time": parse_assignments("--table-time", "TABLE=COLUMN", cli_options["table_time"]),
        "table_key": parse_assignments("--table-key", "TABLE=COLUMN", cli_options["table_key"]),
    }


def get_setting_overrides(cli_options: dict[str, Any]) -> dict[str, Any]:
    """Return the `Config` fields that were set by a flag."""
    return {
        field.name: cli_options[field.name]
        for field in fields(Config)
        if cli_options.get(field.name) is not None
    }


def load_config(cli_options: dict[str, Any]) -> Config:
    """Return the settings of the `--config` file, overridden by flags."""
    return Config.from_overrides(cli_options["config"], get_setting_overrides(cli_options))
