"""After evaluation, put the rows and labels that it withheld into the model files.

The reported metrics come from models that saw no test label. The files are then built again with
the same settings, calibration, link network and decision rule:

- The link vectors cover every node, and every usable label.
- The base network is retrained on the usable labels. Under a random split it leaves out the
  held-out test nodes, on which `evaluate --against` compares two models.

Every label is usable, except the test labels of a predefined split or a named benchmark. Such a
split also keeps its base network, unless it has timestamps: its validation rows are then the newest
that the network may learn from.
"""

import logging
from dataclasses import replace

import numpy as np

from cmlp_dgl.contrastive.kernels import to_device
from cmlp_dgl.data import catalog
from cmlp_dgl.data.dataset import Dataset
from cmlp_dgl.data.splits import TEST, TRAIN, UNASSIGNED, VAL
from cmlp_dgl.inference.split_metrics import SCORES_BEFORE_REFIT_KEY, MetricsBySplit
from cmlp_dgl.links.extension import add_dataset_rows
from cmlp_dgl.training.training_data import TrainingData
from runtime.modelfile.links import LinkModel
from runtime.modelfile.model import ModelFile

from .assembly import AssembledModels
from .base import TrainingResult
from .retraining import retrain_network

log = logging.getLogger(__name__)

_LARGE_METRICS = ("confusion", "precision_recall")  # not stored in a model file


def refit_models(
    dataset: Dataset,
    training_data: TrainingData,
    result: TrainingResult,
    models: AssembledModels,
    scores: MetricsBySplit,
    new_node_probabilities: np.ndarray,
) -> AssembledModels:
    """Return `models` with the withheld rows and labels added, as the module describes.

    Args:
        dataset: The data and its split.
        training_data: What `models` were trained on.
        result: Supplies the teachers' logits and the plan for retraining.
        models: The evaluated models.
        scores: Their metrics. A file stores those that can no longer be measured on it.
        new_node_probabilities: Their predictions for the held-out rows.
    """
    # A row without a usable label trains on this prediction.
    probabilities = np.empty((len(dataset.labels), len(training_data.class_indices)), np.float32)
    graph_probabilities = training_data.task.compute_probabilities(result.graph_logits.float())
    probabilities[~dataset.split.new_node_mask] = graph_probabilities.cpu().numpy()
    probabilities[dataset.split.new_node_mask] = new_node_probabilities
    network = models.network
    base_model = models.base_model
    base_dataset = dataset
    if result.retraining_plan and (dataset.timestamps is not None or not _has_fixed_split(dataset)):
        base_dataset = _expand_split(dataset, keep_new_test_nodes=True)
        refit_data = TrainingData.from_dataset(base_dataset, training_data.device, training_data)
        trained_nodes = refit_data.train_nodes
        refit_data.train_nodes = np.flatnonzero(refit_data.labels >= 0)
        targets = to_device(probabilities[refit_data.dataset_indices], refit_data.device)
        network = retrain_network(
            network,
            result.retraining_plan,
            refit_data,
            refit_data.set_train_labels(targets),
            trained_nodes,
        )
        base_model = replace(base_model, tensors=network.to_model_file(base_model.classes).tensors)
    linked_model = models.linked_model
    linked_dataset = _expand_split(dataset, keep_new_test_nodes=False)
    if linked_model and linked_model.links:
        log.info("Adding all rows to the link vectors")
        links = _add_withheld_rows(
            linked_model.links, dataset, linked_dataset, training_data, probabilities
        )
        linked_model = replace(linked_model, tensors=base_model.tensors, links=links)
        linked_model = _store_scores(linked_model, base_dataset, scores, "linked_node")
    base_model = _store_scores(base_model, base_dataset, scores)
    models = replace(models, network=network, base_model=base_model, linked_model=linked_model)
    return models.add_row_filters(base_dataset, linked_dataset, training_data)


def _add_withheld_rows(
    links: LinkModel,
    dataset: Dataset,
    expanded_dataset: Dataset,
    training_data: TrainingData,
    probabilities: np.ndarray,
) -> LinkModel:
    """Return `links` updated with the held-out rows, and with the labels of `expanded_dataset`."""
    target = dataset.target
    labels = target.to_indicators(
        training_data.encode_dataset_labels(dataset), probabilities.shape[1]
    )
    is_labeled = np.isin(expanded_dataset.split.assignments, (TRAIN, VAL))
    is_labeled &= target.compute_learnable_mask(dataset.labels, training_data.class_indices)
    targets = np.where(is_labeled[:, None], labels, probabilities)
    row_mask = dataset.split.new_node_mask | (is_labeled & (dataset.split.assignments != TRAIN))
    return add_dataset_rows(links, dataset, row_mask, targets, is_labeled)


def _store_scores(
    model: ModelFile, base_dataset: Dataset, scores: MetricsBySplit, *other_keys: str
) -> ModelFile:
    """Store the scores of `other_keys`, and of each test split that `base_dataset` has lost."""
    lost_keys = [
        key
        for key, is_new in (("test", False), ("new_node", True))
        if not len(base_dataset.split.get_nodes(TEST, is_new=is_new))
    ]
    stored_scores = {
        key: {name: value for name, value in metrics.items() if name not in _LARGE_METRICS}
        for key in (*lost_keys, *other_keys)
        if (metrics := scores[key])
    }
    return replace(model, training={SCORES_BEFORE_REFIT_KEY: stored_scores})


def _has_fixed_split(dataset: Dataset) -> bool:
    """Return whether the test labels must stay out of the model files."""
    return dataset.split.is_predefined or dataset.name in catalog.NAMED_DATASETS


def _expand_split(dataset: Dataset, *, keep_new_test_nodes: bool) -> Dataset:
    """Return `dataset` with all rows in the graph, and each usable label in TRAIN or VAL.

    With `keep_new_test_nodes`, the held-out test nodes stay held out, unless the split is generated
    and temporal. A fixed split then holds out all its test nodes, whose history features may
    contain earlier test labels.
    """
    split = dataset.split
    assignments = split.assignments
    if _has_fixed_split(dataset):
        new_node_mask = (assignments == TEST) & keep_new_test_nodes
    else:
        new_node_mask = split.new_node_mask & (assignments == TEST)
        new_node_mask &= keep_new_test_nodes and dataset.timestamps is None
        is_added = (assignments == TEST) & ~new_node_mask
        if not new_node_mask.any():  # else a labeled row without a split may duplicate a kept one
            is_added |= (assignments == UNASSIGNED) & (dataset.labels >= 0)
        assignments = np.where(is_added, VAL, assignments).astype(np.int8)
    return replace(
        dataset, split=replace(split, assignments=assignments, new_node_mask=new_node_mask)
    )
