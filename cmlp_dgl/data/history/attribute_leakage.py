"""Exclude the attributes of entities that were overwritten after the labels became known."""

import logging
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cmlp_dgl.data.related.profiles import convert_to_ids
from cmlp_dgl.data.related.schema import RelatedSchema, RelatedTable
from cmlp_dgl.data.tables.arrow_columns import combine_chunks, to_text
from cmlp_dgl.data.tables.target_leakage import detect_leakage
from cmlp_dgl.data.tables.time_columns import TimeColumn
from cmlp_dgl.support.sampling import subsample_evenly
from runtime.encoders.category import CategoryEncoder
from runtime.errors import Argument

log = logging.getLogger(__name__)

_SAMPLE_SIZE = 5000  # entities of one group
_MAX_SORTED_ROW_COUNT = 500_000  # beyond this, only a sample of the entities is followed
_MIN_ENTITY_COUNT = 20  # in each group that is compared
_MIN_ENDED_FRACTION = 2 / 3  # of the entities with a class, if that class is terminal
_MAX_EXCEPTION_FRACTION = 0.05  # of the ended entities, such as reactivated accounts


def exclude_leaking_attributes(
    schema: RelatedSchema, rows: RelatedTable, labels: np.ndarray, times: TimeColumn | None
) -> None:
    """Give leaking columns the kind "ignore", with a warning. A kind that the user set stays.

    An *entity* is an id that rows refer to. A class is *terminal* if entities change to it and then
    have no more rows, as with churn or a failure. A column leaks if it tells which entities ended
    so, already at their first row. A joined column also leaks if each entity has one row, and the
    column is a copy of that row's label.

    Args:
        schema: The tables that `rows` join are checked, and their `kind_overrides` changed.
        rows: The node table, which is checked and changed too.
        labels: The class index of each training row, and -1 for every other row.
        times: The rows' times, if they have any.
    """
    if times:
        for key_name in sorted(rows.id_columns - {rows.primary_key}):
            ids = convert_to_ids(rows.columns[key_name])
            for groups in _iter_end_groups(_find_ids(ids, ids), labels, times.values):
                names = _find_separating_columns(rows, *groups)
                _exclude_columns(rows, [name for name in names if name != times.name], "")
    for key_name, table_name in schema.row_joins:
        table = schema.attribute_tables[table_name]
        keys = convert_to_ids(table.columns[str(table.primary_key)])
        entities = _find_ids(convert_to_ids(rows.columns[key_name]), keys)
        prefix = f"{table_name}."
        if np.bincount(entities[entities >= 0]).max(initial=0) == 1:
            _exclude_columns(table, _find_label_copies(table, entities, labels), prefix)
        elif times:
            for ended_rows, survivor_rows in _iter_end_groups(entities, labels, times.values):
                groups = (entities[ended_rows], entities[survivor_rows])
                _exclude_columns(table, _find_separating_columns(table, *groups), prefix)


def _find_ids(ids: pa.Array, keys: pa.Array) -> np.ndarray:
    """Return the index of the first of `keys` that equals each of `ids`, or -1."""
    return np.asarray(pc.index_in(ids, keys, skip_nulls=True).fill_null(-1))


def _exclude_columns(table: RelatedTable, names: list[str], name_prefix: str) -> None:
    for name in names:
        table.kind_overrides[name] = "ignore"
        log.warning(
            "Column %r seems to have been written after the labels were known (target leakage), "
            "so it is excluded. To keep it, set %s",
            name_prefix + name,
            Argument("columns", {name_prefix + name: "KIND"}),
        )


def _sample_columns(table: RelatedTable, row_indices: np.ndarray) -> dict[str, pa.Array]:
    """Return a sample of the cells at `row_indices` as text, for each column that may leak."""
    sample = subsample_evenly(row_indices, _SAMPLE_SIZE)
    return {
        name: to_text(combine_chunks(column.take(sample)))
        for name, column in table.columns.items()
        if name not in {*table.id_columns, *table.kind_overrides}
        and not pa.types.is_nested(column.type)
    }


def _find_label_copies(table: RelatedTable, entities: np.ndarray, labels: np.ndarray) -> list[str]:
    """Return the columns that rename the `labels` of rows, which join the `entities` of `table`."""
    rows = subsample_evenly(np.flatnonzero((labels >= 0) & (entities >= 0)), _SAMPLE_SIZE)
    if len(rows) < _MIN_ENTITY_COUNT:
        return []
    return [
        name
        for name, cells in _sample_columns(table, entities[rows]).items()
        if detect_leakage(CategoryEncoder(name), cells.to_pylist(), labels[rows]) == "label_copy"
    ]


def _iter_end_groups(
    entities: np.ndarray, labels: np.ndarray, times: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each terminal class, yield the first rows of its entities and of the longest survivors.

    The arguments have one value for each row. An unknown entity or label is -1.
    """
    stride = len(entities) // _MAX_SORTED_ROW_COUNT + 1
    rows = np.flatnonzero((entities >= 0) & (entities % stride == 0))
    rows = rows[np.lexsort([times[rows], entities[rows]])]
    first_rows = rows[np.diff(entities[rows], prepend=-1) != 0]
    last_rows = rows[np.diff(entities[rows], append=-1) != 0]
    end_counts = np.bincount(labels[last_rows] + 1)[1:]
    for label in np.flatnonzero(end_counts >= _MIN_ENTITY_COUNT):
        is_ended = labels[last_rows] == label
        entity_count = len(np.unique(entities[rows[labels[rows] == label]]))
        is_terminal = (
            end_counts[label] >= _MIN_ENDED_FRACTION * entity_count
            and np.mean(labels[first_rows[is_ended]] == label) < 0.5
        )
        is_other = ~is_ended & (labels[first_rows] >= 0)
        if is_terminal and is_other.sum() >= 2 * _MIN_ENTITY_COUNT:
            is_survivor = is_other & (times[last_rows] >= np.median(times[last_rows[is_other]]))
            yield first_rows[is_ended], first_rows[is_survivor]


def _find_separating_columns(
    table: RelatedTable, ended_rows: np.ndarray, survivor_rows: np.ndarray
) -> list[str]:
    survivor_columns = _sample_columns(table, survivor_rows)
    return [
        name
        for name, cells in _sample_columns(table, ended_rows).items()
        if _has_separating_value(cells, survivor_columns[name])
    ]


def _has_separating_value(ended_cells: pa.Array, survivor_cells: pa.Array) -> bool:
    """Return whether having or lacking one value marks nearly all ended entities, and few others.

    Many survivors may have ended by the time of the export, so up to half may be marked.
    """
    codes = pa.concat_arrays([ended_cells, survivor_cells]).dictionary_encode().indices.to_numpy()
    ended, survivors = (
        np.bincount(group, minlength=len(codes)) / len(group)
        for group in np.split(codes, [len(ended_cells)])
    )
    # One exception fewer is allowed, as a small group is often nearly unanimous by chance.
    max_fraction = _MAX_EXCEPTION_FRACTION - 1 / len(ended_cells)
    is_end_value = (ended >= 1 - max_fraction) & (survivors <= 0.5)
    is_survivor_value = (ended <= max_fraction) & (survivors >= 0.5)
    return bool((is_end_value | is_survivor_value).any())
