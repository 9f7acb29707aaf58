"""`ModelReloader`: replaces the served model when its file changes."""

import logging
import math
import threading
import time
import traceback
import weakref
from pathlib import Path
from typing import Any

from ..errors import CmlpError
from .metrics import ModelMetrics
from .model import load_model, read_signature

logger = logging.getLogger(__package__)

POLL_SECONDS = 0.5
RETRY_SECONDS = 30  # after a failure, whose cause may be transient, such as too many open files


class ModelReloader:
    """Polls a model file on a thread, which ends when this object is garbage-collected.

    Polling also detects a changed symbolic link, and a write on a network file system.

    Attributes:
        model: The newest valid version. A request reads it once, and so sees a single version.
        error: Why the current file could not be loaded, or None if it is `model`.
    """

    def __init__(self, path: Path, backend: Any, text_model: Any, metrics: ModelMetrics) -> None:
        self._path = path
        self._backend = backend
        self._text_model = text_model
        self._metrics = metrics
        self.model = load_model(path, backend, text_model)
        self.error: str | None = None
        self._signature = self.model.signature
        self._retry_time = math.inf
        self._thread = threading.Thread()
        metrics.set_stale(False)
        self.ensure_polling()

    def ensure_polling(self) -> None:
        """Start the thread unless it runs. A forked process does not inherit it."""
        if not self._thread.is_alive():
            self._thread = threading.Thread(
                target=_poll_file, args=[weakref.ref(self)], name="cmlp-reload", daemon=True
            )
            self._thread.start()

    def reload_if_changed(self) -> None:
        """Load the file if it changed since the last attempt. On failure, keep `model`."""
        signature = read_signature(self._path)
        if signature == self._signature and time.monotonic() < self._retry_time:
            return
        self._signature = signature
        try:
            self.model = load_model(self._path, self._backend, self._text_model)
        except Exception as error:
            is_expected = isinstance(error, CmlpError | OSError)
            message = str(error) if is_expected else type(error).__name__
            logger.error("Keeping the old model: %s", message if is_expected else format_bug(error))
            self._metrics.count_reload(has_failed=True)
            self._retry_time = time.monotonic() + RETRY_SECONDS
            self.error = message
        else:
            logger.info("Reloaded %s, with SHA-256 %s", self._path, self.model.sha256)
            self._metrics.count_reload(has_failed=False)
            self._retry_time = math.inf
            self.error = None


def _poll_file(reference: "weakref.ref[ModelReloader]") -> None:
    while reloader := reference():
        reloader.reload_if_changed()
        del reloader
        time.sleep(POLL_SECONDS)


def format_bug(error: Exception) -> str:
    """Return the type and traceback of `error`, without its message, which may quote a cell."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"unexpected {type(error).__name__} at\n{frames.rstrip()}"
