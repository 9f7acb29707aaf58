"""Messages of `train`, `export` and `predict` come in time and give advice that works."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from cmlp_dgl.runs.directory import LINKED_MODEL_FILE
from cmlp_dgl.runs.locking import lock_run_directory
from cmlp_dgl.runs.request import RunRequest
from runtime import limits
from runtime.modelfile.model import ModelFile
from tests.support import run_cli, write_csv


@pytest.mark.parametrize("out", [None, Path("elsewhere")])
def test_export_names_newer_unfinished_run(out, tables):
    shutil.copytree(tables.run.path, "runs/finished")
    with lock_run_directory(out, RunRequest(dataset_name="stopped"), resume=False) as unfinished:
        pass
    assert f"{unfinished.path.name} has not finished" in run_cli("export").stderr
    assert not run_cli("export", "runs/finished").stderr
    os.utime(unfinished.path, (0, 0))
    assert not run_cli("export").stderr


def test_export_with_only_unfinished_run_advises_resume():
    with lock_run_directory(None, RunRequest(dataset_name="stopped"), resume=False):
        assert "--resume" in run_cli("export", expect_failure=True).stderr


@pytest.mark.parametrize("tensor_name", ["input.weight", "vectors", "gates"])
def test_export_rejects_altered_links(tensor_name, tables):
    run_path = Path(shutil.copytree(tables.run.path, "run"))
    model = ModelFile.load(run_path / LINKED_MODEL_FILE)
    run_cli("export", run_path, "--links")
    tensor = model.links.tensors[tensor_name]
    shuffled = np.random.default_rng(0).permutation(tensor.ravel()).reshape(tensor.shape)
    links = replace(model.links, tensors=model.links.tensors | {tensor_name: shuffled})
    replace(model, links=links).save(run_path / LINKED_MODEL_FILE)
    assert (
        "probabilities differ" in run_cli("export", run_path, "--links", expect_failure=True).stderr
    )


def test_predict_reports_escaped_ids_and_advised_format_keeps_them(tables):
    ids = ["-1", "plain", "@user", "+49151"]
    write_csv("rows.csv", [tables.records[0] | {"id": row_id} for row_id in ids])
    messages = run_cli("predict", tables.model, "rows.csv", "-o", "scored.csv").stderr
    assert messages.count("In column 'id', values such as '@user'") == 1
    assert ".jsonl" in messages
    result = run_cli("predict", tables.model, "rows.csv", "-o", "scored.jsonl")
    assert "apostrophe" not in result.stderr
    assert [json.loads(line)["id"] for line in Path("scored.jsonl").read_text().splitlines()] == ids
    assert "apostrophe" not in run_cli("predict", tables.model, tables.nodes).stderr


def test_train_rejects_oversized_vocabulary_before_run_starts(tables, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HEADER_BYTES", 2**20 + 30_000)
    rows = [
        row | {"note": f"n{index // 2}" + "界" * 90} for index, row in enumerate(tables.records)
    ]
    write_csv("nodes.csv", rows)
    command = ("train", "--nodes", "nodes.csv", "--label", "page_type", "--column", "note=category")
    assert "--column note=ignore" in run_cli(*command, expect_failure=True).stderr
    assert not Path("runs").exists()
