"""Read the labels of a regression, and find the values that mark an unlabeled row."""

import logging
from collections.abc import Sequence

import numpy as np

from cmlp_dgl.config import Config
from runtime import InputError
from runtime.encoders.numeric_labels import MAX_LABEL_MAGNITUDE, NumberFormat
from runtime.errors import Argument
from runtime.modelfile.regression_head import RegressionHead

from .labels import SENTINEL_PATTERN, is_explicitly_missing
from .regression_target import RegressionTarget
from .target import EncodedLabels

log = logging.getLogger(__name__)


def check_task_settings(config: Config) -> None:
    """Raise InputError if `loss` or `multi_label` contradicts `task`."""
    regression = Argument("task", "regression")
    if config.loss and not config.is_regression:
        raise InputError(Argument("loss", config.loss), " needs ", regression, parameter="loss")
    if config.multi_label and config.is_regression:
        raise InputError(
            regression,
            " predicts one number for each row: omit ",
            Argument("multi_label", True),
            parameter="multi_label",
        )


def _find_sentinels(location: str, numbers: np.ndarray, config: Config) -> Sequence[float]:
    """Return the smallest and the largest of `numbers`, if it marks an unlabeled row.

    A candidate is -1 below other labels that start at 0 or above, or a value such as 9999 that
    repeats and lies further from the other labels than they lie from each other. It is an error
    unless `config` says what it means, or it is a -1 that continues no scale of integers from 0.
    """
    distinct_numbers, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
    sentinels = []
    for index in (0, -1) if len(distinct_numbers) > 3 else ():
        number = float(distinct_numbers[index])
        text = f"{number:.0f}"
        is_candidate = (number.is_integer() and SENTINEL_PATTERN.fullmatch(text)) or number == -1
        if not is_candidate or is_explicitly_missing(text, config) is False:
            continue
        others = np.delete(distinct_numbers, index)
        is_minus_one = number == -1 and others[0] >= 0
        if is_minus_one and (others[0] > 0 or (others != others.round()).any()):
            log.warning(
                "%s: treating -1 as unlabeled, in %d rows; %s keeps it as a label",
                location,
                counts[index],
                Argument("as_class", text),
            )
            sentinels.append(number)
        elif is_minus_one or (counts[index] > 1 and np.abs(others - number).min() > np.ptp(others)):
            raise InputError(
                f"{location}: the label {text}, in {counts[index]:,} rows, lies outside all others "
                "and may mean unlabeled. Set ",
                Argument("unlabelled", text),
                ", or keep it with ",
                Argument("as_class", text),
                value=number,
            )
    return sentinels


def encode_numeric_labels(
    location: str, numbers: np.ndarray, number_format: NumberFormat, config: Config
) -> EncodedLabels:
    """Return a regression's labels, as one class until they are fitted to the split.

    Args:
        location: The file and column, which prefixes messages.
        numbers: Each row's label, or NaN.
        number_format: How they were parsed.
        config: The `loss` and `as_class` settings.

    Raises:
        InputError: A label is ambiguous, or there are fewer than two distinct ones.
    """
    sentinels = _find_sentinels(location, numbers, config)
    numbers = np.where(np.isin(numbers, sentinels), np.nan, numbers) + 0.0  # without -0.0
    labeled_numbers = numbers[~np.isnan(numbers)]
    if not len(labeled_numbers) or not np.ptp(labeled_numbers):
        reason = f"every label is {labeled_numbers[0]:g}" if len(labeled_numbers) else "no label"
        raise InputError(f"{location}: {reason}. A regression needs labels that differ")
    head = RegressionHead(
        edges=[],
        loss=config.loss or "mse",
        number_format=number_format._replace(missing_numbers=sentinels),
    )
    class_indices = np.where(np.isnan(numbers), -1, 0)
    return EncodedLabels(class_indices, ["labeled"], RegressionTarget(numbers, head))


def read_number_array(name: str, raw_labels: np.ndarray, config: Config) -> np.ndarray:
    """Return `raw_labels` as float64 of shape (node_count,), with NaN for an unlabeled node.

    Raises:
        InputError: They are not one number for each node, or one is infinite.
    """
    if raw_labels.dtype.kind not in "fiub" or raw_labels.size != len(raw_labels):
        raise InputError(
            f"{name}: a regression needs one number for each node, got labels of dtype "
            f"{raw_labels.dtype} and shape {raw_labels.shape}"
        )
    numbers = raw_labels.astype(np.float64).ravel()
    if (is_invalid := np.abs(numbers) > MAX_LABEL_MAGNITUDE).any():
        row = int(is_invalid.argmax())
        raise InputError(
            f"{name}: node {row} has the label {numbers[row]:g}; expected a finite number, or NaN "
            "for an unlabeled node",
            row=row,
        )
    missing_numbers = NumberFormat().list_missing_numbers(config.unlabelled)
    return np.where(np.isin(numbers, missing_numbers), np.nan, numbers)
