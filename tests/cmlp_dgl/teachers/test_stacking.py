"""The stacking of teachers' predictions, and the PageRank that smooths them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from cmlp_dgl.contrastive.kernels import SparseMatrix
from cmlp_dgl.teachers import pagerank
from cmlp_dgl.teachers.stacking import TeacherStack
from tests.support import make_small_graph, make_training_data


@pytest.fixture
def random_graph():
    """Training data and labels. The edges are random, so smoothing cannot help."""
    arrays = make_small_graph(3000)
    arrays["edge_index"] = np.random.default_rng(0).integers(3000, size=(2, 12_000))
    torch.manual_seed(0)
    return make_training_data(arrays), torch.tensor(arrays["y"])


def sample_log_likelihoods(labels, strength):
    """Return the exact class log-likelihoods of a one-hot signal in unit Gaussian noise."""
    return strength * (strength * F.one_hot(labels) + torch.randn(len(labels), 3))


def is_stack_better_than(stack, name):
    compute_loss = stack.compute_cross_validation_loss
    return compute_loss(list(stack.predictions)) < compute_loss([name])


def test_stack_weights_informative_teacher_highest_and_calibrates_it(random_graph):
    training_data, labels = random_graph
    stack = TeacherStack(training_data)
    stack.add_prediction("noise", torch.randn(3000, 3))
    stack.add_prediction("overconfident", 7 * sample_log_likelihoods(labels, 2.0))
    logits, weight_by_name = stack.combine_predictions(list(stack.predictions))
    assert max(weight_by_name, key=weight_by_name.get) == "overconfident"
    assert min(weight_by_name.values()) >= 0
    probabilities = logits.float().exp()
    accuracy = (probabilities.argmax(1) == labels).float().mean()
    assert abs(probabilities.amax(1).mean() - accuracy) < 0.03
    assert is_stack_better_than(stack, "noise")


def test_stack_sums_log_likelihoods_of_independent_teachers(random_graph):
    training_data, labels = random_graph
    stack = TeacherStack(training_data)
    first_logits = sample_log_likelihoods(labels, 1.0)
    second_logits = sample_log_likelihoods(labels, 1.0)
    stack.add_prediction("first", first_logits)
    stack.add_prediction("second", second_logits)
    non_train_nodes = np.setdiff1d(training_data.graph_nodes, training_data.train_nodes)
    actual = stack.combine_predictions(list(stack.predictions))[0].float().exp()
    expected = (first_logits + second_logits).softmax(1)
    assert (actual - expected)[non_train_nodes].abs().mean() < 0.05
    assert is_stack_better_than(stack, "first")


def test_pagerank_converges_to_closed_form(monkeypatch):
    monkeypatch.setattr(pagerank, "_STEP_COUNT", 100)
    adjacency = make_training_data(make_small_graph(30)).graph.normalized_adjacency
    initial_values = torch.eye(30)[:, :2]
    actual = pagerank.propagate_pagerank(
        SparseMatrix(adjacency, initial_values.device), initial_values
    )
    expected = 0.2 * np.linalg.solve(np.eye(30) - 0.8 * adjacency.toarray(), initial_values.numpy())
    np.testing.assert_allclose(actual, expected, atol=1e-5)
