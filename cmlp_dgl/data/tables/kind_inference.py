"""Infer a column's kind, such as "number", "date" or "category", from its name and its cells."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import filterfalse
from typing import Any

import numpy as np

from cmlp_dgl.support.sampling import subsample_evenly
from runtime import limits
from runtime.encoders import values
from runtime.encoders.base import UnusedColumnError
from runtime.encoders.number import detect_unit
from runtime.encoders.placeholders import find_placeholders

_MAX_SAMPLED_CELL_COUNT = 5000
_MIN_MATCH_FRACTION = 0.8  # of the sampled cells, which must fit a kind
# A column with at most this many distinct values can be a category, whatever their format.
_MAX_LEVEL_COUNT = 50
_MIN_IDENTIFIER_CELL_COUNT = 10  # in a smaller sample, unique cells do not indicate an identifier
_MIN_IDENTIFIER_DISTINCT_FRACTION = 0.95
_EPOCH_DAY_RANGE = (7305, 25_567)  # 1990 to 2040, the plausible range of a Unix timestamp
_MAX_LIST_ITEM_LENGTH = 60  # characters
_MAX_DIGIT_GROUP_COUNT = 5  # as in 1,000,000,000,000; a cell with more is a list
_MAX_SHORT_VECTOR_LENGTH = 4  # as of a color, a point or a bounding box
_ID_NAME_PATTERN = re.compile(r"(?i:(^|[\W_])(id|uuid|guid|key|idx)$)|[a-z](Id|ID)$|^(?i:index)$")
_POSTAL_CODE_NAME_PATTERN = re.compile(r"zip|post(al)?[ _]?code", re.IGNORECASE)
_LIST_NAME_PATTERN = re.compile(
    r"(?i:(^|[\W_])(ids|tags|tokens|items|codes|words|list)$)|[a-z](Ids|IDs)$"
)
_TIME_NAME_PATTERN = re.compile(
    r"(?i:time|date|epoch|created|updated|modified|posted|joined|datum|(^|[\W_])(at|ts|on|day)$)"
    r"|[a-z]At$"
)


def is_id_name(name: str) -> bool:
    """Return whether a column's `name` suggests identifiers, as user_id, userId and uuid do."""
    return bool(_ID_NAME_PATTERN.search(name))


def is_missing(cell: Any) -> bool:
    """Return whether `cell` is None, NaN, or text in `values.MISSING_MARKERS`."""
    if isinstance(cell, str):
        return cell.strip().lower() in values.MISSING_MARKERS
    return cell is None or cell != cell


def infer_column_kind(name: str, cells: list[Any], row_count: int) -> str:
    """Return the `kind` of the encoder that suits a column.

    Args:
        name: The column's name.
        cells: The column's cells, or a subset of them in row order.
        row_count: The number of rows in the entire table.

    Raises:
        UnusedColumnError: The column is empty, nested, an identifier or marked as ignored.
    """
    if name.upper().endswith(":IGNORE"):  # Neo4j's header convention
        raise UnusedColumnError("its name ends in :IGNORE")
    sampled_cells = _sample_cells(cells)
    if not sampled_cells:
        marker = next(filter(None, map(values.to_text, cells)), "")
        raise UnusedColumnError(f"only missing values, such as {marker!r}" if marker else "empty")
    # Placeholders such as "unknown" would otherwise hide a column of numbers or dates.
    if placeholders := find_placeholders(sampled_cells):
        value_cells = [cell for cell in sampled_cells if cell.strip().lower() not in placeholders]
        if len(set(value_cells)) > _MAX_LEVEL_COUNT:
            with suppress(UnusedColumnError):
                kind = _infer_sample_kind(name, value_cells, row_count)
                if kind in ("number", "date", "duration"):
                    return kind
    return _infer_sample_kind(name, sampled_cells, row_count)


