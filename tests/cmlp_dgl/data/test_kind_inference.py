"""Column kind inference, and the encoders that are fitted to a column."""

import numpy as np
import pandas as pd
import pytest

from cmlp_dgl import Config, Tables
from cmlp_dgl.data import sources
from runtime import InputError


def fit_preprocessor(cells_by_name, **options):
    nodes = pd.DataFrame(cells_by_name)
    rng = np.random.default_rng(0)
    nodes = nodes.assign(y=rng.integers(2, size=len(nodes)), x=rng.normal(size=len(nodes)))
    return sources.load_dataset(Tables(nodes, label="y", **options), Config()).preprocessor


@pytest.mark.parametrize("grouping", ["link_by", "ignored", "feature", "entity", "edges"])
def test_quantity_repeated_per_member_is_not_categorical(grouping):
    rng = np.random.default_rng(0)
    member = np.repeat(np.arange(400), 6)
    shop = rng.integers(30, size=400)[member]
    logits = 2 * rng.normal(size=400)[member] + 2 * rng.normal(size=30)[shop]
    columns = {
        "weight": rng.integers(130, 230, size=400)[member],
        "shop": shop,
        "y": logits + rng.logistic(size=len(member)) > 0,
    }
    member_ids = [f"m{index}" for index in member]
    row_ids = np.arange(len(member))
    same_member_pairs = np.nonzero(np.triu(member[:, None] == member, 1))
    extra_columns, options = {
        "link_by": ({"member": member_ids}, {"link_by": "member"}),
        "ignored": ({"member": member_ids}, {"columns": {"member": "ignore"}}),
        "feature": ({"height": rng.normal(size=400)[member]}, {}),
        "entity": ({}, {"edges": pd.DataFrame({"id": row_ids, "member": member_ids})}),
        "edges": ({}, {"edges": pd.DataFrame(np.transpose(same_member_pairs), columns=["u", "v"])}),
    }[grouping]
    nodes = pd.DataFrame({"id": row_ids} | columns | extra_columns)
    dataset = sources.load_dataset(Tables(nodes, label="y", **options), Config())
    kind_by_column = dataset.preprocessor.kind_by_column
    assert (kind_by_column["weight"], kind_by_column["shop"]) == ("number", "number and code")


def test_code_is_detected_if_a_value_has_two_representations():
    rng = np.random.default_rng(0)
    shop = rng.integers(30, size=1000)
    nodes = pd.DataFrame({"shop": shop.astype(str), "y": rng.integers(2, size=30)[shop]})
    nodes.loc[:9, "shop"] = ["", "NULL"] * 5
    dataset = sources.load_dataset(Tables(nodes, label="y"), Config())
    assert dataset.preprocessor.kind_by_column["shop"] == "number and code"


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "2", "3", "4"] * 45 + ["5+"] * 20, "category"),
        (["1", "2", "3"] * 4000 + ["1", "refused"], "category"),
        (["yes", "no", "no"] * 4000 + ["no", "maybe"], "category"),
        ([str(age) for age in range(90)] * 2 + ["90+", "<1"], "number"),
        ([f"{index / 7:.2f}" for index in range(120)] + ["Unknown"] * 80, "number"),
        ([f"{year}-03-25" for year in range(1900, 2020)] + ["never", "0000-00-00"] * 9, "date"),
        (pd.to_timedelta(np.arange(200) ** 3, unit="s"), "duration"),
        ([f"1:{index % 60:02}.{index}" for index in range(200)], "duration"),
        ([f"{10**11 + index * 7919:,}" for index in range(200)], "number"),
        ([f"{17 * 10**11 + index * 7919:,}" for index in range(200)], "number"),
        (["20-45-17", "40-13-02", "60-83-11"] * 40, "category"),
        (pd.cut(np.arange(200), 4), "category"),
        ([f"{index // 60}h{index % 60}m" for index in range(200)] + ["DNF"] * 9, "duration"),
        (["1970s", "1980s", "1990s"] * 40, "category"),
        ([f"{index / 8}kg" for index in range(200)] + ["unknown"] * 9, "number"),
        ([f"{index * 7919:,} km" for index in range(200)], "number"),
        ([f"{index} {('kg', 'lb')[index % 2]}" for index in range(200)], "text"),
    ],
)
def test_infer_column_kind_returns_expected_kind(cells, expected):
    assert fit_preprocessor({"c": cells}).kind_by_column["c"] == expected


def test_placeholder_is_encoded_as_missing():
    preprocessor = fit_preprocessor({"c": [str(index / 7) for index in range(99)] + ["n.d."] * 9})
    features = preprocessor.transform([[" N.D. ", None], [0, 0]])
    assert np.array_equal(features[0], features[1])


def test_number_with_unit_accepts_only_that_unit():
    preprocessor = fit_preprocessor({"c": [f"{index},5 m2" for index in range(99)]})
    features = preprocessor.transform([["7,5 M2", "7,5", 7.5], [0, 0, 0]])
    assert (features == features[0]).all()
    with pytest.raises(InputError, match="has the unit 'sqft', expected 'm2'"):
        preprocessor.transform([["80 sqft"], [0]])


def test_fit_encoders_reports_all_unreadable_columns_in_one_error():
    dates = [f"0{1 + index % 5}/07/2024" for index in range(60)]
    with pytest.raises(InputError, match=r"(?s)'start'.*'end'"):
        fit_preprocessor({"start": dates, "end": dates})


def test_encoders_do_not_store_value_that_occurs_in_one_row():
    preprocessor = fit_preprocessor(
        {
            "name": ["kowalski kowalska", *["ann lee", "bo li", "cy wu"] * 10],
            "salary": [71_234.5, *[None] * 30],
        },
        columns={"name": "text"},
    )
    assert "salary" not in preprocessor.column_names
    assert "kow" not in str(preprocessor.to_dict())
