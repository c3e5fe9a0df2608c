"""TF, wheel odometry, IMU samples and GNSS fixes, fed by a node's subscriptions or a bag."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from pt3_perception.core.arrays import Array
from pt3_perception.core.context import Context, GnssFix, ImuSamples
from pt3_perception.core.poses import invert_transform, scale_motion
from pt3_perception.io.clouds.cloud import get_stamp_ns
from pt3_perception.io.ros import topics
from pt3_perception.io.ros.sample_history import SampleHistory
from pt3_perception.io.ros.tf_buffer import TransformBuffer, parse_pose


@dataclass(frozen=True)
class _MeasurementLimits:
    max_lag: float = 0.02
    """Seconds by which the latest transform may precede a scan's stamp."""
    max_extrapolation: float = 0.05
    """Seconds by which wheel odometry is extrapolated past its latest message."""
    max_interval: float = 0.5
    """Seconds without a message after which a source is silent, and is not interpolated."""
    imu_margin: float = 0.25
    """Seconds of IMU samples before the previous scan's stamp, which its points may precede."""
    max_imu_value: float = 5000.0
    """On any axis, in any unit. A larger value is corrupt."""
    max_gnss_age: float = 1.5
    """Seconds. Many receivers give one fix per second."""
    default_gnss_std: tuple[float, float, float] = (5.0, 5.0, 10.0)
    """Meters east, north and up, for a fix with no covariance: a receiver with no corrections."""


_LIMITS = _MeasurementLimits()


