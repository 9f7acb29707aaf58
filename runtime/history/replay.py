"""Compute the features of rows and events that arrive together, in any order, as in a file."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..encoders.labels import Labels
from .fields import IdColumn
from .history import History, locate_errors
from .source import EventSource, ParsedTable
from .spec import ROW_TABLE, SourceSpec


class _Queries(NamedTuple):
    """The rows to compute one source's features for.

    Attributes:
        keys: Their ids under each of the source's keys.
        times: Their timestamps.
        limits: Each row sees the events before its limit.
    """

    keys: list[IdColumn]
    times: np.ndarray
    limits: np.ndarray


def replay_history(
    stored_history: History,
    queries: Any,
    records: Any,
    labels: Labels | None,
    tables: Mapping[str, Any],
    get_lags: Callable[[SourceSpec], np.ndarray] | None = None,
    *,
    warns_about_old_rows: bool = True,
) -> np.ndarray:
    """Return the features that rows would have if everything arrived in time order.

    A row that is older than a source's sums sees only the events that are passed here, with a
    warning if those start later than the sums.

    Args:
        stored_history: The earlier events. It is not changed.
        queries: The rows whose features are returned, in any order.
        records: Rows that are events for later rows: usually `queries`. None adds no row.
        labels: The labels of `records`, if any.
        tables: Events and attributes, by table name. Those added before are skipped.
        get_lags: Maps a source to how long before each query its events stop. By default 0.
        warns_about_old_rows: False in an update, where late and repeated rows are routine.

    Raises:
        InputError: A table is unknown, a column is missing, or a cell is invalid.
    """
    history = stored_history.copy_attributes([*tables, ROW_TABLE] if tables else [])
    history.add_attributes(tables)
    rows = history.parse_rows(queries)
    row_events = None
    if records is not None:
        row_events = history.parse_table(ROW_TABLE, records, labels, is_id_optional=True)
        if tables:  # no other event can join these rows
            history.add_parent_rows(row_events)
    times = history.get_row_times(rows)
    output = history.create_output(rows, times)
    offset = 0
    sources = zip(stored_history.sources, history.sources, history.create_sources(), strict=True)
    for stored_source, source, empty_source in sources:
        source.repeat_filter = stored_source.repeat_filter  # a replay only reads it
        keys = source.resolve_row_keys(rows)  # no other id needs a state row
        source.aggregator.load_ids(stored_source.aggregator, keys, rows.row_count)
        table = source.spec.table
        table_rows = None
        if table in tables:
            with locate_errors(table):
                table_rows = history.parse_table(table, tables[table])
        elif table == ROW_TABLE and (labels or not source.spec.is_label_source):
            table_rows = row_events
        source_queries = _Queries(keys, times, times - get_lags(source.spec) if get_lags else times)
        is_old = (times <= source.aggregator.folded_until) & bool(source.spec.time)
        _replay_source(source, table_rows, source_queries, ~is_old, output, offset)
        if is_old.any():
            start = _replay_source(empty_source, table_rows, source_queries, is_old, output, offset)
            is_partial = table_rows is None or source.repeat_filter.has_event_before(start)
            if warns_about_old_rows and is_partial:
                source.warn_about_old_rows()
        offset += len(source.spec.aggregates)
    return history.clip_features(output)


def _replay_source(
    source: EventSource,
    table: ParsedTable | None,
    queries: _Queries,
    row_mask: np.ndarray,
    output: np.ndarray,
    offset: int,
) -> float:
    """Queue the events of `table` in `source`, and write the features of the rows in `row_mask`.

    Returns:
        The oldest timestamp in `table`, or infinity if it has none.
    """
    keys, times, limits = queries
    aggregator = source.aggregator
    slots = aggregator.find_slots(keys, len(row_mask), register_ids=table is not None)
    oldest_time = math.inf
    if table is not None:
        events = source.prepare_events(table, skip_undated=True)
        oldest_time = float(np.fmin.reduce(events.times, initial=oldest_time))
        aggregator.queue.push(source.build_batch(events, register_ids=False))
    if not source.spec.time:  # a static table's events have time 0, and every row sees them
        times = np.zeros(len(times))
        limits = np.ones(len(times))
    aggregator.compute_features(slots * row_mask, times, limits, output, offset)
    return oldest_time
