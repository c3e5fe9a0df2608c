"""Voxelization of one object: from a mesh, from points, or from a LiDAR's partial view."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from pt3_perception.core.arrays import Array
from pt3_perception.ops.jit import kernel
from pt3_perception.ops.octrees import sum_blocks


@dataclass(frozen=True)
class _PartialViewLimits:
    min_point_count: int = 200
    """Fewer points do not define a surface."""
    min_coverage: float = 0.45
    """Fraction of the box's side (length x height) in the silhouette: less is mostly occluded."""
    max_beam_spacing: float = 7 / 64
    """Fraction of the cube's edge. Narrower holes are between scan lines, and are closed."""


_PARTIAL_VIEW = _PartialViewLimits()


class Shape(NamedTuple):
    """An object as a cubic occupancy grid."""

    grid: Array
    """(n, n, n) booleans over x, y and z."""
    size: float
    """The cube's edge length, in the units of the input."""
    center: Array
    """(3,) center of the cube."""
    name: str = ""
    """The class name, or empty if unknown."""

    @property
    def xyz(self) -> Array:
        """(N, 3) centers of the occupied voxels."""
        return np.asarray(
            ((np.argwhere(self.grid) + 0.5) / len(self.grid) - 0.5) * self.size + self.center
        )

    def coarsened(self, side: int) -> Shape:
        """The shape at `side` voxels per axis. A voxel is occupied if any part of it is."""
        grid = self.grid
        while len(grid) > side:
            grid = sum_blocks(grid)
        return self._replace(grid=grid)


def recover_voxel_grid(xyz: Array, max_resolution: int) -> Shape | None:
    """The shape whose voxel centers are (N, 3) `xyz`.

    None unless the points lie on a regular lattice of at most `max_resolution` voxels per axis.
    """
    low, extent = xyz.min(axis=0), np.ptp(xyz, axis=0).max()
    spacings = np.diff(np.sort(xyz, axis=0), axis=0)
    voxel_size = spacings[spacings > 1e-3 * extent].min(initial=extent)
    if not extent or voxel_size < extent / (max_resolution - 0.5):
        return None
    grid_coords = (xyz - low) / (voxel_size := extent / round(extent / voxel_size))
    voxel_indices = grid_coords.round().astype(int)
    if np.abs(grid_coords - voxel_indices).max() > 0.02:
        return None
    resolution = 2 ** int(voxel_indices.max()).bit_length()
    offset = (resolution - 1 - voxel_indices.max(axis=0)) // 2
    grid = np.zeros((resolution,) * 3, bool)
    grid[tuple((voxel_indices + offset).T)] = True
    return Shape(
        grid, float(resolution * voxel_size), low + (resolution / 2 - 0.5 - offset) * voxel_size
    )


def _fit_to_cube(xyz: Array, resolution: int) -> tuple[Array, float, Array]:
    """`xyz` in voxel units of its bounding cube, and that cube's edge length and center."""
    low, high = xyz.min(axis=0), xyz.max(axis=0)
    size, center = float((high - low).max() * (1 + 1e-5) + 1e-9), (low + high) / 2
    return ((xyz - center) / size + 0.5) * resolution, size, center


def voxelize_points(xyz: Array, resolution: int) -> Shape:
    """The voxels that hold a point of (N, 3) `xyz`, and those that they enclose."""
    grid_coords, size, center = _fit_to_cube(xyz.astype(float), resolution)
    grid = np.zeros((resolution,) * 3, bool)
    grid[tuple(grid_coords.astype(int).T)] = True
    return Shape(ndimage.binary_fill_holes(grid), size, center)


def voxelize_mesh(xyz: Array, faces: Array, resolution: int) -> Shape:
    """The voxels that the (F, 3) triangles `faces` intersect, and those that they enclose."""
    grid_coords, size, center = _fit_to_cube(xyz[faces].reshape(-1, 3).astype(float), resolution)
    return Shape(
        ndimage.binary_fill_holes(_rasterize_triangles(grid_coords.reshape(-1, 3, 3), resolution)),
        size,
        center,
    )


@kernel
def _rasterize_triangles(triangles: Array, resolution: int) -> Array:
    """Mark the voxels of (F, 3, 3) `triangles` by sampling them at a third of a voxel."""
    grid = np.zeros((resolution, resolution, resolution), np.bool_)
    for row in range(len(triangles)):
        a, b, c = triangles[row, 0], triangles[row, 1], triangles[row, 2]
        line_count = int(3 * max(np.abs(b - a).max(), np.abs(c - a).max())) + 1
        width = np.abs(c - b).max()
        for line in range(line_count + 1):
            u = line / line_count
            step_count = int(3 * width * u) + 1
            for step in range(step_count + 1):
                v = u * step / step_count
                x = a[0] + u * (b[0] - a[0]) + v * (c[0] - b[0])
                y = a[1] + u * (b[1] - a[1]) + v * (c[1] - b[1])
                grid[int(x), int(y), int(a[2] + u * (b[2] - a[2]) + v * (c[2] - b[2]))] = True
    return grid


def voxelize_partial_view(xyz: Array, box_size: Array, resolution: int) -> Shape | None:
    """Complete a road user's points by mirroring them in y and filling between the two sides.

    `xyz` is (N, 3) in the box's frame, and `box_size` its length, width and height (m). None if the
    view is below `_PARTIAL_VIEW`'s minimums.
    """
    if len(xyz) < _PARTIAL_VIEW.min_point_count:
        return None
    grid_coords, size, center = _fit_to_cube(np.vstack([xyz, xyz * (1, -1, 1)]), resolution)
    half_widths = np.zeros((resolution, resolution))
    x, _, z = grid_coords.astype(int).T
    np.maximum.at(half_widths, (x, z), grid_coords[:, 1] - resolution / 2 + 0.5)
    closing_size = int(_PARTIAL_VIEW.max_beam_spacing * resolution)
    closed = ndimage.grey_closing(np.pad(half_widths, closing_size), closing_size)[
        closing_size:-closing_size, closing_size:-closing_size
    ]
    silhouette = ndimage.binary_fill_holes(closed > 0)
    area = silhouette.sum() * (size / resolution) ** 2
    if area < _PARTIAL_VIEW.min_coverage * box_size[0] * box_size[2]:
        return None
    nearest = ndimage.distance_transform_edt(
        closed == 0, return_distances=False, return_indices=True
    )
    smoothed = ndimage.gaussian_filter(closed[tuple(nearest)], 0.8) * silhouette
    return Shape(
        np.abs(np.arange(resolution) + 0.5 - resolution / 2)[:, None] < smoothed[:, None],
        size,
        center,
    )
