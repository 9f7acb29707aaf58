"""Parse durations and times of day to seconds."""

import re
from datetime import timedelta
from typing import Any

from .cells import MAX_VALUE_LENGTH, MISSING_MARKERS, NAN, to_text

_SECONDS_PER_UNIT = {
    "week": 604_800,
    **dict.fromkeys(("day", "d"), 86_400),
    **dict.fromkeys(("hour", "hr", "h"), 3600),
    **dict.fromkeys(("minute", "min", "m"), 60),
    **dict.fromkeys(("second", "sec", "s"), 1),
    **dict.fromkeys(("millisecond", "ms"), 1e-3),
    **dict.fromkeys(("microsecond", "µs", "us"), 1e-6),
    **dict.fromkeys(("nanosecond", "ns"), 1e-9),
}
_DECIMAL = r"\d+(?:\.\d+)?"
_UNITS = "|".join(sorted(_SECONDS_PER_UNIT, key=len, reverse=True))
_QUANTITY = re.compile(rf"([-+]?)({_DECIMAL}) ?({_UNITS})s?,? *")
# h:mm:ss or h:mm, also with am or pm; or m:ss.f as in lap times.
_CLOCK = re.compile(r"([-+]?)(\d+):([0-5]\d)(?::([0-5]\d))?(\.\d+)?(?:\s?([ap])\.?m\.?)?")
_ISO_8601 = re.compile(
    rf"(-?)p(?:(-?{_DECIMAL})d)?(?:t(?:({_DECIMAL})h)?(?:({_DECIMAL})m)?(?:({_DECIMAL})s)?)?"
)


def _parse_clock(text: str) -> float:
    """Return the seconds in `text`, which must match `_CLOCK`."""
    if not (match := _CLOCK.fullmatch(text)):
        raise ValueError("is not a duration with a unit, such as 90 min or 1 days 02:30:00")
    sign, hours, minutes, seconds, fraction, meridiem = match.groups("")
    if fraction and not seconds:
        seconds = minutes
        minutes = hours
        hours = "0"
    hour_count = int(hours) % 12 + 12 * (meridiem == "p") if meridiem else int(hours)
    total = 3600 * hour_count + 60 * int(minutes) + float(f"0{seconds}{fraction}")
    return -total if sign == "-" else total


def _parse_text(text: str) -> float:
    """Return the seconds in an ISO 8601 duration, or in quantities and an optional clock time."""
    if (match := _ISO_8601.fullmatch(text)) and any(match.groups()[1:]):
        amounts = map(float, match.groups("0")[1:])
        unit_seconds = (86_400, 3600, 60, 1)
        total = sum(amount * unit for amount, unit in zip(amounts, unit_seconds, strict=True))
        return -total if match[1] else total
    total = 0.0
    position = 0
    sign = ""
    while match := _QUANTITY.match(text, position):
        sign = match[1] or sign  # in -1h30m, the sign applies to the minutes too
        total += float(sign + match[2]) * _SECONDS_PER_UNIT[match[3]]
        position = match.end()
    return total if position == len(text) else total + _parse_clock(text[position:])


def parse_duration(value: Any) -> float:
    """Return `value` in seconds, or NaN if it is missing.

    Args:
        value: A Python, pandas or NumPy timedelta, a time of day, the text of any of those, or an
            ISO 8601 duration.

    Raises:
        ValueError: `value` is anything else. That includes a bare number, whose unit is unknown.
    """
    if isinstance(value, timedelta):
        return value.total_seconds()
    text = to_text(value).lower()
    if text in MISSING_MARKERS:
        return NAN
    if len(text) > MAX_VALUE_LENGTH:
        raise ValueError("is not a duration")
    return _parse_text(text)
