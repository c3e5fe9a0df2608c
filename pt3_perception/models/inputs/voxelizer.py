"""Voxelization of leveled points, for the compact sparse networks.

Points are (N, 5): x, y, z, height above the ground (m), and intensity or `NO_INTENSITY`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pt3_perception.ops.constants import get_constant
from pt3_perception.ops.keys import AXIS_BITS
from pt3_perception.ops.reference import Backend
from pt3_perception.ops.sites import Sites, Triple

HEIGHT_COLUMN, INTENSITY_COLUMN = 3, 4
NO_INTENSITY = -1.0
_GRID_ALIGNMENT = 16  # voxels: pooled grids do not move when the cloud's extent changes
SAMPLE_STRIDE = 8192
"""Voxels along x from one sample of a batch to the next, which no kernel spans."""
MAX_SAMPLES = (1 << AXIS_BITS) // SAMPLE_STRIDE - 1
REFERENCE_BACKEND = Backend()


@dataclass(frozen=True, eq=False)
class Voxels:
    """A sparse network's input."""

    features: Tensor
    """(sites, channels)."""
    sites: Sites
    rows: Tensor
    """(N,) row of each point's voxel: Pointcept's `inverse`."""
    corner: Tensor
    """(3,) position (m) of the minimum corner of voxel (0, 0, 0)."""


@dataclass(frozen=True)
class Voxelizer:
    """16 features per voxel, none of them its absolute x or y. Weights files store the fields."""

    cell: tuple[float, float, float]
    """Voxel size (m) along x, y and z."""
    reach: float
    """Maximum range (m) along each axis. Points beyond it are clamped to the outermost voxels."""
    heights: tuple[float, float] | None = None
    """If set, the minimum and maximum height (m) above the ground that `select_points` keeps.

    The grid is then fixed. Strided layers clip to a grid, so one that followed the cloud's extent
    would change the scores at its edge.
    """

    def select_points(self, points: Tensor, ops: Backend = REFERENCE_BACKEND) -> Tensor:
        """With `heights`: the points within it and `reach`, with z replaced by height. Else all."""
        if self.heights is None:
            return points
        x, y, _, height, _ = points.T
        is_inside = (height > self.heights[0]) & (height < self.heights[1])
        is_inside &= torch.maximum(x.abs(), y.abs()) < self.reach
        points = ops.select_points(points, is_inside)
        points[:, 2] = points[:, HEIGHT_COLUMN]
        return points

    def _get_index_range(self) -> tuple[Triple, Triple]:
        """The lowest aligned voxel index and the highest one that a point can have, per axis."""
        min_height, max_height = self.heights or (-self.reach, self.reach)
        x, y, z, max_x, max_y, max_z = (
            math.floor(limit / size)
            for limits in (
                (-self.reach, -self.reach, min_height),
                (self.reach, self.reach, max_height),
            )
            for limit, size in zip(limits, self.cell, strict=True)
        )
        return (x - x % _GRID_ALIGNMENT, y - y % _GRID_ALIGNMENT, z - z % _GRID_ALIGNMENT), (
            max_x,
            max_y,
            max_z,
        )

    def __call__(
        self,
        points: Tensor,
        ops: Backend,
        sample_index: Tensor | None = None,
        sample_count: int = 1,
    ) -> Voxels:
        """Voxelize (N, 5) selected points, with no size or value read back from the device.

        With the (N,) int64 `sample_index`, sample i lies `i * SAMPLE_STRIDE` voxels along x.
        """
        voxel_size = get_constant(self.cell, points)
        (min_index, max_index) = self._get_index_range()
        x, y, z = (high - low + 1 for low, high in zip(min_index, max_index, strict=True))
        if self.heights is None:
            min_xyz = ops.compute_bounds(points)[0, :3].clamp(-self.reach, self.reach)
            low = torch.floor(min_xyz / voxel_size).long() // _GRID_ALIGNMENT * _GRID_ALIGNMENT
        else:
            low = get_constant(min_index, points).long()
        keys = ops.compute_voxel_keys(
            points, low, voxel_size, get_constant(max_index, low) - low + 1
        )
        x, y = x + -x % _GRID_ALIGNMENT, y + -y % _GRID_ALIGNMENT
        if sample_index is not None:
            if x >= SAMPLE_STRIDE or sample_count > MAX_SAMPLES:
                raise ValueError(
                    f"a batch holds at most {MAX_SAMPLES} grids under {SAMPLE_STRIDE} voxels long, "
                    f"got sample_count={sample_count} and length {x}"
                )
            keys = keys + (sample_index * SAMPLE_STRIDE << 2 * AXIS_BITS)
            x += (sample_count - 1) * SAMPLE_STRIDE
        sites, rows = Sites.from_keys(keys, (x, y, z), ops)
        count, mean, variance = ops.compute_moments(points, rows, len(sites))
        mean, variance = mean.T.contiguous(), variance.T.contiguous()
        grid_coords = mean[:3] / voxel_size[:, None]
        height, intensity = mean[HEIGHT_COLUMN], mean[INTENSITY_COLUMN]
        distance = torch.hypot(mean[0], mean[1]) + 0.1
        has_intensity = (intensity >= 0).float()
        features = torch.stack(
            [
                *((grid_coords - grid_coords.floor()) * 2 - 1),
                (height * 5).clamp(-2, 2),
                (height / 2).clamp(-1, 3),
                (mean[2] / 3).clamp(-2, 3),
                mean[0] / distance,
                mean[1] / distance,
                torch.log(distance / 15),
                torch.log(count) / 2,
                ((variance[0] + variance[1]).sqrt() * (3 / self.cell[0])).clamp(max=3),
                (variance[2].sqrt() * (6 / self.cell[2])).clamp(max=3),
                (intensity - 0.5) * 5 * has_intensity,
                variance[INTENSITY_COLUMN].sqrt() * 10,
                has_intensity,
                torch.ones_like(count),
            ]
        )
        return Voxels(features.T.contiguous(), sites, rows, low * voxel_size)


SEGMENTER_VOXELIZER = Voxelizer((0.2, 0.2, 0.2), reach=400.0)
DETECTOR_VOXELIZER = Voxelizer((0.15, 0.15, 0.175), reach=80.0, heights=(0.15, 4.1))
