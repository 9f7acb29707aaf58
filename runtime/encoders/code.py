"""The encoder of integer-coded categories, such as app ids or postcodes."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from . import values
from .category import CategoryEncoder
from .number import NumberEncoder, resolve_number_format
from .parse_cache import ParseCache
from .placeholders import find_placeholders


@dataclass(frozen=True)
class CodeEncoder(CategoryEncoder):
    """One-hot encodes a cell by its numeric value: 1234, 1234.00 and "1 234" are one category.

    Attributes:
        value_format: The decimal mark, as `values.parse_number` takes it.
        is_dash_missing: As in `NumberEncoder`.
    """

    kind = "code"

    value_format: str = field(default="", metadata={"stored_key": "spelling"})
    is_dash_missing: bool = field(default=False, metadata={"stored_key": "dash_missing"})

    @classmethod
    def create_unfitted(cls, name: str, cells: list[Any], value_format: str) -> Self:
        return cls(name, value_format=value_format, missing_values=find_placeholders(cells))

    @classmethod
    def detect_value_format(cls, cells: list[Any], has_decimal_commas: bool) -> str:
        return NumberEncoder.detect_value_format(cells, has_decimal_commas)

    def resolve_value_format(self, cells: list[Any], has_decimal_commas: bool) -> Self:
        value_format = resolve_number_format(self.value_format, cells, has_decimal_commas)
        return replace(self, value_format=value_format)

    def is_valid(self) -> bool:
        return super().is_valid() and isinstance(self.value_format, str)

    def tokenize(self, cell: Any) -> Iterable[str]:
        number = self._parse_number(cell)
        return () if math.isnan(number) else (values.to_text(number),)

    def build_parser(self, feature_offset: int = 0) -> Callable[[Any], Sequence[int]]:
        index_by_term = self.build_term_index(feature_offset)
        indices_by_number = {float(term): (index,) for term, index in index_by_term.items()}
        parser = self.apply_missing_values(
            lambda cell: indices_by_number.get(self._parse_number(cell), ())
        )
        return ParseCache(parser).parse

    def _parse_number(self, cell: Any) -> float:
        return values.parse_number(cell, self.value_format, self.is_dash_missing)
