"""The polar grid around the sensor. A sector holds the rays of one bearing, from near to far."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.ops.jit import inlined, kernel

SECTOR_COUNT, RING_COUNT = 256, 112
"""Sector 0 starts at a bearing of -pi. The sector count is a power of two, for wrapping."""
SECTOR_ANGLE = 2 * np.pi / SECTOR_COUNT
# ring = _RING_SCALE * range / (range + _RING_RANGE): 0.2 m wide at first, 1.2 m at 40 m.
_RING_SCALE, _RING_RANGE = 140.0, 30.0
_HALF_RINGS = np.arange(2 * RING_COUNT + 1) / 2
_HALF_RING_RANGES = (_RING_RANGE * _HALF_RINGS / (_RING_SCALE - _HALF_RINGS)).astype(np.float32)
RING_EDGES, RING_CENTERS = _HALF_RING_RANGES[::2].copy(), _HALF_RING_RANGES[1::2].copy()
"""Horizontal ranges (m). The last ring also holds all points beyond its edge, at 120 m."""
SECTOR_BEARINGS = (np.arange(SECTOR_COUNT) + 0.5) * SECTOR_ANGLE - np.pi
SECTOR_DIRECTIONS = np.array([np.cos(SECTOR_BEARINGS), np.sin(SECTOR_BEARINGS)])
"""(2, sectors) unit vectors."""


class PolarPoints(NamedTuple):
    """Leveled points, binned by cell. A cell's index is `ring * SECTOR_COUNT + sector`."""

    rings: Array
    """(N,) fractional ring coordinate, in the points' order."""
    sectors: Array
    """(N,) fractional sector coordinate."""
    cells: Array
    """(N,) cell index."""
    cell_starts: Array
    """(cells + 1,) each cell's first row in `samples`."""
    samples: Array
    """(N, 2) horizontal range and z (m), sorted by cell."""


@inlined
def compute_ring(horizontal_range: np.float32) -> np.float32:
    ring = np.float32(_RING_SCALE) * horizontal_range / (horizontal_range + np.float32(_RING_RANGE))
    return ring if ring < np.float32(RING_COUNT - 0.01) else np.float32(RING_COUNT - 0.01)


@inlined
def compute_sector(x: np.float32, y: np.float32) -> np.float32:
    """The fractional sector, by a polynomial arctangent (error 0.04 degrees) that vectorizes."""
    is_steep = abs(y) > abs(x)
    smaller, larger = (abs(x), abs(y)) if is_steep else (abs(y), abs(x))
    ratio = smaller / (larger + np.float32(1e-12))
    square = ratio * ratio
    angle = ratio * (
        np.float32(0.995354) + square * (np.float32(-0.288679) + square * np.float32(0.079331))
    )
    angle = np.float32(np.pi / 2) - angle if is_steep else angle
    angle = np.float32(np.pi) - angle if x < 0 else angle
    angle = -angle if y < 0 else angle
    sector = angle * np.float32(1 / SECTOR_ANGLE) + np.float32(SECTOR_COUNT / 2)
    sector = sector if sector > 0 else np.float32(0)
    return sector if sector < np.float32(SECTOR_COUNT - 0.01) else np.float32(SECTOR_COUNT - 0.01)


@kernel
def bin_points(points: Array) -> PolarPoints:
    """Sort the contiguous (N, 5) float32 `points` by cell, with a counting sort."""
    count, values = len(points), points.reshape(-1)
    rings, sectors = np.empty(count, np.float32), np.empty(count, np.float32)
    ranges, cells = np.empty(count, np.float32), np.empty(count, np.uint16)
    for i in range(count):
        x, y = values[5 * i], values[5 * i + 1]
        ranges[i] = np.sqrt(x * x + y * y)
        sectors[i] = compute_sector(x, y)
    for i in range(count):
        rings[i] = compute_ring(ranges[i])
        cells[i] = np.int32(rings[i]) * SECTOR_COUNT + np.int32(sectors[i])
    cell_starts = np.zeros(RING_COUNT * SECTOR_COUNT + 1, np.uint32)
    for i in range(count):
        cell_starts[cells[i]] += np.uint32(1)
    total = np.uint32(0)
    for cell in range(len(cell_starts)):
        total += cell_starts[cell]
        cell_starts[cell] = total
    samples = np.empty((count, 2), np.float32)
    flat_samples = samples.reshape(-1)
    for i in range(count):  # counts each cell's end down to its start
        row = np.uint64(cell_starts[cells[i]]) - np.uint64(1)
        cell_starts[cells[i]] = row
        flat_samples[row + row] = ranges[i]
        flat_samples[row + row + np.uint64(1)] = values[5 * i + 2]
    return PolarPoints(rings, sectors, cells, cell_starts, samples)


@kernel
def interpolate_polar(grid: Array, rings: Array, sectors: Array) -> Array:
    """(N,) bilinear samples of the (rings, sectors) `grid` at fractional coordinates."""
    samples, values = np.empty(len(rings), np.float32), grid.reshape(-1)
    last, row_length = np.float32(RING_COUNT - 1.001), np.uint32(SECTOR_COUNT)
    for i in range(len(rings)):
        u, v = rings[i] - np.float32(0.5), sectors[i] + np.float32(SECTOR_COUNT - 0.5)
        u = u if u > 0 else np.float32(0)
        u = u if u < last else last
        ring, sector = np.int32(u), np.int32(v)
        u, v = u - np.float32(ring), v - np.float32(sector)
        left = np.uint32(ring * SECTOR_COUNT + (sector & (SECTOR_COUNT - 1)))
        right = np.uint32(ring * SECTOR_COUNT + ((sector + 1) & (SECTOR_COUNT - 1)))
        near, far = values[left], values[left + row_length]
        near += v * (values[right] - near)
        far += v * (values[right + row_length] - far)
        samples[i] = near + u * (far - near)
    return samples


@kernel
def compute_polar_coordinates(points: Array) -> tuple[Array, Array]:
    """The fractional rings and sectors of (N, 2 or more) leveled `points`."""
    rings, sectors = np.empty(len(points), np.float32), np.empty(len(points), np.float32)
    for i in range(len(points)):
        x, y = np.float32(points[i, 0]), np.float32(points[i, 1])
        rings[i], sectors[i] = compute_ring(np.sqrt(x * x + y * y)), compute_sector(x, y)
    return rings, sectors
