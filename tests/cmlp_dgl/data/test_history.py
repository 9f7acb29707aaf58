"""Related tables from training to a served and updated model file."""

import json
import pickle
import threading
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import cmlp_dgl
from cmlp_dgl.config import Config
from cmlp_dgl.data import sources
from cmlp_dgl.data.history import selection
from cmlp_dgl.data.history.selection import select_columns
from cmlp_dgl.data.history.staleness import SourceColumns, fit_correction
from runtime import InputError, Predictor
from runtime.encoders.staleness import StalenessCorrection
from runtime.history.history import History
from runtime.history.spec import HistorySpec
from tests.support import SHOP_START, make_shop, run_cli, run_cli_json

CUTOFF = SHOP_START + pd.Timedelta(days=80)
SETTINGS = {"epochs": 12, "width": 32, "depth": 1, "bins": 0}


def load_dataset(orders, views, products, **options):
    tables = {"views": views, "products": products}
    spec = cmlp_dgl.Tables(orders, label="returned", tables=tables, **options)
    return sources.load_dataset(spec, Config(), None)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shop")
    orders, views, products = make_shop()
    frames = {
        "orders": orders[orders.ordered_at < CUTOFF],
        "views": views[views.viewed_at < CUTOFF],
        "products": products,
        "later_orders": orders[orders.ordered_at >= CUTOFF],
        "later_views": views[views.viewed_at >= CUTOFF],
    }
    paths = {name: directory / f"{name}.csv" for name in frames}
    for name, frame in frames.items():
        frame.to_csv(paths[name], index=False)
    spec = cmlp_dgl.Tables(
        paths["orders"],
        label="returned",
        label_delay="2d",
        tables=[paths["views"], paths["products"]],
    )
    run = cmlp_dgl.fit(spec, out=directory / "run", **SETTINGS)
    model = run.export(directory / "shop.safetensors")
    return SimpleNamespace(run=run, model=model, paths=SimpleNamespace(**paths), **frames)


def predict_file(shop, *flags, rows=None):
    arguments = [shop.model, rows or shop.paths.later_orders, "--probabilities", "-o", "out.csv"]
    run_cli("predict", *arguments, *flags)
    return pd.read_csv("out.csv").p_yes.to_numpy()


def test_predict_with_later_events_beats_the_frozen_model(shop):
    labels = shop.later_orders.returned == "yes"
    before = shop.model.read_bytes()
    fresh = predict_file(shop, "--table", f"views={shop.paths.later_views}")
    frozen = predict_file(shop, "--frozen")
    assert roc_auc_score(labels, fresh) > max(0.9, roc_auc_score(labels, frozen) + 0.1)
    expected = Predictor(shop.model).predict_proba(shop.later_orders)[:, 1]
    np.testing.assert_allclose(frozen, expected, atol=1e-5)
    assert shop.model.read_bytes() == before


def test_service_that_adds_each_record_equals_the_replayed_file(shop):
    replayed = predict_file(shop, "--table", f"views={shop.paths.later_views}")
    model = Predictor(shop.model)
    stream = [(view["viewed_at"], 0, view) for view in shop.later_views.to_dict("records")]
    stream += [(order["ordered_at"], 1, order) for order in shop.later_orders.to_dict("records")]
    served = []
    for _, is_order, record in sorted(stream, key=lambda item: item[:2]):
        if is_order:
            served.append(model.predict_proba(record)[0, 1])
            model.add_nodes(record)
        else:
            model.add_events("views", record)
    np.testing.assert_allclose(served, replayed, atol=1e-4)


def test_update_command_equals_the_library_and_skips_a_retry(shop):
    flags = ["--nodes", shop.paths.later_orders, "--table", f"views={shop.paths.later_views}"]
    run_cli("update", shop.model, *flags, "-o", "next.safetensors")
    retry = run_cli_json("update", "next.safetensors", *flags)
    assert [counts["added"] for counts in retry["inputs"]] == [0, 0]

    model = Predictor(shop.model)
    model.add_events("views", shop.later_views)
    model.add_nodes(shop.later_orders.drop(columns="returned"))
    model.add_labels(shop.later_orders)
    rows = shop.later_orders.assign(ordered_at=SHOP_START + pd.Timedelta(days=101))
    expected = Predictor("next.safetensors").predict_proba(rows)
    np.testing.assert_allclose(
        pickle.loads(pickle.dumps(model)).predict_proba(rows), expected, atol=1e-5
    )
    assert np.abs(Predictor(shop.model).predict_proba(rows) - expected).max() > 0.1


