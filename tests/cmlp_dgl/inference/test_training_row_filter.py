"""`evaluate` on a table with duplicate feature rows and no ids, but a link column."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import cmlp_dgl
from tests.support import run_cli, run_cli_json

ROW_COUNT = 600


def make_table(seed):
    rng = np.random.default_rng(seed)
    stores = rng.integers(150, size=ROW_COUNT)
    columns = {
        "plan": rng.choice(["basic", "plus", "gold"], ROW_COUNT),
        "store": [f"s{store}" for store in stores],
        "y": (stores % 2) ^ (rng.random(ROW_COUNT) < 0.15),
    }
    return pd.DataFrame(columns)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("repeats")
    tables = cmlp_dgl.Tables(make_table(0), label="y", link_by="store")
    settings = {"teachers": "near", "epochs": 2, "width": 8, "depth": 1, "refit": False}
    run = cmlp_dgl.fit(tables, out=directory / "run", **settings)
    return SimpleNamespace(
        base=run.export(directory / "base.safetensors"),
        linked=run.export(directory / "linked.safetensors", links=True),
        metrics_by_split=run.metrics["scores"],
    )


def evaluate_table(model_path, table):
    table.to_csv("rows.csv", index=False)
    return run_cli_json("evaluate", model_path, "rows.csv")


@pytest.mark.parametrize(("model_name", "split"), [("base", "new_node"), ("linked", "linked_node")])
def test_evaluate_on_sorted_training_table_matches_run_metrics(models, model_name, split):
    table = make_table(0).sort_values(["y", "store"])
    metrics = evaluate_table(getattr(models, model_name), table)["labelled"]
    assert metrics["nodes"] == pytest.approx(models.metrics_by_split[split]["nodes"], abs=2)
    assert metrics["accuracy"] == pytest.approx(
        models.metrics_by_split[split]["accuracy"], abs=0.02
    )


@pytest.mark.parametrize("model_name", ["base", "linked"])
def test_evaluate_keeps_new_rows_that_coincide_with_training_rows(models, model_name):
    result = evaluate_table(getattr(models, model_name), make_table(1)[:400])
    assert (result["trained_rows"], result["labelled"]["nodes"]) == (0, 400)


def test_evaluate_on_extended_table_excludes_training_rows(models):
    table = pd.concat([make_table(1), make_table(0)])
    expected_count = ROW_COUNT + models.metrics_by_split["new_node"]["nodes"]
    metrics = evaluate_table(models.linked, table)["labelled"]
    assert metrics["nodes"] == pytest.approx(expected_count, abs=4)


def test_evaluate_warns_if_filter_needs_ids_that_the_file_lacks():
    table = make_table(0).assign(id=[f"c{index}" for index in range(ROW_COUNT)])
    tables = cmlp_dgl.Tables(table, label="y")
    model_path = cmlp_dgl.fit(tables, teachers="none", epochs=2, width=8, depth=1).export()
    assert evaluate_table(model_path, table)["trained_rows"] > ROW_COUNT / 2
    table.drop(columns="id").to_csv("rows.csv", index=False)
    assert "recognized by id" in run_cli("evaluate", model_path, "rows.csv").stderr
