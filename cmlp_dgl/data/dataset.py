"""`Dataset`, the validated type that every reader returns."""

import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from runtime import InputError, limits
from runtime.encoders.headers import normalize_header
from runtime.encoders.preprocessor import Preprocessor
from runtime.modelfile.model import Label, StoredHistory
from runtime.state.row_keys import compute_feature_keys

from . import splits
from .graph import Graph
from .relations import EdgeTypes, EntitySet
from .splits import Split
from .target import SINGLE_LABEL, TargetSpec

type Features = np.ndarray | sp.csr_matrix
_CHUNK_VALUE_COUNT = 2**22  # mean number of stored values in one slice of `iter_row_chunks`


def iter_row_chunks(features: Features) -> Iterator[slice]:
    """Yield row slices small enough to copy, so a memory-mapped matrix is never fully loaded."""
    row_count = features.shape[0]
    value_count = features.nnz if isinstance(features, sp.csr_matrix) else features.size
    chunk_size = max(_CHUNK_VALUE_COUNT * row_count // max(value_count, 1), 1)
    return (slice(start, start + chunk_size) for start in range(0, row_count, chunk_size))


def _has_different_row(chunk: Any, reference_row: Any) -> bool:
    """Return whether any row of the dense or CSR `chunk` differs from `reference_row`."""
    if isinstance(chunk, np.ndarray):
        return bool((chunk != reference_row).any())
    return bool((chunk[:1] != reference_row).nnz or (chunk[1:] != chunk[:-1]).nnz)


@dataclass(frozen=True)
class Dataset:
    """A node classification or regression dataset, with its split.

    Attributes:
        name: The dataset's name or path, which prefixes error messages.
        features: Dense or CSR, shape (node_count, feature_count).
        edges: Node indices, shape (2, edge_count), with the source's directions and duplicates.
        labels: Indices into `classes`, shape (node_count,). -1 marks an unlabeled node.
        classes: The class values.
        split: The train, validation and test assignment.
        edge_weights: Shape (edge_count,).
        ids: Arrow string array of the user's node ids. Several id columns are joined into one.
        preprocessor: For tables, the fitted encoders that produced `features`.
        edge_types: The type of each edge.
        entities: Entities that nodes share, one set for each relation.
        timestamps: Each node's value of the `time` column, shape (node_count,).
        target: The kind of target, and for multi-label data each node's classes.
        external_logits: Logits of the user's own teacher, shape (node_count, class_count).
        dropped_edge_counts: Edges of each node that `drop_dangling` removed, shape (node_count,).
        history: The state for the model file, if `features` include history features.
        output_ids: For tables, the id columns by name, as `to_output_ids` returns them.

    Raises:
        InputError: The features are empty, over the size limit, not finite or equal for all
            nodes, or an edge weight is negative or not finite.
    """

    name: str
    features: Features
    edges: np.ndarray
    labels: np.ndarray
    classes: list[Label]
    split: Split
    edge_weights: np.ndarray | None = None
    ids: Any = None
    preprocessor: Preprocessor | None = None
    edge_types: EdgeTypes | None = None
    entities: Sequence[EntitySet] = ()
    timestamps: np.ndarray | None = None
    target: TargetSpec = SINGLE_LABEL
    external_logits: np.ndarray | None = None
    dropped_edge_counts: np.ndarray | None = None
    history: StoredHistory | None = None
    output_ids: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _check_features(self.name, self.features)
        if self.edge_weights is not None:
            _check_edge_weights(self.name, self.edge_weights)

    def build_graph(self, node_mask: np.ndarray) -> Graph:
        """Return the homogeneous graph over the nodes in the boolean `node_mask`.

        It merges all edge types, and adds edges, of mean weight, between nodes that share an
        entity.
        """
        edges = self.edges
        weights = self.edge_weights
        if self.entities:
            entity_edges = [
                entity_set.build_shared_entity_edges(node_mask) for entity_set in self.entities
            ]
            edges = np.hstack([edges, *entity_edges])
            if weights is not None:
                mean_weight = weights.mean() if len(weights) else 1.0
                added_count = edges.shape[1] - len(weights)
                weights = np.pad(weights, (0, added_count), constant_values=mean_weight)
        return Graph(edges, len(node_mask), weights=weights, node_indices=np.flatnonzero(node_mask))

    def get_id_columns(self, row_index_name: str, output_names: Collection[str]) -> dict[str, Any]:
        """Return the columns that identify each node in a table that also has `output_names`.

        They are "id", or the several id columns under their own names, or else `row_index_name`.
        """
        if self.ids is None:
            return {row_index_name: np.arange(len(self.labels))}
        if len(self.output_ids) < 2:
            return {"id": next(iter(self.output_ids.values()), self.ids)}
        from .tables import id_columns

        return id_columns.rename_id_columns(self.output_ids, output_names)

    def get_trained_class_indices(self) -> np.ndarray:
        """Return the sorted indices of the classes that have at least one training node."""
        return self.target.find_classes(self.labels, self.split.get_nodes(splits.TRAIN))

    def get_untrained_classes(self) -> list[Label]:
        """Return the values of the classes that have no training node."""
        trained_indices = set(self.get_trained_class_indices().tolist())
        return [label for i, label in enumerate(self.classes) if i not in trained_indices]

    def copy_without_graph(self) -> "Dataset":
        """Return a shallow copy that has no edges and no entities."""
        edges = np.zeros((2, 0), np.int64)
        return replace(self, edges=edges, edge_weights=None, edge_types=None, entities=())

    def compute_fingerprint(self) -> dict[str, str]:
        """Return a digest of each component, so that resuming can name the one that changed.

        The result is stored in run.json: its keys and the hashed bytes are part of the run format.
        """
        x = self.features
        arrays_by_component = {
            "features": [x.data, x.indices, x.indptr] if isinstance(x, sp.csr_matrix) else [x],
            "edges": [*self.edges, *([] if self.edge_weights is None else [self.edge_weights])],
            "labels": [self.labels, _encode_utf8(repr(self.classes)), *self.target.get_arrays()],
            "split": [self.split.assignments, self.split.new_node_mask],
        }
        if self.edge_types:
            arrays_by_component["edges"].append(self.edge_types.type_indices)
        for entity_set in self.entities:
            arrays_by_component["edges"].extend(entity_set.edges)
        if self.preprocessor:  # standardized features alone would hide a change of unit
            arrays_by_component["columns"] = [_encode_utf8(_serialize_encoders(self.preprocessor))]
        if self.preprocessor and self.preprocessor.text_model:  # may resume on another processor
            arrays_by_component["features"] = [
                compute_feature_keys(self.preprocessor, x[rows]) for rows in iter_row_chunks(x)
            ]
        if self.external_logits is not None:
            arrays_by_component["teacher"] = [self.external_logits]
        if self.ids is not None:
            arrays_by_component["ids"] = [_encode_utf8("\n".join(self.ids.to_pylist()))]
        return {
            component: _hash_arrays(arrays) for component, arrays in arrays_by_component.items()
        }


def _check_features(name: str, features: Features) -> None:
    if not features.shape[1]:
        raise InputError(f"{name}: the nodes have no features (shape {features.shape})")
    limits.check_limit(f"{name}: features", features.shape[1], limits.MAX_FEATURE_COUNT)
    has_distinct_rows = False
    for row_slice in iter_row_chunks(features):
        chunk: Any = features[row_slice]
        has_distinct_rows = has_distinct_rows or _has_different_row(chunk, features[:1])
        is_sparse = isinstance(chunk, sp.csr_matrix)
        is_finite = np.isfinite(chunk.data if is_sparse else chunk)
        if not is_finite.all():
            row = chunk.tocoo().row[is_finite.argmin()] if is_sparse else is_finite.all(1).argmin()
            node_index = row_slice.start + int(row)
            raise InputError(
                f"{name}: the features of node {node_index} contain NaN or infinity; expected "
                "finite numbers",
                row=node_index,
            )
    if not has_distinct_rows:
        raise InputError(
            f"{name}: every node has the same features. The model predicts without the graph, so "
            "it needs features that differ between nodes"
        )


def _check_edge_weights(name: str, weights: np.ndarray) -> None:
    is_valid = np.isfinite(weights) & (weights >= 0)
    if not is_valid.all():
        edge_index = int(is_valid.argmin())
        raise InputError(
            f"{name}: edge {edge_index} has weight {weights[edge_index]}; expected a finite "
            "number >= 0",
            value=float(weights[edge_index]),
            row=edge_index,
        )


def _hash_arrays(arrays: Sequence[np.ndarray]) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of the arrays' bytes."""
    hasher = hashlib.sha256()
    for array in arrays:
        for row_slice in iter_row_chunks(array):
            hasher.update(np.ascontiguousarray(array[row_slice]).data)
    return hasher.hexdigest()[:16]


def _encode_utf8(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8)


def _serialize_encoders(preprocessor: Preprocessor) -> str:
    """Return the encoders' stored parameters, without those that only describe the input format."""
    descriptions = []
    for encoder in preprocessor.encoders:
        overrides = {"spelling": None, "separator": None, "name": normalize_header(encoder.name)}
        description = encoder.to_dict() | overrides
        for key in ("missing_values", "dash_missing"):  # absent from format 2's fingerprints
            description.pop(key, None)
        if description.get("unit") == "":  # as is this, of a number without a unit
            del description["unit"]
        descriptions.append(description)
    return repr(descriptions)
