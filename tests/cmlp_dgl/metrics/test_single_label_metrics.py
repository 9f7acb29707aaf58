"""`SingleLabelScorer`: agreement with scikit-learn, metric order and interval coverage."""

import numpy as np
import pytest
import torch
from sklearn import metrics as sklearn_metrics

from cmlp_dgl.metrics.scorers import create_scorer
from cmlp_dgl.metrics.single_label_metrics import SingleLabelScorer
from cmlp_dgl.training.task import SingleLabelTask
from runtime.modelfile.head import Head


def compute_metrics(classes, probabilities, labels):
    return SingleLabelScorer(classes, Head()).add_batch(probabilities, labels).compute_metrics()


@pytest.mark.parametrize("class_count", [2, 5])
def test_scorer_matches_scikit_learn(class_count):
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet(np.ones(class_count), 500).round(2)
    labels = rng.integers(class_count, size=500)
    scorer = SingleLabelScorer(list(range(class_count)), Head())
    scorer.add_batch(probabilities[:100], labels[:100])
    scorer.add_batch(probabilities[100:], labels[100:])
    metrics = scorer.compute_metrics()

    predicted_labels = probabilities.argmax(1)
    expected_f1 = sklearn_metrics.f1_score(labels, predicted_labels, average="macro")
    expected_confusion = sklearn_metrics.confusion_matrix(labels, predicted_labels)
    expected_auc = None
    if class_count == 2:
        expected_auc = pytest.approx(sklearn_metrics.roc_auc_score(labels, probabilities[:, 1]))
    assert metrics["accuracy"] == sklearn_metrics.accuracy_score(labels, predicted_labels)
    assert metrics["macro_f1"] == pytest.approx(expected_f1)
    assert metrics["confusion"] == expected_confusion.tolist()
    assert metrics["roc_auc"] == expected_auc


def test_calibration_error_is_confidence_minus_accuracy():
    metrics = compute_metrics(["a", "b"], np.array([[0.95, 0.05]] * 4), np.array([0, 0, 0, 1]))
    assert metrics["calibration_error"] == pytest.approx(0.2)


def test_fit_temperature_recovers_logit_scale():
    torch.manual_seed(0)
    logits = 2 * torch.randn(5000, 4)
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    targets = torch.eye(logits.shape[1])[labels].to(logits)
    assert SingleLabelTask().fit_temperature(3 * logits, targets) == pytest.approx(3, rel=0.07)


def test_binary_metrics_list_average_precision_first_and_intervals_cover_population_values():
    def draw_sample(row_count, seed):
        rng = np.random.default_rng(seed)
        fraud_probabilities = rng.beta(0.3, 6, row_count).round(3)
        labels = (rng.random(row_count) < fraud_probabilities).astype(int)
        return np.stack([1 - fraud_probabilities, fraud_probabilities], 1), labels

    def compute_primary_metrics(probabilities, labels):
        return compute_metrics(["ok", "fraud"], probabilities, labels)["leading"]

    probabilities, labels = draw_sample(200_000, 0)
    population_metrics = compute_primary_metrics(probabilities, labels)
    average_precision, roc_auc, macro_f1, accuracy = population_metrics
    expected_precision = sklearn_metrics.average_precision_score(labels, probabilities[:, 1])
    expected_f1_baseline = sklearn_metrics.f1_score(labels, 0 * labels, average="macro")
    assert average_precision["value"] == pytest.approx(expected_precision)
    assert (average_precision["baseline"], roc_auc["baseline"]) == (labels.mean(), 0.5)
    assert macro_f1["baseline"] == pytest.approx(expected_f1_baseline)
    assert accuracy["baseline"] == pytest.approx(1 - labels.mean())

    intervals = np.array(
        [
            [summary["interval"] for summary in compute_primary_metrics(*draw_sample(2000, seed))]
            for seed in range(40)
        ]
    )
    population_values = np.array([summary["value"] for summary in population_metrics])
    is_covered = (intervals[..., 0] <= population_values) & (population_values <= intervals[..., 1])
    assert is_covered.mean(0).min() >= 0.85


@pytest.mark.parametrize(
    ("class_sizes", "expected_metric"), [([9, 10, 11], "accuracy"), ([2, 10, 30], "macro_f1")]
)
def test_macro_f1_is_listed_first_only_for_imbalanced_classes(class_sizes, expected_metric):
    labels = np.repeat(np.arange(3), class_sizes)
    summary = compute_metrics(list("abc"), np.eye(3)[labels], labels)["leading"][0]
    assert summary["metric"] == expected_metric
    assert summary["interval"][0] < 0.9 < summary["value"]


def test_macro_f1_interval_covers_larger_sample_of_long_tailed_classes():
    rng = np.random.default_rng(0)
    frequencies = 1 / np.arange(1, 501)
    labels = rng.choice(500, 3000, p=frequencies / frequencies.sum())
    predicted_labels = np.where(labels < 60, labels, 0)  # only frequent classes are predicted

    def summarize_macro_f1(row_count):
        probabilities = np.eye(500)[predicted_labels[:row_count]]
        metrics = compute_metrics(list(range(500)), probabilities, labels[:row_count])
        return next(summary for summary in metrics["leading"] if summary["metric"] == "macro_f1")

    lower_bound, upper_bound = summarize_macro_f1(300)["interval"]
    assert lower_bound <= summarize_macro_f1(3000)["value"] <= upper_bound


@pytest.mark.parametrize("kind", ["softmax", "sigmoid"])
def test_intervals_of_perfect_predictions_have_positive_width(kind):
    labels = np.arange(100) % 2
    one_hot_labels = np.eye(2, dtype=bool)[labels]
    scorer = create_scorer(["a", "b"], Head(kind=kind))
    scorer.add_batch(0.1 + 0.8 * one_hot_labels, labels if kind == "softmax" else one_hot_labels)
    for summary in scorer.compute_metrics()["leading"]:
        assert 0.9 < summary["interval"][0] < summary["value"] == 1
