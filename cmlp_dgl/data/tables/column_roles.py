"""Read a node table, assign a role to each column, and encode the labels."""

import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cmlp_dgl.config import Config
from cmlp_dgl.data import multilabel
from cmlp_dgl.data.target import EncodedLabels, TargetSpec
from runtime import InputError
from runtime.errors import Argument
from runtime.modelfile.model import Label

from . import arrow_columns, column_fitting, id_columns, multipart, split_columns, total_rows
from .column_lookup import resolve_column_name, resolve_column_names, split_column_names
from .kind_inference import is_id_name
from .label_column import encode_label_column
from .numeric_label_column import encode_numeric_column
from .reading import TextOptions, make_missing_header_error, open_table
from .spec import Tables, split_qualified_name
from .table import TableStream

log = logging.getLogger(__name__)

DATA_FRAME_NAME = "the node table"  # in messages, for a source without a path


@dataclass(frozen=True, kw_only=True)
class NodeTable:
    """A node table in memory, with a role for each column.

    Attributes:
        name: The table's name in messages.
        has_decimal_commas: As in `TableStream`.
        columns: The columns other than the label, the split, row indices, and a single id column
            that is not embedded.
        raw_columns: Every column as it was read, including the id, the label and the split.
        kind_overrides: The user's kind for a column, by name.
        role_by_column: For the log: the role of each column that has one.
        id_names: The id columns, if there are any. Several keep their other roles.
        node_ids: Each row's id as text, if there are id columns.
        link_names: Those of `columns` that link the rows that share a value.
        embedded_names: Those of `columns` that get sentence embeddings.
        time_name: The one of `columns` that the user named as the time, if any.
        label_name: The label column.
        labels: Indices into `classes`, shape (row_count,). -1 marks an unlabeled row.
        classes: The class values.
        target: The kind of target, and for multi-label data each row's classes.
        split_assignments: Each row's split id, if the table has a predefined split.
    """

    name: str
    has_decimal_commas: bool
    columns: dict[str, pa.ChunkedArray]
    raw_columns: dict[str, pa.ChunkedArray]
    kind_overrides: dict[str, str]
    role_by_column: dict[str, str]
    id_names: list[str]
    node_ids: pa.Array | None
    link_names: list[str]
    embedded_names: list[str]
    time_name: str | None
    label_name: str
    labels: np.ndarray
    classes: list[Label]
    target: TargetSpec
    split_assignments: np.ndarray | None

    def fit_labels(self, train_rows: np.ndarray) -> "NodeTable":
        """Return the table after `TargetSpec.fit_to_training`."""
        encoded_labels = EncodedLabels(self.labels, self.classes, self.target)
        labels, classes, target = encoded_labels.fit_to_training(train_rows, self.name)
        return replace(self, labels=labels, classes=classes, target=target)


def _open_node_table(spec: Tables) -> TableStream:
    """Concatenate the parts of `spec.nodes`. A part without the label column is unlabeled."""
    text_options = TextOptions(encoding=spec.encoding, separator=spec.separator)
    tables = [
        open_table(source, DATA_FRAME_NAME, text_options=text_options, header_names=[spec.label])
        for source in spec.get_node_tables()
    ]
    if len(tables) == 1:
        return tables[0]
    multipart.check_headers(tables, optional_names=[spec.label])
    table_name = " + ".join(dict.fromkeys(table.name for table in tables))
    return multipart.concatenate_tables(table_name, tables, {}, None)


def _resolve_label_column(
    table: TableStream, requested_name: str, columns: dict[str, pa.ChunkedArray]
) -> str:
    """Return the label column's name, after checking that the table has one header, and rows.

    In a file without a header, `requested_name` can match a class in the first data row.
    """
    header = table.column_names
    numeric_names = [name for name in header if table.separator and re.fullmatch(r"-?[\d.]+", name)]
    try:
        label_name = resolve_column_name(table.name, requested_name, header, parameter="label")
    except InputError as error:
        if numeric_names:
            raise InputError(error, ". ", make_missing_header_error("It", len(header))) from None
        raise
    if not len(columns[label_name]):
        raise InputError(f"{table.name} has no rows", parameter="nodes")
    if table.separator and (row := pc.index(columns[label_name], label_name).as_py()) >= 0:
        if all(column[row].as_py().strip() in (name, "") for name, column in columns.items()):
            raise InputError(
                f"{table.name}, data row {row + 1} repeats the header: delete it", row=row
            )
        if set(numeric_names) - {label_name}:
            raise make_missing_header_error(table.name, len(header))
    return label_name


