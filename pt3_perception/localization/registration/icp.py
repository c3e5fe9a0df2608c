"""Point-to-surfel ICP in six degrees of freedom, with the covariance and degeneracy of its result.

A direction is (6,): a translation, and a rotation about the source's origin, in the target's axes.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy import ndimage

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import apply_pose_update, compute_pose_update, make_yaw_transform
from pt3_perception.localization.registration import evidence
from pt3_perception.localization.registration.gauss_newton import INDEX_ROW, refine_pose
from pt3_perception.localization.registration.surfaces import (
    PARALLEL_COSINE,
    DownsampledScan,
    SurfelMap,
    subsample_evenly,
)
from pt3_perception.localization.registration.surfels import count_hits_per_pose

_MIN_COVARIANCE = np.diag([0.0005] * 3 + [np.radians(0.001)] * 3) ** 2  # m² and rad²
_DAMPING, _NO_ROWS = np.eye(6), np.empty((0, 6))


@dataclass(frozen=True)
class _SolverConfig:
    max_iterations: int = 20
    convergence_step: float = 0.006
    """Step size (voxels) below which the iteration may stop."""
    coarse_convergence_step: float = 0.02
    coarse_point_count: int = 600
    max_kernel_scale: float = 0.6
    """Initial width (voxels) of the robust kernel. Also the error that one level can correct."""
    max_coarse_level_count: int = 2
    covariance_scale: float = 2.0
    """Factor on the covariance that is estimated from the clusters' gradients."""


@dataclass(frozen=True)
class _EvidenceConfig:
    min_strong_count: int = 13
    """Points on well-sampled surfaces that constrain a direction. The beams' pattern gave at most
    12 in simulated corridors and tunnels."""
    min_weak_count: int = 4
    min_weak_fraction: float = 0.2
    """Sparse surfaces, such as distant trees, constrain a direction too if this fraction of the
    points off the dominant plane resist it."""


_SOLVER, _EVIDENCE = _SolverConfig(), _EvidenceConfig()


@dataclass(frozen=True, eq=False)
class Alignment:
    """The result of ICP. It is no verdict: a wrong local minimum has one too."""

    fit: SurfelFit = field(repr=False)
    covariance: Array
    """6x6, over position and then rotation. It excludes the degenerate directions."""
    degenerate_directions: Array
    """(K, 6) motions that the scene does not constrain, as along a corridor, translations first.
    Each moves the points by about 1 m."""
    degenerate_duals: Array
    """(K, 6) rows that give a pose update's coordinates along `degenerate_directions`."""
    observable_basis: Array
    """(6 - K, 6) rows that measure a pose update, and are zero along `degenerate_directions`."""

    @property
    def pose(self) -> Array:
        """4x4, from the source to the target."""
        return self.fit.pose

    @cached_property
    def point_scores(self) -> Array:
        """How well each of the source's `icp_points` lies on the target's surface, in 0..1."""
        fit = self.fit
        return evidence.score_points(fit.target.grid, fit.source.icp_points, fit.matches, fit.pose)

    @property
    def information(self) -> Array:
        """The 6x6 inverse of `covariance`, and zero along `degenerate_directions`."""
        basis = self.observable_basis
        return np.asarray(basis.T @ np.linalg.solve(basis @ self.covariance @ basis.T, basis))

    @cached_property
    def inlier_fraction(self) -> float:
        """The mean of `point_scores`."""
        return float(self.point_scores.sum()) / max(len(self.point_scores), 1)


