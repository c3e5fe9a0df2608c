"""The classification of a scan's points as ground, obstacle, negative obstacle or overhang."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.terrain import GROUND, NEGATIVE_OBSTACLE, OBSTACLE, OVERHANG
from pt3_perception.models.inputs.voxelizer import HEIGHT_COLUMN
from pt3_perception.ops.jit import inlined, kernel
from pt3_perception.terrain.drops import END, LOWER_END, START
from pt3_perception.terrain.polar_grid import (
    RING_CENTERS,
    RING_COUNT,
    SECTOR_ANGLE,
    SECTOR_COUNT,
    compute_ring,
)
from pt3_perception.terrain.profiles import (
    LEVEL,
    OBSTACLE_RANGE,
    ON_GROUND,
    RANGE,
    RING,
    Limits,
    Profiles,
    Z,
    estimate_slope,
)
from pt3_perception.terrain.surface import GroundSurface


class _PointConfig(NamedTuple):
    """Lengths are in meters, and slopes are rise over run."""

    column_size: float = 0.1
    column_height: float = 0.8
    """A return up to this far above `obstacle_height` makes its column a wall's or a wheel's."""
    min_foot_height: float = 0.05
    """A point in such a column is the foot of the obstacle from this height, above the noise."""
    min_adjacent_foot_height: float = 0.11
    """The same, for a point in an adjacent column."""
    max_support_distance: float = 3.0
    """Farther from measured ground, the lowest returns of an obstacle are not taken for ground."""
    slope_length: float = 0.7
    slope_tolerance: float = 0.04
    """A step is the rise that exceeds the slopes before and after it by more than this."""
    max_step_length: float = 0.7
    """A step's face may be spread over the cells within this distance."""
    max_side_slope: float = 0.25
    max_obstacle_ground_probability: float = 0.5
    """Below it, a network's label makes an obstacle of a point that is raised, or under one."""


_POINT = _PointConfig()
_COLUMN_COUNT = 1024  # per side. The grid wraps around: a collision only lowers a threshold.
_NO_LIMIT, _ALL_OBSTACLES, _ALL_NEGATIVE = np.inf, -1e6, -np.inf


@inlined
def _get_column(coordinate: np.float32) -> np.int32:
    return np.int32(coordinate * np.float32(1 / _POINT.column_size) + np.float32(2**18))


