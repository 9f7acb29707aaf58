"""Find an edge table's time column, and decide which edges are dated after their rows.

A whole day or a year denotes its end. So a row dated by day has all the edges of that day, and an
edge dated by day is later than every timestamp of that day, because it may be.
"""

import logging
import re
from collections.abc import Mapping

import numpy as np

from runtime import InputError
from runtime.encoders import values
from runtime.encoders.headers import normalize_header
from runtime.errors import Argument

from . import arrow_columns, id_columns
from .arrow_columns import ArrowColumn
from .kind_inference import is_id_name
from .time_columns import TimeColumn, probe_time_column

log = logging.getLogger(__name__)

_TIME_NAME_PATTERN = r"time|timestamp|ts|date|datetime|year|created([ _]?at)?"
_TOLERANCE_DAYS = 1e-10  # 9 microseconds: the rounding error of a conversion between time units
_MIN_MARGIN_DAYS = 366  # by which the range of the rows' times is extended on either side
# Plain numbers are the edges' times if they correlate this much with the times of their rows.
_MIN_CORRELATION = 0.5
INVALID_TIME_ADVICE: list[str | Argument] = [
    "Give every edge a time, with dates as YYYY-MM-DD, or set ",
    Argument("edge_time", "none"),
]


def has_time_name(column_name: str, row_time_name: str) -> bool:
    """Return whether `column_name` is `row_time_name`, or a conventional name of a time column."""
    key = normalize_header(column_name)
    return key == normalize_header(row_time_name) or bool(re.fullmatch(_TIME_NAME_PATTERN, key))


def _is_in_range(times: np.ndarray, row_times: np.ndarray, min_margin: float = 0) -> bool:
    """Return whether the median of `times` is near the range of `row_times`."""
    margin = max(np.ptp(row_times), min_margin)
    return bool(row_times.min() - margin <= np.nanmedian(times) <= row_times.max() + margin)


def _has_time_values(name: str, column: ArrowColumn, row_times: TimeColumn | None) -> bool:
    """Return whether `column` holds dates, or numbers that have the rows' range and spread."""
    if is_id_name(name) or id_columns.is_row_index(name, column):
        return False
    if (times := probe_time_column(name, column)) is None:
        return False
    first_text = arrow_columns.to_text(column[:1])[0].as_py()
    if row_times is None or (times.is_date and not values.is_number(first_text)):
        return times.is_date
    if times.end_days is not None and row_times.end_days is not None:
        return _is_in_range(times.end_days, row_times.end_days, _MIN_MARGIN_DAYS)
    return (
        not (times.is_date or row_times.is_date)
        and _is_in_range(times.values, row_times.values)
        and np.nanstd(times.values) > row_times.values.std() / 2
    )


def make_ambiguity_error(table_name: str, column_names: list[str]) -> InputError:
    """Return the error that asks which of `column_names`, if any, dates the edges."""
    choices = [segment for name in column_names for segment in (Argument("edge_time", name), ", ")]
    return InputError(
        f"{table_name}: {' or '.join(map(repr, column_names))} may be the time of the edges, which "
        "a row must not have before then. Set ",
        *choices,
        "or ",
        Argument("edge_time", "none"),
        " if every edge is known at the time of its row",
        parameter="edge_time",
    )


def find_time_column(
    table_name: str,
    columns: Mapping[str, ArrowColumn],
    row_time_name: str,
    row_times: TimeColumn | None = None,
) -> str | None:
    """Return the one of `columns` whose name or values suggest the edges' times, or None.

    Args:
        table_name: The edge table's name in messages.
        columns: The edge table's columns that have no other role.
        row_time_name: The name of the node table's time column.
        row_times: Its values. Without them, only dates are recognized by value.

    Raises:
        InputError: Several columns qualify.
    """
    names = [
        name
        for name, column in columns.items()
        if has_time_name(name, row_time_name) or _has_time_values(name, column, row_times)
    ]
    if len(names) > 1:
        raise make_ambiguity_error(table_name, names)
    return names[0] if names else None


def check_requested_column(requested_name: str | None, used_names: list[str]) -> None:
    """Raise `InputError` if the user named a time column that is not among `used_names`."""
    used_keys = ("none", *map(normalize_header, used_names))
    if requested_name and normalize_header(requested_name) not in used_keys:
        raise InputError(
            Argument("edge_time", requested_name),
            " needs an edge table with that column, and training with ",
            Argument("time"),
            parameter="edge_time",
            value=requested_name,
        )


def check_numeric_times(
    table_name: str, edge_times: TimeColumn, row_times: TimeColumn, row_indices: np.ndarray
) -> None:
    """Raise `InputError` if a column was detected only by its range, as a quantity could be.

    `row_indices` has each edge's row, shape (edge_count,).
    """
    if edge_times.end_days is not None or has_time_name(edge_times.name, row_times.name):
        return
    covariance = np.cov(edge_times.values, row_times.values[row_indices], bias=True)
    if not covariance[0, 1] > _MIN_CORRELATION * np.sqrt(covariance.diagonal().prod()):
        raise make_ambiguity_error(table_name, [edge_times.name])


def mark_future_edges(
    table_name: str,
    edge_times: TimeColumn,
    edge_indices: np.ndarray | slice,
    row_times: TimeColumn,
    row_indices: np.ndarray,
) -> np.ndarray:
    """Return whether edge `edge_indices[i]` is dated after row `row_indices[i]`, for each i.

    It is not if either time is missing.

    Raises:
        InputError: One column has dates, and the other has numbers that are neither years nor Unix
            timestamps.
    """
    if edge_times.end_days is not None and row_times.end_days is not None:
        delays = edge_times.end_days[edge_indices] - row_times.end_days[row_indices]
        return np.asarray(delays > _TOLERANCE_DAYS)
    if edge_times.is_date or row_times.is_date:
        numbers = row_times if edge_times.is_date else edge_times
        raise InputError(
            f"{table_name}, column {edge_times.name!r}: nodes and edges must both have dates, or "
            f"both have numbers; got dates and numbers around {np.nanmedian(numbers.values):g}, "
            "which are neither years nor Unix timestamps. Convert one column, or set ",
            Argument("edge_time", "none"),
            parameter="edge_time",
        )
    times = edge_times.values[edge_indices]
    if row_times.resolution == "year":  # the edges have fractional years
        times = np.floor(times)
    return np.asarray(times > row_times.values[row_indices])


def log_future_edges(
    table_name: str,
    edge_times: TimeColumn,
    row_times: TimeColumn,
    future_count: int,
    edge_count: int,
) -> None:
    """Log that `future_count` of `edge_count` edges were dropped; as a warning if most were."""
    message = (
        f"{table_name}: dropped {future_count:,} of {edge_count:,} edges, which column "
        f"{edge_times.name!r} dates after their rows"
    )
    row_period = row_times.resolution
    edge_period = edge_times.resolution
    if edge_period != row_period and (row_period is None or edge_period == "year"):
        message += f". It has whole {edge_period}s, so an edge of its row's {edge_period} may be "
        message += "later, and is dropped too"
    elif edge_period != row_period:
        message += f". The rows have whole {row_period}s, so each keeps its {row_period}'s edges"
    if 2 * future_count > edge_count:
        advice = Argument("edge_time", "none")
        log.warning("%s. If a row's edges are known when it is scored, set %s", message, advice)
    else:
        log.info("%s", message)
