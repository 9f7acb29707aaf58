"""Build a `Dataset` from raw arrays: validate them, encode the labels and split the nodes."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from cmlp_dgl.config import Config
from runtime import InputError
from runtime.encoders.numeric_labels import NumberFormat
from runtime.errors import Argument

from . import multilabel, numeric_labels, predefined_splits, splits
from .dataset import Dataset, Features
from .labels import encode_label_array
from .target import EncodedLabels


def convert_features(name: str, features: Any) -> Features:
    """Return `features` as a 2-D array, or as a canonical floating-point CSR matrix if sparse.

    A dense vector becomes one column. Raises InputError unless `features` is a numeric matrix.
    """
    is_sparse = sp.issparse(features)
    if features.ndim == 1 and not is_sparse:
        features = features[:, None]
    if features.ndim != 2 or features.dtype.kind not in "fiub":
        raise InputError(
            f"{name}: features must be a numeric matrix, got dtype {features.dtype} and shape "
            f"{features.shape}"
        )
    if is_sparse:
        dtype = np.result_type(features.dtype, np.float32)
        features = sp.csr_matrix(features, dtype=dtype, copy=True)
        features.check_format()
        features.sum_duplicates()
        features.eliminate_zeros()
    return features


def build_dataset(
    name: str,
    features: Any,
    edges: np.ndarray,
    labels: np.ndarray,
    config: Config,
    *,
    masks: predefined_splits.SplitMasks | None = None,
    edge_weights: np.ndarray | None = None,
) -> Dataset:
    """Validate raw arrays, encode the labels and split the nodes.

    Args:
        name: The dataset's name or path, which prefixes error messages.
        features: Dense or sparse, shape (node_count, feature_count).
        edges: Zero-based node indices, shape (2, edge_count).
        labels: Numbers or strings of shape (node_count,), or a one-hot or multi-hot matrix.
        config: The label, split and `drop_dangling` settings.
        masks: A predefined split, such as {"train_mask": ...}. By default a split is generated.
        edge_weights: One number for each edge.

    Raises:
        InputError: An array has an invalid shape or invalid values.
    """
    features = convert_features(name, features)
    node_count = features.shape[0]
    if labels.shape[:1] != (node_count,):
        raise InputError(
            f"{name}: {node_count} feature rows, {len(np.atleast_1d(labels))} labels. Expected a "
            "label for every node, with -1 or NaN for an unlabeled node"
        )
    edges = _convert_edges(name, edges)
    if edge_weights is not None:
        edge_weights = convert_edge_weights(name, edge_weights, edges)
    if edges.size and not 0 <= edges.min() <= edges.max() < node_count:
        edge_mask = _mask_dangling_edges(name, edges, node_count, config)
        edges = edges[:, edge_mask]
        edge_weights = None if edge_weights is None else edge_weights[edge_mask]
    assignments = predefined_splits.convert_masks_to_assignments(
        name, masks or {}, node_count, config
    )
    encoded_labels = _encode_label_array(name, labels, assignments, config)
    split = splits.make_split(name, encoded_labels.class_indices, assignments, config)
    class_indices, classes, target = encoded_labels.fit_to_training(
        split.get_nodes(splits.TRAIN), name
    )
    return Dataset(
        name, features, edges, class_indices, classes, split, edge_weights, target=target
    )


def _encode_label_array(
    name: str, labels: np.ndarray, assignments: np.ndarray | None, config: Config
) -> EncodedLabels:
    if config.is_regression:
        numbers = numeric_labels.read_number_array(name, labels, config)
        return numeric_labels.encode_numeric_labels(name, numbers, NumberFormat(), config)
    if multilabel.is_multilabel_matrix(labels, config):
        return multilabel.encode_label_matrix(name, labels)
    return EncodedLabels(*encode_label_array(name, labels, assignments, config))


def convert_edge_weights(name: str, weights: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return `weights` as float64 of shape (edge_count,). Raise InputError for any other size."""
    if weights.size != edges.shape[1]:
        raise InputError(
            f"{name}: the edge weights have shape {weights.shape}; expected one number for each "
            f"of {edges.shape[1]:,} edges. Store edge features under another name"
        )
    return weights.astype(np.float64).ravel()


def _convert_edges(name: str, edges: np.ndarray) -> np.ndarray:
    """Return `edges` as integers of shape (2, edge_count)."""
    if not edges.size:
        return np.zeros((2, 0), np.int64)
    if edges.ndim != 2 or len(edges) != 2:
        raise InputError(f"{name}: edges have shape {edges.shape}; expected (2, edge_count)")
    if edges.dtype.kind in "iu":
        return edges
    if edges.dtype.kind != "f" or not (np.isfinite(edges) & (edges == edges.round())).all():
        raise InputError(
            f"{name}: edges contain non-integer values of dtype {edges.dtype}; expected integer "
            "node indices"
        )
    return edges.astype(np.int64)


def _mask_dangling_edges(
    name: str, edges: np.ndarray, node_count: int, config: Config
) -> np.ndarray:
    """Return a mask that is False for edges to nonexistent nodes, if `config` allows dropping."""
    if (edges.min(), edges.max()) == (1, node_count):
        raise InputError(
            f"{name}: the edges' node indices range from 1 to {node_count}; expected zero-based "
            "indices, so subtract 1"
        )
    is_dangling = ((edges < 0) | (edges >= node_count)).any(axis=0)
    if not config.drop_dangling:
        edge_index = int(is_dangling.argmax())
        endpoints = edges[:, edge_index].tolist()
        raise InputError(
            f"{name}: {is_dangling.sum():,} edges have a node index outside 0 to "
            f"{node_count - 1}, first edge {edge_index}: {endpoints}. To drop them, set ",
            Argument("drop_dangling", True),
            value=endpoints,
            row=edge_index,
        )
    return np.asarray(~is_dangling)
