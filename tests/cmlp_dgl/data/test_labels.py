"""Missing labels and case variants, which follow the same rules in tables and arrays."""

import numpy as np
import pandas as pd
import pytest

from cmlp_dgl import Config, Tables
from cmlp_dgl.data import sources
from runtime import InputError
from tests.support import FAST_FLAGS, make_small_graph, run_cli, run_cli_json, save_arrays


@pytest.fixture(params=["csv", "npz"])
def load_classes(request):
    """A function that loads 120 rows that cycle through `labels`, and returns the classes."""

    def load(labels, split_names=None, **settings):
        columns = {"x": np.arange(120) % 7 / 3, "y": np.resize(np.array(labels), 120)}
        if split_names is not None:
            columns["split"] = np.resize(np.array(split_names), 120)
        source = save_arrays("g.npz", columns | {"edge_index": [[0], [1]]})
        if request.param == "csv":
            pd.DataFrame(columns).to_csv("n.csv", index=False)
            source = Tables("n.csv", label="y")
        return sources.load_dataset(source, Config(**settings)).classes

    return load


@pytest.mark.parametrize(
    ("labels", "expected_classes"),
    [
        ([-1, 0, 1, 2], [0, 1, 2]),
        ([-1, 1], [-1, 1]),
        ([-2, -1, 0, 1], [-2, -1, 0, 1]),
        ([-1] * 10 + [0, 1], [0, 1]),
        ([np.nan, 0, 1], [0, 1]),
        (["a", "b", "", "NULL", "-1"], ["a", "b"]),
        (["Shop"] * 20 + ["shop.", "Bar"], ["Bar", "Shop"]),
    ],
)
def test_unambiguous_labels_are_resolved_without_settings(load_classes, labels, expected_classes):
    assert load_classes(labels) == expected_classes


@pytest.mark.parametrize(
    ("ambiguous_label", "classes"),
    [(-1, [0, 1]), (-999, [0, 1]), ("unknown", ["a", "b"]), ("NA", ["APAC", "EU"])],
)
def test_ambiguous_label_requires_setting_or_predefined_split(
    load_classes, ambiguous_label, classes
):
    labels = [ambiguous_label, *classes]
    advice = f"unlabelled='{ambiguous_label}' or as_class='{ambiguous_label}'"
    with pytest.raises(InputError, match=advice):
        load_classes(labels)
    assert load_classes(labels, unlabelled=ambiguous_label) == classes
    assert load_classes(labels, as_class=[ambiguous_label]) == sorted(labels)
    assert load_classes(labels, ["", "train", "train", "", "val", "val"]) == classes


def test_frequent_case_variants_require_label_case(load_classes):
    labels = ["US", "us", "us", "fr"]
    with pytest.raises(InputError, match=r"label_case='merge'.*label_case='keep'"):
        load_classes(labels)
    assert load_classes(labels, label_case="merge") == ["fr", "us"]
    assert load_classes(labels, label_case="keep") == ["US", "fr", "us"]


def test_train_reports_class_without_training_node():
    arrays = make_small_graph()
    arrays["train_mask"] &= arrays["y"] != 2
    result = run_cli("train", "--dataset", save_arrays("g.npz", arrays), *FAST_FLAGS)
    assert "No training node has the class 2" in result.stdout


def test_evaluate_requires_flag_for_ambiguous_label(tables):
    frame = pd.DataFrame(tables.records[:30]).assign(rating=9.5)
    frame.loc[:9, "page_type"] = "unknown"
    frame.to_parquet("new.parquet")
    command = ("evaluate", tables.model, "new.parquet")
    stderr = run_cli(*command, expect_failure=True).stderr
    assert "--unlabelled unknown or --as-class unknown" in stderr
    assert run_cli_json(*command, "--unlabelled", "unknown")["labelled"]["nodes"] == 20
    assert run_cli_json(*command, "--as-class", "unknown")["labelled"]["unknown_labels"] == 10


def test_label_over_length_limit_is_rejected():
    frame = pd.DataFrame({"x": range(40), "y": ["a", "b"] * 19 + ["a", "b" * 1_000_001]})
    with pytest.raises(InputError, match="column 'y' has a cell of over"):
        sources.load_dataset(Tables(frame, label="y"), Config())
