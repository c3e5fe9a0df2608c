"""Rigid transforms as 4x4 float64 matrices. `a_from_b` maps points in frame b to frame a."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from pt3_perception.core.arrays import Array


def make_yaw_transform(yaw: float = 0.0, translation: npt.ArrayLike = (0.0, 0.0, 0.0)) -> Array:
    """Build the transform that rotates by `yaw` (rad) about +z, then adds `translation`."""
    pose = np.eye(4)
    pose[:2, :2] = [[np.cos(yaw), -np.sin(yaw)], [np.sin(yaw), np.cos(yaw)]]
    pose[:3, 3] = translation
    return pose


def make_leveling_transform(up: Array) -> Array:
    """Build the 4x4 minimal rotation that maps the unit vector `up` to +z."""
    x, y, z = up
    pose = np.eye(4)
    if z < -1 + 1e-9:
        pose[1, 1] = pose[2, 2] = -1
    else:
        skew = np.array([[0, 0, -x], [0, 0, -y], [x, y, 0]])
        pose[:3, :3] += skew + skew @ skew / (1 + z)
    return pose


def invert_transform(pose: Array) -> Array:
    (xx, xy, xz, x), (yx, yy, yz, y), (zx, zy, zz, z) = pose[:3].tolist()
    return np.array(
        [
            [xx, yx, zx, -(xx * x + yx * y + zx * z)],
            [xy, yy, zy, -(xy * x + yy * y + zy * z)],
            [xz, yz, zz, -(xz * x + yz * y + zz * z)],
            [0.0, 0.0, 0.0, 1.0],
        ]
    )


def transform_points(pose: Array, points: Array) -> Array:
    """Apply the 4x4 `pose` to (..., 3) `points`."""
    return np.asarray(points @ pose[:3, :3].T + pose[:3, 3])


def compute_pose_distance(a: Array, b: Array) -> tuple[float, float]:
    """Return the translation (m) and the rotation angle (degrees) between two poses."""
    first, second = a[:3].tolist(), b[:3].tolist()
    rows = zip(first, second, strict=True)
    cosine = (sum(u[0] * v[0] + u[1] * v[1] + u[2] * v[2] for u, v in rows) - 1) / 2
    distance = math.dist([row[3] for row in first], [row[3] for row in second])
    return distance, math.degrees(math.acos(min(max(cosine, -1), 1)))


@dataclass(frozen=True)
class _SamePoseTolerance:
    """Two estimates that differ by less than both are duplicates, not competing hypotheses."""

    translation: float = 1.0
    """Meters."""
    rotation: float = 3.0
    """Degrees."""


_SAME_POSE = _SamePoseTolerance()


def is_same_pose(a: Array, b: Array) -> bool:
    """Whether two pose estimates agree within `_SAME_POSE`."""
    distance, angle = compute_pose_distance(a, b)
    return distance < _SAME_POSE.translation and angle < _SAME_POSE.rotation


def wrap_angle(angle: npt.ArrayLike) -> Array:
    """Wrap angles (rad) to [-pi, pi)."""
    return np.asarray((np.asarray(angle) + np.pi) % (2 * np.pi) - np.pi)


def to_rotation_vector(pose: Array) -> Array:
    """Return the axis-angle vector of a rotation or pose matrix. The angle must be below pi."""
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = pose[:3, :3].tolist()
    x, y, z = (zy - yz) / 2, (xz - zx) / 2, (yx - xy) / 2
    sine = math.sqrt(x * x + y * y + z * z)
    scale = math.atan2(sine, (xx + yy + zz - 1) / 2) / sine if sine else 1.0
    return np.array([x * scale, y * scale, z * scale])


def to_rotation_matrix(rotation_vector: Array) -> Array:
    """Return the 3x3 matrix of the axis-angle `rotation_vector` (rad)."""
    x, y, z = rotation_vector.tolist()
    half_angle = math.sqrt(x * x + y * y + z * z) / 2
    scale = math.sin(half_angle) / (2 * half_angle) if half_angle else 0.5
    x, y, z, w = x * scale, y * scale, z * scale, math.cos(half_angle)
    return np.array(
        [
            [1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)],
            [2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)],
            [2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)],
        ]
    )


def make_cross_matrix(vector: Array) -> Array:
    """Build the 3x3 matrix that maps `other` to the cross product of `vector` and `other`."""
    x, y, z = vector.tolist()
    return np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])


def apply_pose_update(pose: Array, update: Array) -> Array:
    """`update` is (6,): a translation, and a rotation vector about the position of `pose`."""
    updated = pose.copy()
    updated[:3, :3] = to_rotation_matrix(update[3:]) @ pose[:3, :3]
    updated[:3, 3] += update[:3]
    return updated


def compute_pose_update(start: Array, end: Array) -> Array:
    """Return the (6,) update that `apply_pose_update` needs to move `start` to `end`."""
    rotation_vector = to_rotation_vector(end[:3, :3] @ start[:3, :3].T)
    return np.concatenate([end[:3, 3] - start[:3, 3], rotation_vector])


def scale_motion(motion: Array, fraction: float) -> Array:
    """Scale the rotation vector and translation of the 4x4 `motion` by `fraction`."""
    pose = make_yaw_transform(0, motion[:3, 3] * fraction)
    pose[:3, :3] = to_rotation_matrix(to_rotation_vector(motion) * fraction)
    return pose


def make_block_rotation(rotation: Array) -> Array:
    """The 6x6 that applies the 3x3 `rotation` to both the position and the rotation of a pose."""
    block_rotation = np.zeros((6, 6))
    block_rotation[:3, :3] = block_rotation[3:, 3:] = rotation
    return block_rotation
