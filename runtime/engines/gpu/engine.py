"""Run dense rows through the fused kernel, and everything else through torch operations."""

import os
import threading
import warnings
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ...errors import DeviceError, RowError
from ..cpu import CpuEngine
from ..network import FoldedNetwork, InputTransform, OutputKind
from . import packing
from .torch_engine import TorchEngine

if TYPE_CHECKING:
    from .launcher import Launcher

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_MAX_RELATIVE_ERRORS = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_CHECKED_ROW_COUNT = 150  # more than one tile
_MAX_SMALL_BATCH_ROWS = 4096
_CONVERTED_BLOCK_FLOATS = 32 * 2**20
_compilation_lock = threading.Lock()


def _is_kernel_supported(device: torch.device) -> bool:
    """The kernel needs Triton, and its interpreter or an NVIDIA GPU from Ampere on."""
    if not find_spec("triton"):
        return False
    if os.environ.get("TRITON_INTERPRET") == "1":
        return True
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0)


class _InvalidFlag(threading.local):
    """Each thread's flag in pinned memory: the kernel sets it, and reading it needs no copy."""

    def __init__(self, device: torch.device) -> None:
        is_cuda = device.type == "cuda"
        self.tensor = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=is_cuda)
        self.array = self.tensor.numpy()


class GpuEngine:
    """Runs one network on one device, for any number of threads."""

    run_linked = None  # one row with links has no shorter path here
    csr_checking_outputs = ()

    def __init__(
        self,
        input_transform: InputTransform,
        network: FoldedNetwork,
        device: str,
        precision: str = "fp32",
        *,
        use_kernel: bool = True,
    ) -> None:
        self._input_transform = input_transform
        self._network = network
        self._device = torch.device(device)
        self._dtype = _DTYPES[precision]
        self._row_dtype = packing.get_row_dtype(input_transform)
        self._use_kernel = use_kernel and _is_kernel_supported(self._device)
        self._torch_engine = TorchEngine(input_transform, network, self._device)
        self._pipeline = self._torch_engine.pipeline
        self._invalid_flag = _InvalidFlag(self._device)
        self._launchers: dict[tuple[bool, bool], Launcher | None] = {}
        # Device weights and rows for `_check_launcher`, which all tiles of a shape use.
        self._packed_by_shape: dict[packing.Shape, tuple[packing.PackedWeights, np.ndarray]] = {}

    def run(self, x: Any, output: OutputKind) -> Any:
        """Return `output` for the rows `x`: a tensor on their device for a tensor, else an array.

        Raises RowError for an invalid row, and DeviceError if the device is out of memory.
        """
        device_index = self._device.index
        if device_index is not None and device_index != torch.cuda.current_device():
            with torch.cuda.device(device_index):  # Triton launches on the current device
                return self.run(x, output)
        is_dense = x.layout is torch.strided if isinstance(x, Tensor) else type(x) is np.ndarray
        try:
            if is_dense and (launcher := self._get_launcher(output, x.shape[0])):
                return self._run_kernel(launcher, x, output)
            return self._torch_engine.run(x, output, self._dtype)
        except torch.OutOfMemoryError as error:
            raise DeviceError(
                f"{self._device} is out of memory: pass fewer rows at a time, or use the CPU"
            ) from error

    def _get_launcher(self, output: OutputKind, row_count: int) -> "Launcher | None":
        if not (self._use_kernel and row_count) or output == "embeddings":
            return None
        key = (output == "linking", row_count <= _MAX_SMALL_BATCH_ROWS)
        if key not in self._launchers:
            with _compilation_lock:
                if key not in self._launchers:
                    self._launchers[key] = self._create_launcher(*key)
        return self._launchers[key]

    def _create_launcher(self, for_links: bool, is_small_batch: bool) -> "Launcher | None":
        """Return None if the kernel does not support the network, or fails on this machine."""
        input_transform = self._input_transform
        network = self._network
        shape = packing.get_shape(
            input_transform,
            network,
            self._dtype,
            for_links=for_links,
            is_small_batch=is_small_batch,
        )
        if shape is None:
            return None
        if shape not in self._packed_by_shape:
            host_weights = packing.pack_weights(input_transform, network, shape, self._dtype)
            self._packed_by_shape[shape] = (
                packing.PackedWeights(*(tensor.to(self._device) for tensor in host_weights)),
                packing.sample_rows(host_weights, shape, _CHECKED_ROW_COUNT),
            )
        weights, sample_rows = self._packed_by_shape[shape]
        try:
            from .launcher import Launcher, select_tile

            tile = select_tile(shape, is_small_batch=is_small_batch)
            launcher = Launcher(weights, shape, tile, activation=network.activation)
            self._check_launcher(launcher, sample_rows, "linking" if for_links else "logits")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton's failures, such as no C compiler, share no base class
            message = f"using torch operations, because the fused GPU kernel failed: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return None
        return launcher

    def _check_launcher(self, launcher: "Launcher", rows: np.ndarray, output: OutputKind) -> None:
        """Compare with NumPy, because each GPU architecture and Triton release compiles anew."""
        expected = CpuEngine(self._input_transform, self._network).run(rows, output)
        actual = self._run_kernel(launcher, rows, output)
        error = np.abs(actual - expected).max() / max(np.abs(expected).max(), 1)
        if not error < _MAX_RELATIVE_ERRORS[self._dtype]:
            raise RuntimeError(f"its logits differ from NumPy's by a relative {error:.1e}")

    def _run_kernel(self, launcher: "Launcher", x: Any, output: OutputKind) -> Any:
        flag = self._invalid_flag
        if type(x) is np.ndarray:
            launch = partial(launcher.launch, output=output, invalid_flag=flag.tensor)
            block_row_count = self._pipeline.get_block_row_count(x.shape[1])
            result: Any = self._pipeline.map_blocks(launch, x, block_row_count)
        elif (
            x.dtype is self._row_dtype
            and x.device == self._device
            and x.is_contiguous()
            and x.data_ptr() % packing.POINTER_ALIGNMENT == 0
        ):
            result = launcher.launch(x, output, flag.tensor)
            self._pipeline.synchronize()
        else:
            results = []
            for block in x.split(max(_CONVERTED_BLOCK_FLOATS // x.shape[1], 1)):
                converted = torch.empty(block.shape, dtype=self._row_dtype, device=self._device)
                results.append(launcher.launch(converted.copy_(block), output, flag.tensor))
            result = torch.cat(results).to(x.device)
            self._pipeline.synchronize()
        if flag.array[0]:
            flag.array[0] = 0
            self._recompute_invalid_rows(x, result, output)
        return result

    def _recompute_invalid_rows(self, x: Any, result: Any, output: OutputKind) -> None:
        """Rows that only overflowed the kernel get their result. The others raise RowError."""
        is_invalid = result < 0 if output == "labels" else result[:, 0] != result[:, 0]
        try:
            result[is_invalid] = self._torch_engine.run(x[is_invalid], output)
        except RowError as error:
            row_indices = torch.as_tensor(is_invalid).nonzero()
            raise RowError(int(row_indices[error.row]), error.reason) from None
