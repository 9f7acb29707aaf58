"""Read an `InputFile`, a table or an array file, in chunks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from cmlp_dgl.data.tables import arrow_columns, id_columns
from cmlp_dgl.data.tables.arrow_columns import ColumnBatch
from cmlp_dgl.data.tables.reading import TableStream
from cmlp_dgl.data.tables.time_columns import TimeColumn, parse_time_column
from runtime import InputError, Predictor
from runtime.encoders import columnar
from runtime.encoders.headers import normalize_header
from runtime.encoders.preprocessor import TimeSpec
from runtime.engines import inputs
from runtime.engines.records import encode_columns

from . import replay, value_formats
from .input_columns import InputColumns, open_input_table
from .input_file import InputFile

# Bounds on one chunk of an array file: its features or its probabilities, and its rows.
_MAX_ARRAY_CHUNK_VALUE_COUNT = 2**22
_MAX_ARRAY_CHUNK_ROW_COUNT = 8192
_MAX_MERGED_BATCH_COUNT = 8  # reader batches that are concatenated into one


class IdColumn(NamedTuple):
    """The ids of a chunk's rows, as one or more named columns."""

    columns: dict[str, pa.Array]
    is_row_index: bool = False

    @classmethod
    def from_row_range(cls, start: int, row_count: int) -> Self:
        """Return row indices from `start` on, for input that has no ids."""
        return cls({"row": pa.array(np.arange(start, start + row_count))}, is_row_index=True)

    @property
    def values(self) -> pa.Array:
        """One id for each row. Several columns are joined, as in `Dataset.ids`."""
        columns = list(self.columns.values())
        return columns[0] if len(columns) == 1 else id_columns.join_id_columns(columns)


class InputChunk(NamedTuple):
    """Consecutive rows of an input file."""

    row_count: int
    compute_features: Callable[[], Any]  # deferred, so that a worker thread can encode the rows
    ids: IdColumn | None = None
    label_cells: pa.Array | None = None
    link_columns: Sequence[pa.Array] = ()
    times: TimeColumn | None = None
    timeline: replay.RowTimeline | None = None
    history_rows: pa.Table | None = None  # the columns that the model's history reads
    feature_columns: Sequence[pa.Array] = ()  # `Preprocessor.column_names`, maybe as dictionaries


def read_chunks(
    predictor: Predictor,
    input_file: InputFile,
    link_column_names: list[str],
    related_tables: Mapping[str, pa.Table],
    *,
    read_times: bool = False,
) -> Iterator[InputChunk]:
    """Return the rows of `input_file` in chunks, with the columns `link_column_names` of a table.

    There is always at least one chunk, so that an empty input still gives an output with a header.
    With `read_times`, the chunks have the time column of training, if the table has it.
    `related_tables` is the content of `input_file.tables`.

    Raises:
        InputError: The file is unreadable, lacks a column, or is a table for a model of arrays.
    """
    if input_file.is_array_file:
        return _read_array_chunks(predictor, input_file.path)
    if predictor.preparation is None:
        raise InputError(
            f"{input_file.path}: expected an .npy or .npz file, because this model was trained on "
            "arrays",
            value=input_file.path,
        )
    time_spec = predictor.preparation.time_spec if read_times else None
    return _read_table_chunks(predictor, input_file, link_column_names, time_spec, related_tables)


