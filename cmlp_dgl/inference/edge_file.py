"""Index an edge file by row id, for `predict --edges` and `evaluate --edges`.

The file is read in blocks, and each endpoint is kept as a 4-byte index into the distinct ids.
As in training, a row does not get the edges that are dated after it.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cmlp_dgl.data.tables import arrow_columns, edge_times
from cmlp_dgl.data.tables.edge_reading import EdgeColumnSpec, iter_edge_blocks
from cmlp_dgl.data.tables.edge_table import EdgeTable
from cmlp_dgl.data.tables.id_columns import find_id_format_mismatch, normalize_integer_ids
from cmlp_dgl.data.tables.reading import open_table
from cmlp_dgl.data.tables.spec import get_base_name
from cmlp_dgl.data.tables.time_columns import TimeColumn, parse_time_column
from runtime import InputError
from runtime.encoders.headers import normalize_header
from runtime.errors import Argument
from runtime.links.resolver import LinkResolver
from runtime.modelfile.links import EXTERNAL_SPACE, IN_SUFFIX, NODE_SPACE, OUT_SUFFIX

from .relation_edges import RelationEdges

log = logging.getLogger(__name__)

SAMPLED_ID_COUNT = 1000  # ids kept to diagnose a mismatch between two id formats
_ROW_COLUMN = "row"  # header of an endpoint column that holds zero-based row indices


class EdgeFile:
    """The edges of one file, as relations that the model knows.

    Either endpoint of an edge between nodes may be the scored row. A column of entity ids is
    recognized by its header, and the other endpoint is then the row. If the model links only to one
    entity type, a target column that the user named holds it.

    Args:
        path: The edge table.
        resolver: The model's link resolver.
        id_column: Name of the scored rows' id column, which helps to find the endpoint columns.
        column_spec: The endpoint and time columns, if they are known, and the text encoding.
        date_format: The format of dates in training, for those that are ambiguous.

    Raises:
        InputError: The endpoint columns or the edge types do not match the model's.
    """

    def __init__(
        self,
        path: Path,
        resolver: LinkResolver,
        id_column: str,
        column_spec: EdgeColumnSpec,
        date_format: str = "",
    ) -> None:
        self._path = path
        self._resolver = resolver
        self._first_row_id = resolver.graph_node_count  # read once: an update increases it
        entity_names = [
            space.name.partition(":")[0]  # a space may be named ENTITY:EDGE_TYPE
            for space in resolver.spaces
            if space.name not in (NODE_SPACE, EXTERNAL_SPACE)
        ]
        self._entity_by_header = {normalize_header(name): name for name in entity_names}
        self._index_by_id: defaultdict[str, int] = defaultdict(count().__next__)
        self._matched_row_count = 0
        self._has_row_numbers = False
        self._sampled_row_ids = pa.array([], pa.string())
        self._row_times: TimeColumn | None = None  # of the latest chunk
        self._link_count = 0
        self._future_link_count = 0

        blocks_by_name: defaultdict[str, list[np.ndarray]] = defaultdict(list)
        time_chunks: list[pa.Array] = []
        for block in self._iter_blocks(id_column, column_spec):
            space_name, self._row_endpoint = self._identify_endpoints(block, column_spec)
            edges = self._encode_endpoints(block)
            if block.time_index is not None:  # a third row holds each edge's index in the file
                edge_indices = sum(map(len, time_chunks)) + np.arange(edges.shape[1])
                edges = np.vstack([edges, edge_indices], dtype=np.int32)
                time_chunks += block.columns[block.time_index].chunks
            for edge_type, edge_mask in _iter_edge_types(block):
                link_name = self._get_link_name(space_name, edge_type)
                blocks_by_name[link_name].append(edges[:, edge_mask])
        self.times: TimeColumn | None = None
        if block.time_index is not None:
            self.times = parse_time_column(
                block.name,
                block.column_names[block.time_index],
                arrow_columns.concatenate_chunks(time_chunks),
                block.has_decimal_commas,
                default_date_format=date_format,
                advice=edge_times.INVALID_TIME_ADVICE,
            )
            self.times.check_complete(block.name, "edge_time")
        self._ids = pa.array(list(self._index_by_id), pa.string())
        self._relations = [
            relation
            for name in list(blocks_by_name)
            for relation in self._build_relations(name, np.hstack(blocks_by_name.pop(name)))
        ]

    def _iter_blocks(self, id_column: str, column_spec: EdgeColumnSpec) -> Iterator[EdgeTable]:
        table = open_table(self._path, text_options=column_spec.text_options, is_edge_table=True)
        headers = set(map(normalize_header, table.column_names))
        type_column = self._resolver.edge_type_column
        column_spec = replace(
            column_spec,
            edge_type=type_column if normalize_header(type_column or "") in headers else None,
            entity_keys=self._entity_by_header,
        )
        node_ids = pa.array([], pa.string())  # they identify a first line that is no header
        if route := self._resolver.routes.get(NODE_SPACE):
            node_ids = arrow_columns.to_text(pa.array(self._resolver.get_stored_ids(route[0])))
        return iter_edge_blocks(self._path, column_spec, node_ids, id_column)

    def _identify_endpoints(
        self, block: EdgeTable, column_spec: EdgeColumnSpec
    ) -> tuple[str, int | None]:
        """Return the neighbors' id space, and which endpoint is the row: 0, 1 or None (either)."""
        headers = list(map(normalize_header, block.endpoint_names))
        for endpoint, header in enumerate(headers):
            if header in self._entity_by_header:
                return self._entity_by_header[header], 1 - endpoint
        if NODE_SPACE not in self._resolver.routes:
            entity_names = list(self._entity_by_header.values())
            if column_spec.target and len(entity_names) == 1:
                return entity_names[0], 0
            expected = " or ".join(map(repr, entity_names))
            raise InputError(
                f"{self._path}: expected a column of row ids and a column named {expected}, got "
                f"{block.endpoint_names}",
                parameter="edges",
            )
        return NODE_SPACE, headers.index(_ROW_COLUMN) if _ROW_COLUMN in headers else None

    def _encode_endpoints(self, block: EdgeTable) -> np.ndarray:
        """Return the endpoints' int32 indices, shape (2, edge_count), and register new ids."""
        chunks = [chunk for endpoint_ids in block.endpoint_ids for chunk in endpoint_ids.chunks]
        encoded = pa.chunked_array(chunks, pa.string()).combine_chunks().dictionary_encode()
        block_ids = normalize_integer_ids(encoded.dictionary).to_pylist()
        indices = np.fromiter(map(self._index_by_id.__getitem__, block_ids), np.int32)
        return indices[encoded.indices.to_numpy()].reshape(2, -1)

    def _get_link_name(self, space_name: str, edge_type: str) -> str:
        """Return the name under which the model takes edges of `edge_type` ("" if untyped)."""
        routes = self._resolver.routes
        if space_name != NODE_SPACE:
            for name in (f"{space_name}:{edge_type}", space_name):
                if name in routes:
                    return name
            expected = ", ".join(repr(name) for name in routes if name.startswith(f"{space_name}:"))
            raise InputError(
                f"{self._path}: expected one of the edge types {expected}, got {edge_type!r}",
                parameter="edges",
                value=edge_type,
            )
        model_types = self._resolver.edge_types
        if edge_type in model_types:
            return edge_type
        file_stem = get_base_name(self._path)
        if types_in_file_name := [name for name in model_types if name in file_stem]:
            return max(types_in_file_name, key=len)
        if all(routes[name] == routes[NODE_SPACE] for name in model_types):
            return NODE_SPACE
        type_column = self._resolver.edge_type_column
        location = f"the column {type_column!r}" if type_column else "the file's name"
        raise InputError(
            f"{self._path}: expected one of the edge types {', '.join(map(repr, model_types))}, "
            f"which the model weights separately, got {repr(edge_type) if edge_type else 'none'}. "
            f"Put the type in {location}",
            parameter="edges",
            value=edge_type,
        )

    def _build_relations(self, name: str, edges: np.ndarray) -> Iterator[RelationEdges]:
        """Yield one relation for each endpoint that can be a scored row."""
        if self.times:  # of duplicate edges, the earliest decides
            edges = edges[:, self.times.values[edges[2]].argsort()]
        row_endpoint_by_name = {name + OUT_SUFFIX: 0, name + IN_SUFFIX: 1}
        if self._row_endpoint is not None:
            row_endpoint_by_name = {name: self._row_endpoint}
        shape = (len(self._ids), len(self._ids))
        for link_name, row_endpoint in row_endpoint_by_name.items():
            row_first = edges[1::-1] if row_endpoint else edges[:2]
            if self.times:
                yield RelationEdges.from_numbered_edges(link_name, row_first, edges[2], self._ids)
            else:
                yield RelationEdges.from_edges(link_name, row_first, shape, self._ids)

    def iter_links(
        self, row_ids: pa.Array, has_row_numbers: bool, row_times: TimeColumn | None
    ) -> Iterator[tuple[str, np.ndarray, list[Any]]]:
        """Yield (link name, positions in `row_ids`, linked ids) for each relation.

        With `row_times`, the edges that are dated after their row are left out.
        """
        row_indices = self._find_row_indices(row_ids, has_row_numbers)
        self._row_times = row_times
        mark_visible = self._mark_visible_links if self.times and row_times else None
        for relation in self._relations:
            yield relation.name, *relation.get_links(row_indices, mark_visible)

    def _mark_visible_links(self, edge_indices: np.ndarray, positions: np.ndarray) -> np.ndarray:
        assert self.times and self._row_times
        is_future = edge_times.mark_future_edges(
            str(self._path), self.times, edge_indices, self._row_times, positions
        )
        self._link_count += len(is_future)
        self._future_link_count += int(is_future.sum())
        return ~is_future

    def log_future_edges(self) -> None:
        """Log how many edges were left out, or warn that the rows had no times to compare."""
        if self.times and self._row_times:
            edge_times.log_future_edges(
                str(self._path),
                self.times,
                self._row_times,
                self._future_link_count,
                self._link_count,
            )
        elif self.times:
            log.warning(
                "%s has dated edges, but the rows lack the time column of training, so they also "
                "get the edges that are dated after them. If that is intended, set %s",
                self._path,
                Argument("edge_time", "none"),
            )

    def _find_row_indices(self, row_ids: pa.Array, has_row_numbers: bool) -> np.ndarray:
        """Return each row's index in the adjacency matrices, or -1 if no edge names it.

        With `has_row_numbers`, `row_ids` count from 0. These overlap the node indices, so the file
        either has a column named "row", or numbers the rows on from the last node.
        """
        if has_row_numbers and self._row_endpoint is None:
            row_ids = pc.add(row_ids, self._first_row_id)
        self._has_row_numbers = has_row_numbers
        row_ids = normalize_integer_ids(arrow_columns.to_text(row_ids))
        if not len(self._sampled_row_ids):
            self._sampled_row_ids = row_ids[:SAMPLED_ID_COUNT]
        indices = np.array([self._index_by_id.get(key, -1) for key in row_ids.to_pylist()], int)
        self._matched_row_count += int(np.count_nonzero(indices >= 0))
        return indices

    def check_rows_matched(self) -> None:
        """If no edge named a row, raise `InputError` for an id mismatch, and otherwise warn."""
        if not len(self._ids) or self._matched_row_count or not len(self._sampled_row_ids):
            return
        message = f"no edge of {self._path} names one of the rows"
        if self._has_row_numbers:
            raise InputError(
                f"{message}. The rows have no ids, so number them from "
                f"{self._first_row_id:,}, or from 0 in a column named {_ROW_COLUMN!r}",
                parameter="edges",
            )
        if mismatch := find_id_format_mismatch(self._sampled_row_ids, self._ids):
            row_id, edge_id = mismatch
            raise InputError(
                f"{message}. Expected one id format in both files, got {row_id!r} in the rows and "
                f"{edge_id!r} in the edges",
                parameter="edges",
                value=edge_id,
            )
        example_id = self._sampled_row_ids[0].as_py()
        log.warning("%s, such as %.60r, so they have no links from it", message, example_id)


def _iter_edge_types(block: EdgeTable) -> Iterator[tuple[str, np.ndarray | slice]]:
    """Yield each edge type with a selector of its edges. An untyped table has the type ""."""
    if block.edge_type_column is None:
        yield "", slice(None)
        return
    edge_types = block.get_edge_types()
    for edge_type in pc.unique(edge_types).to_pylist():
        yield edge_type, pc.equal(edge_types, edge_type).to_numpy()
