"""Pack a folded network into two arrays, because every argument slows a call into Numba.

`parameters` is a flat float32 array with all weights. Integer arrays are stored in it bit for bit.
`plan` is an int64 matrix of sizes, and of offsets into `parameters`:

    plan[0]       the header, which describes the whole network
    plan[1:-2]    one row per layer
    plan[-2:]     the link network's input and output layers, or zeros without one

A layer's weight is split into panels of PANEL_WIDTH columns, and each panel is stored row-major.
"""

import numpy as np

from ...modelfile.links import LinkModel
from ..network import FoldedBins, FoldedNetwork, InputTransform, copy_aligned
from .tiles import LANE_COUNT, MAX_PANEL_WIDTH, TILE_COLUMN_COUNT

# The fields of the header. One that ends in _OFFSET is an index into `parameters`.
HIDDEN_WIDTH = 0
CLASS_COUNT = 1
IS_MULTILABEL = 2
MAX_SQUARED_NORM_OFFSET = 3
EXTRA_COLUMN_COUNT = 4
DECISION_BIAS_OFFSET = 5  # `FoldedNetwork.decision_offsets`
BINNED_FEATURE_COUNT = 6
BINNED_FEATURES_OFFSET = 7  # their indices, then each one's first knot index, then the knot count
KNOTS_OFFSET = 8
SLOTS_OFFSET = 9  # each feature's position among the binned features, or -1
MAX_COLUMN_COUNT = 10  # over all layers
FEATURE_COUNT = 11
GATES_OFFSET = 12
BUCKET_COUNT = 13  # of each gate set
SPACE_CHANNEL_MASK_OFFSET = 14  # 1.0 for each of `LinkModel.space_channel_indices`, else 0.0
ARANGE_OFFSET = 15  # int32 0, 1, 2, ..., to select consecutive weight rows
MIN_MARGIN_OFFSET = 16  # a smaller logit margin is recomputed in float32; offset 0 disables that
CHANNEL_BITS_OFFSET = 17  # `GateSelector.channel_bits`, as float32
SET_BY_PATTERN_OFFSET = 18  # `GateSelector.set_by_pattern`, as float32
_FIELD_COUNT = 19

# The fields of a layer.
INPUT_COUNT = 0  # the weight's rows; in the first layer, one per feature and then one per knot
COLUMN_COUNT = 1  # including the padding
PANEL_WIDTH = 2  # 0 if the weight is stored column-major, without panels
WEIGHT_OFFSET = 3
BIAS_OFFSET = 4
INT8_WEIGHT_OFFSET = 5  # -1 if the layer is not quantized
INT8_SCALES_OFFSET = 6  # the second result of `_quantize_weight`

# Up to this many output columns, one dot product for each is faster than padding to a tile.
_MAX_DOT_COLUMN_COUNT = LANE_COUNT
# With fewer inputs or columns, quantizing the activations costs more than int8 saves.
_MIN_QUANTIZED_SIZE = 64
# About the error that int8 causes in a logit, relative to the norm of its output weights.
_RELATIVE_QUANTIZATION_ERROR = 0.035


class _ParameterBuffer:
    """Collects the arrays that make up `parameters`."""

    def __init__(self) -> None:
        self.chunks: list[np.ndarray] = []
        self._size = 0

    def append(self, *arrays: np.ndarray) -> int:
        """Append `arrays` back to back, pad to whole cache lines, and return their offset."""
        converted = (
            array.astype(np.float32) if array.dtype.kind == "f" else array for array in arrays
        )
        flattened = [np.ascontiguousarray(array).ravel().view(np.float32) for array in converted]
        offset = self._size
        size = sum(map(len, flattened))
        padding = np.zeros(-size % TILE_COLUMN_COUNT, np.float32)
        self.chunks += [*flattened, padding]
        self._size += size + len(padding)
        return offset


def _split_panels(weight: np.ndarray, panel_width: int) -> list[np.ndarray]:
    starts = range(0, weight.shape[1], panel_width)
    return [weight[:, start : start + panel_width] for start in starts]


