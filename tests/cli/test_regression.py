"""A regression, from training to every way of serving it."""

import asyncio
import io
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pandas as pd
import pytest
from sklearn.base import is_regressor
from sklearn.metrics import mean_absolute_error, r2_score

import cmlp_dgl
from cmlp_dgl.export.onnx_format import create_session
from runtime import InputError, Predictor
from runtime.serve import create_app
from tests.runtime.serve.test_app import call_app
from tests.support import FAST_FLAGS, FAST_SETTINGS, make_shop, run_cli, run_cli_json, save_arrays

COLUMNS = ["prediction", "lower_bound", "upper_bound"]


@pytest.fixture(scope="module")
def houses(tmp_path_factory):
    """Skewed prices that depend on the area, and on a street that only the links reveal."""
    directory = tmp_path_factory.mktemp("houses")
    rng = np.random.default_rng(0)
    area, noise, error = rng.normal(size=(3, 3500))
    streets = rng.integers(100, size=3500)
    log_price = 12 + 0.4 * area + rng.normal(0, 0.3, 100)[streets] + 0.1 * error
    table = pd.DataFrame({"id": range(3500), "area": area, "noise": noise})
    table["price"] = np.exp(log_price).round()
    edges = pd.DataFrame({"id": table.id, "street": [f"s{street}" for street in streets]})
    frames = {"old": table[:2500], "new": table[2500:], "edges": edges[:2500]}
    paths = {}
    for name, frame in (frames | {"new_edges": edges[2500:]}).items():
        paths[name] = directory / f"{name}.csv"
        frame.to_csv(paths[name], index=False)
    tables = cmlp_dgl.Tables(paths["old"], paths["edges"], "price")
    settings = FAST_SETTINGS | {"teachers": "far,trees", "depth": 1}
    run = cmlp_dgl.fit(tables, task="regression", out=directory / "run", **settings)
    return SimpleNamespace(
        run=run,
        model=run.export(directory / "m"),
        linked=run.export(directory / "l", links=True),
        rows=table[2500:],
        links=[[street] for street in edges.street[2500:]],
        **paths,
    )


def test_links_improve_predictions_and_intervals_hold_with_and_without_them(houses):
    model = Predictor(houses.linked, backend="numpy")
    prices = houses.rows.price
    for links, min_r2 in ((None, 0.45), (houses.links, 0.8)):
        predictions = model.predict(houses.rows, links)
        assert r2_score(prices, predictions) > min_r2
        assert predictions.mean() == pytest.approx(prices.mean(), rel=0.05)
        lower, upper = model.predict_interval(houses.rows, links)
        assert 0.86 < prices.between(lower, upper).mean() < 0.95
    record = houses.rows.iloc[0].to_dict()
    single = model.predict_with_interval(record, houses.links[:1])
    assert np.ravel(single) == pytest.approx([predictions[0], lower[0], upper[0]], rel=1e-4)


def test_predict_and_evaluate_agree_with_the_predictor(houses):
    arguments = (houses.linked, houses.new, "--edges", houses.new_edges)
    output = run_cli("predict", *arguments, "--explain", 1).stdout
    written = pd.read_csv(io.StringIO(output))
    assert list(written) == ["id", *COLUMNS, "feature_1", "contribution_1"]
    expected = Predictor(houses.linked).predict_with_interval(houses.rows, houses.links)
    np.testing.assert_allclose(written[COLUMNS].T, expected, rtol=1e-4)
    assert (written.feature_1 == "noise").mean() < 0.05

    prices = houses.rows.price.to_numpy()
    result = run_cli_json("evaluate", *arguments, "--against", houses.model)
    assert result["labelled"]["r2"] == pytest.approx(r2_score(prices, written.prediction), 1e-4)
    is_covered = (written.lower_bound <= prices) & (prices <= written.upper_bound)
    assert result["labelled"]["coverage"] == pytest.approx(is_covered.mean(), abs=0.002)
    assert run_cli("evaluate", *arguments, "--against", houses.model).stdout.count("better") == 3
    assert run_cli_json("evaluate", houses.model, houses.old)["trained_rows"] > 2000

    narrow = pd.read_csv(io.StringIO(run_cli("predict", *arguments, "--coverage", 0.5).stdout))
    assert (narrow.lower_bound > written.lower_bound).all()


