"""Find the edges that a row may use in training: those that are not dated after it."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from cmlp_dgl.support.sampling import subsample_evenly
from runtime import InputError

from . import edge_times, time_columns
from .edge_reading import EdgeColumnSpec, iter_edge_blocks
from .edge_table import EdgeTable
from .id_columns import find_id_indices
from .spec import Tables


def mark_visible_edges(
    table: EdgeTable, node_indices: np.ndarray, spec: Tables, node_times: time_columns.TimeColumn
) -> np.ndarray:
    """Return a mask without the edges that are dated after their row, or after both their rows.

    `node_indices` has shape (1 or 2, edge_count), with -1 for an external id.
    """
    assert table.time_index is not None
    name = table.column_names[table.time_index]
    times = time_columns.parse_time_column(
        table.name,
        name,
        table.columns[table.time_index],
        table.has_decimal_commas,
        spec.get_kind_override(name),
        node_times.value_format,
        advice=edge_times.INVALID_TIME_ADVICE,
    )
    times.check_complete(table.name, "edge_time")
    row_indices = _select_later_rows(node_indices, node_times)
    if not spec.edge_time and len(row_indices):
        edge_times.check_numeric_times(table.name, times, node_times, row_indices)
    is_future = edge_times.mark_future_edges(
        table.name, times, slice(None), node_times, row_indices
    ) & (row_indices >= 0)
    edge_times.log_future_edges(table.name, times, node_times, int(is_future.sum()), len(is_future))
    return np.asarray(~is_future)


def estimate_visible_fraction(
    spec: Tables,
    node_ids: pa.Array,
    id_column: str,
    node_times: time_columns.TimeColumn,
    entity_names: Collection[str],
) -> float | None:
    """Return the fraction of the dated edges that are not after their rows; None if none is dated.

    It is estimated from a sample of each edge table's first block. `entity_names` are the endpoint
    columns that hold no nodes. The result is 0 if a table has several time columns.
    """
    future_masks = []
    column_spec = EdgeColumnSpec.from_tables(spec, node_times)
    for _, source in spec.get_edge_tables():
        try:
            table = next(iter_edge_blocks(source, column_spec, node_ids, id_column))
        except InputError as error:
            if error.parameter != "edge_time":
                raise
            return 0.0
        if table.time_index is None:
            continue
        cells = table.columns[table.time_index]
        sample = subsample_evenly(np.arange(len(cells)), time_columns.MAX_PROBED_CELL_COUNT - 1)
        times = time_columns.probe_time_column("time", cells.take(sample))
        if times is None or times.end_days is None:
            continue
        node_indices = [
            np.where(name in entity_names, -1, find_id_indices(ids.take(sample), node_ids))
            for name, ids in zip(table.endpoint_names, table.endpoint_ids, strict=True)
        ]
        rows = _select_later_rows(np.stack(node_indices), node_times)
        is_future = edge_times.mark_future_edges(table.name, times, slice(None), node_times, rows)
        future_masks.append(is_future[rows >= 0])
    is_future = np.concatenate([np.zeros(0, bool), *future_masks])
    return 1 - float(is_future.mean()) if len(is_future) else None


def _select_later_rows(node_indices: np.ndarray, node_times: time_columns.TimeColumn) -> np.ndarray:
    """Return each edge's latest row, or -1. `node_indices` has shape (1 or 2, edge_count)."""
    later_endpoints = np.append(node_times.values, -np.inf)[node_indices].argmax(0)
    return np.asarray(node_indices[later_endpoints, np.arange(node_indices.shape[1])])
