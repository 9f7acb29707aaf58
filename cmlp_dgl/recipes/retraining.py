"""Train a blended network again on more nodes or labels, with no validation set."""

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from cmlp_dgl.support.sampling import subsample_evenly
from cmlp_dgl.training import stacking
from cmlp_dgl.training.features import FeatureSource, compute_logits
from cmlp_dgl.training.logistic_regression import fit_logistic_regression
from cmlp_dgl.training.loop import train_model
from cmlp_dgl.training.network import TrainedNetwork
from cmlp_dgl.training.sample_sizes import STATISTICS_SAMPLE_SIZE
from cmlp_dgl.training.settings import Settings
from cmlp_dgl.training.student import create_inductive_student
from cmlp_dgl.training.task import RegressionTask
from cmlp_dgl.training.training_data import TrainingData

log = logging.getLogger(__name__)


class RetrainingPlan(NamedTuple):
    """How to train a network again.

    Attributes:
        settings: The MLP's, without early stopping.
        linear_l2_strength: The penalty of the linear path.
        is_warm_start: Whether the MLP starts from its trained weights instead of random ones.
    """

    settings: Settings
    linear_l2_strength: float
    is_warm_start: bool


def retrain_network(
    network: TrainedNetwork,
    plan: RetrainingPlan,
    training_data: TrainingData,
    targets: Tensor,
    reference_nodes: np.ndarray,
) -> TrainedNetwork:
    """Retrain the MLP and the linear path of `network` on all graph nodes.

    No label is left to calibrate on. Each of the two is therefore rescaled to the mean and variance
    that its predecessor's logits have on `reference_nodes`.

    Args:
        network: Supplies the scaling, the bins and the calibration. It is not modified.
        plan: How it was trained.
        training_data: The graph and features.
        targets: Soft labels, shape (graph_node_count, class_count).
        reference_nodes: Nodes that `network` trained on.
    """
    log.info("Retraining the selected model on %s nodes", f"{len(targets):,}")
    assert network.linear is not None
    task = training_data.task
    features = training_data.build_features(network.scaling)
    nodes = np.random.default_rng(plan.settings.seed).permutation(training_data.graph_nodes)
    student = create_inductive_student(
        training_data, features, targets, plan.settings, nodes=nodes, bins=network.bins
    )
    if plan.is_warm_start:
        student.model.load_state_dict(network.mlp.state_dict())
    train_model(student.model, student.objective, student.schedule)
    linear = fit_logistic_regression(
        task, features, nodes, targets, plan.linear_l2_strength, network.linear
    )
    sample = subsample_evenly(reference_nodes, STATISTICS_SAMPLE_SIZE)

    def match_moments(source: FeatureSource, *models: nn.Module) -> tuple[float, np.ndarray]:
        logits = (compute_logits(model, source, sample).cpu().numpy() for model in models)
        return stacking.match_logit_moments(*map(task.center_logits, logits))

    mlp_factor, mlp_shift = match_moments(student.objective.source, student.model, network.mlp)
    linear_factor, linear_shift = match_moments(features, linear, network.linear)
    network = replace(
        student.network.scale_logits(mlp_factor, mlp_shift + linear_shift),
        linear=linear.scale_logits(linear_factor),
    )
    if isinstance(task, RegressionTask):
        # Its biases position the bins, and saturated logits make their moments a poor guide.
        sample = nodes[:STATISTICS_SAMPLE_SIZE]
        logits = network.compute_logits(features, sample).cpu().numpy()
        bias = stacking.fit_bias(task, logits, targets[sample].float().cpu().numpy())
        network = network.scale_logits(1, bias)
    return network
