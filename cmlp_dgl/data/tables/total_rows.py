"""Reject the row of totals that a spreadsheet adds below a node table."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from runtime import InputError
from runtime.encoders.base import Encoder
from runtime.encoders.columnar import decode_arrow_array
from runtime.encoders.headers import normalize_header
from runtime.encoders.number import NumberEncoder

_TOTAL_IDS = ("total", "totals", "grand total")
_TOLERANCE = 1e-3  # relative: a spreadsheet saves rounded cells, and sums exact ones
_MIN_TERM_COUNT = 10  # a sum of fewer nonzero numbers may match by chance
_MIN_SPARSE_ROW_COUNT = 50  # rows of a label column from which fewer nonzero numbers suffice
_PROBED_ROW_COUNT = 1000  # last rows of a column, which decide whether all of it is parsed


def _may_end_in_total(labels: np.ndarray) -> bool:
    """Return whether the last row is unlabeled, or has a class of its own, such as a count."""
    return bool(labels[-1] < 0 or labels[-1] not in labels[:-1])


def _ends_in_outlier(numbers: np.ndarray) -> bool:
    return bool(abs(numbers[-1]) > 2 * np.nanmax(np.abs(numbers[:-1]), initial=0))


def check_last_id(
    table_name: str, labels: np.ndarray, node_ids: pa.Array | None, row_offset: int = 0
) -> None:
    """Raise `InputError` if the last row has an id such as "Total", and no ordinary label.

    `labels` and `node_ids` are those of the rows from `row_offset` on.
    """
    last_id = str(node_ids[-1].as_py()) if node_ids else ""
    if normalize_header(last_id).rstrip(":") in _TOTAL_IDS and _may_end_in_total(labels):
        row_count = row_offset + len(labels)
        raise InputError(
            f"{table_name}, data row {row_count} is a row of totals, not a node: delete it",
            value=last_id,
            row=row_count - 1,
        )


def check_last_number(
    table_name: str, column_name: str, numbers: np.ndarray, *, is_label: bool = False
) -> None:
    """Raise `InputError` if the last of `numbers` is the sum of the others, and not by chance.

    A few nonzero terms suffice only in a long, unsorted label column, whose maximum is seldom last.
    Among thousands of sparse feature columns, one would match by chance.
    """
    terms = np.nan_to_num(numbers[:-1])
    is_unsorted = (np.diff(np.abs(numbers[~np.isnan(numbers)])) < 0).any()
    allows_few_terms = is_label and len(terms) >= _MIN_SPARSE_ROW_COUNT and is_unsorted
    if (
        _ends_in_outlier(numbers)
        and (allows_few_terms or np.count_nonzero(terms) >= _MIN_TERM_COUNT)
        and np.isclose(numbers[-1], terms.sum(), rtol=_TOLERANCE, atol=0)
    ):
        raise InputError(
            f"{table_name}, data row {len(numbers)} is a row of totals, whose {column_name!r} is "
            "the sum of all others: delete it",
            value=float(numbers[-1]),
            row=len(numbers) - 1,
        )


def check_last_features(
    table_name: str,
    labels: np.ndarray,
    columns: Mapping[str, pa.ChunkedArray],
    encoders: Sequence[Encoder],
) -> None:
    """Run `check_last_number` on the numeric `columns`, unless the last label is ordinary.

    Every cell must be valid for its encoder.
    """
    if not _may_end_in_total(labels):
        return
    for encoder in encoders:
        if isinstance(encoder, NumberEncoder):
            column = columns[encoder.name]
            if _ends_in_outlier(_parse_numbers(encoder, column[-_PROBED_ROW_COUNT:])):
                check_last_number(table_name, encoder.name, _parse_numbers(encoder, column))


def _parse_numbers(encoder: NumberEncoder, column: pa.ChunkedArray) -> np.ndarray:
    return encoder.parse_column(decode_arrow_array(column), encoder.build_parser())