class MotionBuffer:
    """The robot's `tf`, and the recent samples of its `wheels`, `imu` and `gnss`.

    A sample of `wheels` is a 4x4 pose. One of `imu` is the angular velocity and the acceleration,
    which is NaN if absent. One of `gnss` is latitude, longitude, altitude and the covariance.
    """

    uses_tf_odometry = True
    """False where it may come from a localizer that works on the same scan: whether it has arrived
    would then decide the result."""

    def __init__(self) -> None:
        self.tf = TransformBuffer()
        self.wheels, self.imu, self.gnss = SampleHistory(), SampleHistory(), SampleHistory()

    def add_message(self, topic: topics.Topic, message: Any) -> None:
        """Add a TFMessage, Odometry, Imu or NavSatFix. An invalid one is ignored."""
        if topic.message_type == topics.TF.message_type:
            for stamped in message.transforms:
                self.tf.add_message(stamped, static=topic.latched)
            return
        if topic.message_type == topics.WHEEL_ODOMETRY.message_type:
            history, frame = self.wheels, message.child_frame_id
            value = parse_pose(message.pose.pose.position, message.pose.pose.orientation)
        elif topic.message_type == topics.IMU.message_type:
            history, frame, value = self.imu, message.header.frame_id, _parse_imu(message)
        else:
            history, frame, value = self.gnss, message.header.frame_id, _parse_gnss(message)
        if value is not None:
            history.add_sample(frame, get_stamp_ns(message), value)

    def covers(self, end_ns: int) -> bool:
        """Whether the IMU and the wheels have each reached `end_ns`, or are silent."""
        return not any(
            latest_ns is not None and 0 < end_ns - latest_ns <= _LIMITS.max_interval * 1e9
            for latest_ns in (self.imu.latest_ns, self.wheels.latest_ns)
        )

    def fill_context(
        self,
        context: Context,
        sensor_frame: str,
        odom_frame: str,
        previous_ns: int | None,
        stamp_ns: int,
        end_ns: int,
    ) -> Context:
        """Copy `context` with the `motion`, `turn`, `imu` and `gnss` of one scan.

        `previous_ns` is the previous scan's stamp, and `end_ns` the time of this scan's last point.
        Messages after the first one at or past `end_ns` do not affect the result.
        """
        start_ns = stamp_ns if previous_ns is None else min(previous_ns, stamp_ns)
        margin_ns = round(_LIMITS.imu_margin * 1e9)
        imu = self.lookup_imu(sensor_frame, stamp_ns, start_ns - margin_ns, end_ns)
        motion = turn = None
        if start_ns < stamp_ns:
            motion = self.lookup_motion(sensor_frame, odom_frame, start_ns, stamp_ns)
            turn = None if imu is None else _integrate_rates(imu, (start_ns - stamp_ns) / 1e9)
        gnss = self._lookup_gnss(sensor_frame, stamp_ns)
        interval = (stamp_ns - start_ns) / 1e9 or None
        return replace(context, motion=motion, turn=turn, imu=imu, gnss=gnss, interval=interval)

    def describe_unusable_sources(self, sensor_frame: str, stamp_ns: int) -> str:
        """Name the sources that have messages but no TF to `sensor_frame`; empty if none."""
        return "; ".join(
            f"{name} is not used: TF has no transform from {history.frame!r} to {sensor_frame!r}"
            for name, history in (("the IMU", self.imu), ("wheel odometry", self.wheels))
            if history.latest_ns is not None
            and self.lookup_mounting(history, sensor_frame, stamp_ns) is None
        )

    def lookup_mounting(
        self, history: SampleHistory, sensor_frame: str, stamp_ns: int
    ) -> Array | None:
        """The 4x4 from the frame of `history` to `sensor_frame`, or None if TF lacks it."""
        return self.tf.lookup(sensor_frame, history.frame, stamp_ns, _LIMITS.max_interval)

    def lookup_imu(
        self, sensor_frame: str, stamp_ns: int, start_ns: int, end_ns: int
    ) -> ImuSamples | None:
        """The samples that enclose `start_ns` to `end_ns`, with times relative to `stamp_ns`."""
        stamps, values = self.imu.get_enclosing(start_ns, end_ns)
        max_interval_ns = round(_LIMITS.max_interval * 1e9)
        is_near = (stamps > start_ns - max_interval_ns) & (stamps < end_ns + max_interval_ns)
        if not is_near.any():
            return None
        if (sensor_from_imu := self.lookup_mounting(self.imu, sensor_frame, stamp_ns)) is None:
            return None
        values, rotation = values[is_near], sensor_from_imu[:3, :3]
        acceleration = values[:, 3:] @ rotation.T
        return ImuSamples(
            (stamps[is_near] - stamp_ns) / 1e9,
            values[:, :3] @ rotation.T,
            acceleration if np.isfinite(acceleration).all() else None,
            sensor_from_imu[:3, 3],
        )

    def lookup_motion(
        self, sensor_frame: str, odom_frame: str, start_ns: int, end_ns: int
    ) -> Array | None:
        """Return the sensor's 4x4 `start_from_end`, from the wheel odometry topic or else TF."""
        wheel_motion = self.lookup_wheel_motion(sensor_frame, start_ns, end_ns)
        if wheel_motion is not None or sensor_frame == odom_frame or not self.uses_tf_odometry:
            return wheel_motion
        start, end = (
            self.tf.lookup(odom_frame, sensor_frame, stamp_ns, _LIMITS.max_lag)
            for stamp_ns in (start_ns, end_ns)
        )
        # A static transform that only connects the tree is not a motion measurement.
        is_measured = self.tf.has_dynamic_link(sensor_frame)
        return (
            invert_transform(start) @ end
            if is_measured and start is not None and end is not None
            else None
        )

    def lookup_wheel_motion(self, sensor_frame: str, start_ns: int, end_ns: int) -> Array | None:
        """Return the sensor's 4x4 `start_from_end`, from the wheel odometry topic."""
        start, end = self._interpolate_wheels(start_ns), self._interpolate_wheels(end_ns)
        if start is None or end is None:
            return None
        if (mounting := self.lookup_mounting(self.wheels, sensor_frame, end_ns)) is None:
            return None
        return np.asarray(mounting @ invert_transform(start) @ end @ invert_transform(mounting))

    def _interpolate_wheels(self, stamp_ns: int) -> Array | None:
        if (latest_ns := self.wheels.latest_ns) is None:
            return None
        if stamp_ns - latest_ns > _LIMITS.max_extrapolation * 1e9:
            return None
        stamps, poses = self.wheels.get_enclosing(min(stamp_ns, latest_ns - 1), stamp_ns)
        if stamp_ns in stamps:
            return np.asarray(poses[stamps.searchsorted(stamp_ns)])
        if len(stamps) < 2 or stamps[1] - stamps[0] > _LIMITS.max_interval * 1e9:
            return None
        fraction = (stamp_ns - stamps[0]) / (stamps[1] - stamps[0])
        return np.asarray(poses[0] @ scale_motion(invert_transform(poses[0]) @ poses[1], fraction))

    def _lookup_gnss(self, sensor_frame: str, stamp_ns: int) -> GnssFix | None:
        for fix_ns, values in self.gnss.get_latest(stamp_ns, 1):
            if (age := (stamp_ns - fix_ns) / 1e9) <= _LIMITS.max_gnss_age:
                mounting = self.lookup_mounting(self.gnss, sensor_frame, stamp_ns)
                antenna = np.zeros(3) if mounting is None else mounting[:3, 3]
                latitude, longitude, altitude = values[:3].tolist()
                covariance = values[3:].reshape(3, 3)
                return GnssFix(latitude, longitude, altitude, covariance, age, antenna)
        return None


