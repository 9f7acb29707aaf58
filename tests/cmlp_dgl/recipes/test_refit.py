"""The exported files hold the rows and labels that evaluation withheld; the metrics do not."""

import re
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import cmlp_dgl
from runtime import Predictor
from runtime.modelfile.model import ModelFile
from tests.support import FAST_SETTINGS, make_small_graph, run_cli, run_cli_json, save_arrays

SETTINGS = FAST_SETTINGS | {"depth": 1, "teachers": "relations"}
TRAINING_ROW_COUNT = 1500


@pytest.fixture(scope="module")
def payments(tmp_path_factory):
    """Payments with short-lived devices. The effect of `late` reverses in the last third."""
    directory = tmp_path_factory.mktemp("payments")
    rng = np.random.default_rng(0)
    days = np.linspace(0, 110, TRAINING_ROW_COUNT + 300)
    devices = (days + rng.uniform(0, 30, len(days))).astype(int)
    early, late = rng.normal(size=(2, len(days)))
    logits = 3 * rng.choice([-1, 1], 200)[devices] + early + late * np.where(days > 65, 6, -0.5)
    table = pd.DataFrame(
        {
            "day": days,
            "early": early,
            "late": late,
            "device": [f"d{device}" for device in devices],
            "fraud": rng.logistic(size=len(days)) < logits,
        }
    )
    path = directory / "payments.csv"
    table[:TRAINING_ROW_COUNT].to_csv(path, index=False)
    tables = cmlp_dgl.Tables(path, label="fraud", link_by="device", time="day")
    runs = {
        refit: cmlp_dgl.fit(tables, out=directory / str(refit), refit=refit, **SETTINGS)
        for refit in (None, False)
    }
    return SimpleNamespace(
        path=path, later_rows=table[TRAINING_ROW_COUNT:], run=runs[None], evaluated=runs[False]
    )


@pytest.mark.parametrize("links", [False, True])
def test_refit_learns_from_the_newest_rows(payments, links):
    rows = payments.later_rows
    refitted_auc, evaluated_auc = (
        roc_auc_score(rows.fraud, Predictor(run.export(links=links)).predict_proba(rows)[:, 1])
        for run in (payments.run, payments.evaluated)
    )
    assert refitted_auc > evaluated_auc + 0.1


def test_refit_changes_no_reported_metric(payments):
    assert payments.run.metrics["scores"] == payments.evaluated.metrics["scores"]


@pytest.mark.parametrize("links", [False, True])
def test_evaluate_on_absorbed_rows_gives_the_metrics_of_training(payments, links):
    path = payments.run.export(links=links)
    result = run_cli_json("evaluate", path, payments.path)
    split = "linked_node" if links else "new_node"
    assert result["trained_rows"] == TRAINING_ROW_COUNT and result["labelled"] is None
    assert split in result["measured_in_training"]
    assert result[split]["roc_auc"] == payments.run.metrics["scores"][split]["roc_auc"]
    assert "Measured in training" in run_cli("evaluate", path, payments.path).stdout
    failure = run_cli("evaluate", path, payments.path, "--against", path, expect_failure=True)
    assert "--no-refit" in failure.stderr


def test_linked_file_has_a_vector_for_every_node(tables):
    links = ModelFile.load(tables.run.export(links=True)).links
    assert sorted(links.decode_ids(0)) == [record["id"] for record in tables.records]


def test_predefined_test_labels_reach_no_file():
    arrays = make_small_graph()
    shuffled_labels = np.where(arrays["test_mask"], (arrays["y"] + 1) % 3, arrays["y"])
    models = []
    for labels in (arrays["y"], shuffled_labels):
        run = cmlp_dgl.fit(save_arrays("g.npz", arrays | {"y": labels}), **FAST_SETTINGS)
        models.append(ModelFile.load(run.export(links=True)))
    expected, actual = (model.tensors | model.links.tensors for model in models)
    assert expected["vectors"].any() and (expected["rows.0"] >= 0).all()
    assert all(np.array_equal(actual[name], tensor) for name, tensor in expected.items())


def test_dated_predefined_split_refits_on_validation_labels_and_no_test_row(payments):
    table = pd.read_csv(payments.path).drop(columns="device")
    table["split"] = np.repeat(["train", "val", "test"], [700, 600, 200])
    is_test = table["split"] == "test"
    changed_table = table.assign(fraud=table.fraud ^ is_test, early=table.early + 5 * is_test)
    rows = payments.later_rows
    runs = [
        cmlp_dgl.fit(
            cmlp_dgl.Tables(nodes, label="fraud", time="day"),
            refit=refit,
            **SETTINGS | {"teachers": "none"},
        )
        for nodes, refit in ((table, False), (table, None), (changed_table, None))
    ]
    evaluated, refitted, changed = (Predictor(run.export()).predict_proba(rows) for run in runs)
    assert (
        roc_auc_score(rows.fraud, refitted[:, 1]) > roc_auc_score(rows.fraud, evaluated[:, 1]) + 0.1
    )
    assert np.array_equal(changed, refitted)


def test_random_split_keeps_held_out_test_labels_out_of_the_base_network():
    arrays = {name: array for name, array in make_small_graph().items() if "mask" not in name}
    run = cmlp_dgl.fit(save_arrays("g.npz", arrays), **FAST_SETTINGS)
    split = pd.read_parquet(run.path / "split.parquet")
    expected = ModelFile.load(run.export()).tensors["output.weight"]
    for is_new in (True, False):
        is_changed = (split["split"] == "test") & (split["new"] == is_new)
        labels = np.where(is_changed, (arrays["y"] + 1) % 3, arrays["y"])
        run = cmlp_dgl.fit(save_arrays("g.npz", arrays | {"y": labels}), **FAST_SETTINGS)
        actual = ModelFile.load(run.export()).tensors["output.weight"]
        assert np.array_equal(actual, expected) == is_new


def test_report_ranks_columns_with_the_evaluated_model(payments):
    refitted_page, evaluated_page = (
        run.report("report.html").read_text("utf-8") for run in (payments.run, payments.evaluated)
    )
    importance_row = re.search(r"<td>late</td>.*", evaluated_page)[0]
    assert importance_row in refitted_page
