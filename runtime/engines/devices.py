"""Resolve device names. torch is imported, and CUDA started, only if a GPU may be used."""

import ctypes
import os
import re
from functools import cache
from importlib.util import find_spec

from ..errors import DeviceError


@cache
def _has_cuda_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    return True


def may_have_gpu() -> bool:
    """Return whether the CUDA driver and torch are installed, without importing torch."""
    return _has_cuda_driver() and find_spec("torch") is not None


def check_device_name(device: str) -> None:
    """Raise DeviceError unless `device` is "auto", "cpu", "cuda" or "cuda:N"."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise DeviceError(
            f"unknown device {device!r}: expected auto, cpu, cuda or cuda:N",
            parameter="device",
            value=device,
        )


def resolve_device(device: str) -> str:
    """Return "cpu" or "cuda:N" for a device name. "auto" is the GPU if one is usable.

    Raises:
        DeviceError: `device` is unknown, or names a GPU that is not usable.
    """
    check_device_name(device)
    if device == "cpu" or (device == "auto" and not may_have_gpu()):
        return "cpu"
    try:
        return _resolve_cuda_device(device)
    except DeviceError:
        if device == "auto":
            return "cpu"
        raise


def _resolve_cuda_device(device: str) -> str:
    """Return "cuda:N" after running one kernel there. Raises DeviceError if that fails."""
    if not find_spec("torch"):
        raise DeviceError(
            f"device {device!r} needs a CUDA build of torch: pip install torch",
            parameter="device",
            value=device,
        )
    import torch

    index_text = device.partition(":")[2]
    device_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(index_text or 0) >= device_count:
        raise DeviceError(
            f"device {device!r} is not available: torch sees {device_count} CUDA devices",
            parameter="device",
            value=device,
        )
    # `device_count` includes GPUs that torch has no kernels for, and those of a forked process.
    try:
        resolved_device = f"cuda:{index_text or torch.cuda.current_device()}"
        torch.ones(1, device=resolved_device).add(1).item()
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise DeviceError(
            f"torch cannot use device {device!r}: {reason}", parameter="device", value=device
        ) from error
    return resolved_device
