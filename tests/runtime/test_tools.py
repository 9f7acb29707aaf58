"""`Predictor` with pickle, joblib and scikit-learn."""

import pickle

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.inspection import permutation_importance
from sklearn.metrics import get_scorer, roc_auc_score
from sklearn.model_selection import TunedThresholdClassifierCV

from runtime import InputError, ModelFileError, Predictor
from tests.support import make_random_model


def test_predictor_pickles_without_its_file_and_loads_from_bytes(tables):
    predictor = Predictor(tables.model, backend="numpy")
    file_bytes = tables.model.read_bytes()
    expected = predictor.predict_proba(tables.records)
    tables.model.rename(moved_path := tables.model.with_name("moved"))
    try:
        worker_results = joblib.Parallel(2)(
            joblib.delayed(predictor.predict_proba)(tables.records) for _ in range(2)
        )
    finally:
        moved_path.rename(tables.model)
    copies = pickle.loads(pickle.dumps(predictor)), Predictor(file_bytes)
    for probabilities in (
        *worker_results,
        *(copy.predict_proba(tables.records) for copy in copies),
    ):
        np.testing.assert_allclose(probabilities, expected, atol=1e-5)
    with pytest.raises(ModelFileError, match="truncated"):
        Predictor(file_bytes[:-1])


def test_scikit_learn_scorers_and_threshold_tuning_accept_predictor():
    model = Predictor(make_random_model(classes=2))
    x = np.random.default_rng(0).normal(size=(400, 12))
    probabilities = model.predict_proba(x)[:, 1]
    y = np.where(probabilities > np.quantile(probabilities, 0.9), "c1", "c0")
    assert get_scorer("roc_auc")(model, x, y) == roc_auc_score(y, probabilities) == 1
    assert get_scorer("accuracy")(model, x, y) == model.score(x, y) < 0.95
    for options in ({}, {"cv": "prefit", "refit": False}):
        assert TunedThresholdClassifierCV(model, **options).fit(x, y).score(x, y) > 0.97


def test_score_rejects_labels_of_another_row_count():
    predictor = Predictor(make_random_model(), backend="numpy")
    with pytest.raises(InputError, match="expected y to have 5 rows, as X has, got 1"):
        predictor.score(np.zeros((5, 12)), ["c0"])


def test_permutation_importance_accepts_predictor_and_frame(tables):
    frame = pd.DataFrame(tables.records)
    result = permutation_importance(
        Predictor(tables.model), frame, frame.page_type, scoring="neg_log_loss", n_repeats=2
    )
    importance = dict(zip(frame, result.importances_mean, strict=True))
    assert importance["id"] == 0 < importance["page_name"]
