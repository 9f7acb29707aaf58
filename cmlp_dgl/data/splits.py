"""Assign nodes to the train, validation and test splits, and choose the new nodes.

A new node is a validation or test node that is removed from the training graph with its edges,
for inductive evaluation.
"""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from cmlp_dgl.config import Config
from cmlp_dgl.support import hashing
from runtime import InputError
from runtime.state.row_keys import mix_bits

log = logging.getLogger(__name__)

UNASSIGNED, TRAIN, VAL, TEST = range(4)  # split ids
SPLIT_NAMES = ("none", "train", "val", "test")  # indexed by split id
DEFAULT_HOLDOUT = 0.2  # fraction of the validation and test nodes that are new
# From this many labeled nodes, validation and test default to 10% each instead of 20%. A split by
# id must not change as the data grows, so it ignores this threshold.
_LARGE_LABELED_COUNT = 50_000
# By default a small test split holds out more, up to this many nodes, which give a 95% confidence
# interval of +/-3 points. Some test nodes, and most labeled nodes, must stay in the graph.
_TARGET_NEW_TEST_COUNT = 1000
_MAX_NEW_FRACTION_OF_TEST = 0.75
_MAX_NEW_FRACTION_OF_LABELED = 1 / 6
_MIN_TEST_COUNT = 10  # fewer test nodes give no usable metric, so any of them may be reassigned


@dataclass(frozen=True)
class Split:
    """The split assignment of all nodes.

    Attributes:
        assignments: The int8 split id of each node, shape (node_count,).
        new_node_mask: True for nodes removed from the training graph, shape (node_count,).
        holdout_fraction: The `holdout` setting or its default. 0 means transductive.
        is_predefined: Whether the assignments came with the data.
    """

    assignments: np.ndarray
    new_node_mask: np.ndarray
    holdout_fraction: float
    is_predefined: bool = False

    def get_nodes(self, split_id: int, *, is_new: bool = False) -> np.ndarray:
        """Return the indices of a split's nodes: the new ones, or those in the training graph."""
        return np.flatnonzero((self.assignments == split_id) & (self.new_node_mask == is_new))


def make_split(
    name: str,
    labels: np.ndarray,
    predefined_assignments: np.ndarray | None,
    config: Config,
    ids: Any = None,
) -> Split:
    """Generate a split of the labeled nodes, or complete a predefined one.

    Args:
        name: The dataset's name or path, which prefixes error messages.
        labels: Class indices, shape (node_count,). -1 marks an unlabeled node.
        predefined_assignments: Each node's split id, if the data has a split. If it has no
            validation nodes, 20% of its training nodes are reassigned to validation.
        config: The `split_by`, `train_share`, `val_share`, `holdout` and `seed` settings.
        ids: Arrow string array of node ids. By default a node's id is its index.

    Raises:
        InputError: The fractions are invalid, or there are too few labels to train and validate.
    """
    holdout = DEFAULT_HOLDOUT if config.holdout is None else config.holdout
    is_stratified = config.split_by == "class"
    splitter = (
        StratifiedSplitter(labels, config) if is_stratified else _HashSplitter(labels, config, ids)
    )
    if predefined_assignments is None:
        labeled_nodes = np.flatnonzero(labels >= 0)
        assignments = np.zeros(len(labels), np.int8)
        fractions = resolve_fractions(len(labeled_nodes) if is_stratified else 0, config)
        splitter.assign_nodes(assignments, labeled_nodes, fractions, TEST)
    else:
        assignments = np.where(labels >= 0, predefined_assignments, UNASSIGNED).astype(np.int8)
        if unlabeled_count := np.count_nonzero(assignments != predefined_assignments):
            log.info(
                "%d nodes of the split have no label, so they are used only as unlabeled nodes of "
                "the graph",
                unlabeled_count,
            )
        if not (assignments == VAL).any():
            log.info("The split has no validation nodes: using a fifth of the training nodes")
            train_nodes = np.flatnonzero(assignments == TRAIN)
            splitter.assign_nodes(assignments, train_nodes, (0.8, 0.2), TRAIN)
    test_holdout = _compute_test_holdout(assignments) if config.holdout is None else holdout
    new_node_mask = splitter.select_new_nodes(assignments, {VAL: holdout, TEST: test_holdout})
    split = Split(assignments, new_node_mask, holdout, predefined_assignments is not None)
    check_split(name, labels, split, config)
    return split


