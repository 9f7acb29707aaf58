"""The keys and digests in run.json, which resuming compares across releases."""

import pandas as pd
import pytest

from cmlp_dgl import Config, Tables
from cmlp_dgl.data import sources
from cmlp_dgl.runs.directory import REQUEST_FILE, RunDirectory, write_json
from cmlp_dgl.runs.request import RunRequest
from runtime import InputError


def test_run_request_round_trips_through_stored_keys():
    content = {
        "format": 3,
        "dataset": "demo",
        "inputs": ["/g.npz"],
        "data": {"edges": "00"},
        "settings": {"hops": 2},
        "versions": {"cmlp": "0.1.0"},
        "hardware": {"threads": 1},
    }
    assert list(RunRequest.from_dict(content).to_dict().items()) == list(content.items())


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [({}, "'dataset' is missing"), ({"dataset": "demo", "extra": 1}, "'extra' is unknown")],
)
def test_read_request_rejects_missing_and_unknown_keys(tmp_path, content, expected_message):
    write_json(tmp_path / REQUEST_FILE, {"format": 3, **content})
    with pytest.raises(InputError, match=f"run.json is corrupt: the key {expected_message}"):
        RunDirectory(tmp_path).read_request()


def test_table_fingerprint_matches_format_3_digests():
    frame = pd.DataFrame(
        {
            "id": [f"n{i}" for i in range(64)],
            "size": [0.5, 1.5, 2.5, 3.5] * 16,
            "color": ["red", "blue"] * 32,
            "y": ["a"] * 32 + ["b"] * 32,
        }
    )
    dataset = sources.load_dataset(Tables(frame, label="y"), Config())
    assert dataset.compute_fingerprint() == {
        "features": "9a4dd41257468028",
        "edges": "e3b0c44298fc1c14",
        "labels": "b13b5b4509a11a73",
        "split": "cd4d629fa50e7258",
        "columns": "1d0c306ef446bacb",
        "ids": "04f62ccc6e6db006",
    }


def test_columns_digest_matches_format_2():
    frame = pd.DataFrame(
        {
            "size": [0.5, 1.5, 2.5, 3.5] * 16,
            "day": ["2024-03-01", "2024-03-05"] * 32,
            "paid": ["yes", "no"] * 32,
            "tags": ["a|b", "b|c"] * 32,
            "y": ["a"] * 32 + ["b"] * 32,
        }
    )
    dataset = sources.load_dataset(Tables(frame, label="y"), Config(holdout=0))
    assert dataset.compute_fingerprint()["columns"] == "fde65372f01f9234"
