"""The input preparation of the authors' nuScenes checkpoints.

Points are x, y, z in the sensor's frame, intensity from 0 to 255, and the sweep's age in seconds.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from pt3_perception.models.inputs.voxelizer import REFERENCE_BACKEND, Voxels
from pt3_perception.ops.constants import get_constant
from pt3_perception.ops.reference import Backend
from pt3_perception.ops.sites import Sites, Triple

SENSOR_HEIGHT = 1.82  # meters above the road
TYPICAL_INTENSITY = 15.7  # mean(sqrt(intensity)) ** 2 of one real sweep
_MAX_GRID_SIZE = 2**16  # voxels: the authors' serialization has 16 bits per axis
_MAX_POINTS_PER_VOXEL = 10


def _find_voxels(coords: Tensor, low: Tensor, shape: Triple, ops: Backend) -> tuple[Sites, Tensor]:
    """The sites of (N, 3) integer-valued float32 `coords` minus `low`, and each point's row."""
    keys = ops.compute_voxel_keys(
        coords, low, get_constant((1, 1, 1), coords), get_constant(shape, low)
    )
    return Sites.from_keys(keys, shape, ops)


@dataclass(frozen=True)
class FirstPointVoxelizer:
    """PTv3's input: the first point of each voxel, on a grid from the cloud's minimum corner."""

    kind: Literal["first point"] = "first point"
    """Identifies this class in a weights file."""
    cell: tuple[float, float, float] = (0.05, 0.05, 0.05)
    """Voxel size (m) along x, y and z."""

    def __call__(self, points: Tensor, ops: Backend) -> Voxels:
        voxel_size = get_constant(self.cell, points)
        coords = torch.floor(points[:, :3] / voxel_size).clamp(
            -_MAX_GRID_SIZE // 2, _MAX_GRID_SIZE // 2 - 1
        )
        low = ops.compute_bounds(coords)[0].long()
        sites, rows = _find_voxels(
            coords, low, (_MAX_GRID_SIZE, _MAX_GRID_SIZE, _MAX_GRID_SIZE), ops
        )
        first_points = ops.average_first_rows(points, rows, len(sites), 1)
        return Voxels(
            first_points[:, :4] / get_constant((1, 1, 1, 255), points),
            sites,
            rows,
            low * voxel_size,
        )


@dataclass(frozen=True)
class SweepMeanVoxelizer:
    """LargeKernel3D's input: the mean of each voxel's first ten points, on a fixed grid.

    The authors also drop all voxels past 160,000, which would discard part of a dense scan.
    """

    kind: Literal["sweep means"] = "sweep means"
    """Identifies this class in a weights file."""
    cell: tuple[float, float, float] = (0.075, 0.075, 0.2)
    """Voxel size (m) along x, y and z."""
    corner: tuple[float, float, float] = (-54.0, -54.0, -5.0)
    """The grid's minimum corner (m)."""
    shape: tuple[int, int, int] = (1440, 1440, 40)
    """Voxels along x, y and z."""

    def _compute_coords(self, points: Tensor) -> Tensor:
        corner, voxel_size = get_constant(self.corner, points), get_constant(self.cell, points)
        return torch.floor((points[:, :3] - corner) / voxel_size)

    def select_points(self, points: Tensor, ops: Backend = REFERENCE_BACKEND) -> Tensor:
        """The (N, 5) `points` that are inside the grid."""
        coords = self._compute_coords(points)
        is_inside = (coords >= 0) & (coords < get_constant(self.shape, points))
        return ops.select_points(points, is_inside.all(dim=1))

    def __call__(self, points: Tensor, ops: Backend) -> Voxels:
        (x, y, z), low = self.shape, points.new_zeros(3, dtype=torch.int64)
        sites, rows = _find_voxels(self._compute_coords(points), low, (x, y, z + 1), ops)
        features = ops.average_first_rows(points, rows, len(sites), _MAX_POINTS_PER_VOXEL)
        return Voxels(features, sites, rows, get_constant(self.corner, points))