def test_evaluate_excludes_the_rows_that_training_or_an_update_added(shop):
    pd.concat([shop.orders, shop.later_orders]).to_csv("all.csv", index=False)
    assert run_cli_json("evaluate", shop.model, "all.csv")["trained_rows"] == len(shop.orders)
    shop.later_orders[:50].to_csv("today.csv", index=False)
    run_cli("update", shop.model, "--nodes", "today.csv", "-o", "next.safetensors")
    result = run_cli_json("evaluate", "next.safetensors", "all.csv")
    assert result["trained_rows"] == len(shop.orders) + 50


def test_empty_json_lines_file_is_a_batch_without_rows(shop, tmp_path):
    path = tmp_path / "empty.jsonl"
    path.touch()
    flags = ["--nodes", path, "--labels", path, "--table", f"views={path}"]
    result = run_cli_json("update", shop.model, *flags, "-o", "next.safetensors")
    assert [counts["added"] for counts in result["inputs"]] == [0, 0, 0]
    assert len(predict_file(shop, rows=path)) == 0


@pytest.mark.parametrize("batch_size", [1, 50])
def test_wrong_dates_in_an_update_do_not_affect_later_rows(shop, batch_size):
    orders = shop.later_orders[:50]
    wrong_times = pd.Timestamp.now().floor("s") + pd.to_timedelta([400, 401], "D")
    wrong_orders = orders[:2].assign(ordered_at=wrong_times)
    records = pd.concat([wrong_orders, orders]).to_dict("records")
    model = Predictor(shop.model)
    for start in range(0, len(records), batch_size):
        model.add_nodes(records[start : start + batch_size])
    model.save_model("next.safetensors")
    reference = Predictor(shop.model)
    reference.add_nodes(orders)
    rows = shop.later_orders[50:]
    actual = Predictor("next.safetensors").predict_proba(rows)
    np.testing.assert_allclose(actual, reference.predict_proba(rows), atol=1e-5)
    result = run_cli_json("evaluate", "next.safetensors", shop.paths.later_orders)
    assert result["trained_rows"] == 50


def test_bad_update_names_the_row_and_writes_nothing(shop, tmp_path):
    orders = shop.later_orders.copy()
    orders.iloc[4, orders.columns.get_loc("returned")] = "maybe"
    orders.to_csv("bad.csv", index=False)
    model = tmp_path / "model.safetensors"
    model.write_bytes(shop.model.read_bytes())
    flags = ["--nodes", "bad.csv", "--table", f"views={shop.paths.later_views}"]
    result = run_cli("update", model, *flags, expect_failure=True)
    assert "bad.csv, data row 5" in result.output
    assert model.read_bytes() == shop.model.read_bytes()
    result = run_cli("update", model, "--table", shop.paths.later_views, expect_failure=True)
    assert "--table NAME=FILE" in result.output


@pytest.mark.parametrize("command", ["update", "predict"])
def test_related_table_in_another_date_format_needs_its_column_option(shop, command):
    shop.later_views.to_csv("views.csv", index=False, date_format="%d/%m/%Y %H:%M")
    rows = [shop.paths.later_orders, "-o", "out.csv"]
    arguments = [command, shop.model, *(rows if command == "predict" else ["-o", "next.st"])]
    arguments += ["--table", "views.csv"]
    output = run_cli(*arguments, expect_failure=True).output
    assert "views.csv, data row" in output and "date-dmy" in output
    run_cli(*arguments, "--column", "views.viewed_at=date-dmy")


def test_concurrent_prediction_sees_all_of_an_update_or_none(shop):
    rows = shop.later_orders[:40].assign(ordered_at=SHOP_START + pd.Timedelta(days=101))
    batches = [shop.later_orders[start : start + 30] for start in range(0, 240, 30)]
    reference = Predictor(shop.model)
    states = [reference.predict_proba(rows)]
    for batch in batches:
        reference.add_nodes(batch)
        states.append(reference.predict_proba(rows))
    model = Predictor(shop.model)
    writer = threading.Thread(target=lambda: list(map(model.add_nodes, batches)))
    writer.start()
    results = [model.predict_proba(rows)]
    while writer.is_alive():
        results.append(model.predict_proba(rows))
    assert all(any(np.array_equal(result, state) for state in states) for result in results)


