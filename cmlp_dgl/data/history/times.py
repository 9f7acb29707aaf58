"""Read the timestamps of a history's tables, and derive each source's delay and half-lives."""

import math
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cmlp_dgl.data.related.schema import ColumnPath
from cmlp_dgl.data.tables.cell_errors import locate_row_errors
from cmlp_dgl.data.tables.spec import NODE_TABLE_NAME
from cmlp_dgl.data.tables.time_columns import MAX_PROBED_CELL_COUNT
from cmlp_dgl.support.sampling import subsample_evenly
from runtime.encoders.base import Encoder
from runtime.history.events import HALF_LIFE_RATIO
from runtime.history.fields import MILLISECONDS_PER_DAY
from runtime.history.history import History
from runtime.history.spec import ROW_TABLE, HistorySpec, SourceSpec

from .fields import fit_time_encoder, to_field
from .inputs import HistoryInputs

_MAX_HALF_LIFE_COUNT = 10
_OUTLIER_SPAN_COUNT = 10  # a timestamp this many typical spans from the others is a placeholder
_MIN_DAILY_FRACTION = 0.9  # of the events of a table that is dated by day
_LOCAL_MIDNIGHT_PATTERN = r"[ T]00:00(:00(\.0+)?)? ?[-+A-Z]"  # before a UTC offset or a zone


def read_times(inputs: HistoryInputs) -> tuple[HistorySpec, dict[str, np.ndarray]]:
    """Return a spec that reads only timestamps, and those of the node table and the events."""
    schema = inputs.schema
    tables = inputs.get_all_tables()
    paths = {name: events.time for name, events in schema.event_tables.items()}
    paths[ROW_TABLE] = ColumnPath(inputs.time_column) if inputs.time_column else None
    fields = {name: to_field(path, "time") if path else None for name, path in paths.items()}
    encoders: dict[str, dict[str, Encoder]] = {name: {} for name in tables}
    for name, field in fields.items():
        if field:
            time_table_name = field.joins[-1][1] if field.joins else name
            encoder = fit_time_encoder(tables[time_table_name], field.column, inputs.has_dates)
            encoders[time_table_name][field.column] = encoder
    day_columns = [(ROW_TABLE if t == NODE_TABLE_NAME else t, c) for t, c in schema.day_columns]
    for name, column in day_columns:
        encoders[name][column] = fit_time_encoder(tables[name], column, has_dates=True)
    joined_tables = schema.attribute_tables | {ROW_TABLE: inputs.rows}
    spec = HistorySpec(
        time=fields[ROW_TABLE],
        has_dates=inputs.has_dates,
        sources=[SourceSpec(name=name, table=name, time=field) for name, field in fields.items()],
        attributes=[],
        primary_keys={name: t.primary_key for name, t in joined_tables.items() if t.primary_key},
        encoders=encoders,
        day_columns=day_columns,
        table_names=sorted(inputs.get_tables()),
    )
    frames = {name: pa.table(table.columns) for name, table in tables.items()}
    history = History(spec)
    history.add_attributes(frames)
    times_by_table = {}
    for source in spec.sources:
        frame = frames[source.table]
        with locate_row_errors(tables[source.table].name, range(len(frame))):
            times_by_table[source.table] = history.read_event_times(source, frame)
    return spec, times_by_table


def find_time_range(times: np.ndarray) -> tuple[float, float]:
    """Return the first and the last of `times`, apart from placeholders such as 1900-01-01."""
    times = np.unique(times)
    start, end = np.quantile(times, [0.05, 0.95])
    times = times[np.abs(times - (start + end) / 2) <= _OUTLIER_SPAN_COUNT * (end - start)]
    return float(times[0]), float(times[-1])


def should_delay_by_day(
    time_cells: pa.ChunkedArray, event_times: np.ndarray, train_times: np.ndarray
) -> bool:
    """Return whether events are dated by their day, and rows at other times of day.

    Such an event may come after a row of its day. Days start at midnight in UTC, or in the time
    zone of `time_cells`, which are the events' timestamps as they were read.
    """
    times_of_day = event_times[event_times <= train_times.max()] % MILLISECONDS_PER_DAY
    day_starts = np.zeros(1)
    texts = subsample_evenly(time_cells, MAX_PROBED_CELL_COUNT).drop_null().cast(pa.string())
    if pc.all(pc.match_substring_regex(texts, _LOCAL_MIDNIGHT_PATTERN)).as_py():
        day_starts = np.unique(times_of_day)
    is_daily = np.isin(times_of_day, day_starts).sum() >= _MIN_DAILY_FRACTION * len(times_of_day)
    return bool(is_daily and not np.isin(train_times % MILLISECONDS_PER_DAY, day_starts).all())


def fit_half_lives(
    source: SourceSpec, event_times: np.ndarray, train_times: np.ndarray
) -> SourceSpec:
    """Derive the half-lives of `source` from its timestamps.

    The longest half-life is the training rows' time span, or a multiple if the events start much
    earlier. The shortest is about the typical gap between events, or a fraction of the delay if
    that is longer.
    """
    start, end = find_time_range(train_times)
    times = np.unique(event_times[event_times <= end])
    event_span = end - find_time_range(times)[0] if source.time and len(times) else 0
    half_life = end - start or event_span or 1
    while half_life < event_span / HALF_LIFE_RATIO:
        half_life *= HALF_LIFE_RATIO
    level_count = 1
    if source.time:
        median_interval = np.median(np.diff(times)) if len(times) > 1 else half_life
        ratio = half_life / max(median_interval, source.delay / HALF_LIFE_RATIO)
        half_life_count = round(math.log(ratio, HALF_LIFE_RATIO)) + 1
        level_count += min(max(half_life_count, 1), _MAX_HALF_LIFE_COUNT)
    return replace(source, half_life=half_life, level_count=level_count)
