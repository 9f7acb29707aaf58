"""Encode multi-label targets, from a multi-hot matrix or from cells that list labels."""

from typing import Any

import numpy as np

from cmlp_dgl.config import Config
from cmlp_dgl.support import memory
from runtime import InputError
from runtime.encoders.labels import parse_label_list
from runtime.modelfile.model import Label

from . import labels
from .target import EncodedLabels, MultilabelTarget


def _build_encoded_labels(
    location: str, label_matrix: np.ndarray, labeled_mask: np.ndarray, classes: list[Label]
) -> EncodedLabels:
    """Validate `classes`, and take each labeled node's rarest label as its class index."""
    labels.check_classes(location, classes)
    rarest_first = label_matrix.sum(0).argsort(kind="stable")
    rarest_indices = rarest_first[label_matrix[:, rarest_first].argmax(1)]
    class_indices = np.where(labeled_mask, rarest_indices, -1)
    return EncodedLabels(class_indices, classes, MultilabelTarget(label_matrix))


def is_multilabel_matrix(raw_labels: np.ndarray, config: Config) -> bool:
    """Return `config.multi_label` if it is set, otherwise whether a row has more than one 1."""
    is_numeric_matrix = raw_labels.ndim == 2 and raw_labels.dtype.kind in "fiub"
    if config.multi_label is not None or not is_numeric_matrix:
        return bool(config.multi_label)
    return bool((raw_labels == 1).sum(1).max(initial=0) > 1)


def encode_label_matrix(name: str, raw_labels: np.ndarray) -> EncodedLabels:
    """Encode a multi-hot matrix of shape (node_count, class_count), whose classes are its columns.

    A row of -1 or NaN is unlabeled. A row of zeros is labeled, and negative for every class.
    Raises InputError, prefixed with `name`, for any other shape or value.
    """
    if raw_labels.ndim != 2 or raw_labels.dtype.kind not in "fiub":
        raise InputError(
            f"{name}: multi-label targets must be a (node_count, class_count) matrix of 0 and 1, "
            f"got dtype {raw_labels.dtype} and shape {raw_labels.shape}"
        )
    labeled_mask = np.asarray(np.isin(raw_labels, (0, 1)).all(1))
    unlabeled_mask = (np.isnan(raw_labels) | (raw_labels.astype(np.float32) == -1)).all(1)
    if not (is_valid := labeled_mask | unlabeled_mask).all():
        row = int(is_valid.argmin())
        raise InputError(
            f"{name}: row {row} of the labels must contain only 0 and 1 or, for an unlabeled "
            "node, only -1 or NaN",
            value=raw_labels[row].tolist(),
            row=row,
        )
    label_matrix = (raw_labels == 1) & labeled_mask[:, None]
    return _build_encoded_labels(name, label_matrix, labeled_mask, list(range(raw_labels.shape[1])))


def detect_separators(cells: list[str]) -> str:
    """Return the characters that separate labels. If | or ; occurs, a comma is not one of them."""
    return next((char for char in "|;" if any(char in cell for cell in cells)), "|;,")


def encode_label_cells(
    location: str, distinct_cells: list[str], cell_indices: np.ndarray, config: Config
) -> EncodedLabels:
    """Encode a table column whose cells list labels, such as "a|b".

    Args:
        location: The file and column, which prefixes messages.
        distinct_cells: The column's distinct strings.
        cell_indices: Each row's index into `distinct_cells`, shape (row_count,).
        config: The `unlabelled`, `as_class` and `label_case` settings.

    Raises:
        InputError: A label is ambiguous, the classes are invalid, or the label matrix would not
            fit in memory.
    """
    separators = detect_separators(distinct_cells)
    token_lists = [parse_label_list(cell, separators) for cell in distinct_cells]
    count_by_token: dict[str, int] = {}
    for token_list, row_count in zip(token_lists, np.bincount(cell_indices).tolist(), strict=True):
        for token in token_list or ():
            count_by_token[token] = count_by_token.get(token, 0) + row_count
    tokens = list(count_by_token)
    counts = np.array(list(count_by_token.values()), int)

    is_missing = labels.detect_missing_labels(location, tokens, counts, config, None)
    class_tokens = [None if is_missing[i] else token for i, token in enumerate(tokens)]
    token_labels: list[Any] = labels.merge_label_variants(location, class_tokens, counts, config)
    if all(label is None or _is_canonical_integer(label) for label in token_labels):
        token_labels = [label and int(label) for label in token_labels]
    classes = sorted({label for label in token_labels if label is not None})

    memory.require_memory(
        len(cell_indices) * len(classes), f"{location}: the matrix of {len(classes):,} labels"
    )
    index_by_class = {label: i for i, label in enumerate(classes)}
    index_by_token = {
        token: index_by_class[label]
        for token, label in zip(tokens, token_labels, strict=True)
        if label is not None
    }
    label_matrix = np.zeros((len(distinct_cells), len(classes)), bool)
    for matrix_row, token_list in zip(label_matrix, token_lists, strict=True):
        indices = [index_by_token[token] for token in token_list or () if token in index_by_token]
        matrix_row[indices] = True
    labeled_mask = label_matrix.any(1) | np.array([token_list == [] for token_list in token_lists])
    return _build_encoded_labels(
        location, label_matrix[cell_indices], labeled_mask[cell_indices], classes
    )


def _is_canonical_integer(text: str) -> bool:
    """Return whether `text` is a non-negative integer that round-trips, unlike "007"."""
    return text.isdecimal() and str(int(text)) == text
