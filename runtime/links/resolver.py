"""Resolve the ids that rows link to into indices of stored vectors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np

from ..encoders.headers import normalize_header
from ..errors import InputError, RowError
from ..modelfile.gate_sets import GateSelector, compute_band_keys
from ..modelfile.links import EXTERNAL_SPACE, NODE_SPACE, LinkModel
from .id_cells import is_id_list, parse_cell_ids, parse_row_ids, split_id_list
from .id_index import UNKNOWN_INDEX, load_id_index

# One row's links, as (channel_counts, vector_indices, vectors). `channel_counts` alternates
# channel_index and link_count for the channels with links. `vector_indices` lists their links in
# that order, as rows of `vectors`.
RowLinks = tuple[tuple[int, ...], list[int], np.ndarray]

_FIRST_ROW = np.zeros(1, np.int64)  # shared by all groups that have one link, of row 0
_FIRST_ROW.flags.writeable = False
_NO_ROWS = _FIRST_ROW[:0]


class LinkGroup(NamedTuple):
    """Links from `row_indices[i]` to `vector_indices[i]`, which may be `UNKNOWN_INDEX`."""

    channel_indices: list[int]  # each of these channels pools all links of the group
    row_indices: np.ndarray
    vector_indices: list[int]
    link_name: str
    ids: Sequence[Any]  # as the caller passed them


@dataclass(slots=True)
class ResolvedLinks:
    """A batch's links to known ids, which `LinkResolver` appends to.

    Attributes:
        row_count: The number of rows in the batch, with or without links.
        gate_selector: That of the `LinkResolver`.
        groups: The links, by link name and space.
        listed_links: (link_name, row_indices, ids) for each group of ids, known or not.
        match_counts: (space_index, id_count, matched_count) for each group of ids that was added.
        unknown_links: (space_index, channel_indices, row_indices, ids) for each group of ids that
            were not found.
    """

    row_count: int
    gate_selector: GateSelector
    groups: list[LinkGroup] = field(default_factory=list)
    listed_links: list[tuple[str, np.ndarray, Sequence[Any]]] = field(default_factory=list)
    match_counts: list[tuple[int, int, int]] = field(default_factory=list)
    unknown_links: list[tuple[int, list[int], np.ndarray, list[Any]]] = field(default_factory=list)

    def stack_known_links(self) -> np.ndarray:
        """Return the row, channel and vector index of each known link, shape (3, link_count)."""
        chunks = [np.empty((3, 0), np.int64)]
        for channel_indices, row_indices, vector_indices, _, _ in self.groups:
            links = np.array([row_indices, row_indices, vector_indices], np.int64)
            links = links.compress(links[2] != UNKNOWN_INDEX, axis=1)
            for channel_index in channel_indices:
                links[1] = channel_index
                chunks.append(links.copy())
        return np.concatenate(chunks, axis=1)

    def compute_band_keys(self) -> np.ndarray:
        """Return the key that selects each row's band in a regression."""
        row_indices, channel_indices, vector_indices = self.stack_known_links()
        distinct_links = np.unique(vector_indices << 32 | row_indices)
        link_counts = np.bincount(distinct_links & 0xFFFFFFFF, minlength=self.row_count)
        has_links = np.zeros((self.row_count, len(self.gate_selector.channel_bits)), bool)
        has_links[row_indices, channel_indices] = True
        return compute_band_keys(self.gate_selector.select_sets(has_links), link_counts)


