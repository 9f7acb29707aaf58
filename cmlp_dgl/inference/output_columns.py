"""The columns that hold a prediction in an output table, for each kind of head."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from runtime import InputError
from runtime.errors import Argument
from runtime.modelfile.head import Head
from runtime.modelfile.model import Label
from runtime.modelfile.regression_head import RegressionHead

type Columns = dict[str, pa.Array]


@dataclass(frozen=True)
class ClassColumns:
    """Builds label and probability, which hold lists for a multi-label head.

    They are followed by label_N and probability_N for N from 2 to `top_k`, and by p_CLASS for each
    class if `include_probabilities`.
    """

    classes: list[Label]
    head: Head
    top_k: int = 1
    include_probabilities: bool = False

    def build(
        self, probabilities: np.ndarray, interval_masses: np.ndarray | None = None
    ) -> Columns:
        """Return the columns of `probabilities`, shape (row_count, class_count)."""
        columns = self._build_label_columns(probabilities, self.head.decide(probabilities))
        if self.top_k > 1:
            scores = self.head.compute_decision_scores(probabilities)
            for rank, labels in enumerate((-scores).argsort(1, kind="stable").T[1 : self.top_k], 2):
                rank_columns = self._build_label_columns(probabilities, labels)
                columns |= {f"{name}_{rank}": column for name, column in rank_columns.items()}
        if self.include_probabilities:
            for class_index, label in enumerate(self.classes):
                columns[f"p_{label}"] = pa.array(probabilities[:, class_index])
        return columns

    def build_with_labels(
        self, probabilities: np.ndarray, labeled_mask: np.ndarray, labels: np.ndarray
    ) -> Columns:
        """Return label and probability. Rows in `labeled_mask` get `labels`, with probability 1."""
        predicted_labels = self.head.decide(probabilities)
        predicted_labels[labeled_mask] = labels
        probabilities = np.where(labeled_mask[:, None], 1, probabilities)
        return self._build_label_columns(probabilities, predicted_labels)

    def _build_label_columns(self, probabilities: np.ndarray, labels: np.ndarray) -> Columns:
        """Return label and probability. `labels` are class indices, or a multi-label mask."""
        classes = pa.array(self.classes)
        if labels.ndim == 1:
            label_probabilities = probabilities[np.arange(len(labels)), labels]
            return {"label": classes.take(labels), "probability": pa.array(label_probabilities)}
        offsets = np.append(0, labels.sum(1).cumsum()).astype(np.int32)
        return {
            "label": pa.ListArray.from_arrays(offsets, classes.take(labels.nonzero()[1])),
            "probability": pa.ListArray.from_arrays(offsets, pa.array(probabilities[labels])),
        }


@dataclass(frozen=True)
class RegressionColumns:
    """Builds prediction, lower_bound and upper_bound. The methods are those of `ClassColumns`."""

    head: RegressionHead

    def build(
        self, probabilities: np.ndarray, interval_masses: np.ndarray | None = None
    ) -> Columns:
        predictions = self.head.compute_interval(probabilities, interval_masses)
        return {name: pa.array(numbers) for name, numbers in predictions._asdict().items()}

    def build_with_labels(
        self, probabilities: np.ndarray, labeled_mask: np.ndarray, labels: np.ndarray
    ) -> Columns:
        predictions = self.head.compute_interval(probabilities)
        for numbers in predictions:
            numbers[labeled_mask] = labels
        return {name: pa.array(numbers) for name, numbers in predictions._asdict().items()}


def create_output_columns(
    classes: list[Label],
    head: Head,
    *,
    top_k: int = 1,
    include_probabilities: bool = False,
) -> ClassColumns | RegressionColumns:
    """Return the builder for `head`. Raise InputError for an option that does not apply to it."""
    if isinstance(head, RegressionHead):
        reason = "a regression, which predicts a number and its interval"
        reject_option("top_k", top_k > 1 and top_k, reason)
        reject_option("probabilities", include_probabilities, reason)
        return RegressionColumns(head)
    if head.is_multilabel:
        reason = "a multi-label model, which predicts a list of labels per row: use "
        reject_option("top_k", top_k > 1 and top_k, reason, Argument("probabilities", True))
    return ClassColumns(classes, head, top_k, include_probabilities)


def reject_option(name: str, value: Any, *reason: str | Argument) -> None:
    """Raise InputError if `value` is set."""
    if value:
        raise InputError(
            Argument(name, value), " does not apply to ", *reason, parameter=name, value=value
        )
