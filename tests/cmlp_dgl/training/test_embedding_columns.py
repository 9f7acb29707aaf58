"""An embedding column does not change the scaling, bins or boosted targets of the other columns."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch

from cmlp_dgl import Config, Tables
from cmlp_dgl.contrastive.kernels import multiply_with_dropout
from cmlp_dgl.data import sources
from cmlp_dgl.teachers import ensemble
from cmlp_dgl.training import boosted_targets, defaults
from cmlp_dgl.training.bins import QuantileBins
from cmlp_dgl.training.features import get_dense_batch
from cmlp_dgl.training.profile import DatasetProfile
from cmlp_dgl.training.training_data import TrainingData

ROW_COUNT = 1200
AMOUNTS = np.random.default_rng(0).normal(size=ROW_COUNT)
VECTORS = np.random.default_rng(1).normal(size=(ROW_COUNT, 384))
WORDS = ["".join(word) for word in np.random.default_rng(2).choice([*"abcdefgh"], (300, 5))]
TEXTS = [" ".join(words) for words in np.random.default_rng(3).choice(WORDS, (ROW_COUNT, 12))]


def load_training_data(**columns):
    row_indices = np.arange(ROW_COUNT)
    table = pd.DataFrame({"id": row_indices, "y": row_indices % 2, "amount": AMOUNTS, **columns})
    dataset = sources.load_dataset(Tables(table, label="y"), Config())
    return TrainingData.from_dataset(dataset, torch.device("cpu"))


def fit_bins(training_data):
    features = training_data.build_features(training_data.scaling)
    return QuantileBins.fit(features, training_data.graph_nodes, 8)


@pytest.mark.parametrize("width", [32, 384])
def test_embedding_is_not_binned_and_numeric_column_keeps_its_bins(width):
    expected = fit_bins(load_training_data())
    bins = fit_bins(load_training_data(embedding=list(VECTORS[:, :width])))
    assert bins.feature_indices.tolist() == [0] * 8
    assert bins.lower_edges == pytest.approx(expected.lower_edges)


@pytest.mark.parametrize("width", [4, 16])
def test_narrow_vector_is_binned_like_numeric_columns(width):
    bins = fit_bins(load_training_data(measurements=list(VECTORS[:, :width])))
    assert len(set(bins.feature_indices)) == 1 + width


def test_mostly_missing_embedding_does_not_change_the_scale_of_a_category():
    colors = np.resize(["red", "green", "blue"], ROW_COUNT)
    cells = [0.05 * row if i % 5 < 2 else None for i, row in enumerate(VECTORS[:, :64])]
    expected = load_training_data(color=colors).scaling.scale
    scaling = load_training_data(color=colors, embedding=cells).scaling
    assert scaling.scale[~scaling.schema.embedding_mask] == pytest.approx(expected)


@pytest.mark.parametrize("columns", [{"text": TEXTS}, {}], ids=["words", "numbers"])
def test_embedding_does_not_change_the_profile_scaling_or_normalized_rows(columns):
    expected = load_training_data(**columns)
    actual = load_training_data(**columns, embedding=list(VECTORS[:, :64]))
    profile = DatasetProfile.from_training_data(actual)
    assert profile.is_bag_of_words == actual.scaling.is_sparse == bool(columns)
    profile = replace(profile, feature_count=profile.feature_count - 64, embedding_feature_count=0)
    assert vars(profile) == pytest.approx(vars(DatasetProfile.from_training_data(expected)))

    def get_rows(training_data):
        scaling = training_data.scaling.rescale_to_row_length(3).apply_idf_weights(1)
        features = training_data.build_features(scaling)
        normalized_rows = sp.csr_matrix(features.get_normalized_rows(np.arange(50))).toarray()
        rows = np.vstack([get_dense_batch(features, np.arange(50)), normalized_rows])
        return rows[:, ~scaling.schema.embedding_mask]

    np.testing.assert_allclose(get_rows(actual), get_rows(expected), atol=1e-5)


def test_sparse_rows_with_an_embedding_multiply_like_dense_rows():
    training_data = load_training_data(text=TEXTS, embedding=list(VECTORS[:, :64]))
    scaling = training_data.scaling
    nodes = np.arange(50)
    rows = scaling.apply(training_data.raw_features[training_data.dataset_indices[nodes]].toarray())
    batch = training_data.build_features(scaling).get_batch(nodes)
    weight = torch.randn(rows.shape[1], 3, requires_grad=True)
    products = [multiply_with_dropout(batch, weight), torch.from_numpy(rows) @ weight]
    gradients = [torch.autograd.grad(product.square().mean(), weight) for product in products]
    torch.testing.assert_close(*products, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_boosted_targets_learn_from_numeric_column_and_embedding():
    training_data = load_training_data(embedding=list(VECTORS[:, :100]))
    profile = DatasetProfile.from_training_data(training_data)
    assert defaults.is_in_regimes(profile, "suits_boosted_targets")
    rows = training_data.dataset_indices[training_data.graph_nodes]
    # Either condition alone has an accuracy of 0.75.
    labels = (np.abs(AMOUNTS[rows]) < 0.67) & (VECTORS[rows, :100].sum(1) > 0)
    targets = torch.eye(2)[labels.astype(int)]
    features = training_data.build_features(training_data.scaling)
    probabilities = boosted_targets.compute_boosted_targets(
        training_data.task, features, targets, np.arange(800), 0
    )
    assert np.mean(probabilities.argmax(1).numpy()[800:] == labels[800:]) > 0.83


def test_tree_teacher_learns_a_threshold_beside_an_embedding():
    training_data = load_training_data(y=np.abs(AMOUNTS) < 0.67, embedding=list(VECTORS))
    profile = DatasetProfile.from_training_data(training_data)
    _, description = ensemble.train_ensemble(training_data, profile, ["trees"], seed=0)
    (tree_metrics,) = (row for row in description["table"] if row["teacher"] == "trees")
    assert tree_metrics["val_accuracy"] > 0.9
