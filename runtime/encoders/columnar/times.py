"""Clip Arrow dates and timestamps to the narrower range of Python's `datetime`."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

TICKS_PER_DAY = {"s": 86_400, "ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}
# 0001-01-01 and 10000-01-01, in days since 1970.
_FIRST_DAY = -719_162
_END_DAY = 2_932_897


def clip_times(column: Any) -> Any:
    """Return a date32 or timestamp `column` clipped to the years 1 to 9999.

    Databases export `infinity` as the largest integer. A column of another type is unchanged.
    """
    is_date = pa.types.is_date32(column.type)
    if not (is_date or (pa.types.is_timestamp(column.type) and column.type.unit != "ns")):
        return column
    ticks = column.cast(pa.int32() if is_date else pa.int64())
    ticks_per_day = 1 if is_date else TICKS_PER_DAY[column.type.unit]
    min_tick, max_tick = (bound.as_py() or 0 for bound in pc.min_max(ticks).values())
    if _FIRST_DAY * ticks_per_day <= min_tick and max_tick < _END_DAY * ticks_per_day:
        return column
    # The replacements are a day within the range, so that they fit in every time zone.
    for is_outside, limit, replacement in (
        (pc.less, _FIRST_DAY, _FIRST_DAY + 1),
        (pc.greater_equal, _END_DAY, _END_DAY - 1),
    ):
        time = pa.scalar(replacement * ticks_per_day, ticks.type).cast(column.type)
        column = pc.if_else(is_outside(ticks, limit * ticks_per_day), time, column)
    return column
