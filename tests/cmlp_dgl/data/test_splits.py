"""Generated splits, the choice of new nodes, and the detection of a table's split columns."""

import numpy as np
import pandas as pd
import pytest

from cmlp_dgl import Config, Tables
from cmlp_dgl.data import sources, splits
from cmlp_dgl.data.splits import TEST, TRAIN, VAL
from runtime import InputError


def make_table(row_count, **extra_columns):
    """Return a node table with five classes. Each extra column cycles through its values."""
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "id": [f"n{i}" for i in range(row_count)],
            "y": rng.integers(5, size=row_count),
            "x": rng.random(row_count),
            **{name: np.resize(values, row_count) for name, values in extra_columns.items()},
        }
    )


def load_table(frame, seed=0, **options):
    return sources.load_dataset(Tables(frame, label="y", **options), Config(seed=seed))


@pytest.mark.parametrize("row_count", [300, 40_000])
def test_split_by_id_is_stable_when_table_grows_and_is_shuffled(row_count):
    full_table = make_table(row_count * 3 // 2)
    shuffled_table = full_table.sample(frac=1, random_state=0)
    initial_split = load_table(full_table[:row_count]).split
    full_split = load_table(shuffled_table).split
    shuffled_indices = shuffled_table.index.argsort()[:row_count]
    assignments = initial_split.assignments
    has_changed = assignments != full_split.assignments[shuffled_indices]
    has_changed |= initial_split.new_node_mask != full_split.new_node_mask[shuffled_indices]
    assert np.mean(has_changed) <= 0.01
    assert np.bincount(assignments)[1:] / row_count == pytest.approx([0.6, 0.2, 0.2], abs=0.07)
    reseeded_split = load_table(full_table[:row_count], seed=1).split
    assert np.mean(reseeded_split.assignments != assignments) > 0.4


@pytest.mark.parametrize("split_by", ["id", "class"])
def test_small_classes_get_training_and_validation_nodes(split_by):
    labels = np.concatenate([np.zeros(296, int), [1, 1, 2, 2]])
    for seed in range(10):
        split = splits.make_split("table", labels, None, Config(seed=seed, split_by=split_by))
        assert set(labels[split.assignments == TRAIN]) == {0, 1, 2}
        assert np.count_nonzero(np.isin(labels[split.assignments == VAL], [1, 2])) >= 1


@pytest.mark.parametrize("split_by", ["id", "class"])
def test_test_split_has_same_untrained_class_rate_as_serving_data(split_by):
    rng = np.random.default_rng(0)
    frequencies = 1 / np.arange(1, 3001)
    labels, serving_labels = rng.choice(3000, (2, 6000), p=frequencies / frequencies.sum())
    split = splits.make_split("table", labels, None, Config(split_by=split_by))
    trained_classes = labels[split.assignments == TRAIN]
    test_fraction = np.isin(labels[split.assignments == TEST], trained_classes).mean()
    serving_fraction = np.isin(serving_labels, trained_classes).mean()
    assert test_fraction == pytest.approx(serving_fraction, abs=0.03)


@pytest.mark.parametrize(
    ("row_count", "holdout", "expected_count"),
    [(1000, None, 150), (15_000, None, 1000), (40_000, None, 1600), (1000, 0.2, 40)],
)
def test_small_table_holds_out_more_test_nodes_by_default(row_count, holdout, expected_count):
    config = Config(holdout=holdout, split_by="class")
    split = splits.make_split("table", np.arange(row_count) % 2, None, config)
    assert len(split.get_nodes(TEST, is_new=True)) == pytest.approx(expected_count, abs=1)
    assert len(split.get_nodes(VAL, is_new=True)) == pytest.approx(0.04 * row_count, abs=1)


@pytest.mark.parametrize(
    "columns",
    [
        {"Subset": ["Training", "dev", "testing"]},
        {"is_train": [1, 0, 0], "is_valid": [0, 1, 0], "is_test": [0, 0, 1]},
        {"train": [True, False, False], "valid_mask": [0, 1, 0], "test": ["no", "no", "yes"]},
    ],
)
def test_split_columns_define_split_and_are_not_features(columns):
    dataset = load_table(make_table(90, **columns))
    assert dataset.split.assignments.tolist() == [TRAIN, VAL, TEST] * 30
    assert dataset.preprocessor.column_names == ["x"]


def test_feature_column_is_not_mistaken_for_split_column():
    frame = make_table(90, team=["training", "dev", "testing"], is_valid=[0, 1])
    assert load_table(frame).preprocessor.column_names == ["is_valid", "x", "team"]
    frame = make_table(90, group=["train", "test"])
    with pytest.raises(InputError, match=r"split='group' or columns=\{'group': 'category'\}"):
        load_table(frame)
    assert "group" in load_table(frame, columns={"group": "category"}).preprocessor.column_names
    assert load_table(frame, split="group").preprocessor.column_names == ["x"]
    with pytest.raises(InputError, match="may be part of a split"):
        load_table(make_table(90, is_test=[0, 1]))
