"""One track: a constant-velocity Kalman filter, with a filtered size, class and heading.

Everything is in a fixed frame with z up. Horizontal vectors are complex numbers, x + iy: a scan has
a hundred tracks, and NumPy's overhead on such small arrays would be most of the tracker's time.
"""

from __future__ import annotations

import cmath
import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.state import StateDict


@dataclass(frozen=True)
class _FilterConfig:
    process_noise: float = 2.0
    """Square root of the white-noise acceleration's spectral density (m/s per root second)."""
    vehicle_length: float = 2.5
    """Length (m) above which a new object is expected to be as fast as a vehicle."""
    history_duration: float = 1.5
    """Time (s) over which an object is tested for being stationary."""
    min_turn_speed: float = 2.0
    """m/s. The direction of slower motion is too noisy to give a turn rate."""
    turn_smoothing: float = 0.6
    """Time constant (s) of the turn rate."""


@dataclass(frozen=True)
class _HeadingConfig:
    min_speed: float = 0.7
    """Speed (m/s) from which the direction of motion is evidence for the heading."""
    max_reverse_speed: float = 6.0
    """m/s. A moving object keeps its heading, since it may be reversing, unless it is faster."""
    flip_evidence: float = 2.0
    """Sum of scores for the opposite heading at which a stationary object's heading flips."""
    max_evidence: float = 8.0
    round_length: float = 1.3
    """Length (m) below which a box has no clear axis, so that it faces its direction of motion."""
    round_gain: float = 0.25
    """The fraction of the angle to its measured heading that such a box turns in one scan."""


_FILTER, _HEADING = _FilterConfig(), _HeadingConfig()
_VECTOR_NAMES = ("position", "velocity", "fast_velocities", "history")


