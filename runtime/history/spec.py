"""`HistorySpec`: the tables, keys and aggregates that training selected. It never changes."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..encoders.base import Encoder
from ..encoders.labels import MEAN_OUTPUT_INDEX
from .aggregator import COUNT, RECENCY, Aggregate
from .derived import DerivedValue, deserialize_value, list_value_fields, serialize_value
from .events import HALF_LIFE_RATIO
from .fields import MILLISECONDS_PER_DAY, Field, TableParser

ROW_TABLE = ""  # the name of the node table
_DURATION_UNITS = (("y", 365.25), ("d", 1), ("h", 1 / 24), ("min", 1 / 1440), ("s", 1 / 86_400))


class Key(NamedTuple):
    """A row sees the events whose `event_fields` have the ids in its `row_fields`."""

    row_fields: tuple[Field, ...]
    event_fields: tuple[Field, ...]

    def __str__(self) -> str:
        row_name, event_name = (" and ".join(map(str, fields)) for fields in self)
        is_renamed = any(row.column != event.column for row, event in zip(*self, strict=True))
        if is_renamed:
            return f"{row_name} as {event_name}"
        joins = self.event_fields[0].joins
        is_indirect = joins and self.row_fields != self.event_fields
        return f"{row_name} of {joins[0][0]}" if is_indirect else row_name

    @classmethod
    def from_list(cls, stored: Sequence[Any]) -> "Key":
        """Return the key that is stored as its row fields, followed by its event fields."""
        fields = tuple(map(Field.from_list, stored))
        return cls(fields[: len(fields) // 2], fields[len(fields) // 2 :])


@dataclass(frozen=True, kw_only=True)
class SourceSpec:
    """A stream of events: an event table, the earlier rows, or their labels.

    Attributes:
        name: The stream's name in feature names.
        table: The table that its events come from.
        time: The events' timestamp. None for a static table, all of whose rows are always visible.
        delay: An event is known this long after its timestamp.
        keys: The joins from a row to its events. The key None joins a row to all events.
        values: What is averaged: fields and derived values or, for labels, class indices. A date
            gives its age at the event's timestamp.
        value_means: Subtracted from `values`.
        is_label_source: Whether the events are the labeled rows.
        identity: The columns that, with the timestamp, tell one event from another.
        has_unique_events: Whether no two training events had the same timestamp and identity.
        half_life: The longest half-life of the sums, in the unit of the timestamps.
        level_count: The number of half-lives, plus 1 for level 0. See `Aggregate.level`.
        aggregates: The features. Value index i + 1 refers to `values[i]`.
    """

    name: str
    table: str
    time: Field | None
    delay: float = 0.0
    keys: Sequence[Key | None] = ()
    values: Sequence[Any] = ()
    value_means: Sequence[float] = ()
    is_label_source: bool = False
    identity: Sequence[str] = ()
    has_unique_events: bool = False
    half_life: float = 1.0
    level_count: int = 1
    aggregates: Sequence[Aggregate] = ()

    def iter_event_fields(self) -> Iterator[Field]:
        """Yield the fields that are read from each event."""
        yield from filter(None, [self.time])
        yield from (field for key in self.keys if key for field in key.event_fields)
        for value in () if self.is_label_source else self.values:
            yield from list_value_fields(value)

    def get_half_life(self, level: int) -> float:
        """Return the half-life of a `level` from 1 on."""
        return float(self.half_life / HALF_LIFE_RATIO ** (level - 1))

    def describe_aggregate(self, aggregate: Aggregate, has_dates: bool, classes: list[Any]) -> str:
        """Return a feature's name, such as "sales by customer: mean price (half-life 7d)"."""
        key = self.keys[aggregate.key_index]
        subject = f"{self.name} by {key}" if key else f"all {self.name}"
        if aggregate.value_index == RECENCY:
            return f"{subject}: recency"
        statistic = "count"
        if aggregate.value_index != COUNT:
            value = self.values[aggregate.value_index - 1]
            if self.is_label_source:
                is_mean = value == MEAN_OUTPUT_INDEX
                statistic = "mean rank" if is_mean else f"rate of {classes[value]!r}"
            else:
                statistic = f"{'any' if aggregate.is_presence else 'mean'} {_describe_value(value)}"
        if not aggregate.level:
            return f"{subject}: {statistic}" + (" (latest)" if self.time else "")
        half_life = self.get_half_life(aggregate.level)
        duration = _format_duration(half_life) if has_dates else f"{half_life:.3g}"
        return f"{subject}: {statistic} (half-life {duration})"

    def to_dict(self) -> dict[str, Any]:
        """Return the source under the model file's keys."""
        return {
            "name": self.name,
            "table": self.table,
            "time": self.time,
            "delay": self.delay,
            "keys": [key and [*key.row_fields, *key.event_fields] for key in self.keys],
            "values": list(map(serialize_value, self.values)),
            "value_means": self.value_means,
            "labels": self.is_label_source,
            "identity": self.identity,
            "unique": self.has_unique_events,
            "half_life": self.half_life,
            "levels": self.level_count,
            "aggregates": self.aggregates,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "SourceSpec":
        """Invert `to_dict`."""
        return cls(
            name=stored["name"],
            table=stored["table"],
            time=stored["time"] and Field.from_list(stored["time"]),
            delay=stored["delay"],
            keys=[key and Key.from_list(key) for key in stored["keys"]],
            values=list(map(deserialize_value, stored["values"])),
            value_means=stored["value_means"],
            is_label_source=stored["labels"],
            identity=stored["identity"],
            has_unique_events=stored["unique"],
            half_life=stored["half_life"],
            level_count=stored["levels"],
            aggregates=[Aggregate(*aggregate) for aggregate in stored["aggregates"]],
        )


def _describe_value(value: Field | DerivedValue) -> str:
    return f"age of {value}" if isinstance(value, Field) and value.kind == "time" else str(value)


def _format_duration(milliseconds: float) -> str:
    days = milliseconds / MILLISECONDS_PER_DAY
    unit, length = next((u for u in _DURATION_UNITS if days >= u[1]), _DURATION_UNITS[-1])
    return f"{days / length:.3g}{unit}"


@dataclass(frozen=True, kw_only=True)
class HistorySpec:
    """Defines a model's history features: each source's aggregates, then `attributes`.

    Attributes:
        time: The node table's timestamp, if it has one.
        has_dates: Whether timestamps are dates, in milliseconds, as opposed to plain numbers.
        sources: The streams of events.
        attributes: Fields of attribute tables that are features of a row. A date gives its age.
        bounds: The minimum of each feature, and then the maximum. Empty for no clipping.
        primary_keys: The id column of each attribute table. The node table is one for the events
            that hold its ids.
        encoders: By table, and then by column.
        day_columns: The (table, column) of each date that is a join key, compared by its day.
        table_names: All related tables of training, including those that yield no feature.
    """

    time: Field | None
    has_dates: bool
    sources: list[SourceSpec]
    attributes: list[Field]
    bounds: Sequence[Sequence[float]] = ()
    primary_keys: dict[str, str]
    encoders: dict[str, dict[str, Encoder]]
    day_columns: Sequence[tuple[str, str]] = ()
    table_names: list[str]

    @property
    def feature_count(self) -> int:
        """The number of features of a row."""
        return len(self.attributes) + sum(len(source.aggregates) for source in self.sources)

    def list_feature_names(self, classes: list[Any]) -> list[str]:
        """Return a name for each feature, in order. `classes` are the model's."""
        names = [
            source.describe_aggregate(aggregate, self.has_dates, classes)
            for source in self.sources
            for aggregate in source.aggregates
        ]
        return names + [
            f"{_describe_value(field)} by {field.local_field.column}" for field in self.attributes
        ]

    def iter_query_fields(self) -> Iterator[Field]:
        """Yield the fields that are read from a row to compute its features."""
        yield from filter(None, [self.time])
        for source in self.sources:
            yield from (field for key in source.keys if key for field in key.row_fields)
        yield from self.attributes

    def group_fields_by_table(self, *, joined_only: bool = False) -> dict[str, set[Field]]:
        """Return the fields, without joins, that are read from each table that is in use.

        With `joined_only`, return only those that are looked up by a table's primary key.
        """
        fields_by_table: defaultdict[str, set[Field]] = defaultdict(set)
        origins = [(ROW_TABLE, field) for field in self.iter_query_fields()]
        for source in self.sources:
            origins += [(source.table, field) for field in source.iter_event_fields()]
        for first_table, field in origins:
            tables = [first_table, *(table for _, table in field.joins)]
            steps = [*(Field(key, "id") for key, _ in field.joins), field._replace(joins=())]
            for depth, (table, step) in enumerate(zip(tables, steps, strict=True)):
                if depth:
                    fields_by_table[table] |= {step, Field(self.primary_keys[table], "id")}
                elif not joined_only:
                    fields_by_table[table].add(step)
        return dict(fields_by_table)

    def create_parser(self, table: str, fields: Collection[Field]) -> TableParser:
        """Return a parser of `fields`, which have no joins, for the rows of `table`."""
        day_columns = [column for name, column in self.day_columns if name == table]
        return TableParser(fields, self.encoders.get(table, {}), day_columns)

    def _list_encoders(self, table: str, fields: Collection[Field]) -> list[Encoder]:
        names = {
            f.column for f in fields if f.kind != "id" or (table, f.column) in self.day_columns
        }
        return [self.encoders[table][name] for name in sorted(names)]

    def to_dict(self) -> dict[str, Any]:
        """Return the value of a model file's "history" key. Unused encoders are left out."""
        return {
            "time": self.time,
            "dates": self.has_dates,
            "sources": [source.to_dict() for source in self.sources],
            "attributes": self.attributes,
            "bounds": self.bounds,
            "primary_keys": self.primary_keys,
            "encoders": {
                table: [encoder.to_dict() for encoder in self._list_encoders(table, fields)]
                for table, fields in self.group_fields_by_table().items()
            },
            "tables": self.table_names,
        } | ({"days": self.day_columns} if self.day_columns else {})

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "HistorySpec":
        """Invert `to_dict`."""
        from ..encoders import registry

        return cls(
            time=stored["time"] and Field.from_list(stored["time"]),
            has_dates=stored["dates"],
            sources=list(map(SourceSpec.from_dict, stored["sources"])),
            attributes=list(map(Field.from_list, stored["attributes"])),
            bounds=stored["bounds"],
            primary_keys=stored["primary_keys"],
            encoders={
                table: {column["name"]: registry.deserialize_encoder(column) for column in columns}
                for table, columns in stored["encoders"].items()
            },
            day_columns=[(table, column) for table, column in stored.get("days", ())],
            table_names=stored["tables"],
        )
