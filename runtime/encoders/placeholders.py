"""Detect words that denote a missing value in a column of numbers or dates, such as "unknown"."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from .values import is_number

MAX_LENGTH = 30  # characters of a placeholder
_MAX_DISTINCT_COUNT = 5  # placeholders in a column; more distinct words are content


def find_placeholders(cells: Iterable[Any]) -> list[str]:
    """Return the stripped, lower-cased `cells` that have no digit and occur twice or more.

    A spreadsheet's #DIV/0! counts despite its digit. A word that occurs once is more likely a data
    error, and is left for the parser to report. The result is sorted, excludes what `is_number`
    accepts, and is empty if there are more than `_MAX_DISTINCT_COUNT` such words.
    """
    word_counts = Counter(
        cell.strip().lower() for cell in cells if type(cell) is str and len(cell) <= MAX_LENGTH
    )
    words = sorted(
        word
        for word, count in word_counts.items()
        if count > 1 and not any(map(str.isdigit, word.removesuffix("/0!"))) and not is_number(word)
    )
    return words if len(words) <= _MAX_DISTINCT_COUNT else []
