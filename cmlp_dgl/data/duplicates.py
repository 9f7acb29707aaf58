"""Find rows with identical features, and keep the copies of one row in one split.

A test row whose copy is a training row measures memorization. But low-cardinality rows also
collide by chance, as rows will at serving time: those are not copies, and are split independently.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from cmlp_dgl.support.hashing import compute_checksums
from runtime.state.row_keys import compute_row_digests

from .dataset import Dataset, Features, iter_row_chunks
from .splits import TEST, TRAIN, UNASSIGNED

log = logging.getLogger(__name__)

_MIN_DISTINCT_ROW_COUNT = 50  # fewer groups could leave a split empty
_MAX_COPY_COUNT = 64  # a row that is more frequent than this will also occur at serving time
_MIN_EXCESS_OVER_CHANCE = 100  # ratio of identical pairs to those of independent columns
_MIN_LABEL_AGREEMENT = 0.9  # between identical rows; 0 is chance, 1 is perfect
# Bounds on the sample from which the collision probability is estimated.
_MAX_SAMPLE_ROW_COUNT = 1000
_MAX_SAMPLE_VALUE_COUNT = 2_000_000


def compute_dataset_digests(dataset: Dataset, hash_rows: Callable[[Any], np.ndarray]) -> np.ndarray:
    """Return `hash_rows` of every node's features, computed a chunk at a time."""
    chunks = (dataset.features[row_slice] for row_slice in iter_row_chunks(dataset.features))
    return np.concatenate([*map(hash_rows, chunks)])


def _estimate_collision_probability(
    features: Features, row_indices: np.ndarray, ignored_features: tuple[slice, ...]
) -> float:
    """Return the probability that two of the rows are identical, if columns are independent."""
    values_per_row = features.size / features.shape[0] + 1  # a sparse matrix counts stored values
    sample_size = min(_MAX_SAMPLE_ROW_COUNT, int(_MAX_SAMPLE_VALUE_COUNT / values_per_row) + 1)
    sample_indices = np.sort(np.random.default_rng(0).permutation(row_indices)[:sample_size])
    sample = sp.coo_matrix(features[sample_indices].astype(np.float32))
    row_count, column_count = sample.shape
    keys = sample.col.astype(np.int64) << 32 | sample.data.view(np.uint32)  # (column, value)
    distinct_keys, counts = np.unique(keys, return_counts=True)
    zero_counts = row_count - np.bincount(sample.col, minlength=column_count)
    pair_counts = np.bincount(distinct_keys >> 32, counts**2, column_count) + zero_counts**2
    for feature_slice in ignored_features:
        pair_counts[feature_slice] = row_count**2
    return float(np.prod(pair_counts / row_count**2))


def _find_originals(dataset: Dataset, row_indices: np.ndarray) -> np.ndarray:
    """Return, for each of the labeled `row_indices`, the row that it is a copy of, or itself."""
    ignored_features = dataset.preprocessor.redundant_slices if dataset.preprocessor else ()
    hash_rows = partial(compute_row_digests, rounded=False, ignored_features=ignored_features)
    digests = compute_dataset_digests(dataset, hash_rows)[row_indices]
    _, first_indices, group_indices, group_sizes = np.unique(
        digests, return_index=True, return_inverse=True, return_counts=True
    )
    has_copies = (group_sizes > 1) & (group_sizes <= _MAX_COPY_COUNT)
    if not has_copies.any() or len(group_sizes) < _MIN_DISTINCT_ROW_COUNT:
        return row_indices
    pair_count = (group_sizes * (group_sizes - 1))[has_copies].sum()
    collision_probability = _estimate_collision_probability(
        dataset.features, row_indices, ignored_features
    )
    chance_pair_count = len(row_indices) ** 2 * collision_probability
    if pair_count < _MIN_EXCESS_OVER_CHANCE * chance_pair_count:
        return row_indices
    if dataset.ids is not None:  # the choice of original must not depend on the row order
        order = compute_checksums(dataset.ids.take(row_indices).to_pylist()).argsort(kind="stable")
        first_indices = order[np.unique(group_indices[order], return_index=True)[1]]
    originals = np.where(
        has_copies[group_indices], row_indices[first_indices[group_indices]], row_indices
    )
    is_copy = originals != row_indices
    labels = dataset.labels
    agreement = np.mean(labels[row_indices[is_copy]] == labels[originals[is_copy]])
    chance_agreement = np.square(np.bincount(labels[row_indices]) / len(row_indices)).sum()
    labels_agree = agreement - chance_agreement >= _MIN_LABEL_AGREEMENT * (1 - chance_agreement)
    return originals if labels_agree else row_indices


def _warn_of_leaked_copies(assignments: np.ndarray, originals: np.ndarray) -> None:
    is_leaked = np.isin(originals[assignments == TEST], originals[assignments == TRAIN])
    if leaked_count := is_leaked.sum():
        log.warning(
            f"{leaked_count:,} test rows of the predefined split are duplicates of training rows, "
            "so the test metrics will overestimate those on new rows. Remove the duplicates, or "
            "let cmlp generate the split"
        )


def group_copies(dataset: Dataset) -> Dataset:
    """Return `dataset` with every copy of a labeled row in its original's split.

    A copy of a test row becomes unassigned. A predefined or temporal split is left unchanged.
    """
    split = dataset.split
    if dataset.timestamps is not None:
        return dataset
    row_indices = np.flatnonzero(split.assignments != UNASSIGNED)
    originals = _find_originals(dataset, row_indices)
    if split.is_predefined:
        _warn_of_leaked_copies(split.assignments[row_indices], originals)
        return dataset
    is_copy = originals != row_indices
    if not (copy_count := np.count_nonzero(is_copy)):
        return dataset
    log.info(
        f"{copy_count:,} labeled rows are duplicates: they have the same features as another row. "
        "Each is assigned to that row's split, and a test row is scored once"
    )
    assignments = split.assignments.copy()
    new_node_mask = split.new_node_mask.copy()
    # If a class's only training rows are copies, their originals move to the training split.
    labels = dataset.labels[row_indices]
    trained_labels = labels[assignments[originals] == TRAIN]
    promoted_rows = originals[
        (assignments[row_indices] == TRAIN) & ~np.isin(labels, trained_labels)
    ]
    assignments[promoted_rows] = TRAIN
    new_node_mask[promoted_rows] = False
    assignments[row_indices] = assignments[originals]
    new_node_mask[row_indices] = new_node_mask[originals]
    # Scoring each copy would narrow the confidence intervals without adding evidence.
    assignments[row_indices[is_copy & (assignments[row_indices] == TEST)]] = UNASSIGNED
    split = replace(split, assignments=assignments, new_node_mask=new_node_mask)
    return replace(dataset, split=split)