def _compute_knots(bins: FoldedBins) -> tuple[np.ndarray, list[np.ndarray], np.ndarray]:
    """Return the binned features, each one's knots (bin edges), and the bins' output at each knot.

    A feature's output is linear between two knots, so interpolating between two weight rows
    replaces the product with all of its bins.
    """
    binned_features = np.unique(bins.feature_indices)
    knots_by_feature = []
    knot_weights = []
    for feature_index in binned_features:
        bin_mask = bins.feature_indices == feature_index
        starts = bins.starts[bin_mask].astype(float)
        slopes = bins.slopes[bin_mask].astype(float)
        knots = np.unique(np.concatenate([starts, starts + 1 / slopes]).astype(np.float32))
        knots_by_feature.append(knots)
        activations = np.clip((knots[:, None] - starts) * slopes, 0, 1)
        knot_weights.append(activations @ bins.weight[bin_mask])
    return binned_features, knots_by_feature, np.vstack(knot_weights, dtype=np.float32)


def _quantize_weight(
    weight: np.ndarray, center: np.ndarray, panel_width: int
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Quantize `weight` to int8, symmetrically and with one scale per column.

    Each row's norm first moves into its input, so that neither side has outliers:

        x @ weight = ((x - center) * input_scales) @ unit_weight + center @ weight

    Returns:
        The panels, as int32 words with the codes of four consecutive inputs each; and [center,
        input_scales, column_scales, the column sums of unit_weight, center @ weight].
    """
    input_scales = np.linalg.norm(weight, axis=1)
    unit_weight = weight / np.where(input_scales > 0, input_scales, 1)[:, None]
    column_scales = np.abs(unit_weight).max(0) / 127 + 1e-30
    codes = np.rint(unit_weight / column_scales).astype(np.int8)
    codes = np.pad(codes, ((0, -len(weight) % 4), (0, 0)))
    words = codes.reshape(-1, 4, codes.shape[1]).transpose(0, 2, 1).copy().view(np.int32)[..., 0]
    scales = [center, input_scales, column_scales, unit_weight.sum(0), center @ weight]
    return _split_panels(words, panel_width), scales


def _pack_panels(buffer: _ParameterBuffer, layer: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Append `weight` as panels, describe them in `layer`, and return it padded to whole tiles."""
    tile_count = -(-weight.shape[1] // TILE_COLUMN_COUNT)
    column_count = tile_count * TILE_COLUMN_COUNT
    panel_count = -(-column_count // MAX_PANEL_WIDTH)
    panel_width = TILE_COLUMN_COUNT * -(-tile_count // panel_count)
    weight = np.pad(weight, ((0, 0), (0, column_count - weight.shape[1])))
    layer[COLUMN_COUNT] = column_count
    layer[PANEL_WIDTH] = panel_width
    layer[WEIGHT_OFFSET] = buffer.append(*_split_panels(weight, panel_width))
    return weight


def _pack_bins(buffer: _ParameterBuffer, header: np.ndarray, bins: FoldedBins) -> np.ndarray:
    """Append the knots, and return their weight rows, which extend the first layer's weight."""
    binned_features, knots_by_feature, knot_weights = _compute_knots(bins)
    slot_by_feature = np.full(header[FEATURE_COUNT], -1, np.int32)
    slot_by_feature[binned_features] = np.arange(len(binned_features))
    knot_starts = np.cumsum([0, *map(len, knots_by_feature)], dtype=np.int32)
    header[BINNED_FEATURE_COUNT] = len(binned_features)
    header[BINNED_FEATURES_OFFSET] = buffer.append(binned_features.astype(np.int32), knot_starts)
    header[KNOTS_OFFSET] = buffer.append(*knots_by_feature)
    header[SLOTS_OFFSET] = buffer.append(slot_by_feature)
    return knot_weights


def _pack_link_network(buffer: _ParameterBuffer, plan: np.ndarray, links: LinkModel) -> None:
    header = plan[0]
    tensors = links.tensors
    for layer, name in zip(plan[-2:], ("input", "output"), strict=True):
        weight = tensors[f"{name}.weight"]
        layer[INPUT_COUNT] = len(weight)
        layer[BIAS_OFFSET] = buffer.append(tensors[f"{name}.bias"])
        _pack_panels(buffer, layer, weight)
    header[GATES_OFFSET] = buffer.append(tensors["gates"])
    header[BUCKET_COUNT] = links.gates_by_set.shape[1]
    selector = links.gate_selector
    header[CHANNEL_BITS_OFFSET] = buffer.append(np.array(selector.channel_bits, np.float32))
    header[SET_BY_PATTERN_OFFSET] = buffer.append(np.array(selector.set_by_pattern, np.float32))
    space_channel_mask = np.isin(range(len(links.channels)), links.space_channel_indices)
    header[SPACE_CHANNEL_MASK_OFFSET] = buffer.append(space_channel_mask.astype(np.float32))
    header[ARANGE_OFFSET] = buffer.append(np.arange(plan[-2:, INPUT_COUNT].max(), dtype=np.int32))


def pack_network(
    input_transform: InputTransform, network: FoldedNetwork, *, int8: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return (parameters, plan). With `int8`, large layers get quantized weights as well."""
    buffer = _ParameterBuffer()
    plan = np.zeros((3 + len(network.weights), _FIELD_COUNT), np.int64)
    weights = list(network.weights)
    feature_count = len(weights[0])
    header = plan[0]
    header[FEATURE_COUNT] = feature_count
    header[HIDDEN_WIDTH] = network.width
    header[CLASS_COUNT] = len(network.biases[-1])
    header[IS_MULTILABEL] = network.activation == "sigmoid"
    header[EXTRA_COLUMN_COUNT] = network.extra_column_count
    header[MAX_SQUARED_NORM_OFFSET] = buffer.append(np.array([input_transform.max_squared_norm]))
    header[DECISION_BIAS_OFFSET] = buffer.append(network.decision_offsets)
    if input_transform.bins:
        weights[0] = np.vstack([weights[0], _pack_bins(buffer, header, input_transform.bins)])
    for i, (weight, layer) in enumerate(zip(weights, plan[1:-2], strict=True)):
        input_count, column_count = weight.shape
        layer[INPUT_COUNT] = input_count
        layer[BIAS_OFFSET] = buffer.append(network.biases[i])
        layer[INT8_WEIGHT_OFFSET] = -1
        if i == len(weights) - 1 and column_count <= _MAX_DOT_COLUMN_COUNT:
            layer[COLUMN_COUNT] = column_count
            layer[WEIGHT_OFFSET] = buffer.append(weight.T)
            continue
        weight = _pack_panels(buffer, layer, weight)
        if i == 0:
            weight = weight[:feature_count]  # the knots' rows are never quantized
        if int8 and min(len(weight), column_count) >= _MIN_QUANTIZED_SIZE:
            center = np.zeros(len(weight)) if i else input_transform.center
            panels, scales = _quantize_weight(weight, center, layer[PANEL_WIDTH])
            layer[INT8_WEIGHT_OFFSET] = buffer.append(*panels)
            layer[INT8_SCALES_OFFSET] = buffer.append(*scales)
    if (plan[1:-2, INT8_WEIGHT_OFFSET] >= 0).any() and network.activation == "softmax":
        centered_output_weight = weights[-1] - weights[-1].mean(1, keepdims=True)
        column_norm = np.sqrt(np.square(centered_output_weight).sum(0).mean(keepdims=True))
        header[MIN_MARGIN_OFFSET] = buffer.append(_RELATIVE_QUANTIZATION_ERROR * column_norm)
    if network.links:
        _pack_link_network(buffer, plan, network.links)
    header[MAX_COLUMN_COUNT] = plan[1:, COLUMN_COUNT].max()
    return copy_aligned(np.concatenate(buffer.chunks)), plan


def make_float32_plan(plan: np.ndarray) -> np.ndarray:
    """Return a copy of `plan` that ignores the quantized weights in the same `parameters`."""
    plan = plan.copy()
    plan[0, MIN_MARGIN_OFFSET] = 0
    plan[1:, INT8_WEIGHT_OFFSET] = -1
    return plan
