"""Attributes of entities that were overwritten after the labels became known."""

import numpy as np
import pandas as pd
import pytest

from cmlp_dgl import Config, Tables
from cmlp_dgl.data import sources

ACCOUNT_COUNT = 400
WEEK_COUNT = 20


def make_subscriptions():
    """Return weekly rows that end when an account churns, and the accounts after the last week."""
    rng = np.random.default_rng(0)
    is_monthly = rng.random(ACCOUNT_COUNT) < 0.5
    lifetimes = rng.geometric(np.where(is_monthly, 0.06, 0.015))
    has_churned = lifetimes <= WEEK_COUNT
    accounts = pd.DataFrame(
        {
            "account_id": np.arange(ACCOUNT_COUNT),
            "plan": np.where(is_monthly, "monthly", "yearly"),
            "status": np.where(
                has_churned, rng.choice(["closed", "lapsed"], ACCOUNT_COUNT), "live"
            ),
            "fee": np.where(has_churned, 0, rng.integers(5, 50, ACCOUNT_COUNT)),
        }
    )
    weeks, ids = np.nonzero(np.arange(WEEK_COUNT)[:, None] < lifetimes)
    rows = pd.DataFrame(
        {
            "account_id": ids,
            "date": pd.Timestamp("2024-01-01") + pd.to_timedelta(7 * weeks, "D"),
            "churned": weeks + 1 == lifetimes[ids],
        }
    )
    return rows, accounts


def list_used_columns(rows, accounts, **options):
    spec = Tables(rows, label="churned", tables={"accounts": accounts}, **options)
    names = sources.load_dataset(spec, Config(), None).preprocessor.history_feature_names
    return {column for column in accounts if any(f"accounts.{column}" in name for name in names)}


def test_columns_that_tell_which_entities_ended_are_excluded(caplog):
    assert list_used_columns(*make_subscriptions()) == {"plan"}
    assert "Column 'accounts.status' seems to have been written after" in caplog.text


def test_overwritten_column_of_the_node_table_is_excluded_and_a_point_in_time_one_is_kept():
    rows, accounts = make_subscriptions()
    rows = rows.merge(accounts.drop(columns="fee"))
    rows["gave_notice"] = rows.churned | (np.random.default_rng(1).random(len(rows)) < 0.1)
    dataset = sources.load_dataset(Tables(rows, label="churned", label_delay="7d"), Config(), None)
    assert {"plan", "gave_notice"} <= set(dataset.preprocessor.column_names)
    assert "status" not in dataset.preprocessor.column_names


def test_column_with_a_requested_kind_is_kept():
    columns = {"accounts.status": "category"}
    assert "status" in list_used_columns(*make_subscriptions(), columns=columns)


@pytest.mark.parametrize("rate", [0.1, 0.5, 1])
def test_column_that_rules_out_a_recurring_class_is_kept(rate):
    rows, accounts = make_subscriptions()
    is_drawn = np.random.default_rng(1).random(len(rows)) < rate
    rows["churned"] = is_drawn & (rows.account_id.map(accounts.plan) == "monthly")
    assert "plan" in list_used_columns(rows, accounts)


def test_label_copy_in_a_table_with_one_row_for_each_node_is_excluded():
    _, accounts = make_subscriptions()
    rows = accounts[["account_id"]].assign(churned=accounts.status != "live")
    assert list_used_columns(rows, accounts.drop(columns="fee")) == {"plan"}


@pytest.mark.parametrize(("monthly_count", "is_kept"), [(19, True), (20, False)])
def test_small_group_of_ended_entities_must_be_unanimous(monthly_count, is_kept):
    rows, accounts = make_subscriptions()
    ended_ids = rows.account_id[rows.churned].to_numpy()[-20:]
    survivor_ids = accounts.account_id[accounts.status == "live"]
    rows = rows[rows.account_id.isin([*ended_ids, *survivor_ids])].copy()
    accounts.loc[ended_ids, "plan"] = ["monthly"] * monthly_count + ["yearly"] * (
        20 - monthly_count
    )
    rows["split"] = np.where(rows.account_id.isin(survivor_ids[::4]), "test", "train")
    rows.loc[rows.account_id.isin(survivor_ids[2::8]), "split"] = "val"
    assert ("plan" in list_used_columns(rows, accounts)) == is_kept
