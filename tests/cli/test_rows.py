"""`predict` writes one row for each input row, and one record always gets one prediction."""

import io
import subprocess
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

import cmlp_dgl
from runtime import InputError, Predictor
from tests.support import run_cli, run_python

SETTINGS = {"epochs": 5, "width": 8, "depth": 1, "bins": 0, "teachers": "none"}


@pytest.fixture(scope="module")
def customers(tmp_path_factory):
    directory = tmp_path_factory.mktemp("rows")
    rng = np.random.default_rng(0)
    days = pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(365, size=200), "D")
    columns = {"id": range(200), "joined": days.strftime("%m/%d/%Y"), "price": rng.random(200)}
    table = pd.DataFrame(
        columns | {"zip": rng.choice(["02134", "10001"], 200), "y": days.month > 6}
    )
    table.to_csv(directory / "n.csv", index=False)
    run = cmlp_dgl.fit(
        cmlp_dgl.Tables(directory / "n.csv", label="y"), out=directory / "run", **SETTINGS
    )
    return SimpleNamespace(
        table=table, nodes=directory / "n.csv", model=run.export(directory / "m")
    )


def predict_text(customers, text, *flags, expect_failure=False):
    Path("new.txt").write_text(text)
    result = run_cli("predict", customers.model, "new.txt", *flags, expect_failure=expect_failure)
    return result.stderr if expect_failure else pd.read_csv(io.StringIO(result.stdout))


def test_evaluate_rejects_a_row_of_totals_that_counts_the_labels(customers):
    Path("total.csv").write_text(customers.nodes.read_text() + "Total,,,,200\n")
    message = run_cli("evaluate", customers.model, "total.csv", expect_failure=True).stderr
    assert "data row 201 is a row of totals" in message


def test_date_in_another_format_changes_no_other_row(customers):
    header = "joined,price,zip\n"
    stray = header + "02/11/2023,1,10001\n25/03/2023,1,10001\n"
    assert "data row 2" in predict_text(customers, stray, expect_failure=True)
    overridden = predict_text(customers, stray, "--column", "joined=date-dmy")
    assert overridden.probability[0] == pytest.approx(
        predict_text(customers, header + "2023-11-02,1,10001").probability[0]
    )


def test_decimal_commas_give_same_probabilities_or_error(customers):
    expected = predict_text(customers, "joined,price,zip\n,0.5,\n,1.234,\n")
    assert predict_text(customers, "joined;price;zip\n;0,5;\n;1,234;\n").equals(expected)
    assert "number-comma" in predict_text(
        customers, "joined;price;zip\n;0,5;\n;1.234;\n", expect_failure=True
    )


def test_point_that_may_group_thousands_is_an_error_in_file_with_decimal_commas(customers):
    expected = predict_text(customers, "joined,price,zip\n,1.234,\n,7,\n")
    assert predict_text(customers, "joined;price;zip;tax\n;1.234;;0.5\n;7;;1\n").equals(expected)
    for text in (
        'joined,price,zip,tax\n,1.234,,"0,5"\n,7,,1\n',
        "joined;price;zip\n" + ";7;\n" * 3000 + ";1.234;\n",
    ):
        assert "number-comma" in predict_text(customers, text, expect_failure=True)


def test_point_is_decimal_if_1000_exceeds_the_training_range(customers):
    expected = predict_text(customers, "joined,price,zip\n,1.234,\n")
    assert predict_text(customers, "joined;price;zip\n;1.234;\n").equals(expected)


@pytest.mark.parametrize(("old_mark", "new_mark"), [(",", "."), (".", ",")])
def test_ambiguous_number_is_an_error_if_another_column_changed_its_mark(old_mark, new_mark):
    rows = "".join(f"1_{i:03}#5;{i % 7}#5;{i % 2}\n" for i in range(60))
    Path("n.csv").write_text(
        "price;tax;y\n" + rows.replace("_", new_mark).replace("#", old_mark),
    )
    run = cmlp_dgl.fit(cmlp_dgl.Tables("n.csv", label="y"), out="run", **SETTINGS)
    shop = SimpleNamespace(model=run.export("m"))
    assert len(predict_text(shop, f"price;tax\n28,380;0{old_mark}5\n")) == 1
    text = f"price;tax\n28,380;0{new_mark}5\n"
    assert "'price' is ambiguous" in predict_text(shop, text, expect_failure=True)
    flags = ["--column", "price=number-point", "--column", "tax=number-point"]
    assert predict_text(shop, "price;tax\n28,380;0.5\n", *flags).equals(
        predict_text(shop, "price;tax\n28380;0.5\n", *flags)
    )


