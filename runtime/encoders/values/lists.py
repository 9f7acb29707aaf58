"""Split a cell that holds a list or a vector, typed or written as text."""

import json
import re
from typing import Any

import numpy as np

from .cells import MISSING_MARKERS, to_text

LIST_PREFIXES = ("WrappedArray(", "ArraySeq(", 'c("')  # as Spark and R write lists
# Only quotes that enclose an entire item count, so that Women's keeps its apostrophe.
_ITEM = re.compile(
    r"""\s*+(?:"((?:[^"\\]|\\.){0,1000}+)"|'((?:[^'\\]|\\.){0,1000}+)')(?=\s*+(?:,|$)|\s++["'])"""
    r"|([^,]++)"
)
_SPACED_NUMBERS = re.compile(r"[-+\d\s.eE]*+")


def _split_bracketed(content: str) -> list[Any]:
    """Return the items of `content`, the text between a list's brackets."""
    if '"' in content:
        try:
            return list(json.loads(f"[{content}]"))
        except (ValueError, RecursionError):
            pass
    elif "'" not in content:
        is_spaced = "," not in content and _SPACED_NUMBERS.fullmatch(content.replace("nan", ""))
        return content.split() if is_spaced else content.split(",")
    return [
        unquoted or re.sub(r"\\(.)", r"\1", double_quoted or single_quoted)
        for double_quoted, single_quoted, unquoted in _ITEM.findall(content)
    ]


def split_list(value: Any, separators: str = "|;,") -> list[Any]:
    """Return the items of a cell, unnormalized. A null or empty cell has none.

    Args:
        value: A collection, an array, or text such as [1, 2], ['a', 'b'], [1 2], {a,"b c"} or a|b.
        separators: Text without brackets is split on the first of these that it contains.
    """
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if isinstance(value, np.ndarray):
        return value.ravel().tolist()
    if type(value).__name__ == "Interval":  # pandas; split like the text of Arrow's struct
        return [f"'left': {value.left}", f"'right': {value.right}"]
    text = to_text(value)
    if text[-1:] in "]})":
        if text.startswith(LIST_PREFIXES):
            text = text[text.index("(") :]
        if text[:1] + text[-1:] in ("[]", "{}", "()"):
            return _split_bracketed(text[1:-1])
    for separator in separators:
        if separator in text:
            return text.split(separator)
    return [text] if text else []


def split_vector(value: Any) -> list[Any]:
    """Return a vector's unparsed components: `split_list`, with whitespace as a separator too."""
    items = split_list(value)
    if len(items) == 1 and type(items[0]) is str:
        return [] if items[0].lower() in MISSING_MARKERS else items[0].split()
    return items
