"""Convert a cell to text, a term or a boolean. Defines the parsers' shared markers and errors."""

import math
import re
from typing import Any

import numpy as np

from ... import limits
from .characters import fold_case

MAX_VALUE_LENGTH = 100  # characters of a number or a date; bounds the time of regex matching
MAX_EXACT_INTEGER = 2**53  # float64 represents every integer up to this magnitude
NAN = math.nan
# Stripped, lower-cased cells that always denote a missing value: MySQL's \N, Snowflake's \\N, and
# a spreadsheet's #N/A in several locales are among them.
NULL_MARKERS = frozenset(
    {"", "nan", "null", "<na>", "nat", "\\n", "\\\\n", "#n/a", "#nv", "#n/d", "#n/b"}
)
# With those that may also be a class. "." is the missing number of SAS and Stata.
MISSING_MARKERS = NULL_MARKERS | {"na", "n/a", "none", "-", "?", "."}
MAX_MARKER_LENGTH = max(map(len, MISSING_MARKERS))
ID_SEPARATOR = "\x1f"  # ASCII's unit separator, between the cells of an id of several columns
_NUMPY_TIME_TYPES = ("datetime64", "timedelta64")
# From "wahr" and "falsch" on: what spreadsheets write for TRUE and FALSE in other locales.
_TRUE_TERMS = "true yes y t 1 wahr vrai verdadero verdadeiro vero waar sant prawda истина"
_FALSE_TERMS = "false no n f 0 falsch faux falso onwaar falskt fałsz ложь"
_BOOLEAN_BY_TERM = dict.fromkeys(_TRUE_TERMS.split(), 1.0)
_BOOLEAN_BY_TERM |= dict.fromkeys(_FALSE_TERMS.split(), 0.0)
_INTEGER_WITH_ZERO_DECIMAL = re.compile(r"(-?\d+)[.,]0")
# 50,000 or 50'000.00, or with a no-break space, as a spreadsheet displays it. Valid for both `re`
# and Arrow's RE2. Points and plain spaces are not accepted: 10.100.100.100 and 912 345 are text.
GROUPED_INTEGER_PATTERN = "-?[1-9][0-9]{0,2}(?:[,\u00a0\u202f'\u2019][0-9]{3})+(?:[.,]00?)?"
_GROUPED_INTEGER = re.compile(GROUPED_INTEGER_PATTERN)
_GROUP_FORMATTING = re.compile(r"[.,]00?$|[^-0-9]")
_FLOAT_FORMATTED_ID = re.compile(
    r"(-?(?:0|[1-9][0-9]{0,14}))[.,]0+|-?[0-9](\.[0-9]{1,20})?e\+[0-9]{2}"
)


class AmbiguousValueError(ValueError):
    """The cell has two interpretations, and the column's value format does not select one."""


class AmbiguousNumberError(AmbiguousValueError):
    """A separator may be a decimal mark or a thousands separator, as in 1,234."""


class AmbiguousDateError(AmbiguousValueError):
    """The day or the month may come first, as in 01/02/2024."""


class FormatMismatchError(ValueError):
    """The cell's decimal mark or date order contradicts the column's value format."""


def is_period(value: Any) -> bool:
    """Return whether `value` is a pandas `Period`: text in CSV, and its `ordinal` in Arrow."""
    return type(value).__name__ == "Period"


def to_text(value: Any) -> str:
    """Return a cell as stripped text, or "" for None, NaN, NA and NaT.

    3, 3.0 and "3" all give "3", because a missing value converts a frame's integers to floats.

    Raises:
        ValueError: The text is longer than `limits.MAX_TEXT_LENGTH`.
    """
    if type(value) is not str:
        if value is None:
            return ""
        if isinstance(value, bool | np.bool_):
            return "true" if value else "false"
        if isinstance(value, float | np.floating):
            return "" if value != value else str(int(value) if value.is_integer() else value)
        type_name = type(value).__name__  # identifies pandas types without importing pandas
        if type_name in ("NAType", "NaTType") or (
            type_name in _NUMPY_TIME_TYPES and np.isnat(value)
        ):
            return ""
        value = "0" if type_name == "Decimal" and not value else str(value)  # not 0E-10
    if len(value) > limits.MAX_TEXT_LENGTH:
        raise ValueError(f"is longer than the limit of {limits.MAX_TEXT_LENGTH:,} characters")
    return value.strip()


def remove_digit_grouping(text: str) -> str:
    """Return "50000" for an integer with thousands separators such as "50,000", and else `text`."""
    return _GROUP_FORMATTING.sub("", text) if _GROUPED_INTEGER.fullmatch(text) else text


def normalize_id(text: str) -> str:
    """Return "2700" for an integer such as "2700.0", "2.7e+03" or "2,700", and else `text`."""
    if text.isalnum():  # fast path
        return text
    text = remove_digit_grouping(text)
    if match := _FLOAT_FORMATTED_ID.fullmatch(text):
        value = float(match[1] or text)
        if value.is_integer() and abs(value) < MAX_EXACT_INTEGER:
            return str(int(value))
    return text


def to_term(value: Any) -> str:
    """Return a cell as a vocabulary term: NFKC-normalized, case-folded text, with "3.0" as "3"."""
    text = to_text(value)
    if text[-1:] == "0" and (match := _INTEGER_WITH_ZERO_DECIMAL.fullmatch(text)):
        return match[1]
    return text.lower() if text.isascii() else fold_case(text)


def parse_boolean(value: Any) -> float:
    """Return 1.0 for true, 0.0 for false and NaN if missing. Raises `ValueError` otherwise."""
    if type(value) is bool:
        return float(value)
    term = to_term(value)
    if term in _BOOLEAN_BY_TERM:
        return _BOOLEAN_BY_TERM[term]
    if term in MISSING_MARKERS:
        return NAN
    raise ValueError("is neither true nor false")
