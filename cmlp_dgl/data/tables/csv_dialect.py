"""Detect a delimited file's separator, and its first row below any title rows.

Library sniffers are not used because they fail silently: DuckDB's treats the rows above a ragged
line as a title, and an apostrophe as a quote.
"""

import csv
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any, NamedTuple

from runtime import limits
from runtime.encoders import values

from .kind_inference import is_integer_list_column

type Quoting = dict[str, Any]  # keyword arguments of `csv.reader`

WHITESPACE_SEPARATOR = "\v"  # sentinel for any run of spaces and tabs, as in edge lists
SINGLE_COLUMN_SEPARATOR = "\x1f"  # sentinel for a file with one column
DOUBLED_QUOTES: Quoting = {}  # RFC 4180
BACKSLASH_ESCAPES: Quoting = {"escapechar": "\\"}  # Spark and MySQL
NO_QUOTING: Quoting = {"quoting": csv.QUOTE_NONE}
# A node table with fewer space-separated columns could be one column of names.
_MIN_SPACE_SEPARATED_COLUMN_COUNT = 3


@contextmanager
def allow_long_cells() -> Iterator[None]:
    """Raise the process-wide `csv.field_size_limit` above cmlp's own limit, then restore it."""
    previous_limit = csv.field_size_limit(max(csv.field_size_limit(), 8 * limits.MAX_TEXT_LENGTH))
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)


