"""No row gets an edge that is dated after it, in training or in `predict` and `evaluate`."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cmlp_dgl
from cmlp_dgl import Config, Tables
from cmlp_dgl.data.sources import load_dataset
from cmlp_dgl.inference.batch_prediction import predict_chunks
from cmlp_dgl.inference.input_file import InputFile
from runtime import InputError, Predictor

ROW_COUNT = 40
START = pd.Timestamp("2024-03-01 09:30")
DAY = pd.Timedelta(days=1)
TIMES = pd.Series(START + DAY * np.arange(ROW_COUNT))


def make_nodes(times=TIMES):
    rows = np.arange(len(times))
    ids = [f"n{row}" for row in rows]
    return pd.DataFrame({"id": ids, "created": times, "x": rows * 7 % 11 / 3, "y": rows % 2})


def make_edges(initial_times, later_times, name="logged"):
    """Each row has an edge to the account "initial", and one to the account "later"."""
    ids = make_nodes(initial_times).id
    return pd.concat(
        pd.DataFrame({"id": ids, "account": account, name: times})
        for account, times in (("initial", initial_times), ("later", later_times))
    ).reset_index(drop=True)


def load_tables(nodes, edges, **options):
    if "account" in getattr(edges, "columns", ()):
        options["entity"] = "account"
    return load_dataset(Tables(nodes, edges, "y", time="created", **options), Config())


def get_links(dataset):
    """Return (row id, linked id) pairs, with the later row first for an edge between rows."""
    ids = dataset.ids.to_pylist()
    links = {(ids[max(edge)], ids[min(edge)]) for edge in dataset.edges.T}
    for entities in dataset.entities:
        links |= {(ids[row], entities.ids[entity].as_py()) for row, entity in entities.edges.T}
    return links


def count_accounts(dataset):
    return pd.Series([account for _, account in get_links(dataset)]).value_counts().to_dict()


# (row, linked row or account, day of the edge)
EDGE_LISTS = st.lists(st.tuples(*[st.integers(0, ROW_COUNT - 1)] * 3), min_size=1, max_size=60)


@settings(max_examples=20, deadline=None)
@given(EDGE_LISTS, EDGE_LISTS, st.integers(10, ROW_COUNT - 1), st.booleans())
def test_changes_after_a_row_do_not_change_its_links(edges, other_edges, last_row, delete_rows):
    def load_past_links(nodes, edges):
        rows, others, days = np.array([(0, 1, 0), *edges]).T
        common = {"source": [f"n{row}" for row in rows], "logged": TIMES[days].to_numpy()}
        tables = [
            pd.DataFrame(common | {"target": [f"n{row}" for row in others]}),
            pd.DataFrame(common | {"user": [f"u{row}" for row in others]}),
        ]
        spec = Tables(nodes, tables, "y", time="created", entity="user")
        links = get_links(load_dataset(spec, Config(drop_dangling=True)))
        return {link for link in links if int(link[0][1:]) <= last_row}

    changed_nodes = make_nodes()
    changed_nodes.loc[last_row + 1 :, "created"] += 100 * DAY
    changed_edges = [edge for edge in edges if edge[2] <= last_row]
    changed_edges += [edge for edge in other_edges if edge[2] > last_row]
    expected = load_past_links(make_nodes(), edges)
    if delete_rows:
        changed_nodes = changed_nodes[: last_row + 1]
    assert load_past_links(changed_nodes, changed_edges) == expected
    assert {
        (f"n{row}", f"u{user}") for row, user, day in edges if day <= row <= last_row
    } <= expected


def test_edge_between_rows_is_kept_until_the_later_row():
    edges = pd.DataFrame(
        {"source": ["n1", "n9", "n1", "n38"], "target": ["n5", "n2", "n3", "n39"]}
    ).assign(logged=[TIMES[5], TIMES[4], TIMES[4], TIMES[39] + DAY])
    assert get_links(load_tables(make_nodes(), edges)) == {("n5", "n1"), ("n9", "n2")}


SECONDS = (TIMES - pd.Timestamp(0)) // pd.Timedelta(seconds=1)
DAYS = TIMES.dt.normalize()
YEARS = pd.Series(1980 + np.arange(ROW_COUNT))
JUNE_DATES = pd.to_datetime(YEARS.astype(str) + "-06-15")
STEPS = pd.Series(np.arange(ROW_COUNT) // 2)


@pytest.mark.parametrize(
    ("row_times", "initial_times", "later_times"),
    [
        (TIMES, TIMES, TIMES + pd.Timedelta(seconds=1)),
        (TIMES, SECONDS * 1000, SECONDS * 1000 + 1),
        (SECONDS, TIMES, TIMES + DAY),
        (DAYS, TIMES, DAYS + DAY + pd.Timedelta(seconds=1)),
        (TIMES, DAYS - DAY, DAYS),
        (YEARS, JUNE_DATES, JUNE_DATES + 200 * DAY),
        (YEARS, YEARS + 0.5, YEARS + 1),
        (JUNE_DATES, YEARS - 1, YEARS),
        (STEPS, STEPS, STEPS + 0.5),
    ],
)
def test_edge_times_are_detected_by_value_and_compared(row_times, initial_times, later_times):
    edges = make_edges(initial_times, later_times).assign(rating=3, note="text")
    assert count_accounts(load_tables(make_nodes(row_times), edges)) == {"initial": ROW_COUNT}


@pytest.mark.parametrize("file_name", ["e.csv", "e.parquet", "headerless.csv"])
def test_edge_times_are_detected_in_every_file_format(file_name, caplog):
    edges = make_edges(TIMES, TIMES + DAY)
    entity = "column 2" if file_name == "headerless.csv" else "account"
    if file_name.endswith("parquet"):
        edges.to_parquet(file_name)
    else:
        edges.to_csv(file_name, index=False, header=file_name == "e.csv")
    with caplog.at_level(logging.INFO):
        dataset = load_tables(make_nodes(), file_name, entity=entity)
    assert count_accounts(dataset) == {"initial": ROW_COUNT}
    assert "dropped 40 of 80 edges" in caplog.text


def test_multiple_time_columns_require_edge_time():
    edges = make_edges(TIMES, TIMES + DAY).assign(expires=START + 900 * DAY)
    with pytest.raises(InputError, match="edge_time='logged', edge_time='expires', or"):
        load_tables(make_nodes(), edges)
    assert count_accounts(load_tables(make_nodes(), edges, edge_time="Logged")) == {"initial": 40}
    assert len(get_links(load_tables(make_nodes(), edges, edge_time="none"))) == 80
    with pytest.raises(InputError, match="needs an edge table with that column"):
        load_tables(make_nodes(), edges[["id", "account"]], edge_time="logged")


def test_quantity_in_the_range_of_the_times_is_ambiguous():
    quantities = pd.Series(np.random.default_rng(0).integers(20, size=ROW_COUNT))
    with pytest.raises(InputError, match="'quantity' may be the time"):
        load_tables(make_nodes(STEPS), make_edges(quantities, quantities, "quantity"))


def test_rows_after_cutoff_do_not_decide_whether_external_ids_are_kept():
    edges = pd.DataFrame({"source": ["n0", "n1", "n38", "n39"], "target": ["n1", "e", "e", "e"]})
    assert not load_tables(make_nodes(), edges).entities


def test_predict_ignores_edges_dated_after_their_row():
    times = pd.Series(START + DAY * np.arange(300))
    nodes = make_nodes(times)
    edges = pd.DataFrame({"id": nodes.id, "account": "a" + nodes.y.astype(str), "logged": times})
    tables = Tables(nodes, edges, "y", time="created", entity="account")
    run = cmlp_dgl.fit(tables, epochs=1, width=8, depth=1, bins=0, teachers="near")
    predictor = Predictor(run.export(links=True))
    nodes[:3].to_csv("rows.csv", index=False)
    pd.DataFrame(
        {"id": ["n0", "n1", "n1", "n2"], "account": "a0", "renamed": times[[0, 5, 1, 3]]}
    ).to_csv("edges.csv", index=False)

    def find_linked_rows(**options):
        input_file = InputFile(path=Path("rows.csv"), edges=[Path("edges.csv")], **options)
        (chunk,) = predict_chunks(predictor, input_file)
        return chunk.links.stack_known_links()[0].tolist()

    assert find_linked_rows() == [0, 1]
    assert find_linked_rows(edge_time="none") == [0, 1, 2]
