"""`RelatedSchema`: how related tables join the node table, and what dates their rows."""

from dataclasses import dataclass

import pyarrow as pa

from runtime.history.fields import Joins


@dataclass(frozen=True)
class ColumnPath:
    """A column of a table, or of an attribute table that is reached from it.

    Attributes:
        column: The column's name, in the last table of the path.
        joins: At most two (foreign key column, attribute table name) pairs, followed in order.
    """

    column: str
    joins: Joins = ()


@dataclass(frozen=True)
class RelatedTable:
    """One of `Tables.tables`, in memory.

    Attributes:
        name: The table's name.
        columns: Every column, as it was read.
        has_decimal_commas: As in `TableStream`.
        primary_key: The unique id column, if there is one.
        joins: Its (foreign key column, attribute table name) pairs.
        id_columns: Primary keys, foreign keys and other id-like columns, which are never values.
        kind_overrides: The user's kind for a column, by name. "ignore" is one.
    """

    name: str
    columns: dict[str, pa.ChunkedArray]
    has_decimal_commas: bool
    primary_key: str | None
    joins: Joins
    id_columns: frozenset[str]
    kind_overrides: dict[str, str]


@dataclass(frozen=True)
class EventTable:
    """A table whose rows are aggregated for each node row that shares a key with them.

    Attributes:
        table: The events.
        time: The time of an event. None for static rows, which are visible to every node row.
        keys: Pairs of a path from a node row and a path from an event that hold the same ids.
    """

    table: RelatedTable
    time: ColumnPath | None
    keys: tuple[tuple[ColumnPath, ColumnPath], ...]


@dataclass(frozen=True)
class RelatedSchema:
    """The roles of all related tables.

    Attributes:
        row_joins: The node table's (foreign key column, attribute table name) pairs.
        attribute_tables: By name, the tables whose rows are looked up by `primary_key`.
        event_tables: By name, the tables whose rows are aggregated.
        day_columns: The (table name, column) of each date that joins by its day.
    """

    row_joins: Joins
    attribute_tables: dict[str, RelatedTable]
    event_tables: dict[str, EventTable]
    day_columns: tuple[tuple[str, str], ...] = ()
