"""The encoder of columns whose cell is a list of categories, such as tags."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from . import values
from .parse_cache import ParseCache
from .terms import TermEncoder

_ALL_SEPARATORS = "|;,"
_MIN_SEPARATOR_FRACTION = 0.05  # a character in more of the text cells is the only separator


@dataclass(frozen=True)
class TokensEncoder(TermEncoder):
    """Multi-hot encodes the items of a list, which is typed or written as text.

    Attributes:
        separator: Candidate separators. A text cell is split on the first one that it contains.
    """

    kind = "tokens"
    feature_type = "words"
    max_term_count = 50_000

    separator: str = field(default=_ALL_SEPARATORS, metadata={"stored_key": "separator"})

    @classmethod
    def create_unfitted(cls, name: str, cells: list[Any], value_format: str) -> Self:
        # The separator is fixed per column: among cells like "Smith, J.; Li, K.", a cell with one
        # name must not be split on its comma.
        texts = [cell for cell in cells if type(cell) is str]
        frequent_separators = (
            separator
            for separator in "|;"
            if sum(separator in text for text in texts) > _MIN_SEPARATOR_FRACTION * len(texts)
        )
        return cls(
            name,
            separator=next(frequent_separators, _ALL_SEPARATORS),
            missing_values=sorted(values.MISSING_MARKERS),
        )

    def is_valid(self) -> bool:
        return super().is_valid() and self.separator in ("|", ";", _ALL_SEPARATORS)

    def tokenize(self, cell: Any) -> Iterable[str]:
        return filter(None, map(values.to_term, values.split_list(cell, self.separator)))

    def split_column(self, column: Any) -> Any:
        from .columnar.splitting import split_tokens

        return split_tokens(column, self.missing_values, self.separator)

    def build_item_parser(self, feature_offset: int) -> Callable[[Any], Sequence[int]]:
        """Return a function from one list item to its feature indices."""
        look_up_value = self.build_value_lookup(feature_offset)
        if self.separator == _ALL_SEPARATORS:
            return look_up_value

        def parse_item(item: Any) -> Sequence[int]:
            # An unknown item may itself be a list, with a separator that training did not use.
            return look_up_value(item) or [
                index for token in values.split_list(item) for index in look_up_value(token)
            ]

        return ParseCache(parse_item).parse

    def build_parser(self, feature_offset: int = 0) -> Callable[[Any], Collection[int]]:
        parse_item = self.build_item_parser(feature_offset)
        separator = self.separator
        return self.apply_missing_values(
            lambda cell: set().union(*map(parse_item, values.split_list(cell, separator)))
        )
