"""The occupied cells of the grid: those observed in one scan, and those kept from earlier scans.

A scan does not show what lies between its beams or under the lowest one, so an obstacle is kept
until a ray passes through it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.terrain import OBSTACLE, OCCUPIED, UNKNOWN
from pt3_perception.ops.jit import kernel
from pt3_perception.terrain.blockage import COVER_RANGE
from pt3_perception.terrain.drops import END, LOWER_END, START, is_ramp_behind
from pt3_perception.terrain.free_space import BETWEEN_BEAMS, BLIND, MEASURED, OCCLUDED
from pt3_perception.terrain.polar_grid import (
    RING_COUNT,
    SECTOR_ANGLE,
    SECTOR_BEARINGS,
    SECTOR_COUNT,
    compute_ring,
    compute_sector,
)
from pt3_perception.terrain.profiles import RANGE, Limits, Profiles, Z


class _MemoryConfig(NamedTuple):
    timeout: float = 10.0
    """Seconds. Under the lowest beam and within `near_range` m, obstacles have no timeout."""
    near_range: float = 2.0
    stray_radius: int = 2
    """Cells. A return with no other within it is dust, or the mix of two surfaces at an edge."""
    stray_timeout: float = 0.35
    """Seconds for which it is kept for a second return, as a sparse sensor's obstacles need."""
    min_ray_length: float = 0.3
    """Meters that a ray must reach beyond an obstacle, to have passed through it."""
    ray_margin: float = 0.02
    """Meters below an obstacle's highest return, from which a ray passes through it. From a sensor
    at rest, the ray that hit it does too: then the margin is above that return."""


_MEMORY = _MemoryConfig()
ROW, COLUMN, _BOTTOM, _TOP, _AGE, _IS_CONFIRMED, FIELD_COUNT = range(7)
"""An obstacle's fields: its cell, the heights (m) of its lowest and highest return, its age (s),
and 1 once a second return has confirmed it."""
_EDGE_TOP, _HOLE_TOP = -1.0, -2.0  # the `_TOP` of a drop to a lower floor, and of a hole
_FOOT_RINGS = 3
NEVER_FREE = 255
"""The age of free space in a cell that was never observed free, or was occupied since."""


class Observation(NamedTuple):
    """One scan's evidence, in the leveled frame."""

    points: Array
    heights: Array
    ids: Array
    columns: Array
    drops: Array
    visibility: Array
    profiles: Profiles
    ground_z: Array
    max_ray_slope: float
    """The upper limit of the sensor's field of view."""
    limits: Limits


class GridGeometry(NamedTuple):
    """A point at x, y in the leveled frame is in cell `rotation @ (x, y) / resolution + center`."""

    resolution: float
    cos: float
    sin: float
    center_column: float
    center_row: float
    is_at_rest: bool
    """Whether the sensor is where it was at the previous scan."""


def mark_obstacles(
    grids: tuple[Array, Array],
    observation: Observation,
    geometry: GridGeometry,
    previous: Array,
    interval: float,
) -> Array:
    """Mark the observed obstacles, and those of `previous` that remain `interval` s later.

    `grids` are the values and the ages of free space. Returns the (M, `FIELD_COUNT`) obstacles.
    """
    (values, free_ages), eye_z = grids, observation.limits.eye_z
    edges, tops = _sample_edges(observation.drops, geometry.resolution / 2)
    capacity = min(values.size, len(observation.points) + len(edges) + len(previous))
    obstacles = np.empty((capacity, FIELD_COUNT), np.float32)
    indices = np.zeros(values.shape, np.uint32)  # each cell's row in `obstacles`, plus 1
    returns = observation.points, observation.heights, observation.ids
    count = _add_returns(obstacles, indices, 0, returns, geometry, eye_z)
    returns = edges, tops, np.full(len(edges), OBSTACLE, np.uint8)
    observed_count = _add_returns(obstacles, indices, count, returns, geometry, eye_z)
    kept, is_hidden = _filter_previous(
        obstacles, indices, previous, observation, geometry, interval
    )
    count = observed_count + len(kept)
    obstacles[observed_count:count] = kept
    _write_values(values, free_ages, obstacles[:count], indices, is_hidden)
    return obstacles[:count]


