"""The CPU and memory limits that Linux control groups (v1 and v2) set for this process."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

MEMBERSHIP_PATH = Path("/proc/self/cgroup")
MOUNT_DIRECTORY = Path("/sys/fs/cgroup")
# The limit's file, the usage's file, and the prefix of the keys in memory.stat: v2, then v1.
_MEMORY_FILES = [
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
]


def _read_tokens(path: Path) -> list[str]:
    """Return the file's whitespace-separated tokens, or [] if it cannot be read."""
    try:
        return path.read_text().split()
    except (OSError, ValueError):
        return []


def _find_directories(controller: str) -> Iterator[Path]:
    """Yield this process's groups and their ancestors, whose limits apply too.

    The mount's root is always among them: a container sees its own group there.
    """
    yield from (MOUNT_DIRECTORY, MOUNT_DIRECTORY / controller)
    for line in _read_tokens(MEMBERSHIP_PATH):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            root = MOUNT_DIRECTORY / controller if controllers else MOUNT_DIRECTORY
            relative_path = PurePosixPath(group.lstrip("/"))
            yield from (root / path for path in (relative_path, *relative_path.parents[:-1]))


def get_cpu_limit() -> int | None:
    """Return the lowest CPU quota in cores, rounded up, or None if there is none."""
    core_counts = []
    for directory in _find_directories("cpu"):
        tokens = _read_tokens(directory / "cpu.max") or [
            *_read_tokens(directory / "cpu.cfs_quota_us"),
            *_read_tokens(directory / "cpu.cfs_period_us"),
        ]
        if len(tokens) == 2 and all(map(str.isdecimal, tokens)):  # no limit is "max" or -1
            core_counts.append(math.ceil(int(tokens[0]) / int(tokens[1])))
    return min(core_counts, default=None)


def get_available_memory(process_bytes: int) -> int | None:
    """Return the bytes left under the tightest memory limit, or None if there is none.

    A group's usage includes its other processes, but not the page cache, which the kernel can
    reclaim. It is at least `process_bytes`, this process's resident size.
    """
    available_bytes = []
    for directory in _find_directories("memory"):
        for limit_name, usage_name, prefix in _MEMORY_FILES:
            limit = "".join(_read_tokens(directory / limit_name))
            if not limit.isdecimal():
                continue
            tokens = _read_tokens(directory / "memory.stat")
            statistics = dict(zip(tokens[::2], tokens[1::2], strict=False))
            used_bytes = int("".join(_read_tokens(directory / usage_name)) or 0)
            for key in ("active_file", "inactive_file"):
                used_bytes -= int(statistics.get(prefix + key, 0))
            available_bytes.append(max(int(limit) - max(used_bytes, process_bytes), 0))
    return min(available_bytes, default=None)
