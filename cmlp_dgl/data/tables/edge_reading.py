"""Read one edge table, and resolve its endpoint, weight, edge type and time columns."""

import logging
import math
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from runtime import InputError
from runtime.encoders.headers import normalize_header
from runtime.errors import Argument

from . import arrow_columns, edge_times, endpoint_columns, id_columns
from .arrow_columns import ArrowColumn
from .edge_columns import EdgeColumns
from .edge_header import resolve_header
from .edge_table import EdgeTable
from .reading import TextOptions, open_table
from .spec import Tables
from .table import TableStream
from .time_columns import TimeColumn, probe_time_column

log = logging.getLogger(__name__)

_WEIGHT_NAME_PATTERN = r"(edge[ _]?)?weights?(:\w+)?"
_EDGE_TYPE_NAME_PATTERN = (
    r"(edge|link|rel|relation|relationship)?[ _:]?(type|kind)|etype|rel|relation(ship)?|~label"
)
_MAX_EDGE_TYPE_COUNT = 32
_TIME_PROBE_ROW_COUNT = 1000  # edges from which the columns that can hold times are selected
_BLOCK_ROW_COUNT = 2**18  # edges that `iter_edge_blocks` holds as text at a time


@dataclass(frozen=True)
class EdgeColumnSpec:
    """The columns of an edge table that the user named. None means: detect the column.

    Attributes:
        source: The source column.
        target: The target column.
        weight: The weight column.
        edge_type: The edge type column; "none" disables its detection.
        entity_keys: The `normalize_header` of each column name that indicates entities.
        text_options: The encoding and separator of a text file.
        time_names: Names of the time column. If the table has none of them, it is detected.
        row_time_name: The name of the node table's time column. None disables the edges' times.
        row_times: The values of that column, by whose range numeric times are detected.
    """

    source: str | None = None
    target: str | None = None
    weight: str | None = None
    edge_type: str | None = None
    entity_keys: Collection[str] = ()
    text_options: TextOptions | None = None
    time_names: Collection[str] = ()
    row_time_name: str | None = None
    row_times: TimeColumn | None = None

    @classmethod
    def from_tables(cls, spec: Tables, node_times: TimeColumn | None) -> Self:
        """Return the user's edge columns. A time column is read only if there are `node_times`."""
        column_spec = cls(
            source=spec.source,
            target=spec.target,
            weight=spec.weight,
            edge_type=spec.edge_type,
            entity_keys={normalize_header(name) for name in spec.entity_columns},
            text_options=TextOptions.from_edge_encoding(
                spec.edge_encoding, spec.encoding, spec.separator
            ),
        )
        if node_times is None or spec.edge_time == "none":
            return column_spec
        return replace(
            column_spec,
            time_names=[spec.edge_time] if spec.edge_time else [],
            row_time_name=node_times.name,
            row_times=node_times,
        )


def read_edge_table(
    source: Any, spec: EdgeColumnSpec, node_ids: pa.Array, id_column: str
) -> EdgeTable:
    """Read `source`, and resolve its endpoint, weight, edge type and time columns.

    Args:
        source: A path or a data frame, as `open_table` takes it.
        spec: The columns that the user named.
        node_ids: The node ids as text, by which the endpoints and a missing header are detected.
        id_column: The name of the node table's id column, which an endpoint may share.

    Raises:
        InputError: The table is malformed, lacks a column of `spec`, or has ambiguous columns.
    """
    stream = _open_edge_table(source, spec, id_column)
    table = _read_first_block(stream, spec, node_ids, id_column, math.inf)
    used_indices = (
        *table.endpoint_indices,
        table.weight_index,
        table.edge_type_index,
        table.time_index,
    )
    used_names = [table.column_names[index] for index in used_indices if index is not None]
    is_projected = len(table.column_names) < len(stream.source_column_names)
    for name in stream.source_column_names if is_projected else table.column_names:
        if name and name not in used_names:
            log.info(
                "%s: %r is not used; %s or %s would use it",
                table.name,
                name,
                Argument("weight"),
                Argument("edge_type"),
            )
    return table


def iter_edge_blocks(
    source: Any, spec: EdgeColumnSpec, node_ids: pa.Array, id_column: str
) -> Iterator[EdgeTable]:
    """Yield the edges of `read_edge_table` in blocks, without their weights.

    The first block determines each column's role.
    """
    stream = _open_edge_table(source, spec, id_column)
    block = _read_first_block(stream, spec, node_ids, id_column, _BLOCK_ROW_COUNT)
    block = replace(block, weight_index=None)
    yield block
    while len((columns := stream.read_columns(_BLOCK_ROW_COUNT))[0]):
        endpoint_ids = _parse_endpoint_ids(
            block.name, block.column_names, columns, block.endpoint_indices
        )
        yield replace(block, columns=columns, endpoint_ids=endpoint_ids)


