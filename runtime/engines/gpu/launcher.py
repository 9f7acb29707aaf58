"""Choose tile sizes for the fused kernel, compile it, and launch it."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from ..network import OutputKind
from . import kernel
from .packing import POINTER_ALIGNMENT, PackedWeights, Shape

_TRITON_TYPES = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.int32: "i32",
}
_MAX_NARROW_OUTPUT_COUNT = 64
_PROGRAMS_PER_MULTIPROCESSOR = 2  # in a deep network, where each program needs scratch memory


class Tile(NamedTuple):
    """The part of a layer's product that one program computes in one step."""

    rows: int
    units: int
    inputs: int
    warp_count: int
    stage_count: int  # of the software pipeline; each stage takes shared memory


def select_tile(shape: Shape, *, is_small_batch: bool) -> Tile:
    """Return the fastest tile on an H100.

    A small batch gets few rows in a tile, so that it spreads over more multiprocessors. Twice the
    units halve the passes over the input, but their accumulators barely fit in registers.
    """
    if shape.padded_outputs > _MAX_NARROW_OUTPUT_COUNT:
        return Tile(rows=32, units=64, inputs=32, warp_count=4, stage_count=2)
    fits_wide_tile = shape.padded_width % 256 == 0
    if is_small_batch and fits_wide_tile:
        return Tile(rows=16, units=256, inputs=64, warp_count=8, stage_count=3)
    if is_small_batch:
        return Tile(rows=16, units=128, inputs=64, warp_count=4, stage_count=3)
    is_input_bound = not shape.split or (shape.depth == 1 and shape.features > shape.width)
    if fits_wide_tile and is_input_bound and not shape.has_direct:
        return Tile(rows=128, units=256, inputs=32, warp_count=8, stage_count=3)
    return Tile(rows=64, units=128, inputs=32, warp_count=4, stage_count=3)


def compile_kernel(
    weights: PackedWeights, shape: Shape, tile: Tile, target: GPUTarget, max_shared_bytes: int
) -> tuple[CompiledKernel, Tile]:
    """Compile for `target`, which needs no GPU, and return the kernel and its tile.

    `tile` is reduced until the kernel needs at most `max_shared_bytes` of shared memory.
    """
    argument_dtypes = [
        weights.shifts.dtype,  # x
        torch.float32,  # result
        torch.int32,  # invalid_flag
        weights.input_weights.dtype,  # scratch
        None,  # row_count
        None,  # head
        *(tensor.dtype for tensor in weights),
    ]
    types = ["i32" if dtype is None else f"*{_TRITON_TYPES[dtype]}" for dtype in argument_dtypes]
    names = kernel.compute_network.arg_names
    constants = dict(zip(names[len(types) :], (*shape, *tile[:3]), strict=True))
    alignments = {
        (index,): [["tt.divisibility", POINTER_ALIGNMENT]]
        for index, dtype in enumerate(argument_dtypes)
        if dtype is not None
    }
    signature = dict(zip(names, types + ["constexpr"] * len(constants), strict=True))
    source = ASTSource(kernel.compute_network, signature, constants, alignments)
    options = {
        "num_warps": tile.warp_count,
        "num_stages": tile.stage_count,
        "enable_fp_fusion": True,
    }
    compiled = triton.compile(source, target, options)
    if compiled.metadata.shared <= max_shared_bytes:
        return compiled, tile
    return compile_kernel(weights, shape, _reduce_tile(tile), target, max_shared_bytes)


def _reduce_tile(tile: Tile) -> Tile:
    if tile.inputs > 32:
        return tile._replace(inputs=tile.inputs // 2)
    if tile.units > 32:
        return tile._replace(units=tile.units // 2)
    raise RuntimeError(f"the smallest tile, {tile}, needs too much shared memory")


class Launcher:
    """Launches the kernel for one network and one tile, on the device of `weights`.

    Creating one compiles the kernel. CPU weights need Triton's interpreter (TRITON_INTERPRET=1).
    """

    def __init__(
        self, weights: PackedWeights, shape: Shape, tile: Tile, *, activation: str
    ) -> None:
        self._weights = weights
        self._output_count = shape.outputs
        self._function: Any = kernel.compute_network
        weight_arguments: list[Any] = list(weights)
        multiprocessor_count = 1
        if not triton.knobs.runtime.interpret:
            properties = torch.cuda.get_device_properties(weights.biases.device)
            multiprocessor_count = properties.multi_processor_count
            target = triton.runtime.driver.active.get_current_target()
            max_shared_bytes = properties.shared_memory_per_block_optin
            self._function, tile = compile_kernel(weights, shape, tile, target, max_shared_bytes)
            weight_arguments = [tensor.data_ptr() for tensor in weights]  # faster to pass
        self._fixed_arguments = (*weight_arguments, *shape, *tile[:3])
        self._tile_row_count = tile.rows
        self._scratch_size = min(shape.depth - 1, 2) * 2 * tile.rows * shape.padded_width
        self._max_program_count = _PROGRAMS_PER_MULTIPROCESSOR * multiprocessor_count
        self._heads = {
            "logits": kernel.LOGITS.value,
            "linking": kernel.LOGITS.value,
            "probabilities": {"softmax": kernel.SOFTMAX, "sigmoid": kernel.SIGMOID}[
                activation
            ].value,
            "labels": kernel.LABELS.value,
        }

    def launch(self, x: Tensor, output: OutputKind, invalid_flag: Tensor) -> Tensor:
        """Queue the kernel on the current stream, and return the tensor that it will fill.

        `x` is contiguous, aligned, not empty and of the dtype of `weights.shifts`. If a row is
        invalid, the kernel sets the int32 `invalid_flag`, which may be in pinned host memory.
        """
        row_count = x.shape[0]
        if output == "labels":
            result = x.new_empty(row_count, dtype=torch.int64)
        else:
            result = x.new_empty((row_count, self._output_count), dtype=torch.float32)
        program_count = -(-row_count // self._tile_row_count)
        scratch = self._weights.input_weights  # unused at depth 1
        if self._scratch_size:
            program_count = min(program_count, self._max_program_count)
            scratch = scratch.new_empty(program_count * self._scratch_size)
        self._function[program_count, 1, 1](
            x, result, invalid_flag, scratch, row_count, self._heads[output], *self._fixed_arguments
        )
        return result
