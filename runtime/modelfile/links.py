"""The optional link model in a model file: a vector for each id, and the link network's weights.

A link refers to an id in an id space: the graph's nodes, or one entity type. A row's links are
pooled separately for each channel. Every space has a channel of the same name, and the node space
may have more, for edge types and directions.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .container import check_keys
from .gate_sets import GateSelector

NODE_SPACE = "node"  # the id space of the graph's nodes
# The id space of the training edges' endpoints that are not in the node table. An id that is
# missing from `NODE_SPACE` is looked up here.
EXTERNAL_SPACE = f"{NODE_SPACE}:external"
OUT_SUFFIX = ":out"  # appended to an edge type if the row is the edge's source
IN_SUFFIX = ":in"  # appended to an edge type if the row is the edge's target
# The features after each channel's pooled vector: min(link_count, 1) and log(1 + link_count).
COUNT_FEATURE_COUNT = 2

STORED_ID_SEPARATOR = "\0"


@dataclass(frozen=True, kw_only=True)
class IdSpace:
    """A set of ids that links may refer to.

    Attributes:
        name: `NODE_SPACE`, or the name of an entity type.
        id_count: The number of ids. If they are indices, some may be unused.
        has_index_ids: Whether the ids are the integers from 0, and therefore not stored.
        is_record_column: Whether a record holds its ids in the column `name`.
        match_fraction: Of the ids that new validation nodes link to, the fraction in this space.
    """

    name: str
    id_count: int
    has_index_ids: bool
    is_record_column: bool = False
    match_fraction: float = 1.0

    def to_dict(self) -> dict[str, Any]:
        """Return the space under the model file's keys."""
        return {
            "name": self.name,
            "count": self.id_count,
            "numbered": self.has_index_ids,
            "in_record": self.is_record_column,
            "known_share": self.match_fraction,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "IdSpace":
        """Invert `to_dict`."""
        check_keys(stored, "name", "count", "numbered", "in_record", "known_share")
        return cls(
            name=stored["name"],
            id_count=stored["count"],
            has_index_ids=stored["numbered"],
            is_record_column=stored.get("in_record", False),
            match_fraction=stored.get("known_share", 1.0),
        )


@dataclass(frozen=True)
class PoolingChannel:
    """A group of links, all into `LinkModel.spaces[space_index]`, that are pooled together."""

    name: str
    space_index: int

    def to_dict(self) -> dict[str, Any]:
        """Return the channel under the model file's keys."""
        return {"name": self.name, "space": self.space_index}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "PoolingChannel":
        """Invert `to_dict`."""
        check_keys(stored, "name", "space")
        return cls(stored["name"], stored["space"])


@dataclass(frozen=True, kw_only=True)
class Aggregation:
    """What updates need besides the tensors whose names start with "state.".

    Attributes:
        is_multilabel: Whether a node may have several labels.
        half_life: The number of later labels that halve a label's recency weight, or None if the
            sums have no such weights.
        added_label_count: The labels that updates have added as recent ones.
        node_space: The nodes' ids, if no link may refer to a node. They identify a repeated node.
    """

    is_multilabel: bool
    half_life: float | None
    added_label_count: int = 0
    node_space: IdSpace | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under the model file's keys."""
        return {
            "multi_label": self.is_multilabel,
            "half_life": self.half_life,
            "added_labels": self.added_label_count,
            "nodes": self.node_space and self.node_space.to_dict(),
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Aggregation":
        """Invert `to_dict`."""
        check_keys(stored, "multi_label", "half_life", "added_labels", "nodes")
        return cls(
            is_multilabel=stored["multi_label"],
            half_life=stored["half_life"],
            added_label_count=stored["added_labels"],
            node_space=stored["nodes"] and IdSpace.from_dict(stored["nodes"]),
        )


@dataclass(frozen=True, kw_only=True)
class LinkModel:
    """Everything that prediction with links needs besides the base network.

    Attributes:
        spaces: The id spaces that links may refer to.
        channels: The channels, in the order of the link network's inputs.
        edge_types: The types of the edges between nodes, if there is more than one.
        edge_type_column: The edge table's column that holds the edge type.
        graph_node_count: The training data's row count. For a model trained on arrays, the ids of
            new rows start here.
        tensors: The tensors that docs/model-file.md lists, without their prefix "links.".
        aggregation: None if the model has no sums, and therefore cannot be updated.
        gate_sets: None if all rows have the same gate set.
    """

    spaces: list[IdSpace]
    channels: list[PoolingChannel]
    edge_types: list[str]
    edge_type_column: str | None
    graph_node_count: int
    tensors: dict[str, np.ndarray]
    aggregation: Aggregation | None = None
    gate_sets: GateSelector | None = None

    @property
    def gate_selector(self) -> GateSelector:
        """`gate_sets`, or else the default."""
        return self.gate_sets or GateSelector.create_default(len(self.channels))

    @property
    def gates_by_set(self) -> np.ndarray:
        """The tensor "gates", in the shape (set_count, bucket_count, 3)."""
        return self.tensors["gates"].reshape(self.gate_selector.set_count, -1, 3)

    @property
    def stored_spaces(self) -> list[IdSpace]:
        """`spaces`, followed by any `Aggregation.node_space`."""
        node_space = self.aggregation and self.aggregation.node_space
        return [*self.spaces, node_space] if node_space else self.spaces

    @property
    def uses_row_features(self) -> bool:
        """Whether the link network's hidden units read the row's features, besides its logits."""
        return "row.weight" in self.tensors

    @property
    def space_channel_indices(self) -> list[int]:
        """For each space, the channel of the same name. Every link is in exactly one of these."""
        channel_names = [channel.name for channel in self.channels]
        return [channel_names.index(space.name) for space in self.spaces]

    @property
    def example_size(self) -> int:
        """The number of columns of the tensor "state.examples"."""
        pooled_size = len(self.spaces) * (self.tensors["vectors"].shape[1] + COUNT_FEATURE_COUNT)
        hidden_width, class_count = self.tensors["output.weight"].shape
        return int(1 + 3 * class_count + pooled_size + hidden_width)

    @staticmethod
    def encode_ids(ids: Iterable[str]) -> np.ndarray:
        """Return `ids` as a uint8 tensor of NUL-separated UTF-8. A NUL within an id is dropped.

        Ids are stored in a tensor because the size of the description is limited.
        """
        text = STORED_ID_SEPARATOR.join(link_id.replace(STORED_ID_SEPARATOR, "") for link_id in ids)
        return np.frombuffer(text.encode(), np.uint8)

    def decode_ids(self, space_index: int) -> list[str]:
        """Return the stored ids of a space whose `has_index_ids` is False."""
        text = self.tensors[f"ids.{space_index}"].tobytes().decode()
        return text.split(STORED_ID_SEPARATOR) if self.stored_spaces[space_index].id_count else []

    def get_vector_indices(self, space_index: int) -> np.ndarray:
        """Return each id's row in the tensor "vectors", or -1 if it has none, shape (id_count,)."""
        if (stored_indices := self.tensors.get(f"rows.{space_index}")) is not None:
            return stored_indices
        # Format 2 has the rows of each space in turn, and lists the unused ones.
        start = sum(space.id_count for space in self.spaces[:space_index])
        indices = np.arange(start, start + self.spaces[space_index].id_count, dtype=np.int32)
        indices[np.isin(indices, self.tensors["absent"])] = -1
        return indices

    def build_routes(self) -> dict[str, tuple[int, list[int]]]:
        """Map each link name to (space_index, indices of the channels that pool such a link).

        A link name is a space's name or an edge type. `NODE_SPACE` and the edge types may also
        carry `OUT_SUFFIX` or `IN_SUFFIX`.
        """
        index_by_name = {channel.name: i for i, channel in enumerate(self.channels)}
        routes = {
            space.name: (space_index, [index_by_name[space.name]])
            for space_index, space in enumerate(self.spaces)
        }
        if NODE_SPACE in routes:
            for edge_type in (NODE_SPACE, *self.edge_types):
                for suffix in ("", OUT_SUFFIX, IN_SUFFIX):
                    names = {NODE_SPACE, edge_type, NODE_SPACE + suffix, edge_type + suffix}
                    channel_indices = sorted(
                        index_by_name[name] for name in names if name in index_by_name
                    )
                    routes[edge_type + suffix] = (routes[NODE_SPACE][0], channel_indices)
        return routes

    def to_dict(self) -> dict[str, Any]:
        """Return every field but `tensors` under the model file's keys."""
        return {
            "spaces": [space.to_dict() for space in self.spaces],
            "channels": [channel.to_dict() for channel in self.channels],
            "kinds": self.edge_types,
            "kind_column": self.edge_type_column,
            "graph_nodes": self.graph_node_count,
            "aggregation": self.aggregation and self.aggregation.to_dict(),
            "gate_sets": self.gate_sets and self.gate_sets.to_dict(),
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any], tensors: dict[str, np.ndarray]) -> "LinkModel":
        """Invert `to_dict`."""
        optional_keys = ("aggregation", "gate_sets")
        check_keys(
            stored, "spaces", "channels", "kinds", "kind_column", "graph_nodes", *optional_keys
        )
        aggregation, gate_sets = map(stored.get, optional_keys)
        return cls(
            spaces=[IdSpace.from_dict(space) for space in stored["spaces"]],
            channels=[PoolingChannel.from_dict(channel) for channel in stored["channels"]],
            edge_types=stored["kinds"],
            edge_type_column=stored["kind_column"],
            graph_node_count=stored["graph_nodes"],
            tensors=tensors,
            aggregation=aggregation and Aggregation.from_dict(aggregation),
            gate_sets=gate_sets and GateSelector.from_dict(gate_sets),
        )
