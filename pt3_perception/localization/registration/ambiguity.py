"""Finding the other poses that a scene repeats at, and deciding between poses that all fit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import make_leveling_transform, make_yaw_transform
from pt3_perception.localization.registration.fit_measures import FitMeasures
from pt3_perception.localization.registration.surfaces import subsample_evenly
from pt3_perception.localization.registration.surfels import count_hits_per_pose


@dataclass(frozen=True)
class _RepetitionConfig:
    point_count: int = 200
    max_height: float = 14.0
    """Distance (m) along the vertical within which other floors are searched."""
    min_score_ratio: float = 0.7
    """Fraction of the pose's own hit count from which a shifted pose is worth refining."""
    min_distance: float = 0.9
    """Meters. A nearer pose is the same one."""
    max_count: int = 4


@dataclass(frozen=True)
class _ComparisonConfig:
    min_overlap_ratio: float = 0.5
    """Fraction of the best overlap below which a pose does not compete."""
    score_margin: float = 0.2
    """Lead in `compute_score` that decides, without a comparison point by point."""
    decisive_ratio: float = 3.0
    """Errors that only the loser makes, per error that only the winner makes. Moved objects cause
    both kinds alike, whichever pose is right."""
    common_weight: float = 0.25
    """The same per error that both make, since these show that the scene has changed."""
    min_error_count: float = 12.0
    noise_fraction: float = 0.012
    """Errors per matched point by which identical places differ, since their voxels do."""
    voxel_size: float = 1.0
    """Resolution (m) at which two poses' conflicts are compared."""
    tie_ratio: float = 1.5
    """Below this ratio two poses are equally good, so that an initial guess may choose."""


_REPETITION, _COMPARISON = _RepetitionConfig(), _ComparisonConfig()


def find_repetitions(measures: FitMeasures, max_distance: float) -> list[Array]:
    """Translations of `measures.pose` that may fit too: along a row of pillars, or on other floors.

    `max_distance` (m) bounds the search parallel to the ground. The 4x4 results need ICP.
    """
    sample, target = measures.sample, measures.target
    points = sample.points[measures.is_structure & measures.is_matched]
    points = np.ascontiguousarray(subsample_evenly(points, _REPETITION.point_count))
    axes = make_leveling_transform(measures.pose[:3, :3] @ sample.dominant_normal)[:3, :3]
    step = target.voxel_size
    steps = np.arange(-int(max_distance / step), int(max_distance / step) + 1) * step
    heights = np.arange(-_REPETITION.max_height, _REPETITION.max_height, step / 2)
    planar = steps[:, None, None] * axes[0] + steps[:, None] * axes[1]
    all_points = np.ascontiguousarray(subsample_evenly(sample.points, _REPETITION.point_count))
    peaks = []
    # Walls fit at any height, so floors and ceilings count in the vertical search.
    for offsets, cloud in ((planar, points), (heights[:, None] * axes[2], all_points)):
        poses = np.tile(measures.pose, (offsets[..., 0].size + 1, 1, 1))
        poses[1:, :3, 3] += offsets.reshape(-1, 3)
        counts = count_hits_per_pose(target.grid, cloud, poses)
        scores = counts[1:].reshape(offsets.shape[:-1]) / max(counts[0], 1)
        is_peak = scores == ndimage.maximum_filter(scores, 3 if offsets is planar else 9)
        is_peak &= np.linalg.norm(offsets, axis=-1) > _REPETITION.min_distance
        is_peak &= scores > _REPETITION.min_score_ratio
        order = np.argsort(-scores[is_peak], kind="stable")[: _REPETITION.max_count]
        peaks += [
            make_yaw_transform(0, offset) @ measures.pose for offset in offsets[is_peak][order]
        ]
    return peaks


def compute_score(measures: FitMeasures) -> float:
    """The overlap where the target has points, minus the conflict. Unmapped space is neutral."""
    return measures.mapped_overlap - measures.compute_conflict()


def _count_errors(a: FitMeasures, b: FitMeasures) -> tuple[int, int, int]:
    """The contradictions of only `a`, of only `b` and of both.

    One is a point of structure off the target where both poses are mapped, or a voxel of free
    space that the target occupies.
    """
    is_mapped = a.is_mapped & b.is_mapped & a.is_structure & b.is_structure
    errors_a, errors_b = (is_mapped & ~measures.is_matched for measures in (a, b))
    voxels_a, voxels_b = (
        np.unique(np.floor(measures.occupancy.free_points / _COMPARISON.voxel_size) @ (1, 1e3, 1e6))
        for measures in (a, b)
    )
    common_count = int((errors_a & errors_b).sum()) + len(np.intersect1d(voxels_a, voxels_b))
    count_a, count_b = int(errors_a.sum()) + len(voxels_a), int(errors_b.sum()) + len(voxels_b)
    return count_a - common_count, count_b - common_count, common_count


def _estimate_noise(measures: FitMeasures) -> float:
    return _COMPARISON.min_error_count + _COMPARISON.noise_fraction * measures.matched_count


def is_decisively_better(a: FitMeasures, b: FitMeasures) -> bool:
    """Whether the evidence rules out `b` in favor of `a`. Both must measure the same sample."""
    if b.overlap < _COMPARISON.min_overlap_ratio * a.overlap:
        return True
    if a.overlap < _COMPARISON.min_overlap_ratio * b.overlap:
        return False
    if compute_score(a) - compute_score(b) > _COMPARISON.score_margin:
        return True
    only_a, only_b, common = _count_errors(a, b)
    margin = _COMPARISON.common_weight * common + _estimate_noise(a)
    return only_b > _COMPARISON.decisive_ratio * only_a + margin


def is_equally_good(a: FitMeasures, b: FitMeasures) -> bool:
    """Whether `a` has about as few contradictions as `b`, or fewer."""
    only_a, only_b, _ = _count_errors(a, b)
    return only_a <= _COMPARISON.tie_ratio * only_b + 0.6 * _estimate_noise(a)


def list_contenders(measures: Sequence[FitMeasures]) -> list[int]:
    """Indices of the poses that no other rules out, the best first."""
    order = sorted(
        range(len(measures)), key=lambda i: measures[i].compute_conflict() - measures[i].overlap
    )
    contenders = [
        i for i in order if not any(is_decisively_better(other, measures[i]) for other in measures)
    ]
    return contenders or order
