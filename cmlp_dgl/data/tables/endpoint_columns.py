"""Detect an edge table's source and target columns."""

from collections.abc import Collection

import pyarrow.compute as pc

from runtime import InputError
from runtime.encoders.headers import normalize_header
from runtime.errors import Argument

from . import id_columns, kind_inference
from .edge_columns import EdgeColumns

_SOURCE = 0
_TARGET = 1
_NODE_SUFFIX_PATTERN = r"[ _]?(node|vertex)?[ _]?(id)?"
# Conventional (source, target) column names, matched against `normalize_header`.
_ENDPOINT_NAME_PATTERNS = [
    (
        rf"(source|src){_NODE_SUFFIX_PATTERN}",
        rf"(target|tgt|dst|dest|destination){_NODE_SUFFIX_PATTERN}",
    ),
    (rf"[~_]?from{_NODE_SUFFIX_PATTERN}", rf"[~_]?to{_NODE_SUFFIX_PATTERN}"),
    (
        r".*:start_id(\(.*\))?|_start|start[ _]?(node|id)",
        r".*:end_id(\(.*\))?|_end|end[ _]?(node|id)",
    ),
    (r"(id|node)[ _]?1", r"(id|node)[ _]?2"),
    (r"u", r"v"),
]
_MAX_EDGE_LIST_COLUMN_COUNT = 6  # more candidate endpoints suggest an adjacency matrix


def find_conventional_pairs(table: EdgeColumns) -> list[list[int]]:
    """Return each [source, target] pair of column indices with conventional names.

    Names of one convention, such as from and to, take precedence over mixed ones.
    """
    matches = [list(map(table.match_names, patterns)) for patterns in _ENDPOINT_NAME_PATTERNS]
    pairs = [
        [source, target] for sources, targets in matches for source in sources for target in targets
    ]
    all_sources = [index for sources, _ in matches for index in sources]
    all_targets = [index for _, targets in matches for index in targets]
    return pairs or [[source, target] for source in all_sources for target in all_targets]


def find_candidates_by_name(
    header: EdgeColumns, requested_names: list[str], entity_keys: Collection[str]
) -> list[int]:
    """Return every column that `find_endpoints` could select, judging only by the column names.

    `requested_names` are the endpoint columns that the user named. The result is empty if the
    names do not narrow the choice.
    """
    keys = header.column_keys
    if requested_names:
        requested_keys = set(map(normalize_header, requested_names))
        indices = [index for index, key in enumerate(keys) if key in requested_keys]
        return indices if len(indices) == 2 else []
    if pairs := find_conventional_pairs(header):
        return [index for pair in pairs for index in pair]
    entity_indices = [index for index, key in enumerate(keys) if key in entity_keys]
    id_indices = [
        index
        for index in range(len(keys))
        if header.has_node_id_name(index) and index not in entity_indices
    ]
    return entity_indices + id_indices if entity_indices and id_indices else []


def find_endpoints(
    table: EdgeColumns,
    source_name: str | None,
    target_name: str | None,
    reserved_indices: list[int | None],
    entity_keys: Collection[str],
    *,
    has_header: bool,
) -> list[int]:
    """Return the column indices [source, target].

    In order of precedence, they come from the user's names, conventional names, an entity's name,
    and the columns' contents.

    Args:
        table: The edge table.
        source_name: The source column that the user named, if any.
        target_name: The target column that the user named, if any.
        reserved_indices: The columns with another role, such as the weights. None is ignored.
        entity_keys: The `normalize_header` of each column name that indicates entities.
        has_header: Whether `table.column_names` come from a header, and are not positional.

    Raises:
        InputError: A named column is missing, or the endpoints are ambiguous.
    """
    source = table.get_index(source_name, "source") if source_name else None
    target = table.get_index(target_name, "target") if target_name else None
    candidates = [
        index
        for index, name in enumerate(table.column_names)
        if index not in (*reserved_indices, source, target)
        and not (has_header and id_columns.is_row_index(name, table.columns[index]))
    ]
    if source is not None and target is not None:
        if source == target:
            raise InputError(
                Argument("source"),
                " and ",
                Argument("target"),
                f" name the same column, {table.column_names[source]!r}; expected two columns",
                parameter="target",
                value=target_name,
            )
        return [source, target]
    if source is not None:
        return [source, _find_other_endpoint(table, candidates, _TARGET)]
    if target is not None:
        return [_find_other_endpoint(table, candidates, _SOURCE), target]
    return _detect_endpoints(table, candidates, entity_keys, has_header)


