"""Restrict an output's permissions to those of the files that it is derived from."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from runtime import atomic
from runtime.atomic import Access


def restrict_to_sources(
    output_path: Path, source_paths: Iterable[Path]
) -> AbstractContextManager[None]:
    """Return a context in which only users who can read every source can read new files.

    Args:
        output_path: The file or directory that will be written.
        source_paths: Files, or directories of files. Those that do not exist are skipped.
    """
    # A directory that also contains the output protects both equally.
    shared_directories = set(output_path.resolve().parents)
    paths: set[Path] = set()
    for source in filter(os.path.exists, source_paths):
        # A file in the tree may be a symbolic link into a private directory.
        for path in map(Path.resolve, [source, *_iter_tree(source)]):
            paths.update([path, *path.parents])
    access = atomic.UNRESTRICTED
    for path in paths - shared_directories:
        with suppress(OSError):
            access = access.intersect(_get_access(path))
    return atomic.restrict_access(access)


def _iter_tree(directory: Path) -> Iterator[Path]:
    """Yield the non-hidden files and directories below `directory`, following symbolic links."""
    for parent, directory_names, file_names in os.walk(directory, followlinks=True):
        yield from (Path(parent, name) for name in directory_names + file_names if name[0] != ".")


def _get_access(path: Path) -> Access:
    """Return who can read the file, or traverse the directory, at `path`."""
    status = path.stat()
    is_directory = stat.S_ISDIR(status.st_mode)
    if status.st_mode & (stat.S_IXOTH if is_directory else stat.S_IROTH):
        return atomic.UNRESTRICTED
    if status.st_mode & (stat.S_IXGRP if is_directory else stat.S_IRGRP) and not _has_acl(path):
        return Access(0o770, status.st_gid)
    return atomic.OWNER_ONLY


def _has_acl(path: Path) -> bool:
    """Return whether `path` has an ACL, which turns the mode's group bits into the ACL's mask."""
    with suppress(OSError):
        return hasattr(os, "listxattr") and "system.posix_acl_access" in os.listxattr(path)
    return False
