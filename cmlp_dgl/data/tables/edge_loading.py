"""Load all of a dataset's edge tables, as edges between nodes and as entity sets."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cmlp_dgl.data.relations import EntitySet
from runtime import InputError
from runtime.encoders.headers import normalize_header
from runtime.errors import Argument
from runtime.modelfile.links import EXTERNAL_SPACE

from . import dangling_edges, entities, time_columns
from .arrow_columns import ArrowColumn
from .edge_reading import EdgeColumnSpec, read_edge_table
from .edge_table import EdgeTable
from .edge_visibility import mark_visible_edges
from .graph_structure import EdgeGroup, GraphStructure
from .spec import Tables

log = logging.getLogger(__name__)


type _LinkChunk = tuple[np.ndarray, ArrowColumn]  # node indices, and the entity id of each


@dataclass(frozen=True)
class TemporalCutoff:
    """A temporal split: each node's time, and a mask of the nodes after the cutoff."""

    node_times: time_columns.TimeColumn
    new_node_mask: np.ndarray


def load_edge_tables(
    spec: Tables,
    node_ids: pa.Array,
    id_column: str,
    node_table_name: str,
    cutoff: TemporalCutoff | None,
    *,
    drop_dangling: bool,
) -> GraphStructure:
    """Read the edge tables of `spec`, and resolve their endpoints to nodes or entities.

    Args:
        spec: The tables and their columns.
        node_ids: The node table's ids, as text.
        id_column: The name of the node table's id column.
        node_table_name: The node table's name, which may indicate the node type.
        cutoff: The temporal split, if any. Edges dated after their rows are then dropped.
        drop_dangling: Whether to drop all edges to ids outside the node table.

    Raises:
        InputError: A table is invalid or ambiguous, or none has a column that `spec.entity` names.
    """
    column_spec = EdgeColumnSpec.from_tables(spec, cutoff.node_times if cutoff else None)
    unmatched_entity_keys = set(column_spec.entity_keys) - {"none"}
    structure = GraphStructure()
    links_by_entity_name: defaultdict[str, list[_LinkChunk]] = defaultdict(list)
    external_links: list[_LinkChunk] = []
    for default_edge_type, source in spec.get_edge_tables():
        table = read_edge_table(source, column_spec, node_ids, id_column)
        unmatched_entity_keys -= set(map(normalize_header, table.endpoint_names))
        structure.edge_type_column = structure.edge_type_column or table.edge_type_column
        entity_endpoint = _find_entity_endpoint(
            table, column_spec.entity_keys, node_ids, [id_column, node_table_name]
        )
        table, node_indices = _locate_nodes(table, entity_endpoint, node_ids, drop_dangling)
        edge_mask = np.ones(node_indices.shape[1], bool)
        if cutoff and table.time_index is not None:
            structure.time_column_names.append(table.column_names[table.time_index])
            edge_mask = mark_visible_edges(table, node_indices, spec, cutoff.node_times)
        if entity_endpoint is None:
            weights = table.parse_weights()
            external_links += _list_external_links(table, node_indices, weights, edge_mask)
            structure.edge_groups += [
                EdgeGroup(
                    edge_type or default_edge_type,
                    node_indices[:, mask],
                    None if weights is None else weights[mask],
                )
                for edge_type, mask in _split_by_edge_type(table, node_indices, edge_mask)
            ]
        else:
            for name, chunk in _iter_entity_links(table, entity_endpoint, node_indices, edge_mask):
                links_by_entity_name[name].append(chunk)
    if unmatched_entity_keys:
        unmatched_key = min(unmatched_entity_keys)
        raise InputError(
            Argument("entity", unmatched_key),
            ": no edge table has such an endpoint column",
            parameter="entity",
            value=unmatched_key,
        )
    structure.entity_sets += [
        _build_entity_set(name, links) for name, links in links_by_entity_name.items()
    ]
    if external_links:
        external_entities = _build_entity_set(EXTERNAL_SPACE, external_links)
        past_node_mask = ~cutoff.new_node_mask if cutoff else np.ones(len(node_ids), bool)
        _add_external_entities(structure, external_entities, past_node_mask, drop_dangling)
    return structure


def _find_entity_endpoint(
    table: EdgeTable, entity_keys: Collection[str], node_ids: pa.Array, node_type_hints: list[str]
) -> int | None:
    """Return the endpoint that holds entities, 0 or 1, as the user named it or else as detected."""
    for endpoint, name in enumerate(table.endpoint_names):
        if normalize_header(name) in entity_keys:
            return endpoint
    if "none" in entity_keys:
        return None
    return entities.detect_entity_endpoint(
        table.name, table.endpoint_names, table.endpoint_ids, node_ids, node_type_hints
    )