def test_prediction_runs_while_events_are_parsed(shop, monkeypatch):
    model = Predictor(shop.model, backend="numpy")
    rows = shop.later_orders[:3]
    expected = model.predict_proba(rows)
    results = []
    reader = threading.Thread(target=lambda: results.append(model.predict_proba(rows)))
    parse_table = model.state.history.parse_table

    def predict_and_parse(*arguments):
        reader.start()
        reader.join(10)
        np.testing.assert_array_equal(results, [expected])
        return parse_table(*arguments)

    monkeypatch.setattr(model.state.history, "parse_table", predict_and_parse)
    assert model.add_events("views", shop.later_views[:5]).added == 5
    assert len(results) == 1


def test_onnx_export_of_a_history_is_refused(shop):
    with pytest.raises(InputError, match="ONNX cannot look up ids"):
        shop.run.export("model.onnx")


def test_state_excludes_data_from_the_first_predefined_test_row_on():
    orders, views, products = make_shop()
    day = (orders.ordered_at - SHOP_START).dt.days
    orders["split"] = np.select([day < 60, day < 80], ["train", "val"], "test")
    first_test_time = orders.ordered_at[orders.split == "test"].min()
    original = load_dataset(orders, views, products, label_delay="1d")
    orders.loc[orders.split == "test", "returned"] = "no"
    views.loc[views.viewed_at >= first_test_time, "product_id"] = 0
    changed = load_dataset(orders, views, products, label_delay="1d")
    np.testing.assert_equal(changed.history.tensors, original.history.tensors)
    is_past = (orders.ordered_at <= first_test_time).to_numpy()
    np.testing.assert_equal(changed.features[is_past], original.features[is_past])


def test_composite_id_identifies_a_row_without_its_other_columns():
    orders, views, products = make_shop()
    orders = orders.rename(columns={"id": "line"}).assign(amount=np.arange(len(orders)) % 7)
    dataset = load_dataset(orders, views, products, id="ordered_at,line", label_delay="1d")
    [source] = [s for s in dataset.history.description["sources"] if s["labels"]]
    assert (source["identity"], source["unique"]) == (["line"], True)


def test_labels_are_no_features_without_a_label_delay():
    dataset = load_dataset(*make_shop())
    assert [s["name"] for s in dataset.history.description["sources"] if s["labels"]] == []


@pytest.mark.parametrize("form", ["date", "local midnight", "local text", "one time of day"])
def test_event_dated_by_day_is_hidden_from_rows_of_that_day(form):
    orders, views, products = make_shop()
    days = views.viewed_at.dt.normalize()
    views["viewed_at"] = {
        "date": days.dt.date,
        "local midnight": days.dt.tz_localize("Europe/Berlin"),
        "local text": days.dt.tz_localize("America/New_York").astype(str),
        "one time of day": days.mask(days.index == 0, views.viewed_at),
    }[form]
    stored_sources = load_dataset(orders, views, products).history.description["sources"]
    assert [source["delay"] for source in stored_sources if source["name"] == "views"] == [
        86_400_000
    ]


def test_events_and_rows_at_local_midnight_need_no_delay():
    orders, views, products = make_shop()
    orders["ordered_at"] = orders.ordered_at.dt.normalize().dt.tz_localize("Europe/Berlin")
    views["viewed_at"] = views.viewed_at.dt.normalize().dt.tz_localize("Europe/Berlin")
    stored_sources = load_dataset(orders, views, products).history.description["sources"]
    assert [source["delay"] for source in stored_sources if source["name"] == "views"] == [0]


def test_select_columns_finds_the_informative_ones_and_skips_their_copies():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 300)).astype(np.float32)
    x[:, 200:] = x[:, [7]]
    targets = x[:, [7]] + x[:, [120]] + rng.normal(size=(2000, 1))
    selected = select_columns(x, targets, 1500, required=[3])
    assert {3, 7, 120} <= set(selected)
    assert len(selected) < 40


def apply_fitted_correction(fresh_x, stale_x, targets):
    """Return the corrected features of both. Column 1 is an aggregate, and 2 the recency."""
    x = np.r_[fresh_x, stale_x, stale_x].astype(np.float32)
    correction = fit_correction(x.copy(), targets[:, None], [SourceColumns(1, 3, 2)])
    features = np.pad(x, ((0, 0), (0, 1)))
    stored = json.loads(json.dumps(correction.to_dict()))
    StalenessCorrection.from_dict(stored).fill_features(features)
    return np.split(features, 3)[:2]


def test_correction_restores_the_weight_of_a_row_feature_when_stale():
    rng = np.random.default_rng(0)
    hour, noise = rng.normal(size=(2, 2000))
    delay = hour + noise  # a fresh history observes it, so the hour adds nothing
    fresh_x = np.c_[hour, delay, np.full(2000, 5.0)]
    fresh, stale = apply_fitted_correction(fresh_x, np.c_[hour, np.zeros((2000, 2))], delay)
    assert not fresh[:, -1].any()
    np.testing.assert_allclose(stale[:, -1], hour, atol=0.4)


