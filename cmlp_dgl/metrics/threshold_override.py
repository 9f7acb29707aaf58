"""Replace a model's decision rule by a threshold or a precision that the user requests."""

import logging
from dataclasses import dataclass

import numpy as np

from runtime import InputError
from runtime.encoders import values
from runtime.errors import Argument
from runtime.modelfile.head import Head
from runtime.modelfile.model import Label, ModelFile
from runtime.modelfile.regression_head import RegressionHead

from .decision_rule import CURVES_TENSOR, MAX_PROBABILITY, MIN_PROBABILITY, replace_head
from .intervals import compute_wilson_interval

log = logging.getLogger(__name__)

_ONE_SIDED_Z = 1.645  # standard normal quantile for a 95% lower bound


@dataclass(frozen=True, kw_only=True)
class ThresholdOverride:
    """A user's replacement for the stored decision rule. With no field set, it changes nothing.

    Attributes:
        threshold: Predict the positive class above this probability. For a multi-label model, it
            applies to every class, and is the only valid field.
        precision: Use the threshold that reaches this precision on validation nodes.
        positive: The class that `threshold` or `precision` refers to. Defaults to the model's
            stored positive class.
    """

    threshold: float | None = None
    precision: float | None = None
    positive: Label | None = None

    def apply_to(self, model: ModelFile) -> ModelFile:
        """Return `model` with the requested decision rule.

        Raises:
            InputError: The model is neither binary nor multi-label, a field is invalid, or no
                threshold reaches `precision`.
        """
        if self == ThresholdOverride():
            return model
        if isinstance(model.head, RegressionHead):
            raise InputError(
                "a regression has no classes, so it takes no threshold or precision",
                parameter="threshold",
            )
        if model.head.is_multilabel:
            return replace_head(model, self._build_multilabel_head(len(model.classes)))
        if len(model.classes) != 2:
            raise InputError(
                "a threshold or precision needs a model with two classes, got "
                f"{len(model.classes)} classes. `cmlp predict --probabilities` writes the "
                "probability of each class",
                parameter="threshold" if self.precision is None else "precision",
                value=self.threshold if self.precision is None else self.precision,
            )
        positive_index = self._resolve_positive_index(model)
        if self.precision is not None and self.threshold is None:
            threshold = _find_threshold(model, positive_index, self.precision)
        elif self.threshold is not None and self.precision is None:
            threshold = self.threshold
        else:
            raise InputError(
                "expected exactly one of ",
                Argument("threshold"),
                " and ",
                Argument("precision"),
                f", got {'neither' if self.threshold is None else 'both'}",
                parameter="threshold",
                value=self.threshold,
            )
        _check_probability("threshold", threshold)
        return replace_head(model, Head.from_threshold(threshold, positive_index))

    def _build_multilabel_head(self, class_count: int) -> Head:
        if self.threshold is None or self != ThresholdOverride(threshold=self.threshold):
            parameter = "positive" if self.precision is None else "precision"
            value = self.positive if self.precision is None else self.precision
            raise InputError(
                "a multi-label model takes only a ",
                Argument("threshold"),
                " between 0 and 1, got ",
                Argument(parameter, value),
                parameter=parameter,
                value=value,
            )
        _check_probability("threshold", self.threshold)
        binary_offsets = Head.from_threshold(self.threshold, 1).offsets or []
        return Head(kind="sigmoid", offsets=binary_offsets[1:] * class_count)

    def _resolve_positive_index(self, model: ModelFile) -> int:
        """Return the class index of `positive`, matched exactly or else after normalization."""
        if self.positive is None:
            return model.head.positive_index
        class_names = [values.to_text(label) for label in model.classes]
        for normalize in (values.to_text, values.to_term):
            normalized_names = list(map(normalize, class_names))
            if (name := normalize(self.positive)) in normalized_names:
                return normalized_names.index(name)
        raise InputError(
            Argument("positive"),
            f" must be {class_names[0]!r} or {class_names[1]!r}, got {self.positive!r}",
            parameter="positive",
            value=self.positive,
        )


def _check_probability(parameter: str, value: float) -> None:
    if not 0 < value < 1:
        raise InputError(
            Argument(parameter),
            f" must be between 0 and 1, such as 0.9, got {value}",
            parameter=parameter,
            value=value,
        )


def _find_threshold(model: ModelFile, positive_index: int, min_precision: float) -> float:
    """Return the highest-recall threshold whose validation precision reaches `min_precision`.

    The test uses the 95% lower confidence bound of the precision, because the best point of a
    validation curve overestimates it.
    """
    _check_probability("precision", min_precision)
    if CURVES_TENSOR not in model.extra_tensors:
        raise InputError(
            Argument("precision"),
            " needs a validation precision-recall curve, which this model does not store: set ",
            Argument("threshold"),
            " instead, or retrain the model",
            parameter="precision",
            value=min_precision,
        )
    curve = model.extra_tensors[CURVES_TENSOR][positive_index]
    positive_class = model.classes[positive_index]
    lower_bounds = np.array(
        [
            compute_wilson_interval(precision, predicted_count, _ONE_SIDED_Z)[0]
            for _, precision, _, predicted_count in curve
        ]
    )
    candidate_indices = np.flatnonzero(lower_bounds >= min_precision)
    if not len(candidate_indices):
        max_precision = np.floor(100 * lower_bounds.max()) / 100
        raise InputError(
            f"no threshold reached a precision of {min_precision:g} for {positive_class!r} on "
            f"validation nodes with 95% confidence; the highest was {max_precision:g}. Request at "
            "most that, set ",
            Argument("threshold"),
            " instead, or train with more labels or a larger ",
            Argument("val_share"),
            parameter="precision",
            value=min_precision,
        )
    recalls = curve[:, 2]
    best_index = candidate_indices[recalls[candidate_indices].argmax()]
    threshold, precision, recall, predicted_count = curve[best_index]
    log.info(
        f"On validation, threshold {threshold:.4g} predicted {positive_class!r} for "
        f"{predicted_count:,.0f} nodes, with precision {precision:.1%} (at least "
        f"{lower_bounds[best_index]:.1%}, with 95% confidence) and recall {recall:.1%}."
    )
    return float(np.clip(threshold, MIN_PROBABILITY, MAX_PROBABILITY))
