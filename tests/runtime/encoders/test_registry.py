"""Every registered encoder: its features and its stored form."""

from dataclasses import dataclass

import numpy as np
import pytest

import cmlp_dgl
from runtime import Predictor
from runtime.encoders import registry
from runtime.encoders.base import Encoder
from runtime.encoders.preprocessor import Preprocessor
from tests.support import FAST_SETTINGS, write_csv


@pytest.mark.parametrize(
    ("kind", "cells", "cell", "expected"),
    [
        ("number", ["1", "3", ""], "4", [2, 0]),
        ("number", ["1", "3"], None, [0, 1]),
        ("boolean", ["yes", "no"], True, [1, 0]),
        ("date", ["1969-12-31", "1970-01-02"], "1970-01-01", [0, 0, 0, 0, 1, 1]),
        ("date", ["1969-12-31 18:00", "1970-01-01 06:00"], "1970-01-01", [0, 0, 0, 0, 0, 1, 1, 1]),
        ("code", ["7", "12"], "12.00", [1, 0]),
        ("category", ["b", "A", "a"], "B", [0, 1]),
        ("tokens", ["a|b", "c"], ["c", "a", "z"], [1, 0, 1]),
        ("text", ["a b c d e f g h i"], "I, b!", [0, 1, 0, 0, 0, 0, 0, 0, 1]),
        ("vector", ["[1, 2]"], "0.5 -1", [0.5, -1]),
    ],
)
def test_encoder_gives_expected_features_and_round_trips_through_dict(kind, cells, cell, expected):
    encoder = registry.get_encoder_class(kind).fit("c", cells)
    assert registry.deserialize_encoder(encoder.to_dict()) == encoder
    assert encoder.feature_count == len(expected)
    row = Preprocessor([encoder]).transform([[cell]])
    np.testing.assert_allclose(row.toarray() if hasattr(row, "toarray") else row, [expected])


@pytest.mark.parametrize(
    ("kind", "stored_keys"),
    [
        ("number", ["centre", "spread", "spelling", "log", "unit", "dash_missing"]),
        ("boolean", ["centre", "spread"]),
        ("date", ["centre", "spread", "spelling", "timed", "trend"]),
        ("duration", ["centre", "spread", "log"]),
        ("category", ["terms"]),
        ("code", ["terms", "spelling", "dash_missing"]),
        ("text", ["terms", "subwords"]),
        ("tokens", ["terms", "separator"]),
        ("vector", ["size"]),
    ],
)
def test_to_dict_keeps_released_keys_in_order(kind, stored_keys):
    # The order matters: a dataset's fingerprint hashes the `repr` of these dicts.
    description = {"name": "c", "kind": kind} | ({"size": 2} if kind == "vector" else {})
    encoder = registry.deserialize_encoder(description)
    assert list(encoder.to_dict()) == ["name", "kind", "missing_values", *stored_keys]


def test_deserialize_encoder_rejects_field_name_that_is_not_stored_key():
    with pytest.raises(ValueError, match=r"unknown keys \['mean'\]"):
        registry.deserialize_encoder({"name": "c", "kind": "number", "mean": 1.0})


def test_registered_custom_encoder_is_trained_exported_and_served(tables, monkeypatch):
    @dataclass(frozen=True)
    class LengthEncoder(Encoder):
        kind = "length"
        feature_count = 1

        @classmethod
        def fit(cls, name, cells, value_format=""):
            return cls(name)

        def build_parser(self, feature_offset=0):
            return lambda cell: [len(cell)]

    monkeypatch.setattr(registry, "ENCODERS", [*registry.ENCODERS, LengthEncoder])
    rows = [
        {key: record[key] for key in ("id", "page_name", "page_type")} for record in tables.records
    ]
    spec = cmlp_dgl.Tables(
        write_csv("n.csv", rows), tables.edges, "page_type", columns={"page_name": "length"}
    )
    model = Predictor(cmlp_dgl.fit(spec, **FAST_SETTINGS).export())
    assert np.array_equal(model.predict_proba({"page_name": "abc"}), model.predict_proba([3.0]))