@pytest.mark.parametrize("old_sign", [1, -1])
def test_correction_zeroes_old_sums_only_if_they_mislead(old_sign):
    rng = np.random.default_rng(0)
    hour, delay = rng.normal(size=(2, 2000))
    recency = rng.uniform(1, 9, 2000)
    stale_x = np.c_[hour, np.where(recency < 3, old_sign, 1) * delay, recency]
    fresh, stale = apply_fitted_correction(np.c_[hour, delay, np.full(2000, 9.0)], stale_x, delay)
    assert fresh[:, :3].all() and stale[recency > 3.1, :3].all()
    assert stale[recency < 2.9, 1:3].any() == (old_sign > 0)


def test_word_outside_the_sample_of_a_numeric_column_is_read_as_missing():
    orders, views, products = make_shop()
    views["seconds"] = (views.product_id * 1.5).astype(str)
    views.loc[len(views) - 1, "seconds"] = "timeout"
    names = load_dataset(orders, views, products).preprocessor.history_feature_names
    assert any("mean seconds" in name for name in names)


def test_event_table_may_be_named_like_the_label_source():
    orders, views, products = make_shop()
    tables = {"labels": views, "products": products}
    spec = cmlp_dgl.Tables(orders, label="returned", tables=tables, label_delay="1d")
    stored_sources = sources.load_dataset(spec, Config(), None).history.description["sources"]
    assert {s["labels"] for s in stored_sources if s["name"] == "labels"} == {False, True}


def test_placeholder_dates_change_neither_the_half_lives_nor_the_watermark():
    orders, views, products = make_shop()
    placeholders = pd.to_datetime(["1900-01-01", "2200-12-31"])
    orders.loc[[5, 6], "ordered_at"] = placeholders
    views.loc[[5, 6], "viewed_at"] = placeholders
    history = load_dataset(orders, views, products, label_delay="1d").history
    for index, source in enumerate(history.description["sources"]):
        watermark = pd.Timestamp(history.tensors[f"sums.{index}.clock"][0], unit="ms")
        assert (watermark - SHOP_START).days == 99
        assert pd.Timedelta(source["half_life"], "ms").days < 100


def test_mistyped_year_does_not_drop_the_events_after_the_last_row():
    orders, views, products = make_shop()
    views.loc[[5, 6], "viewed_at"] += pd.Timedelta(days=365)
    orders = orders[orders.ordered_at < CUTOFF]
    history = load_dataset(orders, views, products, label_delay="15d").history
    index = [source["name"] for source in history.description["sources"]].index("views")
    assert (pd.Timestamp(history.tensors[f"sums.{index}.clock"][0], unit="ms") - CUTOFF).days == 19


@pytest.mark.parametrize("row_hour_count", [48, 20_000])
def test_rare_category_of_old_events_is_selected_for_any_time_span_of_rows(row_hour_count):
    rng = np.random.default_rng(0)

    def draw_times(first_hour, stop_hour, count):
        return SHOP_START + pd.to_timedelta(rng.integers(first_hour, stop_hour, count), "h")

    diagnoses = pd.DataFrame(
        {
            "patient_id": rng.integers(1000, size=5000),
            "recorded_at": draw_times(-9000, -1000, 5000),
            "code": [f"k{index}" for index in rng.integers(30, size=5000)],
        }
    )
    visits = pd.DataFrame(
        {"patient_id": rng.integers(1000, size=1500), "time": draw_times(0, row_hour_count, 1500)}
    )
    visits["readmitted"] = visits.patient_id.isin(diagnoses.patient_id[diagnoses.code == "k7"])
    spec = cmlp_dgl.Tables(visits, label="readmitted", tables={"diagnoses": diagnoses})
    names = sources.load_dataset(spec, Config(), None).preprocessor.history_feature_names
    assert any("any code is 'k7'" in name for name in names)


def test_deferred_column_is_selected_only_if_it_helps_on_validation_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 3)).astype(np.float32)
    targets = x[:, [0]] + x[:, [1]] + rng.normal(size=(2000, 1))
    assert select_columns(x.copy(), targets, 1500, [], deferred=[1, 2]) == [0, 1]
    x[1500:, 1] = rng.normal(size=500)
    assert select_columns(x, targets, 1500, [], deferred=[1, 2]) == [0]


