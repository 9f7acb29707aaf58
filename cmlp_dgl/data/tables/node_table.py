"""Build a `Dataset` from a node table and its edge tables, in three steps: read, split, encode."""

from cmlp_dgl.config import Config
from cmlp_dgl.data import splits
from cmlp_dgl.data.dataset import Dataset
from cmlp_dgl.data.history.fitting import fit_history
from cmlp_dgl.data.history.inputs import gather_history_inputs
from cmlp_dgl.data.relations import EntitySet
from runtime import InputError
from runtime.encoders.preprocessor import Preprocessor, TimeSpec
from runtime.errors import Argument
from runtime.text import loading
from runtime.text.model import TextModel

from . import (
    edge_times,
    encoder_fitting,
    feature_encoding,
    text_embeddings,
    total_rows,
)
from .column_roles import DATA_FRAME_NAME, NodeTable, read_node_table
from .id_columns import to_output_ids
from .node_splitting import SplitGraph, split_nodes
from .spec import Tables


def read_dataset(spec: Tables, config: Config) -> Dataset:
    """Read the tables of `spec`, split the nodes, and encode the remaining columns as features.

    Raises:
        InputError: A table is unreadable or invalid, or a column's role is ambiguous.
    """
    table = read_node_table(spec, config)
    graph = split_nodes(table, spec, config)
    edge_times.check_requested_column(spec.edge_time, graph.structure.time_column_names)
    table = table.fit_labels(graph.split.get_nodes(splits.TRAIN))
    return _encode_dataset(table, graph, spec, _load_text_model(table, spec, config))


def _load_text_model(table: NodeTable, spec: Tables, config: Config) -> TextModel | None:
    """Return the model that embeds the columns `table.embedded_names`, if there are any."""
    source = spec.text_model or config.text_model
    if table.embedded_names:
        return loading.load_named_model(source)
    if source:
        raise InputError(
            Argument("text_model"), " requires ", Argument("embed_text"), parameter="text_model"
        )
    return None


def _encode_dataset(
    table: NodeTable, graph: SplitGraph, spec: Tables, text_model: TextModel | None
) -> Dataset:
    """Fit encoders on the rows that are not held out, and encode all rows.

    Raises:
        InputError: No column is usable, a cell cannot be parsed, or the last row has totals.
    """
    structure = graph.structure
    times = graph.times
    entity_sets = structure.entity_sets
    key_names = set(table.link_names)
    history_inputs = None
    if spec.has_history:
        single_id_names = [name for name in table.link_names if _has_single_ids(name, entity_sets)]
        history_inputs = gather_history_inputs(table, spec, graph.split, times, single_id_names)
        key_names |= history_inputs.rows.id_columns - {history_inputs.time_column}
        if spec.label_delay is not None:  # the history has these columns' labels, and stays current
            entity_sets = [e for e in entity_sets if e.name not in single_id_names]
    key_names -= table.kind_overrides.keys()  # a key whose kind the user set is an ordinary feature
    encoders = encoder_fitting.fit_encoders(
        table, graph, key_names, text_model, has_history=spec.has_history
    )
    history = fit_history(history_inputs, graph.split, encoders) if history_inputs else None
    time_spec = None
    if times and spec.get_edge_tables() and spec.edge_time != "none":
        is_exact = times.resolution is None
        time_spec = TimeSpec(times.name, times.value_format, is_exact, structure.time_column_names)
    id_column = table.id_names if len(table.id_names) > 1 else "".join(table.id_names)
    optional_columns = {encoder.name for encoder in encoders if encoder.name in key_names}
    optional_columns -= set(table.embedded_names)
    history_names = history.feature_names if history else []
    preprocessor = Preprocessor(
        encoders,
        id_column,
        table.label_name,
        time_spec,
        optional_columns,
        history_names,
        history.correction if history else None,
    )
    table_preprocessor = preprocessor
    if text_model and preprocessor.text_model:
        table_preprocessor = text_embeddings.precompute_embeddings(
            table.name, preprocessor, table.columns, text_model
        )
    features = feature_encoding.encode_features(
        table.name,
        table_preprocessor,
        table.columns,
        len(table.labels),
        history.features if history else None,
    )
    total_rows.check_last_features(table.name, table.labels, table.columns, encoders)
    return Dataset(
        name="tables" if table.name == DATA_FRAME_NAME else table.name,
        features=features,
        edges=structure.concatenate_edges(),
        labels=table.labels,
        classes=table.classes,
        split=graph.split,
        edge_weights=structure.concatenate_weights(),
        target=table.target,
        ids=table.node_ids,
        output_ids={name: to_output_ids(table.raw_columns[name]) for name in table.id_names},
        preprocessor=preprocessor,
        edge_types=structure.build_edge_types(),
        entities=entity_sets,
        dropped_edge_counts=structure.dropped_edge_counts,
        timestamps=times.values if times else None,
        history=history.stored if history else None,
    )


def _has_single_ids(name: str, entity_sets: list[EntitySet]) -> bool:
    """Return whether no cell of the link column `name` has several ids."""
    rows = next(entity_set for entity_set in entity_sets if entity_set.name == name).edges[0]
    return bool((rows[1:] != rows[:-1]).all())
