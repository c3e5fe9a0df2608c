"""One scan or a few consecutive ones, with the free space that they observed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import invert_transform, make_yaw_transform, transform_points
from pt3_perception.localization.registration.surfaces import (
    FINE_VOXEL_SIZE,
    PARALLEL_COSINE,
    DownsampledScan,
    subsample_evenly,
)
from pt3_perception.localization.registration.surfels import (
    PLANE,
    TYPE_COLUMN,
    fit_surfels,
)
from pt3_perception.models.inputs.voxelizer import HEIGHT_COLUMN
from pt3_perception.ops.downsampling import voxel_downsample
from pt3_perception.ops.visibility import VisibilityImage

_MAX_SAMPLE_RANGE = 60.0  # m; farther surfaces are too sparse to compare
_MAX_GROUND_HEIGHT = 0.3  # m
_MAX_LOW_HEIGHT = 1.0  # m above the sensor, which every mapping sensor covers
_MAX_VIEW_COUNT = 4
_VIEW_HEIGHT = 1.0  # m; of the sensor in the frame of a `VisibilityImage`


class PosedScan(NamedTuple):
    points: Array
    """(N, 3) deskewed points. Further columns are ignored."""
    pose: Array
    """4x4, from the frame of `points` to that of the submap."""
    origin: Array
    """(3,) position of the sensor in the frame of `points`."""


@dataclass(frozen=True, eq=False)
class SurfaceSample:
    """Voxel means that are spread evenly over a submap's surfaces."""

    points: Array
    """(N, 3) float32."""
    normals: Array
    """(N, 3) float32; zero where the surface is no plane."""
    dominant_normal: Array
    """(3,) normal of the ground or, if there is none, of the largest set of parallel planes."""
    is_low: Array
    """(N,) mask of the points that are not far above the sensor."""


class ScanSubmap:
    """`scan` holds all `scans` in one frame, whose origin must be near them.

    `up` is the unit vector opposite to gravity in that frame, if it is known.
    """

    def __init__(
        self,
        scans: Sequence[PosedScan] | DownsampledScan,
        voxel_size: float = 0.5,
        up: Array | None = None,
    ) -> None:
        self.up, self._samples = up, dict[int, SurfaceSample]()
        if isinstance(scans, DownsampledScan):
            self.scan, origin = scans, np.array([0, 0, scans.sensor_height])
            self._scans = [PosedScan(scans.fine_points, np.eye(4), origin)]
        else:
            clouds = [transform_points(s.pose.astype("f4"), s.points[:, :3]) for s in scans]
            points, self._scans = (
                voxel_downsample(np.concatenate(clouds), FINE_VOXEL_SIZE),
                list(scans),
            )
            self.scan = DownsampledScan(points, voxel_size, 0.0, has_ground=False)
            origin = np.mean([transform_points(s.pose, s.origin) for s in scans], axis=0)
        self.center = origin.astype(np.float32)
        """(3,) mean position of the sensor."""

    def get_points_within(self, radius: float) -> Array:
        """(N, 3) points within `radius` (m) of `center`; (N, 4), with heights, if it has ground."""
        points = self.scan.fine_points[:, : 3 + self.scan.has_ground]
        offsets = points[:, :3] - self.center
        return points.compress(np.einsum("ij,ij->i", offsets, offsets) < radius**2, axis=0)

    @cached_property
    def views(self) -> list[tuple[VisibilityImage, Array]]:
        """The free space of a few scans, the last among them; each with its 4x4 from the submap."""
        scans, views = self._scans, []
        for points, pose, origin in scans[:: -((len(scans) - 1) // _MAX_VIEW_COUNT + 1)]:
            shift = np.array([0, 0, _VIEW_HEIGHT]) - origin
            image = VisibilityImage(points[:, :3] + shift.astype(np.float32), _VIEW_HEIGHT)
            views.append((image, make_yaw_transform(0, shift) @ invert_transform(pose)))
        return views

    def sample_surfaces(self, max_count: int) -> SurfaceSample:
        """At most `max_count` voxels, and a few of the ground. The result is cached."""
        if max_count not in self._samples:
            self._samples[max_count] = self._draw_sample(max_count)
        return self._samples[max_count]

    def _draw_sample(self, max_count: int) -> SurfaceSample:
        surfel_map = self.scan.surfel_map
        is_ground = np.zeros(len(surfel_map.points), bool)
        if self.scan.has_ground:  # on an open square, an even sample would miss the structure
            is_ground = surfel_map.points[:, HEIGHT_COLUMN] < _MAX_GROUND_HEIGHT
        rows = np.concatenate(
            [
                subsample_evenly(np.flatnonzero(~is_ground), max_count),
                subsample_evenly(np.flatnonzero(is_ground), max_count // 8),
            ]
        )
        points = surfel_map.points.take(rows, axis=0)[:, :3]
        offsets = points - self.center
        is_near = np.einsum("ij,ij->i", offsets, offsets) < _MAX_SAMPLE_RANGE**2
        rows, points = rows[is_near], points.compress(is_near, axis=0)
        fit_surfels(surfel_map.grid, rows)
        surfels = surfel_map.surfels.take(rows, axis=0)
        normals = surfels[:, :3] * (surfels[:, TYPE_COLUMN, None] == PLANE)
        normals[is_ground[rows]] = 0, 0, 1
        dominant_normal = np.eye(3)[2] if self.scan.has_ground else self.up
        if dominant_normal is None:
            dominant_normal = _find_dominant_normal(normals)
            is_level = np.abs(normals @ dominant_normal) > PARALLEL_COSINE
            is_below = (points[is_level] - self.center) @ dominant_normal < 0
            dominant_normal *= 1 if 2 * is_below.sum() >= len(is_below) else -1
        is_low = (points - self.center) @ dominant_normal < _MAX_LOW_HEIGHT
        return SurfaceSample(points, normals, dominant_normal, is_low)


def _find_dominant_normal(normals: Array) -> Array:
    """The mode of the (N, 3) `normals`, up to sign. Rows of zeros are ignored."""
    seeds = np.vstack([np.eye(3)[2], subsample_evenly(normals, 60)])
    is_parallel = np.abs(normals @ seeds.T) > 0.95
    members = normals[is_parallel[:, is_parallel.sum(axis=0).argmax()]]
    return np.asarray(np.linalg.eigh(members.T @ members)[1][:, 2], float)
