"""Test which columns, alone or combined, can be the key of a history's source."""

from collections.abc import Container
from itertools import combinations, product

import pyarrow as pa
import pyarrow.compute as pc

from cmlp_dgl.data.related.schema import RelatedSchema, RelatedTable
from cmlp_dgl.data.tables.arrow_columns import has_unique_rows
from runtime.history.fields import Field
from runtime.history.spec import Key

from .fields import TableFields

_MAX_DISTINCT_FRACTION = 0.9  # of the rows: a column with more distinct values is no key
_MAX_PAIRED_KEY_COUNT = 4  # keys of one source that are combined, or that are composite
_MIN_PAIRS_PER_ID = 1.05  # otherwise one id of a pair determines the other
_MAX_PAIRS_PER_ID = 32  # which keeps the state proportional to the ids


def list_column_keys(rows: RelatedTable, names: Container[str]) -> list[Key]:
    """Return a key between rows for each of the columns `names` in which enough values repeat."""
    fields = [
        Field(name, "id")
        for name, column in rows.columns.items()
        if name in names and len(pc.unique(column)) <= _MAX_DISTINCT_FRACTION * len(column)
    ]
    return [Key((field,), (field,)) for field in fields]


def add_combined_keys(
    keys: list[Key], table_name: str, schema: RelatedSchema, table: TableFields
) -> list[Key]:
    """Return the one-column `keys` of an event table with the useful keys of several columns."""
    if not schema.event_tables[table_name].time:
        composite_keys = _list_composite_keys(keys)
        if any((table_name, key.event_fields[0].column) in schema.day_columns for key in keys):
            return composite_keys or keys  # any other key would also read later days
        if composite_keys and _is_unique(composite_keys[0], table.table):
            return keys + composite_keys
    return keys + list_pair_keys(keys, table)


def _list_composite_keys(keys: list[Key]) -> list[Key]:
    """Return the keys that join all key columns of a table at once, if it has several."""
    row_fields_by_event_field: dict[Field, list[Field]] = {}
    for (row_field,), (event_field,) in keys:
        if not event_field.joins:
            row_fields_by_event_field.setdefault(event_field, []).append(row_field)
    return [
        Key(row_fields, tuple(row_fields_by_event_field))
        for row_fields in product(*row_fields_by_event_field.values())
        if len(set(row_fields)) == len(row_fields) > 1
    ][:_MAX_PAIRED_KEY_COUNT]


def _is_unique(key: Key, table: RelatedTable) -> bool:
    """Return whether no two rows of `table` have the same ids in the event fields of `key`."""
    rows = pa.table({field.column: table.columns[field.column] for field in key.event_fields})
    return has_unique_rows(rows)


def list_pair_keys(keys: list[Key], table: TableFields) -> list[Key]:
    """Return keys of two of `keys`, such as a customer and a device, whose pairs of ids repeat."""
    pair_keys = []
    direct_keys = [key for key in keys if not key.event_fields[0].joins][:_MAX_PAIRED_KEY_COUNT]
    for first, second in combinations(direct_keys, 2):
        key = Key(first.row_fields + second.row_fields, first.event_fields + second.event_fields)
        if any(len(set(fields)) < 2 for fields in key):
            continue
        names = [field.column for field in key.event_fields]
        events = pa.table({name: table.table.columns[name] for name in names}).take(table.fit_rows)
        pairs = events.group_by(names).aggregate([])
        id_count = max(len(pc.unique(column)) for column in pairs.columns)
        max_count = min(_MAX_PAIRS_PER_ID * id_count, _MAX_DISTINCT_FRACTION * len(events))
        if _MIN_PAIRS_PER_ID * id_count < len(pairs) <= max_count:
            pair_keys.append(key)
    return pair_keys
