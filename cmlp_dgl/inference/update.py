"""Add the rows, labels and events in files to a model file."""

import logging
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from filelock import FileLock

from cmlp_dgl.data.readers import arrays
from cmlp_dgl.data.tables.id_columns import check_id_precision
from cmlp_dgl.support.access import restrict_to_sources
from cmlp_dgl.support.overwrite import check_no_input_overwritten
from runtime import InputError, Predictor
from runtime.encoders.cells import convert_to_list
from runtime.encoders.labels import Labels
from runtime.errors import Argument, RowError
from runtime.history.history import UpdateCounts
from runtime.state.labels import LabelReader, convert_to_cells
from runtime.state.link_state import EncodedRows

from .input_chunks import InputChunk
from .input_file import InputFile, locate_row_error
from .linked_chunks import LinkedChunk, read_linked_chunks, read_tables
from .replay import locate_errors

log = logging.getLogger(__name__)


def update_model_file(
    model_path: Path,
    output_path: Path,
    *,
    nodes: Sequence[Path],
    labels: Sequence[Path],
    file_options: Mapping[str, Any],
    text_model: str | None = None,
) -> list[tuple[Path, UpdateCounts]]:
    """Write the updated model to `output_path` atomically, and return each input's counts.

    Args:
        model_path: The model file.
        output_path: It may be `model_path`. Concurrent updates to one output run in turn.
        nodes: Files of new rows.
        labels: Files of rows that were added before their labels.
        file_options: The fields of `InputFile` but `path`. Its `tables` are added too.
        text_model: As for `Predictor`.

    Raises:
        InputError: An input is invalid, or the model has no state. Nothing is then written.
    """
    options = InputFile(path=model_path, **file_options)
    input_paths = [*options.tables.values(), *options.edges, *nodes, *labels]
    check_no_input_overwritten(output_path, input_paths)
    lock_path = output_path.resolve().with_name(f".{output_path.name}.lock")
    with FileLock(lock_path), restrict_to_sources(output_path, [model_path, *input_paths]):
        predictor = Predictor(model_path, "cpu", backend="numpy", text_model=text_model)
        updater = predictor.state.get_updater()
        history = predictor.state.history
        tables = read_tables(predictor, options)
        resolver = predictor.link_resolver
        if (nodes or labels) and resolver and resolver.uses_edges and not options.edges:
            log.warning(
                "Without %s, these rows and labels reach no neighbor, and their edges cannot be "
                "added later",
                Argument("edges"),
            )
        # The order matters. Attributes come first, because the rows may join them. Events come
        # last, because a row's history cannot be computed once later events have been added.
        if history:
            with locate_errors(model_path, options.tables):
                history.add_attributes(tables)
        counts = [
            (path, _add_file(predictor, replace(options, path=path), tables, labels_only))
            for paths, labels_only in ((nodes, False), (labels, True))
            for path in paths
        ]
        for name, events in tables.items():
            with locate_errors(options.tables[name]):
                counts.append((options.tables[name], updater.add_events(name, events)))
        predictor.save_model(output_path)
    return counts


def _add_file(
    predictor: Predictor, input_file: InputFile, tables: Mapping[str, pa.Table], labels_only: bool
) -> UpdateCounts:
    """Add one file, chunk by chunk. A history needs it as one batch, to recognize an overlap."""
    updater = predictor.state.get_updater()
    preprocessor = predictor.preparation
    if input_file.is_array_file and predictor.state.history:
        raise InputError(f"{input_file.path}: expected a table, because this model has a history")
    label_reader = LabelReader(predictor.model, input_file.label_settings)
    has_table_ids = bool(input_file.id_column or (preprocessor and preprocessor.id_columns))
    input_file = replace(
        input_file,
        label_column=input_file.label_column or label_reader.column_name,
        is_label_required=labels_only or bool(input_file.label_column),
        is_frozen=labels_only,
        warns_about_old_rows=False,
        chunk_row_count=sys.maxsize if predictor.state.history else None,
        has_features=updater.needs_features(labels_only=labels_only, has_ids=has_table_ids),
    )
    array_labels = None
    array_ids = None
    if input_file.is_array_file:
        array_labels, array_ids = _read_array_columns(input_file, label_reader)
    has_ids = has_table_ids or array_ids is not None
    counts = np.zeros(2, int)
    for linked_chunk in read_linked_chunks(predictor, input_file, tables, array_ids):
        row_offset, chunk, ids, links = linked_chunk
        if not chunk.row_count:
            continue
        for name, column in ids.columns.items():  # rounded ids would be skipped as repeats
            check_id_precision(str(input_file.path), name, column)
        try:
            if array_labels:
                labels = array_labels.take(np.arange(chunk.row_count) + row_offset)
            else:
                labels = _read_table_labels(label_reader, input_file, chunk)
            encoded_rows = None
            if links or predictor.state.calibrator:
                encoded_rows = _encode_rows(linked_chunk, input_file, has_ids)
            counts += updater.add_batch(
                labels, chunk.history_rows, encoded_rows, labels_only=labels_only
            )
        except RowError as error:
            raise locate_row_error(error, input_file, row_offset) from None
    return UpdateCounts(*counts.tolist())


def _read_table_labels(
    label_reader: LabelReader, input_file: InputFile, chunk: InputChunk
) -> Labels:
    """Return the labels of a table's `chunk`. Without a label column, every row is unlabeled."""
    if chunk.label_cells is None:
        return label_reader.read_argument(None, chunk.row_count)
    return label_reader.read_cells(str(input_file.label_column), chunk.label_cells)


def _encode_rows(linked_chunk: LinkedChunk, input_file: InputFile, has_ids: bool) -> EncodedRows:
    """Return a chunk's links and features, with its ids or, without them, its link columns."""
    chunk = linked_chunk.chunk
    features = chunk.compute_features() if input_file.has_features else None
    if not has_ids or (linked_chunk.links is None and linked_chunk.ids.is_row_index):
        link_columns = list(map(convert_to_list, chunk.link_columns))
        return EncodedRows(linked_chunk.links, None, features, link_columns)
    if linked_chunk.ids.is_row_index:
        raise InputError(
            f"{input_file.path} lacks the id column of training: name its own with ",
            Argument("id"),
            parameter="id",
        )
    return EncodedRows(linked_chunk.links, linked_chunk.ids.values.to_pylist(), features)


def _read_array_columns(
    input_file: InputFile, label_reader: LabelReader
) -> tuple[Labels, pa.Array | None]:
    """Return the labels of an array file, and its array "ids" if it has one."""
    path = input_file.path
    with arrays.open_arrays(path) as archive:
        row_count = arrays.get_features(path, archive).shape[0]
        raw_labels = None
        if input_file.is_label_required or not archive.keys().isdisjoint(arrays.LABEL_KEYS):
            raw_labels = arrays.get_labels(path, archive)
        raw_ids = archive.get("ids")
    try:
        ids = None if raw_ids is None else pa.array(convert_to_cells("ids", raw_ids, row_count))
        return label_reader.read_argument(raw_labels, row_count), ids
    except InputError as error:
        raise InputError(f"{path}: ", error) from None
