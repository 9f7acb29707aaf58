"""Check that an operation fits in memory before it starts."""

import psutil

from runtime import InputError
from runtime.engines import cgroups
from runtime.errors import Argument, CmlpError


def get_available_bytes() -> int:
    """Return the available memory, capped by the cgroup limit and the address-space limit."""
    process = psutil.Process()
    usage = process.memory_info()
    byte_counts = [psutil.virtual_memory().available]
    if (cgroup_bytes := cgroups.get_available_memory(usage.rss)) is not None:
        byte_counts.append(cgroup_bytes)
    if hasattr(psutil, "RLIMIT_AS") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        byte_counts.append(limit - usage.vms)
    return int(min(byte_counts))


def require_memory(
    required_bytes: float, operation: str, *advice: str | Argument | CmlpError
) -> None:
    """Raise InputError if `required_bytes` exceeds the available memory.

    Args:
        required_bytes: The estimated allocation.
        operation: The subject of the error message, such as "Training".
        *advice: Segments that end the message. By default it recommends more memory.
    """
    if required_bytes > (available_bytes := get_available_bytes()):
        raise InputError(
            f"{operation} needs about {required_bytes / 2**30:,.1f} GB of memory, and "
            f"{available_bytes / 2**30:,.1f} GB is available. ",
            *(advice or ["Use a machine with more memory"]),
        )
