"""Read the related tables, and describe each table by its possible key and time columns."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cmlp_dgl.data.tables import arrow_columns, id_columns, kind_inference
from cmlp_dgl.data.tables.arrow_columns import ArrowColumn
from cmlp_dgl.data.tables.column_lookup import resolve_column_name
from cmlp_dgl.data.tables.column_roles import NodeTable
from cmlp_dgl.data.tables.reading import TextOptions, open_table
from cmlp_dgl.data.tables.spec import NODE_TABLE_NAME, Tables, get_base_name, split_qualified_name
from cmlp_dgl.data.tables.time_columns import parse_time_column
from runtime import InputError
from runtime.encoders.base import UnusedColumnError
from runtime.errors import Argument

from . import names

log = logging.getLogger(__name__)

_SAMPLED_ROW_COUNT = 1000
_INTEGER_PATTERN = re.compile(r"-?\d+")
_MIN_INTEGER_FRACTION = 0.9  # the other ids are placeholders, such as "guest"
_MAX_ID_LENGTH = 200
_MIN_COPIED_FRACTION = 0.9  # of the rows, since a denormalized column may be out of date


def sample_rows(row_count: int, max_count: int) -> np.ndarray:
    """Return sorted row indices. They are random, because a stride can alias with sorted rows."""
    rng = np.random.default_rng(0)
    return np.sort(rng.choice(row_count, min(row_count, max_count), replace=False))


def convert_to_ids(cells: ArrowColumn) -> pa.Array:
    """Return `cells` as text ids, in which 17, "017" and 17.0 are equal. A missing id is null."""
    cells = arrow_columns.combine_chunks(cells)
    if pa.types.is_floating(cells.type):  # `to_text` would format each cell in Python
        is_integer = pc.and_(pc.is_finite(cells), pc.equal(cells, pc.floor(cells)))
        cells = pc.if_else(is_integer, cells, None).cast(pa.int64(), safe=False)
    if pa.types.is_integer(cells.type):
        return cells.cast(pa.string())
    texts = id_columns.normalize_integer_ids(arrow_columns.to_text(cells))
    texts = pc.replace_substring_regex(texts, r"^0+(\d+)$", r"\1")  # as `parse_id` does
    return pc.if_else(id_columns.mark_missing_ids(texts), None, texts)


def is_copy(cells: ArrowColumn, other_cells: ArrowColumn) -> bool:
    """Return whether nearly all rows have the same id in both columns. No rows count as a copy."""
    is_equal = pc.equal(convert_to_ids(cells), convert_to_ids(other_cells)).fill_null(False)
    return bool(pc.sum(is_equal, min_count=0).as_py() >= _MIN_COPIED_FRACTION * len(is_equal))


@dataclass(eq=False)
class KeyColumn:
    """A column that may hold ids.

    Attributes:
        table_name: The name of its table.
        name: The column's name.
        cells: The column as it was read or, if `is_day`, its days.
        sampled_ids: The ids in a sample of its rows, with repetitions.
        is_day: Whether it holds dates, which join by their day.
    """

    table_name: str
    name: str
    cells: pa.ChunkedArray
    sampled_ids: list[str]
    is_day: bool = False

    def __str__(self) -> str:
        return f"{self.table_name}.{self.name}"

    @cached_property
    def sample(self) -> frozenset[str]:
        """The distinct `sampled_ids`."""
        return frozenset(self.sampled_ids)

    @cached_property
    def ids(self) -> pa.Array:
        """All ids. Duplicates are removed only if the sample has some, as hashing is slow."""
        has_duplicates = len(self.sample) < len(self.sampled_ids)
        return convert_to_ids(pc.unique(self.cells) if has_duplicates else self.cells).drop_null()

    @cached_property
    def distinct_count(self) -> int:
        """The number of distinct ids."""
        return len(pc.unique(self.ids))

    @cached_property
    def sampled_integers(self) -> np.ndarray | None:
        """`sample` as sorted floats, or None if the ids are not integers."""
        integers = sorted(map(float, filter(_INTEGER_PATTERN.fullmatch, self.sample)))
        is_integer = integers and len(integers) >= _MIN_INTEGER_FRACTION * len(self.sample)
        return np.array(integers) if is_integer else None

    @cached_property
    def is_unique(self) -> bool:
        """Whether most rows have an id, and no two have the same one."""
        if len(self.sample) < len(self.sampled_ids):
            return False
        return 2 * len(self.ids) > len(self.cells) and self.distinct_count == len(self.ids)


@dataclass(eq=False)
class TableProfile:
    """The node table or a related table, during inference.

    Attributes:
        name: The table's name in qualified column names.
        stem: The type of entity that its name, or its file's, suggests.
        columns: The columns, as they were read.
        has_decimal_commas: As in `TableStream`.
        kind_overrides: The user's kind for a column, by name.
        key_columns: The columns that may hold ids, by name.
        date_names: The columns of dates.
        primary_key: The unique one of `key_columns` that other tables refer to.
        joins: (foreign key column, table name) pairs.
    """

    name: str
    stem: names.Stem
    columns: dict[str, pa.ChunkedArray]
    has_decimal_commas: bool
    kind_overrides: dict[str, str]
    key_columns: dict[str, KeyColumn] = field(default_factory=dict)
    date_names: list[str] = field(default_factory=list)
    primary_key: KeyColumn | None = None
    joins: list[tuple[str, str]] = field(default_factory=list)

    @property
    def row_count(self) -> int:
        """The number of rows."""
        return len(next(iter(self.columns.values()), ()))

    @property
    def is_extension(self) -> bool:
        """Whether the primary key is named for another table, as order_id is in refunds."""
        return self.primary_key is not None and not self.is_table_id(self.primary_key)

    def detect_column_roles(self) -> None:
        """Fill `key_columns` and `date_names`, from a sample of each column."""
        for name, column in self.columns.items():
            kind = self.kind_overrides.get(name, "")
            if kind == "ignore" or pa.types.is_nested(column.type):
                continue
            cells = _sample_present_cells(column)
            if kind.startswith("date") or (not kind and _has_dates(name, cells)):
                self.date_names.append(name)
            elif _has_ids(cells) and not id_columns.is_row_index(name, column[:_SAMPLED_ROW_COUNT]):
                self.get_key_column(name)

    def get_key_column(self, name: str, *, is_day: bool = False) -> KeyColumn:
        """Return `key_columns[name]`, after adding it if necessary."""
        if name not in self.key_columns:
            column = self._parse_days(name) if is_day else self.columns[name]
            sampled_ids = convert_to_ids(_sample_present_cells(column)).drop_null().to_pylist()
            self.key_columns[name] = KeyColumn(self.name, name, column, sampled_ids, is_day)
        return self.key_columns[name]

    def _parse_days(self, name: str) -> pa.ChunkedArray:
        """Return the days of a date column as ISO text."""
        kind = self.kind_overrides.get(name, "date")
        times = parse_time_column(
            self.name, name, self.columns[name], self.has_decimal_commas, kind
        )
        days = pa.array(np.floor(times.values), from_pandas=True).cast(pa.int32())
        return pa.chunked_array([days.cast(pa.date32()).cast(pa.string())])

    def resolve_column(self, requested_name: str, parameter: str) -> str:
        """Return the name of the column that the user's `parameter` refers to."""
        return resolve_column_name(self.name, requested_name, self.columns, parameter=parameter)

    def is_table_id(self, column: KeyColumn) -> bool:
        """Return whether `column` is named as this table's id, like id or user_id in users."""
        stem = names.get_stem(column.name)
        return not stem or names.is_abbreviation(stem, self.stem)


