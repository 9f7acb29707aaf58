"""Apply a function on the device to a host array, in blocks whose copies overlap."""

from collections.abc import Callable
from functools import cached_property
from itertools import chain, pairwise

import numpy as np
import torch
from torch import Tensor

_BLOCK_BYTES = 32 * 2**20
_TORCH_DTYPES = (np.float16, np.float32, np.float64, np.int64)


class HostPipeline:
    """Moves host arrays through pinned buffers, which torch's host allocator reuses.

    While the device uploads and computes one block, the host stages the next block and copies
    the previous block's result.
    """

    def __init__(self, device: torch.device, row_dtype: torch.dtype) -> None:
        self._device = device
        self._row_dtype = row_dtype
        self._is_cuda = device.type == "cuda"

    @cached_property
    def _upload_stream(self) -> torch.cuda.Stream:
        """One for all calls, because torch caches freed device memory for each stream."""
        return torch.cuda.Stream(self._device)

    def get_block_row_count(self, feature_count: int) -> int:
        return max(_BLOCK_BYTES // (feature_count * self._row_dtype.itemsize), 1)

    def map_blocks(
        self, function: Callable[[Tensor], Tensor], x: np.ndarray, block_row_count: int
    ) -> np.ndarray:
        """Return `function` of each block of `x`, concatenated. The device has then finished."""
        if len(x) <= block_row_count:
            # On one thread, because waking torch's threads can take 10 ms.
            block = self._stage(x, _copy_serially).to(self._device, non_blocking=True)
            values = function(block).to("cpu", non_blocking=True).numpy()
            self.synchronize()
            return np.array(values)
        starts = range(0, len(x), block_row_count)
        downloads = (self._queue_block(function, x[i : i + block_row_count]) for i in starts)
        # `pairwise` queues the next block before this loop waits for the current one.
        lookahead = pairwise(chain(downloads, [None]))
        for start, (download, _) in zip(starts, lookahead, strict=True):
            assert download is not None
            values, wait_for_values = download
            if start == 0:
                result = np.empty((len(x), *values.shape[1:]), values.dtype)
            wait_for_values()
            _copy_in_parallel(values, result[start : start + block_row_count])
        return result

    def synchronize(self) -> None:
        if self._is_cuda:  # `torch.cuda.current_stream` takes 3 µs longer
            torch.accelerator.current_stream(self._device.index).synchronize()

    def _stage(self, x: np.ndarray, copy_rows: Callable[[np.ndarray, np.ndarray], None]) -> Tensor:
        staged = torch.empty(x.shape, dtype=self._row_dtype, device="cpu", pin_memory=self._is_cuda)
        copy_rows(x, staged.numpy())
        return staged

    def _queue_block(
        self, function: Callable[[Tensor], Tensor], x: np.ndarray
    ) -> tuple[np.ndarray, Callable[[], None]]:
        """Return the pinned array that will hold the result, and a function that waits for it."""
        staged = self._stage(x, _copy_in_parallel)
        if not self._is_cuda:
            return function(staged).numpy(), self.synchronize
        compute_stream = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._upload_stream):
            block = staged.to(self._device, non_blocking=True)
        compute_stream.wait_stream(self._upload_stream)
        block.record_stream(compute_stream)
        values = function(block).to("cpu", non_blocking=True).numpy()
        return values, compute_stream.record_event().synchronize


def _copy_serially(source: np.ndarray, target: np.ndarray) -> None:
    with np.errstate(over="ignore"):  # the validity check names the row
        target[...] = source


def _copy_in_parallel(source: np.ndarray, target: np.ndarray) -> None:
    """Copy on torch's threads if it can read `source`, because one core cannot saturate PCIe."""
    if source.dtype in _TORCH_DTYPES and source.flags.aligned and min(source.strides) >= 0:
        torch.from_numpy(target).copy_(torch.from_dlpack(source))  # which may be read-only
    else:
        _copy_serially(source, target)
