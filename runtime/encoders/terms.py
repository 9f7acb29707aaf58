"""The base class for columns whose cell is a set of vocabulary terms, with sparse 0/1 features."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, ClassVar, Self

from . import values
from .base import Encoder, FeatureType, UnusedColumnError, reset_inherited_fast_path
from .cells import parse_cells
from .parse_cache import ParseCache

_MAX_TOKEN_LENGTH = 1000  # characters; longer tokens are excluded, to bound the file size


@dataclass(frozen=True)
class TermEncoder(Encoder):
    """Multi-hot encodes a cell: it splits into tokens, and each token yields one or more terms.

    The parser returns the distinct feature indices of the cell's terms that are in the vocabulary.

    Attributes:
        max_term_count: The maximum size of the vocabulary.
        terms: The sorted vocabulary, with one feature for each term.
    """

    feature_type: ClassVar[FeatureType] = "category"
    max_term_count: ClassVar[int]

    terms: list[str] = field(default_factory=list, metadata={"stored_key": "terms"})

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        reset_inherited_fast_path(cls, TermEncoder.split_column)

    @abstractmethod
    def tokenize(self, cell: Any) -> Iterable[str]:
        """Return the normalized tokens of `cell`: its category, list items or words."""

    def expand_token(self, token: str) -> list[str]:
        """Return the terms that `token` yields."""
        return [token]

    def split_column(self, column: Any) -> Any:
        """Return each cell's items as an Arrow list array, or None to parse each distinct cell.

        It replaces `parse_column`, and has its `column` and its rule for subclasses. An override
        also defines `build_item_parser`, which then parses each distinct item. It returns None if
        the cell parser might split a cell differently.
        """
        return None

    @classmethod
    def create_unfitted(cls, name: str, cells: list[Any], value_format: str) -> Self:
        """Return an encoder that can tokenize `cells`, with an empty vocabulary."""
        return cls(name)

    @classmethod
    def fit(
        cls, name: str, cells: list[Any], value_format: str = "", min_cell_count: int = 1
    ) -> Self:
        """As `Encoder.fit`. A term must occur in at least `min_cell_count` of `cells`."""
        encoder = cls.create_unfitted(name, cells, value_format)
        return encoder.fit_vocabulary(encoder.tokenize_cells(cells), min_cell_count)

    @property
    def feature_count(self) -> int:
        return len(self.terms)

    def is_valid(self) -> bool:
        return all(isinstance(term, str) for term in self.terms)

    def tokenize_cells(self, cells: list[Any]) -> list[set[str]]:
        """Return each cell's distinct tokens. Raises `RowError` for an invalid cell."""
        parser = self.apply_missing_values(lambda cell: set(self.tokenize(cell)))
        return parse_cells(self.name, cells, parser)

    def fit_vocabulary(self, token_sets: list[set[str]], min_cell_count: int) -> Self:
        """Return a copy whose vocabulary is the `max_term_count` most frequent terms.

        Args:
            token_sets: Each cell's distinct tokens.
            min_cell_count: The number of cells in which a term must occur.

        Raises:
            UnusedColumnError: No term occurs that often.
        """
        token_counts = Counter(chain.from_iterable(token_sets))
        term_counts: Counter[str] = Counter()
        singleton_tokens = set()
        for token, count in token_counts.items():
            if len(token) > _MAX_TOKEN_LENGTH:
                continue
            if count == 1:
                singleton_tokens.add(token)
            else:
                term_counts.update(dict.fromkeys(self.expand_token(token), count))
        for tokens in token_sets:  # a term that two singletons of one cell share counts once
            if singletons := tokens & singleton_tokens:
                term_counts.update(set(chain.from_iterable(map(self.expand_token, singletons))))
        ranking = sorted(
            (-count, term) for term, count in term_counts.items() if count >= min_cell_count
        )
        if not ranking:
            raise UnusedColumnError("no value occurs twice")
        return replace(self, terms=sorted(term for _, term in ranking[: self.max_term_count]))

    def build_term_index(self, feature_offset: int) -> dict[str, int]:
        """Return each term's feature index, counting from `feature_offset`."""
        return {term: index for index, term in enumerate(self.terms, feature_offset)}

    def build_value_lookup(self, feature_offset: int) -> Callable[[Any], tuple[int, ...]]:
        """Return a cached function from a raw single-term value to `(feature_index,)` or `()`.

        A value without an exact match falls back to `values.EquivalentTermIndex`. The function
        raises `ValueError` if a value that is not a string could denote two terms, or is a float
        that has lost the last digits of a term.
        """
        index_by_term = self.build_term_index(feature_offset)
        equivalent_terms = values.EquivalentTermIndex(index_by_term)

        def look_up_value(value: Any) -> tuple[int, ...]:
            term = values.to_term(value)
            is_text = type(value) is str
            if not is_text:
                equivalent_terms.check_not_rounded(value)
            if term in index_by_term and (is_text or not self._has_zero_padded_terms):
                return (index_by_term[term],)
            matches = equivalent_terms.find_terms(term, value)
            if len(matches) > 1 and term and not is_text:
                raise ValueError(
                    f"may be {matches[0]!r} or {matches[1]!r}: read this column as text"
                )
            matches = [""] if "" in matches else matches
            return (index_by_term[matches[0]],) if len(matches) == 1 else ()

        return ParseCache(look_up_value).parse

    @cached_property
    def _has_zero_padded_terms(self) -> bool:
        return any(term[:1] == "0" and term[1:].isdigit() for term in self.terms)
