"""Each sector's height profile: one entry for every cell that has a return, from near to far."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.ops.jit import inlined, kernel
from pt3_perception.terrain.polar_grid import (
    RING_CENTERS,
    RING_COUNT,
    RING_EDGES,
    SECTOR_COUNT,
    PolarPoints,
)
from pt3_perception.terrain.surface import GroundSurface

RANGE, Z, OBSTACLE_RANGE, LEVEL, RING = range(5)
"""An entry's columns: its lowest return, its nearest obstacle (inf if none), level and ring."""
BELOW, ON_GROUND, ABOVE = -1, 0, 1
"""The level of the lowest return, relative to the ground surface."""
_REFLECTION_SLOPE = 0.002  # a ray this close above nearer ground is the same beam, reflected


class Limits(NamedTuple):
    """The robot's and the sensor's dimensions in meters, in the leveled frame."""

    obstacle_height: float
    max_obstacle_height: float
    max_range: float
    seed_z: float
    """The ground under the robot."""
    eye_z: float
    """The origin of the rays."""


class Profiles(NamedTuple):
    entries: Array
    """(sectors, rings, 5) float32, of which the first `counts` of each sector are valid."""
    counts: Array


@kernel
def build_profiles(
    polar: PolarPoints, surface: GroundSurface, obstacle_ranges: Array, limits: Limits
) -> Profiles:
    """`obstacle_ranges` is per cell. Reflections and overhangs give no entry."""
    entries = np.empty((SECTOR_COUNT, RING_COUNT, 5), np.float32)
    counts, horizons = np.zeros(SECTOR_COUNT, np.int64), np.full(SECTOR_COUNT, -1e3, np.float32)
    for ring in range(RING_COUNT):
        if RING_EDGES[ring] > limits.max_range:
            break
        for sector in range(SECTOR_COUNT):
            cell = np.uint64(ring * SECTOR_COUNT + sector)
            start, end = polar.cell_starts[cell], polar.cell_starts[cell + np.uint64(1)]
            if start == end:
                continue
            r, z, level = surface.support_range[ring, sector], surface.support_z[ring, sector], 0
            if r == 0:
                ground_z, min_slope = surface.z[ring, sector], horizons[sector] + _REFLECTION_SLOPE
                min_z = ground_z - limits.obstacle_height
                r, z = _find_lowest_visible(polar.samples, start, end, min_z, min_slope, limits)
                if z - ground_z > limits.max_obstacle_height and obstacle_ranges[cell] == np.inf:
                    continue
                level = int(z - ground_z > limits.obstacle_height) - int(z < min_z)
                if r == 0:  # only the interpolated surface makes a return here an obstacle
                    r, z, level = RING_CENTERS[ring], ground_z, ABOVE
            if level == ON_GROUND and obstacle_ranges[cell] == np.inf:
                horizons[sector] = max(horizons[sector], (z - limits.eye_z) / r)
            entry = counts[sector]
            entries[sector, entry, RANGE], entries[sector, entry, Z] = r, z
            entries[sector, entry, OBSTACLE_RANGE] = obstacle_ranges[cell]
            entries[sector, entry, LEVEL], entries[sector, entry, RING] = level, ring
            counts[sector] = entry + 1
    return Profiles(entries, counts)


@inlined
def _find_lowest_visible(
    samples: Array, start: int, end: int, min_z: float, min_slope: float, limits: Limits
) -> tuple[np.float32, np.float32]:
    """Range and z of the lowest sample that is above `min_z` or the ray of slope `min_slope`."""
    lowest_r, lowest_z = np.float32(0), np.float32(np.inf)
    for row in range(start, end):
        r, z = samples[np.uint64(row), 0], samples[np.uint64(row), 1]
        is_lower = (z < lowest_z) & ((z > min_z) | (z > limits.eye_z + min_slope * r))
        lowest_r, lowest_z = (r, z) if is_lower else (lowest_r, lowest_z)
    return lowest_r, lowest_z


@inlined
def estimate_slope(entries: Array, index: int, stop: int, min_length: float) -> float:
    """The slope from entry `index` to the first one toward `stop` (exclusive) that is `min_length`
    m away. NaN if there is none before an obstacle.
    """
    for other in range(index, stop, 1 if stop > index else -1):
        length = entries[other, RANGE] - entries[index, RANGE]
        if entries[other, LEVEL] == ABOVE:
            break
        if abs(length) >= min_length:
            return float((entries[other, Z] - entries[index, Z]) / length)
    return np.nan
