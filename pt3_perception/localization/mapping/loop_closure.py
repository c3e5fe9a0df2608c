"""Loop closure: submaps that the pose graph puts near each other are registered.

A wrong loop ruins a map, so a loop must pass the registrar's verification, lie within the graph's
own uncertainty, stay on its floor and, unless the correction is small, agree with further loops.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import compute_pose_distance, compute_pose_update, invert_transform
from pt3_perception.localization.mapping.keyframe_store import KeyframeStore
from pt3_perception.localization.mapping.pose_graph import Edge, PoseGraph, make_covariance
from pt3_perception.localization.registration.registrar import Registrar
from pt3_perception.localization.registration.scan_submap import ScanSubmap
from pt3_perception.localization.registration.surfaces import PARALLEL_COSINE
from pt3_perception.localization.registration.verification import REGISTRATION

ODOMETRY_STD = 0.015, 3e-4
"""The drift (m, rad) per square root of a meter that one registration cannot observe."""


@dataclass(frozen=True)
class _LoopConfig:
    attempt_spacing: float = 4.0
    """Path length (m) between attempts, which bounds the number of registrations."""
    min_loop_length: float = 30.0
    """Path length (m) below which the odometry already links two keyframes."""
    max_distance: float = 10.0
    """Distance (m) up to which two submaps overlap enough."""
    max_drift_fraction: float = 0.05
    """Bound on the drift, as a fraction of the loop's length, for the preselection."""
    max_candidate_count: int = 2
    """Earlier passes that are tried in one attempt."""
    min_overlap: float = 0.5
    loop_std: tuple[float, float] = (0.02, 5e-4)
    """Standard deviations (m, rad) that are added to those of a registration."""
    gate_std: tuple[float, float] = (0.1, 3e-3)
    """Standard deviations (m, rad) that are added to the graph's, for the gate."""
    bias_length: float = 300.0
    """Loop length (m) at which the odometry's bias, which the graph does not model, has added as
    much variance as its noise."""
    max_mahalanobis_distance: float = 5.0
    """Of a correction. Noise alone exceeds it once in 3,000 loops."""
    max_indoor_correction: float = 1.5
    """Vertical correction (m) under a ceiling, beyond which it may be to an identical floor."""
    min_ceiling_fraction: float = 0.02
    """Of a submap's surfaces."""
    max_unconfirmed_correction: float = 0.5
    """A larger correction (m) could be to a look-alike, and needs confirmation."""
    confirmation_count: int = 2
    """Further loops, from other submaps, that must agree with such a correction."""
    confirmation_spacing: float = 1.5
    """Path length (m) between attempts meanwhile, since a recording often ends at its start."""
    confirmation_length: float = 40.0
    """Path length (m) within which the further loops count."""
    join_length: float = 20.0
    """Path length (m) after an odometry reset in which the previous segment's end is tried."""
    join_tolerance: tuple[float, float] = (2.0, 5.0)
    """A verified join this close (m, degrees) to the odometry's prediction needs no
    `min_overlap`: resets happen where the view changes, as in a doorway."""
    min_joined_count: int = 3
    """Keyframes that a join must connect. In a tunnel every scan may be a segment of its own."""
    min_optimized_std: float = 0.5
    """A loop updates the graph at once if the graph was this uncertain (m) of it."""


_CONFIG = _LoopConfig()


