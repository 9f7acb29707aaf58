"""`Tables`, the user's description of a node table and its other tables."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from os import PathLike
from pathlib import Path
from typing import Any

from cmlp_dgl.support.name_lists import parse_name_list
from runtime.errors import Argument, InputError

NODE_TABLE_NAME = "nodes"  # in a qualified column name, such as nodes.origin


@dataclass(frozen=True)
class Tables:
    """A node table, its edge tables and its related tables.

    Each is a path, or a pandas, Polars or Arrow data frame. `id`, `split`, `source`, `target`,
    `weight` and `edge_type` are detected if they are not set.

    Attributes:
        nodes: One table, or a list of tables with the same columns, whose rows are concatenated.
        edges: One table, a list of tables, a dict of tables by edge type, or None.
        label: The node table's label column. Required.
        id: The node table's id column, or several whose combination is unique.
        split: The node table's column that assigns each row to train, val or test.
        source: The edge tables' source column.
        target: The edge tables' target column.
        weight: The edge tables' weight column.
        columns: A kind for each column whose kind should not be inferred, such as "category" or
            "ignore". A related table's column is named as in "orders.status".
        link_by: Node table columns that link the rows that share a value.
        entity: Edge table columns that hold entities, such as users, and not nodes; or "none".
        edge_type: The edge tables' edge type column, or "none".
        time: The node table's time column. It makes the split temporal. By default it is detected
            if the rows are repeated observations of entities; "none" keeps a random split.
        encoding: The encoding of text files; UTF-8 by default.
        edge_encoding: The encoding of edge files, if it differs.
        separator: The separator of delimited files; detected by default.
        edge_time: The edge tables' time column, or "none". With a temporal split it is detected by
            default, and an edge that is dated after its row is dropped.
        tables: Related tables of events or attributes: a dict of tables by name, or a list of
            paths, which are named by their stems. Their keys, joins and times are inferred.
        label_delay: How long after a row's time its label is known, from when later rows may use
            it: text such as "2h" or "30d", a timedelta, or a number in a numeric time's units.
        join: Corrects the inferred joins, as in {"nodes.buyer": "users.id"}. A value may also be
            a list of columns, or "none".
        table_time: Corrects a related table's time, as in {"orders": "paid_at"}. A value may also
            be a joined table's column, such as "races.date", or "none" for a static table.
        table_key: Corrects a related table's primary key, as in {"users": "login"}, or "none".
        embed_text: Text columns of the node table that also get sentence embeddings.
        text_model: Their pretrained model: a name on the Hugging Face hub, or a directory. This
            and `embed_text` override the settings of the same names.

    Raises:
        InputError: `nodes` or `label` is empty, `separator` or `label_delay` is invalid, or a
            related table has no unique name.

    >>> Tables("payments.csv", label="fraud", link_by=["card", "device"], time="created")
    """

    nodes: Any
    edges: Any = None
    label: str = ""
    id: str | Sequence[str] | None = None
    split: str | None = None
    source: str | None = None
    target: str | None = None
    weight: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    link_by: str | Sequence[str] = ()
    entity: str | Sequence[str] = ()
    edge_type: str | None = None
    time: str | None = None
    encoding: str | None = None
    edge_encoding: str | None = None
    separator: str | None = None
    edge_time: str | None = None
    tables: Any = None
    label_delay: str | timedelta | float | None = None
    join: Mapping[str, str | Sequence[str]] = field(default_factory=dict)
    table_time: Mapping[str, str] = field(default_factory=dict)
    table_key: Mapping[str, str] = field(default_factory=dict)
    embed_text: str | Sequence[str] = ()
    text_model: str | PathLike[str] | None = None

    def __post_init__(self) -> None:
        if not self.get_node_tables():
            raise InputError(
                Argument("nodes"),
                " must contain at least one table, got an empty list",
                parameter="nodes",
                value=self.nodes,
            )
        if not self.label:
            raise InputError(
                Argument("label"),
                f" must be the name of the label column, got {self.label!r}",
                parameter="label",
                value=self.label,
            )
        if self.separator is not None and (
            len(self.separator) != 1 or not self.separator.isascii() or self.separator in '"\\\r\n'
        ):
            raise InputError(
                "separator must be one ASCII character other than a double quote, a backslash or "
                f"a line break, got {self.separator!r}",
                parameter="separator",
                value=self.separator,
            )
        if self.label_delay is not None:
            parse_label_delay(self.label_delay)
        has_related_tables = bool(self.get_related_tables())
        for parameter in ("join", "table_time", "table_key"):
            if getattr(self, parameter) and not has_related_tables:
                raise InputError(
                    Argument(parameter), " requires ", Argument("tables"), parameter=parameter
                )

    @property
    def link_columns(self) -> list[str]:
        """`link_by` as a list of names."""
        return parse_name_list(self.link_by)

    @property
    def entity_columns(self) -> list[str]:
        """`entity` as a list of names."""
        return parse_name_list(self.entity)

    @property
    def has_history(self) -> bool:
        """Whether rows get features from related tables or from earlier labels."""
        return self.label_delay is not None or bool(self.get_related_tables())

    def get_node_tables(self) -> list[Any]:
        """Return the parts of the node table."""
        return list(self.nodes) if isinstance(self.nodes, list | tuple) else [self.nodes]

    def get_edge_tables(self) -> list[tuple[str, Any]]:
        """Return (default edge type, table) pairs.

        The type is the dict key, a file's base name, or "edges N" for a data frame at position N.
        """
        if isinstance(self.edges, Mapping):
            return list(self.edges.items())
        tables = self.edges if isinstance(self.edges, list | tuple) else [self.edges]
        return [
            (get_base_name(table) if _is_path(table) else f"edges {number}", table)
            for number, table in enumerate(tables, 1)
            if table is not None
        ]

    def get_related_tables(self) -> dict[str, Any]:
        """Return `tables` by name."""
        return name_related_tables(self.tables)

    def get_all_tables(self) -> list[Any]:
        """Return every path or data frame that is read."""
        edge_tables = [table for _, table in self.get_edge_tables()]
        return [*self.get_node_tables(), *edge_tables, *self.get_related_tables().values()]

    def get_kind_override(self, column_name: str) -> str:
        """Return the kind that `columns` sets for `column_name`, ignoring case, or ""."""
        kind_by_name = {name.strip().casefold(): kind for name, kind in self.columns.items()}
        return kind_by_name.get(column_name.casefold(), "")


def _is_path(table: Any) -> bool:
    return isinstance(table, str | PathLike)


def get_base_name(path: str | PathLike[str]) -> str:
    """Return a file's name up to the first dot: "cites" for data/cites.csv.gz."""
    return Path(path).name.split(".")[0]


