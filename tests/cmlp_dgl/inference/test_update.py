"""Updates to models with links, through `Predictor` and `cmlp update`."""

import pickle
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import cmlp_dgl
from cmlp_dgl.config import Config
from cmlp_dgl.inference import input_chunks
from cmlp_dgl.metrics.label_encoding import LabelEncoder
from runtime import InputError, Predictor
from runtime.encoders.labels import LabelParser
from tests.support import (
    ROOT,
    make_page_records,
    make_shop,
    run_cli,
    run_cli_json,
    run_python,
    write_csv,
)

FORK_PROGRAM = """
import faulthandler, os, sys, threading
import numpy as np
from runtime import Predictor

faulthandler.dump_traceback_later(120, exit=True)
x = np.random.default_rng(0).random((20, 24), np.float32)
links = [[i, i + 1] for i in range(20)]
reference, model = (Predictor(sys.argv[1], "cpu", backend="numpy") for _ in range(2))
add_batch = lambda predictor, i: predictor.add_nodes(x + i / 100, links, labels=[1] * 20)
states = [reference.predict_proba(x, links)]
for i in range(60):
    add_batch(reference, i)
    states.append(reference.predict_proba(x, links))
writer = threading.Thread(target=lambda: [add_batch(model, i) for i in range(60)])
writer.start()
for _ in range(6):
    if not (process_id := os.fork()):
        result = model.predict_proba(x, links)
        is_consistent = any(np.array_equal(result, state) for state in states)
        os._exit(not is_consistent or add_batch(model, 60).added != 20)
    print(os.waitpid(process_id, 0)[1])
"""


@pytest.fixture(scope="module")
def pages(tables, tmp_path_factory):
    """The linked model of `tables`, and 40 new pages that link to old and new ones."""
    directory = tmp_path_factory.mktemp("pages")
    records = make_page_records(190, seed=1)[0][150:]
    links = [[f"{i:03}", f"{150 + (i + 3) % 40}"] for i in range(40)]
    edges = [(row["id"], id_) for row, ids in zip(records, links, strict=True) for id_ in ids]
    return SimpleNamespace(
        model=tables.run.export(directory / "pages.safetensors", links=True),
        records=records,
        links=links,
        nodes=write_csv(directory / "new.csv", records),
        edges=write_csv(directory / "links.csv", [("source", "target"), *edges]),
    )


@pytest.fixture(scope="module")
def array_model(trained, tmp_path_factory):
    return trained.run.export(tmp_path_factory.mktemp("arrays") / "m.safetensors", links=True)


@pytest.fixture(scope="module")
def payments(tmp_path_factory):
    """A model with links by device and a history by card, whose rows have no ids."""
    directory = tmp_path_factory.mktemp("payments")
    rng = np.random.default_rng(0)
    cards = rng.integers(120, size=800)
    rows = pd.DataFrame(
        {
            "paid_at": pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(800), "h"),
            "card": [f"c{card}" for card in cards],
            "devices": [[f"d{card // 4 * 2 + card % 2}", f"e{card % 30}"] for card in cards],
            "amount": rng.uniform(1, 90, 800).round(2),
            "is_fraud": np.where((cards % 2 == 0) ^ (rng.random(800) < 0.1), "yes", "no"),
        }
    )
    spec = cmlp_dgl.Tables(
        rows[:700], label="is_fraud", link_by=["card", "devices"], label_delay="1h"
    )
    run = cmlp_dgl.fit(spec, out=directory / "run", epochs=3, width=16, depth=1, bins=0)
    model = run.export(directory / "m.safetensors", links=True)
    assert load_model(model).link_resolver and load_model(model).state.history
    later_rows = rows[700:].reset_index(drop=True)
    return SimpleNamespace(
        model=model,
        rows=later_rows,
        queries=later_rows.assign(paid_at=pd.Timestamp("2024-02-05")),
    )


def load_model(path):
    return Predictor(path, "cpu", backend="numpy")


def serialize(predictor):
    return predictor.state.to_model_file().to_bytes()


