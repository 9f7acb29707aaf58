"""History features from child events, from an event's other dates, and from a long table."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import cmlp_dgl
from cmlp_dgl.config import Config
from cmlp_dgl.data import sources
from runtime import InputError, Predictor
from tests.support import run_cli

START = pd.Timestamp("2024-01-01")
CUTOFF = START + pd.Timedelta(days=340)


def make_database(payment_offset_days=20):
    """A loan's label depends on how late its borrower pays, and on one of three readings."""
    rng = np.random.default_rng(0)
    lateness, debt = rng.uniform(0, 1, (2, 100))
    borrowers = rng.integers(100, size=1200)
    times = START + pd.to_timedelta(np.sort(rng.integers(400 * 24, size=1200)), "h")
    loans = pd.DataFrame(
        {
            "loan_id": [f"L{index}" for index in range(1200)],
            "borrower_id": borrowers,
            "issued_at": times,
            "defaulted": (lateness + debt)[borrowers] > 1,
        }
    )
    paid_times = times + pd.Timedelta(days=payment_offset_days)
    late_days = pd.to_timedelta(np.rint(np.expm1(3 * lateness[borrowers])), "D")
    payments = pd.DataFrame(
        {"loan_id": loans.loan_id, "paid_at": paid_times, "due_date": paid_times - late_days}
    )
    quantities = rng.integers(3, size=1200)
    values = [debt[borrowers] / 100, rng.normal(50, 5, 1200), rng.normal(700, 50, 1200)]
    readings = pd.DataFrame(
        {
            "borrower_id": borrowers,
            "read_at": times - pd.Timedelta(hours=5),
            "quantity": np.array(["debt", "age", "score"])[quantities],
            "value": np.choose(quantities, values).round(6),
        }
    )
    return {"loans": loans, "payments": payments, "readings": readings}


def create_tables(frames):
    related_tables = {name: frames[name] for name in ("payments", "readings")}
    return cmlp_dgl.Tables(
        frames["loans"],
        label="defaulted",
        tables=related_tables,
        table_time={"payments": "paid_at"},
    )


@pytest.fixture(scope="module")
def lender(tmp_path_factory):
    directory = tmp_path_factory.mktemp("lender")
    frames = make_database()
    times = {name: frame.filter(regex="_at$").squeeze() for name, frame in frames.items()}
    spec = create_tables({name: frame[times[name] < CUTOFF] for name, frame in frames.items()})
    run = cmlp_dgl.fit(spec, out=directory / "run", epochs=12, width=32, depth=1, bins=0)
    later_frames = {name: frame[times[name] >= CUTOFF] for name, frame in frames.items()}
    for name, frame in later_frames.items():
        frame.to_csv(directory / f"{name}.csv", index=False)
    return SimpleNamespace(
        model=run.export(directory / "loans.safetensors"),
        frames=later_frames,
        times=times,
        rows=directory / "loans.csv",
        flags=[f"--table={directory / name}.csv" for name in ("payments", "readings")],
    )


def test_ages_of_child_events_and_measurements_are_selected(lender):
    names = "\n".join(Predictor(lender.model).preparation.history_feature_names)
    assert "payments by borrower_id of loan_id: mean age of due_date" in names
    assert "readings by borrower_id: mean value where quantity is 'debt'" in names


def test_replay_service_and_update_agree_on_events_of_new_rows(lender):
    run_cli("predict", lender.model, lender.rows, *lender.flags, "--probabilities", "-o", "out.csv")
    replayed = pd.read_csv("out.csv").p_True
    loans = lender.frames["loans"]
    assert roc_auc_score(loans.defaulted, replayed) > 0.9

    model = Predictor(lender.model)
    stream = [
        (lender.times[name][index], name, record)
        for name, frame in lender.frames.items()
        for index, record in frame.to_dict("index").items()
    ]
    served = []
    for _, name, record in sorted(stream, key=lambda item: item[:2]):
        if name == "loans":
            served.append(model.predict_proba(record)[0, 1])
            model.add_nodes(record)
        else:
            model.add_events(name, record)
    np.testing.assert_allclose(served, replayed, atol=1e-4)

    run_cli("update", lender.model, "--nodes", lender.rows, *lender.flags, "-o", "next.safetensors")
    rows = loans.assign(issued_at=START + pd.Timedelta(days=421))
    updated = Predictor("next.safetensors").predict_proba(rows)
    np.testing.assert_allclose(updated, model.predict_proba(rows), atol=1e-4)


def test_events_join_rows_whose_id_column_has_another_name(lender):
    lender.frames["loans"].rename(columns={"loan_id": "key"}).to_csv("rows.csv", index=False)
    outputs = []
    for rows in ([lender.rows], ["rows.csv", "--id=key"]):
        run_cli("predict", lender.model, *rows, *lender.flags, "-o", "out.csv")
        outputs.append(pd.read_csv("out.csv").probability)
    np.testing.assert_array_equal(*outputs)


def test_rows_need_their_id_for_an_update_but_not_for_a_prediction(lender):
    lender.frames["loans"].drop(columns="loan_id").to_csv("rows.csv", index=False)
    run_cli("predict", lender.model, "rows.csv", *lender.flags, "-o", "out.csv")
    assert len(pd.read_csv("out.csv")) == len(lender.frames["loans"])
    result = run_cli("update", lender.model, "--nodes", "rows.csv", expect_failure=True)
    assert "missing column 'loan_id'" in result.output


def test_events_are_rejected_until_their_rows_are_added(lender):
    model = Predictor(lender.model)
    payments = lender.frames["payments"]
    with pytest.raises(InputError, match="its loan_id is not the id of an added node row"):
        model.add_events("payments", payments)
    model.add_nodes(lender.frames["loans"].drop(columns="defaulted"))
    assert model.add_events("payments", payments) == (len(payments), 0)


def test_events_that_often_lack_their_row_take_no_key_from_it():
    frames = make_database()
    spec = create_tables(frames | {"loans": frames["loans"][np.arange(1200) % 3 > 0]})
    names = sources.load_dataset(spec, Config(), None).preprocessor.history_feature_names
    assert not any(name.startswith("payments by borrower_id") for name in names)


def test_events_that_precede_their_row_take_no_key_from_it():
    spec = create_tables(make_database(payment_offset_days=-20))
    names = sources.load_dataset(spec, Config(), None).preprocessor.history_feature_names
    assert any(name.startswith("payments by loan_id") for name in names)
    assert not any(name.startswith("payments by borrower_id") for name in names)
