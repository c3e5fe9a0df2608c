"""Checks of the IMU and the wheels against the LiDAR's motion: units, jumps and lasting faults."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.context import ImuSamples
from pt3_perception.core.poses import to_rotation_vector
from pt3_perception.core.state import Stateful
from pt3_perception.localization.odometry.motion_filter import STANDARD_GRAVITY
from pt3_perception.ops.jit import kernel


@dataclass(frozen=True)
class _ImuRules:
    max_interval: float = 0.25
    """Seconds without a sample across which the IMU is not integrated."""
    max_extrapolation: float = 0.11
    """Seconds for which the first or last sample is held: one period of a 10 Hz IMU."""
    max_rate: float = 40.0
    """rad/s, past a gyroscope's usual range of 2,000 deg/s. A faster sample is corrupt."""
    max_acceleration: float = 32 * STANDARD_GRAVITY
    """m/s², likewise."""
    max_rate_change: tuple[float, float] = (2.0, 50.0)
    """Between two samples: rad/s, and more per second of their interval."""
    max_acceleration_change: tuple[float, float] = (60.0, 100.0)
    """The same in m/s²."""
    gravity_ratio: float = 2.0
    """The accelerometer's typical magnitude must be within this factor of 1 g, in either unit."""
    holdoff_count: int = 100
    """Scans for which an accelerometer stays unused after it showed no gravity. If its driver
    subtracts gravity, braking at 1 m/s² would pass for 1 g."""
    rate_tolerance: tuple[float, float] = (0.1, 0.3)
    """The gyroscope agrees with the LiDAR within this rate (rad/s) plus this fraction."""
    fault_count: int = 3
    """Net scans of disagreement after which the gyroscope's unit changes, or it is not used."""
    gross_ratio: float = 2.0
    """An error of this many tolerances while turning counts as all of them."""


@dataclass(frozen=True)
class _WheelRules:
    max_speed: float = 100.0
    """m/s."""
    max_acceleration: tuple[float, float] = (12.0, 20.0)
    """m/s² and rad/s². A larger change from the LiDAR's and the wheels' last steps is a jump."""
    tolerance: tuple[float, float] = (0.1, 0.05)
    """Meters and radians that are added to that limit."""


_IMU, _WHEELS = _ImuRules(), _WheelRules()
_DEGREE = math.radians(1)


