"""`History` against a direct evaluation of its formulas, on a hand-written spec."""

import math
from dataclasses import replace
from datetime import date, datetime

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.encoders.category import CategoryEncoder
from runtime.encoders.labels import Labels
from runtime.encoders.number import NumberEncoder
from runtime.errors import InputError, RowError
from runtime.history import aggregator, repeats
from runtime.history.aggregator import COUNT, RECENCY, Aggregate
from runtime.history.fields import Field, parse_id
from runtime.history.history import History
from runtime.history.replay import replay_history
from runtime.history.spec import ROW_TABLE, HistorySpec, Key, SourceSpec
from tests.support import ROOT, run_python

HALF_LIFE = 16.0
LABEL_DELAY = 3.0
TIME = Field("time", "time")
USER = Key((Field("user", "id"),), (Field("user", "id"),))
TO_PRODUCT = (("product", "products"),)
SALES = SourceSpec(
    name="sales",
    table="sales",
    time=TIME,
    keys=[USER, None],
    values=[Field("amount", "number"), Field("color", "term", "red", TO_PRODUCT)],
    value_means=[0.0, 0.5],
    identity=["sale"],
    has_unique_events=True,
    half_life=HALF_LIFE,
    level_count=3,
    aggregates=[
        *(Aggregate(0, RECENCY), Aggregate(0, COUNT, 1), Aggregate(0, 1, 2)),
        *(Aggregate(0, 1, 0), Aggregate(0, 2, 1), Aggregate(1, COUNT, 2)),
    ],
)
LABELS = replace(
    SALES,
    name="labels",
    table=ROW_TABLE,
    delay=LABEL_DELAY,
    keys=[USER],
    values=[1],
    value_means=[0.25],
    is_label_source=True,
    identity=["id"],
    aggregates=[Aggregate(0, 1, 1)],
)
SPEC = HistorySpec(
    time=TIME,
    has_dates=False,
    sources=[SALES, LABELS],
    attributes=[],
    primary_keys={"products": "product"},
    encoders={
        ROW_TABLE: {"time": NumberEncoder("time")},
        "sales": {"time": NumberEncoder("time"), "amount": NumberEncoder("amount")},
        "products": {"color": CategoryEncoder("color", terms=["red"])},
    },
    table_names=["products", "sales", "unused"],
)
PRODUCTS = [{"product": 1, "color": "Red"}, {"product": 2, "color": "blue"}]


def make_sales(count, seed=0, user_count=4, first_id=0, duration=40):
    rng = np.random.default_rng(seed)
    return [
        {
            "sale": first_id + index,
            "time": int(rng.integers(duration)),
            "user": f"u{rng.integers(user_count)}",
            "product": int(rng.integers(1, 4)),
            "amount": float(rng.normal()),
        }
        for index in range(count)
    ]


def make_rows(count, seed=0):
    return [
        {
            "id": sale["sale"],
            "time": sale["time"],
            "user": sale["user"],
            "label": sale["product"] % 2,
        }
        for sale in make_sales(count, seed + 100, user_count=5)
    ]


def get_labels(rows):
    return Labels(np.ones(len(rows), bool), np.array([row["label"] for row in rows], int))


def create_history(sales=(), spec=SPEC):
    history = History(spec)
    history.add_events("products", PRODUCTS)
    history.add_events("sales", list(sales))
    return history


def reload_history(history):
    loaded = History(HistorySpec.from_dict(history.spec.to_dict()))
    loaded.load_tensors(history.to_tensors())
    return loaded


