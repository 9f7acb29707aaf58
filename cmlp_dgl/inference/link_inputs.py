"""Resolve the links of scored rows: from a dataset, from edge files, or from link columns."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cmlp_dgl.data.dataset import Dataset
from cmlp_dgl.data.tables import arrow_columns, edge_times, entities
from cmlp_dgl.data.tables.edge_reading import EdgeColumnSpec
from cmlp_dgl.data.tables.id_columns import check_id_precision, find_id_format_mismatch
from cmlp_dgl.data.tables.reading import TextOptions
from cmlp_dgl.data.tables.time_columns import TimeColumn
from runtime import InputError, Predictor
from runtime.errors import Argument, RowError
from runtime.links.resolver import LinkResolver, ResolvedLinks
from runtime.modelfile.links import IN_SUFFIX, NODE_SPACE, OUT_SUFFIX

from .edge_file import SAMPLED_ID_COUNT, EdgeFile
from .input_file import InputFile
from .relation_edges import RelationEdges

# The id format is checked once the validation nodes' match rate predicts at least this many
# matches, and fewer than this fraction of them occur.
_MIN_EXPECTED_MATCH_COUNT = 5
_MIN_MATCH_RATIO = 0.5


class DatasetLinks:
    """The links of a dataset's held-out nodes.

    Attributes:
        edge_types: The dataset's edge types and entity columns that the model uses.
    """

    def __init__(self, dataset: Dataset, resolver: LinkResolver) -> None:
        self._resolver = resolver
        node_count = len(dataset.labels)
        relations = [
            RelationEdges.from_edges(
                entity.name, entity.edges, (node_count, entity.entity_count), entity.ids
            )
            for entity in dataset.entities
        ]
        touches_new_node = dataset.split.new_node_mask[dataset.edges].any(axis=0)
        edge_types = dataset.edge_types
        shape = (node_count, node_count)
        for type_index, edge_type in enumerate(edge_types.names if edge_types else [NODE_SPACE]):
            has_type = edge_types.type_indices == type_index if edge_types else True
            edges = dataset.edges[:, touches_new_node & has_type]
            relations += [
                RelationEdges.from_edges(edge_type + OUT_SUFFIX, edges, shape, dataset.ids),
                RelationEdges.from_edges(edge_type + IN_SUFFIX, edges[::-1], shape, dataset.ids),
            ]
        self._relations = [relation for relation in relations if relation.name in resolver.routes]
        self.edge_types = list(dict.fromkeys(relation.edge_type for relation in self._relations))

    def resolve_links(
        self, node_indices: np.ndarray, excluded_edge_type: str | None = None
    ) -> ResolvedLinks:
        """Return the links of `node_indices` (none for -1), except `excluded_edge_type`."""
        links = ResolvedLinks(len(node_indices), self._resolver.gate_selector)
        for relation in self._relations:
            if relation.edge_type != excluded_edge_type:
                self._resolver.add_links(links, relation.name, *relation.get_links(node_indices))
        return links


class FileLinks:
    """The links of a file's rows: call `resolve_links` for each chunk, then `check_edges_matched`.

    Raises:
        InputError: The model has no links, or an edge file does not match it.
    """

    def __init__(self, predictor: Predictor, input_file: InputFile, id_column: str) -> None:
        if predictor.link_resolver is None:
            raise InputError(
                Argument("edges"),
                " needs a model file with links: write one with `cmlp export --links`",
                parameter="edges",
            )
        self._resolver = predictor.link_resolver
        text_options = TextOptions.from_edge_encoding(input_file.edge_encoding, input_file.encoding)
        column_spec = EdgeColumnSpec(
            input_file.source, input_file.target, text_options=text_options
        )
        time_spec = predictor.preparation.time_spec if predictor.preparation else None
        date_format = ""
        if time_spec and input_file.edge_time != "none":
            time_names = [input_file.edge_time] if input_file.edge_time else time_spec.edge_columns
            column_spec = replace(
                column_spec, time_names=time_names, row_time_name=time_spec.column
            )
            date_format = time_spec.value_format
        self._edge_files = [
            EdgeFile(path, self._resolver, id_column, column_spec, date_format)
            for path in input_file.edges
        ]
        time_column_names = [file.times.name for file in self._edge_files if file.times]
        edge_times.check_requested_column(input_file.edge_time, time_column_names)
        self.needs_row_times = bool(time_column_names)
        # Each is keyed by the index of an id space.
        self._id_counts: Counter[int] = Counter()
        self._match_counts: Counter[int] = Counter()
        self._unknown_ids: defaultdict[int, list[Any]] = defaultdict(list)  # a sample
        self._checked_spaces: set[int] = set()

    @property
    def link_column_names(self) -> list[str]:
        """The columns of the scored rows that hold link ids (`link_by` in training)."""
        return [space.name for space in self._resolver.spaces if space.is_record_column]

    def resolve_links(
        self,
        row_ids: pa.Array,
        link_columns: Sequence[pa.Array],
        row_times: TimeColumn | None,
        *,
        has_row_numbers: bool,
    ) -> ResolvedLinks:
        """Return the links of one chunk of rows.

        Args:
            row_ids: The rows' ids or, with `has_row_numbers`, their zero-based indices in the file.
            link_columns: The chunk's values of `link_column_names`.
            row_times: The rows' times, if `needs_row_times` and the file has them.

        Raises:
            InputError: An id is invalid, or the ids have another format than in training.
        """
        links = ResolvedLinks(len(row_ids), self._resolver.gate_selector)
        for name, column in zip(self.link_column_names, link_columns, strict=False):
            self._add_links(links, name, *_flatten_link_column(name, column))
        for edge_file in self._edge_files:
            for name, positions, ids in edge_file.iter_links(row_ids, has_row_numbers, row_times):
                self._add_links(links, name, positions, ids)
        for space_index, id_count, match_count in links.match_counts:
            self._id_counts[space_index] += id_count
            self._match_counts[space_index] += match_count
        for space_index, _, _, ids in links.unknown_links:
            unknown_ids = self._unknown_ids[space_index]
            unknown_ids += ids[: SAMPLED_ID_COUNT - len(unknown_ids)]
        self._check_id_formats()
        return links

    def _add_links(
        self, links: ResolvedLinks, name: str, positions: np.ndarray, ids: list[Any]
    ) -> None:
        try:
            self._resolver.add_links(links, name, positions, ids)
        except RowError as error:  # error.row counts within the chunk, so it is left out
            raise InputError(f"invalid link: {error.reason}", value=error.value) from None

    def _check_id_formats(self) -> None:
        """Raise `InputError` if too few ids of a space match because their format differs.

        Ids that are merely new, such as first-time cards, are no error: drift reports them.
        """
        for space_index, id_count in self._id_counts.items():
            space = self._resolver.spaces[space_index]
            match_count = self._match_counts[space_index]
            expected_count = id_count * space.match_fraction
            if (
                expected_count < _MIN_EXPECTED_MATCH_COUNT
                or match_count >= _MIN_MATCH_RATIO * expected_count
                or space_index in self._checked_spaces
            ):
                continue
            self._checked_spaces.add(space_index)
            mismatch = find_id_format_mismatch(
                pc.unique(arrow_columns.to_text(pa.array(self._unknown_ids[space_index]))),
                arrow_columns.to_text(pa.array(self._resolver.get_stored_ids(space_index))),
                digits_only=space.name == NODE_SPACE and not self._match_counts.total(),
            )
            if mismatch:
                input_id, stored_id = mismatch
                raise InputError(
                    f"only {match_count:,} of {id_count:,} {space.name} ids are known to the "
                    f"model. Expected ids like {stored_id!r}, got {input_id!r}. Format them as in "
                    "training, or predict with a model file without links",
                    value=input_id,
                )

    def check_edges_matched(self) -> None:
        """Report each edge file in which no edge named a row; see `EdgeFile.check_rows_matched`."""
        for edge_file in self._edge_files:
            edge_file.check_rows_matched()
            edge_file.log_future_edges()


def _flatten_link_column(name: str, column: pa.Array) -> tuple[np.ndarray, list[Any]]:
    """Return each link's row position and id, for a column of ids or of lists of ids."""
    if pa.types.is_floating(column.type):  # kept as floats, so that lost digits are detected
        float_ids = column.to_numpy(zero_copy_only=False)
        positions = np.flatnonzero(~np.isnan(float_ids))
        return positions, float_ids[positions].tolist()
    check_id_precision("the input rows", name, column)
    entity = entities.build_entities(name, *entities.flatten_id_column(column), is_node_column=True)
    positions, entity_indices = entity.edges
    return positions, entity.ids.take(entity_indices).to_pylist()
