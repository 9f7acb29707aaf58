"""Write Arrow batches as CSV, TSV, Parquet or JSON Lines."""

import json
import logging
import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from runtime import InputError, atomic

from . import arrow_columns
from .text_file import get_compression_codec, get_format_suffix

log = logging.getLogger(__name__)

_FORMAT_BY_SUFFIX = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
}
# Text that a spreadsheet evaluates: a leading tab or CR, or one of = + - @, also in full width.
_FORMULA_PATTERN = r"^([\t\r]|\s*[=+\-@\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}])"


def get_output_format(path: Path | None) -> str:
    """Return "csv", "tsv", "parquet" or "jsonl" from the suffix of `path`; "csv" for None (stdout).

    Raises:
        InputError: The suffix indicates none of these formats.
    """
    suffix = get_format_suffix(path) if path else ".csv"
    if suffix not in _FORMAT_BY_SUFFIX:
        raise InputError(
            f"{path}: expected a file name that ends in .csv, .tsv, .parquet or .jsonl", value=path
        )
    return _FORMAT_BY_SUFFIX[suffix]


def _escape_formulas(texts: pa.Array) -> pa.Array:
    """Prefix an apostrophe to text that a spreadsheet would run. Negative numbers are unchanged."""
    is_formula = pc.match_substring_regex(texts, _FORMULA_PATTERN)
    if not pc.any(is_formula).as_py():
        return texts
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(texts, r"^-\d+(\.\d+)?$"))
    escaped_texts = pc.replace_substring_regex(texts, "^", "'", max_replacements=1)
    return pc.if_else(is_formula, escaped_texts, texts)


def _flatten_batches(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Convert `batches` to scalar columns for CSV. Log escaping, once per column and example."""
    reported_locations: set[str] = set()
    reported_examples: set[str] = set()

    def escape_and_report(texts: pa.Array, location: str) -> pa.Array:
        escaped_texts = _escape_formulas(texts)
        if location in reported_locations or escaped_texts.equals(texts):
            return escaped_texts
        reported_locations.add(location)
        example = texts.filter(pc.not_equal(escaped_texts, texts))[0].as_py()[:60]
        if example not in reported_examples:
            reported_examples.add(example)
            log.warning(
                "In %s, values such as %r get a leading apostrophe, so that a spreadsheet does "
                "not run them as formulas. A .parquet or .jsonl output keeps them exact.",
                location,
                example,
            )
        return escaped_texts

    for batch in batches:
        column_names = []
        columns = []
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            if pa.types.is_fixed_size_list(column.type):
                column_names += [f"{name}_{i}" for i in range(column.type.list_size)]
                columns += [pc.list_element(column, i) for i in range(column.type.list_size)]
                continue
            if pa.types.is_list(column.type):
                column = pc.binary_join(column.cast(pa.list_(pa.string())), "|")
            if arrow_columns.is_text(column):
                column = escape_and_report(column, f"column {name!r}")
            column_names.append(name)
            columns.append(column)
        header = escape_and_report(pa.array(column_names), "the header").to_pylist()
        yield pa.record_batch(columns, header)


def _write_to_stream(
    batches: Iterator[pa.RecordBatch], stream: BinaryIO, output_format: str
) -> int:
    """Write `batches` to `stream`, and return the row count."""
    row_count = 0
    if output_format == "jsonl":
        encode = json.JSONEncoder(ensure_ascii=False, default=str).encode
        for batch in batches:
            stream.write("".join(encode(row) + "\n" for row in batch.to_pylist()).encode())
            row_count += len(batch)
        return row_count
    batches = batches if output_format == "parquet" else _flatten_batches(batches)
    first_batch = next(batches)
    if output_format == "parquet":
        schema = first_batch.schema
        # The minimum and maximum of text columns would take 40% of the time.
        numeric_names = [field.name for field in schema if pa.types.is_primitive(field.type)]
        writer = pyarrow.parquet.ParquetWriter(
            stream, schema, use_dictionary=["label"], write_statistics=numeric_names
        )
    else:
        options = pyarrow.csv.WriteOptions(delimiter="," if output_format == "csv" else "\t")
        writer = pyarrow.csv.CSVWriter(stream, first_batch.schema, write_options=options)
    with writer:
        for batch in chain([first_batch], batches):
            writer.write_batch(batch)
            row_count += len(batch)
    return row_count


def write_batches(batches: Iterator[pa.RecordBatch], path: Path | None, output_format: str) -> int:
    """Write `batches`, and return the row count.

    Args:
        batches: At least one batch. All have the same schema.
        path: The file to replace atomically, compressed if its suffix says so; None for stdout.
        output_format: A result of `get_output_format`.
    """
    if path is None:
        return _write_to_stream(batches, sys.stdout.buffer, output_format)
    with (
        atomic.replace_file(path) as temporary_path,
        pa.output_stream(temporary_path, get_compression_codec(path)) as stream,
    ):
        return _write_to_stream(batches, stream, output_format)
