"""Gather what a history is fitted to from a node table, its split and its related tables."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from cmlp_dgl.data.related.inference import infer_schema
from cmlp_dgl.data.related.schema import RelatedSchema, RelatedTable
from cmlp_dgl.data.splits import TEST, TRAIN, Split
from cmlp_dgl.data.tables import kind_inference
from cmlp_dgl.data.tables.column_roles import NodeTable
from cmlp_dgl.data.tables.spec import Tables
from cmlp_dgl.data.tables.time_columns import TimeColumn
from cmlp_dgl.data.target import TargetSpec
from runtime.encoders.labels import Labels
from runtime.history.spec import ROW_TABLE

from .attribute_leakage import exclude_leaking_attributes


@dataclass(frozen=True, kw_only=True)
class HistoryInputs:
    """What a history is fitted to.

    Attributes:
        rows: The node table without its label and split. Its `id_columns` name entities.
        id_names: The columns that together are its rows' id, if it has one.
        time_column: Its timestamp column, if it has one.
        has_dates: Whether that holds dates, as opposed to plain numbers.
        labels: The labels that later rows may see, as indices into `classes`.
        target: The spec of `labels.values`.
        classes: The classes that have a training row.
        label_delay: In the unit of parsed timestamps. None if no row sees a label.
        train_rows: The indices of the rows on which everything is fitted.
        schema: The related tables.
    """

    rows: RelatedTable
    id_names: list[str]
    time_column: str | None
    has_dates: bool
    labels: Labels
    target: TargetSpec
    classes: list[Any]
    label_delay: float | None
    train_rows: np.ndarray
    schema: RelatedSchema

    def get_tables(self) -> dict[str, RelatedTable]:
        """Return the related tables by name."""
        event_tables = {name: events.table for name, events in self.schema.event_tables.items()}
        return self.schema.attribute_tables | event_tables

    def get_all_tables(self) -> dict[str, RelatedTable]:
        """Return the related tables by name, and the node table as `ROW_TABLE`."""
        return self.get_tables() | {ROW_TABLE: self.rows}


def gather_history_inputs(
    table: NodeTable, spec: Tables, split: Split, times: TimeColumn | None, key_columns: list[str]
) -> HistoryInputs:
    """Infer the schema of `spec.tables`, and select the columns and labels that a history may read.

    Args:
        table: The node table.
        spec: The related tables and the label delay.
        split: The split of `table`.
        times: The rows' times, if they have any.
        key_columns: The link columns that have one id in each cell.

    Raises:
        InputError: `infer_schema` fails, or the label delay has the wrong unit.
    """
    time_name = times.name if times else None
    schema = RelatedSchema((), {}, {})
    if spec.get_related_tables():
        schema = infer_schema(table, time_name, spec)
    row_paths = [path for events in schema.event_tables.values() for path, _ in events.keys]
    join_columns = {path.joins[0][0] if path.joins else path.column for path in row_paths}
    join_columns.update(column for column, _ in schema.row_joins)
    columns = {
        name: column
        for name, column in table.raw_columns.items()
        if (name in table.columns or name in table.id_names or name in join_columns)
        and not pa.types.is_nested(column.type)
    }
    entity_columns = {
        name
        for name in columns
        if (name in table.id_names or kind_inference.is_id_name(name))
        and name not in table.kind_overrides
    }
    rows = RelatedTable(
        name=table.name,
        columns=columns,
        has_decimal_commas=table.has_decimal_commas,
        primary_key=table.id_names[0] if len(table.id_names) == 1 else None,
        joins=schema.row_joins,
        id_columns=frozenset({*key_columns, *join_columns, *entity_columns}),
        kind_overrides=table.kind_overrides,
    )
    train_rows = split.get_nodes(TRAIN)
    is_labeled = table.labels >= 0
    label_delay = None
    if times and spec.label_delay is not None:
        label_delay = times.to_history_units(times.convert_label_delay(spec.label_delay))
        # Under a split that is not in time order, a test label would reach training rows.
        is_labeled &= (split.assignments != TEST) | (times.values >= times.values[train_rows].max())
    class_indices = table.target.find_classes(table.labels, train_rows)
    model_indices = np.full(len(table.classes), len(class_indices))  # for an untrained class
    model_indices[class_indices] = np.arange(len(class_indices))
    target = table.target.select_classes(class_indices)
    labels = Labels(is_labeled, target.get_loss_targets(model_indices[table.labels]))
    if labels.values.ndim == 1:
        train_labels = np.full(len(is_labeled), -1)
        train_labels[train_rows] = labels.values[train_rows]
        exclude_leaking_attributes(schema, rows, train_labels, times)
    return HistoryInputs(
        rows=rows,
        id_names=table.id_names,
        time_column=time_name,
        has_dates=bool(times and times.has_dates),
        labels=labels,
        target=target,
        classes=[table.classes[index] for index in class_indices],
        label_delay=label_delay,
        train_rows=train_rows,
        schema=schema,
    )
