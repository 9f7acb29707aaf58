"""Detect whether an edge table's first row is a header, an edge, or a header above the header."""

import logging
import re
from collections.abc import Collection
from dataclasses import replace
from itertools import compress

import pyarrow as pa
import pyarrow.compute as pc

from runtime import InputError
from runtime.encoders.headers import normalize_header
from runtime.errors import Argument

from . import arrow_columns, csv_dialect, delimited
from .edge_columns import EdgeColumns
from .endpoint_columns import find_conventional_pairs
from .id_columns import find_id_indices
from .reading import are_positional_names, make_positional_names
from .table import TableStream

log = logging.getLogger(__name__)

# The weight in a NetworkX attribute dict, such as {'weight': np.float64(0.5)}.
_NETWORKX_WEIGHT_PATTERN = r"""['"]weight['"]: *(?:np\.\w+\()?(?P<weight>[^,})]*)"""


def resolve_header(
    stream: TableStream,
    table: EdgeColumns,
    requested_names: list[str],
    entity_keys: Collection[str],
) -> tuple[EdgeColumns, bool]:
    """Return `table` with the correct column names, and whether they come from a header.

    Args:
        stream: The source of `table`.
        table: The first rows of `stream`, with its first row as the column names.
        requested_names: The columns that the user named.
        entity_keys: The `normalize_header` of each column name that indicates entities.

    Raises:
        InputError: A ragged edge precedes the first row, or that row may be an edge or a header.
    """
    for title_row in stream.title_rows:  # a "title" that starts with node ids is a ragged edge
        first_cells = pa.array(list(map(str.strip, title_row[:2])))
        if (find_id_indices(first_cells, table.node_ids) >= 0).all():
            raise delimited.make_ragged_edge_error(stream.name, " ".join(title_row))
    if not stream.separator:
        return table, True
    if stream.projection is None:
        table = _skip_group_header(table)
    if not _is_headerless(table, requested_names, entity_keys):
        return table, True
    if (
        not requested_names
        and stream.separator != csv_dialect.WHITESPACE_SEPARATOR
        and _may_have_pandas_header(table)
    ):
        raise InputError(
            f"{stream.name}: its first line may be an edge, or the header that pandas writes. If "
            "it is an edge, set ",
            Argument("source", "column 1"),
            ". If it is a header, set ",
            Argument("source", "0"),
            parameter="source",
        )
    log.info("%s has no header: its first row is an edge", stream.name)
    return _convert_header_to_row(table, stream.comment_rows), False


def _skip_group_header(table: EdgeColumns) -> EdgeColumns:
    """Use the first data row as the header, if only that row has conventional endpoint names."""
    first_row = [
        cell for column in table.columns for cell in arrow_columns.to_text(column[:1]).to_pylist()
    ]
    shifted_table = replace(
        table, column_names=first_row, columns=[column[1:] for column in table.columns]
    )
    if find_conventional_pairs(table) or not find_conventional_pairs(shifted_table):
        return table
    has_node_id = (find_id_indices(pa.array(first_row), table.node_ids) >= 0).any()
    return table if has_node_id else shifted_table


def _is_headerless(
    table: EdgeColumns, requested_names: list[str], entity_keys: Collection[str]
) -> bool:
    """Return whether `table.column_names` are the cells of an edge, and not a header.

    `requested_names` are the columns that the user named.
    """
    keys = table.column_keys
    if requested_names and all(normalize_header(name) in keys for name in requested_names):
        return False
    if find_conventional_pairs(table) or not keys[0] or not set(keys).isdisjoint(entity_keys):
        return False
    if requested_names:
        return are_positional_names(requested_names)
    first_cells = pa.array(table.column_names[:3], pa.string())
    if (find_id_indices(first_cells, table.node_ids) >= 0).any():
        return True
    # An edge between two external ids differs from the next row only in its digits.
    next_row = [arrow_columns.to_text(column[:1]).to_pylist() for column in table.columns[:2]]
    return all(
        re.search(r"\d", name) and _mask_digits(name) in map(_mask_digits, next_cells)
        for name, next_cells in zip(table.column_names, next_row, strict=False)
    )


def _mask_digits(text: str) -> str:
    return re.sub(r"\d+", "0", text)


def _may_have_pandas_header(table: EdgeColumns) -> bool:
    """Return whether the first row is 0, 1, ..., which is pandas's header for unnamed columns.

    Return False if another row links the nodes 0 and 1, since the distinction is then irrelevant.
    """
    column_count = len(table.column_names)
    if table.column_names != list(map(str, range(column_count))) or column_count < 2:
        return False
    sources, targets = map(arrow_columns.to_text, table.columns[:2])
    return not any(
        pc.any(pc.and_(pc.equal(sources, source_id), pc.equal(targets, target_id))).as_py()
        for source_id, target_id in (("0", "1"), ("1", "0"))
    )


def _convert_header_to_row(table: EdgeColumns, comment_rows: list[list[str]]) -> EdgeColumns:
    """Prepend `table.column_names` as an edge, and name the columns by position.

    `comment_rows` precede that edge. Those that start with a node id are prepended too.
    """
    first_cells = pa.array([row[0].strip() for row in comment_rows], pa.string())
    is_edge = find_id_indices(first_cells, table.node_ids) >= 0
    prepended_rows = [*compress(comment_rows, is_edge), table.column_names]
    columns = [
        arrow_columns.concatenate_chunks([pa.array(prepended_cells), *column.chunks])
        for prepended_cells, column in zip(
            zip(*prepended_rows, strict=True), table.columns, strict=True
        )
    ]
    column_names = make_positional_names(len(columns))
    if table.column_names[-1].startswith("{"):  # a NetworkX attribute dict
        weights = pc.struct_field(pc.extract_regex(columns[-1], _NETWORKX_WEIGHT_PATTERN), "weight")
        if weights.null_count < len(weights):
            column_names[-1] = "weight"
            columns[-1] = weights.fill_null("1")  # NetworkX's default weight
    return replace(table, column_names=column_names, columns=columns)
