"""Matrix-product microkernels, whose accumulators stay in SIMD registers throughout.

The compiler does not derive this register blocking from plain loops, so the tiles are written in
LLVM's vector instructions. A tile takes addresses and strides in bytes, and adds its product to the
values at `out`.
"""

from typing import Any

import llvmlite.binding
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic


def _has_cpu_feature(feature: str, *prerequisites: str) -> bool:
    """Return whether Numba's target has `feature`, with none of its `prerequisites` disabled.

    Settings such as NUMBA_CPU_NAME change the target, and LLVM aborts the process on an intrinsic
    that the target lacks.
    """
    *_, feature_list = cpu_target.target_context.codegen().magic_tuple()
    flags = feature_list.split(",")
    return f"+{feature}" in flags and not any(
        f"-{name}" in flags for name in (feature, *prerequisites)
    )


_HAS_AVX2 = _has_cpu_feature("avx2", "avx")
_HAS_VNNI = _has_cpu_feature("avx512vnni", "avx512f", "avx2", "avx")
LANE_COUNT = 16 if _HAS_VNNI else 8  # 32-bit elements in a SIMD vector
TILE_COLUMN_COUNT = 2 * LANE_COUNT  # of a dense tile
MAX_PANEL_WIDTH = 10 * LANE_COUNT  # the columns of the widest indexed tile
# The largest quantized activation. With 255, AVX2's 16-bit sums of two products would overflow.
MAX_ACTIVATION_CODE = 127 if _HAS_AVX2 and not _HAS_VNNI else 255

_INT8, _INT16, _INT32, _INT64 = map(ir.IntType, (8, 16, 32, 64))
_FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)
_INT32_VECTOR = ir.VectorType(_INT32, LANE_COUNT)
_INT16_VECTOR = ir.VectorType(_INT16, 2 * LANE_COUNT)
_INT8_VECTOR = ir.VectorType(_INT8, 4 * LANE_COUNT)


