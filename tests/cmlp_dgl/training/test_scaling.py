"""Fitting, reweighting and applying `FeatureScaling`."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from cmlp_dgl import Config, Tables
from cmlp_dgl.data import sources
from cmlp_dgl.training.scaling import fit_feature_scaling

# The columns are continuous, binary, a rare count, and constant. The last row is not fitted on.
FEATURES = np.array([[1, 1, 0, 7], [3, 1, 0, 7], [5, 1, 2, 7], [7, 0, 0, 7], [900, 9, 9, 9]], "f")


def fit_array_scaling(features):
    return fit_feature_scaling(features, np.arange(features.shape[0]))


def fit_table_scaling(**columns):
    row_count = len(next(iter(columns.values())))
    table = pd.DataFrame({"id": range(row_count), "y": np.arange(row_count) % 2, **columns})
    dataset = sources.load_dataset(Tables(table, label="y"), Config())
    return fit_feature_scaling(dataset.features, np.arange(row_count), dataset.preprocessor)


@pytest.mark.parametrize("to_matrix", [np.asarray, sp.csr_matrix])
def test_continuous_features_are_standardized_and_indicators_stay_uncentered(to_matrix):
    scaling = fit_feature_scaling(to_matrix(FEATURES), np.arange(4))
    scaled = sp.csr_matrix(scaling.apply(to_matrix(FEATURES[:4]))).toarray()
    median_magnitude = 1.5  # of the two indicators' non-zero values, 1 and 2
    np.testing.assert_allclose(scaled[:, 0], np.array([-3, -1, 1, 3]) / 5**0.5, rtol=1e-6)
    np.testing.assert_allclose(scaled[:, 1:3], FEATURES[:4, 1:3] / median_magnitude, rtol=1e-6)
    assert not scaled[:, 3].any()
    assert scaling.row_length == pytest.approx(np.sqrt(np.square(scaled).sum(1).mean()))


def test_feature_with_large_mean_is_standardized_without_cancellation():
    features = 1e9 + np.array([[-1.0], [1.0]])
    assert fit_array_scaling(features).apply(features).ravel().tolist() == [-1, 1]


def test_idf_weights_preserve_row_length_and_rescaling_sets_it():
    features = sp.random(300, 200, 0.05, "csr", random_state=0, data_rvs=np.ones)
    scaling = fit_array_scaling(features)
    rarest_word = scaling.density.argmin()
    commonest_word = scaling.density.argmax()
    idf_scaling = scaling.apply_idf_weights(1)
    assert scaling.is_bag_of_words
    assert idf_scaling.scale[rarest_word] > idf_scaling.scale[commonest_word]
    assert idf_scaling.row_length == pytest.approx(scaling.row_length)
    rescaled = scaling.rescale_to_row_length(2).apply(features)
    assert sp.linalg.norm(rescaled) == pytest.approx(2 * 300**0.5, 1e-4)


def test_dead_embedding_components_get_zero_scale():
    embeddings = 0.05 * np.random.default_rng(0).normal(size=(200, 40))
    embeddings[:, 1] *= 1e-32
    embeddings[:, 2] = 1e-7 * embeddings[:, 2] + 0.3
    embeddings[:, 3] = 1e-7 * embeddings[:, 3].clip(0.03) - 3e-9  # mostly zero
    array_scaling = fit_array_scaling(embeddings)
    table_scaling = fit_table_scaling(embedding=list(embeddings[:, :8]))
    for scaling in (array_scaling, table_scaling):
        assert np.flatnonzero(scaling.scale == 0).tolist() == [1, 2, 3]


def test_continuous_feature_in_a_tiny_unit_gets_nonzero_scale():
    features = np.random.default_rng(0).normal(size=(200, 40))
    assert fit_array_scaling(features[:, :3] * [1e-9, 1, 1e6]).scale.all()
    assert fit_array_scaling(features * 1e-9).scale.all()


def test_bag_of_words_is_detected_for_text_and_not_for_categories():
    codes = np.random.default_rng(0).integers(120, size=(4, 1500))
    categories = {f"c{index}": [f"v{code}" for code in row] for index, row in enumerate(codes)}
    titles = [" ".join(f"w{code}x" for code in row) for row in codes.T]
    assert not fit_table_scaling(**categories).is_bag_of_words
    assert not fit_array_scaling(np.eye(120)[codes[0]]).is_bag_of_words
    assert fit_table_scaling(title=titles).is_bag_of_words


def test_scale_does_not_reveal_the_value_of_a_single_row():
    features = np.eye(5)[:, :3]
    scales = [fit_array_scaling(features * [1, 1, value]).scale for value in (917, 1003)]
    assert np.array_equal(*scales)
