"""Open a file, a directory or a data frame as a `TableStream`. Delimited cells stay text."""

import csv
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from cmlp_dgl.data import paths
from runtime import InputError, limits
from runtime.encoders.headers import normalize_header
from runtime.errors import Argument

from . import delimited, frames, json_file, multipart, parquet
from .arrow_columns import ColumnBatch
from .table import TableStream, select_column_indices
from .text_file import CODEC_BY_SUFFIX, MAX_LINE_LENGTH, TextFile, get_format_suffix

log = logging.getLogger(__name__)

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_JSON_SUFFIXES = (*_JSON_LINES_SUFFIXES, ".json")
_UNSUPPORTED_SUFFIXES = ".xlsx .xls .ods .zip .xz .npy .npz .feather .arrow .orc .avro .pkl".split()
_ASCII_INCOMPATIBLE_ENCODINGS = ("utf-16", "utf16", "utf-32", "utf32")
_POSITIONAL_NAME_PATTERN = re.compile(r"column \d+")


@dataclass(frozen=True, kw_only=True)
class TextOptions:
    """How to decode and split a text file."""

    encoding: str | None = None  # of a file without a byte order mark. None: UTF-8
    separator: str | None = None  # None: detected from the first lines
    encoding_parameter: str = "encoding"  # the parameter that a decoding error tells users to set

    @classmethod
    def from_edge_encoding(
        cls, edge_encoding: str | None, node_encoding: str | None, separator: str | None = None
    ) -> Self:
        """Return the options of an edge table.

        `edge_encoding` defaults to `node_encoding`, if that decodes an ASCII file correctly.
        """
        if edge_encoding is None and node_encoding:
            normalized_name = node_encoding.lower().replace("_", "-")
            if not normalized_name.startswith(_ASCII_INCOMPATIBLE_ENCODINGS):
                edge_encoding = node_encoding
        return cls(encoding=edge_encoding, separator=separator, encoding_parameter="edge_encoding")


@dataclass(frozen=True, kw_only=True)
class _ReadOptions:
    """The arguments of `open_table` that apply to each of a table's parts."""

    text_options: TextOptions
    header_names: Sequence[str]
    column_keys: Collection[str] | None  # normalized names of the columns to read; None for all
    dictionary_keys: Collection[str]  # those of `dictionary_columns`
    is_edge_table: bool


def make_positional_names(column_count: int) -> list[str]:
    """Return "column 1", "column 2" and so on: the names of columns without a header."""
    return [f"column {number}" for number in range(1, column_count + 1)]


def are_positional_names(names: Sequence[str]) -> bool:
    """Return whether `names` is not empty, and each has the form "column 3"."""
    keys = map(normalize_header, names)
    return bool(names) and all(map(_POSITIONAL_NAME_PATTERN.fullmatch, keys))


def make_missing_header_error(table_name: str, column_count: int) -> InputError:
    """Return the error for a node table whose first row looks like data."""
    return InputError(
        f"{table_name} seems to have no header. Add one, or name columns by their position, as in ",
        Argument("label", f"column {column_count}"),
    )


def open_table(
    source: Any,
    description: str = "the table",
    *,
    text_options: TextOptions | None = None,
    header_names: Sequence[str] = (),
    columns: Collection[str] | None = None,
    dictionary_columns: Collection[str] = (),
    is_edge_table: bool = False,
) -> TableStream:
    """Open `source` as a stream of batches.

    Args:
        source: The path of a file or of a directory of parts, or a data frame.
        description: The name in messages of a `source` that is not a path.
        text_options: The encoding and separator of a text file.
        header_names: Columns that the header is expected to contain. If all are positional, such
            as "column 3", a delimited file is read as having no header.
        columns: The columns to read, of which absent ones are ignored; None reads all.
        dictionary_columns: The columns that may be dictionary arrays, if `source` is one Parquet
            file that stores them so. All others are decoded.
        is_edge_table: Whether `source` lists edges. If so, a delimited file may have no header,
            and the result's `column_names` are then the cells of its first edge.

    Raises:
        InputError: `source` cannot be read. Iterating the batches can raise it too.
    """
    options = _ReadOptions(
        text_options=text_options or TextOptions(),
        header_names=header_names,
        column_keys=None if columns is None else set(map(normalize_header, columns)),
        dictionary_keys=set(map(normalize_header, dictionary_columns)),
        is_edge_table=is_edge_table,
    )
    if not isinstance(source, str | os.PathLike):
        return _open_checked(description, options, lambda: frames.open_frame(source, description))
    path = Path(source).expanduser()
    open_path = _open_directory if paths.is_directory(path) else _open_file
    table = _open_checked(str(source), options, lambda: open_path(path, options))
    if not table.source_column_names:  # such as a JSON file without records
        raise InputError(f"{source} is empty")
    return table