def _detect_endpoints(
    table: EdgeColumns, candidates: list[int], entity_keys: Collection[str], has_header: bool
) -> list[int]:
    """Return [source, target] if the user named neither. `candidates` have no other role."""
    pairs = find_conventional_pairs(table)
    if len(pairs) > 1:
        pairs = [pair for pair in pairs if all(map(table.is_node_column, pair))]
        if len(pairs) != 1:
            raise table.make_ambiguity_error("several pairs of columns could be the endpoints")
    if pairs:
        return pairs[0]
    if len(candidates) < 2:
        raise InputError(
            f"{table.name} needs two columns of node ids, a source and a target; got "
            f"{len(candidates)}",
            parameter="edges",
        )
    keys = table.column_keys
    entity_index = next((index for index in candidates if keys[index] in entity_keys), None)
    if entity_index is None:
        if has_header:
            return _find_endpoints_by_content(table, candidates)
        return _find_endpoints_by_position(table, candidates)
    node_index = max(
        (index for index in candidates if index != entity_index),
        key=lambda index: (table.has_node_id_name(index), table.compute_node_id_fraction(index)),
    )
    return sorted([entity_index, node_index])


def _find_other_endpoint(table: EdgeColumns, candidates: list[int], endpoint: int) -> int:
    """Return the column of `endpoint`, `_SOURCE` or `_TARGET`, if the user named only the other."""
    conventional_indices = [
        index
        for patterns in _ENDPOINT_NAME_PATTERNS
        for index in table.match_names(patterns[endpoint])
        if index in candidates
    ]
    likely_indices = table.filter_endpoint_candidates(conventional_indices or candidates)
    for indices in (candidates, conventional_indices, likely_indices):
        if len(indices) == 1:
            return indices[0]
    raise table.make_ambiguity_error("one endpoint is named, and the other is ambiguous")


def _find_endpoints_by_content(table: EdgeColumns, candidates: list[int]) -> list[int]:
    """Select two `candidates` of a table with a header, by their id-like names or their cells."""
    if len(candidates) == 2:
        return candidates
    id_named_indices = [
        index
        for index in candidates
        if kind_inference.is_id_name(table.column_names[index]) or table.has_node_id_name(index)
    ]
    likely_indices = table.filter_endpoint_candidates(candidates)
    if len(id_named_indices) == 2 and (
        len(likely_indices) < 2 or any(map(table.has_node_id_name, id_named_indices))
    ):
        return id_named_indices
    if len(likely_indices) != 2:
        reason = f"{len(likely_indices)} of its {len(candidates)} columns contain node ids"
        if len(likely_indices) > _MAX_EDGE_LIST_COLUMN_COUNT:
            reason += ". An adjacency matrix must be rewritten with one edge on each line"
        raise table.make_ambiguity_error(reason)
    return likely_indices


def _find_endpoints_by_position(table: EdgeColumns, candidates: list[int]) -> list[int]:
    """Select the first two `candidates` of a headerless table, after any column of edge numbers.

    Raise if a later column is as likely to be an endpoint.
    """
    if len(candidates) > _MAX_EDGE_LIST_COLUMN_COUNT:
        raise InputError(
            f"{table.name} has {len(candidates):,} columns and no header, like an adjacency matrix "
            "or a transposed list. Write one edge on each line, or name the two endpoint columns, "
            "as in ",
            Argument("source", "column 1"),
            " ",
            Argument("target", "column 2"),
            parameter="source",
        )
    if len(candidates) == 2:
        return candidates
    likely_indices = table.filter_endpoint_candidates(candidates)
    later_indices = [index for index in likely_indices if index != candidates[0]]
    if table.is_row_counter(candidates[0]) and len(later_indices) > 1:
        # With at most one row for each node, a row could be a node and its neighbors.
        if len(table.columns[0]) <= len(table.node_ids) or len(later_indices) > 2:
            raise table.make_ambiguity_error(
                "its first column may number the edges, or be their source"
            )
        return later_indices
    if len(likely_indices) < 2:
        return candidates[:2]
    distinct_counts = [len(pc.unique(table.sample_column(index))) for index in likely_indices]
    if max(distinct_counts[2:], default=0) > min(distinct_counts[:2]) / 2:
        raise table.make_ambiguity_error(f"{len(likely_indices)} columns could contain node ids")
    return likely_indices[:2]
