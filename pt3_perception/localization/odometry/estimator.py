"""The motion filter with its inputs: which of them predict a step, and which the LiDAR refutes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.context import Context, ImuSamples
from pt3_perception.core.poses import (
    apply_pose_update,
    compute_pose_update,
    invert_transform,
    to_rotation_vector,
)
from pt3_perception.core.state import StateDict, Stateful
from pt3_perception.localization.odometry import motion_filter as parts
from pt3_perception.localization.odometry.motion_filter import FilterState
from pt3_perception.localization.odometry.motion_inputs import (
    ImuMonitor,
    WheelMonitor,
    convert_samples,
    is_covered,
    to_step_vector,
)


@dataclass(frozen=True)
class _EstimatorConfig:
    max_coasting_interval: float = 3.0
    """Seconds. Across a longer gap only the gyroscope and the wheels predict anything."""
    max_squared_distance: float = 50.0
    """Squared Mahalanobis distance of the LiDAR's pose above which an input is refuted."""
    max_refuted_count: int = 3
    """Consecutive refutations after which the IMU's biases and gravity are estimated anew."""
    max_gravity_std: float = 0.5
    """m/s² across the estimated gravity, up to which it gives the up direction: 3 degrees."""
    wheel_acceleration_scale: float = 10.0
    """Factor on the accelerations that are allowed for, so that the estimate does not lag the
    wheels while braking."""
    max_rest_motion: float = 1e-4
    """Meters and radians in a step, below which the wheels stand still."""
    min_reported_error: float = 0.25
    """Meters. Wheels that are refuted by less have merely slipped."""


_CONFIG = _EstimatorConfig()


class Inputs(NamedTuple):
    """The measurements that predict one step, in SI units."""

    imu: ImuSamples | None = None
    wheel_motion: Array | None = None

    @property
    def measures_velocity(self) -> bool:
        """Whether the velocity follows from them, and is not merely taken to be constant."""
        has_accelerometer = self.imu is not None and self.imu.acceleration is not None
        return has_accelerometer or self.wheel_motion is not None

    @property
    def is_at_rest(self) -> bool:
        motion = self.wheel_motion
        return motion is not None and np.abs(motion - np.eye(4)).max() < _CONFIG.max_rest_motion


@dataclass(eq=False)
class Step:
    """The interval between two scans' mid times, in seconds from the later scan's stamp."""

    initial_state: FilterState
    start: float
    end: float
    inputs: Inputs
    raw_imu: ImuSamples | None = None
    has_velocity: bool = True
    """Whether an earlier step or the wheels give the speed."""
    is_gap: bool = False
    coasted_offset: Array | None = None
    """(3,) translation across a gap at the earlier velocity, if that is known."""
    imu_lag: float = 0.0
    """Seconds by which the gyroscope's interval differs from this one. Likewise for the wheels."""
    wheel_lag: float = 0.0
    warnings: list[str] = field(default_factory=list)

    @property
    def duration(self) -> float:
        return self.end - self.start

    def predict(self, inputs: Inputs) -> FilterState:
        scale = 1.0 if inputs.wheel_motion is None else _CONFIG.wheel_acceleration_scale
        state = self.initial_state.predict(inputs.imu, self.start, self.end, self.imu_lag, scale)
        if inputs.wheel_motion is None:
            return state
        # The lag makes an error only while the velocities change.
        change = to_step_vector(inputs.wheel_motion) / self.duration - self.initial_state.velocities
        lag_stds = self.wheel_lag * np.linalg.norm(change.reshape(2, 3), axis=1)
        return state.update_with_wheels(inputs.wheel_motion, lag_stds)

    def iterate_subsets(self, inputs: Inputs) -> Iterator[Inputs]:
        """The proper subsets of `inputs`, the most informative first."""
        imu, wheel_motion = inputs
        imu_options: list[ImuSamples | None] = [imu, None] if imu else [None]
        if imu and imu.acceleration is not None:
            imu_options.insert(1, replace(imu, acceleration=None))
        for imu_option in imu_options:
            if wheel_motion is not None and imu_option is not imu:
                yield Inputs(imu_option, wheel_motion)
            if wheel_motion is not None or imu_option is not imu:
                yield Inputs(imu_option, None)


class Estimate(NamedTuple):
    state: FilterState
    inputs: Inputs
    """Those that the LiDAR did not refute."""


def correct_prediction(
    step: Step, prediction: Estimate, pose: Array, covariance: Array, basis: Array
) -> Estimate:
    """As `FilterState.update_with_pose`, but without the inputs that `pose` refutes."""
    for inputs in chain([prediction.inputs], step.iterate_subsets(prediction.inputs)):
        prior = prediction.state if inputs is prediction.inputs else step.predict(inputs)
        state, squared_distance = prior.update_with_pose(pose, covariance, basis)
        if squared_distance > _CONFIG.max_squared_distance and not inputs.measures_velocity:
            # A constant velocity is only a model: allow for a jolt in what is not measured.
            jolt = compute_pose_update(prior.pose, pose) * np.repeat([1, inputs.imu is None], 3)
            prior = prior.widen(jolt, step.duration)
            state, squared_distance = prior.update_with_pose(pose, covariance, basis)
        if squared_distance <= _CONFIG.max_squared_distance:
            break
    return Estimate(state, inputs)