def compute_reference(row, sales, rows=()):
    def compute_mean(pairs, half_life):
        weights = [0.5 ** ((row["time"] - time) / half_life) for time, _ in pairs]
        return np.dot(weights, [value for _, value in pairs]) / (sum(weights) + 0.5)

    def compute_count(events, half_life):
        return math.log1p(sum(0.5 ** ((row["time"] - e["time"]) / half_life) for e in events))

    past = [sale for sale in sales if sale["time"] < row["time"]]
    user_sales = [sale for sale in past if sale["user"] == row["user"]]
    newest_time = max((sale["time"] for sale in user_sales), default=None)
    newest_amounts = [sale["amount"] for sale in user_sales if sale["time"] == newest_time]
    known_labels = [
        (other["time"] + LABEL_DELAY, other["label"] - 0.25)
        for other in rows
        if other["user"] == row["user"] and other["time"] + LABEL_DELAY < row["time"]
    ]
    return [
        math.log((8 * HALF_LIFE + 1) / (row["time"] - newest_time + 1)) if user_sales else 0,
        compute_count(user_sales, HALF_LIFE),
        compute_mean([(sale["time"], sale["amount"]) for sale in user_sales], HALF_LIFE / 4),
        sum(newest_amounts) / (len(newest_amounts) + 0.5),
        compute_mean(
            [(sale["time"], (sale["product"] == 1) - 0.5) for sale in user_sales], HALF_LIFE
        ),
        compute_count(past, HALF_LIFE / 4),
        compute_mean(known_labels, HALF_LIFE),
    ]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5)


LATER_ROWS = [{"user": f"u{index}", "time": 41} for index in range(5)]


@pytest.mark.parametrize("convert", [list, pa.Table.from_pylist])
def test_replay_aggregates_only_earlier_events(convert):
    sales = make_sales(100)
    rows = make_rows(80)
    history = create_history()
    features = replay_history(
        history, convert(rows), convert(rows), get_labels(rows), {"sales": convert(sales)}
    )
    assert_close(features, [compute_reference(row, sales, rows) for row in rows])
    assert not history.compute_features(LATER_ROWS).any()


def test_replay_continues_from_the_state_and_leaves_it_unchanged():
    sales = make_sales(100)
    rows = make_rows(80)
    history = create_history(sale for sale in sales if sale["time"] <= 20)
    earlier_rows = [row for row in rows if row["time"] <= 20]
    history.prepare_rows(earlier_rows, get_labels(earlier_rows)).apply_update()
    expected_tensors = history.to_tensors()
    later_rows = [row for row in rows if row["time"] > 20 and row["user"] != "u0"]
    tables = {"sales": sales, "products": [*PRODUCTS, PRODUCTS[0] | {"product": 99}]}
    features = replay_history(history, later_rows, later_rows, get_labels(later_rows), tables)
    assert_close(features, [compute_reference(row, sales, rows) for row in later_rows])
    np.testing.assert_equal(history.to_tensors(), expected_tensors)


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_row_by_row_service_equals_replay(seed):
    sales = make_sales(60, seed)
    rows = make_rows(40, seed)
    history = create_history()
    for item in sorted(sales + rows, key=lambda item: item["time"]):
        if "sale" in item:
            history.add_events("sales", [item])
            continue
        assert_close(history.compute_features([item])[0], compute_reference(item, sales, rows))
        history.prepare_rows([item], get_labels([item])).apply_update()
        if item["id"] % 10 == 0:
            history = reload_history(history)


@settings(max_examples=10)
@given(st.integers(0, 1000), st.integers(1, 30))
def test_late_events_give_the_same_features_in_any_batches(seed, batch_size):
    sales = make_sales(70, seed)
    history = create_history()
    for start in range(0, len(sales), batch_size):
        history.add_events("sales", sales[start : start + batch_size])
    expected = [compute_reference(row, sales) for row in LATER_ROWS]
    assert_close(history.compute_features(LATER_ROWS), expected)


def test_queries_far_past_the_watermark_agree_in_any_order(monkeypatch):
    monkeypatch.setattr(aggregator, "_MAX_REPLAYED_EVENT_COUNT", 3)
    rows = [row | {"time": 38 + row["time"] / 20} for row in make_rows(60)]  # no label is due yet
    history = create_history()
    for added_rows in (rows[:50], rows):
        history.prepare_rows(added_rows, get_labels(added_rows)).apply_update()
        for time in (42, 42.1, 50, 41.5, 50):
            query = {"user": "u1", "time": time}
            expected = compute_reference(query, [], added_rows)
            assert_close(history.compute_features([query])[0], expected)


