"""The encoder of categorical columns."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from . import values
from .base import UnusedColumnError
from .terms import TermEncoder

_MISSING_MARKERS = values.MISSING_MARKERS - {"none", "-", "?", "."}  # these may be categories


class CategoryEncoder(TermEncoder):
    """One-hot encodes a cell. Missing is the category "", and an unknown category is all zeros."""

    kind = "category"
    max_term_count = 5000

    def tokenize(self, cell: Any) -> Iterable[str]:
        term = values.to_term(cell)
        return ("" if term in _MISSING_MARKERS else term,)

    def fit_vocabulary(self, token_sets: list[set[str]], min_cell_count: int) -> Self:
        if all(tokens == token_sets[0] for tokens in token_sets):
            raise UnusedColumnError("constant")
        return super().fit_vocabulary(token_sets, min_cell_count)

    def build_parser(self, feature_offset: int = 0) -> Callable[[Any], Sequence[int]]:
        return self.build_value_lookup(feature_offset)
