"""The fused odometry and its TF: a message for each sample of the IMU, or else of the wheels."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from threading import Lock
from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import compute_pose_update, make_cross_matrix
from pt3_perception.core.state import StateDict, Stateful
from pt3_perception.io.clouds.cloud import make_header
from pt3_perception.io.ros import messages, topics
from pt3_perception.io.ros.frames import SensorFrames
from pt3_perception.io.ros.messages import MessageDict
from pt3_perception.io.ros.motion_buffer import MotionBuffer
from pt3_perception.localization.odometry.extrapolation import Extrapolation
from pt3_perception.localization.odometry.motion_inputs import convert_samples, is_covered
from pt3_perception.localization.odometry.result import OdometryResult

_MAX_SILENCE_NS = 150_000_000  # a source with no sample for this long has stopped; 10 Hz passes
_MIN_INTERVAL_NS = 1_500_000  # a faster source is decimated, or its messages would fill a core


class _ScanInfo(NamedTuple):
    """What the latest scan determined, as plain data."""

    sensor_frame: str
    odometry_frame: str
    base_frame: str
    sensor_from_base: Array
    odom_child: tuple[str, Array] | None
    """As `SensorFrames.get_odom_child`."""
    imu_scales: tuple[float, float] | None
    covariance: Array
    max_uncertainty: float


class FusedOdometry(Stateful):
    """Continues each scan's odometry through the samples in `motion_buffer`. Thread-safe."""

    def __init__(
        self,
        motion_buffer: MotionBuffer,
        publish: Callable[[topics.Topic, Callable[[], MessageDict]], None],
    ) -> None:
        self._buffer, self._publish, self._lock = motion_buffer, publish, Lock()
        self._latest: tuple[Extrapolation, _ScanInfo] | None = None
        self._published_ns: int | None = None

    def state_dict(self) -> StateDict:
        latest = self._latest and (self._latest[0].state_dict(), self._latest[1])
        return {"latest": latest, "published_ns": self._published_ns}

    def load_state_dict(self, state: StateDict) -> None:
        latest, self._published_ns = state["latest"], state["published_ns"]
        self._latest = latest and (Extrapolation.from_state_dict(latest[0]), _ScanInfo(*latest[1]))

    def stop(self) -> None:
        """Publish nothing until the next `set_odometry`."""
        with self._lock:
            self._latest = self._published_ns = None

    def set_odometry(
        self, odometry: OdometryResult, frames: SensorFrames, max_uncertainty: float
    ) -> bool:
        """Continue from a new scan, until the drift since it exceeds `max_uncertainty` (m).

        Returns whether the fused odometry has published up to this scan. If so, its transform from
        `odom` replaces the scan's, which would be older and slightly different.
        """
        mid_ns = frames.stamp_ns + round(odometry.timestamped.mid_time * 1e9)
        with self._lock:
            if self._latest and self._latest[1].sensor_frame != frames.sensor_frame:
                self._latest = self._published_ns = None
            self._forget_if_clock_was_reset()
            published_ns = self._published_ns
            is_current = published_ns is not None and mid_ns - published_ns < _MAX_SILENCE_NS
            if odometry.filter_state is None:  # with no velocity, the previous scan's is better
                return is_current
            info = _ScanInfo(
                frames.sensor_frame,
                frames.odometry_frame,
                frames.base_frame,
                frames.sensor_from_base,
                frames.get_odom_child(),
                odometry.imu_scales,
                odometry.covariance,
                max_uncertainty,
            )
            current = Extrapolation.from_filter(odometry.filter_state, mid_ns)
            if self._latest and is_current:
                previous, previous_info = self._latest
                stamp_ns = max(previous.stamp_ns, mid_ns)
                previous = self._advance(previous, previous_info, stamp_ns)
                current = self._advance(current, info, stamp_ns)
                correction = compute_pose_update(current.state.pose, previous.pose)
                current = current._replace(correction=correction)
            self._latest = current, info
            return is_current

    def _forget_if_clock_was_reset(self) -> None:
        latest_ns = max(self._buffer.imu.latest_ns or 0, self._buffer.wheels.latest_ns or 0)
        if self._published_ns is not None and latest_ns < self._published_ns:
            self._latest = self._published_ns = None

    def publish_until(self, end_ns: int = sys.maxsize) -> None:
        """Publish a message for each new sample up to `end_ns`."""
        with self._lock:
            self._forget_if_clock_was_reset()
            if self._latest is None:
                return
            current, info = self._latest
            for stamp_ns in self._select_stamps(info, current.stamp_ns, end_ns):
                if stamp_ns - current.stamp_ns < _MIN_INTERVAL_NS:
                    continue
                current = self._advance(current, info, stamp_ns)
                if current.drift_std[0] > info.max_uncertainty:
                    self._latest = self._published_ns = None
                    return
                self._latest, self._published_ns = (current, info), stamp_ns
                self._publish(topics.FUSED_ODOMETRY, partial(_make_odometry, current, info))
                if info.odom_child:
                    make_message = partial(_make_tf, current, info.odometry_frame, *info.odom_child)
                    self._publish(topics.TF, make_message)

    def _select_stamps(self, info: _ScanInfo, start_ns: int, end_ns: int) -> list[int]:
        """The IMU's stamps after `start_ns`, and the wheels' where the IMU is silent or unused."""
        imu, wheels, stamps = self._buffer.imu, self._buffer.wheels, []
        if info.imu_scales:
            stamps = imu.get_stamps(start_ns, end_ns)
        for stamp_ns in wheels.get_stamps(start_ns, end_ns):
            has_imu = info.imu_scales and imu.get_stamps(stamp_ns - _MAX_SILENCE_NS, stamp_ns)
            if (
                not has_imu
                and self._buffer.lookup_mounting(wheels, info.sensor_frame, stamp_ns) is not None
            ):
                stamps.append(stamp_ns)
        return sorted(set(stamps))

    def _advance(self, current: Extrapolation, info: _ScanInfo, stamp_ns: int) -> Extrapolation:
        frame, start_ns, imu, wheel_motion = info.sensor_frame, current.stamp_ns, None, None
        if stamp_ns == start_ns:
            return current
        if info.imu_scales and (
            imu := self._buffer.lookup_imu(frame, stamp_ns, start_ns, stamp_ns)
        ):
            imu = convert_samples(imu, *info.imu_scales)
            imu = imu if imu and is_covered(imu, (start_ns - stamp_ns) / 1e9, 0.0) else None
        if imu is None or imu.acceleration is None:
            wheel_motion = self._buffer.lookup_wheel_motion(frame, start_ns, stamp_ns)
        return current.advance(stamp_ns, imu, wheel_motion)


