"""Evaluate a trained model through `Predictor`, and write its run directory."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import scipy.sparse as sp
import torch

from cmlp_dgl.config import serialize_toml
from cmlp_dgl.data.dataset import Dataset
from cmlp_dgl.data.splits import SPLIT_NAMES, TEST, VAL
from cmlp_dgl.inference import feature_importance
from cmlp_dgl.inference.split_metrics import compute_split_metrics
from cmlp_dgl.metrics import formatting
from cmlp_dgl.runs.directory import (
    CONFIG_FILE,
    HISTORY_FILE,
    LINKED_MODEL_FILE,
    METRICS_FILE,
    PREDICTIONS_FILE,
    SAMPLE_FILE,
    SPLIT_FILE,
    WEIGHTS_FILE,
    RunDirectory,
    write_json,
)
from cmlp_dgl.runs.sample import VerificationSample
from cmlp_dgl.training.features import NodeFeatures
from cmlp_dgl.training.loop import TrainingState
from cmlp_dgl.training.network import TrainedNetwork
from cmlp_dgl.training.student import Student
from cmlp_dgl.training.training_data import TrainingData
from runtime import Predictor, atomic
from runtime.modelfile.head import Head
from runtime.modelfile.model import ModelFile
from runtime.sparse import SparseRows

from . import predictions
from .assembly import AssembledModels
from .base import Recipe, TrainingResult

# Bounds on the sample that an export is verified against.
_MAX_SAMPLE_NODE_COUNT = 1500
_MAX_SAMPLE_VALUE_COUNT = 4_000_000  # non-zero feature values


def _build_verification_sample(
    dataset: Dataset, training_data: TrainingData, network: TrainedNetwork, head: Head
) -> VerificationSample:
    """Sample validation and test rows, with the probabilities that an export must reproduce."""
    scaling = network.scaling
    nodes = np.flatnonzero(np.isin(dataset.split.assignments, (VAL, TEST)))
    size = min(
        _MAX_SAMPLE_NODE_COUNT, int(_MAX_SAMPLE_VALUE_COUNT / max(scaling.density.sum(), 1)) + 1
    )
    nodes = np.sort(np.random.default_rng(0).permutation(nodes)[:size])
    # On the CPU: a GPU may multiply in TF32, whose rounding would fail the export's check.
    features = NodeFeatures(dataset.features, nodes, scaling, torch.device("cpu"))
    logits = network.copy_to_cpu().compute_logits(features, np.arange(len(nodes)))
    raw = dataset.features[nodes]
    x = sp.csr_matrix(raw.astype(np.result_type(raw.dtype, np.float32)))
    rows = SparseRows(x.data, x.indices, x.indptr, x.shape)
    probabilities = head.add_label_noise(training_data.task.compute_probabilities(logits).numpy())
    return VerificationSample(
        rows, probabilities, training_data.encode_dataset_labels(dataset)[nodes]
    )


def _write_split(path: Path, dataset: Dataset) -> None:
    """Write each node's id, split name and held-out flag to the Parquet file at `path`."""
    split = dataset.split
    table = pa.table(
        {
            **dataset.get_id_columns("id", ["split", "new"]),
            "split": pa.array(SPLIT_NAMES).take(split.assignments),
            "new": split.new_node_mask,
        }
    )
    with atomic.replace_file(path) as temporary_path:
        pyarrow.parquet.write_table(table, temporary_path)


def evaluate_models(
    run_directory: RunDirectory,
    dataset: Dataset,
    training_data: TrainingData,
    result: TrainingResult,
    models: AssembledModels,
) -> tuple[dict[str, Any], np.ndarray]:
    """Score `models` on the validation and test splits, and write predictions.parquet.

    Returns:
        The entries "temperature", "scores" and "link_reliance" of metrics.json, and the
        held-out rows' probabilities.
    """
    device = str(training_data.device)
    base_predictor = Predictor(models.base_model, device, backend="numpy", text_model=False)
    linked_model = models.linked_model
    predictor = base_predictor
    if linked_model:
        predictor = Predictor(linked_model, device, backend="numpy", text_model=False)
    scores = compute_split_metrics(predictor, dataset, base_predictor)
    new_nodes = predictions.predict_new_nodes(predictor, dataset)
    scores |= predictions.write_predictions(
        run_directory / PREDICTIONS_FILE,
        dataset,
        training_data,
        result.graph_logits,
        predictor,
        new_nodes,
    )
    link_importance = feature_importance.compute_link_importance(predictor, dataset)
    metrics = {
        "temperature": result.temperature,
        "link_reliance": link_importance,
        "scores": scores,
    }
    return metrics, new_nodes.probabilities


def write_results(
    run_directory: RunDirectory,
    dataset: Dataset,
    recipe: Recipe,
    student: Student,
    state: TrainingState,
    models: AssembledModels,
    metrics: dict[str, Any],
) -> None:
    """Write the model files and the records of a run. metrics.json, the last, marks it finished.

    Args:
        run_directory: The run.
        dataset: The data and its split.
        recipe: Supplies the user's settings and the diagnostics.
        student: Supplies the resolved settings.
        state: Its final training state.
        models: The files to export.
        metrics: Those of `evaluate_models`, and the run's "seconds".
    """
    config = recipe.config.apply_overrides(asdict(student.settings))
    if not dataset.split.holdout_fraction:  # a non-zero default is data-dependent, and stays unset
        config = replace(config, holdout=0.0)
    scores = metrics["scores"]
    summary = formatting.flatten_summary_metrics(scores)
    summary["purpose"] = "new nodes" if dataset.split.holdout_fraction else "graph"
    summary["temperature"] = metrics["temperature"]
    request = run_directory.read_request()
    training = {
        "dataset": Path(dataset.name).name,
        **summary,
        "scores": formatting.summarize_metrics(scores),
        "data": request.fingerprint,
        "config": replace(config, text_model=None).get_explicit_settings(),  # it may be a path
        "versions": request.versions,
    }
    sample = _build_verification_sample(
        dataset, recipe.training_data, models.network, models.base_model.head
    )

    def save_model(model: ModelFile, file_name: str) -> ModelFile:
        model = replace(model, history=dataset.history, training=training | model.training)
        model.save(run_directory / file_name)
        return model

    save_model(models.base_model, WEIGHTS_FILE)
    if models.linked_model:
        linked_model = save_model(models.linked_model, LINKED_MODEL_FILE)
        predictor = Predictor(linked_model, "cpu", backend="numpy", text_model=False)
        sample = sample.add_random_links(predictor)
    sample.save(run_directory / SAMPLE_FILE)
    _write_split(run_directory / SPLIT_FILE, dataset)
    atomic.write_bytes(run_directory / CONFIG_FILE, serialize_toml(config.get_explicit_settings()))
    write_json(run_directory / HISTORY_FILE, state.history)
    details = {
        "classes_without_training": dataset.get_untrained_classes(),
        "best_epoch": state.get_selected_epoch(student.schedule),
        "homophily": recipe.profile.homophily,
        "graph_helps": None,
        "race": [],
        "candidates": [],
    }
    write_json(run_directory / METRICS_FILE, summary | details | recipe.diagnostics | metrics)