def name_related_tables(tables: Any) -> dict[str, Any]:
    """Return related `tables` by name.

    Args:
        tables: None, a dict of tables by name, a path, or a list of paths and (name, table) pairs.
            A path's name is its file's name up to the first dot.

    Raises:
        InputError: A data frame has no name, or a name is empty, reserved or repeated.
    """
    if isinstance(tables, Mapping):
        tables = list(tables.items())
    elif not isinstance(tables, list | tuple):
        tables = [] if tables is None else [tables]
    table_by_name: dict[str, Any] = {}
    for item in tables:
        if not isinstance(item, tuple | str | PathLike):
            raise InputError(
                Argument("tables"),
                f" must be a list of paths, or a dict of tables by name, got {type(item).__name__}",
                parameter="tables",
            )
        name, table = item if isinstance(item, tuple) else (get_base_name(item), item)
        name = str(name)
        reserved_keys = ("", NODE_TABLE_NAME, *map(str.casefold, table_by_name))
        if "." in name or name.casefold() in reserved_keys:
            raise InputError(
                f"a related table needs a unique name, without a dot and other than "
                f"{NODE_TABLE_NAME!r}, got {name!r}. Set one, as in ",
                Argument("tables", {"NAME": str(table) if _is_path(table) else "FILE"}),
                parameter="tables",
                value=name,
            )
        table_by_name[name] = table
    return table_by_name


def split_qualified_name(name: str, table_names: Iterable[str]) -> tuple[str, str] | None:
    """Return (table name, column name) if `name` is TABLE.COLUMN for one of `table_names`."""
    prefix, dot, column_name = name.partition(".")
    matches = [table for table in table_names if table.casefold() == prefix.strip().casefold()]
    return (matches[0], column_name) if dot and matches else None


def parse_label_delay(label_delay: Any) -> tuple[float, bool]:
    """Return (amount, whether it has a unit). With a unit, the amount is in seconds.

    Raises:
        InputError: `label_delay` is neither a duration nor a number, or is negative.
    """
    from runtime.encoders import values

    text = values.to_text(label_delay)
    has_unit = not re.fullmatch(r"[-+.\deE]+", text)
    amount = math.nan
    with suppress(ValueError):
        amount = values.parse_duration(label_delay) if has_unit else float(text)
    # `parse_duration` ignores case, so it would read 6M, for six months, as six minutes.
    if not 0 <= amount < math.inf or re.fullmatch(r"[\d. ]+M", text):
        raise InputError(
            Argument("label_delay"),
            f" must be a duration such as 90min, 2h or 30d, or a number >= 0, got {label_delay!r}",
            parameter="label_delay",
            value=label_delay,
        )
    return amount, has_unit


def join_choices(choices: Sequence[Argument]) -> list[str | Argument]:
    """Return the message segments of "a or b", or of "a, b, or c"."""
    segments: list[str | Argument] = [segment for choice in choices for segment in (", ", choice)]
    segments[-2] = ", or " if len(choices) > 2 else " or "  # dropped if there is one choice
    return segments[1:]
