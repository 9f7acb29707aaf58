"""Add a batch to the link vectors, the link network and the keys that `evaluate` reads."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..aggregation.updates import LinkUpdater
from ..encoders.labels import Labels
from ..engines import numpy_ops
from ..engines.linked import BatchLinkHead
from ..history.history import UpdateCounts
from ..links.resolver import ResolvedLinks
from ..modelfile.model import ModelFile
from . import row_keys


class EncodedRows(NamedTuple):
    """A batch of rows, in the form that the link update and the interval calibration read.

    Attributes:
        links: The rows' links, resolved since the last update. None for a model without links.
        ids: Each row's id, or None if the rows have no ids.
        features: The encoded rows. None if `ModelUpdater.needs_features` is false.
        link_columns: The cells of each link column. Only read for rows without ids.
        is_bounded: Whether `features` are known to be in the range that an engine accepts.
    """

    links: ResolvedLinks | None
    ids: Sequence[Any] | None
    features: Any
    link_columns: Sequence[Sequence[Any]] = ()
    is_bounded: bool = False


class PreparedLinks(NamedTuple):
    """The result of `LinkState.prepare_rows`.

    Attributes:
        apply_update: Stores the batch, and cannot fail.
        counts: How many rows it will add and skip.
        is_new: Whether each row adds a node.
        base_output: The engine's output "linking", or None if the update did not need it.
    """

    apply_update: Callable[[], None]
    counts: UpdateCounts
    is_new: np.ndarray
    base_output: np.ndarray | None


class LinkState:
    """Adds rows and labels to a model's links, on behalf of `ModelUpdater`.

    With `stores_keys`, it stores a key for each labeled row, by which `evaluate` recognizes it.

    Attributes:
        updater: Updates the ids and their vectors.
    """

    def __init__(
        self, model: ModelFile, link_head: BatchLinkHead, engine: Any, *, stores_keys: bool
    ) -> None:
        self._model = model
        self._link_head = link_head
        self._engine = engine
        self._activate = numpy_ops.ACTIVATIONS[model.head.activation]
        self._stores_keys = stores_keys
        self.updater = LinkUpdater(link_head.links, link_head.resolver, model.head)
        self._keys_by_tensor: dict[str, bytearray] = {}

    def prepare_rows(
        self, rows: EncodedRows, labels: Labels, labels_only: bool, times: np.ndarray | None
    ) -> PreparedLinks:
        """Validate new `rows` or, with `labels_only`, their labels. Nothing is changed yet.

        `times` are the rows' timestamps in a model with a history, and otherwise None.
        """
        updater = self.updater
        assert rows.links is not None
        is_labeled = labels.is_labeled
        labeled_count = int(np.count_nonzero(is_labeled))
        is_fully_labeled = labeled_count == len(is_labeled)
        class_count = len(self._model.classes)
        indicators = labels.values
        if indicators.ndim == 1:
            indicators = indicators[:, None] == np.arange(class_count)
        if not is_fully_labeled:
            indicators = indicators * is_labeled[:, None]
        label_arguments = (rows.links, indicators, is_labeled)
        retry_keys = rows.features
        if times is not None and rows.ids is None and len(times) > 1:
            # A retry has other history features than the first attempt.
            keys = row_keys.compute_feature_keys(self._model.preprocessor, rows.features)
            retry_keys = np.column_stack([keys, times.view(np.uint64)])
        base_output = None
        if labels_only:
            update = updater.prepare_labels(rows.ids, *label_arguments, retry_keys=retry_keys)
            counts = UpdateCounts(
                update.added_label_count, labeled_count - update.added_label_count
            )
        else:
            probabilities = indicators  # a label replaces its row's probabilities
            if self._model.head.kind == "regression" or (updater.learner and labeled_count):
                base_output = self._engine.run(rows.features, "linking")
                if not is_fully_labeled:
                    probabilities = self._activate(base_output[:, :class_count])
            elif not (is_fully_labeled and rows.is_bounded):  # the engine also validates features
                probabilities = self._engine.run(rows.features, "probabilities")
            update = updater.prepare_nodes(
                rows.ids, rows.features, probabilities, *label_arguments, base_output, retry_keys
            )
            counts = UpdateCounts(
                update.added_node_count, len(is_labeled) - update.added_node_count
            )
        key_bytes_by_tensor = {}
        if self._stores_keys and update.added_label_count:
            name, keys = self._compute_keys(rows)
            key_bytes_by_tensor[name] = (keys if is_fully_labeled else keys[is_labeled]).tobytes()

        def apply_update() -> None:
            if weights := updater.apply_update(update):
                self._set_link_weights(weights)
            for name, key_bytes in key_bytes_by_tensor.items():
                self._keys_by_tensor.setdefault(name, bytearray()).extend(key_bytes)

        return PreparedLinks(apply_update, counts, update.is_new, base_output)

    def compute_probabilities(self, base_output: Any, links: ResolvedLinks) -> np.ndarray:
        """Return the probabilities with `links`, in the current state. Overwrites `base_output`."""
        return self._activate(self._link_head.compute_logits(base_output, links))

    def store_state(self, model: ModelFile) -> ModelFile:
        """Return `model` with a copy of the current links and keys."""
        tensors = dict(model.extra_tensors)
        for name, key_bytes in self._keys_by_tensor.items():
            keys = np.frombuffer(bytes(key_bytes), np.uint64)
            keys = np.concatenate([tensors.get(name, keys[:0]), keys])
            # Rows with equal content are counted, whereas an id is one row.
            is_id_tensor = name == row_keys.UPDATED_IDS_TENSOR
            tensors[name] = np.unique(keys) if is_id_tensor else np.sort(keys)
        return replace(model, links=self.updater.to_link_model(), extra_tensors=tensors)

    def _set_link_weights(self, weights: dict[str, np.ndarray]) -> None:
        """Replace those tensors of the link network wherever predictions read them."""
        links = replace(self._link_head.links, tensors=self._link_head.links.tensors | weights)
        self._link_head.set_link_network(links)
        if self._engine.run_linked:  # other engines do not run the link network
            self._engine.set_link_network(links)

    def _compute_keys(self, rows: EncodedRows) -> tuple[str, np.ndarray]:
        """Return the keys by which `evaluate` recognizes `rows`, and the name of their tensor."""
        if rows.ids is not None and self._model.preprocessor:  # an array file has no ids
            return row_keys.UPDATED_IDS_TENSOR, row_keys.compute_id_keys(rows.ids)
        keys = row_keys.compute_content_keys(self._model, rows.features, rows.link_columns)
        return row_keys.UPDATED_ROWS_TENSOR, keys
