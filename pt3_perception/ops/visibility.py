"""The free space that a scan observes: evidence against a pose, or that an object has moved."""

from __future__ import annotations

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.ops.jit import inlined, kernel

FREE, UNKNOWN, OCCUPIED = -1, 0, 1
_DEFAULT_SENSOR_HEIGHT = 1.7  # m

# Compile-time constants of the kernels.
_PIXEL_ANGLE = np.radians(1.0)
_ROW_COUNT, _COLUMN_COUNT = 188, 360
_MAX_BEAM_SPACING = 3  # rows that are searched for the beams above and below a pixel
_RANGE_TOLERANCE = 0.6  # m, plus 2% of the range


class VisibilityImage:
    """Range image of a leveled scan: the nearest return in each direction."""

    def __init__(self, points: Array, sensor_height: float) -> None:
        # A cloud in the robot's frame has its origin on the ground, and its sensor elsewhere.
        self._sensor_height = sensor_height if sensor_height > 0.3 else _DEFAULT_SENSOR_HEIGHT
        self._ranges = _render_ranges(np.ascontiguousarray(points, np.float32), self._sensor_height)

    def classify_points(self, points: Array) -> Array:
        """(N,) occupancy of (N, 3) `points` in the scan's leveled frame.

        FREE if all neighboring rays pass the point, OCCUPIED if one ends there, otherwise UNKNOWN.
        """
        points = np.ascontiguousarray(points, np.float32)
        return _classify_points(self._ranges, points, self._sensor_height)


@inlined
def _project_point(points: Array, i: int, sensor_height: float) -> tuple[int, int, float]:
    """Row, column and range (m) of point `i`."""
    x, y, z = points[i, 0], points[i, 1], points[i, 2] - sensor_height
    radius = np.sqrt(x * x + y * y)
    row = np.arctan2(z, radius) / _PIXEL_ANGLE + _ROW_COUNT / 2
    column = np.arctan2(y, x) / _PIXEL_ANGLE + _COLUMN_COUNT
    return int(row), int(column) % _COLUMN_COUNT, np.sqrt(radius * radius + z * z)


@kernel
def _render_ranges(points: Array, sensor_height: float) -> Array:
    """Minimum range per pixel, dilated by one column; inf where there is no return."""
    ranges = np.full((_ROW_COUNT, _COLUMN_COUNT), np.inf, np.float32)
    for i in range(len(points)):
        row, column, depth = _project_point(points, i, sensor_height)
        for neighbor in (column - 1, column, (column + 1) % _COLUMN_COUNT):
            ranges[row, neighbor] = min(ranges[row, neighbor], depth)
    return ranges


@kernel
def _classify_points(ranges: Array, points: Array, sensor_height: float) -> Array:
    occupancy = np.zeros(len(points), np.int8)
    for i in range(len(points)):
        row, column, depth = _project_point(points, i, sensor_height)
        above = below = np.inf
        for offset in range(_MAX_BEAM_SPACING, 0, -1):
            above = ranges[row + offset, column] if ranges[row + offset, column] < np.inf else above
            below = ranges[row - offset, column] if ranges[row - offset, column] < np.inf else below
        center, tolerance = ranges[row, column], _RANGE_TOLERANCE + 0.02 * depth
        if min(abs(center - depth), abs(above - depth), abs(below - depth)) < tolerance:
            occupancy[i] = OCCUPIED
        # With no return above (the top beam, or open sky), the point's own pixel must have one.
        elif min(center, above, below) > depth and below < np.inf and min(center, above) < np.inf:
            occupancy[i] = FREE
    return occupancy
