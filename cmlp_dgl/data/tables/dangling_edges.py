"""Check dangling edges: those with an external id, which is an id outside the node table.

External ids are legitimate, such as cited papers without a row. They are an error where they
suggest that the two tables write or number their ids differently.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cmlp_dgl.data.relations import EntitySet
from runtime import InputError
from runtime.errors import Argument

from . import id_columns
from .edge_table import EdgeTable

# External ids are kept as entities only if this fraction of the nodes shares one.
_MIN_LINKED_NODE_FRACTION = 0.01


def _is_off_by_one(endpoint_ids: pa.Array, external_ids: pa.Array, node_ids: pa.Array) -> bool:
    """Return whether the edges number the nodes from 1 and the node table from 0, or vice versa."""
    node_count = len(node_ids)
    for first_node_id, external_id, unused_id in ((0, node_count, 0), (1, 0, node_count)):
        if external_ids.to_pylist() == [str(external_id)]:
            expected_ids = pa.array(first_node_id + np.arange(node_count)).cast(pa.string())
            is_consecutive = pc.all(pc.is_in(expected_ids, node_ids)).as_py()
            return is_consecutive and pc.index(endpoint_ids, str(unused_id)).as_py() < 0
    return False


def check_external_ids(
    table: EdgeTable,
    node_endpoints: list[int],
    node_indices: np.ndarray,
    node_ids: pa.Array,
    *,
    drop_dangling: bool,
) -> None:
    """Raise `InputError` if the external ids of `table` look like a mistake.

    Args:
        table: The edge table.
        node_endpoints: The endpoints that hold nodes: 0 for the source, 1 for the target.
        node_indices: Each such endpoint's index in `node_ids`, or -1 for an external id. Shape
            (len(node_endpoints), edge_count).
        node_ids: The node table's ids, as text.
        drop_dangling: If true, raise only if every edge is dangling.
    """
    is_dangling = (node_indices < 0).any(axis=0)
    if not is_dangling.any():
        return
    row = int(is_dangling.argmax())
    endpoint = node_endpoints[int(node_indices[:, row].argmin())]
    first_external_id = table.endpoint_ids[endpoint][row].as_py()
    summary = InputError(
        f"{table.name}: {is_dangling.sum():,} edges have ids that are not in the node table, first "
        f"{first_external_id[:60]!r} in data row {row + 1}",
        parameter="edges",
        value=first_external_id,
        row=row,
    )
    if is_dangling.all():
        raise InputError(
            summary,
            f", and no edge is left. The node ids look like {node_ids[0].as_py()[:60]!r}, and are "
            "compared as text, so 007 is not 7. If another column holds them, name it with ",
            Argument("id"),
            ". If this endpoint holds entities, such as users, set ",
            Argument("entity", table.endpoint_names[endpoint]),
        )
    if drop_dangling:
        return
    chunks = [chunk for index in node_endpoints for chunk in table.endpoint_ids[index].chunks]
    endpoint_ids = pc.unique(id_columns.normalize_integer_ids(pc.unique(pa.chunked_array(chunks))))
    external_ids = endpoint_ids.filter(id_columns.find_id_indices(endpoint_ids, node_ids) < 0)
    advice = ("If those nodes really are absent, set ", Argument("drop_dangling", True))
    if example := id_columns.find_id_format_mismatch(external_ids, node_ids):
        raise InputError(
            summary,
            f". Most are a node id in another format, such as {example[0]!r} and {example[1]!r}: "
            "use one format in both tables. ",
            *advice,
        )
    if len(external_ids) == 1 and _is_off_by_one(endpoint_ids, external_ids, node_ids):
        raise InputError(
            summary,
            ". One table seems to number the nodes from 0, and the other from 1: use one "
            "numbering in both tables. ",
            *advice,
        )


def has_shared_ids(external_entities: EntitySet, node_mask: np.ndarray) -> bool:
    """Return whether enough of the nodes in `node_mask` share an external id to keep those ids."""
    node_indices, entity_indices = external_entities.edges[:, node_mask[external_entities.edges[0]]]
    is_shared = np.bincount(entity_indices, minlength=1)[entity_indices] > 1
    linked_node_count = len(np.unique(node_indices[is_shared]))
    return bool(linked_node_count >= max(_MIN_LINKED_NODE_FRACTION * node_mask.sum(), 2))
