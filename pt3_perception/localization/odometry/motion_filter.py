"""An error-state Kalman filter of pose, velocity, IMU biases, gravity and the wheels' scale.

Position, rotation and velocity errors are in the odometry frame's axes. The state also holds the
previous pose, so that wheel odometry can measure the step, and so that the step has a covariance.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.context import ImuSamples
from pt3_perception.core.poses import (
    apply_pose_update,
    compute_pose_update,
    make_cross_matrix,
    to_rotation_vector,
)
from pt3_perception.localization.odometry.integration import integrate_samples

STANDARD_GRAVITY = 9.80665  # m/s²
POSITION, ROTATION, VELOCITY, RATE, GYRO_BIAS, ACCELEROMETER_BIAS, GRAVITY = (
    slice(start, start + 3) for start in range(0, 21, 3)
)
WHEEL_SCALE, POSE, PREVIOUS_POSE, _SIZE = slice(21, 22), slice(0, 6), slice(22, 28), 28


@dataclass(frozen=True)
class _InitialStd:
    """Of a state that nothing has measured."""

    velocity: float = 15.0
    """m/s."""
    rate: float = 1.0
    """rad/s."""
    gyro_bias: float = 0.02
    """rad/s: an uncalibrated MEMS gyroscope."""
    accelerometer_bias: float = 0.2
    """m/s²."""
    gravity: float = 3.0
    """m/s². It starts from the accelerometer, while the vehicle may be accelerating."""
    wheel_scale: float = 0.02


@dataclass(frozen=True)
class _NoiseModel:
    """Standard deviations."""

    acceleration: float = 2.0
    """m/s² that a constant velocity misses. Emergency braking is four times this."""
    min_velocity_change: float = 0.5
    """m/s. An unobserved velocity is taken to change by at most its own size plus this."""
    angular_acceleration: float = 1.0
    """rad/s² that a constant rate misses."""
    gyro: tuple[float, float] = (0.001, 0.02)
    """Noise density (rad/√s), and vibration (rad/s) that each sample aliases."""
    accelerometer: tuple[float, float] = (0.03, 0.5)
    """Noise density (m/s/√s), and vibration (m/s²) that each sample aliases."""
    gyro_scale: float = 0.005
    """Fraction of the rotation, from errors of scale and mounting."""
    time_offset: float = 0.005
    """Seconds between the IMU's clock and the LiDAR's."""
    gyro_bias_walk: float = 1e-4
    """rad/s/√s."""
    accelerometer_bias_walk: float = 2e-3
    """m/s²/√s."""
    gravity_walk: float = 2e-3
    """m/s²/√s, since the odometry frame's tilt drifts."""
    wheel_scale_walk: float = 1e-3
    """Per √s."""
    wheel_slip: tuple[float, float] = (0.001, 0.02)
    """Along the direction of travel: meters, and a fraction of the step."""
    wheel_sway: tuple[float, float] = (0.002, 0.08)
    """The same across it. Wheels measure neither the suspension nor sideslip."""
    wheel_yaw: tuple[float, float, float] = (0.0005, 0.05, 0.005)
    """Radians, a fraction of the step's rotation, and radians per meter."""
    wheel_tilt: float = 0.02
    """Radians of roll and pitch, which the wheels do not measure at all."""


_INITIAL, NOISE = _InitialStd(), _NoiseModel()
_INITIAL_VARIANCES = np.square(
    np.repeat(
        [0, 0, *(vars(_INITIAL)[name] for name in vars(_INITIAL)), 0], [3, 3, 3, 3, 3, 3, 3, 1, 6]
    )
)
_WALK_VARIANCES = np.zeros(_SIZE)
_WALK_VARIANCES[GYRO_BIAS.start : WHEEL_SCALE.stop] = np.square(
    [NOISE.gyro_bias_walk] * 3
    + [NOISE.accelerometer_bias_walk] * 3
    + [NOISE.gravity_walk] * 3
    + [NOISE.wheel_scale_walk]
)
_IDENTITY, _ZERO, _NO_SAMPLES = np.eye(3), np.zeros(3), np.empty((0, 3))
_COPY_POSE = np.eye(_SIZE)
_COPY_POSE[PREVIOUS_POSE] = _COPY_POSE[POSE]
_STEP = np.eye(_SIZE)[POSE] - np.eye(_SIZE)[PREVIOUS_POSE]


