"""`Tables.tables` and `label_delay`, and the time and split of a node table that has them."""

from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cli.options import parse_related_tables
from cmlp_dgl import Config, Tables
from cmlp_dgl.data.sources import list_input_paths
from cmlp_dgl.data.splits import TEST, TRAIN, VAL
from cmlp_dgl.data.tables.column_roles import read_node_table
from cmlp_dgl.data.tables.node_splitting import split_nodes
from cmlp_dgl.data.tables.time_columns import TimeColumn
from runtime import InputError

DAYS = np.arange(200)
ROWS = pd.DataFrame(
    {"seen": pd.Timestamp("2020-01-01") + pd.to_timedelta(DAYS, "D"), "y": DAYS % 2}
)


def split_rows(rows, config=None, **options):
    spec = Tables(rows, label="y", **options)
    config = config or Config()
    return split_nodes(read_node_table(spec, config), spec, config)


def test_related_tables_are_named_by_stem_and_are_inputs():
    spec = Tables("rows.csv", label="y", tables=["db/orders.csv.gz", Path("users.parquet")])
    assert list(spec.get_related_tables()) == ["orders", "users"]
    assert list_input_paths(spec) == list(map(Path, ["rows.csv", *spec.tables]))


def test_table_flag_takes_a_name_or_a_partitioned_path():
    tables = parse_related_tables(["sales=a/b=1.csv", "db/year=2020/users.csv"])
    assert tables == {"sales": Path("a/b=1.csv"), "users": Path("db/year=2020/users.csv")}


@pytest.mark.parametrize("tables", [["a/x.csv", "b/X.csv"], ["nodes.csv"], [ROWS], ROWS])
def test_related_table_requires_a_unique_name(tables):
    with pytest.raises(InputError, match="name"):
        Tables(ROWS, label="y", tables=tables)


@pytest.mark.parametrize(
    ("times", "is_date", "label_delay", "expected"),
    [
        (18_000, True, "6h", 0.25),
        (18_000, True, timedelta(days=30), 30),
        (18_000, True, "0", 0),
        (1.6e12, False, "2s", 2000),
        (7, False, "3", 3),
        (7, False, 1.5, 1.5),
    ],
)
def test_label_delay_is_converted_to_time_units(times, is_date, label_delay, expected):
    column = TimeColumn("t", np.array([times], float), is_date)
    assert column.convert_label_delay(label_delay) == pytest.approx(expected)


@pytest.mark.parametrize("label_delay", ["soon", "-2h", -1, "6M", "", 30])
def test_invalid_label_delay_is_rejected(label_delay):
    with pytest.raises(InputError, match="label_delay must"):
        split_rows(ROWS, label_delay=label_delay)


def test_label_delay_selects_the_only_timestamp_column():
    rows = ROWS.assign(birth_date=ROWS.seen, closed=ROWS.seen.where(ROWS.y == 0))
    assert split_rows(rows, label_delay="1d").times.name == "seen"
    with pytest.raises(InputError, match="time='seen' or time='paid'"):
        split_rows(ROWS.assign(paid=ROWS.seen), label_delay="1d")


def test_only_label_delay_requires_a_time():
    rows = ROWS.assign(seen=DAYS % 7)
    assert split_rows(rows, tables={"users": ROWS}).times is None
    with pytest.raises(InputError, match="label_delay needs the time"):
        split_rows(rows, label_delay=0)


@pytest.mark.parametrize("middle_split", ["val", "train"])
def test_predefined_split_in_time_order_holds_out_later_rows(middle_split):
    names = np.repeat(["train", middle_split, "test"], [120, 30, 50])
    split = split_rows(ROWS.assign(split=names), time="seen").split
    assert split.is_predefined
    assert split.new_node_mask.tolist() == (DAYS >= 120).tolist()
    assert split.assignments[120:].tolist() == [VAL] * 30 + [TEST] * 50
    assert np.bincount(split.assignments[:120])[[TRAIN, VAL]].tolist() == [108, 12]


def test_predefined_split_out_of_time_order_is_kept(caplog):
    graph = split_rows(
        ROWS.assign(split=["train", "train", "val", "val", "test"] * 40), time="seen"
    )
    assert graph.split.assignments.tolist() == [TRAIN, TRAIN, VAL, VAL, TEST] * 40
    assert graph.times is not None
    assert "not in time order" in caplog.text


def test_split_by_with_time_is_reported(caplog):
    split_rows(ROWS, Config(split_by="class"), time="seen")
    assert "split_by='class' has no effect" in caplog.text
