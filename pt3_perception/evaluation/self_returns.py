"""Returns from the robot itself, told apart from nearby walls, ceilings and furniture."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import transform_points
from pt3_perception.core.scan import Scan
from pt3_perception.models.inputs.voxelizer import HEIGHT_COLUMN
from pt3_perception.terrain.leveling import LeveledScan


@dataclass(frozen=True)
class _SelfReturnRule:
    """Lengths are in meters."""

    max_range: float = 2.5
    """From the sensor along each axis: the extent of a car. What extends further is the scene."""
    max_indoor_range: float = 0.75
    """The same in a room, unless the robot moves: furniture is as stationary as the robot."""
    min_open_range: float = 8.0
    """The median range of what is above the ground, below which the scene is a room."""
    min_height: float = 0.3
    """Above the ground, or half of a lower sensor's height, to exclude the ground's returns."""
    voxel_size: float = 0.2
    """Points in adjacent voxels are one object. It exceeds 16 beams' spacing at `max_range`."""
    max_displacement: float = 0.05
    """Of a return that is in the same position in another scan."""
    max_scene_displacement: float = 0.15
    """The same for the farther, sparser returns of the scene."""
    max_stationary_fraction: float = 0.6
    """Of the scene's returns. With fewer in the same position, the robot has moved."""
    min_persistent_fraction: float = 0.8
    """Of an object's returns, in each other scan. Passers-by have fewer."""
    max_noise_count: int = 20
    """Up to this many points are taken for noise."""


_RULE = _SelfReturnRule()


def find_self_returns(leveled: LeveledScan, other_scans: Sequence[Scan]) -> Array:
    """Return the indices into `leveled.scan` of the returns that appear to be from the robot.

    They form objects that are near the sensor, detached from the scene, and at the same position
    in each of `other_scans`, which are from the same sensor.
    """
    min_height = min(_RULE.min_height, max(leveled.sensor_height / 2, 0.1))
    is_raised = leveled.points[:, HEIGHT_COLUMN] > min_height
    indices = leveled.point_indices[is_raised]
    xyz = leveled.scan.xyz[indices]
    offsets = leveled.points[is_raised, :3] - transform_points(
        leveled.leveled_from_scan, leveled.scan.origin
    )
    distances = np.abs(offsets).max(axis=1)
    trees = [KDTree(scan.xyz[scan.valid]) for scan in other_scans]
    scene = xyz[distances > _RULE.max_range][::8]
    has_moved = len(scene) > _RULE.max_noise_count and any(
        _compute_overlap(tree, scene, _RULE.max_scene_displacement) < _RULE.max_stationary_fraction
        for tree in trees
    )
    scene_distances = distances[distances > _RULE.max_indoor_range]
    is_open = len(scene) > 0 and np.median(scene_distances) > _RULE.min_open_range
    max_range = _RULE.max_range if has_moved or is_open else _RULE.max_indoor_range
    is_near = distances < max_range + 2 * _RULE.voxel_size
    indices, xyz, distances = indices[is_near], xyz[is_near], distances[is_near]
    object_ids, is_self = _label_objects(offsets[is_near]), np.zeros(len(indices), bool)
    for object_id in np.unique(object_ids):
        is_member = object_ids == object_id
        is_self[is_member] = distances[is_member].max() < max_range and all(
            _compute_overlap(tree, xyz[is_member], _RULE.max_displacement)
            >= _RULE.min_persistent_fraction
            for tree in trees
        )
    return np.asarray(indices[is_self] if is_self.sum() > _RULE.max_noise_count else indices[:0])


def _compute_overlap(tree: KDTree, xyz: Array, max_distance: float) -> float:
    """The fraction of `xyz` within `max_distance` (m) of a point of `tree`."""
    return float(np.isfinite(tree.query(xyz, distance_upper_bound=max_distance)[0]).mean())


def _label_objects(xyz: Array) -> Array:
    """(N,) index of each point's connected component of voxels."""
    voxel_indices = tuple(((xyz - xyz.min(axis=0, initial=0)) // _RULE.voxel_size).astype(int).T)
    grid = np.zeros([axis.max(initial=0) + 1 for axis in voxel_indices], bool)
    grid[voxel_indices] = True
    return np.asarray(ndimage.label(grid, np.ones((3, 3, 3)))[0][voxel_indices])
