"""Each command, end to end."""

import csv
import io
import json
import os
import tomllib
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from cmlp_dgl.experiments.compare import DEFAULT_METHODS
from runtime import InputError, Predictor
from tests.support import (
    FAST_FLAGS,
    make_small_graph,
    run_cli,
    run_cli_json,
    run_onnx,
    run_python,
    save_arrays,
    write_csv,
)


def test_train_export_info_and_evaluate_agree_on_metrics(trained):
    command = ("train", "--dataset", trained.data, *FAST_FLAGS)
    transductive_run = run_cli_json(*command, "--holdout", 0)
    assert (
        "memorizes its training graph"
        in run_cli("info", Path(transductive_run["run"], "weights.safetensors")).stdout
    )
    inductive_run = run_cli_json(*command, "--out", "elsewhere", "--holdout", 0.5)
    assert (
        transductive_run["new_node_accuracy"] is None and inductive_run["new_node_accuracy"] > 0.4
    )
    assert run_cli_json("export")["run"] == inductive_run["run"] != transductive_run["run"]
    assert run_cli_json("info", "model.safetensors")["layers"] == [24, 32, 32, 3]
    assert "new test nodes" in run_cli("info", "model.safetensors").stdout
    scores = run_cli_json("evaluate", "model.safetensors", trained.data)
    assert scores["test"]["accuracy"] == inductive_run["test_accuracy"]
    assert scores["new_node"]["accuracy"] == inductive_run["new_node_accuracy"]
    assert (
        "already contains a run"
        in run_cli(*command, "--out", "elsewhere", expect_failure=True).stderr
    )


def test_evaluate_scores_new_arrays_and_tables(trained, tables):
    save_arrays("rows.npz", {"x": trained.x[:50] + 0.1, "y": trained.y[:50]})
    expected = (Predictor(trained.model).predict(trained.x[:50] + 0.1) == trained.y[:50]).mean()
    assert run_cli_json("evaluate", trained.model, "rows.npz")["labelled"]["accuracy"] == expected
    records = [record | {"rating": 0.123} for record in tables.records[:20]]
    write_csv("t.csv", [*records, records[0] | {"page_type": ""}, records[0] | {"page_type": "x"}])
    scores = run_cli_json("evaluate", tables.model, "t.csv")["labelled"]
    assert (scores["nodes"], scores["unknown_labels"]) == (21, 1)
    assert "macro F1" in run_cli("evaluate", tables.model, "t.csv").stdout


def test_predict_reads_npy_and_npz_files(trained):
    np.save("x.npy", trained.x)
    sp.save_npz("x.npz", sp.csc_matrix(trained.x))
    expected = Predictor(trained.model).predict(trained.x).tolist()
    for name in ("x.npy", "x.npz", trained.data):
        assert (
            pd.read_csv(io.StringIO(run_cli("predict", trained.model, name).stdout)).label.tolist()
            == expected
        )


@pytest.mark.parametrize("name", ["out.csv", "out.csv.gz", "out.parquet", "out.jsonl"])
def test_predict_writes_predictor_outputs_in_each_format(tables, name):
    run_cli(
        "predict",
        tables.model,
        tables.nodes,
        "-o",
        name,
        "--top-k",
        2,
        "--probabilities",
        "--embeddings",
    )
    if "csv" in name:
        output = pd.read_csv(name, dtype={"id": str})
    else:
        output = (
            pd.read_parquet(name)
            if "parquet" in name
            else pd.read_json(name, lines=True, dtype=False)
        )
    predictor = Predictor(tables.model)
    probabilities = predictor.predict_proba(tables.records)
    assert output.id.tolist() == [record["id"] for record in tables.records]
    assert output.label.tolist() == predictor.predict(tables.records).tolist()
    np.testing.assert_allclose(
        output[[f"p_{c}" for c in predictor.classes]], probabilities, atol=1e-6
    )
    np.testing.assert_allclose(output.probability_2, np.sort(probabilities)[:, -2], atol=1e-6)
    embeddings = output.filter(like="embedding_") if "csv" in name else np.stack(output.embedding)
    np.testing.assert_allclose(embeddings, predictor.embed(tables.records), atol=1e-5)


