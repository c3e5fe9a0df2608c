"""The GEMM microkernel, emitted as LLVM IR so that its accumulators stay in registers.

Numba's vectorizer does not keep them there, and that is most of a product's speed. Operands are
read in 32-bit words: one float32, or a pair of bfloat16 or int16.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from pt3_perception.ops.cpu.simd import (
    FLOATS,
    HAS_AVX512,
    LANES,
    WORDS,
    emit_broadcast,
    emit_call,
    intrinsic,
)

_INDEX = ir.IntType(64)


def _emit_float32_fma(builder: Any, accumulator: Any, x: Any, weight: Any) -> Any:
    return emit_call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, x, weight, accumulator)


def _emit_bfloat16_fma(builder: Any, accumulator: Any, x: Any, weight: Any) -> Any:
    operands = (builder.bitcast(value, WORDS) for value in (weight, x))
    return emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, accumulator, *operands)


def _emit_int16_fma(builder: Any, accumulator: Any, x: Any, weight: Any) -> Any:
    def select_lanes(a: Any, b: Any, first: int, count: int) -> Any:
        lane_indices = ir.Constant(
            ir.VectorType(ir.IntType(32), count), list(range(first, first + count))
        )
        return builder.shuffle_vector(a, b, lane_indices)

    pairs = [builder.bitcast(v, ir.VectorType(ir.IntType(16), 2 * LANES)) for v in (x, weight)]
    if HAS_AVX512:
        return builder.add(
            accumulator, emit_call(builder, "llvm.x86.avx512.pmaddw.d.512", WORDS, *pairs)
        )
    half = ir.VectorType(ir.IntType(32), LANES // 2)
    low, high = (
        emit_call(
            builder,
            "llvm.x86.avx2.pmadd.wd",
            half,
            *(select_lanes(v, v, first, LANES) for v in pairs),
        )
        for first in (0, LANES)
    )
    return builder.add(accumulator, select_lanes(low, high, 0, LANES))


_FMA_EMITTERS = {
    types.float32: _emit_float32_fma,
    types.uint16: _emit_bfloat16_fma,
    types.int16: _emit_int16_fma,
}


def make_register_block(row_count: int, vector_count: int) -> Callable[..., Any]:
    """An intrinsic that runs `gemm.multiply` on `row_count` index pairs from `offset` on.

    Its weight is `vector_count` vectors wide.
    """

    @intrinsic
    def multiply_block(
        _: Any,
        x: Any,
        weight: Any,
        initial_sums: Any,
        sums: Any,
        source: Any,
        target: Any,
        offset: Any,
    ) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            typed_args = zip(signature.args, args[:6], strict=False)
            arrays = [
                context.make_array(array_type)(context, builder, value)
                for array_type, value in typed_args
            ]
            _emit_block(builder, arrays, args[6], weight.dtype, row_count, vector_count)

        return types.void(x, weight, initial_sums, sums, source, target, types.int64), emit

    return multiply_block


def _emit_block(
    builder: Any, arrays: list[Any], offset: Any, dtype: Any, row_count: int, vector_count: int
) -> None:
    x, weight, initial_sums, sums, source, target = arrays
    use_int16 = dtype == types.int16
    positions = list(product(range(row_count), range(vector_count)))

    def load_index(array: Any, row: int) -> Any:
        return builder.sext(
            builder.load(builder.gep(array.data, [builder.add(offset, _INDEX(row))])), _INDEX
        )

    def get_vector_address(array: Any, row: Any, column: int) -> Any:
        index = builder.add(builder.mul(row, _INDEX(vector_count)), _INDEX(column))
        return builder.gep(builder.bitcast(array.data, FLOATS.as_pointer()), [index])

    def load_initial(row: int, column: int) -> Any:
        last = builder.sub(builder.extract_value(initial_sums.shape, 0), _INDEX(1))
        index = emit_call(builder, "llvm.smin.i64", _INDEX, load_index(target, row), last)
        return builder.load(get_vector_address(initial_sums, index, column), align=4)

    def load_operands(step: Any) -> tuple[list[Any], list[Any]]:
        """Each row's word, broadcast, and the weight's vectors."""
        columns = [
            builder.load(get_vector_address(weight, step, c), align=4) for c in range(vector_count)
        ]
        return [
            emit_broadcast(builder, builder.load(builder.gep(p, [step]))) for p in inputs
        ], columns

    width = builder.extract_value(x.shape, 1)
    row_starts = (
        builder.gep(x.data, [builder.mul(load_index(source, row), width)])
        for row in range(row_count)
    )
    inputs = [builder.bitcast(first, ir.FloatType().as_pointer()) for first in row_starts]
    step_count = builder.udiv(builder.extract_value(weight.shape, 0), _INDEX(32 // dtype.bitwidth))
    step_count = builder.sub(step_count, _INDEX(int(use_int16)))  # their last word is the scale
    accumulators = {
        position: cgutils.alloca_once_value(
            builder, WORDS(None) if use_int16 else load_initial(*position)
        )
        for position in positions
    }
    with cgutils.for_range(builder, step_count) as step:
        values, columns = load_operands(step.index)
        for (row, column), accumulator in accumulators.items():
            builder.store(
                _FMA_EMITTERS[dtype](
                    builder, builder.load(accumulator), values[row], columns[column]
                ),
                accumulator,
            )
    results = {
        position: builder.load(accumulator) for position, accumulator in accumulators.items()
    }
    for row, column in positions:
        result = results[row, column]
        if use_int16:
            row_scales, column_scales = load_operands(step_count)
            scaled = builder.fmul(builder.sitofp(result, FLOATS), column_scales[column])
            result = _emit_float32_fma(builder, load_initial(row, column), scaled, row_scales[row])
        builder.store(result, get_vector_address(sums, load_index(target, row), column), align=4)
