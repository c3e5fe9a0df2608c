"""Extra edges where the odometry was weak, as in a doorway.

The odometry registers a scan to earlier ones only, and an error stays in its local map. Offline,
such a scan can be registered to those on both sides of it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import (
    apply_pose_update,
    compute_pose_update,
    invert_transform,
    transform_points,
)
from pt3_perception.localization.mapping.keyframe_store import KeyframeStore
from pt3_perception.localization.mapping.pose_graph import (
    Edge,
    PoseGraph,
    make_covariance,
    rotate_covariance,
)
from pt3_perception.localization.registration.icp import align_scan
from pt3_perception.localization.registration.surfaces import DownsampledScan


@dataclass(frozen=True)
class _RefinementConfig:
    min_rotation_std: float = 1.5e-3
    """Error (rad) of a keyframe's odometry from which it is weak; about five times the usual."""
    group_length: float = 2.0
    """Path length (m) of the keyframes that are merged. An error within a group remains."""
    group_offsets: tuple[int, ...] = (1, 2, 4)
    """How many groups apart two that are registered lie."""
    voxel_size: float = 0.35
    """Meters; less than the odometry's, since such scenes are confined."""
    guess_std: tuple[float, float] = (0.1, 0.01)
    """Error (m, rad) of the odometry between two groups."""
    min_inlier_fraction: float = 0.1
    """Little is visible from both sides of a door."""
    covariance_scale: float = 8.0
    """The edges share their points with each other, and with the odometry."""
    min_std: tuple[float, float] = (0.005, 1e-4)


_CONFIG = _RefinementConfig()


def find_refining_edges(keyframes: KeyframeStore, graph: PoseGraph) -> Iterator[Edge]:
    """Yield an edge for each pair of nearby groups that spans a weak step or a reset."""
    segments = np.array([keyframe.segment for keyframe in keyframes])
    bins = np.array([keyframe.path_length // _CONFIG.group_length for keyframe in keyframes])
    starts = np.flatnonzero((np.diff(bins) != 0) | (np.diff(segments) != 0)) + 1
    groups = [group.tolist() for group in np.split(np.arange(len(keyframes)), starts)]
    variances = np.linalg.eigvalsh([keyframe.covariance[3:, 3:] for keyframe in keyframes])[:, -1]
    is_weak = variances > _CONFIG.min_rotation_std**2
    is_weak[1:] |= np.diff(segments) != 0
    centers = [group[len(group) // 2] for group in groups]

    @lru_cache(2 * max(_CONFIG.group_offsets))
    def merge_group(row: int) -> DownsampledScan:
        center_from_odom = invert_transform(keyframes[centers[row]].odom_pose)
        clouds = [
            transform_points(
                center_from_odom @ keyframes[i].odom_pose, keyframes.read_static_points(i)[:, :3]
            )
            for i in groups[row]
        ]
        points = np.concatenate(clouds)
        return DownsampledScan.from_points(points, _CONFIG.voxel_size, 0.0, has_ground=False)

    for row, offset in product(range(len(groups)), _CONFIG.group_offsets):
        first, second = centers[max(row - offset, 0)], centers[row]
        is_linked = row >= offset and graph.roots[first] == graph.roots[second]
        if is_linked and is_weak[first + 1 : second + 1].any():
            guess = graph.get_relative_pose(first, second)
            if result := _register_both_ways(merge_group(row), merge_group(row - offset), guess):
                yield Edge(first, second, *result, is_robust=True)


def _register_both_ways(
    source: DownsampledScan, target: DownsampledScan, initial_guess: Array
) -> tuple[Array, Array] | None:
    """The mean 4x4 pose and its 6x6 covariance, which includes the two results' difference."""
    forward, backward = (
        align_scan(scan, other.surfel_map, guess, guess_std=_CONFIG.guess_std)
        for scan, other, guess in (
            (source, target, initial_guess),
            (target, source, invert_transform(initial_guess)),
        )
    )
    if any(
        len(result.degenerate_directions) or result.inlier_fraction < _CONFIG.min_inlier_fraction
        for result in (forward, backward)
    ):
        return None
    difference = compute_pose_update(forward.pose, invert_transform(backward.pose))
    covariance = forward.covariance + rotate_covariance(backward.covariance, forward.pose[:3, :3])
    covariance = _CONFIG.covariance_scale * (covariance + np.outer(difference, difference) / 2)
    covariance += make_covariance(*_CONFIG.min_std)
    return apply_pose_update(forward.pose, difference / 2), covariance
