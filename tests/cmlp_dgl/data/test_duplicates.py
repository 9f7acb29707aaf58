"""Keeping duplicate rows in one split."""

import numpy as np
import pandas as pd
import pytest

from cmlp_dgl import Config, Tables
from cmlp_dgl.data import sources, splits


def make_table(features, labels):
    table = pd.DataFrame(features).add_prefix("x")
    return table.assign(id=[f"n{index}" for index in range(len(table))], y=labels)


def make_table_of_triples():
    """Return 300 distinct rows, each repeated three times in succession."""
    rng = np.random.default_rng(0)
    originals = np.arange(900) // 3
    return make_table(rng.normal(size=(300, 5))[originals], rng.integers(3, size=300)[originals])


def load_split(table, **settings):
    return sources.load_dataset(Tables(table, label="y"), Config(**settings)).split


@pytest.mark.parametrize("split_by", ["id", "class"])
def test_copies_share_a_split_and_a_test_row_is_scored_once(split_by):
    split = load_split(make_table_of_triples(), split_by=split_by)
    patterns = {tuple(sorted(split_ids)) for split_ids in split.assignments.reshape(-1, 3).tolist()}
    assert patterns == {
        (splits.TRAIN,) * 3,
        (splits.VAL,) * 3,
        (splits.UNASSIGNED, splits.UNASSIGNED, splits.TEST),
    }
    assert not np.ptp(split.new_node_mask.reshape(-1, 3).astype(int), axis=1).any()


def test_split_of_copies_does_not_depend_on_row_order():
    table = make_table_of_triples()
    assert np.array_equal(load_split(table).assignments, load_split(table[::-1]).assignments[::-1])


@pytest.mark.parametrize("cause", ["few distinct values", "labels differ"])
def test_rows_that_are_not_copies_are_split_independently(cause):
    rng = np.random.default_rng(0)
    if cause == "few distinct values":
        features = rng.integers(7, size=(900, 3)) + 0.5
        table = make_table(features, features.sum(1) > 10)
    else:
        table = make_table_of_triples().assign(y=rng.integers(2, size=900))
    distinct_table = table.assign(x0=rng.random(900))
    assert np.array_equal(load_split(table).assignments, load_split(distinct_table).assignments)


def test_predefined_split_is_kept_and_its_leaked_copies_are_reported(caplog):
    table = make_table_of_triples().assign(split=["train", "val", "test"] * 300)
    assert load_split(table).assignments.tolist() == [splits.TRAIN, splits.VAL, splits.TEST] * 300
    assert "300 test rows of the predefined split are duplicates" in caplog.text
