"""Initial guesses: from the user, the last verified pose, or GNSS. None is evidence of a pose.

A guess tells the search where to look too, and chooses among poses that fit equally well.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt

from pt3_perception.core.arrays import Array
from pt3_perception.core.context import GnssFix
from pt3_perception.core.errors import InputError
from pt3_perception.core.poses import make_yaw_transform, wrap_angle
from pt3_perception.localization.maps.georeference import Georeference


@dataclass(frozen=True)
class _GuessConfig:
    distance: float = 2.0
    """Horizontal distance (m) within which a pose matches a user's guess."""
    angle: float = 0.5
    """The same for the heading (rad)."""
    height: float = 1.5
    """The same for the height (m): half of a floor."""
    rough_distance: float = 10.0
    rough_rival_distance: float = 30.0
    """A guess that is only within `rough_distance` still rules out poses beyond this (m)."""
    gnss_gate: float = 3.5
    """Standard deviations within which a pose matches a fix."""
    gnss_min_std: float = 1.0
    """Meters, added to a fix's own."""
    gnss_max_speed: float = 20.0
    """Meters per second, at which the sensor may have moved since the fix."""
    gnss_rival_distance: float = 120.0
    """Multipath displaces a fix by tens of meters, whatever its covariance says. So a fix does not
    rule out a pose within this distance (m)."""


_CONFIG = _GuessConfig()


@dataclass(frozen=True, eq=False)
class InitialGuess:
    """Where the scan's frame is thought to be, in the map frame."""

    pose: Array
    """4x4. Only the parts that the other fields name are known."""
    gate: Array
    """(2, 3): a pose matches if this maps its offset from `pose` into the unit disk."""
    has_heading: bool = False
    has_height: bool = False
    """Also means that roll and pitch are known."""
    min_rival_distance: float = 0.0
    """Horizontal distance (m) within which the guess rules out no pose."""
    odom_from_scan: Array | None = None
    """The odometry's pose at the scan that the guess is for; None until that scan arrives."""

    @classmethod
    def from_user(cls, near: npt.ArrayLike) -> InitialGuess:
        """`near` is x, y (m) and optionally yaw (rad), or a 4x4 pose."""
        try:
            values = np.array(near, float)
        except (TypeError, ValueError):
            values = np.empty(0)
        if values.shape not in ((2,), (3,), (4, 4)) or not np.isfinite(values).all():
            raise InputError(
                f"near must be finite x, y and optionally yaw, or a 4x4 pose, got {near!r}"
            )
        gate = np.eye(3)[:2] / _CONFIG.distance
        if values.ndim == 1:
            pose = make_yaw_transform(values[2:].sum(), (*values[:2], 0))
            return cls(pose, gate, has_heading=len(values) == 3)
        rotation = values[:3, :3]
        if np.abs(rotation.T @ rotation - np.eye(3)).max() > 0.02 or np.linalg.det(rotation) < 0:
            raise InputError(
                f"near must be a rigid transform, got the rotation {rotation.tolist()}"
            )
        u, _, vt = np.linalg.svd(rotation)
        pose = make_yaw_transform(0, values[:3, 3])
        pose[:3, :3] = u @ vt
        return cls(pose, gate, has_heading=True, has_height=True)

    @classmethod
    def from_odometry(cls, pose: Array, max_error: float) -> InitialGuess:
        """A dead-reckoned 4x4 `pose`, within `max_error` (m). It does not choose among floors."""
        gate = np.eye(3)[:2] / max_error
        return cls(pose, gate, has_heading=True, has_height=True, min_rival_distance=max_error)

    @classmethod
    def from_gnss(cls, fix: GnssFix, georeference: Georeference) -> InitialGuess | None:
        """None if `fix` is not finite. Its altitude is not used, since datums differ widely."""
        position = georeference.to_map(fix.latitude, fix.longitude, np.nan)
        if not (np.isfinite(position).all() and np.isfinite(fix.covariance[:2, :2]).all()):
            return None
        offset = np.linalg.norm(fix.antenna) + _CONFIG.gnss_max_speed * abs(fix.age)
        variance = georeference.compute_std(position) ** 2 + _CONFIG.gnss_min_std**2
        variances, axes = np.linalg.eigh(fix.covariance[:2, :2])
        radii = _CONFIG.gnss_gate * np.sqrt(variances.clip(0) + variance) + offset
        gate = (georeference.map_from_enu[:, :2] @ axes / radii).T
        rival_distance = _CONFIG.gnss_rival_distance + float(radii.max())
        return cls(make_yaw_transform(0, position), gate, min_rival_distance=rival_distance)

    @property
    def radius(self) -> float:
        """The largest distance (m) of a pose that matches."""
        return float(1 / np.linalg.norm(self.gate, axis=1).min())

    def compute_distances(self, positions: Array) -> Array:
        """The horizontal distance (m) of each of the (..., 3) `positions`."""
        axes = self.gate / np.linalg.norm(self.gate, axis=1, keepdims=True)
        return np.asarray(np.linalg.norm((positions - self.pose[:3, 3]) @ axes.T, axis=-1))

    def matches_horizontally(self, pose: Array) -> bool:
        rotation = pose[:3, :3] @ self.pose[:3, :3].T
        if self.has_height:  # this also holds for a sensor whose x axis is vertical
            angle = np.arctan2(rotation[1, 0] - rotation[0, 1], rotation[0, 0] + rotation[1, 1])
        else:
            yaw, expected = (np.arctan2(p[1, 0], p[0, 0]) for p in (pose, self.pose))
            angle = wrap_angle(yaw - expected)
        is_near = np.linalg.norm(self.gate @ (pose[:3, 3] - self.pose[:3, 3])) < 1
        return bool(is_near and not (self.has_heading and abs(angle) > _CONFIG.angle))

    def matches_height(self, pose: Array) -> bool:
        return not self.has_height or abs(pose[2, 3] - self.pose[2, 3]) < _CONFIG.height

    def select_pose(self, poses: Sequence[Array]) -> int | None:
        """The index of the only one of the 4x4 `poses` that this guess does not rule out."""
        indices = [i for i, pose in enumerate(poses) if self.matches_horizontally(pose)]
        if len(indices) > 1:  # RViz always sends z = 0, so the height alone rules out nothing
            indices = [i for i in indices if self.matches_height(poses[i])]
        distances = self.compute_distances(np.array([pose[:3, 3] for pose in poses]))
        if len(indices) == 1 and (np.delete(distances, indices) >= self.min_rival_distance).all():
            return indices[0]
        if self.min_rival_distance:
            return None
        return replace(
            self,
            gate=self.gate * self.radius / _CONFIG.rough_distance,
            has_heading=False,
            min_rival_distance=_CONFIG.rough_rival_distance,
        ).select_pose(poses)
