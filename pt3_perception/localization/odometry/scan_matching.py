"""Registration of a scan to the local map: from the prediction and, if need be, by a search."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import compute_pose_distance, compute_pose_update
from pt3_perception.localization.registration.icp import (
    Alignment,
    align_coarsely,
    align_scan,
    search_nearby_poses,
)
from pt3_perception.localization.registration.surfaces import (
    DownsampledScan,
    SurfelMap,
    subsample_evenly,
)
from pt3_perception.localization.registration.surfels import count_hits_per_pose


@dataclass(frozen=True)
class _SearchConfig:
    max_direct_error: float = 0.5
    """Expected error (voxels) of the prediction up to which the finest map alone is tried first."""
    min_convincing_fraction: float = 0.55
    """Inlier fraction below which there is a search, however poorly the recent scans fitted."""
    coarse_point_count: int = 300
    seed_point_count: int = 200
    max_rotation: float = 24.0
    """Degrees about each axis, with the next the extent of the search."""
    max_distance: float = 14.0
    """Meters."""
    rotation_step: float = 3.0
    """Degrees: one voxel of the middle map at 20 m."""
    rotation_peak_count: int = 6
    refined_count: int = 3
    """The best distinct results of the coarse maps that are refined on the finest."""
    min_separation: float = 0.3
    """Motion (voxels) of the points between two poses that count as different."""
    min_far_distance: float = 1.5
    """Meters. A result is far from the prediction past this and `far_ratio` expected errors."""
    min_far_angle: float = 35.0
    """Degrees. So is one that is rotated by more from it and from rest."""
    far_ratio: float = 4.0
    min_far_fraction: float = 0.45
    """The inlier fraction that a far result needs, besides that of the recent scans."""
    min_far_point_count: int = 200
    """A smaller scan, as of an elevator's cabin, fits too many poses to overrule a prediction."""
    max_gap_yaw: float = 60.0
    """Degrees by which the heading is searched after a gap in time."""


@dataclass(frozen=True)
class _ComparisonRule:
    """Two poses are compared by their exclusive support: the points that lie on a surface in one
    pose, resist the motion to the other, and lie on none there."""

    dominance_ratio: float = 1.5
    """Factor by which the winner's support must exceed the other's."""
    coincidence_ratio: float = 4.0
    """The same against a pose that coincides with the prediction, which is rarely by chance."""
    coincidence_distance: float = 0.05
    """Meters."""
    margin: float = 6.0
    """Points that the winner needs beyond that."""
    inlier_ratio: float = 1.15
    """A pose whose inlier fraction is larger by this factor wins whatever its support."""
    rival_ratio: float = 0.95
    """Fraction of the winner's inlier fraction that another pose needs to make it ambiguous."""


_SEARCH, _COMPARISON = _SearchConfig(), _ComparisonRule()


class Prediction(NamedTuple):
    """What is known of a scan's pose before it is matched. Poses are 4x4, in the target's frame."""

    pose: Array
    expected_error: float
    """Typical displacement (m) of the points from `pose` to the truth."""
    max_distance: float
    """Meters. With the next, how far the truth can be from `pose`."""
    max_rotation: float
    """Degrees."""
    other_poses: Sequence[Array]
    """Predictions of other models, which a search starts from too. The first is rest."""
    coasted_pose: Array | None
    """After a gap in time, the pose at the earlier velocity: a second center of the search."""
    min_inlier_fraction: float
    """A result below this starts a search."""


class Match(NamedTuple):
    alignment: Alignment
    rival_offset: Array | None = None
    """The (6,) update to another pose that fits about as well, if there is one."""


