"""Deterministic subsampling, which bounds the cost of inspecting a long sequence."""

from typing import Any, cast


def subsample_evenly[T](items: T, max_count: int) -> T:
    """Return at most `max_count` evenly spaced `items` of a list, range, array or Arrow column."""
    sequence = cast(Any, items)
    return sequence[:: len(sequence) // max_count + 1]
