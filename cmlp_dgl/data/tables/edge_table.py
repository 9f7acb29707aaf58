"""`EdgeTable`: an edge table in memory, with its endpoint ids, weights, types and times."""

import logging
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runtime import InputError
from runtime.encoders import values
from runtime.encoders.cells import parse_cells
from runtime.encoders.number import NumberEncoder
from runtime.errors import RowError

from . import arrow_columns
from .arrow_columns import ArrowColumn
from .id_columns import find_id_indices

log = logging.getLogger(__name__)

_FORMAT_SAMPLE_ROW_COUNT = 100_000  # weights from which the decimal mark is detected
_WEIGHT_CHUNK_ROW_COUNT = 2**16  # weights that are converted to Python objects at a time


@dataclass(frozen=True)
class EdgeTable:
    """An edge table in memory, with the role of each column resolved.

    Attributes:
        name: The table's name in messages.
        separator: The separator of a delimited file; "" for any other source.
        has_decimal_commas: As in `TableStream`.
        column_names: The columns that were read.
        columns: One array for each of `column_names`.
        endpoint_indices: The indices in `columns` of the source and the target.
        endpoint_ids: The source and target columns, as text.
        weight_index: The index in `columns` of the weights, if any.
        edge_type_index: The index in `columns` of the edge types, if any.
        time_index: The index in `columns` of the edges' times, if any.
    """

    name: str
    separator: str
    has_decimal_commas: bool
    column_names: list[str]
    columns: list[ArrowColumn]
    endpoint_indices: list[int]
    endpoint_ids: list[ArrowColumn]
    weight_index: int | None
    edge_type_index: int | None
    time_index: int | None

    @property
    def endpoint_names(self) -> list[str]:
        """The names of the source and target columns."""
        return [self.column_names[index] for index in self.endpoint_indices]

    @property
    def edge_type_column(self) -> str | None:
        """The name of the edge type column, or None."""
        return None if self.edge_type_index is None else self.column_names[self.edge_type_index]

    def get_edge_types(self) -> ArrowColumn:
        """Return each edge's type as lowercase text. Requires an `edge_type_column`."""
        assert self.edge_type_index is not None
        return pc.utf8_lower(arrow_columns.to_chunked_text(self.columns[self.edge_type_index]))

    def parse_weights(self) -> np.ndarray | None:
        """Return the edge weights, float64 of shape (edge_count,), or None without such a column.

        Raises:
            InputError: A weight is missing, negative, infinite or not a number.
        """
        if self.weight_index is None:
            return None
        column_name = self.column_names[self.weight_index]
        column = self.columns[self.weight_index]
        value_format = NumberEncoder.detect_value_format(
            column[:_FORMAT_SAMPLE_ROW_COUNT].to_pylist(), self.has_decimal_commas
        )

        def parse_weight(cell: object) -> float:
            weight = values.parse_number(cell, value_format)
            if not 0 <= weight < np.inf:
                raise ValueError("is not a weight: expected a finite number >= 0")
            return weight

        weights = np.empty(len(column))
        for start in range(0, len(column), _WEIGHT_CHUNK_ROW_COUNT):
            cells = column.slice(start, _WEIGHT_CHUNK_ROW_COUNT).to_pylist()
            try:
                weights[start : start + len(cells)] = parse_cells(column_name, cells, parse_weight)
            except RowError as error:
                row = start + error.row
                raise InputError(
                    f"{self.name}, data row {row + 1}: {error.reason}. Correct that cell",
                    parameter="weight",
                    value=cells[error.row],
                    row=row,
                ) from None
        if zero_count := np.count_nonzero(weights == 0):
            log.info("%s: %d edges have weight 0 and have no effect", self.name, zero_count)
        return weights

    def locate_nodes(
        self, node_ids: pa.Array, node_endpoints: list[int]
    ) -> tuple["EdgeTable", np.ndarray]:
        """Look up the endpoints in `node_ids`, and drop the rows that turn out to be comments.

        Args:
            node_ids: The node table's ids, as text.
            node_endpoints: The endpoints that hold nodes: 0 for the source, 1 for the target.

        Returns:
            The table without comment rows, and each endpoint's index in `node_ids`, or -1 if it
            is absent. The indices have shape (len(node_endpoints), edge_count).
        """
        node_indices = np.stack(
            [find_id_indices(self.endpoint_ids[endpoint], node_ids) for endpoint in node_endpoints]
        )
        is_node = node_indices >= 0
        if is_node.all() or not self.separator:
            return self, node_indices
        first_cells = arrow_columns.to_chunked_text(self.columns[0])
        is_candidate = pc.match_substring_regex(first_cells, "^[#%]").to_numpy() & ~is_node.all(0)
        # "#tag" is an id if it is a node id, or if it is linked to a node and "tag" is no node id.
        candidate_cells = first_cells.filter(is_candidate)
        is_prose = pc.match_substring_regex(candidate_cells, r"^[#%]+(\s|$)").to_numpy()
        is_commented_out = find_id_indices(pc.utf8_ltrim(candidate_cells, "#%"), node_ids) >= 0
        is_edge = is_node.any(0)[is_candidate] & ~is_prose & ~is_commented_out
        is_comment = is_candidate.copy()
        is_comment[is_candidate] = ~is_edge & (find_id_indices(candidate_cells, node_ids) < 0)
        if not is_comment.any():
            return self, node_indices
        log.info("%s: skipped %d comment lines", self.name, is_comment.sum())
        filtered_table = replace(
            self,
            columns=[column.filter(~is_comment) for column in self.columns],
            endpoint_ids=[ids.filter(~is_comment) for ids in self.endpoint_ids],
        )
        return filtered_table, node_indices[:, ~is_comment]