@pytest.mark.parametrize("flags", [["--top-k", 2], ["--probabilities"], ["--threshold", 0.5]])
def test_predict_rejects_a_classifier_option(houses, flags):
    result = run_cli("predict", houses.model, houses.new, *flags, expect_failure=True)
    assert "a regression" in result.stderr


@pytest.mark.parametrize("reason", ["'ask' is not a number", "is a row of totals"])
def test_evaluate_and_update_name_the_row_of_an_invalid_label(houses, reason):
    prices = houses.rows.price[:-1]
    last_price = "ask" if "ask" in reason else prices.sum()
    houses.rows.assign(price=[*prices, last_price]).to_csv("bad.csv", index=False)
    for arguments in (
        ("evaluate", houses.model, "bad.csv"),
        ("update", houses.linked, "--nodes", "bad.csv", "-o", "next"),
    ):
        message = run_cli(*arguments, expect_failure=True).stderr
        assert "data row 1000" in message and reason in message
    assert not Path("next").exists()


def test_evaluate_and_update_take_the_decimal_mark_of_the_label(houses):
    houses.rows.assign(price=houses.rows.price.map("{:,.0f}".format)).to_csv("a.csv", index=False)
    assert "number-point" in run_cli("evaluate", houses.model, "a.csv", expect_failure=True).stderr
    override = "--column=price=number-point"
    expected = run_cli_json("evaluate", houses.model, houses.new)["labelled"]
    assert run_cli_json("evaluate", houses.model, "a.csv", override)["labelled"] == expected
    run_cli("update", houses.linked, "--nodes=a.csv", override, "-o", "next")
    houses.rows.assign(price="280.380").to_csv("b.csv", index=False, sep=";", decimal=",")
    assert "number-comma" in run_cli("evaluate", houses.model, "b.csv", expect_failure=True).stderr


def test_run_directory_and_report_describe_a_regression(houses):
    table = pd.read_parquet(houses.run.path / "predictions.parquet")
    assert list(table) == ["id", *COLUMNS, "split"]
    is_train = table.split == "train"
    assert table.prediction[is_train].equals(pd.read_csv(houses.old).price[is_train])
    assert houses.run.metrics["predictions_r2"] > 0.7
    page = houses.run.report("report.html").read_text("utf-8")
    assert "interval coverage" in page and "accuracy" not in page and "Per-class" not in page
    assert "the label's mean" in run_cli("info", houses.model).stdout


def test_updates_row_by_row_equal_one_batch_and_move_predictions(houses):
    rows = houses.rows[:40].assign(price=np.linspace(6e5, 7e5, 40))
    links = [["a new street"]] * 40
    batch_model, row_model = (Predictor(houses.linked, backend="numpy") for _ in range(2))
    batch_model.add_nodes(rows, links)
    for record in rows.to_dict("records"):
        row_model.add_nodes(record, links[:1])
    queries = houses.rows[40:80]
    predictions = batch_model.predict(queries, links)
    np.testing.assert_allclose(row_model.predict(queries, links), predictions, rtol=1e-3)
    assert predictions.mean() > 1.2 * batch_model.predict(queries).mean()


@pytest.mark.parametrize("first_rows", [slice(0), slice(1), slice(500)])
def test_updates_recalibrate_intervals_and_a_retry_changes_nothing(houses, first_rows):
    model = Predictor(houses.linked, backend="numpy")
    noise = np.random.default_rng(0).normal(0, 0.12, len(houses.rows))
    rows = houses.rows.assign(price=houses.rows.price * np.exp(noise))

    def compute_coverage():
        return rows.price[500:].between(*model.predict_interval(rows[500:], houses.links[500:]))

    assert compute_coverage().mean() < 0.84
    model.add_nodes(rows[first_rows].drop(columns="price"), houses.links[first_rows])
    model.add_nodes(rows[:500], houses.links[:500])
    is_covered = compute_coverage()
    assert 0.86 < is_covered.mean() < 0.95
    model.add_nodes(rows[:500], houses.links[:500])
    assert compute_coverage().equals(is_covered)


