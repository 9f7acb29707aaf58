"""A feature that corrects a model for a history that has not been updated."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

# A source is fully stale when its recency, a logarithm, is this far below its threshold.
RECENCY_RANGE = 2.0


class Cutoff(NamedTuple):
    """A source's features `x[start:stop]` are 0 if `x[recency_index]` is below `min_recency`."""

    start: int
    stop: int
    recency_index: int
    min_recency: float

    def apply(self, x: np.ndarray) -> None:
        """Give the rows of `x` that are past the cutoff the features of no history."""
        x[x[:, self.recency_index] < self.min_recency, self.start : self.stop] = 0


class StalenessCorrection(NamedTuple):
    """The features `staleness * (x @ weights + bias)`, for the dense features `x` before them.

    Fresh history features make some of a row's own columns redundant: for a flight, the recent
    delays replace the hour of the day. With a stale history, those columns matter again. A small
    MLP learns that interaction poorly, so it is fitted separately.

    Attributes:
        recency_indices: For each source, the index in `x` of the recency of all its events.
        thresholds: The recency below which each source counts as stale.
        weights: Shape (x_feature_count, output_count).
        bias: Shape (output_count,).
        cutoffs: For the sources whose old sums mislead. They apply to `x` first.
    """

    recency_indices: np.ndarray
    thresholds: np.ndarray
    weights: np.ndarray
    bias: np.ndarray
    cutoffs: Sequence[Cutoff] = ()

    def compute_staleness(self, x: np.ndarray) -> np.ndarray:
        """Return the mean staleness of the sources, from 0 to 1, shape (row_count, 1)."""
        deficits = self.thresholds - x.take(self.recency_indices, 1)
        deficits = np.minimum(np.maximum(deficits, 0), RECENCY_RANGE)
        return np.add.reduce(deficits, 1, keepdims=True) / (RECENCY_RANGE * len(self.thresholds))

    def fill_features(self, features: np.ndarray) -> None:
        """Apply the cutoffs to `features`, and write its last `output_count` columns, now 0."""
        if np.count_nonzero(features.take(self.recency_indices, 1) < self.thresholds):
            x = features[:, : len(self.weights)]
            for cutoff in self.cutoffs:
                cutoff.apply(x)
            correction = np.einsum("ij,jk->ik", x, self.weights) + self.bias  # BLAS may hang a fork
            features[:, len(self.weights) :] = self.compute_staleness(x) * correction

    def to_dict(self) -> dict[str, Any]:
        """Return the correction under the model file's keys."""
        return {
            "recency": self.recency_indices.tolist(),
            "thresholds": self.thresholds.tolist(),
            "weights": self.weights.tolist(),
            "bias": self.bias.tolist(),
        } | ({"cutoffs": self.cutoffs} if self.cutoffs else {})

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "StalenessCorrection":
        """Invert `to_dict`."""
        arrays = (np.array(stored[key], np.float32) for key in ("thresholds", "weights", "bias"))
        thresholds, weights, bias = arrays
        cutoffs = [Cutoff(*cutoff) for cutoff in stored.get("cutoffs", ())]
        return cls(np.array(stored["recency"], np.intp), thresholds, weights, bias, cutoffs)
