"""Convert raw label cells to a model's class indices, for updates and evaluation."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import values

# Both sets contain terms, as `values.to_term` normalizes them.
MISSING_TERMS = values.NULL_MARKERS | {"unlabelled", "unlabeled"}
AMBIGUOUS_TERMS = values.MISSING_MARKERS.union(
    ["unknown", "unk", "missing", "undefined", "unassigned", "tbd"]
)
_EMPTY_LISTS = ("[]", "{}")  # a labeled node with no positive label, unlike a missing value
_MAX_QUOTED_CLASS_COUNT = 5
MEAN_OUTPUT_INDEX = -1  # in place of a class index: the mean of a regression's targets


class Labels(NamedTuple):
    """The labels of a batch of rows.

    Attributes:
        is_labeled: Shape (row_count,).
        values: Class indices of shape (row_count,), or a mask of shape (row_count, class_count).
            A regression has the result of `encode_numbers` instead of the mask.
    """

    is_labeled: np.ndarray
    values: np.ndarray

    def get_indicator(self, class_index: int) -> np.ndarray:
        """Return whether each row has the class `class_index`."""
        if class_index == MEAN_OUTPUT_INDEX:
            return np.asarray(self.values.mean(1))
        return self.values[:, class_index] if self.values.ndim > 1 else self.values == class_index

    def take(self, row_indices: np.ndarray) -> "Labels":
        """Return the labels of the rows at `row_indices`."""
        return Labels(self.is_labeled[row_indices], self.values[row_indices])


def parse_label_list(cell: Any, separators: str = "|;,") -> list[str] | None:
    """Return the labels that `cell` lists, or None if it is a missing value."""
    tokens = [
        text for token in values.split_list(cell, separators) if (text := values.to_text(token))
    ]
    if isinstance(cell, str):
        return tokens if tokens or cell.replace(" ", "") in _EMPTY_LISTS else None
    return tokens if tokens or hasattr(cell, "__len__") else None


def _normalize_label(label: Any) -> str:
    return values.normalize_id(values.to_term(label)).rstrip(".")


def parse_terms(names: str | None) -> set[str]:
    """Return the normalized terms in the comma-separated `names`."""
    return set(map(values.to_term, (names or "").split(","))) - {""}


class LabelParser:
    """Decides what a label means to a trained model: one of its classes, another one, or none.

    Args:
        classes: The model's classes.
        is_multilabel: Whether a cell is a list of labels.
        settings: The values of `unlabelled`, `as_class` and `label_case`, where they are set.
    """

    def __init__(
        self, classes: Sequence[Any], is_multilabel: bool, settings: Mapping[str, Any]
    ) -> None:
        self._classes = classes
        self._is_multilabel = is_multilabel
        self._index_by_text = {values.to_text(label): i for i, label in enumerate(classes)}
        self._index_by_normalized_text: dict[str, int] = {}
        if settings.get("label_case") != "keep":
            self._index_by_normalized_text = {
                _normalize_label(label): i for i, label in enumerate(classes)
            }
        missing_terms = {*MISSING_TERMS, "-1", *parse_terms(settings.get("unlabelled"))}
        if not isinstance(classes[0], str):
            missing_terms |= values.MISSING_MARKERS
        class_terms = parse_terms(settings.get("as_class"))
        self._missing_terms = missing_terms - class_terms
        self._ambiguous_terms = AMBIGUOUS_TERMS - missing_terms - class_terms

    def find_class(self, text: str) -> int | None:
        """Return the index of the class `text`, or of its variant in another case, or None."""
        if (index := self._index_by_text.get(text)) is None and text:
            return self._index_by_normalized_text.get(_normalize_label(text))
        return index

    def is_missing(self, text: str) -> bool:
        """Return whether `text`, which is no class of the model, means unlabeled."""
        return values.to_term(text) in self._missing_terms

    def is_ambiguous(self, text: str) -> bool:
        """Return whether `text`, which is no class of the model, may or may not mean unlabeled."""
        return values.to_term(text) in self._ambiguous_terms

    def split_cell(self, cell: Any) -> list[str] | None:
        """Return the labels in `cell`. That of a multi-label model may be empty, or missing."""
        if not self._is_multilabel:
            return [values.to_text(cell)]
        is_class = isinstance(cell, str) and cell in self._index_by_text
        return [cell] if is_class else parse_label_list(cell)

    def parse_cell(self, cell: Any, allow_new_classes: bool = False) -> list[int] | None:
        """Return the class indices of `cell`, or None if it has no label.

        Raises:
            ValueError: A label is neither a class nor missing. With `allow_new_classes`, it gets
                the index after the last class instead, or is missing if it is ambiguous.
        """
        texts = self.split_cell(cell)
        indices = []
        for text in texts or ():
            if (index := self.find_class(text)) is not None:
                indices.append(index)
            elif not (allow_new_classes or self.is_missing(text)):
                examples = ", ".join(map(repr, self._classes[:_MAX_QUOTED_CLASS_COUNT]))
                raise ValueError(f"is not a class of the model, such as {examples}")
            elif not (self.is_missing(text) or self.is_ambiguous(text)):
                indices.append(len(self._classes))
        return indices if indices or texts == [] else None

    def build_labels(self, index_lists: list[list[int] | None]) -> Labels:
        """Combine the results of `parse_cell`."""
        is_labeled = np.array([indices is not None for indices in index_lists], bool)
        if not self._is_multilabel:
            return Labels(is_labeled, np.array([i[0] if i else 0 for i in index_lists], np.int64))
        mask = np.zeros((len(index_lists), len(self._classes) + 1), bool)
        for row_mask, indices in zip(mask, index_lists, strict=True):
            row_mask[indices or []] = True
        return Labels(is_labeled, mask[:, :-1])
