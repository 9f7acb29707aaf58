"""Detect that a table's rows are repeated observations of entities, and which column dates them.

A random split of such rows trains on an entity's future, so its metrics overestimate those on new
rows. A static table can also have a date and a shared value, such as a birth date and a city. Three
kinds of evidence distinguish them:

- A panel: no entity has two rows at one time, although by chance many would.
- An event log: there are many entities, and the column is named like the time of an event.
- Dated edges: the column is named like the time of an event, and an edge table has times too.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cmlp_dgl.data.predefined_splits import tokenize_name
from cmlp_dgl.data.relations import EntitySet
from cmlp_dgl.support.sampling import subsample_evenly
from runtime import InputError

from . import arrow_columns, edge_visibility, entities, id_columns
from .column_roles import NodeTable
from .kind_inference import is_id_name
from .spec import Tables
from .time_columns import TimeColumn, parse_time_column, probe_time_column

_SAMPLED_CELL_COUNT = 200
_SHORT_NUMBER_PATTERN = r"^[-+]?\d{0,3}([.,]\d*([eE][-+]?\d+)?)?$"  # neither a year nor a date
# Entities recur if this fraction of the labeled rows has an entity with a row at another time.
_MIN_REPEATED_FRACTION = 0.5
# In a panel, at least this many pairs of one entity's rows would have equal times by chance, and
# at most this ratio of that number actually do.
_MIN_CHANCE_PAIR_COUNT = 20
_MAX_COLLISION_RATIO = 0.1
_MIN_EVENT_ENTITY_COUNT = 100  # fewer are groups, such as shops or cities
_MAX_CREATED_ROWS_PER_ENTITY = 10  # "created" is also the sign-up date of a shop's many customers
_MIN_DISTINCT_FRACTION = 0.9  # of the rows of one time, in a panel with a few duplicates
# Nearly all edges of a static node are dated after its creation.
_MIN_VISIBLE_EDGE_FRACTION = 0.25
# Counters that restart at each time are unique within it, like the entities of a panel.
_RANK_WORDS = frozenset("rank ranking position pos place order seq sequence row line index".split())
_ATTRIBUTE_NAME_PATTERN = re.compile(
    r"birth|born|dob|sign.?up|signed|join|regist|enrol|since|hire|found|built|expir", re.IGNORECASE
)
_EVENT_WORDS = frozenset(
    """
    date time timestamp ts datetime dt day at on utc of event visit order ordered purchase sale
    transaction txn payment observation observed snapshot session admission recorded measured
    """.split()
)


class TimeCandidate(NamedTuple):
    """A column of dates or years that may be the time of a row."""

    time_name: str
    evidence: str  # for messages
    is_clear: bool  # whether a random split is certain to train on the future


def find_time_candidates(
    table: NodeTable, entity_sets: Sequence[EntitySet], spec: Tables
) -> list[TimeCandidate]:
    """Return one candidate for each column of `table` that may date repeated observations.

    The entities are `entity_sets`, and the values of id-like, text and integer columns. A column
    that has no id-like name counts only in a panel. Only labeled rows are examined.
    """
    candidates = []
    entity_indices_by_name = None
    for times in _iter_time_columns(table):
        if entity_indices_by_name is None:
            entity_indices_by_name = dict(_iter_entities(table, entity_sets))
        entity_columns = dict(_iter_integer_entities(table, times)) | entity_indices_by_name
        edge_matches: list[TimeCandidate] = []
        visible_fraction = _estimate_visible_fraction(table, times, entity_sets, spec)
        if visible_fraction is not None:
            edge_matches += _iter_dated_edges(times, visible_fraction)
            # A static node also has several entities. The edges' times are the better evidence.
            for entity_set in entity_sets:
                if np.bincount(entity_set.edges[0], minlength=1).max() > 1:
                    entity_columns.pop(entity_set.name)
        matches = [
            *_iter_repeated_entities(table, times, entity_columns, entity_sets),
            *edge_matches,
        ]
        if matches:
            candidates.append(max(matches, key=lambda match: match.is_clear))
    return candidates


def _iter_repeated_entities(
    table: NodeTable,
    times: TimeColumn,
    entity_indices_by_name: dict[str, np.ndarray],
    entity_sets: Sequence[EntitySet],
) -> Iterator[TimeCandidate]:
    """Yield a candidate for each set of entities that recur at different `times`."""
    labeled_mask = table.labels >= 0
    for entity_name, entity_indices in entity_indices_by_name.items():
        row_mask = labeled_mask & (entity_indices >= 0) & np.isfinite(times.values)
        counts = _count_repeats(entity_indices[row_mask], times.values[row_mask])
        if counts.repeated_row_count < max(_MIN_REPEATED_FRACTION * labeled_mask.sum(), 1):
            continue
        evidence = f"the values of {entity_name!r} recur at different {times.name!r}"
        if counts.is_panel:
            yield TimeCandidate(times.name, evidence, is_clear=True)
        elif is_id_name(entity_name) or any(e.name == entity_name for e in entity_sets):
            is_event_log = _is_event_log(times.name, counts.entity_count, int(row_mask.sum()))
            yield TimeCandidate(times.name, evidence, times.is_date and is_event_log)


def _estimate_visible_fraction(
    table: NodeTable, times: TimeColumn, entity_sets: Sequence[EntitySet], spec: Tables
) -> float | None:
    """Return the fraction of edges that are not dated after `times`, or None without such dates."""
    if not spec.get_edge_tables() or not np.ptp(times.values) > 0:  # NaN if a time is missing
        return None
    entity_names = [entity_set.name.partition(":")[0] for entity_set in entity_sets]
    return edge_visibility.estimate_visible_fraction(
        spec, table.node_ids, table.id_names[0], times, entity_names
    )


def _iter_dated_edges(times: TimeColumn, visible_fraction: float) -> Iterator[TimeCandidate]:
    """Yield a candidate for rows with dated edges, unless `times` is a static node's first date."""
    words = set(tokenize_name(times.name) or [times.name])
    has_past_edges = visible_fraction >= _MIN_VISIBLE_EDGE_FRACTION
    is_clear = words <= _EVENT_WORDS | ({"created", "year"} if has_past_edges else set())
    if is_clear or has_past_edges or "created" in words:
        yield TimeCandidate(
            times.name, f"the edges are dated, and so are the rows, by {times.name!r}", is_clear
        )


