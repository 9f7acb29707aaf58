"""Select the compiled backend only for an input that repays the time to load it."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

import pyarrow as pa

from cmlp_dgl.data.tables import parquet
from cmlp_dgl.data.tables.text_file import CODEC_BY_SUFFIX
from runtime.encoders.headers import normalize_header
from runtime.encoders.preprocessor import Preprocessor
from runtime.modelfile.model import ModelFile

_TYPICAL_COMPRESSION_RATIO = 3  # the size of a CSV file over that of its rows in Parquet
_BYTES_PER_CELL = 1.5  # compressed
_NUMBA_LOAD_SECONDS = 0.5  # of CPU time on two cores, one of which is idle meanwhile
# The CPU time that the NumPy backend takes beyond the compiled one.
_SECONDS_PER_HIDDEN_UNIT = 2.4e-9  # in each row
_SECONDS_PER_BIN = 5e-9  # in each row
_SECONDS_PER_SPARSE_BYTE = 50e-9  # of compressed text, tokens or sparse arrays


def _estimate_compressed_bytes(path: Path, preprocessor: Preprocessor | None) -> float:
    """Return the compressed size of what a model reads: of Parquet, `preprocessor`'s columns.

    The result is 0 if `path` is a dataset's name, or is missing.
    """
    if os.path.isdir(path):
        file_paths = filter(os.path.isfile, path.rglob("*"))
        return sum(_estimate_compressed_bytes(file_path, None) for file_path in file_paths)
    if not os.path.isfile(path):
        return 0
    with suppress(pa.ArrowException, OSError):  # `read_chunks` reports the error
        if preprocessor and parquet.is_parquet(path):
            return parquet.count_bytes(path, set(map(normalize_header, preprocessor.column_names)))
    is_compressed = path.suffix.lower() in (*CODEC_BY_SUFFIX, ".npz", ".parquet")
    return path.stat().st_size / (1 if is_compressed else _TYPICAL_COMPRESSION_RATIO)


def select_backend(model: ModelFile, input_path: Path) -> Literal["auto", "numpy"]:
    """Return the `backend` of a `Predictor` that scores `input_path` in the least total time."""
    if model.history:  # which loads Numba in any case
        return "auto"
    preprocessor = model.preprocessor
    if preprocessor:
        column_count = max(len(preprocessor.column_names), 1)
        is_sparse = any(encoder.kind in ("text", "tokens") for encoder in preprocessor.encoders)
    else:
        column_count = model.widths[0]
        is_sparse = input_path.suffix.lower() == ".npz"
    row_seconds = (
        _SECONDS_PER_HIDDEN_UNIT * sum(model.widths[1:-1]) + _SECONDS_PER_BIN * model.bin_count
    )
    byte_seconds = row_seconds / (_BYTES_PER_CELL * column_count)
    byte_seconds += _SECONDS_PER_SPARSE_BYTE * is_sparse
    saved_seconds = byte_seconds * _estimate_compressed_bytes(input_path, preprocessor)
    return "auto" if saved_seconds > _NUMBA_LOAD_SECONDS else "numpy"
