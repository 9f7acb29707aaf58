"""Fitting a decision rule on validation nodes, and overriding its threshold."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn.metrics import f1_score

from cmlp_dgl.metrics import decision_rule
from cmlp_dgl.metrics.threshold_override import ThresholdOverride
from runtime import InputError
from tests.support import make_random_model


def make_validation_set(row_count, positive_fraction, separation, seed=0):
    """Return calibrated probabilities for two Gaussians that are `separation` apart."""
    rng = np.random.default_rng(seed)
    labels = (rng.random(row_count) < positive_fraction).astype(int)
    features = rng.normal(size=row_count) + separation * (labels - 0.5)
    positive_probabilities = expit(separation * features + logit(positive_fraction))
    return decision_rule.ValidationSet(
        np.stack([1 - positive_probabilities, positive_probabilities], 1), labels
    )


def compute_f1(head, validation_set):
    return f1_score(validation_set.labels, head.decide(validation_set.probabilities))


def test_fit_head_f1_varies_smoothly_with_class_prior():
    f1_scores = []
    for fraction in np.arange(0.09, 0.41, 0.02):
        validation_set = make_validation_set(10_000, fraction, 0.8)
        head = decision_rule.fit_head(*validation_set, np.array([1 - fraction, fraction]))
        f1_scores.append(compute_f1(head, validation_set))
    assert min(f1_scores) > 0.24
    assert np.diff(f1_scores).min() > -0.05
    assert head.offsets is None


def test_fit_head_keeps_f1_both_with_and_without_links():
    class_prior = np.array([0.98, 0.02])
    linked = make_validation_set(30_000, 0.02, 3.0)
    unlinked = make_validation_set(30_000, 0.02, 1.4)
    linked_head = decision_rule.fit_head(*linked, class_prior)
    best_unlinked_f1 = compute_f1(decision_rule.fit_head(*unlinked, class_prior), unlinked)
    head = decision_rule.fit_head(*linked, class_prior, unlinked)
    assert compute_f1(linked_head, unlinked) < 0.6 * best_unlinked_f1
    assert compute_f1(head, unlinked) > 0.85 * best_unlinked_f1
    assert compute_f1(head, linked) > 0.88 * compute_f1(linked_head, linked)


def test_precision_override_is_met_on_test_rows():
    class_prior = np.array([0.95, 0.05])
    test_set = make_validation_set(100_000, 0.05, 2.0, seed=100)
    precisions = []
    for seed in range(20):
        validation_set = make_validation_set(3000, 0.05, 2.0, seed)
        head = decision_rule.fit_head(*validation_set, class_prior)
        model = decision_rule.attach_head(make_random_model(classes=2), head, validation_set)
        head = ThresholdOverride(precision=0.6).apply_to(model).head
        precisions.append(test_set.labels[head.decide(test_set.probabilities) == 1].mean())
    assert np.mean(np.array(precisions) >= 0.6) >= 0.85
    assert np.mean(precisions) < 0.75


def test_precision_override_rejects_small_sample_precision_and_reports_attainable_one():
    positive_probabilities = np.linspace(0.9, 0.1, 100)
    labels = (np.arange(100) < 3).astype(int)
    validation_set = decision_rule.ValidationSet(
        np.stack([1 - positive_probabilities, positive_probabilities], 1), labels
    )
    head = decision_rule.fit_head(*validation_set, np.array([0.97, 0.03]))
    model = decision_rule.attach_head(make_random_model(classes=2), head, validation_set)
    with pytest.raises(InputError, match=r"the highest was 0\.52\."):
        ThresholdOverride(precision=0.8).apply_to(model)
    head = ThresholdOverride(precision=0.52).apply_to(model).head
    assert np.array_equal(head.decide(validation_set.probabilities), labels)


def test_threshold_override_preserves_label_noise():
    model = make_random_model(classes=2)
    model = replace(model, head=replace(model.head, label_noise=0.2))
    assert ThresholdOverride(threshold=0.3).apply_to(model).head.label_noise == 0.2
