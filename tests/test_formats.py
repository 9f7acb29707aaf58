"""Files stored by a released cmlp open in every later one. The fixtures are never regenerated."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from cmlp_dgl import Config, Run, fit
from runtime import InputError, ModelFileError, Predictor
from runtime.modelfile import container
from runtime.modelfile.migrations import MODEL_FORMAT
from tests.support import make_small_graph, run_cli, save_arrays

FIXTURES = sorted((Path(__file__).parent / "fixtures").glob("format-*"))


@pytest.mark.parametrize("directory", FIXTURES, ids=lambda directory: directory.name)
def test_stored_model_and_run_open_with_expected_outputs(directory):
    expected = json.loads((directory / "expected.json").read_text("utf-8"))
    run = Run(directory / "run")
    for model in (directory / "model.safetensors", run.export()):
        predictor = Predictor(model)
        assert predictor.classes == ["company", "government", "tvshow"]
        probabilities = predictor.predict_proba(expected["records"])
        np.testing.assert_allclose(probabilities, expected["probabilities"], atol=1e-5)
    assert run.metrics["test_accuracy"] == predictor.training["test_accuracy"]
    assert Config.from_overrides(run.path / "config.toml", {}).width == 16
    purpose = "memorizes its training graph" if directory == FIXTURES[0] else "for new nodes"
    assert purpose in run_cli("info", directory / "model.safetensors").stdout
    assert "Confusion matrix" in run.report("report.html").read_text("utf-8")


@pytest.mark.parametrize("directory", FIXTURES[1:], ids=lambda directory: directory.name)
def test_stored_links_give_expected_probabilities(directory):
    expected = json.loads((directory / "expected.json").read_text("utf-8"))
    for model in (directory / "model.safetensors", Run(directory / "run").export(links=True)):
        probabilities = Predictor(model).predict_proba(expected["records"], expected["links"])
        np.testing.assert_allclose(probabilities, expected["linked_probabilities"], atol=1e-5)


@pytest.mark.parametrize("directory", FIXTURES[2:], ids=lambda directory: directory.name)
def test_stored_link_sums_give_expected_probabilities_after_an_update(directory):
    expected = json.loads((directory / "expected.json").read_text("utf-8"))
    records = expected["records"]
    predictor = Predictor(directory / "model.safetensors")
    predictor.add_nodes([r | {"id": f"new-{r['id']}"} for r in records], expected["links"])
    probabilities = predictor.predict_proba(
        records, [["new-001", *ids] for ids in expected["links"]]
    )
    np.testing.assert_allclose(probabilities, expected["updated_probabilities"], atol=5e-3)


@pytest.mark.parametrize("directory", FIXTURES[2:], ids=lambda directory: directory.name)
def test_stored_history_gives_expected_probabilities_before_and_after_an_update(directory):
    expected = json.loads((directory / "history.json").read_text("utf-8"))
    predictor = Predictor(directory / "history.safetensors")
    probabilities = predictor.predict_proba(expected["records"])
    np.testing.assert_allclose(probabilities, expected["probabilities"], atol=1e-5)
    assert list(predictor.add_events("views", expected["events"])) == expected["counts"]
    probabilities = predictor.predict_proba(expected["records"])
    np.testing.assert_allclose(probabilities, expected["updated_probabilities"], atol=1e-5)


@pytest.mark.parametrize("directory", FIXTURES[2:], ids=lambda directory: directory.name)
def test_stored_regression_gives_expected_intervals(directory):
    expected = json.loads((directory / "regression.json").read_text("utf-8"))
    actual = Predictor(directory / "regression.safetensors").predict_with_interval(
        expected["records"]
    )
    np.testing.assert_allclose(actual, expected["predictions"], rtol=1e-4)


@pytest.mark.parametrize(("directory", "rating"), [*zip(FIXTURES, [None, None, 0], strict=True)])
def test_accounting_dash_is_zero_from_format_3(directory, rating):
    record = json.loads((directory / "expected.json").read_text("utf-8"))["records"][0]
    predictor = Predictor(directory / "model.safetensors")
    actual, expected = predictor.predict_proba([record | {"rating": r} for r in ("$ -", rating)])
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_format_2_id_with_thousands_separator_keeps_its_vector():
    format_2 = replace(MODEL_FORMAT, version=2)
    tensors, description = container.read_file(FIXTURES[1] / "model.safetensors", format_2)
    del description["sha256"]
    ids = np.frombuffer(b"1,250" + tensors["links.ids.0"].tobytes().removeprefix(b"000"), np.uint8)
    container.write_file(Path("m"), format_2, tensors | {"links.ids.0": ids}, description)
    records = json.loads((FIXTURES[1] / "expected.json").read_text("utf-8"))["records"][:1]
    expected = Predictor(FIXTURES[1] / "model.safetensors").predict_proba(records, [["000"]])
    for link_id in ("1,250", "1250"):  # an edge file gives the second
        np.testing.assert_allclose(Predictor("m").predict_proba(records, [[link_id]]), expected)


def test_malformed_description_in_migration_raises_model_file_error():
    format_1 = replace(MODEL_FORMAT, version=1)
    tensors, description = container.read_file(FIXTURES[0] / "model.safetensors", format_1)
    del description["sha256"]
    container.write_file(Path("m"), format_1, tensors, description | {"training": 5})
    with pytest.raises(ModelFileError, match="malformed"):
        Predictor("m")


@pytest.mark.parametrize(
    ("path", "recipe", "holdout", "expected_message"),
    [
        ("format-1/unfinished-paper", "paper", 0.2, "Resuming run after epoch 1"),
        ("format-1/unfinished-default", "default", 0.2, "its training starts again"),
        ("format-2/unfinished-paper", "paper", 0.2, "Resuming run after epoch 1"),
        (
            "format-2/unfinished-default",
            "default",
            0.2,
            "Loading the teachers' predictions from run",
        ),
        ("format-2/unfinished-own-split", "default", None, "its training starts again"),
    ],
)
def test_unfinished_run_of_earlier_format_finishes(path, recipe, holdout, expected_message, caplog):
    shutil.copytree(FIXTURES[0].parent / path, "run")
    settings = {"recipe": recipe, "width": 4, "depth": 2, "epochs": 4, "holdout": holdout}
    options = {"out": "run", "resume": True, "device": "cpu", **settings}
    arrays = make_small_graph(60, 6)
    if path.endswith("own-split"):  # format 3 draws another split
        arrays = {name: array for name, array in arrays.items() if not name.endswith("mask")}
    with pytest.raises(InputError, match="edges changed"):
        fit(save_arrays("g.npz", arrays | {"edge_index": arrays["edge_index"][:, 1:]}), **options)

    with caplog.at_level("INFO", "cmlp_dgl"):
        run = fit(save_arrays("g.npz", arrays), **options)
    assert expected_message in caplog.text
    assert run.history[-1]["epoch"] == 4
    assert (run.path / "predictions.parquet").exists()
    assert len(Predictor(run.export()).predict(np.zeros((2, 6)))) == 2