@kernel
def locate_obstacles(
    points: Array, heights: Array, cells: Array, limits: Limits
) -> tuple[Array, Array]:
    """Per polar cell, its nearest obstacle's range (inf if none); and a bitmap of low columns."""
    ranges = np.full(RING_COUNT * SECTOR_COUNT, np.inf, np.float32)
    columns, mask = np.zeros((_COLUMN_COUNT, _COLUMN_COUNT // 8), np.uint8), _COLUMN_COUNT - 1
    min_height = np.float32(limits.obstacle_height)
    max_height = np.float32(limits.max_obstacle_height)
    for i in range(len(points)):
        if (heights[i] > min_height) & (heights[i] <= max_height):
            x, y = points[i, 0], points[i, 1]
            ranges[cells[i]] = min(ranges[cells[i]], x * x + y * y)
            u, v = np.uint32(_get_column(x) & mask), np.uint32(_get_column(y) & mask)
            is_low = heights[i] < min_height + np.float32(_POINT.column_height)
            columns[u, v >> np.uint32(3)] |= np.uint8(is_low) << (v & np.uint32(7))
    return np.sqrt(ranges), columns


@inlined
def _has_column_near(columns: Array, x: np.float32, y: np.float32, radius: int) -> bool:
    """Whether a column is set within `radius` columns of `x`, `y`."""
    bits, mask = 0, _COLUMN_COUNT - 1
    for u in range(_get_column(x) - radius, _get_column(x) + radius + 1):
        for v in range(_get_column(y) - radius, _get_column(y) + radius + 1):
            bits |= columns[u & mask, (v & mask) >> 3] >> (v & 7)
    return bool(bits & 1)


@kernel
def find_max_ground_z(
    profiles: Profiles, surface: GroundSurface, drops: Array, limits: Limits
) -> Array:
    """Per polar cell, the z above which a point is on top of a step that the surface follows.

    It is inf without a step, and -inf at the edge of a drop and below it.
    """
    max_z = np.full((RING_COUNT, SECTOR_COUNT), _NO_LIMIT, np.float32)
    for sector in range(SECTOR_COUNT):
        entries, count = profiles.entries[sector], profiles.counts[sector]
        for index in range(count):
            ring, z = int(entries[index, RING]), entries[index, Z]
            if surface.support_range[ring, sector] > 0:
                floor_z = min(
                    _find_floor_before(entries, count, index, limits.obstacle_height),
                    _find_floor_beside(surface, ring, sector),
                )
                if z > floor_z + limits.obstacle_height:
                    max_z[ring, sector] = floor_z + limits.obstacle_height
            elif surface.support_distance[ring, sector] > _POINT.max_support_distance:
                has_obstacle = entries[index, OBSTACLE_RANGE] < np.inf
                max_z[ring, sector] = _ALL_OBSTACLES if has_obstacle else _NO_LIMIT
        for drop in drops[sector]:
            if drop[END] > 0:
                end = RING_COUNT if drop[LOWER_END] == np.inf else compute_ring(drop[LOWER_END])
                first_ring = int(compute_ring(drop[START]))
                max_z[first_ring : max(int(end), first_ring + 1), sector] = _ALL_NEGATIVE
    return max_z.reshape(-1)


@inlined
def _find_floor_before(entries: Array, count: int, index: int, min_rise: float) -> float:
    """The z that the ground before entry `index` would reach there, without a step."""
    floor_z = np.inf
    for near in range(index - 1, -1, -1):
        distance = entries[index, RANGE] - entries[near, RANGE]
        if entries[near, LEVEL] != ON_GROUND or entries[near, OBSTACLE_RANGE] < np.inf:
            break
        if near < index - 1 and distance > _POINT.max_step_length:
            break
        if entries[index, Z] - entries[near, Z] > min_rise:
            before = estimate_slope(entries, near, -1, _POINT.slope_length)
            after = estimate_slope(entries, index, count, _POINT.slope_length)
            slope = max(before if before > 0 else 0.0, after if after > 0 else 0.0)
            floor_z = min(floor_z, entries[near, Z] + (slope + _POINT.slope_tolerance) * distance)
    return floor_z


@inlined
def _find_floor_beside(surface: GroundSurface, ring: int, sector: int) -> float:
    """The highest z that the ground of the adjacent sectors could reach, without a step."""
    floor_z = np.float32(np.inf)
    for side in (-1, 1):
        neighbor = np.uint64((sector + side) & (SECTOR_COUNT - 1))
        is_ground = surface.support_range[ring, neighbor] > 0
        floor_z = min(floor_z, surface.z[ring, neighbor] if is_ground else np.float32(np.inf))
    return float(floor_z + _POINT.max_side_slope * SECTOR_ANGLE * RING_CENTERS[ring])


@kernel
def classify_points(
    points: Array, heights: Array, cells: Array, columns: Array, max_ground_z: Array, limits: Limits
) -> Array:
    """(N,) uint8 `Terrain.ids` of the leveled `points`. A reflection under the ground is ground."""
    ids, min_height = np.empty(len(points), np.uint8), np.float32(limits.obstacle_height)
    max_height = np.float32(max(limits.max_obstacle_height, limits.obstacle_height))
    for i in range(len(points)):
        point_id = OBSTACLE if heights[i] > min_height else GROUND
        ids[i] = OVERHANG if heights[i] > max_height else point_id
    for i in range(len(points)):
        height, max_z = heights[i], max_ground_z[cells[i]]
        is_raised = height > np.float32(_POINT.min_foot_height)
        if (height > min_height) | ((max_z == np.float32(_NO_LIMIT)) & (not is_raised)):
            continue
        if points[i, 2] > max_z:
            ids[i] = NEGATIVE_OBSTACLE if max_z == _ALL_NEGATIVE else OBSTACLE
        elif is_raised:
            radius = int(height > _POINT.min_adjacent_foot_height)
            is_foot = _has_column_near(columns, points[i, 0], points[i, 1], radius)
            ids[i] = OBSTACLE if is_foot else GROUND
    return ids


@kernel
def add_labeled_obstacles(
    ids: Array, points: Array, columns: Array, ground_probabilities: Array
) -> None:
    """In `ids`, turn ground points into obstacles by a network's label, if raised or under one.

    Open, flat ground stays ground, so that a network's error cannot block a road.
    """
    for i in range(len(ids)):
        if (ids[i] == GROUND) & (ground_probabilities[i] < _POINT.max_obstacle_ground_probability):
            is_under = _has_column_near(columns, points[i, 0], points[i, 1], 0)
            is_raised = points[i, HEIGHT_COLUMN] > _POINT.min_foot_height
            ids[i] = OBSTACLE if is_under or is_raised else GROUND