def _read_array_chunks(predictor: Predictor, path: Path) -> Iterator[InputChunk]:
    from cmlp_dgl.data.readers import array_blocks

    row_width = max(predictor.num_features, len(predictor.classes))
    chunk_size = min(max(_MAX_ARRAY_CHUNK_VALUE_COUNT // row_width, 1), _MAX_ARRAY_CHUNK_ROW_COUNT)
    validate = partial(inputs.to_feature_matrix, feature_count=predictor.num_features)
    for block in array_blocks.read_feature_blocks(path, chunk_size, validate):
        yield InputChunk(block.shape[0], partial(validate, block))


def _read_table_chunks(
    predictor: Predictor,
    input_file: InputFile,
    link_column_names: list[str],
    time_spec: TimeSpec | None,
    related_tables: Mapping[str, pa.Table],
) -> Iterator[InputChunk]:
    preprocessor = predictor.preparation
    assert preprocessor is not None
    table, columns = open_input_table(predictor, input_file, link_column_names, time_spec)
    if predictor.state.history:  # a row's history may be anywhere in the file, so read all of it
        batches = iter([list(map(columnar.decode_arrow_array, table.read_columns()))])
    elif table.separator:
        # Without ids, only the row index ties a prediction to its row, so blank rows are kept.
        batches = table.iter_nonblank_batches() if columns.id_index_by_name else table.batches
        batches = _merge_batches(batches, preprocessor.chunk_row_count)
    else:
        batches = table.batches
    batches = value_formats.convert_numeric_labels(predictor, input_file, table, batches)
    first_batch = next(batches, [pa.array([], pa.string())] * len(table.column_names))
    history_rows = None
    replayed = None
    if predictor.state.history:
        history_rows = pa.Table.from_arrays(first_batch, table.column_names)
        if input_file.id_column:
            history_rows = _add_training_id(history_rows, columns, preprocessor.id_columns)
        history_rows, replayed = replay.replay_table(
            predictor, input_file, table, history_rows, related_tables
        )
    preprocessor = value_formats.adapt_preprocessor(
        preprocessor,
        input_file.format_overrides,
        table.has_decimal_commas,
        columns.select_features(first_batch),
    )
    chunk_size = input_file.chunk_row_count or preprocessor.chunk_row_count
    for rows, batch in _split_batches(chain([first_batch], batches), chunk_size):
        ids = {name: _convert_ids(table, batch[i]) for name, i in columns.id_index_by_name.items()}
        times = None
        if time_spec and columns.time_index is not None:
            times = _parse_times(
                table, batch[columns.time_index], time_spec, input_file, rows.start
            )
        history_features = replayed.features[rows] if replayed else None
        feature_columns = columns.select_features(batch)
        yield InputChunk(
            row_count=len(batch[0]),
            compute_features=partial(
                encode_columns, preprocessor, feature_columns, history_features
            ),
            ids=IdColumn(ids) if ids else None,
            label_cells=None if columns.label_index is None else batch[columns.label_index],
            link_columns=[batch[index] for index in columns.link_indices],
            times=times,
            timeline=replayed.timeline.slice_rows(rows) if replayed else None,
            history_rows=None if history_rows is None else history_rows[rows],
            feature_columns=feature_columns,
        )


def _add_training_id(rows: pa.Table, columns: InputColumns, id_names: list[str]) -> pa.Table:
    """Return `rows` with their id column also under the name in `id_names`, which a history reads.

    Nothing is added if `rows` have that name, or if their id is composite or not unique.
    """
    ids = rows.select(list(columns.id_index_by_name.values()))
    if not len(id_names) == ids.num_columns == 1:
        return rows
    has_training_id = normalize_header(id_names[0]) in map(normalize_header, rows.column_names)
    if has_training_id or not arrow_columns.has_unique_rows(ids):
        return rows
    return rows.append_column(id_names[0], ids.column(0))


def _parse_times(
    table: TableStream, cells: pa.Array, time_spec: TimeSpec, input_file: InputFile, row_offset: int
) -> TimeColumn:
    """Parse one chunk of the time column, whose first row has the index `row_offset`."""
    times = parse_time_column(
        table.name,
        time_spec.column,
        cells,
        table.has_decimal_commas,
        value_formats.find_override(input_file.format_overrides, time_spec.column),
        time_spec.value_format,
        row_offset,
    )
    return replace(times, is_exact=time_spec.is_exact)


def _convert_ids(table: TableStream, cells: pa.Array) -> pa.Array:
    """Return id `cells` as text, unless the file stores them as integers."""
    is_integer = table.is_typed and pa.types.is_integer(cells.type)
    return cells if is_integer else arrow_columns.to_text(cells)


def _split_batches(
    batches: Iterator[ColumnBatch], max_row_count: int
) -> Iterator[tuple[slice, ColumnBatch]]:
    """Yield (row range in the table, batch) for at most `max_row_count` rows at a time.

    An empty batch is yielded too.
    """
    rows = slice(0, 0)
    for batch in batches:
        for start in range(0, max(len(batch[0]), 1), max_row_count):
            chunk = [column.slice(start, max_row_count) for column in batch]
            rows = slice(rows.stop, rows.stop + len(chunk[0]))
            yield rows, chunk


def _merge_batches(batches: Iterator[ColumnBatch], max_row_count: int) -> Iterator[ColumnBatch]:
    """Concatenate batches up to about `max_row_count` rows.

    Larger batches encode faster, because each distinct value is parsed once per batch.
    """
    pending_batches: list[ColumnBatch] = []
    for batch in batches:
        pending_batches.append(batch)
        next_row_count = (len(pending_batches) + 1) * len(batch[0])
        if next_row_count > max_row_count or len(pending_batches) == _MAX_MERGED_BATCH_COUNT:
            yield _concatenate_batches(pending_batches)
            pending_batches = []
    if pending_batches:
        yield _concatenate_batches(pending_batches)


def _concatenate_batches(batches: list[ColumnBatch]) -> ColumnBatch:
    return list(map(pa.concat_arrays, zip(*batches, strict=True)))
