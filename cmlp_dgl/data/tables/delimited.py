"""Stream the rows of a delimited text file, such as CSV or TSV, as batches of text columns.

Arrow's reader is tried first. From the first batch that it rejects, the `csv` module continues: it
can skip comments, supports other quoting styles, and reports the line number of an invalid row.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from runtime import InputError

from . import arrow_columns, comments, csv_dialect
from .arrow_columns import ColumnBatch
from .csv_dialect import BACKSLASH_ESCAPES, DOUBLED_QUOTES, NO_QUOTING, CsvLayout, Quoting
from .text_file import BYTE_ORDER_MARK, MAX_LINE_LENGTH, TextFile

_MAX_SAMPLED_LINE_COUNT = 200  # for layout detection, after any leading comments
_MAX_BATCH_ROW_COUNT = 4096  # in a batch from the `csv` module
# Arrow reads 32 blocks ahead, and rejects a row that exceeds one: the `csv` module reads that.
_BLOCK_BYTES = 2**20
# What sqlcmd and psql print below the header, and below the last row.
_HEADER_RULE_PATTERN = re.compile(r"[-+,;|\s]+")
_ROW_COUNT_PATTERN = re.compile(r"\(\d+ rows?( affected)?\)")
_EDGE_LIST_ADVICE = (
    "An edge list has one edge on each line, and the same columns throughout; an adjacency list "
    "must be rewritten as one"
)


def read_layout(
    file: TextFile,
    *,
    is_edge_table: bool,
    separator: str | None,
    header_names: Sequence[str] | None,
) -> CsvLayout:
    """Read the first lines of `file`, and detect its layout.

    Args:
        file: The delimited file.
        is_edge_table: Whether the file lists edges.
        separator: The separator, or None to detect it.
        header_names: Columns that the header must contain; None for a file without a header.

    Raises:
        InputError: The file is empty.
    """
    lines = []
    character_count = 0
    sampled_line_count = 0
    is_complete = True
    for line in file.iter_lines():
        lines.append(line)
        character_count += len(line)
        if sampled_line_count or (line.strip() and not comments.has_comment_marker(line)):
            sampled_line_count += 1
        if sampled_line_count == _MAX_SAMPLED_LINE_COUNT or character_count > MAX_LINE_LENGTH:
            is_complete = False
            break
    detect_layout = partial(
        csv_dialect.detect_layout,
        is_edge_table=is_edge_table,
        is_complete=is_complete,
        separator=separator,
    )
    if is_edge_table:
        layout = comments.detect_edge_layout(lines, detect_layout)
    else:
        layout = comments.detect_node_layout(lines, detect_layout, header_names)
    if layout is None:
        raise InputError(f"{file.path} is empty")
    first_row = layout.first_row
    data_lines = lines[first_row.stop_line :]
    if data_lines and _is_header_rule(data_lines[0], first_row.cells):
        first_row = first_row._replace(stop_line=first_row.stop_line + 1)
        del data_lines[0]
    has_commas = csv_dialect.detect_decimal_commas(first_row.cells, data_lines, layout.separator)
    return layout._replace(first_row=first_row, has_decimal_commas=has_commas)


def _is_header_rule(line: str, header: list[str]) -> bool:
    """Return whether `line` underlines all of `header`, unlike a row of missing cells, "-"."""
    min_dash_count = max(sum(len(name.strip()) for name in header), len(header) + 1)
    return line.count("-") >= min_dash_count and bool(_HEADER_RULE_PATTERN.fullmatch(line))


def make_ragged_edge_error(table_name: str, line: str) -> InputError:
    """Return the error for a `line` of an edge list that has the wrong number of columns."""
    return InputError(
        f"{table_name}: the line {line[:60]!r} has a different number of columns than the others. "
        f"{_EDGE_LIST_ADVICE}",
        value=line,
    )


@csv_dialect.allow_long_cells()
def _take_chunk(rows: Iterator[list[str]]) -> list[list[str]]:
    """Return up to `_MAX_BATCH_ROW_COUNT` `rows`, stopping after `_BLOCK_BYTES` characters."""
    chunk = []
    character_count = 0
    for row in islice(rows, _MAX_BATCH_ROW_COUNT):
        chunk.append(row)
        character_count += len(row) + len("".join(row))
        if character_count > _BLOCK_BYTES:
            break
    return chunk


@dataclass
class DelimitedReader:
    """Reads the rows of `file` from the zero-based line `start_line` onward."""

    file: TextFile
    separator: str
    column_count: int
    start_line: int
    is_edge_table: bool

    @property
    def _is_whitespace_separated(self) -> bool:
        return self.separator == csv_dialect.WHITESPACE_SEPARATOR

    @property
    def _parsed_column_count(self) -> int:
        """The parser's column count: 1 for whitespace-separated lines, which are split later."""
        return 1 if self._is_whitespace_separated else self.column_count

    def iter_batches(self) -> Iterator[ColumnBatch]:
        """Yield batches of `column_count` string arrays.

        Raises:
            InputError: A row has another number of columns, or an unclosed quote.
        """
        for batch in self._iter_parsed_batches():
            yield self._split_on_whitespace(batch[0]) if self._is_whitespace_separated else batch

    def _iter_parsed_batches(self) -> Iterator[ColumnBatch]:
        """Yield Arrow's batches while they are valid, then the remaining rows from `csv`."""
        yielded_row_count = 0
        try:
            if self.file.is_utf8:
                for batch in self._iter_arrow_batches():
                    if pc.any(pc.starts_with(batch[0], BYTE_ORDER_MARK)).as_py():
                        break
                    # A line break in a cell may come from a stray quote that merged several rows.
                    has_line_break = any(map(arrow_columns.has_line_break, batch))
                    if has_line_break and self._quoting != DOUBLED_QUOTES:
                        break
                    yielded_row_count += len(batch[0])
                    yield batch
                else:
                    return
        except pa.ArrowInvalid:
            pass
        rows = self._iter_valid_rows(yielded_row_count)
        while chunk := _take_chunk(rows):
            yield [pa.array(column, pa.string()) for column in zip(*chunk, strict=True)]

    def _iter_arrow_batches(self) -> Iterator[ColumnBatch]:
        # Pass Arrow no Python callback: its threads would abort a process that exits early.
        column_names = list(map(str, range(self._parsed_column_count)))
        reader = pyarrow.csv.open_csv(
            self.file.open_binary(),
            pyarrow.csv.ReadOptions(
                use_threads=False,  # a stream is parsed serially: threads only add handoffs
                block_size=_BLOCK_BYTES,
                skip_rows=self.start_line,
                column_names=column_names,
            ),
            pyarrow.csv.ParseOptions(delimiter=self.separator, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(column_names, pa.string())),
        )
        return (batch.columns for batch in reader)

    def _iter_csv_rows(self, quoting: Quoting, strict: bool) -> Iterator[tuple[int, list[str]]]:
        """Yield (one-based number of the row's last line, cells), skipping empty lines."""
        lines = islice(self.file.iter_lines(), self.start_line, None)
        reader = csv.reader(lines, delimiter=self.separator, strict=strict, **quoting)
        return ((self.start_line + reader.line_num, row) for row in reader if row)

    def _is_blank_or_comment(self, row: list[str]) -> bool:
        """Return whether a `row` with the wrong number of cells can be skipped."""
        if not (text := "".join(row).strip()) or _ROW_COUNT_PATTERN.fullmatch(text):
            return True
        if self.is_edge_table:
            return comments.has_comment_marker(row[0])
        return len(row) == 1 and comments.is_comment(row[0])

    def _iter_valid_rows(self, skipped_row_count: int) -> Iterator[list[str]]:
        """Yield the rows after the first `skipped_row_count`; raise at a ragged one."""
        rows = self._iter_csv_rows(self._quoting, strict=False)
        for line_number, row in islice(rows, skipped_row_count, None):
            if len(row) == self._parsed_column_count:
                yield row
            elif not self._is_blank_or_comment(row):
                line = self.separator.join(row)
                advice = "Give that row one cell for each column, and quote text with separators"
                raise InputError(
                    f"cannot read {self.file.path}, line {line_number}: expected "
                    f"{self.column_count} columns, got {len(row)} in {line[:100]!r}. "
                    f"{_EDGE_LIST_ADVICE if self.is_edge_table else advice}",
                    value=line,
                )

    @cached_property
    def _quoting(self) -> Quoting:
        """The first quoting style under which the entire file is valid."""
        quotings = [DOUBLED_QUOTES, BACKSLASH_ESCAPES]
        if self.separator == "\t":
            quotings.append(NO_QUOTING)
        error_lines = []
        for quoting in quotings:
            with csv_dialect.allow_long_cells():
                error_lines.append(self._find_error_line(quoting))
            if error_lines[-1] is None:
                return quoting
        if not error_lines[0]:
            return DOUBLED_QUOTES  # a row is ragged, which `_iter_valid_rows` will report
        raise InputError(
            f"{self.file.path}, line {error_lines[0]}: a quote is not closed properly. Put the "
            "cell in quotes, and double the quotes inside it"
        )

    def _find_error_line(self, quoting: Quoting) -> int | None:
        """Return the line number of a stray quote, 0 for a ragged row, or None for a valid file.

        A cell that spans lines indicates a stray quote if, in every row that spans lines, each
        line has `column_count` cells of its own.
        """
        previous_line_number = self.start_line
        first_multiline_number = None
        has_multiline_text = False
        try:
            for line_number, row in self._iter_csv_rows(quoting, strict=True):
                lines = self.separator.join(row).split("\n")
                if len(row) != self._parsed_column_count and not self._is_blank_or_comment(row):
                    return previous_line_number + 1 if len(lines) > 1 else 0
                if len(lines) > 1:
                    cell_counts = {line.count(self.separator) + 1 for line in lines if line.strip()}
                    if cell_counts != {self.column_count} or self.column_count == 1:
                        has_multiline_text = True
                    first_multiline_number = first_multiline_number or line_number - len(lines) + 1
                previous_line_number = line_number
        except csv.Error:
            return previous_line_number + 1
        return None if has_multiline_text else first_multiline_number

    def _split_on_whitespace(self, lines: pa.Array) -> ColumnBatch:
        """Split `lines` into columns, skipping blank lines and ragged comments."""
        lines = pc.utf8_trim_whitespace(lines)
        if pc.any(pc.ends_with(lines, "}")).as_py():  # NetworkX's attribute dict is one cell
            rows = pc.utf8_split_whitespace(lines, max_splits=self.column_count - 1)
        else:
            rows = pc.utf8_split_whitespace(lines)
        is_regular = pc.equal(pc.list_value_length(rows), self.column_count)
        for line in lines.filter(pc.invert(is_regular)).to_pylist():
            if line and not comments.has_comment_marker(line):
                raise make_ragged_edge_error(str(self.file.path), line)
        regular_rows = rows.filter(is_regular)
        return [pc.list_element(regular_rows, index) for index in range(self.column_count)]