class LinkResolver:
    """Looks up link ids in a `LinkModel`. Unknown ids are ignored.

    Attributes:
        routes: The result of `LinkModel.build_routes`.
        vectors: The int8 vectors of all id spaces, shape (vector_count, vector_size).
        id_indexes: For each space, the mapping from an id to its row in `vectors`.
        default_space_name: The space of ids that come without a link name: `NODE_SPACE`, else the
            only space, else None.
    """

    def __init__(self, links: LinkModel) -> None:
        self.spaces = links.spaces
        self.routes = links.build_routes()
        self.edge_types = links.edge_types
        self.edge_type_column = links.edge_type_column
        self.graph_node_count = links.graph_node_count
        self.gate_selector = links.gate_selector
        self.vectors = links.tensors["vectors"]
        self.id_indexes = [load_id_index(links, index) for index in range(len(self.spaces))]
        # By space index, the route for ids that are missing there. Only the node space has one.
        self._fallback_routes = {}
        if NODE_SPACE in self.routes and EXTERNAL_SPACE in self.routes:
            self._fallback_routes[self.routes[NODE_SPACE][0]] = self.routes[EXTERNAL_SPACE]
        names = self.space_names
        self.default_space_name = (
            NODE_SPACE if NODE_SPACE in names else names[0] if len(names) == 1 else None
        )
        self._default_lookup: Any = None  # (channel_index, id_index, has_index_ids)
        if self.default_space_name:
            space_index, channel_indices = self.routes[self.default_space_name]
            has_index_ids = self.spaces[space_index].has_index_ids
            self._default_lookup = channel_indices[0], self.id_indexes[space_index], has_index_ids

    @property
    def space_names(self) -> list[str]:
        """The names of `spaces`."""
        return [space.name for space in self.spaces]

    @property
    def uses_edges(self) -> bool:
        """Whether any link comes from edges, as opposed to a column of the records."""
        return not all(space.is_record_column for space in self.spaces)

    def get_stored_ids(self, space_index: int) -> Sequence[Any]:
        """Return a space's ids: a list of strings, or a range if they are indices."""
        return self.id_indexes[space_index].get_ids()

    def resolve_id_list(self, ids: list[Any]) -> RowLinks | None:
        """Return `resolve_row(ids)`, faster if the default space has every id verbatim."""
        try:
            channel_index, id_index, has_index_ids = self._default_lookup
            index_by_id = id_index.index_by_id
            if has_index_ids:
                vector_indices = {index_by_id[link_id] for link_id in ids if link_id >= 0}
            else:
                vector_indices = {index_by_id[link_id] for link_id in ids}
        except (LookupError, TypeError, ValueError):
            return self.resolve_row(ids)
        vector_indices.discard(UNKNOWN_INDEX)
        channel_counts = (channel_index, len(vector_indices)) if vector_indices else ()
        return channel_counts, [*vector_indices], self.vectors

    def resolve_row(
        self, row_links: Any, named_ids: Sequence[tuple[Any, Any]] = ()
    ) -> RowLinks | None:
        """Resolve the links of a single row. Duplicates within a channel count once.

        Args:
            row_links: A list of ids in the default space, a dict of ids by link name, or None.
            named_ids: More (link_name, ids) pairs, such as those of a record's id columns.

        Returns:
            The links, or None if the input has another form or is invalid. The caller then uses
            `add_row_links`, which accepts more forms and raises the error.
        """
        if type(row_links) is list:
            named_ids = [(self.default_space_name, row_links), *named_ids]
        elif type(row_links) is dict:
            named_ids = [
                *((link_name, parse_cell_ids(cell)) for link_name, cell in row_links.items()),
                *named_ids,
            ]
        elif row_links is not None:
            return None
        indices_by_channel: dict[int, set[int]] = {}
        pending = [*named_ids]  # grows during the loop
        try:
            for link_name, ids in pending:
                space_index, channel_indices = self.routes[link_name]
                vector_indices = self.id_indexes[space_index].find_indices(ids)
                if UNKNOWN_INDEX in vector_indices:
                    unknown_ids = [
                        link_id
                        for link_id, vector_index in zip(ids, vector_indices, strict=True)
                        if vector_index == UNKNOWN_INDEX
                    ]
                    if space_index in self._fallback_routes:
                        pending.append((EXTERNAL_SPACE, unknown_ids))
                    elif self.spaces[space_index].is_record_column:
                        pending += [
                            (link_name, split_id_list(cell))
                            for cell in unknown_ids
                            if is_id_list(cell)
                        ]
                if matched_indices := set(vector_indices) - {UNKNOWN_INDEX}:
                    for channel_index in channel_indices:
                        indices_by_channel[channel_index] = (
                            indices_by_channel[channel_index] | matched_indices
                            if channel_index in indices_by_channel
                            else matched_indices
                        )
        except (KeyError, TypeError, ValueError):
            return None
        channel_counts: tuple[int, ...] = ()
        vector_indices = []
        for channel_index, matched_indices in indices_by_channel.items():
            channel_counts += channel_index, len(matched_indices)
            vector_indices += matched_indices
        return channel_counts, vector_indices, self.vectors

    def compute_row_band_keys(self, links: RowLinks) -> np.ndarray:
        """Return `ResolvedLinks.compute_band_keys` for a single row, shape (1,)."""
        channel_counts, vector_indices, _ = links
        set_index = self.gate_selector.select_row_set(channel_counts[::2])
        return compute_band_keys(set_index, len(set(vector_indices)))[None]

    def add_links(
        self, resolved: ResolvedLinks, link_name: str, row_indices: np.ndarray, ids: Sequence[Any]
    ) -> None:
        """Append to `resolved` a link from row `row_indices[i]` to `ids[i]`, for each known id.

        `link_name` is a key of `routes`. Like a column name, it may differ in letter case.

        Raises:
            InputError: `link_name` is unknown.
            RowError: An id has a type or value that its space cannot hold.
        """
        if link_name not in self.routes:
            normalized_name = normalize_header(link_name)
            matches = [name for name in self.routes if normalize_header(name) == normalized_name]
            link_name = matches[0] if len(matches) == 1 else link_name
        if link_name not in self.routes:
            valid_names = ", ".join(map(repr, self.space_names + self.edge_types))
            raise InputError(
                f"links: unknown id space or edge type {link_name!r}; "
                f"expected one of {valid_names}",
                parameter="links",
                value=link_name,
            )
        space_index, channel_indices = self.routes[link_name]
        resolved.listed_links.append((link_name, row_indices, ids))
        id_count = len(ids)
        row_indices, ids = self._add_matches(
            resolved, link_name, space_index, channel_indices, row_indices, ids
        )
        if ids and space_index in self._fallback_routes:
            fallback_route = self._fallback_routes[space_index]
            row_indices, ids = self._add_matches(
                resolved, link_name, *fallback_route, row_indices, ids
            )
        matched_count = id_count - len(ids)
        if ids and self.spaces[space_index].is_record_column and any(map(is_id_list, ids)):
            is_list = np.array(list(map(is_id_list, ids)))
            id_lists = list(map(split_id_list, compress(ids, is_list)))
            self.add_id_lists(resolved, link_name, id_lists, row_indices[is_list])
            id_count -= len(id_lists)
            row_indices = row_indices[~is_list]
            ids = list(compress(ids, ~is_list))
        if ids:
            resolved.unknown_links.append((space_index, channel_indices, row_indices, ids))
        resolved.match_counts.append((space_index, id_count, matched_count))

    def _add_matches(
        self,
        resolved: ResolvedLinks,
        link_name: str,
        space_index: int,
        channel_indices: list[int],
        row_indices: np.ndarray,
        ids: Sequence[Any],
    ) -> tuple[np.ndarray, list[Any]]:
        """Append the links to the `ids` that the space has. Return the other (rows, ids)."""
        vector_indices = self.id_indexes[space_index].find_or_raise(
            ids, row_indices, " in its links"
        )
        resolved.groups.append(
            LinkGroup(channel_indices, row_indices, vector_indices, link_name, ids)
        )
        if UNKNOWN_INDEX not in vector_indices:
            return _NO_ROWS, []
        positions = [i for i, index in enumerate(vector_indices) if index == UNKNOWN_INDEX]
        return row_indices.take(positions), [ids[i] for i in positions]

    def add_row_links(self, resolved: ResolvedLinks, links: Sequence[Any]) -> None:
        """Append to `resolved` the argument `links` of `Predictor.predict`.

        It has one item per row: a list of ids, a dict of such lists by link name, or None.

        Raises:
            InputError: A link name is unknown.
            RowError: An item or an id is invalid.
        """
        id_lists_by_name: dict[str, dict[int, Sequence[Any]]] = {}
        for row_index, row_links in enumerate(links):
            if isinstance(row_links, Mapping):
                for link_name, cell in row_links.items():
                    id_lists_by_name.setdefault(link_name, {})[row_index] = parse_cell_ids(cell)
            elif ids := parse_row_ids(row_index, row_links):
                if self.default_space_name is None:
                    valid_names = ", ".join(map(repr, self.space_names))
                    raise RowError(
                        row_index,
                        f"expected its links as a dict with keys among {valid_names}, got "
                        f"{type(row_links).__name__}",
                        value=row_links,
                    )
                id_lists_by_name.setdefault(self.default_space_name, {})[row_index] = ids
        for link_name, ids_by_row in id_lists_by_name.items():
            self.add_id_lists(resolved, link_name, ids_by_row.values(), ids_by_row)

    def add_column_links(self, resolved: ResolvedLinks, name: str, cells: Sequence[Any]) -> None:
        """Like `add_links`, with each row's cell of the record column `name`."""
        if len(cells) == 1 and len(ids := parse_cell_ids(cells[0])) == 1:
            self.add_links(resolved, name, _FIRST_ROW, ids)  # the typical single record
        else:
            self.add_id_lists(resolved, name, map(parse_cell_ids, cells), range(len(cells)))

    def add_id_lists(
        self,
        resolved: ResolvedLinks,
        link_name: str,
        id_lists: Iterable[Sequence[Any]],
        row_indices: Iterable[int],
    ) -> None:
        """Like `add_links`, with a list of ids for each of `row_indices`."""
        id_lists = list(id_lists)
        row_by_link = np.fromiter(row_indices, np.int64).repeat(list(map(len, id_lists)))
        self.add_links(resolved, link_name, row_by_link, list(chain.from_iterable(id_lists)))