def align_scan(
    source: DownsampledScan,
    target: SurfelMap,
    initial_guess: Array,
    *,
    coarse_first: bool = False,
    guess_std: tuple[float, float] | None = None,
    start: Array | None = None,
    fixed_translation: Array | None = None,
) -> Alignment:
    """Refine the 4x4 `initial_guess`. Along a degenerate direction the result keeps its value.

    Args:
        source: The scan.
        target: The map.
        initial_guess: Within one voxel of the truth, unless the next two arguments say otherwise.
        coarse_first: The guess is only within two voxels.
        guess_std: Its error (m, rad). A large one starts on up to two coarser maps. A small one
            narrows the robust kernel, so that moving objects are outliers from the start.
        start: A 4x4 pose to iterate from, if not from `initial_guess`.
        fixed_translation: A (3,) direction to treat as degenerate, whatever the scene shows.
    """
    kernel_scale = _SOLVER.max_kernel_scale * target.voxel_size
    pose = np.ascontiguousarray(initial_guess if start is None else start, np.float64)
    level_count = int(coarse_first)
    if guess_std is not None:
        error = 2 * (guess_std[0] + source.lever_arm * guess_std[1])
        levels = range(_SOLVER.max_coarse_level_count)
        level_count = max(level_count, sum(error > kernel_scale * 2 ** (i + 1) for i in levels))
        kernel_scale = kernel_scale if level_count else min(kernel_scale, error)
    if level_count:
        pose = align_coarsely(source, target, pose, level_count, _SOLVER.coarse_point_count)[0]
    fit = SurfelFit(source, target, pose, kernel_scale, _DAMPING)
    directions, is_degenerate = fit.find_directions(fixed_translation)
    if not is_degenerate.any():
        return Alignment(fit, fit.estimate_covariance(None), _NO_ROWS, _NO_ROWS, np.eye(6))
    coordinates, covariance = (
        np.linalg.inv(directions).T,
        fit.estimate_covariance(directions[~is_degenerate]),
    )
    directions, duals = directions[is_degenerate], coordinates[is_degenerate]
    # The beams' pattern pulls along these directions, so undo that and hold them.
    update = directions.T @ (duals @ compute_pose_update(fit.pose, initial_guess))
    damping = _DAMPING + 1e9 * duals.T @ duals
    fit = SurfelFit(source, target, apply_pose_update(fit.pose, update), kernel_scale / 2, damping)
    return Alignment(fit, covariance, directions, duals, coordinates[~is_degenerate])


def align_coarsely(
    source: DownsampledScan, target: SurfelMap, pose: Array, level_count: int, point_count: int
) -> tuple[Array, float]:
    """Refine `pose` with `point_count` points, on the `level_count` maps coarser than `target`.

    Returns the pose, and its inlier fraction on `target.coarse`.
    """
    points, levels = subsample_evenly(source.icp_points, point_count), [target.coarse]
    while len(levels) < level_count:
        levels.append(levels[-1].coarse)
    for level in reversed(levels):
        pose, matches, _, _ = refine_pose(
            level.grid,
            points,
            source.sensor_height,
            pose,
            _SOLVER.max_kernel_scale * level.voxel_size,
            _DAMPING,
            source.lever_arm,
            _SOLVER.coarse_convergence_step,
            _SOLVER.max_iterations,
        )
    scores = evidence.score_points(target.coarse.grid, points, matches, pose)
    return pose, float(scores.sum()) / max(len(scores), 1)


