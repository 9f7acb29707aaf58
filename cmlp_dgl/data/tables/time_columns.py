"""Parse a column of dates, durations or numbers that orders rows or edges in time."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from cmlp_dgl.support.sampling import subsample_evenly
from runtime import InputError
from runtime.encoders.base import Encoder, UnusedColumnError
from runtime.encoders.columnar import decode_arrow_array
from runtime.encoders.date import DateEncoder
from runtime.encoders.duration import DurationEncoder
from runtime.encoders.number import NumberEncoder
from runtime.encoders.values import AMBIGUOUS_DATE_FORMAT
from runtime.errors import Argument
from runtime.history.fields import MILLISECONDS_PER_DAY

from .arrow_columns import ArrowColumn, is_text
from .cell_errors import locate_row_errors
from .kind_inference import infer_column_kind
from .spec import parse_label_delay

_MAX_SAMPLED_CELL_COUNT = 100_000  # for inferring the kind and the value format
MAX_PROBED_CELL_COUNT = 200  # for deciding whether a column can hold times
_SECONDS_PER_DAY = 86_400
_EPOCH_SECOND_RANGE = (1e8, 1e10)  # 1973 to 2286, the plausible range of a Unix timestamp
_YEAR_RANGE = (1800, 2200)
_TIME_KINDS = (DateEncoder.kind, DurationEncoder.kind, NumberEncoder.kind)


@dataclass(frozen=True)
class TimeColumn:
    """Parsed times.

    Attributes:
        name: The column's name.
        values: Shape (row_count,): days since 1970 if `is_date`, else unscaled numbers. NaN marks
            a missing cell.
        is_date: Whether the cells are dates, with or without a time of day.
        value_format: The cells' format, such as "dmy"; "" if they need none.
        is_exact: Whether the values are known to be instants, even if all are whole days or years.
    """

    name: str
    values: np.ndarray
    is_date: bool
    value_format: str = ""
    is_exact: bool = False

    @cached_property
    def _present_values(self) -> np.ndarray:
        return self.values[np.isfinite(self.values)]

    @cached_property
    def _ticks_per_day(self) -> float | None:
        """1 for dates, the unit of Unix timestamps, or None for any other numbers."""
        if self.is_date or not len(self._present_values):
            return 1
        median = np.median(self._present_values)
        min_seconds, max_seconds = _EPOCH_SECOND_RANGE
        for ticks_per_second in (1, 1e3, 1e6, 1e9):
            if min_seconds < median / ticks_per_second < max_seconds:
                return ticks_per_second * _SECONDS_PER_DAY
        return None

    @cached_property
    def resolution(self) -> Literal["day", "year"] | None:
        """The period that each value denotes, or None for instants and for plain numbers."""
        values = self._present_values
        if self.is_exact or (values % (self._ticks_per_day or 1)).any():
            return None
        if self._ticks_per_day:
            return "day"
        min_year, max_year = _YEAR_RANGE
        return "year" if min_year <= values.min() <= values.max() <= max_year else None

    @cached_property
    def end_days(self) -> np.ndarray | None:
        """The end of each value's period, in days since 1970, or None for plain numbers."""
        if self.resolution == "year":
            next_years = (self.values + 1 - 1970).astype("datetime64[Y]")
            return np.asarray((next_years - np.datetime64(0, "D")) / np.timedelta64(1, "D"))
        if self._ticks_per_day is None:
            return None
        return np.asarray(self.values / self._ticks_per_day + (self.resolution == "day"))

    @property
    def has_dates(self) -> bool:
        """Whether the values are dates or Unix timestamps, as opposed to plain numbers."""
        return self._ticks_per_day is not None

    def to_history_units(self, duration: float) -> float:
        """Convert `duration` from the units of `values`: to milliseconds, if `has_dates`."""
        if self._ticks_per_day is None:
            return duration
        return round(duration / self._ticks_per_day * MILLISECONDS_PER_DAY)

    def convert_label_delay(self, label_delay: Any) -> float:
        """Return `Tables.label_delay` in the units of `values`.

        Raises:
            InputError: It has a unit and the times are plain numbers, or the reverse. 0 needs none.
        """
        amount, has_unit = parse_label_delay(label_delay)
        if not amount or not (has_unit or self.is_date):
            return amount
        if has_unit and self._ticks_per_day:
            return amount * self._ticks_per_day / _SECONDS_PER_DAY
        expected = "have a unit, as in 2h or 30d" if self.is_date else "be a number in their units"
        raise InputError(
            f"the times in column {self.name!r} are {'dates' if self.is_date else 'numbers'}, so ",
            Argument("label_delay"),
            f" must {expected}, got {label_delay!r}",
            parameter="label_delay",
            value=label_delay,
        )

    def check_complete(self, table_name: str, parameter: str) -> None:
        """Raise `InputError` if a cell is missing. `parameter` is the one that names the column."""
        if len(self._present_values) < len(self.values):
            row = int(np.isfinite(self.values).argmin())
            raise InputError(
                f"{table_name}, data row {row + 1}: the time in column {self.name!r} is empty. ",
                Argument(parameter),
                " needs one in every row. To use no times, set ",
                Argument(parameter, "none"),
                parameter=parameter,
                row=row,
            )


