"""One odometry step: predict, deskew, match, and fuse what the scan constrains."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.context import ImuSamples
from pt3_perception.core.poses import (
    compute_pose_update,
    invert_transform,
    make_cross_matrix,
    make_yaw_transform,
)
from pt3_perception.core.settings.localization import LocalizerSettings
from pt3_perception.localization.odometry.acceptance import may_extend_map
from pt3_perception.localization.odometry.deskew import TimedPoints
from pt3_perception.localization.odometry.estimator import (
    Estimate,
    Inputs,
    Step,
    correct_prediction,
)
from pt3_perception.localization.odometry.local_map import LocalMap
from pt3_perception.localization.odometry.motion_filter import FilterState
from pt3_perception.localization.odometry.scan_matching import (
    Match,
    Prediction,
    match_scan,
    measure_displacement,
)
from pt3_perception.localization.registration.icp import Alignment, align_scan
from pt3_perception.localization.registration.surfaces import DownsampledScan


@dataclass(frozen=True)
class _StepConfig:
    min_search_distance: float = 2.0
    """Meters."""
    max_extension_std: float = 0.1
    """Meters: the uncertainty of a predicted step up to which its scan may extend the map."""
    rest_drift_scale: float = 0.01
    """Factor on the drift while the wheels stand still, when their errors do not accumulate."""
    sparse_inlier_count: float = 400.0
    """Inliers below which the covariance is scaled up, by the square of the ratio: few surfaces
    fit a wrong pose with small residuals too."""
    max_deskew_error: float = 0.03
    """Displacement (m) of the scan's last points above which it is deskewed and aligned again."""
    trajectory_step_count: int = 10
    """Poses on each side of the mid time, between which deskewing interpolates."""


@dataclass(frozen=True)
class _TrafficRule:
    """Where wheels and scan disagree, and only a few objects support the scan, these may move."""

    min_disagreement: float = 0.02
    """Meters."""
    object_size: float = 4.0
    """Meters: the cubes in which the support is counted."""
    max_cube_count: int = 8
    drift_fraction: float = 0.25
    """Of the disagreement, added to the drift: the wheels may be wrong after all."""


@dataclass(frozen=True)
class _JumpRule:
    """The last landmarks behind a tunnel's entrance may match wrongly, and would set the speed at
    which all of the tunnel is predicted."""

    min_distance: float = 0.1
    """Meters from the prediction."""
    min_sigma_count: float = 6.0
    """The same, in the prediction's standard deviations."""
    min_support_count: int = 50
    """Points that must support such a jump."""


_CONFIG, _TRAFFIC, _JUMP = _StepConfig(), _TrafficRule(), _JumpRule()


class Solution(NamedTuple):
    estimate: Estimate
    deskewed: DownsampledScan
    trajectory: Array | None
    inlier_fraction: float
    step_covariance: Array
    drift_std: float
    problem: str = ""
    """Why the scan did not register; empty if it did."""
    extends_map: bool = True
    """Whether the pose is good enough to add the scan to the local map."""
    is_translation_measured: bool = False
    is_rotation_measured: bool = False


class Attempt(NamedTuple):
    """A match from one prediction. `guess` is the deskewed scan's 4x4 pose in the local map."""

    prediction: Estimate
    trajectory: Array | None
    guess: Array
    match: Match


def compute_trajectory(
    state: FilterState, imu: ImuSamples | None, mid_time: float, points: TimedPoints
) -> Array | None:
    """`Motion.trajectory` of `points`, from the `state` at `mid_time` on the clock of `imu`."""
    if not points.half_span:
        return None
    offsets = np.linspace(0, points.half_span, _CONFIG.trajectory_step_count + 1)
    earlier, later = (state.integrate(imu, mid_time + sign * offsets)[0] for sign in (-1, 1))
    return np.asarray(invert_transform(state.pose) @ np.concatenate([earlier[:0:-1], later]))


