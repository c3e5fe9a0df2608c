"""The latest scans, from which relocalization accumulates its submap."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import compute_pose_distance, invert_transform
from pt3_perception.core.state import Stateful
from pt3_perception.localization.odometry.lidar_odometry import OdometryResult
from pt3_perception.localization.registration.scan_submap import PosedScan, ScanSubmap


@dataclass(frozen=True)
class _HistoryConfig:
    max_scan_count: int = 20
    max_point_count: int = 100_000
    """Older scans are dropped beyond it: a dense sensor needs few."""
    max_distance: float = 20.0
    """Distance (m) from the latest scan, over which the odometry's drift is negligible."""
    keyframe_spacing: tuple[float, float] = (0.3, 5.0)
    """Meters and degrees. When the history is full, it first drops scans that are closer."""
    max_drift: float = 0.1
    """Standard deviation (m) of the odometry, beyond which scans are not joined."""


_CONFIG = _HistoryConfig()


class ScanHistory(Stateful):
    state_attributes = ("_scans", "_drift_std")

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._scans: list[tuple[Array, Array, Array]] = []  # `PosedScan`s in the odometry frame
        self._drift_std = 0.0

    def add_scan(self, odometry: OdometryResult, scan: ScanSubmap) -> None:
        self._drift_std += odometry.drift_std
        if odometry.prediction_reason or self._drift_std > _CONFIG.max_drift:
            self.clear()
        pose, points = odometry.odom_from_deskewed, scan.scan.fine_points[:, :3]
        scans = [
            s for s in self._scans if compute_pose_distance(s[1], pose)[0] < _CONFIG.max_distance
        ]
        scans.append((points, pose, np.array([0, 0, scan.scan.sensor_height])))
        while len(scans) > 1 and (
            len(scans) > _CONFIG.max_scan_count
            or sum(len(entry[0]) for entry in scans) > _CONFIG.max_point_count
        ):
            redundant = (
                index
                for index in range(1, len(scans) - 1)
                if np.less(
                    compute_pose_distance(scans[index - 1][1], scans[index][1]),
                    _CONFIG.keyframe_spacing,
                ).all()
            )
            del scans[next(redundant, 0)]
        self._scans = scans

    def build_submap(self, latest: ScanSubmap) -> ScanSubmap:
        """All scans in the frame of `latest`, which must be the last that was added."""
        if len(self._scans) == 1:
            return latest
        latest_from_odom = invert_transform(self._scans[-1][1])
        scans = [PosedScan(p, latest_from_odom @ pose, origin) for p, pose, origin in self._scans]
        return ScanSubmap(scans, latest.scan.surfel_map.voxel_size, latest.up)
