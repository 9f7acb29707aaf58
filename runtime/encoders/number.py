"""The encoder of numeric columns, and the detection of their skew, unit and decimal mark."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Self

import numpy as np

from . import values
from .scalars import FormattedScalarEncoder

_MAX_LINEAR_MAGNITUDE = 1e100  # the variance of larger values risks overflow
_MIN_LOG_MAGNITUDE = 20  # up to this maximum, log1p is too close to linear to help
_LONG_TAIL_RATIO = 8  # (maximum - median) / (median - 5th percentile) of a skewed column
_UNIT_SAMPLE_SIZE = 100  # cells that must have the unit of the first


def is_skewed(finite_values: np.ndarray) -> bool:
    """Return whether the magnitudes of `finite_values` are long-tailed or huge, and need a log."""
    lower, median, upper, maximum = np.quantile(np.abs(finite_values), [0.05, 0.5, 0.95, 1])
    has_long_tail = maximum - median > _LONG_TAIL_RATIO * (median - lower) and upper > lower
    return bool(maximum > _MAX_LINEAR_MAGNITUDE or (maximum > _MIN_LOG_MAGNITUDE and has_long_tail))


def detect_unit(cells: list[Any]) -> str:
    """Return the unit suffix that the first text cells with a digit share, or "".

    A currency is not a unit: `values.parse_number` removes it.
    """
    texts = (cell for cell in cells if type(cell) is str and any(map(str.isdigit, cell)))
    first_text = next(texts, "")
    if values.is_number(first_text):
        return ""
    unit = values.split_unit(first_text)[1]
    sample = islice(texts, _UNIT_SAMPLE_SIZE)
    return unit if all(values.split_unit(text)[1] == unit for text in sample) else ""


def _remove_units(cells: list[Any]) -> list[Any]:
    if not detect_unit(cells):
        return cells
    return [values.split_unit(cell)[0] for cell in cells if type(cell) is str]


@dataclass(frozen=True)
class NumberEncoder(FormattedScalarEncoder):
    """Encodes a number that is typed, or written with a decimal point or a decimal comma.

    Attributes:
        log_scale: Whether the value is log-transformed before standardization.
        unit: A lower-cased suffix that cells may have, such as "kg".
        is_dash_missing: As `values.parse_number` takes it. Only migrated columns have it set.
    """

    kind = "number"
    value_formats = ("point", "comma")

    log_scale: bool = field(default=False, metadata={"stored_key": "log"})
    unit: str = field(default="", metadata={"stored_key": "unit"})
    is_dash_missing: bool = field(default=False, metadata={"stored_key": "dash_missing"})

    @classmethod
    def fit(cls, name: str, cells: list[Any], value_format: str = "") -> Self:
        encoder = cls(name, value_format=value_format, unit=detect_unit(cells))
        encoder, numbers = encoder.parse_sample(cells)
        return replace(encoder, log_scale=is_skewed(numbers)).fit_standardization(numbers)

    @classmethod
    def detect_value_format(cls, cells: list[Any], has_decimal_commas: bool) -> str:
        """Return the decimal mark's format name.

        With `has_decimal_commas`, ambiguous cells give "bare-comma": 1,234 is a fraction, and 1.234
        is an error, because a wrong guess would scale it by 1,000.
        """
        cells = _remove_units(cells)
        if has_decimal_commas and not values.detect_decimal_mark(cells):
            return "bare-comma" if any(map(values.has_digit_separator, cells)) else ""
        return values.detect_number_format(cells)

    def resolve_value_format(self, cells: list[Any], has_decimal_commas: bool) -> Self:
        value_format = resolve_number_format(self.value_format, cells, has_decimal_commas)
        return replace(self, value_format=value_format)

    @property
    def is_log_scaled(self) -> bool:
        return self.log_scale

    @property
    def summary(self) -> str:
        description = f"number in {self.unit}" if self.unit else "number"
        return f"{description} (log)" if self.log_scale else description

    def build_parser(self, feature_offset: int = 0) -> Callable[[Any], float]:
        parser: Callable[[Any], float] = values.parse_number
        if self.unit:
            parser = self._parse_with_unit
        elif self.value_format or self.is_dash_missing:
            parser = self._parse_amount
        return self.apply_missing_values(parser)

    def parse_column(self, column: Any, parser: Callable[[Any], Any]) -> np.ndarray:
        from .columnar.numbers import parse_numbers

        return parse_numbers(
            self.name, column, parser, is_point_decimal="comma" not in self.value_format
        )

    def _parse_with_unit(self, cell: Any) -> float:
        if type(cell) is str:
            amount, unit = values.split_unit(cell)
            if unit not in ("", self.unit):
                raise ValueError(f"has the unit {unit!r}, expected {self.unit!r}")
            cell = amount
        return self._parse_amount(cell)

    def _parse_amount(self, cell: Any) -> float:
        return values.parse_number(cell, self.value_format, self.is_dash_missing)


def resolve_number_format(training_format: str, cells: list[Any], has_decimal_commas: bool) -> str:
    """Return the number format for an input file that starts with `cells`.

    That is `training_format` if set. Otherwise training saw no comma, and a column with decimal
    commas gets "bare-comma", under which the ambiguous "1.234" is an error. If `cells` show no
    decimal mark, `has_decimal_commas` decides.
    """
    if training_format:
        return training_format
    decimal_mark = values.detect_decimal_mark(_remove_units(cells))
    uses_comma = decimal_mark == "comma" if decimal_mark else has_decimal_commas
    return "bare-comma" if uses_comma else ""
