"""The teacher "far": SIGN (Frasca et al. 2020), with propagated training labels as inputs."""

from torch import Tensor

from . import classifier
from .base import BASELINE_NAME, TeacherContext
from .propagated_features import propagate_features


def predict_logits(context: TeacherContext) -> Tensor:
    """Train an MLP on propagated features, propagated labels and the degree."""
    baseline_logits = context.stack.predictions[BASELINE_NAME]
    feature_blocks = propagate_features(context.training_data, baseline_logits)
    return classifier.predict_from_feature_blocks(context, feature_blocks + context.label_features)
