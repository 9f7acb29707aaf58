"""Find a run directory, and read and write its files. docs/model-file.md describes each file."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runtime import InputError, atomic
from runtime.atomic import PathLike
from runtime.errors import Argument

from .migrations import RUN_FORMAT, RunRecords
from .request import RunRequest

log = logging.getLogger(__name__)

RUNS_DIRECTORY = Path("runs")
REQUEST_FILE = "run.json"
CONFIG_FILE = "config.toml"
SPLIT_FILE = "split.parquet"
HISTORY_FILE = "history.json"
METRICS_FILE = "metrics.json"
WEIGHTS_FILE = "weights.safetensors"
SAMPLE_FILE = "sample.safetensors"
PREDICTIONS_FILE = "predictions.parquet"
LINKED_MODEL_FILE = "linked.safetensors"
EVALUATED_MODEL_FILE = "evaluated.safetensors"  # only if the refit replaced its weights
_RUN_FILES = (
    PREDICTIONS_FILE,
    LINKED_MODEL_FILE,
    EVALUATED_MODEL_FILE,
    REQUEST_FILE,
    CONFIG_FILE,
    SPLIT_FILE,
    HISTORY_FILE,
    METRICS_FILE,
    WEIGHTS_FILE,
    SAMPLE_FILE,
)
# These store the paths of the last runs that finished and started with an explicit `out`.
_LAST_FINISHED_POINTER = RUNS_DIRECTORY / ".latest"
_LAST_STARTED_POINTER = RUNS_DIRECTORY / ".started"


def read_json(path: Path) -> Any:
    """Return the parsed content of `path`. Raise InputError if it is unreadable or malformed."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def write_json(path: Path, content: Any) -> None:
    """Write `content` to `path` atomically, as indented JSON."""
    atomic.write_bytes(path, json.dumps(content, indent=1).encode())


def _find_run_files(file_name: str, pointer_path: Path) -> list[Path]:
    """Return `file_name` in each run under runs/, and in the run that `pointer_path` names."""
    paths = list(RUNS_DIRECTORY.glob(f"*/{file_name}"))
    with suppress(InputError):  # the pointer is absent, or private to another user
        paths += Path(read_json(pointer_path)).glob(file_name)
    return paths


def _get_modification_time(path: Path) -> int:
    return path.stat().st_mtime_ns


@dataclass(frozen=True)
class RunDirectory:
    """The directory of one training run. `run_directory / WEIGHTS_FILE` is a file's path."""

    path: Path

    def __truediv__(self, file_name: str) -> Path:
        return self.path / file_name

    @classmethod
    def open_finished(cls, path: PathLike) -> "RunDirectory":
        """Return the run at `path`. Raise InputError if it is missing, unreadable or unfinished."""
        run_directory = cls(Path(path).absolute())
        if not run_directory.is_started:
            raise InputError(
                f"{path} is not a run directory: it has no {REQUEST_FILE}. "
                "`cmlp train` creates one",
                value=path,
            )
        run_directory.read_request()  # validates the format
        if not run_directory.is_finished:
            raise InputError(
                f"{path} has not finished: repeat its training with ",
                Argument("resume", True),
                value=path,
            )
        return run_directory

    @classmethod
    def find_latest(cls) -> "RunDirectory":
        """Return the run that finished last, of those trained from the working directory.

        Logs a warning if a newer run is unfinished. Raises InputError if none has finished.
        """
        metrics_paths = _find_run_files(METRICS_FILE, _LAST_FINISHED_POINTER)
        request_paths = _find_run_files(REQUEST_FILE, _LAST_STARTED_POINTER)
        unfinished_paths = [
            path.parent for path in request_paths if not cls(path.parent).is_finished
        ]
        newest_unfinished = max(unfinished_paths, key=_get_modification_time, default=None)
        if not metrics_paths:
            if newest_unfinished:
                return cls.open_finished(newest_unfinished)  # raises, with the advice to resume
            raise InputError(
                f"no finished run in {RUNS_DIRECTORY}/: run `cmlp train`, or pass a run directory"
            )
        run_directory = cls.open_finished(max(metrics_paths, key=_get_modification_time).parent)
        start_time = _get_modification_time(run_directory / REQUEST_FILE)
        if newest_unfinished and _get_modification_time(newest_unfinished) > start_time:
            log.warning(
                "The newer run %s has not finished, so this uses %s. If that run was stopped, "
                "repeat its training with %s.",
                newest_unfinished,
                run_directory.path,
                Argument("resume", True),
            )
        return run_directory

    def mark_started(self) -> None:
        """Let `find_latest` warn while this run is unfinished, even if it is outside runs/."""
        if RUNS_DIRECTORY.is_dir():  # otherwise `find_latest` has no older run to return
            with suppress(OSError, InputError):  # runs/ may be read-only
                write_json(_LAST_STARTED_POINTER, str(self.path.absolute()))

    def mark_latest(self) -> None:
        """Let `find_latest` return this run, even if it is outside runs/."""
        with suppress(OSError, InputError):  # runs/ may belong to another user
            write_json(_LAST_FINISHED_POINTER, str(self.path))

    @property
    def is_started(self) -> bool:
        """Whether run.json exists."""
        return (self / REQUEST_FILE).is_file()

    @property
    def is_finished(self) -> bool:
        """Whether metrics.json exists."""
        return (self / METRICS_FILE).is_file()

    def _read_records(self) -> RunRecords:
        """Read run.json and metrics.json, and migrate them in memory without changing the files."""
        request = read_json(self / REQUEST_FILE)
        version: Any = request.get("format") if isinstance(request, dict) else None
        RUN_FORMAT.check_version(self.path, version)
        metrics = read_json(self / METRICS_FILE) if self.is_finished else None
        return RUN_FORMAT.upgrade_content(RunRecords(request, metrics), version)

    def read_request(self) -> RunRequest:
        """Return the content of run.json. Raise InputError if it is corrupt or too new."""
        try:
            return RunRequest.from_dict(self._read_records().request)
        except InputError:
            raise
        except (TypeError, ValueError) as error:
            raise InputError(f"{self / REQUEST_FILE} is corrupt: {error}") from error

    def write_request(self, request: RunRequest) -> None:
        """Write run.json, which marks the run as started."""
        write_json(self / REQUEST_FILE, request.to_dict())

    def read_metrics(self) -> dict[str, Any]:
        """Return metrics.json in the current format, or an empty dict for an unfinished run."""
        return dict(self._read_records().metrics or {})

    def read_history(self) -> list[dict[str, float]]:
        """Return history.json: one record for each validation."""
        return list(read_json(self / HISTORY_FILE))

    def list_protected_paths(self) -> list[Path]:
        """Return the paths that no output may overwrite: the run's files and its inputs."""
        run_paths = [self / file_name for file_name in _RUN_FILES]
        return [*run_paths, *map(Path, self.read_request().input_paths)]
