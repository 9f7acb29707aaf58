"""A model that is trained with `holdout=0` is calibrated for new nodes."""

import numpy as np
import pytest

import cmlp_dgl
from cmlp_dgl.training import profile
from runtime import Predictor
from runtime.modelfile.head import Head
from tests.support import make_numeric_table, save_arrays


@pytest.mark.parametrize("is_large", [False, True], ids=["proxy student", "large graph"])
def test_memorizing_model_is_calibrated_on_new_rows(monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(profile, "LARGE_GRAPH_MIN_NODE_COUNT", 0)
    arrays, new_features, new_labels = make_numeric_table(
        2500, [0.25] * 4, column_count=60, signal=0.1
    )
    settings = {"width": 128, "depth": 1, "dropout": 0, "epochs": 25, "learning_rate": 0.03}
    run = cmlp_dgl.fit(
        save_arrays("g.npz", arrays),
        holdout=0,
        teachers="far",
        links=False,
        batch_size=512,
        **settings,
    )
    probabilities = Predictor(run.export()).predict_proba(new_features)
    new_accuracy = np.mean(probabilities.argmax(1) == new_labels)
    assert run.metrics["test_accuracy"] > new_accuracy + 0.3
    assert probabilities.max(1).mean() == pytest.approx(new_accuracy, abs=0.05)


@pytest.mark.parametrize(
    "head", [Head(), Head(offsets=[0.0, 1.5]), Head(kind="sigmoid", offsets=[0.5, 0.5])]
)
def test_adjust_to_logits_preserves_predicted_labels(head):
    def predict_labels(head, logits):
        shifted_logits = logits + (head.offsets or 0)
        return shifted_logits > 0 if head.is_multilabel else shifted_logits.argmax(1)

    logits = np.random.default_rng(0).normal(size=(500, 2))
    bias = np.array([0.4, -0.7])
    transformed_head = head.adjust_to_logits(0.3, bias)
    assert np.array_equal(
        predict_labels(transformed_head, 0.3 * logits + bias), predict_labels(head, logits)
    )
