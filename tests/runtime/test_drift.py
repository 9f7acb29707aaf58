"""`DriftMonitor` on the term frequencies of a category column, and on numbers with ties."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp

from runtime import Predictor
from runtime.encoders.category import CategoryEncoder
from runtime.encoders.preprocessor import Preprocessor
from runtime.tools import drift, histograms
from tests.support import make_random_model


def find_drift(training_codes, *blocks, **options):
    training_cells = [f"k{code}" for code in training_codes]
    preprocessor = Preprocessor([CategoryEncoder.fit("shop", training_cells, min_cell_count=2)])
    terms = preprocessor.transform([training_cells]).sparse_features
    features = sp.csr_matrix((terms.data, terms.indices, terms.indptr), terms.shape)
    extra_tensors = histograms.compute_training_statistics(features, preprocessor, is_sparse=True)
    model = SimpleNamespace(
        extra_tensors=extra_tensors,
        preprocessor=preprocessor,
        widths=[preprocessor.feature_count],
        links=None,
    )
    monitor = drift.DriftMonitor(model)
    for codes in blocks:
        monitor.add_rows(preprocessor.transform([[f"k{code}" for code in codes]]), **options)
    return monitor.find_drift()


@pytest.mark.parametrize("step", [2, 5])
def test_monitor_reports_vanished_categories(step):
    rng = np.random.default_rng(0)
    (result,) = find_drift(
        rng.integers(200, size=4000), step * rng.integers(200 // step, size=5000)
    )
    assert result.column == "shop"
    assert result.distance == pytest.approx(1 - 1 / step, abs=0.08)


@pytest.mark.parametrize("batch_size", [20, 20_000])
@pytest.mark.parametrize(("category_count", "exponent"), [(200, 0), (5000, 0), (20_000, 1)])
def test_monitor_ignores_sampling_noise(category_count, exponent, batch_size):
    weights = np.arange(1.0, category_count + 1) ** -exponent
    codes = np.random.default_rng(0).choice(
        category_count, 3000 + batch_size, p=weights / weights.sum()
    )
    assert find_drift(codes[:3000], codes[3000:]) == []


def test_monitor_weights_sampled_blocks_by_their_size():
    rng = np.random.default_rng(0)
    training_codes = rng.integers(20, size=4000)
    sorted_codes = np.sort(rng.integers(20, size=33_000))
    assert find_drift(training_codes, *np.split(sorted_codes, [32_000]), max_row_count=1000) == []
    shifted_blocks = [rng.integers(10, size=32_000), rng.integers(20, size=1000)]
    (result,) = find_drift(training_codes, *shifted_blocks, max_row_count=1000)
    assert result.distance == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("frequent_value", "rare_value", "new_value"), [(1, 0, 0), (0, 1, 1), (0, 1, -999), (7, 7, 0)]
)
def test_monitor_reports_replacement_of_frequent_value(frequent_value, rare_value, new_value):
    x = np.where(np.arange(1000) % 20, frequent_value, rare_value).astype(np.float32)[:, None]
    extra_tensors = histograms.compute_training_statistics(x, None, is_sparse=False)
    model = replace(make_random_model(features=1), extra_tensors=extra_tensors)
    predictor = Predictor(model, "cpu", backend="numpy")
    assert predictor.drift(x) == []
    (result,) = predictor.drift(np.full_like(x, new_value))
    assert ("lower" if new_value < frequent_value else "higher") in result.problem
