"""The `TargetSpec` of a regression, whose classes are the bins of `RegressionHead`."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from runtime import InputError
from runtime.encoders.labels import MEAN_OUTPUT_INDEX
from runtime.encoders.numeric_labels import encode_numbers
from runtime.modelfile.model import Label
from runtime.modelfile.regression_head import RegressionHead

from .label_bins import find_inlier_range, fit_bin_edges, round_edges
from .target import EncodedLabels, TargetSpec


@dataclass(frozen=True, eq=False)
class RegressionTarget(TargetSpec):
    """Each row has a number. `labels` has its bin, and the classes describe the bins.

    Attributes:
        numbers: The values: float64 of shape (row_count,), with NaN for an unlabeled row.
        head: Has the bins, and as `bounds` the range without outliers. It is not calibrated.
    """

    name = "regression"
    head_kind = "regression"

    numbers: np.ndarray
    head: RegressionHead

    @property
    def edges(self) -> np.ndarray:
        """The bins' edges, shape (class_count + 1,)."""
        return np.array(self.head.edges)

    def fit_to_training(
        self, labels: EncodedLabels, train_rows: np.ndarray, location: str
    ) -> EncodedLabels:
        numbers = self.numbers[train_rows]
        if not np.ptp(numbers):
            raise InputError(f"{location}: every training label is {numbers[0]:g}")
        edges, bounds = round_edges(fit_bin_edges(numbers), find_inlier_range(numbers))
        head = replace(self.head, edges=edges.tolist(), bounds=bounds)
        bin_indices = np.where(labels.class_indices < 0, -1, edges[1:-1].searchsorted(self.numbers))
        classes = [f"{start:.6g} to {stop:.6g}" for start, stop in pairwise(edges)]
        return EncodedLabels(bin_indices, [*classes], replace(self, head=head))

    def get_values(self, labels: np.ndarray) -> np.ndarray:
        return self.numbers

    def get_numbers(self) -> np.ndarray:
        return self.numbers

    def get_loss_targets(self, labels: np.ndarray) -> np.ndarray:
        return encode_numbers(self.numbers, self.edges)

    def get_arrays(self) -> list[np.ndarray]:
        return [self.numbers]

    def select_rows(self, row_indices: np.ndarray, labeled_mask: np.ndarray) -> TargetSpec:
        return replace(self, numbers=np.where(labeled_mask, self.numbers[row_indices], np.nan))

    def map_classes(self, labels: np.ndarray, codes: np.ndarray, class_count: int) -> np.ndarray:
        return self.numbers

    def compute_learnable_mask(self, labels: np.ndarray, class_indices: np.ndarray) -> np.ndarray:
        return labels >= 0

    def count_classes(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(encode_numbers(values, self.edges).sum(0, np.float64))

    def compute_group_sizes(self, values: np.ndarray) -> np.ndarray:
        return np.full(len(values), len(values))

    def to_indicators(self, values: np.ndarray, class_count: int) -> np.ndarray:
        return encode_numbers(values, self.edges)

    def find_classes(self, labels: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
        return np.arange(len(self.head.edges) - 1)

    def select_history_outputs(self, loss_targets: np.ndarray, max_count: int) -> list[int]:
        """The outputs all rise with the label, so their mean summarizes them."""
        return [MEAN_OUTPUT_INDEX]

    def convert_teacher_predictions(self, predictions: np.ndarray) -> np.ndarray:
        """The logits are the distances, in bins, from each bin's center to the predicted number."""
        positions = encode_numbers(predictions[:, 0], self.edges).sum(1, keepdims=True)
        return np.asarray(positions - np.arange(0.5, len(self.edges) - 1, dtype=np.float32))

    def list_teacher_columns(self, classes: list[Label]) -> list[Label]:
        return ["prediction"]
