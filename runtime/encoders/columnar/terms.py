"""Vectorized encoding of the Arrow columns that yield sparse features: categories, tokens, text."""

from array import array
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow.compute as pc

from ...errors import RowError
from ...sparse import SparseRows
from ..category import CategoryEncoder
from ..parse_cache import ParseCache
from ..preprocessor import Preprocessor
from .arrays import Parser, is_text, is_text_dictionary, parse_distinct_cells

_CACHE_CAPACITY = 2**18  # strings for one column, about 50 MB: a file has many distinct words
_BLOCK_KEY_COUNT = 2**16  # terms that `merge_terms` sorts at a time, within the CPU cache
# For each preprocessor, its caches by (encoder_index, parses_items).
_parse_caches: WeakKeyDictionary[Preprocessor, dict[tuple[int, bool], ParseCache[bytes]]] = (
    WeakKeyDictionary()
)

type TermMerger = Callable[..., tuple[np.ndarray, np.ndarray]]  # as `merge_terms`


class _ParsedColumn(NamedTuple):
    """A column as a CSR mapping from rows to distinct items, and each item's features.

    An item is a word, a list element or an entire cell.

    Attributes:
        packed_features: Each distinct item's feature indices as int32 bytes, which concatenate
            faster than lists of Python integers.
        item_indices: Indices into `packed_features`, in row order.
        row_offsets: Row r has the items `item_indices[row_offsets[r] : row_offsets[r + 1]]`.
    """

    packed_features: list[bytes]
    item_indices: np.ndarray
    row_offsets: np.ndarray


def _get_packed_parser(
    preprocessor: Preprocessor, encoder_index: int, column: Any, *, parses_items: bool
) -> Parser:
    """Return a cached parser of the cells or items in `column` that returns int32 bytes."""
    caches = _parse_caches.setdefault(preprocessor, {})
    cache_key = (encoder_index, parses_items)
    if cache_key not in caches:
        encoder: Any = preprocessor.encoders[encoder_index]
        build_parser = encoder.build_item_parser if parses_items else encoder.build_parser
        parser = build_parser(preprocessor.feature_offsets[encoder_index])
        caches[cache_key] = ParseCache(
            lambda cell: array("i", parser(cell)).tobytes(), _CACHE_CAPACITY
        )
    cache = caches[cache_key]
    is_hashable = is_text(column) or is_text_dictionary(column)
    return cache.__getitem__ if is_hashable else cache.parse


def _parse_column(preprocessor: Preprocessor, encoder_index: int, column: Any) -> _ParsedColumn:
    """Parse each distinct item of `column`, or each distinct cell if it cannot be split."""
    encoder: Any = preprocessor.encoders[encoder_index]
    if (item_lists := encoder.split_column(column)) is not None:
        item_counts = pc.list_value_length(item_lists).fill_null(0).to_numpy()
        items = item_lists.flatten()
        parser = _get_packed_parser(preprocessor, encoder_index, items, parses_items=True)
        try:
            packed_features, item_indices = parse_distinct_cells(encoder.name, items, parser)
        except RowError:
            pass  # its `row` is an item's index; parsing entire cells reports the correct row
        else:
            row_offsets = np.concatenate([[0], item_counts.cumsum()])
            return _ParsedColumn(packed_features, item_indices, row_offsets)
    parser = _get_packed_parser(preprocessor, encoder_index, column, parses_items=False)
    packed_features, item_indices = parse_distinct_cells(encoder.name, column, parser)
    return _ParsedColumn(packed_features, item_indices, np.arange(len(column) + 1))


def _build_one_hot(columns: list[_ParsedColumn], shape: tuple[int, int]) -> SparseRows:
    """Store one element per row and column. An unknown category stores 0 in the last feature."""
    row_count, feature_count = shape
    index_matrix = np.empty((row_count, len(columns)), np.int32)
    packed_unknown = np.int32(-1).tobytes()
    for i, column in enumerate(columns):
        buffer = b"".join([packed or packed_unknown for packed in column.packed_features])
        index_matrix[:, i] = np.frombuffer(buffer, np.int32).take(column.item_indices)
    indices = index_matrix.ravel()
    data = (indices >= 0).astype(np.float32)
    indices[indices < 0] = feature_count - 1
    indptr = np.arange(row_count + 1, dtype=np.int32) * len(columns)
    return SparseRows(data, indices, indptr, shape)


