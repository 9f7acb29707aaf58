"""Read a dataset directory in the layout of the Open Graph Benchmark (Hu et al. 2020).

Only the raw CSV files and the split are read. OGB's own loaders unpickle their cache, may prompt,
and write into the data directory, so the `ogb` package supplies only the download URL.
"""

import csv
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from cmlp_dgl import _compat
from cmlp_dgl.config import Config
from cmlp_dgl.data.array_dataset import build_dataset
from cmlp_dgl.data.dataset import Dataset
from cmlp_dgl.data.predefined_splits import find_split_keys
from cmlp_dgl.support import memory
from runtime import InputError


def get_download_url(name: str) -> str:
    """Return the HTTPS URL of the dataset `name`, from the `ogb` package's master.csv."""
    master_path = Path(str(_compat.import_ogb().__file__)).with_name("master.csv")
    with open(master_path, newline="") as file:
        url = next(row[name] for row in csv.DictReader(file) if row[""] == "url")
    return url.replace("http://", "https://")


def _read_csv_matrix(path: Path, dtype: type, row_count: int | None = None) -> np.ndarray:
    """Read a headerless CSV file. With `row_count`, check it and preallocate the result."""
    read_options = pyarrow.csv.ReadOptions(autogenerate_column_names=True)
    try:
        column_names = pyarrow.csv.open_csv(path, read_options).schema.names
        convert_options = pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(column_names, pa.from_numpy_dtype(dtype))
        )
        blocks = (
            np.column_stack([column.to_numpy(zero_copy_only=False) for column in batch.columns])
            for batch in pyarrow.csv.open_csv(path, read_options, convert_options=convert_options)
        )
        if row_count is None:
            return np.concatenate(list(blocks))
        byte_count = row_count * len(column_names) * np.dtype(dtype).itemsize
        memory.require_memory(byte_count, f"Reading {path}")
        matrix: np.ndarray = np.empty((row_count, len(column_names)), dtype)
        rows_read = 0
        for block in blocks:
            if rows_read + len(block) <= row_count:
                matrix[rows_read : rows_read + len(block)] = block
            rows_read += len(block)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    if rows_read != row_count:
        raise InputError(
            f"{path} has {rows_read:,} rows; expected {row_count:,}, from num-*-list.csv.gz"
        )
    return matrix


def _read_split(directory: Path) -> dict[str, np.ndarray]:
    """Return node indices by split name. As in OGB, split_dict.pt takes precedence over CSV."""
    subdirectories = [path for path in sorted(directory.glob("split/*")) if path.is_dir()]
    if len(subdirectories) > 1:
        raise InputError(f"{directory / 'split'} contains {len(subdirectories)} splits: keep one")
    split_directory = subdirectories[0] if subdirectories else directory / "split"
    if (split_directory / "split_dict.pt").exists():
        return _load_split_dict(split_directory / "split_dict.pt")
    path_by_key = {path.name.split(".")[0]: path for path in split_directory.glob("[!.]*")}
    if path_by_key and "train" not in path_by_key:
        raise InputError(f"{split_directory} has neither train.csv.gz nor split_dict.pt")
    return {
        key: _read_csv_matrix(path_by_key[key], np.int64)[:, 0]
        for key in find_split_keys(str(split_directory), path_by_key)
    }


def _load_split_dict(path: Path) -> dict[str, np.ndarray]:
    """Load split_dict.pt, allowing only tensors and integer or boolean arrays in its pickle."""
    import torch

    reconstruct_array = np.zeros(0).__reduce__()[0]
    safe_globals: list[Any] = [np.ndarray, np.dtype, *(type(np.dtype(code)) for code in "?ilq")]
    safe_globals += [
        (reconstruct_array, f"numpy.{module}.multiarray._reconstruct")
        for module in ("core", "_core")
    ]
    try:
        with torch.serialization.safe_globals(safe_globals):
            split_dict = torch.load(path, map_location="cpu", weights_only=True)
        keys = find_split_keys(str(path), split_dict) or ["train"]
        return {key: np.asarray(split_dict[key]) for key in keys}
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError) as error:
        raise InputError(
            f"cannot read {path} as a dict of node indices. Save the split in the same directory "
            "as train.csv.gz, valid.csv.gz and test.csv.gz, and remove this file"
        ) from error


def read_dataset(directory: Path, config: Config, name: str | None = None) -> Dataset:
    """Read the raw/ and split/ subdirectories of `directory`. `name` defaults to its path."""
    raw_directory = directory / "raw"
    node_count = int(_read_csv_matrix(raw_directory / "num-node-list.csv.gz", np.int64)[0, 0])
    edge_count = int(_read_csv_matrix(raw_directory / "num-edge-list.csv.gz", np.int64)[0, 0])
    return build_dataset(
        name or str(directory),
        _read_csv_matrix(raw_directory / "node-feat.csv.gz", np.float32, node_count),
        _read_csv_matrix(raw_directory / "edge.csv.gz", np.int32, edge_count).T,
        _read_csv_matrix(raw_directory / "node-label.csv.gz", np.float64, node_count),
        config,
        masks=_read_split(directory),
    )
