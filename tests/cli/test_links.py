"""Links at prediction, as users give them."""

import io
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pytest

import cmlp_dgl
from cmlp_dgl.data.tables import edge_reading
from runtime import InputError, Predictor
from tests.support import (
    FAST_SETTINGS,
    make_numeric_table,
    run_cli,
    run_cli_json,
    save_arrays,
    write_csv,
)

SETTINGS = FAST_SETTINGS | {"teachers": "far", "epochs": 30}


@pytest.fixture(scope="module")
def linked(tmp_path_factory):
    """A run on tables, and fresh rows that each link to four nodes, mostly of their class."""
    directory = tmp_path_factory.mktemp("links")
    rng = np.random.default_rng(1)
    arrays, x, y = make_numeric_table(1200, [1 / 3] * 3, column_count=6)
    arrays["edge_index"][1, ::4] = rng.integers(1200, size=1500)
    x = x[:600]
    y = y[:600]

    def make_table(x, y, prefix):
        frame = pd.DataFrame(x.round(3), columns=list("abcdef"))
        return frame.assign(id=[f"{prefix}{i}" for i in range(len(y))], label=y)

    edges = pd.DataFrame(
        np.char.add("node-", arrays["edge_index"].T.astype(str)), columns=["source", "target"]
    )
    spec = cmlp_dgl.Tables(make_table(arrays["x"], arrays["y"], "node-"), edges, "label")
    run = cmlp_dgl.fit(spec, out=directory / "run", **SETTINGS)
    new_rows = make_table(x, y, "new-")
    neighbor_indices = [
        [*rng.choice(np.flatnonzero(arrays["y"] == label), 3), rng.integers(1200)] for label in y
    ]
    new_rows.to_csv(directory / "new.csv", index=False)
    return SimpleNamespace(
        run=run,
        base_model=run.export(directory / "base_model.safetensors"),
        model=run.export(directory / "links.safetensors", links=True),
        arrays=arrays,
        new_rows=new_rows,
        rows=directory / "new.csv",
        neighbor_indices=neighbor_indices,
        links=[[f"node-{n}" for n in row_links] for row_links in neighbor_indices],
    )


def list_edges(linked):
    return [
        (row, neighbor)
        for row, row_links in zip(linked.new_rows.id, linked.links, strict=True)
        for neighbor in row_links
    ]


def predict_probabilities(*arguments):
    output = pd.read_csv(io.StringIO(run_cli("predict", *arguments, "--probabilities").stdout))
    return output.filter(like="p_").to_numpy()


@pytest.mark.parametrize("degree", [1, 2, 4])
def test_links_improve_accuracy_and_stay_calibrated(linked, degree):
    model = Predictor(linked.model)
    y = linked.new_rows.label
    links = [
        row_links[:degree] if degree == 4 or i % 4 else row_links[-degree:]
        for i, row_links in enumerate(linked.links)
    ]
    probabilities = model.predict_proba(linked.new_rows, links=links)
    accuracy = np.mean(probabilities.argmax(1) == y)
    assert accuracy > np.mean(model.predict(linked.new_rows) == y) + 0.1
    # With one link, the confidence exceeds the accuracy by 0.03 to 0.09, depending on the seed.
    tolerance = 0.1 if degree == 1 else 0.06
    assert probabilities.max(1).mean() == pytest.approx(accuracy, abs=tolerance)
    assert np.array_equal(model.predict(linked.new_rows, links=links), probabilities.argmax(1))


