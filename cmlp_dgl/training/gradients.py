"""Compute each batch's losses and gradients: eagerly or, on a GPU, by replaying a CUDA graph.

A step is a few hundred small kernels. Launching them takes a GPU's host several times as long as
they run, and a CUDA graph launches all of them with one call.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from functools import cache, partial
from itertools import starmap
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

LossTerms = dict[str, Tensor]  # scalars, of which training minimizes "loss"
Gradients = tuple[LossTerms, list[Tensor]]  # a batch's loss terms, and each parameter's gradient


class LossSource(Protocol):
    """Computes the training losses of one model."""

    def iter_batch_losses(self, rng: np.random.Generator, progress: float) -> Iterator[LossTerms]:
        """Yield the loss terms of each batch of one epoch.

        Args:
            rng: Seeded for this epoch, identically on all workers.
            progress: The fraction of the scheduled epochs that is complete.
        """


class CapturableLossSource(ABC):
    """A `LossSource` that samples batches on the host, so that a graph can capture all the rest."""

    @abstractmethod
    def iter_batches(self, rng: np.random.Generator, progress: float) -> Iterator[tuple[Any, ...]]:
        """Yield the arguments of `compute_losses` for each batch of one epoch."""

    @abstractmethod
    def compute_losses(self, *batch: Any) -> LossTerms:
        """Return the loss terms of one batch. In a graph, its arrays are tensors on the device."""

    @property
    @abstractmethod
    def can_capture(self) -> bool:
        """Whether every batch is arrays of the same shapes, and `compute_losses` needs no host."""

    def get_graph_key(self) -> Hashable:
        """Return the values that `compute_losses` reads, and that `iter_batches` may change."""
        return ()

    def iter_batch_losses(self, rng: np.random.Generator, progress: float) -> Iterator[LossTerms]:
        """See `LossSource.iter_batch_losses`."""
        return starmap(self.compute_losses, self.iter_batches(rng, progress))


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return one stream for all captures, because cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


class _GraphedFunction:
    """Calls `function` on device copies of arrays. The next call overwrites its result.

    The first call runs eagerly, which initializes the libraries that `function` uses. The second
    is captured, and that and all later ones replay the capture.
    """

    def __init__(self, function: Callable[..., Gradients], device: torch.device) -> None:
        self._function = function
        self._device = device
        self._inputs: list[Tensor] = []
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *arrays: np.ndarray) -> Gradients:
        if not self._inputs:
            self._inputs = [torch.tensor(array, device=self._device) for array in arrays]
            return self._run_eagerly()
        for tensor, array in zip(self._inputs, arrays, strict=True):
            tensor.copy_(torch.from_numpy(array).pin_memory(), non_blocking=True)
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            stream = _get_capture_stream(self._device)
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._result = self._function(*self._inputs)
        self._graph.replay()
        return self._result

    def _run_eagerly(self) -> Gradients:
        current_stream = torch.cuda.current_stream(self._device)
        capture_stream = _get_capture_stream(self._device)
        capture_stream.wait_stream(current_stream)
        with torch.cuda.stream(capture_stream):
            result = self._function(*self._inputs)
        current_stream.wait_stream(capture_stream)
        return result


def _differentiate(parameters: list[Tensor], loss_terms: LossTerms) -> Gradients:
    gradients = torch.autograd.grad(loss_terms["loss"], parameters)
    detached_terms = {name: term.detach() for name, term in loss_terms.items()}
    return detached_terms, [gradient.contiguous() for gradient in gradients]


class GradientComputer:
    """Differentiates the losses of `source` with respect to `parameters`, epoch after epoch."""

    def __init__(self, source: LossSource, parameters: list[Tensor]) -> None:
        self._source = source
        self._parameters = parameters
        self._function_by_key: dict[Hashable, _GraphedFunction] = {}  # only the latest

    def iter_gradients(self, rng: np.random.Generator, progress: float) -> Iterator[Gradients]:
        """Yield the result for each batch of one epoch, which is valid until the next batch."""
        source = self._source
        device = self._parameters[0].device
        differentiate = partial(_differentiate, self._parameters)
        is_cuda = device.type == "cuda"
        if not (is_cuda and isinstance(source, CapturableLossSource) and source.can_capture):
            yield from map(differentiate, source.iter_batch_losses(rng, progress))
            return

        def compute_gradients(*batch: Tensor) -> Gradients:
            return differentiate(source.compute_losses(*batch))

        for batch in source.iter_batches(rng, progress):
            if (key := source.get_graph_key()) not in self._function_by_key:
                self._function_by_key = {key: _GraphedFunction(compute_gradients, device)}
            yield self._function_by_key[key](*batch)