def predict_pages(predictor, pages):
    return predictor.predict_proba(pages.records, [[record["id"]] for record in pages.records])


@pytest.mark.parametrize(("link_id", "is_matched"), [(900, True), ("900", False), ("00900", False)])
def test_link_matches_a_node_of_its_batch_like_a_stored_node(pages, link_id, is_matched):
    rows = [pages.records[0] | {"id": "0900"}, pages.records[1]]
    links = [[], [link_id]]
    batched, sequential, unlinked = (load_model(pages.model) for _ in range(3))
    batched.add_nodes(rows, links)
    unlinked.add_nodes(rows)
    for row, ids in zip(rows, links, strict=True):
        sequential.add_nodes(row, [ids])
    batched_sums, sequential_sums, unlinked_sums = (
        model.state.to_model_file().links.tensors["state.sums"]
        for model in (batched, sequential, unlinked)
    )
    np.testing.assert_allclose(batched_sums, sequential_sums, atol=1e-5)
    assert np.array_equal(batched_sums, unlinked_sums) != is_matched


def test_added_nodes_become_link_targets_and_survive_saving_and_pickling(pages):
    model = load_model(pages.model)
    before = predict_pages(model, pages)
    assert model.add_nodes(pages.records, pages.links) == (40, 0)
    assert model.add_nodes(pd.DataFrame(pages.records), pages.links) == (0, 40)
    after = predict_pages(model, pages)
    assert np.abs(after - before).max() > 0.01
    model.save_model("next.safetensors")
    for copy in (load_model("next.safetensors"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(predict_pages(copy, pages), after)
    single_row = model.predict_proba(pages.records[0], [["150"]])
    np.testing.assert_allclose(single_row, after[:1], atol=1e-5)


def test_update_command_equals_the_library_and_keeps_the_inputs_private(pages):
    model = load_model(pages.model)
    model.add_nodes(pages.records, pages.links)
    frame = pd.read_csv(pages.nodes, dtype=str)
    frame.drop(columns="page_type").to_csv("rows.csv", index=False)
    frame[["id", "page_type"]].to_csv("labels.csv", index=False, sep=";")
    Path("labels.csv").chmod(0o600)
    flags = ["--nodes", "rows.csv", "--labels", "labels.csv", "--edges", pages.edges]
    result = run_cli_json("update", pages.model, *flags, "-o", "next.safetensors")
    assert [counts["added"] for counts in result["inputs"]] == [40, 40]
    actual = predict_pages(load_model("next.safetensors"), pages)
    np.testing.assert_allclose(actual, predict_pages(model, pages), atol=0.01)
    assert Path("next.safetensors").stat().st_mode & 0o077 == 0


def test_update_command_rejects_row_ids_that_a_spreadsheet_rounded(pages):
    ids = [*map(str, range(1000, 2200)), "4.11111E+15", "4.11111E+15"]
    path = write_csv(Path("rounded.csv"), [pages.records[0] | {"id": id_} for id_ in ids])
    result = run_cli("update", pages.model, "--nodes", path, "-o", "next", expect_failure=True)
    assert "column 'id': the id '4.11111E+15' has lost its last digits" in result.output


def test_evaluate_excludes_the_rows_whose_labels_the_runtime_added(pages):
    model = load_model(pages.model)
    model.add_nodes(pages.records, pages.links, labels=[None] * 40)
    labels = [{"id": int(r["id"]), "page_type": r["page_type"]} for r in pages.records[:15]]
    assert model.add_labels(labels, pages.links[:15]) == (15, 0)
    model.save_model("next.safetensors")
    assert run_cli_json("evaluate", "next.safetensors", pages.nodes)["trained_rows"] == 15


def test_array_updates_agree_with_the_command_and_are_excluded(array_model, monkeypatch):
    monkeypatch.setattr(input_chunks, "_MAX_ARRAY_CHUNK_ROW_COUNT", 8)
    x = np.random.default_rng(0).normal(size=(30, 24)).astype(np.float32)
    y = np.arange(30) % 3
    links = [[i, 300 + (i + 9) % 30] for i in range(30)]
    model = load_model(array_model)
    assert model.add_nodes(x, links) == (30, 0)
    assert model.add_labels(x[:10], links[:10], labels=y[:10], ids=range(300, 310)) == (10, 0)
    for _ in range(3):
        model.add_nodes(x[:5] + 1, labels=y[:5])
    model.save_model("library.safetensors")
    np.savez("all.npz", x=x, y=y)
    assert run_cli_json("evaluate", "library.safetensors", "all.npz")["trained_rows"] == 10

    model = load_model(array_model)
    model.add_nodes(x, links, labels=y)
    write_csv(
        "edges.csv", [("source", "target"), *((300 + i, j) for i in range(30) for j in links[i])]
    )
    run_cli("update", array_model, "--nodes", "all.npz", "--edges", "edges.csv", "-o", "cli.st")
    actual = load_model("cli.st").predict_proba(x, links)
    np.testing.assert_allclose(actual, model.predict_proba(x, links), atol=0.01)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("add_nodes", {"labels": [0]}, "labels must be a list with an entry for each of the 2"),
        ("add_nodes", {"labels": [0, 7]}, "row 1: .* is not a class"),
        ("add_nodes", {"ids": [300, "a"]}, "row 1: the id 'a'"),
        ("add_labels", {"ids": [0, 1]}, "labels="),
        ("add_labels", {"labels": [0, 1]}, "expected a node id"),
        ("add_labels", {"labels": [0, 1], "ids": [0, 999]}, "row 1: .* is not a node"),
    ],
)
def test_invalid_array_update_changes_nothing(array_model, method, arguments, message):
    model = load_model(array_model)
    assert model.add_nodes(np.zeros((0, 24))) == (0, 0)
    before = serialize(model)
    with pytest.raises(InputError, match=message):
        getattr(model, method)(np.ones((2, 24)), [[1], [2]], **arguments)
    assert serialize(model) == before