class CsvRow(NamedTuple):
    """A parsed row, which spans the zero-based lines `range(start_line, stop_line)`."""

    start_line: int
    stop_line: int
    cells: list[str]

    @property
    def nonblank_cell_count(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


class CsvLayout(NamedTuple):
    """How a delimited file is separated, and where its table starts."""

    separator: str
    first_row: CsvRow  # the header, or the first data row of a file without one
    title_rows: list[list[str]]  # the rows above `first_row`
    irregular_row_count: int  # title rows, plus sampled rows with another column count
    comment_rows: Sequence[list[str]] = ()  # comments above `first_row` with its column count
    has_decimal_commas: bool = False


def _split_on_whitespace(line: str) -> list[str]:
    """Split `line` into cells. The attribute dict that ends a NetworkX line is one cell."""
    endpoints, brace, attributes = line.partition(" {")
    return endpoints.split() + ([brace.strip() + attributes.strip()] if brace else [])


def _parse_rows(lines: list[str], separator: str, quoting: Quoting) -> list[CsvRow]:
    """Return the rows of `lines` that are not blank."""
    if separator == WHITESPACE_SEPARATOR:
        return [
            CsvRow(index, index + 1, _split_on_whitespace(line))
            for index, line in enumerate(lines)
            if line.strip()
        ]
    reader = csv.reader(lines, delimiter=separator, **quoting)
    rows = []
    start_line = 0
    for cells in reader:
        rows.append(CsvRow(start_line, reader.line_num, cells))
        start_line = reader.line_num
    return [row for row in rows if row.nonblank_cell_count]


@allow_long_cells()
def split_line(line: str, separator: str) -> list[str]:
    """Return the cells of one line, or an empty list if it is blank."""
    return next((row.cells for row in _parse_rows([line], separator, DOUBLED_QUOTES)), [])


@allow_long_cells()
def detect_decimal_commas(header: list[str], lines: list[str], separator: str) -> bool:
    """Return whether the data rows in `lines` suggest a locale with decimal commas.

    The separator ";" and a column with decimal commas each count for it, and a column with decimal
    points counts against it. A column of lists such as 3,14 does not count.
    """
    rows = (row.cells for row in _parse_rows(lines, separator, DOUBLED_QUOTES))
    decimal_marks = {
        values.detect_decimal_mark(cells)
        for name, *cells in zip_longest(header, *rows, fillvalue="")
        if all(values.is_number(cell) or cell.isalpha() for cell in cells)
        and not is_integer_list_column(name, list(filter(None, cells)))
    }
    return (separator == ";") + ("comma" in decimal_marks) > ("point" in decimal_marks)


def _build_layout(rows: list[CsvRow], separator: str, is_edge_table: bool) -> CsvLayout | None:
    """Find the first row that is not a title. Return None if `separator` does not split `rows`."""
    column_counts = Counter(len(row.cells) for row in reversed(rows))
    column_count = column_counts.most_common(1)[0][0] if rows else 0
    if not column_count or (column_count == 1 and separator != SINGLE_COLUMN_SEPARATOR):
        return None
    regular_rows = [row for row in rows if len(row.cells) == column_count]
    max_nonblank_count = max(row.nonblank_cell_count for row in regular_rows)
    # A header may leave a column unnamed, whereas a title fills only one or two cells.
    min_nonblank_count = min(
        2 if is_edge_table else max(max_nonblank_count - 1, 2),
        max_nonblank_count,
        max(max_nonblank_count // 2 + 1, 3),
    )
    for index, row in enumerate(rows):
        is_regular = len(row.cells) == column_count
        may_be_header = not is_edge_table and row.nonblank_cell_count > max(column_count // 2, 2)
        if row.nonblank_cell_count < min_nonblank_count or not (is_regular or may_be_header):
            continue
        later_irregular_count = sum(len(later.cells) != column_count for later in rows[index + 1 :])
        if len(row.cells) == column_count - 1 and not later_irregular_count:
            row = row._replace(cells=_add_unnamed_column(row.cells, regular_rows))
        title_rows = [title.cells for title in rows[:index]]
        irregular_row_count = index + later_irregular_count + (not is_regular)
        return CsvLayout(separator, row, title_rows, irregular_row_count)
    return None


def _add_unnamed_column(header: list[str], rows: list[CsvRow]) -> list[str]:
    """Pad `header` if `rows` end in a separator or start with R's row names: one cell more."""
    if not any(row.cells[-1].strip() for row in rows):
        return [*header, ""]
    first_cells = [row.cells[0] for row in rows]
    is_row_index = len(set(first_cells)) == len(rows) > 2 and all(map(str.isdecimal, first_cells))
    return ["", *header] if is_row_index else header


@allow_long_cells()
def detect_layout(
    lines: list[str], *, is_edge_table: bool, is_complete: bool, separator: str | None = None
) -> CsvLayout | None:
    """Return the layout with the fewest irregular rows, or None if all `lines` are blank.

    Args:
        lines: The first lines of the file.
        is_edge_table: Whether the file lists edges, so that any whitespace may separate cells.
        is_complete: Whether `lines` are the entire file. If not, they may end inside a row.
        separator: The separator, or None to try each common one.
    """
    quotings = [DOUBLED_QUOTES]
    if any('\\"' in line for line in lines):
        quotings.append(BACKSLASH_ESCAPES)

    def try_dialect(candidate_separator: str, quoting: Quoting) -> CsvLayout | None:
        rows = _parse_rows(lines, candidate_separator, quoting)
        complete_rows = rows if is_complete or len(rows) < 3 else rows[:-1]
        return _build_layout(complete_rows, candidate_separator, is_edge_table)

    common_separators = ["\t", ";", ",", "|", *([WHITESPACE_SEPARATOR] if is_edge_table else [])]
    layouts = [
        layout
        for candidate_separator in ([separator] if separator else common_separators)
        for quoting in quotings
        if (layout := try_dialect(candidate_separator, quoting))
    ]
    if is_edge_table and any(" {" in line for line in lines):
        # NetworkX's attribute dicts contain commas, so whitespace wins a tie.
        layouts.sort(key=lambda layout: layout.separator != WHITESPACE_SEPARATOR)
    if not layouts and not is_edge_table and (layout := try_dialect(" ", DOUBLED_QUOTES)):
        has_enough_columns = len(layout.first_row.cells) >= _MIN_SPACE_SEPARATED_COLUMN_COUNT
        is_regular = not layout.title_rows and layout.irregular_row_count <= 1
        if has_enough_columns and is_regular and len(lines) > 2:
            return layout
    if not layouts:
        return try_dialect(SINGLE_COLUMN_SEPARATOR, DOUBLED_QUOTES)
    return min(layouts, key=lambda layout: layout.irregular_row_count)
