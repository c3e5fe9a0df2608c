"""Global registration: the transform between two scans or submaps, with no initial guess."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.pose_results import Fit
from pt3_perception.core.poses import (
    compute_pose_distance,
    invert_transform,
    is_same_pose,
    make_block_rotation,
)
from pt3_perception.core.scan import ScanLike, to_scan
from pt3_perception.core.settings.base import parse_settings
from pt3_perception.core.settings.localization import RegistrarSettings
from pt3_perception.localization.covariances import move_covariance
from pt3_perception.localization.registration.ambiguity import (
    find_repetitions,
    is_decisively_better,
)
from pt3_perception.localization.registration.fit_measures import FitMeasures
from pt3_perception.localization.registration.flat_matcher import (
    NO_HYPOTHESIS_REASON,
    TOO_FEW_POINTS_REASON,
    FlatMatcher,
)
from pt3_perception.localization.registration.icp import align_scan
from pt3_perception.localization.registration.landmarks import list_sensor_up_vectors
from pt3_perception.localization.registration.ransac import Hypothesis
from pt3_perception.localization.registration.scan_submap import ScanSubmap
from pt3_perception.localization.registration.surfaces import DownsampledScan
from pt3_perception.localization.registration.verification import REGISTRATION, verify_pose
from pt3_perception.terrain.leveling import LeveledScan, normalize_scan


@dataclass(frozen=True)
class _RegistrarConfig:
    voxel_size: float = 0.5
    """Voxel size (m) for ICP."""
    attempts: tuple[tuple[float, int], ...] = ((35.0, 2), (50.0, 5), (70.0, 8))
    """Matching radius (m) and hypothesis count. The later attempts are for distant scans."""
    min_overlap: float = 0.05
    guess_min_overlap: float = 0.4
    """Overlap from which ICP's result from an initial guess needs no hypotheses from FLAT."""
    guess_margin: float = 2.0
    """Distance (m), beyond three standard deviations, at which a pose contradicts the guess."""
    repetition_distance: float = 6.0
    """Distance (m) around the best pose that is searched for repetitive structure."""
    min_scene_radius: float = 7.0
    max_scale: float = 8.0
    """Scans of a smaller RMS radius (m), as of a room, are magnified to it, by at most this."""


_CONFIG = _RegistrarConfig()


class _Result(NamedTuple):
    measures: FitMeasures
    fit: Fit


class Registrar:
    """FLAT's correspondences, RANSAC, ICP and verification. Stateless between calls."""

    def __init__(self, settings: RegistrarSettings, matcher: FlatMatcher | None = None) -> None:
        self.settings, self.matcher = settings, matcher or FlatMatcher(settings)
        self.metadata, self.description = self.matcher.metadata, self.matcher.description

    @classmethod
    def load(cls, weights: str | Path = "default", **settings: object) -> Registrar:
        """Keywords are the sensor settings and `device`."""
        return cls(parse_settings(RegistrarSettings, {"weights": weights, **settings}))

    def __call__(self, source: ScanLike, target: ScanLike) -> Fit:
        """The transform from the frame of `source` to that of `target`; valid only if `ok`."""
        leveled = [normalize_scan(to_scan(scan), self.settings) for scan in (source, target)]
        radius = max(np.linalg.norm(scan.points[::16, :3].std(axis=0)) for scan in leveled)
        scale = float(np.clip(_CONFIG.min_scene_radius / (radius + 1e-6), 1, _CONFIG.max_scale))
        fit = self.register(_make_submap(leveled[0], scale), _make_submap(leveled[1], scale))
        between_leveled, units = fit.transform.copy(), np.repeat([1 / scale, 1], 3)
        between_leveled[:3, 3] /= scale
        target_from_leveled = invert_transform(leveled[1].leveled_from_scan)
        transform = target_from_leveled @ between_leveled @ leveled[0].leveled_from_scan
        covariance = fit.covariance
        if covariance is not None:
            offset = between_leveled[:3, :3] @ leveled[0].leveled_from_scan[:3, 3]
            rotation = make_block_rotation(target_from_leveled[:3, :3])
            covariance = move_covariance(covariance * units * units[:, None], offset)
            covariance = rotation @ covariance @ rotation.T
        return replace(fit, transform=transform, covariance=covariance)

    def register(
        self,
        source: ScanSubmap,
        target: ScanSubmap,
        initial_guess: Array | None = None,
        position_std: float = math.inf,
    ) -> Fit:
        """The transform between two submaps.

        ICP from the 4x4 `initial_guess` is tried first. A pose far from it, given its standard
        deviation `position_std` (m), is neither accepted nor a rival.
        """
        max_distance = 3 * position_std + _CONFIG.guess_margin
        pair = _Pair(source, target, initial_guess, max_distance)
        if initial_guess is not None:
            pair.refine_pose(Hypothesis(initial_guess, 0))
            fit, is_near = pair.select_fit(""), max_distance < _CONFIG.repetition_distance
            if fit.ok and is_near and fit.overlap > _CONFIG.guess_min_overlap:
                return fit
        fit = pair.select_fit(TOO_FEW_POINTS_REASON)
        for hypotheses in self._propose_poses(source, target):
            for hypothesis in hypotheses:
                pair.refine_pose(hypothesis)
            if (fit := pair.select_fit(NO_HYPOTHESIS_REASON)).ok:
                break
        return fit

    def _propose_poses(self, source: ScanSubmap, target: ScanSubmap) -> Iterator[list[Hypothesis]]:
        up_vectors: list[Sequence[Array | None]] = [[source.up], [target.up]]
        if self.matcher.needs_up_vector:
            up_vectors = [
                list_sensor_up_vectors(s.scan.fine_points) if s.up is None else [s.up]
                for s in (source, target)
            ]
        elif source.up is None or target.up is None:
            up_vectors = [[None], [None]]
        for attempt, (radius, count) in enumerate(_CONFIG.attempts):
            p, q = (
                self.matcher.encode(submap.get_points_within(radius), ups[attempt % len(ups)])
                for submap, ups in zip((source, target), up_vectors, strict=True)
            )
            if p is not None and q is not None:
                yield from self.matcher.propose_poses(p, q, count)