def _sample_cells(cells: list[Any]) -> list[Any]:
    """Return evenly spaced cells that are not missing; for low-cardinality text, also rare ones."""
    sample = list(filterfalse(is_missing, subsample_evenly(cells, _MAX_SAMPLED_CELL_COUNT)))
    if not sample:
        return list(filterfalse(is_missing, cells))[:_MAX_SAMPLED_CELL_COUNT]
    if type(sample[0]) is str and len(sampled_texts := set(sample)) <= _MAX_LEVEL_COUNT:
        rare_texts = sorted(filterfalse(is_missing, set(cells) - sampled_texts))
        sample += rare_texts[:_MAX_SAMPLED_CELL_COUNT]
    return sample


def _infer_sample_kind(name: str, cells: list[Any], row_count: int) -> str:
    """Return the first kind that fits `cells`, a sample without missing values."""
    if isinstance(cells[0], list):
        return "vector" if _is_vector_column(name, cells) else "tokens"
    if isinstance(cells[0], dict | bytes):
        raise UnusedColumnError("nested or binary values")
    full_texts = (cell.strip() if type(cell) is str else values.to_text(cell) for cell in cells)
    texts = [text[: limits.MAX_TEXT_LENGTH] for text in full_texts]
    if is_integer_list_column(name, texts):
        return "vector" if _is_vector_column(name, cells) else "tokens"
    integer_texts = list(map(values.normalize_id, texts))
    if all(re.fullmatch(r"[0-9]{1,40}", text) for text in integer_texts):
        is_code_name = is_id_name(name) or _POSTAL_CODE_NAME_PATTERN.search(name)
        if not is_code_name and any(values.remove_digit_grouping(text) != text for text in texts):
            return "number"  # 1,700,000,000,000 is an amount, not an identifier or a Unix time
        return _infer_integer_kind(name, integer_texts, row_count)
    if _is_boolean_column(texts):
        return "boolean"
    if _can_parse_majority(values.parse_number, cells):
        return "category" if _is_survey_column(texts) else "number"
    # A pandas Interval, as from `pd.cut`, arrives as the text of a dict with the key 'left'.
    if _is_version_column(name, texts) or all(text.startswith("{'left': ") for text in texts):
        return "category"
    if _can_parse_majority(values.parse_date, cells):
        return "date"
    if _is_duration_column(texts):
        return "duration"
    if _is_measurement_column(name, texts):
        return "number"
    if _is_vector_column(name, cells):
        return "vector"
    if _is_list_column(texts):
        return "tokens"
    return _infer_text_kind(name, texts)


def _infer_integer_kind(name: str, texts: list[str], row_count: int) -> str:
    """Return "date", "category" or "number" for strings of digits; raise for an identifier."""
    if _is_timestamp_column(name, texts):
        return "date"
    distinct_count = len(set(texts))
    is_code = is_id_name(name) or any(len(text) > 1 and text[0] == "0" for text in texts)
    if distinct_count == len(texts) >= _MIN_IDENTIFIER_CELL_COUNT:
        numbers = list(map(int, texts))
        is_row_counter = max(numbers) - min(numbers) < row_count and numbers == sorted(numbers)
        is_long_id = min(map(len, texts)) >= 12 and not _TIME_NAME_PATTERN.search(name)
        if is_row_counter or is_long_id:
            raise UnusedColumnError("an identifier")
    if is_code and _is_nearly_unique(distinct_count, len(texts)):
        raise UnusedColumnError("an identifier")
    return "category" if is_code or _POSTAL_CODE_NAME_PATTERN.search(name) else "number"


def _infer_text_kind(name: str, texts: list[str]) -> str:
    """Return "category" or "text" for cells that fit no other kind; raise for an identifier."""
    distinct_count = len(set(texts))
    multiword_fraction = _compute_multiword_fraction(texts)
    if _is_nearly_unique(distinct_count, len(texts)):
        id_like_count = sum(text.isascii() and bool(re.search(r"[\d@]", text)) for text in texts)
        if is_id_name(name) or (multiword_fraction < 0.05 and id_like_count > len(texts) / 2):
            raise UnusedColumnError("an identifier")
    if distinct_count > len(texts) / 2:
        return "text"
    if distinct_count <= _MAX_LEVEL_COUNT:
        return "category"
    # From U+0E00 on come scripts without spaces, such as Thai and Chinese.
    is_short = np.mean(list(map(len, texts))) <= 30 and all(max(text) < "\u0e00" for text in texts)
    is_category = is_short and (multiword_fraction < 0.5 or distinct_count <= 250)
    return "category" if is_category else "text"