class MotionEstimator(Stateful):
    """`state` is at the mid time of the latest scan."""

    state_attributes = ("imu_monitor", "_wheel_monitor", "has_velocity", "_refuted_count")

    def __init__(self) -> None:
        self.state = FilterState.from_pose(np.eye(4))
        self.imu_monitor, self._wheel_monitor = ImuMonitor(), WheelMonitor()
        self.has_velocity, self._refuted_count = False, 0

    def state_dict(self) -> StateDict:
        return super().state_dict() | {"state": vars(self.state)}

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        self.state = FilterState(**state["state"])

    def restart(self, pose: Array) -> None:
        """Continue from `pose`, with unknown velocities. The biases are kept."""
        state = replace(self.state, pose=pose, previous_pose=pose)
        self.state, self.has_velocity = state.reinitialize(slice(parts.RATE.stop)), False

    def compute_up(self) -> Array | None:
        """The (3,) unit vector against gravity in the odometry frame, once the IMU gives it."""
        gravity, covariance = self.state.values[parts.GRAVITY], self.state.covariance
        variance = covariance[parts.GRAVITY, parts.GRAVITY].trace() / 3
        is_known = self.state.has_gravity and variance < _CONFIG.max_gravity_std**2
        return gravity / -math.hypot(*gravity) if is_known else None

    def begin_step(self, context: Context, interval: float, start: float, end: float) -> Step:
        """Check and convert the inputs. `interval` (s) is between the two scans' stamps."""
        step = Step(self.state, start, end, Inputs(), has_velocity=self.has_velocity)
        if interval > _CONFIG.max_coasting_interval:
            if self.has_velocity and context.motion is None:
                step.coasted_offset = self.state.values[parts.VELOCITY] * interval
            step.is_gap, step.has_velocity = True, False
            step.initial_state = self.state.reinitialize(parts.VELOCITY, 0).reinitialize(
                parts.RATE, 0
            )
        span = context.interval or interval
        lag = abs(end) + abs(interval - span) / 2
        imu = wheel_motion = None
        if context.imu is not None:
            if is_covered(context.imu, start, end):
                step.raw_imu = context.imu
                imu = self._convert_imu(step, context.imu)
        elif context.turn is not None and np.isfinite(context.turn).all():
            rates = np.tile(to_rotation_vector(context.turn) / span, (2, 1))
            imu, step.imu_lag = ImuSamples(np.array([0.0, 0.01]), rates), lag
        expected = self.state.velocities if step.has_velocity else None
        velocities = self._wheel_monitor.measure_velocities(context.motion, span, end, expected)
        if velocities is not None:
            wheel_motion = apply_pose_update(np.eye(4), velocities * step.duration)
            step.wheel_lag, step.has_velocity = lag, True
        elif context.motion is not None:
            distance = np.linalg.norm(context.motion[:3, 3])
            step.warnings.append(f"wheel odometry jumped by {distance:.1f} m and is not used")
        step.inputs = Inputs(imu, wheel_motion)
        return step

    def recheck_imu(self, step: Step, state: FilterState) -> None:
        """Correct the IMU of `step` by a preliminary result, before it deskews the first scan."""
        if step.raw_imu and not step.is_gap:
            motion = invert_transform(state.previous_pose) @ state.pose
            self.imu_monitor.check_rotation(step.raw_imu, motion, step.start, step.end)
            step.inputs = step.inputs._replace(imu=self._convert_imu(step, step.raw_imu))

    def _convert_imu(self, step: Step, raw_imu: ImuSamples) -> ImuSamples | None:
        """The usable samples in SI units. Initializes gravity in `step` if it has none."""
        monitor, previous_scale = self.imu_monitor, self.imu_monitor.acceleration_scale
        monitor.recognize_acceleration_unit(raw_imu)
        if monitor.is_faulty:
            step.warnings.append(
                "the IMU is not used: its rotation contradicts the LiDAR's. Check its TF and stamps"
            )
            return None
        imu = convert_samples(
            raw_imu, monitor.rate_scale, 0 if step.is_gap else monitor.acceleration_scale
        )
        if imu is None or not is_covered(imu, step.start, step.end):
            return None
        state = step.initial_state
        if imu.acceleration is not None and (
            not state.has_gravity or previous_scale != monitor.acceleration_scale
        ):
            force = state.pose[:3, :3] @ imu.acceleration.mean(axis=0)
            gravity = -parts.STANDARD_GRAVITY * force / max(math.hypot(*force), 1e-9)
            state = state.reinitialize(parts.ACCELEROMETER_BIAS, 0)
            step.initial_state = state.reinitialize(parts.GRAVITY, gravity)
        return imu

    def finish_step(self, step: Step, estimate: Estimate, *, is_rotation_measured: bool) -> None:
        """Adopt `estimate`, and learn from the inputs that it left out."""
        state, (imu, wheel_motion) = estimate.state, step.inputs
        motion = invert_transform(state.previous_pose) @ state.pose
        if wheel_motion is not None and estimate.inputs.wheel_motion is None:
            error = math.dist(motion[:3, 3], wheel_motion[:3, 3])
            if error > _CONFIG.min_reported_error:
                step.warnings.append(f"wheel odometry contradicts the LiDAR by {error:.1f} m")
        self._refuted_count = 0 if estimate.inputs.imu is imu else self._refuted_count + 1
        has_new_unit = False
        if step.raw_imu and is_rotation_measured and not step.is_gap:
            has_new_unit = self.imu_monitor.check_rotation(
                step.raw_imu, motion, step.start, step.end
            )
        if has_new_unit or self._refuted_count == _CONFIG.max_refuted_count:
            self._refuted_count = 0
            state = state.reinitialize(slice(parts.GYRO_BIAS.start, parts.GRAVITY.stop), 0)
        self.has_velocity = not step.is_gap
        if step.is_gap:  # the mean velocity across it says little, so keep the earlier as a guess
            state = state.adopt_velocities(self.state).reinitialize(parts.VELOCITY)
            state = state.reinitialize(parts.RATE, 0)
        self.state = state
