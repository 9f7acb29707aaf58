"""List the keys that node rows offer beyond equal ids: by parent, by role, and by category."""

import logging
from itertools import combinations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cmlp_dgl.data.related import names
from cmlp_dgl.data.related.profiles import convert_to_ids, is_copy
from cmlp_dgl.data.related.schema import RelatedTable
from cmlp_dgl.support.sampling import subsample_evenly
from runtime.errors import Argument
from runtime.history.fields import Field
from runtime.history.spec import ROW_TABLE, Key

from .fields import TableFields
from .keys import list_column_keys, list_pair_keys

log = logging.getLogger(__name__)

_SAMPLE_SIZE = 50_000  # rows
_MAX_SKEWED_FRACTION = 0.01  # of the events, whose order to their parent row is due to clock skew
_MIN_PARENT_FRACTION = 0.75  # of the events since the first row; an update needs half
_MIN_ROLE_ID_COUNT = 10  # that two columns share. Fewer values are the levels of a category.
_MIN_ROLE_OVERLAP = 0.2  # of the distinct ids of the smaller column
_MAX_ROLE_PAIR_COUNT = 2
_MAX_PAIRED_CATEGORY_COUNT = 8


def list_parent_keys(
    keys: list[Key],
    events: TableFields,
    event_times: np.ndarray,
    rows: RelatedTable,
    row_times: np.ndarray,
) -> list[Key]:
    """Return the keys that events take from their parent, the node row whose id they hold.

    A ticket's messages follow it, so they inform only later tickets, such as those of its customer.
    If the events precede or often lack their parents, there is no such key: a service could not
    resolve it.

    Args:
        keys: The keys that the events already have.
        events: The event table.
        event_times: When each event is known.
        rows: The node table.
        row_times: Each row's timestamp.
    """
    local_keys = [key for key in keys if not key.event_fields[0].joins]
    parent_keys = []
    for row_fields, (foreign_key, *_) in local_keys:
        if not rows.primary_key or row_fields != (Field(rows.primary_key, "id"),):
            continue
        indices = subsample_evenly(events.fit_rows, _SAMPLE_SIZE)
        event_ids = convert_to_ids(events.table.columns[foreign_key.column].take(indices))
        row_ids = convert_to_ids(rows.columns[rows.primary_key])
        parents = np.asarray(pc.index_in(event_ids, row_ids, skip_nulls=True).fill_null(-1))
        has_parent = parents[event_times[indices] >= np.nanmin(row_times)] >= 0
        if has_parent.sum() < _MIN_PARENT_FRACTION * len(has_parent):
            continue
        indices = indices[parents >= 0]
        parents = parents[parents >= 0]
        if not _check_parent_order(events.table.name, event_times[indices] - row_times[parents]):
            continue
        copied_names = {
            row_field.column
            for (row_field, *_), (event_field, *_) in local_keys
            if not row_field.joins
            and is_copy(
                events.table.columns[event_field.column].take(indices),
                rows.columns[row_field.column].take(parents),
            )
        }
        joins = ((foreign_key.column, ROW_TABLE),)
        parent_keys += [
            Key((field,), (field._replace(joins=joins),))
            for (field,), _ in list_column_keys(rows, rows.id_columns - copied_names)
        ]
    return parent_keys


def _check_parent_order(table_name: str, delays: np.ndarray) -> bool:
    """Return whether events follow their parents by `delays`. Warn if they are simultaneous."""
    max_skewed_count = _MAX_SKEWED_FRACTION * len(delays)
    if np.count_nonzero(delays) < max_skewed_count:
        log.warning(
            "%s: each event has the time of the node row whose id it holds, so that row does not "
            "see it. If it is known when the row is predicted, as an order's items are, set %s",
            table_name,
            Argument("table_time", {table_name: "none"}),
        )
    return bool(np.count_nonzero(delays < 0) < max_skewed_count)


def list_role_keys(keys: list[Key], rows: TableFields) -> list[Key]:
    """Return the keys between two columns of `keys` that hold one type of entity in two roles.

    A transfer thus sees what its sender has received, and a match the home team's away matches.
    """
    sample = subsample_evenly(rows.fit_rows, _SAMPLE_SIZE)
    ids_by_field = {
        field: convert_to_ids(pc.unique(rows.table.columns[field.column].take(sample))).drop_null()
        for (field,), _ in keys
    }
    role_keys = []
    for (first, first_ids), (second, second_ids) in combinations(ids_by_field.items(), 2):
        shared_ids = first_ids.filter(pc.is_in(first_ids, second_ids))
        min_count = _MIN_ROLE_OVERLAP * min(len(first_ids), len(second_ids))
        if len(shared_ids) >= max(min_count, _MIN_ROLE_ID_COUNT) and _is_same_entity_type(
            first.column, second.column, shared_ids, rows.table
        ):
            role_keys += [Key((first,), (second,)), Key((second,), (first,))]
    return role_keys[: 2 * _MAX_ROLE_PAIR_COUNT]


def _is_same_entity_type(first: str, second: str, shared_ids: pa.Array, rows: RelatedTable) -> bool:
    """Return whether two columns share ids by design. Any two columns of integers may overlap."""
    first_tables, second_tables = ({t for c, t in rows.joins if c == n} for n in (first, second))
    if first_tables and second_tables:
        return not first_tables.isdisjoint(second_tables)
    first_stem, second_stem = map(names.get_stem, (first, second))
    return (
        not pc.any(pc.utf8_is_digit(shared_ids)).as_py()
        or not set(first_stem).isdisjoint(second_stem)
        or (names.is_role(first_stem) and names.is_role(second_stem))
    )


def list_category_pair_keys(
    id_keys: list[Key], category_keys: list[Key], rows: TableFields
) -> list[Key]:
    """Return pairs of the first id and a category, which tell whether a country is new, say."""
    return [
        pair_key
        for category_key in category_keys[:_MAX_PAIRED_CATEGORY_COUNT]
        for pair_key in list_pair_keys([id_keys[0], category_key], rows)
    ]