class Track:
    def __init__(self, size: list[float], center: list[float], class_count: int) -> None:
        self.size, self.position, self.z = size, complex(*center[:2]), center[2]
        self.velocity, self.yaw, self.yaw_rate, self.score = 0j, 0.0, 0.0, 0.0
        self.track_id, self.evidence = 0, 0.0  # the id is 0 until the track is confirmed
        # x and y are independent and identical, so one position-velocity covariance serves both.
        self.position_variance, self.cross_covariance = self.measurement_variance, 0.0
        self.velocity_variance = (12.0 if size[0] > _FILTER.vehicle_length else 4.0) ** 2
        self.box_covariance: Array = np.zeros((6, 6))
        """That of the latest detection."""
        self.class_votes, self.heading_evidence = [0.0] * class_count, 0.0
        self.has_moved = self.was_moving = self.is_moving = False
        self.size_weight, self.time_since_update, self.age = 0.0, 0.0, 0.0
        self.history = deque([(0.0, self.position)])  # age and position of the recent detections
        self.fast_velocities: list[complex] = []
        """Until the second detection: velocities that would link it to lost single detections."""

    def state_dict(self) -> StateDict:
        """The state codec has no complex numbers, except in arrays."""
        ages, positions = zip(*self.history, strict=True)
        vectors = [self.position, self.velocity], self.fast_velocities, positions
        state = {name: value for name, value in vars(self).items() if name not in _VECTOR_NAMES}
        return state | {"vectors": [np.array(group, complex) for group in vectors], "ages": ages}

    @classmethod
    def from_state_dict(cls, state: StateDict) -> Track:
        track, values = cls.__new__(cls), dict(state)
        current, track.fast_velocities, positions = (v.tolist() for v in values.pop("vectors"))
        track.position, track.velocity = current
        track.history = deque(zip(values.pop("ages"), positions, strict=True))
        vars(track).update(values)
        return track

    @property
    def measurement_variance(self) -> float:
        """Variance (m²) of a detected center, along x or y."""
        return (0.15 + 0.035 * self.size[0]) ** 2

    @property
    def class_id(self) -> int:
        return self.class_votes.index(max(self.class_votes))

    @property
    def is_new(self) -> bool:
        """Whether it has had only one detection."""
        return len(self.history) == 1

    @property
    def predicted_center(self) -> tuple[float, float, float]:
        """A stationary object stays where it was last detected."""
        position = self.position if self.is_moving else self.history[-1][1]
        return position.real, position.imag, self.z

    def predict(self, dt: float) -> None:
        """The Kalman prediction over `dt` (s)."""
        noise = _FILTER.process_noise**2 * dt
        self.position += self.velocity * dt
        self.position_variance += dt * (
            2 * self.cross_covariance + dt * (self.velocity_variance + noise / 3)
        )
        self.cross_covariance += dt * (self.velocity_variance + noise / 2)
        self.velocity_variance += noise
        self.time_since_update += dt
        self.age += dt

    def assume_velocity(self, velocity: complex) -> None:
        """Redo a new track's prediction with one of its `fast_velocities`."""
        self.velocity = velocity
        self.position += velocity * self.time_since_update

    def update_position(self, center: list[float]) -> None:
        """The Kalman update for a detected `center`. Its z is taken unfiltered."""
        measured, variance = (
            complex(*center[:2]),
            self.position_variance + self.measurement_variance,
        )
        position_gain, velocity_gain = (
            self.position_variance / variance,
            self.cross_covariance / variance,
        )
        innovation, self.z = measured - self.position, center[2]
        self.position += position_gain * innovation
        self._update_velocity(self.velocity + velocity_gain * innovation)
        self.velocity_variance -= velocity_gain * self.cross_covariance
        self.cross_covariance *= 1 - position_gain
        self.position_variance *= 1 - position_gain
        self.time_since_update, self.fast_velocities = 0.0, []
        self.history.append((self.age, measured))
        while len(self.history) > 2 and self.history[0][0] < self.age - _FILTER.history_duration:
            self.history.popleft()
        self.was_moving, self.is_moving = self.is_moving, self._test_motion()

    def _update_velocity(self, velocity: complex) -> None:
        interval = self.time_since_update
        if self.is_moving and abs(self.velocity) > _FILTER.min_turn_speed:
            rate = cmath.phase(velocity / self.velocity) / interval
            self.yaw_rate += (rate - self.yaw_rate) * interval / (interval + _FILTER.turn_smoothing)
        else:
            self.yaw_rate = 0.0
        self.velocity = velocity

    def _test_motion(self) -> bool:
        """Requires significance, since a parked car's box shifts as more of it becomes visible."""
        mean_age = sum(age for age, _ in self.history) / len(self.history)
        moment, spread = 0j, 1e-18
        for age, position in self.history:
            moment, spread = moment + (age - mean_age) * position, spread + (age - mean_age) ** 2
        has_trend = abs(moment) ** 2 / spread > 3**2 * self.measurement_variance
        return has_trend or abs(self.velocity) ** 2 > 2**2 * self.velocity_variance

    def update_attributes(self, size: list[float], yaw: float, class_id: int, score: float) -> None:
        """Average a detection's size, class and heading into the track's."""
        if not self.size_weight:
            self.yaw = yaw
        self.size_weight, self.score = 0.95 * self.size_weight + score**2, score
        gain = score**2 / (self.size_weight or 1)
        self.size = [old + gain * (new - old) for old, new in zip(self.size, size, strict=True)]
        self.class_votes = [0.95 * votes for votes in self.class_votes]
        self.class_votes[class_id] += score
        self._update_heading(yaw, score)

    def _update_heading(self, yaw: float, score: float) -> None:
        """Detections often confuse front and back, so they turn the heading by under 90 degrees."""
        speed, course = cmath.polar(self.velocity * self.is_moving)
        has_course, turn = speed > _HEADING.min_speed, math.remainder(yaw - self.yaw, math.pi)
        if self.size[0] < _HEADING.round_length:
            if has_course and self.has_moved:
                turn = math.remainder(course - self.yaw, math.tau)
            turn *= _HEADING.round_gain
        self.yaw += turn
        vote = math.copysign(score, math.cos(yaw - self.yaw))
        self.heading_evidence = min(self.heading_evidence + vote, _HEADING.max_evidence)
        if self.is_moving:
            is_starting = not self.was_moving and not self.has_moved
            is_decided_by_course = is_starting or speed > _HEADING.max_reverse_speed
            is_flipped = is_decided_by_course and math.cos(course - self.yaw) < 0
        else:
            is_flipped = not self.has_moved and self.heading_evidence < -_HEADING.flip_evidence
        if is_flipped:
            self.yaw, self.heading_evidence = self.yaw + math.pi, abs(self.heading_evidence)
        self.yaw, self.has_moved = math.remainder(self.yaw, math.tau), self.has_moved or has_course
