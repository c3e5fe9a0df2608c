"""Breadth-first octree encoding of a cubic occupancy grid."""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array

EMPTY, MIXED, FULL = 1, 2, 3
_CHILD_OFFSETS = np.array(list(product((0, 1), repeat=3)))
ROOT = np.zeros((1, 3), np.int64)


class Level(NamedTuple):
    """The eight children of each mixed cell of the level above. Level n has 2 ** n per axis."""

    cells: Array
    """(N, 3) integer coordinates."""
    values: Array
    """(N,) EMPTY, MIXED or FULL."""

    @property
    def children(self) -> Array:
        """The cells of the next level."""
        return get_child_cells(self.cells[self.values == MIXED])


def get_child_cells(cells: Array) -> Array:
    """The (8 * N, 3) children of (N, 3) `cells`, with siblings consecutive."""
    return np.asarray(2 * cells[:, None] + _CHILD_OFFSETS).reshape(-1, 3)


def sum_blocks(counts: Array) -> Array:
    """The sum over each 2x2x2 block of the cube `counts`."""
    counts = counts[::2] + counts[1::2]
    counts = counts[:, ::2] + counts[:, 1::2]
    return np.asarray(counts[:, :, ::2] + counts[:, :, 1::2])


def encode_grid(grid: Array) -> list[Level]:
    """The levels below the root of a boolean cube of side 2 ** n. The last may have no cells."""
    counts = [grid.astype(np.int32)]
    while len(counts[-1]) > 2:
        counts.append(sum_blocks(counts[-1]))
    levels, cells = [], get_child_cells(ROOT)
    for count in reversed(counts):
        occupied_counts = count[tuple(cells.T)]
        levels.append(
            Level(
                cells, EMPTY + (occupied_counts > 0) + (occupied_counts == grid.size // count.size)
            )
        )
        cells = levels[-1].children
    return levels


def decode_levels(levels: list[Level]) -> Array:
    """The dense cube of cell values, at the resolution of the last level."""
    grid = np.full((1, 1, 1), MIXED, np.uint8)
    for level in levels:
        grid = upsample_grid(grid, 2)
        grid[tuple(level.cells.T)] = level.values
    return grid


def upsample_grid(grid: Array, factor: int) -> Array:
    """Nearest-neighbor upsampling by `factor` along each axis."""
    return grid.repeat(factor, 0).repeat(factor, 1).repeat(factor, 2)
