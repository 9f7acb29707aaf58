"""Read a node table's label column as the numbers of a regression."""

import logging
from typing import Any

import numpy as np

from cmlp_dgl.config import Config
from cmlp_dgl.data import labels
from cmlp_dgl.data.numeric_labels import encode_numeric_labels
from cmlp_dgl.data.target import EncodedLabels
from cmlp_dgl.support.sampling import subsample_evenly
from runtime.encoders import values
from runtime.encoders.columnar import decode_arrow_array
from runtime.encoders.columnar.arrays import parse_to_float64
from runtime.encoders.labels import parse_terms
from runtime.encoders.number import NumberEncoder, detect_unit
from runtime.encoders.numeric_labels import DURATION_FORMAT, NumberFormat
from runtime.errors import Argument, RowError

from .arrow_columns import ArrowColumn
from .cell_errors import get_advice_segments, locate_row_errors
from .table import TableStream
from .total_rows import check_last_number

log = logging.getLogger(__name__)

_ZERO_MARKERS = frozenset(["-", "none"])
_MAX_FORMAT_CELL_COUNT = 20_000  # cells from which a regression's number format is detected


def encode_numeric_column(
    table: TableStream, name: str, column: ArrowColumn, kind_override: str, config: Config
) -> EncodedLabels:
    """Encode the label column `name` of a regression, whose `kind_override` may be "number-comma".

    Raises:
        InputError: A cell is not a number, the last row is a total, or `encode_numeric_labels`
            fails.
    """
    sampled_rows = subsample_evenly(np.arange(len(column)), _MAX_FORMAT_CELL_COUNT)
    cells = column.take(sampled_rows).to_pylist()
    location = f"{table.name}, column {name!r}"
    number_format = _detect_number_format(cells, kind_override, table.has_decimal_commas)
    try:
        parser = number_format.build_parser(config.unlabelled)
        numbers = parse_to_float64(name, decode_arrow_array(column), parser)
    except RowError as error:
        advice = get_advice_segments(error) or [
            "A regression needs a number in each label cell, or an empty cell or a value of ",
            Argument("unlabelled"),
        ]
        with locate_row_errors(table.name, range(len(column)), advice):
            raise
    if number_format.value_format == DURATION_FORMAT:
        log.info("%s: the label is a duration, so predictions are in seconds", location)
    check_last_number(table.name, name, numbers, is_label=True)
    _warn_of_zero_markers(location, cells, numbers, config)
    return encode_numeric_labels(location, numbers, number_format, config)


def _detect_number_format(
    cells: list[Any], kind_override: str, has_decimal_commas: bool
) -> NumberFormat:
    """Return the format of a regression's label `cells`."""
    texts = [cell for cell in cells if type(cell) is str]
    unit = detect_unit(texts)
    value_format = kind_override.removeprefix("number-")
    if value_format in NumberEncoder.value_formats:
        return NumberFormat(value_format, unit)
    if kind_override == DURATION_FORMAT or (not unit and _has_durations(cells)):
        return NumberFormat(DURATION_FORMAT)
    return NumberFormat(NumberEncoder.detect_value_format(texts, has_decimal_commas), unit)


def _has_durations(cells: list[Any]) -> bool:
    """Return whether `cells` start with a duration, and have no number of an unknown unit."""
    texts = (text for text in map(values.to_text, cells) if any(map(str.isdigit, text)))
    try:
        values.parse_duration(next(texts, "0"))
    except ValueError:
        return False
    return not any(map(labels.parse_finite_number, texts))


def _warn_of_zero_markers(
    location: str, cells: list[Any], numbers: np.ndarray, config: Config
) -> None:
    """Warn if no label is 0, and `cells` have a missing-value marker that may stand for it."""
    if (numbers == 0).any():
        return
    markers = _ZERO_MARKERS.intersection(map(values.to_term, filter(None, cells)))
    for marker in sorted(markers - parse_terms(config.unlabelled)):
        log.warning(
            "%s: treating %r as unlabeled, and no label is 0. If it means 0, replace it with 0",
            location,
            marker,
        )