@pytest.mark.parametrize(("column", "cell"), [("amount", "much"), ("paid_at", None)])
def test_bad_batch_changes_neither_links_nor_history(payments, column, cell):
    model = load_model(payments.model)
    records = payments.rows.to_dict("records")
    model.add_nodes(records[0])
    before = serialize(model)
    records[5][column] = cell
    with pytest.raises(InputError, match="row 4"):
        model.add_nodes(records[1:])
    assert serialize(model) == before


def test_links_and_history_are_the_same_row_by_row_and_at_once(payments):
    single = load_model(payments.model)
    batch = load_model(payments.model)
    before = batch.predict_proba(payments.queries)
    for record in payments.rows.to_dict("records"):
        single.add_nodes(record)
    batch.add_nodes(pa.Table.from_pandas(payments.rows))
    expected = batch.predict_proba(payments.queries)
    assert np.abs(expected - before).max() > 0.02
    assert batch.add_nodes(payments.rows) == (0, 100)
    np.testing.assert_array_equal(batch.predict_proba(payments.queries), expected)
    np.testing.assert_allclose(single.predict_proba(payments.queries), expected, atol=0.005)


def test_retry_without_ids_is_skipped_after_the_history_has_changed(tmp_path):
    orders, views, products = make_shop()
    orders = orders.drop(columns="id")
    is_old_view = views.viewed_at < orders.ordered_at[1000]
    tables = {"views": views[is_old_view], "products": products}
    spec = cmlp_dgl.Tables(orders[:1000], label="returned", link_by="customer_id", tables=tables)
    run = cmlp_dgl.fit(spec, out=tmp_path / "run", epochs=1, width=16, depth=1, bins=0)
    model = load_model(run.export(tmp_path / "m.safetensors", links=True))
    batch = orders[1000:1020]
    assert model.add_nodes(batch.drop(columns="returned")) == (20, 0)
    assert model.add_labels(batch) == (20, 0)
    model.add_events("views", views[~is_old_view])
    assert model.add_nodes(batch.drop(columns="returned")) == (0, 20)
    assert model.add_labels(batch) == (0, 20)
    next_week = batch.assign(ordered_at=batch.ordered_at + pd.Timedelta(days=7))
    assert model.add_labels(next_week) == (20, 0)