def test_probabilities_agree_across_link_containers(linked):
    model = Predictor(linked.model)
    records = linked.new_rows.to_dict("records")
    expected = model.predict_proba(linked.new_rows, links=linked.links)
    single_row_probabilities = [
        model.predict_proba(r, links=[row_links])
        for r, row_links in zip(records, linked.links, strict=True)
    ]
    np.testing.assert_allclose(np.concatenate(single_row_probabilities), expected, atol=1e-5)
    noisy = [(*row_links[::-1], row_links[0], "unknown") for row_links in linked.links]
    np.testing.assert_allclose(model.predict_proba(records, links=noisy), expected, atol=1e-6)
    np.testing.assert_allclose(model.predict_proba(records, pl.Series(linked.links)), expected)

    edges = list_edges(linked)
    mixed = [edge[:: 1 if i % 2 else -1] for i, edge in enumerate(edges)] + [("new-1", "new-2")]
    for rows in ([("source", "target"), *edges], [("a", "b"), *mixed], edges):
        actual = predict_probabilities(
            linked.model, linked.rows, "--edges", write_csv("e.csv", rows)
        )
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    result = run_cli_json("evaluate", linked.model, linked.rows, "--edges", "e.csv")["labelled"]
    assert result["accuracy"] == np.mean(expected.argmax(1) == linked.new_rows.label)


@pytest.mark.parametrize("file_name", ["edges.csv", "headerless.csv", "edges.parquet"])
def test_predict_reads_edge_file_in_blocks(linked, monkeypatch, file_name):
    expected = Predictor(linked.model).predict_proba(linked.new_rows, links=linked.links)
    edges = pd.DataFrame(list_edges(linked), columns=["source", "target"])
    # Repeats of the first edge push all others beyond the reader's first batch.
    edges = pd.concat([edges.iloc[[0] * 300_000], edges])
    if file_name.endswith(".parquet"):
        edges.to_parquet(file_name, index=False)
    else:
        edges.to_csv(file_name, index=False, header=file_name == "edges.csv")
    monkeypatch.setattr(edge_reading, "_BLOCK_ROW_COUNT", 1)
    actual = predict_probabilities(linked.model, linked.rows, "--edges", file_name)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_predict_takes_the_endpoint_flags_that_its_error_advises(linked):
    rows = [(*edge, f"e{index % 7}") for index, edge in enumerate(list_edges(linked))]
    write_csv("e.csv", [("paper", "cited", "editor"), *rows])
    arguments = (linked.model, linked.rows, "--edges", "e.csv")
    assert "--source" in run_cli("predict", *arguments, expect_failure=True).stderr
    actual = predict_probabilities(*arguments, "--source", "paper", "--target", "cited")
    expected = Predictor(linked.model).predict_proba(linked.new_rows, links=linked.links)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_row_without_matched_links_gets_base_model_probabilities(linked):
    rows = linked.new_rows[:4]
    model = Predictor(linked.model)
    expected = Predictor(linked.base_model).predict_proba(rows)
    probabilities = model.predict_proba(rows, links=[[], ["nobody"], None, linked.links[3]])
    np.testing.assert_allclose(probabilities[:3], expected[:3], atol=1e-6)
    np.testing.assert_allclose(model.predict_proba(rows), expected, atol=1e-6)
    np.testing.assert_allclose(
        model.predict_proba(rows[:1], links=[["nobody"]]), expected[:1], atol=1e-6
    )


def test_only_linked_export_stores_ids(linked):
    assert (
        b"node-1" not in linked.base_model.read_bytes() and b"node-1" in linked.model.read_bytes()
    )
    assert (linked.model.stat().st_size - linked.base_model.stat().st_size) / 1200 < 128
    with pytest.raises(InputError, match="export --links"):
        Predictor(linked.base_model).predict(linked.new_rows, links=linked.links)
    write_csv("e.csv", list_edges(linked))
    assert (
        "export --links"
        in run_cli(
            "predict", linked.base_model, linked.rows, "--edges", "e.csv", expect_failure=True
        ).stderr
    )
    assert (
        "ONNX"
        in run_cli("export", linked.run.path, "--links", "-o", "m.onnx", expect_failure=True).stderr
    )


@pytest.mark.parametrize(
    ("reformat_edge", "message"),
    [
        (lambda row, neighbor: (row, neighbor.upper()), "node ids are known to the model"),
        (lambda row, neighbor: (row.upper(), neighbor), "names one of the rows"),
        (
            lambda row, neighbor: (row, neighbor.removeprefix("node-")),
            "node ids are known to the model",
        ),
    ],
)
def test_predict_rejects_ids_in_another_format(linked, reformat_edge, message):
    write_csv(
        "e.csv", [("source", "target"), *(reformat_edge(*edge) for edge in list_edges(linked))]
    )
    result = run_cli(
        "predict",
        linked.model,
        linked.rows,
        "--edges",
        "e.csv",
        "-o",
        "out.csv",
        expect_failure=True,
    )
    assert message in result.stderr and not Path("out.csv").exists()


