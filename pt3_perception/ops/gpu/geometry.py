"""Kernels on voxel keys: neighbor tables, strided outputs and space-filling curves."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pt3_perception.ops import keys as voxel_keys
from pt3_perception.ops.gpu import launch
from pt3_perception.ops.gpu.launch import count_blocks
from pt3_perception.ops.sites import Kernel, Triple

_BITS = tl.constexpr(voxel_keys.AXIS_BITS)
_MASK = tl.constexpr(voxel_keys.AXIS_MASK)
_MAX_INT64 = tl.constexpr(2**63 - 1)


def _get_keys_per_block() -> int:
    return 4 * launch.TILE_ROWS


# Sizes that differ between scans or buckets are not specialized on: each would recompile.
@triton.jit(do_not_specialize=["source_capacity", "capacity"])
def _find_neighbors(
    source: tl.tensor, target: tl.tensor, table: tl.tensor, slab_masks: tl.tensor,
    source_count: tl.tensor, row_count: tl.tensor, source_capacity: int, capacity: int,
    SIZE_X: tl.constexpr, SIZE_Y: tl.constexpr, SIZE_Z: tl.constexpr, DILATION: tl.constexpr,
    STRIDE_X: tl.constexpr, STRIDE_Y: tl.constexpr, STRIDE_Z: tl.constexpr,
    PAD_X: tl.constexpr, PAD_Y: tl.constexpr, PAD_Z: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    count = tl.minimum(tl.load(row_count), capacity)
    if tl.program_id(0) * BLOCK < count:
        rows, column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
        key = tl.load(target + rows, rows < count, other=0)
        x = (key >> 2 * _BITS) * STRIDE_X - PAD_X + column // SIZE_Y * DILATION
        y = (key >> _BITS & _MASK) * STRIDE_Y - PAD_Y + column % SIZE_Y * DILATION
        bottom = (x << 2 * _BITS) + (y << _BITS) + (key & _MASK) * STRIDE_Z - PAD_Z
        # One binary search per (x, y) column: its z neighbors are consecutive in the sorted keys.
        end = tl.minimum(tl.load(source_count), source_capacity)
        index, span = tl.zeros((BLOCK,), tl.int32), end
        while span > 1:
            half = span // 2
            index = tl.where(tl.load(source + index + half) < bottom, index + half, index)
            span -= half
        index += (tl.load(source + index) < bottom).to(tl.int32)
        z_bits = tl.zeros((BLOCK,), tl.int64)
        for z in tl.static_range((SIZE_Z - 1) * DILATION + 1):
            is_occupied = tl.load(source + index, index < end, other=_MAX_INT64) == bottom + z
            if z % DILATION == 0:
                tap = (column * SIZE_Z + z // DILATION).to(tl.int64)
                entry = tl.where(is_occupied, index, -1)
                tl.store(table + tap * capacity + rows, entry, rows < count)
                z_bits |= is_occupied.to(tl.int64) << (z // DILATION)
            index += is_occupied.to(tl.int32)
        if slab_masks is not None:
            one = tl.full((BLOCK,), 1, tl.int64)
            bits = z_bits << (SIZE_X + SIZE_Y) | one << (SIZE_Y + column // SIZE_Y)
            bits |= one << (column % SIZE_Y)
            tl.atomic_or(slab_masks + rows, bits, (rows < count) & (z_bits != 0), sem="relaxed")


def build_neighbor_table(
    source: Tensor,
    target: Tensor,
    kernel: Kernel,
    row_counts: tuple[Tensor, Tensor],
    slab_masks: Tensor | None = None,
) -> Tensor:
    """`Backend.build_neighbor_table`. `row_counts` are those of `source` and `target`.

    `slab_masks`, (targets,) int64 zeros, receives a bit for each z, x and y layer of the kernel in
    which a target has a neighbor.
    """
    table, block = (
        source.new_empty((kernel.tap_count, len(target)), dtype=torch.int32),
        _get_keys_per_block(),
    )
    launch.launch_kernel(
        _find_neighbors, (count_blocks(len(target), block), kernel.size[0] * kernel.size[1]),
        source.contiguous(), target.contiguous(), table, slab_masks, *row_counts,
        len(source), len(target), *kernel.size, kernel.dilation, *kernel.stride, *kernel.padding,
        block,
    )  # fmt: skip
    return table


@triton.jit
def _step_back(
    coordinate: tl.tensor, step: tl.tensor, limit: tl.tensor,
    SIZE: tl.constexpr, STRIDE: tl.constexpr, PAD: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """An output coordinate along one axis, and whether its window holds the input `coordinate`."""
    output = (coordinate + PAD) // STRIDE - step
    return output, (output >= 0) & (output < limit) & (output * STRIDE + SIZE > coordinate + PAD)


@triton.jit(do_not_specialize=["capacity", "length", "width", "height"])
def _mark_outputs(
    keys: tl.tensor, occupied: tl.tensor, row_count: tl.tensor, capacity: int,
    length: int, width: int, height: int,
    SIZE_X: tl.constexpr, SIZE_Y: tl.constexpr, SIZE_Z: tl.constexpr,
    STRIDE_X: tl.constexpr, STRIDE_Y: tl.constexpr, STRIDE_Z: tl.constexpr,
    PAD_X: tl.constexpr, PAD_Y: tl.constexpr, PAD_Z: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_valid = rows < tl.minimum(tl.load(row_count), capacity)
    key = tl.load(keys + rows, is_valid, other=0)
    x, in_x = _step_back(key >> 2 * _BITS, tl.program_id(1), length, SIZE_X, STRIDE_X, PAD_X)
    y, in_y = _step_back(key >> _BITS & _MASK, tl.program_id(2), width, SIZE_Y, STRIDE_Y, PAD_Y)
    for step in tl.static_range((SIZE_Z + STRIDE_Z - 1) // STRIDE_Z):
        z, in_z = _step_back(key & _MASK, step, height, SIZE_Z, STRIDE_Z, PAD_Z)
        tl.store(occupied + (x * width + y) * height + z, 1, is_valid & in_x & in_y & in_z)


def mark_strided_outputs(keys: Tensor, kernel: Kernel, shape: Triple, row_count: Tensor) -> Tensor:
    """A flat int32 volume of the output `shape`: 1 where the kernel's window holds a key."""
    occupied, block = keys.new_zeros(shape, dtype=torch.int32), _get_keys_per_block()
    launch.launch_kernel(
        _mark_outputs, (count_blocks(len(keys), block), *kernel.outputs_per_input[:2]),
        keys.contiguous(), occupied, row_count, len(keys), *shape,
        *kernel.size, *kernel.stride, *kernel.padding, block,
    )  # fmt: skip
    return occupied.flatten()