def _is_nearly_unique(distinct_count: int, cell_count: int) -> bool:
    return (
        distinct_count > _MIN_IDENTIFIER_DISTINCT_FRACTION * cell_count
        and cell_count >= _MIN_IDENTIFIER_CELL_COUNT
    )


def _compute_multiword_fraction(texts: list[str]) -> float:
    return sum(" " in text for text in texts) / len(texts)


def _can_parse_all(parser: Callable[[Any], float], cells: list[Any]) -> bool:
    """Return whether `cells` is not empty, and `parser` accepts each."""
    try:
        return bool(list(map(parser, cells)))
    except ValueError:
        return False


def _can_parse_majority(parser: Callable[[Any], float], cells: list[Any]) -> bool:
    """Return whether `parser` accepts `_MIN_MATCH_FRACTION` of `cells`, counting ambiguous ones.

    One failure is always allowed among three or more cells.
    """
    max_failure_count = max((1 - _MIN_MATCH_FRACTION) * len(cells), 1 if len(cells) >= 3 else 0)
    failure_count = 0
    for cell in cells:
        try:
            parser(cell)
        except values.AmbiguousValueError:
            pass
        except ValueError:
            failure_count += 1
            if failure_count > max_failure_count:
                return False
    return True


def _is_vector_column(name: str, cells: list[Any]) -> bool:
    """Return whether `cells` are numeric lists of one length that are not sets of token ids.

    Negative or fractional components, repeated components and unsorted short lists indicate that.
    """
    try:
        vectors = [list(map(float, values.split_vector(cell))) for cell in cells[:200]]
    except (ValueError, TypeError, OverflowError):
        return False
    length_counts = Counter(len(vector) for vector in vectors if vector)
    if not length_counts:
        return False
    if max(length_counts.values()) < _MIN_MATCH_FRACTION * length_counts.total():
        return False
    if any(value < 0 or not value.is_integer() for vector in vectors for value in vector):
        return True
    if _LIST_NAME_PATTERN.search(name):
        return False
    has_repeats = sum(len(set(vector)) < len(vector) for vector in vectors) > len(vectors) / 2
    is_short = len(length_counts) == 1 and 1 < max(length_counts) <= _MAX_SHORT_VECTOR_LENGTH
    return has_repeats or (is_short and any(vector != sorted(vector) for vector in vectors))


def _is_timestamp_column(name: str, texts: list[str]) -> bool:
    """Return whether strings of digits are Unix timestamps, or dates such as 20240325.

    Unless `name` suggests a time, only 13-digit timestamps (milliseconds) qualify.
    """
    min_length = min(map(len, texts))
    has_time_length = min_length >= 8 if _TIME_NAME_PATTERN.search(name) else min_length == 13
    if is_id_name(name) or not has_time_length:
        return False
    try:
        epoch_days = list(map(values.parse_date, texts))
    except ValueError:
        return False
    min_day, max_day = _EPOCH_DAY_RANGE
    return min_length == 8 or min_day < min(epoch_days) <= max(epoch_days) < max_day


def _is_boolean_column(texts: list[str]) -> bool:
    """Return whether `texts` are booleans. Single letters must be T/F or Y/N, not a mixture."""
    levels = set(map(str.lower, texts))
    letters = {level for level in levels if len(level) == 1 and level.isalpha()}
    return (
        (letters <= {"t", "f"} or letters <= {"y", "n"})
        and any(map(str.isalpha, levels))
        and _can_parse_all(values.parse_boolean, list(levels))
    )


