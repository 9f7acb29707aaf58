"""Recognize the rows that a model was trained on, so that `evaluate` can exclude them.

The model file stores a Bloom filter (Bloom, 1970) of one key per row, at two bytes per row. It
holds no id and no value: it can only tell that a row, given in full, was probably in training.

A key is the digest of the row's features. If the dataset has duplicate feature rows, the key also
covers the row's id. Without ids, a duplicate's key covers its label, its link columns and its
occurrence number instead. Rows that differ only in that number are interchangeable, so the row
order changes no metric.

A model with a dated history has no filter: it has seen the rows up to its newest label. Any
other model also stores a key for each row whose label an update added: see `row_keys`.
"""

import logging
from functools import partial
from typing import Any

import numpy as np

from cmlp_dgl.data.dataset import Dataset
from cmlp_dgl.data.duplicates import compute_dataset_digests
from cmlp_dgl.data.splits import TRAIN, VAL
from cmlp_dgl.data.tables import arrow_columns
from cmlp_dgl.data.tables.id_columns import normalize_integer_ids
from cmlp_dgl.support.hashing import compute_checksums
from runtime import InputError
from runtime.encoders.cells import convert_to_list
from runtime.errors import Argument
from runtime.links.resolver import LinkResolver, ResolvedLinks
from runtime.modelfile.links import LinkModel
from runtime.modelfile.model import ModelFile
from runtime.state import row_keys
from runtime.state.row_keys import (
    UPDATED_IDS_TENSOR,
    UPDATED_ROWS_TENSOR,
    compute_row_digests,
    mix_bits,
)

from .batch_prediction import PredictedChunk
from .link_inputs import DatasetLinks

log = logging.getLogger(__name__)

_FILTER_TENSOR = "seen.filter"  # the packed bits
_KEYED_BY_ID_TENSOR = "seen.by_id"  # [1] if the keys cover ids, else [0]
# Only with duplicate rows: [the number of keys, the probability that a new row has one of them].
_REPEAT_STATISTICS_TENSOR = "seen.repeats"

# A row's status. The values salt the filter's hashes, so they are part of the file format.
NOT_IN_TRAINING = 0
IN_GRAPH = 1  # training saw the row's features, but not its label
LABEL_USED = 2  # a training or validation node

_BITS_PER_ROW = 16
_HASH_COUNT = 8  # bits set per key
_MIN_FILTER_BYTES = 1024
_FALSE_POSITIVE_RATE = 2 * 6e-4  # per key, which is looked up under two statuses
# Above this fraction of duplicate rows, features alone do not identify a row.
_MAX_IGNORED_DUPLICATE_RATE = 0.002