def test_predict_escapes_formulas_in_csv_but_not_in_jsonl(tables):
    ids = ["=1+1", "+SUM(A1)", "@x", "-2+3", "-5", 'a"b,c']
    write_csv("in.csv", [tables.records[0] | {"id": name} for name in ids])
    rows = csv.DictReader(io.StringIO(run_cli("predict", tables.model, "in.csv").stdout))
    assert [row["id"] for row in rows] == [f"'{name}" for name in ids[:4]] + ids[4:]
    run_cli("predict", tables.model, "in.csv", "-o", "out.jsonl")
    assert [json.loads(line)["id"] for line in Path("out.jsonl").read_text().splitlines()] == ids


def test_predict_names_invalid_row_and_keeps_existing_output(tables):
    write_csv("in.csv", [tables.records[1]] * 9000 + [tables.records[1] | {"rating": "x"}])
    Path("out.csv").write_text("old")
    result = run_cli("predict", tables.model, "in.csv", "-o", "out.csv", expect_failure=True)
    assert "in.csv, data row 9001: column 'rating'" in result.stderr
    assert Path("out.csv").read_text() == "old" and len(list(Path().iterdir())) == 2


def test_predict_writes_header_for_empty_input(tables):
    write_csv("in.csv", [list(tables.records[0])])
    assert run_cli("predict", tables.model, "in.csv").stdout == '"id","label","probability"\n'


def test_commands_reject_output_path_that_is_an_input(tables):
    os.symlink(tables.nodes, "link.csv")
    for command in (
        ("predict", tables.model, tables.nodes, "-o", "link.csv"),
        ("export", tables.run.path, "-o", tables.edges),
        ("export", tables.run.path, "-o", tables.run.path / "weights.safetensors"),
        ("report", tables.run.path, "-o", tables.nodes),
        (
            "tune",
            "--nodes",
            tables.nodes,
            "--edges",
            tables.edges,
            "--label",
            "x",
            "-o",
            "link.csv",
        ),
    ):
        assert "would overwrite the input" in run_cli(*command, expect_failure=True).stderr


def test_onnx_export_matches_predictor(trained, tables):
    assert "float32 matrix" in run_cli("export", trained.run.path, "--format", "onnx").stdout
    served = run_onnx("model.onnx", trained.x)
    np.testing.assert_allclose(served, Predictor(trained.model).predict_proba(trained.x), atol=1e-5)
    assert "not raw records" in run_cli("export", tables.run.path, "-o", "t.onnx").stdout


def test_report_is_self_contained_and_escapes_text(tables):
    label = '<script>alert("x")</script>'
    write_csv(
        "n.csv",
        [r | {"page_type": r["page_type"].replace("tvshow", label)} for r in tables.records],
    )
    run_cli(
        "train", "--nodes", "n.csv", "--edges", tables.edges, "--label", "page_type", *FAST_FLAGS
    )
    tags = []
    texts = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(Path(run_cli_json("report")["report"]).read_text())
    assert label in texts and not {"script", "link"} & {tag for tag, _ in tags}
    assert [a["src"][:10] for tag, a in tags if tag == "img"] == ["data:image"] * 3