@kernel
def _sample_edges(drops: Array, spacing: float) -> tuple[Array, Array]:
    """(M, 5) points that cover the edges of `drops`, and the (M,) `_TOP` of each."""
    capacity = 0
    for drop in drops.reshape(-1, 4):
        angle_count = int(np.ceil(drop[END] * SECTOR_ANGLE / spacing))
        capacity += angle_count * (int((drop[END] - drop[START]) / spacing) + 1)
    points, tops, count = np.zeros((capacity, 5), np.float32), np.empty(capacity, np.float32), 0
    for sector in range(SECTOR_COUNT):
        for drop in drops[sector]:
            angle_count = int(np.ceil(drop[END] * SECTOR_ANGLE / spacing))
            for angle_index in range(angle_count):
                angle = SECTOR_BEARINGS[sector]
                angle += SECTOR_ANGLE * ((angle_index + 0.5) / angle_count - 0.5)
                cos, sin = np.cos(angle), np.sin(angle)
                for index in range(int((drop[END] - drop[START]) / spacing) + 1):
                    r, is_hole = drop[START] + (index + 1) * spacing, drop[LOWER_END] < np.inf
                    if count < capacity:
                        points[count, 0], points[count, 1] = r * cos, r * sin
                        is_hole &= drop[START] < drop[LOWER_END]
                        tops[count], count = _HOLE_TOP if is_hole else _EDGE_TOP, count + 1
    return points[:count], tops[:count]


@kernel
def _add_returns(
    obstacles: Array,
    indices: Array,
    count: int,
    returns: tuple[Array, Array, Array],
    geometry: GridGeometry,
    eye_z: float,
) -> int:
    """Add the obstacles among `returns` (points, heights, ids) from row `count`; return the end."""
    (points, heights, ids), size = returns, np.float32(len(indices))
    cos = np.float32(geometry.cos / geometry.resolution)
    sin = np.float32(geometry.sin / geometry.resolution)
    center_column, center_row = np.float32(geometry.center_column), np.float32(geometry.center_row)
    for i in range(len(ids)):
        if ids[i] != OBSTACLE:
            continue
        x, y, z, height = points[i, 0], points[i, 1], points[i, 2] - np.float32(eye_z), heights[i]
        column, row = cos * x - sin * y + center_column, sin * x + cos * y + center_row
        is_inside = (row >= 0) & (row < size) & (column >= 0) & (column < size)
        if is_inside & (x * x + y * y + z * z > np.float32(COVER_RANGE**2)):
            u, v = np.uint32(row), np.uint32(column)
            if indices[u, v] == 0:
                index = np.uint64(count)
                obstacles[index, ROW], obstacles[index, COLUMN], obstacles[index, _AGE] = u, v, 0
                obstacles[index, _BOTTOM] = obstacles[index, _TOP] = height
                obstacles[index, _IS_CONFIRMED] = height <= _EDGE_TOP
                indices[u, v] = count = count + 1
            else:
                index = np.uint64(indices[u, v]) - np.uint64(1)
                obstacles[index, _BOTTOM] = min(obstacles[index, _BOTTOM], height)
                obstacles[index, _TOP] = max(obstacles[index, _TOP], height)
                obstacles[index, _IS_CONFIRMED] = 1
    return count


