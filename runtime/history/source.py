"""`EventSource`: the state of one stream of events, and its conversion from parsed tables."""

import math
import re
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..encoders.labels import Labels
from ..encoders.values import parse_date
from ..errors import RowError
from .aggregator import DecayedAggregator
from .attributes import AttributeTable, resolve_field
from .derived import compute_ages
from .events import EventBatch
from .fields import (
    MILLISECONDS_PER_DAY,
    Column,
    Field,
    IdColumn,
    combine_ids,
    expand_values,
    parse_id,
    take_cells,
)
from .repeats import Identities, RepeatFilter, Selection
from .spec import ROW_TABLE, SourceSpec
from .watermark import advance_watermark

# A date this far past the watermark is a placeholder, such as 9999-12-31.
_MAX_TIME_JUMP = 50 * 365 * MILLISECONDS_PER_DAY
_ALL_EVENTS = IdColumn(["*"])  # every row's id under the key None
# The spellings that differ between file formats, as in 9.90, TRUE and 2024-03-01T00:00Z.
_TRAILING_ZEROS_PATTERN = re.compile(r"(\.\d*[1-9])0+(?=\x00|$)")
_ISO_DATE_PATTERN = re.compile(r"(?<![^\x00])\d{4}-\d\d-\d\d([ T]\d\d:[^\x00]+)?(?![^\x00])")
_BOOLEAN_PATTERN = re.compile("True|TRUE|False|FALSE")
NO_ROW_INDICES = np.zeros(0, np.intp)


class ParsedTable(NamedTuple):
    """A batch of one table's rows: their raw cells, their parsed fields, and any labels."""

    row_count: int
    cells: Mapping[str, Any]
    columns: Mapping[Field, Column]
    labels: Labels | None = None


class PreparedEvents(NamedTuple):
    """A validated batch, from `EventSource.prepare_events`.

    Attributes:
        table: All of its rows.
        times: Their timestamps.
        mask: Whether each row is added. None if all are.
        selection: What the source's `RepeatFilter` will remember.
        repeated_indices: The rows that are skipped because they were added before.
    """

    table: ParsedTable
    times: np.ndarray
    mask: np.ndarray | None
    selection: Selection
    repeated_indices: np.ndarray


def _format_date(match: re.Match[str]) -> str:
    """Return the matched date in milliseconds since 1970, or unchanged if it is invalid."""
    try:
        return f"{parse_date(match[0]) * MILLISECONDS_PER_DAY:.0f}"
    except ValueError:
        return match[0]


def _format_identity(cells: tuple[Any, ...]) -> str:
    """Return text that is the same for an event in any file format, or "" if `cells` are empty."""
    try:
        if len(cells) == 1:
            return parse_id(cells[0])
        text = "\0".join(map(parse_id, cells)).strip("\0")
    except ValueError:
        return repr(cells)
    text = _ISO_DATE_PATTERN.sub(_format_date, text) if "-" in text else text
    text = _TRAILING_ZEROS_PATTERN.sub(r"\1", text) if "." in text else text
    return _BOOLEAN_PATTERN.sub(lambda match: match[0].lower(), text)