def test_rows_of_one_timestamp_see_only_earlier_events():
    orders, views, products = make_shop()
    orders["ordered_at"] = CUTOFF
    orders["returned"] = orders.customer_id.map(orders.groupby("customer_id").returned.last())
    original = load_dataset(orders, views, products, time="ordered_at")
    views.loc[views.viewed_at >= CUTOFF, "product_id"] = 0
    changed = load_dataset(orders, views, products, time="ordered_at")
    assert any("half-life" in name for name in original.preprocessor.history_feature_names)
    np.testing.assert_equal(changed.features, original.features)


def test_uninformative_tables_still_give_a_history_that_takes_updates(monkeypatch, caplog):
    monkeypatch.setattr(selection, "_MIN_GAIN", np.inf)
    dataset = load_dataset(*make_shop())
    assert "No feature of the history" in caplog.text
    assert dataset.history.description["tables"] == ["products", "views"]


def test_pair_key_is_selected_if_a_new_pair_of_ids_predicts_the_label():
    rng = np.random.default_rng(0)
    users = rng.integers(100, size=2000)
    is_attack = rng.random(2000) < 0.1
    offsets = np.where(is_attack, rng.integers(200, size=2000), rng.integers(3, size=2000))
    logins = pd.DataFrame(
        {
            "user_id": users,
            "address_id": [f"a{index}" for index in (2 * users + offsets) % 200],
            "time": SHOP_START + pd.to_timedelta(np.arange(2000), "h"),
            "attack": is_attack,
        }
    )
    spec = cmlp_dgl.Tables(logins, label="attack", label_delay="1d")
    names = sources.load_dataset(spec, Config(), None).preprocessor.history_feature_names
    assert any("by user_id and address_id" in name for name in names)


@pytest.fixture(scope="module")
def stores():
    """A store runs out on holidays and on days with a discount. Each table spells dates its way."""
    rng = np.random.default_rng(0)
    dates = pd.date_range("2023-01-01", periods=100)
    calendar = pd.DataFrame({"day": dates.strftime("%d-%b-%Y"), "holiday": rng.random(100) < 0.3})
    days = pd.DataFrame({"store": np.tile(np.arange(8), 100), "date": dates.repeat(8)})
    plan = days.assign(store=days.store.map("{:03}".format), discount=rng.integers(2, size=800))
    plan["date"] = plan.date.dt.strftime("%m/%d/%Y")
    days["date"] += pd.Timedelta(hours=6)
    days["stockout"] = (plan.discount > 0) | calendar.holiday.to_numpy().repeat(8)
    return SimpleNamespace(days=days, tables={"calendar": calendar, "plan": plan})


def load_stores(stores, **options):
    spec = cmlp_dgl.Tables(stores.days, label="stockout", tables=stores.tables, **options)
    return sources.load_dataset(spec, Config(), None)


def test_dates_join_a_calendar_and_a_composite_key_by_their_day(stores):
    join = {"nodes.date": ["calendar.day", "plan.date"]}
    dataset = load_stores(stores, join=join, table_time={"plan": "none"})
    names = dataset.preprocessor.history_feature_names
    assert not any(name.startswith("plan by store:") for name in names)
    history = History(HistorySpec.from_dict(json.loads(json.dumps(dataset.history.description))))
    history.load_tensors(dataset.history.tensors)
    history.add_events("calendar", [{"day": "2024-05-01", "holiday": True}])
    history.add_events("plan", [{"store": 3, "date": "05/01/2024", "discount": 1}])
    rows = pd.concat(
        [stores.days, pd.DataFrame({"store": [3], "date": [pd.Timestamp(2024, 5, 1)]})]
    )
    is_positive = history.compute_features(rows) > 0
    discounts = is_positive[:, names.index("plan by store and date: mean discount")]
    assert discounts.tolist() == [*(stores.tables["plan"].discount > 0), True]
    holidays = is_positive[:, names.index("calendar.holiday by date")]
    assert holidays.tolist() == [*stores.tables["calendar"].holiday.repeat(8), True]


@pytest.mark.parametrize(
    ("joined_names", "parameter", "message"),
    [
        ([], "tables", "nodes.date.*calendar.day"),
        (["calendar.day", "plan.date"], "table_time", "plan has several rows for a date"),
    ],
)
def test_join_by_date_needs_the_confirmation_that_values_are_known(
    stores, joined_names, parameter, message
):
    with pytest.raises(InputError, match=message) as error:
        load_stores(stores, join={"nodes.date": joined_names} if joined_names else {})
    assert error.value.parameter == parameter
