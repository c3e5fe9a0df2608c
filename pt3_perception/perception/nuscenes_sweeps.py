"""Any sensor's scans in the format of nuScenes sweeps, which the authors' checkpoints expect."""

from __future__ import annotations

from collections import deque

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import invert_transform, make_yaw_transform, transform_points
from pt3_perception.core.state import Stateful
from pt3_perception.models.inputs.nuscenes import SENSOR_HEIGHT, TYPICAL_INTENSITY
from pt3_perception.terrain.leveling import LeveledScan

_PREVIOUS_SWEEP_COUNT = 9
_MAX_SWEEP_AGE = 0.475  # s: 0.45, plus timestamp jitter
_EGO_HALF_SIZE = 1.0  # m in x and y


def get_sweep_from_scan(leveled: LeveledScan) -> Array:
    """4x4 transform from the scan's frame to that of `convert_to_sweep`."""
    translation = 0, 0, -SENSOR_HEIGHT * leveled.is_normalized
    return make_yaw_transform(0, translation) @ leveled.leveled_from_scan


def convert_to_sweep(leveled: LeveledScan) -> Array:
    """(N, 5) float32: x, y, z, intensity in 0..255, and age (s) from any negative point time."""
    scan, sweep = leveled.scan, leveled.points.copy()
    sweep[:, 3:] = 0
    if leveled.is_normalized:
        sweep[:, 2] -= SENSOR_HEIGHT
        compressed = leveled.points[:, 4]
        relative = np.where(compressed < 0, 1, compressed / np.maximum(1 - compressed, 1e-6))
        sweep[:, 3] = np.minimum(TYPICAL_INTENSITY * relative, 255)
    elif scan.intensity is not None:
        sweep[:, 3] = np.nan_to_num(scan.intensity[leveled.point_indices], posinf=0, neginf=0)
    if scan.time is not None:
        sweep[:, 4] = np.clip(np.nan_to_num(-scan.time[leveled.point_indices]), 0, _MAX_SWEEP_AGE)
    return sweep


def is_outside_ego_vehicle(points: Array) -> Array:
    """(N,) mask of the `points` that are kept of a previous sweep."""
    return np.asarray(np.maximum(np.abs(points[:, 0]), np.abs(points[:, 1])) >= _EGO_HALF_SIZE)


class SweepAccumulator(Stateful):
    """Merges the scans of the last 0.45 s, at most ten, into the newest sweep's frame."""

    state_attributes = ("_previous_sweeps", "_time")

    def __init__(self) -> None:
        # Points, odom_from_sweep and time (s), newest first.
        self._previous_sweeps = deque[tuple[Array, Array, float]](maxlen=_PREVIOUS_SWEEP_COUNT)
        self._time = 0.0

    def merge(self, leveled: LeveledScan, odom_from_scan: Array, interval: float | None) -> Array:
        """(N, 5) merged sweeps. `interval` (s) since the last scan is None if motion is unknown."""
        if interval is None:
            self._previous_sweeps.clear()
        self._time += interval or 0.0
        newest = convert_to_sweep(leveled)
        odom_from_sweep = odom_from_scan @ invert_transform(get_sweep_from_scan(leveled))
        sweeps = [newest]
        for points, odom_from_previous, time in self._previous_sweeps:
            if (age := self._time - time) <= _MAX_SWEEP_AGE:
                sweep_from_previous = invert_transform(odom_from_sweep) @ odom_from_previous
                sweep = points.copy()
                sweep[:, :3] = transform_points(sweep_from_previous.astype("f4"), points[:, :3])
                sweep[:, 4] += age
                sweeps.append(sweep)
        retained = newest[is_outside_ego_vehicle(newest)]
        self._previous_sweeps.appendleft((retained, odom_from_sweep, self._time))
        return np.concatenate(sweeps)
