"""`TableStream`: a table of any format, as a stream of Arrow batches."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from runtime import limits
from runtime.encoders.headers import normalize_header

from . import arrow_columns
from .arrow_columns import ColumnBatch


@dataclass
class TableStream:
    """An open table, whose batches can be iterated once.

    Attributes:
        name: The table's name in messages: its path, or a description such as "the node table".
        column_names: The selected columns. Each of `batches` has one array for each.
        source_batches: The batches before `projection` is applied.
        separator: The separator of a delimited file; "" for any other source.
        has_decimal_commas: Whether a delimited file's separator and first rows suggest decimal
            commas. It applies to the columns whose own cells are ambiguous, such as 1.234.
        is_typed: Whether the source gives each column one type.
        column_types: The type of each selected column, if known before the first batch.
        title_rows: The rows of a delimited file above its header.
        comment_rows: The comments above an edge list's first row that have its column count.
        source_column_names: All the source's columns, selected or not.
        projection: The index in `source_batches` of each selected column; None selects all.
    """

    name: str
    column_names: list[str]
    source_batches: Iterator[ColumnBatch]
    separator: str = ""
    has_decimal_commas: bool = False
    is_typed: bool = False
    column_types: list[pa.DataType] | None = None
    title_rows: list[list[str]] = field(default_factory=list)
    comment_rows: list[list[str]] = field(default_factory=list)
    source_column_names: list[str] = field(default_factory=list)
    projection: list[int] | None = None

    def _select_columns(self, batch: ColumnBatch) -> ColumnBatch:
        return batch if self.projection is None else [batch[index] for index in self.projection]

    @property
    def batches(self) -> Iterator[ColumnBatch]:
        """The remaining batches, including blank rows."""
        return map(self._select_columns, self.source_batches)

    def iter_nonblank_batches(self) -> Iterator[ColumnBatch]:
        """Yield the remaining batches, without the rows in which every cell is blank."""
        for batch in self.source_batches:
            if pc.any(arrow_columns.mark_blank_cells(batch[0])).as_py():
                has_content = pc.invert(reduce(pc.and_, map(arrow_columns.mark_blank_cells, batch)))
                batch = [column.filter(has_content) for column in batch]
            if len(batch[0]):
                yield self._select_columns(batch)

    def read_columns(self, row_limit: float = math.inf) -> list[pa.ChunkedArray]:
        """Read the remaining nonblank rows into memory, as one array for each of `column_names`.

        Reading stops after the batch that reaches `row_limit`. Another call continues from there.

        Raises:
            InputError: The table is malformed, or exceeds the size limit or the available memory.
        """
        from cmlp_dgl.support import memory  # imports psutil, which streaming does not need

        batches = []
        byte_count = 0
        row_count = 0
        for batch in self.iter_nonblank_batches():
            batches.append(batch)
            byte_count += sum(column.nbytes for column in batch)
            limits.check_limit(
                f"{self.name}: unpacked bytes", byte_count, limits.MAX_UNPACKED_BYTES
            )
            # The features will need about `byte_count` bytes in addition.
            memory.require_memory(byte_count, f"Reading {self.name}")
            row_count += len(batch[0])
            if row_count >= row_limit:
                break
        return [
            arrow_columns.concatenate_chunks([batch[index] for batch in batches])
            for index in range(len(self.column_names))
        ]

    def read_named_columns(self) -> dict[str, pa.ChunkedArray]:
        """Return the result of `read_columns` for all remaining rows, by column name."""
        return dict(zip(self.column_names, self.read_columns(), strict=True))


def select_column_indices(
    column_names: Sequence[str], column_keys: Collection[str] | None
) -> list[int]:
    """Return the indices of the names whose `normalize_header` is in `column_keys`; all if None."""
    return [
        index
        for index, name in enumerate(column_names)
        if column_keys is None or normalize_header(name) in column_keys
    ]
