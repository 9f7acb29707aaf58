"""Detect the columns whose distribution in a batch differs from that in training.

A column has drifted if a G-test finds its two `histograms` different and their total variation
distance, sum(abs(p - q)) / 2, is at least `_MIN_DISTANCE`. A shift within one bucket of terms is
found from the counts of single terms, which the file stores too: see `term_drift`.
"""

import math
import threading
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from ..encoders.schema import FeatureSchema
from ..errors import InputError
from ..links.resolver import ResolvedLinks
from ..modelfile.links import EXTERNAL_SPACE
from ..modelfile.model import ModelFile
from .histograms import (
    BUCKETS_TENSOR,
    COUNTS_TENSOR,
    EDGES_TENSOR,
    TERM_COUNTS_TENSOR,
    HistogramLayout,
)
from .sampling import sample_rows
from .term_drift import estimate_distance

_MAX_ROW_COUNT = 20_000  # sampled from a block; more would not change the result
_MIN_DISTANCE = 0.15  # the smallest total variation distance that is reported
_FALSE_POSITIVE_RATE = 1e-4  # over all histograms, by the Bonferroni correction
# Links have drifted if the fraction of matched ids falls below this multiple of its validation
# value, in a batch where at least `_MIN_EXPECTED_ID_COUNT` matches are expected.
_MIN_MATCH_RATIO = 0.5
_MIN_EXPECTED_ID_COUNT = 30
_BY_DISTANCE = attrgetter("distance")


