"""For large kernels: tiles of rows with similar neighbor masks, and the taps that each tile uses.

Most taps of a large kernel are empty. In key order nearly every tile still has one row that uses
each tap. Sorted by the layers of the kernel in which they have neighbors, rows share empty taps.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pt3_perception.ops.gpu import launch
from pt3_perception.ops.gpu.geometry import build_neighbor_table
from pt3_perception.ops.sites import Kernel

_TAPS_PER_BLOCK = 32


class TilePlan(NamedTuple):
    """A neighbor table in which tile `i` computes the rows `order[i * size : (i + 1) * size]`."""

    table: Tensor
    """(tiles, taps, size) int32 source rows for each used tap; -1 for an empty voxel."""
    order: Tensor
    taps: Tensor
    """(tiles, taps) int32: the used taps of each tile, ascending."""
    tap_counts: Tensor
    """(tiles,) int32. Entries of `table` and `taps` past it are undefined."""


@triton.jit(do_not_specialize=["capacity"])
def _compact_taps(
    table: tl.tensor, tile_table: tl.tensor, order: tl.tensor, tile_taps: tl.tensor,
    tap_counts: tl.tensor, row_count: tl.tensor, capacity: int,
    TAPS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_T: tl.constexpr,
) -> None:  # fmt: skip
    tile, count = tl.program_id(0), tl.minimum(tl.load(row_count), capacity)
    tap_count = 0
    if tile * BLOCK_M < count:
        lanes = tl.arange(0, BLOCK_M)
        is_valid = tile * BLOCK_M + lanes < count
        rows = tl.load(order + tile * BLOCK_M + lanes, is_valid, other=0)
        for first in range(0, TAPS, BLOCK_T):
            taps = first + tl.arange(0, BLOCK_T)
            offsets = taps.to(tl.int64)[:, None] * capacity + rows[None, :]
            sources = tl.load(table + offsets, (taps < TAPS)[:, None] & is_valid[None, :], other=-1)
            is_used = tl.max(sources, 1) >= 0
            slots = tile.to(tl.int64) * TAPS + tap_count + tl.cumsum(is_used.to(tl.int32), 0) - 1
            tl.store(tile_taps + slots, taps, is_used)
            entries = tile_table + slots[:, None] * BLOCK_M + lanes[None, :]
            tl.store(entries, sources, is_used[:, None])
            tap_count += tl.sum(is_used.to(tl.int32))
    tl.store(tap_counts + tile, tap_count)


def build_tile_plan(
    source: Tensor, target: Tensor, kernel: Kernel, row_counts: tuple[Tensor, Tensor]
) -> TilePlan:
    """The arguments are those of `build_neighbor_table`."""
    slab_masks = torch.zeros_like(target)
    table = build_neighbor_table(source, target, kernel, row_counts, slab_masks)
    # A radix sort's time goes by the key's width. Padding has mask 0 and the last indices.
    bit_count = sum(kernel.size)
    dtype = torch.int16 if bit_count < 16 else torch.int32 if bit_count < 32 else torch.int64
    order = slab_masks.to(dtype).argsort(descending=True, stable=True)
    size = 2 * launch.TILE_ROWS
    tile_count = launch.count_blocks(len(target), size)
    plan = TilePlan(
        table.new_empty(tile_count, kernel.tap_count, size),
        order,
        table.new_empty(tile_count, kernel.tap_count),
        table.new_empty(tile_count),
    )
    launch.launch_kernel(
        _compact_taps, (tile_count,), table, *plan, row_counts[1], len(target),
        kernel.tap_count, size, _TAPS_PER_BLOCK,
    )  # fmt: skip
    return plan
