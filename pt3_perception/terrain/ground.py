"""The ground plane over time, and the height field that format 1 weights were trained on."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.state import StateDict, Stateful
from pt3_perception.ops.jit import kernel, parallel_kernel, prange
from pt3_perception.terrain import polar_grid
from pt3_perception.terrain.plane import (
    MAX_FRACTION_BELOW,
    Plane,
    compute_fraction_below,
    find_lowest_points,
    find_plane,
)

# Compile-time constants of the kernels.
_FIELD_CELL_SIZE, _FIELD_CELL_COUNT = 1.5, 140  # m, and cells per side
_MAX_SLOPE = 0.16  # rise over run of a steep road


@dataclass(frozen=True)
class _FilterConfig:
    gain: float = 0.5
    """Fraction by which the filtered plane moves to a nearby measurement."""
    max_missed_scans: int = 50
    """Scans for which the plane is kept while the ground is occluded."""


@dataclass(frozen=True)
class _HeightFieldConfig:
    passes: tuple[tuple[int, float], ...] = (
        (31, 0.6),
        (21, 0.4),
        (15, 0.3),
        (9, 0.2),
        (5, 0.15),
        (3, 0.1),
    )
    """Window (cells) and tolerance (m): coarse to fine, so that slopes are followed."""
    slope_weight: float = 0.3
    """Minimum weight of a cell above the field that a slope of `_MAX_SLOPE` can reach."""


_FILTER, _FIELD = _FilterConfig(), _HeightFieldConfig()


class GroundPlaneFilter(Stateful):
    """`find_plane` with a low-pass filter, which holds the plane while the ground is occluded."""

    state_attributes = ("_missed_scan_count",)

    def __init__(self) -> None:
        self._plane: Plane | None = None
        self._missed_scan_count = 0

    def __call__(self, points: Array) -> Plane | None:
        previous, plane = self._plane, find_plane(points, self._plane)
        if previous and plane and plane.is_near(previous):
            normal = previous.normal + _FILTER.gain * (plane.normal - previous.normal)
            offset = previous.offset + _FILTER.gain * (plane.offset - previous.offset)
            plane = Plane(normal / np.linalg.norm(normal), offset)
        elif (
            previous
            and plane is None
            and self._missed_scan_count < _FILTER.max_missed_scans
            and compute_fraction_below(points, previous) <= MAX_FRACTION_BELOW  # or TF has changed
        ):
            self._missed_scan_count += 1
            return previous
        self._plane, self._missed_scan_count = plane, 0
        return plane

    def state_dict(self) -> StateDict:
        return super().state_dict() | {"plane": vars(self._plane) if self._plane else None}

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        self._plane = Plane(**state["plane"]) if state["plane"] else None


def estimate_height_field(points: Array) -> Array:
    """The ground's z (m) on a grid around the origin, for `points` whose ground plane is z = 0."""
    lowest = find_lowest_points(points, _FIELD_CELL_SIZE, _FIELD_CELL_COUNT)[:, :, 2]
    is_observed = np.isfinite(lowest)
    is_reachable = (lowest <= _compute_slope_envelope(lowest) + 0.03)[is_observed]
    min_weights, lowest = is_reachable * np.float32(_FIELD.slope_weight), lowest[is_observed]
    field = np.zeros(is_observed.shape, np.float32)
    weight_grid, residual_grid = np.zeros_like(field), np.zeros_like(field)
    for window, tolerance in _FIELD.passes:
        residuals = lowest - field[is_observed]
        ratio, is_above = (residuals / tolerance) ** 2, residuals > 0
        # Objects are above the ground and common; reflections are below it and rare.
        weights = np.where(is_above, np.exp(-np.minimum(ratio, 30)), 1 / (1 + ratio / 4) ** 2)
        weights = np.maximum(weights, min_weights * is_above * (residuals < 6 * tolerance))
        weight_grid[is_observed], residual_grid[is_observed] = weights, weights * residuals
        field += _sum_windows(residual_grid, window) / (_sum_windows(weight_grid, window) + 0.5)
    return field


@kernel
def _compute_slope_envelope(lowest: Array) -> Array:
    """Upper bound on the ground's z in each cell, if its slope is at most `_MAX_SLOPE`."""
    bound, rise = lowest.copy(), np.float32(_MAX_SLOPE * _FIELD_CELL_SIZE)
    for _ in range(2):
        for row in range(1, len(bound)):
            for column in range(len(bound)):
                bound[row, column] = min(bound[row, column], bound[row - 1, column] + rise)
        for row in range(len(bound) - 2, -1, -1):
            for column in range(len(bound)):
                bound[row, column] = min(bound[row, column], bound[row + 1, column] + rise)
        bound = np.ascontiguousarray(bound.T)
    return bound


def _sum_windows(grid: Array, window: int) -> Array:
    """Unnormalized box filter of a square `grid`, mirrored at the edges. SciPy's is far slower."""
    return _sum_rows_transposed(_sum_rows_transposed(grid, window), window)


@kernel
def _sum_rows_transposed(grid: Array, window: int) -> Array:
    last, radius = len(grid) - 1, window // 2
    sums, running_sum = np.empty_like(grid), np.zeros(len(grid))
    for row in range(-radius, len(grid) + radius):
        leaving_row = row - window
        entering = grid[np.uint64(-1 - row if row < 0 else min(row, 2 * last + 1 - row))]
        for column in range(len(running_sum)):
            running_sum[column] += entering[column]
        if leaving_row >= -radius:
            leaving = grid[np.uint64(-1 - leaving_row if leaving_row < 0 else leaving_row)]
            for column in range(len(running_sum)):
                running_sum[column] -= leaving[column]
        if row >= radius:
            for column in range(len(running_sum)):
                sums[np.uint64(column), np.uint64(row - radius)] = running_sum[column]
    return sums


def interpolate_ground_height(height_field: Array, points: Array) -> Array:
    """(N,) z of the ground at the x and y of the leveled `points`, by bilinear interpolation.

    `height_field` is a `LeveledScan`'s: the surface's polar grid, or format 1's square one.
    """
    if height_field.shape == (_FIELD_CELL_COUNT, _FIELD_CELL_COUNT):
        return _interpolate_square_grid(height_field, points)
    return polar_grid.interpolate_polar(height_field, *polar_grid.compute_polar_coordinates(points))


@parallel_kernel
def _interpolate_square_grid(height_field: Array, points: Array) -> Array:
    z = np.empty(len(points), np.float32)
    center, last = np.float32(_FIELD_CELL_COUNT / 2 - 0.5), np.float32(_FIELD_CELL_COUNT - 1.001)
    scale, zero, one = np.float32(1 / _FIELD_CELL_SIZE), np.float32(0), np.uint32(1)
    for i in prange(len(points)):
        u = min(max(points[i, 0] * scale + center, zero), last)
        v = min(max(points[i, 1] * scale + center, zero), last)
        row, column = np.uint32(u), np.uint32(v)
        u, v = u - np.float32(row), v - np.float32(column)
        z0, z1 = height_field[row, column], height_field[row + one, column]
        z0 += v * (height_field[row, column + one] - z0)
        z1 += v * (height_field[row + one, column + one] - z1)
        z[i] = z0 + u * (z1 - z0)
    return z
