"""The vectorized implementations of `Encoder.parse_column`, for scalars and vectors."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import RowError
from .arrays import Parser, get_arrow_type, is_list, is_text, parse_to_float64
from .times import TICKS_PER_DAY

_MAX_COMPONENT_MAGNITUDE = 1e30  # larger vector components need the cell parser's overflow check
_MAX_DIGIT_COUNT = 15  # float64 represents every integer with this many digits exactly
_TRIAL_CELL_COUNT = 64  # cast first, because Arrow builds an error for every cell that it rejects
# A byte translation table that replaces the digits 2 to 9 with 1.
_TEMPLATE_TABLE = np.frombuffer(bytes.maketrans(b"23456789", b"11111111"), np.uint8)


def _try_cast_text(column: Any, *data_types: pa.DataType) -> Any:
    """Return a text `column` cast to the first of `data_types` that fits, or else still as text.

    Arrow reads unformatted numbers and ISO timestamps as the cell parsers do, and rejects the rest.
    """
    if not is_text(column):
        return column
    if pc.any(is_empty := pc.equal(column, "")).as_py():
        column = pc.if_else(is_empty, None, column)
    for data_type in data_types:
        with suppress(pa.ArrowInvalid):
            column[:_TRIAL_CELL_COUNT].cast(data_type)
            return column.cast(data_type)
    return column


def _to_float64(column: pa.Array) -> np.ndarray:
    return np.asarray(column.to_numpy(zero_copy_only=False), np.float64)


def _build_string_array(text_bytes: np.ndarray, offsets: np.ndarray) -> pa.Array:
    """Return the array whose string i is `text_bytes[offsets[i] : offsets[i + 1]]`."""
    return pa.LargeStringArray.from_buffers(
        len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(text_bytes)
    )


def _parse_numbers_by_template(column_name: str, column: pa.Array, parser: Parser) -> np.ndarray:
    """Parse formatted numbers, calling `parser` once for each distinct template.

    A cell's template has 1 for each nonzero digit: "$1,234.50" has "$1,111.10". The cell's value is
    its digits, 123450, divided by a signed power of ten that depends only on the template.
    """

    def compute_divisor(template: str) -> float:
        value = parser(template)
        digits = "".join(filter(str.isnumeric, template))
        if not (digits.isascii() and len(digits) <= _MAX_DIGIT_COUNT):
            raise ValueError(f"has non-ASCII digits, or more than {_MAX_DIGIT_COUNT}")
        if value != value:
            return math.nan
        integer = int(digits or "0")
        power = 10 ** round(math.log10(integer / abs(value))) if integer and value else 1
        if integer / power != abs(value):
            raise ValueError("has an exponent")
        return math.copysign(power, value)

    column = column.fill_null("").cast(pa.large_string())
    offsets = np.frombuffer(column.buffers()[1], np.int64)[column.offset :][: len(column) + 1]
    text_bytes = np.frombuffer(column.buffers()[2], np.uint8)[offsets[0] : offsets[-1]]
    offsets = offsets - offsets[0]
    templates = _build_string_array(_TEMPLATE_TABLE.take(text_bytes), offsets)
    divisors = parse_to_float64(column_name, templates, compute_divisor)
    digit_indices = np.flatnonzero(text_bytes - ord("0") < 10)  # uint8 wraps around below "0"
    digit_strings = _build_string_array(
        text_bytes.take(digit_indices), digit_indices.searchsorted(offsets)
    )
    return _to_float64(pc.ascii_lpad(digit_strings, 1, "0").cast(pa.int64())) / divisors


def _parse_date_and_time(column_name: str, column: pa.Array, parser: Parser) -> np.ndarray:
    """Parse "3/14/2024 9:26" as a date plus a time, which repeat more often than timestamps do."""
    fields = pc.split_pattern(column.fill_null(""), " ", max_splits=1)
    has_time = pc.list_value_length(fields).to_numpy() == 2
    dates, times = (pc.list_element(fields.filter(has_time), i) for i in range(2))
    days = np.empty(len(column))
    days[~has_time] = parse_to_float64(column_name, column.filter(~has_time), parser)
    days[has_time] = parse_to_float64(column_name, dates, lambda date: parser(f"{date} 0:00"))
    days[has_time] += parse_to_float64(column_name, times, lambda time: parser(f"1/1/1970 {time}"))
    return days


def _parse_with_text_fast_path(
    column_name: str, column: Any, parser: Parser, parse_text: Callable[..., np.ndarray]
) -> np.ndarray:
    """Return `parse_to_float64`, through `parse_text` if `column` is text that it accepts."""
    if is_text(column):
        with suppress(RowError):  # parsing entire cells succeeds, or reports the correct row
            return parse_text(column_name, column, parser)
    return parse_to_float64(column_name, column, parser)


def parse_numbers(
    column_name: str, column: Any, parser: Parser, *, is_point_decimal: bool
) -> np.ndarray:
    """Return the numbers of `column`. Arrow reads unformatted text, unless a point may group it."""
    if is_point_decimal or (
        is_text(column) and not pc.any(pc.match_substring(column, ".")).as_py()
    ):
        column = _try_cast_text(column, pa.float64())
    data_type = get_arrow_type(column)
    if pa.types.is_floating(data_type) or pa.types.is_integer(data_type):
        return _to_float64(column)
    return _parse_with_text_fast_path(column_name, column, parser, _parse_numbers_by_template)


def parse_dates(column_name: str, column: Any, parser: Parser) -> np.ndarray:
    """Return the days since 1970 of `column`. Arrow reads ISO dates and timestamps."""
    column = _try_cast_text(column, pa.timestamp("us"), pa.timestamp("us", "UTC"))
    data_type = get_arrow_type(column)
    if pa.types.is_date32(data_type):
        return _to_float64(column.view(pa.int32()))
    if pa.types.is_timestamp(data_type):
        return _to_float64(column.view(pa.int64())) / TICKS_PER_DAY[data_type.unit]
    return _parse_with_text_fast_path(column_name, column, parser, _parse_date_and_time)


def parse_durations(column_name: str, column: Any, parser: Parser) -> np.ndarray:
    """Return the seconds of `column`."""
    if pa.types.is_duration(get_arrow_type(column)):
        ticks_per_second = TICKS_PER_DAY[column.type.unit] / TICKS_PER_DAY["s"]
        return _to_float64(column.view(pa.int64())) / ticks_per_second
    return parse_to_float64(column_name, column, parser)


def parse_vectors(column_name: str, column: Any, parser: Parser, size: int) -> np.ndarray:
    """Return the vectors of `column`, without parsing if every cell is `size` finite floats."""
    if is_list(column) and pa.types.is_floating(column.type.value_type) and not column.null_count:
        components: np.ndarray = column.flatten().to_numpy(zero_copy_only=False)
        has_size = pc.all(pc.equal(pc.list_value_length(column), size)).as_py()
        if has_size and float(np.abs(components).max(initial=0)) < _MAX_COMPONENT_MAGNITUDE:
            return components
    return parse_to_float64(column_name, column, parser)