class LoopCloser:
    """Adds edges to `graph`, whose first poses are those of `keyframes`."""

    def __init__(self, keyframes: KeyframeStore, graph: PoseGraph, registrar: Registrar) -> None:
        self._keyframes, self._graph, self._registrar = keyframes, graph, registrar
        self._path_lengths = np.array([keyframe.path_length for keyframe in keyframes])
        self._segments = np.array([keyframe.segment for keyframe in keyframes])
        self._get_submap = lru_cache(4)(keyframes.build_submap)
        self._unconfirmed: list[Edge] = []
        self.loops: list[Edge] = []

    def close_loops(self) -> Iterator[None]:
        """Yields after each keyframe, for progress. The graph is optimized at the end."""
        next_attempt = 0.0
        is_first = np.diff(self._segments, prepend=-1) != 0
        is_last = np.diff(self._segments, append=-1) != 0
        for index, path_length in enumerate(self._path_lengths):
            if path_length >= next_attempt or is_first[index] or is_last[index]:
                for other in self._find_candidates(index):
                    self._try_loop(other, index)
                is_pending = any(edge.second_index == index for edge in self._unconfirmed[-1:])
                spacing = _CONFIG.confirmation_spacing if is_pending else _CONFIG.attempt_spacing
                next_attempt = path_length + spacing
            yield
        self._graph.optimize()

    def join_segments(self) -> None:
        """Register the start of each unconnected segment to the ends of the two before it."""
        starts = np.flatnonzero(np.diff(self._segments, prepend=-1)).tolist()
        for row, start in enumerate(starts[1:], 1):
            lengths = self._path_lengths[self._segments == self._segments[start]]
            lengths = (lengths - lengths[0])[lengths - lengths[0] <= _CONFIG.join_length]
            offsets = np.unique(lengths // _CONFIG.attempt_spacing, return_index=True)[1]
            for offset, other in product(offsets.tolist(), (start - 1, starts[row - 1] - 1)):
                if other >= 0:
                    self._try_join(other, start + offset)

    def _try_join(self, earlier: int, later: int) -> None:
        roots = self._graph.roots
        keyframe_count = np.isin(roots, roots[[earlier, later]]).sum()
        if roots[earlier] == roots[later] or keyframe_count < _CONFIG.min_joined_count:
            return
        # The overlap is that of the source, so a segment of one scan must not be the target.
        second, first = sorted(
            (later, earlier), key=lambda index: len(self._get_submap(index).scan.fine_points)
        )
        # The odometry frame continues by prediction, which may be right or arbitrarily wrong.
        guess = (
            invert_transform(self._keyframes[first].odom_pose) @ self._keyframes[second].odom_pose
        )
        if edge := self._register_submaps(first, second, guess, np.inf):
            self._graph.add_edge(edge)

    def _find_candidates(self, index: int) -> list[int]:
        """The nearest keyframe of each earlier pass near `index`, nearest first."""
        positions, roots = self._graph.poses[:, :3, 3], self._graph.roots
        distances = np.linalg.norm(positions[:index] - positions[index], axis=1)
        loop_lengths = self._path_lengths[index] - self._path_lengths[:index]
        radii = _CONFIG.max_distance + _CONFIG.max_drift_fraction * loop_lengths
        is_candidate = (loop_lengths > _CONFIG.min_loop_length) & (distances < loop_lengths / 3)
        is_candidate |= self._segments[:index] != self._segments[index]
        is_candidate &= (distances < radii) & (roots[:index] == roots[index])
        candidates: list[int] = []
        while is_candidate.any() and len(candidates) < _CONFIG.max_candidate_count:
            candidates.append(int(np.where(is_candidate, distances, np.inf).argmin()))
            separations = np.abs(loop_lengths - loop_lengths[candidates[-1]])
            is_candidate &= separations > _CONFIG.min_loop_length
        return candidates

    def _register_submaps(
        self, first: int, second: int, initial_guess: Array, position_std: float
    ) -> Edge | None:
        source, target = self._get_submap(second), self._get_submap(first)
        fit = self._registrar.register(source, target, initial_guess, position_std)
        correction = compute_pose_distance(initial_guess, fit.transform)
        is_predicted = np.isinf(position_std) and np.less(correction, _CONFIG.join_tolerance).all()
        if not fit.ok or (fit.overlap < _CONFIG.min_overlap and not is_predicted):
            return None
        assert fit.covariance is not None
        covariance = fit.covariance + make_covariance(*_CONFIG.loop_std)
        covariance *= max(_CONFIG.min_overlap / fit.overlap, 1) ** 4
        return Edge(first, second, fit.transform, covariance, is_robust=True)

    def _estimate_drift(self, first: int, second: int) -> Array:
        """The 6x6 covariance of two keyframes' relative pose, with the odometry's bias."""
        covariance = self._graph.compute_covariance(first, second)
        # Earlier loops shorten the path over which the bias acts.
        length = min(
            np.trace(covariance[3:, 3:]) / (3 * ODOMETRY_STD[1] ** 2),
            self._path_lengths[second] - self._path_lengths[first],
        )
        return np.asarray(covariance * (1 + length / _CONFIG.bias_length))

    def _try_loop(self, first: int, second: int) -> None:
        predicted = self._graph.get_relative_pose(first, second)
        covariance = self._estimate_drift(first, second)
        position_std = float(np.sqrt(np.linalg.eigvalsh(covariance[:3, :3])[-1]))
        if np.linalg.norm(predicted[:3, 3]) > _CONFIG.max_distance + 3 * position_std:
            return
        edge = self._register_submaps(first, second, predicted, position_std)
        if edge is None:
            return
        correction = compute_pose_update(predicted, edge.first_from_second)
        if not _is_within_gate(correction, covariance + edge.covariance):
            return
        if _may_be_another_floor(self._get_submap(first), correction[:3]) or (
            _may_be_another_floor(self._get_submap(second), correction[:3] @ predicted[:3, :3])
        ):
            return
        edges = [edge]
        if np.linalg.norm(correction[:3]) > _CONFIG.max_unconfirmed_correction:
            edges += [other for other in self._unconfirmed if self._is_consistent(other, edge)]
            if len({other.second_index for other in edges}) <= _CONFIG.confirmation_count:
                self._unconfirmed.append(edge)
                return
            self._unconfirmed.clear()
        for edge in edges:
            self._graph.add_edge(edge)
        self.loops += edges
        if position_std > _CONFIG.min_optimized_std or len(edges) > 1:
            self._graph.optimize()

    def _is_consistent(self, earlier: Edge, later: Edge) -> bool:
        """Whether the two loops and the paths between their ends form a closed cycle."""
        ends = np.array([earlier[:2], later[:2]])
        if np.ptp(self._path_lengths[ends], axis=0).max() > _CONFIG.confirmation_length:
            return False
        first_path, second_path = (self._graph.get_relative_pose(*pair) for pair in ends.T)
        predicted = invert_transform(first_path) @ earlier.first_from_second @ second_path
        return _is_within_gate(compute_pose_update(predicted, later.first_from_second), 0)


def _may_be_another_floor(submap: ScanSubmap, correction: Array) -> bool:
    """Whether the (3,) `correction`, in the frame of `submap`, may pass through its ceiling."""
    sample = submap.sample_surfaces(REGISTRATION.sample_count)
    up = sample.dominant_normal
    is_overhead = (sample.points - submap.center) @ up > 0
    ceiling_count = np.sum(is_overhead & (np.abs(sample.normals @ up) > PARALLEL_COSINE))
    has_ceiling = ceiling_count > _CONFIG.min_ceiling_fraction * len(sample.points)
    return bool(has_ceiling and abs(correction @ up) > _CONFIG.max_indoor_correction)


def _is_within_gate(error: Array, covariance: Array | float) -> bool:
    covariance = covariance + make_covariance(*_CONFIG.gate_std)
    return bool(error @ np.linalg.solve(covariance, error) < _CONFIG.max_mahalanobis_distance**2)