class StepProblem:
    """One scan, the local map and the inputs. ICP's poses are of the leveled frame, in that map."""

    def __init__(
        self, points: TimedPoints, local_map: LocalMap, step: Step, settings: LocalizerSettings
    ) -> None:
        self._points, self._local_map, self._step, self._settings = (
            points,
            local_map,
            step,
            settings,
        )
        self._scan_from_leveled = invert_transform(points.leveled_from_scan)

    def _to_guess(self, pose: Array) -> Array:
        return np.asarray(self._local_map.to_local(pose) @ self._scan_from_leveled)

    def _compute_trajectory(self, estimate: Estimate) -> Array | None:
        return compute_trajectory(estimate.state, estimate.inputs.imu, self._step.end, self._points)

    def match(self, inputs: Inputs, expected_error: float, min_inlier_fraction: float) -> Attempt:
        step, initial_state = self._step, self._step.initial_state
        estimate = Estimate(step.predict(inputs), inputs)
        trajectory = self._compute_trajectory(estimate)
        scan, guess = (
            self._points.deskew(trajectory, self._settings),
            self._to_guess(estimate.state.pose),
        )
        variances = estimate.state.step_covariance.diagonal().tolist()
        rotation_std = math.sqrt(max(variances[3:])) if inputs.imu else math.inf
        # Scans may be spaced by distance and not by time, and the sensor may have stopped.
        repeated = initial_state.pose @ invert_transform(initial_state.previous_pose)
        other_poses = [initial_state.pose, repeated @ initial_state.pose]
        prediction = Prediction(
            guess,
            expected_error,
            max(3 * math.sqrt(max(variances[:3])), _CONFIG.min_search_distance),
            math.degrees(3 * rotation_std),
            [self._to_guess(pose) for pose in other_poses],
            None
            if step.coasted_offset is None
            else make_yaw_transform(0, step.coasted_offset) @ guess,
            min_inlier_fraction,
        )
        match = match_scan(scan, self._local_map.target, prediction)
        return Attempt(estimate, trajectory, guess, match)

    def coast(self, attempt: Attempt, problem: str) -> Solution:
        """The prediction alone."""
        (state, inputs), scan = attempt.prediction, attempt.match.alignment.fit.source
        covariance, directions = state.step_covariance, np.eye(6)
        drift_std, is_aided = _compute_max_std(covariance, directions), inputs.measures_velocity
        if not is_aided:
            state = state.sustain_acceleration(directions[:3], self._step.duration)
        fraction = attempt.match.alignment.inlier_fraction
        estimate = Estimate(state, inputs)
        if inputs.is_at_rest:
            drift_std *= _CONFIG.rest_drift_scale
        extends_map = is_aided and drift_std < _CONFIG.max_extension_std
        extends_map = extends_map and may_extend_map(attempt.match.alignment)
        return Solution(
            estimate,
            scan,
            attempt.trajectory,
            fraction,
            covariance,
            drift_std,
            problem,
            extends_map,
        )

    def fuse(self, attempt: Attempt) -> Solution:
        """Update the prediction of `attempt` with its match."""
        (alignment, rival_offset), trajectory = attempt.match, attempt.trajectory
        target, scan, extra_std = self._local_map.target, alignment.fit.source, 0.0
        estimate, fixed_translation = self._correct(attempt.prediction, alignment), None
        has_wheels = attempt.prediction.inputs.wheel_motion is not None
        refutes_wheels = has_wheels and estimate.inputs.wheel_motion is None
        if _is_unsupported_jump(attempt) or (
            refutes_wheels and may_follow_traffic(alignment, attempt.guess)
        ):
            fixed_translation, rival_offset = (alignment.pose - attempt.guess)[:3, 3], None
            extra_std = _TRAFFIC.drift_fraction * math.hypot(*fixed_translation)
            alignment = align_scan(
                scan, target, attempt.guess, guess_std=(0, 0), fixed_translation=fixed_translation
            )
            estimate = self._correct(attempt.prediction, alignment)
            if has_wheels and estimate.inputs.wheel_motion is None:
                return self.coast(
                    attempt, "the objects in view contradict the wheels, and may move"
                )
        if trajectory is not None and (corrected := self._compute_trajectory(estimate)) is not None:
            error = measure_displacement(scan, trajectory[-1], corrected[-1])
            if error > _CONFIG.max_deskew_error:
                trajectory, scan = corrected, self._points.deskew(corrected, self._settings)
                alignment = align_scan(
                    scan,
                    target,
                    attempt.guess,
                    start=alignment.pose,
                    fixed_translation=fixed_translation,
                )
                estimate = self._correct(attempt.prediction, alignment)
        return self._make_solution(estimate, Match(alignment, rival_offset), trajectory, extra_std)

    def _make_solution(
        self, estimate: Estimate, match: Match, trajectory: Array | None, extra_std: float
    ) -> Solution:
        """Add the drift along what `match` leaves open, and `extra_std` (m) to that."""
        (state, inputs), (alignment, rival_offset) = estimate, match
        scan, directions = alignment.fit.source, alignment.degenerate_directions
        covariance, drift_std = state.step_covariance, 0.0
        if len(directions):
            duals = alignment.degenerate_duals
            scale = _CONFIG.rest_drift_scale if inputs.is_at_rest else 1.0
            drift_std = scale * (_compute_max_std(covariance, duals) + extra_std)
            covariance = covariance + (scale * extra_std) ** 2 * directions.T @ directions
            lever = self._make_lever_jacobian(alignment)
            state = state.anchor(directions @ lever.T, duals @ np.linalg.inv(lever))
            if not inputs.measures_velocity:
                state = state.sustain_acceleration(directions, self._step.duration)
        if rival_offset is not None:
            drift_std += math.hypot(*rival_offset * scan.direction_metric)
            covariance = covariance + np.outer(rival_offset, rival_offset)
        rotation_count = int(directions[:, 3:].any(axis=1).sum())
        return Solution(
            Estimate(state, inputs),
            scan,
            trajectory,
            alignment.inlier_fraction,
            covariance,
            drift_std,
            is_translation_measured=rotation_count == len(directions),
            is_rotation_measured=not rotation_count,
        )

    def _make_lever_jacobian(self, alignment: Alignment) -> Array:
        """6x6, from an update of the leveled frame's pose to one of the scan frame's."""
        jacobian = np.eye(6)
        lever = alignment.pose[:3, :3] @ self._points.leveled_from_scan[:3, 3]
        jacobian[:3, 3:] = make_cross_matrix(-lever)
        return jacobian

    def _correct(self, prediction: Estimate, alignment: Alignment) -> Estimate:
        pose = alignment.pose @ self._points.leveled_from_scan
        pose[:3, 3] += self._local_map.origin
        jacobian = self._make_lever_jacobian(alignment)
        inlier_count = alignment.inlier_fraction * len(alignment.point_scores)
        scale = max(1, _CONFIG.sparse_inlier_count / max(inlier_count, 10)) ** 2
        covariance = scale * jacobian @ alignment.covariance @ jacobian.T
        jacobian[:3, 3:] *= -1  # its inverse
        basis = alignment.observable_basis @ jacobian
        return correct_prediction(self._step, prediction, pose, covariance, basis)


