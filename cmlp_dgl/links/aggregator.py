"""`NeighborAggregator`: the pooled vectors of each node's links, free of target leakage.

A graph node's label and features enter its neighbors' vectors, which a new node's never do. So a
graph node pools vectors from which its fold is hidden, by subtracting that fold's messages from
the sums. With timestamps, all later nodes are hidden too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from cmlp_dgl.training.relations import RelationChannel
from cmlp_dgl.training.training_data import TrainingData
from runtime.aggregation.columns import build_messages, create_layout
from runtime.aggregation.encoders import FeatureProjection, build_states
from runtime.links.pooling import compute_pooled_features
from runtime.modelfile.links import COUNT_FEATURE_COUNT, NODE_SPACE

from .node_features import fit_feature_projection, reduce_node_features
from .space_sums import SpaceSums

_FOLD_COUNT = 12  # hiding one fold of this many leaves the degrees near their true values
# With timestamps, each fold is a time slice that sees only earlier nodes. Nodes up to this quantile
# have too little history, and yield no examples.
_FIRST_TIME_SLICE_QUANTILE = 0.3
_HALF_LIFE_FRACTION = 0.1  # of the training labels: this many later labels halve a recency weight
_MAX_LABEL_CODE_SIZE = 64  # a power of 4, so that sums of codes are exact


class LinkExamples(NamedTuple):
    """Nodes with their pooled links. Each field has a row per example, and a node may recur.

    Attributes:
        nodes: Node indices.
        has_edge_dropout: Whether the example keeps only a random subset of its links.
        has_channel_links: Whether it has a link in each channel, with a column per channel.
        link_counts: The link count over all spaces.
        pooled_features: Each channel's pooled observed columns and count features in turn.
        teacher_features: Each space's pooled teacher columns in turn, if they were requested.
    """

    nodes: np.ndarray
    has_edge_dropout: np.ndarray
    has_channel_links: np.ndarray
    link_counts: np.ndarray
    pooled_features: np.ndarray
    teacher_features: np.ndarray

    def drop_isolated(self) -> "LinkExamples":
        """Return the examples that have a link."""
        return LinkExamples(*(field[self.link_counts > 0] for field in self))


@dataclass(frozen=True)
class LinkInputSpec:
    """The pooled columns that a model reads: only labels and degrees unless `use_node_features`."""

    channel_count: int  # a prefix of `NeighborAggregator.channels`
    use_node_features: bool = True


class NeighborAggregator:
    """Sums the training graph's messages, and pools the columns of each node's links per channel.

    Args:
        training_data: The graph and its training labels.
        channels: The channels to pool. Channel i is the untyped channel of space i.
        seed: Seeds the folds and the edge dropout.
        teacher_probabilities: Those of the nodes without a training label, which only the teacher
            columns read. Shape (graph_node_count, class_count).
        component_count: The maximum number of reduced features.

    Attributes:
        projection: Reduces a node's features to `node_features`.
        half_life: As in `Aggregation`.
        layout: Defines `states`, which has a row for each node of the graph.
        space_sums: One for each space.
    """

    def __init__(
        self,
        training_data: TrainingData,
        channels: list[RelationChannel],
        seed: int,
        teacher_probabilities: np.ndarray | float = 0,
        component_count: int = 24,
    ) -> None:
        self.training_data = training_data
        self.channels = channels
        self._rng = np.random.default_rng(seed)
        self.projection: FeatureProjection = fit_feature_projection(training_data, component_count)
        self.node_features = reduce_node_features(training_data, self.projection)
        spaces = training_data.relations.spaces
        timestamps = training_data.timestamps
        self.half_life = None
        self._recency_weights = np.ones(len(self.node_features), np.float32)
        if timestamps is not None and any(space.name != NODE_SPACE for space in spaces):
            label_times = np.sort(timestamps[training_data.train_nodes])
            later_counts = len(label_times) - label_times.searchsorted(timestamps, "right")
            self.half_life = _HALF_LIFE_FRACTION * len(label_times)
            self._recency_weights[:] = 0.5 ** (later_counts / self.half_life)
        self.layout = create_layout(
            training_data.class_prior,
            _build_label_basis(training_data),
            training_data.task.is_multilabel,
            self.half_life is not None,
        )
        is_labeled = np.isin(training_data.graph_nodes, training_data.train_nodes)
        labels = training_data.get_one_hot_labels(training_data.graph_nodes)
        probabilities = np.where(is_labeled[:, None], labels, teacher_probabilities)
        self.states = build_states(is_labeled, probabilities, self.node_features)
        self._messages = build_messages(self.layout, self.states, self._recency_weights)
        self.space_sums = [
            SpaceSums.fit(training_data, space, self.layout, self._messages, self.states)
            for space in spaces
        ]

    def transform(
        self,
        nodes: np.ndarray,
        edge_dropout_nodes: Any = (),
        *,
        by_time: bool = True,
        with_teacher_features: bool = False,
        omitted_channels: Sequence[RelationChannel] = (),
    ) -> LinkExamples:
        """Pool the links of `nodes`, with each node's fold hidden from the graph.

        Args:
            nodes: Node indices. Held-out nodes are in no vector, so they see the whole graph.
            edge_dropout_nodes: Each gives one more example, with a random subset of its links.
            by_time: If the data has timestamps, use time slices as folds, and hide later nodes too.
                The earliest nodes then yield no examples.
            with_teacher_features: Also pool the teacher columns.
            omitted_channels: The examples lose the links of these, from every channel.

        Returns:
            The examples, ordered by fold and not as in `nodes`.
        """
        edge_dropout = np.repeat([False, True], [len(nodes), len(edge_dropout_nodes)])
        nodes = np.append(nodes, edge_dropout_nodes).astype(np.int64)
        adjacencies = [space_sums.space.adjacency[nodes] for space_sums in self.space_sums]
        for channel in omitted_channels:
            links = adjacencies[channel.space_index]
            adjacencies[channel.space_index] = links - links.multiply(channel.adjacency[nodes])
        chunks: list[LinkExamples] = []
        for fold_mask, hidden_mask in self._iter_fold_masks(by_time):
            in_fold = fold_mask[nodes]
            if chunks and not in_fold.any():  # the first chunk gives an empty result its shapes
                continue
            fold_links = [adjacency[in_fold] for adjacency in adjacencies]
            chunks.append(
                self._pool_links(
                    nodes[in_fold],
                    fold_links,
                    edge_dropout[in_fold],
                    hidden_mask,
                    with_teacher_features,
                )
            )
        return LinkExamples(*map(np.concatenate, zip(*chunks, strict=True)))

    def _iter_fold_masks(self, by_time: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield a mask of each fold's nodes, and one of the graph's nodes that are hidden from it.

        The held-out nodes form the first fold.
        """
        node_count = self.training_data.graph.node_count
        timestamps = self.training_data.timestamps
        is_new = np.arange(len(self.training_data.dataset_indices)) >= node_count
        yield is_new, is_new[:node_count]
        if by_time and timestamps is not None:
            quantiles = np.linspace(_FIRST_TIME_SLICE_QUANTILE, 1, _FOLD_COUNT + 1)
            masks = (
                ((timestamps > start) & (timestamps <= stop), timestamps > start)
                for start, stop in pairwise(np.quantile(timestamps, quantiles))
            )
        else:
            folds = self._rng.permutation(node_count) % _FOLD_COUNT
            masks = ((folds == fold, folds == fold) for fold in range(_FOLD_COUNT))
        for fold_mask, hidden_mask in masks:
            yield np.pad(fold_mask, (0, len(is_new) - node_count)), hidden_mask

    def _pool_links(
        self,
        nodes: np.ndarray,
        links_by_space: list[sp.csr_matrix],
        edge_dropout: np.ndarray,
        hidden_mask: np.ndarray,
        with_teacher_features: bool,
    ) -> LinkExamples:
        """Return the examples of `nodes`, in the graph without the nodes in `hidden_mask`."""
        features_by_channel = {}
        teacher_features = [np.zeros((len(nodes), 0), np.float32)]
        total_link_counts = np.zeros(len(nodes), np.int64)
        hidden_messages = self._messages[hidden_mask]
        newest_weight = self._recency_weights[~hidden_mask].max(initial=1e-6)
        for space_index, space_sums in enumerate(self.space_sums):
            scaler = space_sums.scaler
            links = links_by_space[space_index]
            targets = np.flatnonzero(np.bincount(links.indices))
            sums = space_sums.sums[targets]
            sums -= space_sums.incidence[targets][:, hidden_mask] @ hidden_messages
            sums[:, self.layout.recent_start : self.layout.probability_start] /= newest_weight
            # An entity exists only if a visible node links to it.
            exists = ~hidden_mask[targets] if scaler.columns.is_node_space else sums[:, 0] > 0
            targets = targets[exists]
            state = (sums[exists], space_sums.states[targets])
            links = _drop_random_links(links[:, targets], edge_dropout, self._rng)
            link_counts = np.diff(links.indptr)
            total_link_counts += link_counts
            if with_teacher_features:
                pooled = compute_pooled_features(
                    links @ scaler.compute_teacher(*state), link_counts
                )
                teacher_features.append(pooled[:, :-COUNT_FEATURE_COUNT])
            columns = scaler.compute_observed(*state)
            for channel_index, channel in enumerate(self.channels):
                if channel.space_index == space_index:
                    channel_links = links
                    if channel_index != space_index:
                        channel_links = channel.adjacency[nodes][:, targets].multiply(links).tocsr()
                    features_by_channel[channel_index] = compute_pooled_features(
                        channel_links @ columns, np.diff(channel_links.indptr)
                    )
        blocks = [features_by_channel[i] for i in range(len(self.channels))]
        return LinkExamples(
            nodes,
            edge_dropout,
            np.column_stack([block[:, -COUNT_FEATURE_COUNT] > 0 for block in blocks]),
            total_link_counts,
            np.hstack(blocks),
            np.hstack(teacher_features),
        )

    def get_column_indices(self, input_spec: LinkInputSpec) -> np.ndarray:
        """Return the columns of `LinkExamples.pooled_features` that `input_spec` selects."""
        feature_masks = [
            np.pad(
                self.space_sums[channel.space_index].scaler.columns.feature_mask,
                (0, COUNT_FEATURE_COUNT),
            )
            for channel in self.channels[: input_spec.channel_count]
        ]
        return np.flatnonzero(~np.concatenate(feature_masks) | input_spec.use_node_features)


def _build_label_basis(training_data: TrainingData) -> np.ndarray:
    """Return `MessageLayout.label_basis`, in which each class has a code of norm 1.

    The classes beyond `_MAX_LABEL_CODE_SIZE` get random codes. Of two exclusive classes, only one
    needs a column.
    """
    class_count = len(training_data.class_indices)
    size = min(class_count, _MAX_LABEL_CODE_SIZE)
    random_codes = np.random.default_rng(0).choice([-1, 1], (class_count - size, size)) / size**0.5
    first_column = int(training_data.target.is_binary(class_count))
    return np.vstack([np.eye(size), random_codes])[:, first_column:]


def _drop_random_links(
    links: sp.csr_matrix, row_mask: np.ndarray, rng: np.random.Generator
) -> sp.csr_matrix:
    """Thin the rows in `row_mask` in place, to a count that is log-uniform between 1 and all."""
    link_counts = np.diff(links.indptr)
    keep_probabilities = np.maximum(link_counts, 1.0) ** -(row_mask * rng.random(len(row_mask)))
    links.data *= rng.random(links.nnz) < keep_probabilities.repeat(link_counts)
    links.eliminate_zeros()
    return links
