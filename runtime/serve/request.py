"""Decode and validate the body of `POST /predict`."""

import codecs
import re
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Raw
from msgspec.json import Decoder

from ..errors import InputError, RowError

MAX_CELL_DEPTH = 5  # levels of arrays and objects in a cell
MAX_TOP_K = 100

_NON_FINITE_LITERAL = re.compile(rb"NaN|Infinity")
_OVERFLOWING_NUMBER = b"1e999"
_EXPECTED_BODY = 'expected {"rows": [...]}, with optional "links", "explain" and "coverage"'


class Request(NamedTuple):
    """The arguments for `Predictor`. `top_k` is None if no explanation is requested."""

    rows: list[Any]
    links: list[Any] | None
    top_k: int | None
    coverage: float | None


class _Body(msgspec.Struct, forbid_unknown_fields=True):
    """Rows are decoded one by one, which locates an error and lets other threads take the GIL."""

    rows: list[Raw]
    links: list[Raw] | None = None
    explain: Annotated[int, msgspec.Meta(ge=1, le=MAX_TOP_K)] | None = None
    coverage: float | None = None


def _build_json_type(max_depth: int) -> Any:
    """Return the type of the JSON values that nest at most `max_depth` arrays and objects."""
    scalar_type = None | bool | int | float | str
    if not max_depth:
        return scalar_type
    item_type = _build_json_type(max_depth - 1)
    return scalar_type | list[item_type] | dict[str, item_type]  # type: ignore[valid-type]


_Cell = _build_json_type(MAX_CELL_DEPTH)
_decode_body = Decoder(_Body).decode
_decode_cell = Decoder(_Cell).decode
_decode_record = Decoder(dict[str, _Cell]).decode  # type: ignore[valid-type]
_decode_features = Decoder(list[float | bool]).decode


def parse_request(body: bytes, max_row_count: int, feature_count: int) -> Request:
    """Decode `body`. Integers keep all their digits.

    Raises:
        RowError: A row, or its links, is invalid. An array must have `feature_count` numbers.
        InputError: It is not JSON of the expected form, or has more than `max_row_count` rows.
    """
    try:
        return _decode_request(body.removeprefix(codecs.BOM_UTF8), max_row_count, feature_count)
    except msgspec.ValidationError as error:
        problem = f"{_EXPECTED_BODY}: {error}"
    except RecursionError:
        problem = f"the body is nested too deeply: a cell may have {MAX_CELL_DEPTH} levels"
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        problem = f"{_EXPECTED_BODY}, but the body is not valid JSON: {error}"
        # Some encoders write NaN, which is not JSON. Substitute a number whose error has a row.
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            body = _NON_FINITE_LITERAL.sub(_OVERFLOWING_NUMBER, body)
            _decode_request(body, max_row_count, feature_count)
    raise InputError(problem)


def _decode_request(body: bytes, max_row_count: int, feature_count: int) -> Request:
    request = _decode_body(body)
    raw_rows = request.rows
    if (row_count := max(len(raw_rows), len(request.links or ()))) > max_row_count:
        raise InputError(f"expected at most {max_row_count:,} rows, got {row_count:,}")
    first_byte = bytes(memoryview(raw_rows[0])[:1]) if raw_rows else b"{"
    if first_byte not in b"[{":
        raise RowError(
            0, 'expected an object or an array: for one row, pass "rows": [{...}] or [[...]]'
        )
    if first_byte == b"[":
        rows = _decode_items(raw_rows, _decode_features, "")
        for row_index, row in enumerate(rows):
            if len(row) != feature_count:
                raise RowError(row_index, f"expected {feature_count} features, got {len(row)}")
    else:
        rows = _decode_items(raw_rows, _decode_record, "")
    links = request.links and _decode_items(request.links, _decode_cell, "links: ")
    return Request(rows, links, request.explain, request.coverage)


def _decode_items(items: list[Raw], decode_item: Any, error_prefix: str) -> list[Any]:
    """Return `decode_item(item)` for each row's item, or raise `RowError`."""
    decoded_items = []
    for item in items:
        try:
            decoded_items.append(decode_item(item))
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            reason = _describe_error(item, decode_item, error)
            raise RowError(len(decoded_items), error_prefix + reason) from None
    return decoded_items


def _describe_error(item: Raw, decode_item: Any, error: Exception) -> str:
    """Return why `decode_item(item)` raised `error`, with the column or the feature index."""
    problem, _, path = str(error).partition(" - at `$")
    if problem.endswith("out of range"):
        problem = "the number is NaN, infinite or too large; a missing cell of a record is null"
    elif path.count("[") >= MAX_CELL_DEPTH:
        problem = f"a cell may nest at most {MAX_CELL_DEPTH} arrays and objects"
    if decode_item is _decode_features and path:
        return f"feature {path.strip('[]`')}: {problem}"
    if decode_item is _decode_record:  # msgspec's path omits the keys of an object
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            for name, cell in msgspec.json.decode(item, type=dict[str, Raw]).items():
                try:
                    _decode_cell(cell)
                except (msgspec.DecodeError, UnicodeDecodeError):
                    return f"column {name!r}: {problem}"
    return problem
