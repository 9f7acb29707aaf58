"""The frequent values of a `link_by` column are also features, which a record may lack."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cmlp_dgl
from cmlp_dgl import Config, Tables
from cmlp_dgl.data.sources import load_dataset
from cmlp_dgl.inference.batch_prediction import predict_chunks
from cmlp_dgl.inference.input_file import InputFile
from runtime import InputError, Predictor

ROWS = np.arange(800)
ORDERS = pd.DataFrame(
    {
        "amount": np.random.default_rng(0).normal(size=800).round(3),
        "shop": [f"rare{row // 50}" if row % 25 == 0 else f"s{row % 4}" for row in ROWS],
        "card": [f"c{row % 200}" for row in ROWS],
        "ip": [f"ip{row}" if row % 2 else f"proxy{row % 4}" for row in ROWS],
        "y": ROWS % 4 // 3 ^ (ROWS % 7 == 0),
    }
)


def get_terms(table=ORDERS, **options):
    spec = Tables(table, label="y", link_by="shop,card,ip", **options)
    encoders = load_dataset(spec, Config()).preprocessor.encoders
    return {encoder.name: encoder.terms for encoder in encoders if encoder.name != "amount"}


def test_only_frequent_values_with_high_coverage_are_stored():
    assert get_terms() == {"shop": ["s0", "s1", "s2", "s3"]}


def test_ignored_link_column_and_column_of_lists_are_not_features():
    assert get_terms(columns={"shop": "ignore"}) == {}
    assert get_terms(ORDERS.assign(shop='["' + ORDERS.shop + '"]')) == {}


def test_model_without_links_accepts_records_without_the_link_column():
    spec = Tables(ORDERS, label="y", link_by="shop,card,ip")
    run = cmlp_dgl.fit(spec, epochs=1, width=8, depth=1, bins=0, teachers="none")
    predictor = Predictor(run.export())
    rows = ORDERS[["amount"]][:100]
    expected = predictor.predict_proba(rows.assign(shop="unknown"))
    assert not np.allclose(predictor.predict_proba(rows.assign(SHOP="s3")), expected)

    rows.to_csv("rows.csv", index=False)
    (chunk,) = predict_chunks(predictor, InputFile(path=Path("rows.csv")))
    np.testing.assert_allclose(chunk.probabilities, expected, atol=1e-5)
    for records in (rows, rows[:3], rows.to_dict("records"), rows[:1].to_dict("records")):
        probabilities = predictor.predict_proba(records)
        np.testing.assert_allclose(probabilities, expected[: len(records)], atol=1e-5)
    with pytest.raises(InputError, match="missing column 'amount' "):
        predictor.predict_proba({"shop": "s1"})
    assert predictor.predict_proba({"amount": 1, "shop": ["s1", "s2"]}).size == 2
