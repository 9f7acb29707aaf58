"""Parse numbers with a decimal point or comma, currency symbols and thousands separators."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from .cells import (
    MAX_VALUE_LENGTH,
    MISSING_MARKERS,
    NAN,
    AmbiguousNumberError,
    FormatMismatchError,
    is_period,
    to_text,
)

_CURRENCY = (
    r"[A-Z]{0,3}[$¢£¤¥֏؋৳฿៛\u20a0-\u20c0]|(?<![A-Za-z])(?:USD|EUR|GBP|JPY|CNY|INR|CHF|CAD|AUD|BRL"
    r"|MXN|SEK|NOK|DKK|PLN|CZK|RUB|KRW|ZAR|Rs\.?|kr\.?|zł|Kč)(?![A-Za-z])|[円元]"
)
_FORMATTING = re.compile(
    rf"\s*(?:{_CURRENCY})\s*|\s+(?=%)|(?<=\d)[\s'\u2019](?=\d{{3}}(?!\d))"
    r"|[\u200e\u200f]"  # the directional marks of right-to-left locales
)
_MINUS_SIGN = re.compile(r"\u2212|\u2013(?=\d)")  # an en dash by itself is text
_DASHED_PRICE = re.compile(r"(.*\d[.,])(?:--?|[\u2013\u2014])")  # a dash replaces the cents
_CENSORING_SIGN = re.compile(r"^[<>≤≥]=? *| ?\+$")
_NUMBER_WITH_UNIT = re.compile(r"(\W?[\d.,]*\d)\s?((?:°|[^\W\d_])[^\d]{0,11}|[A-Za-z]{1,2}[23])")
_DIGIT_SEPARATOR = re.compile(r"[.,]\d")
_POINT_NUMBER = re.compile(r"[-+]?([1-9]\d{0,2}(,\d{2,3})*,\d{3}|\d*)(\.\d*)?([eE][-+]?\d+)?%?")
_COMMA_NUMBER = re.compile(r"[-+]?([1-9]\d{0,2}(\.\d{3})+|\d*)(,\d*)?([eE][-+]?\d+)?%?")
# For a value format, the separator that could be a decimal mark or a thousands separator.
_AMBIGUOUS_SEPARATORS = {"": ",", "bare-comma": "."}


def _strip_formatting(text: str) -> str:
    """Remove currency symbols, censoring signs, and spaces or apostrophes that group digits."""
    text = _MINUS_SIGN.sub("-", _FORMATTING.sub("", unicodedata.normalize("NFKC", text)))
    return _CENSORING_SIGN.sub("", text) if is_censored_number(text) else text


def is_censored_number(text: str) -> bool:
    """Return whether `text` is like "<0.5" or "90+", which `parse_number` reads as the bound."""
    return text.startswith(("<", ">", "≤", "≥")) or text.endswith("+")


def split_unit(text: str) -> tuple[str, str]:
    """Split "12.5 Kg" into "12.5" and "kg". The unit is "" if `text` does not end in one."""
    match = _NUMBER_WITH_UNIT.fullmatch(text.strip()) if len(text) <= MAX_VALUE_LENGTH else None
    return (match[1], match[2].lower()) if match else (text, "")


def parse_number(value: Any, value_format: str = "", is_dash_missing: bool = False) -> float:
    """Return `value` as a float, or NaN if it is missing.

    Args:
        value: A number, or text such as "1.5", "$1,234.50", "12%", or the negative "(3)" or "3-".
        value_format: The decimal mark, which disambiguates 1,234 and 1.234: "point", "comma", or
            "" if unknown. "bare-comma" is a decimal comma where the meaning of a point is unknown.
        is_dash_missing: Whether "$ -", the accounting format's zero, is read as missing instead,
            and the price "12,-" as negative, as in the model formats 1 and 2.

    Raises:
        AmbiguousNumberError: `value` has two interpretations under `value_format`.
        FormatMismatchError: The decimal mark contradicts `value_format`.
        ValueError: `value` is not a number.
    """
    if "comma" not in value_format or type(value) is not str:
        try:
            return float(value)
        except (ValueError, TypeError, OverflowError):
            if value is None or (type(value) is str and not value):
                return NAN
            if is_period(value):
                return float(value.ordinal)
    elif "." not in value:
        try:
            return float(value.replace(",", "."))
        except ValueError:
            pass
    text = to_text(value)
    if text.lower() in MISSING_MARKERS:
        return NAN
    is_single_character = len(text) == 1
    if len(text) > MAX_VALUE_LENGTH or not (text := _strip_formatting(text)):
        raise ValueError("is not a number")
    if text == "-":  # "$ -", or another Unicode dash by itself
        return NAN if is_dash_missing or is_single_character else 0.0
    if text[0] == "(" and text[-1] == ")":
        text = "-" + text[1:-1]
    elif not is_dash_missing and (price_match := _DASHED_PRICE.fullmatch(text)):
        text = price_match[1]
    elif text[-1] == "-":
        text = "-" + text[:-1]

    point_match = _POINT_NUMBER.fullmatch(text)
    comma_match = _COMMA_NUMBER.fullmatch(text)
    separator = _AMBIGUOUS_SEPARATORS.get(value_format)
    if point_match and comma_match and separator and separator in text:
        raise AmbiguousNumberError(f"has a {separator!r} that may mark decimals or thousands")
    if value_format == "point" and comma_match and not point_match:
        raise FormatMismatchError("has a decimal comma, and its column has decimal points")
    if (
        point_match
        and not comma_match
        and (value_format == "comma" or ("comma" in value_format and "," in text))
    ):
        raise FormatMismatchError("has a decimal point, and its column has decimal commas")

    if comma_match and ("comma" in value_format or not point_match):
        text = text.replace(".", "").replace(",", ".")
    elif point_match:
        text = text.replace(",", "")
    try:
        return float(text[:-1] + "e-2" if text[-1] == "%" else text)
    except ValueError:
        raise ValueError("is not a number") from None


def is_number(text: str) -> bool:
    """Return whether `text` is a number in some value format, or a missing value."""
    try:
        parse_number(text)
    except ValueError as error:
        return isinstance(error, AmbiguousNumberError)
    return True


def has_digit_separator(cell: Any) -> bool:
    """Return whether `cell` is text with a comma or a point before a digit."""
    return type(cell) is str and bool(_DIGIT_SEPARATOR.search(cell))


def detect_decimal_mark(cells: Iterable[Any]) -> str:
    """Return "point" or "comma", as the first unambiguous cell implies, or "" if there is none."""
    for cell in cells:
        if type(cell) is str and ("," in cell or "." in cell):
            text = _strip_formatting(cell.strip()[:MAX_VALUE_LENGTH])
            unsigned_text = text.strip("()-\u2013\u2014")
            fits_point = bool(_POINT_NUMBER.fullmatch(unsigned_text))
            if fits_point != bool(_COMMA_NUMBER.fullmatch(unsigned_text)):
                return "point" if fits_point else "comma"
    return ""


def detect_number_format(cells: Sequence[Any]) -> str:
    """Return the `value_format` for `parse_number` that the first unambiguous cell implies.

    The result is "" if every cell is ambiguous, or if decimal points without any comma need none.
    """
    texts = [cell for cell in cells if type(cell) is str]
    decimal_mark = detect_decimal_mark(texts)
    if decimal_mark == "comma":
        return "comma" if any("." in text for text in texts) else "bare-comma"
    return decimal_mark if any("," in text for text in texts) else ""