def _compute_test_holdout(assignments: np.ndarray) -> float:
    """Return the default fraction of the test nodes to hold out as new nodes."""
    labeled_count = int(np.count_nonzero(assignments))
    new_count = min(_TARGET_NEW_TEST_COUNT, _MAX_NEW_FRACTION_OF_LABELED * labeled_count)
    fraction = new_count / max(int(np.count_nonzero(assignments == TEST)), 1)
    return float(np.clip(fraction, DEFAULT_HOLDOUT, _MAX_NEW_FRACTION_OF_TEST))


def _assign_by_position(
    assignments: np.ndarray,
    nodes: np.ndarray,
    positions: np.ndarray,
    labels: np.ndarray,
    fractions: tuple[float, float],
    remainder_id: int,
) -> None:
    """Set `assignments[nodes]` by thresholding their `positions`, which lie in [0, 1).

    `fractions` are the train and validation fractions; the other nodes get `remainder_id`.
    A class without a training or a validation node then has one reassigned. Few come from the test
    split: serving data has rare and unknown classes too, and test metrics without them are biased
    upward.
    """
    train_fraction, val_fraction = fractions
    assignments[nodes] = np.select(
        [positions < train_fraction, positions < train_fraction + val_fraction],
        [TRAIN, VAL],
        remainder_id,
    )
    test_count = int(np.count_nonzero(assignments == TEST))
    # This many moves raise the test accuracy by at most about half of its standard error.
    move_budget = test_count if test_count < _MIN_TEST_COUNT else max(int(test_count**0.5 / 4), 2)
    nodes_by_class = _group_by_class(nodes[positions.argsort()], labels)
    for split_id, first_index in ((TRAIN, 0), (VAL, 1)):
        for class_nodes in nodes_by_class:
            if split_id in assignments[class_nodes] or len(class_nodes) <= first_index:
                continue
            candidates = class_nodes[first_index:]
            non_test_nodes = candidates[assignments[candidates] != TEST]
            if len(non_test_nodes):
                assignments[non_test_nodes[0 if split_id == TRAIN else -1]] = split_id
            elif move_budget:
                assignments[candidates[0]] = split_id
                move_budget -= 1