class SurfelFit:
    """A converged pose on the finest map, and its linearization."""

    def __init__(
        self,
        source: DownsampledScan,
        target: SurfelMap,
        pose: Array,
        kernel_scale: float,
        damping: Array,
    ) -> None:
        self.source, self.target = source, target
        self.pose, self.matches, self._constraints, self._rows = refine_pose(
            target.grid,
            source.icp_points,
            source.sensor_height,
            pose,
            kernel_scale,
            damping,
            source.lever_arm,
            _SOLVER.convergence_step,
            _SOLVER.max_iterations,
        )
        (self._hessian, self._plane_hessian), self._gradients = evidence.accumulate_statistics(
            target.grid, self.matches, self._constraints, self._rows, source.lever_arm / 3
        )

    def _classify_support(self, directions: Array, max_count: int) -> tuple[Array, Array]:
        """As `evidence.classify_support`. Normalizes `directions` in place."""
        evidence.normalize_directions(self.pose, self._constraints, directions)
        return evidence.classify_support(
            self.source.surfel_map.grid,
            self.source.icp_indices,
            self.target.grid,
            self.matches,
            self.pose,
            self._constraints,
            self._rows,
            directions,
            max_count,
        )

    def find_supporting_points(self, update: Array) -> Array:
        """Indices of the source's `icp_points` that resist the (6,) `update` of the pose."""
        direction = update / np.linalg.norm(update * self.source.direction_metric)
        is_supporting = self._classify_support(direction[None], -1)[0][0] != evidence.NONE
        return np.unique(self._constraints[INDEX_ROW, is_supporting].astype(np.int64))

    def find_directions(self, fixed_translation: Array | None) -> tuple[Array, Array]:
        """Six independent directions, and the (6,) mask of the degenerate ones.

        They are the principal translations, and then the principal rotations, each with the
        translation that best compensates it. So a direction does not depend on the origin.
        """
        hessian = self._plane_hessian
        translation_hessian = hessian[:3, :3]
        if fixed_translation is not None:
            fixed = np.outer(fixed_translation, fixed_translation)
            fixed /= fixed.trace()
            translation_hessian = (np.eye(3) - fixed) @ hessian[:3, :3] @ (
                np.eye(3) - fixed
            ) - fixed
        eigenvalues, translations = np.linalg.eigh(translation_hessian)
        # A translation that is itself unconstrained compensates nothing.
        inverse_eigenvalues = eigenvalues / (eigenvalues**2 + _EVIDENCE.min_strong_count**2)
        compensation = (translations * inverse_eigenvalues) @ translations.T @ hessian[:3, 3:]
        rotations = np.linalg.eigh(hessian[3:, 3:] - hessian[3:, :3] @ compensation)[1]
        directions = np.zeros((6, 6))
        directions[:3, :3], directions[3:, 3:] = translations.T, rotations.T
        directions[3:, :3] = -(compensation @ rotations).T
        classes, strong_counts = self._classify_support(directions, _EVIDENCE.min_strong_count)
        is_degenerate = strong_counts < _EVIDENCE.min_strong_count
        if is_degenerate.any():
            is_minor = np.abs(translations[:, 2] @ self._rows[:3]) < PARALLEL_COSINE
            min_count = max(_EVIDENCE.min_weak_count, _EVIDENCE.min_weak_fraction * is_minor.sum())
            is_degenerate &= (classes != evidence.NONE).sum(axis=1) < min_count
        is_degenerate[0] |= fixed_translation is not None
        return directions, is_degenerate

    def estimate_covariance(self, directions: Array | None) -> Array:
        """The 6x6 covariance of a solution that is free along `directions`, or else along all.

        The sandwich estimator, by clusters because neighboring points' errors are correlated.
        """
        hessian = self._hessian + _DAMPING
        if directions is None:
            inverse = np.linalg.inv(hessian)
        else:
            inverse = directions.T @ np.linalg.solve(
                directions @ hessian @ directions.T, directions
            )
        scatter = self._gradients.T @ self._gradients + 0.05 * self._hessian
        return np.asarray(_SOLVER.covariance_scale * inverse @ scatter @ inverse + _MIN_COVARIANCE)


def search_nearby_poses(
    source: DownsampledScan, target: SurfelMap, center: Array, max_distance: float, max_yaw: float
) -> list[tuple[float, Array]]:
    """Correlative scan matching within `max_distance` (m) and `max_yaw` (degrees) of a 4x4 pose.

    The offsets are along x and y, and about z, of the source at `center`. Returns up to four local
    maxima as (fraction of points in occupied voxels, pose), best first.
    """
    points = np.ascontiguousarray(source.verification_points[0][::3])
    if not len(points):
        return []
    max_offset = int(max_distance / target.voxel_size)
    offsets = np.arange(-max_offset, max_offset + 1) * target.voxel_size
    yaws = np.radians(np.linspace(-max_yaw, max_yaw, int(max_yaw / 1.5) | 1))
    yaws = yaws if len(yaws) > 1 else np.zeros(1)
    poses = np.empty((len(yaws), len(offsets), len(offsets), 4, 4))
    poses[:] = np.array([center @ make_yaw_transform(yaw) for yaw in yaws])[:, None, None]
    poses[..., 3] += offsets[:, None, None] * center[:, 0] + offsets[:, None] * center[:, 1]
    hit_counts = count_hits_per_pose(target.grid, points, poses.reshape(-1, 4, 4))
    hit_counts = hit_counts.reshape(poses.shape[:3])
    peaks = np.argwhere(hit_counts == ndimage.maximum_filter(hit_counts, (2 * len(yaws), 5, 5)))
    peaks = peaks[np.argsort(-hit_counts[tuple(peaks.T)], kind="stable")[:4]]
    return [(hit_counts[tuple(peak)] / len(points), poses[tuple(peak)].copy()) for peak in peaks]