@triton.jit
def _exchange(first: tl.tensor, other: tl.tensor, bit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """One step of Skilling's transform, for the single set `bit`."""
    is_set = (other & bit) != 0
    swap = tl.where(is_set, 0, (first ^ other) & (bit - 1))
    return first ^ tl.where(is_set, bit - 1, swap), other ^ swap


@triton.jit(do_not_specialize=["capacity", "curve"])
def _encode_curve(
    coords: tl.tensor, max_coordinate: tl.tensor, codes: tl.tensor, row_count: tl.tensor,
    capacity: int, curve: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_valid = rows < tl.minimum(tl.load(row_count), capacity)
    a = tl.load(coords + rows * 3 + curve % 2, is_valid, other=0)
    b = tl.load(coords + rows * 3 + 1 - curve % 2, is_valid, other=0)
    c = tl.load(coords + rows * 3 + 2, is_valid, other=0)
    if curve >= 2:
        bit, limit = tl.full((), 1, tl.int64), tl.load(max_coordinate)
        while 2 * bit <= limit:
            bit *= 2
        while bit > 1:
            a = _exchange(a, a, bit)[0]
            a, b = _exchange(a, b, bit)
            a, c = _exchange(a, c, bit)
            bit //= 2
    code = tl.zeros((BLOCK,), tl.int64)
    for level in tl.static_range(_BITS):
        code |= ((a >> level & 1) * 4 + (b >> level & 1) * 2 + (c >> level & 1)) << (3 * level)
    if curve >= 2:
        for power in tl.static_range(6):
            code ^= code >> (1 << power)
    tl.store(codes + rows, tl.where(is_valid, code, _MAX_INT64), rows < capacity)


def encode_curve(coords: Tensor, max_coordinate: Tensor, curve: int, row_count: Tensor) -> Tensor:
    """`Backend.compute_curve_codes` in the smallest cube that holds the scalar `max_coordinate`.

    Padding gets the largest code, so that it sorts last.
    """
    codes, block = coords.new_empty(len(coords)), _get_keys_per_block()
    launch.launch_kernel(
        _encode_curve, (count_blocks(len(coords), block),),
        coords.contiguous(), max_coordinate, codes, row_count, len(coords), curve, block,
    )  # fmt: skip
    return codes
