"""`ModelState`: the part of a served model that updates change."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..engines.linked import BatchLinkHead
from ..errors import ModelFileError
from ..modelfile.container import MALFORMED_CONTENT_ERRORS
from ..modelfile.model import ModelFile
from ..modelfile.regression_head import RegressionHead
from .locking import ReadWriteLock
from .row_reader import RowReader

if TYPE_CHECKING:
    from ..history.history import History
    from .calibration import IntervalCalibrator
    from .updater import ModelUpdater


def _load_history(model: ModelFile) -> "History | None":
    if model.history is None:
        return None
    from ..history.history import History
    from ..history.spec import HistorySpec

    try:
        history = History(HistorySpec.from_dict(model.history.description))
        history.load_tensors(model.history.tensors)
        names = model.preprocessor.history_feature_names if model.preprocessor else []
        if history.feature_count != len(names):
            raise ValueError(f"it has {history.feature_count} features, expected {len(names)}")
    except MALFORMED_CONTENT_ERRORS as error:
        raise ModelFileError(f"the model file's history is not valid: {error}") from error
    return history


def _load_calibrator(model: ModelFile) -> "IntervalCalibrator | None":
    if not isinstance(model.head, RegressionHead):
        return None
    from .calibration import IntervalCalibrator

    return IntervalCalibrator(model, model.head)


class ModelState:
    """A model's history, link vectors and intervals. Its updater is imported on first use.

    Args:
        model: The loaded file, which stays unchanged.
        link_head: Holds the ids, vectors and network of its links, if it has any.
        engine: Runs its network.

    Attributes:
        history: None if the model has none.
        calibrator: Holds the current head of a regression. None for a classifier.
        lock: A prediction holds it for reading.
        reader: Converts rows and links.
    """

    def __init__(self, model: ModelFile, link_head: BatchLinkHead | None, engine: Any) -> None:
        self._model = model
        self.link_head = link_head
        self._engine = engine
        self._updater: ModelUpdater | None = None
        self.history = _load_history(model)
        self.calibrator = _load_calibrator(model)
        self.lock = ReadWriteLock()
        self.reader = RowReader(model, link_head.resolver if link_head else None)

    def get_updater(self) -> "ModelUpdater":
        """Return the updater. Raises `InputError` if the model cannot be updated."""
        if self._updater is None:
            from .updater import ModelUpdater

            with self.lock.writer_mutex:
                self._updater = self._updater or ModelUpdater(
                    self._model,
                    self.history,
                    self.link_head,
                    self.calibrator,
                    self._engine,
                    self.lock,
                )
        return self._updater

    def compute_history_features(self, records: Any) -> np.ndarray | None:
        """Return the history features of `records`, or None if the model has no history."""
        if self.history is None:
            return None
        with self.lock:
            return self.history.compute_features(records)

    def to_model_file(self) -> ModelFile:
        """Return the model with a copy of the current state."""
        return self._updater.to_model_file() if self._updater else self._model
