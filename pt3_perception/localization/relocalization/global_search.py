"""Global search of a map: descriptors vote for rough poses, then FLAT and ICP refine each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import (
    invert_transform,
    is_same_pose,
    make_yaw_transform,
    transform_points,
)
from pt3_perception.localization.maps.tiled_map import Submap
from pt3_perception.localization.registration.ambiguity import find_repetitions
from pt3_perception.localization.registration.fit_measures import FitMeasures
from pt3_perception.localization.registration.flat_matcher import (
    NO_HYPOTHESIS_REASON,
    TOO_FEW_POINTS_REASON,
)
from pt3_perception.localization.registration.icp import align_scan, search_nearby_poses
from pt3_perception.localization.registration.landmarks import list_sensor_up_vectors
from pt3_perception.localization.registration.ransac import Hypothesis, estimate_hypotheses
from pt3_perception.localization.registration.scan_submap import ScanSubmap
from pt3_perception.localization.registration.surfaces import PARALLEL_COSINE
from pt3_perception.localization.registration.verification import RELOCALIZATION
from pt3_perception.localization.relocalization.initial_guess import InitialGuess
from pt3_perception.localization.relocalization.map_index import MapIndex
from pt3_perception.models.flat.network import MIN_SUPERPOINTS, EncodedCloud, Matches


@dataclass(frozen=True)
class _VotingConfig:
    query_radius: float = 50.0
    """Range (m) of the submap's points that FLAT receives."""
    query_count: int = 130
    """The most matchable superpoints, which vote."""
    vote_count: int = 1560
    """In all: each superpoint votes for its nearest descriptors."""
    max_neighbor_count: int = 24
    tolerance: float = 0.6
    """Superpoint voxels by which a vote may miss its pose."""


@dataclass(frozen=True)
class _SearchConfig:
    max_region_count: int = 12
    min_region_count: int = 3
    """Regions that are tried even if none fits."""
    vote_ratio: float = 0.6
    """Fraction of a fitting region's votes from which another is tried as its rival."""
    region_margin: float = 10.0
    """Distance (m) from the roughly posed query within which FLAT receives the map."""
    hypothesis_count: int = 4
    """Per region."""
    plausible_overlap: float = 0.5
    """Overlap from which a pose counts as fitting, for the purposes of the search."""
    convincing_overlap: float = 0.6
    """Overlap from which the query is not leveled by another direction too."""
    repetition_distance: float = 9.0
    """Distance (m) around the best pose that is searched for repetitive structure."""
    guess_range: tuple[float, float] = (3.0, 24.0)
    """Translation (m) and rotation (degrees) around a guess that are searched exhaustively."""


_VOTING, _SEARCH = _VotingConfig(), _SearchConfig()


class Candidate(NamedTuple):
    """Hypothesis for the 4x4 `map_from_odom` transform, with its submap."""

    map_from_odom: Array
    """Relative to `submap.tiled_map.origin`."""
    submap: Submap


def vote_for_poses(
    query: EncodedCloud, index: MapIndex, rows: Array, count: int
) -> list[Hypothesis]:
    """Up to `count` rough poses of `query`, from its nearest descriptors among `rows`."""
    if not len(rows):
        return []
    voters = query.matchability.argsort(descending=True, stable=True)[: _VOTING.query_count]
    if index.matcher.metadata.config.max_superpoints is None:  # no matchability was learned
        voters = torch.linspace(0, len(query.coarse) - 1, len(voters)).long()
    neighbor_count = min(
        _VOTING.vote_count // len(voters), _VOTING.max_neighbor_count, 2 + int(len(rows) ** 0.5 / 6)
    )
    cosines, neighbors = index.find_similar(query.coarse[voters], neighbor_count, rows)
    source = query.superpoints[voters].cpu().numpy().repeat(neighbors.shape[1], axis=0)
    target, voxel_size = (
        index.keypoints[neighbors.ravel()],
        index.matcher.metadata.config.superpoint_voxel_size,
    )
    # Seeds are spread over groups, so that every similar place gets some.
    groups = np.unique(np.floor(target / (3 * voxel_size)), axis=0, return_inverse=True)[1].ravel()
    votes = Matches(source.astype(float), target.astype(float), np.exp(cosines.ravel()), groups)
    return estimate_hypotheses(votes, _VOTING.tolerance * voxel_size, count)


