"""Select and lock a run directory: a new one, or a resumable one with the same request."""

import itertools
import logging
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from runtime import InputError, atomic
from runtime.errors import Argument

from . import checkpoint
from .directory import REQUEST_FILE, RUNS_DIRECTORY, RunDirectory
from .request import RunRequest

log = logging.getLogger(__name__)

# Fingerprint components that a later release may derive differently from the same input.
_DERIVED_COMPONENTS = {"split", "features", "columns"}


def _create_unique_directory(dataset_name: str) -> Path:
    """Create runs/NAME-DATE-TIME, with a numeric suffix if that exists."""
    stem = re.sub(r"[^\w-]+", "-", Path(dataset_name).stem)[:60] + time.strftime("-%Y%m%d-%H%M%S")
    for attempt in itertools.count(1):
        path = RUNS_DIRECTORY / (stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            if not RUNS_DIRECTORY.is_dir():
                raise
        else:
            break
    return path


def _find_run_to_resume(request: RunRequest) -> Path | None:
    """Return the latest run that matches `request`, else the latest unfinished run, else None.

    The caller rejects an unfinished run that does not match, with an error that lists why.
    """
    request_paths = sorted(
        RUNS_DIRECTORY.glob(f"*/{REQUEST_FILE}"), key=lambda path: -path.stat().st_mtime_ns
    )
    runs = [RunDirectory(path.parent) for path in request_paths]
    matching_runs = (run for run in runs if not request.list_differences(run.read_request()))
    unfinished_runs = (run for run in runs if not run.is_finished)
    return next((run.path for run in itertools.chain(matching_runs, unfinished_runs)), None)


def _is_migration_required(run_directory: RunDirectory, request: RunRequest) -> bool:
    """Return whether `run_directory` is an unfinished run of `request` in an earlier format."""
    stored_request = run_directory.read_request()
    if run_directory.is_finished or stored_request.format_version == request.format_version:
        return False
    if stored_request.dataset_name == request.dataset_name:
        fingerprint = {
            component: digest
            for component, digest in stored_request.fingerprint.items()
            if component not in _DERIVED_COMPONENTS
        }
        stored_request = replace(stored_request, fingerprint=fingerprint)
    return not request.list_differences(stored_request)


def _delete_outdated_checkpoints(run_directory: RunDirectory, request: RunRequest) -> None:
    """Delete the checkpoints of an earlier format that this release cannot continue from."""
    stored_request = run_directory.read_request()
    stored_version = stored_request.format_version
    is_default_recipe = request.settings["recipe"] == "default"
    if request.list_differences(stored_request) or (is_default_recipe and stored_version == 1):
        log.info(
            "%s has format %d, so its training starts again", run_directory.path, stored_version
        )
        checkpoint.delete_checkpoints(run_directory)
    elif is_default_recipe:  # format 2 derives the student's bins and settings differently
        checkpoint.delete_checkpoints(
            run_directory, [checkpoint.SELECTION_FILE, checkpoint.TRAINING_FILE]
        )


def _delete_partial_writes(directory: Path) -> None:
    """Delete what a killed run left in `directory`, which the caller must have locked.

    `atomic.create_scratch_directory` does not cover this: it keeps another host's scratch
    directory until a timeout, and ignores the ".NAME.RANDOM.part" files of format-2 runs.
    """
    for path in directory.glob(".*.part"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _create_run_directory(
    output_directory: Path | None, request: RunRequest, resume: bool
) -> RunDirectory:
    """Select the directory, and create it if missing. Raise InputError if it has other files."""
    path = (
        output_directory
        or (_find_run_to_resume(request) if resume else None)
        or _create_unique_directory(request.dataset_name)
    )
    run_directory = RunDirectory(path)
    if path.is_file():
        raise InputError(
            f"{path} is a file; expected a directory for the run", parameter="out", value=path
        )
    if not run_directory.is_started and any(path.glob("[!.]*")):
        raise InputError(
            f"{path} is not empty: choose a new directory for the run", parameter="out", value=path
        )
    is_user_directory = output_directory is not None and path.exists()
    path.mkdir(parents=True, exist_ok=True)
    if not is_user_directory:
        atomic.apply_access(path)
    return run_directory


def _record_request(run_directory: RunDirectory, request: RunRequest, resume: bool) -> None:
    """Write or migrate run.json. Raise InputError if its run may not be resumed."""
    path = run_directory.path
    if not run_directory.is_started:
        run_directory.write_request(request)
    elif not resume:
        raise InputError(
            f"{path} already contains a run: choose another ",
            Argument("out"),
            ", or add ",
            Argument("resume", True),
            parameter="out",
            value=path,
        )
    elif _is_migration_required(run_directory, request):
        _delete_outdated_checkpoints(run_directory, request)
        run_directory.write_request(request)
    elif differences := request.list_differences(run_directory.read_request()):
        raise InputError(
            f"cannot resume {path}: {'; '.join(differences)}. "
            "Use the original data and settings, or start a new run without ",
            Argument("resume", True),
            parameter="resume",
            value=True,
        )


@contextmanager
def lock_run_directory(
    output_directory: Path | None, request: RunRequest, resume: bool
) -> Iterator[RunDirectory]:
    """Yield the run directory for `request`, locked against other runs, with run.json written.

    Args:
        output_directory: The directory to use. By default, one under runs/.
        request: The data and settings of this run.
        resume: Continue an existing run. If there is none, a new run starts.

    Raises:
        InputError: The directory is locked, contains other files, or contains a run that may not
            be resumed because `resume` is False or its request differs.
    """
    run_directory = _create_run_directory(output_directory, request, resume)
    path = run_directory.path
    try:
        lock = FileLock(run_directory / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"another run is using {path}", parameter="out", value=path) from None
    with lock:
        _record_request(run_directory, request, resume)
        _delete_partial_writes(path)
        if output_directory is not None:
            run_directory.mark_started()
        yield run_directory
