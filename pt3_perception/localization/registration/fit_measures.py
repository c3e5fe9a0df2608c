"""What a pose explains of a submap, and what contradicts it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigvalsh

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import invert_transform, make_leveling_transform, transform_points
from pt3_perception.localization.registration.scan_submap import ScanSubmap
from pt3_perception.localization.registration.surfaces import (
    PARALLEL_COSINE,
    SurfelMap,
    subsample_evenly,
)
from pt3_perception.localization.registration.surfels import (
    PLANE,
    TYPE_COLUMN,
    VARIANCE_COLUMN,
    SurfelGrid,
    find_nearest_voxels,
    fit_surfels,
    transform_point,
)
from pt3_perception.ops.jit import kernel
from pt3_perception.ops.visibility import OCCUPIED

# Compile-time constants of the kernels. Distances are in voxels of the target.
_MAX_PLANE_DISTANCE, _MAX_POINT_DISTANCE = 0.35, 0.7
_MAX_PLANE_THICKNESS = 0.4  # as of a slab that is mapped from both sides; foliage is thicker


@dataclass(frozen=True)
class _Priors:
    """Pseudo-counts (points), with which little evidence cannot reach a threshold."""

    overlap: float = 10.0
    low_overlap: float = 0.6
    """Times the root of the sample count."""
    conflict: float = 10.0
    direction: float = 5.0


@dataclass(frozen=True)
class _ConflictSampling:
    max_range: float = 40.0
    count_ratio: int = 7
    """Target points that are tested, per point of the submap's sample."""
    sector_count: int = 90
    max_sector_weight: float = 40.0
    """Points. Sectors count about equally, so that the ghost trail of traffic along a mapped road
    counts little."""
    min_height: float = 0.6
    """Height (m) above the submap's ground, if it has one."""


_PRIORS, _SAMPLING = _Priors(), _ConflictSampling()


class _Occupancy(NamedTuple):
    """The target's structure that the submap observes."""

    free_points: Array
    """(N, 3) in the submap's frame: those in its free space."""
    free_weight: float
    total_weight: float


