"""Fit the encoders of all columns of a node table, and report how each column is used."""

import logging
from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa

from cmlp_dgl.data.splits import TRAIN
from cmlp_dgl.support.sampling import subsample_evenly
from runtime import InputError
from runtime.encoders.base import Encoder, UnusedColumnError
from runtime.encoders.embedding import EmbeddingEncoder
from runtime.encoders.scalars import ScalarEncoder
from runtime.errors import Argument
from runtime.text.model import TextModel

from .clusters import ClusterFinder
from .column_fitting import LABEL_COPY_REASON, ColumnFitter
from .column_roles import NodeTable
from .node_splitting import SplitGraph

log = logging.getLogger(__name__)

_MAX_FIT_ROW_COUNT = 100_000  # rows on which an encoder is fitted
_MAX_LEAKAGE_ROW_COUNT = 5000  # training rows that are checked for target leakage
_MAX_ERROR_COUNT = 20  # unreadable columns that one error lists


def _log_column(name: str, description: str) -> None:
    log.info("  %-24s %s", name, description)


def _describe_encoders(encoders: list[Encoder]) -> str:
    """Summarize one column's encoders for the log."""
    summary = " and ".join(encoder.summary for encoder in encoders)
    description = f"{summary}, {sum(encoder.feature_count for encoder in encoders)} features"
    if isinstance(encoders[0], ScalarEncoder) and encoders[0].missing_values:
        description += f"; read as missing: {', '.join(map(repr, encoders[0].missing_values))}"
    return description


def _combine_errors(errors: list[InputError]) -> InputError:
    """Return one error with a line for each of `errors`, and the fields of the first."""
    segments: list[str | Argument] = []
    for error in errors[1:_MAX_ERROR_COUNT]:
        segments += ["\n", *error.segments]
    if len(errors) > _MAX_ERROR_COUNT:
        segments.append(f"\nand {len(errors) - _MAX_ERROR_COUNT:,} more columns")
    return InputError(errors[0], *segments)


def _create_fitter(
    table: NodeTable, graph: SplitGraph, columns: Mapping[str, pa.ChunkedArray]
) -> ColumnFitter:
    train_nodes = graph.split.get_nodes(TRAIN)
    training_rows = subsample_evenly(train_nodes, _MAX_FIT_ROW_COUNT)
    memberships = graph.structure.get_memberships()
    return ColumnFitter(
        table_name=table.name,
        has_decimal_commas=table.has_decimal_commas,
        labels=table.labels,
        label_numbers=table.target.get_numbers(),
        fit_rows=subsample_evenly(np.flatnonzero(~graph.split.new_node_mask), _MAX_FIT_ROW_COUNT),
        training_rows=training_rows,
        leakage_check_rows=subsample_evenly(train_nodes, _MAX_LEAKAGE_ROW_COUNT),
        cluster_finder=ClusterFinder(training_rows, len(table.labels), columns, memberships),
        time_column=graph.times.name if graph.times else None,
    )


def _create_embedding_encoders(
    table: NodeTable, fitter: ColumnFitter, text_model: TextModel, reason_by_column: dict[str, str]
) -> list[Encoder]:
    """Return an encoder for each embedded column, unless it is unused as a copy of the label."""
    encoders: list[Encoder] = []
    for name in table.embedded_names:
        fitter.check_embeddable(name, table.columns[name], table.kind_overrides.get(name, ""))
        if reason_by_column.get(name) != LABEL_COPY_REASON:
            encoder = EmbeddingEncoder(name, text_model.spec, text_model.embed_texts)
            _log_column(name, _describe_encoders([encoder]))
            encoders.append(encoder)
    return encoders


def fit_encoders(
    table: NodeTable,
    graph: SplitGraph,
    key_names: Collection[str],
    text_model: TextModel | None,
    *,
    has_history: bool,
) -> list[Encoder]:
    """Return fitted encoders for the usable columns of `table`, and log each column's role or kind.

    Args:
        table: The node table. Only the labels of training nodes are read.
        graph: Its split and links. Encoders are fitted on the nodes that are not held out.
        key_names: The columns that link or join rows. Only their frequent values become features.
        text_model: Embeds the columns `table.embedded_names`, unless one copies the label.
        has_history: Whether a history adds features, so that no column needs to be usable.

    Raises:
        InputError: No column is usable, or cells cannot be parsed. One error lists the columns.
    """
    log.info("Columns of %s:", table.name)
    for name, role in table.role_by_column.items():
        _log_column(name, role)
    columns = {name: column for name, column in table.columns.items() if name not in key_names}
    fitter = _create_fitter(table, graph, columns)
    encoders: list[Encoder] = []
    reason_by_column = {}
    errors = []
    for name, column in columns.items():
        try:
            column_encoders = fitter.fit_column(name, column, table.kind_overrides.get(name, ""))
        except UnusedColumnError as reason:
            _log_column(name, f"not used: {reason}")
            reason_by_column[name] = str(reason)
        except InputError as error:
            errors.append(InputError(error))  # a copy: a traceback would keep the cells in memory
        else:
            _log_column(name, _describe_encoders(column_encoders))
            encoders += column_encoders
    for name, column in table.columns.items():
        if name in key_names and (encoder := fitter.fit_link_column(name, column)):
            _log_column(name, f"also a category of its {len(encoder.terms)} frequent values")
            encoders.append(encoder)
    if text_model:
        encoders += _create_embedding_encoders(table, fitter, text_model, reason_by_column)
    if errors:
        raise _combine_errors(errors)
    if not encoders and not has_history:
        unused_reasons = [f"{name}: {reason}" for name, reason in reason_by_column.items()]
        raise InputError(
            f"{table.name} has no column to learn from "
            f"({'; '.join(unused_reasons) or 'only ids and labels'}). A model that predicts "
            "without the graph needs node features",
            parameter="nodes",
        )
    return encoders
