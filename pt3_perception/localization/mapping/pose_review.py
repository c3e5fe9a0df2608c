"""Reviewing the localizer's poses in a map to extend, by the evidence of the whole recording.

The localizer keeps the first pose that passes verification. A recording that extends a map visits
unmapped places, and one of them may pass for a mapped one with the same walls. So the map is
searched again along the recording, and hypotheses that the odometry cannot connect are compared.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.core.poses import compute_pose_distance, invert_transform, is_same_pose
from pt3_perception.localization.covariances import compute_position_std, inflate_weak_directions
from pt3_perception.localization.mapping.keyframe_store import KeyframeStore
from pt3_perception.localization.maps.tiled_map import Submap
from pt3_perception.localization.registration.ambiguity import list_contenders
from pt3_perception.localization.registration.fit_measures import FitMeasures
from pt3_perception.localization.registration.icp import Alignment, align_scan
from pt3_perception.localization.registration.scan_submap import ScanSubmap
from pt3_perception.localization.registration.verification import (
    RELOCALIZATION,
    TRACKING,
    verify_pose,
)
from pt3_perception.localization.relocalization.global_search import search_map
from pt3_perception.localization.relocalization.map_index import MapIndex


@dataclass(frozen=True)
class _ReviewConfig:
    search_spacing: float = 10.0
    """Path length (m) between searches, so that their submaps cover the recording."""
    max_gap: float = 15.0
    """Path length (m) beyond its verified keyframes over which a hypothesis is followed and
    scored. A wrong one is contradicted where the similarity ends."""
    tolerance: tuple[float, float] = (2.0, 10.0)
    """Meters and degrees within which two hypotheses agree, besides the odometry's drift."""
    max_drift: tuple[float, float] = (0.05, 0.05)
    """Meters and degrees per meter of path between them."""
    conflict_margin: float = 0.05
    """Difference in conflict that decides. Overlap cannot: it is low where the map is incomplete,
    which is where a recording extends it."""
    support_ratio: float = 5.0
    """Ratio of matched points that decides between similar conflicts, and that a lower conflict
    cannot overrule: a short part of a recording may be identical to another place."""


_CONFIG = _ReviewConfig()


@dataclass(eq=False)
class _Hypothesis:
    """The 4x4 pose and 6x6 covariance of keyframes of one segment, by ascending index.

    The poses are relative to the origin of the tiled map.
    """

    fits: dict[int, tuple[Array, Array]]


class _Evidence(NamedTuple):
    conflict: float
    """As `FitMeasures.compute_conflict`, but pooled over the keyframes."""
    matched_count: int

    def rules_out(self, other: _Evidence) -> bool:
        lead = other.conflict - self.conflict
        if self.matched_count > _CONFIG.support_ratio * other.matched_count:
            return lead > -_CONFIG.conflict_margin
        is_supported = _CONFIG.support_ratio * self.matched_count >= other.matched_count
        return is_supported and lead > _CONFIG.conflict_margin


