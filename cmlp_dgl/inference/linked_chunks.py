"""Read an input file in chunks, with each row's id and its links to the model's ids."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import pyarrow as pa

from runtime import Predictor
from runtime.links.resolver import ResolvedLinks

from . import replay, value_formats
from .input_chunks import IdColumn, InputChunk, read_chunks
from .input_file import InputFile


class LinkedChunk(NamedTuple):
    """A chunk of `read_chunks`, with its ids or row indices. `links` is None without link ids."""

    row_offset: int  # index of the chunk's first row in the file
    chunk: InputChunk
    ids: IdColumn
    links: ResolvedLinks | None


def read_tables(predictor: Predictor, input_file: InputFile) -> dict[str, pa.Table]:
    """Return `replay.read_related_tables` for `input_file.tables`, and check its overrides."""
    overrides = input_file.format_overrides
    value_formats.check_override_names(predictor, input_file)
    return replay.read_related_tables(
        predictor.state.history, input_file.tables, input_file.encoding, overrides
    )


def read_linked_chunks(
    predictor: Predictor,
    input_file: InputFile,
    related_tables: Mapping[str, pa.Table],
    array_ids: pa.Array | None = None,
) -> Iterator[LinkedChunk]:
    """Yield at least one chunk. Its links are resolved when it is requested.

    Args:
        predictor: The model.
        input_file: The rows and their edge files.
        related_tables: The result of `read_tables`.
        array_ids: The ids of an array file's rows, if they have any.

    Raises:
        InputError: A file is unreadable, or the edge files do not match the rows or the model.
    """
    file_links = None
    if input_file.edges or predictor.link_resolver:
        from .link_inputs import FileLinks  # imports SciPy

        training_id_columns = predictor.preparation.id_columns if predictor.preparation else []
        id_column = input_file.id_column or ",".join(training_id_columns)
        file_links = FileLinks(predictor, input_file, id_column)
    link_names = file_links.link_column_names if file_links else []
    read_times = bool(file_links and file_links.needs_row_times)
    chunks = read_chunks(predictor, input_file, link_names, related_tables, read_times=read_times)
    row_offset = 0
    for chunk in chunks:
        ids = chunk.ids or IdColumn.from_row_range(row_offset, chunk.row_count)
        if array_ids is not None:
            ids = IdColumn({"id": array_ids.slice(row_offset, chunk.row_count)})
        links = None
        if file_links:
            links = file_links.resolve_links(
                ids.values, chunk.link_columns, chunk.times, has_row_numbers=ids.is_row_index
            )
        yield LinkedChunk(row_offset, chunk, ids, links)
        row_offset += chunk.row_count
    if file_links:
        file_links.check_edges_matched()