def _locate_nodes(
    table: EdgeTable, entity_endpoint: int | None, node_ids: pa.Array, drop_dangling: bool
) -> tuple[EdgeTable, np.ndarray]:
    """Return `EdgeTable.locate_nodes` for the endpoints that hold nodes, and validate the ids."""
    node_endpoints = [0, 1] if entity_endpoint is None else [1 - entity_endpoint]
    table, node_indices = table.locate_nodes(node_ids, node_endpoints)
    dangling_edges.check_external_ids(
        table, node_endpoints, node_indices, node_ids, drop_dangling=drop_dangling
    )
    if unrelated_count := np.count_nonzero((node_indices < 0).all(0)):
        log.info("%s: dropped %d edges that contain no node id", table.name, unrelated_count)
    return table, node_indices


def _iter_entity_links(
    table: EdgeTable, entity_endpoint: int, node_indices: np.ndarray, edge_mask: np.ndarray
) -> Iterator[tuple[str, _LinkChunk]]:
    """Yield (entity set name, links) for each edge type of a table of nodes and entities."""
    for edge_type, mask in _split_by_edge_type(table, node_indices, edge_mask):
        name = table.endpoint_names[entity_endpoint] + (f":{edge_type}" if edge_type else "")
        log.info("%s: %r holds entities, which link the nodes that share one", table.name, name)
        yield name, (node_indices[0, mask], table.endpoint_ids[entity_endpoint].filter(mask))


def _list_external_links(
    table: EdgeTable, node_indices: np.ndarray, weights: np.ndarray | None, edge_mask: np.ndarray
) -> list[_LinkChunk]:
    """Return the edges between a node and an external id that are in `edge_mask` and weigh > 0."""
    is_node = node_indices >= 0
    if is_node.all():
        return []
    if weights is not None:
        edge_mask = edge_mask & (weights > 0)
    links = []
    for endpoint in (0, 1):
        mask = edge_mask & is_node[endpoint] & ~is_node[1 - endpoint]
        links.append((node_indices[endpoint, mask], table.endpoint_ids[1 - endpoint].filter(mask)))
    return links


def _build_entity_set(name: str, links: list[_LinkChunk]) -> EntitySet:
    node_index_chunks, id_columns = zip(*links, strict=True)
    id_chunks = [chunk for column in id_columns for chunk in column.chunks]
    entity_ids = pa.chunked_array(id_chunks, pa.string())
    return entities.build_entities(
        name, np.concatenate(node_index_chunks), entity_ids, is_node_column=False
    )


def _add_external_entities(
    structure: GraphStructure,
    external_entities: EntitySet,
    past_node_mask: np.ndarray,
    drop_dangling: bool,
) -> None:
    """Keep the external ids as entities if enough nodes share one; else count them as dropped.

    Only the nodes in `past_node_mask`, those up to a temporal cutoff, decide that.
    """
    if not (edge_count := external_entities.edges.shape[1]):
        return
    summary = (
        f"{edge_count:,} edges refer to {external_entities.entity_count:,} ids outside the node "
        "table"
    )
    if not drop_dangling and dangling_edges.has_shared_ids(external_entities, past_node_mask):
        log.info(
            "%s. Those link the nodes that share one, as the entities %r", summary, EXTERNAL_SPACE
        )
        structure.entity_sets.append(external_entities)
    else:
        reason = "as requested" if drop_dangling else "because too few nodes share one"
        log.info("%s, and are dropped %s", summary, reason)
        structure.dropped_edge_counts = np.bincount(
            external_entities.edges[0], minlength=len(past_node_mask)
        )


def _split_by_edge_type(
    table: EdgeTable, node_indices: np.ndarray, edge_mask: np.ndarray
) -> list[tuple[str, np.ndarray]]:
    """Return (edge type, mask) pairs of the edges in `edge_mask` that have no external id.

    The type is "" for a table without an edge type column.
    """
    edge_mask = edge_mask & (node_indices >= 0).all(0)
    if table.edge_type_column is None:
        return [("", edge_mask)]
    edge_types = table.get_edge_types()
    type_names = sorted(pc.unique(edge_types.filter(edge_mask)).to_pylist())
    return [(name, edge_mask & pc.equal(edge_types, name).to_numpy()) for name in type_names]
