"""The head of a regression, which decodes a number and its interval from a learned distribution.

The label's range is divided into bins. Output k is a sigmoid that estimates the mean of
P(label > x) over the x of bin k, so that

    mean = edges[0] + Σ_k probabilities[k] * (edges[k + 1] - edges[k])

For quantiles, P(label > x) is interpolated linearly between the bins' centers, from 1 at the first
edge to 0 at the last. Every method takes a NumPy array or a torch tensor, and returns the same.
"""

import sys
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from ..encoders.numeric_labels import MAX_LABEL_MAGNITUDE, NumberFormat, encode_numbers
from ..errors import Argument, InputError
from .container import check_keys
from .head import Head, compute_binary_log_loss

DEFAULT_COVERAGE = 0.9
MIN_DROP = 1e-12  # replaces a segment's drop in probability of 0, as a denominator
MAX_SCORE_COUNT = 20_000  # rows that calibrate a coverage of 90% to a standard error of 0.2 points
_BISECTION_COUNT = 16
_SIGNIFICANT_DIGIT_COUNT = 7  # of the narrowest bin, to which results are rounded


class DecodingArrays(NamedTuple):
    """The constants of the module's formulas. A segment joins two interpolated points.

    Attributes:
        bin_widths: Shape (bin_count,), within `RegressionHead.bounds`.
        segment_widths: Shape (bin_count + 1,).
        midpoint_weight: `probabilities @ midpoint_weight + first_segment / 2` is the probability at
            each segment's midpoint.
        drop_weight: `probabilities @ drop_weight + first_segment` is its drop over each segment.
        first_segment: 1 for the first segment, and 0 for the others.
    """

    bin_widths: Any
    segment_widths: Any
    midpoint_weight: Any
    drop_weight: Any
    first_segment: Any


class Prediction(NamedTuple):
    """Each row's predicted label and its interval, under the names of the output columns."""

    prediction: Any
    lower_bound: Any
    upper_bound: Any


