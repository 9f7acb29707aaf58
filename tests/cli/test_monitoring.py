"""Comparing a retrained model with the deployed one, and detecting drift."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score

import cmlp_dgl
from runtime import Predictor
from tests.support import run_cli, run_cli_json

SETTINGS = {"epochs": 8, "width": 16, "depth": 1, "bins": 0, "teachers": "none"}


def make_month_table(row_count, seed, class_count=3):
    rng = np.random.default_rng(seed)
    y = rng.integers(class_count, size=row_count)
    return pd.DataFrame(
        {
            "id": [f"{seed}-{i}" for i in range(row_count)],
            "rate": (y + rng.normal(0, 0.4, row_count)).round(4),
            "noise": rng.normal(size=row_count).round(4),
            "shop": rng.choice(list("abcde"), row_count),
            "street": rng.integers(400, size=row_count).astype(str) + np.array("a"),
            "day": np.datetime64("2024-01-01")
            + (30 * seed + rng.integers(30, size=row_count)).astype("m8[D]"),
            "kind": np.array(list("xyzw"))[y],
        }
    )


@pytest.fixture(scope="module")
def months(tmp_path_factory):
    directory = tmp_path_factory.mktemp("months")
    tables = [make_month_table(900, 0), make_month_table(900, 1, 4)]
    models = []
    for i, table in enumerate((tables[0], pd.concat(tables))):
        table.to_csv(directory / f"{i}.csv", index=False)
        spec = cmlp_dgl.Tables(directory / f"{i}.csv", label="kind", columns={"day": "date"})
        run = cmlp_dgl.fit(spec, out=directory / str(i), **SETTINGS)
        models.append(run.export(directory / f"{i}.safetensors"))
    return SimpleNamespace(old=models[0], new=models[1], grown=directory / "1.csv", run=run)


def test_macro_f1_counts_class_unknown_to_model(months):
    new_rows = make_month_table(600, 2, 4)
    new_rows.to_csv("fresh.csv", index=False)
    expected = f1_score(new_rows.kind, Predictor(months.old).predict(new_rows), average="macro")
    scores = run_cli_json("evaluate", months.old, "fresh.csv")["labelled"]
    assert scores["macro_f1"] == pytest.approx(expected) and scores["nodes"] == 600


def test_evaluate_excludes_training_rows(months):
    pd.read_csv(months.grown).astype({"rate": "f"}).iloc[::-1].to_parquet("same.parquet")
    held_out_count = months.run.metrics["scores"]["new_node"]["nodes"]
    for table in (months.grown, "same.parquet"):
        result = run_cli_json("evaluate", months.new, table)
        assert result["labelled"]["nodes"] == pytest.approx(held_out_count, abs=2)
        assert result["trained_rows"] == pytest.approx(1800 - held_out_count, abs=2)
    assert "Excluded 1," in run_cli("evaluate", months.new, months.grown).stdout


def test_evaluate_compares_two_models_on_same_rows(months):
    make_month_table(600, 2, 4).to_csv("fresh.csv", index=False)
    for data in ("fresh.csv", months.grown):
        result = run_cli_json("evaluate", months.new, data, "--against", months.old)
        (f1,) = (d for d in result["against"]["differences"] if d["metric"] == "macro_f1")
        assert 0 < f1["interval"][0] < f1["difference"] == f1["value"] - f1["other"]
    output = run_cli("evaluate", months.old, "fresh.csv", "--against", months.old).stdout
    assert "+0.0 to +0.0  not significant" in output
    make_month_table(600, 2, 4)[:10].to_csv("few.csv", index=False)
    output = run_cli("evaluate", months.new, "few.csv", "--against", months.old).stdout
    assert "too few rows" in output


def test_drift_names_only_changed_columns(months):
    model = Predictor(months.old)
    assert not any(
        model.drift(make_month_table(row_count, seed))
        for row_count in (1, 30, 3000)
        for seed in range(3, 13)
    )
    changed = make_month_table(300, 2)
    changed = changed.assign(rate=100 * changed.rate, shop="shop " + changed.shop)
    assert {drift.column for drift in model.drift(changed.to_dict("records"))} == {"rate", "shop"}
    assert "empty" in str(*model.drift(make_month_table(300, 2).assign(noise=None)))
    changed.to_csv("changed.csv", index=False)
    for command in ("predict", "evaluate"):
        warning = run_cli(command, months.old, "changed.csv").stderr
        assert "rate: its values are higher" in warning and "shop: 100%" in warning
        assert "noise" not in warning


def test_drift_names_array_feature_by_index(trained):
    model = Predictor(trained.model)
    x = trained.x.copy()
    assert not model.drift(x)
    x[:, 7] += 2
    assert [drift.column for drift in model.drift(x)] == ["feature 7"]


def test_report_ranks_columns_by_importance(months):
    page = months.run.report("report.html").read_text("utf-8")
    assert page.index("<td>rate</td>") < page.index("<td>noise</td>")
