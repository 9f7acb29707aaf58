"""The base classes for columns whose cell is one number, and the transform that they share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from ..errors import RowError
from .base import Encoder, FeatureType, UnusedColumnError
from .cells import parse_cells
from .placeholders import find_placeholders

_MAX_Z_SCORE = 10.0  # standard deviations; clipping keeps an outlier from dominating its row
_MAX_STATISTIC = 1e150  # bounds the mean and standard deviation, so that their squares are finite


def _compute_signed_log(values: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(values)), values)


@dataclass(frozen=True)
class ScalarEncoder(Encoder):
    """Encodes a cell whose parser returns one float x, or NaN if the cell is missing.

    With v = sign(x) log(1 + |x|) if `is_log_scaled`, and v = x otherwise, the features are:

    - clip(v - mean, -clip_bound, clip_bound) / standard_deviation
    - a missing-value indicator; where it is 1, the other features are 0
    - sin(2 pi x / p) and cos(2 pi x / p) for each p in `periods`
    """

    feature_type: ClassVar[FeatureType] = "number"

    mean: float = field(default=0.0, metadata={"stored_key": "centre"})
    standard_deviation: float = field(default=1.0, metadata={"stored_key": "spread"})

    @property
    def is_log_scaled(self) -> bool:
        """Whether the value is log-transformed before standardization."""
        return False

    @property
    def periods(self) -> Sequence[float]:
        """The periods of the sine and cosine features, in the unit of the parsed value."""
        return ()

    @property
    def clip_bound(self) -> float:
        """The distance from `mean` at which a value is clipped."""
        return _MAX_Z_SCORE * self.standard_deviation

    @property
    def feature_count(self) -> int:
        return 2 + 2 * len(self.periods)

    def is_valid(self) -> bool:
        return abs(self.mean) < _MAX_STATISTIC and 0 < self.standard_deviation < _MAX_STATISTIC

    def parse_finite_values(self, cells: list[Any]) -> np.ndarray:
        """Parse `cells`, and return the finite values as a 1-D array.

        Raises:
            UnusedColumnError: No value is finite, or every cell has the same value.
            RowError: A cell cannot be parsed.
        """
        values = np.array(parse_cells(self.name, cells, self.build_parser()))
        finite_values = values[np.isfinite(values)]
        if not len(finite_values):
            raise UnusedColumnError("empty")
        if len(finite_values) == len(values) and finite_values.min() == finite_values.max():
            raise UnusedColumnError("constant")
        return finite_values

    def parse_sample(self, cells: list[Any]) -> tuple[Self, np.ndarray]:
        """Run `parse_finite_values`. If a cell is invalid, retry with placeholders as missing.

        Returns:
            This encoder, with `missing_values` set if the retry was needed, and the finite values.
        """
        try:
            return self, self.parse_finite_values(cells)
        except RowError:
            if not (placeholders := find_placeholders(cells)):
                raise
        encoder = replace(self, missing_values=placeholders)
        return encoder, encoder.parse_finite_values(cells)

    def fit_standardization(self, finite_values: np.ndarray) -> Self:
        """Return a copy with `mean` and `standard_deviation` fitted to `finite_values`."""
        if self.is_log_scaled:
            finite_values = _compute_signed_log(finite_values)
        return replace(
            self,
            mean=float(finite_values.mean()),
            standard_deviation=float(finite_values.std()) or 1.0,
        )


@dataclass(frozen=True)
class FormattedScalarEncoder(ScalarEncoder):
    """A scalar encoder whose text cells can be ambiguous in isolation, as 1,234 or 01/02/2024 is.

    Attributes:
        value_format: The column's decimal mark or date order, or "" if it is undetermined.
    """

    value_format: str = field(default="", metadata={"stored_key": "spelling"})

    def is_valid(self) -> bool:
        return super().is_valid() and isinstance(self.value_format, str)


class ScalarTransform:
    """Computes the features of all scalar encoders in one array, for speed.

    The features are grouped by type: every standardized value, every missing-value indicator,
    every sine, then every cosine. `ScalarEncoder` has the formulas.

    Attributes:
        encoder_indices: For each feature, the index of its encoder. Shape (feature_count,).
        feature_count: The total number of features.
    """

    def __init__(self, encoders: Sequence[ScalarEncoder]) -> None:
        self._column_names = [encoder.name for encoder in encoders]
        means = [encoder.mean for encoder in encoders]
        deviations = [encoder.standard_deviation for encoder in encoders]
        clip_bounds = [encoder.clip_bound for encoder in encoders]
        is_log_scaled = [encoder.is_log_scaled for encoder in encoders]
        periodic_indices = [i for i, encoder in enumerate(encoders) for _ in encoder.periods]
        periods = [period for encoder in encoders for period in encoder.periods]

        # Arrays for `transform_batch`.
        self._means = np.array(means, np.float64)[:, None]
        self._standard_deviations = np.array(deviations, np.float64)[:, None]
        self._clip_bounds = np.array(clip_bounds, np.float64)[:, None]
        self._log_indices = np.flatnonzero(is_log_scaled)
        self._periodic_indices = np.array(periodic_indices, np.intp)
        self._frequencies = 1 / np.array(periods)
        # Python lists for `transform_row`.
        self._scaling_parameters = list(
            zip(is_log_scaled, means, clip_bounds, deviations, strict=True)
        )
        self._indexed_frequencies = list(
            zip(periodic_indices, self._frequencies.tolist(), strict=True)
        )

        self.encoder_indices = np.concatenate(
            [np.arange(len(encoders))] * 2 + [self._periodic_indices] * 2
        )
        self.feature_count = len(self.encoder_indices)

    def transform_batch(self, values: np.ndarray) -> np.ndarray:
        """Return the transposed features of a batch, float32 of shape (feature_count, row_count).

        Args:
            values: float64 of shape (encoder_count, row_count), NaN where missing. Overwritten.

        Raises:
            RowError: A value is infinite.
        """
        if (is_infinite := np.isinf(values)).any():
            row, column = np.argwhere(is_infinite.T)[0]
            reason = f"column {self._column_names[column]!r} is infinite"
            raise RowError(int(row), reason, value=float(values[column, row]))
        encoder_count, row_count = values.shape
        features = np.empty((self.feature_count, row_count), np.float32)
        sines_end = 2 * encoder_count + len(self._periodic_indices)
        z_scores, missing_indicators, sines, cosines = np.split(
            features, [encoder_count, 2 * encoder_count, sines_end]
        )
        missing_indicators[:] = is_missing = np.isnan(values)
        np.copyto(values, 0, where=is_missing)

        cycles = values[self._periodic_indices] * self._frequencies[:, None]
        angles = ((cycles - np.floor(cycles)) * (2 * np.pi)).astype(np.float32)
        sines[:] = np.sin(angles)
        # A missing value has angle 0, so subtracting its indicator zeroes its cosine.
        cosines[:] = np.cos(angles) - missing_indicators[self._periodic_indices]

        values[self._log_indices] = _compute_signed_log(values[self._log_indices])
        values -= self._means
        np.clip(values, -self._clip_bounds, self._clip_bounds, out=values)
        np.divide(values, self._standard_deviations, out=z_scores)
        np.copyto(z_scores, 0, where=is_missing)
        return features

    def transform_row(self, values: list[float]) -> list[float]:
        """Return the features of one row in pure Python; NumPy would take four times as long.

        Raises:
            ValueError: A value is infinite.
        """
        z_scores = []
        for value, (is_log_scaled, mean, bound, standard_deviation) in zip(
            values, self._scaling_parameters, strict=False
        ):
            if value - value:  # NaN or infinite
                if value == value:
                    raise ValueError("is infinite")
                z_scores.append(0.0)
                continue
            centered = (
                math.copysign(math.log1p(abs(value)), value) if is_log_scaled else value
            ) - mean
            z_scores.append(
                (bound if centered > bound else -bound if centered < -bound else centered)
                / standard_deviation
            )
        angles = [
            values[i] * frequency % 1 * math.tau for i, frequency in self._indexed_frequencies
        ]
        missing_indicators = [value != value for value in values]
        periodic_features = [*map(math.sin, angles), *map(math.cos, angles)]
        return [*z_scores, *missing_indicators, *(x if x == x else 0.0 for x in periodic_features)]