def _sample_present_cells(column: pa.ChunkedArray) -> pa.Array:
    """Return a sample of the cells that are not missing."""
    for max_count in (_SAMPLED_ROW_COUNT, 100 * _SAMPLED_ROW_COUNT):  # the second, if it is sparse
        cells = arrow_columns.combine_chunks(column.take(sample_rows(len(column), max_count)))
        cells = cells.filter(pc.invert(arrow_columns.mark_blank_cells(cells)))
        if len(cells) >= _SAMPLED_ROW_COUNT / 10:
            break
    return cells


def _has_dates(name: str, cells: pa.Array) -> bool:
    try:
        return kind_inference.infer_column_kind(name, cells.to_pylist(), len(cells)) == "date"
    except UnusedColumnError:
        return False


def _has_ids(cells: pa.Array) -> bool:
    """Return whether `cells` are integers or short text, and not fractions or booleans."""
    texts = id_columns.normalize_integer_ids(arrow_columns.to_text(cells))
    is_value = pc.match_substring_regex(texts, r"(?i)^([-+]?\d*[.,]\d+(e.*)?|true|false|yes|no)$")
    is_long = pc.greater(pc.utf8_length(texts), _MAX_ID_LENGTH)
    return len(cells) > 0 and pc.mean(pc.or_(is_value, is_long)).as_py() < 0.1


