"""The plane under the robot, from which the ground surface is grown.

The dominant plane of a scan may be another floor, or may not exist on uneven ground. The nearest
flat returns in each sector show which plane the robot stands on.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.ops.jit import kernel
from pt3_perception.terrain.ground_rules import summarize_cell
from pt3_perception.terrain.plane import Plane, find_plane
from pt3_perception.terrain.polar_grid import (
    RING_COUNT,
    RING_EDGES,
    SECTOR_COUNT,
    SECTOR_DIRECTIONS,
    PolarPoints,
)
from pt3_perception.terrain.surface import Seed, make_seed

# Compile-time constants of the kernel, in meters.
_MIN_RANGE, _MAX_RANGE = 2.5, 24.0  # nearer returns may be from the vehicle's own roof
_MIN_PAIR_DISTANCE = 1.0


@dataclass(frozen=True)
class _SeedConfig:
    inlier_distance: float = 0.1
    """Meters from the plane."""
    min_sector_count: int = 8
    """Sectors that confirm the configured plane: 11 degrees, as a narrow ramp subtends."""
    sufficient_support: float = 0.5
    """With this `compute_support`, the dominant plane is the one under the robot."""
    min_local_support: float = 0.15
    local_support_ratio: float = 1.5
    """Factor by which a local plane's support must exceed the dominant plane's."""


_SEED = _SeedConfig()


@kernel
def _find_nearest_flat_returns(cell_starts: Array, samples: Array) -> Array:
    points = np.full((SECTOR_COUNT, 2, 3), np.nan, np.float32)
    for sector in range(SECTOR_COUNT):
        min_range, count = _MIN_RANGE, 0
        for ring in range(RING_COUNT):
            if count == 2 or RING_EDGES[ring] > _MAX_RANGE:
                break
            cell = ring * SECTOR_COUNT + sector
            if RING_EDGES[ring] >= min_range and cell_starts[cell] < cell_starts[cell + 1]:
                r, z, is_vertical = summarize_cell(cell_starts, samples, ring, sector, -1e9)
                if not is_vertical:
                    x, y = SECTOR_DIRECTIONS[0, sector], SECTOR_DIRECTIONS[1, sector]
                    points[sector, count] = r * x, r * y, z
                    min_range, count = r + _MIN_PAIR_DISTANCE, count + 1
    return points


def find_nearest_flat_returns(polar: PolarPoints) -> Array:
    """(sectors, 2, 3) float32 points: each sector's two nearest flat cells; NaN where absent."""
    return _find_nearest_flat_returns(polar.cell_starts, polar.samples)


def _find_inliers(plane: Plane, flat_returns: Array) -> Array:
    """(2, sectors) mask of the first and second `flat_returns` that lie on `plane`."""
    distances = np.abs(flat_returns.reshape(-1, 3) @ plane.normal + plane.offset)
    return np.asarray(distances < _SEED.inlier_distance).reshape(-1, 2).T


def compute_support(plane: Plane, flat_returns: Array) -> float:
    """Of the sectors that have two `flat_returns`, the fraction in which both lie on `plane`."""
    first, second = _find_inliers(plane, flat_returns)
    pair_count = int(np.count_nonzero(~np.isnan(flat_returns[:, 1, 2])))
    return float(np.count_nonzero(first & second) / max(pair_count, 1))


def find_local_plane(flat_returns: Array) -> Plane | None:
    """The plane through the most `flat_returns`, for a scan that has no dominant one."""
    pairs = flat_returns[~np.isnan(flat_returns[:, 1, 2])]
    return find_plane(np.pad(pairs.reshape(-1, 3), ((0, 0), (0, 2))))


def is_separate_floor(plane: Plane, dominant: Plane, flat_returns: Array) -> bool:
    """Whether returns lie on `plane` that are neither on `dominant` nor an obstacle on it."""
    is_exclusive = _find_inliers(plane, flat_returns)[0]
    is_exclusive &= ~_find_inliers(dominant, flat_returns).any(axis=0)
    return bool(np.count_nonzero(is_exclusive) >= _SEED.min_sector_count)


def combine_planes(plane: Plane, dominant: Plane, flat_returns: Array) -> Seed:
    """Start from `plane`, under the robot, except in the sectors that begin on `dominant`."""
    own, other = make_seed(plane), make_seed(dominant)
    is_dominant = _find_inliers(dominant, flat_returns)[0]
    return own._replace(starts=np.where(is_dominant, other.starts, own.starts))


def choose_seed(flat_returns: Array, dominant: Plane, configured: Plane | None) -> Seed:
    """`configured` is the plane under the robot from TF or the `sensor_height` setting."""
    if configured is not None:
        if is_separate_floor(configured, dominant, flat_returns):
            return combine_planes(configured, dominant, flat_returns)
        return make_seed(dominant)
    support = compute_support(dominant, flat_returns)
    local = None if support >= _SEED.sufficient_support else find_local_plane(flat_returns)
    min_support = max(_SEED.local_support_ratio * support, _SEED.min_local_support)
    if local is None or compute_support(local, flat_returns) < min_support:
        return make_seed(dominant)
    return make_seed(local)
