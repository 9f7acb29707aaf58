"""List and concatenate the parts of a table: the files of a directory, or a list of tables."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, filterfalse
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from cmlp_dgl.data import paths
from runtime import InputError
from runtime.encoders.headers import normalize_header

from . import arrow_columns, delta, id_columns
from .arrow_columns import ColumnBatch
from .table import TableStream, select_column_indices

type PartitionValues = dict[str, str | None]  # {"year": "2024"} for a file under year=2024/

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_CANONICAL_INTEGER_PATTERN = re.compile(r"0|-?[1-9][0-9]{0,17}")
# Globs that identify a directory whose data files are not exactly the table's current rows.
_UNSUPPORTED_LAYOUT_BY_GLOB = {
    "metadata/*.metadata.json": "an Iceberg table",
    ".hoodie": "a Hudi table",
    "_temporary/*/*/*": "the output of an unfinished Spark job",
}


def _raise_error(error: OSError) -> None:
    raise error


def _is_data_name(name: str) -> bool:
    """Return False for a hidden file or directory, and for metadata such as _SUCCESS."""
    return not name.startswith(".") and (not name.startswith("_") or "=" in name)


def _list_hive_files(directory: Path) -> dict[Path, PartitionValues]:
    """Return each data file's partition values, from its key=value directories, sorted by path."""
    partition_by_path: dict[Path, PartitionValues] = {}
    for parent, directory_names, file_names in os.walk(
        directory, onerror=_raise_error, followlinks=True
    ):
        directory_names[:] = filter(_is_data_name, directory_names)
        segments = [name.partition("=") for name in Path(parent).relative_to(directory).parts]
        partition_values = {
            unquote(key): None if value == _HIVE_NULL else unquote(value)
            for key, equals_sign, value in segments
            if equals_sign
        }
        for name in filter(_is_data_name, file_names):
            if (path := Path(parent, name)).stat().st_size:  # Spark writes empty part files
                partition_by_path[path] = partition_values
    return dict(sorted(partition_by_path.items(), key=lambda item: item[0].as_posix()))


def list_files(directory: Path) -> dict[Path, PartitionValues]:
    """Return the partition values of each data file of the table in `directory`, by its path.

    Raises:
        InputError: There is no data file, or the current ones cannot be determined.
    """
    for parent in directory.resolve().parents:
        if (parent / delta.LOG_DIRECTORY).is_dir():
            raise InputError(f"{directory} is inside the Delta table {parent}: pass that directory")
    for glob, layout_name in _UNSUPPORTED_LAYOUT_BY_GLOB.items():
        if any(directory.glob(glob)):
            raise InputError(
                f"{directory} is {layout_name}, so its files may lack rows or contain deleted "
                "ones. Export its current rows to Parquet"
            )
    is_delta = paths.is_directory(directory / delta.LOG_DIRECTORY)
    partition_by_path = delta.list_files(directory) if is_delta else _list_hive_files(directory)
    if not partition_by_path:
        raise InputError(f"{directory} is a directory without Parquet, CSV or JSON files")
    return partition_by_path


def build_partition_columns(partitions: Sequence[PartitionValues]) -> dict[str, pa.Array]:
    """Return an array for each partition key, with one value for each of `partitions`.

    The array is int64 if every value is a canonical integer, so 007 stays text.
    """
    columns = {}
    for key in dict.fromkeys(chain.from_iterable(partitions)):
        texts = [partition.get(key) or None for partition in partitions]
        is_integer = all(map(_CANONICAL_INTEGER_PATTERN.fullmatch, filter(None, texts)))
        column = pa.array(texts, pa.string())
        columns[key] = column.cast(pa.int64()) if is_integer else column
    return columns


def check_headers(tables: Sequence[TableStream], optional_names: Collection[str] = ()) -> None:
    """Raise `InputError` unless all `tables` have the same columns, except `optional_names`."""
    optional_keys = set(map(normalize_header, optional_names))
    first_keys = set(map(normalize_header, tables[0].source_column_names))
    for table in tables[1:]:
        keys = set(map(normalize_header, table.source_column_names))
        unmatched_keys = (keys ^ first_keys) - optional_keys
        if unmatched_keys := set(filterfalse(id_columns.is_pandas_index, unmatched_keys)):
            raise InputError(
                f"{tables[0].name} and {table.name} are parts of one table, and only one has the "
                f"column {min(unmatched_keys)[:60]!r}. Give each part the same header; to add "
                "columns to rows, join the files first",
                value=min(unmatched_keys),
            )


