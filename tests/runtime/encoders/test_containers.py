"""A record's features do not depend on its container (frame, dict, CSV, JSON) or its batch."""

import io
import json
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import cache
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cmlp_dgl import Config, Tables
from cmlp_dgl.data import sources
from runtime import InputError
from runtime.encoders.category import CategoryEncoder
from runtime.encoders.date import DateEncoder
from runtime.encoders.preprocessor import Preprocessor
from runtime.encoders.tokens import TokensEncoder
from runtime.engines import records
from tests.support import run_python

START = datetime(2024, 3, 25)
# The cell of level i, the pandas dtype, and the kinds to request; "" is the inferred one.
COLUMN_TYPES = {
    "integer": (lambda i: 3 * i, "Int64", ["", "category", "code"]),
    "float32": (lambda i: i / 10, "float32", ["", "category"]),
    "decimal": (lambda i: Decimal(f"{i}.50"), object, ["", "category"]),
    "boolean": (lambda i: i > 2, "boolean", ["", "category"]),
    "postcode": (lambda i: f"0213{i}", "str", [""]),
    "measurement": (lambda i: f"{i}.5 kg", "str", ["number"]),
    "date": (lambda i: date(2024, 3, 1 + i), object, ["", "category"]),
    "timestamp": (lambda i: START + timedelta(hours=7 * i), "M8[ns]", ["", "category"]),
    "zoned": (
        lambda i: START.replace(tzinfo=UTC, hour=i),
        "datetime64[us, Asia/Tokyo]",
        ["", "category"],
    ),
    "duration": (lambda i: timedelta(hours=9 * i - 9), "m8[us]", ["", "category"]),
    "nanoseconds": (lambda i: timedelta(days=i), "m8[ns]", ["", "category"]),
    "time": (lambda i: time(i, 30), object, ["", "category"]),
    "period": (lambda i: pd.Period("2024-01", "M") + i, "period[M]", ["", "category"]),
    "interval": (lambda i: pd.Interval(i, i + 1), "category", [""]),
    "uuid": (lambda i: UUID(int=i), object, ["category"]),
    "text": (lambda i: ["NA", "na na", "null set", "a", "b", "n/a"][i], "str", ["text", "tokens"]),
    "list": (lambda i: [f"t{i}", "all"], object, [""]),
    "vector": (lambda i: [i / 3, -1.5], object, [""]),
}
LEVELS = [0, 1, 2, 3, 4, 5, None]
PANDAS_ONLY = ("period",)


def build_frame(type_name, levels):
    build_cell, dtype, _ = COLUMN_TYPES[type_name]
    cells = [None if level is None else build_cell(level) for level in levels]
    return pd.DataFrame({"c": pd.Series(cells, dtype=dtype), "x": 0.5})


@cache
def fit_column(type_name, kind):
    """Return the fitted preprocessor, and the training features of each of `LEVELS`."""
    nodes = build_frame(type_name, LEVELS * 6).assign(y=list("ab") * 21).drop(columns="x")
    dataset = sources.load_dataset(
        Tables(nodes, label="y", columns={"c": kind} if kind else {}), Config()
    )
    return dataset.preprocessor, convert_to_dense(dataset.features)[: len(LEVELS)]


def convert_to_dense(features):
    return features if isinstance(features, np.ndarray) else features.toarray()


def transform_rows(preprocessor, rows):
    return np.concatenate(
        records.map_record_blocks(preprocessor, preprocessor.feature_count, rows, convert_to_dense)
    )


def build_containers(type_name, frame):
    yield "frame", frame
    yield "index", frame.set_index("c")
    yield "records", frame.to_dict("records")
    yield "NumPy scalars", [{"c": cell} for cell in frame.c.to_numpy()]
    if type_name not in PANDAS_ONLY:
        table = pa.table(frame)
        yield "Arrow", table
        yield "Arrow records", table.to_pylist()
        yield "Polars", pl.from_arrow(table)
        yield "JSON", json.loads(json.dumps(table.to_pylist(), default=str))
    if type_name != "period":  # whose text is not the ordinal that Arrow stores
        text = frame.to_csv(index=False)
        yield "CSV", pd.read_csv(io.StringIO(text))
        yield "CSV text", pd.read_csv(io.StringIO(text), dtype=str, keep_default_na=False)