def test_repeated_events_are_skipped_in_any_format():
    sales = make_sales(100)
    history = reload_history(create_history(sales[:80]))
    as_text = [{name.upper(): str(value) for name, value in sale.items()} for sale in sales]
    assert history.add_events("sales", pa.Table.from_pylist(as_text)) == (20, 80)
    assert history.add_events("sales", sales[:1]) == (0, 1)
    expected = create_history(sales).compute_features(LATER_ROWS)
    assert_close(history.compute_features(LATER_ROWS), expected)


def test_repeated_events_without_a_key_are_skipped_in_any_format():
    sales_spec = replace(SALES, identity=["user", "amount", "paid"])
    sales = [sale | {"amount": 9.9, "paid": True} for sale in make_sales(5)]
    history = create_history(sales, replace(SPEC, sources=[sales_spec]))
    as_text = [sale | {"amount": "9.90", "paid": "TRUE"} for sale in sales]
    assert history.add_events("sales", as_text) == (0, 5)


@pytest.mark.parametrize(
    ("shipped_at", "expected_counts"),
    [
        (date(2024, 3, 1), (0, 5)),
        (datetime(2024, 3, 1), (0, 5)),
        ("2024-03-01T00:00:00.000Z", (0, 5)),
        ("2024-03-01 01:00+01:00", (0, 5)),
        ("2024-03-01 00:00:00.001", (5, 0)),
        ("2024-13-01", (5, 0)),
    ],
)
def test_events_without_a_key_compare_their_dates_by_value(shipped_at, expected_counts):
    sales_spec = replace(SALES, identity=["user", "shipped_at", "amount"])
    sales = [sale | {"shipped_at": "2024-03-01"} for sale in make_sales(5)]
    history = create_history(sales, replace(SPEC, sources=[sales_spec]))
    resent_sales = [sale | {"shipped_at": shipped_at} for sale in sales]
    assert history.add_events("sales", resent_sales) == expected_counts


@pytest.mark.parametrize("identity", [["id"], ["user", "id"]])
def test_labels_without_an_identity_column_are_an_error(identity):
    history = History(replace(SPEC, sources=[replace(LABELS, identity=identity)]))
    rows = make_rows(5)
    labels = get_labels(rows)
    history.prepare_rows(rows, labels).apply_update()
    assert history.prepare_rows(rows, labels, labels_only=True).counts == (0, 5)
    with pytest.raises(InputError, match=r"repeated label .* missing column 'id'"):
        history.prepare_rows(pa.Table.from_pylist(rows).drop("id"), labels, labels_only=True)


def test_old_batch_is_recognized_after_its_events_are_forgotten(monkeypatch):
    monkeypatch.setattr(repeats, "RECENT_EVENT_COUNT", 10)
    sales = sorted(make_sales(90, duration=100_000), key=lambda sale: sale["time"])
    history = create_history(sales[:30])
    history.add_events("sales", sales[30:60])
    assert history.add_events("sales", sales[:30]) == (0, 30)
    assert history.add_events("sales", sales) == (30, 60)
    assert history.add_events("sales", [sales[0] | {"sale": 1000}]) == (1, 0)


def test_identical_events_all_count_if_the_table_has_no_identity():
    sales_spec = replace(SALES, identity=["user"], has_unique_events=False)
    history = create_history(spec=replace(SPEC, sources=[sales_spec]))
    batch = make_sales(1) * 3
    assert history.add_events("sales", batch) == (3, 0)
    assert history.add_events("sales", batch) == (0, 3)
    assert history.add_events("sales", batch[:1]) == (1, 0)
    assert history.add_events("sales", [batch[0], batch[0] | {"time": 99}]) == (2, 0)


