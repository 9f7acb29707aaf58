"""Choose a temporal or a random split of a node table, and load its links under that split."""

import logging
from dataclasses import dataclass

from cmlp_dgl.config import Config
from cmlp_dgl.data import splits, temporal_splits
from runtime import InputError
from runtime.encoders.category import CategoryEncoder
from runtime.encoders.code import CodeEncoder
from runtime.errors import Argument

from . import (
    edge_loading,
    entities,
    time_detection,
)
from .column_roles import NodeTable
from .edge_loading import TemporalCutoff
from .graph_structure import GraphStructure
from .spec import Tables, join_choices
from .time_columns import TimeColumn, parse_time_column

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SplitGraph:
    """A split of the rows, their links under that split, and their times if it is temporal."""

    split: splits.Split
    structure: GraphStructure
    times: TimeColumn | None


def split_nodes(table: NodeTable, spec: Tables, config: Config) -> SplitGraph:
    """Split the rows of `table`, and load their links, of which a temporal split drops some.

    Unless the user chose a split, it is temporal if the rows are repeated observations of entities,
    or if they have a timestamp and `spec` has related tables or a label delay.

    Raises:
        InputError: The rows cannot be split as requested, or an edge table is invalid.
    """
    if time_name := table.time_name or _select_history_time(table, spec):
        return _split_by_time(table, time_name, spec, config)
    structure = _load_links(table, spec, config, None)
    has_explicit_split = spec.time or config.split_by or table.split_assignments is not None
    if not has_explicit_split and (
        time_name := _detect_time_column(table, structure, spec, config)
    ):
        return _split_by_time(table, time_name, spec, config)
    split = splits.make_split(
        table.name, table.labels, table.split_assignments, config, table.node_ids
    )
    return SplitGraph(split, structure, None)


def _select_history_time(table: NodeTable, spec: Tables) -> str | None:
    """Return the column that dates the rows for `spec.tables` and `spec.label_delay`, if any."""
    if not spec.has_history:
        return None
    time_names = [] if spec.time else time_detection.find_timestamp_columns(table)
    if len(time_names) > 1:
        raise InputError(
            f"{table.name}: several columns may be the time of a row. Set ",
            *join_choices([Argument("time", name) for name in time_names]),
            parameter="time",
        )
    if time_names:
        log.info("%s: the rows are dated as with %s", table.name, Argument("time", time_names[0]))
        return time_names[0]
    if spec.label_delay is not None:
        raise InputError(
            Argument("label_delay"),
            f" needs the time of each row of {table.name}: name its column with ",
            Argument("time"),
            parameter="time",
        )
    return None


def _detect_time_column(
    table: NodeTable, structure: GraphStructure, spec: Tables, config: Config
) -> str | None:
    """Return the column that clearly dates repeated observations. Warn of one that only may."""
    candidates = time_detection.find_time_candidates(table, structure.entity_sets, spec)
    clear_candidates = [candidate for candidate in candidates if candidate.is_clear]
    if not candidates:
        return None
    time_name, evidence, is_clear = (clear_candidates or candidates)[0]
    summary = f"{table.name}: {evidence}"
    random_split = Argument("time", "none")
    if not is_clear or config.holdout not in (None, splits.DEFAULT_HOLDOUT):
        log.warning(
            "%s. If the model will predict later rows, a random split overestimates its metrics: "
            "set %s. If not, set %s",
            summary,
            Argument("time", time_name),
            random_split,
        )
        return None
    if len(clear_candidates) > 1:
        choices = [Argument("time", candidate.time_name) for candidate in clear_candidates]
        raise InputError(
            f"{summary}, so a random split would train on their future. Several columns may be "
            "the time of a row: set ",
            *join_choices([*choices, random_split]),
            " for a random split",
            parameter="time",
        )
    log.info(
        "%s, so the split is by time, as with %s. For a random split, set %s",
        summary,
        Argument("time", time_name),
        random_split,
    )
    return time_name


def _split_by_time(table: NodeTable, time_name: str, spec: Tables, config: Config) -> SplitGraph:
    kind_override = table.kind_overrides.get(time_name, "")
    if kind_override.startswith((CategoryEncoder.kind, CodeEncoder.kind)):
        raise InputError(
            f"{table.name}: {time_name!r} is the time column, and later times would be unknown "
            "categories. Remove ",
            Argument("columns", {time_name: kind_override}),
            ", or set ",
            Argument("time", "none"),
            parameter="columns",
            value=kind_override,
        )
    times = parse_time_column(
        table.name, time_name, table.columns[time_name], table.has_decimal_commas, kind_override
    )
    times.check_complete(table.name, "time")
    if spec.label_delay is not None:
        times.convert_label_delay(spec.label_delay)
    if table.split_assignments is not None:
        split = temporal_splits.make_dated_split(
            table.name, table.labels, table.split_assignments, times.values, config, table.node_ids
        )
    elif spec.get_related_tables() and times.values.min() == times.values.max():  # one snapshot
        split = splits.make_split(table.name, table.labels, None, config, table.node_ids)
    else:
        split = temporal_splits.make_temporal_split(table.name, table.labels, times.values, config)
    cutoff = TemporalCutoff(times, split.new_node_mask)
    return SplitGraph(split, _load_links(table, spec, config, cutoff), times)


def _load_links(
    table: NodeTable, spec: Tables, config: Config, cutoff: TemporalCutoff | None
) -> GraphStructure:
    """Return the edges and entities of the edge tables, and the entities of the link columns."""
    structure = GraphStructure()
    if table.id_names:
        structure = edge_loading.load_edge_tables(
            spec,
            table.node_ids,
            table.id_names[0],
            table.name,
            cutoff,
            drop_dangling=bool(config.drop_dangling),
        )
    for name in table.link_names:
        structure.entity_sets.append(entities.build_column_entities(name, table.columns[name]))
    structure.check_unique_names()
    return structure
