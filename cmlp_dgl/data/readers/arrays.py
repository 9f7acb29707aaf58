"""Read a dataset from an .npz file or a directory of .npy files.

Three key conventions are supported: PyG's (x, y, edge_index), that of Platonov et al. 2023
(node_features, node_labels, edges), and that of Shchur et al. 2018 (attr_*, labels, adj_*).
"""

import lzma
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import scipy.sparse as sp

from cmlp_dgl.config import Config
from cmlp_dgl.data.array_dataset import build_dataset
from cmlp_dgl.data.dataset import Dataset
from cmlp_dgl.data.predefined_splits import find_split_keys
from cmlp_dgl.support import memory
from runtime import InputError, limits

DENSE_KEYS = ("x", "node_features", "attr_matrix")
SPARSE_PREFIXES = ("attr_", "")  # of the keys "data", "indices", "indptr" and "shape"
_READ_ERRORS: tuple[type[Exception], ...] = (
    ValueError,
    OSError,
    EOFError,
    TypeError,
    RuntimeError,  # an encrypted member, or a compression method that zipfile lacks
    TokenError,
    lzma.LZMAError,
    zipfile.BadZipFile,
    zlib.error,
)
with suppress(ImportError):  # new in Python 3.14, and optional in its builds
    _READ_ERRORS += (import_module("compression.zstd").ZstdError,)

LABEL_KEYS = ("y", "node_labels", "labels")


@contextmanager
def open_arrays(path: Path, *, is_streamed: bool = False) -> Iterator[Mapping[str, np.ndarray]]:
    """Yield the arrays at `path` by name, without unpickling.

    Args:
        path: An .npz archive, a directory of .npy files, or one .npy file, which gets the key "x".
            Files in .npy format are memory-mapped.
        is_streamed: Skip the check that an archive fits in memory.

    Raises:
        InputError: The file is unreadable or too large, or the caller's block looks up a missing
            key or fails to read an array.
    """
    try:
        if path.is_dir():
            files = (file for file in path.iterdir() if file.suffix == ".npy")
            yield {file.stem: np.load(file, mmap_mode="r") for file in files}
        elif path.suffix.lower() == ".npy":
            yield {"x": np.lib.format.open_memmap(path, mode="r")}
        else:
            with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
                assert archive.zip is not None
                byte_count = sum(member.file_size for member in archive.zip.infolist())
                limits.check_limit(f"{path}: unpacked bytes", byte_count, limits.MAX_UNPACKED_BYTES)
                if not is_streamed:
                    memory.require_memory(byte_count, f"Unpacking {path}")
                yield archive
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{path} lacks a required array: {error.args[0]}") from error
    except _READ_ERRORS as error:
        raise InputError(f"cannot read {path} as numeric NumPy arrays: {error}") from error


def _load_csr(arrays: Mapping[str, np.ndarray], prefix: str) -> sp.csr_matrix:
    """Return the CSR or CSC matrix that is stored under the keys with `prefix`, as CSR."""
    components = tuple(arrays[prefix + key] for key in ("data", "indices", "indptr"))
    sparse_format = arrays["format"].item() if "format" in arrays else b"csr"
    matrix_class = sp.csc_matrix if sparse_format in (b"csc", "csc") else sp.csr_matrix
    matrix = matrix_class(components, shape=tuple(arrays[prefix + "shape"]))
    matrix.check_format()
    return matrix.tocsr()


def get_features(path: Path, arrays: Mapping[str, np.ndarray]) -> Any:
    """Return a dataset's feature matrix, a `scipy.sparse.save_npz` matrix, or the only array.

    Raises InputError, naming `path`, if `arrays` has none of these.
    """
    for key in DENSE_KEYS:
        if key in arrays:
            return arrays[key]
    for prefix in SPARSE_PREFIXES:
        if prefix + "indptr" in arrays:
            return _load_csr(arrays, prefix)
    if "row" in arrays and "col" in arrays:
        coo_arrays = (arrays["data"], (arrays["row"], arrays["col"]))
        return sp.csr_matrix(coo_arrays, shape=tuple(arrays["shape"]))
    if len(arrays) == 1:
        return next(iter(arrays.values()))
    raise InputError(f"{path} has no features: expected an array x, found {', '.join(arrays)}")


def get_labels(path: Path, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the label array. Raise InputError, naming `path`, if `arrays` has none."""
    for key in LABEL_KEYS:
        if key in arrays:
            return arrays[key]
    raise InputError(f"{path} has no labels: expected an array y, found {', '.join(arrays)}")


def _get_edges(path: Path, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the edges as (2, edge_count). A (2, 2) array is read by its key's convention."""
    if "edge_index" in arrays:
        edges = arrays["edge_index"]
        return edges.T if edges.ndim == 2 and len(edges) != 2 else edges
    if "edges" in arrays:
        edges = arrays["edges"]
        return edges.T if edges.ndim == 2 and edges.shape[1] == 2 else edges
    if "adj_indptr" in arrays:
        return np.stack(_load_csr(arrays, "adj_").nonzero())
    raise InputError(f"{path} has no edges: expected edge_index, found {', '.join(arrays)}")


def read_dataset(path: Path, config: Config, name: str | None = None) -> Dataset:
    """Read the dataset at `path`, with its masks and "edge_weight". `name` defaults to `path`."""
    with open_arrays(path) as arrays:
        edges = _get_edges(path, arrays)
        masks = {key: arrays[key] for key in find_split_keys(str(path), arrays)}
        features = get_features(path, arrays)
        labels = get_labels(path, arrays)
        weights = arrays.get("edge_weight")
    return build_dataset(
        name or str(path), features, edges, labels, config, masks=masks, edge_weights=weights
    )
