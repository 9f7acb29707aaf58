"""Stream one Parquet file, decoding only the selected columns."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from cmlp_dgl._compat import minimal_imports
from runtime.encoders.headers import normalize_header

from . import arrow_columns
from .arrow_columns import ColumnBatch
from .table import TableStream, select_column_indices

_TARGET_BATCH_CELL_COUNT = 2**20
_TARGET_BATCH_BYTES = 2**23  # before decoding
_MIN_BATCH_ROW_COUNT = 256
_MAX_BATCH_ROW_COUNT = 32_000  # at most a `Preprocessor`'s chunk
_MAX_DICTIONARY_BYTES = 2**15  # compressed; Arrow copies a column's dictionary into every batch


def _open_reader(path: Path, dictionary_names: list[str] | None = None) -> pq.ParquetFile:
    return pq.ParquetFile(
        path,
        read_dictionary=dictionary_names,
        pre_buffer=False,
        buffer_size=2**20,
        # Spark writes INT96 timestamps. In nanoseconds, the default, 9999-12-31 overflows to 1816.
        coerce_int96_timestamp_unit="us",
    )


def is_parquet(path: Path) -> bool:
    """Return whether `path` has Parquet's suffix or magic number: Hive writes no suffix."""
    if path.suffix.lower() == ".pq" or ".parquet" in map(str.lower, path.suffixes[-2:]):
        return True
    with path.open("rb") as file:
        return file.read(5) == b"PAR1\x15"  # 0x15 starts a page header or the footer


def _iter_column_chunks(
    metadata: pq.FileMetaData, column_keys: Collection[str] | None, row_group_count: int
) -> Iterator[pq.ColumnChunkMetaData]:
    """Yield the chunks of the columns `column_keys`, in the first `row_group_count` row groups."""
    leaf_paths = [metadata.schema.column(index).path for index in range(metadata.num_columns)]
    column_names = [re.sub(r"\.list\.\w+$", "", leaf_path) for leaf_path in leaf_paths]
    column_indices = select_column_indices(column_names, column_keys)
    for row_group in map(metadata.row_group, range(min(row_group_count, metadata.num_row_groups))):
        yield from map(row_group.column, column_indices)


def count_bytes(path: Path, column_keys: Collection[str]) -> int:
    """Return the compressed size of the columns whose `normalize_header` is in `column_keys`."""
    metadata = pq.read_metadata(path)
    chunks = _iter_column_chunks(metadata, column_keys, metadata.num_row_groups)
    return sum(chunk.total_compressed_size for chunk in chunks)


def _choose_batch_size(metadata: pq.FileMetaData, column_keys: Collection[str] | None) -> int:
    """Return the rows per batch, which are fewer for many columns or for long cells."""
    sizes = [
        chunk.total_uncompressed_size for chunk in _iter_column_chunks(metadata, column_keys, 1)
    ]
    if not sum(sizes):
        return _MAX_BATCH_ROW_COUNT
    batch_size = min(
        _TARGET_BATCH_CELL_COUNT // len(sizes),
        _TARGET_BATCH_BYTES * max(metadata.row_group(0).num_rows, 1) // sum(sizes),
    )
    return int(min(max(batch_size, _MIN_BATCH_ROW_COUNT), _MAX_BATCH_ROW_COUNT))


def _get_range_indexes(schema: pa.Schema, row_count: int) -> dict[str, range]:
    """Return each named `RangeIndex`, which pandas stores only in the metadata."""
    range_by_name = {
        str(index["name"]): range(index["start"], index["stop"], index["step"])
        for index in (schema.pandas_metadata or {}).get("index_columns", [])
        if isinstance(index, dict) and index["name"] not in (None, *schema.names)
    }
    return {name: ids for name, ids in range_by_name.items() if len(ids) == row_count}


def _find_dictionary_columns(reader: pq.ParquetFile, column_keys: Collection[str]) -> list[str]:
    """Return the text columns of `column_keys` with a small dictionary in the first row group."""
    text_names = {
        field.name
        for field in reader.schema_arrow
        if normalize_header(field.name) in column_keys
        and arrow_columns.get_decoded_type(field.type) in (pa.string(), pa.large_string())
    }
    return [
        chunk.path_in_schema
        for chunk in _iter_column_chunks(reader.metadata, column_keys, 1)
        if chunk.path_in_schema in text_names
        and chunk.has_dictionary_page
        and chunk.data_page_offset - chunk.dictionary_page_offset <= _MAX_DICTIONARY_BYTES
    ]


def open_file(
    path: Path, column_keys: Collection[str] | None, dictionary_keys: Collection[str]
) -> TableStream:
    """Open the columns whose `normalize_header` is in `column_keys`, or all for None.

    Those in `dictionary_keys` may remain dictionary arrays. The file is open only while its batches
    are iterated, since a directory may have thousands.
    """
    with _open_reader(path) as reader:
        schema = reader.schema_arrow
        range_by_name = _get_range_indexes(schema, reader.metadata.num_rows)
        dictionary_names = _find_dictionary_columns(reader, dictionary_keys)
        batch_size = _choose_batch_size(reader.metadata, column_keys)
    source_column_names = [*schema.names, *range_by_name]
    column_indices = select_column_indices(source_column_names, column_keys)
    column_names = [source_column_names[index] for index in column_indices]
    stored_fields = [schema.field(index) for index in column_indices if index < len(schema)]
    if any("[ns" in str(field.type) for field in stored_fields):
        minimal_imports.enable_arrow_pandas()  # Python's own types cannot hold nanoseconds
    stored_count = len(stored_fields)
    selected_ranges = [range_by_name[name] for name in column_names[stored_count:]]

    def iter_batches() -> Iterator[ColumnBatch]:
        start = 0
        # At least one column is read, so that a batch has a length.
        read_names = (
            None if column_keys is None else column_names[:stored_count] or schema.names[:1]
        )
        with _open_reader(path, dictionary_names) as reader:
            for batch in reader.iter_batches(batch_size, columns=read_names):
                row_slice = slice(start, start + len(batch))
                start = row_slice.stop
                batch = batch if read_names is None else batch.select(read_names)
                stored_columns = [
                    column if name in dictionary_names else arrow_columns.decode_column(column)
                    for name, column in zip(batch.column_names, batch.columns, strict=True)
                ]
                range_columns = [pa.array(ids[row_slice], pa.int64()) for ids in selected_ranges]
                yield (stored_columns[:stored_count] + range_columns) or stored_columns

    column_types = [arrow_columns.get_decoded_type(field.type) for field in stored_fields]
    column_types += [pa.int64()] * len(selected_ranges)
    return TableStream(
        str(path),
        column_names,
        iter_batches(),
        is_typed=True,
        column_types=column_types,
        source_column_names=source_column_names,
    )
