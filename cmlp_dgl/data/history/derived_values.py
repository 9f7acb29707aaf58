"""Fit the values that are derived from an event table's own numbers."""

from itertools import combinations, product

import numpy as np

from runtime.history.derived import DerivedValue, Excess, Measurement, Residual
from runtime.history.fields import Field

from .fields import TableFields

# A table in long format has few number columns, such as a value and its limits. Only a small
# fraction of such a number's variance remains within the categories.
_MAX_LONG_NUMBER_COUNT = 3
_MAX_LONG_VARIANCE_FRACTION = 0.2
_OUTLIER_QUANTILE = 0.02  # at each end of a category's values, such as those in another unit
_MAX_COUNT_PER_TYPE = 12  # optional values of one class, which bounds the time of training
_MIN_CORRELATION = 0.7  # of the numbers of a residual
_MIN_RESIDUAL_DEVIATION = 0.01  # below it, two numbers differ only by rounding
_EXCESS_QUANTILE = 0.2  # this quantile and its complement are the thresholds
_MIN_EXCESS_DISTINCT_COUNT = 10  # of a number, which is otherwise a flag or a small rating


class DerivedValueFitter:
    """Fits derived values to a sample of `table`, whose columns `key_names` name entities."""

    def __init__(self, table: TableFields, key_names: set[str]) -> None:
        fields = [f for f in [*table.means, *table.rare_means] if f.column not in key_names]
        numbers = [field for field in fields if field.kind == "number"]
        names = table.category_columns if 0 < len(numbers) <= _MAX_LONG_NUMBER_COUNT else []
        indicators = [field for field in fields if field.column in names]
        self._table = table
        self._columns = table.parse_sample([*numbers, *indicators]) if numbers else {}
        self._numbers = {field: self._read_numbers(field) for field in numbers}  # NaN if missing
        self._indicator_groups = [[f for f in indicators if f.column == name] for name in names]

    def _read_numbers(self, number: Field) -> np.ndarray:
        is_missing = self._columns[number._replace(kind="missing")]
        return np.where(is_missing, np.nan, np.asarray(self._columns[number], np.float64))

    def fit_values(self) -> tuple[list[Measurement], list[DerivedValue]]:
        """Return the measurements of a table in long format, and the optional derived values.

        A long table has a number whose scale depends on a category, as a lab value's does on its
        test. A mean over all categories is then meaningless. In any other table, a measurement is
        optional, such as the amount of withdrawals beside that of deposits.
        """
        required: list[Measurement] = []
        optional: list[Measurement] = []
        for indicators, number in product(self._indicator_groups, self._numbers):
            measurements, is_long = self._fit_measurements(number, indicators)
            if is_long:
                required += measurements
            elif all(m.indicator in self._table.means for m in measurements):
                optional += measurements
        long_numbers = {measurement.number for measurement in required}
        numbers = [number for number in self._numbers if number not in long_numbers]
        optional = [measurement for measurement in optional if measurement.number in numbers]
        groups = (optional, self._fit_residuals(numbers), self._fit_excesses(numbers))
        return required, [value for group in groups for value in group[:_MAX_COUNT_PER_TYPE]]

    def _fit_measurements(
        self, number: Field, indicators: list[Field]
    ) -> tuple[list[Measurement], bool]:
        """Return a measurement for each of `indicators`, and whether those set its scale."""
        values = self._numbers[number]
        groups = {f: values[~np.isnan(values) & self._columns[f]] for f in indicators}
        groups = {f: _clip_outliers(group) for f, group in groups.items() if len(set(group)) > 1}
        if not groups:
            return [], False
        variance = np.concatenate([*groups.values()]).var()
        residuals = np.concatenate([group - group.mean() for group in groups.values()])
        measurements = [
            Measurement(number, indicator, float(group.mean()), float(group.std()))
            for indicator, group in groups.items()
        ]
        return measurements, residuals.var() < _MAX_LONG_VARIANCE_FRACTION * variance

    def _fit_residuals(self, numbers: list[Field]) -> list[Residual]:
        """Return a residual for each pair of correlated `numbers`, the most correlated first.

        The selection discounts nearly collinear features, so it would miss their difference.
        """
        residuals = []
        for reference, number in combinations(numbers[: 2 * _MAX_COUNT_PER_TYPE], 2):
            pairs = np.stack([self._numbers[reference], self._numbers[number]])
            x, y = pairs[:, ~np.isnan(pairs).any(0)]
            if len(x) > 2 and np.ptp(x) and np.ptp(y):
                slope = np.cov(x, y)[0, 1] / x.var(ddof=1)
                errors = y - slope * x
                max_deviation = y.std() * (1 - _MIN_CORRELATION**2) ** 0.5
                if _MIN_RESIDUAL_DEVIATION < errors.std() < max_deviation:
                    fit = map(float, (slope, errors.mean(), errors.std()))
                    residuals.append(Residual(number, reference, *fit))
        return sorted(residuals, key=lambda residual: residual.deviation)

    def _fit_excesses(self, numbers: list[Field]) -> list[Excess]:
        """Return the excesses of `numbers` below a low quantile and above a high one."""
        excesses = []
        for number in numbers:
            values = self._numbers[number][~np.isnan(self._numbers[number])]
            if len(np.unique(values)) >= _MIN_EXCESS_DISTINCT_COUNT:
                low, high = np.quantile(values, [_EXCESS_QUANTILE, 1 - _EXCESS_QUANTILE]).tolist()
                excesses += [Excess(number, low)] if values.min() < low < 0 else []
                excesses += [Excess(number, high)] if 0 < high < values.max() else []
        return excesses


def _clip_outliers(values: np.ndarray) -> np.ndarray:
    """Return `values` within their outer quantiles, or unchanged if they would become constant."""
    low, high = np.quantile(values, [_OUTLIER_QUANTILE, 1 - _OUTLIER_QUANTILE], method="nearest")
    return values.clip(low, high) if low < high else values
