"""Predicates on input paths, which raise `InputError` for an inaccessible path.

The `pathlib` equivalents return False, so a permission error would look like a missing file.
"""

import stat
from pathlib import Path

from runtime import InputError


def _get_mode(path: Path) -> int:
    """Return `st_mode`, or 0 if nothing exists at `path`. Other failures raise `InputError`."""
    try:
        return path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}", value=path) from error


def exists(path: Path) -> bool:
    """Return whether anything exists at `path`."""
    return bool(_get_mode(path))


def is_file(path: Path) -> bool:
    """Return whether `path` is a regular file."""
    return stat.S_ISREG(_get_mode(path))


def is_directory(path: Path) -> bool:
    """Return whether `path` is a directory."""
    return stat.S_ISDIR(_get_mode(path))


def require_file(path: Path) -> None:
    """Raise `InputError` unless `path` is a regular file."""
    if not exists(path):
        raise InputError(f"{path}: no such file", value=path)
    if not is_file(path):
        raise InputError(
            f"{path} is not a regular file. A table is read more than once, so write the content "
            "of a pipe to a file first",
            value=path,
        )
