"""Lay out a folded network's weights for the fused kernel."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..network import FoldedNetwork, InputTransform

# The kernel's inputs and hidden units are this many times their true value, so that the low fp16
# part of a small value does not underflow. Values above 65,504 / 16 overflow and are recomputed.
ACTIVATION_SCALE = 16.0
POINTER_ALIGNMENT = 16  # in bytes; the compiled kernel assumes it of every tensor
_MAX_OUTPUT_COUNT = 256  # a tile's logits must fit in registers
_MAX_FEATURE_COUNT = 2**15  # the tensor cores' rounding error grows with the length of a sum
_MIN_TILE_SIZE = 16  # of a tensor core product
# On an H100, a large tile uses warpgroup products. ptxas 12.8 miscompiles those with fewer columns,
# to wrong results or to an illegal memory access, which no check can recover from.
_MIN_LARGE_TILE_OUTPUT_COUNT = 64
_INPUT_ALIGNMENT = 128  # every tile size divides these
_WIDTH_ALIGNMENT = 128
_MIN_WEIGHT_MAGNITUDE = 1e-30


class Shape(NamedTuple):
    """The kernel's compile-time arguments that describe the network, in the kernel's order."""

    features: int
    bins: int
    width: int
    depth: int
    outputs: int
    has_direct: bool  # whether the first layer has columns that are added to the outputs
    split: bool
    padded_features: int
    padded_bins: int
    padded_width: int
    padded_outputs: int


class PackedWeights(NamedTuple):
    """The kernel's tensor arguments, zero-padded. An axis of length 2 is the high and low part.

    The first layer reads (x - shifts) * scales: the features, and then the bins.
    """

    shifts: Tensor  # (inputs,), in the dtype of the rows
    scales: Tensor  # (inputs,)
    bin_features: Tensor  # (padded_bins,)
    input_weights: Tensor  # (2, inputs, padded_width + padded_outputs)
    hidden_weights: Tensor  # (depth - 1, 2, padded_width, padded_width)
    output_weights: Tensor  # (2, padded_width, padded_outputs)
    biases: Tensor  # each hidden layer's, the output layer's, and the decision rule's offsets


def get_shape(
    input_transform: InputTransform,
    network: FoldedNetwork,
    dtype: torch.dtype,
    *,
    for_links: bool,
    is_small_batch: bool,
) -> Shape | None:
    """Return the kernel's shape, or None if the kernel does not support the network.

    With `for_links`, the outputs are those of the output "linking". `is_small_batch` is as for
    `launcher.select_tile`.
    """
    feature_count = len(network.weights[0])
    bin_count = len(input_transform.bins.feature_indices) if input_transform.bins else 0
    output_count = max(len(network.biases[-1]), network.extra_column_count if for_links else 0)
    has_equal_widths = all(len(weight) == network.width for weight in network.weights[1:])
    if (
        output_count > _MAX_OUTPUT_COUNT
        or feature_count > _MAX_FEATURE_COUNT
        or not has_equal_widths
    ):
        return None
    min_output_count = _MIN_TILE_SIZE if is_small_batch else _MIN_LARGE_TILE_OUTPUT_COUNT
    return Shape(
        features=feature_count,
        bins=bin_count,
        width=network.width,
        depth=len(network.weights) - 1,
        outputs=output_count,
        has_direct=network.extra_column_count > 0,
        split=dtype == torch.float32,
        padded_features=_round_up(feature_count, _INPUT_ALIGNMENT),
        padded_bins=_round_up(bin_count, _INPUT_ALIGNMENT),
        padded_width=_round_up(network.width, _WIDTH_ALIGNMENT),
        padded_outputs=max(1 << (output_count - 1).bit_length(), min_output_count),
    )


def pack_weights(
    input_transform: InputTransform, network: FoldedNetwork, shape: Shape, dtype: torch.dtype
) -> PackedWeights:
    """Return CPU tensors for the precision `dtype`: float32, float16 or bfloat16."""
    operand_dtype = torch.float16 if shape.split else dtype

    def split_weights(weights: np.ndarray) -> Tensor:
        exact = torch.from_numpy(weights)
        high = exact.to(operand_dtype)
        return torch.stack([high, (exact - high).to(operand_dtype)], dim=-3)

    def pad_first_layer(columns: np.ndarray, row_count: int) -> np.ndarray:
        hidden = _pad(columns[:, : shape.width], row_count, shape.padded_width)
        direct = columns[:, shape.width : shape.width + shape.outputs]
        return np.hstack([hidden, _pad(direct, row_count, shape.padded_outputs)])

    # Each feature's weights are divided by their largest magnitude and the feature is multiplied
    # by it. Both operands are then within the range of fp16, whatever the feature's unit.
    first_weights = pad_first_layer(network.weights[0], shape.padded_features)
    first_bias = pad_first_layer(network.biases[0][None], 1)[0]
    first_bias += input_transform.center.astype(np.float32) @ first_weights[: shape.features]
    magnitudes = np.maximum(np.abs(first_weights).max(1), _MIN_WEIGHT_MAGNITUDE)
    first_weights /= magnitudes[:, None]
    shift, scale = _get_scaling(input_transform)
    shifts = _pad(shift, shape.padded_features)
    scales = _pad(scale, shape.padded_features) * magnitudes
    bin_features = np.zeros(0)
    if bins := input_transform.bins:
        indices = bins.feature_indices
        bin_features = _pad(indices, shape.padded_bins)
        bin_starts = (bins.starts - input_transform.center[indices]) / scale[indices]
        shifts = np.append(shifts, _pad(bin_starts + shift[indices], shape.padded_bins))
        scales = np.append(scales, _pad(bins.slopes * scale[indices], shape.padded_bins))
        first_weights = np.vstack([first_weights, pad_first_layer(bins.weight, shape.padded_bins)])

    hidden_weights = np.zeros((shape.depth - 1, shape.padded_width, shape.padded_width))
    for padded, weights in zip(hidden_weights, network.weights[1:-1], strict=True):
        padded[: shape.width, : shape.width] = weights
    output_weights = _pad(network.weights[-1], shape.padded_width, shape.padded_outputs)
    hidden_biases = [first_bias[: shape.width], *network.biases[1:-1]]
    biases = [
        *(_pad(bias, shape.padded_width) * ACTIVATION_SCALE for bias in hidden_biases),
        _pad(network.biases[-1], shape.padded_outputs) + first_bias[shape.padded_width :],
        _pad(network.decision_offsets, shape.padded_outputs),
    ]
    row_dtype = get_row_dtype(input_transform)
    return PackedWeights(
        shifts=torch.tensor(shifts, dtype=row_dtype),
        scales=torch.tensor(scales * ACTIVATION_SCALE, dtype=row_dtype),
        bin_features=torch.tensor(bin_features, dtype=torch.int32),
        input_weights=split_weights(first_weights),
        hidden_weights=split_weights(hidden_weights),
        output_weights=split_weights(output_weights),
        biases=torch.tensor(np.concatenate(biases), dtype=torch.float32),
    )


def sample_rows(weights: PackedWeights, shape: Shape, row_count: int) -> np.ndarray:
    """Return random rows around the features' center, whose hidden units have about unit size."""
    shifts = weights.shifts[: shape.features].numpy()
    scales = weights.scales[: shape.features].numpy().astype(np.float64) / ACTIVATION_SCALE
    is_used = scales > 2 * _MIN_WEIGHT_MAGNITUDE
    deviations = np.divide(shape.features**-0.5, scales, np.zeros_like(scales), where=is_used)
    noise = np.random.default_rng(0).standard_normal((row_count, shape.features))
    return (shifts + noise * deviations).astype(shifts.dtype)


def get_row_dtype(input_transform: InputTransform) -> torch.dtype:
    """Features far from zero are scaled in float64, as on the CPU."""
    return torch.float32 if input_transform.shift is None else torch.float64


def _get_scaling(input_transform: InputTransform) -> tuple[np.ndarray, np.ndarray]:
    """Return the shift and scale that center a row, in the unit that the first layer reads."""
    if input_transform.shift is None or input_transform.scale is None:
        return input_transform.center, np.ones_like(input_transform.center)
    return input_transform.shift, input_transform.scale


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _pad(array: np.ndarray, *shape: int) -> np.ndarray:
    """Return a float64 copy, extended with zeros to `shape`."""
    padded = np.zeros(shape)
    padded[tuple(map(slice, array.shape))] = array
    return padded