def _make_odometry(current: Extrapolation, info: _ScanInfo) -> MessageDict:
    """The base's pose, with the covariance of the scan's step and since; and its twist."""
    base_position, base_axes = info.sensor_from_base[:3, 3], info.sensor_from_base[:3, :3]
    velocity, rate = current.state.velocities.reshape(2, 3)
    velocity = velocity + make_cross_matrix(rate) @ (base_position - current.imu_position)
    covariance = info.covariance + np.diag(np.repeat(current.drift_std, 3) ** 2)
    return {
        "header": make_header(current.stamp_ns, info.odometry_frame),
        "child_frame_id": info.base_frame,
        "pose": {
            "pose": messages.make_pose(current.pose @ info.sensor_from_base),
            "covariance": covariance.ravel().tolist(),
        },
        "twist": {
            "twist": {
                "linear": messages.make_vector(velocity @ base_axes),
                "angular": messages.make_vector(rate @ base_axes),
            },
            "covariance": np.diag(np.repeat(current.velocity_std, 3) ** 2).ravel().tolist(),
        },
    }


def _make_tf(
    current: Extrapolation, odom_frame: str, child_frame: str, sensor_from_child: Array
) -> MessageDict:
    header, pose = make_header(current.stamp_ns, odom_frame), current.pose @ sensor_from_child
    return {"transforms": [messages.make_transform_stamped(header, child_frame, pose)]}
