"""Reductions over the rows that share a voxel. They use no atomics, so they are repeatable."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pt3_perception.ops.gpu import launch

_POINTS_PER_STEP = 8


class Segments(NamedTuple):
    """Segment `i` is the rows `order[starts[i] : starts[i + 1]]`, ascending. None is empty."""

    order: Tensor
    starts: Tensor


@triton.jit
def _load_segments(
    starts: tl.tensor, row_count: tl.tensor, capacity: int, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows, their starts, and their lengths, which are 0 for padding."""
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    is_valid = rows < tl.minimum(tl.load(row_count), capacity)
    start = tl.load(starts + rows, is_valid, other=0)
    length = tl.load(starts + rows + 1, is_valid, other=0) - start
    return rows.to(tl.int64), start, length.to(tl.int32)


@triton.jit(do_not_specialize=["capacity"])
def _reduce_maximum(
    x: tl.tensor, order: tl.tensor, starts: tl.tensor, y: tl.tensor, row_count: tl.tensor,
    capacity: int, WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    rows, start, length = _load_segments(starts, row_count, capacity, BLOCK_M)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    maximum = tl.full((BLOCK_M, BLOCK_N), float("-inf"), tl.float32)
    for step in range(tl.max(length)):
        mask = (step < length)[:, None] & (columns < WIDTH)[None, :]
        # Clamped, since Triton 3.6 cannot compile one mask for loads of two shapes.
        sources = tl.load(order + start + tl.minimum(step, tl.maximum(length - 1, 0)))
        values = tl.load(x + sources[:, None] * WIDTH + columns[None, :], mask, other=float("-inf"))
        maximum = tl.maximum(maximum, values.to(tl.float32), propagate_nan=tl.PropagateNan.ALL)
    mask = (length > 0)[:, None] & (columns < WIDTH)[None, :]
    tl.store(y + rows[:, None] * WIDTH + columns[None, :], maximum, mask)


def reduce_maximum(x: Tensor, segments: Segments, row_count: Tensor) -> Tensor:
    """(segments, width) maxima of the contiguous `x`."""
    capacity, width = len(segments.starts) - 1, x.shape[1]
    y, rows, columns = (
        x.new_empty(capacity, width),
        launch.TILE_ROWS // 2,
        launch.get_block_size(width, 64),
    )
    launch.launch_kernel(
        _reduce_maximum, (launch.count_blocks(capacity, rows), launch.count_blocks(width, columns)),
        x, *segments, y, row_count, capacity, width, rows, columns,
    )  # fmt: skip
    return y


@triton.jit(do_not_specialize=["capacity", "max_length"])
def _reduce_moments(
    x: tl.tensor, order: tl.tensor, starts: tl.tensor, means: tl.tensor, variances: tl.tensor,
    row_count: tl.tensor, capacity: int, max_length: int,
    WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    rows, start, length = _load_segments(starts, row_count, capacity, BLOCK_M)
    length, columns = tl.minimum(length, max_length), tl.arange(0, BLOCK_N)
    total = tl.zeros((BLOCK_M, BLOCK_K, BLOCK_N), tl.float64)
    squares = tl.zeros((BLOCK_M, BLOCK_K, BLOCK_N), tl.float64)
    for first in range(0, tl.max(length), BLOCK_K):
        steps = first + tl.arange(0, BLOCK_K)
        is_member = steps[None, :] < length[:, None]
        sources = tl.load(order + start[:, None] + steps[None, :], is_member, other=0)
        pointers = x + sources[:, :, None] * WIDTH + columns[None, None, :]
        is_value = is_member[:, :, None] & (columns < WIDTH)[None, None, :]
        values = tl.load(pointers, is_value, other=0.0).to(tl.float64)
        total += values
        squares += values * values
    size = tl.maximum(length, 1).to(tl.float64)[:, None]
    mean = tl.sum(total, 1) / size
    offsets = rows[:, None] * WIDTH + columns[None, :]
    mask = (length > 0)[:, None] & (columns < WIDTH)[None, :]
    tl.store(means + offsets, mean, mask)
    tl.store(variances + offsets, tl.maximum(tl.sum(squares, 1) / size - mean * mean, 0.0), mask)


def reduce_moments(
    x: Tensor, segments: Segments, row_count: Tensor, max_length: int = 2**31 - 1
) -> tuple[Tensor, Tensor]:
    """(segments, width) means and variances of the first `max_length` rows of each segment."""
    capacity, width, rows = len(segments.starts) - 1, x.shape[1], launch.TILE_ROWS // 4
    means, variances = (x.new_empty(capacity, width, dtype=torch.float32) for _ in range(2))
    launch.launch_kernel(
        _reduce_moments, (launch.count_blocks(capacity, rows),),
        x.contiguous(), *segments, means, variances, row_count, capacity, max_length,
        width, rows, _POINTS_PER_STEP, triton.next_power_of_2(width),
    )  # fmt: skip
    return means, variances
