"""Recalibrate a regression's intervals on the labels that arrive after training.

A row's score is computed from the prediction that it had before its label was known. The
calibration is the distribution of the scores, in which older ones decay exponentially (Barber,
Candès, Ramdas and Tibshirani, 2023). It thus follows drift, and the gains from updates.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..encoders import values
from ..encoders.labels import Labels
from ..errors import ModelFileError
from ..modelfile.model import ModelFile
from ..modelfile.regression_head import MAX_SCORE_COUNT, RegressionHead
from ..tools.sampling import sample_rows
from .row_keys import compute_unpadded_id_keys

# A step is one call of `update_calibration`, which costs about as much for 1 label as for 16.
MIN_STEP_LABEL_COUNT = 16
# A score's weight falls by a factor of e in this many labels. A coverage of 90% then has a standard
# error of 1.5 points at any moment.
_DECAY_LABEL_COUNT = 200
_MAX_PENDING_ROW_COUNT = 4096
_PENDING_KEYS_TENSOR = "calibration.keys"
_PENDING_ROWS_TENSOR = "calibration.rows"


def update_calibration(
    head: RegressionHead, scores: np.ndarray, band_keys: np.ndarray
) -> RegressionHead:
    """Return `head` with new `interval_masses`, which mix its own with those of new rows.

    Args:
        head: The current head.
        scores: The rows' results of `head.compute_scores`, shape (row_count,).
        band_keys: The keys that select the band that each row updates.
    """
    masses = np.array(head.interval_masses)
    coverages = np.linspace(0, 1, masses.shape[1])
    bands = head.find_bands(band_keys)
    for band in np.unique(bands):
        band_scores = np.sort(scores[bands == band])
        new_coverages = band_scores.searchsorted(masses[band], "right") / len(band_scores)
        old_weight = np.exp(-len(band_scores) / _DECAY_LABEL_COUNT)
        mixed_coverages = old_weight * coverages + (1 - old_weight) * new_coverages
        masses[band] = np.interp(coverages, mixed_coverages, masses[band])
    return replace(head, interval_masses=masses.round(6).tolist())


class IntervalCalibrator:
    """Pairs the predictions of added rows with their labels. Calls must not overlap.

    An *example* is the vector [label, band key, *probabilities] of a labeled row. A row is
    *pending* until its label is added. A bounded sample of the pending rows is stored by id, each
    as an example whose label is replaced by the row's ordinal among all pending rows.

    Attributes:
        head: The current head, which predictions may read at any time.

    Raises:
        ModelFileError: The pending rows of `model` are malformed.
    """

    def __init__(self, model: ModelFile, head: RegressionHead) -> None:
        self.head = head
        self._examples: list[np.ndarray] = []  # batches that `head` does not include yet
        self._example_count = 0
        self._row_size = len(head.edges) + 1
        keys = model.extra_tensors.get(_PENDING_KEYS_TENSOR, np.zeros(0, np.uint64))
        rows = model.extra_tensors.get(_PENDING_ROWS_TENSOR, np.zeros((0, self._row_size)))
        if keys.ndim != 1 or rows.shape != (len(keys), self._row_size):
            raise ModelFileError(
                f"the model file's tensor {_PENDING_ROWS_TENSOR!r} has shape {rows.shape}, "
                f"expected {(keys.size, self._row_size)}"
            )
        self._pending_rows = dict(zip(keys.tolist(), rows, strict=True))
        self._next_ordinal = rows[:, 0].max(initial=-1) + 1

    def add_predictions(
        self,
        ids: Sequence[Any] | None,
        is_new: np.ndarray,
        probabilities: np.ndarray,
        band_keys: np.ndarray,
        labels: Labels,
    ) -> None:
        """Add a batch of rows, with the outputs and band keys that they had before the update.

        Rows outside the mask `is_new` are skipped: their predictions have seen their own labels, or
        lack the history that the rows had when they were served.
        """
        numbers = self.head.decode_labels(labels.values)
        rows = np.column_stack([numbers, band_keys, probabilities])
        self._append_examples(rows[is_new & labels.is_labeled])
        if ids is None:
            return
        unlabeled = np.flatnonzero(is_new & ~labels.is_labeled)
        sample = sample_rows(unlabeled, _MAX_PENDING_ROW_COUNT).tolist()
        indices = [index for index in sample if values.to_text(ids[index])]
        rows = rows[indices]
        rows[:, 0] = self._next_ordinal + np.arange(len(rows))
        self._next_ordinal += len(rows)
        keys = compute_unpadded_id_keys(ids[index] for index in indices)
        self._pending_rows.update(zip(keys.tolist(), rows, strict=True))
        if len(self._pending_rows) > 2 * _MAX_PENDING_ROW_COUNT:
            self._remove_old_pending_rows()

    def add_labels(self, ids: Sequence[Any] | None, labels: Labels) -> None:
        """Add the labels of those `ids` that are pending."""
        if ids is None or not self._pending_rows:
            return
        indices = np.flatnonzero(labels.is_labeled)
        keys = compute_unpadded_id_keys(ids[index] for index in indices.tolist())
        numbers = self.head.decode_labels(labels.values[indices])
        for key, number in zip(keys.tolist(), numbers, strict=True):
            if (row := self._pending_rows.pop(key, None)) is not None:
                self._append_examples(np.append(number, row[1:])[None])

    def update_head(self) -> None:
        """Apply the labels since the last step to `head`, if there are enough for a step."""
        if self._example_count >= MIN_STEP_LABEL_COUNT:
            self.head = self._compute_head()
            self._examples = []
            self._example_count = 0

    def store_state(self, model: ModelFile) -> ModelFile:
        """Return `model` with the pending rows, and a head that has every label so far."""
        keys, rows = self._stack_pending_rows()
        tensors = {_PENDING_KEYS_TENSOR: keys, _PENDING_ROWS_TENSOR: rows}
        head = self._compute_head() if self._example_count else self.head
        return replace(model, head=head, extra_tensors=model.extra_tensors | tensors)

    def _append_examples(self, examples: np.ndarray) -> None:
        if len(examples):
            self._examples.append(examples)
            self._example_count += len(examples)

    def _compute_head(self) -> RegressionHead:
        examples = sample_rows(np.concatenate(self._examples), MAX_SCORE_COUNT)
        labels, band_keys = examples[:, :2].T
        scores = self.head.compute_scores(examples[:, 2:], labels)
        return update_calibration(self.head, scores, band_keys)

    def _stack_pending_rows(self) -> tuple[np.ndarray, np.ndarray]:
        rows = np.array(list(self._pending_rows.values())).reshape(-1, self._row_size)
        return np.fromiter(self._pending_rows, np.uint64), rows

    def _remove_old_pending_rows(self) -> None:
        """Keep each row with a probability inverse to its age, so some outlast any label delay."""
        keys, rows = self._stack_pending_rows()
        priorities = (self._next_ordinal - rows[:, 0]) * keys  # a key is uniformly distributed
        indices = priorities.argsort()[:_MAX_PENDING_ROW_COUNT]
        self._pending_rows = dict(zip(keys[indices].tolist(), rows[indices], strict=True))