def test_late_events_without_their_key_column_are_not_mistaken_for_repeats():
    def make_batch(user):
        return [{"time": time, "user": user, "product": 1, "amount": 2.0} for time in (5, 6, 7)]

    history = create_history(make_batch("u1"))
    assert history.add_events("sales", make_batch("u2")) == (3, 0)
    assert history.add_events("sales", make_batch("u2")) == (0, 3)


def test_events_that_differ_only_in_an_omitted_column_all_count():
    sales_spec = replace(SALES, identity=["user", "product", "amount", "line"])
    history = create_history(spec=replace(SPEC, sources=[sales_spec]))
    batch = make_sales(1) * 3
    assert history.add_events("sales", batch) == (3, 0)
    assert history.add_events("sales", batch) == (0, 3)


@pytest.mark.parametrize("identity", [["sale"], ["user"]])
def test_new_export_of_a_static_table_adds_only_its_new_rows(monkeypatch, identity):
    monkeypatch.setattr(repeats, "RECENT_EVENT_COUNT", 10)
    sales_spec = replace(SALES, time=None, identity=identity, has_unique_events="sale" in identity)
    sales = make_sales(60)
    history = create_history(sales[:40], replace(SPEC, sources=[sales_spec]))
    assert history.add_events("sales", sales) == (20, 40)


@pytest.mark.parametrize("cells", [{"amount": "many"}, {"time": None}, {"user": [1, 2]}])
def test_bad_batch_names_its_row_and_changes_nothing(cells):
    history = create_history(make_sales(20))
    before = history.to_tensors()
    batch = make_sales(5, seed=1, user_count=50, first_id=100)
    batch[3] |= cells
    with pytest.raises(RowError, match=f"row 3: .*{next(iter(cells))}"):
        history.add_events("sales", batch)
    np.testing.assert_equal(history.to_tensors(), before)


def test_unknown_table_is_an_error_and_an_unused_one_is_accepted():
    history = create_history()
    assert history.add_events("unused", [{"a": 1}]) == (1, 0)
    with pytest.raises(InputError, match="no table 'sale'"):
        history.add_events("sale", [])


def test_row_older_than_the_sums_does_not_see_them():
    sales = make_sales(100)
    history = create_history(sales)
    rows = [{"user": "u1", "time": 20}, {"user": "u1", "time": 41}]
    with pytest.warns(UserWarning, match="older than the model's history of sales"):
        features = history.compute_features(rows)
    assert_close(features, [np.zeros(7), compute_reference(rows[1], sales)])
    replayed = replay_history(history, rows, None, None, {"sales": sales})
    assert_close(replayed, [compute_reference(row, sales) for row in rows])


def test_replay_warns_if_an_old_row_gets_only_the_later_events():
    sales = make_sales(100)
    tables = {"sales": [sale for sale in sales if sale["time"] > 10]}
    with pytest.warns(UserWarning, match="older than the model's history of sales"):
        replay_history(create_history(sales), [{"user": "u1", "time": 20}], None, None, tables)


def test_outlying_timestamps_neither_expire_ids_nor_hide_new_events(monkeypatch):
    monkeypatch.setattr(repeats, "RECENT_EVENT_COUNT", 30)
    sales = sorted(make_sales(100), key=lambda sale: sale["time"])
    outliers = [sales[0] | {"sale": time, "time": time} for time in (5000, 5001)]
    history = create_history(sales[:20] + outliers)
    for start in (20, 40, 60):
        history.add_events("sales", sales[start : start + 20])
    assert history.add_events("sales", sales[70:] + outliers) == (20, 12)
    expected = [compute_reference(row, sales) for row in LATER_ROWS]
    assert_close(reload_history(history).compute_features(LATER_ROWS), expected)


