"""Memoize a cell parser's results for short strings, in bounded memory."""

from collections.abc import Callable
from typing import Any

_KEY_LENGTH_LIMIT = 64  # characters; only shorter strings are cached
_DEFAULT_CAPACITY = 65_536  # cached strings


class ParseCache[T](dict[Any, T]):
    """A dict from cell to `parser(cell)`, filled on lookup and cleared at `capacity` items.

    Only strings are cached: 1, 1.0 and True are equal as dict keys, but may parse differently.
    Indexing is faster than `parse`, but needs a hashable cell.
    """

    def __init__(self, parser: Callable[[Any], T], capacity: int = _DEFAULT_CAPACITY) -> None:
        self._parser = parser
        self._capacity = capacity

    def __missing__(self, cell: Any) -> T:
        value = self._parser(cell)
        if type(cell) is str and len(cell) < _KEY_LENGTH_LIMIT:
            if len(self) >= self._capacity:
                self.clear()
            self[cell] = value
        return value

    def parse(self, cell: Any) -> T:
        """Return `parser(cell)` for a cell of any type, hashable or not."""
        return self[cell] if type(cell) is str else self._parser(cell)
