"""`device="auto"`: run each batch on the device that was faster for similar batches."""

import os
import sys
from collections import defaultdict, deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from ..errors import DeviceError
from ..modelfile.links import LinkModel
from . import devices, threads
from .cpu import CpuEngine
from .network import FoldedNetwork, OutputKind

# A CPU core computes fewer multiply-adds than this before a GPU's round trip has ended.
_MIN_GPU_MULTIPLY_ADDS = 2_000_000
# About the time to import torch, start CUDA and compile the kernel. Unless the process has
# started CUDA, the CPU first spends this long on batches that a GPU could have taken.
_GPU_STARTUP_SECONDS = 5.0
_TIMING_COUNT = 3  # timings kept per device; the first may include a compilation
_MAX_RETIMING_FRACTION = 0.02  # of the total time, spent timing the slower device again


class DeviceTimings:
    """The latest seconds per row on the CPU and on the GPU, for one kind of batch."""

    def __init__(self) -> None:
        self._cpu_seconds: deque[float] = deque(maxlen=_TIMING_COUNT)
        self._gpu_seconds: deque[float] = deque(maxlen=_TIMING_COUNT)
        self._retiming_budget = 0.0

    def is_gpu_next(self) -> bool:
        """Return whether the next batch should run on the GPU.

        The devices alternate until each has `_TIMING_COUNT` timings. Then the faster one is chosen,
        except that the slower one is timed again whenever the retiming budget covers its cost.
        """
        cpu_seconds = tuple(self._cpu_seconds)  # other threads append meanwhile
        gpu_seconds = tuple(self._gpu_seconds)
        if min(len(cpu_seconds), len(gpu_seconds)) < _TIMING_COUNT:
            return len(gpu_seconds) <= len(cpu_seconds)
        is_gpu_faster = min(gpu_seconds) < min(cpu_seconds)
        if self._retiming_budget < max(min(gpu_seconds), min(cpu_seconds)):
            return is_gpu_faster
        self._retiming_budget = 0.0
        return not is_gpu_faster

    def add_timing(self, seconds_per_row: float, *, is_gpu: bool) -> None:
        """Record one batch's timing, and add its fraction to the retiming budget."""
        (self._gpu_seconds if is_gpu else self._cpu_seconds).append(seconds_per_row)
        self._retiming_budget += _MAX_RETIMING_FRACTION * seconds_per_row


class AutoDeviceEngine:
    """Runs a CUDA tensor on its GPU, a small batch on the CPU, and others on the faster device."""

    csr_checking_outputs = ()

    def __init__(
        self, cpu_engine: CpuEngine, create_gpu_engine: Callable[[str], Any], network: FoldedNetwork
    ) -> None:
        self._cpu_engine = cpu_engine
        self._create_gpu_engine = create_gpu_engine
        self.run_linked = cpu_engine.run_linked
        self._width = network.width
        self._later_weight_count = sum(weight.size for weight in network.weights[1:])
        self._thread_count = threads.get_thread_count()
        self._seconds_before_startup = _GPU_STARTUP_SECONDS
        self._timings: dict[tuple, DeviceTimings] = defaultdict(DeviceTimings)
        self._engine_by_device: dict[Any, Any] = {}
        self._engine_by_process: dict[int, Any] = {}  # a forked child cannot use its parent's CUDA

    def run(self, x: Any, output: OutputKind) -> Any:
        """See `CpuEngine.run`. `x` may also be a CUDA tensor, which gives a tensor."""
        is_dense = type(x) is np.ndarray
        if not is_dense and hasattr(x, "is_cuda"):
            return self._get_device_engine(x.device).run(x, output)
        row_count = x.shape[0]
        value_count = x.size if is_dense else x.nnz
        multiply_add_count = value_count * self._width + row_count * self._later_weight_count
        if multiply_add_count < _MIN_GPU_MULTIPLY_ADDS:
            return self._cpu_engine.run(x, output)
        gpu_engine = self._get_default_gpu_engine()
        timings = self._timings[is_dense, output, row_count.bit_length()]
        is_gpu = gpu_engine is not None and timings.is_gpu_next()
        start_time = perf_counter()
        try:
            result = (gpu_engine if is_gpu else self._cpu_engine).run(x, output)
        except DeviceError:  # the GPU is out of memory; its timing then includes the CPU's
            result = self._cpu_engine.run(x, output)
        seconds = perf_counter() - start_time
        timings.add_timing(seconds / row_count, is_gpu=is_gpu)
        # On the thread pool, several calls share the same wall-clock time.
        self._seconds_before_startup -= seconds * threads.get_thread_count() / self._thread_count
        return result

    def set_link_network(self, links: LinkModel) -> None:
        """See `CpuEngine.set_link_network`."""
        self._cpu_engine.set_link_network(links)

    def _get_device_engine(self, device: Any) -> Any:
        if device not in self._engine_by_device:
            self._engine_by_device[device] = self._create_gpu_engine(
                devices.resolve_device(str(device))
            )
        return self._engine_by_device[device]

    def _get_default_gpu_engine(self) -> Any:
        """Return None if no GPU is usable, or if starting CUDA has not yet become worthwhile."""
        process_id = os.getpid()
        if process_id not in self._engine_by_process:
            if self._seconds_before_startup > 0 and not _is_cuda_started():
                return None
            self._engine_by_process[process_id] = None  # other threads use the CPU meanwhile
            if (device := devices.resolve_device("auto")) != "cpu":
                self._engine_by_process[process_id] = self._create_gpu_engine(device)
        return self._engine_by_process[process_id]


def _is_cuda_started() -> bool:
    """Return whether this process has initialized CUDA, without importing torch."""
    is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
    return is_initialized is not None and is_initialized()
