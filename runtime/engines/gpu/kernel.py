"""The Triton kernel that computes the whole folded network for a tile of rows.

Tensor cores multiply 16-bit operands. With `SPLIT`, each operand is the sum of a high and a low
fp16 part, and a @ b = a_high @ b_high + a_high @ b_low + a_low @ b_high keeps about 22 bits
(Markidis et al. 2018). `packing.py` prepares the weights and documents their layout.
"""

import triton
import triton.language as tl

from ...modelfile.model import NORM_EPSILON
from . import packing

# The values of the argument `head`.
LOGITS = tl.constexpr(0)
SOFTMAX = tl.constexpr(1)
SIGMOID = tl.constexpr(2)
LABELS = tl.constexpr(3)

_ACTIVATION_SCALE = tl.constexpr(packing.ACTIVATION_SCALE)
_EPSILON = tl.constexpr(NORM_EPSILON * packing.ACTIVATION_SCALE**2)


@triton.jit
def _split_operand(values: tl.tensor, dtype: tl.constexpr) -> tuple:
    high = values.to(dtype)
    return high, (values - high.to(tl.float32)).to(dtype)


@triton.jit
def _add_product(
    total: tl.tensor,
    high: tl.tensor,
    low: tl.tensor,
    weights: tl.tensor,
    LOW_OFFSET: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tl.tensor:
    """Return total + (high + low) @ weights, whose low parts start LOW_OFFSET elements later."""
    high_weights = tl.load(weights)
    if SPLIT:
        total = tl.dot(low, high_weights, total)
        total = tl.dot(high, tl.load(weights + LOW_OFFSET), total)
    return tl.dot(high, high_weights, total)


@triton.jit
def _add_inputs(
    hidden: tl.tensor,
    direct: tl.tensor,
    row_starts: tl.tensor,
    shifts: tl.tensor,
    scales: tl.tensor,
    bin_features: tl.tensor,
    hidden_weights: tl.tensor,
    direct_weights: tl.tensor,
    START: tl.constexpr,
    COUNT: tl.constexpr,
    IS_BIN: tl.constexpr,
    STRIDE: tl.constexpr,
    LOW_OFFSET: tl.constexpr,
    HAS_DIRECT: tl.constexpr,
    SPLIT: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> tuple:
    """Add the first layer's inputs START to START + COUNT, which are features or bins."""
    for offset in range(0, COUNT, TILE_INPUTS):
        indices = offset + tl.arange(0, TILE_INPUTS)
        if IS_BIN:
            values = tl.load(row_starts + tl.load(bin_features + indices)[None, :])
        else:
            values = tl.load(row_starts + indices[None, :], indices[None, :] < COUNT, other=0.0)
        indices += START
        values -= tl.load(shifts + indices)[None, :]
        values = (values * tl.load(scales + indices)[None, :]).to(tl.float32)
        if IS_BIN:
            values = tl.minimum(tl.maximum(values, 0.0), _ACTIVATION_SCALE)
        high, low = _split_operand(values, hidden_weights.dtype.element_ty)
        weight_rows = indices[:, None] * STRIDE
        hidden = _add_product(hidden, high, low, hidden_weights + weight_rows, LOW_OFFSET, SPLIT)
        if HAS_DIRECT:
            direct = _add_product(
                direct, high, low, direct_weights + weight_rows, LOW_OFFSET, SPLIT
            )
    return hidden, direct


@triton.jit
def _store_result(
    result: tl.tensor,
    invalid_flag: tl.tensor,
    logits: tl.tensor,
    label_offsets: tl.tensor,
    rows: tl.tensor,
    row_count: tl.tensor,
    head: tl.tensor,
    OUTPUTS: tl.constexpr,
) -> None:
    """Apply `head`. A row with a non-finite logit gets NaN or the label -1, and sets the flag."""
    columns = tl.arange(0, logits.shape[1])[None, :]
    is_invalid = tl.max(tl.where(tl.abs(logits) < float("inf"), 0, 1), 1) > 0
    tl.store(invalid_flag + tl.zeros_like(rows), 1, is_invalid)
    logits = tl.where(columns < OUTPUTS, logits, -float("inf"))
    if head == LABELS:
        labels = tl.argmax(logits + tl.load(label_offsets + columns), 1).to(tl.int64)
        label_pointers = result.to(tl.pointer_type(tl.int64)) + rows
        tl.store(label_pointers, tl.where(is_invalid, -1, labels), rows < row_count)
    else:
        if head == SOFTMAX:
            odds = tl.exp(logits - tl.max(logits, 1)[:, None])
            logits = odds * (1 / tl.sum(odds, 1))[:, None]
        elif head == SIGMOID:
            logits = tl.sigmoid(logits)
        tl.store(
            result + rows[:, None] * OUTPUTS + columns,
            tl.where(is_invalid[:, None], float("nan"), logits),
            (rows < row_count)[:, None] & (columns < OUTPUTS),
        )


@triton.jit
def compute_network(
    x: tl.tensor,
    result: tl.tensor,
    invalid_flag: tl.tensor,
    scratch: tl.tensor,
    row_count: tl.tensor,
    head: tl.tensor,
    shifts: tl.tensor,
    scales: tl.tensor,
    bin_features: tl.tensor,
    input_weights: tl.tensor,
    hidden_weights: tl.tensor,
    output_weights: tl.tensor,
    biases: tl.tensor,
    FEATURES: tl.constexpr,
    BINS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    HAS_DIRECT: tl.constexpr,
    SPLIT: tl.constexpr,
    PADDED_FEATURES: tl.constexpr,
    PADDED_BINS: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    PADDED_OUTPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_UNITS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """Fill `result`, (row_count, OUTPUTS) or (row_count,) labels, from x, (row_count, FEATURES).

    Each layer is computed TILE_UNITS hidden units at a time. The last hidden layer goes from
    registers into the logits. Earlier ones pass through `scratch`, which has the shape
    (programs, min(DEPTH - 1, 2), 2, TILE_ROWS, PADDED_WIDTH). NaN, infinity and an overflow of
    the 16-bit type all propagate to the logits, so the input needs no check of its own.
    """
    INPUT_STRIDE: tl.constexpr = PADDED_WIDTH + PADDED_OUTPUTS
    INPUT_SIZE: tl.constexpr = (PADDED_FEATURES + PADDED_BINS) * INPUT_STRIDE
    HIDDEN_SIZE: tl.constexpr = PADDED_WIDTH * PADDED_WIDTH
    SCRATCH_SIZE: tl.constexpr = TILE_ROWS * PADDED_WIDTH
    SCRATCH_LAYERS: tl.constexpr = 1 + (DEPTH > 2)
    tile_rows = tl.arange(0, TILE_ROWS)
    outputs = tl.arange(0, PADDED_OUTPUTS)[None, :]
    scratch += tl.program_id(0) * (SCRATCH_LAYERS * 2 * SCRATCH_SIZE)
    scratch_rows = scratch + tile_rows[:, None] * PADDED_WIDTH

    for tile in range(tl.program_id(0), tl.cdiv(row_count, TILE_ROWS), tl.num_programs(0)):
        rows = tl.cast(tile, tl.int64) * TILE_ROWS + tile_rows
        row_starts = x + tl.minimum(rows, row_count - 1)[:, None] * FEATURES
        logits = tl.zeros((TILE_ROWS, PADDED_OUTPUTS), tl.float32)
        direct = tl.zeros((TILE_ROWS, PADDED_OUTPUTS), tl.float32)
        inverse_deviation = tl.zeros((TILE_ROWS,), tl.float32)
        for layer in tl.static_range(DEPTH):
            total = tl.zeros((TILE_ROWS,), tl.float32)
            square_total = tl.zeros((TILE_ROWS,), tl.float32)
            for first_unit in range(0, PADDED_WIDTH, TILE_UNITS):
                units = first_unit + tl.arange(0, TILE_UNITS)
                hidden = tl.zeros((TILE_ROWS, TILE_UNITS), tl.float32)
                if layer == 0:
                    direct = tl.zeros((TILE_ROWS, PADDED_OUTPUTS), tl.float32)
                    for is_bin in tl.static_range(1 + (BINS > 0)):
                        hidden, direct = _add_inputs(
                            hidden, direct, row_starts, shifts, scales, bin_features,
                            input_weights + units[None, :], input_weights + PADDED_WIDTH + outputs,
                            is_bin * PADDED_FEATURES, BINS if is_bin else FEATURES, is_bin,
                            INPUT_STRIDE, INPUT_SIZE, HAS_DIRECT, SPLIT, TILE_INPUTS,
                        )  # fmt: skip
                else:
                    previous = scratch_rows + (layer - 1) % 2 * 2 * SCRATCH_SIZE
                    weights = hidden_weights + (layer - 1) * 2 * HIDDEN_SIZE + units[None, :]
                    for offset in range(0, PADDED_WIDTH, TILE_INPUTS):
                        indices = offset + tl.arange(0, TILE_INPUTS)
                        hidden = _add_product(
                            hidden,
                            tl.load(previous + indices[None, :]),
                            tl.load(previous + SCRATCH_SIZE + indices[None, :]),
                            weights + indices[:, None] * PADDED_WIDTH,
                            HIDDEN_SIZE, SPLIT,
                        )  # fmt: skip
                    hidden *= (inverse_deviation * _ACTIVATION_SCALE)[:, None]
                hidden += tl.load(biases + layer * PADDED_WIDTH + units)[None, :]
                hidden = (hidden + tl.abs(hidden)) * 0.5  # ReLU that propagates NaN and -inf
                total += tl.sum(hidden, 1)
                square_total += tl.sum(hidden * hidden, 1)
                high, low = _split_operand(hidden, scratch.dtype.element_ty)
                if layer == DEPTH - 1:
                    logits = _add_product(
                        logits, high, low,
                        output_weights + units[:, None] * PADDED_OUTPUTS + outputs,
                        PADDED_WIDTH * PADDED_OUTPUTS, SPLIT,
                    )  # fmt: skip
                else:
                    current = scratch_rows + layer % 2 * 2 * SCRATCH_SIZE + units[None, :]
                    tl.store(current, high)
                    if SPLIT:
                        tl.store(current + SCRATCH_SIZE, low)
            mean = total / WIDTH
            variance = tl.abs(square_total / WIDTH - mean * mean)
            # The second term is NaN if square_total overflowed, where rsqrt alone would give 0.
            inverse_deviation = tl.rsqrt(variance + _EPSILON) + square_total * 0
            if DEPTH > 1:
                tl.debug_barrier()  # other threads read, or overwrite, this layer's scratch
        output_biases = biases + DEPTH * PADDED_WIDTH
        logits = logits * inverse_deviation[:, None] + tl.load(output_biases + outputs)
        if HAS_DIRECT:
            logits += direct * (1 / _ACTIVATION_SCALE)
        label_offsets = output_biases + PADDED_OUTPUTS
        _store_result(result, invalid_flag, logits, label_offsets, rows, row_count, head, OUTPUTS)
