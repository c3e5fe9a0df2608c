"""The odometry's pose and twist after its latest scan, from the IMU and the wheels."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.context import ImuSamples
from pt3_perception.core.poses import apply_pose_update, to_rotation_vector
from pt3_perception.core.state import StateDict
from pt3_perception.localization.odometry.motion_filter import (
    GYRO_BIAS,
    NOISE,
    RATE,
    VELOCITY,
    FilterState,
)
from pt3_perception.localization.odometry.motion_inputs import is_plausible_step, to_step_vector


@dataclass(frozen=True)
class _ExtrapolationModel:
    correction_time: float = 0.1
    """Time constant (s) with which the output takes up a scan's correction, instead of jumping."""
    acceleration_std: float = 0.2
    """m/s²: what is left of the accelerometer's bias and of gravity."""
    rate_std: float = 0.005
    """rad/s: the same for the gyroscope."""


_MODEL = _ExtrapolationModel()


class Extrapolation(NamedTuple):
    """An immutable state of the sensor at `stamp_ns`."""

    state: FilterState
    """Its covariance stays that of the scan."""
    stamp_ns: int
    correction: Array
    """The (6,) update from the pose of `state` to the smoothed one."""
    imu_position: Array
    """(3,) point of the sensor's frame whose velocity `state` has."""
    velocity_std: Array
    """(2,) m/s and rad/s."""
    drift_std: Array
    """(2,) m and rad, since the scan."""

    @classmethod
    def from_filter(cls, state: FilterState, stamp_ns: int) -> Extrapolation:
        variances = state.covariance.diagonal()
        velocity_std = np.sqrt([variances[VELOCITY].max(), variances[RATE].max()])
        return cls(state, stamp_ns, np.zeros(6), np.zeros(3), velocity_std, np.zeros(2))

    @classmethod
    def from_state_dict(cls, state: StateDict) -> Extrapolation:
        objects: StateDict = {"state": FilterState(**state["state"])}
        return cls(**state | objects)

    def state_dict(self) -> StateDict:
        return self._asdict() | {"state": vars(self.state)}

    @property
    def pose(self) -> Array:
        """The smoothed 4x4 pose in the odometry frame."""
        return apply_pose_update(self.state.pose, self.correction)

    def advance(
        self, stamp_ns: int, imu: ImuSamples | None, wheel_motion: Array | None
    ) -> Extrapolation:
        """Move on to a later `stamp_ns`.

        `imu` is in SI units, with times relative to `stamp_ns`. `wheel_motion` is the sensor's 4x4
        motion in this step; it gives what `imu` does not measure, unless it is a jump.
        """
        duration, state = (stamp_ns - self.stamp_ns) / 1e9, self.state
        values, imu_position = state.values.copy(), np.zeros(3)
        poses, values[VELOCITY], _ = state.integrate(imu, np.array([-duration, 0.0]))
        pose, (velocity_std, rate_std) = poses[1], self.velocity_std.tolist()
        if wheel_motion is not None and not is_plausible_step(
            to_step_vector(wheel_motion), state.velocities, duration
        ):
            wheel_motion = None
        if imu is not None:
            last = min(int(imu.time.searchsorted(0.0)), len(imu.time) - 1)
            values[RATE], rate_std = imu.angular_velocity[last] - values[GYRO_BIAS], _MODEL.rate_std
        elif wheel_motion is not None:
            pose[:3, :3] = state.pose[:3, :3] @ wheel_motion[:3, :3]
            values[RATE] = to_rotation_vector(wheel_motion) / duration
            rate_std = _MODEL.rate_std + NOISE.wheel_yaw[1] * math.hypot(*values[RATE])
        else:
            rate_std += NOISE.angular_acceleration * duration
        if imu is not None and imu.acceleration is not None:
            imu_position = imu.position
            velocity_std += _MODEL.acceleration_std * duration
        elif wheel_motion is not None:
            step = state.pose[:3, :3] @ wheel_motion[:3, 3]
            pose[:3, 3], values[VELOCITY] = state.pose[:3, 3] + step, step / duration
            velocity_std = NOISE.wheel_slip[0] + NOISE.wheel_slip[1] * math.hypot(*step) / duration
        else:
            velocity_std += NOISE.acceleration * duration
        stds = np.array([velocity_std, rate_std])
        return Extrapolation(
            replace(state, pose=pose, values=values),
            stamp_ns,
            self.correction * math.exp(-duration / _MODEL.correction_time),
            imu_position,
            stds,
            self.drift_std + stds * duration,
        )
