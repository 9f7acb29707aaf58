"""Select and fit the encoders of one column, and check it for target leakage."""

import logging
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, filterfalse, islice
from typing import Any

import numpy as np
import pyarrow as pa

from cmlp_dgl.support.sampling import subsample_evenly
from runtime import InputError
from runtime.encoders import registry
from runtime.encoders.base import Encoder, UnusedColumnError
from runtime.encoders.category import CategoryEncoder
from runtime.encoders.cells import parse_cells
from runtime.encoders.code import CodeEncoder
from runtime.encoders.date import DateEncoder
from runtime.encoders.number import NumberEncoder
from runtime.encoders.scalars import ScalarEncoder
from runtime.encoders.terms import TermEncoder
from runtime.errors import Argument
from runtime.links.id_cells import is_id_list

from . import categorical_detection, kind_inference, target_leakage
from .cell_errors import locate_row_errors
from .clusters import ClusterFinder

log = logging.getLogger(__name__)

_MAX_NESTED_FIT_ROW_COUNT = 20_000  # rows on which a nested column, such as one of lists, is fitted
_MIN_TERM_CELL_COUNT = 2  # cells in which a term must occur to be stored
_MIN_SCALAR_COUNT = 3  # a mean and a standard deviation would reveal two values
# A link column is also a category if its frequent values cover most training rows. Any other value
# may identify a person, and is not stored.
_MIN_FREQUENT_VALUE_COUNT = 50
_MIN_FREQUENT_VALUE_FRACTION = 0.002
_MIN_FREQUENT_COVERAGE = 0.8
LABEL_COPY_REASON = "a copy of the label"


def list_kind_overrides() -> list[str]:
    """Return the valid values of `Tables.columns`, such as "ignore", "date" and "date-dmy"."""
    kinds = [encoder_class.kind for encoder_class in registry.ENCODERS]
    formatted_kinds = [
        f"{encoder_class.kind}-{value_format}"
        for encoder_class in registry.ENCODERS
        for value_format in encoder_class.value_formats
    ]
    return ["ignore", *sorted(kinds + formatted_kinds)]


def _remove_trend_feature(encoder: Encoder) -> Encoder:
    """Keep only the time column's periodic features: new rows are later than all training rows."""
    if not isinstance(encoder, DateEncoder):
        raise UnusedColumnError("the time column")
    return replace(encoder, has_trend=False)


