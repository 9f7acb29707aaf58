"""`TargetSpec`: the operations on labels that depend on the kind of target."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from runtime.modelfile.model import Label

_EPSILON = 1e-6  # added to a probability before its logarithm
_MAX_LOGIT_RANGE = 100  # below a row's maximum; clipping there makes -inf finite


class TargetSpec(ABC):
    """What a model predicts for each row of a dataset.

    Every dataset has `labels`: one class index for each row, or -1, which stratifies the split. A
    spec holds whatever else the target needs. `values` are rows of the result of `get_values`.

    Attributes:
        name: The kind of target, for messages.
        head_kind: The `Head.kind` of a model of this target. It also selects the training `Task`.
    """

    name: ClassVar[str]
    head_kind: ClassVar[str]

    @abstractmethod
    def get_values(self, labels: np.ndarray) -> np.ndarray:
        """Return each row's target, in the form that scorers take."""

    def get_numbers(self) -> np.ndarray | None:
        """Return each row's number if the classes are its bins, and otherwise None."""
        return None

    def get_loss_targets(self, labels: np.ndarray) -> np.ndarray:
        """Return each row's target, in the form that a `Task`'s loss takes."""
        return self.get_values(labels)

    def fit_to_training(
        self, labels: "EncodedLabels", train_rows: np.ndarray, location: str
    ) -> "EncodedLabels":
        """Return `labels` with an encoding that depends on `train_rows`. Errors name `location`."""
        return labels

    def get_arrays(self) -> list[np.ndarray]:
        """Return the arrays that the spec holds, for the dataset's fingerprint."""
        return []

    def select_rows(self, row_indices: np.ndarray, labeled_mask: np.ndarray) -> "TargetSpec":
        """Return the spec of `row_indices`, without the targets where `labeled_mask` is False."""
        return self

    def select_classes(self, class_indices: np.ndarray) -> "TargetSpec":
        """Return the spec of only `class_indices`, which it renumbers from 0."""
        return self

    @abstractmethod
    def map_classes(self, labels: np.ndarray, codes: np.ndarray, class_count: int) -> np.ndarray:
        """Return `get_values` for a model of `class_count` classes. Unlabeled rows are arbitrary.

        `codes` has each class's index in the model, or -1, -2, ... for those that the model lacks.
        """

    @abstractmethod
    def compute_learnable_mask(self, labels: np.ndarray, class_indices: np.ndarray) -> np.ndarray:
        """Return whether each labeled row can train a model that has only `class_indices`."""

    @abstractmethod
    def count_classes(self, values: np.ndarray) -> np.ndarray:
        """Return the number of rows that have each class, for labeled `values`."""

    @abstractmethod
    def compute_group_sizes(self, values: np.ndarray) -> np.ndarray:
        """Return the size of each labeled row's class, or row_count if classes may overlap."""

    @abstractmethod
    def to_indicators(self, values: np.ndarray, class_count: int) -> np.ndarray:
        """Return whether each row has each of the first classes, shape (row_count, class_count)."""

    def list_teacher_columns(self, classes: list[Label]) -> list[Label]:
        """Return what the columns of an external teacher's predictions stand for."""
        return classes

    def convert_teacher_predictions(self, predictions: np.ndarray) -> np.ndarray:
        """Return the logits of `predictions`, which are probabilities if all lie in [0, 1]."""
        if predictions.min() < 0 or predictions.max() > 1:
            return np.maximum(predictions, predictions.max(1, keepdims=True) - _MAX_LOGIT_RANGE)
        return self._compute_log_odds(predictions)

    def _compute_log_odds(self, probabilities: np.ndarray) -> np.ndarray:
        return np.asarray(np.log(probabilities + _EPSILON))

    def select_history_outputs(self, loss_targets: np.ndarray, max_count: int) -> list[int]:
        """Return the most frequent classes first, for `Labels.get_indicator`. Of two, only one."""
        counts = self.count_classes(loss_targets)
        return list((-counts).argsort()[: 1 if self.is_binary(len(counts)) else max_count].tolist())

    def is_binary(self, class_count: int) -> bool:
        """Return whether there are two exclusive classes, so that one determines the other."""
        return False

    def find_classes(self, labels: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
        """Return the sorted indices of the classes that the labeled `row_indices` have."""
        return np.flatnonzero(self.count_classes(self.get_values(labels)[row_indices]))


class SingleLabelTarget(TargetSpec):
    """Each row has exactly one class. The values are `labels` themselves."""

    name = "single-label"
    head_kind = "softmax"

    def get_values(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def map_classes(self, labels: np.ndarray, codes: np.ndarray, class_count: int) -> np.ndarray:
        return np.asarray(codes[labels])

    def compute_learnable_mask(self, labels: np.ndarray, class_indices: np.ndarray) -> np.ndarray:
        return np.isin(labels, class_indices)

    def count_classes(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(values)

    def compute_group_sizes(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(np.bincount(values)[values])

    def to_indicators(self, values: np.ndarray, class_count: int) -> np.ndarray:
        return np.asarray(values[:, None] == np.arange(class_count))

    def is_binary(self, class_count: int) -> bool:
        return class_count == 2


@dataclass(frozen=True, eq=False)
class MultilabelTarget(TargetSpec):
    """Each row has any number of classes. `labels` has the rarest of them.

    Attributes:
        label_matrix: The values: booleans of shape (row_count, class_count).
    """

    name = "multi-label"
    head_kind = "sigmoid"

    label_matrix: np.ndarray

    def get_values(self, labels: np.ndarray) -> np.ndarray:
        return self.label_matrix

    def get_arrays(self) -> list[np.ndarray]:
        return [self.label_matrix]

    def select_rows(self, row_indices: np.ndarray, labeled_mask: np.ndarray) -> TargetSpec:
        return MultilabelTarget(self.label_matrix[row_indices] & labeled_mask[:, None])

    def select_classes(self, class_indices: np.ndarray) -> TargetSpec:
        return MultilabelTarget(self.label_matrix[:, class_indices])

    def map_classes(self, labels: np.ndarray, codes: np.ndarray, class_count: int) -> np.ndarray:
        """The classes that the model lacks get additional columns."""
        column_indices = np.where(codes < 0, class_count - 1 - codes, codes)
        label_matrix = np.zeros((len(labels), max(class_count, column_indices.max() + 1)), bool)
        for column_index, column in zip(column_indices, self.label_matrix.T, strict=True):
            label_matrix[:, column_index] |= column  # several variants may map to one class
        return label_matrix

    def compute_learnable_mask(self, labels: np.ndarray, class_indices: np.ndarray) -> np.ndarray:
        return np.ones(len(labels), bool)

    def count_classes(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(values.sum(0))

    def compute_group_sizes(self, values: np.ndarray) -> np.ndarray:
        return np.full(len(values), len(values))

    def to_indicators(self, values: np.ndarray, class_count: int) -> np.ndarray:
        return values[:, :class_count]

    def _compute_log_odds(self, probabilities: np.ndarray) -> np.ndarray:
        return np.asarray(np.log((probabilities + _EPSILON) / (1 - probabilities + _EPSILON)))


SINGLE_LABEL = SingleLabelTarget()


class EncodedLabels(NamedTuple):
    """A dataset's `labels`, `classes` and `target`."""

    class_indices: np.ndarray
    classes: list[Label]
    target: TargetSpec = SINGLE_LABEL

    def fit_to_training(self, train_rows: np.ndarray, location: str) -> "EncodedLabels":
        """Return the result of `TargetSpec.fit_to_training`."""
        return self.target.fit_to_training(self, train_rows, location)