def _promote_types(data_types: Sequence[pa.DataType]) -> pa.DataType:
    """Return a type that can represent all `data_types`; text if there is no other."""
    schemas = [pa.schema({"column": data_type}) for data_type in set(data_types)]
    try:
        common_type = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return pa.string()
    if pa.types.is_timestamp(common_type) and len(schemas) > 1:  # nanoseconds overflow in 2262
        return pa.timestamp("us", common_type.tz)
    return common_type


def _find_common_types(
    tables: Sequence[TableStream], partition_column_by_key: dict[str, pa.Array]
) -> dict[str, pa.DataType]:
    """Return each column's promoted type by its normalized name, from the tables' known types."""
    types_by_key = {key: [column.type] for key, column in partition_column_by_key.items()}
    for table in tables:
        for name, data_type in zip(table.column_names, table.column_types or [], strict=True):
            types_by_key.setdefault(normalize_header(name), []).append(data_type)
    return {key: _promote_types(data_types) for key, data_types in types_by_key.items()}


def _cast_column(column: pa.Array, data_type: pa.DataType | None, location: str) -> pa.Array:
    """Cast `column` to `data_type`, unless that is None. `location` names it in the error."""
    if data_type is None or column.type == data_type:
        return column
    if data_type == pa.string() and column.type != pa.null():
        return arrow_columns.to_text(column)
    try:
        return column.cast(data_type, safe=not pa.types.is_timestamp(data_type))
    except pa.ArrowException as error:
        raise InputError(
            f"{location} is {column.type}, and cannot be cast to the other parts' {data_type} "
            f"({error}). Write it with one type in all parts"
        ) from error


def concatenate_tables(
    table_name: str,
    tables: Sequence[TableStream],
    partition_columns: dict[str, pa.Array],
    column_keys: Collection[str] | None,
) -> TableStream:
    """Return the rows of `tables` in order, with the union of their columns.

    A column that a table lacks is missing in that table's rows.

    Args:
        table_name: The result's name in messages.
        tables: The parts.
        partition_columns: Additional columns, each with one value for each of `tables`.
        column_keys: The normalized names of the `partition_columns` to keep; None keeps all.
    """
    partition_names = list(partition_columns)
    source_column_names = chain(*(table.source_column_names for table in tables), partition_names)
    selected_partition_names = [
        partition_names[index] for index in select_column_indices(partition_names, column_keys)
    ]
    name_by_key: dict[str, str] = {}
    for name in chain(*(table.column_names for table in tables), selected_partition_names):
        name_by_key.setdefault(normalize_header(name), name)
    partition_column_by_key = {
        normalize_header(name): partition_columns[name] for name in selected_partition_names
    }

    separator = next((table.separator for table in tables if table.separator), "")
    if all(table.column_types is not None for table in tables):
        type_by_key = _find_common_types(tables, partition_column_by_key)
    else:
        type_by_key = dict.fromkeys(name_by_key if separator else (), pa.string())
    # Once it has a partition value, a blank line could not be distinguished from a row.
    drop_blank_rows = bool(partition_column_by_key and separator)

    def iter_batches() -> Iterator[ColumnBatch]:
        for table_index, table in enumerate(tables):
            keys = list(map(normalize_header, table.column_names))
            for batch in table.iter_nonblank_batches() if drop_blank_rows else table.batches:
                if not batch:
                    continue
                row_count = len(batch[0])
                column_by_key = {
                    key: pa.repeat(column[table_index], row_count)
                    for key, column in partition_column_by_key.items()
                }
                column_by_key |= dict(zip(keys, batch, strict=False))
                missing_column = pa.repeat("", row_count) if separator else pa.nulls(row_count)
                yield [
                    _cast_column(
                        column_by_key.get(key, missing_column),
                        type_by_key.get(key),
                        f"{table.name}, column {key!r}",
                    )
                    for key in name_by_key
                ]

    return TableStream(
        table_name,
        list(name_by_key.values()),
        iter_batches(),
        separator,
        has_decimal_commas=any(table.has_decimal_commas for table in tables),
        is_typed=all(table.is_typed for table in tables),
        source_column_names=list(dict.fromkeys(source_column_names)),
    )
