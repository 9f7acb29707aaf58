"""Fit an encoder to each column of a table, and list the fields that a history may read from it."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cmlp_dgl.data.related.schema import ColumnPath, RelatedTable
from cmlp_dgl.data.tables import kind_inference
from cmlp_dgl.data.tables.time_columns import parse_time_column
from cmlp_dgl.support.sampling import subsample_evenly
from runtime import InputError
from runtime.encoders import registry
from runtime.encoders.base import Encoder, UnusedColumnError
from runtime.encoders.category import CategoryEncoder
from runtime.encoders.cells import parse_cells
from runtime.encoders.columnar.arrays import decode_arrow_array, is_text
from runtime.encoders.date import DateEncoder
from runtime.encoders.number import NumberEncoder
from runtime.encoders.scalars import ScalarEncoder
from runtime.encoders.terms import TermEncoder
from runtime.encoders.values import MISSING_MARKERS
from runtime.errors import Argument, RowError
from runtime.history.derived import compute_ages
from runtime.history.fields import Column, Field, Joins, TableParser

log = logging.getLogger(__name__)

_SAMPLE_SIZE = 5000  # rows on which a column's encoder is fitted
# A frequent indicator is set in this fraction of the rows. In a column of few categories, such as
# an event's type, a rare one may matter most, so all count as frequent.
MIN_INDICATOR_FRACTION = 0.1
_MAX_FEW_CATEGORY_COUNT = 12
_MIN_RARE_TERM_COUNT = 4  # occurrences in the sample, below which a term gets no indicator


class TableFields:
    """The usable columns of `table`, fitted on `fit_rows`, or on all rows if that is None or empty.

    `time_encoders` are those of its timestamp columns, which yield no value.

    Attributes:
        fit_rows: The indices of the rows that were fitted on.
        encoders: By column.
        means: Each value field's mean. A value field is a number or a frequent indicator.
        rare_means: The same for the indicators of the other categories, such as diagnosis codes.
        date_columns: The columns that hold dates.
        category_columns: The columns that hold one category in a cell.
    """

    def __init__(
        self, table: RelatedTable, time_encoders: dict[str, Encoder], fit_rows: np.ndarray | None
    ) -> None:
        self.table = table
        self.encoders = dict(time_encoders)
        self.means: dict[Field, float] = {}
        self.rare_means: dict[Field, float] = {}
        self.date_columns = list(time_encoders)
        self.category_columns: list[str] = []
        self.row_count = len(next(iter(table.columns.values())))
        has_fit_rows = fit_rows is not None and len(fit_rows)
        self.fit_rows = np.asarray(fit_rows) if has_fit_rows else np.arange(self.row_count)
        self._sample_rows = subsample_evenly(self.fit_rows, _SAMPLE_SIZE)
        for name in table.columns:
            is_ignored = table.kind_overrides.get(name) == "ignore"
            if is_ignored or name in (table.primary_key, *time_encoders):
                continue
            try:
                self._fit_column(name, table.columns[name].take(self._sample_rows).to_pylist())
            except UnusedColumnError:
                pass
            except RowError as error:  # one of many candidates, so training goes on without it
                log.warning(
                    "%s: %s, so the column is not used. To use it, correct it or set %s",
                    table.name,
                    error.reason,
                    Argument("columns", {f"{table.name}.{name}": "KIND"}),
                )

    def compute_mean_ages(self, time: Field, times: np.ndarray) -> dict[Field, float]:
        """Return the mean age at `time`, whose values are `times`, of each other date column.

        The age of a payment's due date, for example, tells how late the payment was.
        """
        columns = self.parse_sample({Field(name, "time") for name in self.date_columns} - {time})
        times = times[self._sample_rows]
        return {f: float(np.mean(compute_ages(dates, times))) for f, dates in columns.items()}

    def parse_sample(self, fields: Collection[Field]) -> dict[Field, Column]:
        """Return the values of `fields`, which have no joins, in a sample of `fit_rows`."""
        parser = TableParser(fields, self.encoders, ())
        sample = pa.table(self.table.columns).select(parser.column_names).take(self._sample_rows)
        return parser.parse(sample.to_pydict())

    def _fit_column(self, name: str, cells: list[Any]) -> None:
        kind, _, value_format = self.table.kind_overrides.get(name, "").partition("-")
        if not kind and name in self.table.id_columns:
            kind = CategoryEncoder.kind  # a frequent id, such as that of a status, is a category
        kind = kind or kind_inference.infer_column_kind(name, cells, self.row_count)
        encoder_class = registry.get_encoder_class(kind)
        value_format = value_format or encoder_class.detect_value_format(
            cells, self.table.has_decimal_commas
        )
        if encoder_class.feature_type in ("words", "vector"):
            return
        encoder = encoder_class.fit(name, cells, value_format)
        if isinstance(encoder, ScalarEncoder):
            encoder = _add_missing_values(encoder, self.table.columns[name])
        min_count = max(MIN_INDICATOR_FRACTION * len(cells), 2)  # of a frequent indicator
        if isinstance(encoder, DateEncoder):
            self.date_columns.append(name)
        elif isinstance(encoder, ScalarEncoder):
            self.means[Field(name, "number")] = 0.0
            missing_count = np.isnan(parse_cells(name, cells, encoder.build_parser())).sum()
            if missing_count >= min_count:
                self.means[Field(name, "missing")] = float(missing_count / len(cells))
        elif isinstance(encoder, TermEncoder):
            encoder = self._add_term_fields(encoder, cells, min_count)
        self.encoders[name] = encoder

    def _add_term_fields(
        self, encoder: TermEncoder, cells: list[Any], min_frequent_count: float
    ) -> TermEncoder:
        """Add an indicator for each term that repeats, and return `encoder` with only those."""
        counts = Counter(chain.from_iterable(encoder.tokenize_cells(cells)))
        if len(counts) <= _MAX_FEW_CATEGORY_COUNT:
            min_frequent_count = 2
        min_count = min(min_frequent_count, _MIN_RARE_TERM_COUNT)
        terms = [term for term in encoder.terms if counts[term] >= min_count]
        for term in terms:
            means = self.means if counts[term] >= min_frequent_count else self.rare_means
            means[Field(encoder.name, "term", term)] = counts[term] / len(cells)
        if isinstance(encoder, CategoryEncoder):
            self.category_columns.append(encoder.name)
        return replace(encoder, terms=terms)


def _add_missing_values(encoder: Encoder, column: pa.ChunkedArray) -> Encoder:
    """Return `encoder`, reading the few words in a text column of numbers or dates as missing.

    Raises:
        RowError: A cell of `column` still cannot be parsed.
    """
    cells = decode_arrow_array(column)
    if not is_text(cells):
        return encoder
    cells = pc.unique(cells)
    if isinstance(encoder, NumberEncoder | DateEncoder):
        words = cells.filter(pc.invert(pc.match_substring_regex(cells, r"\d")))
        if len(words) <= _MAX_FEW_CATEGORY_COUNT:
            new_values = {word.strip().lower() for word in words.to_pylist()} - MISSING_MARKERS
            encoder = replace(
                encoder, missing_values=sorted({*encoder.missing_values, *new_values})
            )
    encoder.parse_column(cells, encoder.build_parser())
    return encoder


def fit_time_encoder(table: RelatedTable, name: str, has_dates: bool) -> Encoder:
    """Return the parser of the timestamps in column `name`: dates if `has_dates`, else numbers.

    Raises:
        InputError: Its cells are of the other kind, or cannot be parsed.
    """
    sample = subsample_evenly(table.columns[name], _SAMPLE_SIZE)
    kind_override = table.kind_overrides.get(name, "")
    times = parse_time_column(table.name, name, sample, table.has_decimal_commas, kind_override)
    if times.has_dates != has_dates:
        kinds = ("plain numbers", "dates")
        raise InputError(
            f"{table.name}: the times in column {name!r} are {kinds[times.has_dates]}, but those "
            f"of the node table are {kinds[has_dates]}. Convert them, or set ",
            Argument("table_time"),
            parameter="table_time",
        )
    if not has_dates:
        return NumberEncoder(name, value_format=times.value_format)
    value_format = times.value_format if times.is_date else ""
    return DateEncoder(name, value_format=value_format, has_time_of_day=not times.resolution)


def to_field(path: ColumnPath, kind: Any) -> Field:
    """Return the field of `kind` that reads the column at `path`."""
    return Field(path.column, kind, joins=path.joins)


def iter_joined_tables(
    joins: Joins, attribute_tables: dict[str, TableFields]
) -> Iterator[tuple[Joins, TableFields]]:
    """Yield each attribute table that one of `joins`, or one further join, leads to, by path."""
    for join in joins:
        table = attribute_tables[join[1]]
        yield (join,), table
        for next_join in table.table.joins:
            if next_join[1] in attribute_tables:
                yield (join, next_join), attribute_tables[next_join[1]]
