"""Parse the columns that a history reads, from records or a data frame, into ids and numbers."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np

from ..encoders import values
from ..encoders.base import Encoder
from ..encoders.cells import convert_to_list, parse_cells
from ..encoders.date import DateEncoder
from ..encoders.record_columns import extract_columns
from ..encoders.scalars import ScalarEncoder, ScalarTransform
from ..encoders.terms import TermEncoder
from ..encoders.values import ID_SEPARATOR, MAX_MARKER_LENGTH
from ..engines.records import convert_large_frame

MILLISECONDS_PER_DAY = 86_400_000  # a parsed date is a whole number of milliseconds since 1970
_MAX_PLAIN_ID_LENGTH = 100
# A long integer as pandas writes it next to a missing value, or as a spreadsheet displays it.
_ROUNDED_ID_PATTERN = re.compile(r"-?\d[.,]\d+[eE]\+[1-9]\d")

# Steps from a table to an attribute table: (foreign key column, attribute table name).
type Joins = tuple[tuple[str, str], ...]
type Column = Any  # a list or an array, with one value for each row


class Field(NamedTuple):
    """One parsed value of each row of a table.

    Attributes:
        column: The column's name.
        kind: "id" is normalized text, "time" a timestamp, and "number" a standardized value.
            "missing" and "term" are indicators, of a missing number and of the category `term`.
        term: The category of a field of kind "term".
        joins: The path to the attribute table that has `column`. Empty for the table itself.
    """

    column: str
    kind: Literal["id", "time", "number", "missing", "term"]
    term: str = ""
    joins: Joins = ()

    def __str__(self) -> str:
        name = f"{self.joins[-1][1]}.{self.column}" if self.joins else self.column
        suffix = {"missing": " is missing", "term": f" is {self.term!r}"}.get(self.kind, "")
        return name + suffix

    @property
    def local_field(self) -> "Field":
        """What is parsed from the table itself: the key of the first join, or else this field."""
        return Field(self.joins[0][0], "id") if self.joins else self

    @classmethod
    def from_list(cls, stored: Sequence[Any]) -> "Field":
        """Return the field that JSON stored as a list."""
        column, kind, term, joins = stored
        return cls(column, kind, term, tuple((key, table) for key, table in joins))


class IdColumn(NamedTuple):
    """Row i has the id `ids[codes[i]]`, or `ids[i]` without `codes`. A missing id is ""."""

    ids: list[str]
    codes: np.ndarray | None = None


def expand_values(values: Column, codes: np.ndarray | None) -> Column:
    """Return a value for each row: `values[codes]`, or `values` without `codes`."""
    return values if codes is None else np.asarray(values).take(codes)


def combine_ids(first: IdColumn, second: IdColumn) -> IdColumn:
    """Return an id for each row's pair of ids, which is missing if either is."""
    first_ids = first.ids
    second_ids = second.ids
    codes = None
    if first.codes is not None or second.codes is not None:
        first_codes = expand_values(np.arange(len(first_ids)), first.codes)
        second_codes = expand_values(np.arange(len(second_ids)), second.codes)
        pairs, codes = np.unique(first_codes * len(second_ids) + second_codes, return_inverse=True)
        first_ids = [first_ids[index] for index in (pairs // len(second.ids)).tolist()]
        second_ids = [second_ids[index] for index in (pairs % len(second.ids)).tolist()]
    id_pairs = zip(first_ids, second_ids, strict=True)
    return IdColumn([a and b and f"{a}{ID_SEPARATOR}{b}" for a, b in id_pairs], codes)


def parse_id(cell: Any) -> str:
    """Return the text under which an id is stored: 7, 7.0, "7" and "007" all give "7".

    Raises:
        ValueError: `cell` is a collection, or a float that has lost the last digits of an id.
    """
    if type(cell) is int:
        return str(cell)
    if type(cell) is not str:
        if isinstance(cell, list | tuple | dict | np.ndarray):
            raise ValueError("is a collection, expected one id")
        if values.is_inexact_integer(cell):
            raise ValueError("is a float too large for an id: read this column as text")
    elif MAX_MARKER_LENGTH < len(cell) < _MAX_PLAIN_ID_LENGTH and cell.isidentifier():
        return cell  # the common case, such as "c1234"
    text = values.to_text(cell)
    if text.isdigit():
        return text.lstrip("0") or "0"
    if len(text) <= MAX_MARKER_LENGTH and text.lower() in values.MISSING_MARKERS:
        return ""
    text = values.normalize_id(text)
    if "+" in text and _ROUNDED_ID_PATTERN.fullmatch(text):
        raise ValueError("is a rounded number, not an id: export this column as text")
    return text.replace("\0", "")


def _build_day_parser(encoder: Encoder) -> Callable[[Any], str]:
    """Return a function from a date or timestamp to the id of its day in UTC."""
    parse_date = encoder.build_parser()
    return lambda cell: str(math.floor(days)) if math.isfinite(days := parse_date(cell)) else ""


def extract_cells(
    records: Any, column_names: list[str], optional_names: Collection[str] = ()
) -> dict[str, Any]:
    """Return the columns `column_names` of a list of dicts or a data frame.

    A column is an Arrow array if `convert_large_frame` gives one, and otherwise a list. An
    absent one of `optional_names` has None in every cell.

    Raises:
        InputError: A column is missing or duplicated.
    """
    if isinstance(records, list | tuple):
        with suppress(KeyError, TypeError):  # `extract_columns` matches names, or reports the row
            return {name: [record[name] for record in records] for name in column_names}
    elif arrow_columns := convert_large_frame(records, column_names, optional_names):
        from ..encoders import columnar

        return {
            name: column if isinstance(column, list) else columnar.decode_arrow_array(column)
            for name, column in zip(column_names, arrow_columns, strict=True)
        }
    columns = extract_columns(records, column_names, optional_names)
    return dict(zip(column_names, map(list, columns), strict=True))


def take_cells(column: Any, row_indices: Sequence[int] | np.ndarray) -> list[Any]:
    """Return the cells at `row_indices` of a column from `extract_cells`."""
    if isinstance(column, list):
        return [column[index] for index in row_indices]
    return convert_to_list(column.take(np.asarray(row_indices, np.int64)))


def parse_distinct(name: str, column: Any, parser: Any) -> tuple[list[Any], np.ndarray | None]:
    """Return the results of `parser` for the cells of `column`, whose name in errors is `name`.

    Returns:
        For a list: each cell's result, and None. For an Arrow array: each distinct cell's result,
        and each row's index into those.
    """
    if isinstance(column, list):
        return parse_cells(name, column, parser), None
    from ..encoders.columnar.arrays import parse_distinct_cells

    return parse_distinct_cells(name, column, parser)


def _parse_scalars(encoder: Encoder, column: Any, parser: Any) -> Column:
    if isinstance(column, list):
        return parse_cells(encoder.name, column, parser)
    return encoder.parse_column(column, parser)


class TableParser:
    """Parses `fields`, none of which has joins, with the `encoders` of their columns.

    The id in one of `day_columns` is the day of its date, however that is written.

    Attributes:
        column_names: The columns that `parse` needs.
    """

    def __init__(
        self,
        fields: Collection[Field],
        encoders: Mapping[str, Encoder],
        day_columns: Collection[str],
    ) -> None:
        self.fields = sorted(fields)
        self.column_names = list(dict.fromkeys(field.column for field in self.fields))
        fields_by_column: dict[str, list[Field]] = {}
        for field in self.fields:
            if field.kind != "id":
                fields_by_column.setdefault(field.column, []).append(field)
        day_parsers = {n: _build_day_parser(encoders[n]) for n in day_columns if n in encoders}
        self._id_parsers = {
            field: day_parsers.get(field.column, parse_id)
            for field in self.fields
            if field.kind == "id"
        }
        self._time_columns = []
        self._number_columns = []
        self._term_columns = []
        for name, column_fields in fields_by_column.items():
            encoder = encoders[name]
            parser = encoder.build_parser()
            if isinstance(encoder, TermEncoder):
                term_indices = [encoder.terms.index(field.term) for field in column_fields]
                self._term_columns.append((name, parser, column_fields, term_indices))
            elif column_fields[0].kind == "time":
                self._time_columns.append((encoder, parser, column_fields[0]))
            else:
                assert isinstance(encoder, ScalarEncoder)
                pair = (Field(name, "number"), Field(name, "missing"))
                self._number_columns.append((encoder, parser, ScalarTransform([encoder]), pair))

    def parse(self, cells: Mapping[str, Any]) -> dict[Field, Column]:
        """Return each field's values, for the result of `extract_cells`.

        Raises:
            RowError: A cell is invalid.
        """
        columns: dict[Field, Column] = {
            field: IdColumn(*parse_distinct(field.column, cells[field.column], parser))
            for field, parser in self._id_parsers.items()
        }
        for encoder, parser, field in self._time_columns:
            times = _parse_scalars(encoder, cells[field.column], parser)
            if not isinstance(encoder, DateEncoder):
                columns[field] = np.asarray(times, np.float64)
            elif len(times) == 1:
                columns[field] = np.array([round(times[0] * MILLISECONDS_PER_DAY, 0)])
            else:
                columns[field] = np.rint(np.multiply(times, MILLISECONDS_PER_DAY))
        for encoder, parser, transform, (number_field, missing_field) in self._number_columns:
            numbers = _parse_scalars(encoder, cells[encoder.name], parser)
            if len(numbers) == 1 and abs(numbers[0]) != np.inf:  # faster than NumPy for one row
                features: Any = [[value] for value in transform.transform_row(numbers)]
            else:
                features = transform.transform_batch(np.array([numbers], np.float64))
            columns[number_field] = features[0]
            columns[missing_field] = features[1]
        for name, parser, fields, term_indices in self._term_columns:
            index_lists, codes = parse_distinct(name, cells[name], parser)
            for field, term_index in zip(fields, term_indices, strict=True):
                has_term = [term_index in indices for indices in index_lists]
                columns[field] = expand_values(has_term, codes)
        return columns
