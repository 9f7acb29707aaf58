"""ROC AUC, average precision and the precision-recall curve of a binary classifier."""

from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True)
class ScoreHistogram:
    """The numbers of positive and of negative rows at each distinct score.

    Attributes:
        scores: The distinct scores in descending order, shape (score_count,).
        positive_counts: Shape (..., score_count). Leading axes, such as one for bootstrap
            resamples, carry over to the results of `compute_roc_auc` and
            `compute_average_precision`.
        negative_counts: The same shape as `positive_counts`.
    """

    scores: np.ndarray
    positive_counts: np.ndarray
    negative_counts: np.ndarray

    @classmethod
    def from_scores(cls, scores: np.ndarray, positive_mask: np.ndarray) -> Self:
        """Build the histogram from two arrays of shape (row_count,)."""
        negated_scores, score_indices = np.unique(-scores, return_inverse=True)
        return cls(
            -negated_scores.astype(float),
            np.bincount(score_indices[positive_mask], minlength=len(negated_scores)),
            np.bincount(score_indices[~positive_mask], minlength=len(negated_scores)),
        )

    def compute_roc_auc(self) -> np.ndarray:
        """Return P(a positive row outscores a negative row), with ties counting 1/2."""
        higher_positive_counts = self.positive_counts.cumsum(-1) - self.positive_counts / 2
        pair_count = self.positive_counts.sum(-1) * self.negative_counts.sum(-1).astype(float)
        return (higher_positive_counts * self.negative_counts).sum(-1) / np.maximum(pair_count, 1)

    def compute_average_precision(self) -> np.ndarray:
        """Return the mean, over positive rows, of the precision at that row's score."""
        precision_sum = (self._compute_precisions() * self.positive_counts).sum(-1)
        return precision_sum / np.maximum(self.positive_counts.sum(-1), 1)

    def compute_precision_recall_curve(self, point_count: int) -> np.ndarray:
        """Return the curve at evenly spaced recalls, shape (point_count, 4).

        The columns are the threshold (midway between two adjacent scores), the precision, the
        recall, and the number of rows that are predicted positive.
        """
        thresholds = (self.scores + np.append(self.scores[1:], 0)) / 2
        recalls = self.positive_counts.cumsum() / max(self.positive_counts.sum(), 1)
        predicted_counts = (self.positive_counts + self.negative_counts).cumsum()
        curve = np.stack([thresholds, self._compute_precisions(), recalls, predicted_counts], 1)
        return curve[self._find_recall_grid_indices(point_count)]

    def resample(
        self, resample_count: int, grid_size: int, rng: np.random.Generator
    ) -> "ScoreHistogram":
        """Return stratified bootstrap resamples, along a new leading axis of the counts.

        To keep this cheap, the scores between `grid_size` evenly spaced recalls are merged first.
        """
        grid_indices = self._find_recall_grid_indices(grid_size)
        boundaries = np.concatenate([[0], grid_indices, grid_indices + 1])
        bin_starts = np.unique(boundaries.clip(max=len(self.scores) - 1))

        def resample_counts(counts: np.ndarray) -> np.ndarray:
            bin_counts = np.add.reduceat(counts, bin_starts)
            return rng.multinomial(bin_counts.sum(), bin_counts / bin_counts.sum(), resample_count)

        return ScoreHistogram(
            self.scores[bin_starts],
            resample_counts(self.positive_counts),
            resample_counts(self.negative_counts),
        )

    def _compute_precisions(self) -> np.ndarray:
        """Return, for each score, the precision among the rows that score at least as high."""
        predicted_counts = (self.positive_counts + self.negative_counts).cumsum(-1)
        return self.positive_counts.cumsum(-1) / np.maximum(predicted_counts, 1)

    def _find_recall_grid_indices(self, point_count: int) -> np.ndarray:
        """Return score indices at evenly spaced recalls. With few positives, indices repeat."""
        true_positive_counts = self.positive_counts.cumsum()
        total = true_positive_counts[-1]
        grid = np.linspace(min(total, 1), total, point_count).round()
        return true_positive_counts.searchsorted(grid)
