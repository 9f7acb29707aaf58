"""The small histograms that a model file stores for drift detection, one per feature or column.

- For a numeric feature, the buckets are split at training quantiles. The last counts missing
  values.
- For a column of terms, the buckets are ranges of the vocabulary with similar total frequency. The
  last counts cells without a vocabulary term.
"""

from typing import Any, NamedTuple, cast

import numpy as np

from ..encoders.preprocessor import Preprocessor
from ..encoders.schema import FeatureSchema, format_feature_name
from ..sparse import MixedRows, SparseRows

EDGES_TENSOR = "drift.edges"  # each numeric feature's bucket edges, padded with infinity
BUCKETS_TENSOR = "drift.buckets"  # each term feature's bucket index
COUNTS_TENSOR = "drift.counts"  # the training histograms: numeric features, then term columns
TERM_COUNTS_TENSOR = "drift.term_counts"  # each term feature's occurrences; absent before format 3

_BUCKET_COUNT = 12  # of a histogram, including the last bucket
_MAX_ARRAY_FEATURE_COUNT = 256  # monitored features of an array
_MAX_VECTOR_FEATURE_COUNT = 8  # monitored components of one vector column
_MIN_ROWS_PER_EDGE = 20  # non-missing training values for each bucket edge
_TRANSPOSED_ROW_COUNT = 1024  # rows transposed at a time, to stay in the CPU cache
# Relative distance of an edge outside the training range, which no rounding of a value crosses.
_EDGE_MARGIN = 1e-4


class _NumericFeature(NamedTuple):
    """A feature with its own histogram, and the feature that flags its missing values, if any."""

    name: str
    value_index: int
    missing_flag_index: int | None = None


class _TermColumn(NamedTuple):
    """The features from `start` to `stop`, which are one vocabulary and have one histogram."""

    name: str
    start: int
    stop: int