def test_state_grows_with_ids_and_drops_expired_ones():
    history = create_history(make_sales(3000, user_count=100))
    assert len(history.to_tensors()["sums.0.state"]) == 100 + 1
    later = [sale | {"time": 1000 + i} for i, sale in enumerate(make_sales(9, 1, 2, 5000))]
    history.add_events("sales", later)
    assert len(history.to_tensors()["sums.0.state"]) == 2 + 1
    rows = [{"user": f"u{index}", "time": 1010} for index in range(100)]
    assert_close(reload_history(history).compute_features(rows), history.compute_features(rows))


def test_attribute_row_replaces_that_of_its_id():
    history = create_history()
    history.add_events(
        "products", [{"product": "2.0", "color": "red"}, {"product": None, "color": "red"}]
    )
    sale = make_sales(1)[0] | {"time": 41 - 1e-9}
    history.add_events("sales", [sale | {"user": "u0", "product": 2}])
    history.add_events("sales", [sale | {"sale": 1, "user": "u1", "product": None}])
    assert_close(history.compute_features(LATER_ROWS)[:2, 4], [0.5 / 1.5, -0.5 / 1.5])


@pytest.mark.parametrize("name", ["sums.0.state", "sums.0.queue.slots"])
def test_inconsistent_tensors_are_rejected(name):
    tensors = create_history(make_sales(20)).to_tensors()
    tensors[name] = tensors[name][:-1] if name.endswith("state") else tensors[name] + 99
    with pytest.raises(ValueError, match="a history's"):
        History(SPEC).load_tensors(tensors)


def test_parse_id_gives_one_text_for_every_spelling():
    assert set(map(parse_id, [7, 7.0, "7", " 007", "7.0", np.int64(7)])) == {"7"}
    assert set(map(parse_id, [None, math.nan, "", "NULL"])) == {""}


@pytest.mark.parametrize("cell", [1.0000000000005544e17, "1.0000000000005544e+17", "1.23457E+11"])
def test_parse_id_rejects_a_rounded_number(cell):
    with pytest.raises(ValueError, match="this column as text"):
        parse_id(cell)


def test_history_works_without_numba():
    program = f"""
import runpy, sys
module = runpy.run_path({__file__!r})
sys.modules["numba"] = None
module["test_replay_aggregates_only_earlier_events"](list)
module["test_row_older_than_the_sums_does_not_see_them"]()
assert not hasattr(sys.modules["runtime.history.kernels"].fold_events, "py_func")
"""
    run_python("-c", program, cwd=ROOT)


@pytest.mark.parametrize("convert", [list, pa.Table.from_pylist])
def test_pair_key_and_presence_equal_their_formulas(convert):
    fields = (Field("user", "id"), Field("product", "id"))
    aggregates = [Aggregate(0, 2, 1, is_presence=True), Aggregate(1, COUNT, 1)]
    source = replace(
        SALES, keys=[USER, Key(fields, fields)], value_means=[0.0, 0.0], aggregates=aggregates
    )
    sales = [*make_sales(100), make_sales(1, first_id=100)[0] | {"product": None}]
    history = create_history(spec=replace(SPEC, sources=[source]))
    history.add_events("sales", convert(sales))
    rows = [row | {"product": product} for row in LATER_ROWS * 4 for product in (1, 3, 9, None)]

    def compute_weight_sum(user, product):
        matching = [s for s in sales if product and (s["user"], s["product"]) == (user, product)]
        return sum(0.5 ** ((41 - sale["time"]) / HALF_LIFE) for sale in matching)

    red_sums = np.array([compute_weight_sum(row["user"], 1) for row in rows])
    pair_counts = [compute_weight_sum(row["user"], row["product"]) for row in rows]
    expected = np.c_[red_sums / (red_sums + 0.5), np.log1p(pair_counts)]
    assert_close(reload_history(history).compute_features(convert(rows)), expected)
    assert_close(history.compute_features(rows[1:2]), expected[1:2])
