"""Build the state of a history that the model file stores: its rows, labels and events."""

import logging
from typing import Any

import numpy as np
import pyarrow as pa

from cmlp_dgl.data.splits import TEST, Split
from runtime.history.history import History
from runtime.history.spec import ROW_TABLE, HistorySpec, SourceSpec
from runtime.history.watermark import advance_watermark

from .inputs import HistoryInputs
from .times import find_time_range

log = logging.getLogger(__name__)


def build_state(
    spec: HistorySpec, inputs: HistoryInputs, split: Split, times_by_table: dict[str, np.ndarray]
) -> History:
    """Return the history of every row, label and event that the model file may hold.

    A predefined split keeps its test labels out. If it is in time order, everything from its first
    test row on stays out, since later events would reveal those labels.
    """
    frames = {name: pa.table(table.columns) for name, table in inputs.get_all_tables().items()}
    times = times_by_table[ROW_TABLE]
    is_test = (split.assignments == TEST) & split.is_predefined
    labels = inputs.labels._replace(is_labeled=inputs.labels.is_labeled & ~is_test)
    cutoff = times.min(initial=np.inf, where=is_test)
    if cutoff < times[inputs.train_rows].max() or not spec.time:
        cutoff = np.inf
    is_dated = _mark_dated_rows(inputs.rows.name, times)
    history = History(spec)
    history.add_attributes(frames)
    row_indices = np.flatnonzero((times < cutoff) & is_dated)
    records = _take_rows(frames[ROW_TABLE], row_indices)
    history.prepare_rows(records, labels.take(row_indices)).apply_update()
    for source in spec.sources:
        if source.table == ROW_TABLE:
            continue
        event_times = times_by_table[source.table]
        is_kept = event_times < cutoff
        if source.time and cutoff == np.inf:
            is_kept = _mark_dated_rows(source.name, event_times)
            is_kept[is_kept] = _mark_current_events(
                source, event_times[is_kept], times[is_dated], inputs.label_delay
            )
        history.add_events(source.table, _take_rows(frames[source.table], np.flatnonzero(is_kept)))
    return history


def _take_rows(table: pa.Table, indices: np.ndarray) -> Any:
    return table if len(indices) == len(table) else table.take(indices)


def _mark_dated_rows(name: str, times: np.ndarray) -> np.ndarray:
    """Mark the timestamps that are neither missing nor a placeholder such as 9999-12-31.

    A placeholder would raise the watermark past every later row, and so end the label delay.
    """
    is_dated: np.ndarray = np.isfinite(times)
    is_placeholder = times > find_time_range(times[is_dated])[1] if is_dated.any() else is_dated
    if is_placeholder.any():
        log.warning(
            f"{name}: data row {is_placeholder.argmax() + 1:,} is dated far after the others, so "
            f"the model file's history leaves out such rows ({is_placeholder.sum():,} in all)"
        )
    return is_dated & ~is_placeholder


def _mark_current_events(
    source: SourceSpec, event_times: np.ndarray, row_times: np.ndarray, label_delay: float | None
) -> np.ndarray:
    """Mark the events to store: all, unless they run far past the last row.

    Labeled rows end about one label delay before the data was exported. Events long after that
    are the future of rows that have yet to be scored, and the sums could not be rewound for those.
    """
    distinct_times = np.unique(row_times)
    last_time = distinct_times[-1]
    margin = np.ptp(distinct_times)
    if label_delay is not None:
        margin = 2 * (label_delay + np.diff(distinct_times).max(initial=0))
    end_time = advance_watermark(-np.inf, event_times, source.half_life, has_dates=False)
    if end_time <= last_time + margin:
        return np.ones(len(event_times), bool)
    log.warning(
        f"{source.name}: {(event_times > last_time).sum():,} events come after the last row, "
        "some long after, so the model file stops at that row. Pass the table again to "
        "`cmlp update` or `cmlp predict`, which skip the events that the model has"
    )
    return np.asarray(event_times <= last_time)
