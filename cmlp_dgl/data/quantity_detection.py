"""Recognize a numeric label that is a quantity, such as an age, where classes were expected."""

import re

import numpy as np

from cmlp_dgl.config import Config
from runtime import InputError
from runtime.errors import Argument

_MAX_LEVEL_COUNT = 20  # this many repeated numbers, such as ratings, are classes by default
# Above this correlation between the log counts of consecutive integers, their histogram is smooth.
_MIN_HISTOGRAM_CORRELATION = 0.7
_CLASS_NAME_PATTERN = re.compile(
    r"class|categor|cluster|topic|type|group|code|zip|postal|(\b|_)id\b|(?-i:[a-z]I)d\b", re.I
)
_QUANTITY_NAME_PATTERN = re.compile(
    r"(?<![a-z])(age|amount|count|cost|days|delay|duration|hours|minutes|num|price|quantity|qty"
    r"|revenue|sales|score|size|total|units|views|visits|weight|years?)(?![a-z])",
    re.I,
)


def check_not_quantity(
    location: str, name: str, numbers: np.ndarray, counts: np.ndarray, config: Config
) -> None:
    """Raise InputError if `config` has no task, and the labels look like a quantity.

    Args:
        location: The file and column, which prefixes the message.
        name: The label column's name, or "".
        numbers: The distinct labels.
        counts: The row count of each.
        config: The `task` setting.
    """
    order = numbers.argsort()
    if len(numbers) and not config.task and _is_quantity(name, numbers[order], counts[order]):
        raise InputError(
            f"{location}: the label looks like a quantity, with {len(numbers):,} values from "
            f"{numbers.min():g} to {numbers.max():g}. Set ",
            Argument("task", "regression"),
            " to predict a number, or ",
            Argument("task", "classification"),
            " if each value is a class",
            parameter="task",
        )


def _is_quantity(name: str, numbers: np.ndarray, counts: np.ndarray) -> bool:
    """Return whether the ascending, distinct `numbers` are unlikely to be class ids."""
    value_count = len(numbers)
    has_class_name = bool(_CLASS_NAME_PATTERN.search(name))
    if (numbers != numbers.round()).any():  # a code such as 250.1 repeats, unlike a measurement
        max_level_count = counts.sum() // 5 if has_class_name else 0
        return bool(value_count > max(max_level_count, min(_MAX_LEVEL_COUNT, counts.sum() // 2)))
    if value_count <= _MAX_LEVEL_COUNT:
        return False
    if name and value_count > max(100, counts.sum() // 5):  # few rows share a value
        return True
    if has_class_name:
        return False
    # Class ids count up from about 0, and their sizes are unrelated or in descending order.
    is_numbering = 0 <= numbers[0] <= 2 and numbers[-1] < 2 * value_count
    log_counts = np.log(counts) - np.log(counts).mean()
    is_smooth = (
        log_counts[1:] @ log_counts[:-1] > _MIN_HISTOGRAM_CORRELATION * log_counts @ log_counts
    )
    is_bell_shaped = is_smooth and counts[0] < counts.max() / 2
    return bool(_QUANTITY_NAME_PATTERN.search(name) or not is_numbering or is_bell_shaped)
