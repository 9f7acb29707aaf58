"""Parse dates and timestamps to days since 1970-01-01 UTC."""

import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, date, datetime, timedelta
from typing import Any

from .cells import (
    MAX_VALUE_LENGTH,
    MISSING_MARKERS,
    NAN,
    AmbiguousDateError,
    AmbiguousValueError,
    FormatMismatchError,
    normalize_id,
    to_text,
)

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NAIVE_EPOCH = _EPOCH.replace(tzinfo=None)
_EPOCH_ORDINAL = _EPOCH.toordinal()
_DAY = timedelta(days=1)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
# In hours. CST is North America's, as in mail headers. IST is omitted because it is ambiguous.
_UTC_OFFSETS = (
    {"z": 0, "utc": 0, "gmt": 0, "wet": 0, "west": 1, "bst": 1, "cet": 1, "cest": 2}
    | {"eet": 2, "eest": 3, "msk": 3, "sgt": 8, "hkt": 8, "jst": 9, "aest": 10, "aedt": 11}
    | {"edt": -4, "est": -5, "cdt": -5, "cst": -6, "mdt": -6, "mst": -7, "pdt": -7, "pst": -8}
)
# An optional weekday, three date fields, and an optional time with am/pm, zone and UTC offset.
# The lookarounds match 2024年3月25日, and the 25mar2024 of SAS and Stata.
_DATE = re.compile(
    r"(?:[a-z]{3,9},? +)??(\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?"
    r"([-/., ]+|(?<=\d{4})年|(?<=\d)(?=[a-z]{3}\d))"
    r"(\d{1,2}|[a-z]{3,9})(?:st|nd|rd|th)?(?:[-/., 月]+|(?<=\d[a-z]{3}))(\d{1,4})[.日]?"
    r"(?:[ t,:]+(\d{1,2})(?:[:.](\d\d)(?:[:.](\d\d(?:\.\d+)?))?|(?=\s*[ap]\.?\s?m))"
    r"\s*(?:([ap])\.?\s?m\.?)?"
    rf"\s*({'|'.join(_UTC_OFFSETS)})?(?:([-+]\d\d):?(\d\d))?)?"
)
_VERSION_DEPENDENT_ISO = re.compile(
    r"(\d{4}-?[W\d]\d\d?-?\d\d?)\D(\d\d)(?::?(\d\d)(?::?(\d\d))?)?(?:[.,:](\d*))? ?(Z|[-+][\d:]+)?"
)
_UNIX_TIME = re.compile(r"[1-9][0-9]{8,18}(\.[0-9]+)?")
# The years 1979 to 2128: a range narrow enough that a Unix time's magnitude determines its unit.
_MIN_UNIX_SECONDS = 3e8
_MAX_UNIX_SECONDS = 5e9
AMBIGUOUS_DATE_FORMAT = "ambiguous"  # of a column in which the day or the year may come first
_MIN_MONTH_LENGTH = 28  # days
_MIN_DAY_RANGE = 20  # maximum minus minimum of a field whose values spread over a month


def _parse_unix_time(text: str) -> float:
    """Return the days since 1970 of a Unix time in seconds, milli-, micro- or nanoseconds."""
    for ticks_per_second in (1, 1e3, 1e6, 1e9):
        if _MIN_UNIX_SECONDS < (seconds := float(text) / ticks_per_second) < _MAX_UNIX_SECONDS:
            return seconds / _DAY.total_seconds()
    raise ValueError("is not a date")


def _is_day_first(first: int, second: int, separator: str, value_format: str) -> bool:
    """Return whether `first` is the day, of a date's two leading numeric fields."""
    if first > 12 or second > 12 or first == second:
        is_day_first = first > 12
        is_decisive = first != second and min(first, second) <= 12
        if is_decisive and value_format == ("mdy" if is_day_first else "dmy"):
            expected_field = "month" if is_day_first else "day"
            raise FormatMismatchError(
                f"does not have the {expected_field} first, as its column does"
            )
        return is_day_first
    if value_format in ("dmy", "mdy") or separator == ".":
        return value_format != "mdy"
    raise AmbiguousDateError("may have the day or the month first")


def _parse_non_iso_timestamp(text: str, value_format: str) -> datetime:
    """Parse lower-cased `text` by `_DATE`, or as a mail header's date. A naive result is UTC."""
    match = _DATE.fullmatch(text)
    if not match:
        if not (text[:3].isalpha() and ":" in text):
            raise ValueError
        from email.utils import parsedate_to_datetime

        return parsedate_to_datetime(text)
    first, separator, second, year, hour, minute, seconds, meridiem, zone, *offset = match.groups()
    is_short_date = len(year) <= 2 and (first + second).isdigit()
    if (first.isdigit() and len(first) == 4) or (is_short_date and value_format == "ymd"):
        day = year
        month = second
        year = first
    elif first.isalpha() or second.isalpha():
        month, day = (first, second) if first.isalpha() else (second, first)
    else:
        is_day_first = _is_day_first(int(first), int(second), separator, value_format)
        may_be_year_first = int(second) <= 12 and 1 <= int(year) <= 31
        is_undetermined = not value_format and separator != "."  # 24.03.05 defaults to "dmy"
        is_undetermined |= value_format == AMBIGUOUS_DATE_FORMAT
        if is_day_first and may_be_year_first and is_undetermined:
            raise AmbiguousDateError("may have the day or the year first")
        day, month = (first, second) if is_day_first else (second, first)
    if len(year) not in (2, 4):
        raise ValueError
    century = 0 if len(year) == 4 else 1900 if int(year) > 68 else 2000
    hour_of_day = int(hour or 0) % 12 + 12 * (meridiem == "p") if meridiem else int(hour or 0)
    month_number = int(month) if month.isdigit() else _MONTHS.index(month[:3]) + 1
    timestamp = datetime(century + int(year), month_number, int(day), hour_of_day, int(minute or 0))
    offset_hours, offset_minutes = offset
    if offset_hours:
        sign = offset_hours[0]
        timestamp -= timedelta(hours=int(offset_hours), minutes=int(sign + offset_minutes))
    return timestamp + timedelta(hours=-_UTC_OFFSETS.get(zone, 0), seconds=float(seconds or 0))


