"""The first pass of mapping: choosing a recording's keyframes, and recording what was measured."""

from __future__ import annotations

from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.context import GnssFix
from pt3_perception.core.pose_results import Fix
from pt3_perception.core.poses import compute_pose_distance, invert_transform, transform_points
from pt3_perception.core.results import Result
from pt3_perception.localization.mapping.dynamic_points import (
    downsample_with_labels,
    find_moving_points,
)
from pt3_perception.localization.mapping.gnss_alignment import KeyframeFix
from pt3_perception.localization.mapping.grid_views import view_scan
from pt3_perception.localization.mapping.keyframe_store import Keyframe, KeyframeStore
from pt3_perception.localization.maps.keyframe_spacing import is_keyframe
from pt3_perception.localization.odometry.result import OdometryResult
from pt3_perception.models.inputs.voxelizer import HEIGHT_COLUMN
from pt3_perception.terrain.analyzer import TerrainAnalyzer


class _ScanPose(NamedTuple):
    stamp_ns: int
    segment: int
    keyframe_index: int
    """The latest keyframe of the segment or, before it has one, the next keyframe."""
    odom_pose: Array


class KeyframeCollector:
    """For each scan call `add_odometry`, then `add_keyframe` if it says so, then `add_fixes`."""

    def __init__(self, file: IO[bytes], max_range: float, analyzer: TerrainAnalyzer | None) -> None:
        """Points within `max_range` (m) go to the temporary `file`; with `analyzer`, views too."""
        self.keyframes, self._max_range, self._analyzer = KeyframeStore(file), max_range, analyzer
        self.gnss_fixes: dict[int, KeyframeFix] = {}
        """The most recent fix of each keyframe that has one."""
        self._keyframe_sensor_pose = np.eye(4)
        self._scans: list[_ScanPose] = []
        self._segment, self._drift_std, self._covariance = 0, 0.0, np.zeros((6, 6))

    @property
    def scan_count(self) -> int:
        return len(self._scans)

    def _get_last_keyframe(self) -> Keyframe | None:
        """That of the current segment."""
        return next((k for k in self.keyframes[-1:] if k.segment == self._segment), None)

    def add_odometry(self, odometry: OdometryResult) -> bool:
        """Record a scan's step, and return whether the scan must be passed to `add_keyframe`."""
        if odometry.prediction_reason and not odometry.reset_reason:
            return False
        if odometry.reset_reason:
            self._segment, self._drift_std = self._segment + 1, 0.0
        elif odometry.drift_std:
            # Errors along a degenerate direction are correlated, so their deviations add.
            scale = 1 + 2 * self._drift_std / odometry.drift_std
            self._covariance += scale * odometry.covariance
            self._drift_std += odometry.drift_std
        else:
            self._covariance, self._drift_std = self._covariance + odometry.covariance, 0.0
        last_keyframe = self._get_last_keyframe()
        index = len(self.keyframes) - (last_keyframe is not None)
        stamp_ns = odometry.timestamped.leveled.scan.stamp_ns
        self._scans.append(_ScanPose(stamp_ns, self._segment, index, odometry.pose))
        # Without a velocity, as after a reset or a gap, the scan is not deskewed.
        is_skewed = odometry.timestamped.has_point_times and odometry.filter_state is None
        if is_skewed or last_keyframe is None:
            return not is_skewed
        voxel_count = len(odometry.deskewed.fine_points)
        return is_keyframe(self._keyframe_sensor_pose, odometry.pose, voxel_count)

    def add_keyframe(self, odometry: OdometryResult, result: Result) -> None:
        """Store a scan without the moving objects that `result` shows."""
        leveled, pose = odometry.timestamped.leveled, odometry.odom_from_deskewed
        points = odometry.timestamped.deskew_points(odometry.motion)
        is_moving = find_moving_points(leveled.scan.xyz, result)[leveled.point_indices]
        is_kept = ~is_moving & (np.linalg.norm(points[:, :3], axis=1) < self._max_range)
        static = downsample_with_labels(points[is_kept], leveled.point_indices[is_kept], result)
        sensor_height, view, file = odometry.deskewed.sensor_height, None, self.keyframes.file
        if leveled.ground_problem:
            static[:, HEIGHT_COLUMN] = np.inf
        elif self._analyzer:
            view = view_scan(self._analyzer, points[:, :3], sensor_height, is_moving)
        path_length = self.keyframes[-1].path_length if self.keyframes else 0.0
        if self._get_last_keyframe():
            path_length += compute_pose_distance(self._keyframe_sensor_pose, odometry.pose)[0]
        self._scans[-1] = self._scans[-1]._replace(keyframe_index=len(self.keyframes))
        self.keyframes.append(
            Keyframe(
                pose,
                self._segment,
                path_length,
                self._covariance,
                sensor_height,
                odometry.up,
                scan_offset=file.append(odometry.deskewed.fine_points[:, :3]),
                static_offset=file.append(static),
                view_offset=file.append(*view) if view else None,
            )
        )
        self._covariance, self._keyframe_sensor_pose = np.zeros((6, 6)), odometry.pose

    def add_fixes(self, odometry: OdometryResult, fix: Fix | None, gnss: GnssFix | None) -> None:
        """Attach the localizer's `fix` and the `gnss` fix of a scan to the latest keyframe."""
        if (keyframe := self._get_last_keyframe()) is None or odometry.prediction_reason:
            return
        scan_from_keyframe = invert_transform(odometry.pose) @ keyframe.odom_pose
        if fix and fix.state == "tracking" and keyframe.localized_pose is None:
            keyframe.localized_pose = fix.transform @ scan_from_keyframe
            keyframe.localized_covariance = fix.covariance
        index = len(self.keyframes) - 1
        previous = self.gnss_fixes.get(index)
        if gnss and odometry.motion and (previous is None or abs(gnss.age) < abs(previous.fix.age)):
            scan_from_earlier = odometry.motion.scale_to_duration(-gnss.age)
            keyframe_from_earlier = invert_transform(scan_from_keyframe) @ scan_from_earlier
            antenna = transform_points(keyframe_from_earlier, gnss.antenna)
            self.gnss_fixes[index] = KeyframeFix(index, antenna, gnss)

    def iterate_trajectory(self, poses: dict[int, Array]) -> Iterator[tuple[int, Array]]:
        """The stamp (ns) and 4x4 pose of each scan whose keyframe is in `poses`, by its index."""
        for stamp_ns, segment, index, odom_pose in self._scans:
            if index in poses and (keyframe := self.keyframes[index]).segment == segment:
                yield stamp_ns, poses[index] @ invert_transform(keyframe.odom_pose) @ odom_pose
