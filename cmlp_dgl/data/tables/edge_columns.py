"""`EdgeColumns`: an edge table's columns before their roles are known, and tests of their cells."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cmlp_dgl.support.sampling import subsample_evenly
from runtime import InputError
from runtime.encoders.headers import normalize_header
from runtime.errors import Argument

from . import arrow_columns, kind_inference
from .arrow_columns import ArrowColumn
from .column_lookup import resolve_column_name
from .id_columns import find_id_indices

_NUMBER_OR_DATE_PATTERN = r"^[-+0-9.,:/eE ]*$"
_MAX_SAMPLED_ROW_COUNT = 1000
_MIN_NODE_ID_FRACTION = 0.9  # of the sampled cells: above it, a column holds node ids


@dataclass(frozen=True)
class EdgeColumns:
    """The columns of an edge table, with the node table's ids to compare them to.

    Attributes:
        name: The table's name in messages.
        column_names: The cells of the table's first row, which may be an edge and not a header.
        columns: One array for each of `column_names`; empty if only the header has been read.
        node_ids: The node table's ids, as text.
        id_column: The name of the node table's id column.
    """

    name: str
    column_names: list[str]
    columns: list[ArrowColumn]
    node_ids: pa.Array
    id_column: str

    @property
    def column_keys(self) -> list[str]:
        """The `normalize_header` of each of `column_names`."""
        return list(map(normalize_header, self.column_names))

    def get_index(self, requested_name: str, parameter: str) -> int:
        """Return the index of the column that `parameter` names, or raise `InputError`."""
        name = resolve_column_name(
            self.name, requested_name, self.column_names, parameter=parameter
        )
        return self.column_names.index(name)

    def match_names(self, pattern: str) -> list[int]:
        """Return the indices of the names that match `pattern`, ignoring a comment marker."""
        keys = (key.lstrip("#% ") for key in self.column_keys)
        return [index for index, key in enumerate(keys) if re.fullmatch(pattern, key)]

    def has_node_id_name(self, index: int) -> bool:
        """Return whether column `index` has the same name as the node table's id column."""
        return normalize_header(self.column_names[index]) == normalize_header(self.id_column)

    def sample_column(self, index: int) -> ArrowColumn:
        """Return evenly spaced cells of column `index`, as text."""
        return arrow_columns.to_text(subsample_evenly(self.columns[index], _MAX_SAMPLED_ROW_COUNT))

    def compute_node_id_fraction(self, index: int) -> float:
        """Return the fraction of the sampled cells of column `index` that are node ids."""
        node_indices = find_id_indices(self.sample_column(index), self.node_ids)
        return float(np.mean(node_indices >= 0)) if len(node_indices) else 0.0

    def is_node_column(self, index: int) -> bool:
        """Return whether nearly all the sampled cells of column `index` are node ids."""
        return self.compute_node_id_fraction(index) > _MIN_NODE_ID_FRACTION

    def count_distinct_nodes(self, index: int) -> int:
        """Return the number of distinct node ids in the sample of column `index`."""
        distinct_cells = pc.unique(self.sample_column(index))
        return int((find_id_indices(distinct_cells, self.node_ids) >= 0).sum())

    def has_text(self, index: int) -> bool:
        """Return whether a sampled cell of column `index` is neither a number nor a date."""
        is_numeric = pc.match_substring_regex(self.sample_column(index), _NUMBER_OR_DATE_PATTERN)
        return not pc.all(is_numeric, min_count=0).as_py()

    def is_row_counter(self, index: int) -> bool:
        """Return whether column `index` starts with over three consecutive integers from 0 or 1."""
        cells = arrow_columns.to_text(self.columns[index][:_MAX_SAMPLED_ROW_COUNT]).to_pylist()
        counters = [list(map(str, range(start, start + len(cells)))) for start in (0, 1)]
        return len(cells) > 3 and cells in counters

    def filter_endpoint_candidates(self, indices: list[int]) -> list[int]:
        """Return those of the columns `indices` whose cells suggest an endpoint.

        An endpoint may contain many ids outside the node table. In a text column, one node id is
        sufficient evidence. A count or a rating can match node ids by chance, but then matches
        far fewer distinct nodes than an endpoint does.
        """
        node_columns = list(filter(self.is_node_column, indices))
        min_node_count = min(map(self.count_distinct_nodes, node_columns), default=np.inf)
        return [
            index
            for index in indices
            if index in node_columns
            or self.count_distinct_nodes(index)
            > (0 if self.has_text(index) else 2 * min_node_count)
        ]

    def make_ambiguity_error(self, reason: str) -> InputError:
        """Return an error that gives `reason`, and suggests the most likely endpoint columns."""

        def rank_column(index: int) -> tuple[bool, int, bool, bool]:
            return (
                self.has_node_id_name(index),
                self.count_distinct_nodes(index),
                kind_inference.is_id_name(self.column_names[index]),
                self.has_text(index),
            )

        named_indices = [index for index, name in enumerate(self.column_names) if name]
        top_indices = sorted(named_indices, key=rank_column, reverse=True)[:2]
        best_index = top_indices[0]
        second_index = top_indices[-1]
        if self.count_distinct_nodes(best_index) and not self.count_distinct_nodes(second_index):
            return InputError(
                f"{self.name}: {reason}. Only {self.column_names[best_index]!r} contains node ids. "
                "Name the column of the entities that they link to, as in ",
                Argument("entity", self.column_names[second_index]),
                ", or set ",
                Argument("source"),
                " and ",
                Argument("target"),
                parameter="entity",
            )
        return InputError(
            f"{self.name}: {reason}. Name the two endpoint columns, as in ",
            Argument("source", self.column_names[min(top_indices)]),
            " ",
            Argument("target", self.column_names[max(top_indices)]),
            parameter="source",
        )