def build_filter(
    dataset: Dataset, labels: np.ndarray, class_count: int, links: LinkModel | None = None
) -> dict[str, np.ndarray]:
    """Build the filter of the rows that training saw, and return it as model file tensors.

    Args:
        dataset: The training data.
        labels: Each node's label, as `LabelEncoder.encode_node_labels` returns them.
        class_count: The number of the model's classes.
        links: The model's links, if it has any.
    """
    if dataset.history and dataset.timestamps is not None:
        return {}
    split = dataset.split
    seen_mask = ~split.new_node_mask | (split.assignments == VAL)
    keys = compute_dataset_digests(
        dataset, partial(row_keys.compute_feature_keys, dataset.preprocessor)
    )
    occurrence_counts = _count_occurrences(keys)
    has_duplicates = np.mean(1 - 1 / occurrence_counts) > _MAX_IGNORED_DUPLICATE_RATE
    is_keyed_by_id = has_duplicates and dataset.ids is not None
    tensors = {_KEYED_BY_ID_TENSOR: np.array([is_keyed_by_id], np.uint8)}
    if has_duplicates:
        if is_keyed_by_id:
            keys = _hash_with_ids(keys, dataset.ids)
            # A new row can collide if ids restart in each file, which those of a database do not.
            collision_rate = 0.0 if dataset.history else np.mean(occurrence_counts - 1) / len(keys)
        else:
            extended_keys = _hash_with_labels(keys, labels, dataset.labels >= 0, class_count)
            if links:
                dataset_links = DatasetLinks(dataset, LinkResolver(links))
                resolved_links = dataset_links.resolve_links(np.arange(len(keys)))
                extended_keys = _hash_with_link_columns(extended_keys, links, resolved_links)
            numbered_keys = _hash_with_occurrence_numbers(extended_keys)
            keys = np.where(occurrence_counts > 1, numbered_keys, keys)
            # Leave-one-out estimate: would a row match the filter of all other rows?
            collides = (occurrence_counts == 2) | (_count_occurrences(extended_keys) > 1)
            collision_rate = np.mean(collides)
        tensors[_REPEAT_STATISTICS_TENSOR] = np.array([seen_mask.sum(), collision_rate], np.float64)
    statuses = np.where(np.isin(split.assignments, (TRAIN, VAL)), LABEL_USED, IN_GRAPH)
    byte_count = max(int(seen_mask.sum()) * _BITS_PER_ROW // 8, _MIN_FILTER_BYTES)
    bits = np.zeros(8 * byte_count, bool)
    for bit_indices in _compute_bit_indices(keys[seen_mask], statuses[seen_mask], len(bits)):
        bits[bit_indices] = True
    return tensors | {_FILTER_TENSOR: np.packbits(bits)}


def has_updated_labels(model: ModelFile) -> bool:
    """Return whether `model` stores the keys of rows whose labels an update added."""
    return not model.extra_tensors.keys().isdisjoint([UPDATED_IDS_TENSOR, UPDATED_ROWS_TENSOR])


class _UpdatedRowFilter:
    """Recognizes the rows whose labels an update added, by their ids or else by their content."""

    def __init__(self, model: ModelFile) -> None:
        self._model = model
        self._id_masks: list[np.ndarray] = []
        self._content_key_chunks: list[np.ndarray] = []
        self._lacks_ids = False

    def add_chunk(self, chunk: PredictedChunk) -> None:
        tensors = self._model.extra_tensors
        id_mask = np.zeros(len(chunk.probabilities), bool)
        if UPDATED_IDS_TENSOR in tensors:
            self._lacks_ids = chunk.ids.is_row_index
            if not self._lacks_ids:
                id_keys = row_keys.compute_id_keys(chunk.ids.values.to_pylist())
                id_mask = _mark_members(id_keys, tensors[UPDATED_IDS_TENSOR])
        self._id_masks.append(id_mask)
        if UPDATED_ROWS_TENSOR in tensors:
            link_columns = list(map(convert_to_list, chunk.link_columns))
            keys = row_keys.compute_content_keys(self._model, chunk.features, link_columns)
            self._content_key_chunks.append(keys)

    def mark_updated_rows(self) -> np.ndarray:
        """Return a mask of the added rows. Of equal rows, it marks as many as updates added."""
        if self._lacks_ids:
            raise InputError(
                "the rows have no id column, so those whose labels an update added cannot be "
                "excluded: add the id column of training",
                parameter="id",
            )
        mask = np.concatenate(self._id_masks)
        if self._content_key_chunks:
            stored_keys = self._model.extra_tensors[UPDATED_ROWS_TENSOR]
            mask |= _match_content_keys(np.concatenate(self._content_key_chunks), stored_keys)
        return mask


def _match_content_keys(keys: np.ndarray, stored_keys: np.ndarray) -> np.ndarray:
    """Return a mask of the `keys` in `stored_keys`, or of none if chance explains the matches."""
    matches = np.isin(
        _hash_with_occurrence_numbers(keys), _hash_with_occurrence_numbers(stored_keys)
    )
    # The probability that a new row matches. Duplicates in either set of rows estimate it, and a
    # batch that was added twice inflates the estimate from `stored_keys`.
    duplicate_count = np.count_nonzero(_count_occurrences(keys) > 1)
    collision_rate = min(
        float(np.mean(_count_occurrences(stored_keys) > 1)),
        (duplicate_count + 1) * len(stored_keys) / max(len(keys), 1) ** 2,
    )
    match_count = int(matches.sum())
    is_above_chance = (
        collision_rate <= _MAX_IGNORED_DUPLICATE_RATE
        or match_count >= len(stored_keys)
        or match_count > _compute_max_chance_count(len(keys), collision_rate, 0)
    )
    return matches if is_above_chance else np.zeros_like(matches)


class TrainingRowFilter:
    """Queries a model's filter: call `add_chunk` for each chunk, then `compute_statuses`."""

    def __init__(self, model: ModelFile) -> None:
        tensors = model.extra_tensors
        self._model = model
        self._is_keyed_by_id = bool(tensors.get(_KEYED_BY_ID_TENSOR, [0])[0])
        self._is_keyed_by_occurrence = (
            _REPEAT_STATISTICS_TENSOR in tensors and not self._is_keyed_by_id
        )
        self._lacks_ids = False
        self._updated_rows = _UpdatedRowFilter(model)
        self._trained_masks: list[np.ndarray] = []
        self._key_chunks: list[np.ndarray] = []
        self._extended_key_chunks: list[np.ndarray] = []

    def add_chunk(
        self, chunk: PredictedChunk, labels: np.ndarray, labeled_mask: np.ndarray
    ) -> None:
        """Compute the keys of `chunk`. `labels` and `labeled_mask` come from `LabelEncoder`."""
        model = self._model
        if chunk.timeline and _FILTER_TENSOR not in model.extra_tensors:
            self._trained_masks.append(chunk.timeline.is_trained)
            return
        self._updated_rows.add_chunk(chunk)
        digests = row_keys.compute_feature_keys(model.preprocessor, chunk.features)
        keys = _hash_with_ids(digests, chunk.ids.values) if self._is_keyed_by_id else digests
        self._key_chunks.append(keys)
        self._lacks_ids = self._is_keyed_by_id and chunk.ids.is_row_index
        if self._is_keyed_by_occurrence:
            extended_keys = _hash_with_labels(digests, labels, labeled_mask, len(model.classes))
            if model.links and chunk.links:
                extended_keys = _hash_with_link_columns(extended_keys, model.links, chunk.links)
            self._extended_key_chunks.append(extended_keys)

    def compute_statuses(self) -> np.ndarray:
        """Return NOT_IN_TRAINING, IN_GRAPH or LABEL_USED for each added row, shape (row_count,).

        All rows are NOT_IN_TRAINING if the model has no filter, or if chance explains the matches.
        """
        if self._trained_masks:
            return np.where(np.concatenate(self._trained_masks), LABEL_USED, NOT_IN_TRAINING)
        return np.where(self._updated_rows.mark_updated_rows(), LABEL_USED, self._query_filter())

    def _query_filter(self) -> np.ndarray:
        tensors = self._model.extra_tensors
        key_sets = [np.concatenate(self._key_chunks)]
        statuses = np.full(len(key_sets[0]), NOT_IN_TRAINING, np.int8)
        if _FILTER_TENSOR not in tensors:
            return statuses
        if self._is_keyed_by_occurrence:
            extended_keys = np.concatenate(self._extended_key_chunks)
            key_sets.append(_hash_with_occurrence_numbers(extended_keys))
        bits = np.unpackbits(tensors[_FILTER_TENSOR]).astype(bool)
        for status in (IN_GRAPH, LABEL_USED):
            for keys in key_sets:
                is_set = [
                    bits[indices] for indices in _compute_bit_indices(keys, status, len(bits))
                ]
                statuses[np.logical_and.reduce(is_set)] = status
        match_count = int(np.count_nonzero(statuses))
        if self._is_above_chance(match_count, len(statuses), len(key_sets)):
            return statuses
        if self._lacks_ids:
            log.warning(
                "The training data has duplicate rows, so training rows are recognized by id, and "
                "this file has no id column. All rows count as new; %s names the id column",
                Argument("id"),
            )
        return np.full_like(statuses, NOT_IN_TRAINING)

    def _is_above_chance(self, match_count: int, row_count: int, keys_per_row: int) -> bool:
        """Return True if false positives and coinciding rows cannot explain `match_count`."""
        key_count, collision_rate = self._model.extra_tensors.get(
            _REPEAT_STATISTICS_TENSOR, (np.inf, 0.0)
        )
        false_positive_rate = keys_per_row * _FALSE_POSITIVE_RATE
        max_chance_count = _compute_max_chance_count(row_count, collision_rate, false_positive_rate)
        # Even if most new rows collide, `key_count` matches indicate the whole training table.
        return bool(match_count > max_chance_count or match_count >= key_count)


def _compute_max_chance_count(
    row_count: int, collision_rate: float, false_positive_rate: float
) -> float:
    """Return how many of `row_count` new rows may match stored keys by chance."""
    chance_rate = false_positive_rate + max(collision_rate, _MAX_IGNORED_DUPLICATE_RATE)
    expected_count = chance_rate * row_count
    return float(
        min(
            expected_count + 4 * expected_count**0.5 + 1,  # four Poisson standard deviations
            (1 + collision_rate) / 2 * row_count,
        )
    )


def _mark_members(keys: np.ndarray, sorted_keys: np.ndarray) -> np.ndarray:
    return np.asarray(sorted_keys.searchsorted(keys) < sorted_keys.searchsorted(keys, "right"))


def _hash_with_ids(digests: np.ndarray, ids: Any) -> np.ndarray:
    normalized_ids = normalize_integer_ids(arrow_columns.to_text(ids)).to_pylist()
    return mix_bits(digests ^ compute_checksums(normalized_ids))


def _hash_with_labels(
    digests: np.ndarray, labels: np.ndarray, labeled_mask: np.ndarray, class_count: int
) -> np.ndarray:
    """Mix each row's label into its digest. A class that the model lacks counts as no label."""
    if labels.ndim == 2:
        label_digests = compute_row_digests(labels[:, :class_count], rounded=False)
    elif labels.dtype.kind == "f":
        label_digests = compute_row_digests(np.nan_to_num(labels)[:, None], rounded=True)
    else:
        label_digests = mix_bits(np.maximum(labels + 1, 0).astype(np.uint64))
    return mix_bits(digests ^ (label_digests * labeled_mask))


def _hash_with_link_columns(
    digests: np.ndarray, links: LinkModel, resolved_links: ResolvedLinks
) -> np.ndarray:
    """Mix in the ids that come from the row's columns. Links from edge files are ignored."""
    row_indices, channel_indices, vector_indices = resolved_links.stack_known_links()
    is_column_channel = np.array(
        [links.spaces[channel.space_index].is_record_column for channel in links.channels]
    )
    column_link_mask = is_column_channel[channel_indices]
    link_digests = mix_bits(vector_indices[column_link_mask].astype(np.uint64) + 1)
    digests = digests.copy()
    np.add.at(digests, row_indices[column_link_mask], link_digests)
    return digests


def _hash_with_occurrence_numbers(digests: np.ndarray) -> np.ndarray:
    """Mix into each digest the number of earlier rows that have the same one."""
    order = digests.argsort(kind="stable")
    first_indices = digests[order].searchsorted(digests[order])
    occurrence_numbers = np.empty(len(digests), np.uint64)
    occurrence_numbers[order] = np.arange(len(digests)) - first_indices
    return mix_bits(digests ^ mix_bits(occurrence_numbers + np.uint64(1)))


def _count_occurrences(digests: np.ndarray) -> np.ndarray:
    """Return, for each row, the number of rows with the same digest, itself included."""
    _, inverse, counts = np.unique(digests, return_inverse=True, return_counts=True)
    return np.asarray(counts[inverse])


def _compute_bit_indices(
    keys: np.ndarray, status: np.ndarray | int, bit_count: int
) -> list[np.ndarray]:
    """Return one (row_count,) array of bit indices per hash function, salted with `status`."""
    first_salt = np.asarray(status, np.uint64) * np.uint64(_HASH_COUNT)
    salts = (first_salt + np.uint64(hash_index) for hash_index in range(_HASH_COUNT))
    return [(mix_bits(keys + salt) % np.uint64(bit_count)).astype(np.intp) for salt in salts]