def _group_by_class(nodes: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """Return one array of `nodes` for each class, preserving their order."""
    nodes = nodes[labels[nodes].argsort(kind="stable")]
    return np.split(nodes, np.flatnonzero(np.diff(labels[nodes])) + 1) if len(nodes) else []


class StratifiedSplitter:
    """Splits each class in the same proportions. Classes too small for that are split randomly."""

    def __init__(self, labels: np.ndarray, config: Config) -> None:
        self._labels = labels
        self._rng = np.random.default_rng([config.seed, 0])

    def assign_nodes(
        self,
        assignments: np.ndarray,
        nodes: np.ndarray,
        fractions: tuple[float, float],
        remainder_id: int,
    ) -> None:
        """Set `assignments[nodes]` to TRAIN and VAL in `fractions`, and else to `remainder_id`."""
        train_fraction, val_fraction = fractions
        small_classes = []
        for class_nodes in _group_by_class(self._rng.permutation(nodes), self._labels):
            node_count = len(class_nodes)
            if remainder_id == TEST and node_count * min(fractions) < 1:
                small_classes.append(class_nodes)
                continue
            val_count = max(round(val_fraction * node_count), 1)
            train_count = max(min(round(train_fraction * node_count), node_count - val_count), 1)
            assignments[class_nodes] = remainder_id
            assignments[class_nodes[:train_count]] = TRAIN
            assignments[class_nodes[train_count : train_count + val_count]] = VAL
        if small_classes:
            small_class_nodes = np.concatenate(small_classes)
            positions = self._rng.random(len(small_class_nodes))
            _assign_by_position(
                assignments, small_class_nodes, positions, self._labels, fractions, remainder_id
            )

    def select_new_nodes(
        self, assignments: np.ndarray, fraction_by_split_id: dict[int, float]
    ) -> np.ndarray:
        """Return a mask of a random fraction of each split's nodes."""
        new_node_mask = np.zeros(len(assignments), bool)
        for split_id, fraction in fraction_by_split_id.items():
            nodes = np.flatnonzero(assignments == split_id)
            new_node_mask[self._rng.permutation(nodes)[: int(fraction * len(nodes))]] = True
        return new_node_mask


class _HashSplitter:
    """Splits by a seeded hash of the node id, so that a node keeps its split as the data grows.

    The exception is the few nodes that are reassigned because their class would lack a split.
    """

    def __init__(self, labels: np.ndarray, config: Config, ids: Any) -> None:
        id_texts = map(str, range(len(labels))) if ids is None else ids.to_pylist()
        checksums = hashing.compute_checksums(id_texts)
        split_key, holdout_key = np.random.SeedSequence(config.seed).generate_state(2, np.uint64)
        self._labels = labels
        self._split_hashes = mix_bits(checksums ^ split_key) / 2.0**64  # in [0, 1)
        self._holdout_hashes = mix_bits(checksums ^ holdout_key) / 2.0**64

    def assign_nodes(
        self,
        assignments: np.ndarray,
        nodes: np.ndarray,
        fractions: tuple[float, float],
        remainder_id: int,
    ) -> None:
        """Set `assignments[nodes]` to TRAIN and VAL in `fractions`, and else to `remainder_id`."""
        positions = self._split_hashes[nodes]
        _assign_by_position(assignments, nodes, positions, self._labels, fractions, remainder_id)

    def select_new_nodes(
        self, assignments: np.ndarray, fraction_by_split_id: dict[int, float]
    ) -> np.ndarray:
        """Return a mask of the nodes whose holdout hash is below their split's fraction."""
        new_node_mask = np.zeros(len(assignments), bool)
        for split_id, fraction in fraction_by_split_id.items():
            new_node_mask |= (assignments == split_id) & (self._holdout_hashes < fraction)
        # The teachers need a validation node of each class in the training graph.
        val_nodes = np.flatnonzero(assignments == VAL)
        val_nodes = val_nodes[self._holdout_hashes[val_nodes].argsort()]
        for class_nodes in _group_by_class(val_nodes, self._labels):
            new_node_mask[class_nodes[-1]] = False
        return new_node_mask


def resolve_fractions(labeled_count: int, config: Config) -> tuple[float, float]:
    """Return the train and validation fractions of the labeled nodes, with defaults applied."""
    default_fraction = 0.1 if labeled_count >= _LARGE_LABELED_COUNT else 0.2
    train_fraction = config.train_share or (
        1 - default_fraction - (config.val_share or default_fraction)
    )
    val_fraction = config.val_share or min(train_fraction, (1 - train_fraction) / 2)
    if train_fraction <= 0 or train_fraction + val_fraction > 1:
        raise InputError(
            "expected train_share > 0 and train_share + val_share <= 1, got "
            f"train_share={round(train_fraction, 9):g} and val_share={val_fraction:g}",
            parameter="val_share",
            value=config.val_share,
        )
    return train_fraction, val_fraction


def check_split(name: str, labels: np.ndarray, split: Split, config: Config) -> None:
    """Require two training classes, and an in-graph validation node of a training class."""
    train_labels = labels[split.assignments == TRAIN]
    if (class_count := len(np.unique(train_labels))) < 2 and not config.is_regression:
        raise InputError(
            f"{name}: the training nodes must have two classes or more, got {class_count}"
        )
    if not np.isin(labels[split.get_nodes(VAL)], train_labels).any():
        raise InputError(
            f"{name}: too few labels for a validation split ({np.sum(labels >= 0)} labeled "
            "nodes). Label at least two nodes of a class"
        )
