"""Read Cora, Citeseer and Pubmed, with the public split of Yang et al. (2016)."""

import collections
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from cmlp_dgl.config import Config
from cmlp_dgl.data.array_dataset import build_dataset
from cmlp_dgl.data.dataset import Dataset
from runtime import InputError

FILE_SUFFIXES = ("y", "tx", "ty", "allx", "ally", "graph", "test.index")  # after "ind.NAME."
_VAL_NODE_COUNT = 500  # they directly follow the training nodes


class _CsrAttributes:
    """Receives a pickled CSR matrix's attributes, so that SciPy only uses validated arrays."""


_RECONSTRUCT_ARRAY = np.zeros(0).__reduce__()[0]
_ALLOWED_GLOBALS = {
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): np.dtype,
    ("numpy.core.multiarray", "_reconstruct"): _RECONSTRUCT_ARRAY,
    ("numpy._core.multiarray", "_reconstruct"): _RECONSTRUCT_ARRAY,
    ("scipy.sparse.csr", "csr_matrix"): _CsrAttributes,
    ("scipy.sparse._csr", "csr_matrix"): _CsrAttributes,
    ("collections", "defaultdict"): collections.defaultdict,
    ("__builtin__", "list"): list,
    ("builtins", "list"): list,
}


class _RestrictedUnpickler(pickle.Unpickler):
    """Resolves only `_ALLOWED_GLOBALS`, so that a file cannot execute code."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"it references {module}.{name}, which is not allowed")
        return _ALLOWED_GLOBALS[module, name]


def _load_file(path: Path) -> Any:
    """Return the test indices, array, CSR matrix or adjacency lists in one Planetoid file."""
    try:
        if path.suffix == ".index":
            return np.loadtxt(path, dtype=np.int64, ndmin=1)
        with open(path, "rb") as file:
            content = _RestrictedUnpickler(file, encoding="latin1").load()
        if isinstance(content, _CsrAttributes):
            attributes = vars(content)
            csr_arrays = (attributes["data"], attributes["indices"], attributes["indptr"])
            content = sp.csr_matrix(csr_arrays, shape=attributes["_shape"])
            content.check_format()
    except (pickle.UnpicklingError, EOFError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"cannot read {path}: {error}. Delete it to download it again") from error
    return content


def read_dataset(directory: Path, name: str, config: Config) -> Dataset:
    """Read the files "ind.`name`.*" in `directory`. Raise InputError if one is corrupt."""
    train_y, test_x, test_y, non_test_x, non_test_y, neighbors_by_node, test_nodes = (
        _load_file(directory / f"ind.{name}.{suffix}") for suffix in FILE_SUFFIXES
    )
    train_count = len(train_y)
    non_test_count = non_test_x.shape[0]
    # Citeseer's test indices are not contiguous: the skipped nodes have no features or label.
    node_by_row = np.concatenate([np.arange(non_test_count), test_nodes])
    node_count = node_by_row.max() + 1
    stacked_x = sp.vstack([non_test_x, test_x]).tocoo()
    features = sp.csr_matrix(
        (stacked_x.data, (node_by_row[stacked_x.row], stacked_x.col)),
        (node_count, stacked_x.shape[1]),
    )
    labels = np.full(node_count, -1)
    labels[node_by_row] = np.concatenate([non_test_y, test_y]).argmax(axis=1)
    edge_list = [
        (node, neighbor) for node, neighbors in neighbors_by_node.items() for neighbor in neighbors
    ]
    masks = {
        "train_mask": np.arange(train_count),
        "val_mask": np.arange(train_count, min(train_count + _VAL_NODE_COUNT, non_test_count)),
        "test_mask": test_nodes,
    }
    return build_dataset(name, features, np.array(edge_list).T, labels, config, masks=masks)