@pytest.mark.parametrize(
    ("type_name", "kind"),
    [(name, kind) for name, (*_, kinds) in COLUMN_TYPES.items() for kind in kinds],
)
@settings(max_examples=3)
@given(order=st.permutations(LEVELS), small_row_count=st.integers(1, 7))
def test_features_in_every_container_equal_training_features(
    type_name, kind, order, small_row_count
):
    preprocessor, training_features = fit_column(type_name, kind)
    for levels in (order[:small_row_count], order * 10):  # below and above the columnar threshold
        expected = training_features[[LEVELS.index(level) for level in levels]]
        for name, rows in build_containers(type_name, build_frame(type_name, levels)):
            features = transform_rows(preprocessor, rows)
            np.testing.assert_allclose(features, expected, atol=1e-4, err_msg=name)
            if isinstance(rows, list):
                first_row = convert_to_dense(preprocessor.transform_record(rows[0]))
                np.testing.assert_allclose(first_row, expected[:1], atol=1e-4, err_msg=name)


@pytest.mark.parametrize("row_count", [1, 64])
@pytest.mark.parametrize(
    ("encoder_class", "stored_cell", "cell"),
    [
        (CategoryEncoder, "2024-01", pd.Period("2024-01", "M")),
        (DateEncoder, "2024-01-05", pd.Period("2024-01-05", "D")),
        (TokensEncoder, "{'left': 1, 'right': 2}", pd.Interval(1, 2)),  # as in format 2
        (CategoryEncoder, "0", Decimal("0E-10")),
    ],
)
def test_typed_cell_matches_its_text_form_from_training(
    encoder_class, stored_cell, cell, row_count
):
    preprocessor = Preprocessor([encoder_class.fit("c", [stored_cell, "2020-02-02"])])
    features = transform_rows(preprocessor, pd.DataFrame({"c": [cell] * row_count}))
    assert np.allclose(features, transform_rows(preprocessor, [{"c": stored_cell}]), atol=1e-4)


def test_infinite_and_run_end_encoded_dates_are_read():
    dates = pa.array([2**31 - 1, None, *range(62)], pa.date32())
    nodes = pa.table({"c": pc.run_end_encode(dates), "y": list("ab") * 32})
    dataset = sources.load_dataset(Tables(nodes, label="y"), Config())
    features = transform_rows(dataset.preprocessor, pa.table({"c": dates[:3]}))
    np.testing.assert_allclose(features, dataset.features[:3], atol=1e-4)


@pytest.mark.parametrize("row_count", [1, 64])
def test_integer_id_rounded_to_float_is_rejected(row_count):
    preprocessor = Preprocessor([CategoryEncoder.fit("card", [2**60 + 1, 2**60 + 3])])
    frame = pd.DataFrame({"card": [2**60 + 1] * row_count})
    assert transform_rows(preprocessor, frame)[0].tolist() == [1, 0]
    with pytest.raises(InputError, match="without its last digits"):
        transform_rows(preprocessor, frame.astype(float))


def test_arrow_nanoseconds_are_read_without_pandas():
    script = """
import sys
class BlockPandas:
    def find_spec(self, name, *_):
        if name == "pandas":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, BlockPandas())
import pyarrow as pa
from runtime.encoders.cells import convert_to_list
for data_type in (pa.timestamp("ns", "+09:00"), pa.duration("ns"), pa.time64("ns")):
    print(*convert_to_list(pa.chunked_array([[60 * 10**9 + 7]], data_type)))
"""
    assert run_python("-c", script).splitlines() == ["1970-01-01 00:01:00", "0:01:00", "00:01:00"]