@dataclass(frozen=True, kw_only=True)
class RegressionHead(Head):
    """Turns the outputs, shape (row_count, bin_count), into numbers in the label's units.

    Attributes:
        edges: The bins' edges in ascending order, of which some may repeat.
        loss: "mse" predicts the mean of the distribution, and "mae" its median.
        bounds: The mean is that of the label clipped to this range, which excludes outliers.
        band_starts: Intervals are calibrated separately for each *band*, a range of the keys of
            `gate_sets.compute_band_keys`. This is each band's least key, ascending from 0.
        interval_masses: For each band, and for evenly spaced coverages from 0 to 1: the probability
            mass of the central interval that reached that coverage on validation rows.
        number_format: How to read the labels of an update or an evaluation.
    """

    kind: Literal["regression"] = "regression"
    edges: list[float]
    loss: Literal["mse", "mae"] = "mse"
    bounds: tuple[float, float] = (-MAX_LABEL_MAGNITUDE, MAX_LABEL_MAGNITUDE)
    band_starts: list[int] = field(default_factory=lambda: [0])
    interval_masses: list[list[float]] = field(default_factory=lambda: [[0.0, 1.0]])
    number_format: NumberFormat = field(default_factory=NumberFormat)

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "edges": self.edges,
            "loss": self.loss,
            "bounds": self.bounds,
            "bands": self.band_starts,
            "interval_masses": self.interval_masses,
            "number_format": self.number_format.to_dict(),
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "RegressionHead":
        check_keys(
            stored, "kind", "edges", "loss", "bounds", "bands", "interval_masses", "number_format"
        )
        minimum, maximum = map(float, stored["bounds"])
        return cls(
            edges=list(map(float, stored["edges"])),
            loss=stored["loss"],
            bounds=(minimum, maximum),
            band_starts=list(map(int, stored["bands"])),
            interval_masses=[list(map(float, masses)) for masses in stored["interval_masses"]],
            number_format=NumberFormat.from_dict(stored["number_format"]),
        )

    def validate(self, class_count: int) -> None:
        edges = np.array(self.edges)
        is_sorted = len(edges) == class_count + 1 and (np.diff(edges) >= 0).all()
        if not (is_sorted and -MAX_LABEL_MAGNITUDE <= edges[0] < edges[-1] <= MAX_LABEL_MAGNITUDE):
            raise ValueError(
                f"expected {class_count + 1} finite bin edges in ascending order, got "
                f"{self.edges!r:.80}"
            )
        if self.loss not in ("mse", "mae"):
            raise ValueError(f"expected the loss 'mse' or 'mae', got {self.loss!r:.80}")
        if not self.bounds[0] <= self.bounds[1]:
            raise ValueError(f"expected bounds in ascending order, got {self.bounds}")
        if self.band_starts[:1] != [0] or self.band_starts != sorted(self.band_starts):
            raise ValueError(f"expected bands that ascend from 0, got {self.band_starts!r:.80}")
        masses = np.array(self.interval_masses)
        has_bands = masses.shape[:-1] == (len(self.band_starts),) and masses.size
        if not (has_bands and (abs(masses - 0.5) <= 0.5).all()):
            raise ValueError(
                f"expected a list of interval masses in [0, 1] for each band, got "
                f"{self.interval_masses!r:.80}"
            )

    @cached_property
    def decoding_arrays(self) -> DecodingArrays:
        """The constants of the formulas, as float64 NumPy arrays."""
        edges = np.array(self.edges)
        points = np.concatenate([edges[:1], (edges[:-1] + edges[1:]) / 2, edges[-1:]])
        ends = np.eye(len(edges) - 1, len(edges))
        starts = np.roll(ends, 1, 1)
        bin_widths = np.diff(edges.clip(*self.bounds))
        return DecodingArrays(
            bin_widths, np.diff(points), (starts + ends) / 2, starts - ends, ends[0]
        )

    @cached_property
    def decimal_count(self) -> int:
        """The decimals of a result. Rounding to them restores a frequent value exactly."""
        widths = np.diff(self.edges)
        exponent = np.ceil(np.log10(max(widths[widths > 0].min(), 1 / MAX_LABEL_MAGNITUDE)))
        return _SIGNIFICANT_DIGIT_COUNT - int(exponent)

    @property
    def mean_offset(self) -> float:
        """The mean of a row whose probabilities are all 0."""
        return max(self.edges[0], self.bounds[0])

    def decide(self, probabilities: Any) -> Any:
        """Return each row's prediction as float64, shape (row_count,)."""
        return self._round_values(self.compute_unrounded(probabilities))

    def compute_unrounded(self, probabilities: Any) -> Any:
        """Return the mean or the median, as `loss` requires."""
        if self.loss == "mae":
            return self._compute_quantiles(probabilities, [0.5])[0]
        bin_widths = _convert_like(self.decoding_arrays.bin_widths, probabilities)
        return _convert_like(probabilities, probabilities) @ bin_widths + self.mean_offset

    def compute_interval(self, probabilities: Any, masses: Any = None) -> Prediction:
        """Return the prediction, and the interval that holds `masses` of the row's distribution.

        `masses` is a number or has shape (row_count,). By default it is the conformal mass of a row
        without links. The interval is central, and extended to include its prediction.
        """
        if masses is None:
            masses = self.get_interval_masses(DEFAULT_COVERAGE)[0]
        predictions = self.decide(probabilities)
        half_masses = _convert_like(masses, probabilities).reshape(-1, 1) / 2
        quantiles = self._compute_quantiles(probabilities, [0.5 - half_masses, 0.5 + half_masses])
        lower_bounds, upper_bounds = map(self._round_values, quantiles)
        return Prediction(
            predictions, lower_bounds.clip(max=predictions), upper_bounds.clip(min=predictions)
        )

    def get_row_masses(
        self, band_keys: np.ndarray, coverage: float = DEFAULT_COVERAGE
    ) -> np.ndarray:
        """Return the conformal mass of each row, from its band key."""
        return np.take(self.get_interval_masses(coverage), self.find_bands(band_keys))

    def find_bands(self, band_keys: np.ndarray) -> np.ndarray:
        """Return each row's index in `band_starts`."""
        return np.searchsorted(self.band_starts, band_keys, "right") - 1

    def compute_scores(self, probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return each row's conformal score: the least mass whose interval holds its label."""
        scores = np.ones(len(labels))
        for bisection in range(1, _BISECTION_COUNT + 1):
            candidates = scores - 0.5**bisection
            _, lower, upper = self.compute_interval(probabilities, candidates)
            scores = np.where((lower <= labels) & (labels <= upper), candidates, scores)
        return scores

    def decode_labels(self, targets: np.ndarray) -> np.ndarray:
        """Invert `encode_numbers`, up to its rounding and the range of `edges`."""
        return np.asarray(self._round_values(targets @ np.diff(self.edges) + self.edges[0]))

    def get_interval_masses(self, coverage: float) -> list[float]:
        """Return each band's mass for `coverage`. Raise `InputError` unless that is in (0, 1)."""
        if not (isinstance(coverage, float | np.floating) and 0 < coverage < 1):
            raise InputError(
                Argument("coverage"),
                f" must be between 0 and 1, such as 0.9, got {coverage!r:.60}",
                parameter="coverage",
                value=coverage,
            )
        index, fraction = divmod(float(coverage) * (len(self.interval_masses[0]) - 1), 1)
        pairs = (masses[int(index) : int(index) + 2] for masses in self.interval_masses)
        return [pair[0] + fraction * (pair[-1] - pair[0]) for pair in pairs]

    def compute_log_loss(self, probabilities: np.ndarray, labels: np.ndarray) -> float:
        """Return the training loss: the outputs' summed cross-entropy, as a mean over the rows."""
        return compute_binary_log_loss(probabilities, encode_numbers(labels, np.array(self.edges)))

    def _compute_quantiles(self, probabilities: Any, levels: list[Any]) -> list[Any]:
        """Return, for each of `levels`, the rows' quantiles, shape (row_count,).

        A quantile is the first edge plus the length over which P(label > x) exceeds 1 - level. That
        also repairs outputs that do not decrease (Chernozhukov, Fernández-Val and Galichon, 2010).
        """
        _, segment_widths, midpoint_weight, drop_weight, first_segment = (
            _convert_like(array, probabilities) for array in self.decoding_arrays
        )
        probabilities = _convert_like(probabilities, probabilities)
        midpoints = probabilities @ midpoint_weight + first_segment / 2
        drops = abs(probabilities @ drop_weight + first_segment) + MIN_DROP
        return [
            ((midpoints + (level - 1)) / drops + 0.5).clip(0, 1) @ segment_widths + self.edges[0]
            for level in levels
        ]

    def _round_values(self, numbers: Any) -> Any:
        return numbers.round(decimals=self.decimal_count).clip(self.edges[0], self.edges[-1])


def _convert_like(values: Any, reference: Any) -> Any:
    """Return `values` as float64: an array or, if `reference` is a tensor, one on its device."""
    if isinstance(reference, np.ndarray):
        return np.asarray(values, np.float64)
    torch = sys.modules["torch"]
    return torch.as_tensor(values, dtype=torch.float64, device=reference.device)
