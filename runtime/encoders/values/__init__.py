"""Parse one raw cell to a value that is the same whether it came from CSV, Parquet or a dict.

A parser returns NaN or "" for a missing cell, and raises `ValueError` for an invalid one. The
message is a predicate, such as "is not a number", which `parse_cells` appends to the cell.
"""

from .canonical import EquivalentTermIndex, is_inexact_integer, to_canonical_form
from .cells import (
    GROUPED_INTEGER_PATTERN,
    ID_SEPARATOR,
    MAX_MARKER_LENGTH,
    MISSING_MARKERS,
    NULL_MARKERS,
    AmbiguousDateError,
    AmbiguousNumberError,
    AmbiguousValueError,
    FormatMismatchError,
    is_period,
    normalize_id,
    parse_boolean,
    remove_digit_grouping,
    to_term,
    to_text,
)
from .dates import AMBIGUOUS_DATE_FORMAT, detect_date_format, parse_date
from .durations import parse_duration
from .lists import LIST_PREFIXES, split_list, split_vector
from .numbers import (
    detect_decimal_mark,
    detect_number_format,
    has_digit_separator,
    is_censored_number,
    is_number,
    parse_number,
    split_unit,
)
from .words import extract_ngrams, split_words

__all__ = [
    "AMBIGUOUS_DATE_FORMAT",
    "GROUPED_INTEGER_PATTERN",
    "ID_SEPARATOR",
    "LIST_PREFIXES",
    "MAX_MARKER_LENGTH",
    "MISSING_MARKERS",
    "NULL_MARKERS",
    "AmbiguousDateError",
    "AmbiguousNumberError",
    "AmbiguousValueError",
    "EquivalentTermIndex",
    "FormatMismatchError",
    "detect_date_format",
    "detect_decimal_mark",
    "detect_number_format",
    "extract_ngrams",
    "has_digit_separator",
    "is_censored_number",
    "is_inexact_integer",
    "is_number",
    "is_period",
    "normalize_id",
    "parse_boolean",
    "parse_date",
    "parse_duration",
    "parse_number",
    "remove_digit_grouping",
    "split_list",
    "split_unit",
    "split_vector",
    "split_words",
    "to_canonical_form",
    "to_term",
    "to_text",
]
