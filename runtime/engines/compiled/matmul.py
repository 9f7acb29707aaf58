"""Multiply a block of rows by a packed layer's weight: densely, skipping zeros, or in int8.

`layer` is a row of `packing`'s plan. Addresses are in bytes, and every element takes 4 of them.
"""

import numpy as np

from . import tiles
from .jit import inline_kernel, outline_kernel
from .packing import (
    COLUMN_COUNT,
    INPUT_COUNT,
    INT8_SCALES_OFFSET,
    INT8_WEIGHT_OFFSET,
    PANEL_WIDTH,
    WEIGHT_OFFSET,
)
from .tiles import LANE_COUNT, MAX_ACTIVATION_CODE, TILE_COLUMN_COUNT

Array = np.ndarray
Columns = tuple[int, int]  # the start and stop of a range of whole panels

# Skipping zeros loads a weight for every multiply-add, and must first collect the non-zeros. It is
# faster if density < _MAX_SPARSE_DENSITY - _COLLECTION_COST_COLUMNS / column_count.
_MAX_SPARSE_DENSITY = 0.6
_COLLECTION_COST_COLUMNS = 2.5 * LANE_COUNT
# Inputs per pass, so that their weights stay in the L1 cache from row to row: one tile's weights
# in a dense pass, and one panel's in a sparse pass. Each pass loads and stores the outputs again.
_MAX_DENSE_PASS_INPUT_COUNT = 256
_MAX_SPARSE_PASS_INPUT_COUNT = 80
# Half of a smaller layer takes less time than moving its inputs and outputs between two cores.
MIN_SPLIT_WEIGHT_COUNT = 2**15


@inline_kernel
def get_address(array: Array) -> int:
    """Return the address of the array's first element."""
    return np.int64(array.ctypes.data)  # type: ignore[return-value]


@inline_kernel
def _accumulate_panel_rows(
    parameters: Array,
    layer: Array,
    panel_start: int,
    values: int,
    indices: int,
    count: int,
    out: int,
) -> None:
    """`accumulate_weight_rows` for one panel. `values`, `indices` and `out` are addresses."""
    width = min(layer[PANEL_WIDTH], layer[COLUMN_COUNT] - panel_start)
    panel = get_address(parameters) + 4 * (layer[WEIGHT_OFFSET] + panel_start * layer[INPUT_COUNT])
    out += 4 * panel_start
    if width == 10 * LANE_COUNT:
        tiles.accumulate_indexed_10(values, 0, 0, indices, count, panel, 4 * width, out, 0)
    elif width == 8 * LANE_COUNT:
        tiles.accumulate_indexed_8(values, 0, 0, indices, count, panel, 4 * width, out, 0)
    elif width == 6 * LANE_COUNT:
        tiles.accumulate_indexed_6(values, 0, 0, indices, count, panel, 4 * width, out, 0)
    elif width == 4 * LANE_COUNT:
        tiles.accumulate_indexed_4(values, 0, 0, indices, count, panel, 4 * width, out, 0)
    else:
        tiles.accumulate_indexed_2(values, 0, 0, indices, count, panel, 4 * width, out, 0)


@inline_kernel
def accumulate_weight_rows(
    parameters: Array,
    layer: Array,
    values_address: int,
    indices_address: int,
    count: int,
    out_address: int,
) -> None:
    """Compute out += values[:count] @ weight[indices[:count]], with int32 indices."""
    for panel_start in range(0, layer[COLUMN_COUNT], layer[PANEL_WIDTH]):
        _accumulate_panel_rows(
            parameters, layer, panel_start, values_address, indices_address, count, out_address
        )


