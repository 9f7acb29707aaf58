"""The types that describe a baseline, before and after training."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass
class TrainedBaseline:
    """The validation score and the prediction functions of a trained baseline.

    Attributes:
        validation_score: Higher is better.
        compute_logits: Maps `include_new_nodes` to logits for every dataset row. If it is False,
            a GNN runs on the training graph, and held-out rows get 0. Other models ignore it.
        predict_node: Predicts one dataset row, to measure latency. A GNN first extracts the
            node's neighborhood.
        predicts_numbers: Whether `compute_logits` returns a regression's predictions instead.
    """

    validation_score: float
    compute_logits: Callable[[bool], Tensor]
    predict_node: Callable[[int], Any]
    predicts_numbers: bool = False


@dataclass(frozen=True, kw_only=True)
class Baseline:
    """One entry of the registry: how to train a method, and which hyperparameters to try.

    Attributes:
        train: Takes a `BaselineContext`, one point of the grid, and one `TrainedBaseline` for each
            of `teachers`.
        grid: The hyperparameters among which the validation nodes select.
        large_graph_grid: If not empty, it replaces `grid` on a large graph.
        teachers: The registry names of the baselines that it distills.
        needs_graph: Whether prediction reads the graph.
        trains_on_validation_labels: Whether it takes gradient steps on validation labels, which
            the other methods use only for selection.
        is_default: Whether `compare` runs it unless the methods are named.
        head_kinds: The kinds of target that it can learn.
    """

    train: Callable[..., TrainedBaseline]
    grid: Sequence[Any]
    large_graph_grid: Sequence[Any] = ()
    teachers: Sequence[str] = ()
    needs_graph: bool = False
    trains_on_validation_labels: bool = False
    is_default: bool = True
    head_kinds: Sequence[str] = ("softmax", "regression")


@dataclass(frozen=True, kw_only=True)
class NetworkHyperparameters:
    """One point of a neural baseline's grid."""

    width: int
    dropout: float
    weight_decay: float
    # The L2 norm of a bag-of-words row. On citation graphs, a row that sums to 1 has about 0.25.
    row_length: float = 1.0
    learning_rate: float = 0.01
    step_count: int = 200
    depth: int = 1  # hidden layers
    # Training stops once this fraction of `step_count` has passed without a better validation.
    early_stopping_fraction: float = 1.0