def match_scan(scan: DownsampledScan, target: SurfelMap, prediction: Prediction) -> Match:
    """The best alignment near `prediction`, with as little search as its quality allows."""
    guess, max_error = prediction.pose, _SEARCH.max_direct_error * target.voxel_size
    is_precise = prediction.expected_error <= max_error
    is_unknown = math.isinf(prediction.expected_error)
    candidates = []
    if is_precise or is_unknown:
        # With no velocity, rest is the one hypothesis that passing traffic must not blur.
        guess_std = (0.0 if is_unknown else prediction.expected_error, 0.0)
        candidates.append(align_scan(scan, target, guess, guess_std=guess_std))
        if _is_convincing(candidates[0], prediction) and not len(
            candidates[0].degenerate_directions
        ):
            return Match(candidates[0])
    pose = align_coarsely(scan, target, guess, 2, _SEARCH.coarse_point_count)[0]
    _add_candidate(candidates, scan, target, pose, guess)
    if not any(_is_convincing(candidate, prediction) for candidate in candidates):
        seeds = _propose_seeds(scan, target, prediction)
        results = [
            align_coarsely(scan, target, seed, 2, _SEARCH.seed_point_count) for seed in seeds
        ]
        max_count = len(candidates) + _SEARCH.refined_count
        refined_poses = [pose]
        for pose, _ in sorted(results, key=lambda result: -result[1]):
            if all(_are_distinct(scan, target, pose, other) for other in refined_poses):
                refined_poses.append(pose)
                _add_candidate(candidates, scan, target, pose, guess)
            if len(candidates) == max_count or len(refined_poses) > 2 * _SEARCH.refined_count:
                break
    plausible = [candidate for candidate in candidates if _is_plausible(candidate, prediction)]
    return _select_match(plausible or [align_scan(scan, target, guess)], prediction)


def _is_plausible(alignment: Alignment, prediction: Prediction) -> bool:
    """Where most of a scan is new, it overlaps the map more at a wrong pose than at the right."""
    distance, angle = compute_pose_distance(prediction.pose, alignment.pose)
    max_distance = max(_SEARCH.min_far_distance, _SEARCH.far_ratio * prediction.expected_error)
    angle = min(angle, compute_pose_distance(prediction.other_poses[0], alignment.pose)[1])
    if distance < max_distance and (angle < _SEARCH.min_far_angle or math.isinf(max_distance)):
        return True
    min_fraction = max(prediction.min_inlier_fraction, _SEARCH.min_far_fraction)
    has_enough_points = len(alignment.point_scores) >= _SEARCH.min_far_point_count
    return has_enough_points and alignment.inlier_fraction >= min_fraction


def _is_convincing(alignment: Alignment, prediction: Prediction) -> bool:
    is_unknown = math.isinf(prediction.expected_error)
    min_fraction = max(prediction.min_inlier_fraction, _SEARCH.min_convincing_fraction)
    return not is_unknown and alignment.inlier_fraction >= min_fraction


def measure_displacement(scan: DownsampledScan, start: Array, end: Array) -> float:
    """The typical displacement (m) of the points of `scan` between two 4x4 poses."""
    return math.hypot(*compute_pose_update(start, end) * scan.direction_metric)


def _are_distinct(scan: DownsampledScan, target: SurfelMap, first: Array, second: Array) -> bool:
    return measure_displacement(scan, first, second) > _SEARCH.min_separation * target.voxel_size


def _add_candidate(
    candidates: list[Alignment], scan: DownsampledScan, target: SurfelMap, pose: Array, guess: Array
) -> None:
    """Refine `pose`, and append it unless it repeats a candidate."""
    if not all(_are_distinct(scan, target, pose, other.pose) for other in candidates):
        return
    alignment = align_scan(scan, target, guess, start=pose)
    if all(_are_distinct(scan, target, alignment.pose, other.pose) for other in candidates):
        candidates.append(alignment)


