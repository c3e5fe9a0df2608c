"""Smooth random fields over the world's xy plane: ground elevation and surface texture."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.ndimage import fourier_gaussian

from pt3_perception.core.arrays import Array
from pt3_perception.ops.jit import inlined, kernel

GRID_SIZE = 256


class Field(NamedTuple):
    """A periodic function, interpolated bilinearly in a square `grid` indexed by x and then y."""

    grid: Array
    spacing: float = 1.0
    """Meters between grid nodes."""

    def sample(self, xy: Array) -> Array:
        """(N,) values at (N, 2) positions. Further columns are ignored."""
        return _sample_grid(self.grid, xy[:, 0] / self.spacing, xy[:, 1] / self.spacing)


def make_noise(rng: np.random.Generator, sigma: float) -> Array:
    """A periodic grid of unit variance: white noise blurred by a Gaussian of `sigma` nodes."""
    spectrum = np.fft.rfft2(rng.standard_normal((GRID_SIZE, GRID_SIZE)))
    spectrum[0, 0] = 0
    grid = np.fft.irfft2(fourier_gaussian(spectrum, sigma, GRID_SIZE))
    return np.asarray(grid / grid.std())


def make_hills(rng: np.random.Generator, sigma: float, slope: float) -> Array:
    """An elevation grid with 1 m spacing, whose slope along each axis has the RMS `slope`."""
    return np.asarray(make_noise(rng, sigma) * slope * sigma * np.sqrt(2))


def intersect_relief(relief: Field, origin: Array, directions: Array, max_range: float) -> Array:
    """(N,) ranges at which rays from `origin`, above `relief`, first meet it; inf if none does."""
    grid = relief.grid / relief.spacing
    max_slope = np.hypot(*(np.abs(np.roll(grid, 1, axis) - grid).max() for axis in (0, 1)))
    start, limit = origin / relief.spacing, max_range / relief.spacing
    ranges = _march_rays(grid, grid.max(), max_slope, start, directions, limit)
    return np.asarray(ranges * relief.spacing)


@kernel
def _march_rays(
    grid: Array, max_z: float, max_slope: float, origin: Array, directions: Array, max_range: float
) -> Array:
    """Step each ray as far as `max_slope` makes safe. Lengths are in grid nodes."""
    ranges = np.full(len(directions), np.inf)
    x, y, z = origin[0], origin[1], origin[2]
    for ray in range(len(directions)):
        dx, dy, dz = directions[ray, 0], directions[ray, 1], directions[ray, 2]
        distance, clearance = 0.0, z - _interpolate(grid, x, y)
        while distance < max_range and dz < max_slope and (dz < 0 or z + distance * dz < max_z):
            step = max(clearance / (max_slope - dz), 0.5 + 0.05 * distance)
            distance, previous = distance + step, clearance
            clearance = z + distance * dz - _interpolate(grid, x + distance * dx, y + distance * dy)
            if clearance <= 0:
                ranges[ray] = distance + step * clearance / (previous - clearance)
                break
    return ranges


@kernel
def _sample_grid(grid: Array, x: Array, y: Array) -> Array:
    values = np.empty(len(x))
    for index in range(len(x)):
        values[index] = _interpolate(grid, x[index], y[index])
    return values


@inlined
def _interpolate(grid: Array, x: float, y: float) -> float:
    row, column = int(np.floor(x)), int(np.floor(y))
    u, v = x - row, y - column
    row, column, next_row, next_column = (
        row % GRID_SIZE, column % GRID_SIZE, (row + 1) % GRID_SIZE, (column + 1) % GRID_SIZE
    )  # fmt: skip
    low = grid[row, column] * (1 - v) + grid[row, next_column] * v
    high = grid[next_row, column] * (1 - v) + grid[next_row, next_column] * v
    return float(low * (1 - u) + high * u)
