"""`ModelUpdater`: adds rows, labels and events to a model's state, atomically."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..encoders import values
from ..encoders.labels import Labels
from ..encoders.record_columns import extract_columns
from ..engines.linked import BatchLinkHead
from ..engines.records import map_record_blocks
from ..errors import InputError, RowError
from ..history.history import History, PreparedRows, UpdateCounts, check_table_name
from ..history.replay import replay_history
from ..modelfile.model import ModelFile, StoredHistory
from ..sparse import stack_rows
from .calibration import IntervalCalibrator
from .labels import LabelReader, convert_to_cells
from .link_state import EncodedRows, LinkState, PreparedLinks
from .locking import ReadWriteLock
from .row_reader import RowReader, make_no_links_error

_FIRST_UPDATABLE_FORMAT = 3


class ModelUpdater:
    """Validates each batch in full before it stores any of it under `lock`.

    Predictions go on while a batch is validated. See `ModelState` for the arguments.

    Raises:
        InputError: The model has neither a history nor links with sums.
    """

    def __init__(
        self,
        model: ModelFile,
        history: History | None,
        link_head: BatchLinkHead | None,
        calibrator: IntervalCalibrator | None,
        engine: Any,
        lock: ReadWriteLock,
    ) -> None:
        if model.stored_format < _FIRST_UPDATABLE_FORMAT:
            raise InputError(
                f"a model file of format {model.stored_format} cannot be updated, because it holds "
                "no sums: train again, with related tables or for `cmlp export --links`"
            )
        resolver = link_head.resolver if link_head else None
        if history is None and resolver is None:
            raise InputError(
                "this model file has neither links nor a history, so it has nothing to update: "
                "write it with `cmlp export --links`, or train with related tables"
            )
        self._model = model
        self._history = history
        self._calibrator = calibrator
        self._engine = engine
        self._lock = lock
        self._reader = RowReader(model, resolver)
        self._label_reader = LabelReader(model)
        self._link_state = None
        if link_head:
            # `evaluate` recognizes the rows of a dated history by their time.
            stores_keys = not (history and history.spec.time)
            self._link_state = LinkState(model, link_head, engine, stores_keys=stores_keys)
        preprocessor = model.preprocessor
        self._id_columns = preprocessor.id_columns if preprocessor else []
        # Vector columns are the only features that encoding does not clip.
        self._has_vector_columns = bool(
            preprocessor and preprocessor.dense_encoder_count > preprocessor.scalar_encoder_count
        )

    def needs_features(self, *, labels_only: bool, has_ids: bool) -> bool:
        """Return whether an update reads the rows' features: to predict them, or to hash them."""
        if not labels_only:
            return bool(self._link_state or self._calibrator)
        is_keyed_by_id = has_ids and self._model.preprocessor
        return bool(self._link_state and not is_keyed_by_id)

    def add_rows(
        self, rows: Any, links: Any, labels: Any, ids: Any, *, labels_only: bool
    ) -> UpdateCounts:
        """Add the arguments of `Predictor.add_nodes` or, with `labels_only`, of `add_labels`."""
        if links is not None and not self._link_state:
            raise make_no_links_error()
        features: Any = None
        records = self._require_records(rows) if self._history else self._reader.get_records(rows)
        if records is None:
            features = self._reader.to_feature_matrix(rows)
        if not (row_count := features.shape[0] if records is None else len(records)):
            return UpdateCounts(0)
        parsed_labels = self._read_labels(labels, records, row_count, is_required=labels_only)
        if not (self._link_state or self._calibrator):
            return self.add_batch(parsed_labels, records, labels_only=labels_only)

        link_columns: Sequence[Sequence[Any]] = ()
        if ids is not None:
            ids = convert_to_cells("ids", ids, row_count)
        elif records is not None and self._id_columns:
            ids = _read_ids(records, self._id_columns, is_required=bool(self._link_state))
        elif records is not None:
            link_columns = extract_columns(records, self._reader.link_columns)
        with self._lock.writer_mutex:
            has_ids = ids is not None
            if features is None and self.needs_features(labels_only=labels_only, has_ids=has_ids):
                features = self._encode_records(records, parsed_labels)
            resolved_links = None
            if self._link_state:
                resolved_links = self._reader.resolve_links(records, links, row_count)
            is_bounded = records is not None and not self._has_vector_columns
            encoded_rows = EncodedRows(resolved_links, ids, features, link_columns, is_bounded)
            counts = self.add_batch(parsed_labels, records, encoded_rows, labels_only=labels_only)
            if self._calibrator:
                self._calibrator.update_head()
        return counts

    def add_batch(
        self,
        labels: Labels,
        records: Any = None,
        encoded_rows: EncodedRows | None = None,
        *,
        labels_only: bool,
    ) -> UpdateCounts:
        """Add `records` to the history, and `encoded_rows`, the same rows, to the links.

        This only collects a regression's calibration examples. `add_rows` and `to_model_file` apply
        them, so that a file's later chunks do not outweigh its earlier ones.

        Returns:
            The counts of the links if the model has any, and else those of the history.

        Raises:
            InputError: A row is invalid. Nothing is then changed.
        """
        with self._lock.writer_mutex:
            steps = []
            history_update = link_update = times = None
            is_retry = False
            if self._history and records is not None:
                history_update = self._history.prepare_rows(
                    records, labels, labels_only=labels_only
                )
                steps.append(history_update.apply_update)
                counts = history_update.counts
                times = history_update.times
                is_retry = not counts.added
            # Without ids, only the history can tell that the batch was added before.
            if self._link_state and encoded_rows and not (is_retry and encoded_rows.ids is None):
                link_update = self._link_state.prepare_rows(
                    encoded_rows, labels, labels_only, times
                )
                steps.append(link_update.apply_update)
                counts = link_update.counts
            if self._calibrator and encoded_rows:
                steps.append(partial(self._calibrator.add_labels, encoded_rows.ids, labels))
                if counts.added and not labels_only:
                    steps.append(
                        self._prepare_calibration(encoded_rows, labels, history_update, link_update)
                    )
            self._lock.run_exclusively(lambda: [apply_update() for apply_update in steps])
        return counts

    def add_events(self, table: str, events: Any) -> UpdateCounts:
        """Add the arguments of `Predictor.add_events`."""
        check_table_name(table, self._history.spec.table_names if self._history else [])
        assert self._history is not None
        if not len(records := self._require_records(events)):
            return UpdateCounts(0)
        with self._lock.writer_mutex:
            return self._lock.run_exclusively(self._history.prepare_events(table, records))

    def to_model_file(self) -> ModelFile:
        """Return the model with a copy of the current state."""
        model = self._model
        with self._lock.writer_mutex, self._lock:
            if self._history and model.history:
                stored = StoredHistory(model.history.description, self._history.to_tensors())
                model = replace(model, history=stored)
            if self._link_state:
                model = self._link_state.store_state(model)
            if self._calibrator:
                model = self._calibrator.store_state(model)
        return model

    def _read_labels(
        self, labels: Any, records: Any, row_count: int, *, is_required: bool
    ) -> Labels:
        """Return the argument `labels` or, if that is None, the label column of `records`."""
        if labels is None and records is not None:
            return self._label_reader.read_column(records, is_required=is_required)
        if labels is None and is_required:
            raise InputError("rows of features need their labels in labels=", parameter="labels")
        return self._label_reader.read_argument(labels, row_count)

    def _require_records(self, rows: Any) -> Any:
        records = rows if isinstance(rows, list | tuple) else self._reader.get_records(rows)
        if records is None:
            raise InputError(
                f"expected a dict, a list of dicts or a data frame, got {type(rows).__name__}"
            )
        return records

    def _encode_records(self, records: Any, labels: Labels) -> Any:
        """Return the features of `records`. Each sees the earlier ones, as if added one by one."""
        model = self._model
        history_features = None
        if self._history and len(records) == 1:
            history_features = self._history.compute_features(records, warns_about_old_rows=False)
        elif self._history:
            history_features = replay_history(
                self._history, records, records, labels, {}, warns_about_old_rows=False
            )
        return stack_rows(
            map_record_blocks(
                model.preprocessor, model.widths[0], records, lambda x: x, history_features
            )
        )

    def _prepare_calibration(
        self,
        rows: EncodedRows,
        labels: Labels,
        history_update: PreparedRows | None,
        link_update: PreparedLinks | None,
    ) -> Callable[[], None]:
        """Predict `rows` before the update, and return a function that passes on the results."""
        assert self._calibrator is not None
        ids = rows.ids
        row_count = len(labels.is_labeled)
        if self._link_state and link_update and rows.links:
            ids = ids or self._link_state.updater.get_next_ids(row_count)
            is_new = link_update.is_new
            base_output = link_update.base_output
            probabilities = self._link_state.compute_probabilities(base_output, rows.links)
            band_keys = rows.links.compute_band_keys()
        else:
            is_new = np.ones(row_count, bool)
            probabilities = self._engine.run(rows.features, "probabilities")
            band_keys = np.zeros(row_count)
        if self._history and history_update:
            is_new = is_new & self._history.mark_current_rows(history_update.times)
            is_new[history_update.repeated_indices] = False
        return partial(
            self._calibrator.add_predictions, ids, is_new, probabilities, band_keys, labels
        )


def _read_ids(records: Any, names: list[str], *, is_required: bool) -> Sequence[Any]:
    """Return each row's id, joined from the columns `names` as in training. None if missing."""
    columns = extract_columns(records, names, () if is_required else names)
    if len(columns) == 1:
        return columns[0]
    ids = []
    for row_index, cells in enumerate(zip(*columns, strict=True)):
        texts = [values.normalize_id(values.to_text(cell)) for cell in cells]
        if "" in texts and is_required:
            raise RowError(row_index, f"the id in column {names[texts.index('')]!r} is empty")
        ids.append(None if "" in texts else values.ID_SEPARATOR.join(texts))
    return ids