def is_integer_list_column(name: str, texts: list[str]) -> bool:
    """Return whether commas between digits separate list items, and not decimals or thousands."""
    if not all(re.fullmatch(r"[0-9,]+", text) for text in texts):
        return False
    if all(re.fullmatch(r"[0-9]+(,0+)?", text) for text in texts):
        return False
    max_comma_count = max(text.count(",") for text in texts)
    if _LIST_NAME_PATTERN.search(name) or max_comma_count >= _MAX_DIGIT_GROUP_COUNT:
        return True
    parse_grouped_number = partial(values.parse_number, value_format="point")
    return max_comma_count > 1 and not _can_parse_all(parse_grouped_number, texts)


def _is_survey_column(texts: list[str]) -> bool:
    """Return whether mostly numeric `texts` are a few levels, such as 1, 2, "3+" and "refused"."""
    levels = set(texts)
    has_few_levels = len(levels) <= min(_MAX_LEVEL_COUNT, len(texts) / 2)
    return has_few_levels and not all(
        values.is_number(level) and not values.is_censored_number(level) for level in levels
    )


def _is_version_column(name: str, texts: list[str]) -> bool:
    """Return whether cells such as 5.5.16 are version numbers, and not dates.

    5.5.16 is a date only if `name` suggests a time. 05.05.16 is one unless `name` says "version".
    """
    dotted_texts = [text for text in texts if re.fullmatch(r"\d{1,2}\.\d{1,2}\.\d{1,2}", text)]
    if "version" in name.lower():
        return bool(dotted_texts)
    unpadded_count = sum(len(text) < 8 for text in dotted_texts)
    return not _TIME_NAME_PATTERN.search(name) and unpadded_count > len(texts) / 2


def _is_list_column(texts: list[str]) -> bool:
    """Return whether `texts` are lists of tokens, in brackets or joined by a delimiter."""

    def is_list(text: str) -> bool:
        if text[0] + text[-1] in ("[]", "{}") or text.startswith(values.LIST_PREFIXES):
            return True
        items = values.split_list(text)
        has_short_items = len(items) > 1 and max(map(len, map(str, items))) <= _MAX_LIST_ITEM_LENGTH
        return has_short_items and ("|" in text or ";" in text or ", " not in text)

    min_list_fraction = 0.2 if _compute_multiword_fraction(texts) < 0.5 else _MIN_MATCH_FRACTION
    if np.mean(list(map(is_list, texts))) > min_list_fraction:
        return True
    # Rare lists count too, with any delimiter, if their items also occur as entire cells.
    distinct_texts = set(texts)
    item_lists = [items for text in distinct_texts if len(items := values.split_list(text)) > 1]
    composite_count = sum(
        distinct_texts.issuperset(str(item).strip() for item in items) for items in item_lists
    )
    return composite_count > len(item_lists) / 2


def _is_duration_column(texts: list[str]) -> bool:
    """Return whether all `texts` are durations, and their units are unambiguous."""
    # Next to 1:02:03, 59:30 means minutes and seconds, but would be parsed as hours and minutes.
    has_seconds = any(re.fullmatch(r"\d+:\d\d:\d\d|\d+:\d\d\.\d+", text) for text in texts)
    is_ambiguous = has_seconds and any(re.fullmatch(r"\d+:\d\d", text) for text in texts)
    # A single suffix d, m or s could equally be that of 3D, 100m or 1980s.
    is_ambiguous |= all(re.fullmatch(r"(?i)[-\d.]+ ?[dms]", text) for text in texts)
    return _can_parse_all(values.parse_duration, texts) and not is_ambiguous


def _is_measurement_column(name: str, texts: list[str]) -> bool:
    """Return whether `texts` are numbers with one unit, and too many for a category."""
    if is_id_name(name) or len(set(texts)) <= _MAX_LEVEL_COUNT or not detect_unit(texts):
        return False
    amounts, units = zip(*map(values.split_unit, texts), strict=True)
    return len(set(units)) == 1 and all(map(values.is_number, amounts))
