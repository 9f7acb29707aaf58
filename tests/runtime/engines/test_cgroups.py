"""Limits of control groups, read from a fake mount."""

from pathlib import Path

import pytest

from cmlp_dgl.support import memory
from runtime.engines import cgroups, threads


@pytest.fixture
def write_cgroups(monkeypatch):
    monkeypatch.setattr(cgroups, "MEMBERSHIP_PATH", Path("membership"))
    monkeypatch.setattr(cgroups, "MOUNT_DIRECTORY", Path("mount"))

    def write_files(membership, files):
        Path("membership").write_text(f"{membership}\n")
        for name, content in files.items():
            Path("mount", name).parent.mkdir(parents=True, exist_ok=True)
            Path("mount", name).write_text(f"{content}\n")

    return write_files


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": "max"}, None),
        ("0::/", {"memory.max": 1000}, 990),
        ("4:memory:/docker/host-path", {"memory/memory.limit_in_bytes": 1000}, 990),
        ("4:memory:/job\n0::/", {"memory/job/memory.limit_in_bytes": 1000}, 990),
        ("0::/job/step", {"job/memory.max": 1000, "job/step/memory.max": 5000}, 990),
        ("0::/job", {"other/memory.max": 1000}, None),
        (
            "0::/",
            {"memory.max": 1000, "memory.current": 900, "memory.stat": "anon 1\ninactive_file 300"},
            400,
        ),
    ],
)
def test_available_memory_is_within_tightest_limit(membership, files, expected, write_cgroups):
    write_cgroups(membership, files)
    assert cgroups.get_available_memory(process_bytes=10) == expected
    assert (memory.get_available_bytes() == 0) == (expected is not None)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/job/step", {"job/cpu.max": "50000 100000"}, 1),
        ("1:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": 10, "cpu/a/cpu.cfs_period_us": 10}, 1),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 10}, None),
    ],
)
def test_core_count_is_within_cpu_quota(membership, files, expected, write_cgroups):
    unlimited_count = threads.get_core_count()
    write_cgroups(membership, files)
    assert cgroups.get_cpu_limit() == expected
    assert threads.get_core_count() == (expected or unlimited_count)
