"""Infer the `RelatedSchema` of a node table and its related tables, from names and values.

Columns that hold the same ids form a domain. A column joins each table whose primary key is in its
domain, unless that table's rows are dated after its own. A table that the node table does not join
is an event table if it shares a domain with the node rows.
"""

import logging

from cmlp_dgl.data.tables import id_columns
from cmlp_dgl.data.tables.column_roles import NodeTable
from cmlp_dgl.data.tables.spec import NODE_TABLE_NAME, Tables

from . import dating, names, summary
from .domains import Domains
from .event_times import EventTimes
from .join_graph import JoinGraph
from .profiles import TableProfile, build_profiles
from .schema import ColumnPath, EventTable, RelatedSchema, RelatedTable

log = logging.getLogger(__name__)


def infer_schema(node_table: NodeTable, time_name: str | None, spec: Tables) -> RelatedSchema:
    """Read `spec.tables`, infer their keys, joins and times, and log them.

    A table of occurrences that other events refer to, as order lines do to orders, is both an event
    table and an attribute table of the result.

    Args:
        node_table: The rows to predict.
        time_name: Their time column, or None if they have none.
        spec: The related tables, and the user's corrections.

    Raises:
        InputError: A table is unreadable or joins nothing, a join or a time is ambiguous, only one
            of the node table and an event table has a time, or a correction is invalid.
    """
    tables = build_profiles(node_table, spec)
    graph = JoinGraph(tables, Domains(tables, spec, node_table.link_names))
    time_by_name = _find_event_times(graph, EventTimes(graph, time_name, spec))
    schema = _build_schema(graph, time_by_name)
    log.info("%s", summary.format_schema(schema))
    return schema


def _find_event_times(graph: JoinGraph, times: EventTimes) -> dict[str, ColumnPath | None]:
    """Return the time of each event table by its name, and remove the joins to later rows."""
    if times.row_times:
        times.remove_future_joins(graph.nodes, ColumnPath(times.row_times.name))
    time_by_name: dict[str, ColumnPath | None] = {}

    def is_new_event_table(table: TableProfile) -> bool:
        return table.name not in time_by_name and _is_event_table(graph, times, table)

    # Removing an event's join to a later table can make that an event table too.
    while events := next(filter(is_new_event_table, graph.related_tables), None):
        time_by_name[events.name] = time = times.select_time(events)
        if time:
            times.remove_future_joins(events, time)
    return time_by_name


def _build_schema(graph: JoinGraph, time_by_name: dict[str, ColumnPath | None]) -> RelatedSchema:
    """Make each table an attribute table, an event table or both, given `_find_event_times`."""
    keys_by_name = {name: graph.find_keys(graph.tables[name]) for name in time_by_name}
    keys_by_name = {name: keys for name, keys in keys_by_name.items() if keys}
    attribute_names = {
        joins[-1][1]
        for name in (NODE_TABLE_NAME, *keys_by_name)
        for joins in graph.list_join_paths(graph.tables[name])
    }
    related_tables = {}
    for table in graph.related_tables:
        if table.name not in keys_by_name and table.name not in attribute_names:
            raise graph.domains.make_unjoined_error(table)
        related_tables[table.name] = _convert_table(graph, table, table.name in keys_by_name)
    return RelatedSchema(
        tuple(graph.nodes.joins),
        {name: table for name, table in related_tables.items() if name in attribute_names},
        {
            name: EventTable(table, time_by_name[name], tuple(keys_by_name[name]))
            for name, table in related_tables.items()
            if name in keys_by_name
        },
        tuple(
            (table.name, column.name)
            for table in graph.tables.values()
            for column in table.key_columns.values()
            if column.is_day
        ),
    )


def _is_event_table(graph: JoinGraph, times: EventTimes, table: TableProfile) -> bool:
    """Return whether the rows of `table` are aggregated. It may get a fallback key for that."""
    is_row_attribute = any(name == table.name for _, name in graph.nodes.joins)
    if is_row_attribute and not times.has_time_setting(table):
        return False
    if graph.is_referenced(table):
        has_events = (
            table.name in times.late_table_names
            or times.has_time_setting(table)
            or dating.list_event_times(table, times.row_times)
        )
        return bool(has_events and graph.find_keys(table))
    day_paths = {path for path, column in graph.iter_key_paths(table) if column.is_day}
    has_entity_key = any(path not in day_paths for _, path in graph.find_keys(table))
    if table.name not in times.late_table_names and not has_entity_key:
        row_columns = [column for _, column in graph.iter_key_paths(graph.nodes)]
        graph.domains.add_fallback_key(table, row_columns)
    return bool(graph.find_keys(table))


def _convert_table(graph: JoinGraph, table: TableProfile, is_event: bool) -> RelatedTable:
    id_names = {
        name
        for name, column in table.columns.items()
        if name not in table.kind_overrides
        and (
            (names.has_id_word(name) and not names.is_property(names.get_stem(name)))
            or id_columns.is_row_index(name, column[:1000])
        )
    }
    id_names |= {
        column.name
        for column in table.key_columns.values()
        if column is table.primary_key or len(graph.domains.get_domain(column)) > 1
    }
    key_name = table.primary_key.name if table.primary_key else None
    return RelatedTable(
        name=table.name,
        columns=table.columns,
        has_decimal_commas=table.has_decimal_commas,
        primary_key=key_name,
        # A row that joins an attribute table also joins the others with that primary key.
        joins=tuple(join for join in table.joins if is_event or join[0] != key_name),
        id_columns=frozenset(id_names),
        kind_overrides=table.kind_overrides,
    )