def _open_checked(
    table_name: str, options: _ReadOptions, open_source: Callable[[], TableStream]
) -> TableStream:
    """Call `open_source`, then validate and project the columns, and translate read errors."""
    with _translate_read_errors(table_name, options.text_options):
        table = open_source()
    names = [name.strip() for name in table.column_names]
    if not options.is_edge_table:
        default_names = make_positional_names(len(names))
        names = [name or default for name, default in zip(names, default_names, strict=True)]
    column_indices = select_column_indices(names, options.column_keys)
    if len(column_indices) < len(names):
        table.projection = column_indices
    if not table.source_column_names or options.column_keys is None:
        table.source_column_names = names
    table.column_names = [names[index] for index in column_indices]
    limits.check_limit(f"{table_name}: columns", len(table.column_names), limits.MAX_COLUMN_COUNT)
    # The first row of a delimited edge table may be an edge, whose cells can repeat.
    if not (options.is_edge_table and table.separator):
        for key, count in Counter(map(normalize_header, table.column_names)).items():
            if count > 1 and table.separator and not any(map(str.isalpha, key)):
                raise make_missing_header_error(table_name, len(names))
            if count > 1 and (key or not options.is_edge_table):
                raise InputError(
                    f"{table_name}: {count} columns are named {key!r}: rename them", value=key
                )
    table.source_batches = _iter_nonempty_batches(
        table_name, options.text_options, table.source_batches
    )
    return table


@contextmanager
def _translate_read_errors(table_name: str, text_options: TextOptions) -> Iterator[None]:
    """Re-raise decoding, I/O and parser errors as `InputError`."""
    try:
        yield
    except UnicodeError as error:
        parameter = text_options.encoding_parameter
        raise InputError(
            f"{table_name} is not {text_options.encoding or 'UTF-8'} text. "
            "Set its encoding, as in ",
            Argument(parameter, "cp1252"),
            " or ",
            Argument(parameter, "utf-16"),
            ", or save it as UTF-8",
            parameter=parameter,
            value=text_options.encoding,
        ) from error
    except (pa.ArrowException, OSError, csv.Error) as error:
        reason = " ".join(str(error).split())[:300]
        raise InputError(f"cannot read {table_name}: {reason}") from error


def _iter_nonempty_batches(
    table_name: str, text_options: TextOptions, batches: Iterator[ColumnBatch]
) -> Iterator[ColumnBatch]:
    """Yield the `batches` that have rows, translating read errors."""
    with _translate_read_errors(table_name, text_options):
        yield from (batch for batch in batches if batch and len(batch[0]))


def _open_directory(directory: Path, options: _ReadOptions) -> TableStream:
    """Concatenate the data files of `directory`, and add their partition columns."""
    options = replace(options, dictionary_keys=())  # the parts' columns are cast to one type
    partition_by_path = multipart.list_files(directory)
    file_paths = list(partition_by_path)
    text_paths = [path for path in file_paths if not parquet.is_parquet(path)]
    if 0 < len(text_paths) < len(file_paths):
        parquet_path = next(path for path in file_paths if path not in text_paths)
        raise InputError(
            f"{directory} contains files of different formats, such as {text_paths[0].name} and "
            f"{parquet_path.name}. A table's directory must contain only its parts"
        )
    if text_paths:  # a compressed empty file has a nonzero size, so `list_files` keeps it
        encoding = options.text_options.encoding
        nonblank_paths = [
            path for path in file_paths if not _is_blank(TextFile.from_path(path, encoding))
        ]
        file_paths = nonblank_paths or file_paths
    tables = [
        _open_checked(str(path), options, partial(_open_file, path, options)) for path in file_paths
    ]
    partitions = [partition_by_path[path] for path in file_paths]
    partition_columns = multipart.build_partition_columns(partitions)
    if any(table.separator for table in tables):
        if options.is_edge_table and not partition_columns and _are_headerless(tables):
            return _concatenate_edge_lists(str(directory), tables)
        multipart.check_headers(tables)
    return multipart.concatenate_tables(
        str(directory), tables, partition_columns, options.column_keys
    )


