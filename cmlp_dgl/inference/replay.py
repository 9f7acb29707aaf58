"""Compute the history features of a file's rows, with later events replayed in time order."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cmlp_dgl.data.tables.cell_errors import get_advice_segments, locate_row_errors
from cmlp_dgl.data.tables.column_lookup import resolve_column_names
from cmlp_dgl.data.tables.reading import TextOptions, open_table
from cmlp_dgl.data.tables.table import TableStream
from runtime import InputError, Predictor
from runtime.errors import Argument, RowError
from runtime.history.history import History
from runtime.history.replay import replay_history
from runtime.history.spec import ROW_TABLE
from runtime.state.labels import LabelReader

from .input_file import InputFile
from .value_formats import convert_history_columns

log = logging.getLogger(__name__)

_DEFAULT_ADVICE = ["Correct or remove that row"]


class RowTimeline(NamedTuple):
    """When each replayed row and its label became known.

    Attributes:
        times: Each row's timestamp.
        is_trained: Whether each row is no later than the newest labeled row that the model holds.
        label_times: When each label became known. Infinite for one that is absent, hidden, of a row
            that `is_trained` or, in a regression, repeated.
        label_values: As `Labels.values`.
    """

    times: np.ndarray
    is_trained: np.ndarray
    label_times: np.ndarray
    label_values: np.ndarray

    def slice_rows(self, rows: slice) -> "RowTimeline":
        """Return the timeline of `rows`."""
        return RowTimeline(*(array[rows] for array in self))


class ReplayedRows(NamedTuple):
    """The rows' history features, shape (row_count, feature_count), and their timeline."""

    features: np.ndarray
    timeline: RowTimeline


@contextmanager
def locate_errors(
    path: Path | str, table_paths: Mapping[str, Path] | None = None
) -> Iterator[None]:
    """Name the file and data row of a `RowError`: in `path`, or in one of the related tables."""
    try:
        yield
    except InputError as error:
        cause = error
        if table_paths and error.parameter == "tables" and isinstance(error.__cause__, RowError):
            path = table_paths[error.value]
            cause = error.__cause__
        if not isinstance(cause, RowError):
            raise
        advice = get_advice_segments(cause) or _DEFAULT_ADVICE
        with locate_row_errors(str(path), range(cause.row + 1), advice):
            raise cause from None


def _read_related_table(
    history: History,
    name: str,
    path: Path,
    encoding: str | None,
    format_overrides: Mapping[str, str],
) -> pa.Table:
    required_names = history.list_columns(name)
    table = open_table(
        path,
        text_options=TextOptions(encoding=encoding),
        header_names=required_names,
        columns=[*required_names, *history.list_identity_columns(name)],
    )
    resolve_column_names(table.name, required_names, table.source_column_names)
    rows = pa.Table.from_arrays(table.read_columns(), table.column_names)
    with locate_errors(path):
        return convert_history_columns(
            history, name, rows, format_overrides, table.has_decimal_commas
        )


def read_related_tables(
    history: History | None,
    paths: Mapping[str, Path],
    encoding: str | None,
    format_overrides: Mapping[str, str],
) -> dict[str, pa.Table]:
    """Read the tables in `paths` that yield features, in the order in which to add them.

    Raises:
        InputError: A table is not one of training, is unreadable, or lacks a column.
    """
    table_names = history.spec.table_names if history else []
    if unknown_names := sorted(paths.keys() - set(table_names)):
        advice: list[str | Argument] = ["It was trained without ", Argument("tables")]
        if table_names:
            advice = [f"Name the file as one of {table_names}: ", Argument("tables", "NAME=FILE")]
        raise InputError(
            f"the model has no table {unknown_names[0]!r}. ",
            *advice,
            parameter="tables",
            value=unknown_names[0],
        )
    if history is None:
        return {}
    return {
        name: _read_related_table(history, name, paths[name], encoding, format_overrides)
        for name in history.sort_table_names(paths)
        if history.list_columns(name)
    }


def replay_table(
    predictor: Predictor,
    input_file: InputFile,
    table: TableStream,
    rows: pa.Table,
    related_tables: Mapping[str, pa.Table],
) -> tuple[pa.Table, ReplayedRows | None]:
    """Compute each row's history features as of its timestamp.

    Each row is an event for later rows, and so is its label, unless `input_file.is_frozen`.

    Args:
        predictor: A model with a history, which is not changed.
        input_file: The options for reading the rows.
        table: The open `input_file`.
        rows: All rows of `table`.
        related_tables: Later events and attributes, from `read_related_tables`.

    Returns:
        The rows with the types that the history reads, and their features. The latter are None
        unless `input_file.has_features`.

    Raises:
        InputError: A column is missing, or a cell is invalid.
    """
    history = predictor.state.history
    assert history is not None
    with locate_errors(table.name, input_file.tables):
        rows = convert_history_columns(
            history, ROW_TABLE, rows, input_file.format_overrides, table.has_decimal_commas
        )
        if not input_file.has_features:
            return rows, None
        return rows, _replay_rows(predictor, input_file, table.name, rows, related_tables)


def _replay_rows(
    predictor: Predictor,
    input_file: InputFile,
    table_name: str,
    rows: pa.Table,
    related_tables: Mapping[str, pa.Table],
) -> ReplayedRows:
    history = predictor.state.history
    assert history is not None
    label_settings = input_file.label_settings
    label_delays = [source.delay for source in history.spec.sources if source.is_label_source]
    with warnings.catch_warnings(record=True, action="default") as caught_warnings:
        times = history.get_row_times(history.parse_rows(rows))
        events = None if input_file.is_frozen else rows
        labels = None
        if not input_file.is_frozen and label_delays:
            label_reader = LabelReader(predictor.model, label_settings, allow_new_classes=True)
            labels = label_reader.read_column(rows, input_file.label_column, is_required=False)
        features = replay_history(
            history,
            rows,
            events,
            labels,
            related_tables,
            warns_about_old_rows=input_file.warns_about_old_rows,
        )
    for warning in caught_warnings:
        log.warning("%s: %s", table_name, warning.message)
    is_trained = times <= history.newest_label_time
    timeline = RowTimeline(times, is_trained, np.full(len(times), np.inf), np.zeros(len(times)))
    if labels is not None and labels.is_labeled.any():
        label_times = np.where(labels.is_labeled & ~is_trained, times + label_delays[0], np.inf)
        if predictor.state.calibrator:  # nothing else reads the label times
            label_times[history.find_repeated_labels(rows, labels)] = np.inf
        timeline = RowTimeline(times, is_trained, label_times, labels.values)
        log.info(
            "Each row sees the labels of earlier rows of %s, after the label delay. In predict and "
            "evaluate, %s hides them",
            table_name,
            Argument("frozen", True),
        )
    return ReplayedRows(features, timeline)
