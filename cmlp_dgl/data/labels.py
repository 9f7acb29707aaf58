"""Decide which label values are classes and which mark an unlabeled node, and encode them.

Tables, arrays and graphs all use these rules.
"""

import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from cmlp_dgl.config import Config
from cmlp_dgl.support.name_lists import parse_name_list
from runtime import InputError, limits
from runtime.encoders import values
from runtime.encoders.labels import AMBIGUOUS_TERMS, MISSING_TERMS
from runtime.errors import Argument
from runtime.modelfile.model import Label

from .quantity_detection import check_not_quantity

log = logging.getLogger(__name__)

SENTINEL_PATTERN = re.compile(r"-9+|-100|999+|255")
_MIN_SENTINEL_DISTANCE = 5  # a sentinel that is closer than this to another label is a class
_MIN_UNLABELED_FRACTION = 0.8  # -1 beside 0 and 1 means unlabeled if this fraction of rows has it
# A case variant that reaches both bounds is too frequent to merge without `label_case`.
_MIN_FREQUENT_VARIANT_FRACTION = 0.1  # of the rows with this variant or the most frequent one
_MIN_FREQUENT_VARIANT_ROW_COUNT = 5


def parse_finite_number(text: str) -> float | None:
    """Return `text` as a float, or None if it is non-numeric, non-finite or censored ("<5")."""
    try:
        number = values.parse_number(text, "comma" if "," in text else "")
    except ValueError:
        return None
    return number if np.isfinite(number) and not values.is_censored_number(text) else None


def make_ambiguous_label_error(description: str, label: str) -> InputError:
    """Return the error for a `label` that may mean unlabeled, which starts with `description`."""
    return InputError(
        f"{description} or may mean unlabeled. Set ",
        Argument("unlabelled", label),
        " or ",
        Argument("as_class", label),
        value=label,
    )


def is_explicitly_missing(label: str, config: Config) -> bool | None:
    """Return whether `label` means unlabeled by `config` or `MISSING_TERMS`; None if undecided."""
    term = values.to_term(label)
    if term in map(values.to_term, parse_name_list(config.as_class)):
        return False
    if term in MISSING_TERMS or term in map(values.to_term, parse_name_list(config.unlabelled)):
        return True
    return None


def _infer_is_missing(
    term: str, number_by_term: dict[str, float | None], *, is_dominant: bool
) -> bool | None:
    """Return whether the other labels show that `term` means unlabeled; None if it is ambiguous.

    Args:
        term: A label, as `values.to_term` returns it.
        number_by_term: The labels that may be classes, each with its number or None.
        is_dominant: Whether `term` is in at least `_MIN_UNLABELED_FRACTION` of the rows.
    """
    if term in AMBIGUOUS_TERMS:
        has_numeric_classes = len(number_by_term) > 1 and None not in number_by_term.values()
        if term == "." and not has_numeric_classes:  # such as a part-of-speech tag
            return False
        return True if term in values.MISSING_MARKERS and has_numeric_classes else None
    if term != "-1" and not SENTINEL_PATTERN.fullmatch(term):
        return False
    others = [number for other, number in number_by_term.items() if other != term]
    if len(others) < 2:
        return False
    other_numbers = [number for number in others if number is not None]
    if term == "-1":
        if any(number < 0 for number in other_numbers):
            return False
        return True if is_dominant or set(others) != {0, 1} else None  # -1, 0, 1 may be a scale
    is_close = any(abs(number - float(term)) < _MIN_SENTINEL_DISTANCE for number in other_numbers)
    return False if is_close else None