@pytest.fixture(scope="module")
def sales(tmp_path_factory):
    """A model with a history of labels, trained on 1,000 rows. Later rows have less noise."""
    directory = tmp_path_factory.mktemp("sales")
    rng = np.random.default_rng(0)
    stores = rng.integers(30, size=3000)
    noise = rng.normal(size=3000) * np.where(np.arange(3000) < 1000, 1, 0.5)
    rows = pd.DataFrame(
        {
            "id": [f"r{index}" for index in range(3000)],
            "sold_at": pd.date_range("2024-01-01", periods=3000, freq="h"),
            "store": [f"s{store}" for store in stores],
            "price": rng.normal(size=3000),
            "units": rng.normal(size=30)[stores] + noise,
        }
    )
    tables = cmlp_dgl.Tables(
        rows[:1000], label="units", time="sold_at", label_delay="5h", link_by="store"
    )
    run = cmlp_dgl.fit(tables, task="regression", out=directory / "run", **FAST_SETTINGS)
    return SimpleNamespace(rows=rows, model=run.export(directory / "model"))


def test_history_model_recalibrates_in_a_replay_and_from_labels_that_follow_their_rows(sales):
    rows = sales.rows
    shutil.copy(sales.model, "model")
    rows[1000:].to_csv("later.csv", index=False)
    rows[1000:2000].to_csv("labels.csv", index=False)
    rows[1000:2000].drop(columns="units").to_csv("nodes.csv", index=False)
    run_cli("update", "model", "--nodes", "nodes.csv", "-o", "updated")
    run_cli("update", "updated", "--labels", "labels.csv", "-o", "updated")

    def evaluate_coverage(*arguments):
        return run_cli_json("evaluate", *arguments)["labelled"]["coverage"]

    assert evaluate_coverage("model", "later.csv", "--frozen") > 0.95
    assert 0.87 < evaluate_coverage("model", "later.csv") < 0.93
    [old_mass], [new_mass] = (
        Predictor(name).head.get_interval_masses(0.9) for name in ("model", "updated")
    )
    assert new_mass < old_mass - 0.1
    model = Predictor("model", backend="numpy")
    model.add_nodes(rows[1000:2000].drop(columns="units"))
    model.add_labels(rows[1000:2000])
    assert model.state.calibrator.head.get_interval_masses(0.9) == [pytest.approx(new_mass)]
    head = model.state.calibrator.head
    backfill = rows[1000:1500].assign(id=lambda frame: "old " + frame.id, units=3.0)
    assert model.add_nodes(backfill).added == 500
    assert model.state.calibrator.head == head


@pytest.mark.filterwarnings("error")
def test_single_late_row_is_added_without_a_warning(sales):
    late_row = sales.rows[:1].assign(id="late")
    assert Predictor(sales.model, backend="numpy").add_nodes(late_row) == (1, 0)


def test_duplicate_rows_recalibrate_once_in_a_replay(sales):
    def predict_rows(rows):
        rows.to_csv("later.csv", index=False)
        return pd.read_csv(io.StringIO(run_cli("predict", sales.model, "later.csv").stdout))

    rows = sales.rows[1000:1300]
    actual = predict_rows(pd.concat([rows, rows[:150]]))[: len(rows)]
    pd.testing.assert_frame_equal(actual, predict_rows(rows), atol=1e-4)


def test_duplicate_rows_recalibrate_once_in_an_update(sales):
    def compute_masses(rows):
        model = Predictor(sales.model, backend="numpy")
        assert model.add_nodes(rows).added == 300
        return model.state.calibrator.head.interval_masses

    rows = sales.rows[1000:1300]
    actual = compute_masses(pd.concat([rows, rows[:150]]))
    np.testing.assert_allclose(actual, compute_masses(rows), atol=1e-4)


def test_onnx_server_and_scikit_learn_agree_with_the_predictor(houses):
    model = Predictor(houses.model, backend="numpy")
    records = houses.rows[:50].to_dict("records")
    expected = model.predict_with_interval(records)
    features = np.asarray(model.preparation.transform(model.preparation.cells(records)), np.float32)
    session = create_session(onnx.load(houses.run.export("model.onnx")))
    np.testing.assert_allclose(session.run(COLUMNS, {"features": features}), expected, rtol=1e-4)

    app = create_app(houses.model, backend="numpy")
    response = asyncio.run(call_app(app, body={"rows": records, "explain": 1})).content
    served = [response[f"{name}s"] for name in COLUMNS]
    np.testing.assert_allclose(served, expected, rtol=1e-6)
    assert response["explanations"][0]["label"] == pytest.approx(served[0][0], rel=1e-4)
    response = asyncio.run(call_app(app, body={"rows": records, "coverage": 0.5})).content
    assert response["lower_bounds"] == pytest.approx(
        model.predict_interval(records, coverage=0.5)[0]
    )
    response = asyncio.run(call_app(app, body={"rows": records, "coverage": 90})).content
    assert "between 0 and 1" in response["error"]
    assert asyncio.run(call_app(app, "/model")).content["task"] == "regression"

    prices = houses.rows.price[:50]
    assert is_regressor(model) and not hasattr(model, "classes_")
    assert model.score(records, prices) == pytest.approx(r2_score(prices, expected.prediction))


