"""The encoder of columns whose cell is a fixed-length list of numbers, such as an embedding."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from .. import limits
from . import values
from .base import Encoder, UnusedColumnError
from .cells import parse_cells

_SIZE_SAMPLE_COUNT = 2000  # cells whose most frequent length becomes `size`


@dataclass(frozen=True)
class VectorEncoder(Encoder):
    """Uses a cell's `size` numbers as features, unscaled. A missing cell is all zeros."""

    kind = "vector"

    size: int = field(metadata={"stored_key": "size"})

    @classmethod
    def fit(cls, name: str, cells: list[Any], value_format: str = "") -> Self:
        vectors = parse_cells(name, cells[:_SIZE_SAMPLE_COUNT], values.split_vector)
        length_counts = Counter(len(vector) for vector in vectors if vector)
        if not length_counts:
            raise UnusedColumnError("empty")
        return cls(name, size=length_counts.most_common(1)[0][0])

    @property
    def feature_count(self) -> int:
        return self.size

    def is_valid(self) -> bool:
        return isinstance(self.size, int) and 0 <= self.size <= limits.MAX_FEATURE_COUNT

    def build_parser(self, feature_offset: int = 0) -> Callable[[Any], Sequence[float]]:
        return self._parse_vector

    def parse_column(self, column: Any, parser: Callable[[Any], Any]) -> np.ndarray:
        from .columnar.numbers import parse_vectors

        return parse_vectors(self.name, column, parser, self.size)

    def _parse_vector(self, cell: Any) -> Sequence[float]:
        components = values.split_vector(cell)
        if not components:
            return [0.0] * self.size
        if len(components) != self.size:
            raise ValueError(f"has {len(components)} numbers, and the model expects {self.size}")
        try:
            vector = list(map(float, components))
        except (ValueError, TypeError, OverflowError):
            vector = list(map(values.parse_number, components))
        if not math.hypot(*vector) < float(np.finfo(np.float32).max):
            raise ValueError(
                "has a missing, NaN or infinite component, expected finite float32 numbers"
            )
        return vector