@kernel
def _filter_previous(
    observed: Array,
    indices: Array,
    previous: Array,
    observation: Observation,
    geometry: GridGeometry,
    interval: float,
) -> tuple[Array, Array]:
    """The `previous` obstacles that this scan neither observes nor disproves; and which are hidden.

    One that is observed again confirms its row of `observed`.
    """
    kept, is_hidden, count = np.empty_like(previous), np.empty(len(previous), np.bool_), 0
    visibility, ground_z, limits = observation.visibility, observation.ground_z, observation.limits
    entries, entry_counts = observation.profiles
    margin = _MEMORY.ray_margin if geometry.is_at_rest else -_MEMORY.ray_margin
    for i in range(len(previous)):
        u, v, top = int(previous[i, ROW]), int(previous[i, COLUMN]), previous[i, _TOP]
        if min(u, v) < 0 or max(u, v) >= len(indices):
            continue
        if indices[u, v]:
            observed[indices[u, v] - 1, _IS_CONFIRMED] = 1
            continue
        column, row = v + 0.5 - geometry.center_column, u + 0.5 - geometry.center_row
        x = np.float32((geometry.cos * column + geometry.sin * row) * geometry.resolution)
        y = np.float32((geometry.cos * row - geometry.sin * column) * geometry.resolution)
        r, sector = np.sqrt(x * x + y * y), np.uint32(compute_sector(x, y))
        state, age = visibility[sector, np.uint32(r / geometry.resolution)], previous[i, _AGE]
        is_confirmed = previous[i, _IS_CONFIRMED] > 0
        is_near = state == BLIND or r < _MEMORY.near_range
        age = 0.0 if is_confirmed and is_near else age + interval
        is_kept = age < (_MEMORY.timeout if is_confirmed else _MEMORY.stray_timeout)
        # A lower beam on the obstacle's foot lifts the surface there, but not on both sides of it.
        ring = min(max(int(compute_ring(r)), _FOOT_RINGS), RING_COUNT - 1 - _FOOT_RINGS)
        around_z = (ground_z[ring - _FOOT_RINGS, sector] + ground_z[ring + _FOOT_RINGS, sector]) / 2
        eye_height = limits.eye_z - min(ground_z[ring, sector], around_z)
        if top <= _EDGE_TOP:
            is_kept &= state != MEASURED and (state != BETWEEN_BEAMS or top == _HOLE_TOP)
            if is_kept and top == _EDGE_TOP:  # from afar, a steep ramp is hidden as a drop is
                is_kept = not is_ramp_behind(entries[sector], entry_counts[sector], r, limits)
        elif previous[i, _BOTTOM] - eye_height <= observation.max_ray_slope * r:  # it is in view
            max_slope = (max(top, limits.obstacle_height) + margin - eye_height) / r
            for entry in range(entry_counts[sector] - 1, -1, -1):
                end_range = entries[sector, np.uint64(entry), RANGE]
                if end_range < r + _MEMORY.min_ray_length:
                    break
                is_kept &= (
                    entries[sector, np.uint64(entry), Z] - limits.eye_z > max_slope * end_range
                )
        if is_kept:
            for field in range(FIELD_COUNT):
                kept[count, field] = age if field == _AGE else previous[i, field]
            # It may have moved on behind the occluder, as the cells behind a passing car do.
            is_hidden[count], count = state == OCCLUDED and top > _EDGE_TOP, count + 1
    return kept[:count], is_hidden[:count]


@kernel
def _write_values(
    values: Array, free_ages: Array, obstacles: Array, indices: Array, is_hidden: Array
) -> None:
    """Mark the confirmed `obstacles`: the observed ones, and then a row for each of `is_hidden`."""
    observed_count, radius = len(obstacles) - len(is_hidden), _MEMORY.stray_radius
    for i in range(observed_count, len(obstacles)):
        indices[int(obstacles[i, ROW]), int(obstacles[i, COLUMN])] = i + 1
    for i in range(len(obstacles)):
        u, v = int(obstacles[i, ROW]), int(obstacles[i, COLUMN])
        if i < observed_count and not obstacles[i, _IS_CONFIRMED]:
            count = 0
            for row in range(max(u - radius, 0), min(u + radius + 1, len(indices))):
                for column in range(max(v - radius, 0), min(v + radius + 1, len(indices))):
                    count += indices[np.uint64(row), np.uint64(column)] > 0
            obstacles[i, _IS_CONFIRMED] = count > 1
        if obstacles[i, _IS_CONFIRMED]:
            is_unknown = i >= observed_count and is_hidden[i - observed_count]
            values[u, v], free_ages[u, v] = UNKNOWN if is_unknown else OCCUPIED, NEVER_FREE
