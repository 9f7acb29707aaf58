"""The values that a history derives from parsed fields, because a field's mean would hide them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .fields import MILLISECONDS_PER_DAY, Column, Field

_MAX_Z_SCORE = 10
# Databases write these for "not yet". In UTC, such a midnight may fall on the day before.
_PLACEHOLDER_DATES = ["0001-01-01", "1753-01-01", "1899-12-30", "1900-01-01", "1970-01-01"]
_PLACEHOLDER_DAYS = frozenset(
    (np.array(_PLACEHOLDER_DATES, "datetime64[D]").astype(int) - [[0], [1]]).ravel().tolist()
)


class Measurement(NamedTuple):
    """A number in only the events of one category, such as the value of one lab test.

    Attributes:
        number: A field of kind "number", without joins.
        indicator: A field of kind "term", without joins.
        mean: The mean of `number` in that category.
        deviation: Its standard deviation there.
    """

    number: Field
    indicator: Field
    mean: float
    deviation: float

    def __str__(self) -> str:
        return f"{self.number} where {self.indicator}"

    def compute_values(self, columns: Mapping[Field, Column]) -> np.ndarray:
        """Return the standardized numbers: 0 if missing or in another category."""
        values = np.subtract(columns[self.number], self.mean) / self.deviation
        is_measured = np.greater(columns[self.indicator], _get_missing(self.number, columns))
        return np.where(is_measured, values.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE), 0)


class Residual(NamedTuple):
    """A number's deviation from its linear fit to another, such as an amount paid to that due.

    Attributes:
        number: A field of kind "number", without joins.
        reference: Another such field.
        slope: The coefficient of `reference` in the fit.
        intercept: The fit's constant.
        deviation: The standard deviation of the fit's residuals.
    """

    number: Field
    reference: Field
    slope: float
    intercept: float
    deviation: float

    def __str__(self) -> str:
        return f"{self.number} relative to {self.reference}"

    def compute_values(self, columns: Mapping[Field, Column]) -> np.ndarray:
        """Return the standardized residuals: 0 if either number is missing."""
        expected = np.multiply(columns[self.reference], self.slope) + self.intercept
        values = (columns[self.number] - expected) / self.deviation
        is_missing = np.add(*(_get_missing(field, columns) for field in self[:2]))
        return np.where(is_missing, 0, values.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE))


class Excess(NamedTuple):
    """How far a number is beyond a threshold. Its sums tell an id's extremes and spread.

    Attributes:
        number: A field of kind "number", without joins.
        threshold: An upper bound if it is positive, and otherwise a lower bound.
    """

    number: Field
    threshold: float

    def __str__(self) -> str:
        return f"{'high' if self.threshold > 0 else 'low'} {self.number}"

    def compute_values(self, columns: Mapping[Field, Column]) -> np.ndarray:
        """Return the distances beyond `threshold`: 0 if the number is within it, or missing."""
        offsets = np.subtract(columns[self.number], self.threshold)
        values: np.ndarray = np.maximum(offsets if self.threshold > 0 else -offsets, 0)
        return values


type DerivedValue = Measurement | Residual | Excess
_CLASS_BY_KEY: dict[str, Any] = {"measurement": Measurement, "residual": Residual, "excess": Excess}
_KEY_BY_CLASS = {value_class: key for key, value_class in _CLASS_BY_KEY.items()}


def _get_missing(number: Field, columns: Mapping[Field, Column]) -> Column:
    return columns[Field(number.column, "missing")]


def list_value_fields(value: Field | DerivedValue) -> list[Field]:
    """Return the fields that `value` is computed from."""
    return [value] if isinstance(value, Field) else [f for f in value if isinstance(f, Field)]


def serialize_value(value: int | Field | DerivedValue) -> Any:
    """Return one of a source's values as the model file stores it."""
    key = _KEY_BY_CLASS.get(type(value))
    return {key: value} if key else value


def deserialize_value(stored: Any) -> int | Field | DerivedValue:
    """Invert `serialize_value`, after a round trip through JSON."""
    if isinstance(stored, Mapping):
        ((key, items),) = stored.items()
        arguments = [Field.from_list(x) if isinstance(x, list | tuple) else float(x) for x in items]
        value: DerivedValue = _CLASS_BY_KEY[key](*arguments)
        return value
    return stored if isinstance(stored, int) else Field.from_list(stored)


def compute_ages(dates: Column, times: np.ndarray) -> Column:
    """Return ln(1 + days) from `dates` to `times`, in whole days from a date at midnight.

    A date that is missing, a placeholder, later, or only the same day gives 0. An age thus does not
    tell whether a column is set later.
    """
    if len(times) == 1:  # faster than NumPy for one row
        day, time_of_day = divmod(float(dates[0]), MILLISECONDS_PER_DAY)
        age = (times.item() - dates[0]) / MILLISECONDS_PER_DAY
        is_past = age > 0 and day not in _PLACEHOLDER_DAYS
        return [math.log1p(age if time_of_day else age // 1) if is_past else 0.0]
    days = np.divide(dates, MILLISECONDS_PER_DAY)
    day_numbers = np.floor(days)
    ages = np.fmax(times - dates, 0) / MILLISECONDS_PER_DAY
    ages[np.isin(day_numbers, list(_PLACEHOLDER_DAYS))] = 0
    return np.log1p(np.where(days == day_numbers, np.floor(ages), ages))
