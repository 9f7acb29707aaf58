"""Score a model's logits, shape (len(nodes), class_count), on validation nodes."""

import numpy as np
import torch
from torch import Tensor, nn

from cmlp_dgl.support.sampling import subsample_evenly

from . import stacking
from .features import FeatureSource, compute_logits
from .loop import MetricRecord
from .sample_sizes import compute_row_limit
from .training_data import TrainingData

# Limits node_count * class_count. With few classes the node limit is high, as a rare class needs.
_MAX_LOGIT_COUNT = 100_000


def subsample_nodes(training_data: TrainingData, nodes: np.ndarray) -> np.ndarray:
    """Return evenly spaced `nodes`, few enough to score a model on them many times."""
    node_limit = compute_row_limit(_MAX_LOGIT_COUNT, len(training_data.class_indices))
    return subsample_evenly(nodes, node_limit)


def fit_temperature(logits: Tensor, training_data: TrainingData, nodes: np.ndarray) -> float:
    """Return the temperature that calibrates `logits` to the labels of `nodes`."""
    targets = torch.from_numpy(training_data.get_one_hot_labels(nodes)).to(logits.device)
    return training_data.task.fit_temperature(logits.float(), targets)


def compute_metrics(
    logits: np.ndarray, training_data: TrainingData, nodes: np.ndarray
) -> dict[str, float]:
    """Return a teacher's or a candidate's "val_log_loss", and its "val_accuracy" or "val_r2"."""
    task = training_data.task
    targets = training_data.get_one_hot_labels(nodes)
    return {
        f"val_{task.metric_name}": task.compute_metric(logits, targets),
        "val_log_loss": float(stacking.compute_row_losses(task, logits, targets).mean()),
    }


def compute_task_metrics(
    logits: Tensor, training_data: TrainingData, nodes: np.ndarray
) -> MetricRecord:
    """Return "val_METRIC" for `nodes` in the graph, and "val_new_node_METRIC" for others."""
    task = training_data.task
    host_logits = logits.cpu().numpy()
    targets = training_data.get_one_hot_labels(nodes)
    is_new = nodes >= training_data.graph.node_count
    return {
        f"{split}_{task.metric_name}": task.compute_metric(host_logits[mask], targets[mask])
        for split, mask in (("val", ~is_new), ("val_new_node", is_new))
        if mask.any()
    }


def score_logits(logits: Tensor, training_data: TrainingData, nodes: np.ndarray) -> MetricRecord:
    """Return the task's "score", and the entries of `compute_task_metrics`."""
    labels = training_data.targets[nodes]
    score = training_data.task.compute_score(logits, labels, training_data.class_prior)
    return {"score": score, **compute_task_metrics(logits, training_data, nodes)}


def score_model(
    model: nn.Module, source: FeatureSource, training_data: TrainingData, nodes: np.ndarray
) -> MetricRecord:
    """Return `score_logits` of `model` on a sample of the validation `nodes`."""
    nodes = subsample_nodes(training_data, nodes)
    return score_logits(compute_logits(model, source, nodes), training_data, nodes)
