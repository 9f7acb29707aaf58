"""The baselines of `cmlp compare`."""

from dataclasses import replace
from unittest.mock import Mock

import dgl
import numpy as np
import pytest
import torch

from cmlp_dgl import Config
from cmlp_dgl.data import sources
from cmlp_dgl.data.splits import TEST, VAL
from cmlp_dgl.experiments.baselines import e2gnn, gnn, ltd, nodeformer
from cmlp_dgl.experiments.baselines.context import BaselineContext
from cmlp_dgl.experiments.baselines.registry import BASELINES
from cmlp_dgl.experiments.baselines.scoring import score_baseline
from cmlp_dgl.experiments.baselines.trainer import NetworkTrainer
from cmlp_dgl.experiments.compare import METHODS, compare_methods
from cmlp_dgl.support import memory
from cmlp_dgl.training.validation import score_logits
from runtime import InputError
from tests.support import make_small_graph, run_cli, save_arrays

OPTIONAL_METHODS = ("sage", "sgc", "tuned-gnn", "nodeformer", "ltd", "e2gnn")


def load_small_dataset(node_count=150, **arrays):
    path = save_arrays("graph.npz", make_small_graph(node_count) | arrays)
    return sources.load_dataset(path, Config(holdout=0.3))


def train_baseline(method, context, step_count=2):
    baseline = BASELINES[method]
    teachers = [train_baseline(name, context, step_count) for name in baseline.teachers]
    return baseline.train(context, replace(baseline.grid[0], step_count=step_count), *teachers)


@pytest.fixture
def context():
    return BaselineContext(load_small_dataset(), seed=0)


@pytest.mark.parametrize("gnn_class", [gnn.GCN, gnn.GAT, gnn.APPNP, gnn.GraphSAGE])
def test_gnn_applies_hidden_dropout_only_in_training_even_without_input_dropout(gnn_class, context):
    graph = context.training_graph
    model = gnn_class(context, BASELINES["gcn"].grid[0])
    x = torch.randn(graph.num_nodes(), model.feature_count)
    assert not model.input_dropout
    assert not torch.equal(model(graph, x), model(graph, x))
    model.eval()
    assert torch.equal(model(graph, x), model(graph, x))


def test_lightgbm_with_links_trains_on_bag_of_words_features():
    pytest.importorskip("lightgbm")
    word_features = (np.random.default_rng(0).random((200, 150)) < 0.05).astype(np.float32)
    context = BaselineContext(load_small_dataset(200, x=word_features), seed=0)
    assert context.is_bag_of_words
    baseline = BASELINES["lightgbm-links"]
    logits = baseline.train(context, baseline.grid[0]).compute_logits(True)
    assert logits.shape == (200, 3)
    assert logits.isfinite().all()


def test_compare_help_names_every_method():
    words = run_cli("compare", "--help").stdout.replace("-\n", "-")
    assert all(method in "".join(words.split()) for method in METHODS)


def test_compare_runs_optional_methods_and_flags_training_on_validation_labels(monkeypatch):
    for method in ("gcn", "gat", "appnp", *OPTIONAL_METHODS):
        grid = [replace(BASELINES[method].grid[0], step_count=15, learning_rate=0.02)]
        monkeypatch.setitem(BASELINES, method, replace(BASELINES[method], grid=grid))
    path = save_arrays("graph.npz", make_small_graph(150))
    methods = ",".join(OPTIONAL_METHODS)
    output = run_cli("compare", "--dataset", path, "--seeds", 1, "--methods", methods).stdout
    rows = [line.split() for line in output.splitlines() if "(" in line]
    expected_names = ["sage", "sgc", "tuned-gnn", "nodeformer", "ltd*", "e2gnn*"]
    assert [row[0] for row in rows] == 2 * expected_names  # new nodes, and nodes in the graph
    assert min(float(row[1]) for row in rows) > 50
    assert "* Also trains on" in output


@pytest.mark.parametrize("method", ["tuned-gnn", "nodeformer", "ltd", "e2gnn"])
def test_baseline_training_ignores_test_labels_and_new_node_features(method):
    dataset = load_small_dataset()
    is_test = dataset.split.assignments == TEST
    is_new = dataset.split.new_node_mask
    modified_dataset = replace(
        dataset,
        labels=np.where(is_test, (dataset.labels + 1) % 3, dataset.labels),
        features=np.where((is_test & is_new)[:, None], 9, dataset.features),
    )
    expected, actual = (
        train_baseline(method, BaselineContext(data, seed=0)).compute_logits(False)[~is_new]
        for data in (dataset, modified_dataset)
    )
    assert torch.equal(actual, expected)


