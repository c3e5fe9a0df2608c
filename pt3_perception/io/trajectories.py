"""Stamped poses, quaternion conversion, and the TUM format (`seconds x y z qx qy qz qw`)."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.core.poses import invert_transform, scale_motion
from pt3_perception.io.text_files import open_text

STAMP_TOLERANCE = 0.01
"""Seconds within which two stamps denote the same scan."""


class Trajectory:
    """(N, 4, 4) poses, sorted by stamp."""

    def __init__(
        self, stamps: Array | None, poses: Array, recorded_ns: Array | None = None
    ) -> None:
        """`stamps` are in seconds, or None if unknown; `recorded_ns` are receive times in a bag."""
        self.has_stamps = stamps is not None
        stamps = np.arange(len(poses), dtype=float) if stamps is None else stamps
        order = np.argsort(stamps, kind="stable")
        self.stamps, self.poses = stamps[order], poses[order]
        self.recorded_ns = None if recorded_ns is None else recorded_ns[order]

    def find_nearest_index(self, stamp: float) -> int | None:
        """Return the index of the nearest stamp, if it is within `STAMP_TOLERANCE`."""
        first = max(int(np.searchsorted(self.stamps, stamp)) - 1, 0)
        offsets = np.abs(self.stamps[first : first + 2] - stamp)
        return first + int(offsets.argmin()) if offsets.min() <= STAMP_TOLERANCE else None

    def interpolate_pose(self, stamp: float, max_interval: float) -> Array | None:
        """Return the pose at `stamp`, or interpolate across at most `max_interval` seconds."""
        if (index := self.find_nearest_index(stamp)) is not None:
            return np.asarray(self.poses[index])
        next_index = int(np.searchsorted(self.stamps, stamp))
        if next_index in (0, len(self.stamps)):
            return None
        (start, end) = self.stamps[next_index - 1 : next_index + 1]
        (a, b) = self.poses[next_index - 1 : next_index + 1]
        can_interpolate = end - start <= max_interval
        return (
            a @ scale_motion(invert_transform(a) @ b, (stamp - start) / (end - start))
            if can_interpolate
            else None
        )


def make_pose_matrix(position: Array, quaternion: Array) -> Array:
    """Build (..., 4, 4) poses from (..., 3) positions and (..., 4) x, y, z, w quaternions."""
    pose = np.zeros((*position.shape[:-1], 4, 4))
    pose[..., :3, :3] = Rotation.from_quat(quaternion).as_matrix()
    pose[..., :3, 3], pose[..., 3, 3] = position, 1
    return pose


def to_quaternion(rotation: Array) -> Array:
    """Return the (..., 4) x, y, z, w quaternions of (..., 3, 3) rotations or (..., 4, 4) poses."""
    return np.asarray(Rotation.from_matrix(rotation[..., :3, :3]).as_quat())


def to_pose_values(pose: Array) -> list[float]:
    """Return x, y, z, qx, qy, qz and qw of a 4x4 `pose`."""
    return [*pose[:3, 3].tolist(), *to_quaternion(pose).tolist()]


def parse_pose_values(values: Sequence[float]) -> Array:
    """Return the 4x4 pose of x, y, z, qx, qy, qz and qw."""
    return make_pose_matrix(np.array(values[:3]), np.array(values[3:]))


def format_tum_line(stamp_ns: int, pose: Array) -> str:
    seconds, nanoseconds = divmod(stamp_ns, 10**9)
    values = " ".join(f"{value:.7f}" for value in to_pose_values(pose))
    return f"{seconds}.{nanoseconds:09d} {values}"


def read_tum(path: Path) -> tuple[Array, Array]:
    """Return (N,) stamps in seconds and (N, 4, 4) poses. Commas and `#` comments are accepted."""
    try:
        with open_text(path) as file:
            lines = file.read().replace(",", " ").splitlines()
        tokens = [row for line in lines if (row := line.partition("#")[0].split())]
        if set(map(len, tokens)) != {8} or not np.isfinite(rows := np.array(tokens, float)).all():
            raise ValueError("it needs at least one line, each of 8 finite numbers")
        return rows[:, 0], make_pose_matrix(rows[:, 1:4], rows[:, 4:])
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the trajectory {path}: {error}") from error
