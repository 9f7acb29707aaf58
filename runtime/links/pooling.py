"""Pool the vectors of a row's links into the link network's inputs."""

from typing import NamedTuple

import numpy as np

from ..modelfile.links import COUNT_FEATURE_COUNT, LinkModel


class PooledLinks(NamedTuple):
    """What the link network reads of each row's links.

    Attributes:
        features: Each channel's result of `compute_pooled_features`, concatenated. Shape
            (row_count, channel_count * (vector_size + COUNT_FEATURE_COUNT)).
        channel_counts: The links in each channel, shape (row_count, channel_count).
        link_counts: The links in all id spaces, shape (row_count,).
        gates: The row of the tensor "gates" for those links, shape (row_count, 3).
    """

    features: np.ndarray
    channel_counts: np.ndarray
    link_counts: np.ndarray
    gates: np.ndarray


def _sort_unique(keys: np.ndarray) -> np.ndarray:
    """Return `np.unique(keys)` by sorting, which is several times faster than its hash table."""
    keys = np.sort(keys)
    return keys[mark_first(keys)]


def mark_first(sorted_keys: np.ndarray) -> np.ndarray:
    """Return a mask of each value's first occurrence."""
    is_first = np.empty(len(sorted_keys), bool)
    is_first[:1] = True
    np.not_equal(sorted_keys[1:], sorted_keys[:-1], out=is_first[1:])
    return is_first


def compute_pooled_features(vector_sums: np.ndarray, link_counts: np.ndarray) -> np.ndarray:
    """Return the link network's inputs for a channel, in both training and inference.

    For n links they are [vector_sum / (n + 1), min(n, 1), log(1 + n)]. Dividing by n + 1 shrinks
    the mean, so that a single link weighs less than many that agree.

    Args:
        vector_sums: Sums of centered vectors, shape (..., vector_size).
        link_counts: The number of vectors in each sum, shape (...).

    Returns:
        A float32 array of shape (..., vector_size + COUNT_FEATURE_COUNT).
    """
    counts = link_counts[..., None].astype(np.float32)
    features = (vector_sums / (counts + 1), np.minimum(counts, 1), np.log1p(counts))
    return np.concatenate(features, axis=-1, dtype=np.float32)


def get_bucket_indices(link_counts: np.ndarray, bucket_count: int) -> np.ndarray:
    """Return each row's index in a gate set: 0 for up to 1 link, 1 for 2 to 3, 2 for 4 to 7, ...

    The index is at most `bucket_count` - 1.
    """
    return np.minimum(np.frexp(np.maximum(link_counts, 1))[1], bucket_count) - 1


def pool_links(
    model: LinkModel, vectors: np.ndarray, links: np.ndarray, row_count: int
) -> PooledLinks:
    """Pool the linked vectors by row and channel. A duplicate link counts once.

    Args:
        model: Defines the channels and the gates.
        vectors: The int8 vectors, shape (vector_count, vector_size).
        links: Row indices, channel indices and vector indices, shape (3, link_count).
        row_count: The number of rows to return.
    """
    channel_count = len(model.channels)
    vector_count, vector_size = vectors.shape
    # A slot is one (row, channel) pair. The unique keys are sorted by slot.
    link_keys = _sort_unique((links[0] * channel_count + links[1]) * vector_count + links[2])
    slots, vector_indices = np.divmod(link_keys, max(vector_count, 1))
    slot_counts = np.bincount(slots, minlength=row_count * channel_count)
    vector_sums = np.zeros((len(slot_counts), vector_size), np.float32)
    if len(occupied_slots := np.flatnonzero(slot_counts)):
        starts = slots.searchsorted(occupied_slots)
        linked_vectors = vectors.take(vector_indices, 0)
        vector_sums[occupied_slots] = np.add.reduceat(linked_vectors, starts, dtype=np.int32)
    features = compute_pooled_features(vector_sums, slot_counts)
    features = features.reshape(row_count, channel_count * (vector_size + COUNT_FEATURE_COUNT))
    channel_counts = slot_counts.reshape(row_count, channel_count)
    link_counts = channel_counts[:, model.space_channel_indices].sum(1)
    gates = model.gates_by_set
    set_indices = model.gate_sets.select_sets(channel_counts) if model.gate_sets else 0
    buckets = get_bucket_indices(link_counts, gates.shape[1])
    return PooledLinks(features, channel_counts, link_counts, gates[set_indices, buckets])