def test_tuned_gnn_trains_every_grid_point_on_graph_without_edges():
    context = BaselineContext(load_small_dataset().copy_without_graph(), seed=0)
    baseline = BASELINES["tuned-gnn"]
    for hyperparameters in (*baseline.grid, *baseline.large_graph_grid):
        model = baseline.train(context, replace(hyperparameters, step_count=1))
        assert torch.allclose(model.predict_node(7), model.compute_logits(True)[7], atol=1e-4)


@pytest.mark.parametrize("method", ["ltd", "e2gnn"])
def test_baseline_that_trains_on_validation_labels_rejects_too_few(method):
    dataset = load_small_dataset()
    dataset.split.new_node_mask[dataset.split.get_nodes(VAL)[2:]] = True
    with pytest.raises(InputError, match=f"{method} baseline needs at least 3 validation .* got 2"):
        train_baseline(method, BaselineContext(dataset, seed=0), step_count=1)


def test_ltd_soft_label_gradient_matches_autograd_through_one_gradient_step(context):
    hyperparameters = BASELINES["ltd"].grid[0]
    trainer = NetworkTrainer(context, hyperparameters)
    model = gnn.SGC(context, hyperparameters).eval()
    graph = context.training_graph
    teacher_logits = torch.randn(graph.num_nodes(), 3)
    objective = ltd._LtdObjective(model, trainer, teacher_logits, label_weight=1)
    actual = objective.compute_soft_label_gradient(model(graph, objective.x))

    adjacency = torch.from_numpy(context.training_data.graph.normalized_adjacency.toarray())
    x = adjacency @ adjacency @ objective.x
    weight = model.projection.weight
    bias = model.output_conv.bias
    soft_labels = teacher_logits.softmax(1).requires_grad_()
    loss = -(soft_labels * (x @ weight + bias).log_softmax(1)).sum()
    weight_gradient, bias_gradient = torch.autograd.grad(loss, [weight, bias], create_graph=True)
    step_size = 1e-6
    next_logits = x @ (weight - step_size * weight_gradient) + bias - step_size * bias_gradient
    meta_loss = objective.compute_cross_entropy(next_logits, objective.meta_nodes)
    expected = torch.autograd.grad(meta_loss, soft_labels)[0] / step_size
    # A constant in a row has no effect, because soft labels sum to 1.
    difference = actual - expected
    assert difference.std(1).max() < 0.01 * expected.std(1).max()


def test_e2gnn_policy_learns_to_select_the_correct_teacher():
    dataset = load_small_dataset()
    context = BaselineContext(dataset, seed=0)
    labels = torch.from_numpy(dataset.labels[context.graph_rows])
    teacher_logits = torch.stack([torch.eye(3)[(labels + shift) % 3] for shift in (1, 0, 2)], 1)
    hyperparameters = replace(BASELINES["e2gnn"].grid[0], step_count=20)
    trainer = NetworkTrainer(context, hyperparameters)
    model = e2gnn._Student(trainer.features.feature_count, 3, width=32, dropout=0.0)
    objective = e2gnn._E2gnnObjective(model, trainer, teacher_logits, width=32)
    trainer.train_mlp(model, objective)
    states = objective.aggregation(objective.graph, model.encoder(objective.x))
    assert (objective.policy(states).argmax(1) == 1).float().mean() > 0.9


def test_nodeformer_attention_equals_explicit_sum_over_all_pairs():
    queries, keys, values, key_weights = (torch.rand(2, 9, size) + 0.1 for size in (5, 5, 4, 3))
    scores = torch.einsum("hum,hvm,hvs->hsuv", queries, keys, key_weights)
    expected = (scores / scores.sum(3, keepdim=True)).mean(1) @ values
    actual = nodeformer.compute_attention(queries, keys, values, key_weights)
    assert torch.allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(("max_nonzero_count", "expected"), [(1000, [1, 2, 4]), (100, [1, 2])])
