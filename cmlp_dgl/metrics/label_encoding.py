"""Encode the labels of a file or a dataset as a trained model's class indices, or as numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cmlp_dgl.config import Config
from cmlp_dgl.data.dataset import Dataset
from cmlp_dgl.data.labels import make_ambiguous_label_error
from cmlp_dgl.data.regression_target import RegressionTarget
from cmlp_dgl.data.tables import arrow_columns
from cmlp_dgl.data.target import EncodedLabels, MultilabelTarget, SingleLabelTarget
from runtime import InputError, Predictor
from runtime.encoders import values
from runtime.encoders.cells import parse_cells
from runtime.encoders.columnar import decode_arrow_array
from runtime.encoders.columnar.arrays import parse_to_float64
from runtime.encoders.labels import LabelParser
from runtime.errors import Argument
from runtime.modelfile.model import Label
from runtime.modelfile.regression_head import RegressionHead

_MISSING_LABEL = -1
_MAX_EXAMPLE_COUNT = 5  # labels, and classes, quoted in an error message
_TARGET_NAME_BY_HEAD_KIND = {
    spec.head_kind: spec.name for spec in (SingleLabelTarget, MultilabelTarget, RegressionTarget)
}


class LabelEncoder:
    """Maps labels to a model's class indices, in the form that the scorers take.

    A class that the model lacks gets its own code, in order of first appearance: -1, -2, ... for
    single labels, or an additional column of a multi-label mask.

    Args:
        classes: The model's classes.
        config: Determines which values are missing labels, and whether case matters.
        is_multilabel: Whether a cell of a column lists labels.
    """

    def __init__(self, classes: list[Label], config: Config, is_multilabel: bool = False) -> None:
        self._is_multilabel = is_multilabel
        self._parser = LabelParser(classes, True, vars(config))
        self._index_by_text = {values.to_text(label): i for i, label in enumerate(classes)}
        self._model_class_count = len(classes)
        self._total_class_count = len(classes)  # grows with each class that the model lacks
        self._has_matched_model_class = False

    def encode_column(self, name: str, column: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return (labeled_mask, labels) for the Arrow array `column`."""
        texts, text_indices = arrow_columns.factorize_text(column)
        encode = self.encode_multilabel_cells if self._is_multilabel else self.encode_cells
        labeled_mask, labels = encode(texts)
        return labeled_mask[text_indices], labels[text_indices]

    def encode_cells(self, cells: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        """Return (labeled_mask, labels), both of shape (len(cells),), for single-label cells."""
        texts = list(map(values.to_text, cells))
        index_by_text = {text: self._resolve_class_index(text) for text in dict.fromkeys(texts)}
        class_indices = np.array([index_by_text[text] for text in texts], np.int64)
        return class_indices >= 0, self._negate_unknown_classes(class_indices)

    def encode_multilabel_cells(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return (labeled_mask, label_matrix) for cells that each hold a list of labels.

        Their shapes are (len(texts),) and (len(texts), number of classes seen so far). An
        explicitly empty list counts as labeled.
        """
        label_lists = list(map(self._parser.split_cell, texts))
        index_lists = [
            [index for label in labels or () if (index := self._resolve_class_index(label)) >= 0]
            for labels in label_lists
        ]
        label_matrix = np.zeros((len(texts), self._total_class_count), bool)
        for row_mask, class_indices in zip(label_matrix, index_lists, strict=True):
            row_mask[class_indices] = True
        is_empty_list = np.array([labels == [] for labels in label_lists], bool)
        return label_matrix.any(1) | is_empty_list, label_matrix

    def encode_node_labels(self, labels: EncodedLabels) -> np.ndarray:
        """Convert a dataset's labels to (node_count,) class indices, or to a multi-label mask.

        The result for an unlabeled node is arbitrary.
        """
        class_indices = np.array(
            [
                self._resolve_class_index(values.to_text(label), is_class=True)
                for label in labels.classes
            ]
        )
        codes = self._negate_unknown_classes(class_indices)
        return labels.target.map_classes(labels.class_indices, codes, self._model_class_count)

    def check_any_label_matched(self, location: str) -> None:
        """Raise InputError, prefixed with `location`, if no label so far is a class of the model.

        Such labels are in another format than in training, or come from the wrong column.
        """
        if self._total_class_count == self._model_class_count or self._has_matched_model_class:
            return
        quoted_labels = list(map(repr, self._index_by_text))
        class_examples = ", ".join(quoted_labels[: self._model_class_count][:_MAX_EXAMPLE_COUNT])
        label_examples = ", ".join(quoted_labels[self._model_class_count :][:_MAX_EXAMPLE_COUNT])
        raise InputError(
            f"{location}: none of the labels, such as {label_examples}, is a class of the model. "
            f"Write them like its classes, such as {class_examples}, or select another column "
            "with ",
            Argument("label"),
            parameter="label",
        )

    def _resolve_class_index(self, text: str, *, is_class: bool = False) -> int:
        """Return the index of the class `text`, registering it if it is new, or `_MISSING_LABEL`.

        With `is_class`, a non-empty `text` is never treated as a missing-value marker.
        """
        if not text:
            return _MISSING_LABEL
        class_index = self._index_by_text.get(text, self._parser.find_class(text))
        if class_index is not None:
            self._has_matched_model_class |= class_index < self._model_class_count
            return class_index
        if not is_class and self._parser.is_missing(text):
            return _MISSING_LABEL
        if not is_class and self._parser.is_ambiguous(text):
            description = f"the label {text!r} may be a class that the model lacks,"
            raise make_ambiguous_label_error(description, text)
        class_index = self._total_class_count
        self._index_by_text[text] = class_index
        self._total_class_count += 1
        return class_index

    def _negate_unknown_classes(self, class_indices: np.ndarray) -> np.ndarray:
        """Map the indices past the model's last class to -1, -2, ..."""
        class_count = self._model_class_count
        return np.where(class_indices < class_count, class_indices, class_count - 1 - class_indices)


class NumericLabelEncoder:
    """Reads the labels of a regression with `head`. The methods are those of `LabelEncoder`.

    They raise RowError for a cell that is neither a number nor missing.
    """

    def __init__(self, head: RegressionHead, config: Config) -> None:
        self._parse_label = head.number_format.build_parser(config.unlabelled)

    def encode_column(self, name: str, column: Any) -> tuple[np.ndarray, np.ndarray]:
        numbers = parse_to_float64(name, decode_arrow_array(column), self._parse_label)
        return ~np.isnan(numbers), numbers

    def encode_cells(self, cells: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        numbers = np.array(parse_cells("labels", cells, self._parse_label), np.float64)
        return ~np.isnan(numbers), numbers

    def check_any_label_matched(self, location: str) -> None:
        """Do nothing, since any number is a valid label."""


def create_column_encoder(
    predictor: Predictor, config: Config
) -> LabelEncoder | NumericLabelEncoder:
    """Return the encoder of a file's labels."""
    if isinstance(predictor.head, RegressionHead):
        return NumericLabelEncoder(predictor.head, config)
    return LabelEncoder(predictor.classes, config, predictor.head.is_multilabel)


def encode_dataset_labels(predictor: Predictor, dataset: Dataset) -> np.ndarray:
    """Return `LabelEncoder.encode_node_labels` for `dataset` and the classes of `predictor`.

    Raises:
        InputError: The two have different kinds of target.
    """
    if predictor.head.kind != dataset.target.head_kind:
        raise InputError(
            f"the model is {_TARGET_NAME_BY_HEAD_KIND[predictor.head.kind]}, but {dataset.name} is "
            f"{dataset.target.name}"
        )
    config = Config(label_case=predictor.training.get("config", {}).get("label_case"))
    labels = EncodedLabels(dataset.labels, dataset.classes, dataset.target)
    return LabelEncoder(predictor.model.classes, config).encode_node_labels(labels)
