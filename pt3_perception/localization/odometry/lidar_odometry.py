"""LiDAR odometry: each deskewed scan is aligned to a local map, from a filter's prediction."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.context import NO_CONTEXT, Context
from pt3_perception.core.poses import (
    compute_pose_distance,
    invert_transform,
    make_leveling_transform,
    scale_motion,
)
from pt3_perception.core.settings.localization import LocalizerSettings
from pt3_perception.core.state import StateDict, Stateful
from pt3_perception.localization.odometry.deskew import Motion, TimedPoints, TimestampedScan
from pt3_perception.localization.odometry.estimator import Estimate, MotionEstimator, Step
from pt3_perception.localization.odometry.local_map import LocalMap
from pt3_perception.localization.odometry.motion_inputs import measure_up
from pt3_perception.localization.odometry.result import OdometryResult
from pt3_perception.localization.odometry.step_problem import Solution, compute_trajectory
from pt3_perception.localization.odometry.step_solver import StepSolver
from pt3_perception.localization.registration.surfaces import DownsampledScan
from pt3_perception.terrain.leveling import LeveledScan

__all__ = ["LidarOdometry", "OdometryResult"]


@dataclass(frozen=True)
class _OdometryConfig:
    default_period: float = 0.1
    """Seconds assumed between equal stamps. Most LiDARs are 10 Hz."""
    max_unregistered_count: int = 5
    """Consecutive scans that may neither register nor extend the local map, until a reset."""
    max_outlier_count: int = 2
    """The same for scans whose step alone is more uncertain than `max_uncertainty`."""
    keyframe_spacing: tuple[float, float] = (1.0, 10.0)
    """Meters and degrees. Closer scans add little, and a sparse sensor's rings match each other."""
    keyframe_inlier_fraction: float = 0.7
    """A scan that fits worse shows enough new surfaces to be a keyframe anyway."""


_CONFIG = _OdometryConfig()
_log = logging.getLogger(__name__)