def detect_missing_labels(
    location: str,
    distinct_labels: Sequence[str],
    counts: np.ndarray,
    config: Config,
    is_in_split: np.ndarray | None,
) -> list[bool]:
    """Return, for each of `distinct_labels`, whether it marks an unlabeled node.

    The settings decide first. A value such as -1, 999 or "unknown" is then judged by the other
    labels, and finally counts as missing if no node of a predefined split has it.

    Args:
        location: The file and column, which prefixes messages.
        distinct_labels: The distinct labels, as strings.
        counts: The row count of each of `distinct_labels`.
        config: The `unlabelled` and `as_class` settings.
        is_in_split: The result of `mark_values_in_split`.

    Raises:
        InputError: A label remains ambiguous.
    """
    decisions = [is_explicitly_missing(label, config) for label in distinct_labels]
    terms = list(map(values.to_term, distinct_labels))
    class_terms = {
        term
        for term, is_missing in zip(terms, decisions, strict=True)
        if not is_missing and term not in AMBIGUOUS_TERMS
    }
    number_by_term = {term: parse_finite_number(term) for term in class_terms}
    min_dominant_count = _MIN_UNLABELED_FRACTION * counts.sum()
    missing_flags = []
    for i, (label, is_missing) in enumerate(zip(distinct_labels, decisions, strict=True)):
        if is_missing is None:
            is_dominant = counts[i] >= min_dominant_count
            is_missing = _infer_is_missing(terms[i], number_by_term, is_dominant=is_dominant)
        if is_missing is None and (is_in_split is None or is_in_split[i]):
            raise make_ambiguous_label_error(
                f"{location}: the label {label!r}, in {int(counts[i]):,} rows, may be a class",
                label,
            )
        missing_flags.append(is_missing is not False)
    for label, count, is_missing in zip(distinct_labels, counts, missing_flags, strict=True):
        if is_missing and label:
            log.info(
                "%s: treating %r as unlabeled, in %d rows; %s keeps it as a class",
                location,
                label,
                count,
                Argument("as_class"),
            )
    return missing_flags


def merge_label_variants(
    location: str, distinct_labels: list[Any], counts: np.ndarray, config: Config
) -> list[Any]:
    """Replace each label by its most frequent variant, unless `config.label_case` is "keep".

    Variants differ in case or trailing periods, like "Shop", "shop" and "shop.". Single letters
    keep their case.

    Args:
        location: The file and column, which prefixes messages.
        distinct_labels: Strings, with None for missing values.
        counts: The row count of each of `distinct_labels`.
        config: The `label_case` setting.

    Raises:
        InputError: Two variants are both frequent, and `label_case` is not set.
    """
    if config.label_case == "keep":
        return distinct_labels
    keys = [
        values.to_term(label).rstrip(".") if label and len(label) > 1 else label
        for label in distinct_labels
    ]
    canonical_index_by_key = {keys[i]: i for i in counts.argsort(kind="stable")}
    for i, key in enumerate(keys):
        if key and (canonical_index := canonical_index_by_key[key]) != i:
            variant = distinct_labels[i]
            canonical_label = distinct_labels[canonical_index]
            min_frequent_count = max(
                _MIN_FREQUENT_VARIANT_FRACTION * (counts[i] + counts[canonical_index]),
                _MIN_FREQUENT_VARIANT_ROW_COUNT,
            )
            if counts[i] >= min_frequent_count and config.label_case is None:
                raise InputError(
                    f"{location}: the labels {canonical_label!r} and {variant!r} are both "
                    "frequent. Set ",
                    Argument("label_case", "merge"),
                    " if they are one class, or ",
                    Argument("label_case", "keep"),
                    " if they are two",
                    parameter="label_case",
                )
            log.warning("%s: %r is read as %r", location, variant, canonical_label)
    return [distinct_labels[canonical_index_by_key[key]] for key in keys]


def encode_labels(
    location: str, distinct_labels: list[Any], label_indices: np.ndarray
) -> tuple[np.ndarray, list[Label]]:
    """Return each row's class index (-1 if unlabeled) and the sorted class values.

    Args:
        location: The file and column, which prefixes the errors of `check_classes`.
        distinct_labels: Class values, with None for missing values. Equal values share a class.
        label_indices: Each row's index into `distinct_labels`, shape (row_count,).
    """
    classes = sorted({label for label in distinct_labels if label is not None})
    index_by_class = {label: i for i, label in enumerate(classes)}
    lookup_table = np.array([index_by_class.get(label, -1) for label in distinct_labels], np.int64)
    class_indices = lookup_table[label_indices]
    check_classes(location, classes)
    return class_indices, classes


