"""Decision rules and metrics for a rare class."""

import io
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import cmlp_dgl
from runtime import Predictor
from tests.support import FAST_SETTINGS, make_numeric_table, run_cli, run_cli_json, save_arrays


@pytest.fixture(scope="module")
def rare(tmp_path_factory):
    """A binary run in which class 0 has 6% of the rows."""
    directory = tmp_path_factory.mktemp("rare")
    arrays, x, y = make_numeric_table(4000, [0.06, 0.94], signal=0.5)
    data = save_arrays(directory / "g.npz", arrays)
    new_rows = save_arrays(directory / "new.npz", {"x": x, "y": y})
    run = cmlp_dgl.fit(data, out=directory / "run", **FAST_SETTINGS)
    return SimpleNamespace(
        run=run,
        model=run.export(directory / "m.safetensors"),
        data=data,
        new_rows=new_rows,
        x=x,
        y=y,
    )


def predict_labels(*arguments):
    return pd.read_csv(io.StringIO(run_cli("predict", *arguments).stdout)).label.to_numpy()


def test_threshold_applies_in_export_and_predict(rare):
    expected = np.where(Predictor(rare.model).predict_proba(rare.x)[:, 0] > 0.1, 0, 1)
    assert np.array_equal(predict_labels(rare.model, rare.new_rows, "--threshold", 0.1), expected)
    assert np.array_equal(
        predict_labels(rare.model, rare.new_rows, "--threshold", 0.9, "--positive", 1), expected
    )
    assert (
        "0 when its probability is above 0.1"
        in run_cli("export", rare.run.path, "--threshold", 0.1).stdout
    )
    assert np.array_equal(Predictor("model.safetensors").predict(rare.x), expected)


def test_requested_precision_is_met_on_new_rows(rare):
    for precision in (0.3, 0.6):
        flagged = predict_labels(rare.model, rare.new_rows, "--precision", precision) == 0
        assert precision <= np.mean(rare.y[flagged] == 0) < precision + 0.3
    assert np.array_equal(Predictor(rare.run.export(precision=0.6)).predict(rare.x) == 0, flagged)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--threshold 30", "between 0 and 1"),
        ("--precision 90", "such as 0.9"),
        ("--threshold 0.5 --precision 0.5", "one of --threshold and --precision"),
        ("--threshold 0.5 --positive fraud", "must be '0' or '1'"),
    ],
)
def test_export_rejects_invalid_decision_rule(rare, flags, message):
    assert message in run_cli("export", rare.run.path, *flags.split(), expect_failure=True).stderr
    assert not Path("model.safetensors").exists()


def test_threshold_requires_two_classes(trained):
    assert (
        "two classes"
        in run_cli("export", trained.run.path, "--threshold", 0.5, expect_failure=True).stderr
    )


def test_every_output_lists_average_precision_first(rare):
    compare_command = (
        "compare",
        "--dataset",
        rare.data,
        "--seeds",
        1,
        "--methods",
        "logistic,lightgbm",
    )
    texts = [
        run_cli(*command).stdout
        for command in (
            ("info", rare.model),
            ("evaluate", rare.model, rare.new_rows),
            compare_command,
        )
    ]
    texts.append(Path(run_cli_json("report", rare.run.path, "-o", "r.html")["report"]).read_text())
    for text in texts:
        assert re.search("average precision|accuracy|macro F1", text)[0] == "average precision"
        assert "majority-class baseline" in text and "of class 0" in text
    assert 'alt="Precision-recall curve"' in texts[-1]
