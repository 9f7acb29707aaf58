"""The output activation, and the decision rule that turns probabilities into labels."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from .container import check_keys

_MAX_OFFSET = 1e3  # exclusive bound on the magnitude of a decision offset, in logits
_EPSILON = 1e-7  # added to probabilities before the logarithm


@dataclass(frozen=True, kw_only=True)
class Head:
    """A model's output activation and decision rule.

    With "softmax", the predicted class is argmax(log(probabilities) + offsets). With "sigmoid", a
    row gets every label for which logit + offset > 0.

    Attributes:
        kind: "softmax" for one label per row, or "sigmoid" for multilabel classification.
            "regression" is the subclass `RegressionHead`.
        offsets: One value per class, or None for zeros. They let a rare class be predicted while
            its probability stays calibrated. With two classes they are equivalent to `threshold`.
        positive_index: The index of the positive class in binary classification.
        label_noise: The weight of the uniform distribution that is mixed into the softmax. The
            decision rule applies to the mixed probabilities.
    """

    kind: Literal["softmax", "sigmoid", "regression"] = "softmax"
    offsets: list[float] | None = None
    positive_index: int = 1
    label_noise: float = 0.0

    def to_dict(self) -> dict[str, Any]:
        """Return the head under the model file's keys."""
        return {
            "kind": self.kind,
            "offsets": self.offsets,
            "positive": self.positive_index,
            "label_noise": self.label_noise,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Head":
        """Invert `to_dict`. Every key is optional."""
        check_keys(stored, "kind", "offsets", "positive", "label_noise")
        return cls(
            kind=stored.get("kind", "softmax"),
            offsets=stored.get("offsets"),
            positive_index=stored.get("positive", 1),
            label_noise=stored.get("label_noise", 0.0),
        )

    @classmethod
    def from_threshold(cls, threshold: float, positive_index: int) -> "Head":
        """Return a binary head that predicts `positive_index` above the probability `threshold`."""
        offsets = [0.0, 0.0]
        offsets[positive_index] = math.log((1 - threshold) / threshold)
        return cls(offsets=offsets, positive_index=positive_index)

    def validate(self, class_count: int) -> None:
        """Raise ValueError if a field is invalid for a model with `class_count` classes."""
        if self.kind not in ("softmax", "sigmoid"):
            raise ValueError(f"expected the head kind 'softmax' or 'sigmoid', got {self.kind!r}")
        offsets = [0.0] * class_count if self.offsets is None else self.offsets
        if len(offsets) != class_count or not all(abs(offset) < _MAX_OFFSET for offset in offsets):
            raise ValueError(
                f"expected {class_count} decision offsets of magnitude below {_MAX_OFFSET:g}, "
                f"got {len(offsets)}: {offsets!r:.80}"
            )
        if type(self.positive_index) is not int or self.positive_index not in (0, 1):
            raise ValueError(
                f"expected 0 or 1 as the index of the positive class, got {self.positive_index!r}"
            )
        if not 0 <= self.label_noise < 1 or (self.label_noise and self.is_multilabel):
            raise ValueError(
                f"expected label_noise in [0, 1) for softmax and 0 for sigmoid, got "
                f"{self.label_noise!r} for {self.kind}"
            )

    @property
    def task(self) -> str:
        """The value of the setting `task`."""
        return "regression" if self.kind == "regression" else "classification"

    @property
    def activation(self) -> Literal["softmax", "sigmoid"]:
        """The function from logits to probabilities."""
        return "softmax" if self.kind == "softmax" else "sigmoid"

    @property
    def is_multilabel(self) -> bool:
        """Whether a row may have any number of labels."""
        return self.kind == "sigmoid"

    @property
    def threshold(self) -> float:
        """For binary classification: the probability above which the positive class wins."""
        if self.offsets is None:
            return 0.5
        margin = self.offsets[self.positive_index] - self.offsets[1 - self.positive_index]
        return math.exp(-np.logaddexp(0, margin))

    @property
    def thresholds(self) -> np.ndarray:
        """For multilabel classification: sigmoid(-offsets), above which each label is predicted."""
        return np.exp(-np.logaddexp(0, self.offsets or [0.0]))

    def add_label_noise(self, probabilities: Any) -> Any:
        """Mix `label_noise` into a softmax array or tensor, shape (row_count, class_count).

        It overwrites and returns `probabilities`.
        """
        if self.label_noise:
            probabilities *= 1 - self.label_noise
            probabilities += self.label_noise / probabilities.shape[-1]
        return probabilities

    def compute_decision_scores(self, probabilities: np.ndarray) -> np.ndarray:
        """Return probabilities * exp(offsets - max(offsets)), whose argmax is the prediction."""
        if self.offsets is None:
            return probabilities
        return probabilities * np.exp(np.subtract(self.offsets, max(self.offsets)))

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """Apply the decision rule to `probabilities`, shape (row_count, class_count).

        Returns:
            Class indices, shape (row_count,), or for a multilabel head a boolean mask, shape
            (row_count, class_count).
        """
        if self.is_multilabel:
            return probabilities > self.thresholds
        return self.compute_decision_scores(probabilities).argmax(1)

    def adjust_to_logits(self, scale: float, bias: np.ndarray) -> "Head":
        """Return the rule that labels `scale * logits + bias` as this one labels `logits`."""
        offsets = scale * np.array(self.offsets or 0.0) - bias
        if not self.is_multilabel:
            offsets -= offsets.min()
        return replace(self, offsets=offsets.tolist() if np.abs(offsets).max() > 1e-6 else None)

    def compute_log_loss(self, probabilities: np.ndarray, labels: np.ndarray) -> float:
        """Return the mean cross-entropy per row, for `labels` of the form that `decide` returns.

        Negative indices and additional mask columns are classes that the model lacks, and ignored.
        """
        if self.is_multilabel:
            return compute_binary_log_loss(probabilities, labels[:, : probabilities.shape[1]])
        row_indices = np.flatnonzero(labels >= 0)
        likelihoods = probabilities[row_indices, labels[row_indices]]
        return float(-np.log(likelihoods + _EPSILON).sum() / max(len(row_indices), 1))


def compute_binary_log_loss(probabilities: np.ndarray, targets: np.ndarray) -> float:
    """Return the binary cross-entropy, summed over the columns and averaged over the rows."""
    log_positives, log_negatives = np.log(np.array([probabilities, 1 - probabilities]) + _EPSILON)
    return float(-(log_negatives + targets * (log_positives - log_negatives)).sum(1).mean())