class _Search:
    """The distinct poses that ICP has converged to, in the map's local coordinates."""

    def __init__(self, index: MapIndex, submap: ScanSubmap) -> None:
        self._index, self._submap = index, submap
        self.results: list[tuple[FitMeasures, Submap]] = []

    def _is_known(self, pose: Array) -> bool:
        return any(is_same_pose(pose, measures.pose) for measures, _ in self.results)

    def _make_region(self) -> Submap:
        return Submap(self._index.tiled_map, self._submap.scan.surfel_map.voxel_size)

    def refine_pose(self, initial_pose: Array, *, coarse_first: bool = True) -> None:
        if not self._is_known(initial_pose):
            region = self._make_region()
            target = region.move_to(initial_pose)
            pose = align_scan(
                self._submap.scan, target, initial_pose, coarse_first=coarse_first
            ).pose
            if not self._is_known(pose):
                measures = FitMeasures(self._submap, target, pose, RELOCALIZATION.sample_count)
                self.results.append((measures, region))
                self.results.sort(key=lambda result: -result[0].overlap)

    @property
    def has_plausible_pose(self) -> bool:
        return bool(self.results) and self.results[0][0].overlap > _SEARCH.plausible_overlap

    @property
    def has_convincing_pose(self) -> bool:
        return bool(self.results) and self.results[0][0].overlap > _SEARCH.convincing_overlap

    def match_region(self, query: EncodedCloud, rows: Array) -> None:
        """Refine the poses that FLAT proposes between `query` and the index's `rows`."""
        if len(rows) < MIN_SUPERPOINTS:
            return
        region, known = self._index.load_region(rows), [result[0] for result in self.results]
        for hypotheses in self._index.matcher.propose_poses(
            query, region, _SEARCH.hypothesis_count
        ):
            for pose, _ in hypotheses:
                self.refine_pose(pose)
            if any(
                m.overlap > _SEARCH.convincing_overlap and m not in known for m, _ in self.results
            ):
                break

    def match_votes(self, query: EncodedCloud, rows: Array, min_count: int) -> None:
        """Try the `min_count` places with most votes, or all that could rival a fitting one."""
        keypoints, superpoints = self._index.keypoints, query.superpoints.cpu().numpy()
        tree, extent = KDTree(superpoints), np.linalg.norm(superpoints, axis=1).max()
        votes = vote_for_poses(query, self._index, rows, _SEARCH.max_region_count)
        for rank, (pose, vote_count) in enumerate(votes):
            is_rival = vote_count >= _SEARCH.vote_ratio * votes[0].inlier_count
            is_due = rank < min_count and not self.has_convincing_pose
            if not (is_due or (is_rival and self.has_plausible_pose)):
                break
            distances = np.linalg.norm(keypoints - pose[:3, 3], axis=1)
            near = np.flatnonzero(distances < extent + _SEARCH.region_margin)
            distances = tree.query(transform_points(invert_transform(pose), keypoints[near]))[0]
            self.match_region(query, near[distances < _SEARCH.region_margin])

    def search_around(self, pose: Array) -> None:
        """Refine the best poses of a correlative search around the 4x4 `pose`."""
        target = self._make_region().move_to(pose).coarse
        self.refine_pose(pose)
        for _, peak in search_nearby_poses(self._submap.scan, target, pose, *_SEARCH.guess_range)[
            :2
        ]:
            self.refine_pose(peak)

    def follow_guess(self, guess: InitialGuess, scan_from_submap: Array) -> None:
        """Search around `guess`, with the height and tilt that it lacks from the best result."""
        tiled_map = self._index.tiled_map
        scan_pose = invert_transform(tiled_map.origin) @ guess.pose
        if guess.has_height:
            self.search_around(scan_pose @ scan_from_submap)
        if guess.has_heading and self.has_plausible_pose:
            best = self.results[0][0].pose @ invert_transform(scan_from_submap)
            yaw, best_yaw = (np.arctan2(pose[1, 0], pose[0, 0]) for pose in (scan_pose, best))
            pose = make_yaw_transform(yaw - best_yaw) @ best
            pose[:2, 3] = scan_pose[:2, 3]
            self.search_around(pose @ scan_from_submap)
        elif guess.has_heading and self._submap.scan.has_ground:
            pose = scan_pose @ scan_from_submap
            if len(column := tiled_map.get_points_within(pose[:2, 3], 4.0)):
                position = *pose[:2, 3], np.percentile(column[:, 2], 10)
                self.search_around(make_yaw_transform(np.arctan2(pose[1, 0], pose[0, 0]), position))


def _iterate_up_vectors(
    index: MapIndex, submap: ScanSubmap, points: Array
) -> Iterator[Array | None]:
    """The directions to level the query by, the likeliest first.

    The map's is an estimate too, and indoors its ceiling may have been taken for its floor.
    """
    if not index.matcher.needs_up_vector or not len(points):
        yield None
        return
    if submap.up is not None:
        yield submap.up
    estimates = list_sensor_up_vectors(points)
    yield from (
        up for up in estimates if submap.up is None or abs(up @ submap.up) < PARALLEL_COSINE
    )
    yield -(estimates[0] if submap.up is None else submap.up)


@torch.inference_mode()
def search_map(
    index: MapIndex, submap: ScanSubmap, odom_from_submap: Array, guesses: Sequence[InitialGuess]
) -> tuple[list[Candidate], str]:
    """Unverified candidates by descending overlap, or none and the reason.

    The whole map is searched even with `guesses`, so that a wrong one meets the true pose.
    """
    search = _Search(index, submap)
    points, query = submap.get_points_within(_VOTING.query_radius), None
    for up in _iterate_up_vectors(index, submap, points):
        if (encoded := index.matcher.encode(points, up)) is not None:
            encoded = index.matcher.model.prune_superpoints(encoded)
            min_count = _SEARCH.min_region_count if query is None else 1
            search.match_votes(encoded, np.arange(len(index.keypoints)), min_count)
            query = encoded if query is None or search.has_convincing_pose else query
        if search.has_convincing_pose:
            break
    for guess in guesses:
        assert guess.odom_from_scan is not None
        scan_from_submap = invert_transform(guess.odom_from_scan) @ odom_from_submap
        distances = guess.compute_distances(index.keypoints + index.tiled_map.origin[:3, 3])
        radius = _VOTING.query_radius + guess.radius + np.linalg.norm(scan_from_submap[:3, 3])
        if query is not None and not (is_near := distances < radius).all():
            search.match_votes(query, np.flatnonzero(is_near), _SEARCH.min_region_count)
        search.follow_guess(guess, scan_from_submap)
    if not search.results:
        return [], TOO_FEW_POINTS_REASON if query is None else NO_HYPOTHESIS_REASON
    if search.has_plausible_pose:
        for pose in find_repetitions(search.results[0][0], _SEARCH.repetition_distance):
            search.refine_pose(pose, coarse_first=False)
    submap_from_odom = invert_transform(odom_from_submap)
    return [Candidate(m.pose @ submap_from_odom, region) for m, region in search.results], ""