def merge_terms(
    row_offsets: np.ndarray,
    item_indices: np.ndarray,
    item_offsets: np.ndarray,
    feature_indices: np.ndarray,
    feature_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct features of each row's items, as CSR's (indices, indptr), in any order.

    Args:
        row_offsets: The range of `item_indices` for each column and row, int64 of shape
            (column_count, row_count + 1).
        item_indices: The items of every cell, int32.
        item_offsets: The range of `feature_indices` for each item, int64, item_count + 1 of them.
        feature_indices: The features of every item, int32.
        feature_count: The exclusive bound of `feature_indices`.
    """
    row_count = row_offsets.shape[1] - 1
    item_lengths = np.diff(item_offsets)
    key_count = int(item_lengths.take(item_indices).sum())
    block_size = max(_BLOCK_KEY_COUNT * row_count // max(key_count, 1), 1)
    index_blocks = []
    length_blocks = [np.zeros(1, np.int64)]
    for start in range(0, row_count, block_size):
        offsets = row_offsets[:, start : start + block_size + 1]
        items = np.concatenate([item_indices[first:stop] for first, stop in offsets[:, [0, -1]]])
        # A key is a row's start plus a feature index. Keys of 32 bits sort faster.
        row_starts = np.arange(offsets.shape[1]) * feature_count
        row_starts = row_starts.astype(np.promote_types(np.min_scalar_type(row_starts[-1]), "u4"))
        item_starts = np.tile(row_starts[:-1], len(offsets)).repeat(np.diff(offsets).ravel())
        lengths = item_lengths.take(items)
        positions = (item_offsets.take(items + 1) - lengths.cumsum()).repeat(lengths)
        positions += np.arange(len(positions))
        keys = item_starts.repeat(lengths) + feature_indices.take(positions).view(np.uint32)
        keys.sort()
        keys = np.append(keys[:1], keys[1:][keys[1:] != keys[:-1]])
        length_blocks.append(np.diff(keys.searchsorted(row_starts)))
        index_blocks.append(keys - row_starts[:-1].repeat(length_blocks[-1]))
    indptr = np.concatenate(length_blocks).cumsum(dtype=np.int32)
    return np.concatenate(index_blocks).astype(np.int32), indptr


def _build_multi_hot(
    columns: list[_ParsedColumn], shape: tuple[int, int], term_merger: TermMerger
) -> SparseRows:
    """Number the items of all `columns` consecutively, and merge each row's terms."""
    row_offsets = []
    item_indices = []
    packed_features: list[bytes] = []
    start = 0
    for column in columns:
        row_offsets.append(column.row_offsets + start)
        item_indices.append(np.add(column.item_indices, len(packed_features), dtype=np.int32))
        packed_features += column.packed_features
        start += len(column.item_indices)
    byte_offsets = np.fromiter(map(len, [b"", *packed_features]), np.int64).cumsum()
    feature_indices = np.frombuffer(b"".join(packed_features), np.int32)
    indices, indptr = term_merger(
        np.array(row_offsets, np.int64),
        np.concatenate(item_indices),
        byte_offsets // feature_indices.itemsize,
        feature_indices,
        shape[1],
    )
    return SparseRows(np.ones(len(indices), np.float32), indices, indptr, shape)


def build_sparse_features(
    preprocessor: Preprocessor, columns: dict[int, Any], row_count: int, term_merger: TermMerger
) -> SparseRows:
    """Return the 0/1 features of term encoders, shape (row_count, preprocessor.feature_count).

    Args:
        preprocessor: The fitted encoders.
        columns: A list, a decoded Arrow array or, for categories, a dictionary of strings, by its
            encoder's index in `preprocessor.encoders`.
        row_count: The length of each column.
        term_merger: An implementation of `merge_terms`.

    Raises:
        RowError: A cell is invalid.
    """
    parsed_columns = [_parse_column(preprocessor, i, column) for i, column in columns.items()]
    shape = (row_count, preprocessor.feature_count)
    if not row_count or all(isinstance(preprocessor.encoders[i], CategoryEncoder) for i in columns):
        return _build_one_hot(parsed_columns, shape)
    return _build_multi_hot(parsed_columns, shape, term_merger)