def _make_submap(leveled: LeveledScan, scale: float) -> ScanSubmap:
    """In a small scene the largest plane may be a wall or a table, so it is not the ground."""
    has_ground = not leveled.ground_problem and scale < 2
    scan = DownsampledScan.from_points(
        leveled.points[:, :4] * np.float32(scale),
        _CONFIG.voxel_size,
        leveled.sensor_height * scale,
        has_ground=has_ground,
    )
    return ScanSubmap(scan, up=np.eye(3)[2] if has_ground else None)


class _Pair:
    """The distinct poses that ICP has converged to for two submaps."""

    def __init__(
        self, source: ScanSubmap, target: ScanSubmap, guess: Array | None, max_distance: float
    ) -> None:
        self._source, self._target, self._guess = source, target, guess
        self._max_distance, self._results = max_distance, list[_Result]()
        self._searched_pose: Array | None = None

    def _is_new(self, pose: Array) -> bool:
        if (
            self._guess is not None
            and compute_pose_distance(self._guess, pose)[0] > self._max_distance
        ):
            return False
        return not any(is_same_pose(pose, result.fit.transform) for result in self._results)

    def refine_pose(self, hypothesis: Hypothesis, *, coarse_first: bool = True) -> None:
        """With little overlap the coarse map may pull a good pose away, so ICP runs without too."""
        if not self._is_new(hypothesis.pose):
            return
        source, target, sample_count = self._source, self._target, REGISTRATION.sample_count
        alignments = [
            align_scan(source.scan, target.scan.surfel_map, hypothesis.pose, coarse_first=is_coarse)
            for is_coarse in (False, True)[: 1 + coarse_first]
        ]
        alignment, forward = max(
            (
                (a, FitMeasures(source, target.scan.surfel_map, a.pose, sample_count))
                for a in alignments
            ),
            key=lambda entry: entry[1].matched_count,
        )
        if not self._is_new(pose := alignment.pose):
            return
        backward = FitMeasures(target, source.scan.surfel_map, invert_transform(pose), sample_count)
        primary, reverse = sorted((forward, backward), key=lambda measures: -measures.overlap)
        reason = verify_pose(alignment, primary, REGISTRATION, _CONFIG.min_overlap, reverse)
        conflict, inlier_count = forward.compute_conflict(backward), hypothesis.inlier_count
        fit = Fit(
            pose, not reason, forward.overlap, reason, conflict, inlier_count, alignment.covariance
        )
        self._results.append(_Result(forward, fit))
        self._results.sort(
            key=lambda result: (not result.fit.ok, result.fit.conflict / 2 - result.fit.overlap)
        )

    def select_fit(self, empty_reason: str) -> Fit:
        """The best pose so far. It is `ok` if it is verified and rules out all others that are."""
        if not self._results:
            return Fit(np.eye(4), ok=False, reason=empty_reason)
        measures, fit = self._results[0]
        if fit.ok and self._searched_pose is not fit.transform:
            self._searched_pose = fit.transform
            for pose in find_repetitions(measures, _CONFIG.repetition_distance):
                self.refine_pose(Hypothesis(pose, 0), coarse_first=False)
        (measures, fit), *others = self._results
        if any(
            other.fit.ok and not is_decisively_better(measures, other.measures) for other in others
        ):
            return replace(fit, ok=False, reason="ambiguous: two poses fit about equally well")
        return fit