@inline_kernel
def _multiply_dense(
    parameters: Array,
    layer: Array,
    x: Array,
    row_count: int,
    input_count: int,
    columns: Columns,
    out: Array,
) -> None:
    """Add the product to `out`, in tiles of six or four rows."""
    x_stride = x.strides[0]
    out_stride = out.strides[0]
    pass_count = -(-input_count // _MAX_DENSE_PASS_INPUT_COUNT)
    pass_size = -(-input_count // pass_count)
    for panel_start in range(columns[0], columns[1], layer[PANEL_WIDTH]):
        width = min(layer[PANEL_WIDTH], layer[COLUMN_COUNT] - panel_start)
        for input_start in range(0, input_count, pass_size):
            count = min(pass_size, input_count - input_start)
            for column in range(0, width, TILE_COLUMN_COUNT):
                weight_address = get_address(parameters) + 4 * (
                    layer[WEIGHT_OFFSET]
                    + panel_start * layer[INPUT_COUNT]
                    + input_start * width
                    + column
                )
                row = 0
                while row < row_count:
                    remaining_count = row_count - row
                    x_address = get_address(x) + row * x_stride + 4 * input_start
                    out_address = get_address(out) + row * out_stride + 4 * (panel_start + column)
                    # For seven or eight rows, two tiles of four waste less than six and four.
                    if remaining_count <= 4 or 6 < remaining_count <= 8:
                        tiles.accumulate_four_rows(
                            x_address,
                            x_stride,
                            remaining_count - 1,
                            0,
                            count,
                            weight_address,
                            4 * width,
                            out_address,
                            out_stride,
                        )
                        row += 4
                    else:
                        tiles.accumulate_six_rows(
                            x_address,
                            x_stride,
                            remaining_count - 1,
                            0,
                            count,
                            weight_address,
                            4 * width,
                            out_address,
                            out_stride,
                        )
                        row += 6


@inline_kernel
def _multiply_skipping_zeros(
    parameters: Array,
    layer: Array,
    x: Array,
    row_count: int,
    input_count: int,
    columns: Columns,
    out: Array,
    pass_size: int,
    scratch: Array,
) -> None:
    """Add the product to `out`, collecting the non-zeros of `pass_size` inputs at a time.

    Each row's segment of `scratch` is [nonzero_count, `pass_size` indices, `pass_size` values].
    """
    float_scratch = scratch.view(np.float32)
    segment_size = 2 * pass_size + 1
    group_size = min(row_count, len(scratch) // segment_size)
    for group_start in range(0, row_count, group_size):
        group_stop = min(group_start + group_size, row_count)
        for input_start in range(0, input_count, pass_size):
            input_stop = min(input_start + pass_size, input_count)
            for row in range(group_start, group_stop):
                segment = (row - group_start) * segment_size
                begin = end = np.uint64(segment + 1)
                for k in range(np.uint64(input_start), np.uint64(input_stop)):
                    value = x[row, k]
                    scratch[end] = k
                    float_scratch[end + np.uint64(pass_size)] = value
                    end += np.uint64(value != 0)  # branchless: the next input overwrites a zero
                scratch[segment] = end - begin
            for panel_start in range(columns[0], columns[1], layer[PANEL_WIDTH]):
                for row in range(group_start, group_stop):
                    segment = (row - group_start) * segment_size
                    indices_address = get_address(scratch) + 4 * (segment + 1)
                    _accumulate_panel_rows(
                        parameters,
                        layer,
                        panel_start,
                        indices_address + 4 * pass_size,
                        indices_address,
                        np.int64(scratch[segment]),
                        get_address(out) + row * out.strides[0],
                    )


@inline_kernel
def _multiply_int8(
    parameters: Array,
    layer: Array,
    x: Array,
    row_count: int,
    input_count: int,
    out: Array,
    scratch: Array,
) -> None:
    """Write the product to `out`, which must be zero, with the weights of `_quantize_weight`.

    Each row is quantized with its own range, so that no row affects another:

        (x - center) * input_scales ≈ row_minimum + row_scale * codes
    """
    column_count = layer[COLUMN_COUNT]
    word_count = (input_count + 3) // 4
    center = parameters[layer[INT8_SCALES_OFFSET] :]
    input_scales = center[input_count:]
    column_scales = center[2 * input_count :]
    column_sums = column_scales[column_count:]
    center_products = column_scales[2 * column_count :]
    # `scratch` is [row_minimums, row_scales, one scaled row, the codes of all rows].
    row_minimums = scratch.view(np.float32)
    row_scales = row_minimums[row_count:]
    scaled_row = row_minimums[2 * row_count :]
    scaled_bits = scratch[2 * row_count :]
    codes = scratch[2 * row_count + input_count :].view(np.uint8)
    for row in range(row_count):
        for k in range(input_count):
            scaled_row[k] = (x[row, k] - center[k]) * input_scales[k]
        # Integer maxima vectorize. Among the bit patterns, the largest int32 is the largest
        # positive float, and the largest uint32 is the most negative float.
        maximum_bits = np.int32(0)
        minimum_bits = np.uint32(0)
        for k in range(input_count):
            maximum_bits = max(maximum_bits, scaled_bits[k])
            minimum_bits = max(minimum_bits, np.uint32(scaled_bits[k]))
        minimum = min(np.uint32(minimum_bits).view(np.float32), np.float32(0))
        scale = (np.int32(maximum_bits).view(np.float32) - minimum) / np.float32(
            MAX_ACTIVATION_CODE
        )
        row_minimums[row] = minimum
        row_scales[row] = scale
        inverse_scale = np.float32(1) / max(scale, np.float32(1e-30))
        row_codes = codes[4 * word_count * row :]
        for k in range(input_count):
            row_codes[k] = np.int32((scaled_row[k] - minimum) * inverse_scale + np.float32(0.5))
    for panel_start in range(0, column_count, layer[PANEL_WIDTH]):
        width = min(layer[PANEL_WIDTH], column_count - panel_start)
        for column in range(0, width, TILE_COLUMN_COUNT):
            weight_offset = layer[INT8_WEIGHT_OFFSET] + panel_start * word_count + column
            weight_address = get_address(parameters) + 4 * weight_offset
            for row in range(0, row_count, 4):
                tiles.accumulate_four_rows_int8(
                    get_address(codes) + 4 * word_count * row,
                    4 * word_count,
                    row_count - row - 1,
                    0,
                    word_count,
                    weight_address,
                    4 * width,
                    get_address(out) + row * out.strides[0] + 4 * (panel_start + column),
                    out.strides[0],
                )
    # `out` holds int32 sums, which are dequantized in place.
    for row in range(row_count):
        minimum = row_minimums[row]
        scale = row_scales[row]
        out_row = out[row]
        for j in range(column_count):
            code_sum = np.float32(np.float32(out_row[j]).view(np.int32))
            out_row[j] = (
                code_sum * scale * column_scales[j] + minimum * column_sums[j] + center_products[j]
            )


@inline_kernel
def find_split_column(layer: Array, input_count: int) -> int:
    """Return the start of the layer's middle panel, or 0 if two threads should not share it."""
    is_small = input_count * layer[COLUMN_COUNT] < MIN_SPLIT_WEIGHT_COUNT
    if is_small or not layer[PANEL_WIDTH] or layer[INT8_WEIGHT_OFFSET] >= 0:
        return 0
    panel_count = -(-layer[COLUMN_COUNT] // layer[PANEL_WIDTH])
    return int((panel_count + 1) // 2 * layer[PANEL_WIDTH]) if panel_count > 1 else 0


@outline_kernel
def multiply_block(
    parameters: Array,
    layer: Array,
    x: Array,
    row_count: int,
    input_count: int,
    columns: Columns,
    out: Array,
    scratch: Array,
    has_all_inputs: bool,
) -> None:
    """Set out = x[:row_count, :input_count] @ weight[:input_count], by the fastest method.

    Only `columns` are computed: all of them, or those on one side of `find_split_column`. A tile
    may also write to the five rows of `out` after `row_count`. int8 weights are used only if
    `has_all_inputs`, which is False for a first layer that has sparse features too.
    """
    column_count = layer[COLUMN_COUNT]
    if not layer[PANEL_WIDTH]:
        for row in range(row_count):
            for j in range(column_count):
                weight_column = parameters[layer[WEIGHT_OFFSET] + j * input_count :]
                total = np.float32(0)
                for k in range(input_count):
                    total += x[row, k] * weight_column[k]
                out[row, j] = total
        return
    for row in range(row_count):
        for j in range(np.uint64(columns[0]), np.uint64(columns[1])):
            out[row, j] = 0
    if not input_count:
        return
    if layer[INT8_WEIGHT_OFFSET] >= 0 and has_all_inputs:
        _multiply_int8(parameters, layer, x, row_count, input_count, out, scratch)
        return
    pass_size = input_count
    if row_count > 1:
        nonzero_count = 0  # in a sample of two rows
        for k in range(input_count):
            nonzero_count += (x[0, k] != 0) + (x[row_count // 2, k] != 0)
        density = nonzero_count / (2 * input_count)
        # The smallest dense tile has four rows, so two rows are faster one at a time.
        if (
            row_count > 2
            and density > _MAX_SPARSE_DENSITY - _COLLECTION_COST_COLUMNS / column_count
        ):
            _multiply_dense(parameters, layer, x, row_count, input_count, columns, out)
            return
        if density * row_count > 1:  # rows share weights, so keep those in the cache
            pass_size = min(_MAX_SPARSE_PASS_INPUT_COUNT, input_count)
    _multiply_skipping_zeros(
        parameters, layer, x, row_count, input_count, columns, out, pass_size, scratch
    )
