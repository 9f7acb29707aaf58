"""`History`: a model's features from related tables and earlier rows, and their updates."""

import math
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ..encoders.labels import Labels
from ..errors import InputError, RowError
from .attributes import AttributeTable, resolve_field
from .derived import compute_ages
from .fields import extract_cells
from .source import NO_ROW_INDICES, EventSource, ParsedTable
from .spec import ROW_TABLE, HistorySpec, SourceSpec
from .watermark import advance_watermark

# A live request is often stamped slightly before the newest event. It sees the state as it is.
_CLOCK_SKEW_MILLISECONDS = 60_000


class UpdateCounts(NamedTuple):
    """How many rows of a batch were added, and how many were skipped as added before."""

    added: int
    repeated: int = 0


class PreparedRows(NamedTuple):
    """A validated batch, from `History.prepare_rows`.

    Attributes:
        apply_update: Adds the batch to the history, and cannot fail.
        counts: How many rows it will add and skip.
        times: Each row's timestamp, as from `History.get_row_times`.
        repeated_indices: The rows that it will skip.
    """

    apply_update: Callable[[], None]
    counts: UpdateCounts
    times: np.ndarray
    repeated_indices: np.ndarray


class History:
    """The state of a `HistorySpec`, initially empty.

    Updates run one at a time. Reading may overlap with preparing one, but not with applying it.

    Attributes:
        spec: The features' definition.
        feature_count: The number of features of a row.
        query_columns: The node table's columns that `compute_features` reads.
        sources: The state of each of `spec.sources`.
        newest_label_time: The timestamp of the newest labeled row, apart from outliers.
    """

    def __init__(self, spec: HistorySpec) -> None:
        self.spec = spec
        self._parsers = {
            table: spec.create_parser(table, fields)
            for table, fields in spec.group_fields_by_table().items()
        }
        self._attribute_tables = {
            table: AttributeTable(spec.primary_keys[table], fields)
            for table, fields in spec.group_fields_by_table(joined_only=True).items()
        }
        query_fields = {field.local_field for field in spec.iter_query_fields()}
        self._query_parser = spec.create_parser(ROW_TABLE, query_fields)
        self.query_columns = self._query_parser.column_names
        self.sources = self.create_sources()
        self.feature_count = spec.feature_count
        self.newest_label_time = -math.inf
        bounds = np.array(spec.bounds or [[-math.inf], [math.inf]], np.float32)
        self._bounds = tuple(np.broadcast_to(bounds, (2, self.feature_count)))
        self._identity_columns = {source.table: [*source.identity] for source in spec.sources}
        self._max_label_interval = max(
            (s.half_life for s in spec.sources if s.time), default=math.inf
        )
        self._clock_skew = _CLOCK_SKEW_MILLISECONDS if spec.has_dates else 0

    def create_sources(self) -> list[EventSource]:
        """Return an empty state for each of `spec.sources`, which joins this history's tables."""
        spec = self.spec
        return [EventSource(s, self._attribute_tables, spec.has_dates) for s in spec.sources]

    def copy_attributes(self, writable_names: Container[str]) -> "History":
        """Return a history without events. It shares all attribute tables but `writable_names`."""
        history = History(self.spec)
        for name, table in self._attribute_tables.items():
            history._attribute_tables[name] = table.copy() if name in writable_names else table
        return history

    def list_columns(self, table: str) -> list[str]:
        """Return the columns that an update needs of `table`: none if it yields no feature.

        Raises:
            InputError: `table` is not one of training.
        """
        if table != ROW_TABLE:
            check_table_name(table, self.spec.table_names)
        return self._parsers[table].column_names if table in self._parsers else []

    def list_identity_columns(self, table: str) -> list[str]:
        """Return the optional columns of `table` by which a repeated event is recognized."""
        return self._identity_columns.get(table, [])

    def parse_table(
        self,
        table: str,
        records: Any,
        labels: Labels | None = None,
        *,
        keys_only: bool = False,
        is_id_optional: bool = False,
    ) -> ParsedTable:
        """Parse the columns of an update: `list_columns`, or with `keys_only`, `query_columns`.

        With `is_id_optional`, the table may lack its primary key, and no event then joins its rows.
        """
        parser = self._query_parser if keys_only else self._parsers[table]
        names = parser.column_names
        optional_names = [name for name in self.list_identity_columns(table) if name not in names]
        names = names + optional_names
        if is_id_optional and table in self._attribute_tables:
            optional_names.append(self.spec.primary_keys[table])
        cells = extract_cells(records, names, optional_names)
        return ParsedTable(len(records), cells, parser.parse(cells), labels)

    def parse_rows(self, records: Any) -> ParsedTable:
        """Parse the columns `query_columns` of a list of dicts or a data frame."""
        cells = extract_cells(records, self.query_columns)
        return ParsedTable(len(records), cells, self._query_parser.parse(cells))

    def get_row_times(self, rows: ParsedTable) -> np.ndarray:
        """Return each row's timestamp, or 0 without a time column. Raises `RowError` if missing."""
        if not self.spec.time:
            return np.zeros(rows.row_count)
        times: np.ndarray = rows.columns[self.spec.time]
        if not (math.isfinite(times[0]) if len(times) == 1 else np.isfinite(times).all()):
            reason = f"column {self.spec.time.column!r} is empty, and its history needs a time"
            raise RowError(int(np.isfinite(times).argmin()), reason)
        return times

    def mark_current_rows(self, times: np.ndarray) -> np.ndarray:
        """Return a mask of the `times` after every source's sums, whose rows have all features."""
        limits = [source.aggregator.folded_until for source in self.sources if source.spec.time]
        return times > max(limits, default=-math.inf) - self._clock_skew

    def read_event_times(self, source: SourceSpec, records: Any) -> np.ndarray:
        """Return the timestamp of each event of `source`: NaN if missing, and 0 if it has none."""
        if not (time := source.time):
            return np.zeros(len(records))
        parser = self.spec.create_parser(source.table, [time.local_field])
        columns = parser.parse(extract_cells(records, parser.column_names))
        return np.asarray(resolve_field(time, columns, self._attribute_tables), np.float64)

    def compute_features(self, records: Any, *, warns_about_old_rows: bool = True) -> np.ndarray:
        """Return the features of each row as of its timestamp, shape (row_count, feature_count).

        The sums cannot be rewound. A row that is older than a source's sums therefore gets no
        features from that source, with a warning if `warns_about_old_rows`.

        Raises:
            InputError: A column is missing, or a cell is invalid.
        """
        rows = self.parse_rows(records)
        times = self.get_row_times(rows)
        oldest_time = times.item() if len(times) == 1 else times.min(initial=math.inf)
        output = self.create_output(rows, times)
        offset = 0
        for source in self.sources:
            aggregator = source.aggregator
            slots = aggregator.find_slots(source.resolve_row_keys(rows), rows.row_count)
            max_old_time = aggregator.folded_until - self._clock_skew
            if source.spec.time and oldest_time <= max_old_time:
                slots[:, times <= max_old_time] = 0
                if warns_about_old_rows:
                    source.warn_about_old_rows()
            source_times = times if source.spec.time else np.zeros(len(times))
            aggregator.compute_features(slots, source_times, source_times, output, offset)
            offset += len(source.spec.aggregates)
        return self.clip_features(output)

    def clip_features(self, features: np.ndarray) -> np.ndarray:
        """Clip `features` in place to `spec.bounds`, and return them."""
        minimums, maximums = self._bounds
        np.maximum(features, minimums, out=features)
        np.minimum(features, maximums, out=features)
        return features

    def create_output(self, rows: ParsedTable, times: np.ndarray) -> np.ndarray:
        """Return a feature matrix in which only the attributes are filled in."""
        output = np.zeros((rows.row_count, self.feature_count), np.float32)
        attributes = self.spec.attributes
        for index, field in enumerate(attributes, self.feature_count - len(attributes)):
            values = resolve_field(field, rows.columns, self._attribute_tables)
            output[:, index] = compute_ages(values, times) if field.kind == "time" else values
        return output

    def prepare_rows(
        self, records: Any, labels: Labels, *, labels_only: bool = False
    ) -> PreparedRows:
        """Validate rows of the node table, without changing the history.

        Args:
            records: A list of dicts or a data frame.
            labels: Their labels.
            labels_only: The rows were added before, so only their labels are new.

        Raises:
            InputError: A column is missing, or a cell is invalid.
        """
        if labels_only:
            self._check_label_identity(records)
        rows = self.parse_table(ROW_TABLE, records, labels, keys_only=labels_only)
        times = self.get_row_times(rows)
        label_times = times[labels.is_labeled]
        updates = [
            (source, source.prepare_events(rows))
            for source in self.sources
            if source.spec.table == ROW_TABLE and (source.spec.is_label_source or not labels_only)
        ]

        def apply_update() -> None:
            if not labels_only:
                self.add_parent_rows(rows)
            for source, events in updates:
                source.add_events(events)
            if len(label_times) and self.spec.time:
                self.newest_label_time = advance_watermark(
                    self.newest_label_time,
                    label_times,
                    self._max_label_interval,
                    has_dates=self.spec.has_dates,
                )

        repeated_indices = updates[0][1].repeated_indices if updates else NO_ROW_INDICES
        row_count = len(label_times) if labels_only else rows.row_count
        counts = UpdateCounts(row_count - len(repeated_indices), len(repeated_indices))
        return PreparedRows(apply_update, counts, times, repeated_indices)

    def _check_label_identity(self, records: Any) -> None:
        """Raise `InputError` if `records` lack a column by which a repeated label is recognized."""
        names = [name for s in self.spec.sources if s.is_label_source for name in s.identity]
        try:
            extract_cells(records, names)
        except InputError as error:
            raise InputError(
                "labels need the id of their rows or, if training had none, all their columns, so "
                "that a repeated label is skipped: ",
                error,
            ) from None

    def find_repeated_labels(self, records: Any, labels: Labels) -> np.ndarray:
        """Return the indices of the `records` whose `labels` an update or a replay skips."""
        for source in self.sources:
            if source.spec.is_label_source:
                rows = self.parse_table(ROW_TABLE, records, labels, keys_only=True)
                return source.prepare_events(rows, skip_undated=True).repeated_indices
        return NO_ROW_INDICES

    def prepare_events(
        self, table: str, records: Any, *, check_parents: bool = True
    ) -> Callable[[], UpdateCounts]:
        """Validate rows of a related table, and return a function that adds them and cannot fail.

        It adds rows to an event table, or inserts or replaces rows of an attribute table.

        Raises:
            InputError: `table` is unknown, a column is missing, or a cell is invalid. With
                `check_parents`, also if `EventSource.check_parents` fails.
        """
        if not self.list_columns(table):
            return lambda: UpdateCounts(len(records))
        parsed = self.parse_table(table, records)
        updates = [(s, s.prepare_events(parsed)) for s in self.sources if s.spec.table == table]
        if check_parents:
            for source, _ in updates:
                source.check_parents(parsed)

        def apply_update() -> UpdateCounts:
            if table in self._attribute_tables:
                self._attribute_tables[table].add_rows(parsed.columns)
            for source, events in updates:
                source.add_events(events)
            repeated_count = len(updates[-1][1].repeated_indices) if updates else 0
            return UpdateCounts(parsed.row_count - repeated_count, repeated_count)

        return apply_update

    def add_events(self, table: str, records: Any) -> UpdateCounts:
        """Call `prepare_events` for a table of training, and apply its result."""
        return self.prepare_events(table, records, check_parents=False)()

    def add_attributes(self, tables: Mapping[str, Any]) -> None:
        """Add the attribute tables among `tables`. Their rows are not added as events."""
        for table in self._attribute_tables.keys() & tables.keys():
            with locate_errors(table):
                parsed = self.parse_table(table, tables[table])
            self._attribute_tables[table].add_rows(parsed.columns)

    def add_parent_rows(self, rows: ParsedTable) -> None:
        """Store the keys of node `rows` by their ids, if events take their keys from them."""
        if ROW_TABLE in self._attribute_tables:
            self._attribute_tables[ROW_TABLE].add_rows(rows.columns)

    def sort_table_names(self, names: Any) -> list[str]:
        """Return `names` in the order in which to add them: attribute tables first."""
        event_tables = {source.table for source in self.spec.sources}
        return sorted(
            names, key=lambda name: (name in event_tables, name not in self._attribute_tables)
        )

    def _iter_components(self) -> Any:
        """Yield each object that holds state, with the prefix of its tensors' names."""
        for index, table in enumerate(sorted(self._attribute_tables)):
            yield f"attributes.{index}.", self._attribute_tables[table]
        for index, source in enumerate(self.sources):
            yield f"sums.{index}.", source.aggregator
            yield f"repeats.{index}.", source.repeat_filter

    def to_tensors(self) -> dict[str, np.ndarray]:
        """Return a copy of the state."""
        return {"newest_label_time": np.array([self.newest_label_time])} | {
            prefix + name: tensor
            for prefix, component in self._iter_components()
            for name, tensor in component.to_tensors().items()
        }

    def load_tensors(self, tensors: Mapping[str, np.ndarray]) -> None:
        """Load the result of `to_tensors` into an empty history."""
        self.newest_label_time = tensors["newest_label_time"].item()
        for prefix, component in self._iter_components():
            names = [name for name in tensors if name.startswith(prefix)]
            component.load_tensors({name.removeprefix(prefix): tensors[name] for name in names})


def check_table_name(table: str, table_names: list[str]) -> None:
    """Raise `InputError` unless `table` is one of a model's related tables, `table_names`."""
    if table not in table_names:
        raise InputError(
            f"the model has no table {table!r}: its tables are {table_names}",
            parameter="table",
            value=table,
        )


@contextmanager
def locate_errors(table: str) -> Iterator[None]:
    """Prefix an `InputError` with the name of the related table that caused it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"table {table!r}: ", error, parameter="tables", value=table) from error
