"""Global importance: what a model's accuracy depends on, and what each class is predicted from.

The first is the increase in log loss without a column or an edge type. The second is the mean of
the contributions that `Predictor.explain_predictions` gives.
"""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from cmlp_dgl.data.dataset import Dataset
from cmlp_dgl.data.splits import VAL
from cmlp_dgl.metrics.label_encoding import encode_dataset_labels
from cmlp_dgl.runs.sample import VerificationSample
from cmlp_dgl.support.sampling import subsample_evenly
from runtime import Predictor
from runtime.encoders.schema import FeatureSchema

from .link_inputs import DatasetLinks

# {"name": ..., "log_loss_gain": ...} for each column or edge type, most important first.
Importances = list[dict[str, Any]]

_MAX_COLUMN_COUNT = 100  # columns that are permuted
_PERMUTATION_COUNT = 3  # per column
_EXPLAINED_ROW_COUNT = 100  # rows at a time, since each may have thousands of contributions
_MAX_NODE_COUNT = 5000  # validation nodes on which edge types are ablated


class ClassContributions(NamedTuple):
    """The rows that are predicted as `label`, and features' mean contributions over all of them."""

    label: Any
    row_count: int
    contributions: list[tuple[str, float]]


def compute_column_importance(predictor: Predictor, sample: VerificationSample) -> Importances:
    """Return the permutation importance (Breiman, 2001) of each column on the rows of `sample`.

    All features of a column are permuted together. Only the `_MAX_COLUMN_COUNT` columns that
    contribute the most variance to the first hidden layer are evaluated.
    """
    stored = sample.features
    features = sp.csr_matrix((stored.data, stored.indices, stored.indptr), stored.shape)
    row_count, feature_count = features.shape
    schema = FeatureSchema.from_preprocessor(predictor.preparation, feature_count)
    column_names, column_by_feature = schema.map_features_to_columns()
    tensors = predictor.model.tensors
    variances = np.asarray(features.power(2).mean(0) - np.square(features.mean(0))).ravel()
    squared_weight_norms = np.square(tensors["hidden.0.weight"]).sum(1)
    contributions = variances * tensors["input.scale"] ** 2 * squared_weight_norms
    column_order = np.argsort(-np.bincount(column_by_feature, contributions))

    def compute_loss(x: sp.csr_matrix) -> float:
        return predictor.head.compute_log_loss(predictor.compute_outputs(x), sample.labels)

    rng = np.random.default_rng(0)
    loss_by_name = {}
    for column_index in column_order[:_MAX_COLUMN_COUNT]:
        column_features = features.multiply(column_by_feature == column_index).tocsr()
        losses = [
            compute_loss(features - column_features + column_features[rng.permutation(row_count)])
            for _ in range(_PERMUTATION_COUNT)
        ]
        loss_by_name[column_names[column_index]] = float(np.mean(losses))
    return _rank_by_loss_increase(loss_by_name, compute_loss(features))


def compute_class_contributions(
    predictor: Predictor, sample: VerificationSample, top_k: int
) -> list[ClassContributions]:
    """Return the `top_k` features that raise each class's log-odds most, largest class first.

    A multi-label row counts for its highest-ranked class. A regression's rows count as "high" or
    "low", compared with the baseline, and the features of "low" are those that lower it most.
    """
    is_regression = predictor.head.kind == "regression"
    row_counts: Counter[Any] = Counter()
    sums_by_label: defaultdict[Any, defaultdict[str, float]] = defaultdict(
        lambda: defaultdict(float)
    )
    for start in range(0, len(sample.labels), _EXPLAINED_ROW_COUNT):
        rows = sample.features[start : start + _EXPLAINED_ROW_COUNT]
        for explanation in predictor.explain_predictions(rows, top_k=None):
            label = explanation.label
            if is_regression:
                label = "high" if explanation.logit > explanation.baseline_logit else "low"
            row_counts[label] += 1
            sums = sums_by_label[label]
            for name, value in explanation.contributions:
                sums[name] += value
    results = []
    for label, row_count in row_counts.most_common():
        sign = -1 if is_regression and label == "low" else 1
        largest_sums = sorted(sums_by_label[label].items(), key=lambda item: -sign * item[1])
        means = [(name, total / row_count) for name, total in largest_sums if sign * total > 0]
        results.append(ClassContributions(label, row_count, means[:top_k]))
    return results


def compute_link_importance(predictor: Predictor, dataset: Dataset) -> Importances:
    """Return the increase in log loss on new validation nodes when each edge type is removed.

    The result is empty for a model without links, or a dataset without such nodes.
    """
    node_indices = dataset.split.get_nodes(VAL, is_new=True)
    if predictor.link_resolver is None or not len(node_indices):
        return []
    node_indices = subsample_evenly(node_indices, _MAX_NODE_COUNT)
    dataset_links = DatasetLinks(dataset, predictor.link_resolver)
    features = dataset.features[node_indices]
    labels = encode_dataset_labels(predictor, dataset)[node_indices]

    def compute_loss(excluded_edge_type: str | None) -> float:
        links = dataset_links.resolve_links(node_indices, excluded_edge_type)
        return predictor.head.compute_log_loss(predictor.compute_outputs(features, links), labels)

    loss_by_name = {edge_type: compute_loss(edge_type) for edge_type in dataset_links.edge_types}
    return _rank_by_loss_increase(loss_by_name, compute_loss(None))


def _rank_by_loss_increase(loss_by_name: dict[str, float], baseline_loss: float) -> Importances:
    names = sorted(loss_by_name, key=lambda name: -loss_by_name[name])
    return [{"name": name, "log_loss_gain": loss_by_name[name] - baseline_loss} for name in names]
