"""Geometric detection of scenes unlike the streets that the networks were trained on."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.models.inputs.voxelizer import HEIGHT_COLUMN
from pt3_perception.ops.jit import kernel

NO_OPEN_GROUND_REASON = "it shows almost no open ground"

# Compile-time constants of `_summarize_cells`.
_CELL_SIZE, _CELL_COUNT = 0.75, 56  # m, and cells per side
_HEAD_HEIGHT, _MAX_CEILING_HEIGHT = 1.9, 15.0  # m above the ground
_ROOM_RADIUS = 13.0  # m


@dataclass(frozen=True)
class _OutdoorThresholds:
    max_point_count: int = 20_000
    """The scan is subsampled to this size."""
    max_ground_height: float = 0.3
    """Height (m) below which a cell is open ground."""
    min_open_fraction: float = 0.08
    """Of the observed cells."""
    max_ceiling_fraction: float = 0.2
    """Of the observed cells: those that are open, under a surface of one common height."""
    min_far_fraction: float = 0.002
    """Of the points: those beyond `_ROOM_RADIUS`."""


_OUTDOOR = _OutdoorThresholds()


def get_out_of_distribution_reason(points: Array) -> str:
    """Why the leveled `points` do not look like an outdoor scene; empty if they do."""
    points = points[:: len(points) // _OUTDOOR.max_point_count + 1]
    tops, ceilings, far_count = _summarize_cells(points)
    observed_count = (np.isfinite(tops) | np.isfinite(ceilings)).sum()
    ceilings = ceilings[np.isfinite(ceilings) & ~(tops > _OUTDOOR.max_ground_height)]
    histogram = np.bincount((ceilings / 0.15).astype(int), minlength=1)
    if np.convolve(histogram, np.ones(3)).max() > _OUTDOOR.max_ceiling_fraction * observed_count:
        return "there is a ceiling"
    if far_count < _OUTDOOR.min_far_fraction * len(points):
        return f"all of it lies within {_ROOM_RADIUS:g} m"
    open_count = (np.abs(tops) < _OUTDOOR.max_ground_height).sum()
    return NO_OPEN_GROUND_REASON if open_count < _OUTDOOR.min_open_fraction * observed_count else ""


@kernel
def _summarize_cells(points: Array) -> tuple[Array, Array, int]:
    """Per cell, the maximum height below `_HEAD_HEIGHT` and the minimum above it.

    Also returns the number of points beyond `_ROOM_RADIUS`.
    """
    tops, ceilings = np.full(_CELL_COUNT**2, -np.inf), np.full(_CELL_COUNT**2, np.inf)
    far_count = 0
    for i in range(len(points)):
        u = points[i, 0] / _CELL_SIZE + _CELL_COUNT / 2
        v = points[i, 1] / _CELL_SIZE + _CELL_COUNT / 2
        far_count += points[i, 0] ** 2 + points[i, 1] ** 2 > _ROOM_RADIUS**2
        if 0 <= u < _CELL_COUNT and 0 <= v < _CELL_COUNT:
            cell, height = int(u) * _CELL_COUNT + int(v), points[i, HEIGHT_COLUMN]
            if height < _HEAD_HEIGHT:
                tops[cell] = max(tops[cell], height)
            elif height < _MAX_CEILING_HEIGHT:
                ceilings[cell] = min(ceilings[cell], height)
    return tops, ceilings, far_count
