"""Solves each odometry step: with the IMU and the wheels, without them, or by them alone."""

from __future__ import annotations

import math
from dataclasses import dataclass

from pt3_perception.core.settings.localization import LocalizerSettings
from pt3_perception.core.state import Stateful
from pt3_perception.localization.odometry.acceptance import verify_alignment
from pt3_perception.localization.odometry.deskew import TimedPoints
from pt3_perception.localization.odometry.estimator import Inputs, Step
from pt3_perception.localization.odometry.local_map import LocalMap
from pt3_perception.localization.odometry.scan_matching import measure_displacement
from pt3_perception.localization.odometry.step_problem import (
    Attempt,
    Solution,
    StepProblem,
    may_follow_traffic,
)


@dataclass(frozen=True)
class _SolverConfig:
    search_ratio: float = 0.85
    """Fraction of the recent inlier fraction below which the prediction is distrusted."""
    min_trusted_fraction: float = 0.5
    """Inlier fraction below which a result is verified, however the recent scans fitted."""
    smoothing: float = 0.3
    """Weight of the latest scan in the recent inlier fraction and prediction error."""
    unaided_ratio: float = 0.8
    """Fraction of that limit below which a match without the IMU and the wheels is tried."""
    min_overruling_fraction: float = 0.35
    """Inlier fraction that a result needs to refute the gyroscope."""


_CONFIG = _SolverConfig()


class StepSolver(Stateful):
    """Keeps how well recent scans fitted and were predicted, which sets the effort for the next."""

    state_attributes = ("_inlier_fraction", "_squared_error")

    def __init__(self) -> None:
        self._inlier_fraction: float | None = None
        self._squared_error = 0.0

    def __call__(
        self, points: TimedPoints, local_map: LocalMap, step: Step, settings: LocalizerSettings
    ) -> Solution:
        problem = StepProblem(points, local_map, step, settings)
        min_fraction = _CONFIG.search_ratio * (self._inlier_fraction or 1.0)
        expected_error = math.sqrt(self._squared_error) if step.has_velocity else math.inf
        aided = problem.match(step.inputs, expected_error, min_fraction)
        attempt = _retry_without_inputs(problem, aided, min_fraction)
        alignment = attempt.match.alignment
        is_doubtful = alignment.inlier_fraction < max(min_fraction, _CONFIG.min_trusted_fraction)
        if (is_doubtful or step.is_gap) and (
            reason := verify_alignment(alignment, follows_gap=step.is_gap)
        ):
            return problem.coast(aided, reason)
        solution = problem.fuse(attempt)
        if solution.problem:
            return solution
        weight, fraction = _CONFIG.smoothing, solution.inlier_fraction
        has_refuted_gyro = step.inputs.imu is not None and solution.estimate.inputs.imu is None
        if has_refuted_gyro and fraction < _CONFIG.min_overruling_fraction:
            return problem.coast(aided, "the scan fits poorly, and contradicts the gyroscope")
        recent_fraction = self._inlier_fraction or fraction
        self._inlier_fraction = recent_fraction + weight * (fraction - recent_fraction)
        if step.has_velocity:
            error = measure_displacement(solution.deskewed, attempt.guess, alignment.pose)
            self._squared_error += weight * (error**2 - self._squared_error)
        return solution


def _retry_without_inputs(problem: StepProblem, aided: Attempt, min_fraction: float) -> Attempt:
    """`aided`, unless it fits poorly and a match that ignores the IMU and the wheels fits well."""
    (imu, wheel_motion), ratio = aided.prediction.inputs, _CONFIG.unaided_ratio
    fraction = aided.match.alignment.inlier_fraction
    if fraction >= ratio * min_fraction or (imu is None and wheel_motion is None):
        return aided
    unaided = problem.match(Inputs(), math.inf, min_fraction)
    alignment = unaided.match.alignment
    if alignment.inlier_fraction <= max(
        ratio * min_fraction, fraction / ratio**2, _CONFIG.min_trusted_fraction
    ):
        return aided
    is_traffic = wheel_motion is not None and may_follow_traffic(alignment, aided.guess)
    return aided if is_traffic else unaided
