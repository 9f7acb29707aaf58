"""The small supervised MLP that most teachers train on their input features."""

import numpy as np
import torch
from torch import Tensor

from cmlp_dgl.contrastive.mlp import MLP
from cmlp_dgl.training import defaults
from cmlp_dgl.training.features import FeatureSource, compute_logits
from cmlp_dgl.training.loop import Schedule, count_epochs, train_model
from cmlp_dgl.training.objectives import SupervisedObjective
from cmlp_dgl.training.settings import TeacherSettings
from cmlp_dgl.training.training_data import TrainingData

from .base import TeacherContext
from .propagated_features import ConcatenatedRows

_VALIDATION_COUNT = 10  # at most, per training run


def train_classifier(
    training_data: TrainingData,
    feature_source: FeatureSource,
    settings: TeacherSettings,
    seed: int,
    nodes: np.ndarray,
    targets: Tensor | None = None,
) -> MLP:
    """Train an MLP with one hidden layer.

    Args:
        training_data: Supplies the labels and the validation nodes.
        feature_source: The input rows.
        settings: The hyperparameters.
        seed: Seeds the training loop.
        nodes: The nodes to train on.
        targets: Soft labels that replace the true labels, shape (graph_node_count, class_count).

    Returns:
        The model with the weights of its best validation or, with `targets`, its last weights.
    """
    model = MLP(
        feature_source.feature_count,
        len(training_data.class_indices),
        width=settings.width,
        dropout=settings.dropout,
        input_dropout=settings.input_dropout,
        layer_norm=False,
    ).to(training_data.device)
    objective = SupervisedObjective(
        model, feature_source, training_data, nodes, targets, settings.batch_size
    )
    schedule = Schedule(
        epochs=count_epochs(
            settings.step_count, objective.steps_per_epoch, settings.min_epoch_count
        ),
        learning_rate=settings.learning_rate,
        weight_decay=settings.weight_decay,
        seed=seed,
        lr_decay_fraction=1,
        max_validation_count=_VALIDATION_COUNT if targets is None else 1,
    )
    train_model(model, objective, schedule)
    return model


def _predict_from_source(
    context: TeacherContext, source: FeatureSource, **overrides: float
) -> Tensor:
    """Train a classifier on the training labels, and predict the graph's nodes.

    Args:
        context: The teacher's inputs.
        source: The input rows.
        overrides: Fields of `TeacherSettings` that replace the dataset's defaults.

    Returns:
        float16 logits of shape (graph_node_count, class_count).
    """
    training_data = context.training_data
    settings = defaults.resolve_teacher_settings(context.profile, **overrides)
    model = train_classifier(
        training_data, source, settings, context.seed, training_data.train_nodes
    )
    return compute_logits(model, source, training_data.graph_nodes, torch.float16)


def predict_from_feature_blocks(
    context: TeacherContext, feature_blocks: list[Tensor], **overrides: float
) -> Tensor:
    """Return `_predict_from_source` on the concatenated columns of the float16 `feature_blocks`."""
    source = ConcatenatedRows(feature_blocks, context.training_data.device)
    return _predict_from_source(context, source, **overrides)


def predict_from_node_features(context: TeacherContext) -> Tensor:
    """The feature-only baseline, which the other teachers must outperform."""
    training_data = context.training_data
    source = training_data.build_features(training_data.scaling)
    return _predict_from_source(context, source)