@dataclass(frozen=True, eq=False)
class FilterState:
    """An immutable estimate. Times are seconds on the clock of the `ImuSamples` that are passed."""

    pose: Array
    """4x4, from the scan's frame to the odometry's."""
    previous_pose: Array
    values: Array
    """(28,) laid out as the errors. The entries of the two poses are unused."""
    covariance: Array
    """28x28."""

    @classmethod
    def from_pose(cls, pose: Array) -> FilterState:
        """At rest, as far as anything is known."""
        return cls(pose, pose, np.zeros(_SIZE), np.diag(_INITIAL_VARIANCES))

    @property
    def has_gravity(self) -> bool:
        return bool(self.values[GRAVITY].any())

    @property
    def velocities(self) -> Array:
        """(6,) linear and angular velocity, in the sensor's frame."""
        return np.concatenate([self.values[VELOCITY] @ self.pose[:3, :3], self.values[RATE]])

    @property
    def step_covariance(self) -> Array:
        """6x6 of `pose` relative to `previous_pose`."""
        return np.asarray(_STEP @ self.covariance @ _STEP.T)

    def reinitialize(self, part: slice, value: Array | float | None = None) -> FilterState:
        """Give `part` its initial uncertainty, and `value` if there is one."""
        values, covariance = self.values.copy(), self.covariance.copy()
        values[part] = values[part] if value is None else value
        covariance[part], covariance[:, part] = 0, 0
        covariance[part, part] = np.diag(_INITIAL_VARIANCES[part])
        return replace(self, values=values, covariance=covariance)

    def adopt_velocities(self, later: FilterState) -> FilterState:
        """Take the velocity and the rate of `later`, in the sensor's frame, as a first guess."""
        values, velocity = self.values.copy(), later.values[VELOCITY] @ later.pose[:3, :3]
        values[VELOCITY], values[RATE] = self.pose[:3, :3] @ velocity, later.values[RATE]
        return replace(self, values=values)

    def integrate(self, imu: ImuSamples | None, times: Array) -> tuple[Array, Array, Array]:
        """As `integrate_samples`, from this state at `times[0]`. With no `imu`, at its rate."""
        values, position, accelerations = self.values, _ZERO, _NO_SAMPLES
        if imu is None:
            sample_times, rates, gyro_bias = _ZERO[:1], values[None, RATE], _ZERO
        else:
            sample_times, rates, gyro_bias = imu.time, imu.angular_velocity, values[GYRO_BIAS]
            if imu.acceleration is not None:
                position, accelerations = imu.position, imu.acceleration
        return integrate_samples(
            self.pose,
            values[VELOCITY],
            gyro_bias,
            values[ACCELEROMETER_BIAS],
            values[GRAVITY],
            position,
            sample_times,
            rates,
            accelerations,
            times,
        )

    def predict(
        self,
        imu: ImuSamples | None,
        start: float,
        end: float,
        time_offset_std: float,
        acceleration_scale: float,
    ) -> FilterState:
        """Propagate from `start` to `end` (s).

        A velocity or rate that `imu` does not measure jumps at `start` and is then constant, so
        that a measured step gives its mean. `time_offset_std` (s) adds to that of the noise model,
        and `acceleration_scale` multiplies the size of those jumps.
        """
        duration, values = end - start, self.values.copy()
        poses, values[VELOCITY], jacobian = self.integrate(imu, np.array([start, end]))
        transition, variances = _COPY_POSE.copy(), _WALK_VARIANCES * duration
        jump_variances = np.zeros(_SIZE)
        transition[POSITION, VELOCITY] = duration * _IDENTITY
        if imu is None:
            transition[:9, RATE] = jacobian[:, 3:6]
            jump_variances[RATE] = (NOISE.angular_acceleration * acceleration_scale * duration) ** 2
        else:
            transition[:9, GYRO_BIAS], transition[RATE] = -jacobian[:, 3:6], 0
            last = min(int(imu.time.searchsorted(end)), len(imu.time) - 1)
            values[RATE] = imu.angular_velocity[last] - values[GYRO_BIAS]
            period = float(imu.time[-1] - imu.time[0]) / max(len(imu.time) - 1, 1)
            gyro_density = NOISE.gyro[0] ** 2 + NOISE.gyro[1] ** 2 * period
            rate_change = math.dist(values[RATE], self.values[RATE])
            variances[RATE] = gyro_density / max(period, 1e-3)
            variances[ROTATION] = (
                gyro_density * duration
                + (NOISE.gyro_scale * math.hypot(*values[RATE]) * duration) ** 2
                + ((NOISE.time_offset + time_offset_std) * rate_change) ** 2
            )
        if imu is None or imu.acceleration is None:
            jump_variances[VELOCITY] = (NOISE.acceleration * acceleration_scale * duration) ** 2
            variances[VELOCITY] = (
                NOISE.acceleration * duration / 2
            ) ** 2  # from mean to last value
        else:
            transition[:9, ROTATION] = jacobian[:, :3]
            transition[:9, ACCELEROMETER_BIAS] = -jacobian[:, 6:]
            transition[POSITION, GRAVITY] = duration**2 / 2 * _IDENTITY
            transition[VELOCITY, GRAVITY] = duration * _IDENTITY
            density = NOISE.accelerometer[0] ** 2 + NOISE.accelerometer[1] ** 2 * period
            variances[VELOCITY] = density * duration
            # The LiDAR's stamps jitter, which moves a fast sensor along its path.
            jitter = NOISE.time_offset / 10 * math.hypot(*values[VELOCITY])
            variances[POSITION] = density * duration**3 / 3 + jitter**2
        covariance = transition @ (self.covariance + np.diag(jump_variances)) @ transition.T
        # One Newton step toward an orthonormal matrix, or rounding errors would accumulate.
        pose, rotation = poses[1], poses[1, :3, :3]
        pose[:3, :3] = 1.5 * rotation - 0.5 * rotation @ rotation.T @ rotation
        return FilterState(pose, self.pose, values, covariance + np.diag(variances))

    def update_with_pose(
        self, pose: Array, covariance: Array, basis: Array
    ) -> tuple[FilterState, float]:
        """Measure the 4x4 `pose`, with a 6x6 `covariance`, along the (K, 6) rows of `basis`.

        Also returns the squared Mahalanobis distance of the measurement.
        """
        jacobian = np.zeros((len(basis), _SIZE))
        jacobian[:, POSE] = basis
        residual = basis @ compute_pose_update(self.pose, pose)
        return self._update(jacobian, residual, basis @ covariance @ basis.T)

    def update_with_wheels(self, motion: Array, extra_stds: Array) -> FilterState:
        """Measure the 4x4 `previous_from_current`. `extra_stds` (m, rad) add to the model's."""
        step = self.previous_pose[:3, :3] @ motion[:3, 3]
        expected = self.previous_pose @ motion
        expected[:3, 3] += self.values[WHEEL_SCALE] * step
        jacobian, length = _STEP.copy(), math.hypot(*step)
        jacobian[POSITION, PREVIOUS_POSE][:, 3:] = make_cross_matrix(step)
        jacobian[POSITION, WHEEL_SCALE] = -step[:, None]
        slip = NOISE.wheel_slip[0] + NOISE.wheel_slip[1] * length + extra_stds[0]
        sway = NOISE.wheel_sway[0] + NOISE.wheel_sway[1] * length + extra_stds[0]
        angle = math.hypot(*to_rotation_vector(motion))
        yaw = NOISE.wheel_yaw[0] + NOISE.wheel_yaw[1] * angle + NOISE.wheel_yaw[2] * length
        tilt = NOISE.wheel_tilt
        covariance = np.diag(np.square([sway, sway, sway, tilt, tilt, yaw + extra_stds[1]]))
        if length:
            covariance[:3, :3] -= (sway**2 - slip**2) / length**2 * np.outer(step, step)
        return self._update(jacobian, compute_pose_update(self.pose, expected), covariance)[0]

    def _update(self, jacobian: Array, residual: Array, noise: Array) -> tuple[FilterState, float]:
        cross_covariance = self.covariance @ jacobian.T
        information = np.linalg.inv(jacobian @ cross_covariance + noise)
        gain = cross_covariance @ information
        correction, retained = gain @ residual, np.eye(_SIZE) - gain @ jacobian
        covariance = retained @ self.covariance @ retained.T + gain @ noise @ gain.T  # Joseph form
        state = FilterState(
            apply_pose_update(self.pose, correction[POSE]),
            apply_pose_update(self.previous_pose, correction[PREVIOUS_POSE]),
            self.values + correction,
            covariance,
        )
        return state, float(residual @ information @ residual)

    def widen(self, update: Array, duration: float) -> FilterState:
        """Allow for a jump of the velocities that moved the pose by `update` in `duration` (s)."""
        error = np.zeros(_SIZE)
        error[POSE], error[VELOCITY] = update, update[:3] / duration
        error[RATE] = update[3:] @ self.pose[:3, :3] / duration
        return replace(self, covariance=self.covariance + 4 * np.outer(error, error))

    def anchor(self, directions: Array, duals: Array) -> FilterState:
        """Drop the pose's error along the (K, 6) `directions`, whose coordinates `duals` measure.

        The local map is built at the estimated poses, so it shares that error.
        """
        projection = np.eye(_SIZE)
        projection[POSE, POSE] -= directions.T @ duals
        return replace(self, covariance=projection @ self.covariance @ projection.T)

    def sustain_acceleration(self, directions: Array, duration: float) -> FilterState:
        """Widen the velocity along the (K, 6) `directions`, in which nothing measures it.

        Braking lasts, so the standard deviation grows linearly with time, not as a random walk's.
        """
        covariance, velocity = self.covariance.copy(), self.values[VELOCITY]
        max_std = math.hypot(*velocity) + NOISE.min_velocity_change
        for direction in directions[:, :3]:
            variance = direction @ covariance[VELOCITY, VELOCITY] @ direction
            std = min(math.sqrt(max(variance, 0)) + NOISE.acceleration * duration, max_std)
            growth = max(std**2 - variance - (NOISE.acceleration * duration) ** 2, 0)
            covariance[VELOCITY, VELOCITY] += growth * np.outer(direction, direction)
        return replace(self, covariance=covariance)
