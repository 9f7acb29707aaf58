"""The student: the MLP to be exported, with its features, objective and schedule."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cmlp_dgl.contrastive.mlp import MLP

from . import boosted_targets
from .bins import BinnedFeatures, QuantileBins
from .distributed import SINGLE_PROCESS, WorkerGroup
from .features import NodeFeatures
from .loop import Schedule, seed_all
from .network import TrainedNetwork
from .objectives import (
    ContrastiveObjective,
    DistillationObjective,
    PaperObjective,
    ValidationFunction,
)
from .settings import Settings
from .training_data import TrainingData

# Bounds on 1 / √feature_count, the standard deviation of an inductive student's first bias. With a
# bias of 0, LayerNorm would discard a row's norm, which says the more the fewer features it has.
_FIRST_BIAS_STD_BOUNDS = (0.1, 0.5)
_OUTPUT_INIT_SCALE = 0.3  # scales its initial output weights, to start near the class prior


@dataclass(frozen=True)
class Student:
    """An MLP and everything that the training loop needs to train it in place."""

    network: TrainedNetwork
    features: NodeFeatures  # scaled, without the network's bins
    settings: Settings
    objective: ContrastiveObjective
    schedule: Schedule

    @property
    def model(self) -> MLP:
        return self.network.mlp


def create_student(
    objective_type: type[ContrastiveObjective],
    training_data: TrainingData,
    settings: Settings,
    *,
    features: NodeFeatures | None = None,
    bins: QuantileBins | None = None,
    average_weights: bool = False,
    **objective_fields: Any,
) -> Student:
    """Reseed with `settings.seed`, and return an untrained student.

    Args:
        objective_type: The loss to minimize.
        training_data: The features, graph and labels.
        settings: The hyperparameters.
        features: The input rows. By default, those of `training_data` at `settings.row_length`.
        bins: Their activations are appended to the input rows.
        average_weights: As in `Schedule`.
        objective_fields: The remaining arguments of `objective_type`.
    """
    features = features or training_data.build_features(
        training_data.scaling.rescale_to_row_length(settings.row_length)
    )
    source = BinnedFeatures(features, bins) if bins else features
    seed_all(settings.seed)
    model = MLP(
        source.feature_count,
        len(training_data.class_indices),
        width=settings.width,
        depth=settings.depth,
        dropout=settings.dropout,
        input_dropout=settings.input_dropout,
    ).to(training_data.device)
    objective = objective_type(model, source, training_data, settings, **objective_fields)
    schedule = Schedule(
        epochs=settings.epochs,
        learning_rate=settings.learning_rate,
        weight_decay=settings.weight_decay,
        seed=settings.seed,
        decoupled_weight_decay=objective_type is not PaperObjective,
        patience=settings.patience,
        average_weights=average_weights,
        lasso=settings.lasso,
    )
    network = TrainedNetwork(features.scaling, model, bins)
    return Student(network, features, settings, objective, schedule)


@torch.no_grad()
def create_inductive_student(
    training_data: TrainingData,
    features: NodeFeatures,
    targets: Tensor,
    settings: Settings,
    workers: WorkerGroup = SINGLE_PROCESS,
    *,
    nodes: np.ndarray,
    bins: QuantileBins | None,
    validation_function: ValidationFunction = lambda model, source: {"score": 0.0},
) -> Student:
    """Return an untrained student for new nodes, with weight averaging.

    Args:
        training_data: The graph and labels.
        features: The input rows.
        targets: Soft labels, shape (graph_node_count, class_count).
        settings: The hyperparameters.
        workers: The processes across which each batch is sharded.
        nodes: The nodes to train on, in random order.
        bins: Their activations are appended to the input rows.
        validation_function: Scores the model. The default suits training without early stopping.
    """
    if settings.boosted:
        boosted = boosted_targets.compute_boosted_targets(
            training_data.task, features, targets, nodes, settings.seed
        )
        targets = targets.lerp(boosted, settings.boosted)
    student = create_student(
        DistillationObjective,
        training_data,
        settings,
        features=features,
        bins=bins,
        average_weights=True,
        nodes=nodes,
        workers=workers,
        targets=targets,
        validation_function=validation_function,
    )
    student.model.hidden_layers[0].bias.normal_(
        std=np.clip(features.feature_count**-0.5, *_FIRST_BIAS_STD_BOUNDS)
    )
    student.model.output.weight.mul_(_OUTPUT_INIT_SCALE)
    student.model.output.bias.copy_(torch.from_numpy(training_data.prior_logits))
    return student