@dataclass(frozen=True)
class ColumnFitter:
    """Fits on the nodes that are not held out, and reads the labels of training nodes only.

    Attributes:
        table_name: The node table's name in messages.
        has_decimal_commas: As in `TableStream`.
        labels: Class indices, shape (node_count,).
        label_numbers: A regression's labels, whose bins are `labels`.
        fit_rows: The rows on which encoders are fitted.
        training_rows: The rows on which categorical integers and frequent link values are found.
        leakage_check_rows: The training rows that are checked for target leakage.
        cluster_finder: Clusters `training_rows`.
        time_column: The column that defines a temporal split, if any.
    """

    table_name: str
    has_decimal_commas: bool
    labels: np.ndarray
    label_numbers: np.ndarray | None
    fit_rows: np.ndarray
    training_rows: np.ndarray
    leakage_check_rows: np.ndarray
    cluster_finder: ClusterFinder
    time_column: str | None

    def fit_column(self, name: str, column: pa.ChunkedArray, kind_override: str) -> list[Encoder]:
        """Return the column's encoder, followed by a `CodeEncoder` for categorical integers.

        Raises:
            UnusedColumnError: The column should produce no features.
            InputError: A cell cannot be parsed.
        """
        kind, _, value_format = kind_override.partition("-")
        if kind == "ignore":
            raise UnusedColumnError("as requested")
        row_indices = self.fit_rows
        if pa.types.is_nested(column.type):
            row_indices = subsample_evenly(row_indices, _MAX_NESTED_FIT_ROW_COUNT)
        cells = column.take(row_indices).to_pylist()
        kind = kind or kind_inference.infer_column_kind(name, cells, len(self.labels))
        encoder_class = registry.get_encoder_class(kind)
        value_format = value_format or encoder_class.detect_value_format(
            cells, self.has_decimal_commas
        )
        with locate_row_errors(self.table_name, row_indices):
            encoder = _fit_encoder(encoder_class, name, cells, value_format)
        if name == self.time_column and not kind_override:
            encoder = _remove_trend_feature(encoder)
        self._check_leakage(encoder, column, is_requested=bool(kind_override))
        encoders = [encoder]
        if (
            isinstance(encoder, NumberEncoder)
            and not kind_override
            and self._is_categorical(encoder, column)
        ):
            with suppress(UnusedColumnError):
                encoders.append(_fit_encoder(CodeEncoder, name, cells, encoder.value_format))
        return encoders

    def check_embeddable(self, name: str, column: pa.ChunkedArray, kind_override: str) -> None:
        """Raise `InputError` unless the column holds text, or the user says that it does."""
        kind = kind_override.partition("-")[0]
        cells = column.take(self.fit_rows).to_pylist()
        content = None
        if all(map(kind_inference.is_missing, cells)):
            content = "only missing values"
        elif pa.types.is_nested(column.type) or any(isinstance(cell, bytes) for cell in cells):
            content = "lists, objects or binary values"
        else:
            if kind in ("", "ignore"):
                with suppress(UnusedColumnError):  # unique names may be taken for identifiers
                    kind = kind_inference.infer_column_kind(name, cells, len(self.labels))
            if kind not in ("", "ignore") and not issubclass(
                registry.get_encoder_class(kind), TermEncoder
            ):
                content = f"values of kind {kind}"
        if content:
            raise InputError(
                f"{self.table_name}: ",
                Argument("embed_text"),
                f" expects a column of text, and {name!r} has {content}",
                parameter="embed_text",
                value=name,
            )

    def fit_link_column(self, name: str, column: pa.ChunkedArray) -> CategoryEncoder | None:
        """Return an encoder of a link column's frequent values, if most training rows have one."""
        if name == self.time_column or pa.types.is_nested(column.type):
            return None
        cells = column.take(self.training_rows).to_pylist()
        if any(isinstance(cell, str) and is_id_list(cell) for cell in cells):
            return None
        encoder = CategoryEncoder(name)
        with locate_row_errors(self.table_name, self.training_rows):
            counts = Counter(chain.from_iterable(encoder.tokenize_cells(cells)))
        min_count = max(_MIN_FREQUENT_VALUE_COUNT, _MIN_FREQUENT_VALUE_FRACTION * len(cells))
        terms = sorted(term for term, count in counts.items() if term and count >= min_count)
        covered_count = sum(counts[term] for term in terms)
        if len(terms) < 2 or covered_count < _MIN_FREQUENT_COVERAGE * len(cells):
            return None
        return replace(encoder, terms=terms)

    def _check_leakage(
        self, encoder: Encoder, column: pa.ChunkedArray, *, is_requested: bool
    ) -> None:
        """Warn of target leakage. Reject a copy of the label, unless the user set its kind."""
        row_indices = self.leakage_check_rows
        cells = column.take(row_indices).to_pylist()
        labels = self.labels[row_indices]
        with locate_row_errors(self.table_name, row_indices):
            if self.label_numbers is None:
                leakage = target_leakage.detect_leakage(encoder, cells, labels)
            else:
                numbers = self.label_numbers[row_indices]
                leakage = target_leakage.detect_numeric_leakage(encoder, cells, labels, numbers)
        if leakage == "label_copy" and not is_requested:
            log.warning(
                "Column %r is a copy of the label (target leakage), so it is excluded. To keep it, "
                "set %s",
                encoder.name,
                Argument("columns", {encoder.name: encoder.kind}),
            )
            raise UnusedColumnError(LABEL_COPY_REASON)
        if leakage:
            log.warning(
                "Column %r alone predicts the label almost perfectly (possible target leakage). If "
                "new records will not have it yet, exclude it with %s",
                encoder.name,
                Argument("columns", {encoder.name: "ignore"}),
            )

    def _is_categorical(self, encoder: NumberEncoder, column: pa.ChunkedArray) -> bool:
        if encoder.unit:
            return False
        cells = column.take(self.training_rows).to_pylist()
        with locate_row_errors(self.table_name, self.training_rows):
            numbers = np.array(parse_cells(encoder.name, cells, encoder.build_parser()))
        find_clusters = partial(self.cluster_finder.find_clusters, column=column)
        return categorical_detection.is_categorical(
            numbers, self.labels[self.training_rows], find_clusters
        )


def _fit_encoder(
    encoder_class: type[Encoder], name: str, cells: list[Any], value_format: str
) -> Encoder:
    """Fit so that the stored vocabulary or statistics reveal no single row's value."""
    if issubclass(encoder_class, TermEncoder):
        return encoder_class.fit(name, cells, value_format, min_cell_count=_MIN_TERM_CELL_COUNT)
    encoder = encoder_class.fit(name, cells, value_format)
    present_cells = islice(filterfalse(kind_inference.is_missing, cells), _MIN_SCALAR_COUNT)
    if isinstance(encoder, ScalarEncoder) and len(list(present_cells)) < _MIN_SCALAR_COUNT:
        raise UnusedColumnError(f"fewer than {_MIN_SCALAR_COUNT} values")
    return encoder
