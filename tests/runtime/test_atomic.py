"""Atomic writes: access rights, and cleanup after a killed writer."""

import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from runtime import InputError, atomic

TARGET = Path("output.csv")
OTHER_ID = 65534
requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="chown to another user needs root")
KILLED_WRITER = """
import os, signal
from runtime import atomic
with atomic.replace_file("killed.csv") as scratch:
    scratch.write_text("private rows")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def raise_permission_error(*arguments):
    raise PermissionError


@requires_root
def test_replace_file_keeps_owner_group_and_mode():
    TARGET.write_text("old")
    os.chown(TARGET, OTHER_ID, OTHER_ID - 1)
    TARGET.chmod(0o440)
    os.utime(TARGET, (0, 0))
    with atomic.restrict_access(atomic.OWNER_ONLY):
        atomic.write_bytes(TARGET, b"new")
    status = TARGET.stat()
    assert (status.st_uid, status.st_gid, get_mode(TARGET)) == (OTHER_ID, OTHER_ID - 1, 0o440)
    assert status.st_mtime > 0
    assert TARGET.read_text() == "new"


@requires_root
@pytest.mark.parametrize(("mode", "expected"), [(0o640, "old"), (0o600, "old"), (0o644, "new")])
def test_replace_file_without_chown_fails_only_if_readers_would_change(mode, expected, monkeypatch):
    TARGET.write_text("old")
    os.chown(TARGET, OTHER_ID, OTHER_ID)
    TARGET.chmod(mode)
    monkeypatch.setattr(os, "chown", raise_permission_error)
    if expected == "old":
        with pytest.raises(InputError, match=f"keep its owner {OTHER_ID} and group {OTHER_ID}"):
            atomic.write_bytes(TARGET, b"new")
    else:
        atomic.write_bytes(TARGET, b"new")
    assert TARGET.read_text() == expected


def test_new_file_drops_group_bits_if_required_group_cannot_be_set(monkeypatch):
    monkeypatch.setattr(os, "chown", raise_permission_error)
    with atomic.restrict_access(atomic.Access(0o770, os.getegid() + 1)):
        atomic.write_bytes(TARGET, b"rows")
    assert get_mode(TARGET) == 0o600


def test_killed_write_is_private_and_removed_by_next_write_in_directory():
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER]).returncode == -signal.SIGKILL
    (leftover,) = Path().glob(".*.part")
    assert get_mode(leftover) == 0o700
    atomic.write_bytes(TARGET, b"rows")
    assert list(Path().iterdir()) == [TARGET]


def test_write_in_progress_survives_another_write():
    with atomic.replace_file(TARGET) as scratch:
        scratch.write_text("slow")
        atomic.write_bytes(TARGET, b"fast")
    assert TARGET.read_text() == "slow"


def test_scratch_directory_of_another_host_is_removed_only_after_timeout():
    leftover = Path(".cmlp-remote.part")
    leftover.mkdir()
    (leftover / ".lock").write_text("another-host")
    atomic.write_bytes(TARGET, b"")
    assert leftover.exists()
    os.utime(leftover, (0, 0))
    atomic.write_bytes(TARGET, b"")
    assert not leftover.exists()