def _parse_imu(message: Any) -> Array | None:
    """A first covariance element of -1 marks a quantity that the IMU does not measure."""
    rate, acceleration = message.angular_velocity, message.linear_acceleration
    values = np.array([rate.x, rate.y, rate.z, acceleration.x, acceleration.y, acceleration.z])
    is_valid = np.abs(values) < _LIMITS.max_imu_value
    if message.angular_velocity_covariance[0] == -1 or not is_valid[:3].all():
        return None
    if message.linear_acceleration_covariance[0] == -1 or not is_valid[3:].all():
        values[3:] = np.nan
    return values


def _parse_gnss(message: Any) -> Array | None:
    """None for a negative status, and for the 0°, 0° that drivers publish with no fix."""
    latitude, longitude = message.latitude, message.longitude
    is_on_earth = abs(latitude) <= 90 and abs(longitude) <= 360
    if message.status.status < 0 or not is_on_earth or latitude == longitude == 0:
        return None
    covariance = np.array(message.position_covariance, float).reshape(3, 3)
    covariance = (covariance + covariance.T) / 2
    is_known = message.position_covariance_type != 0 and np.isfinite(covariance).all()
    if not is_known or np.linalg.eigvalsh(covariance[:2, :2])[0] <= 0:
        covariance = np.diag(_LIMITS.default_gnss_std) ** 2
    elif np.linalg.eigvalsh(covariance)[0] <= 0:  # a 2D fix
        covariance[2], covariance[:, 2] = 0, (0, 0, _LIMITS.default_gnss_std[2] ** 2)
    altitude = message.altitude if np.isfinite(message.altitude) else np.nan
    return np.array([latitude, longitude, altitude, *covariance.ravel()])


def _integrate_rates(imu: ImuSamples, start: float) -> Array | None:
    """The 3x3 rotation from time `start` (s) to 0, or None if the samples do not cover it."""
    times = np.r_[start, imu.time[(imu.time > start) & (imu.time < 0)], 0]
    intervals = np.diff(times)
    max_lag = _LIMITS.max_extrapolation
    if imu.time[0] > start + max_lag or imu.time[-1] < -max_lag:
        return None
    if np.diff(imu.time).max(initial=0) > _LIMITS.max_interval:
        return None
    centers = times[:-1] + intervals / 2
    rates = np.column_stack([np.interp(centers, imu.time, axis) for axis in imu.angular_velocity.T])
    rotations = Rotation.from_rotvec(rates * intervals[:, None]).as_matrix()
    while len(rotations) > 1:  # the ordered product, by pairs
        paired_count = len(rotations) // 2 * 2
        products = rotations[:paired_count:2] @ rotations[1:paired_count:2]
        rotations = np.concatenate([products, rotations[paired_count:]])
    return np.asarray(rotations[0])