def _parse_iso_timestamp(text: str) -> datetime:
    """`datetime.fromisoformat`, plus the forms that only some Python versions accept."""
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        if not (match := _VERSION_DEPENDENT_ISO.fullmatch(text)):
            raise
    # Python 3.14 added hour 24, and dropped a fraction after hours or minutes, read as seconds.
    day, hour, minute, second, fraction, offset = match.groups("")
    is_next_day = hour == "24" and not (minute + second + fraction).strip("0")
    clock = f"{'00' if is_next_day else hour}:{minute:0>2}:{second:0>2}.{fraction:0>1}"
    try:
        return datetime.fromisoformat(f"{day}T{clock}{offset}") + is_next_day * _DAY
    except OverflowError:
        raise ValueError("is not a date") from None


def parse_date(value: Any, value_format: str = "") -> float:
    """Return `value` in days since 1970-01-01 UTC, or NaN if it is missing.

    Args:
        value: A date or timestamp, typed or as text, or a Unix time. The default time zone is UTC.
        value_format: "dmy", "mdy" or "ymd", the order of the fields in a date such as 01/02/03.

    Raises:
        AmbiguousDateError: Several orders are possible, and `value_format` is "".
        FormatMismatchError: The order contradicts `value_format`.
        ValueError: `value` is not a date.
    """
    if type(value) is date:
        return float(value.toordinal() - _EPOCH_ORDINAL)
    if type(value) is datetime:
        return (value - (_NAIVE_EPOCH if value.utcoffset() is None else _EPOCH)) / _DAY
    text = value.isoformat() if isinstance(value, date) else to_text(value)
    if len(text) > MAX_VALUE_LENGTH:
        raise ValueError("is not a date")
    if text[4:5] != "-":
        if _UNIX_TIME.fullmatch(text):
            return _parse_unix_time(text)
        text = normalize_id(text)
    try:
        timestamp = _parse_iso_timestamp(text)
    except ValueError:
        text = text.lower()
        if text in MISSING_MARKERS or text.startswith("0000-00-00"):  # MySQL's missing date
            return NAN
        try:
            timestamp = _parse_non_iso_timestamp(text, value_format)
        except (AmbiguousValueError, FormatMismatchError):
            raise
        except (ValueError, OverflowError):
            raise ValueError("is not a date") from None
    return (timestamp - (_NAIVE_EPOCH if timestamp.tzinfo is None else _EPOCH)) / _DAY


def _iter_numeric_fields(cells: Iterable[Any]) -> Iterator[tuple[int, int, int]]:
    """Yield the three fields of each distinct date that starts with two short numbers."""
    for text in dict.fromkeys(cell for cell in cells if type(cell) is str):
        match = _DATE.fullmatch(text.strip()[:MAX_VALUE_LENGTH].lower())
        if match and len(match[1]) <= 2 and match[3].isdigit():
            yield int(match[1]), int(match[3]), int(match[4])


def _is_month_boundary(first: int, second: int) -> bool:
    """Return whether a date's leading fields may denote the start or the end of a month."""
    if first <= 12:
        return 1 in (first, second)
    return first >= (_MIN_MONTH_LENGTH if second == 2 else 30)


def detect_date_format(cells: Sequence[Any]) -> str:
    """Return the order of the fields in `cells`: "dmy", "mdy", "ymd", or "" without evidence.

    The first cell with a leading field above 12 decides between "dmy" and "mdy", unless every cell
    is valid as "ymd", and the last field is distributed like a day. If it may equally be a year,
    the result is `AMBIGUOUS_DATE_FORMAT`.
    """
    first_values = set()
    last_values = set()
    is_monthly = True  # if the last field is the year
    for first, second, last in _iter_numeric_fields(cells):
        if second > 12 or not 1 <= last <= 31:
            break
        first_values.add(first)
        last_values.add(last)
        is_monthly = is_monthly and _is_month_boundary(first, second)
    else:
        if not first_values:
            return ""
        if len(first_values.difference(range(1, 32))) > 1:  # one may be a typo
            return "ymd"
        if len(last_values) >= max(_MIN_MONTH_LENGTH, len(first_values) + 1):
            return AMBIGUOUS_DATE_FORMAT if is_monthly else "ymd"
        # 23/03/01, 24/04/01 and so on are unlikely to be a few days of each month of 2001.
        is_narrow = max(first_values) - min(first_values) < _MIN_DAY_RANGE
        if is_narrow and not is_monthly and last_values & {1, 31}:
            return AMBIGUOUS_DATE_FORMAT
    for first, second, _ in _iter_numeric_fields(cells):
        if 12 < max(first, second) <= 31:
            return "dmy" if first > 12 else "mdy"
    return ""
