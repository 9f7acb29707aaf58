"""Read the labels of a regression, and encode them as the targets of the network's outputs."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import values
from .labels import AMBIGUOUS_TERMS, MISSING_TERMS, Labels, parse_terms
from .number import NumberEncoder

MAX_LABEL_MAGNITUDE = 1e100  # the square of a larger label risks overflow
# Targets are multiples of 1 / this, so that float16 stores them and their sums are exact.
_TARGET_RESOLUTION = 1024
DURATION_FORMAT = "duration"  # the `NumberFormat.value_format` of labels that are read as seconds
_NUMBER_BY_BOOLEAN_TERM = {"true": 1.0, "false": 0.0}


def encode_numbers(numbers: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the fraction of each bin that lies below each number, shape (row_count, bin_count).

        target[k] = clip((number - edges[k]) / (edges[k + 1] - edges[k]), 0, 1)

    This is the piecewise-linear encoding of Gorishniy et al. (2022). It is 0 for NaN. A frequent
    value is a repeated edge: the empty bin that follows a wider one tests number >= edge, and any
    other empty bin tests number > edge.
    """
    widths = np.diff(edges)
    offsets = numbers[:, None] - edges[:-1]
    is_inclusive = np.append(False, widths[:-1] > 0)
    targets = np.where(is_inclusive, offsets >= 0, offsets > 0).astype(np.float64)
    np.divide(np.minimum(offsets, widths), widths, out=targets, where=(offsets >= 0) & (widths > 0))
    return (np.rint(targets * _TARGET_RESOLUTION) / _TARGET_RESOLUTION).astype(np.float32)


class NumberFormat(NamedTuple):
    """How the label column was written in training.

    Attributes:
        value_format: As in `NumberEncoder`, or `DURATION_FORMAT`.
        unit: As in `NumberEncoder`.
        missing_numbers: The numbers that mark an unlabeled row, such as -1.
    """

    value_format: str = ""
    unit: str = ""
    missing_numbers: Sequence[float] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under the model file's keys."""
        return {"spelling": self.value_format, "unit": self.unit, "missing": self.missing_numbers}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "NumberFormat":
        """Invert `to_dict`."""
        missing_numbers = list(map(float, stored["missing"]))
        return cls(str(stored["spelling"]), str(stored["unit"]), missing_numbers)

    def list_missing_numbers(self, unlabelled: str | None) -> list[float]:
        """Return `missing_numbers`, and the numbers among the comma-separated `unlabelled`."""
        terms = filter(values.is_number, parse_terms(unlabelled))
        return [*self.missing_numbers, *map(values.parse_number, terms)]

    def build_parser(self, unlabelled: str | None = None) -> Callable[[Any], float]:
        """Return a function from a cell to its label, or to NaN if it has none.

        `unlabelled` lists further values that mark an unlabeled row. The function raises ValueError
        for any other cell that is not a finite number.
        """
        encoder = NumberEncoder("", value_format=self.value_format, unit=self.unit)
        parse_number = encoder.build_parser()
        missing_terms = MISSING_TERMS | AMBIGUOUS_TERMS | parse_terms(unlabelled)
        missing_numbers = self.list_missing_numbers(unlabelled)

        def parse_label(cell: Any) -> float:
            try:
                number = parse_number(cell)
            except ValueError:
                if (term := values.to_term(cell)) in missing_terms:
                    return math.nan
                if self.value_format == DURATION_FORMAT:
                    number = values.parse_duration(cell)
                elif term in _NUMBER_BY_BOOLEAN_TERM:
                    number = _NUMBER_BY_BOOLEAN_TERM[term]
                else:
                    raise
            if number in missing_numbers:
                return math.nan
            if abs(number) > MAX_LABEL_MAGNITUDE:
                raise ValueError(f"has a magnitude above {MAX_LABEL_MAGNITUDE:g}")
            return number

        return parse_label


class NumericLabelParser:
    """A regression's `LabelParser`, from its bins and the result of `NumberFormat.build_parser`."""

    def __init__(self, edges: Sequence[float], parse_number: Callable[[Any], float]) -> None:
        self._edges = np.array(edges)
        self._parse_number = parse_number

    def parse_cell(self, cell: Any, allow_new_classes: bool = False) -> float:
        """Return the label in `cell`, or NaN. Raise ValueError if it is not a number."""
        return self._parse_number(cell)

    def build_labels(self, numbers: Sequence[float | None]) -> Labels:
        """Combine the results of `parse_cell`. None is a missing label too."""
        array = np.array(numbers, np.float64)
        return Labels(~np.isnan(array), encode_numbers(array, self._edges))