def test_history_of_labels_and_median_predict_zero_inflated_labels():
    orders, _, _ = make_shop()
    rng = np.random.default_rng(0)
    amounts = np.exp(rng.normal(3, 1, 60))[orders.customer_id] * rng.uniform(0.9, 1.1, len(orders))
    orders["refund"] = np.where(orders.pop("returned") == "yes", amounts, 0)
    tables = cmlp_dgl.Tables(
        orders[:1200], label="refund", time="ordered_at", label_delay="1h", link_by="customer_id"
    )
    run = cmlp_dgl.fit(tables, task="regression", loss="mae", **FAST_SETTINGS | {"epochs": 40})
    model = Predictor(run.export("model"), backend="numpy")
    assert any("mean rank" in name for name in model.preparation.history_feature_names)
    later = orders[1200:]
    later.to_csv("later.csv", index=False)
    written = pd.read_csv(io.StringIO(run_cli("predict", "model", "later.csv").stdout))
    constant_error = np.abs(later.refund - later.refund.median()).mean()
    assert mean_absolute_error(later.refund, written.prediction) < 0.85 * constant_error
    assert (written.prediction == 0).mean() > 0.25
    assert model.add_nodes(later).added == len(later)


@pytest.mark.parametrize("flags", [["--holdout=0", *FAST_FLAGS], ["--recipe=paper", "--epochs=60"]])
def test_arrays_with_outliers_train_under_each_recipe(tmp_path, flags):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 4))
    clean_labels = 1e-3 * x[:, 0]
    labels = np.where(np.arange(600) % 100 == 0, 1e6, clean_labels)
    labels[1] = np.nan
    edge_index = x[:, 0].argsort()[[np.arange(599), np.arange(1, 600)],]
    data = save_arrays(tmp_path / "graph.npz", {"x": x, "edge_index": edge_index, "y": labels})
    run_cli("train", "--dataset", data, "--task=regression", *flags)
    run_cli("export", "-o", "model")
    assert Predictor("model", backend="numpy").score(x, clean_labels) > 0.7
    assert "R²" in run_cli("evaluate", "model", data).stdout


def test_external_teacher_gives_one_number_for_each_node(houses):
    table = pd.read_csv(houses.old)[:400]
    teacher = table[["id"]].assign(prediction=table.price)[::-1]
    tables = cmlp_dgl.Tables(table, label="price")
    settings = FAST_SETTINGS | {"teachers": "none"}
    run = cmlp_dgl.fit(tables, task="regression", teacher=teacher, **settings)
    assert run.metrics["predictions_r2"] > 0.85
    with pytest.raises(InputError, match=r"expected \(400, 1\)"):
        cmlp_dgl.fit(tables, task="regression", teacher=np.ones((400, 2)))


def test_compare_scores_tabular_and_neural_baselines(houses):
    pd.read_csv(houses.old)[:300].to_csv("nodes.csv", index=False)
    arguments = ("compare", "--nodes=nodes.csv", "--label=price", "--task=regression", "--seeds=1")
    result = run_cli_json(*arguments, "--methods=linear,lightgbm,sgc")
    assert all(row["new_node_r2"] > 0.2 for row in result["methods"])
    assert "constant baseline" in run_cli(*arguments, "--methods=linear").stdout
    assert "linear" in run_cli(*arguments, "--methods=logistic", expect_failure=True).stderr


def test_intervals_hold_after_retraining_on_a_label_with_little_noise():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(3000, 4)), columns=list("abcd"))
    table["y"] = 3 * table.a + table.b + rng.normal(0, 0.01, len(table))
    tables = cmlp_dgl.Tables(table[:1000], label="y")
    run = cmlp_dgl.fit(tables, task="regression", **FAST_SETTINGS | {"epochs": 20, "depth": 1})
    assert run.metrics["scores"]["new_node"]["coverage"] > 0.82
    lower, upper = Predictor(run.export("model"), backend="numpy").predict_interval(table[1000:])
    assert 0.85 < table.y[1000:].between(lower, upper).mean() < 0.96
