"""The encoder of boolean columns."""

from collections.abc import Callable
from typing import Any, Self

from . import values
from .parse_cache import ParseCache
from .scalars import ScalarEncoder


class BooleanEncoder(ScalarEncoder):
    """Encodes true and false as 1 and 0, standardized."""

    kind = "boolean"

    @classmethod
    def fit(cls, name: str, cells: list[Any], value_format: str = "") -> Self:
        encoder = cls(name)
        return encoder.fit_standardization(encoder.parse_finite_values(cells))

    def build_parser(self, feature_offset: int = 0) -> Callable[[Any], float]:
        return ParseCache(values.parse_boolean).parse