class ImuMonitor(Stateful):
    """Converts samples to SI units, and withholds those that cannot be right."""

    state_attributes = (
        "rate_scale",
        "acceleration_scale",
        "_fault_count",
        "_other_unit_count",
        "_holdoff_count",
    )

    def __init__(self) -> None:
        self.rate_scale, self.acceleration_scale = 1.0, 0.0  # 0 until a unit is recognized
        self._fault_count = self._other_unit_count = self._holdoff_count = 0

    @property
    def is_faulty(self) -> bool:
        return self._fault_count >= _IMU.fault_count

    def recognize_acceleration_unit(self, imu: ImuSamples) -> None:
        """Set `acceleration_scale` by the magnitude of gravity. It is 0 if gravity is absent."""
        if imu.acceleration is not None and len(imu.acceleration):
            magnitudes = np.sort(np.einsum("ij,ij->i", imu.acceleration, imu.acceleration))
            magnitude = math.sqrt(magnitudes[len(magnitudes) // 2]) / STANDARD_GRAVITY
            scales = [
                scale
                for scale in (1.0, STANDARD_GRAVITY)
                if 1 / _IMU.gravity_ratio < scale * magnitude < _IMU.gravity_ratio
            ]
            self._holdoff_count = max(self._holdoff_count - 1, 0) if scales else _IMU.holdoff_count
            self.acceleration_scale = 0.0 if self._holdoff_count else scales[0]

    def check_rotation(self, imu: ImuSamples, motion: Array, start: float, end: float) -> bool:
        """Compare raw samples with the LiDAR's 4x4 `motion`. True if `rate_scale` has changed."""
        first, last = imu.time.searchsorted((start, end)).tolist()
        rates = imu.angular_velocity[max(min(first, last - 1), 0) : max(last, 1)]
        measured = rates.sum(axis=0) / len(rates)
        expected = to_rotation_vector(motion) / (end - start)
        speed, other_scale = math.hypot(*expected), _DEGREE / self.rate_scale
        tolerance = _IMU.rate_tolerance[0] + _IMU.rate_tolerance[1] * speed
        error = math.dist(measured * self.rate_scale, expected)
        is_turning = speed > tolerance  # at rest, any unit and any mounting agree
        if error < tolerance:
            if is_turning:
                self._fault_count, self._other_unit_count = max(self._fault_count - 1, 0), 0
            return False
        weight = _IMU.fault_count if is_turning and error > _IMU.gross_ratio * tolerance else 1
        self._fault_count = min(self._fault_count + weight, 2 * _IMU.fault_count)
        is_other_unit = math.dist(measured * other_scale, expected) < tolerance
        self._other_unit_count = self._other_unit_count + weight if is_other_unit else 0
        if self._other_unit_count < _IMU.fault_count:
            return False
        self.rate_scale, self._fault_count, self._other_unit_count = other_scale, 0, 0
        return True


def convert_samples(
    imu: ImuSamples, rate_scale: float, acceleration_scale: float
) -> ImuSamples | None:
    """Contiguous samples in SI units, without corrupt ones; None if none is left.

    An `acceleration_scale` of 0 drops the accelerometer.
    """
    rates, accelerations = imu.angular_velocity * rate_scale, None
    is_valid = _find_valid_values(imu.time, rates, _IMU.max_rate, _IMU.max_rate_change)
    if imu.acceleration is not None and acceleration_scale:
        accelerations = imu.acceleration * acceleration_scale
        limits = _IMU.max_acceleration, _IMU.max_acceleration_change
        is_valid &= _find_valid_values(imu.time, accelerations, *limits)
    if is_valid.all():
        return ImuSamples(imu.time, rates, accelerations, imu.position)
    if not len(rows := np.flatnonzero(is_valid)):
        return None
    accelerations = None if accelerations is None else accelerations[rows]
    return ImuSamples(imu.time[rows], rates[rows], accelerations, imu.position)


@kernel
def _find_valid_values(
    times: Array, values: Array, max_value: float, max_change: tuple[float, float]
) -> Array:
    """(N,) mask of the rows that are in range, and are no spike: far from each neighboring row."""
    is_valid = np.ones(len(values), np.bool_)
    for i in range(len(values)):
        for axis in range(3):
            is_near = len(values) == 1
            for j in range(max(i - 1, 0), min(i + 2, len(values))):
                limit = max_change[0] + max_change[1] * abs(times[j] - times[i])
                is_near |= j != i and abs(values[j, axis] - values[i, axis]) < limit
            is_valid[i] &= is_near and abs(values[i, axis]) < max_value
    return is_valid


def is_covered(imu: ImuSamples, start: float, end: float) -> bool:
    """Whether the samples span `start` to `end` (s) with no dropout."""
    times = imu.time
    if times[0] > start + _IMU.max_extrapolation or times[-1] < end - _IMU.max_extrapolation:
        return False
    first, last = times.searchsorted((start, end)).tolist()
    times = times[max(first - 1, 0) : last + 1]
    return bool((times[1:] - times[:-1]).max(initial=0) <= _IMU.max_interval)


def is_plausible_step(step: Array, velocities: Array, duration: float) -> bool:
    """Whether the (6,) `step` can follow the (6,) `velocities` in `duration` (s).

    A sudden stop can, as in a collision.
    """
    expected = velocities * duration
    error = step - expected
    if squared_length := expected[:3] @ expected[:3]:
        fraction = float(step[:3] @ expected[:3] / squared_length)
        error[:3] = step[:3] - expected[:3] * min(max(fraction, 0.0), 1.0)
    return all(
        math.hypot(*error[part]) < tolerance + acceleration * duration**2
        for part, tolerance, acceleration in zip(
            (slice(3), slice(3, 6)), _WHEELS.tolerance, _WHEELS.max_acceleration, strict=True
        )
    )


def to_step_vector(motion: Array) -> Array:
    """The translation and the rotation vector of a 4x4 `motion`, as (6,)."""
    return np.concatenate([motion[:3, 3], to_rotation_vector(motion)])


class WheelMonitor(Stateful):
    """Rejects a step of wheel odometry that no vehicle can make, as when its driver restarts."""

    state_attributes = ("_velocities", "_has_previous_step")

    def __init__(self) -> None:
        # Two, because a jump that is interpolated at a scan's stamp is split over two steps.
        self._velocities: deque[Array] = deque(maxlen=2)
        self._has_previous_step = False

    def measure_velocities(
        self, motion: Array | None, duration: float, lag: float, expected: Array | None
    ) -> Array | None:
        """The (6,) velocities `lag` seconds after the 4x4 `motion`; None if it is a jump or absent.

        `expected` is the filter's estimate, if it has one. All are in the sensor's frame.
        """
        had_previous_step, self._has_previous_step = self._has_previous_step, False
        if motion is None or not np.isfinite(motion).all():
            return None
        step = to_step_vector(motion)
        if math.hypot(*step[:3]) > _WHEELS.max_speed * duration:
            return None
        history, velocities = list(self._velocities), step / duration
        self._velocities.append(velocities)
        if not (
            expected is None
            or is_plausible_step(step, expected, duration)
            or sum(is_plausible_step(step, past, duration) for past in history) == 2
        ):
            return None
        self._has_previous_step = True
        change = velocities - history[-1] if had_previous_step else 0
        return np.asarray(velocities + change * lag / duration)


def measure_up(imu: ImuSamples | None) -> Array | None:
    """The (3,) direction of the accelerometer's mean, if it has one that shows gravity."""
    if imu is None or imu.acceleration is None:
        return None
    (monitor := ImuMonitor()).recognize_acceleration_unit(imu)
    force = np.median(imu.acceleration, axis=0)
    length = math.hypot(*force)
    return force / length if monitor.acceleration_scale and length > 0 else None
