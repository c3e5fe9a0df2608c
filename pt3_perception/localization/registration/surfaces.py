"""The two inputs of ICP: a surfel map as the target, and a downsampled scan as the source."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import transform_points
from pt3_perception.localization.registration.surfels import (
    COLUMN_COUNT,
    PLANE,
    TYPE_COLUMN,
    SurfelGrid,
    find_nearest_voxels,
    fit_surfels,
)
from pt3_perception.models.inputs.voxelizer import HEIGHT_COLUMN
from pt3_perception.ops.downsampling import UNIFORM_WEIGHTS, accumulate_voxels, voxel_downsample

FINE_VOXEL_SIZE = 0.25
"""Resolution (m) of stored maps, and of scans before they are downsampled for ICP."""
PARALLEL_COSINE = 0.8
"""Two planes count as parallel if the cosine between their normals is larger."""


@dataclass(frozen=True)
class _ScanSampling:
    """Which voxels of a scan are used. The counts bound the time per scan."""

    max_ground_height: float = 0.3
    """Height (m) above the local ground that separates ground from non-ground voxels."""
    non_ground_count: int = 1600
    ground_count: int = 800
    verification_count: int = 800
    verification_range: float = 50.0
    """Range (m) of the verification points."""
    min_lever_arm: float = 1.0
    """Meters."""


_SAMPLING = _ScanSampling()


class SurfelMap:
    """Voxel means of `points` in any frame, each with a surfel that is fitted on first use."""

    def __init__(self, points: Array, voxel_size: float, weights: Array = UNIFORM_WEIGHTS) -> None:
        self.points, self.weights, table = accumulate_voxels(points, voxel_size, weights)
        self.voxel_size, self.surfels = (
            voxel_size,
            np.zeros((len(self.points), COLUMN_COUNT), np.float32),
        )
        self.grid: SurfelGrid = self.points, table, float(voxel_size), self.surfels

    def find_correspondences(self, points: Array, pose: Array) -> Array:
        """(N,) nearest voxel to each of `points` transformed by `pose`, or -1. Fits its surfel."""
        voxel_indices = find_nearest_voxels(self.grid, points, pose)
        fit_surfels(self.grid, voxel_indices)
        return voxel_indices

    def count_near_points(self, points: Array, pose: Array, max_distance: float) -> int:
        """How many of `points`, transformed by `pose`, have a match within `max_distance` (m)."""
        matches = find_nearest_voxels(self.grid, points, pose)
        offsets = transform_points(pose, points[matches >= 0, :3])
        offsets -= self.points[matches[matches >= 0], :3]
        return int((np.einsum("ij,ij->i", offsets, offsets) < max_distance**2).sum())

    @cached_property
    def coarse(self) -> SurfelMap:
        """The same map at twice the voxel size."""
        return SurfelMap(self.points, 2 * self.voxel_size)


class DownsampledScan:
    """A scan in any rigid frame that has the sensor at (0, 0, `sensor_height`).

    `fine_points` is (N, 4) at `FINE_VOXEL_SIZE`: x, y, z and the height above the local ground.
    With `has_ground`, z is the ground's normal; without, the height is ignored and may be absent.
    """

    def __init__(
        self,
        fine_points: Array,
        voxel_size: float,
        sensor_height: float,
        has_ground: bool = True,  # noqa: FBT001, FBT002
    ) -> None:
        self.fine_points, self.sensor_height = fine_points, float(sensor_height)
        self.has_ground, self.surfel_map = has_ground, SurfelMap(fine_points, voxel_size)
        points = self.surfel_map.points
        if has_ground:
            is_non_ground = points[:, HEIGHT_COLUMN] > _SAMPLING.max_ground_height
            self._non_ground_indices = np.flatnonzero(is_non_ground)
            ground_indices = np.flatnonzero(~is_non_ground)
            self.icp_indices = np.concatenate(
                [
                    subsample_evenly(self._non_ground_indices, _SAMPLING.non_ground_count),
                    subsample_evenly(ground_indices, _SAMPLING.ground_count),
                ]
            )
        else:
            self._non_ground_indices = np.arange(len(points))
            max_count = _SAMPLING.non_ground_count + _SAMPLING.ground_count
            self.icp_indices = subsample_evenly(self._non_ground_indices, max_count)
        # (M, 4): x, y, z and the height, which is infinite if unknown.
        self.icp_points = np.full((len(self.icp_indices), 4), np.inf, np.float32)
        column_count = 4 if has_ground else 3
        self.icp_points[:, :column_count] = points.take(self.icp_indices, axis=0)[:, :column_count]
        sample = self.icp_points[::8, :3]
        mean_range = float(np.sqrt((sample * sample).sum(axis=1)).sum()) / max(len(sample), 1)
        # The typical range (m), at which a rotation is compared with a translation.
        self.lever_arm = max(mean_range, _SAMPLING.min_lever_arm)
        self.direction_metric = np.array([1.0] * 3 + [self.lever_arm] * 3)

    @classmethod
    def from_points(
        cls, points: Array, voxel_size: float, sensor_height: float, *, has_ground: bool = True
    ) -> DownsampledScan:
        """`points` are at full resolution, with the columns of `fine_points` first."""
        fine_points = voxel_downsample(points[:, :4], FINE_VOXEL_SIZE)
        return cls(fine_points, voxel_size, sensor_height, has_ground)

    @cached_property
    def _sample_indices(self) -> Array:
        """An even sample of the voxels off the ground, whose surfels are then fitted."""
        points, indices = self.surfel_map.points, self._non_ground_indices
        squared_ranges = np.einsum("ij,ij->i", points[indices, :3], points[indices, :3])
        indices = indices[squared_ranges < _SAMPLING.verification_range**2]
        indices = subsample_evenly(indices, _SAMPLING.verification_count)
        fit_surfels(self.surfel_map.grid, indices)
        return indices

    @cached_property
    def dominant_normal(self) -> Array:
        """(3,) normal of the ground, or else of the most common planes."""
        if self.has_ground:
            return np.array([0.0, 0.0, 1.0])
        surfels = self.surfel_map.surfels[self._sample_indices]
        normals = surfels[surfels[:, TYPE_COLUMN] == PLANE, :3]
        return np.asarray(np.linalg.eigh(normals.T @ normals)[1][:, 2])

    @cached_property
    def verification_points(self) -> tuple[Array, Array]:
        """An even sample of the surfaces, and its surfels.

        Planes with the `dominant_normal` are left out: they fit any pose that slides along them.
        """
        indices, surfels = self._sample_indices, self.surfel_map.surfels
        indices = indices[~is_parallel_plane(surfels[indices], self.dominant_normal)]
        return self.surfel_map.points[indices], surfels[indices]


def is_parallel_plane(surfels: Array, normal: Array) -> Array:
    """(N,) mask of the `surfels` that are planes with about the (3,) unit `normal`."""
    is_parallel = np.abs(surfels[:, :3] @ normal) > PARALLEL_COSINE
    return np.asarray(is_parallel & (surfels[:, TYPE_COLUMN] == PLANE))


def subsample_evenly(rows: Array, max_count: int) -> Array:
    """At most `max_count` of `rows`, at a constant stride."""
    if len(rows) <= max_count:
        return rows
    return rows.take(np.arange(max_count) * len(rows) // max_count, axis=0)
