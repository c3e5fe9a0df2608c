"""The occupancy grid: one scan's obstacles and free space, and what earlier scans showed.

Free space is kept for a short time where this scan has no returns. Occluded space is unknown.
"""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import invert_transform, make_yaw_transform
from pt3_perception.core.state import Stateful
from pt3_perception.core.terrain import FREE, UNKNOWN
from pt3_perception.ops.jit import kernel
from pt3_perception.terrain.free_space import BETWEEN_BEAMS, BLIND, MISSING
from pt3_perception.terrain.obstacle_cells import (
    COLUMN,
    FIELD_COUNT,
    NEVER_FREE,
    ROW,
    GridGeometry,
    Observation,
    mark_obstacles,
)
from pt3_perception.terrain.polar_grid import SECTOR_ANGLE, SECTOR_COUNT


class _MemoryConfig(NamedTuple):
    missing_timeout: float = 1.0
    """Seconds for which ground stays free while its returns are missing."""
    blind_timeout: float = 10.0
    """The same, under the lowest beam."""
    max_rest_distance: float = 0.01
    """Meters between two scans, within which the sensor is at rest."""
    max_climb: float = 0.5
    """Meters of vertical motion between two scans, beyond which the memory is of another floor."""


_MEMORY = _MemoryConfig()
_TICK = 0.05  # seconds per unit of the age of free space


def get_range_bin_count(cell_count: int) -> int:
    """The range bins of `Observation.visibility`: a power of two that covers the grid's corners."""
    return 1 << cell_count.bit_length()


@cache
def _make_polar_lookup(cell_count: int) -> Array:
    """(cell_count²,) index of each cell in the flattened visibility, for a grid with no yaw."""
    y, x = np.indices((cell_count, cell_count)).reshape(2, -1) + 0.5 - cell_count / 2
    sectors = ((np.arctan2(y, x) + np.pi) / SECTOR_ANGLE).astype(int) % SECTOR_COUNT
    indices = sectors * get_range_bin_count(cell_count) + np.hypot(x, y).astype(int)
    return np.asarray(indices, np.uint32)


class OccupancyFilter(Stateful):
    """A rolling grid. It follows the robot's motion along the ground, so ramps are unrolled."""

    state_attributes = ("_odom_from_sensor", "_planar_pose", "_free_ages", "_obstacles")

    def __init__(self, cell_count: int, resolution: float) -> None:
        self.cell_count, self.resolution = cell_count, resolution
        self.reset()

    def reset(self) -> None:
        self._odom_from_sensor: Array | None = None
        self._planar_pose = 0.0, 0.0, 0.0
        """The sensor's x and y from the grid's center, in cells, and its yaw."""
        self._obstacles = np.empty((0, FIELD_COUNT), np.float32)
        self.forget_free_space()

    def forget_free_space(self) -> None:
        self._free_ages = np.full((self.cell_count, self.cell_count), NEVER_FREE, np.uint8)

    def update(
        self, observation: Observation, odom_from_sensor: Array | None, interval: float
    ) -> tuple[Array, Array]:
        """Add a scan, `interval` s after the last. Returns the values and `leveled_from_grid`.

        `odom_from_sensor` is the pose of the leveled axes at the sensor; None drops the memory.
        """
        is_at_rest = False
        if self._odom_from_sensor is None or odom_from_sensor is None:
            self.reset()
        else:
            motion = invert_transform(self._odom_from_sensor) @ odom_from_sensor
            is_at_rest = math.hypot(*motion[:2, 3]) < _MEMORY.max_rest_distance
            self._move(motion)
        self._odom_from_sensor, (x, y, yaw) = odom_from_sensor, self._planar_pose
        x, y = x + self.cell_count / 2, y + self.cell_count / 2
        values, self._free_ages = _mark_free_space(
            observation.visibility,
            _make_polar_lookup(self.cell_count),
            round(-yaw / SECTOR_ANGLE) % SECTOR_COUNT,
            self._free_ages,
            min(max(round(interval / _TICK), 1), NEVER_FREE),
        )
        geometry = GridGeometry(self.resolution, math.cos(yaw), math.sin(yaw), x, y, is_at_rest)
        self._obstacles = mark_obstacles(
            (values, self._free_ages), observation, geometry, self._obstacles, interval
        )
        origin = x * self.resolution, y * self.resolution, -observation.limits.seed_z
        return values, invert_transform(make_yaw_transform(yaw, origin))

    def _move(self, motion: Array) -> None:
        """Shift the memory by whole cells; `motion` is the 4x4 `previous_sensor_from_sensor`."""
        (x, y, yaw), (forward, left, climb) = self._planar_pose, motion[:3, 3].tolist()
        distance = math.hypot(forward, left) / self.resolution
        if not (distance < self.cell_count / 2 and abs(climb) < _MEMORY.max_climb):
            self.reset()
            return
        heading = yaw + math.atan2(left, forward)
        x, y = x + distance * math.cos(heading), y + distance * math.sin(heading)
        rows, columns = round(y), round(x)
        self._planar_pose = x - columns, y - rows, yaw + math.atan2(motion[1, 0], motion[0, 0])
        self._obstacles = self._obstacles.copy()  # a saved state aliases it
        self._obstacles[:, ROW] -= rows
        self._obstacles[:, COLUMN] -= columns

        def get_overlap(shift: int) -> slice:
            return slice(max(shift, 0), self.cell_count + min(shift, 0))

        ages = self._free_ages[get_overlap(rows), get_overlap(columns)]
        self.forget_free_space()
        self._free_ages[get_overlap(-rows), get_overlap(-columns)] = ages


@kernel
def _mark_free_space(
    visibility: Array, lookup: Array, sector_shift: int, previous_ages: Array, elapsed_ticks: int
) -> tuple[Array, Array]:
    """The grid's values without obstacles, and each cell's ticks since it was observed free."""
    values, ages = np.empty(previous_ages.shape, np.int8), np.empty_like(previous_ages)
    flat_values, flat_ages, states = values.reshape(-1), ages.reshape(-1), visibility.reshape(-1)
    flat_previous = previous_ages.reshape(-1)
    shift, mask = np.uint32(sector_shift * visibility.shape[1]), np.uint32(len(states) - 1)
    for i in range(len(lookup)):
        flat_ages[i] = states[(lookup[i] + shift) & mask]
    elapsed, oldest = np.uint8(elapsed_ticks), np.uint8(NEVER_FREE - elapsed_ticks)
    for i in range(len(lookup)):  # separate from the gather, so that it vectorizes
        state, age = flat_ages[i], np.uint8(min(flat_previous[i], oldest) + elapsed)
        is_recent = (state == MISSING) & (age <= np.uint8(_MEMORY.missing_timeout / _TICK))
        is_recent |= (state == BLIND) & (age <= np.uint8(_MEMORY.blind_timeout / _TICK))
        flat_values[i] = FREE if is_recent | (state >= BETWEEN_BEAMS) else UNKNOWN
        flat_ages[i] = np.uint8(0) if state >= BETWEEN_BEAMS else age
    return values, ages
