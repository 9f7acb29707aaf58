"""The derived values of a history, their stored form, and the ages of dates."""

import json

import numpy as np
import pytest

from runtime.history.derived import (
    Excess,
    Measurement,
    Residual,
    compute_ages,
    deserialize_value,
    serialize_value,
)
from runtime.history.fields import Field

PAID = Field("paid", "number")
DUE = Field("due", "number")
IS_CASH = Field("method", "term", "cash")
COLUMNS = {
    PAID: [3.0, 9.0, 0.0, -2.0],
    Field("paid", "missing"): [0.0, 0.0, 1.0, 0.0],
    DUE: [1.0, 1.0, 1.0, 0.0],
    Field("due", "missing"): [0.0, 0.0, 0.0, 1.0],
    IS_CASH: [True, True, True, False],
}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (Measurement(PAID, IS_CASH, 2.0, 0.5), [2, 10, 0, 0]),
        (Residual(PAID, DUE, 2.0, 0.5, 0.5), [1, 10, 0, 0]),
        (Excess(PAID, 1.0), [2, 8, 0, 0]),
        (Excess(PAID, -0.5), [0, 0, 0, 1.5]),
    ],
)
def test_stored_derived_value_follows_its_formula_and_is_zero_if_missing(value, expected):
    loaded = deserialize_value(json.loads(json.dumps(serialize_value(value))))
    assert type(loaded) is type(value)
    assert loaded.compute_values(COLUMNS).tolist() == expected


@pytest.mark.parametrize(
    ("date", "expected_days"),
    [
        ("2024-03-02T06:00", 3.25),
        ("2024-03-02", 3),
        ("2024-03-05", 0),
        ("2024-03-09", 0),
        ("1900-01-01", 0),
        ("0001-01-01", 0),
        ("1969-12-31T23:00", 0),
        (None, 0),
    ],
)
@pytest.mark.parametrize("row_count", [1, 2])
def test_age_is_zero_unless_the_date_precedes_the_event(date, expected_days, row_count):
    milliseconds = np.datetime64(date, "ms").astype(float) if date else np.nan
    times = np.full(row_count, np.datetime64("2024-03-05T12:00", "ms").astype(float))
    ages = compute_ages([float(milliseconds)] * row_count, times)
    np.testing.assert_allclose(ages, [np.log1p(expected_days)] * row_count)
