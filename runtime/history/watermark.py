"""Advance the newest timestamp of a stream, without following a wrong clock or a mistyped year."""

import math
import time

import numpy as np

from .fields import MILLISECONDS_PER_DAY


def advance_watermark(
    watermark: float, times: np.ndarray, max_interval: float, *, has_dates: bool
) -> float:
    """Return the newest of `watermark` and `times`, apart from outliers.

    Sums cannot be rewound, so a watermark that followed an outlier would hide them from every row
    up to its date, and expire their ids. An event past the watermark stays queued instead, where
    it still counts from its timestamp on.

    Args:
        watermark: The previous result, or -inf.
        times: The finite timestamps of a batch, shape (event_count,).
        max_interval: The times after a longer interval are outliers, up to half of the batch.
        has_dates: Whether the times are milliseconds since 1970. A time over a day after both the
            present and `watermark` is then an outlier, unless the stream is dated in the future.
    """
    newest_time = times.item() if len(times) == 1 else float(times.max(initial=watermark))
    if has_dates and newest_time > watermark + MILLISECONDS_PER_DAY > -math.inf:
        now = 1000 * time.time()
        if watermark < now + MILLISECONDS_PER_DAY:
            times = times[times <= max(watermark, now) + MILLISECONDS_PER_DAY]
            newest_time = float(times.max(initial=watermark))
    if len(times) > 1 and newest_time > max(watermark, times.min()) + max_interval:
        later_times = np.maximum(np.sort(times)[(len(times) - 1) // 2 :], watermark)
        interval_starts = later_times[:-1][np.diff(later_times) > max_interval]
        newest_time = float(interval_starts.min(initial=newest_time))
    return max(watermark, newest_time)
