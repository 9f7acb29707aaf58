"""Detect target leakage: a single column that predicts the training labels almost perfectly."""

from collections import Counter
from typing import Any, Literal

import numpy as np

from runtime.encoders import values
from runtime.encoders.base import Encoder
from runtime.encoders.category import CategoryEncoder
from runtime.encoders.cells import parse_cells
from runtime.encoders.scalars import ScalarEncoder
from runtime.encoders.terms import TermEncoder

_MIN_ROW_COUNT = 20  # with fewer labeled rows, no leakage is reported
# A column leaks if it eliminates this fraction of the errors of predicting the majority class.
_MIN_ERROR_REDUCTION = 0.98
# A copy in another unit deviates from a multiple of a regression's label by at most this fraction
# of the label's interquartile range.
_MAX_ROUNDING_ERROR = 1e-4
_MIN_RANK_CORRELATION = 0.999

type Leakage = Literal["label_copy", "predictive"] | None


def detect_leakage(encoder: Encoder, cells: list[Any], labels: np.ndarray) -> Leakage:
    """Return how a column leaks the label, or None if it does not.

    Args:
        encoder: The column's fitted encoder.
        cells: The column's cells in training rows.
        labels: The class indices of those rows, shape (row_count,).

    Returns:
        "label_copy" if the column is the label under other names: it has about one value for each
        class. "predictive" if it determines the label by thresholds, by repeated values or by one
        term for each class.
    """
    row_count = len(labels)
    class_sizes = np.bincount(labels)
    max_error_count = (1 - _MIN_ERROR_REDUCTION) * (row_count - class_sizes.max())
    if row_count < _MIN_ROW_COUNT or not isinstance(encoder, ScalarEncoder | TermEncoder):
        return None
    if isinstance(encoder, TermEncoder) and not isinstance(encoder, CategoryEncoder):
        error_count = _count_best_term_errors(encoder, cells, labels)
        return "predictive" if error_count <= max_error_count else None

    # Predict the majority label of each distinct value.
    is_ordered = isinstance(encoder, ScalarEncoder)
    parser = encoder.build_parser() if is_ordered else values.to_term
    parsed_cells: Any = parse_cells(encoder.name, cells, parser)
    value_indices = np.unique(parsed_cells, return_inverse=True)[1]
    pairs, pair_counts = np.unique(np.stack([value_indices, labels]), axis=1, return_counts=True)
    value_count = value_indices.max() + 1
    majority_counts = np.zeros(value_count, int)
    np.maximum.at(majority_counts, pairs[0], pair_counts)
    if row_count - majority_counts.sum() > max_error_count:
        return None
    class_count = int(np.count_nonzero(class_sizes))
    if value_count <= min(class_count + 1, row_count / 4):
        return "label_copy"
    # Nearly unique values fit any labels, so require a few thresholds, or values that repeat.
    if is_ordered:
        label_change_count = np.count_nonzero(np.diff(labels[value_indices.argsort(kind="stable")]))
        return "predictive" if label_change_count < class_count + max_error_count else None
    return "predictive" if value_count <= row_count / 4 else None


def detect_numeric_leakage(
    encoder: Encoder, cells: list[Any], bin_indices: np.ndarray, numbers: np.ndarray
) -> Leakage:
    """Return `detect_leakage` for a regression, whose labels `numbers` lie in `bin_indices`.

    A copy determines the exact number: it is a multiple of the label, or renames its few values. A
    column that only determines the bin or the rank is "predictive".
    """
    row_count = len(numbers)
    if row_count < _MIN_ROW_COUNT:
        return None
    _, value_indices, value_counts = np.unique(numbers, return_inverse=True, return_counts=True)
    has_few_values = len(value_counts) <= row_count / 4
    if has_few_values and detect_leakage(encoder, cells, value_indices) == "label_copy":
        return "label_copy"
    if isinstance(encoder, ScalarEncoder):
        column = np.array(parse_cells(encoder.name, cells, encoder.build_parser()), np.float64)
        max_error_count = (1 - _MIN_ERROR_REDUCTION) * (row_count - value_counts.max())
        if _count_multiple_errors(column, numbers) <= max_error_count:
            return "label_copy"
        if _has_same_ranks(column, numbers):
            return "predictive"
    return detect_leakage(encoder, cells, bin_indices) and "predictive"


def _count_multiple_errors(column: np.ndarray, numbers: np.ndarray) -> int:
    """Count the `numbers` that differ from `column` times their median ratio to it."""
    is_divisor = np.isfinite(column) & (column != 0)
    if not is_divisor.any():
        return len(numbers)
    tolerance = _MAX_ROUNDING_ERROR * np.ptp(np.quantile(np.unique(numbers), [0.25, 0.75]))
    with np.errstate(all="ignore"):
        errors = np.abs(numbers - column * np.median(numbers[is_divisor] / column[is_divisor]))
    return len(numbers) - int(np.count_nonzero(errors <= tolerance))


def _has_same_ranks(column: np.ndarray, numbers: np.ndarray) -> bool:
    """Return whether `column` orders the rows almost as `numbers` do, or in reverse."""
    if not np.isfinite(column).all() or column.min() == column.max():
        return False
    column_ranks, ranks = (np.sort(array).searchsorted(array) for array in (column, numbers))
    # Ties of a frequent label, such as 0, would dominate the correlation.
    if np.bincount(ranks).max() > len(numbers) / 2:
        return False
    return bool(abs(np.corrcoef(column_ranks, ranks)[0, 1]) > _MIN_RANK_CORRELATION)


def _count_best_term_errors(encoder: TermEncoder, cells: list[Any], labels: np.ndarray) -> int:
    """Sum, over classes, the false positives and negatives of the term that best indicates each."""
    terms_by_row = encoder.tokenize_cells(cells)
    total_counts = Counter(term for terms in terms_by_row for term in terms)
    error_count = 0
    for label in np.unique(labels):
        class_rows = np.flatnonzero(labels == label)
        class_counts = Counter(term for row in class_rows for term in terms_by_row[row])
        term_error_counts = (
            len(class_rows) + total_counts[term] - 2 * count for term, count in class_counts.items()
        )
        error_count += min(term_error_counts, default=len(class_rows))
    return error_count
