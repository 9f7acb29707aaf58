"""Links to ids that the model does not know, or that are not nodes."""

import io
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import cmlp_dgl
from cmlp_dgl.data import sources
from runtime import Predictor
from tests.support import FAST_SETTINGS, run_cli

NODE_COUNT = 400


@pytest.fixture(scope="module")
def citations(tmp_path_factory):
    """Rows whose class shows only in the external ids that they cite, and in their postcode."""
    directory = tmp_path_factory.mktemp("citations")
    rng = np.random.default_rng(0)
    row_count = NODE_COUNT + 100
    labels = rng.integers(2, size=row_count)
    rows = pd.DataFrame({"id": [f"p{index}" for index in range(row_count)], "y": labels})
    rows["x"] = rng.normal(size=row_count).round(3)
    rows["postcode"] = [f"0{2000 + rng.integers(10) + 5 * label}" for label in labels]
    links = [
        [f"p{rng.integers(NODE_COUNT)}"]
        + [f"e{2 * target + label}" for target in rng.integers(20, size=2)]
        + [f"unique-{index}-{k}" for k in range(6)]
        for index, label in enumerate(labels)
    ]
    edges = pd.DataFrame({"source": rows.id, "target": links}).explode("target")
    edges.to_csv(directory / "edges.csv", index=False)
    rows[NODE_COUNT:].to_csv(directory / "new.csv", index=False)
    models = {}
    for name, drop_dangling in (("kept", None), ("dropped", True)):
        spec = cmlp_dgl.Tables(rows[:NODE_COUNT], directory / "edges.csv", "y", link_by="postcode")
        run = cmlp_dgl.fit(spec, out=directory / name, drop_dangling=drop_dangling, **FAST_SETTINGS)
        models[name] = run.export(directory / f"{name}.safetensors", links=True)
    return SimpleNamespace(
        models=models,
        rows=rows[NODE_COUNT:],
        links=links[NODE_COUNT:],
        rows_path=directory / "new.csv",
        edges_path=directory / "edges.csv",
    )


def run_predict(*arguments):
    result = run_cli("predict", *arguments, "--probabilities")
    return pd.read_csv(io.StringIO(result.stdout)).filter(like="p_").to_numpy(), result.stderr


def test_external_ids_inform_predictions(citations):
    accuracies = {
        name: np.mean(Predictor(path).predict(citations.rows, citations.links) == citations.rows.y)
        for name, path in citations.models.items()
    }
    assert accuracies["kept"] > 0.95 > 0.85 > accuracies["dropped"]


@pytest.mark.parametrize("name", ["kept", "dropped"])
def test_predictions_agree_across_containers_without_drift(citations, name):
    path = citations.models[name]
    expected, messages = run_predict(path, citations.rows_path, "--edges", citations.edges_path)
    assert "drifted" not in messages and "Without --edges" not in messages
    predictor = Predictor(path, backend="numpy")
    frame = pd.read_csv(citations.rows_path)  # whose postcodes have lost their zero
    np.testing.assert_allclose(predictor.predict_proba(frame, citations.links), expected, atol=1e-5)
    predictor = Predictor(path)
    records = zip(frame.to_dict("records"), citations.links, strict=True)
    single_rows = [predictor.predict_proba(record, [links]) for record, links in records]
    np.testing.assert_allclose(np.concatenate(single_rows), expected, atol=1e-5)


def test_list_of_link_values_is_read_from_text(citations):
    lists = [[postcode, "02007"] for postcode in citations.rows.postcode]
    rows = citations.rows.assign(postcode=lists)
    rows.to_csv("new.csv", index=False)
    predictor = Predictor(citations.models["kept"])
    expected = predictor.predict_proba(rows)
    actual, _ = run_predict(citations.models["kept"], "new.csv")
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    record = pd.read_csv("new.csv").to_dict("records")[0]
    np.testing.assert_allclose(predictor.predict_proba(record), expected[:1], atol=1e-5)
    spec = cmlp_dgl.Tables("new.csv", label="y", link_by="postcode")
    (entities,) = sources.load_dataset(spec, cmlp_dgl.Config()).entities
    assert set(entities.ids.to_pylist()) == set(rows.postcode.explode())


def test_predict_scores_rows_whose_link_values_are_all_new(citations):
    citations.rows.assign(postcode=range(90_000, 90_100)).to_csv("new.csv", index=False)
    probabilities, messages = run_predict(citations.models["kept"], "new.csv")
    assert len(probabilities) == 100
    assert "postcode: 0% of the ids are known" in messages


def test_predict_rejects_thousands_points_although_short_ids_match(citations):
    postcodes = [f"2.{number:03}" for number in range(1, 10)] * 10 + ["2001"] * 10
    citations.rows.assign(postcode=postcodes).to_csv("new.csv", index=False)
    message = run_cli("predict", citations.models["kept"], "new.csv", expect_failure=True).stderr
    assert "Expected ids like '02001', got '2.001'" in message


def test_predict_rejects_link_values_that_a_spreadsheet_rounded(citations):
    citations.rows.assign(postcode="4,11111E+15").to_csv("new.csv", index=False)
    message = run_cli("predict", citations.models["kept"], "new.csv", expect_failure=True).stderr
    assert "has lost its last digits" in message


def test_predict_scores_rows_that_no_edge_names(citations):
    citations.rows[:2].assign(id=["isolated-1", "isolated-2"]).to_csv("new.csv", index=False)
    arguments = citations.models["kept"], "new.csv", "--edges", citations.edges_path
    probabilities, messages = run_predict(*arguments)
    assert len(probabilities) == 2
    assert "names one of the rows" in messages


def test_predict_without_edges_warns_of_the_option_and_not_of_drift(citations):
    _, messages = run_predict(citations.models["kept"], citations.rows_path)
    assert "Without --edges" in messages and "drifted" not in messages


def test_predict_reports_an_empty_link_column_as_drift(citations):
    pd.concat([citations.rows] * 10).assign(postcode="").to_csv("new.csv", index=False)
    _, messages = run_predict(citations.models["kept"], "new.csv")
    assert "postcode: no row has any" in messages and "node links" not in messages