def _compute_max_std(covariance: Array, duals: Array) -> float:
    """The largest standard deviation in the coordinates that the rows of `duals` measure."""
    return math.sqrt(max(np.linalg.eigvalsh(duals @ covariance @ duals.T)[-1], 1e-12))


def _is_unsupported_jump(attempt: Attempt) -> bool:
    alignment = attempt.match.alignment
    offset = (alignment.pose - attempt.guess)[:3, 3]
    if (distance := math.hypot(*offset)) < _JUMP.min_distance:
        return False
    variance = offset @ attempt.prediction.state.step_covariance[:3, :3] @ offset / distance**2
    if distance**2 < _JUMP.min_sigma_count**2 * variance:
        return False
    support = alignment.fit.find_supporting_points(np.r_[offset, 0, 0, 0])
    return len(support) < _JUMP.min_support_count


def may_follow_traffic(alignment: Alignment, guess: Array) -> bool:
    """Whether only a few objects support the translation of `alignment` from the 4x4 `guess`."""
    offset = compute_pose_update(guess, alignment.pose) * (1, 1, 1, 0, 0, 0)
    if math.hypot(*offset) < _TRAFFIC.min_disagreement:
        return False
    points = alignment.fit.source.icp_points[alignment.fit.find_supporting_points(offset), :3]
    return (
        len(np.unique(np.floor(points / _TRAFFIC.object_size), axis=0)) <= _TRAFFIC.max_cube_count
    )
