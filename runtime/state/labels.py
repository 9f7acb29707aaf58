"""Read the labels of an update, from a column of records or from a separate argument."""

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ..encoders.cells import parse_cells
from ..encoders.labels import LabelParser, Labels
from ..encoders.numeric_labels import NumericLabelParser
from ..errors import InputError, RowError
from ..history.fields import extract_cells, parse_distinct
from ..modelfile.model import ModelFile
from ..modelfile.regression_head import RegressionHead
from .row_reader import check_row_count

_HASHABLE_TYPES = (str, int, bool, float, type(None))


class LabelReader:
    """Converts labels to the classes of `model`.

    Args:
        model: The model, whose training settings say which labels are missing.
        setting_overrides: Replace those settings, such as `unlabelled`.
        allow_new_classes: As for `LabelParser.parse_cell`.
    """

    def __init__(
        self,
        model: ModelFile,
        setting_overrides: Mapping[str, Any] | None = None,
        *,
        allow_new_classes: bool = False,
    ) -> None:
        settings = {**model.training.get("config", {}), **(setting_overrides or {})}
        self._model = model
        head = model.head
        self._parser: Any
        if isinstance(head, RegressionHead):
            parse_number = head.number_format.build_parser(settings.get("unlabelled"))
            self._parser = NumericLabelParser(head.edges, parse_number)
        else:
            self._parser = LabelParser(model.classes, head.is_multilabel, settings)
        self._parse_cell = partial(self._parser.parse_cell, allow_new_classes=allow_new_classes)
        self._read_single_cell = lru_cache(maxsize=256, typed=True)(self._parse_single_cell)
        self.column_name = str((model.preprocessor and model.preprocessor.label_column) or "label")

    def read_column(self, records: Any, name: str | None = None, *, is_required: bool) -> Labels:
        """Return the labels in the column `name`, by default that of training.

        Raises:
            InputError: A label is invalid, or the column is missing although `is_required`.
        """
        name = name or self.column_name
        cells = extract_cells(records, [name], [] if is_required else [name])[name]
        return self.read_cells(name, cells)

    def read_cells(self, name: str, cells: Any) -> Labels:
        """Return the labels in a list or an Arrow array, whose name in errors is `name`."""
        if type(cells) is list and len(cells) == 1 and type(cells[0]) in _HASHABLE_TYPES:
            return self._read_single_cell(name, cells[0])
        index_lists, codes = parse_distinct(name, cells, self._parse_cell)
        labels = self._parser.build_labels(index_lists)
        return labels if codes is None else labels.take(codes)

    def _parse_single_cell(self, name: str, cell: Any) -> Labels:
        return self._parser.build_labels(parse_cells(name, [cell], self._parse_cell))

    def read_argument(self, labels: Any, row_count: int) -> Labels:
        """Return `labels`: None, a label for each row, or a multi-label matrix as in training.

        Raises:
            InputError: `labels` has another length, or a label is invalid.
        """
        if labels is None:
            return self._parser.build_labels([None]).take(np.zeros(row_count, np.intp))
        cells = convert_to_cells("labels", labels, row_count)
        if len(getattr(labels, "shape", ())) == 2:
            if self._model.head.is_multilabel:
                return self._read_matrix(np.array(cells).reshape(labels.shape))
            if labels.shape[1] == 1:
                cells = [cell for (cell,) in cells]
        return self.read_cells("labels", cells)

    def _read_matrix(self, matrix: np.ndarray) -> Labels:
        """Return the labels of a 0/1 matrix. A row of -1 or NaN is unlabeled."""
        classes = self._model.classes
        # The classes of a model trained on arrays are the matrix's columns that had a label.
        columns: Any = range(len(classes)) if self._model.preprocessor else classes
        if matrix.dtype.kind not in "fiub" or matrix.shape[1] <= max(columns):
            raise InputError(
                f"labels must be a matrix of 0 and 1 with {max(columns) + 1} columns, got dtype "
                f"{matrix.dtype} and shape {matrix.shape}",
                parameter="labels",
            )
        is_labeled = np.asarray(np.isin(matrix, (0, 1)).all(1))
        if not (is_valid := is_labeled | (np.isnan(matrix) | (matrix == -1)).all(1)).all():
            reason = "its labels must be 0 or 1 or, if it is unlabeled, all -1 or NaN"
            raise RowError(int(is_valid.argmin()), reason)
        return Labels(is_labeled, matrix[:, list(columns)] == 1)


def convert_to_cells(parameter: str, sequence: Any, row_count: int) -> list[Any]:
    """Return the argument `parameter` as a list. Raise `InputError` unless it has one per row."""
    check_row_count(parameter, sequence, row_count)
    if hasattr(sequence, "to_pylist"):
        return list(sequence.to_pylist())
    if hasattr(sequence, "columns"):  # iterating a data frame would yield its columns
        sequence = sequence.to_numpy()
    return list(sequence.tolist() if hasattr(sequence, "tolist") else sequence)