@pytest.mark.parametrize("links", [[["node-1"]], ["node-1", "node-2"], [{"user": ["u"]}, {}], "ab"])
def test_predictor_rejects_links_of_wrong_shape(linked, links):
    with pytest.raises(InputError, match="links"):
        Predictor(linked.model).predict(linked.new_rows[:2], links=links)


def test_predictions_file_scores_held_out_nodes_with_links(linked):
    predictions, split = (
        pd.read_parquet(linked.run.path / f"{n}.parquet") for n in ("predictions", "split")
    )
    is_correct = (predictions.label == linked.arrays["y"])[split["new"] & (split.split == "test")]
    metrics = linked.run.metrics
    assert is_correct.mean() == metrics["linked_node_accuracy"] > metrics["new_node_accuracy"] + 0.1


@pytest.mark.parametrize("flags", [(), ("--holdout", 0), ("--recipe", "paper")])
def test_array_model_takes_node_indices_as_links(linked, flags):
    fast_flags = ("--epochs", 20, "--width", 32)
    trained = run_cli_json(
        "train", "--dataset", save_arrays("g.npz", linked.arrays), *fast_flags, *flags
    )
    run_cli("export", "--links")
    x = linked.new_rows[list("abcdef")].to_numpy()
    y = linked.new_rows.label
    expected = Predictor("model.safetensors").predict_proba(
        x, links=np.array(linked.neighbor_indices)
    )
    assert np.mean(expected.argmax(1) == y) > 0.8
    save_arrays("new.npz", {"x": x, "y": y})
    edges = [
        (row, neighbor)
        for row, row_links in enumerate(linked.neighbor_indices)
        for neighbor in row_links
    ]
    for rows in ([("row", "node"), *edges], [(neighbor, 1200 + row) for row, neighbor in edges]):
        actual = predict_probabilities(
            "model.safetensors", "new.npz", "--edges", write_csv("e.csv", rows)
        )
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert (
        run_cli_json("evaluate", "model.safetensors", "new.npz", "--edges", "e.csv")["labelled"][
            "accuracy"
        ]
        > 0.8
    )
    linked_scores = run_cli_json("evaluate", "model.safetensors", "g.npz")["linked_node"]
    assert (linked_scores and linked_scores["accuracy"]) == trained["linked_node_accuracy"]


def test_evaluate_warns_of_missing_edges_and_compares_with_base_model(linked):
    command = ("evaluate", linked.model, linked.rows)
    assert "Without --edges" in run_cli(*command).stderr
    edges = write_csv("e.csv", list_edges(linked))
    result = run_cli_json(*command, "--edges", edges, "--against", linked.base_model)
    assert result["drift"] == [] and result["against"]["rows"] == len(linked.new_rows)
    assert all(metric["interval"][0] > 0 for metric in result["against"]["differences"])


def test_evaluate_against_uses_links_of_training_dataset_and_warns_on_another(linked):
    run = cmlp_dgl.fit(save_arrays("g.npz", linked.arrays), refit=False, **FAST_SETTINGS)
    linked_path = run.export("linked.safetensors", links=True)
    result = run_cli_json("evaluate", linked_path, "g.npz", "--against", run.export())
    assert result["labelled"]["accuracy"] == run.metrics["linked_node_accuracy"]
    save_arrays("other.npz", linked.arrays | {"x": linked.arrays["x"] + 0.01})
    assert "edges are ignored" in run_cli("evaluate", linked_path, "other.npz").stderr


def test_evaluate_rejects_file_with_only_unknown_labels(linked):
    linked.new_rows.assign(label="kind " + linked.new_rows.label.astype(str)).to_csv("new.csv")
    assert (
        "none of the labels"
        in run_cli("evaluate", linked.base_model, "new.csv", expect_failure=True).stderr
    )
