"""Common layouts of tables, each of which must yield the feature that decides its label."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn.metrics import roc_auc_score

import cmlp_dgl
from cmlp_dgl.config import Config
from cmlp_dgl.data import sources
from cmlp_dgl.data.history.selection import select_columns

USER_COUNT = 300
ROW_COUNT = 1500
EVENT_COUNT = 6000
IS_POSITIVE = np.arange(USER_COUNT) % 2 == 1  # by user


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def draw_rows(rng, count, first_day=0):
    seconds = np.sort(rng.integers(first_day * 86_400, 200 * 86_400, count))
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(seconds, "s")
    return pd.DataFrame({"user_id": rng.integers(USER_COUNT, size=count), "created_at": times})


def draw_nodes(rng):
    nodes = draw_rows(rng, ROW_COUNT, first_day=100)
    return nodes.assign(size=rng.normal(size=ROW_COUNT), y=IS_POSITIVE[nodes.user_id])


def score_features(nodes, tables=None, **options):
    """Return the ROC AUC, in either direction, of each selected feature by its name."""
    spec = cmlp_dgl.Tables(nodes, label="y", time="created_at", tables=tables or {}, **options)
    dataset = sources.load_dataset(spec, Config(), None)
    names = dataset.preprocessor.history_feature_names
    features = sp.csr_matrix(dataset.features)[:, dataset.preprocessor.history_slice].toarray()
    scores = [0.5 + abs(roc_auc_score(nodes.y, column) - 0.5) for column in features.T]
    return dict(zip(names, scores, strict=True))


def assert_decisive_feature(scores, text):
    assert max((score for name, score in scores.items() if text in name), default=0) > 0.8, scores


def test_amounts_of_equal_scale_are_averaged_by_type(rng):
    events = draw_rows(rng, EVENT_COUNT)
    is_deposit = rng.random(EVENT_COUNT) < 0.5
    events["type"] = np.where(is_deposit, "deposit", "withdrawal")
    events["amount"] = rng.normal(50 + 20 * (is_deposit == IS_POSITIVE[events.user_id]), 5)
    assert_decisive_feature(score_features(draw_nodes(rng), {"ledger": events}), "where type is")


def test_long_table_with_a_test_id_and_outliers_has_measurements(rng):
    events = draw_rows(rng, EVENT_COUNT)
    tests = rng.integers(3, size=EVENT_COUNT)
    values = rng.normal(10 + 3 * (tests == 0) * IS_POSITIVE[events.user_id]) * 5.0**tests
    values[np.flatnonzero(tests == 0)[::200]] *= 88
    events = events.assign(test_id=tests + 500, value=values)
    scores = score_features(draw_nodes(rng), {"labs": events})
    assert_decisive_feature(scores, "value where test_id is '500'")


def test_spread_of_a_number_is_a_feature(rng):
    events = draw_rows(rng, EVENT_COUNT)
    events["pulse"] = rng.normal(70, 2 + 8 * IS_POSITIVE[events.user_id])
    assert_decisive_feature(score_features(draw_nodes(rng), {"vitals": events}), "low pulse")


def test_difference_of_correlated_numbers_is_a_feature(rng):
    events = draw_rows(rng, EVENT_COUNT)
    events["due"] = rng.uniform(100, 900, EVENT_COUNT)
    events["paid"] = events.due - rng.uniform(0, 20, EVENT_COUNT) * IS_POSITIVE[events.user_id]
    scores = score_features(draw_nodes(rng), {"payments": events})
    assert_decisive_feature(scores, "paid relative to due")


@pytest.mark.parametrize("are_posts_nodes", [False, True])
def test_votes_reach_the_owner_of_their_post_as_well_as_their_voter(rng, are_posts_nodes):
    posts = draw_nodes(rng)
    posts.insert(0, "post_id", np.arange(ROW_COUNT) + 10_000)
    parents = posts.iloc[rng.integers(ROW_COUNT, size=EVENT_COUNT)]
    votes = parents[["post_id"]].assign(
        user_id=rng.integers(USER_COUNT, size=EVENT_COUNT),
        created_at=parents.created_at + pd.Timedelta(hours=1),
        score=rng.normal(3 * parents.y),
    )
    if are_posts_nodes:
        scores = score_features(posts, {"votes": votes})
    else:
        scores = score_features(draw_nodes(rng), {"votes": votes, "posts": posts.drop(columns="y")})
    assert_decisive_feature(scores, "votes by user_id of post_id: mean score")


def test_row_sees_what_its_sender_received(rng):
    nodes = draw_nodes(rng).rename(columns={"user_id": "sender_id"})
    nodes["receiver_id"] = rng.choice(np.flatnonzero(IS_POSITIVE), ROW_COUNT)
    assert_decisive_feature(score_features(nodes, label_delay="999d"), "sender_id as receiver_id")


def test_row_sees_whether_its_category_is_new_to_its_user(rng):
    nodes = draw_nodes(rng).assign(y=rng.random(ROW_COUNT) < 0.2)
    nodes["user_id"] %= 50
    countries = np.where(nodes.y, rng.integers(12, size=ROW_COUNT), nodes.user_id % 12)
    nodes["country"] = [f"country {index}" for index in countries]
    assert_decisive_feature(score_features(nodes, label_delay="999d"), "user_id and country")


def test_children_with_the_time_of_their_row_stay_hidden_with_a_warning(rng, caplog):
    orders = draw_nodes(rng).assign(y=rng.random(ROW_COUNT) < 0.5)
    orders.insert(0, "order_id", np.arange(ROW_COUNT) + 10_000)
    items = pd.concat(
        [orders[["order_id", "created_at"]].assign(price=rng.normal(3 * orders.y))] * 2
    )
    assert max(score_features(orders, {"items": items}).values()) < 0.6
    assert "items: each event has the time of the node row" in caplog.text


def test_optional_column_with_a_small_clear_gain_is_selected_and_noise_is_not(rng):
    x = rng.normal(size=(4400, 50)).astype(np.float32)
    targets = (x[:, 0] + 0.16 * x[:, 1] + rng.normal(size=4400))[:, None]
    deferred = range(1, 50)
    assert select_columns(x.copy(), targets, 4000, [0], deferred) == [0]
    assert select_columns(x, targets, 4000, [0], deferred, deferred) == [0, 1]
