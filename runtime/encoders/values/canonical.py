"""Match a value to a vocabulary term after a data frame library or file format changed its type.

pandas reads 02134 as 2134, a spreadsheet saves it as 2,134, a data frame converts a date to a
timestamp, and each library formats durations differently. Categories and link ids fall back on this
when no term matches exactly.
"""

import math
import re
from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np

from .cells import (
    GROUPED_INTEGER_PATTERN,
    MAX_EXACT_INTEGER,
    MAX_VALUE_LENGTH,
    MISSING_MARKERS,
    is_period,
    remove_digit_grouping,
    to_text,
)
from .dates import parse_date
from .durations import parse_duration

_MAX_FLOAT_LENGTH = 24  # characters of a float64's repr
_UUID_BYTE_COUNT = 16
_TYPED_PATTERN = re.compile(
    rf"(?P<integer>[0-9]+|{GROUPED_INTEGER_PATTERN})"
    r"|(?P<float>[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?)"
    r"|(?P<interval>[(\[][^,]+, [^,]+[)\]]|\{'left': [^,]+, 'right': [^,]+\})"
    r"|(?P<boolean>true|false)"
    r"|(?P<date>[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[ t][0-9:.+z-]+)?)"
    r"|(?P<duration>-?p-?[0-9t][0-9.dthms]*[dhms]|-?[0-9]+(?::[0-9:.]+| [a-z]+,?(?: [0-9:.+-]+)?))",
    re.IGNORECASE,
)


def _normalize_float(term: str) -> str:
    """Return the shortest text of the number `term`, in float32 if that holds it exactly."""
    number = float(term)
    if len(term) > _MAX_FLOAT_LENGTH or math.isinf(number):
        return term
    if abs(number) < MAX_EXACT_INTEGER and float(as_float32 := np.float32(number)) == number:
        return to_text(as_float32)  # 0.10000000149011612 is the float32 that prints as 0.1
    return to_text(number)


def to_canonical_form(term: str) -> str:
    """Return a string that is equal for all representations of the value that `term` denotes."""
    if term in MISSING_MARKERS:
        return ""
    type_match = _TYPED_PATTERN.fullmatch(term) if len(term) <= MAX_VALUE_LENGTH else None
    try:
        match type_match and type_match.lastgroup:
            case "integer":
                return remove_digit_grouping(term).lstrip("0") or "0"
            case "float":
                return _normalize_float(term)
            case "interval":  # Arrow's is a struct, and a missing value makes the bounds floats
                return "interval " + re.sub(r"'(left|right)': |\.0\b", "", term[1:-1])
            case "boolean":
                return term.lower()
            case "date":
                return f"day {parse_date(term.upper())!r}"
            case "duration":
                return f"{parse_duration(term):.6f} seconds"
    except ValueError:
        pass
    return term


def _get_alternative_text(value: Any) -> str:
    """Return the ordinal of a `Period` or the UUID of 16 bytes as text, and otherwise ""."""
    if isinstance(value, bytes) and len(value) == _UUID_BYTE_COUNT:  # Polars has no UUID type
        from uuid import UUID  # imported lazily, to reduce startup time

        return str(UUID(bytes=value))
    return str(value.ordinal) if is_period(value) else ""


def is_inexact_integer(value: Any) -> bool:
    """Return whether `value` is a float too large to distinguish consecutive integers."""
    return isinstance(value, float) and abs(value) >= MAX_EXACT_INTEGER


class EquivalentTermIndex:
    """Looks up a value by canonical form in `terms`, a set of strings or a dict keyed by them."""

    def __init__(self, terms: Collection[str]) -> None:
        self._terms = terms

    def index_added_terms(self, added_terms: Collection[str]) -> None:
        """Update the lookup tables that have been built, after `added_terms` joined `terms`."""
        added = EquivalentTermIndex(added_terms)
        if "_terms_by_canonical_form" in vars(self):
            for form, terms in added._terms_by_canonical_form.items():
                self._terms_by_canonical_form.setdefault(form, []).extend(terms)
        if "_rounded_terms" in vars(self):
            self._rounded_terms.update(added._rounded_terms)

    @cached_property
    def _terms_by_canonical_form(self) -> dict[str, list[str]]:
        """The terms that differ from their canonical form, grouped by that form."""
        terms_by_form: dict[str, list[str]] = {}
        for term in self._terms:
            is_canonical = term.isdigit() and term[0] != "0"  # fast path
            if not is_canonical and (canonical_form := to_canonical_form(term)) != term:
                terms_by_form.setdefault(canonical_form, []).append(term)
        return terms_by_form

    @cached_property
    def _rounded_terms(self) -> dict[float, str]:
        """The integers that a float does not hold exactly, by the float that they round to."""
        integers = (
            term
            for term in self._terms
            if 15 < len(term) < 40 and term.removeprefix("-").isdecimal()
        )
        return {float(term): term for term in integers if float(term) != int(term)}

    def check_not_rounded(self, value: Any) -> None:
        """Raise `ValueError` if `value` is a float that may be an indexed integer, rounded."""
        if is_inexact_integer(value) and (term := self._rounded_terms.get(value)):
            raise ValueError(
                f"is a float, which may be {term!r} without its last digits: read this column as "
                "text or as nullable integers"
            )

    def find_terms(self, term: str, value: Any) -> list[str]:
        """Return the indexed terms with the canonical form of `term`, the text of raw `value`."""
        if type(value) is not str and term not in self._terms:
            term = _get_alternative_text(value) or term
        if term.isascii() and term.isdigit():  # fast path
            canonical_form = term.lstrip("0") or "0"
        elif term in MISSING_MARKERS or _TYPED_PATTERN.fullmatch(term[:MAX_VALUE_LENGTH]):
            canonical_form = to_canonical_form(term)
        else:
            return [term] * (term in self._terms)  # without building the index
        exact_matches = [canonical_form] * (canonical_form in self._terms)
        return exact_matches + self._terms_by_canonical_form.get(canonical_form, [])