def is_attribute_date_name(name: str) -> bool:
    """Return whether `name` suggests an entity's date, as signup does, and not an event's."""
    return bool(_ATTRIBUTE_NAME_PATTERN.search(name))


def find_timestamp_columns(table: NodeTable) -> list[str]:
    """Return the columns that have a date in every row, and are not named like an attribute."""
    return [
        times.name
        for times in _iter_time_columns(table)
        if times.is_date
        and np.ptp(times.values) > 0  # NaN if a time is missing
        and table.kind_overrides.get(times.name, "date").startswith("date")
    ]


def _sample_texts(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return arrow_columns.to_text(subsample_evenly(column, _SAMPLED_CELL_COUNT))


def _iter_time_columns(table: NodeTable) -> Iterator[TimeColumn]:
    """Yield each column of dates or years."""
    for name, column in table.columns.items():
        if is_id_name(name) or is_attribute_date_name(name) or pa.types.is_nested(column.type):
            continue
        if pc.all(pc.match_substring_regex(_sample_texts(column), _SHORT_NUMBER_PATTERN)).as_py():
            continue
        sample = probe_time_column(name, column)
        if sample is None or not (sample.is_date or sample.resolution == "year"):
            continue
        kind_override = table.kind_overrides.get(name, "")
        try:
            times = parse_time_column(
                table.name, name, column, table.has_decimal_commas, kind_override
            )
        except InputError:  # the column's encoder reports the cell, or reads it as missing
            continue
        yield times


def _iter_entities(
    table: NodeTable, entity_sets: Sequence[EntitySet]
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield (name, each row's entity index or -1) for the sets and the entity columns."""
    column_entity_sets = (
        entities.build_column_entities(name, column)
        for name, column in table.columns.items()
        if name not in table.link_names
        and (name in table.id_names or is_id_name(name) or _has_short_words(column))
    )
    for entity_set in (*entity_sets, *column_entity_sets):
        yield entity_set.name, _get_row_entities(entity_set, len(table.labels))


def _iter_integer_entities(table: NodeTable, times: TimeColumn) -> Iterator[tuple[str, np.ndarray]]:
    """Yield (name, each row's entity index or -1) for the integer columns that may key a panel.

    Their values differ among the rows of the most frequent time, which few quantities do.
    """
    distinct_times, counts = np.unique(times.values, return_counts=True, equal_nan=False)
    if 2 * len(distinct_times) > len(times.values):  # few rows share a time
        return
    rows = np.flatnonzero(times.values == distinct_times[counts.argmax()])[:_SAMPLED_CELL_COUNT]
    for name, column in table.columns.items():
        is_rank = not _RANK_WORDS.isdisjoint(tokenize_name(name))
        if name == times.name or is_rank or pa.types.is_nested(column.type):
            continue
        texts = id_columns.normalize_integer_ids(arrow_columns.to_text(column.take(rows)))
        distinct_count = len(pc.unique(texts.filter(pc.utf8_is_decimal(texts))))
        if distinct_count >= _MIN_DISTINCT_FRACTION * len(rows):
            yield name, _get_row_entities(entities.build_column_entities(name, column), len(column))


def _get_row_entities(entity_set: EntitySet, row_count: int) -> np.ndarray:
    """Return each row's entity index, or -1. One entity represents a row that has several."""
    entity_indices = np.full(row_count, -1)
    entity_indices[entity_set.edges[0]] = entity_set.edges[1]
    return entity_indices


def _has_short_words(column: pa.ChunkedArray) -> bool:
    """Return whether most cells are short text, such as a name or a code, and not a number."""
    if not arrow_columns.is_text(column):
        return False
    texts = _sample_texts(column)
    is_word = pc.match_substring_regex(texts, r"^.{0,60}[^-+\d.,:/ eE].{0,60}$")
    return bool(pc.mean(is_word).as_py() > 0.5)


class _RepeatCounts(NamedTuple):
    entity_count: int
    repeated_row_count: int  # rows whose entity has several distinct times
    is_panel: bool


def _count_pairs(group_sizes: np.ndarray) -> float:
    return float((group_sizes * (group_sizes - 1.0)).sum() / 2)


def _count_repeats(entity_indices: np.ndarray, times: np.ndarray) -> _RepeatCounts:
    """Count how rows share entities and times. Both arguments have shape (row_count,)."""
    if len(times) < 2:
        return _RepeatCounts(len(times), 0, is_panel=False)
    _, time_indices, time_sizes = np.unique(times, return_inverse=True, return_counts=True)
    keys, key_sizes = np.unique(entity_indices * len(time_sizes) + time_indices, return_counts=True)
    entity_sizes = np.bincount(entity_indices)
    distinct_time_counts = np.bincount(keys // len(time_sizes))
    equal_time_probability = _count_pairs(time_sizes) / _count_pairs(np.array(len(times)))
    chance_pair_count = _count_pairs(entity_sizes) * equal_time_probability
    return _RepeatCounts(
        entity_count=int(np.count_nonzero(entity_sizes)),
        repeated_row_count=int(entity_sizes[distinct_time_counts > 1].sum()),
        is_panel=chance_pair_count >= _MIN_CHANCE_PAIR_COUNT
        and _count_pairs(key_sizes) <= _MAX_COLLISION_RATIO * chance_pair_count,
    )


def _is_event_log(time_name: str, entity_count: int, row_count: int) -> bool:
    words = set(tokenize_name(time_name) or [time_name])
    if row_count <= _MAX_CREATED_ROWS_PER_ENTITY * entity_count:
        words.discard("created")
    return words <= _EVENT_WORDS and entity_count >= _MIN_EVENT_ENTITY_COUNT
