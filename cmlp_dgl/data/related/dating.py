"""Find the columns that may date a table's rows, and the joins that would reveal the future."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from cmlp_dgl.data.tables import edge_times, time_detection
from cmlp_dgl.data.tables.time_columns import MAX_PROBED_CELL_COUNT, TimeColumn, probe_time_column

from . import names
from .profiles import TableProfile, convert_to_ids, sample_rows
from .schema import ColumnPath

# Dates that are known long before or after they occur, and so never date a row.
_NON_EVENT_NAME_PATTERN = re.compile(
    r"birth|born|dob|expir|(^|[\W_])(due|exp)|until|limit|deadline|matur|estimated|expected|planned",
    re.IGNORECASE,
)
_PERIOD_NAME_PATTERN = re.compile(
    r"((time|t)[ _]?)?(step|stamp)|time|ts|t|tick|epoch|period|round|season"
    r"|(year|quarter|month|week|day)([ _]?(no|num|number|index))?",
    re.IGNORECASE,
)
_SAMPLED_ROW_COUNT = 100_000  # enough to find rows that join a table of rare events
_MIN_COVERAGE = 0.9  # if a table has a row for this fraction of the rows, having one reveals little
# A joined date is unknown to the rows if it follows more than this fraction of them. The second
# bound applies to a table below `_MIN_COVERAGE`.
_MAX_LATER_FRACTION = 0.5
_MAX_LATER_FRACTION_IF_PARTIAL = 0.1


def list_time_columns(table: TableProfile, row_times: TimeColumn | None) -> list[str]:
    """Return the columns that may date the rows of `table`, given the node table's `row_times`."""
    date_names = [name for name in table.date_names if not _NON_EVENT_NAME_PATTERN.search(name)]
    if row_times is None or row_times.is_date:
        return date_names
    numeric_names = [
        name
        for name, column in table.columns.items()
        if edge_times.has_time_name(name, row_times.name)
        and table.kind_overrides.get(name) != "ignore"
        and probe_time_column(name, column)
    ]
    return numeric_names or (date_names if row_times.end_days is not None else [])


def list_period_columns(table: TableProfile) -> list[str]:
    """Return the columns of numbers that are named like a time, such as step or year."""
    return [
        name
        for name, column in table.columns.items()
        if _PERIOD_NAME_PATTERN.fullmatch(name)
        and table.kind_overrides.get(name) != "ignore"
        and probe_time_column(name, column)
    ]


def remove_attribute_dates(time_names: Sequence[str]) -> list[str]:
    """Return `time_names` without those like signup_date."""
    return [name for name in time_names if not time_detection.is_attribute_date_name(name)]


def list_event_times(table: TableProfile, row_times: TimeColumn | None) -> list[str]:
    """Return the time columns of `table` if its rows are occurrences, like orders and not users."""
    is_entity = names.is_entity(table.stem) and len(table.stem) == 1
    return [] if is_entity else remove_attribute_dates(list_time_columns(table, row_times))


def find_joined_rows(
    tables: Mapping[str, TableProfile],
    table: TableProfile,
    joins: Sequence[tuple[str, str]],
    row_indices: np.ndarray,
) -> tuple[TableProfile, np.ndarray]:
    """Return the last table of `joins`, and the row in it of each of `row_indices`, or -1."""
    for foreign_key, table_name in joins:
        ids = convert_to_ids(table.key_columns[foreign_key].cells.take(np.maximum(row_indices, 0)))
        table = tables[table_name]
        assert table.primary_key is not None
        keys = convert_to_ids(table.primary_key.cells)
        key_rows = pc.indices_nonzero(pc.is_in(keys, ids, skip_nulls=True))  # to hash only those
        matches = key_rows.take(pc.index_in(ids, keys.take(key_rows))).cast("int64")
        row_indices = np.where(row_indices < 0, -1, matches.fill_null(-1).to_numpy())
    return table, row_indices


@dataclass(frozen=True)
class DateComparison:
    """The dates of a joined table, relative to the times of the rows that join it.

    Attributes:
        earlier_names: The time columns that mostly precede the rows.
        later_names: Those that follow too many rows to be known to them.
        is_event: Whether the joined row itself comes later, and not only some of its dates.
    """

    earlier_names: list[str]
    later_names: list[str]
    is_event: bool


def compare_dates(
    tables: Mapping[str, TableProfile],
    table: TableProfile,
    time: ColumnPath,
    joins: Sequence[tuple[str, str]],
    time_names: Sequence[str],
) -> DateComparison:
    """Compare the `time` of the rows of `table` with `time_names`, in the last table of `joins`."""
    sampled_rows = sample_rows(table.row_count, _SAMPLED_ROW_COUNT)
    time_table, time_rows = find_joined_rows(tables, table, time.joins, sampled_rows)
    target, target_rows = find_joined_rows(tables, table, joins, sampled_rows)
    is_joined = (time_rows >= 0) & (target_rows >= 0)
    is_complete = is_joined.mean() >= _MIN_COVERAGE
    earlier_names = []
    later_names = []
    has_dense_later_column = False
    for name in time_names:
        cells = target.columns[name].take(np.maximum(target_rows, 0)).cast("string")
        is_dated = is_joined & convert_to_ids(cells).is_valid().to_numpy(zero_copy_only=False)
        indices = np.flatnonzero(is_dated)
        indices = indices[sample_rows(len(indices), MAX_PROBED_CELL_COUNT - 1)]
        row_times = _parse_times(time_table, time.column, time_rows[indices])
        times = _parse_times(target, name, target_rows[indices])
        if row_times is None or times is None:
            continue
        min_delays, max_delays = _compute_delay_bounds(times, row_times)
        if is_complete or time_detection.is_attribute_date_name(name):
            is_later = np.mean(min_delays > 0) > _MAX_LATER_FRACTION
        else:
            is_later = np.mean(max_delays >= 0) > _MAX_LATER_FRACTION_IF_PARTIAL
        if is_later:
            later_names.append(name)
            has_dense_later_column |= 2 * is_dated.sum() > is_joined.sum()
        elif np.mean(max_delays < 0) > _MAX_LATER_FRACTION:
            earlier_names.append(name)
    is_event = (has_dense_later_column and not earlier_names) if is_complete else bool(later_names)
    return DateComparison(earlier_names, later_names, is_event)


def _compute_delay_bounds(
    times: TimeColumn, row_times: TimeColumn
) -> tuple[np.ndarray, np.ndarray]:
    """Return the least and the most by which each of `times` may follow its row's time."""
    if times.end_days is None or row_times.end_days is None:
        delays = times.values - row_times.values
        return delays, delays
    max_delays = times.end_days - row_times.end_days
    # A date without a time of day may be any time of that day.
    is_coarser = times.resolution == "day" and not row_times.resolution
    return max_delays - is_coarser, max_delays


def _parse_times(table: TableProfile, name: str, row_indices: np.ndarray) -> TimeColumn | None:
    cells = table.columns[name].take(row_indices)
    return (
        probe_time_column(name, cells, table.kind_overrides.get(name, "")) if len(cells) else None
    )