def test_category_with_thousands_separators_matches_its_integer(customers):
    expected = predict_text(customers, "joined,price,zip\n,1,10001\n")
    assert predict_text(customers, 'joined,price,zip\n,1,"10,001"\n').equals(expected)


def test_unbalanced_quotes_drop_no_row(customers):
    rows = [
        "id,joined,price,zip,note",
        '1,,1,,"Best pizza',
        "2,,1,,fine",
        '3,,1,,screen 15"',
        "4,,1,,",
    ]
    assert predict_text(customers, "\n".join(rows).replace(",", "\t")).id.tolist() == [1, 2, 3, 4]
    assert "line 2: a quote" in predict_text(customers, "\n".join(rows), expect_failure=True)


def test_empty_record_keeps_its_row_index_without_ids(customers):
    assert predict_text(customers, "joined,price,zip\n,1,\n,,\n\n,2,\n").row.tolist() == [0, 1, 2]
    assert predict_text(customers, "id,joined,price,zip\n7,,1,\n,,,\n8,,2,\n").id.tolist() == [7, 8]


def test_categories_match_after_pandas_drops_leading_zeros(customers):
    model = Predictor(customers.model)
    as_text, with_inferred_types = (
        pd.read_csv(customers.nodes, dtype=dtype) for dtype in (str, None)
    )
    np.testing.assert_allclose(
        model.predict_proba(with_inferred_types), model.predict_proba(as_text), atol=1e-6
    )


def test_predict_writes_uuid_ids(customers):
    ids = pa.array([uuid.UUID(int=i).bytes for i in range(200)], pa.uuid())
    pyarrow.parquet.write_table(pa.table(customers.table).set_column(0, "id", ids), "u.parquet")
    assert str(uuid.UUID(int=7)) in run_cli("predict", customers.model, "u.parquet").stdout


def test_predict_exits_cleanly_on_empty_file(customers):
    Path("new.csv").write_text("id,joined,price,zip\n")
    assert (
        run_python("-m", "cli", "predict", customers.model, "new.csv")
        == '"id","label","probability"\n'
    )


def test_resume_detects_rescaled_column(customers):
    def fit(factor):
        table = customers.table.assign(price=customers.table.price * factor)
        return cmlp_dgl.fit(cmlp_dgl.Tables(table, label="y"), out="run", resume=True, **SETTINGS)

    fit(1)
    with pytest.raises(InputError, match="columns changed"):
        fit(8)


@pytest.mark.parametrize("zip_type", ["str", "category"])
def test_predict_reads_a_parquet_dictionary_as_its_values(customers, zip_type):
    table = customers.table.assign(zip=customers.table.zip.mask(customers.table.id % 7 == 0))
    table.astype({"zip": zip_type}).to_parquet("new.parquet", row_group_size=64)
    run_cli("predict", customers.model, "new.parquet", "-o", "out.parquet")
    expected = Predictor(customers.model).predict_proba(table.to_dict("records")).max(1)
    np.testing.assert_allclose(pd.read_parquet("out.parquet").probability, expected, atol=1e-5)


@pytest.mark.parametrize(("unit", "fraction"), [("us", "000001"), ("ns", "000000001")])
def test_predict_imports_pandas_only_for_nanoseconds(customers, unit, fraction):
    ids = pa.array(range(200, 0, -1), pa.timestamp(unit))
    pyarrow.parquet.write_table(pa.table(customers.table).set_column(0, "id", ids), "new.parquet")
    command = [sys.executable, "-X", "importtime", "-m", "cli", "predict", customers.model]
    result = subprocess.run([*command, "new.parquet"], capture_output=True, text=True, check=True)
    assert result.stdout.splitlines()[-1].startswith(f'"1970-01-01 00:00:00.{fraction}"')
    assert (" pandas.core\n" in result.stderr) == (unit == "ns")
