"""Evaluate a model on the validation and test splits of its training dataset."""

from typing import Any

import numpy as np

from cmlp_dgl.data import splits
from cmlp_dgl.data.dataset import Dataset
from cmlp_dgl.metrics.label_encoding import encode_dataset_labels
from cmlp_dgl.metrics.scorers import create_scorer
from runtime import Predictor
from runtime.links.resolver import ResolvedLinks
from runtime.modelfile.regression_head import RegressionHead

from .link_inputs import DatasetLinks

MetricsBySplit = dict[str, dict[str, Any] | None]
# In `ModelFile.training`: the metrics of the splits whose rows the file has absorbed since.
SCORES_BEFORE_REFIT_KEY = "scores_before_refit"
DATASET_BATCH_SIZE = 4096  # nodes per forward pass

# By key in metrics.json: (split assignment, is_new, uses_links).
_EVALUATION_SPLITS = {
    "val": (splits.VAL, False, False),
    "val_new_node": (splits.VAL, True, False),
    "test": (splits.TEST, False, False),
    "new_node": (splits.TEST, True, False),
    "val_linked_node": (splits.VAL, True, True),
    "linked_node": (splits.TEST, True, True),
}


def get_interval_masses(predictor: Predictor, links: ResolvedLinks | None) -> np.ndarray | None:
    """Return a scorer's `interval_masses` for rows with `links`, or None if its default applies."""
    if links and isinstance(predictor.head, RegressionHead):
        return predictor.head.get_row_masses(links.compute_band_keys())
    return None


def compute_split_metrics(
    predictor: Predictor, dataset: Dataset, base_predictor: Predictor | None = None
) -> MetricsBySplit:
    """Compute the metrics of validation and test nodes: in the graph, new, and new with links.

    Args:
        predictor: The model, with or without links.
        dataset: The dataset that it was trained on.
        base_predictor: The same model without links, which has its own decision rule. If given, it
            predicts the splits that use no links.

    Returns:
        The metrics by split. A split is None if it is empty, or needs links that the model lacks.
    """
    labels = encode_dataset_labels(predictor, dataset)
    dataset_links = (
        DatasetLinks(dataset, predictor.link_resolver) if predictor.link_resolver else None
    )
    metrics_by_split: MetricsBySplit = dict.fromkeys(_EVALUATION_SPLITS)
    for split, (assignment, is_new, uses_links) in _EVALUATION_SPLITS.items():
        if uses_links and not dataset_links:
            continue
        split_predictor = predictor if uses_links else base_predictor or predictor
        split_links = dataset_links if uses_links else None
        node_indices = dataset.split.get_nodes(assignment, is_new=is_new)
        scorer = create_scorer(split_predictor.classes, split_predictor.head)
        for start in range(0, len(node_indices), DATASET_BATCH_SIZE):
            batch_indices = node_indices[start : start + DATASET_BATCH_SIZE]
            links = split_links.resolve_links(batch_indices) if split_links else None
            probabilities = split_predictor.compute_outputs(dataset.features[batch_indices], links)
            interval_masses = get_interval_masses(split_predictor, links)
            scorer.add_batch(probabilities, labels[batch_indices], interval_masses)
        metrics_by_split[split] = scorer.compute_metrics()
    return metrics_by_split
