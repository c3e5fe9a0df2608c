"""An occupancy grid as a 2D planner reads it: aligned with another frame, or as a laser scan."""

from __future__ import annotations

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.terrain import FREE, OCCUPIED, UNKNOWN, OccupancyGrid
from pt3_perception.ops.jit import kernel

BEARING_COUNT = 720
_MIN_UP_COSINE = 0.5  # a frame whose z is over 60 degrees from the ground's normal is not upright


def is_upright(grid: OccupancyGrid, frame_from_scan: Array) -> bool:
    """Whether the grid can be projected onto the xy plane of that frame."""
    return bool((frame_from_scan @ grid.scan_from_grid)[2, 2] > _MIN_UP_COSINE)


def align_grid(grid: OccupancyGrid, frame_from_scan: Array) -> tuple[Array, Array]:
    """Resample `grid` along the axes of an upright frame. No occupied cell is lost.

    Returns:
        The values, and the (3,) position of their origin, whose x and y are on the frame's lattice.
    """
    frame_from_grid, half_size = frame_from_scan @ grid.scan_from_grid, len(grid.values) / 2
    linear, translation = frame_from_grid[:2, :2], frame_from_grid[:2, 3] / grid.resolution
    corner = np.round(translation + linear @ (half_size, half_size) - half_size)
    forward = np.column_stack([linear, translation - corner])
    backward = np.linalg.inv(np.vstack([forward, (0, 0, 1)]))[:2]
    z = frame_from_grid[2] @ (half_size * grid.resolution, half_size * grid.resolution, 0, 1)
    return _resample(grid.values, forward, backward.copy()), np.r_[corner * grid.resolution, z]


@kernel
def _resample(values: Array, forward: Array, backward: Array) -> Array:
    """`forward` is the 2x3 affine map from the cell coordinates of `values` to the result's."""
    size, aligned = len(values), np.full_like(values, UNKNOWN)
    for row in range(size):
        for column in range(size):
            x = backward[0, 0] * (column + 0.5) + backward[0, 1] * (row + 0.5) + backward[0, 2]
            y = backward[1, 0] * (column + 0.5) + backward[1, 1] * (row + 0.5) + backward[1, 2]
            if min(x, y) >= 0 and max(x, y) < size:
                aligned[row, column] = values[np.uint32(y), np.uint32(x)]
    for row in range(size):
        for column in range(size):
            if values[row, column] == OCCUPIED:
                x = forward[0, 0] * (column + 0.5) + forward[0, 1] * (row + 0.5) + forward[0, 2]
                y = forward[1, 0] * (column + 0.5) + forward[1, 1] * (row + 0.5) + forward[1, 2]
                if min(x, y) >= 0 and max(x, y) < size:
                    aligned[np.uint32(y), np.uint32(x)] = OCCUPIED
    return aligned


def compute_ranges(grid: OccupancyGrid, frame_from_scan: Array) -> tuple[Array, float]:
    """The range to the nearest occupied cell at each bearing of an upright frame, from -pi.

    Returns:
        (`BEARING_COUNT`,) float32 meters, and the maximum range. As in REP 117, a bearing with no
        obstacle is inf. It is NaN if no free ground was observed there either.
    """
    frame_from_grid = frame_from_scan @ grid.scan_from_grid
    forward = np.column_stack([frame_from_grid[:2, :2], frame_from_grid[:2, 3] / grid.resolution])
    backward = np.linalg.inv(np.vstack([forward, (0, 0, 1)]))[:2]
    ranges = _cast_bearings(grid.values, forward, backward.copy()) * np.float32(grid.resolution)
    return ranges, len(grid.values) / 2 * grid.resolution


@kernel
def _cast_bearings(values: Array, forward: Array, backward: Array) -> Array:
    """As `compute_ranges`, in cells."""
    size, increment = len(values), 2 * np.pi / BEARING_COUNT
    ranges = np.full(BEARING_COUNT, np.nan, np.float32)
    for index in range(BEARING_COUNT):
        cos, sin = np.cos(index * increment - np.pi), np.sin(index * increment - np.pi)
        step_x = backward[0, 0] * cos + backward[0, 1] * sin
        step_y = backward[1, 0] * cos + backward[1, 1] * sin
        for distance in range(size // 2):
            x, y = backward[0, 2] + distance * step_x, backward[1, 2] + distance * step_y
            if min(x, y) >= 0 and max(x, y) < size and values[int(y), int(x)] == FREE:
                ranges[index] = np.inf
                break
    for row in range(size):
        for column in range(size):
            if values[row, column] == OCCUPIED:
                x = forward[0, 0] * (column + 0.5) + forward[0, 1] * (row + 0.5) + forward[0, 2]
                y = forward[1, 0] * (column + 0.5) + forward[1, 1] * (row + 0.5) + forward[1, 2]
                distance_cells, center = np.hypot(x, y), (np.arctan2(y, x) + np.pi) / increment
                if distance_cells >= size / 2:
                    continue
                # The cell covers all bearings within its half diagonal, so walls have no gaps.
                half_width = np.arctan2(np.sqrt(0.5), distance_cells) / increment
                for bearing in range(round(center - half_width), round(center + half_width) + 1):
                    if not ranges[bearing % BEARING_COUNT] <= distance_cells:
                        ranges[bearing % BEARING_COUNT] = distance_cells
    return ranges