def _open_edge_table(source: Any, spec: EdgeColumnSpec, id_column: str) -> TableStream:
    """Open `source`. If its header identifies both endpoints, select only the usable columns."""
    open_columns = partial(
        open_table, source, "the edge table", text_options=spec.text_options, is_edge_table=True
    )
    stream = open_columns()
    header = EdgeColumns(stream.name, stream.column_names, [], pa.array([]), id_column)
    requested_names = [name for name in (spec.source, spec.target) if name]
    indices = endpoint_columns.find_candidates_by_name(header, requested_names, spec.entity_keys)
    if not (indices and isinstance(source, str | os.PathLike)):
        return stream
    indices += header.match_names(f"{_WEIGHT_NAME_PATTERN}|{_EDGE_TYPE_NAME_PATTERN}")
    if spec.weight:
        indices.append(header.get_index(spec.weight, "weight"))
    if spec.edge_type and spec.edge_type != "none":
        indices.append(header.get_index(spec.edge_type, "edge_type"))
    selected_names = [stream.column_names[index] for index in indices]
    if spec.row_time_name is not None:
        first_columns = stream.read_columns(_TIME_PROBE_ROW_COUNT)
        selected_names += [
            name
            for name, column in zip(stream.column_names, first_columns, strict=True)
            if edge_times.has_time_name(name, spec.row_time_name) or probe_time_column(name, column)
        ]
    return open_columns(columns=[*selected_names, *spec.time_names])


def _read_first_block(
    stream: TableStream, spec: EdgeColumnSpec, node_ids: pa.Array, id_column: str, row_limit: float
) -> EdgeTable:
    """Read about `row_limit` edges, and resolve the columns' roles from them."""
    table = EdgeColumns(
        stream.name, stream.column_names, stream.read_columns(row_limit), node_ids, id_column
    )
    requested_names = [name for name in (spec.source, spec.target, spec.weight) if name]
    table, has_header = resolve_header(stream, table, requested_names, spec.entity_keys)
    column_names = table.column_names
    weight_index = _find_column(table, spec.weight, _WEIGHT_NAME_PATTERN, "weight")
    edge_type_index = _find_edge_type_column(table, spec.edge_type)
    endpoint_indices = endpoint_columns.find_endpoints(
        table,
        spec.source,
        spec.target,
        [weight_index, edge_type_index],
        spec.entity_keys,
        has_header=has_header,
    )
    if weight_index in endpoint_indices:
        weight_index = None
    if edge_type_index in endpoint_indices:
        edge_type_index = None
    return EdgeTable(
        name=table.name,
        separator=stream.separator,
        has_decimal_commas=stream.has_decimal_commas,
        column_names=column_names,
        columns=table.columns,
        endpoint_indices=list(endpoint_indices),
        endpoint_ids=_parse_endpoint_ids(table.name, column_names, table.columns, endpoint_indices),
        weight_index=weight_index,
        edge_type_index=edge_type_index,
        time_index=_find_time_column(
            table, spec, [*endpoint_indices, weight_index, edge_type_index]
        ),
    )


def _find_column(
    table: EdgeColumns, requested_name: str | None, name_pattern: str, parameter: str
) -> int | None:
    """Return the index of `requested_name`, or else of the first match of `name_pattern`."""
    if requested_name:
        return table.get_index(requested_name, parameter)
    return next(iter(table.match_names(name_pattern)), None)


def _find_edge_type_column(table: EdgeColumns, requested_name: str | None) -> int | None:
    """Return the edge type column's index. A detected one with too many values is ignored."""
    if requested_name == "none":
        return None
    index = _find_column(table, requested_name, _EDGE_TYPE_NAME_PATTERN, "edge_type")
    if index is None:
        return None
    type_count = len(pc.unique(arrow_columns.to_chunked_text(table.columns[index])))
    if type_count <= _MAX_EDGE_TYPE_COUNT:
        return index
    if requested_name:
        raise InputError(
            f"{table.name}: column {table.column_names[index]!r} has {type_count:,} edge types; "
            f"the limit is {_MAX_EDGE_TYPE_COUNT}",
            parameter="edge_type",
            value=requested_name,
        )
    return None


def _find_time_column(
    table: EdgeColumns, spec: EdgeColumnSpec, used_indices: Collection[int | None]
) -> int | None:
    """Return the time column's index. A detected one is not among `used_indices`."""
    if spec.row_time_name is None:
        return None
    for key in map(normalize_header, spec.time_names):
        if key in table.column_keys:
            return table.column_keys.index(key)
    columns = {
        name: table.columns[index]
        for index, name in enumerate(table.column_names)
        if index not in used_indices
    }
    name = edge_times.find_time_column(table.name, columns, spec.row_time_name, spec.row_times)
    return None if name is None else table.column_names.index(name)


def _parse_endpoint_ids(
    table_name: str, column_names: list[str], columns: list[ArrowColumn], indices: list[int]
) -> list[ArrowColumn]:
    """Return the columns at `indices` as text. Raise `InputError` for ids rounded as floats."""
    for index in indices:
        id_columns.check_id_precision(table_name, column_names[index], columns[index])
    return [arrow_columns.to_chunked_text(columns[index]) for index in indices]
