"""Load the predictions of the user's own teacher model, as logits for each node of a dataset."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from runtime import InputError
from runtime.encoders.headers import normalize_header

from .dataset import Dataset
from .readers import arrays
from .tables import arrow_columns, id_columns
from .tables.column_lookup import resolve_column_names
from .tables.reading import open_table


def load_external_logits(source: Any, dataset: Dataset) -> np.ndarray:
    """Return float32 logits of shape (node_count, class_count).

    Args:
        source: An array, a tensor, an .npy or .npz file, or a table. Its values are probabilities
            if all lie in [0, 1], and logits otherwise. A regression takes its predictions.
        dataset: Gives the order of the nodes and classes.

    Raises:
        InputError: `source` is not numeric, has the wrong shape, or contains NaN or +inf.
    """
    is_file = isinstance(source, str | os.PathLike)
    name = str(source) if is_file else "the teacher"
    if is_file and Path(source).suffix.lower() in (".npy", ".npz"):
        with arrays.open_arrays(Path(source)) as archive:
            source = np.array(arrays.get_features(Path(source), archive))
    elif is_file or hasattr(source, "columns"):
        source = _read_prediction_table(source, dataset)
    elif hasattr(source, "detach"):
        source = source.detach().cpu().float().numpy()
    try:
        predictions = np.asarray(source, np.float32)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{name} is not a numeric matrix; expected a probability or logit for each node and "
            "class",
            parameter="teacher",
        ) from error
    column_labels = dataset.target.list_teacher_columns(dataset.classes)
    expected_shape = (len(dataset.labels), len(column_labels))
    if predictions.ndim == 1:
        predictions = predictions[:, None]
    if predictions.shape != expected_shape:
        raise InputError(
            f"{name} has shape {predictions.shape}; expected {expected_shape}: a row for each "
            "node, and a column for each of "
            f"{', '.join(map(repr, column_labels[:12]))}",
            parameter="teacher",
        )
    if (is_invalid := np.isnan(predictions) | (predictions == np.inf)).any():
        node_index = int(is_invalid.any(1).argmax())
        raise InputError(
            f"{name}: the row of node {node_index} contains NaN or infinity",
            parameter="teacher",
            row=node_index,
        )
    return dataset.target.convert_teacher_predictions(predictions)


def _read_prediction_table(source: Any, dataset: Dataset) -> np.ndarray:
    """Return the columns named CLASS or p_CLASS, with rows matched by id if `dataset` has ids.

    `cmlp predict --probabilities` writes the p_CLASS form.
    """
    table = open_table(source, "the teacher")
    columns = table.read_named_columns()
    name_by_key = {normalize_header(name): name for name in columns}
    column_labels = dataset.target.list_teacher_columns(dataset.classes)
    prefix = "p_" if normalize_header(f"p_{column_labels[0]}") in name_by_key else ""
    class_columns = resolve_column_names(
        table.name, [f"{prefix}{label}" for label in column_labels], columns
    )
    try:
        predictions = np.stack(
            [columns[name].cast("float32").to_numpy() for name in class_columns], 1
        )
    except ValueError as error:
        raise InputError(f"{table.name}: {error}", parameter="teacher") from None
    if dataset.ids is None or dataset.preprocessor is None:
        return predictions
    id_keys = list(map(normalize_header, dataset.preprocessor.id_columns))
    if len(id_keys) == 1 and id_keys[0] not in name_by_key:
        id_keys = ["id"]
    id_names = resolve_column_names(table.name, id_keys, columns)
    table_ids = id_columns.parse_node_ids(table.name, {name: columns[name] for name in id_names})
    row_indices = id_columns.find_id_indices(dataset.ids, table_ids)
    if (row_indices < 0).any():
        missing_id = arrow_columns.to_text(dataset.ids)[int(row_indices.argmin())].as_py()
        raise InputError(
            f"{table.name} has no row for {np.sum(row_indices < 0):,} nodes, first {missing_id!r}",
            parameter="teacher",
            value=missing_id,
        )
    return np.asarray(predictions[row_indices])