def check_classes(location: str, classes: list[Any]) -> None:
    """Raise InputError if `classes` are fewer than two, or over the limit."""
    if len(classes) < 2:
        reason = f"only one class, {classes[0]!r}" if classes else "no labeled node"
        raise InputError(f"{location}: {reason}. A classifier needs labels of two classes or more")
    limits.check_limit(f"{location}: classes", len(classes), limits.MAX_CLASS_COUNT)


def mark_values_in_split(
    value_indices: np.ndarray, value_count: int, assignments: np.ndarray | None
) -> np.ndarray | None:
    """Return, for each distinct value, whether a train, validation or test row has it.

    Args:
        value_indices: Each row's index among the distinct values, shape (row_count,).
        value_count: The number of distinct values.
        assignments: Each row's predefined split id. If None, the result is None.
    """
    if assignments is None:
        return None
    return np.bincount(value_indices[assignments > 0], minlength=value_count) > 0


def encode_label_array(
    name: str, raw_labels: np.ndarray, assignments: np.ndarray | None, config: Config
) -> tuple[np.ndarray, list[Label]]:
    """Return each node's class index (-1 if unlabeled) and the sorted class values.

    Args:
        name: The dataset's name or path, which prefixes messages.
        raw_labels: Numbers or strings of shape (node_count,) or (node_count, 1), or a one-hot
            matrix, in which a row of zeros is unlabeled.
        assignments: Each node's predefined split id, if the data has a split.
        config: The `unlabelled`, `as_class` and `label_case` settings.

    Raises:
        InputError: The shape, the dtype or the classes are invalid, or a label is ambiguous.
    """
    if raw_labels.ndim == 2 and raw_labels.shape[1] == 1:
        raw_labels = raw_labels[:, 0]
    elif raw_labels.ndim == 2 and _is_one_hot(raw_labels):
        raw_labels = np.where(raw_labels.any(axis=1), raw_labels.argmax(axis=1), np.nan)
    if raw_labels.ndim != 1:
        raise InputError(
            f"{name}: labels have shape {raw_labels.shape}; expected one label per node, or a "
            "matrix of 0 and 1"
        )
    if raw_labels.dtype.kind not in "USfiub":
        raise InputError(
            f"{name}: labels have dtype {raw_labels.dtype}; expected numbers or strings"
        )
    is_text = raw_labels.dtype.kind in "US"
    distinct_values, label_indices, counts = np.unique(
        raw_labels.astype(str) if is_text else raw_labels, return_inverse=True, return_counts=True
    )
    if not is_text and len(distinct_values) > 2:
        is_label = np.isfinite(distinct_values) & (distinct_values != -1)
        check_not_quantity(name, "", distinct_values[is_label], counts[is_label], config)
        check_classes(name, distinct_values[np.isfinite(distinct_values)].tolist())
    labels = [None if label in (np.inf, -np.inf) else label for label in distinct_values.tolist()]
    label_texts = list(map(values.to_text, labels))
    is_in_split = mark_values_in_split(label_indices, len(labels), assignments)
    is_missing = detect_missing_labels(name, label_texts, counts, config, is_in_split)
    labels = [None if is_missing[i] else label for i, label in enumerate(labels)]
    is_float = raw_labels.dtype.kind == "f"
    if is_text:
        labels = merge_label_variants(name, labels, counts, config)
    elif is_float and all(label is None or label.is_integer() for label in labels):
        labels = [None if label is None else int(label) for label in labels]
    return encode_labels(name, labels, label_indices)


def _is_one_hot(matrix: np.ndarray) -> bool:
    return bool(np.isin(matrix, (0, 1)).all() and matrix.sum(axis=1).max(initial=0) == 1)