class LidarOdometry(Stateful):
    """Scan-to-map odometry in six degrees of freedom.

    Its frame is continuous. It is level if the first scan shows the ground or has an accelerometer,
    and its origin is on that ground below the sensor, or else at the sensor.
    """

    state_attributes = (
        "_estimator",
        "_solver",
        "_local_map",
        "_keyframe_pose",
        "_stamp_ns",
        "_frame",
        "_mid_time",
        "_ground_normal",
        "_drift_std",
        "_unregistered_count",
        "_reset_count",
        "_logged_messages",
    )

    def __init__(self, settings: LocalizerSettings) -> None:
        self.settings = settings
        self.motion: Motion | None = None
        """The latest motion between two scans, if it is known."""
        self._estimator, self._solver = MotionEstimator(), StepSolver()
        self._local_map, self._keyframe_pose = LocalMap(settings.voxel_size, np.zeros(3)), np.eye(4)
        self._stamp_ns: int | None = None
        self._frame, self._mid_time = "", 0.0
        self._skewed_keyframe: TimedPoints | None = None  # the local map's only scan
        self._ground_normal: Array | None = None  # the latest seen, in the odometry frame
        self._drift_std, self._unregistered_count, self._reset_count = 0.0, 0, 0
        self._logged_messages: list[str] = []

    def state_dict(self) -> StateDict:
        skewed_keyframe = self._skewed_keyframe and vars(self._skewed_keyframe)
        return super().state_dict() | {"motion": self.motion, "skewed_keyframe": skewed_keyframe}

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        self.motion = state["motion"] and Motion(*state["motion"])
        self._skewed_keyframe = state["skewed_keyframe"] and TimedPoints(**state["skewed_keyframe"])

    def __call__(
        self, leveled: LeveledScan, stamp_ns: int, context: Context = NO_CONTEXT
    ) -> OdometryResult:
        """Register the next scan. The IMU and the wheels in `context` predict its pose."""
        interval = None if self._stamp_ns is None else (stamp_ns - self._stamp_ns) / 1e9
        interval = _CONFIG.default_period if interval == 0 else interval
        scan = TimestampedScan(leveled, self.settings, interval if (interval or 0) > 0 else None)
        if scan.time_problem:
            self._log_once(f"deskewing is off: {scan.time_problem}")
        if interval is None:
            result = self._restart(scan, _choose_initial_pose(leveled, context), "")
        elif interval < 0:  # as when a bag loops: the sensor may be anywhere
            result = self._restart(scan, self._estimator.state.pose, "the scans' time jumped back")
        elif leveled.scan.frame != self._frame:
            pose, self._estimator = self._estimator.state.pose, MotionEstimator()
            result = self._restart(scan, pose, "the scans' frame changed")
        else:
            result = self._track_scan(scan, interval, context)
        self._stamp_ns, self._frame, self._mid_time = stamp_ns, leveled.scan.frame, scan.mid_time
        self.motion = result.motion
        return result

    def _log_once(self, message: str) -> None:
        if message not in self._logged_messages:
            self._logged_messages.append(message)
            _log.warning("%s", message)

    def _track_scan(
        self, scan: TimestampedScan, interval: float, context: Context
    ) -> OdometryResult:
        estimator, end = self._estimator, scan.mid_time
        start = min(self._mid_time - interval, end - interval / 2)
        step = estimator.begin_step(context, interval, start, end)
        if self._skewed_keyframe:
            self._deskew_keyframe(self._skewed_keyframe, scan, step)
        solution = self._solver(scan.timed_points, self._local_map, step, self.settings)
        # One uninformative scan loses nothing yet: the next may register to the same local map.
        is_outlier = solution.drift_std > self.settings.max_uncertainty and not step.is_gap
        is_outlier = (
            is_outlier
            and self._unregistered_count < _CONFIG.max_outlier_count
            and self._drift_std <= self.settings.max_uncertainty
        )
        if is_outlier:
            solution = solution._replace(
                problem=solution.problem or _UNCONSTRAINED_REASON, extends_map=False
            )
        self._unregistered_count = 0 if solution.extends_map else self._unregistered_count + 1
        if not solution.drift_std:
            self._drift_std = 0.0
        elif not (step.has_velocity or solution.is_translation_measured):
            self._drift_std = np.inf
        elif not is_outlier:
            self._drift_std += solution.drift_std
        estimator.finish_step(
            step, solution.estimate, is_rotation_measured=solution.is_rotation_measured
        )
        if estimator.imu_monitor.rate_scale != 1:
            self._log_once("the IMU's angular velocity is in deg/s, and is converted to rad/s")
        if self._unregistered_count > _CONFIG.max_unregistered_count or (
            self._drift_std > self.settings.max_uncertainty
        ):
            if solution.problem or step.inputs.wheel_motion is not None:
                self._drift_std = 0.0  # otherwise every step is as unknown, until one is measured
            reason = f"odometry failed: {solution.problem or _UNCONSTRAINED_REASON}"
            return self._restart(scan, _compute_pose_at_stamp(solution.estimate, scan), reason)
        return self._make_result(scan, step, solution, interval)

    def _make_result(
        self, scan: TimestampedScan, step: Step, solution: Solution, interval: float
    ) -> OdometryResult:
        (state, inputs), monitor = solution.estimate, self._estimator.imu_monitor
        odom_from_deskewed = state.pose @ invert_transform(scan.leveled.leveled_from_scan)
        is_deskewed = not (step.is_gap and scan.has_point_times)
        if solution.extends_map and is_deskewed:
            self._update_local_map(solution.deskewed, odom_from_deskewed, solution.inlier_fraction)
        transform = invert_transform(state.previous_pose) @ state.pose
        if interval != step.duration:
            transform = scale_motion(transform, interval / step.duration)
        up, is_up_from_imu = self._update_up(solution.deskewed, odom_from_deskewed)
        is_imu_used = step.raw_imu is not None and step.inputs.imu is not None
        return OdometryResult(
            scan,
            Motion(transform, interval, solution.trajectory),
            solution.deskewed,
            odom_from_deskewed,
            _compute_pose_at_stamp(solution.estimate, scan),
            solution.step_covariance,
            interval,
            drift_std=solution.drift_std,
            overlap=solution.inlier_fraction,
            prediction_reason=solution.problem,
            up=up,
            is_up_from_imu=is_up_from_imu,
            reset_count=self._reset_count,
            has_wheel_motion=inputs.wheel_motion is not None,
            warning="; ".join(dict.fromkeys(step.warnings)),
            filter_state=None if step.is_gap else self._estimator.state,
            imu_scales=(monitor.rate_scale, monitor.acceleration_scale) if is_imu_used else None,
        )

    def _update_up(self, scan: DownsampledScan, pose: Array) -> tuple[Array | None, bool]:
        """`OdometryResult.up` and `is_up_from_imu` for `scan`, at `pose` in the odometry frame."""
        if scan.has_ground:
            self._ground_normal = pose[:3, 2].copy()
        imu_up = self._estimator.compute_up()
        up = self._ground_normal if imu_up is None else imu_up
        return None if up is None else up @ pose[:3, :3], imu_up is not None

    def _update_local_map(self, scan: DownsampledScan, pose: Array, inlier_fraction: float) -> None:
        sensor_pose = self._estimator.state.pose
        distance, angle = compute_pose_distance(self._keyframe_pose, sensor_pose)
        max_distance, max_angle = _CONFIG.keyframe_spacing
        is_novel = inlier_fraction < _CONFIG.keyframe_inlier_fraction
        if distance > max_distance or angle > max_angle or is_novel:
            self._local_map.insert(scan, pose, distance)
            self._keyframe_pose = sensor_pose

    def _deskew_keyframe(self, keyframe: TimedPoints, scan: TimestampedScan, step: Step) -> None:
        """Rebuild the local map from its only scan, with the velocity that the next scan gives.

        Both scans are skewed alike, so their alignment gives the motion without deskewing.
        `step` then starts from the corrected state.
        """
        skewed_points = replace(scan.timed_points, half_span=0.0)
        solution = StepSolver()(skewed_points, self._local_map, step, self.settings)
        state = solution.estimate.state
        if solution.is_rotation_measured:
            self._estimator.recheck_imu(step, state)
        initial_state = step.initial_state.adopt_velocities(state)
        # The keyframe's pose was reported for its stamp, and the filter's is for its mid time.
        times = np.array([step.start - keyframe.mid_time, step.start])
        pose = initial_state.integrate(step.inputs.imu, times)[0][1]
        step.initial_state = replace(initial_state, pose=pose, previous_pose=pose)
        trajectory = compute_trajectory(step.initial_state, step.inputs.imu, step.start, keyframe)
        self._start_local_map(keyframe.deskew(trajectory, self.settings), keyframe, pose)
        self._skewed_keyframe = None

    def _start_local_map(self, scan: DownsampledScan, points: TimedPoints, pose: Array) -> Array:
        """Replace the local map by `scan`, whose sensor is at `pose`. Returns the scan's pose."""
        odom_from_deskewed = pose @ invert_transform(points.leveled_from_scan)
        self._local_map, self._keyframe_pose = LocalMap(self.settings.voxel_size, pose[:3, 3]), pose
        self._local_map.insert(scan, odom_from_deskewed, 0.0)
        return np.asarray(odom_from_deskewed)

    def _restart(self, scan: TimestampedScan, pose: Array, reason: str) -> OdometryResult:
        """Start a new local map from `scan` at `pose`. `reason` is empty for the first scan."""
        deskewed = scan.deskew(None)
        odom_from_deskewed = self._start_local_map(deskewed, scan.timed_points, pose)
        self._estimator.restart(pose)
        self._reset_count += bool(reason)
        self._solver, self._unregistered_count, self._ground_normal = StepSolver(), 0, None
        self._skewed_keyframe = scan.timed_points if scan.has_point_times else None
        covariance = np.eye(6) * (1e2 if reason else 1e-6)
        up, is_up_from_imu = self._update_up(deskewed, odom_from_deskewed)
        return OdometryResult(
            scan,
            None,
            deskewed,
            odom_from_deskewed,
            pose,
            covariance,
            None,
            reason,
            reset_count=self._reset_count,
            up=up,
            is_up_from_imu=is_up_from_imu,
        )


_UNCONSTRAINED_REASON = "the scene does not constrain the pose in every direction, as in a corridor"


def _compute_pose_at_stamp(estimate: Estimate, scan: TimestampedScan) -> Array:
    state, imu = estimate.state, estimate.inputs.imu
    if not scan.mid_time:
        return state.pose
    return np.asarray(state.integrate(imu, np.array([scan.mid_time, 0.0]))[0][1])


def _choose_initial_pose(leveled: LeveledScan, context: Context) -> Array:
    """The 4x4 pose of the first scan, which defines the odometry frame."""
    pose = leveled.leveled_from_scan.copy()
    if leveled.ground_problem:
        if (up := measure_up(context.imu)) is not None:
            pose = make_leveling_transform(pose[:3, :3] @ up) @ pose
        pose[:3, 3] = 0, 0, context.height or 0
    pose[:2, 3] = 0
    return pose
