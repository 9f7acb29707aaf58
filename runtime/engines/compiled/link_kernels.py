"""The link network for a single row, in Numba. `engines.linked` gives its formula."""

import math

import numpy as np

from ...modelfile.links import COUNT_FEATURE_COUNT
from . import packing
from .jit import inline_kernel
from .matmul import accumulate_weight_rows, get_address
from .packing import BIAS_OFFSET, COLUMN_COUNT, INPUT_COUNT

Array = np.ndarray


@inline_kernel
def _pool_channel(vectors: Array, vector_indices: Array, out: Array) -> None:
    """Write `compute_pooled_features` of one channel to `out`. It must have at least one link."""
    vector_size = vectors.shape[1]
    link_count = len(vector_indices)
    for k in range(vector_size):
        out[k] = 0
    for vector_index in vector_indices:
        vector = vectors[vector_index]
        for k in range(vector_size):
            out[k] += np.float32(vector[k])
    for k in range(vector_size):
        out[k] /= np.float32(link_count + 1)
    out[vector_size] = 1
    out[vector_size + 1] = math.log(link_count + 1)


@inline_kernel
def apply_link_network(
    parameters: Array,
    plan: Array,
    vectors: Array,
    packed_links: Array,
    logits: Array,
    projected: Array,
    scratch: Array,
) -> None:
    """Replace one row's base `logits` with its logits with links.

    `projected` accumulates [hidden, linear], and must start as input.bias plus `row_term`.
    `scratch` is float32. `kernels.forward` describes the other arguments.
    """
    header = plan[0]
    input_layer = plan[-2]
    output_layer = plan[-1]
    class_count = header[packing.CLASS_COUNT]
    hidden_width = output_layer[INPUT_COUNT]
    channel_width = vectors.shape[1] + COUNT_FEATURE_COUNT
    arange_address = get_address(parameters) + 4 * header[packing.ARANGE_OFFSET]
    projected_address = get_address(projected)
    scratch_address = get_address(scratch)
    total_link_count = 0
    pattern = 0
    stop = 1 + packed_links[0]
    for i in range(1, 1 + packed_links[0], 2):
        channel_index = packed_links[i]
        link_count = packed_links[i + 1]
        stop += link_count
        _pool_channel(vectors, packed_links[stop - link_count : stop], scratch)
        rows_address = arange_address + 4 * (class_count + channel_index * channel_width)
        accumulate_weight_rows(
            parameters, input_layer, scratch_address, rows_address, channel_width, projected_address
        )
        is_counted = int(parameters[header[packing.SPACE_CHANNEL_MASK_OFFSET] + channel_index])
        total_link_count += link_count * is_counted
        pattern |= int(parameters[header[packing.CHANNEL_BITS_OFFSET] + channel_index])
    accumulate_weight_rows(
        parameters, input_layer, get_address(logits), arange_address, class_count, projected_address
    )
    for j in range(hidden_width):
        projected[j] = max(projected[j], np.float32(0))
    correction = scratch
    for j in range(output_layer[COLUMN_COUNT]):
        correction[j] = 0
    accumulate_weight_rows(
        parameters, output_layer, projected_address, arange_address, hidden_width, scratch_address
    )
    bucket_count = header[packing.BUCKET_COUNT]
    set_index = int(parameters[header[packing.SET_BY_PATTERN_OFFSET] + pattern])
    gate_index = set_index * bucket_count + min(int(math.log2(total_link_count)), bucket_count - 1)
    gates = parameters[header[packing.GATES_OFFSET] + 3 * gate_index :]
    bias = parameters[output_layer[BIAS_OFFSET] :]
    linear = projected[hidden_width:]
    for j in range(class_count):
        logits[j] = gates[0] * logits[j] + gates[1] * correction[j] + gates[2] * linear[j] + bias[j]