def _infer_time_kind(column: ArrowColumn) -> str:
    """Return the kind of a column that is expected to hold times, so that 20240325 is a date."""
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return DateEncoder.kind
    cells = subsample_evenly(column, _MAX_SAMPLED_CELL_COUNT).to_pylist()
    try:
        return infer_column_kind("time", cells, len(column))
    except UnusedColumnError:  # such as a row counter
        return NumberEncoder.kind


def _build_time_encoder(
    column_name: str,
    column: ArrowColumn,
    has_decimal_commas: bool,
    kind: str,
    default_date_format: str,
) -> tuple[Encoder, str]:
    """Return an unfitted encoder and its value format, for a `kind` such as "date-dmy"."""
    kind, _, value_format = kind.partition("-")
    if kind == DurationEncoder.kind:
        return DurationEncoder(column_name), ""
    encoder_class = DateEncoder if kind == DateEncoder.kind else NumberEncoder
    # A few dates that have the year first would be detected as "dmy".
    if not value_format and default_date_format != "ymd" and is_text(column):
        sampled_cells = subsample_evenly(column, _MAX_SAMPLED_CELL_COUNT).drop_null().to_pylist()
        value_format = encoder_class.detect_value_format(sampled_cells, has_decimal_commas)
    is_undetermined = value_format in ("", AMBIGUOUS_DATE_FORMAT)
    if is_undetermined and default_date_format in encoder_class.value_formats:
        value_format = default_date_format
    if encoder_class is NumberEncoder:
        return NumberEncoder(column_name, value_format=value_format), value_format
    return DateEncoder(column_name, value_format=value_format, has_time_of_day=True), value_format


def probe_time_column(
    column_name: str, column: ArrowColumn, kind_override: str = ""
) -> TimeColumn | None:
    """Return a sample of `column` as times, or None unless it holds dates or numbers."""
    if pa.types.is_nested(column.type):
        return None
    sample = subsample_evenly(column, MAX_PROBED_CELL_COUNT)
    kind = kind_override if kind_override.startswith(_TIME_KINDS) else _infer_time_kind(sample)
    if not kind.startswith(_TIME_KINDS):
        return None
    cells = sample.to_pylist()
    encoder, value_format = _build_time_encoder(column_name, sample, False, kind, "dmy")
    parser = encoder.build_parser()
    values = np.full(len(cells), np.nan)
    for index, cell in enumerate(cells):
        with suppress(ValueError):  # `parse_time_column` reports it, if the column is used
            values[index] = parser(cell)
    times = TimeColumn(column_name, values, kind.startswith(DateEncoder.kind), value_format)
    return times if np.isfinite(times.values).any() else None


def parse_time_column(
    table_name: str,
    column_name: str,
    column: ArrowColumn,
    has_decimal_commas: bool,
    kind_override: str = "",
    default_date_format: str = "",
    row_offset: int = 0,
    advice: Sequence[str | Argument] = (),
) -> TimeColumn:
    """Parse `column` as dates, durations or numbers.

    Args:
        table_name: The table's name in messages.
        column_name: The column's name.
        column: The cells.
        has_decimal_commas: As in `TableStream`.
        kind_override: The user's kind for the column, such as "date-dmy"; "" to infer it.
        default_date_format: The format of dates whose cells do not determine one.
        row_offset: The index of the first cell's row in the table, for messages.
        advice: What to do about an invalid cell. By default, set the column's kind.

    Raises:
        InputError: A cell cannot be parsed.
    """
    kind = kind_override if kind_override.startswith(_TIME_KINDS) else _infer_time_kind(column)
    encoder, value_format = _build_time_encoder(
        column_name, column, has_decimal_commas, kind, default_date_format
    )
    with locate_row_errors(table_name, range(row_offset, row_offset + len(column)), advice):
        times = encoder.parse_column(decode_arrow_array(column), encoder.build_parser())
    if isinstance(encoder, DateEncoder):  # the last bit would depend on how the date was written
        times = np.rint(times * MILLISECONDS_PER_DAY) / MILLISECONDS_PER_DAY
    return TimeColumn(column_name, times, kind.startswith(DateEncoder.kind), value_format)
