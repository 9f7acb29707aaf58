"""Hash rows, so that `evaluate` can recognize those whose labels a model holds.

The results are stored in model files, so they are the same in every process and release.
"""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from hashlib import blake2b
from itertools import chain
from typing import Any

import numpy as np

from ..encoders import values
from ..encoders.preprocessor import Preprocessor
from ..links.id_cells import is_id_list, parse_cell_ids, split_id_list
from ..modelfile.model import ModelFile
from ..sparse import MixedRows

# The keys of the rows whose labels an update added: of their ids, and of rows without ids.
UPDATED_IDS_TENSOR = "seen.updated_ids"
UPDATED_ROWS_TENSOR = "seen.updated_rows"
_MIDNIGHT_PATTERN = re.compile(r"[ T]00:00:00(?![\d.])")  # a data frame adds it to a date
_STEPS_PER_DEVIATION = 1024  # quantization steps per standard deviation, in a rounded digest
_UINT64_MASK = 2**64 - 1
_MAX_PYTHON_VALUE_COUNT = 128  # a single row with more values is hashed faster by NumPy


def mix_bits(keys: Any) -> Any:
    """Hash a uint64 array or an integer with the SplitMix64 finalizer (Steele et al. 2014)."""
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys = (keys ^ (keys >> shift)) * multiplier & _UINT64_MASK
    return keys ^ (keys >> 31)


@lru_cache(maxsize=8)
def _get_multipliers(feature_count: int, ignored_features: tuple[slice, ...]) -> np.ndarray:
    multipliers = mix_bits(np.arange(1, feature_count + 1, dtype=np.uint64)) | np.uint64(1)
    for feature_slice in ignored_features:
        multipliers[feature_slice] = 0
    return multipliers


def _convert_to_integers(numbers: np.ndarray, rounded: bool) -> np.ndarray:
    """Return uint64 values: quantized if `rounded`, otherwise the float32 bit patterns."""
    float32_values = numbers.astype(np.float32) + np.float32(0)  # -0.0 becomes 0.0
    if rounded:
        return np.rint(float32_values * _STEPS_PER_DEVIATION).astype(np.int64).view(np.uint64)
    return float32_values.view("i").astype(np.int64).view(np.uint64)


def compute_row_digests(
    features: Any, *, rounded: bool, ignored_features: tuple[slice, ...] = ()
) -> np.ndarray:
    """Return a uint64 hash of each row of `features`, equal for dense and sparse layouts.

    Args:
        features: A NumPy array, CSR rows or `MixedRows`, shape (row_count, feature_count).
        rounded: Quantize the values first. Use it for a table's standardized numbers, whose last
            digits depend on the file format that they were read from.
        ignored_features: Those that do not affect the hash.
    """
    multipliers = _get_multipliers(features.shape[1], ignored_features)
    if rounded and _is_short_row(features):
        return np.array([_compute_record_digest(features, multipliers.data)], np.uint64)
    if isinstance(features, np.ndarray):
        return mix_bits(_convert_to_integers(features, rounded) @ multipliers)
    csr = features.to_sparse_rows() if isinstance(features, MixedRows) else features
    products = _convert_to_integers(csr.data, rounded) * multipliers[csr.indices]
    row_starts = np.concatenate([np.zeros(1, np.uint64), products.cumsum()])[csr.indptr]
    return mix_bits(row_starts[1:] - row_starts[:-1])


def _is_short_row(features: Any) -> bool:
    if features.shape[0] != 1:
        return False
    if type(features) is MixedRows:
        return features.nnz <= _MAX_PYTHON_VALUE_COUNT
    return type(features) is np.ndarray and features.size <= _MAX_PYTHON_VALUE_COUNT


def _compute_record_digest(row: np.ndarray | MixedRows, multipliers: memoryview) -> int:
    """Return the rounded digest of one short row, in Python, to avoid NumPy's call overhead."""
    dense_features = row.dense_features if isinstance(row, MixedRows) else row
    items: Iterable[tuple[int, float]] = enumerate(np.asarray(dense_features, "f").tolist()[0])
    if isinstance(row, MixedRows):
        sparse = row.sparse_features
        items = chain(items, zip(sparse.indices.tolist(), sparse.data.tolist(), strict=True))
    total = sum([round(x * _STEPS_PER_DEVIATION) * multipliers[i] for i, x in items if x])
    return int(mix_bits(total & _UINT64_MASK))


def compute_feature_keys(preprocessor: Preprocessor | None, features: Any) -> np.ndarray:
    """Return the digests of rows, without the features that can vary for the same record."""
    if preprocessor is None:
        return compute_row_digests(features, rounded=False)
    history_slice = slice(preprocessor.history_slice.start, preprocessor.correction_slice.stop)
    ignored_features = (history_slice, *preprocessor.redundant_slices)
    return compute_row_digests(features, rounded=True, ignored_features=ignored_features)


def compute_id_keys(ids: Iterable[Any]) -> np.ndarray:
    """Return a uint64 hash of each id, the same for 27, 27.0 and "27"."""
    return _hash_texts(map(_format_id, ids))


def compute_unpadded_id_keys(ids: Iterable[Any]) -> np.ndarray:
    """As `compute_id_keys`, but the same for "007" and 7, to which a data frame converts it."""
    texts = map(_format_id, ids)
    return _hash_texts((text.lstrip("0") or "0") if text.isdigit() else text for text in texts)


def compute_content_keys(
    model: ModelFile, features: Any, link_columns: Sequence[Sequence[Any]]
) -> np.ndarray:
    """Return a uint64 hash of each row's features and of its cells in `link_columns`."""
    keys = compute_feature_keys(model.preprocessor, features)
    if not link_columns:
        return keys
    rows = zip(*link_columns, strict=True)
    return keys ^ _hash_texts([values.ID_SEPARATOR.join(map(_format_link_cell, r)) for r in rows])


def _format_id(cell: Any) -> str:
    if type(cell) is str and cell.isalnum():  # fast path: nothing to normalize
        return cell
    return _MIDNIGHT_PATTERN.sub("", values.normalize_id(values.to_text(cell)))


def _format_link_cell(cell: Any) -> str:
    if type(cell) is str and cell.isalnum() and cell.lower() not in values.MISSING_MARKERS:
        return cell.lstrip("0")  # fast path
    ids = split_id_list(cell) if is_id_list(cell) else parse_cell_ids(cell)
    return "\0".join(sorted(_format_id(link_id).lstrip("0") for link_id in ids))


def _hash_texts(texts: Iterable[str]) -> np.ndarray:
    digests = [blake2b(text.encode(errors="replace"), digest_size=8).digest() for text in texts]
    return np.frombuffer(b"".join(digests), "<u8")