def test_labels_without_ids_count_once_in_add_nodes_and_add_labels(tmp_path):
    orders = make_shop()[0].drop(columns="id")
    spec = cmlp_dgl.Tables(orders[:300], label="returned", link_by="customer_id", time="none")
    run = cmlp_dgl.fit(spec, out=tmp_path / "run", epochs=1, width=16, depth=1, teachers="near")
    model = load_model(run.export(tmp_path / "m.safetensors", links=True))
    assert model.add_nodes(orders[300:320]) == (20, 0)
    assert model.add_labels(orders[300:320]) == (0, 20)


def test_update_command_reads_other_formats_for_links_and_history(payments):
    model = load_model(payments.model)
    model.add_nodes(payments.rows)
    options = {"sep": ";", "decimal": ",", "date_format": "%d/%m/%Y %H:%M", "encoding": "utf-16"}
    payments.rows.rename(columns=str.upper).to_csv("rows.csv", index=False, **options)
    flags = ["--nodes", "rows.csv", "--encoding", "utf-16", "--column", "paid_at=date-dmy"]
    run_cli("update", payments.model, *flags, "-o", "next.safetensors")
    actual = load_model("next.safetensors").predict_proba(payments.queries)
    np.testing.assert_allclose(actual, model.predict_proba(payments.queries), atol=1e-3)


@pytest.mark.parametrize("row_count", [1, 20])
def test_concurrent_prediction_sees_links_and_history_of_the_same_update(payments, row_count):
    queries = payments.queries.to_dict("records")[:row_count]
    keys = {name: queries[0][name] for name in ("card", "devices")}
    rows = [row | keys for row in payments.rows.to_dict("records")[:40]]
    reference = load_model(payments.model)
    model = load_model(payments.model)
    states = [reference.predict_proba(queries)]
    for row in rows:
        reference.add_nodes(row)
        states.append(reference.predict_proba(queries))
    writer = threading.Thread(target=lambda: list(map(model.add_nodes, rows)))
    writer.start()
    results = [model.predict_proba(queries)]
    while writer.is_alive():
        results.append(model.predict_proba(queries))
    assert {result.tobytes() for result in results} <= {state.tobytes() for state in states}


def test_child_forked_during_updates_has_a_consistent_and_updatable_model(array_model):
    assert run_python("-c", FORK_PROGRAM, str(array_model)).split() == ["0"] * 6


def test_model_without_state_names_the_cause_and_imports_no_update_code(trained):
    old_model = ROOT / "tests/fixtures/format-2/model.safetensors"
    for model, message in ((trained.model, "export --links"), (old_model, "format 2")):
        flags = ["--nodes", trained.data, "-o", "next.safetensors"]
        assert message in run_cli("update", model, *flags, expect_failure=True).output
    code = (
        "import sys, runtime; runtime.Predictor(sys.argv[1], backend='numpy'); print(*sys.modules)"
    )
    assert "runtime.history" not in run_python("-c", code, str(trained.model))


@pytest.mark.parametrize("is_multilabel", [False, True])
@pytest.mark.parametrize("settings", [{}, {"label_case": "keep", "unlabelled": "tbd, x"}])
def test_label_parser_agrees_with_the_label_encoder(is_multilabel, settings):
    classes = ["a", "B", "none"]
    parser = LabelParser(classes, is_multilabel, settings)
    for cell in ["a", "b.", "none", "", "-1", "Unlabeled", "x", "[]", "a|B", "nan|-1", "other"]:
        encoder = LabelEncoder(classes, Config(**settings))
        encode = encoder.encode_multilabel_cells if is_multilabel else encoder.encode_cells
        labeled_mask, labels = encode([cell])
        parsed = parser.build_labels([parser.parse_cell(cell, allow_new_classes=True)])
        assert parsed.is_labeled == labeled_mask, cell
        for index in range(3 * labeled_mask[0]):
            expected = labels[:, index] if is_multilabel else labels == index
            assert parsed.get_indicator(index) == expected, cell
