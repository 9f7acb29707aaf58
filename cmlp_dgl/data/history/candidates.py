"""List every aggregate that the related tables, the earlier rows and their labels offer."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from cmlp_dgl.data.related.schema import RelatedTable
from cmlp_dgl.data.tables.arrow_columns import has_unique_rows
from runtime.history.aggregator import COUNT, RECENCY, Aggregate
from runtime.history.derived import Excess
from runtime.history.fields import MILLISECONDS_PER_DAY, Field
from runtime.history.spec import ROW_TABLE, HistorySpec, Key, SourceSpec

from .fields import TableFields, iter_joined_tables, to_field
from .inputs import HistoryInputs
from .keys import add_combined_keys, list_column_keys, list_pair_keys
from .row_keys import list_category_pair_keys, list_parent_keys, list_role_keys
from .times import find_time_range, fit_half_lives, read_times, should_delay_by_day
from .values import SourceValues, list_event_values, list_label_values, list_row_values

_UNIQUENESS_SAMPLE_SIZE = 200_000  # consecutive rows
_OPTIONAL_LEVEL_COUNT = 4  # the newest timestamp, and the three longest half-lives


class Candidates(NamedTuple):
    """The result of `list_candidates`.

    Attributes:
        spec: Has every statistic of every value, under each key and at each half-life.
        times_by_table: The timestamps of the node table and of each event table; NaN if missing.
        deferred_indices: `optional_indices`, and the features that easily fit by chance: rare
            indicators, and half-lives that are long beside the training rows' time span.
        optional_indices: The features that seldom help: derived values, and pairs with a category.
    """

    spec: HistorySpec
    times_by_table: dict[str, np.ndarray]
    deferred_indices: list[int]
    optional_indices: list[int]


class _SourceDraft(NamedTuple):
    """A source without half-lives and aggregates, its values, and its keys that seldom help."""

    spec: SourceSpec
    values: SourceValues
    optional_keys: Collection[Key] = ()


def list_candidates(inputs: HistoryInputs) -> Candidates:
    """Return every feature of `inputs`. No choice depends on events after the last training row."""
    time_spec, times_by_table = read_times(inputs)
    train_times = times_by_table[ROW_TABLE][inputs.train_rows]
    fit_rows = {name: np.flatnonzero(t <= train_times.max()) for name, t in times_by_table.items()}
    fit_rows[ROW_TABLE] = inputs.train_rows
    tables = {
        name: TableFields(table, time_spec.encoders[name], fit_rows.get(name))
        for name, table in inputs.get_all_tables().items()
    }
    drafts = list(_iter_row_drafts(inputs, tables, time_spec.time)) if time_spec.time else []
    for name in inputs.schema.event_tables:
        drafts.append(_create_event_draft(name, inputs, tables, times_by_table))
    row_span = float(np.ptp(find_time_range(train_times)))
    sources = []
    is_deferred = []
    is_optional = []
    for draft in drafts:
        source = fit_half_lives(draft.spec, times_by_table[draft.spec.table], train_times)
        source = _add_aggregates(source, draft.values)
        sources.append(source)
        is_deferred += _mark_deferred(source, draft.values, row_span)
        is_optional += _mark_optional(source, draft)
    spec = replace(
        time_spec,
        sources=sources,
        attributes=_list_attributes(inputs, tables),
        encoders={name: table.encoders for name, table in tables.items()},
    )
    deferred_indices = np.flatnonzero(np.logical_or(is_deferred, is_optional)).tolist()
    return Candidates(spec, times_by_table, deferred_indices, np.flatnonzero(is_optional).tolist())


def _list_attributes(inputs: HistoryInputs, tables: dict[str, TableFields]) -> list[Field]:
    attributes = []
    for joins, table in iter_joined_tables(inputs.schema.row_joins, tables):
        dates = [Field(name, "time") for name in table.date_columns if inputs.has_dates]
        attributes += [field._replace(joins=joins) for field in [*table.means, *dates]]
    return attributes


def _create_event_draft(
    name: str,
    inputs: HistoryInputs,
    tables: dict[str, TableFields],
    times_by_table: dict[str, np.ndarray],
) -> _SourceDraft:
    """Return the source of the event table `name`."""
    events = inputs.schema.event_tables[name]
    times = times_by_table[name]
    row_times = times_by_table[ROW_TABLE]
    keys = [Key((to_field(row, "id"),), (to_field(event, "id"),)) for row, event in events.keys]
    time = to_field(events.time, "time") if events.time else None
    mean_ages = {}
    delay = 0.0
    if time and inputs.has_dates:
        mean_ages = tables[name].compute_mean_ages(time, times)
        cells = tables[time.joins[-1][1] if time.joins else name].table.columns[time.column]
        if should_delay_by_day(cells, times, row_times[inputs.train_rows]):
            delay = float(MILLISECONDS_PER_DAY)
    values = list_event_values(tables[name], keys, tables, mean_ages)
    keys = add_combined_keys(keys, name, inputs.schema, tables[name])
    if time:
        keys += list_parent_keys(keys, tables[name], times + delay, inputs.rows, row_times)
    source = _create_source(name, events.table, time, keys)
    return _SourceDraft(replace(source, delay=delay), values)


def _iter_row_drafts(
    inputs: HistoryInputs, tables: dict[str, TableFields], time: Field
) -> Iterator[_SourceDraft]:
    """Yield the sources of the earlier rows, by entity, and of their labels, also by category."""
    rows = tables[ROW_TABLE]
    id_keys = list_column_keys(inputs.rows, inputs.rows.id_columns - {time.column})
    category_names = set(rows.category_columns) - inputs.rows.id_columns
    category_keys = list_column_keys(inputs.rows, category_names)
    entity_keys = id_keys + list_pair_keys(id_keys, rows)
    if id_keys:
        optional_keys = list_category_pair_keys(id_keys, category_keys, rows)
        keys = entity_keys + list_role_keys(id_keys, rows) + optional_keys
        source = _create_row_source("rows", inputs, time, keys)
        yield _SourceDraft(source, list_row_values(rows), optional_keys)
    if inputs.label_delay is not None:
        keys = entity_keys + category_keys + list_role_keys(id_keys + category_keys, rows)
        for joins, table in iter_joined_tables(inputs.schema.row_joins, tables):
            fields = [Field(name, "id", joins=joins) for name in table.category_columns]
            keys += [Key((field,), (field,)) for field in fields]
        source = _create_row_source("labels", inputs, time, keys)
        source = replace(source, is_label_source=True, delay=inputs.label_delay)
        yield _SourceDraft(source, list_label_values(inputs))


def _create_row_source(
    name: str, inputs: HistoryInputs, time: Field, keys: list[Key]
) -> SourceSpec:
    source = replace(_create_source(name, inputs.rows, time, keys), table=ROW_TABLE)
    if len(inputs.id_names) > 1:
        identity = [column for column in inputs.id_names if column != time.column]
        return replace(source, identity=identity, has_unique_events=True)
    return source


def _create_source(
    name: str, table: RelatedTable, time: Field | None, keys: list[Key]
) -> SourceSpec:
    """Return a source without values. With `time`, it also has the key of all events."""
    identity, has_unique_events = _find_identity(table, time)
    return SourceSpec(
        name=name,
        table=name,
        time=time,
        keys=[*keys, None] if time else [*keys],
        identity=identity,
        has_unique_events=has_unique_events,
    )


def _find_identity(table: RelatedTable, time: Field | None) -> tuple[list[str], bool]:
    """Return columns that tell the events of one timestamp apart, and whether they always do."""
    if table.primary_key:
        return [table.primary_key], True
    time_names = [time.column] if time and not time.joins else []
    names = [
        name
        for name, column in table.columns.items()
        if name not in time_names
        and not pa.types.is_nested(column.type)
        and table.kind_overrides.get(name) != "ignore"
    ]
    sample = pa.table(table.columns).select(names + time_names)[-_UNIQUENESS_SAMPLE_SIZE:]
    return names, has_unique_rows(sample)


def _add_aggregates(source: SourceSpec, values: SourceValues) -> SourceSpec:
    """Return `source` with `values`, and with all aggregates."""
    levels = range(source.level_count)
    level_groups = (levels, levels[:_OPTIONAL_LEVEL_COUNT], [1 if source.time else 0])
    means: dict[Any, float] = {}
    statistics = []  # as (value_index, level, is_presence)
    for group, group_levels in zip(values, level_groups, strict=True):
        for value, mean in group.items():
            means[value] = mean
            is_indicator = isinstance(value, Field) and value.kind == "term"
            has_presence = isinstance(value, Excess) or (is_indicator and not mean)
            for level in group_levels:
                statistics.append((len(means), level, False))
                if has_presence:
                    statistics.append((len(means), level, True))
    aggregates = []
    for key_index, key in enumerate(source.keys):
        aggregates += [Aggregate(key_index, RECENCY)] if source.time else []
        aggregates += [Aggregate(key_index, COUNT, level) for level in levels]
        # A mean over all events has few independent samples, and one over a pair has few events.
        if source.is_label_source or not source.time or (key and len(key.row_fields) == 1):
            aggregates += [Aggregate(key_index, *statistic) for statistic in statistics]
    return replace(source, values=[*means], value_means=[*means.values()], aggregates=aggregates)


def _mark_deferred(source: SourceSpec, values: SourceValues, row_span: float) -> list[bool]:
    """Mark the aggregates of `source` whose value is not frequent, or whose half-life is long."""
    return [
        aggregate.value_index > len(values.frequent)
        or (aggregate.level > 0 and source.get_half_life(aggregate.level) > row_span / 2)
        for aggregate in source.aggregates
    ]


def _mark_optional(source: SourceSpec, draft: _SourceDraft) -> list[bool]:
    """Mark the aggregates of `source` that have an optional value or key of its `draft`."""
    return [
        (value_index > COUNT and source.values[value_index - 1] in draft.values.optional)
        or source.keys[key_index] in draft.optional_keys
        for key_index, value_index, *_ in source.aggregates
    ]