def test_compare_runs_default_methods():
    save_arrays("g.npz", make_small_graph(150))
    rows = run_cli_json("compare", "--dataset", "g.npz", "--seeds", 1, "--holdout", 0.3)["methods"]
    accuracy = {row["method"]: row["test_accuracy"] for row in rows}
    assert list(accuracy) == [method for method in DEFAULT_METHODS if method != "linear"]
    assert all(row["new_node_accuracy"] > 0.4 for row in rows)
    accuracy["default"] = rows[-1]["predictions_accuracy"]
    assert min(accuracy[m] for m in ("gcn", "gat", "appnp", "default")) > accuracy["mlp"] + 0.05


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_tune_resumes_and_writes_usable_config(trained, recipe):
    command = (
        "tune",
        "--dataset",
        trained.data,
        "--recipe",
        recipe,
        *FAST_FLAGS[: 2 if recipe == "paper" else None],
        "--trials",
        4,
    )
    assert [run_cli_json(*command)["trials"] for _ in range(2)] == [4, 8]
    tuned = tomllib.loads(Path("tuned.toml").read_text())
    run = run_cli_json("train", "--dataset", trained.data, "--config", "tuned.toml")["run"]
    assert tuned.items() <= tomllib.loads(Path(run, "config.toml").read_text()).items()
    assert "other data or settings" in run_cli(*command, "--seed", 1, expect_failure=True).stderr


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train", "pass --dataset"),
        ("train --dataset corra", "Did you mean cora?"),
        ("train --dataset demo --hops 0", "hops must be"),
        ("train --dataset demo --config none.toml", "none.toml"),
        ("export", "no finished run"),
        ("predict m.safetensors rows.csv -o file://out.csv", "expected a local path"),
        ("info none.safetensors", "cannot read"),
    ],
)
def test_user_error_prints_message_without_traceback(command, message):
    assert message in run_cli(*command.split(), expect_failure=True).stderr


def test_help_and_serving_commands_do_not_import_torch(tables):
    code = f"""
import sys
from cli.main import cli
cli(["train", "--help"], standalone_mode=False)
cli(["datasets"], standalone_mode=False)
assert "numpy" not in sys.modules
cli(["export", {str(tables.run.path)!r}], standalone_mode=False)
for command in ("predict", "evaluate"):
    arguments = [command, "model.safetensors", {str(tables.nodes)!r}, "--device", "cpu"]
    cli(arguments, standalone_mode=False)
assert "torch" not in sys.modules"""
    assert "ogbn-arxiv" in run_python("-c", code)


def test_prediction_process_skips_pandas_and_keeps_thread_pool_size(monkeypatch):
    for name in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    code = """
import sys
from cli.process import configure_for_prediction
configure_for_prediction()
from runtime.engines import threads
print("pandas" in sys.modules, threads.get_thread_count() == threads.get_core_count())
import pandas"""
    assert run_python("-c", code).split() == ["False", "True"]


def test_predict_reads_range_index_from_parquet_as_ids(tables):
    frame = pd.read_csv(tables.nodes).drop(columns="id")
    frame.set_axis(pd.RangeIndex(700, 700 + 2 * len(frame), 2, name="id")).to_parquet(
        "rows.parquet"
    )
    run_cli("predict", tables.model, "rows.parquet", "-o", "scored.csv")
    assert pd.read_csv("scored.csv").id.tolist() == list(range(700, 700 + 2 * len(frame), 2))


def test_onnx_export_does_not_overwrite_safetensors_file(trained):
    original_bytes = trained.run.export().read_bytes()
    assert trained.run.export(format="onnx") == Path("model.onnx")
    with pytest.raises(InputError, match="another format"):
        trained.run.export("model.safetensors", format="onnx")
    assert Path("model.safetensors").read_bytes() == original_bytes


def test_tune_accepts_any_study_path_and_explains_corrupt_study(trained):
    name = "a?b%20#c/t.toml"
    command = ("tune", "--dataset", trained.data, *FAST_FLAGS, "--trials", 1, "-o", name)
    assert [run_cli_json(*command)["trials"] for _ in range(2)] == [1, 2]
    assert [path.name for path in Path().iterdir()] == ["a?b%20#c"]
    Path(f"{name}.study").write_bytes(b"junk" * 500)
    assert "delete that file" in run_cli(*command, expect_failure=True).stderr
