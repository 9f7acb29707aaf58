"""`--id` with several columns, from training to the output of `predict`."""

import numpy as np
import pandas as pd
import pytest

from cmlp_dgl import Config, Tables
from cmlp_dgl.data.sources import load_dataset
from runtime import InputError
from tests.support import run_cli

ROWS = np.arange(240)
SALES = pd.DataFrame(
    {
        "store": ROWS % 30,
        "date": [f"2024-03-{1 + row // 30:02}" for row in ROWS],
        "x": np.random.default_rng(0).normal(size=240),
        "y": ROWS * 7 % 11 % 2,
    }
)


def test_every_output_has_all_id_columns():
    SALES.to_csv("sales.csv", index=False)
    run_cli(
        *"train --nodes sales.csv --label y --id store,date --time date --link-by store".split(),
        *"--teachers none --epochs 1 --width 8 --bins 0 --out run".split(),
    )
    run_cli("export", "run", "-o", "m.safetensors")
    run_cli("predict", "m.safetensors", "sales.csv", "-o", "default.parquet")
    run_cli("predict", "m.safetensors", "sales.csv", "--id", "date,store", "-o", "named.parquet")
    expected = SALES[["store", "date"]].astype(str).to_dict("list")
    for path in ("run/predictions.parquet", "run/split.parquet", "default.parquet"):
        assert pd.read_parquet(path).iloc[:, :2].to_dict("list") == expected
    assert list(pd.read_parquet("named.parquet")) == ["date", "store", "label", "probability"]


def test_id_column_name_may_contain_a_comma():
    table = SALES.assign(**{"store,date": ROWS})
    dataset = load_dataset(Tables(table, label="y", id="store,date", time="none"), Config())
    assert dataset.preprocessor.id_columns == ["store,date"]


def test_id_column_that_is_named_like_an_output_is_renamed():
    spec = Tables(SALES.rename(columns={"date": "new"}), label="y", id=["store", "new"])
    assert list(load_dataset(spec, Config()).get_id_columns("row", ["new"])) == ["store", "id_new"]


def test_duplicate_combination_raises_input_error():
    table = pd.concat([SALES, SALES[3:4]], ignore_index=True)
    with pytest.raises(InputError, match="first '3,2024-03-01' in data rows 4 and 241"):
        load_dataset(Tables(table, label="y", id=["store", "date"]), Config())


def test_edge_table_requires_one_id_column():
    edges = pd.DataFrame({"source": [0], "target": [1]})
    with pytest.raises(InputError, match="an edge table refers to a row by one"):
        load_dataset(Tables(SALES, edges, "y", id=["store", "date"]), Config())