def _call_intrinsic(builder: Any, name: str, result_type: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _build_float_multiply_add(builder: Any, accumulator: Any, x: Any, weights: Any) -> Any:
    """Emit accumulator + x * weights, for float32 vectors."""
    name = f"llvm.fmuladd.v{LANE_COUNT}f32"
    return _call_intrinsic(builder, name, _FLOAT_VECTOR, x, weights, accumulator)


def _build_int8_multiply_add(builder: Any, accumulator: Any, x: Any, weights: Any) -> Any:
    """Emit accumulator + each lane's dot product of four uint8 of x and four int8 weights."""
    x_bytes = builder.bitcast(x, _INT8_VECTOR)
    weight_bytes = builder.bitcast(weights, _INT8_VECTOR)
    if _HAS_VNNI:
        takes_bytes = llvmlite.binding.llvm_version_info[0] >= 22
        operands = (x_bytes, weight_bytes) if takes_bytes else (x, weights)
        return _call_intrinsic(
            builder, "llvm.x86.avx512.vpdpbusd.512", _INT32_VECTOR, accumulator, *operands
        )
    if _HAS_AVX2:
        pair_sums = _call_intrinsic(
            builder, "llvm.x86.avx2.pmadd.ub.sw", _INT16_VECTOR, x_bytes, weight_bytes
        )
        ones = _INT16_VECTOR([1] * _INT16_VECTOR.count)
        sums = _call_intrinsic(builder, "llvm.x86.avx2.pmadd.wd", _INT32_VECTOR, pair_sums, ones)
        return builder.add(accumulator, sums)
    wide_type = ir.VectorType(_INT32, _INT8_VECTOR.count)
    products = builder.mul(builder.zext(x_bytes, wide_type), builder.sext(weight_bytes, wide_type))
    for byte_index in range(4):
        mask = _INT32_VECTOR(list(range(byte_index, wide_type.count, 4)))
        accumulator = builder.add(accumulator, builder.shuffle_vector(products, products, mask))
    return accumulator


def _make_tile(
    row_count: int, vector_count: int, *, is_int8: bool = False, is_indexed: bool = False
) -> Any:
    """Return a Numba intrinsic for out[row, :] += Σ_k x[row, k] * weights[k, :], for k < count.

    It reads row min(row, last_row) of x, so a tile may extend past the end of the input.

    Args:
        row_count: The rows of the tile.
        vector_count: The columns of the tile, in SIMD vectors.
        is_int8: Whether each element of x and of the weights packs four bytes, and `out` is int32.
        is_indexed: Whether x[row, k] is multiplied by weights[indices[k], :] instead.
    """
    vector_type = _INT32_VECTOR if is_int8 else _FLOAT_VECTOR
    build_multiply_add = _build_int8_multiply_add if is_int8 else _build_float_multiply_add
    vector_bytes = 4 * LANE_COUNT

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        x, x_stride, last_row, indices, count, weights, weight_stride, out, out_stride = arguments

        def build_pointer(
            pointee_type: Any, address: Any, index: Any, stride: Any, byte_offset: int = 0
        ) -> Any:
            offset = builder.add(builder.mul(index, stride), _INT64(byte_offset))
            base = builder.inttoptr(address, _INT8.as_pointer())
            return builder.bitcast(builder.gep(base, [offset]), pointee_type.as_pointer())

        def build_row_address(row: int) -> Any:
            is_in_range = builder.icmp_signed("<", _INT64(row), last_row)
            clamped_row = builder.select(is_in_range, _INT64(row), last_row)
            return builder.add(x, builder.mul(clamped_row, x_stride))

        output_pointers = {
            (row, column): build_pointer(
                vector_type, out, _INT64(row), out_stride, vector_bytes * column
            )
            for row in range(row_count)
            for column in range(vector_count)
        }
        accumulators = {
            position: cgutils.alloca_once_value(builder, builder.load(pointer, align=4))
            for position, pointer in output_pointers.items()
        }
        row_addresses = [build_row_address(row) for row in range(row_count)]
        with cgutils.for_range(builder, count) as loop:
            k = weight_row = loop.index
            if is_indexed:
                index = builder.load(build_pointer(_INT32, indices, k, _INT64(4)))
                weight_row = builder.sext(index, _INT64)
            weight_vectors = [
                builder.load(
                    build_pointer(
                        vector_type, weights, weight_row, weight_stride, vector_bytes * column
                    ),
                    align=4,
                )
                for column in range(vector_count)
            ]
            for row, row_address in enumerate(row_addresses):
                value = builder.load(build_pointer(vector_type.element, row_address, k, _INT64(4)))
                first_lane = builder.insert_element(vector_type(None), value, _INT32(0))
                broadcast = builder.shuffle_vector(first_lane, first_lane, _INT32_VECTOR(None))
                for column, weight_vector in enumerate(weight_vectors):
                    total = builder.load(accumulators[row, column])
                    total = build_multiply_add(builder, total, broadcast, weight_vector)
                    builder.store(total, accumulators[row, column])
        for position, pointer in output_pointers.items():
            builder.store(builder.load(accumulators[position]), pointer, align=4)
        return context.get_dummy_value()

    def accumulate_tile(
        typing_context: Any,
        x: Any,
        x_stride: Any,
        last_row: Any,
        indices: Any,
        count: Any,
        weights: Any,
        weight_stride: Any,
        out: Any,
        out_stride: Any,
    ) -> Any:
        return types.void(*[types.int64] * 9), generate_code

    return intrinsic(accumulate_tile)


# Twelve accumulators leave four of AVX2's sixteen registers for the operands. Eight are enough to
# saturate its multiply-add units.
accumulate_six_rows = _make_tile(6, 2)
accumulate_four_rows = _make_tile(4, 2)
accumulate_four_rows_int8 = _make_tile(4, 2, is_int8=True)
# One sparse row, by panel width in SIMD vectors.
accumulate_indexed_2 = _make_tile(1, 2, is_indexed=True)
accumulate_indexed_4 = _make_tile(1, 4, is_indexed=True)
accumulate_indexed_6 = _make_tile(1, 6, is_indexed=True)
accumulate_indexed_8 = _make_tile(1, 8, is_indexed=True)
accumulate_indexed_10 = _make_tile(1, 10, is_indexed=True)
