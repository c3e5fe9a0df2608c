"""Result types of the terrain analysis."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array

FREE, OCCUPIED, UNKNOWN = 0, 100, -1
"""The values of an `OccupancyGrid`, as in `nav_msgs`."""
INVALID, GROUND, OBSTACLE, NEGATIVE_OBSTACLE, OVERHANG = range(5)
"""The values of `Terrain.ids`."""


@dataclass(frozen=True, eq=False)
class OccupancyGrid:
    """A square grid on the ground, centered on the sensor."""

    values: Array
    """(rows, columns) int8: `FREE`, `OCCUPIED` or `UNKNOWN`. Columns run along the grid's x."""
    resolution: float
    """Meters per cell."""
    scan_from_grid: Array
    """4x4. The grid's origin is the outer corner of cell (0, 0), and its z axis is up."""

    def get_values(self, xyz: Array) -> Array:
        """(N,) values under (N, 3) points in the scan's frame; `UNKNOWN` outside the grid."""
        xy = (np.asarray(xyz) - self.scan_from_grid[:3, 3]) @ self.scan_from_grid[:3, :2]
        cells = xy / self.resolution
        is_inside = ((cells >= 0) & (cells < len(self.values))).all(axis=1)
        values = np.full(len(cells), UNKNOWN, np.int8)
        columns, rows = cells[is_inside].astype(int).T
        values[is_inside] = self.values[rows, columns]
        return values


class BlockedSector(NamedTuple):
    """The bearings from `start`, counterclockwise to `end`: radians in that LiDAR's own frame."""

    lidar_index: int
    start: float
    """In -pi..pi."""
    end: float
    """Greater than `start`, by at most 2 pi."""


@dataclass(frozen=True, eq=False)
class Terrain:
    """Where a robot can drive. Arrays of length N have a row for each row of the scan."""

    ids: Array
    """(N,) uint8: `INVALID`, `GROUND`, `OBSTACLE`, `NEGATIVE_OBSTACLE` or `OVERHANG`."""
    height: Array
    """(N,) meters above the ground surface; NaN for an invalid row."""
    drop_edges: Array
    """(M, 3) the last ground that was observed before each drop, in the scan's frame."""
    grid: OccupancyGrid
    blocked_sectors: tuple[BlockedSector, ...] = ()
    problems: tuple[str, ...] = ()
    """Faults of the sensor or its mounting. The result is still correct: see the grid."""

    @cached_property
    def ground(self) -> Array:
        """(N,) mask of the points within `obstacle_height` of the ground, and its reflections."""
        return np.asarray(self.ids == GROUND)

    @cached_property
    def obstacles(self) -> Array:
        """(N,) mask of all other valid points, including negative obstacles and overhangs."""
        return np.asarray(self.ids > GROUND)

    @cached_property
    def negative_obstacles(self) -> Array:
        """(N,) mask of the points at the edge of a drop, or below it."""
        return np.asarray(self.ids == NEGATIVE_OBSTACLE)

    @cached_property
    def overhangs(self) -> Array:
        """(N,) mask of the points above `max_obstacle_height`, which the grid leaves out."""
        return np.asarray(self.ids == OVERHANG)
