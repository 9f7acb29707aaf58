"""Each teacher learns from the graph, and no label feature leaks a node's label."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import cmlp_dgl
from cmlp_dgl.teachers import registry, ridge
from cmlp_dgl.teachers.propagated_features import propagate_labels
from cmlp_dgl.teachers.relational import compute_neighbor_features
from cmlp_dgl.training import defaults
from tests.support import make_small_graph, make_training_data, save_arrays


def measure_teacher_accuracies(teacher_names, arrays):
    """Train, and return the validation accuracy by prediction name."""
    run = cmlp_dgl.fit(
        save_arrays("g.npz", arrays), teachers=teacher_names, epochs=1, width=8, holdout=0
    )
    return {row["teacher"]: row["val_accuracy"] for row in run.metrics["race"]}


@pytest.mark.parametrize("teacher_name", [name for name in registry.TEACHERS if name != "ridge"])
def test_teacher_outperforms_feature_only_baseline_on_informative_graph(teacher_name):
    accuracy_by_name = measure_teacher_accuracies(teacher_name, make_small_graph(600))
    # `contrast` trains with the graph, but predicts from features alone.
    min_improvement = 0.05 if teacher_name == "contrast" else 0.2
    assert accuracy_by_name[teacher_name] > accuracy_by_name["no graph"] + min_improvement


def test_ridge_teacher_learns_from_earlier_teachers():
    arrays = make_small_graph(600)
    arrays["train_mask"][60:] = False  # too few labels for a feature-only model
    accuracy_by_name = measure_teacher_accuracies("far,ridge", arrays)
    assert accuracy_by_name["ridge"] > accuracy_by_name["no graph"] + 0.1


def test_default_teachers_read_edge_types_of_small_bag_of_words_graph():
    rng = np.random.default_rng(0)
    nodes = np.arange(300)
    texts = [" ".join(f"word{i}" for i in row) for row in rng.integers(200, size=(300, 12))]
    sources = np.tile(nodes, 6)
    # A "rival" edge leads to the next class, and a "friend" edge to the same class.
    is_rival = rng.random(len(sources)) < 0.3
    targets = (sources + is_rival + 3 * rng.integers(100, size=len(sources))) % 300
    tables = cmlp_dgl.Tables(
        nodes=pd.DataFrame({"id": nodes, "text": texts, "label": nodes % 3}),
        edges=pd.DataFrame(
            {"source": sources, "target": targets, "type": np.where(is_rival, "rival", "friend")}
        ),
        id="id",
        label="label",
    )
    run = cmlp_dgl.fit(tables, epochs=1, width=8, holdout=0, links=False)
    loss_by_name = {row["teacher"]: row["val_log_loss"] for row in run.metrics["race"]}
    assert "trees" not in loss_by_name
    assert loss_by_name["relations"] < loss_by_name["far"]


def test_custom_teacher_runs_once_registered(monkeypatch):
    def predict_from_node_indices(context):
        return F.one_hot(torch.tensor(context.training_data.dataset_indices % 3)).float()

    monkeypatch.setattr(registry, "TEACHERS", {"oracle": predict_from_node_indices})
    monkeypatch.setattr(defaults, "TEACHERS", [defaults.Row("!large", oracle=True)])
    assert measure_teacher_accuracies(None, make_small_graph())["oracle"] == 1


def test_propagated_labels_do_not_leak_node_label():
    arrays = make_small_graph()
    node = np.flatnonzero(arrays["train_mask"])[0]

    def compute_label_features():
        torch.manual_seed(0)
        return torch.cat(propagate_labels(make_training_data(arrays)), 1).float()

    original_features = compute_label_features()
    arrays["y"][node] = (arrays["y"][node] + 1) % 3
    change_by_node = (compute_label_features() - original_features).abs().amax(1)
    assert change_by_node[node] < 0.1  # only through the column means
    assert change_by_node.max() > 1


def test_neighbor_features_do_not_leak_node_label():
    arrays = make_small_graph()
    node = np.flatnonzero(arrays["train_mask"])[0]

    def compute_label_features():
        return compute_neighbor_features(make_training_data(arrays), 0, component_count=0)

    original_features = compute_label_features()
    arrays["y"][node] = (arrays["y"][node] + 1) % 3
    change_by_node = np.abs(compute_label_features() - original_features).max(1)
    assert change_by_node[node] < 0.1  # only through the class prior and the column means
    assert change_by_node.max() > 0.5


def test_leave_one_out_prediction_equals_ridge_fitted_without_row():
    x = torch.randn(30, 8).double()
    y = torch.randn(30, 3).double()
    weights = torch.linalg.solve(x[1:].T @ x[1:] + 4 * torch.eye(8), x[1:].T @ y[1:])
    torch.testing.assert_close(ridge.predict_leave_one_out(x @ x.T, y)[0], x[0] @ weights)
