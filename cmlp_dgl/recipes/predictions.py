"""Predict every node of the dataset, for predictions.parquet."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from torch import Tensor

from cmlp_dgl.data.dataset import Dataset
from cmlp_dgl.data.splits import SPLIT_NAMES, TEST, TRAIN, VAL
from cmlp_dgl.inference.link_inputs import DatasetLinks
from cmlp_dgl.inference.output_columns import create_output_columns
from cmlp_dgl.inference.split_metrics import MetricsBySplit
from cmlp_dgl.metrics.decision_rule import ValidationSet
from cmlp_dgl.metrics.scorers import create_scorer
from cmlp_dgl.training.features import iter_node_chunks
from cmlp_dgl.training.training_data import TrainingData
from runtime import Predictor, atomic

from .label_noise import fit_label_noise

_SPLIT_ID_BY_METRICS_KEY = {"val_predictions": VAL, "predictions": TEST}


class NewNodePredictions(NamedTuple):
    """The probabilities of the held-out rows, in row order, and the band key of each."""

    probabilities: np.ndarray
    band_keys: np.ndarray


def predict_new_nodes(predictor: Predictor, dataset: Dataset) -> NewNodePredictions:
    """Predict the held-out rows, using links if possible."""
    resolver = predictor.link_resolver
    dataset_links = DatasetLinks(dataset, resolver) if resolver else None
    chunks = [(np.empty((0, len(predictor.model.classes)), np.float32), np.empty(0, int))]
    for rows in iter_node_chunks(np.flatnonzero(dataset.split.new_node_mask)):
        links = dataset_links.resolve_links(rows) if dataset_links else None
        band_keys = links.compute_band_keys() if links else np.zeros(len(rows), int)
        chunks.append((predictor.compute_outputs(dataset.features[rows], links), band_keys))
    return NewNodePredictions(*map(np.concatenate, zip(*chunks, strict=True)))


def write_predictions(
    path: Path,
    dataset: Dataset,
    training_data: TrainingData,
    graph_logits: Tensor,
    predictor: Predictor,
    new_nodes: NewNodePredictions,
) -> MetricsBySplit:
    """Write the file, and return its metrics on the graph's validation and test nodes.

    Args:
        path: The output file.
        dataset: Supplies the ids and the split.
        training_data: Supplies the labels. A training node's prediction is its label.
        graph_logits: Predictions for the graph's nodes, shape (graph_node_count, class_count).
        predictor: Supplies the classes, and the decision rule for the held-out nodes.
        new_nodes: The result of `predict_new_nodes`.
    """
    val_nodes = training_data.val_nodes
    val_labels = training_data.get_labels(val_nodes)
    noise = fit_label_noise(
        training_data.task, [(graph_logits[val_nodes].float().cpu().numpy(), val_labels)]
    )
    val_probabilities = noise.compute_probabilities(training_data.task, graph_logits[val_nodes])
    assignments = dataset.split.assignments
    labels = training_data.encode_dataset_labels(dataset)
    validation_set = ValidationSet(val_probabilities, val_labels)
    head = training_data.task.fit_head(validation_set, training_data.class_prior)
    graph_columns = create_output_columns(predictor.classes, head)
    scorers = {key: create_scorer(predictor.classes, head) for key in _SPLIT_ID_BY_METRICS_KEY}
    column_chunks = []
    for nodes in iter_node_chunks(training_data.graph_nodes):
        rows = training_data.dataset_indices[nodes]
        probabilities = noise.compute_probabilities(training_data.task, graph_logits[nodes])
        for key, split_id in _SPLIT_ID_BY_METRICS_KEY.items():
            in_split = assignments[rows] == split_id
            scorers[key].add_batch(probabilities[in_split], labels[rows[in_split]])
        is_train = assignments[rows] == TRAIN
        train_labels = training_data.get_labels(nodes[is_train])
        column_chunks.append(graph_columns.build_with_labels(probabilities, is_train, train_labels))
    new_node_columns = create_output_columns(predictor.classes, predictor.head)
    column_chunks.append(
        new_node_columns.build(new_nodes.probabilities.astype(np.float64), new_nodes.band_keys)
    )

    # The chunks hold the graph's rows, then the held-out rows.
    table = pa.Table.from_batches(map(pa.record_batch, column_chunks))
    table = table.take(dataset.split.new_node_mask.argsort(stable=True).argsort())
    table = table.append_column("split", pa.array(SPLIT_NAMES).take(assignments))
    id_columns = dataset.get_id_columns("row", table.column_names)
    table = pa.table(id_columns | dict(zip(table.column_names, table.columns, strict=True)))
    with atomic.replace_file(path) as temporary_path:
        pyarrow.parquet.write_table(table, temporary_path)
    return {key: scorer.compute_metrics() for key, scorer in scorers.items()}