class FitMeasures:
    """The evidence for and against the 4x4 `pose` from `submap` to `target`.

    Planes that are parallel to the ground fit any pose that slides along them, so only the other
    surfaces count as *structure*. If its low part fits better, only that counts: the mapping sensor
    may not have looked as high. All measures but `overlap` are computed on first use.
    """

    def __init__(
        self, submap: ScanSubmap, target: SurfelMap, pose: Array, sample_count: int
    ) -> None:
        self._submap, self.target, self.pose = submap, target, np.ascontiguousarray(pose)
        self._sample_count = sample_count
        self.sample = sample = submap.sample_surfaces(sample_count)
        matches = target.find_correspondences(sample.points, self.pose)
        self.is_matched, self._normals = _match_points(
            target.grid, sample.points, sample.normals, matches, self.pose
        )
        is_structure = np.abs(self._normals @ sample.dominant_normal) < PARALLEL_COSINE
        is_low = is_structure & sample.is_low
        matched_count, count, low_matched_count, low_count = (
            int(np.count_nonzero(mask))
            for mask in (
                is_structure & self.is_matched,
                is_structure,
                is_low & self.is_matched,
                is_low,
            )
        )
        low_prior = _PRIORS.low_overlap * sample_count**0.5
        self.overlap = matched_count / (count + _PRIORS.overlap)
        self.is_structure, self.matched_count = is_structure, matched_count
        if (low_overlap := low_matched_count / (low_count + low_prior)) > self.overlap:
            self.overlap, self.is_structure, self.matched_count = (
                low_overlap,
                is_low,
                low_matched_count,
            )

    @cached_property
    def is_mapped(self) -> Array:
        """(N,) mask of the points with a target point within about four voxels."""
        grid = self.target.coarse.coarse.grid
        return np.asarray(find_nearest_voxels(grid, self.sample.points, self.pose) >= 0)

    @property
    def mapped_overlap(self) -> float:
        """The overlap of the structure in `is_mapped`."""
        mapped_count = np.count_nonzero(self.is_structure & self.is_mapped)
        return float(self.matched_count / (mapped_count + _PRIORS.overlap))

    @cached_property
    def weakest_overlap(self) -> float:
        """The overlap of the mapped surfaces that face the direction in which it is lowest.

        A pose that has slid along a street still matches the walls, but not what faces the street.
        """
        normals, is_plane = self._normals, self._normals.any(axis=1)

        def sum_orientations(mask: Array) -> Array:
            isotropic = np.count_nonzero(mask & ~is_plane) / 3
            return np.asarray(normals[mask].T @ normals[mask] + isotropic * np.eye(3))

        total = sum_orientations(self.is_mapped & self.is_structure) + _PRIORS.direction * np.eye(3)
        axes = np.linalg.svd(self.sample.dominant_normal[None])[2][1:]
        matched = sum_orientations(self.is_matched & self.is_structure)
        return float(eigvalsh(axes @ matched @ axes.T, axes @ total @ axes.T)[0])

    @cached_property
    def occupancy(self) -> _Occupancy:
        target, submap_from_target = self.target, invert_transform(self.pose)
        offsets = target.points[:, :3] - self.pose[:3, 3].astype(np.float32)
        rows = np.flatnonzero(np.einsum("ij,ij->i", offsets, offsets) < _SAMPLING.max_range**2)
        near_count, rows = (
            len(rows),
            subsample_evenly(rows, _SAMPLING.count_ratio * self._sample_count),
        )
        points = transform_points(submap_from_target, target.points[rows, :3])
        states = np.array(
            [image.classify_points(transform_points(p, points)) for image, p in self._submap.views]
        )
        is_observed = states.any(axis=0)
        if self._submap.scan.has_ground:
            is_observed &= np.abs(points[:, 2]) > _SAMPLING.min_height
        fit_surfels(target.grid, rows[is_observed])
        surfels, normal = target.surfels[rows], self.pose[:3, :3] @ self.sample.dominant_normal
        is_level = np.abs(surfels[:, :3] @ normal) > PARALLEL_COSINE
        is_observed &= ~(is_level & (surfels[:, TYPE_COLUMN] == PLANE))
        points, is_free = points[is_observed], ~(states == OCCUPIED).any(axis=0)[is_observed]
        x, y = make_leveling_transform(self.sample.dominant_normal)[:2, :3] @ points.T
        sectors = ((np.arctan2(y, x) / (2 * np.pi) + 0.5) * _SAMPLING.sector_count).astype(int)
        max_weight = _SAMPLING.max_sector_weight * len(rows) / max(near_count, 1)
        weights = np.minimum(max_weight / np.bincount(sectors)[sectors], 1)
        return _Occupancy(points[is_free], float(weights[is_free].sum()), float(weights.sum()))

    def compute_conflict(self, reverse: FitMeasures | None = None) -> float:
        """Of the target's structure that the submap observes, the fraction in its free space.

        With `reverse`, the measures of the inverse pose, both directions are pooled.
        """
        sides = [measures.occupancy for measures in (self, reverse) if measures]
        free_weight = sum(side.free_weight for side in sides) + _PRIORS.conflict / 2
        return free_weight / (sum(side.total_weight for side in sides) + _PRIORS.conflict)


@kernel
def _match_points(
    grid: SurfelGrid, points: Array, normals: Array, matches: Array, pose: Array
) -> tuple[Array, Array]:
    """Whether each point lies on its surfel; and its normal, or else that surfel's."""
    means, _, voxel_size, surfels = grid
    is_matched, normals = np.zeros(len(points), np.bool_), normals.copy()
    for i, voxel in enumerate(matches):
        if voxel < 0:
            continue
        x, y, z = transform_point(pose, points, i)
        x, y, z = x - means[voxel, 0], y - means[voxel, 1], z - means[voxel, 2]
        if surfels[voxel, TYPE_COLUMN] != PLANE:
            is_matched[i] = x * x + y * y + z * z < (_MAX_POINT_DISTANCE * voxel_size) ** 2
            continue
        a, b, c = surfels[voxel, 0], surfels[voxel, 1], surfels[voxel, 2]
        variance = surfels[voxel, VARIANCE_COLUMN]
        is_flat = variance < (_MAX_PLANE_THICKNESS * voxel_size) ** 2
        is_near = x * x + y * y + z * z < (_MAX_POINT_DISTANCE * voxel_size) ** 2
        max_squared = (_MAX_PLANE_DISTANCE * voxel_size) ** 2 + variance
        is_matched[i] = (a * x + b * y + c * z) ** 2 < max_squared if is_flat else is_near
        if is_matched[i] and is_flat and not (normals[i, 0] or normals[i, 1] or normals[i, 2]):
            for axis in range(3):
                normals[i, axis] = pose[0, axis] * a + pose[1, axis] * b + pose[2, axis] * c
    return is_matched, normals