class EventSource:
    """Aggregates the events that `spec` describes, with joins to `attribute_tables`."""

    def __init__(
        self, spec: SourceSpec, attribute_tables: Mapping[str, AttributeTable], has_dates: bool
    ) -> None:
        self.spec = spec
        self.aggregator = DecayedAggregator(
            spec.aggregates, len(spec.keys), 1 + len(spec.values), spec.half_life, spec.level_count
        )
        self.repeat_filter = RepeatFilter()
        self._attribute_tables = attribute_tables
        self._has_dates = has_dates
        self._max_time_jump = _MAX_TIME_JUMP if has_dates else math.inf
        self._row_fields = [key.row_fields if key else () for key in spec.keys]
        self._event_fields = [key.event_fields if key else () for key in spec.keys]
        fields = (field for field in spec.iter_event_fields() if field != spec.time)
        self._feature_columns = sorted({field.local_field.column for field in fields})
        joins = {field.joins[0] for field in spec.iter_event_fields() if field.joins}
        self._parent_id_fields = [Field(key, "id") for key, name in joins if name == ROW_TABLE]
        self._value_means = np.array([0, *spec.value_means], np.float32)[:, None]

    def warn_about_old_rows(self) -> None:
        """Warn that rows precede the sums, and get no features from this source."""
        warnings.warn(
            f"some rows are older than the model's history of {self.spec.name}, which holds their "
            "future, so they are predicted without it",
            stacklevel=2,
        )

    def check_parents(self, table: ParsedTable) -> None:
        """Raise `RowError` if most events of `table` take a key from a node row that was not added.

        No later row would see those events, and a retry would skip them as repeats.
        """
        for foreign_key in self._parent_id_fields:
            ids, codes = table.columns[foreign_key]
            has_parent = expand_values(self._attribute_tables[ROW_TABLE].contains_ids(ids), codes)
            if 2 * np.count_nonzero(has_parent) < table.row_count:
                raise RowError(
                    int(np.argmin(has_parent)),
                    f"its {foreign_key} is not the id of an added node row, as in most of these "
                    "events. Add each node row before its events, even without its label",
                )

    def _resolve_keys(self, keys: list[tuple[Field, ...]], table: ParsedTable) -> list[IdColumn]:
        columns = []
        for fields in keys:
            ids = _ALL_EVENTS
            for field in fields:
                field_ids = resolve_field(field, table.columns, self._attribute_tables)
                ids = field_ids if ids is _ALL_EVENTS else combine_ids(ids, field_ids)
            columns.append(ids)
        return columns

    def resolve_row_keys(self, rows: ParsedTable) -> list[IdColumn]:
        """Return the ids of `rows` under each key."""
        return self._resolve_keys(self._row_fields, rows)

    def prepare_events(self, table: ParsedTable, *, skip_undated: bool = False) -> PreparedEvents:
        """Validate a batch, and select the events that are new. The source is not changed.

        Raises:
            RowError: An event has no valid timestamp. With `skip_undated`, it is left out instead.
        """
        spec = self.spec
        if spec.time:
            times = np.asarray(resolve_field(spec.time, table.columns, self._attribute_tables))
        else:
            times = np.zeros(table.row_count)
        mask = table.labels.is_labeled if spec.is_label_source and table.labels else None
        if skip_undated:
            mask = np.isfinite(times) & (True if mask is None else mask)
        else:
            self._check_times(times)
        candidates = None  # the indices of the rows in `mask`, unless that has all rows
        if mask is not None and np.count_nonzero(mask) < len(mask):
            candidates = mask.nonzero()[0]

        def get_identities(indices: Any) -> Identities:
            rows = indices if candidates is None else candidates[indices]
            return self._read_identities(table, rows)

        selection = self.repeat_filter.select_new_events(
            times if candidates is None else times[candidates], get_identities
        )
        if selection.is_new is None:
            mask = None if candidates is None else mask
            return PreparedEvents(table, times, mask, selection, NO_ROW_INDICES)
        candidates = np.arange(table.row_count) if candidates is None else candidates
        mask = np.zeros(table.row_count, bool)
        mask[candidates] = selection.is_new
        return PreparedEvents(table, times, mask, selection, candidates[~selection.is_new])

    def _read_identities(self, table: ParsedTable, rows: Any) -> Identities:
        """Return the identities of the events at the indices `rows`.

        A batch may omit the identity columns that no feature reads. Distinct events may then have
        equal identities. If it omits all of them, the features' columns take their place.
        """
        columns = [take_cells(table.cells[name], rows) for name in self.spec.identity]
        is_omitted = [all(cell is None for cell in column) for column in columns]
        if all(is_omitted):
            columns = [take_cells(table.cells[name], rows) for name in self._feature_columns]
        cell_lists = zip(*columns, strict=True) if columns else [()] * len(rows)
        are_unique = self.spec.has_unique_events and not any(is_omitted)
        return Identities(list(map(_format_identity, cell_lists)), are_unique)

    def _check_times(self, times: np.ndarray) -> None:
        """Raise `RowError` for the first timestamp that is missing, infinite or a placeholder."""
        watermark = self.aggregator.watermark
        max_time = watermark + self._max_time_jump if math.isfinite(watermark) else math.inf
        if len(times) == 1 and -math.inf < times[0] < max_time:
            return
        if not (is_valid := (times > -math.inf) & (times < max_time)).all():
            row = int(is_valid.argmin())
            time = self.spec.time
            reason = f"its time, {time}, is over 50 years after the newest event"
            if not np.isfinite(times[row]):
                reason = f"its time, {time}, is missing"
                if time and time.joins:
                    reason += f": add its row to the table {time.joins[-1][1]!r} first"
            raise RowError(row, reason)

    def build_batch(self, events: PreparedEvents, *, register_ids: bool) -> EventBatch:
        """Return the new events as arrays. Without `register_ids`, unknown ids are ignored."""
        spec = self.spec
        table = events.table
        keys = self._resolve_keys(self._event_fields, table)
        slots = self.aggregator.find_slots(keys, table.row_count, register_ids=register_ids)
        values = np.empty((len(self._value_means), table.row_count), np.float32)
        values[0] = 1
        for index, value in enumerate(spec.values, 1):
            if table.labels and spec.is_label_source:
                values[index] = table.labels.get_indicator(value)
            elif type(value) is not Field:
                values[index] = value.compute_values(table.columns)
            else:
                column = resolve_field(value, table.columns, self._attribute_tables)
                values[index] = (
                    compute_ages(column, events.times) if value.kind == "time" else column
                )
        values -= self._value_means
        times = events.times + spec.delay if spec.delay else events.times
        batch = EventBatch(times, slots, values)
        return batch if events.mask is None else batch.take(np.flatnonzero(events.mask))

    def add_events(self, events: PreparedEvents) -> None:
        """Add the result of `prepare_events`. Every row raises the watermark, labeled or not."""
        spec = self.spec
        watermark = math.inf
        if spec.time:
            watermark = advance_watermark(
                self.aggregator.watermark, events.times, spec.half_life, has_dates=self._has_dates
            )
        self.aggregator.add_events(self.build_batch(events, register_ids=True), watermark)
        self.repeat_filter.remember(events.selection, watermark)
