"""Multi-hypothesis relocalization: every candidate that fits is tracked until one remains."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from threading import Thread
from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.core.poses import compute_pose_distance, invert_transform, is_same_pose
from pt3_perception.core.settings.localization import LocalizerSettings
from pt3_perception.core.state import StateDict, Stateful
from pt3_perception.localization.maps.tiled_map import Submap
from pt3_perception.localization.odometry.lidar_odometry import OdometryResult
from pt3_perception.localization.registration.ambiguity import (
    is_decisively_better,
    is_equally_good,
    list_contenders,
)
from pt3_perception.localization.registration.fit_measures import FitMeasures
from pt3_perception.localization.registration.icp import Alignment, align_scan
from pt3_perception.localization.registration.scan_submap import ScanSubmap
from pt3_perception.localization.registration.verification import RELOCALIZATION, verify_pose
from pt3_perception.localization.relocalization.global_search import Candidate, search_map
from pt3_perception.localization.relocalization.initial_guess import InitialGuess
from pt3_perception.localization.relocalization.map_index import MapIndex
from pt3_perception.localization.relocalization.scan_history import ScanHistory

_SEARCHING_REASON = "the global search is in progress"
_SearchResult = tuple[list[Candidate], str]


@dataclass(frozen=True)
class _RelocalizerConfig:
    max_backoff: int = 6
    """Scans that are skipped between failing searches, which leaves the CPU to other stages."""
    max_candidate_count: int = 12
    retained_overlap: float = 0.7
    """Fraction of `min_overlap` below which a candidate is dropped."""
    review_distance: float = 2.0
    """Motion (m) between comparisons of a guessed pose with the rivals that it was tied with."""


_CONFIG = _RelocalizerConfig()


class ScoredCandidate(NamedTuple):
    candidate: Candidate
    alignment: Alignment
    measures: FitMeasures


class Relocalizer(Stateful):
    """`guess` is for the next scan. `get_index` may be slow, and is called by the search."""

    state_attributes = ("_history", "_review_pose", "_attempt_count", "_backoff", "_reason")

    def __init__(
        self, get_index: Callable[[], MapIndex], guess: InitialGuess | None = None
    ) -> None:
        self._get_index, self._history = get_index, ScanHistory()
        self._guesses = {} if guess is None else {"initial": guess}
        self._candidates: list[Candidate] = []
        self._rivals: list[Candidate] = []
        self._review_pose = np.eye(4)
        self._search: Future[_SearchResult] | None = None
        self._is_search_stale = False
        self._attempt_count, self._backoff, self._reason = 0, 0, _SEARCHING_REASON

    def state_dict(self) -> StateDict:
        """Requires `wait_for_search`, so that no search is running between two scans."""
        return super().state_dict() | {
            "guesses": {name: vars(guess) for name, guess in self._guesses.items()},
            "candidates": [
                [(c.map_from_odom, c.submap.state_dict()) for c in candidates]
                for candidates in (self._candidates, self._rivals)
            ],
        }

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        self._guesses = {name: InitialGuess(**values) for name, values in state["guesses"].items()}
        self._candidates, self._rivals = (
            [
                Candidate(pose, Submap.from_state_dict(submap, self._get_index().tiled_map))
                for pose, submap in candidates
            ]
            for candidates in state["candidates"]
        )

    def set_guess(self, source: str, guess: InitialGuess | None) -> None:
        """Replace the guess from `source`. The first from each source starts a search at once."""
        if guess is not None:
            self._backoff *= source in self._guesses
            self._guesses[source] = guess

    def discard_motion(self) -> None:
        """Forget all that is in the odometry frame, with the result of a running search."""
        self._candidates, self._rivals, self._is_search_stale = [], [], True
        self._guesses = {k: g for k, g in self._guesses.items() if g.odom_from_scan is None}
        self._history.clear()

    def __call__(
        self, odometry: OdometryResult, scan: ScanSubmap, settings: LocalizerSettings
    ) -> tuple[ScoredCandidate | None, str]:
        """The only verified candidate, or None and the reason. `scan` is the deskewed scan."""
        self._guesses = {
            name: replace(guess, odom_from_scan=odometry.pose)
            if guess.odom_from_scan is None
            else guess
            for name, guess in self._guesses.items()
        }
        self._history.add_scan(odometry, scan)
        is_blocking, submap = settings.wait_for_search is not False, None
        if self._search is None:
            self._backoff -= 1
            if self._backoff < 0:
                submap = self._history.build_submap(scan)
                self._start_search(submap, odometry.odom_from_deskewed, is_blocking=is_blocking)
        if self._search is not None and self._search.done():
            search, self._search = self._search, None
            candidates, self._reason = search.result()
            if not self._is_search_stale:
                self._candidates[:0] = candidates
                self._backoff = min(self._attempt_count, _CONFIG.max_backoff)
                self._attempt_count += 1
        if not self._candidates:
            return None, self._reason or _SEARCHING_REASON
        scored = _score_candidates(
            self._candidates, submap or self._history.build_submap(scan), odometry
        )
        best, self._reason = self._select_candidate(scored, settings)
        return None if self._reason else best, self._reason

    def finish_search(self, odometry: OdometryResult) -> None:
        """Call it when the result is accepted. Rivals that only a guess has ruled out are kept."""
        rivals = self._candidates[1:]
        self.discard_motion()
        self._rivals, self._review_pose = rivals, odometry.pose
        self._attempt_count, self._backoff, self._reason = 0, 0, _SEARCHING_REASON

    def has_better_rival(
        self, odometry: OdometryResult, scan: ScanSubmap, tracked: Candidate
    ) -> bool:
        """Whether `scan` shows that the guess which selected `tracked` was wrong."""
        if not self._rivals or (
            compute_pose_distance(self._review_pose, odometry.pose)[0] < _CONFIG.review_distance
        ):
            return False
        first, *others = _score_candidates([tracked, *self._rivals], scan, odometry)
        others = [o for o in others if not is_decisively_better(first.measures, o.measures)]
        self._rivals, self._review_pose = [other.candidate for other in others], odometry.pose
        return any(is_decisively_better(other.measures, first.measures) for other in others)

    def _start_search(
        self, submap: ScanSubmap, odom_from_submap: Array, *, is_blocking: bool
    ) -> None:
        search: Future[_SearchResult] = Future()
        guesses = list(self._guesses.values())

        def run_search() -> None:
            try:
                search.set_result(search_map(self._get_index(), submap, odom_from_submap, guesses))
            except InputError as error:  # the online map is still too small
                search.set_result(([], str(error)))
            except Exception as error:  # noqa: BLE001 (it is raised again in the caller's thread)
                search.set_exception(error)

        self._search, self._is_search_stale = search, False
        if is_blocking:
            run_search()
        else:
            Thread(target=run_search, name="search", daemon=True).start()

    def _select_candidate(
        self, scored: list[ScoredCandidate], settings: LocalizerSettings
    ) -> tuple[ScoredCandidate, str]:
        """The best candidate and any reason to reject it. Only its contenders are kept."""
        contenders = [scored[i] for i in list_contenders([entry.measures for entry in scored])]
        is_unique = len(contenders) == 1
        if not is_unique and (index := self._select_by_guess(contenders)) is not None:
            contenders.insert(0, contenders.pop(index))
            is_unique = True
        best = contenders[0]
        reason = verify_pose(best.alignment, best.measures, RELOCALIZATION, settings.min_overlap)
        if not reason and not is_unique:
            reason = f"ambiguous: the scan fits {len(contenders)} places about equally well"
        min_overlap = _CONFIG.retained_overlap * settings.min_overlap
        retained = [entry.candidate for entry in contenders if entry.measures.overlap > min_overlap]
        self._candidates = retained[: _CONFIG.max_candidate_count]
        return best, reason

    def _select_by_guess(self, contenders: Sequence[ScoredCandidate]) -> int | None:
        """The index of the contender that a guess selects, unless another fits better."""
        origin = contenders[0].candidate.submap.tiled_map.origin
        for guess in self._guesses.values():
            poses = [origin @ c.candidate.map_from_odom @ guess.odom_from_scan for c in contenders]
            if (index := guess.select_pose(poses)) is not None and all(
                is_equally_good(contenders[index].measures, other.measures) for other in contenders
            ):
                return index
        return None


def _score_candidates(
    candidates: Sequence[Candidate], submap: ScanSubmap, odometry: OdometryResult
) -> list[ScoredCandidate]:
    """Update each candidate by ICP, and drop the later one of two duplicates."""
    scored = list[ScoredCandidate]()
    submap_from_odom = invert_transform(odometry.odom_from_deskewed)
    for candidate in candidates:
        predicted_pose = candidate.map_from_odom @ odometry.odom_from_deskewed
        target = candidate.submap.move_to(predicted_pose)
        alignment = align_scan(submap.scan, target, predicted_pose)
        if not any(is_same_pose(alignment.pose, other.alignment.pose) for other in scored):
            updated = Candidate(alignment.pose @ submap_from_odom, candidate.submap)
            measures = FitMeasures(submap, target, alignment.pose, RELOCALIZATION.sample_count)
            scored.append(ScoredCandidate(updated, alignment, measures))
    return scored
