"""Convert PyTorch Geometric objects to DGL graphs by duck typing, without importing PyG."""

from collections.abc import Mapping
from typing import Any

import dgl
import torch

from cmlp_dgl.data.predefined_splits import find_split_keys
from runtime import InputError

# `dir` omits the attributes that a proxy forwards with `__getattr__`, so these are always tried.
_STANDARD_MASK_NAMES = ("train_mask", "val_mask", "valid_mask", "test_mask")


def is_dataset(source: Any) -> bool:
    """Return whether `source` is a PyG `Dataset`, a collection of graphs."""
    return all(hasattr(type(source), name) for name in ("get", "len", "index_select"))


def convert_dataset(dataset: Any) -> list[dgl.DGLGraph]:
    """Convert each graph of a PyG `Dataset`. An OGB dataset's split comes from `get_idx_split`."""
    has_split = len(dataset) == 1 and hasattr(dataset, "get_idx_split")
    split = dataset.get_idx_split() if has_split else {}
    return [convert_to_dgl(dataset[index], split) for index in range(len(dataset))]


def _to_tensor(value: Any) -> torch.Tensor:
    """Return a CPU tensor. Unwraps PyG's `EdgeIndex` and `Index`, whose storage DGL cannot read."""
    return torch.as_tensor(value.as_tensor() if hasattr(value, "as_tensor") else value).cpu()


def convert_to_dgl(data: Any, split: Mapping[str, Any] | None = None) -> dgl.DGLGraph:
    """Return a DGLGraph with ndata "feat", "label" and any masks, and edata "weight".

    Args:
        data: An object with `x`, `y` and `edge_index`, and optionally masks and `edge_weight`.
        split: Node indices under "train", "valid" and "test", which replace the masks of `data`.

    Raises:
        InputError: An attribute is missing, or has an invalid shape or invalid indices.
    """
    for key in ("x", "y", "edge_index"):
        if getattr(data, key, None) is None:
            raise InputError(f"the PyG graph has no {key}")
    x = _to_tensor(data.x)
    y = _to_tensor(data.y)
    edges = _to_tensor(data.edge_index)
    if edges.ndim != 2 or len(edges) != 2 or edges.is_floating_point():
        raise InputError(
            f"edge_index has dtype {edges.dtype} and shape {tuple(edges.shape)}; expected integer "
            "node indices of shape (2, edge_count)"
        )
    if edges.numel() and not 0 <= edges.min() <= edges.max() < len(x):
        raise InputError(
            f"edge_index has node indices from {int(edges.min())} to {int(edges.max())}; expected "
            f"0 to {len(x) - 1}"
        )
    if y.shape[:1] != x.shape[:1]:
        raise InputError(
            f"y has shape {tuple(y.shape)}; expected a label for each of {len(x):,} nodes"
        )
    graph = dgl.graph(tuple(edges.long().contiguous()), num_nodes=len(x))
    graph.ndata.update({"feat": x, "label": y})
    has_keys = callable(getattr(data, "keys", None))
    keys = data.keys() if has_keys else [*dir(data), *_STANDARD_MASK_NAMES]
    masks = split or {
        key: getattr(data, key, None) for key in find_split_keys("the PyG graph", keys)
    }
    for key, mask in masks.items():
        if mask is not None:
            graph.ndata[key] = _to_mask(key, _to_tensor(mask), len(x))
    if (weights := getattr(data, "edge_weight", None)) is not None:
        if len(weights) != graph.num_edges():
            raise InputError(
                f"edge_weight has {len(weights):,} values; expected one for each of "
                f"{graph.num_edges():,} edges"
            )
        graph.edata["weight"] = _to_tensor(weights)
    return graph


def _to_mask(key: str, selector: torch.Tensor, node_count: int) -> torch.Tensor:
    """Return `selector`, which is a mask or node indices, as a mask."""
    is_boolean = selector.dtype == torch.bool
    if len(selector) == node_count and (is_boolean or selector.max() <= 1):
        return selector
    if is_boolean or selector.is_floating_point() or selector.ge(node_count).any():
        raise InputError(
            f"{key} has dtype {selector.dtype} and shape {tuple(selector.shape)}; expected "
            f"{node_count:,} booleans, or node indices from 0 to {node_count - 1}"
        )
    return torch.zeros(node_count, dtype=torch.bool).index_fill_(0, selector.long(), True)
