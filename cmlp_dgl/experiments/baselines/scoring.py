"""Score a trained baseline on the test nodes, with a head that is fitted as cmlp's is."""

from typing import Any

import numpy as np

from cmlp_dgl.data.dataset import Dataset
from cmlp_dgl.data.splits import TEST
from cmlp_dgl.inference.split_metrics import MetricsBySplit
from cmlp_dgl.metrics.decision_rule import ValidationSet
from cmlp_dgl.metrics.regression_metrics import RegressionScorer
from cmlp_dgl.metrics.scorers import create_scorer
from cmlp_dgl.training.task import RegressionTask
from cmlp_dgl.training.training_data import TrainingData
from runtime.modelfile.regression_head import DEFAULT_COVERAGE, Prediction

from .base import TrainedBaseline


def score_baseline(
    model: TrainedBaseline, dataset: Dataset, training_data: TrainingData
) -> MetricsBySplit:
    """Return the metrics of the test nodes in the graph, and of the new ones.

    A model that predicts numbers gets conformal intervals of constant width.
    """
    task = training_data.task
    labels = training_data.encode_dataset_labels(dataset)
    val_nodes = training_data.all_val_nodes
    val_nodes = val_nodes[training_data.select_head_rows(val_nodes)]
    val_rows = training_data.dataset_indices[val_nodes]
    logits = model.compute_logits(False)
    if (is_new := dataset.split.new_node_mask).any():
        logits[is_new] = model.compute_logits(True)[is_new]
    outputs = (logits if model.predicts_numbers else task.compute_probabilities(logits)).numpy()
    validation_set = ValidationSet(outputs[val_rows], labels[val_rows])

    def compute_metrics(rows: np.ndarray) -> dict[str, Any] | None:
        if model.predicts_numbers and isinstance(task, RegressionTask):
            radius = np.quantile(np.abs(np.subtract(*validation_set)), DEFAULT_COVERAGE)
            predictions = Prediction(*(outputs[rows] + offset for offset in (0, -radius, radius)))
            scorer = RegressionScorer(task.head).add_predictions(predictions, labels[rows])
            return scorer.compute_metrics()
        classes = [dataset.classes[i] for i in training_data.class_indices]
        head = task.fit_head(validation_set, training_data.class_prior)
        return create_scorer(classes, head).add_batch(outputs[rows], labels[rows]).compute_metrics()

    return {
        "test": compute_metrics(dataset.split.get_nodes(TEST)),
        "new_node": compute_metrics(dataset.split.get_nodes(TEST, is_new=True)),
    }
