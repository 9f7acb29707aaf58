"""Split rows by their timestamps, so that evaluation is on rows later than training."""

import logging
from typing import Any

import numpy as np

from cmlp_dgl.config import Config
from runtime import InputError
from runtime.errors import Argument

from .splits import (
    DEFAULT_HOLDOUT,
    TEST,
    TRAIN,
    UNASSIGNED,
    VAL,
    Split,
    StratifiedSplitter,
    check_split,
    make_split,
    resolve_fractions,
)

log = logging.getLogger(__name__)

_PRE_CUTOFF_VAL_FRACTION = 0.1  # of the labeled rows up to a temporal split's cutoff


def make_temporal_split(
    name: str, labels: np.ndarray, timestamps: np.ndarray, config: Config
) -> Split:
    """Split by time: the oldest rows train, later rows validate, and the newest test.

    Every row after the training cutoff is a new node, and no cutoff separates equal timestamps.
    A fraction of the rows up to the cutoff also validates, because the teachers need validation
    nodes in the training graph.

    Args:
        name: The dataset's name or path, which prefixes error messages.
        labels: Class indices, shape (node_count,). -1 marks an unlabeled node.
        timestamps: Shape (node_count,).
        config: The `train_share`, `val_share` and `seed` settings.

    Raises:
        InputError: `holdout` differs from its default, all labeled rows have the same timestamp,
            or there are too few labels to train and validate.
    """
    labeled_mask = labels >= 0
    labeled_timestamps = timestamps[labeled_mask]
    train_fraction, val_fraction = resolve_fractions(int(labeled_mask.sum()), config)
    train_cutoff, val_cutoff = np.quantile(
        labeled_timestamps, [train_fraction, min(train_fraction + val_fraction, 1)], method="lower"
    )
    if train_cutoff == labeled_timestamps.max() > labeled_timestamps.min():
        train_cutoff = labeled_timestamps[labeled_timestamps < train_cutoff].max()
    new_node_mask = timestamps > train_cutoff
    if not (new_node_mask & labeled_mask).any():
        raise InputError(
            f"{name}: every labeled row has the same time; a temporal split needs at least two "
            "distinct times",
            parameter="time",
        )
    assignments = np.where(
        labeled_mask, np.where(timestamps > val_cutoff, TEST, VAL), UNASSIGNED
    ).astype(np.int8)
    if not (assignments == TEST).any():  # too few distinct timestamps for three splits
        assignments[new_node_mask & labeled_mask] = TEST
    assignments[labeled_mask & ~new_node_mask] = TRAIN
    split = Split(assignments, new_node_mask, DEFAULT_HOLDOUT)
    return _finish_temporal_split(name, labels, split, config)


def make_dated_split(
    name: str,
    labels: np.ndarray,
    predefined_assignments: np.ndarray,
    timestamps: np.ndarray,
    config: Config,
    ids: Any = None,
) -> Split:
    """Complete a predefined split of rows that have `timestamps`, shape (node_count,).

    If no test row precedes a training row, the later rows are new nodes, as in
    `make_temporal_split`. Without validation rows, the newest fifth of the training rows then
    validates. Any other split is completed by `make_split`, which has the other arguments.
    """
    assignments = np.where(labels >= 0, predefined_assignments, UNASSIGNED).astype(np.int8)
    train_times = timestamps[assignments == TRAIN]
    last_times = timestamps[assignments == (TEST if TEST in assignments else VAL)]
    cutoff = train_times.max(initial=-np.inf)
    if not len(train_times) or last_times.min(initial=np.inf) < cutoff or np.ptp(timestamps) == 0:
        log.warning(
            "%s: the predefined split is not in time order, so its metrics may overestimate those "
            "on later rows",
            name,
        )
        return make_split(name, labels, predefined_assignments, config, ids)
    if VAL not in assignments:
        log.info("The split has no validation nodes: using the newest fifth of the training nodes")
        cutoff = np.quantile(train_times, 0.8, method="lower")
        assignments[(assignments == TRAIN) & (timestamps > cutoff)] = VAL
    new_node_mask = (timestamps > cutoff) | (assignments == TEST)
    if (timestamps[assignments == VAL] >= cutoff).all():
        new_node_mask |= assignments == VAL
    split = Split(assignments, new_node_mask, DEFAULT_HOLDOUT, is_predefined=True)
    return _finish_temporal_split(name, labels, split, config)


def _finish_temporal_split(name: str, labels: np.ndarray, split: Split, config: Config) -> Split:
    """Validate `split`. If no validation node is in the graph, first reassign training nodes."""
    if config.holdout not in (None, DEFAULT_HOLDOUT):
        raise InputError(
            Argument("time"),
            " holds out every row after the training cutoff, so it cannot be combined with ",
            Argument("holdout", config.holdout),
            parameter="holdout",
            value=config.holdout,
        )
    if config.split_by:  # not an error, because a run of format 1 always has this setting
        log.warning(
            "%s has no effect, because the split is by time. For that split, set %s",
            Argument("split_by", config.split_by),
            Argument("time", "none"),
        )
    if not len(split.get_nodes(VAL)):
        fractions = (1 - _PRE_CUTOFF_VAL_FRACTION, _PRE_CUTOFF_VAL_FRACTION)
        splitter = StratifiedSplitter(labels, config)
        splitter.assign_nodes(split.assignments, split.get_nodes(TRAIN), fractions, TRAIN)
    check_split(name, labels, split, config)
    return split
