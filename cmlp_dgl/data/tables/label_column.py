"""Encode a node table's label column as class indices, for single-label classification."""

import re
from typing import Any

import numpy as np
import pyarrow as pa

from cmlp_dgl.config import Config
from cmlp_dgl.data import labels
from cmlp_dgl.data.quantity_detection import check_not_quantity
from runtime import InputError
from runtime.encoders import values
from runtime.errors import Argument
from runtime.modelfile.model import Label

from . import arrow_columns
from .arrow_columns import ArrowColumn

# A quantity has numbers in this fraction of its distinct labels. The rest may be like "90+".
_MIN_NUMBER_FRACTION = 0.9
_ZERO_PADDED_PATTERN = re.compile(r"0\d+")
# An integer without leading zeros, such as 7 or 7.0. Captures it without the decimals.
# 7,000 does not match, because it may be 7 or 7000.
_INTEGER_PATTERN = re.compile(r"([-+]?(?:0|[1-9]\d{0,17}))(?!,000$)(?:[.,]0+)?")


def _check_single_label(location: str, label_values: list[Any], value_indices: np.ndarray) -> None:
    """Raise `InputError` if one of the distinct `label_values` is a list of labels."""
    value_set = set(label_values)
    for index, label in enumerate(label_values):
        items = [str(item).strip() for item in values.split_list(label)]
        if len(items) > 1 and (label[0] in "[{" or "|" in label or value_set.issuperset(items)):
            row = int(np.argmax(value_indices == index))
            raise InputError(
                f"{location}, data row {row + 1}: {label[:60]!r} holds several labels. Set ",
                Argument("multi_label", True),
                ", or keep one label in each cell",
                parameter="multi_label",
                value=label,
                row=row,
            )


def _check_not_quantity(
    location: str, name: str, texts: list[str], counts: np.ndarray, config: Config
) -> None:
    """Call `check_not_quantity` if the distinct `texts` are numbers, apart from a few remarks."""
    numbers = np.array(list(map(labels.parse_finite_number, texts)), np.float64)
    is_number = ~np.isnan(numbers)
    is_zero_padded = any(map(_ZERO_PADDED_PATTERN.fullmatch, texts))
    if is_number.sum() > max(1, _MIN_NUMBER_FRACTION * len(texts)) and not is_zero_padded:
        check_not_quantity(location, name, numbers[is_number], counts[is_number], config)


def encode_label_column(
    location: str,
    name: str,
    column: ArrowColumn,
    split_assignments: np.ndarray | None,
    config: Config,
    *,
    is_typed: bool,
) -> tuple[np.ndarray, list[Label]]:
    """Return each row's class index, -1 if it is unlabeled, and the classes as the user wrote them.

    Args:
        location: The table and column, for messages.
        name: The column's name.
        column: The label cells.
        split_assignments: Each row's split, if the table has a predefined split.
        config: The `unlabelled`, `as_class` and `label_case` settings.
        is_typed: Whether the source has types. If not, text such as "7" becomes the class 7.

    Raises:
        InputError: The labels are a quantity, nearly unique, lists, ambiguous or of one class.
    """
    texts, value_indices = arrow_columns.factorize_text(column)
    value_counts = np.bincount(value_indices, minlength=len(texts))
    is_in_split = labels.mark_values_in_split(value_indices, len(texts), split_assignments)
    is_missing = labels.detect_missing_labels(location, texts, value_counts, config, is_in_split)
    label_values: list[Any] = [None if is_missing[i] else text for i, text in enumerate(texts)]
    class_texts = list(filter(None, label_values))
    class_counts = value_counts[~np.array(is_missing)]
    labeled_count = int(class_counts.sum())
    _check_not_quantity(location, name, class_texts, class_counts, config)
    if pa.types.is_boolean(column.type):
        label_values = [text and text == "true" for text in label_values]
    elif len(class_texts) > 1 and all(
        labels.parse_finite_number(text) is not None for text in class_texts
    ):
        is_string_typed = is_typed and arrow_columns.is_text(column)
        if not is_string_typed and all(map(_INTEGER_PATTERN.fullmatch, class_texts)):
            label_values = [
                text and int(_INTEGER_PATTERN.sub(r"\1", text)) for text in label_values
            ]
        elif pa.types.is_floating(column.type):
            label_values = [text and float(text) for text in label_values]
    else:
        _check_single_label(location, label_values, value_indices)
        if len(class_texts) > max(20, 0.8 * labeled_count):
            raise InputError(
                f"{location} has {len(class_texts):,} distinct values in {labeled_count:,} rows, "
                "so it has no classes to learn. Name another column with ",
                Argument("label"),
                parameter="label",
            )
        label_values = labels.merge_label_variants(location, label_values, value_counts, config)
    return labels.encode_labels(location, label_values, value_indices)
