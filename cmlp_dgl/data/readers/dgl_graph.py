"""Convert a DGLGraph, in memory or in a .bin file, to a `Dataset`, without modifying the graph."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import dgl
import numpy as np
import scipy.sparse as sp
import torch

from cmlp_dgl.config import Config
from cmlp_dgl.data.array_dataset import build_dataset, convert_edge_weights
from cmlp_dgl.data.dataset import Dataset
from cmlp_dgl.data.predefined_splits import find_split_keys
from cmlp_dgl.data.relations import EdgeTypes, EntitySet
from runtime import InputError

log = logging.getLogger(__name__)


def _to_array(tensor: torch.Tensor) -> Any:
    """Return a dense tensor as a NumPy array, and a sparse one as a SciPy CSR matrix."""
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.float()
    if tensor.layout == torch.strided:
        return tensor.numpy()
    coo = tensor.to_sparse_coo().coalesce()
    return sp.csr_matrix((coo.values().numpy(), coo.indices().numpy()), tensor.shape)


def extract_edges(graph: dgl.DGLGraph) -> tuple[np.ndarray, np.ndarray | None]:
    """Return node indices of shape (2, edge_count), and edata["weight"] if it exists.

    Raises InputError if `graph` is heterogeneous, or has several weights per edge.
    """
    if not graph.is_homogeneous:
        raise InputError(
            "expected a homogeneous graph, got several node or edge types: use "
            "dgl.to_homogeneous first",
            parameter="graph",
        )
    edges = _get_relation_edges(graph, graph.canonical_etypes[0])
    if (weights := graph.edata.get("weight")) is None:
        return edges, None
    return edges, convert_edge_weights("graph", _to_array(weights), edges)


def convert_graph(graph: dgl.DGLGraph, config: Config, name: str = "graph") -> Dataset:
    """Return the dataset in ndata "feat", "label" and any split masks, and in edata "weight".

    In a heterograph, the node type that has "label" is predicted, and adjacent node types become
    entities. Raises InputError, prefixed with `name`, if that data is missing or invalid.
    """
    labeled_types = [ntype for ntype in graph.ntypes if "label" in graph.nodes[ntype].data]
    if len(graph.ntypes) > 1 and len(labeled_types) != 1:
        type_names = ", ".join(labeled_types) or "none"
        raise InputError(f"{name} must have one node type with a 'label' (found: {type_names})")
    (target_node_type,) = labeled_types or graph.ntypes
    node_data = graph.nodes[target_node_type].data
    for key in ("feat", "label"):
        if key not in node_data:
            raise InputError(f"{name} has no ndata[{key!r}] (found: {', '.join(node_data)})")
    masks = {key: _to_array(node_data[key]) for key in find_split_keys(name, node_data)}
    edges, weights, edge_types = _merge_relations(graph, target_node_type)
    features = _to_array(node_data["feat"])
    labels = _to_array(node_data["label"])
    dataset = build_dataset(
        name, features, edges, labels, config, masks=masks, edge_weights=weights
    )
    entities = _extract_entities(graph, target_node_type)
    if edge_types or entities:
        return replace(dataset, edge_types=edge_types, entities=entities)
    return dataset


def _get_relation_edges(graph: dgl.DGLGraph, relation: tuple[str, str, str]) -> np.ndarray:
    """Return the edges of the canonical edge type `relation`, shape (2, edge_count)."""
    graph_copy = graph.formats(["coo", "csr", "csc"])  # `graph` may be restricted to one format
    return np.stack([_to_array(endpoints) for endpoints in graph_copy.edges(etype=relation)])


def _merge_relations(
    graph: dgl.DGLGraph, node_type: str
) -> tuple[np.ndarray, np.ndarray | None, EdgeTypes | None]:
    """Return the edges, weights and edge types of all relations from `node_type` to itself."""
    relations = [
        relation for relation in graph.canonical_etypes if relation[0] == relation[2] == node_type
    ]
    edge_arrays = [_get_relation_edges(graph, relation) for relation in relations]
    edges = np.hstack(edge_arrays) if edge_arrays else np.zeros((2, 0), np.int64)
    weight_tensors = [graph.edges[relation].data.get("weight") for relation in relations]
    weights = None
    if any(tensor is not None for tensor in weight_tensors):
        weights = np.concatenate(
            [
                np.ones(edge_array.shape[1])
                if tensor is None
                else convert_edge_weights("graph", _to_array(tensor), edge_array)
                for edge_array, tensor in zip(edge_arrays, weight_tensors, strict=True)
            ]
        )
    if len(relations) < 2:
        return edges, weights, None
    edge_counts = [edge_array.shape[1] for edge_array in edge_arrays]
    type_indices = np.repeat(np.arange(len(relations), dtype=np.int16), edge_counts)
    return edges, weights, EdgeTypes([relation[1] for relation in relations], type_indices)


def _extract_entities(graph: dgl.DGLGraph, node_type: str) -> list[EntitySet]:
    """Return an entity set for each relation between `node_type` and another node type.

    A relation and its reverse give one set. A set is named after its node type, or
    "NODE_TYPE:EDGE_TYPE" if that node type has several sets.
    """
    relations_by_entity_type: dict[str, dict[str, np.ndarray]] = {}
    for relation in graph.canonical_etypes:
        source_type, edge_type, destination_type = relation
        if node_type not in (source_type, destination_type):
            log.info("Ignoring the relation %r: it has no %r endpoint", edge_type, node_type)
        elif source_type != destination_type:
            edges = _get_relation_edges(graph, relation).astype(np.int64)
            is_outgoing = source_type == node_type
            entity_type = destination_type if is_outgoing else source_type
            nodes, entities = edges if is_outgoing else edges[::-1]
            entity_count = max(graph.num_nodes(entity_type), 1)
            edges = np.stack(np.divmod(np.unique(nodes * entity_count + entities), entity_count))
            edges_by_type = relations_by_entity_type.setdefault(entity_type, {})
            if not any(np.array_equal(edges, other) for other in edges_by_type.values()):
                edges_by_type[edge_type] = edges
    return [
        EntitySet(
            name=entity_type if len(edges_by_type) == 1 else f"{entity_type}:{edge_type}",
            edges=edges,
            entity_count=graph.num_nodes(entity_type),
        )
        for entity_type, edges_by_type in relations_by_entity_type.items()
        for edge_type, edges in edges_by_type.items()
    ]


def read_dataset(path: Path, config: Config) -> Dataset:
    """Read all graphs of a `dgl.save_graphs` file as one dataset."""
    try:
        graphs, _ = dgl.load_graphs(str(path))
    except dgl.DGLError as error:
        raise InputError(
            f"cannot read {path}: expected a file written by dgl.save_graphs", value=path
        ) from error
    return convert_graph(batch_graphs(graphs), config, str(path))


def batch_graphs(graphs: Sequence[dgl.DGLGraph]) -> dgl.DGLGraph:
    """Return the disjoint union of `graphs`. Raise InputError if their schemas differ."""
    try:
        return graphs[0] if len(graphs) == 1 else dgl.batch(list(graphs))
    except dgl.DGLError as error:
        reason = " ".join(str(error).split())[:300]
        raise InputError(
            f"the graphs must all have the same types, ndata and edata schemas: {reason}"
        ) from None
