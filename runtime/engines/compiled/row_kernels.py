"""The steps of `kernels.forward` that apply to one row, between its matrix products."""

import math

import numpy as np

from ...modelfile.model import NORM_EPSILON
from . import packing
from .jit import inline_kernel
from .matmul import accumulate_weight_rows, get_address

Array = np.ndarray

# The values of `forward`'s `mode`.
LOGITS = 0
PROBABILITIES = 1
LABELS = 2

_ZERO = np.float32(0)
_ONE = np.float32(1)
_LN_2 = np.float32(math.log(2))
# Taylor's, from the highest power down. Within ±ln(2) / 2, they are exact to float32's precision.
_EXP_COEFFICIENTS = tuple(np.float32(1 / math.factorial(power)) for power in range(7, -1, -1))
_EPSILON = np.float32(NORM_EPSILON)


@inline_kernel
def _accumulate_bins(
    parameters: Array, plan: Array, binned_values: Array, scratch: Array, out_address: int
) -> None:
    """Add the bins' output, by interpolating the weight rows of the two knots around each value."""
    header = plan[0]
    binned_count = plan[0, packing.BINNED_FEATURE_COUNT]
    knot_starts = parameters[header[packing.BINNED_FEATURES_OFFSET] + binned_count :].view(np.int32)
    # `scratch` holds two weight row indices per feature, followed by their interpolation weights.
    interpolation_weights = scratch[2 * binned_count :].view(np.float32)
    for slot in range(binned_count):
        knots = parameters[header[packing.KNOTS_OFFSET] + knot_starts[slot] :]
        value = binned_values[slot]
        lower = np.int32(0)  # as int64, the count would take twice as many SIMD vectors
        for k in range(1, knot_starts[slot + 1] - knot_starts[slot] - 1):
            lower = np.int32(lower + (knots[k] <= value))
        fraction = (value - knots[lower]) / (knots[lower + 1] - knots[lower])
        fraction = min(max(fraction, _ZERO), np.float32(1))
        scratch[2 * slot] = header[packing.FEATURE_COUNT] + knot_starts[slot] + lower
        scratch[2 * slot + 1] = scratch[2 * slot] + 1
        interpolation_weights[2 * slot] = np.float32(1) - fraction
        interpolation_weights[2 * slot + 1] = fraction
    accumulate_weight_rows(
        parameters,
        plan[1],
        get_address(interpolation_weights),
        get_address(scratch),
        2 * binned_count,
        out_address,
    )


@inline_kernel
def accumulate_sparse_and_bins(
    parameters: Array,
    plan: Array,
    dense_row: Array,
    indices: Array,
    values: Array,
    scratch: Array,
    out_address: int,
) -> None:
    """Add one row's sparse features and bins to its first-layer product at `out_address`."""
    header = plan[0]
    binned_count = plan[0, packing.BINNED_FEATURE_COUNT]
    if len(indices):
        accumulate_weight_rows(
            parameters,
            plan[1],
            get_address(values),
            get_address(indices),
            len(indices),
            out_address,
        )
    if not binned_count:
        return
    binned_features = parameters[header[packing.BINNED_FEATURES_OFFSET] :].view(np.int32)
    binned_values = scratch[4 * binned_count :].view(np.float32)
    for slot in range(binned_count):
        feature_index = binned_features[slot]
        binned_values[slot] = dense_row[feature_index] if feature_index < len(dense_row) else _ZERO
    if binned_features[binned_count - 1] >= len(dense_row):  # a binned feature is sparse
        slot_by_feature = parameters[header[packing.SLOTS_OFFSET] :].view(np.int32)
        for i in range(len(indices)):
            if slot_by_feature[indices[i]] >= 0:
                binned_values[slot_by_feature[indices[i]]] += values[i]
    _accumulate_bins(parameters, plan, binned_values, scratch, out_address)


@inline_kernel
def is_valid_row(
    dense_row: Array, indices: Array, values: Array, feature_count: int, max_squared_norm: float
) -> bool:
    """Return whether the row's norm is within the bound (NaN is not) and its indices in range."""
    squared_norm = _ZERO
    is_malformed = len(indices) != len(values)
    for k in range(len(dense_row)):
        squared_norm += dense_row[k] * dense_row[k]
    for i in range(min(len(indices), len(values))):
        squared_norm += values[i] * values[i]
        is_malformed |= bool(np.uint32(indices[i]) >= np.uint32(feature_count))
    return bool(squared_norm < max_squared_norm) and not is_malformed


@inline_kernel
def apply_relu(hidden: Array, width: int, scale: np.float32, bias: Array) -> np.float32:
    """Set hidden = ReLU(scale * hidden + bias), and return 1 / sqrt(var(hidden) + epsilon)."""
    total = _ZERO
    sum_of_squares = _ZERO
    for j in range(width):
        value = hidden[j] * scale + bias[j]
        value = value if value > _ZERO else _ZERO
        hidden[j] = value
        total += value
        sum_of_squares += value * value
    mean = total / np.float32(width)
    return np.float32(1) / np.sqrt(abs(sum_of_squares / np.float32(width) - mean * mean) + _EPSILON)


@inline_kernel
def compute_margin(logits: Array, class_count: int, decision_offsets: Array) -> np.float32:
    """Return the difference between the two largest values of logits + decision_offsets."""
    best_score = np.float32(-np.inf)
    second_score = np.float32(-np.inf)
    for j in range(class_count):
        score = logits[j] + decision_offsets[j]
        second_score = max(second_score, min(best_score, score))
        best_score = max(best_score, score)
    return best_score - second_score


@inline_kernel
def find_best_class(logits: Array, class_count: int, decision_offsets: Array) -> int:
    """Return the argmax of logits + decision_offsets."""
    best_class = 0
    best_score = np.float32(-np.inf)
    for j in range(class_count):
        score = logits[j] + decision_offsets[j]
        if score > best_score:
            best_class = j
            best_score = score
    return best_class


@inline_kernel
def _compute_exp(x: np.float32) -> np.float32:
    """Return exp(x) within float32's normal range, as 2^n times a series that vectorizes."""
    x = min(max(x, np.float32(-87)), np.float32(87))
    exponent = np.floor(x / _LN_2 + np.float32(0.5))
    remainder = x - exponent * _LN_2
    series = _ZERO
    for coefficient in _EXP_COEFFICIENTS:
        series = series * remainder + coefficient
    return series * np.int32((np.int32(exponent) + 127) << 23).view(np.float32)


@inline_kernel
def apply_activation(scores: Array, is_multilabel: bool) -> None:
    """Turn logits into probabilities in place, shape (row_count, class_count).

    The exponentials of all rows are one loop, since a row is too short for SIMD vectors.
    """
    row_count, class_count = scores.shape
    values = scores.reshape(row_count * class_count)
    if is_multilabel:
        for i in range(len(values)):
            values[i] = _ONE / (_ONE + _compute_exp(-values[i]))
        return
    for row in range(row_count):
        maximum = scores[row, 0]
        for j in range(class_count):
            maximum = scores[row, j] if scores[row, j] > maximum else maximum
        for j in range(class_count):
            scores[row, j] -= maximum
    for i in range(len(values)):
        values[i] = _compute_exp(values[i])
    for row in range(row_count):
        total = _ZERO
        for j in range(class_count):
            total += scores[row, j]
        for j in range(class_count):
            scores[row, j] /= total
