"""What `Predictor.explain_predictions` returns."""

from typing import Any, NamedTuple

from ..modelfile.model import Label


class Contribution(NamedTuple):
    """One feature's part of a row's logit.

    Attributes:
        feature: A column ("amount"), a word or tag ("title: refund"), a link ("device: d17"), a
            history aggregate or, for a model trained on arrays, an index ("feature 12").
        value: What it adds to the logit. A negative value is evidence against the label.
    """

    feature: str
    value: float


class Explanation(NamedTuple):
    """One row's explanation: baseline_logit + the contributions' values + remainder == logit.

    In a regression, `label` and `logit` are the prediction, and all values have the label's units.

    Attributes:
        label: The class that is explained.
        baseline_logit: Its log-odds for the baseline, an average row without words or links.
        logit: Its log-odds for this row: log(p / (1 - p)), where p is from `predict_proba`.
        contributions: In descending order of magnitude. None of them is 0.
        remainder: The sum of the contributions that are not listed, with any rounding error.
    """

    label: Label
    baseline_logit: float
    logit: float
    contributions: list[Contribution]
    remainder: float

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as values that `json.dumps` accepts."""
        return {
            "label": self.label,
            "baseline_logit": self.baseline_logit,
            "logit": self.logit,
            "contributions": [
                {"feature": feature, "value": value} for feature, value in self.contributions
            ],
            "remainder": self.remainder,
        }
