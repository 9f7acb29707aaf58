"""Predict the rows of a dataset, an array file or a table, and pair them with their labels."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cmlp_dgl.config import Config
from cmlp_dgl.data import multilabel
from cmlp_dgl.data.dataset import Dataset
from cmlp_dgl.data.readers import arrays
from cmlp_dgl.data.tables import arrow_columns, total_rows
from cmlp_dgl.metrics.label_encoding import (
    LabelEncoder,
    create_column_encoder,
    encode_dataset_labels,
)
from cmlp_dgl.metrics.scorers import Scorer, create_scorer
from runtime import InputError, Predictor
from runtime.errors import Argument, RowError
from runtime.tools.drift import Drift

from .batch_prediction import ChunkDriftMonitor, PredictedChunk, predict_chunks
from .input_chunks import IdColumn
from .input_file import InputFile, locate_row_error
from .link_inputs import DatasetLinks
from .split_metrics import (
    DATASET_BATCH_SIZE,
    get_interval_masses,
)
from .training_row_filter import (
    TrainingRowFilter,
)

log = logging.getLogger(__name__)


class _LabeledChunk(NamedTuple):
    chunk: PredictedChunk
    labeled_mask: np.ndarray  # (row_count,)
    labels: np.ndarray  # as `LabelEncoder` returns them


class ScoredRows(NamedTuple):
    """One model's predictions for every input row, labeled or not."""

    scorer: Scorer
    labeled_mask: np.ndarray  # (row_count,)
    statuses: np.ndarray  # (row_count,), from `TrainingRowFilter.compute_statuses`
    drifts: list[Drift]


def is_training_dataset(predictor: Predictor, dataset: Dataset) -> bool:
    """Return whether `dataset`, with its split, is the one that `predictor` was trained on."""
    return bool(dataset.compute_fingerprint() == predictor.training.get("data"))


def score_rows(
    predictor: Predictor, input_file: InputFile, dataset: Dataset | None, config: Config
) -> ScoredRows:
    """Predict every row of `dataset` or, if that is None, of `input_file`.

    `config` has the label settings.

    Raises:
        InputError: The input is unreadable, or a row or its label is invalid.
    """
    if dataset:
        labeled_chunks = _predict_dataset_chunks(predictor, dataset)
    elif input_file.is_array_file:
        labeled_chunks = _predict_array_chunks(predictor, input_file, config)
    else:
        labeled_chunks = _predict_table_chunks(predictor, input_file, config)
    scorer = create_scorer(predictor.classes, predictor.head)
    row_filter = TrainingRowFilter(predictor.model)
    drift_monitor = ChunkDriftMonitor(predictor)
    labeled_masks = []
    for chunk, labeled_mask, labels in labeled_chunks:
        scorer.add_batch(chunk.probabilities, labels, chunk.interval_masses)
        labeled_masks.append(labeled_mask)
        row_filter.add_chunk(chunk, labels, labeled_mask)
        drift_monitor.add_chunk(chunk)
    return ScoredRows(
        scorer=scorer,
        labeled_mask=np.concatenate(labeled_masks),
        statuses=row_filter.compute_statuses(),
        drifts=drift_monitor.find_drift(),
    )


def _predict_dataset_chunks(predictor: Predictor, dataset: Dataset) -> Iterator[_LabeledChunk]:
    """Predict each node. Only the training dataset's held-out nodes can use their links."""
    labels = encode_dataset_labels(predictor, dataset)
    dataset_links = None
    if predictor.link_resolver and is_training_dataset(predictor, dataset):
        dataset_links = DatasetLinks(dataset, predictor.link_resolver)
    elif predictor.link_resolver:
        log.warning(
            "%s is not the training dataset, so its node indices are not the model's, and its "
            "edges are ignored. To score rows with links, pass them with %s",
            dataset.name,
            Argument("edges"),
        )
    linked_indices = np.where(dataset.split.new_node_mask, np.arange(len(labels)), -1)
    for start in range(0, len(labels), DATASET_BATCH_SIZE):
        row_slice = slice(start, start + DATASET_BATCH_SIZE)
        features = dataset.features[row_slice]
        ids = IdColumn.from_row_range(start, features.shape[0])
        links = dataset_links.resolve_links(linked_indices[row_slice]) if dataset_links else None
        chunk = PredictedChunk(features, ids, predictor.compute_outputs(features, links))
        chunk.interval_masses = get_interval_masses(predictor, links)
        yield _LabeledChunk(chunk, dataset.labels[row_slice] >= 0, labels[row_slice])


def _predict_array_chunks(
    predictor: Predictor, input_file: InputFile, config: Config
) -> Iterator[_LabeledChunk]:
    labeled_mask, labels = _read_array_labels(predictor, input_file.path, config)
    for chunk in predict_chunks(predictor, input_file):
        row_indices = chunk.ids.values.to_numpy()
        yield _LabeledChunk(chunk, labeled_mask[row_indices], labels[row_indices])


def _read_array_labels(
    predictor: Predictor, path: Path, config: Config
) -> tuple[np.ndarray, np.ndarray]:
    """Return (labeled_mask, labels) for all rows of an array file."""
    with arrays.open_arrays(path) as archive:
        row_count = arrays.get_features(path, archive).shape[0]
        raw_labels = arrays.get_labels(path, archive)
    is_multilabel = predictor.head.is_multilabel
    if row_count != (len(raw_labels) if is_multilabel else raw_labels.size):
        raise InputError(
            f"{path}: expected labels for {row_count} feature rows, got labels of shape "
            f"{raw_labels.shape}"
        )
    if not is_multilabel:
        return create_column_encoder(predictor, config).encode_cells(raw_labels.ravel().tolist())
    labels = multilabel.encode_label_matrix(str(path), raw_labels)
    label_encoder = LabelEncoder(predictor.classes, config)
    return labels.class_indices >= 0, label_encoder.encode_node_labels(labels)


def _predict_table_chunks(
    predictor: Predictor, input_file: InputFile, config: Config
) -> Iterator[_LabeledChunk]:
    training_label_column = predictor.preparation.label_column if predictor.preparation else None
    if not (label_column := input_file.label_column or training_label_column):
        raise InputError(
            "the model stores no label column name: set ", Argument("label"), parameter="label"
        )
    location = f"{input_file.path}, column {label_column!r}"
    label_encoder = create_column_encoder(predictor, config)
    row_offset = 0
    for chunk in predict_chunks(predictor, replace(input_file, label_column=label_column)):
        arrow_columns.check_cell_lengths(location, chunk.label_cells)
        try:
            labeled_mask, labels = label_encoder.encode_column(label_column, chunk.label_cells)
        except RowError as error:
            raise locate_row_error(error, input_file, row_offset) from None
        yield _LabeledChunk(chunk, labeled_mask, labels)
        row_offset += len(labels)
    if predictor.head.kind == "softmax" and labeled_mask[-1:].any() and labels[-1] < 0:
        # A count or a sum of the labels would be scored as a class that the model lacks.
        chunk_offset = row_offset - len(labels)
        total_rows.check_last_id(str(input_file.path), labels, chunk.ids.values, chunk_offset)
    label_encoder.check_any_label_matched(location)
