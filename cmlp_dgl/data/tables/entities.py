"""Build entity sets from a node table's column or an edge table's endpoint, and detect the latter.

An entity, such as a user or a device, is not a node. It links the nodes that share it.
"""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cmlp_dgl.data.relations import EntitySet
from runtime import InputError
from runtime.errors import Argument
from runtime.links.id_cells import is_id_list, split_id_list

from . import arrow_columns
from .arrow_columns import ArrowColumn
from .id_columns import find_id_indices, mark_missing_ids, normalize_integer_ids
from .spec import get_base_name, join_choices

# An endpoint holds no nodes if less than this fraction of its distinct values are node ids.
_MIN_NODE_ID_FRACTION = 0.05
_ID_WORDS = frozenset({"id", "ids", "key", "idx", "index", "no", "nr", "number", "uuid"})
# Words that name a node by its role in an edge, and so do not indicate an entity type.
_ROLE_WORDS = frozenset(
    """
    a b u v i j node vertex source src from start target dst dest destination to end left right
    first second other parent child head tail friend follower followed followee following cited
    citing neighbor neighbour sender receiver recipient similar related linked ref reference
    """.split()
)


def build_entities(
    name: str, node_indices: np.ndarray, entity_ids: ArrowColumn, *, is_node_column: bool
) -> EntitySet:
    """Return the entity set in which node `node_indices[i]` has the entity `entity_ids[i]`.

    Missing ids and duplicate pairs are dropped.

    Args:
        name: The name of the entity set.
        node_indices: Shape (pair_count,).
        entity_ids: Text, of length pair_count.
        is_node_column: Whether the ids come from a column of the node table.
    """
    entity_ids = arrow_columns.combine_chunks(entity_ids)
    is_present = pc.invert(mark_missing_ids(entity_ids))
    encoded_ids = normalize_integer_ids(entity_ids.filter(is_present)).dictionary_encode()
    entity_count = len(encoded_ids.dictionary)
    node_indices = node_indices[is_present.to_numpy(zero_copy_only=False)].astype(np.int64)
    pair_keys = np.unique(node_indices * entity_count + encoded_ids.indices.to_numpy())
    return EntitySet(
        name=name,
        edges=np.stack(np.divmod(pair_keys, max(entity_count, 1))),
        entity_count=entity_count,
        ids=encoded_ids.dictionary,
        is_node_column=is_node_column,
    )


def flatten_id_column(column: ArrowColumn) -> tuple[np.ndarray, ArrowColumn]:
    """Return (row indices, ids as text) for a `column` with one id or a list of ids in a cell."""
    column = arrow_columns.combine_chunks(column)
    if not hasattr(column.type, "value_field") or pa.types.is_map(column.type):
        return np.arange(len(column)), arrow_columns.to_text(column)
    return pc.list_parent_indices(column).to_numpy(), arrow_columns.to_text(pc.list_flatten(column))


def build_column_entities(name: str, column: ArrowColumn) -> EntitySet:
    """Return the entity set of a `link_by` column, whose cells are ids, lists or lists as text."""
    row_indices, entity_ids = flatten_id_column(column)
    if pc.any(pc.starts_with(entity_ids, "[")).as_py():
        id_lists = [
            split_id_list(cell) if is_id_list(cell) else [cell] for cell in entity_ids.to_pylist()
        ]
        list_indices, entity_ids = flatten_id_column(pa.array(id_lists, pa.list_(pa.string())))
        row_indices = row_indices[list_indices]
    return build_entities(name, row_indices, entity_ids, is_node_column=True)


def split_name_words(name: str) -> list[str]:
    """Split a snake_case or camelCase `name` into lowercase words, dropping digits."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall(r"[^\W\d_]+", spaced_name)


def _extract_type_name(column_name: str) -> str | None:
    """Return "user" for userId, userid or user_id; None for source, friend_id or id_2."""
    words = [
        word.removesuffix("id") if len(word) > 5 else word for word in split_name_words(column_name)
    ]
    if _ROLE_WORDS.intersection(words):
        return None
    return "".join(word.removesuffix("s") for word in words if word not in _ID_WORDS) or None


def _is_generic_id_name(column_name: str) -> bool:
    return set(split_name_words(column_name)) <= _ID_WORDS | {"node", "vertex"}


def detect_entity_endpoint(
    table_name: str,
    endpoint_names: list[str],
    endpoint_ids: list[ArrowColumn],
    node_ids: pa.Array,
    node_type_hints: list[str],
) -> int | None:
    """Return the endpoint that holds entities, 0 for the source or 1 for the target, or None.

    Args:
        table_name: The edge table's name in messages.
        endpoint_names: The names of the source and target columns.
        endpoint_ids: Those columns, as text.
        node_ids: The node table's ids, as text.
        node_type_hints: Names that may contain the node type: the id column's and the node table's.

    Raises:
        InputError: The column names suggest two types, but both columns contain integer node ids.
    """
    type_names = list(map(_extract_type_name, endpoint_names))
    if type_names[0] == type_names[1] or not any(type_names):
        return None
    node_id_fractions = [
        np.mean(find_id_indices(pc.unique(ids), node_ids) >= 0) if len(ids) else 0
        for ids in endpoint_ids
    ]
    for endpoint in (0, 1):
        if type_names[endpoint] and (
            node_id_fractions[endpoint] < _MIN_NODE_ID_FRACTION < node_id_fractions[1 - endpoint]
        ):
            return endpoint

    node_types = {_extract_type_name(get_base_name(hint)) for hint in node_type_hints}
    non_node_columns = [
        column_name
        for column_name, type_name in zip(endpoint_names, type_names, strict=True)
        if type_name and not any(node_type and node_type in type_name for node_type in node_types)
    ]
    # A text id such as "u17" that matches a node id is that node. Integers can match by chance.
    has_integer_ids = all(
        pc.all(pc.utf8_is_decimal(normalize_integer_ids(ids))).as_py() for ids in endpoint_ids
    )
    has_id_names = all(
        words[-1].endswith("id") for words in map(split_name_words, endpoint_names) if words
    )
    # Paired with a role such as `friend_id`, `user_id` is a node. Paired with `id`, it may not be.
    has_no_role_name = all(
        type_name or _is_generic_id_name(column_name)
        for column_name, type_name in zip(endpoint_names, type_names, strict=True)
    )
    may_hold_entities = len(non_node_columns) == 1 or (non_node_columns and has_id_names)
    if has_integer_ids and has_no_role_name and may_hold_entities:
        raise InputError(
            f"{table_name}: {endpoint_names[0]!r} and {endpoint_names[1]!r} seem to be ids of "
            "different types, but their values overlap. If one holds entities that are not in the "
            "node table, set ",
            *join_choices([Argument("entity", name) for name in non_node_columns]),
            ". If both hold nodes, set ",
            Argument("entity", "none"),
            parameter="entity",
        )
    return None
