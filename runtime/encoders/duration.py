"""The encoder of duration and time-of-day columns."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from . import values
from .number import is_skewed
from .parse_cache import ParseCache
from .scalars import ScalarEncoder


@dataclass(frozen=True)
class DurationEncoder(ScalarEncoder):
    """Encodes a duration in seconds, log-transformed if `log_scale` is set."""

    kind = "duration"

    log_scale: bool = field(default=False, metadata={"stored_key": "log"})

    @classmethod
    def fit(cls, name: str, cells: list[Any], value_format: str = "") -> Self:
        encoder, seconds = cls(name).parse_sample(cells)
        return replace(encoder, log_scale=is_skewed(seconds)).fit_standardization(seconds)

    @property
    def is_log_scaled(self) -> bool:
        return self.log_scale

    @property
    def summary(self) -> str:
        return "duration (log)" if self.log_scale else "duration"

    def build_parser(self, feature_offset: int = 0) -> Callable[[Any], float]:
        return ParseCache(self.apply_missing_values(values.parse_duration)).parse

    def parse_column(self, column: Any, parser: Callable[[Any], Any]) -> np.ndarray:
        from .columnar.numbers import parse_durations

        return parse_durations(self.name, column, parser)
