"""A vector of 16 floats for Numba kernels, which LLVM maps onto AVX2, AVX-512 or NEON.

Vectors take + - * / with each other and with numbers. Offsets count elements of a contiguous array
and are not checked. A uint16 array holds bfloat16.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.registry import cpu_target

LANES = 16
ROUNDER = 1.5 * 2**23  # adding it leaves a float's nearest integer in the lowest bits
FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(ir.IntType(32), LANES)
HALVES = ir.VectorType(ir.IntType(16), LANES)
# Numba keys its cache by these features, so code that depends on them is never run elsewhere.
_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
HAS_AVX2, HAS_AVX512, HAS_BFLOAT16 = (
    f"+{n}" in _FEATURES for n in ("avx2", "avx512bw", "avx512bf16")
)

intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(name="float32x16")


vector = VectorType()
extending.register_model(VectorType)(
    lambda manager, kind: extending.models.PrimitiveModel(manager, kind, FLOATS)
)


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Emit a call to one of LLVM's own functions."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def in_every_lane(builder: Any, value: Any) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, LANES), ir.Undefined)
    first = builder.insert_element(empty, value, ir.Constant(ir.IntType(32), 0))
    return builder.shuffle_vector(first, empty, _words(0))


def _words(value: int) -> Any:
    return ir.Constant(WORDS, [value] * LANES)


def _lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    """An intrinsic of two operands, each a vector or a number."""

    @intrinsic
    def operation(_: Any, a: Any, b: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            operands = (
                value
                if kind == vector
                else in_every_lane(builder, context.cast(builder, value, kind, types.float32))
                for value, kind in zip(args, signature.args, strict=True)
            )
            return emit(builder, *operands)

        return vector(a, b), generate

    return operation


def _overload(symbol: Callable[..., Any], instruction: str) -> None:
    operation = _lanewise(
        lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"])
    )
    extending.overload(symbol)(
        lambda a, b: (lambda a, b: operation(a, b)) if vector in (a, b) else None
    )


for _symbol, _instruction in (
    ("add", "fadd"),
    ("sub", "fsub"),
    ("mul", "fmul"),
    ("truediv", "fdiv"),
):
    _overload(getattr(operator, _symbol), _instruction)

# As on x86, a NaN in the second operand comes through.
maximum = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
minimum = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
add_to_exponent = _lanewise(
    lambda builder, a, b: builder.bitcast(
        builder.add(builder.bitcast(a, WORDS), builder.shl(builder.bitcast(b, WORDS), _words(23))),
        FLOATS,
    )
)
"""`a` times two to the power of the integer in `b`'s lowest bits."""


def _address(context: Any, builder: Any, signature: Any, args: Any, kind: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    offset = context.cast(builder, args[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(data, [offset]), kind.as_pointer())


def _rounded(builder: Any, value: Any) -> Any:
    """Words whose upper halves are the nearest bfloat16."""
    return builder.add(builder.bitcast(value, WORDS), _words(0x8000))


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args, FLOATS), align=4)

    return vector(array, offset), emit


@intrinsic
def store(_: Any, array: Any, offset: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        stored = args[2]
        if array.dtype == types.int16:
            nearest = builder.fadd(stored, ir.Constant(FLOATS, [ROUNDER] * LANES))
            stored = builder.trunc(builder.bitcast(nearest, WORDS), HALVES)
        if array.dtype == types.uint16:
            stored = builder.trunc(builder.lshr(_rounded(builder, stored), _words(16)), HALVES)
        builder.store(stored, _address(context, builder, signature, args, stored.type), align=2)

    return types.void(array, offset, value), emit


@intrinsic
def store_pair(_: Any, weight: Any, row: Any, column: Any, a: Any, b: Any) -> Any:
    """Rows `row` and `row + 1` of a product's weight. In bfloat16 the two are interleaved."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        array = context.make_array(weight)(context, builder, args[0])
        width = builder.extract_value(array.shape, 1)
        first, across = (
            context.cast(builder, args[i], signature.args[i], types.intp) for i in (1, 2)
        )
        start = builder.bitcast(
            builder.gep(array.data, [builder.mul(first, width)]), ir.FloatType().as_pointer()
        )
        values = list(args[3:])
        if weight.dtype == types.uint16:
            low, high = (_rounded(builder, value) for value in values)
            values = [
                builder.or_(builder.lshr(low, _words(16)), builder.and_(high, _words(-0x10000)))
            ]
        for value, offset in zip(values, (across, builder.add(across, width)), strict=False):
            builder.store(
                value,
                builder.bitcast(builder.gep(start, [offset]), value.type.as_pointer()),
                align=4,
            )

    return types.void(weight, row, column, a, b), emit


@intrinsic
def total(_: Any, value: Any) -> Any:
    """The sum of the lanes, added in a fixed order.

    LLVM may round an unordered reduction differently in a new kernel and in its cached copy.
    """

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        sums, index = args[0], ir.IntType(32)
        while count := sums.type.count // 2:
            lanes = (list(range(first, first + count)) for first in (0, count))
            masks = (ir.Constant(ir.VectorType(index, count), half) for half in lanes)
            halves = [builder.shuffle_vector(sums, sums, mask) for mask in masks]
            # Numba adds its fast-math flags to an instruction that has none.
            sums = builder.fadd(*halves, flags=["nsz"])
        return builder.extract_element(sums, index(0))

    return types.float32(value), emit


@intrinsic
def count_below(_: Any, keys: Any, offset: Any, limit: Any) -> Any:
    """How many of the 16 int64 `keys` from `offset` on are less than `limit`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        limits = in_every_lane(builder, args[2])
        values = builder.load(_address(context, builder, signature, args, limits.type), align=8)
        bits = builder.bitcast(builder.icmp_signed("<", values, limits), ir.IntType(LANES))
        return builder.ctpop(builder.zext(bits, ir.IntType(64)))

    return types.uint64(keys, offset, types.int64), emit


@intrinsic
def keep_occupied(_: Any, rows: Any, offset: Any, source: Any, target: Any, count: Any) -> Any:
    """Append those of 16 int32 `rows` that are not negative, and their places; give the new count.

    Only AVX-512 can do this in a vector. It may write 16 entries.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = builder.load(_address(context, builder, signature, args, WORDS), align=4)
        first = in_every_lane(builder, builder.trunc(args[1], ir.IntType(32)))
        places = builder.add(first, ir.Constant(WORDS, list(range(LANES))))
        mask = builder.icmp_signed(">=", values, _words(0))
        for array, kind, kept in ((args[2], source, values), (args[3], target, places)):
            packed = call(builder, "llvm.x86.avx512.mask.compress.v16i32", WORDS, kept, kept, mask)
            end = builder.gep(context.make_array(kind)(context, builder, array).data, [args[4]])
            builder.store(packed, builder.bitcast(end, WORDS.as_pointer()), align=4)
        found = builder.ctpop(
            builder.zext(builder.bitcast(mask, ir.IntType(LANES)), ir.IntType(64))
        )
        return builder.add(args[4], found)

    return types.uint64(rows, types.int64, source, target, types.uint64), emit
