"""List the data files of a Delta Lake table's latest version, by replaying its transaction log.

Listing the directory would also return the files of deleted and superseded rows, which remain
until they are vacuumed.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow.parquet as pq

from runtime import InputError

LOG_DIRECTORY = "_delta_log"
_COMMIT_NAME_PATTERN = re.compile(r"(\d{20})\.json")  # captures the version
# Captures the version and, for a checkpoint in several files, their count.
_CHECKPOINT_NAME_PATTERN = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10}))?\.parquet")
_CHECKPOINT_COLUMNS = [
    "add.path",
    "add.partitionValues",
    "add.deletionVector",
    "metaData",
    "sidecar",
]
_EXPORT_ADVICE = "Export its current rows to Parquet with Spark, DuckDB or the deltalake package"


def _find_checkpoint(log_files: list[Path]) -> tuple[int, list[Path]]:
    """Return the version and files of the latest complete checkpoint, or (-1, [])."""
    files_by_checkpoint: dict[tuple[int, int], list[Path]] = {}
    for file in log_files:
        if match := _CHECKPOINT_NAME_PATTERN.fullmatch(file.name):
            files_by_checkpoint.setdefault((int(match[1]), int(match[2] or 1)), []).append(file)
    complete_checkpoints = [
        (version, files)
        for (version, file_count), files in files_by_checkpoint.items()
        if len(files) == file_count
    ]
    return max(complete_checkpoints, default=(-1, []))


def _read_actions(directory: Path) -> Iterator[dict[str, Any]]:
    """Yield the actions of the latest checkpoint, then those of each later commit."""
    log_files = sorted((directory / LOG_DIRECTORY).iterdir())
    version, checkpoint_files = _find_checkpoint(log_files)
    for file in checkpoint_files:
        with pq.ParquetFile(file) as checkpoint:
            actions = checkpoint.read(_CHECKPOINT_COLUMNS)
        yield from actions.to_pylist()
    for file in log_files:
        if (match := _COMMIT_NAME_PATTERN.fullmatch(file.name)) and int(match[1]) > version:
            version += 1
            if int(match[1]) != version:
                raise InputError(
                    f"{directory}: the Delta log lacks version {version}. {_EXPORT_ADVICE}"
                )
            commit = [json.loads(line) for line in file.read_bytes().splitlines() if line.strip()]
            # Removals come first, since one commit may remove and add the same path.
            yield from sorted(commit, key=lambda action: "remove" not in action)


def _replay_log(directory: Path) -> dict[str, dict[str, Any]]:
    """Return the `add` action of each live file, by its path."""
    live_files: dict[str, dict[str, Any]] = {}
    unsupported_features = set()
    for action in _read_actions(directory):
        if remove_action := action.get("remove"):
            live_files.pop(unquote(remove_action["path"]), None)
        if add_action := action.get("add"):
            live_files[unquote(add_action["path"])] = add_action
        configuration = dict((action.get("metaData") or {}).get("configuration") or {})
        if configuration.get("delta.columnMapping.mode", "none") != "none":
            unsupported_features.add("column mapping")
        if action.get("sidecar"):
            unsupported_features.add("V2 checkpoints")
    if any(add_action.get("deletionVector") for add_action in live_files.values()):
        unsupported_features.add("deletion vectors")
    if any(re.match(r"\w+:/|/|(.*/)?\.\./", path) for path in live_files):
        unsupported_features.add("files outside its directory")
    if unsupported_features:
        feature_names = " and ".join(sorted(unsupported_features))
        raise InputError(
            f"{directory} is a Delta table with {feature_names}, which cmlp does not read. "
            f"{_EXPORT_ADVICE}"
        )
    return live_files


def list_files(directory: Path) -> dict[Path, dict[str, str | None]]:
    """Return the partition values of each live data file, by its path.

    Raises:
        InputError: The log is malformed, or uses a feature that changes how files are read.
    """
    try:
        return {
            directory / path: dict(add_action.get("partitionValues") or {})
            for path, add_action in _replay_log(directory).items()
        }
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{directory}: the Delta log is malformed ({error!r:.100})") from error
