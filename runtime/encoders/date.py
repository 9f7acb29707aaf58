"""The encoder of date and timestamp columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from . import values
from .parse_cache import ParseCache
from .scalars import FormattedScalarEncoder

# Lengths in days.
_YEAR = 365.2425
_WEEK = 7
_DAY = 1
_HOUR = 1 / 24


@dataclass(frozen=True)
class DateEncoder(FormattedScalarEncoder):
    """Encodes days since 1970-01-01, with periodic features for the year, the week and the day.

    Attributes:
        has_time_of_day: Whether the daily period is encoded.
        has_trend: If False, the standardized value is always 0 and the yearly period is omitted,
            which leaves the weekday and the time of day.
    """

    kind = "date"
    feature_type = "date"
    value_formats = ("dmy", "mdy", "ymd")

    has_time_of_day: bool = field(default=False, metadata={"stored_key": "timed"})
    has_trend: bool = field(default=True, metadata={"stored_key": "trend"})

    @classmethod
    def fit(cls, name: str, cells: list[Any], value_format: str = "") -> Self:
        encoder, days = cls(name, value_format=value_format).parse_sample(cells)
        # Each time of day relative to the first, within half a day either way. Daylight saving
        # time moves midnight by an hour, so that much still counts as a date without a time.
        time_differences = (days - days[0] + _DAY / 2) % _DAY - _DAY / 2
        has_time_of_day = bool(np.abs(time_differences).max() > 1.5 * _HOUR)
        return replace(encoder, has_time_of_day=has_time_of_day).fit_standardization(days)

    @classmethod
    def detect_value_format(cls, cells: list[Any], has_decimal_commas: bool) -> str:
        return values.detect_date_format(cells)

    @property
    def summary(self) -> str:
        description = "date" if self.has_trend else "weekday"
        return f"{description}, with the hour" if self.has_time_of_day else description

    @property
    def periods(self) -> Sequence[float]:
        periods = [_YEAR, _WEEK] if self.has_trend else [_WEEK]
        return [*periods, _DAY] if self.has_time_of_day else periods

    @property
    def clip_bound(self) -> float:
        return super().clip_bound if self.has_trend else 0.0

    def build_parser(self, feature_offset: int = 0) -> Callable[[Any], float]:
        parser = partial(values.parse_date, value_format=self.value_format)
        return ParseCache(self.apply_missing_values(parser)).parse

    def parse_column(self, column: Any, parser: Callable[[Any], Any]) -> np.ndarray:
        from .columnar.numbers import parse_dates

        return parse_dates(self.name, column, parser)
