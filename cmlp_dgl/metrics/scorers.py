"""Select the scorer for a kind of head. All scorers have the same methods."""

from runtime.modelfile.head import Head
from runtime.modelfile.model import Label
from runtime.modelfile.regression_head import RegressionHead

from .multilabel_metrics import MultilabelScorer
from .regression_metrics import RegressionScorer
from .single_label_metrics import SingleLabelScorer

type Scorer = SingleLabelScorer | MultilabelScorer | RegressionScorer


def create_scorer(classes: list[Label], head: Head) -> Scorer:
    """Return an empty scorer for a model with these `classes` and this `head`."""
    if isinstance(head, RegressionHead):
        return RegressionScorer(head)
    if head.is_multilabel:
        return MultilabelScorer(classes, head)
    return SingleLabelScorer(classes, head)