def _propose_seeds(scan: DownsampledScan, target: SurfelMap, prediction: Prediction) -> list[Array]:
    """Poses from the other models, and from correlative searches in translation and rotation."""
    seeds, center = list(prediction.other_poses), prediction.pose
    max_rotation = min(prediction.max_rotation, _SEARCH.max_rotation)
    if prediction.max_distance > target.coarse.voxel_size:
        max_distance = min(prediction.max_distance, _SEARCH.max_distance)
        max_yaw = max_rotation / 2
        if prediction.coasted_pose is not None:
            max_yaw = min(prediction.max_rotation, _SEARCH.max_gap_yaw)
        for pose in (center, prediction.coasted_pose):
            if pose is not None:
                peaks = search_nearby_poses(scan, target.coarse, pose, max_distance, max_yaw)
                seeds += [peak for _, peak in peaks]
    if max_rotation >= _SEARCH.rotation_step:
        seeds += _search_rotations(scan, target.coarse, center, max_rotation)
        # Across a long interval, a constant rate may predict worse than no rotation at all.
        other = prediction.other_poses[0]
        if prediction.max_rotation > compute_pose_distance(center, other)[1] > max_rotation / 2:
            seeds += _search_rotations(scan, target.coarse, other, max_rotation)
    return seeds


def _search_rotations(
    scan: DownsampledScan, target: SurfelMap, center: Array, max_rotation: float
) -> list[Array]:
    """The 4x4 poses with most points in occupied voxels, within `max_rotation` (degrees)."""
    step_count = int(max_rotation / _SEARCH.rotation_step)
    angles = np.radians(np.arange(-step_count, step_count + 1) * _SEARCH.rotation_step)
    rotation_vectors = np.stack(np.meshgrid(angles, angles, angles), axis=-1).reshape(-1, 3)
    poses = np.repeat(center[None], len(rotation_vectors), axis=0)
    poses[:, :3, :3] = Rotation.from_rotvec(rotation_vectors).as_matrix() @ center[:3, :3]
    points = subsample_evenly(scan.icp_points, _SEARCH.seed_point_count // 2)
    hit_counts = count_hits_per_pose(target.grid, points, poses)
    maxima = ndimage.maximum_filter(hit_counts.reshape([len(angles)] * 3), 3).ravel()
    peak_indices = np.flatnonzero(hit_counts == maxima)
    order = np.argsort(-hit_counts[peak_indices], kind="stable")
    return list(poses[peak_indices[order[: _SEARCH.rotation_peak_count]]])


def _count_exclusive_support(alignment: Alignment, other: Alignment) -> int:
    indices = alignment.fit.find_supporting_points(compute_pose_update(alignment.pose, other.pose))
    return int((other.point_scores[indices] < 0.5).sum())


def _select_match(candidates: list[Alignment], prediction: Prediction) -> Match:
    """The candidate nearest to `prediction`, unless another has clearly more support."""
    scan, guess = candidates[0].fit.source, prediction.pose
    best, *others = sorted(candidates, key=lambda c: measure_displacement(scan, guess, c.pose))

    def dominates(first: Alignment, second: Alignment) -> bool:
        if first.inlier_fraction > _COMPARISON.inlier_ratio * second.inlier_fraction:
            return True
        ratio = _COMPARISON.coincidence_ratio if coincides(second) else _COMPARISON.dominance_ratio
        min_support = ratio * _count_exclusive_support(second, first) + _COMPARISON.margin
        return _count_exclusive_support(first, second) > min_support

    def coincides(alignment: Alignment) -> bool:
        return math.dist(
            alignment.pose[:3, 3], guess[:3, 3]
        ) < _COMPARISON.coincidence_distance and (
            not _are_distinct(scan, alignment.fit.target, alignment.pose, guess)
        )

    for other in others:
        best = other if dominates(other, best) else best
    if not coincides(best):
        error = max(measure_displacement(scan, guess, best.pose), prediction.expected_error)
        for other in candidates:
            is_as_likely = measure_displacement(scan, guess, other.pose) < _SEARCH.far_ratio * error
            fits_as_well = other.inlier_fraction > _COMPARISON.rival_ratio * best.inlier_fraction
            if other is not best and is_as_likely and fits_as_well and not dominates(best, other):
                return Match(best, compute_pose_update(best.pose, other.pose))
    return Match(best)