def test_nodeformer_adjacency_orders_double_hops_up_to_nonzero_limit(
    max_nonzero_count, expected, monkeypatch
):
    monkeypatch.setattr(nodeformer, "_MAX_NONZERO_COUNT", max_nonzero_count)
    path_graph = dgl.graph((torch.arange(11), torch.arange(1, 12)))
    orders = nodeformer._build_adjacency_orders(path_graph, None)
    assert [order.host_matrix[0].indices.max() for order in orders] == expected


def test_nodeformer_rejects_graph_that_exceeds_available_memory(context, monkeypatch):
    monkeypatch.setattr(memory, "get_available_bytes", lambda: 10**6)
    with pytest.raises(InputError, match=r"nodeformer baseline, .* Remove it from methods"):
        train_baseline("nodeformer", context)


def test_ltd_teacher_trains_on_validation_labels_outside_the_selection_nodes(context, monkeypatch):
    objectives = []
    monkeypatch.setattr(
        NetworkTrainer, "train_gnn", lambda self, objective, hop_count: objectives.append(objective)
    )
    ltd._train_teacher(context, BASELINES["ltd"].grid[0])
    (objective,) = objectives
    selection_nodes, meta_nodes = context.split_validation_nodes("ltd")
    assert set(objective.train_nodes) == {*context.training_data.train_nodes, *meta_nodes}
    assert set(objective.val_nodes) == set(selection_nodes)


def test_compare_trains_a_baseline_only_with_the_given_hyperparameters(monkeypatch):
    baseline = BASELINES["logistic"]
    train = Mock(wraps=baseline.train)
    monkeypatch.setitem(BASELINES, "logistic", replace(baseline, train=train))
    expected = replace(baseline.grid[0], l2_strength=3.0)
    compare_methods(
        lambda config: load_small_dataset(),
        Config(),
        seed_count=1,
        methods=["logistic"],
        measure_latency=False,
        hyperparameters={"logistic": expected},
    )
    assert [call.args[1] for call in train.call_args_list] == [expected]


def test_gnn_validates_on_held_out_validation_nodes_with_their_edges():
    dataset = load_small_dataset()
    dataset.split.new_node_mask[dataset.split.assignments == TEST] = False
    context = BaselineContext(dataset, seed=0)
    data = context.training_data
    model = train_baseline("gcn", context)
    logits = model.compute_logits(True)[data.dataset_indices[data.all_val_nodes]]
    assert len(data.new_val_nodes)
    expected = score_logits(logits, data, data.all_val_nodes)["score"]
    assert model.validation_score == pytest.approx(expected, abs=1e-5)


def test_baseline_decision_rule_is_fitted_on_all_validation_nodes(monkeypatch):
    dataset = load_small_dataset()
    context = BaselineContext(dataset, seed=0)
    task = context.training_data.task
    monkeypatch.setattr(task, "fit_head", Mock(wraps=task.fit_head))
    score_baseline(train_baseline("gcn", context), dataset, context.training_data)
    assert len(task.fit_head.call_args.args[0].labels) == (dataset.split.assignments == VAL).sum()


@pytest.mark.parametrize(
    ("config", "has_test_nodes", "message"),
    [(Config(), False, "has no test node"), (Config(teachers="nope"), True, "unknown teacher")],
)
def test_compare_rejects_invalid_input_before_training(
    config, has_test_nodes, message, monkeypatch
):
    dataset = load_small_dataset()
    if not has_test_nodes:
        dataset.split.assignments[dataset.split.assignments == TEST] = VAL
    monkeypatch.setitem(BASELINES, "gcn", replace(BASELINES["gcn"], train=None))
    with pytest.raises(InputError, match=message):
        compare_methods(lambda config: dataset, config, methods=["gcn", "default"])


def test_compare_averages_the_majority_class_baseline_over_seeds():
    datasets = [load_small_dataset(y=np.arange(150) % period > 0) for period in (2, 6)]

    def compute_baseline(seed, seed_count):
        result = compare_methods(
            lambda config: datasets[config.seed],
            Config(seed=seed),
            seed_count=seed_count,
            methods=["logistic"],
            measure_latency=False,
        )
        return result["parts"]["test"]["baselines"]["accuracy"]

    first = compute_baseline(0, 1)
    second = compute_baseline(1, 1)
    assert first < compute_baseline(0, 2) == pytest.approx((first + second) / 2)
