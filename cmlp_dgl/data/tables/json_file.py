"""Stream a JSON Lines file, or a file with one JSON array of objects.

Arrow's reader is not used, because it rejects a key that is a number in one record and text in
another.
"""

import json
import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import batched, islice
from typing import Any

from runtime import InputError, limits
from runtime.encoders.headers import normalize_header

from . import arrow_columns
from .arrow_columns import ColumnBatch
from .table import TableStream
from .text_file import MAX_LINE_LENGTH, TextFile

type Record = dict[str, Any]

_MAX_BATCH_ROW_COUNT = 4096
_MAX_BATCH_CELL_COUNT = 2**20
_READ_SIZE = 2**20  # characters
_EXPECTED_FORMAT = "expected one JSON object on each line, or one array of objects"
_WHITESPACE_PATTERN = re.compile(r"\s*")


def _iter_line_records(file: TextFile) -> Iterator[Record]:
    """Yield the records of a JSON Lines file."""
    for line_number, line in enumerate(file.iter_lines(), 1):
        if line.strip():
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise InputError(
                    f"{file.path}, line {line_number}: {_EXPECTED_FORMAT}, got "
                    f"{line.strip()[:60]!r}",
                    value=line,
                )
            yield record


def _iter_array_tokens(file: TextFile) -> Iterator[Record | str]:
    """Yield each top-level object, and each character outside one that is not whitespace."""
    decoder = json.JSONDecoder()
    buffer = ""
    with file.open_text() as stream:
        while chunk := stream.read(_READ_SIZE):
            buffer += chunk
            position = 0
            while (position := _skip_whitespace(buffer, position)) < len(buffer):
                token: Record | str = buffer[position]
                token_end = position + 1
                if token == "{":
                    try:
                        token, token_end = decoder.raw_decode(buffer, position)
                    except (ValueError, RecursionError):
                        break  # the object continues in the next chunk, or is malformed
                yield token
                position = token_end
            buffer = buffer[position:]
            if len(buffer) > MAX_LINE_LENGTH:
                break
    yield from buffer[:1]  # the "{" of an object that did not parse, which the caller rejects


def _skip_whitespace(text: str, position: int) -> int:
    match = _WHITESPACE_PATTERN.match(text, position)
    assert match is not None
    return match.end()


def _iter_array_records(file: TextFile) -> Iterator[Record]:
    """Yield the records of a file that starts with "["."""
    tokens = islice(_iter_array_tokens(file), 1, None)
    record_count = 0
    token = next(tokens, None)
    while isinstance(token, dict):
        yield token
        record_count += 1
        if (token := next(tokens, None)) != ",":
            break
        token = next(tokens, None)
    if token != "]" or next(tokens, None) is not None:
        raise InputError(f"{file.path}, after {record_count:,} objects: {_EXPECTED_FORMAT}")


def _iter_records(file: TextFile) -> Iterator[Record]:
    with file.open_text() as stream:
        prefix = stream.read(_READ_SIZE).lstrip()
    return _iter_array_records(file) if prefix.startswith("[") else _iter_line_records(file)


def open_file(file: TextFile, column_keys: Collection[str] | None) -> TableStream:
    """Open the JSON keys whose `normalize_header` is in `column_keys`, or all for None, as columns.

    A first pass over the file collects the keys, since any record may add one.

    Raises:
        InputError: The file is malformed, or has too many selected columns.
    """
    normalize_key = lru_cache(limits.MAX_COLUMN_COUNT)(normalize_header)
    is_nested_by_name: dict[str, bool] = {}  # whether the key's first value is an object
    selected_names: dict[str, None] = {}  # an ordered set
    for record in _iter_records(file):
        if record.keys() <= is_nested_by_name.keys():
            continue
        for name, value in record.items():
            if len(is_nested_by_name) < limits.MAX_COLUMN_COUNT:
                is_nested_by_name.setdefault(name, isinstance(value, dict))
            if column_keys is None or normalize_key(name) in column_keys:
                selected_names[name] = None
        limits.check_limit(f"{file.path}: columns", len(selected_names), limits.MAX_COLUMN_COUNT)
    if is_nested_by_name and all(is_nested_by_name.values()):
        raise InputError(f'{file.path}: {_EXPECTED_FORMAT}, as pandas writes with orient="records"')
    batch_size = min(_MAX_BATCH_ROW_COUNT, _MAX_BATCH_CELL_COUNT // max(len(selected_names), 1))

    def iter_batches() -> Iterator[ColumnBatch]:
        rows = (list(map(record.get, selected_names)) for record in _iter_records(file))
        for chunk in batched(rows, batch_size):
            yield [arrow_columns.to_array(column) for column in zip(*chunk, strict=True)]

    return TableStream(
        str(file.path),
        list(selected_names),
        iter_batches(),
        source_column_names=[*is_nested_by_name | selected_names],
    )