class Drift(NamedTuple):
    """One drifted column.

    Attributes:
        column: The name of the column, feature or id space.
        distance: The total variation distance from training: the fraction of the values that
            would have to change. For links, the drop in the fraction of matched ids.
        problem: A description of the change.
    """

    column: str
    distance: float
    problem: str

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under the keys of the `--json` output."""
        return {"column": self.column, "distance": self.distance, "problem": self.problem}

    def __str__(self) -> str:
        return f"{self.column}: {self.problem}"


def _compute_chi_squared_p_value(statistic: float, degrees_of_freedom: int) -> float:
    """Return P(χ² > `statistic`), by the approximation of Wilson and Hilferty (1931).

    With k degrees of freedom, (χ² / k)^(1/3) is about normal, with mean 1 - 2 / (9k) and variance
    2 / (9k).
    """
    variance = 2 / (9 * degrees_of_freedom)
    deviation = (statistic / degrees_of_freedom) ** (1 / 3) - 1 + variance
    return math.erfc(deviation / math.sqrt(2 * variance)) / 2


def _is_significant(
    training_histogram: np.ndarray, batch_histogram: np.ndarray, test_count: int
) -> bool:
    """Return whether the histograms differ by a G-test, as one of `test_count` tests.

    G = 2 * sum(observed * log(observed / expected)), which a few rows in a rare bucket do not
    inflate.
    """
    is_occupied = training_histogram + batch_histogram > 0
    observed = np.stack([training_histogram, batch_histogram])[:, is_occupied]
    expected = np.outer(observed.sum(1), observed.sum(0)) / observed.sum()
    statistic = 2 * np.sum(observed * np.log(np.maximum(observed, 1e-12) / expected))
    p_value = _compute_chi_squared_p_value(max(statistic, 0), max(observed.shape[1] - 1, 1))
    return p_value < _FALSE_POSITIVE_RATE / test_count


class DriftMonitor:
    """Accumulates a batch's statistics block by block, from any thread, and reports drift.

    Raises:
        InputError: `model` has no training statistics.
    """

    def __init__(self, model: ModelFile) -> None:
        tensors = model.extra_tensors
        if COUNTS_TENSOR not in tensors:
            raise InputError(
                "this model file has no column statistics for drift detection: train it again"
            )
        self._edges = tensors[EDGES_TENSOR]
        self._bucket_by_feature = tensors[BUCKETS_TENSOR]
        schema = FeatureSchema.from_preprocessor(model.preprocessor, model.widths[0])
        self._layout = HistogramLayout(schema, is_sparse=len(self._bucket_by_feature) > 0)
        self._embedded_names = {column.name for column in schema.columns if column.is_embedding}
        self._lock = threading.Lock()
        self._training_histograms = tensors[COUNTS_TENSOR]
        self._batch_histograms = np.zeros(self._training_histograms.shape)
        self._training_term_counts = tensors.get(TERM_COUNTS_TENSOR, np.zeros(0))
        self._batch_term_counts = np.zeros(len(self._training_term_counts))
        self._weight_sum = 0.0
        self._squared_weight_sum = 0.0
        self._graph_node_count = max(model.links.graph_node_count, 1) if model.links else 1
        self._spaces = model.links.spaces if model.links else []
        # For each id space: (row_count, id_count, matched_count).
        self._link_counts = np.zeros((len(self._spaces), 3))

    def add_links(self, links: ResolvedLinks) -> None:
        """Count a block's link ids, and how many of them the model knows."""
        with self._lock:
            self._link_counts[:, 0] += links.row_count
            for space_index, *counts in links.match_counts:
                self._link_counts[space_index, 1:] += counts

    def add_rows(self, x: Any, *, max_row_count: int = _MAX_ROW_COUNT) -> None:
        """Add a block of features, or a sample of `max_row_count` rows if it has more."""
        row_count = x.shape[0]
        x = sample_rows(x, max_row_count)
        weight = max(row_count / max_row_count, 1.0)  # the rows that each sampled row represents
        layout = self._layout
        histograms = layout.compute_histograms(
            x, layout.sort_values(x), self._edges, self._bucket_by_feature
        )
        term_indices = layout.find_terms(x)[1] if len(self._batch_term_counts) else np.zeros(0, int)
        with self._lock:
            self._batch_histograms += weight * histograms
            np.add.at(self._batch_term_counts, term_indices, weight)
            self._weight_sum += row_count
            self._squared_weight_sum += weight * row_count

    def find_drift(self) -> list[Drift]:
        """Return at most one `Drift` per column for the rows added so far, by falling distance."""
        # Scaled to Kish's effective sample size, the weighted counts suit a significance test.
        scale = self._weight_sum / max(self._squared_weight_sum, 1)
        histograms = scale * self._batch_histograms
        term_counts = np.rint(scale * self._batch_term_counts)
        drifts = [*self._find_histogram_drift(histograms), *self._find_link_drift()]
        drifts.sort(key=_BY_DISTANCE, reverse=True)
        drift_by_column: dict[str, Drift] = {}
        for drift in (*drifts, *self._find_term_drift(histograms, term_counts)):
            drift_by_column.setdefault(drift.column, drift)
        return sorted(drift_by_column.values(), key=_BY_DISTANCE, reverse=True)

    def _find_histogram_drift(self, histograms: np.ndarray) -> Iterator[Drift]:
        layout = self._layout
        names = [name for name, _, _ in (*layout.numeric_features, *layout.term_columns)]
        for i, (training_histogram, batch_histogram) in enumerate(
            zip(self._training_histograms, histograms, strict=True)
        ):
            if names[i] in layout.date_column_names:
                # New rows are expected to have later dates, so only missing values are compared.
                training_histogram = _merge_value_buckets(training_histogram)
                batch_histogram = _merge_value_buckets(batch_histogram)
            if not batch_histogram.sum():
                continue
            if not _is_significant(training_histogram, batch_histogram, len(names)):
                continue
            training_fractions = training_histogram / training_histogram.sum()
            batch_fractions = batch_histogram / batch_histogram.sum()
            distance = float(np.abs(batch_fractions - training_fractions).sum() / 2)
            if distance >= _MIN_DISTANCE:
                is_numeric = i < len(layout.numeric_features)
                problem = _describe_shift(training_fractions, batch_fractions, distance, is_numeric)
                if is_numeric and names[i] in self._embedded_names:  # a component has no direction
                    problem = _describe_distance(distance)
                yield Drift(names[i], distance, problem)

    def _find_term_drift(self, histograms: np.ndarray, term_counts: np.ndarray) -> Iterator[Drift]:
        """Compare the frequencies of single terms, among the cells with a vocabulary term."""
        term_columns = self._layout.term_columns if len(term_counts) else []
        for i, (name, start, stop) in enumerate(term_columns, len(self._layout.numeric_features)):
            training_row_count = float(self._training_histograms[i][:-1].sum())
            batch_row_count = float(histograms[i][:-1].sum())
            distance = estimate_distance(
                self._training_term_counts[start:stop],
                term_counts[start:stop],
                (training_row_count, batch_row_count),
                _FALSE_POSITIVE_RATE / len(self._training_histograms),
                _MIN_DISTANCE,
            )
            distance *= batch_row_count / max(float(histograms[i].sum()), 1)
            if distance >= _MIN_DISTANCE:
                yield Drift(name, distance, _describe_distance(distance))

    def _find_link_drift(self) -> Iterator[Drift]:
        """Yield the id spaces with no links, or with far fewer matched ids than in validation.

        Edges are an optional input. If the batch has none, only its link columns are checked.
        """
        is_edge_space = np.array([not space.is_record_column for space in self._spaces], bool)
        has_edges = self._link_counts[is_edge_space, 1].any()
        for space, (row_count, id_count, matched_count) in zip(
            self._spaces, self._link_counts, strict=True
        ):
            if space.name == EXTERNAL_SPACE:  # its ids are passed and counted as node ids
                continue
            if not (space.is_record_column or has_edges):
                continue
            name = space.name if space.is_record_column else f"{space.name} links"
            # A lower bound, because the training rows linked to each stored id at least once.
            expected_id_count = row_count * min(space.id_count / self._graph_node_count, 1)
            if not id_count and expected_id_count >= _MIN_EXPECTED_ID_COUNT:
                yield Drift(name, 1.0, "no row has any")
            elif id_count * space.match_fraction >= _MIN_EXPECTED_ID_COUNT:
                match_fraction = float(matched_count / id_count)
                if match_fraction < _MIN_MATCH_RATIO * space.match_fraction:
                    problem = (
                        f"{match_fraction:.0%} of the ids are known, against "
                        f"{space.match_fraction:.0%} in validation"
                    )
                    yield Drift(name, space.match_fraction - match_fraction, problem)


def _merge_value_buckets(histogram: np.ndarray) -> np.ndarray:
    """Return the counts of non-missing and of missing values."""
    return np.array([histogram[:-1].sum(), histogram[-1]])


def _describe_shift(
    training_fractions: np.ndarray, batch_fractions: np.ndarray, distance: float, is_numeric: bool
) -> str:
    """Describe the main difference between two normalized histograms, for `Drift.problem`."""
    if abs(batch_fractions[-1] - training_fractions[-1]) > distance / 2:
        condition = "are empty" if is_numeric else "hold no value from the training vocabulary"
        return (
            f"{batch_fractions[-1]:.0%} of the cells {condition}, against "
            f"{training_fractions[-1]:.0%} in training"
        )
    cdf_difference = np.cumsum(batch_fractions[:-1] - training_fractions[:-1])
    if is_numeric and abs(cdf_difference.sum()) > 0.8 * np.abs(cdf_difference).sum():
        direction = "lower" if cdf_difference.sum() > 0 else "higher"
        return f"its values are {direction} than in training"
    return _describe_distance(distance)


def _describe_distance(distance: float) -> str:
    return f"{distance:.0%} of its values are distributed differently than in training"
