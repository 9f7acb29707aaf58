"""List the values that a history's source may average."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from runtime.history.fields import Field
from runtime.history.spec import Key

from .derived_values import DerivedValueFitter
from .fields import MIN_INDICATOR_FRACTION, TableFields, iter_joined_tables
from .inputs import HistoryInputs

_MAX_VALUE_COUNT = 48  # values of one source: its own columns first, then joined ones
_MAX_RARE_VALUE_COUNT = 256  # rare indicators of one source, the most frequent first
_MAX_RARE_CELL_COUNT = 2**27  # rare indicators * table rows, which bounds their memory
_MAX_CLASS_COUNT = 16  # the most frequent classes, whose rates are candidates


class SourceValues(NamedTuple):
    """The values of a source, each with the mean that centers it.

    Attributes:
        frequent: Those that are averaged at every half-life.
        optional: Derived values, which are averaged at a few half-lives, and seldom help.
        rare: Rare indicators and their measurements, which are averaged at the longest half-life.
    """

    frequent: Mapping[Any, float]
    optional: Mapping[Any, float] = {}
    rare: Mapping[Any, float] = {}


def list_event_values(
    table: TableFields,
    keys: list[Key],
    attribute_tables: dict[str, TableFields],
    mean_ages: Mapping[Field, float],
) -> SourceValues:
    """Return the values of the events in `table`, and of the `attribute_tables` that they join.

    An infrequent category has the mean 0, so that its sum is not centered and tells whether any
    event had it. A measurement is as rare as its indicator.
    """
    means, rare_fields = _list_fields(table, keys, attribute_tables)
    means = {
        field: 0.0 if field.kind == "term" and mean < MIN_INDICATOR_FRACTION else mean
        for field, mean in list(means.items())[:_MAX_VALUE_COUNT]
    }
    key_names = {field.local_field.column for key in keys for field in key.event_fields}
    measurements, optional_values = DerivedValueFitter(table, key_names).fit_values()
    frequent_values = [m for m in measurements if m.indicator in means]
    rare_values = [*rare_fields, *(m for m in measurements if m.indicator in rare_fields)]
    return SourceValues(
        {**means, **dict.fromkeys(frequent_values, 0.0), **mean_ages},
        dict.fromkeys(optional_values, 0.0),
        dict.fromkeys(rare_values, 0.0),
    )


def _list_fields(
    table: TableFields, keys: list[Key], attribute_tables: dict[str, TableFields]
) -> tuple[dict[Any, float], list[Field]]:
    """Return the means of an event's own and joined fields, and its rare indicators."""
    means = dict(table.means)
    rare_means = dict(table.rare_means)
    row_count = table.row_count
    # A join through a column of every key gives the same value for all of an id's events.
    value_joins = tuple(
        (column, joined_name)
        for column, joined_name in table.table.joins
        if any(Field(column, "id") not in key.event_fields for key in keys)
    )
    for joins, joined_table in iter_joined_tables(value_joins, attribute_tables):
        means |= {field._replace(joins=joins): mean for field, mean in joined_table.means.items()}
        rare_means |= {f._replace(joins=joins): mean for f, mean in joined_table.rare_means.items()}
        row_count += joined_table.row_count
    # The indicators of key fields would memorize ids.
    key_fields = {field for key in keys for field in key.event_fields}
    rare_fields = [f for f in rare_means if f._replace(kind="id", term="") not in key_fields]
    rare_fields.sort(key=rare_means.__getitem__, reverse=True)
    max_rare_count = min(_MAX_RARE_VALUE_COUNT, _MAX_RARE_CELL_COUNT // max(row_count, 1))
    return means, rare_fields[:max_rare_count]


def list_row_values(rows: TableFields) -> SourceValues:
    """Return the numbers of the node table, as the values of earlier rows."""
    means = [(field, mean) for field, mean in rows.means.items() if field.kind != "term"]
    return SourceValues(dict(means[:_MAX_VALUE_COUNT]))


def list_label_values(inputs: HistoryInputs) -> SourceValues:
    """Return the most frequent classes, with their training rates: of two, only the second."""
    labels = inputs.labels.take(inputs.train_rows)
    class_indices = [1]
    if not inputs.target.is_binary(len(inputs.classes)):
        class_indices = inputs.target.select_history_outputs(labels.values, _MAX_CLASS_COUNT)
    return SourceValues({i: float(labels.get_indicator(i).mean()) for i in sorted(class_indices)})
