"""The sensor's pose in a file's header, and whether the points are in the sensor's frame.

Tools disagree. For some, the points are in the world frame and the pose locates the sensor among
them. For others, the points are in the sensor's frame and the pose is still to be applied.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import invert_transform, transform_points


@dataclass(frozen=True)
class _FrameRule:
    sample_size: int = 8000
    """Points that are examined."""
    min_point_count: int = 100
    """With fewer, the points show nothing, and stay as they are."""
    elevation_bin: float = 0.1
    """Degrees: narrower than the spacing of a LiDAR's beams."""
    azimuth_bin: float = 2.0
    """Degrees."""
    range_noise: float = 0.02
    """Meters."""
    min_entropy_difference: float = 0.02
    """Nats per point. A smaller difference comes from the binning."""
    min_median_elevation: float = -30.0
    """Degrees. An upright LiDAR's median return lies between this and the horizon."""


_RULE = _FrameRule()


def make_sensor_pose(rotation: Array, translation: Array) -> Array | None:
    """Return the 4x4 pose; None for the identity, and for placeholders that are no rotation."""
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = rotation, translation
    if not (np.abs(pose) < 1e8).all() or np.allclose(pose, np.eye(4), atol=1e-6):
        return None
    is_rotation = np.allclose(rotation @ rotation.T, np.eye(3), atol=1e-3)
    return pose if is_rotation and np.linalg.det(rotation) > 0 else None


def is_in_world_frame(xyz: Array, world_from_sensor: Array) -> bool:
    """Whether the valid (N, 3) `xyz` were measured from `world_from_sensor`, not the origin."""
    indices = np.random.default_rng(0).permutation(len(xyz))[: _RULE.sample_size]
    stored = np.unique(xyz[indices].astype(np.float64).clip(-1e9, 1e9), axis=0)
    if len(stored) < _RULE.min_point_count:
        return False
    transformed = transform_points(invert_transform(world_from_sensor), stored)
    difference = _estimate_scan_entropy(stored) - _estimate_scan_entropy(transformed)
    if abs(difference) > _RULE.min_entropy_difference:
        return difference > 0
    # The origins coincide, and the frames differ by a yaw, or one is upside down.
    is_yaw = world_from_sensor[2, 2] > 0
    median_elevation = np.degrees(np.median(_compute_elevations(transformed)))
    return bool(is_yaw or _RULE.min_median_elevation < median_elevation < 0)


def _estimate_scan_entropy(xyz: Array) -> float:
    """Nats per point to encode `xyz` as a scan from the origin, up to a constant.

    It is least in the sensor's frame: there each beam has one elevation, and each direction shows
    one surface, so that a point's angular neighbor predicts its range.
    """
    from scipy.spatial import KDTree

    ranges, elevations = np.linalg.norm(xyz, axis=1).clip(1e-3), _compute_elevations(xyz)
    directions = xyz / ranges[:, None]
    neighbors = KDTree(directions, balanced_tree=False).query(directions[::2], [2])[1][:, 0]
    range_errors = np.abs(ranges[::2] - ranges[neighbors]) + _RULE.range_noise
    jacobians = ranges**2 * np.cos(elevations).clip(1e-3)  # of spherical coordinates
    return float(
        _compute_entropy(np.degrees(np.arctan2(xyz[:, 1], xyz[:, 0])) // _RULE.azimuth_bin)
        + _compute_entropy(np.degrees(elevations) // _RULE.elevation_bin)
        + np.log(range_errors).mean()
        + np.log(jacobians).mean()
    )


def _compute_elevations(xyz: Array) -> Array:
    return np.asarray(np.arctan2(xyz[:, 2], np.hypot(xyz[:, 0], xyz[:, 1])))


def _compute_entropy(bins: Array) -> float:
    """Nats, with Miller and Madow's correction for the sample's size."""
    counts = np.unique(bins, return_counts=True)[1]
    return float(((len(counts) - 1) / 2 - (counts * np.log(counts / len(bins))).sum()) / len(bins))
