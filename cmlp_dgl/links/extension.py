"""Add a dataset's withheld rows and labels to a link model, by the runtime's update."""

from dataclasses import replace
from typing import Any

import numpy as np

from cmlp_dgl.data.dataset import Dataset
from cmlp_dgl.inference.link_inputs import DatasetLinks
from cmlp_dgl.training.features import iter_node_chunks
from runtime.aggregation.updates import LinkUpdater
from runtime.links.resolver import LinkResolver
from runtime.modelfile.links import LinkModel


def add_dataset_rows(
    links: LinkModel,
    dataset: Dataset,
    row_mask: np.ndarray,
    probabilities: np.ndarray,
    is_labeled: np.ndarray,
) -> LinkModel:
    """Return `links` with the rows in `row_mask`: the graph's labels, then the held-out nodes.

    Args:
        links: The model of the training graph.
        dataset: Supplies the ids, features and links.
        row_mask: Shape (row_count,).
        probabilities: Each row's label or else its prediction, shape (row_count, class_count).
        is_labeled: Shape (row_count,).
    """
    resolver = LinkResolver(links)
    updater = LinkUpdater(links, resolver)
    added_split = replace(dataset.split, new_node_mask=row_mask)
    dataset_links = DatasetLinks(replace(dataset, split=added_split), resolver)
    labels = probabilities * is_labeled[:, None]

    def get_ids(rows: np.ndarray) -> Any:
        return rows.tolist() if dataset.ids is None else dataset.ids.take(rows).to_pylist()

    # These rows are spread over the training period, so their labels are not recent.
    for rows in iter_node_chunks(np.flatnonzero(row_mask & ~dataset.split.new_node_mask)):
        row_links = dataset_links.resolve_links(rows)
        updater.apply_update(
            updater.prepare_labels(
                get_ids(rows), row_links, labels[rows], is_labeled[rows], is_recent=False
            )
        )
    new_rows = np.flatnonzero(row_mask & dataset.split.new_node_mask)
    if dataset.timestamps is not None:
        new_rows = new_rows[dataset.timestamps[new_rows].argsort(kind="stable")]
    for rows in iter_node_chunks(new_rows):
        update = updater.prepare_nodes(
            get_ids(rows),
            dataset.features[rows],
            probabilities[rows],
            dataset_links.resolve_links(rows),
            labels[rows],
            is_labeled[rows],
        )
        updater.apply_update(update)
    return replace(updater.to_link_model(), graph_node_count=links.graph_node_count)