class PoseReviewer:
    """Corrects each `localized_pose` of `keyframes`, which is in the map of `map_index`."""

    def __init__(self, keyframes: KeyframeStore, map_index: MapIndex, min_overlap: float) -> None:
        self._keyframes, self._map_index, self._min_overlap = keyframes, map_index, min_overlap
        self._path_lengths = np.array([keyframe.path_length for keyframe in keyframes])
        self._segments = np.array([keyframe.segment for keyframe in keyframes])

    def review_poses(self) -> Iterator[None]:
        """Yields after each keyframe, for progress.

        Raises:
            InputError: The evidence does not decide between two hypotheses that disagree.
        """
        for segment in np.unique(self._segments):
            indices = np.flatnonzero(self._segments == segment).tolist()
            hypotheses, next_search = self._group_localized_poses(indices), 0.0
            for index in indices:
                if hypotheses and (
                    self._path_lengths[index] >= next_search or index == indices[-1]
                ):
                    hypotheses += self._search_rivals(index, indices, hypotheses)
                    next_search = self._path_lengths[index] + _CONFIG.search_spacing
                yield
            for index in indices:
                self._keyframes[index].localized_pose = None
            # The localizer's own poses are first in the list, so they are written last.
            for hypothesis in reversed(self._select_hypotheses(hypotheses, indices)):
                for index, (pose, covariance) in hypothesis.fits.items():
                    self._keyframes[index].localized_pose = self._map_index.tiled_map.origin @ pose
                    self._keyframes[index].localized_covariance = covariance

    def _group_localized_poses(self, indices: list[int]) -> list[_Hypothesis]:
        """Split the localizer's poses wherever they disagree with the odometry."""
        hypotheses, previous = list[_Hypothesis](), None
        local_from_map = invert_transform(self._map_index.tiled_map.origin)
        for index in indices:
            keyframe = self._keyframes[index]
            if keyframe.localized_pose is not None and keyframe.localized_covariance is not None:
                pose = local_from_map @ keyframe.localized_pose
                if previous is None or not self._agrees_with_odometry(*previous, index, pose):
                    hypotheses.append(_Hypothesis({}))
                hypotheses[-1].fits[index] = pose, keyframe.localized_covariance
                previous = index, pose
        return hypotheses

    def _predict_pose(self, known_index: int, known_pose: Array, index: int) -> Array:
        known_from_odom = invert_transform(self._keyframes[known_index].odom_pose)
        return np.asarray(known_pose @ known_from_odom @ self._keyframes[index].odom_pose)

    def _agrees_with_odometry(self, first: int, pose: Array, second: int, other: Array) -> bool:
        start, end = sorted((first, second))
        length = self._path_lengths[end] - self._path_lengths[start]
        limits = np.add(_CONFIG.tolerance, np.multiply(_CONFIG.max_drift, length))
        steps = self._keyframes[start + 1 : end + 1]
        limits[0] += 3 * sum(compute_position_std(step.covariance) ** 2 for step in steps) ** 0.5
        error = compute_pose_distance(self._predict_pose(first, pose, second), other)
        return bool(np.less(error, limits).all())

    def _find_nearest_index(self, hypothesis: _Hypothesis, index: int) -> int:
        return min(hypothesis.fits, key=lambda known: abs(known - index))

    def _are_consistent(self, a: _Hypothesis, b: _Hypothesis) -> bool:
        """Whether they agree at a common keyframe or, with none, at their nearest two."""
        pairs = [(index, index) for index in a.fits.keys() & b.fits.keys()]
        if not pairs:
            nearest = ((self._find_nearest_index(a, index), index) for index in b.fits)
            pairs = [min(nearest, key=lambda pair: abs(pair[0] - pair[1]))]
        return any(self._agrees_with_odometry(i, a.fits[i][0], j, b.fits[j][0]) for i, j in pairs)

    def _align_submap(
        self, submap: ScanSubmap, pose: Array, sample_count: int
    ) -> tuple[Alignment, FitMeasures]:
        target = Submap(self._map_index.tiled_map, submap.scan.surfel_map.voxel_size).move_to(pose)
        alignment = align_scan(submap.scan, target, pose)
        return alignment, FitMeasures(submap, target, alignment.pose, sample_count)

    def _search_pose(self, index: int, known_poses: list[Array]) -> Alignment | None:
        """The verified pose of keyframe `index` with clearly the lowest conflict, if any."""
        submap = self._keyframes.build_submap(index)
        candidates, _ = search_map(self._map_index, submap, np.eye(4), [])
        results = list[tuple[Alignment, FitMeasures]]()
        for pose in [*known_poses, *(candidate.map_from_odom for candidate in candidates)]:
            result = self._align_submap(submap, pose, RELOCALIZATION.sample_count)
            if not any(is_same_pose(result[0].pose, other.pose) for other, _ in results):
                results.append(result)
        contenders = list_contenders([measures for _, measures in results])
        verified = [
            row
            for row in contenders
            if not verify_pose(*results[row], RELOCALIZATION, self._min_overlap)
        ]
        conflicts = {
            row: results[row][1].compute_conflict()
            for row in contenders
            if row in verified or row < len(known_poses)
        }
        max_conflict = min(conflicts.values(), default=0) + _CONFIG.conflict_margin
        best = [row for row, conflict in conflicts.items() if conflict <= max_conflict]
        return results[best[0]][0] if len(best) == 1 and best[0] in verified else None

    def _search_rivals(
        self, index: int, indices: list[int], hypotheses: list[_Hypothesis]
    ) -> list[_Hypothesis]:
        """The hypothesis of the pose that fits best at keyframe `index`, if it is a new one."""
        known_poses = [h.fits[index][0] for h in hypotheses if index in h.fits]
        if (alignment := self._search_pose(index, known_poses)) is None:
            return []
        covariance = inflate_weak_directions(alignment.covariance)
        rival = _Hypothesis({index: (alignment.pose, covariance)})
        if any(self._are_consistent(hypothesis, rival) for hypothesis in hypotheses):
            return []
        for neighbors in (range(index - 1, indices[0] - 1, -1), range(index + 1, indices[-1] + 1)):
            rival.fits |= self._track_keyframes(index, alignment.pose, neighbors)
        return [rival]

    def _track_keyframes(
        self, known_index: int, known_pose: Array, indices: range
    ) -> dict[int, tuple[Array, Array]]:
        """The poses and covariances of `indices` that the map verifies, in that order."""
        fits = {}
        for index in indices:
            if abs(self._path_lengths[index] - self._path_lengths[known_index]) > _CONFIG.max_gap:
                break
            predicted = self._predict_pose(known_index, known_pose, index)
            scan = self._keyframes.build_submap(index, half_length=0)
            alignment, measures = self._align_submap(scan, predicted, TRACKING.sample_count)
            reason = verify_pose(alignment, measures, TRACKING, self._min_overlap)
            if not reason and is_same_pose(predicted, alignment.pose):
                known_index, known_pose = index, alignment.pose
                if not len(alignment.degenerate_directions):
                    fits[index] = alignment.pose, inflate_weak_directions(alignment.covariance)
        return fits

    def _measure_evidence(self, hypothesis: _Hypothesis, indices: list[int]) -> _Evidence:
        free_weight, total_weight, matched_count = 0.0, 0.0, 0
        for index in indices:
            known = self._find_nearest_index(hypothesis, index)
            if abs(self._path_lengths[index] - self._path_lengths[known]) <= _CONFIG.max_gap:
                pose = self._predict_pose(known, hypothesis.fits[known][0], index)
                scan = self._keyframes.build_submap(index, half_length=0)
                measures = self._align_submap(scan, pose, TRACKING.sample_count)[1]
                free_weight += measures.occupancy.free_weight
                total_weight += measures.occupancy.total_weight
                matched_count += measures.matched_count
        return _Evidence(free_weight / max(total_weight, 1), matched_count)

    def _select_hypotheses(
        self, hypotheses: list[_Hypothesis], indices: list[int]
    ) -> list[_Hypothesis]:
        """Those that no disagreeing one rules out. `indices` are the segment's keyframes."""
        get_evidence = cache(lambda hypothesis: self._measure_evidence(hypothesis, indices))
        conflicts = [
            pair for pair in combinations(hypotheses, 2) if not self._are_consistent(*pair)
        ]
        rejected = {
            loser
            for pair in conflicts
            for winner, loser in (pair, pair[::-1])
            if get_evidence(winner).rules_out(get_evidence(loser))
        }
        for pair in conflicts:
            if rejected.isdisjoint(pair):
                index, origin = min(pair[0].fits), self._map_index.tiled_map.origin
                poses = (
                    origin @ self._predict_pose(min(h.fits), h.fits[min(h.fits)][0], index)
                    for h in pair
                )
                first, second = (", ".join(f"{v:.1f}" for v in pose[:3, 3]) for pose in poses)
                raise InputError(
                    f"the recording's pose in the map to extend is ambiguous: keyframe {index} may "
                    f"be at ({first}) or at ({second}); record more of the mapped area"
                )
        return [hypothesis for hypothesis in hypotheses if hypothesis not in rejected]