def _resolve_kind_overrides(table: TableStream, spec: Tables) -> dict[str, str]:
    """Validate the kinds in `spec.columns`, and return the node table's, by its column names."""
    valid_kinds = column_fitting.list_kind_overrides()
    for name, kind in spec.columns.items():
        if kind not in valid_kinds:
            raise InputError(
                f"column {name!r}: the kind {kind!r} is not one of {', '.join(valid_kinds)}",
                parameter="columns",
                value=kind,
            )
    return {
        resolve_column_name(table.name, name, table.column_names, parameter="columns"): kind
        for name, kind in spec.columns.items()
        if name in table.column_names or not split_qualified_name(name, spec.get_related_tables())
    }


def _drop_copied_nodes(
    table_name: str, columns: dict[str, pa.ChunkedArray], id_name: str
) -> dict[str, pa.ChunkedArray]:
    """Return `columns` without later copies of rows, if only those repeat an id of `id_name`."""
    ids = arrow_columns.combine_chunks(arrow_columns.to_text(columns[id_name]))
    columns, copy_count = id_columns.drop_copied_rows(columns, ids)
    if copy_count:
        log.warning(
            f"%s: skipped {copy_count:,} rows that repeat an earlier row and its %r",
            table_name,
            id_name,
        )
    return columns


def _resolve_id_columns(
    table: TableStream,
    spec: Tables,
    candidate_columns: dict[str, pa.ChunkedArray],
    row_index_names: list[str],
) -> list[str]:
    """Return the id columns that `spec` names, or else a detected one. Edges require just one."""
    has_edges = bool(spec.get_edge_tables())
    if requested_names := split_column_names(spec.id, table.column_names):
        if has_edges and len(requested_names) > 1:
            raise InputError(
                Argument("id", ",".join(requested_names)),
                " names several columns, but an edge table refers to a row by one. Add one id "
                "column to both tables, or link the rows with ",
                Argument("link_by"),
                parameter="id",
                value=spec.id,
            )
        return resolve_column_names(table.name, requested_names, table.column_names, parameter="id")
    id_name = id_columns.detect_id_column(candidate_columns, row_index_names, is_required=has_edges)
    if id_name is None and has_edges:
        raise InputError(
            f"{table.name} needs a column of ids, for the edges to refer to", parameter="id"
        )
    return [id_name] if id_name else []


def _check_single_role(
    table_name: str,
    role: str,
    role_names: Collection[str],
    names_by_parameter: Mapping[str, Collection[str]],
) -> None:
    """Raise `InputError` if a parameter names one of `role_names`, the columns that have `role`."""
    for parameter, names in names_by_parameter.items():
        if name := next((name for name in names if name in role_names), None):
            raise InputError(
                f"{table_name}: {name!r} is the {role} column, so it cannot also be named by ",
                Argument(parameter),
                parameter=parameter,
                value=name,
            )


def _resolve_feature_roles(
    table: TableStream, spec: Tables, config: Config
) -> dict[str, list[str]]:
    """Return the distinct columns that "link_by", "time" and "embed_text" each name."""
    requested_names_by_parameter = {
        "link_by": spec.link_columns,
        "time": [spec.time] if spec.time and spec.time != "none" else [],
        "embed_text": split_column_names(spec.embed_text or config.embed_text, table.column_names),
    }
    return {
        parameter: list(
            dict.fromkeys(
                resolve_column_name(table.name, name, table.column_names, parameter=parameter)
                for name in requested_names
            )
        )
        for parameter, requested_names in requested_names_by_parameter.items()
    }


