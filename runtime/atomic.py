"""Atomic file writes that preserve access rights and leave no temporary files behind."""

import os
import platform
import re
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO, NamedTuple

from .errors import InputError

PathLike = str | os.PathLike[str]

_SCRATCH_PREFIX = ".cmlp-"
_SCRATCH_SUFFIX = ".part"
_LOCK_NAME = ".lock"
# Some network file systems keep locks per host, so another host's lock may be invisible.
_REMOTE_SCRATCH_TIMEOUT_SECONDS = 24 * 3600


class Access(NamedTuple):
    """An upper bound on who may use a new file.

    `mode` masks its permission bits. If `group_id` is set, the group bits apply to that group only.
    """

    mode: int = 0o777
    group_id: int | None = None

    def intersect(self, other: "Access") -> "Access":
        """Return the access that both bounds allow."""
        group_ids = {self.group_id, other.group_id} - {None}
        if len(group_ids) > 1:
            return OWNER_ONLY
        return Access(self.mode & other.mode, next(iter(group_ids), None))


UNRESTRICTED = Access()
OWNER_ONLY = Access(0o700)
_current_access = ContextVar("access", default=UNRESTRICTED)


@contextmanager
def restrict_access(access: Access) -> Iterator[None]:
    """Limit each file that this thread creates through `replace_file` to `access`. Calls nest."""
    token = _current_access.set(_current_access.get().intersect(access))
    try:
        yield
    finally:
        _current_access.reset(token)


def apply_access(path: Path) -> None:
    """Remove the permissions of `path` that the enclosing `restrict_access` does not allow."""
    mask, group_id = _current_access.get()
    status = path.stat()
    if group_id is not None and group_id != status.st_gid:
        try:
            os.chown(path, -1, group_id)
        except OSError:
            mask &= OWNER_ONLY.mode
    if denied_bits := status.st_mode & 0o777 & ~mask:
        with suppress(PermissionError):  # FAT and SMB mounts have one fixed mode
            path.chmod(stat.S_IMODE(status.st_mode) & ~denied_bits)


def to_local_path(path: PathLike) -> Path:
    """Return `path` as a `Path`. Raise `InputError` for a URL, which `Path` accepts."""
    if re.match(r"[A-Za-z][\w+.-]+:/", text := os.fspath(path)):  # a `Path` reduces "//" to "/"
        raise InputError(f"expected a local path, got the URL {text!r}", value=path)
    return Path(path)


@contextmanager
def replace_file(path: PathLike) -> Iterator[Path]:
    """Yield an empty private file, which atomically replaces `path` if the block succeeds.

    An existing file keeps its owner, group, mode and ACL. A new file follows the umask and
    `restrict_access`. Missing parent directories are created.

    Raises:
        InputError: `path` is a URL or not a regular file, or replacing it would change who can
            read it.
    """
    import shutil  # imported lazily, to reduce the startup time of a process that only predicts

    target = to_local_path(path).resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"{path} is not a regular file: name a file to write", value=path)
    target.parent.mkdir(parents=True, exist_ok=True)
    with create_scratch_directory(target.parent) as directory:
        scratch = directory / "content"
        scratch.touch()
        if target_exists := target.exists():
            _copy_ownership(target, scratch)  # fails before the caller does its work
        else:
            apply_access(scratch)
        yield scratch
        with open(scratch, "r+b") as file:
            os.fsync(file.fileno())
        if target_exists and target.exists():
            shutil.copystat(target, scratch)  # the mode, and the ACL as an extended attribute
            os.utime(scratch)
        os.replace(scratch, target)


def write_bytes(path: PathLike, content: bytes) -> None:
    """Write `content` to `path` through `replace_file`."""
    with replace_file(path) as scratch:
        scratch.write_bytes(content)


def _copy_ownership(target: Path, scratch: Path) -> None:
    """Set the owner and group of `scratch` to those of `target`.

    Only root can change an owner, so a failure raises only if it changes who can read the file.
    """
    expected = target.stat()
    actual = scratch.stat()
    if (actual.st_uid, actual.st_gid) == (expected.st_uid, expected.st_gid):
        return
    for user_id, group_id in ((-1, expected.st_gid), (expected.st_uid, -1)):
        with suppress(OSError):
            os.chown(scratch, user_id, group_id)
    actual = scratch.stat()
    is_group_readable = bool(expected.st_mode & stat.S_IRGRP)
    is_world_readable = bool(expected.st_mode & stat.S_IROTH)
    loses_group = actual.st_gid != expected.st_gid and is_group_readable != is_world_readable
    loses_owner = actual.st_uid != expected.st_uid and not is_group_readable
    if loses_group or loses_owner:
        raise InputError(
            f"cannot replace {target} and keep its owner {expected.st_uid} and group "
            f"{expected.st_gid}: run as that owner, delete the file first, or use another name"
        )


@contextmanager
def create_scratch_directory(parent: Path) -> Iterator[Path]:
    """Yield a new owner-only directory in `parent`, and remove it afterwards.

    It is locked while in use. If the process is killed, the next call for `parent` removes it.
    """
    import shutil
    import tempfile

    for candidate in parent.glob(f"{_SCRATCH_PREFIX}*{_SCRATCH_SUFFIX}"):
        with suppress(OSError):
            if _is_abandoned(candidate):
                shutil.rmtree(candidate)
    try:
        directory = Path(tempfile.mkdtemp(_SCRATCH_SUFFIX, _SCRATCH_PREFIX, parent))
    except OSError as error:  # name the directory that the user chose
        raise OSError(error.errno, error.strerror, str(parent)) from None
    try:
        with open(directory / _LOCK_NAME, "wb", buffering=0) as lock_file:
            if _try_lock(lock_file):
                lock_file.write(platform.node().encode())
            yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _is_abandoned(directory: Path) -> bool:
    """Return whether the process that created the scratch `directory` has exited.

    A writer stores its host name only after locking, so one that is starting is not abandoned.
    """
    is_expired = time.time() - directory.lstat().st_mtime > _REMOTE_SCRATCH_TIMEOUT_SECONDS
    lock_path = directory / _LOCK_NAME
    if not lock_path.is_file() or not (host_name := lock_path.read_bytes()):
        return is_expired
    with open(lock_path, "r+b") as lock_file:
        return _try_lock(lock_file) and (is_expired or host_name == platform.node().encode())


def _try_lock(file: BinaryIO) -> bool:
    """Lock `file` without blocking. Return False if it is locked or `flock` is unavailable."""
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