def _is_blank(file: TextFile) -> bool:
    with file.open_text() as stream:
        return not stream.read(MAX_LINE_LENGTH).strip()


def _are_headerless(tables: Sequence[TableStream]) -> bool:
    """Return whether the parts' first rows can be edges, rather than one repeated header."""
    first_rows = {frozenset(map(normalize_header, table.column_names)) for table in tables}
    has_one_column_count = len({len(table.column_names) for table in tables}) == 1
    has_digits = all(re.search(r"\d", "".join(row)) for row in first_rows)
    return has_one_column_count and (len(tables) == 1 or (len(first_rows) > 1 and has_digits))


def _concatenate_edge_lists(table_name: str, tables: Sequence[TableStream]) -> TableStream:
    """Concatenate headerless parts. The first edge stays in `column_names`, as for one file."""
    later_batches = (
        chain([[pa.array([cell]) for cell in table.column_names]], table.batches)
        for table in tables[1:]
    )
    batches = chain(tables[0].batches, chain.from_iterable(later_batches))
    return replace(tables[0], name=table_name, source_batches=batches)


def _open_file(path: Path, options: _ReadOptions) -> TableStream:
    """Open `path` with the reader for its format."""
    paths.require_file(path)
    suffix = get_format_suffix(path)
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise InputError(
            f"{path}: {suffix} is not a supported table format; save it as CSV, TSV, Parquet or "
            f"JSON, uncompressed or as {', '.join(CODEC_BY_SUFFIX)}",
            value=path,
        )
    if parquet.is_parquet(path):
        return parquet.open_file(path, options.column_keys, options.dictionary_keys)
    file = TextFile.from_path(path, options.text_options.encoding)
    # JSON Lines has no header, so a file without rows takes the columns that the caller expects.
    expected_keys = options.column_keys if options.header_names else None
    if suffix in _JSON_LINES_SUFFIXES and expected_keys and _is_blank(file):
        return TableStream(str(path), sorted(expected_keys), iter([]))
    if suffix in _JSON_SUFFIXES:
        return json_file.open_file(file, options.column_keys)
    return _open_delimited(file, options)


def _open_delimited(file: TextFile, options: _ReadOptions) -> TableStream:
    has_header = not are_positional_names(options.header_names)
    layout = delimited.read_layout(
        file,
        is_edge_table=options.is_edge_table,
        separator=options.text_options.separator,
        header_names=options.header_names if has_header else None,
    )
    if layout.title_rows and not has_header:
        title = layout.separator.join(layout.title_rows[0])
        raise InputError(
            f"{file.path}: without a header, {title[:60]!r} may be a title or a row. Add a header, "
            "or delete that line",
            value=title,
        )
    if layout.title_rows:
        log.info("%s: skipped the title %.60r", file.path, " ".join(layout.title_rows[0]).strip())
    first_row = layout.first_row
    column_count = len(first_row.cells)
    start_line = first_row.stop_line if has_header else first_row.start_line
    reader = delimited.DelimitedReader(
        file, layout.separator, column_count, start_line, options.is_edge_table
    )
    return TableStream(
        str(file.path),
        first_row.cells if has_header else make_positional_names(column_count),
        reader.iter_batches(),
        layout.separator,
        has_decimal_commas=layout.has_decimal_commas,
        title_rows=layout.title_rows,
        comment_rows=list(layout.comment_rows),
    )