def _encode_labels(
    table: TableStream,
    label_name: str,
    label_cells: pa.ChunkedArray,
    kind_override: str,
    split_assignments: np.ndarray | None,
    config: Config,
) -> EncodedLabels:
    location = f"{table.name}, column {label_name!r}"
    arrow_columns.check_cell_lengths(location, label_cells)
    if kind_override:
        config = config.apply_defaults({"label_case": "keep"})
    if config.is_regression:
        return encode_numeric_column(table, label_name, label_cells, kind_override, config)
    if config.multi_label:
        texts, value_indices = arrow_columns.factorize_text(label_cells)
        return multilabel.encode_label_cells(location, texts, value_indices, config)
    labels, classes = encode_label_column(
        location, label_name, label_cells, split_assignments, config, is_typed=not table.separator
    )
    return EncodedLabels(labels, classes)


def read_node_table(spec: Tables, config: Config) -> NodeTable:
    """Read `spec.nodes`, with the label settings of `config`.

    Raises:
        InputError: The table is unreadable or invalid, or a column's role is ambiguous.
    """
    table = _open_node_table(spec)
    raw_columns = table.read_named_columns()
    label_name = _resolve_label_column(table, spec.label, raw_columns)
    names_by_parameter = _resolve_feature_roles(table, spec, config)
    link_names = names_by_parameter["link_by"]
    time_name = next(iter(names_by_parameter["time"]), None)
    embedded_names = names_by_parameter["embed_text"]
    kind_overrides = _resolve_kind_overrides(table, spec)
    first_name = table.column_names[0]
    if is_id_name(first_name) and first_name not in (*link_names, time_name, label_name):
        raw_columns = _drop_copied_nodes(table.name, raw_columns, first_name)
    unassigned_columns = {
        name: column
        for name, column in raw_columns.items()
        if name not in (*link_names, time_name, label_name)
    }
    row_index_names = [
        name
        for name, column in unassigned_columns.items()
        if name not in kind_overrides and id_columns.is_row_index(name, column)
    ]
    id_names = _resolve_id_columns(table, spec, unassigned_columns, row_index_names)
    _check_single_role(table.name, "label", [label_name], names_by_parameter | {"id": id_names})
    node_ids = None
    if id_names:
        id_cells = {name: raw_columns[name] for name in id_names}
        node_ids = id_columns.parse_node_ids(table.name, id_cells)

    # Columns are removed as they get a role. Those that remain become features.
    columns = dict(raw_columns)
    label_cells = columns.pop(label_name)
    role_by_column = {", ".join(id_names) or "(row)": "the id", label_name: "the label"}
    for name in unassigned_columns:
        if ([name] == id_names or name in row_index_names) and name not in embedded_names:
            del columns[name]
            role_by_column.setdefault(name, "not used: a row index")
    names_before_split = list(columns)
    split_assignments = split_columns.extract_split(
        table.name, columns, spec.split, {*kind_overrides, *link_names}, config
    )
    split_names = [name for name in names_before_split if name not in columns]
    _check_single_role(table.name, "split", split_names, names_by_parameter)
    for name in split_names:
        role_by_column.setdefault(name, "the split")

    kind_override = kind_overrides.get(label_name, "")
    labels, classes, target = _encode_labels(
        table, label_name, label_cells, kind_override, split_assignments, config
    )
    total_rows.check_last_id(table.name, labels, node_ids)
    for name in link_names:
        role_by_column[name] = "links the rows that share a value"
        id_columns.check_id_precision(table.name, name, columns[name])
    return NodeTable(
        name=table.name,
        has_decimal_commas=table.has_decimal_commas,
        columns=columns,
        raw_columns=raw_columns,
        kind_overrides=kind_overrides,
        role_by_column=role_by_column,
        id_names=id_names,
        node_ids=node_ids,
        link_names=link_names,
        embedded_names=embedded_names,
        time_name=time_name,
        label_name=label_name,
        labels=labels,
        classes=classes,
        target=target,
        split_assignments=split_assignments,
    )