def _read_related_table(name: str, source: Any, spec: Tables) -> TableProfile:
    text_options = TextOptions(encoding=spec.encoding, separator=spec.separator)
    stream = open_table(source, f"the table {name!r}", text_options=text_options)
    columns = stream.read_named_columns()
    table = TableProfile(name, names.get_table_stem(name), columns, stream.has_decimal_commas, {})
    if not table.row_count:
        raise InputError(f"{stream.name} has no rows", parameter="tables")
    for qualified_name, kind in spec.columns.items():
        if match := split_qualified_name(qualified_name, [name]):
            table.kind_overrides[table.resolve_column(match[1], "columns")] = kind
    table.detect_column_roles()
    if name.casefold() not in {n.casefold() for n, key in spec.table_key.items() if key == "none"}:
        table = _drop_repeated_rows(table)
    return table


def _drop_repeated_rows(table: TableProfile) -> TableProfile:
    """Return `table` without later copies of rows, if only those repeat one of its own ids."""
    for key in table.key_columns.values():
        is_row_id = table.is_table_id(key) or names.get_stem(key.name) == names.get_stem("event")
        if not (is_row_id and names.has_id_word(key.name)) or key.is_unique:
            continue
        columns, copy_count = id_columns.drop_copied_rows(table.columns, convert_to_ids(key.cells))
        if copy_count:
            log.warning(
                f"%s: skipped {copy_count:,} rows that repeat an earlier row and its %r. To "
                "keep them, set %s",
                table.name,
                key.name,
                Argument("table_key", {table.name: "none"}),
            )
            table = replace(table, columns=columns, key_columns={}, date_names=[])
            table.detect_column_roles()
            break
    return table


def build_profiles(node_table: NodeTable, spec: Tables) -> dict[str, TableProfile]:
    """Return the profiles of `node_table`, as `NODE_TABLE_NAME`, and of `spec.tables`.

    Raises:
        InputError: A related table is unreadable or empty, or lacks a column of `spec.columns`.
    """
    columns = {
        name: column
        for name, column in node_table.raw_columns.items()
        if name in node_table.columns or name in node_table.id_names
    }
    # A column that is ignored as a feature, such as a customer's id, may still be a key.
    kinds = {name: kind for name, kind in node_table.kind_overrides.items() if kind != "ignore"}
    stem = names.get_table_stem(get_base_name(node_table.name))
    nodes = TableProfile(NODE_TABLE_NAME, stem, columns, node_table.has_decimal_commas, kinds)
    nodes.detect_column_roles()
    if len(node_table.id_names) == 1:
        nodes.primary_key = nodes.get_key_column(node_table.id_names[0])
    sources = spec.get_related_tables().items()
    return {nodes.name: nodes} | {
        name: _read_related_table(name, source, spec) for name, source in sources
    }


def resolve_table_settings(
    settings: Mapping[str, str], tables: Mapping[str, TableProfile], parameter: str
) -> dict[str, str]:
    """Return the user's `settings` for `parameter`, keyed by the related tables' own names."""
    table_names = [name for name in tables if name != NODE_TABLE_NAME]
    name_by_key = {name.casefold(): name for name in table_names}
    for name in settings:
        if name.casefold() not in name_by_key:
            raise InputError(
                f"no related table is named {name!r} (found: {', '.join(table_names)})",
                parameter=parameter,
                value=name,
            )
    return {name_by_key[name.casefold()]: value for name, value in settings.items()}
