"""Split text in any script into words, and words into character n-grams."""

import re
from functools import cache
from typing import Any

from .cells import to_term
from .characters import find_words

_CACHED_LENGTH_LIMIT = 100  # characters; n-gram slices are cached only for shorter words
_ASCII_WORD = re.compile(r"\w+", re.ASCII)


def split_words(value: Any) -> list[str]:
    """Return the words and emoji of a cell, normalized by `to_term`."""
    text = to_term(value)
    return _ASCII_WORD.findall(text) if text.isascii() else find_words(text)


def extract_ngrams(word: str, subwords: bool) -> list[str]:
    """Return the character n-grams of `word` that count as terms.

    Scripts from Thai (U+0E00) upward often have no spaces, so their words always yield 1-grams and
    2-grams. Other words yield n-grams only if `subwords` is set: the 3-grams and 4-grams of
    "<word>", with boundary symbols as in fastText (Bojanowski et al. 2017).
    """
    is_unspaced_script = not word.isascii() and max(word) >= "\u0e00"
    if not (is_unspaced_script or subwords):
        return []
    text, min_size = (word, 1) if is_unspaced_script else (f"<{word}>", 3)
    is_cached = len(text) < _CACHED_LENGTH_LIMIT
    get_slices = _get_ngram_slices if is_cached else _get_ngram_slices.__wrapped__
    return [text[span] for span in get_slices(len(text), min_size)]


@cache
def _get_ngram_slices(text_length: int, min_size: int) -> list[slice]:
    """Return the slices of every n-gram of `min_size` or `min_size + 1` characters."""
    return [
        slice(start, start + size)
        for size in (min_size, min_size + 1)
        for start in range(text_length - size + 1)
    ]