class HistogramLayout:
    """Selects the monitored features, and computes their histograms for a feature matrix `x`."""

    def __init__(self, schema: FeatureSchema, is_sparse: bool) -> None:
        self.numeric_features: list[_NumericFeature] = []
        self.term_columns: list[_TermColumn] = []
        self.date_column_names = {c.name for c in schema.columns if c.feature_type == "date"}
        for name, feature_type, indices in schema.columns:
            if feature_type in ("number", "date"):
                self.numeric_features.append(_NumericFeature(name, indices[0], indices[1]))
            elif feature_type == "vector":
                step = len(indices) // _MAX_VECTOR_FEATURE_COUNT + 1
                self.numeric_features += [_NumericFeature(name, i) for i in indices[::step]]
            elif feature_type == "array" and not is_sparse:
                step = len(indices) // _MAX_ARRAY_FEATURE_COUNT + 1
                self.numeric_features += [
                    _NumericFeature(format_feature_name(i), i) for i in indices[::step]
                ]
            elif feature_type != "history":  # it describes other rows, and always moves with time
                span = cast(range, indices)
                self.term_columns.append(_TermColumn(name, span.start, span.stop))

    def sort_values(self, x: Any) -> list[np.ndarray]:
        """Return each numeric feature's non-missing values in ascending order."""
        value_indices = [feature.value_index for feature in self.numeric_features]
        flag_indices = [
            value_index if flag_index is None else flag_index
            for _, value_index, flag_index in self.numeric_features
        ]
        row_count = x.shape[0]
        if isinstance(x, MixedRows):
            dense = x.dense_features
        elif not value_indices:
            dense = np.empty((row_count, 0))
        elif isinstance(x, np.ndarray):
            dense = x
        else:
            dense = _to_dense_prefix(x, max(*value_indices, *flag_indices) + 1)
        columns = np.empty((len(value_indices), row_count), np.result_type(dense.dtype, np.float32))
        for start in range(0, row_count, _TRANSPOSED_ROW_COUNT):
            rows = slice(start, start + _TRANSPOSED_ROW_COUNT)
            columns[:, rows] = dense[rows, value_indices].T
        for column, value_index, flag_index in zip(
            columns, value_indices, flag_indices, strict=True
        ):
            if flag_index != value_index:
                column[dense[:, flag_index] != 0] = np.nan
        columns.sort()  # NaN sorts last
        return [column[: column.searchsorted(np.float32("nan"))] for column in columns]

    def find_terms(self, x: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the row index and the feature index of every non-zero term feature."""
        terms = x.sparse_features if isinstance(x, MixedRows) else x
        terms = SparseRows.from_dense(terms) if isinstance(terms, np.ndarray) else terms
        row_indices = np.arange(x.shape[0]).repeat(np.diff(terms.indptr))
        is_term = (terms.data != 0) & (terms.indices >= self.term_columns[0].start)
        return row_indices[is_term], terms.indices[is_term]

    def compute_histograms(
        self,
        x: Any,
        sorted_values: list[np.ndarray],
        edges: np.ndarray,
        bucket_by_feature: np.ndarray,
    ) -> np.ndarray:
        """Return the histograms of the numeric features, then those of the term columns.

        Each row adds 1 to each histogram. In a term column, that is split evenly among its terms.
        The result has shape (histogram_count, _BUCKET_COUNT).
        """
        row_count = x.shape[0]
        histograms = [
            np.diff([0, *values.searchsorted(feature_edges, "right"), len(values), row_count])
            for values, feature_edges in zip(sorted_values, edges, strict=True)
        ]
        if column_count := len(self.term_columns):
            row_indices, feature_indices = self.find_terms(x)
            stops = [column.stop for column in self.term_columns]
            column_indices = np.searchsorted(stops, feature_indices, "right")
            cell_indices = column_indices * row_count + row_indices
            term_count_by_cell = np.bincount(cell_indices, minlength=column_count * row_count)
            term_histograms = np.bincount(
                column_indices * _BUCKET_COUNT + bucket_by_feature[feature_indices],
                weights=1 / term_count_by_cell[cell_indices],
                minlength=column_count * _BUCKET_COUNT,
            )
            term_histograms = term_histograms.reshape(-1, _BUCKET_COUNT).astype(float)
            is_empty_cell = term_count_by_cell.reshape(column_count, row_count) == 0
            term_histograms[:, -1] = is_empty_cell.sum(1)
            histograms.extend(term_histograms)
        return np.array(histograms, np.float64)


def _to_dense_prefix(x: Any, column_count: int) -> np.ndarray:
    """Return the first `column_count` columns of the CSR matrix `x` as a dense array."""
    in_prefix = x.indices < column_count
    data = np.where(in_prefix, x.data, 0)
    indices = np.where(in_prefix, x.indices, 0)
    return SparseRows(data, indices, x.indptr, (x.shape[0], column_count)).toarray()


def _compute_edges(sorted_values: np.ndarray, edge_count: int) -> np.ndarray:
    """Return the midpoint of each quantile and the next larger value, so no edge is a raw value.

    A value that is several quantiles also gets an edge below it, and so a bucket of its own.
    """
    levels = np.arange(1, edge_count + 1) / (edge_count + 1)
    quantiles = sorted_values[((len(sorted_values) - 1) * levels).astype(int)]
    counts_below = np.where(
        np.append(quantiles[:-1] == quantiles[1:], False),
        sorted_values.searchsorted(quantiles, "left"),
        sorted_values.searchsorted(quantiles, "right"),
    )
    extremes = sorted_values[[0, -1]].astype(float)
    lower_bound, upper_bound = extremes + [-_EDGE_MARGIN, _EDGE_MARGIN] * (1 + np.abs(extremes))
    padded_values = np.concatenate([[lower_bound], sorted_values, [upper_bound]])
    return np.asarray(padded_values[counts_below] + padded_values[counts_below + 1]) / 2


def compute_training_statistics(
    x: Any, preprocessor: Preprocessor | None, *, is_sparse: bool
) -> dict[str, np.ndarray]:
    """Return the extra tensors of a model file that `DriftMonitor` compares batches with.

    Args:
        x: Features of a sample of the training rows, shape (row_count, feature_count). With a
            `preprocessor` that has term columns, a CSR matrix.
        preprocessor: The preprocessor that produced `x`, or None for a model trained on arrays.
        is_sparse: Without a `preprocessor`, whether to treat all features as one term column.
    """
    feature_count = x.shape[1]
    schema = FeatureSchema.from_preprocessor(preprocessor, feature_count)
    layout = HistogramLayout(schema, is_sparse)
    edges = np.full((len(layout.numeric_features), _BUCKET_COUNT - 2), np.inf)
    sorted_values = layout.sort_values(x)
    for feature_edges, values in zip(edges, sorted_values, strict=True):
        if edge_count := min(len(values) // _MIN_ROWS_PER_EDGE, len(feature_edges)):
            feature_edges[:edge_count] = _compute_edges(values, edge_count)
    bucket_by_feature = np.zeros(feature_count if layout.term_columns else 0, np.int8)
    term_counts = np.zeros(0, np.int64)
    if layout.term_columns:
        term_counts = np.bincount(layout.find_terms(x)[1], minlength=feature_count)
        # Terms stay in vocabulary order: sorting them by `term_counts` would fit sampling noise.
        for _, start, stop in layout.term_columns:
            counts = term_counts[start:stop]
            cdf_midpoints = (counts.cumsum() - counts / 2) / max(int(counts.sum()), 1)
            bucket_by_feature[start:stop] = np.minimum(
                cdf_midpoints * (_BUCKET_COUNT - 1), _BUCKET_COUNT - 2
            )
        if preprocessor is not None:
            # Leave one out: a term that occurs twice would not be in the vocabulary without either
            # of its rows, so those rows count it as unknown.
            is_dense_feature = x.indices < layout.term_columns[0].start
            keep_mask = np.where(term_counts[x.indices] == 2, is_dense_feature, 1)
            x = SparseRows(x.data * keep_mask, x.indices, x.indptr, x.shape)
    histograms = layout.compute_histograms(x, sorted_values, edges, bucket_by_feature)
    return {
        EDGES_TENSOR: edges,
        BUCKETS_TENSOR: bucket_by_feature,
        COUNTS_TENSOR: histograms.astype(np.float32),
        TERM_COUNTS_TENSOR: term_counts.astype(np.float32),
    }
