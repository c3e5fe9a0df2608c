"""Keeping a pose in a map: the odometry predicts it, and each scan confirms it or fails to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import (
    compute_pose_distance,
    invert_transform,
    is_same_pose,
    make_block_rotation,
)
from pt3_perception.core.settings.localization import LocalizerSettings
from pt3_perception.core.state import StateDict
from pt3_perception.localization.covariances import (
    add_correlated,
    compute_position_std,
    inflate_weak_directions,
    move_covariance,
)
from pt3_perception.localization.maps.tiled_map import Submap, TiledMap
from pt3_perception.localization.odometry.lidar_odometry import OdometryResult
from pt3_perception.localization.registration.ambiguity import find_repetitions, list_contenders
from pt3_perception.localization.registration.fit_measures import FitMeasures
from pt3_perception.localization.registration.icp import Alignment, align_scan
from pt3_perception.localization.registration.scan_submap import ScanSubmap
from pt3_perception.localization.registration.verification import (
    DEGENERATE_REASON,
    RELOCALIZATION,
    TRACKING,
    is_contradicted,
    verify_pose,
)

_ENCLOSED_REASON = "the sensor is enclosed, as in an elevator, which may be moving"


@dataclass(frozen=True)
class _TrackingConfig:
    max_correction: tuple[float, float] = (1.0, 3.0)
    """Meters and degrees by which the map may correct the odometry, beyond its uncertainty."""
    guess_std: tuple[float, float] = (0.1, 0.005)
    """Meters and radians, added to the prediction's error where ICP chooses its first scale."""
    drift_per_meter: tuple[float, float] = (0.005, 0.0003)
    """Meters and radians by which LiDAR odometry drifts relative to a map."""
    unconfirmed_drift: float = 0.15
    """Meters per second while no scan confirms the pose: what fills the view may itself move."""
    unmapped_acceleration: float = 2.0
    """Meters per second squared, along a direction in which only the odometry is constrained: what
    constrains it is not in the map, and may be traffic."""
    enclosure_radius: float = 2.6
    """If nearly all returns are nearer than this (m), the sensor is in a closed cabin."""
    elevator_drift: float = 0.6
    """Vertical meters per second in such a cabin: a third of an elevator's speed."""
    repetition_std: float = 0.25
    """Standard deviation (m) from which a scan may snap to a repetition of the true pose."""
    search_std: float = 2.5
    """Standard deviation (m) from which only a search can rule that out."""
    max_jump: tuple[float, float] = (3.0, 4.0)
    """Meters plus standard deviations within which a relocalized pose agrees with the odometry."""


_CONFIG = _TrackingConfig()


class Confirmation(NamedTuple):
    overlap: float
    reason: str = ""
    """Why the scan does not confirm the pose; empty if it does."""
    is_contradicted: bool = False
    needs_search: bool = False
    """The scan would fix the pose, but the prediction is too uncertain for ICP alone."""


def _is_enclosed(scan: ScanSubmap) -> bool:
    """A few returns may pass through the gaps of a door."""
    rays = scan.sample_surfaces(TRACKING.sample_count).points - scan.center
    is_far = np.einsum("ij,ij->i", rays, rays) > _CONFIG.enclosure_radius**2
    return bool(50 * np.count_nonzero(is_far) < len(rays))


