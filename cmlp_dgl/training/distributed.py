"""Data-parallel training under `torchrun`: each process holds all data and shards every batch."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from runtime import CmlpError
from runtime.engines import devices

# Long, because the other workers block while the leader trains the teachers.
_COLLECTIVE_TIMEOUT = timedelta(hours=6)


@dataclass(frozen=True)
class WorkerGroup:
    """This process's `rank` among `world_size` processes. Rank 0 is the leader.

    The methods are collective operations: every worker must call them in the same order.
    """

    rank: int = 0
    world_size: int = 1

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def run_on_leader[T](self, function: Callable[[], T]) -> T:
        """Call `function` on the leader, and return its result on every worker.

        A `CmlpError` from `function` is raised on every worker.
        """
        if self.world_size == 1:
            return function()
        broadcast_buffer: list[Any] = [None]
        if self.is_leader:
            try:
                broadcast_buffer[0] = function()
            except CmlpError as error:
                broadcast_buffer[0] = error
        dist.broadcast_object_list(broadcast_buffer)
        (result,) = broadcast_buffer
        if isinstance(result, CmlpError):
            raise result
        return result

    def average_tensors(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite each of `tensors` with its mean over the workers, in one all-reduce."""
        if self.world_size == 1:
            return
        flat_values = torch.cat([tensor.ravel() for tensor in tensors]).div_(self.world_size)
        dist.all_reduce(flat_values)
        flat_means = flat_values.split([tensor.numel() for tensor in tensors])
        for tensor, flat_mean in zip(tensors, flat_means, strict=True):
            tensor.copy_(flat_mean.view_as(tensor))


SINGLE_PROCESS = WorkerGroup()


def resolve_training_device(device_name: str) -> torch.device:
    """Resolve a name such as "auto", "cpu" or "cuda:1" to a device.

    Under `torchrun`, a GPU without an explicit index is the one numbered `LOCAL_RANK`.

    Raises:
        DeviceError: The device is not available.
    """
    device = devices.resolve_device(device_name)
    if device != "cpu" and ":" not in device_name and "LOCAL_RANK" in os.environ:
        device = devices.resolve_device(f"cuda:{os.environ['LOCAL_RANK']}")
    return torch.device(device)


@contextmanager
def join_process_group(device: torch.device) -> Iterator[WorkerGroup]:
    """Yield the `WorkerGroup` of a `torchrun` launch, or `SINGLE_PROCESS` outside one.

    If the caller has not initialized a process group, one is created here and destroyed on exit.
    """
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "RANK" not in os.environ:
        yield SINGLE_PROCESS
        return
    owns_process_group = not dist.is_initialized()
    if owns_process_group:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=_COLLECTIVE_TIMEOUT)
    try:
        yield WorkerGroup(dist.get_rank(), dist.get_world_size())
    finally:
        if owns_process_group:
            dist.destroy_process_group()
