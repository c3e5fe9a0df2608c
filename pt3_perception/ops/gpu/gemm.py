"""Sparse convolutions and linear layers as one gather-GEMM, and its weight gradient.

Channel counts are multiples of 16, so that rows are copied to shared memory asynchronously.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pt3_perception.ops.gpu import launch
from pt3_perception.ops.gpu.launch import count_blocks, get_block_size
from pt3_perception.ops.gpu.tile_plan import TilePlan
from pt3_perception.ops.reference import Activation

_GRADIENT_PROGRAMS = 2048  # several for each multiprocessor of a large GPU


class Epilogue(NamedTuple):
    """What follows the product, in this order, on its float32 sums."""

    dtype: torch.dtype
    """That of the output."""
    bias: Tensor | None = None
    residual: Tensor | None = None
    activation: Activation = "none"


class Tiling(NamedTuple):
    rows: int
    depth: int
    columns: int
    warps: int
    stages: int


def choose_tiling(weight: Tensor, neighbors: Tensor | TilePlan | None) -> Tiling:
    """It ignores row counts, so a layer compiles once and sums in one order for every scan."""
    _, inputs, outputs = weight.shape
    is_planned = isinstance(neighbors, TilePlan)
    rows = neighbors.table.shape[2] if isinstance(neighbors, TilePlan) else launch.TILE_ROWS
    if weight.dtype == torch.float32:  # no tensor cores
        depth = get_block_size(inputs, launch.TILE_ROWS // 4)
        return Tiling(rows, depth, get_block_size(outputs, launch.TILE_ROWS // 2), 4, 3)
    columns = get_block_size(outputs, 128 if is_planned or outputs >= 128 else 64)
    warps = 8 if rows * columns > 8192 else 4
    return Tiling(rows, get_block_size(inputs, 64), columns, warps, 3 if neighbors is None else 5)


@triton.jit(do_not_specialize=["capacity"])
def _gather_gemm(
    x: tl.tensor, weight: tl.tensor, table: tl.tensor, order: tl.tensor, tile_taps: tl.tensor,
    tap_counts: tl.tensor, bias: tl.tensor, residual: tl.tensor, y: tl.tensor,
    row_count: tl.tensor, capacity: tl.tensor,
    TAPS: tl.constexpr, IN: tl.constexpr, OUT: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    N_BLOCKS: tl.constexpr = (OUT + BLOCK_N - 1) // BLOCK_N
    K_BLOCKS: tl.constexpr = (IN + BLOCK_K - 1) // BLOCK_K
    tile, count = tl.program_id(0) // N_BLOCKS, tl.minimum(tl.load(row_count), capacity)
    if tile * BLOCK_M < count:
        lanes = tl.arange(0, BLOCK_M)
        rows = tile * BLOCK_M + lanes
        columns = tl.program_id(0) % N_BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N)
        row_mask, column_mask = rows < count, columns < OUT
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        # One flat loop with no branch at run time, so that the compiler pipelines the gathers.
        for step in range((TAPS if order is None else tl.load(tap_counts + tile)) * K_BLOCKS):
            tap = step // K_BLOCKS
            if order is not None:
                slot = tile.to(tl.int64) * TAPS + tap
                sources = tl.load(table + slot * BLOCK_M + lanes)
                tap = tl.load(tile_taps + slot)
            elif table is not None:
                sources = tl.load(table + capacity.to(tl.int64) * tap + rows, row_mask, other=-1)
            else:
                sources = tl.where(row_mask, rows, -1)
            channels = step % K_BLOCKS * BLOCK_K + tl.arange(0, BLOCK_K)
            a = tl.load(
                x + sources.to(tl.int64)[:, None] * IN + channels[None, :],
                (sources >= 0)[:, None] & (channels < IN)[None, :],
                other=0.0,
            )
            b = tl.load(
                weight + (tap * IN + channels[:, None]) * OUT + columns[None, :],
                (channels < IN)[:, None] & column_mask[None, :],
                other=0.0,
            )
            total = tl.dot(a, b, total, input_precision="ieee")
        targets = rows.to(tl.int64) if order is None else tl.load(order + rows, row_mask, other=0)
        offsets = targets[:, None] * OUT + columns[None, :]
        mask = row_mask[:, None] & column_mask[None, :]
        if bias is not None:
            total += tl.load(bias + columns, column_mask, other=0.0)[None, :]
        if residual is not None:
            total += tl.load(residual + offsets, mask, other=0.0)
        if ACTIVATION == "relu":
            total = tl.where(total < 0, 0.0, total)  # keeps a NaN, which `maximum` would hide
        if ACTIVATION == "gelu":
            total = 0.5 * total * (1 + tl.erf(total * 0.7071067811865476))
        tl.store(y + offsets, total, mask)


def gather_gemm(
    x: Tensor,
    weight: Tensor,
    neighbors: Tensor | TilePlan | None,
    row_count: Tensor,
    epilogue: Epilogue,
) -> Tensor:
    """A sparse convolution with a (taps, in, out) `weight`; a linear layer with no `neighbors`.

    `neighbors` is a (taps, targets) table or its plan. All tensors are contiguous.
    """
    taps, inputs, outputs = weight.shape
    if isinstance(neighbors, TilePlan):
        capacity, indices = len(neighbors.order), tuple[Tensor | None, ...](neighbors)
    else:
        capacity = len(x) if neighbors is None else neighbors.shape[1]
        indices = neighbors, None, None, None
    y = x.new_empty(capacity, outputs, dtype=epilogue.dtype)
    tiling = choose_tiling(weight, neighbors)
    blocks = count_blocks(capacity, tiling.rows) * count_blocks(outputs, tiling.columns)
    launch.launch_kernel(
        _gather_gemm, (blocks,),
        x, weight, *indices, epilogue.bias, epilogue.residual, y, row_count, capacity,
        taps, inputs, outputs, epilogue.activation, tiling.rows, tiling.depth, tiling.columns,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return y


@triton.jit(do_not_specialize=["row_count", "steps"])
def _weight_gradient(
    x: tl.tensor, dy: tl.tensor, table: tl.tensor, partial_sums: tl.tensor,
    row_count: int, steps: int, IN: tl.constexpr, OUT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    N_BLOCKS: tl.constexpr = (OUT + BLOCK_N - 1) // BLOCK_N
    tap, block, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    channels = block // N_BLOCKS * BLOCK_K + tl.arange(0, BLOCK_K)
    columns = block % N_BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N)
    channel_mask, column_mask = channels < IN, columns < OUT
    total = tl.zeros((BLOCK_K, BLOCK_N), tl.float32)
    for step in range(steps):
        rows = (chunk * steps + step) * BLOCK_M + tl.arange(0, BLOCK_M)
        sources = tl.load(table + tap * row_count + rows, rows < row_count, other=-1)
        is_occupied = (sources >= 0)[:, None]
        inputs = x + sources.to(tl.int64)[:, None] * IN + channels[None, :]
        outputs = dy + rows.to(tl.int64)[:, None] * OUT + columns[None, :]
        a = tl.load(inputs, is_occupied & channel_mask[None, :], other=0.0)
        b = tl.load(outputs, is_occupied & column_mask[None, :], other=0.0)
        total = tl.dot(tl.trans(a), b, total, input_precision="ieee")
    offsets = ((chunk * tl.num_programs(0) + tap) * IN + channels[:, None]) * OUT + columns[None, :]
    tl.store(partial_sums + offsets, total, channel_mask[:, None] & column_mask[None, :])


def compute_weight_gradient(x: Tensor, dy: Tensor, table: Tensor) -> Tensor:
    """(taps, in, out) float32. Chunks of rows are summed with no atomics, so it is repeatable."""
    (taps, row_count), inputs, outputs = table.shape, x.shape[1], dy.shape[1]
    limit = 32 if x.dtype == torch.float32 else 64
    rows, depth, columns = launch.TILE_ROWS, *(get_block_size(n, limit) for n in (inputs, outputs))
    blocks = count_blocks(inputs, depth) * count_blocks(outputs, columns)
    chunks = min(count_blocks(_GRADIENT_PROGRAMS, taps * blocks), count_blocks(row_count, 8 * rows))
    partial_sums = x.new_empty(chunks, taps, inputs, outputs, dtype=torch.float32)
    launch.launch_kernel(
        _weight_gradient, (taps, blocks, chunks), x, dy, table, partial_sums, row_count,
        count_blocks(row_count, max(chunks, 1) * rows), inputs, outputs, rows, depth, columns,
        num_stages=5,
    )  # fmt: skip
    return partial_sums.sum(dim=0)