class PoseTracker:
    """`map_from_odom` is 4x4, relative to the origin of `submap.tiled_map`.

    `pose` is that of the latest deskewed scan in the same coordinates, and `covariance` its 6x6.
    """

    def __init__(
        self, map_from_odom: Array, submap: Submap, pose: Array, covariance: Array
    ) -> None:
        self.map_from_odom, self.submap, self.pose = map_from_odom, submap, pose
        # The odometry's drift and the unconfirmed motion: each is correlated only with itself.
        self._fit_covariance, self._drifts = (
            np.zeros((6, 6)),
            np.stack([covariance, 0 * covariance]),
        )
        self._degenerate_directions, self._unmapped_duration = np.empty((0, 6)), 0.0
        self._step_error = np.zeros((6, 6))  # from the velocity at the last constraining scan
        self._stamp_ns: int | None = None

    def state_dict(self) -> StateDict:
        return vars(self) | {"submap": self.submap.state_dict()}

    @classmethod
    def from_state_dict(cls, state: StateDict, tiled_map: TiledMap) -> PoseTracker:
        submap = Submap.from_state_dict(state["submap"], tiled_map)
        tracker = cls(state["map_from_odom"], submap, state["pose"], state["_drifts"][0])
        vars(tracker).update(state, submap=submap)
        return tracker

    @property
    def covariance(self) -> Array:
        return np.asarray(self._fit_covariance + self._drifts.sum(axis=0))

    @property
    def position_std(self) -> float:
        """Meters, in the least certain direction."""
        return compute_position_std(self.covariance)

    @property
    def max_error(self) -> float:
        """The distance (m) from `pose` within which the odometry allows the latest scan to be."""
        margin, std_count = _CONFIG.max_jump
        return margin + std_count * self.position_std

    def predict_pose(self, odometry: OdometryResult) -> None:
        pose = self.map_from_odom @ odometry.odom_from_deskewed
        step, rotation = (
            pose[:3, 3] - self.pose[:3, 3],
            make_block_rotation(self.map_from_odom[:3, :3]),
        )
        noise = rotation @ odometry.covariance @ rotation.T
        stamp_ns, interval = odometry.timestamped.leveled.scan.stamp_ns, odometry.interval
        skipped_time = (stamp_ns - (self._stamp_ns or stamp_ns)) / 1e9 - (interval or 0)
        self._stamp_ns = stamp_ns
        if interval and skipped_time > interval / 2:  # the odometry ran on scans that this did not
            noise *= (1 + skipped_time / interval) ** 2
            noise[:3, :3] += np.eye(3) * (_CONFIG.unconfirmed_drift * skipped_time) ** 2
        noise += np.diag(np.repeat(_CONFIG.drift_per_meter, 3) ** 2 * (step @ step))
        self.pose, self._drifts = pose, move_covariance(self._drifts, step)
        self._drifts[0] = add_correlated(self._drifts[0], noise)

    def add_unconfirmed_drift(self, odometry: OdometryResult, scan: ScanSubmap) -> None:
        """Grow the covariance for a `scan` that did not confirm the pose."""
        self._add_unmapped_drift(odometry)
        noise = np.diag([_CONFIG.unconfirmed_drift**2] * 3 + [0.0] * 3)
        if _is_enclosed(scan):
            up = self.pose[:3, :3] @ (np.eye(3)[2] if odometry.up is None else odometry.up)
            noise[:3, :3] = np.outer(up, up) * _CONFIG.elevator_drift**2
        self._drifts[1] = add_correlated(self._drifts[1], noise * (odometry.interval or 0) ** 2)

    def confirm_pose(
        self, odometry: OdometryResult, scan: ScanSubmap, settings: LocalizerSettings
    ) -> Confirmation:
        """Correct the predicted pose by `scan`, unless the result has a `reason`."""
        self._stamp_ns = odometry.timestamped.leveled.scan.stamp_ns
        if _is_enclosed(scan):
            return Confirmation(0.0, _ENCLOSED_REASON)
        target, position_std = self.submap.move_to(self.pose), self.position_std
        angle_std = float(self._drifts[0, 3:, 3:].trace()) ** 0.5
        guess_std = position_std + _CONFIG.guess_std[0], angle_std + _CONFIG.guess_std[1]
        alignment = align_scan(scan.scan, target, self.pose, guess_std=guess_std)
        measures = FitMeasures(scan, target, alignment.pose, TRACKING.sample_count)
        if reason := verify_pose(alignment, measures, TRACKING, settings.min_overlap):
            is_wrong = is_contradicted(measures) and is_contradicted(
                FitMeasures(scan, target, self.pose, TRACKING.sample_count)
            )
            return Confirmation(measures.overlap, reason, is_wrong)
        distance, angle = compute_pose_distance(self.pose, alignment.pose)
        max_distance, max_angle = np.add(
            _CONFIG.max_correction, (3 * position_std, 3 * np.degrees(angle_std))
        )
        if distance > max_distance or angle > max_angle:
            reason = f"the map and the odometry disagree by {distance:.1f} m, {angle:.0f} degrees"
            return Confirmation(measures.overlap, reason)
        # Only the drift along the degenerate directions remains.
        projection = alignment.degenerate_directions.T @ alignment.degenerate_duals
        self._degenerate_directions = alignment.degenerate_directions
        self._add_unmapped_drift(odometry)
        drifts = projection @ self._drifts @ projection.T
        carried = projection @ self._fit_covariance @ projection.T
        step_error = projection @ self._step_error @ projection.T + carried
        drifts[0] += carried
        if not odometry.has_wheel_motion:
            drifts[0] = add_correlated(drifts[0], step_error)
        if position_std > _CONFIG.repetition_std:
            remaining_std = compute_position_std(drifts.sum(axis=0))
            if remaining_std > settings.max_uncertainty:
                return Confirmation(measures.overlap, DEGENERATE_REASON)
            is_fixed = remaining_std < position_std / 2
            if is_fixed and position_std > _CONFIG.search_std:
                reason = f"the pose is uncertain by {position_std:.1f} m"
                return Confirmation(measures.overlap, reason, needs_search=True)
            if is_fixed and self._has_rival(scan, alignment, max_distance):
                reason = f"ambiguous: the scene repeats within {max_distance:.1f} m"
                return Confirmation(measures.overlap, reason)
        self.pose, self._drifts, self._step_error = alignment.pose, drifts, step_error
        self._fit_covariance = inflate_weak_directions(alignment.covariance)
        self.map_from_odom = alignment.pose @ invert_transform(odometry.odom_from_deskewed)
        return Confirmation(measures.overlap)

    def _add_unmapped_drift(self, odometry: OdometryResult) -> None:
        """Grow the covariance where the map is degenerate, but the odometry claims not to be."""
        directions, interval = self._degenerate_directions, odometry.interval or 0.0
        if not len(directions):
            self._unmapped_duration = 0.0
        elif not (odometry.drift_std or odometry.has_wheel_motion):
            self._unmapped_duration += interval
            step_std = _CONFIG.unmapped_acceleration * self._unmapped_duration * interval
            self._drifts[1] = add_correlated(
                self._drifts[1], step_std**2 * directions.T @ directions
            )

    def _has_rival(self, scan: ScanSubmap, alignment: Alignment, max_distance: float) -> bool:
        """Whether another pose within `max_distance` (m) of the prediction fits about as well."""
        sample_count, target = RELOCALIZATION.sample_count, self.submap.move_to(self.pose)
        measures = [FitMeasures(scan, target, alignment.pose, sample_count)]
        for seed in find_repetitions(measures[0], 2 * max_distance):
            if compute_pose_distance(self.pose, seed)[0] < max_distance:
                pose = align_scan(scan.scan, target, seed).pose
                if not is_same_pose(pose, alignment.pose):
                    measures.append(FitMeasures(scan, target, pose, sample_count))
        return list_contenders(measures) != [0]
