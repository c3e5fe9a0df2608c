"""The state machine between tracking, dead reckoning and relocalization in one map."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from typing import NamedTuple

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import compute_pose_distance, make_yaw_transform
from pt3_perception.core.settings.localization import LocalizerSettings
from pt3_perception.core.state import StateDict, Stateful
from pt3_perception.localization.odometry.lidar_odometry import OdometryResult
from pt3_perception.localization.pose_tracker import PoseTracker
from pt3_perception.localization.registration.fit_measures import FitMeasures
from pt3_perception.localization.registration.icp import align_scan
from pt3_perception.localization.registration.scan_submap import ScanSubmap
from pt3_perception.localization.registration.verification import TRACKING, verify_pose
from pt3_perception.localization.relocalization.global_search import Candidate
from pt3_perception.localization.relocalization.initial_guess import InitialGuess
from pt3_perception.localization.relocalization.map_index import MapIndex
from pt3_perception.localization.relocalization.relocalizer import Relocalizer


class PoseEstimate(NamedTuple):
    """A pose without a `reason` is verified, and one with a `reason` is dead-reckoned."""

    map_from_odom: Array | None = None
    covariance: Array | None = None
    """6x6, of the deskewed scan."""
    reason: str = ""
    overlap: float | None = None


class MapLocalizer(Stateful):
    """A pose that is too uncertain to report is still predicted, until a scan contradicts it.

    It keeps a robot that has left the map from being found in a similar place inside it.
    """

    state_attributes = ("relocalizer", "_is_lost")

    def __init__(
        self, get_index: Callable[[], MapIndex], guess: InitialGuess | None = None
    ) -> None:
        self._get_index, self.relocalizer = get_index, Relocalizer(get_index, guess)
        self._tracker: PoseTracker | None = None
        self._is_lost = True
        self._height_proposal: tuple[InitialGuess, float] | None = None

    def state_dict(self) -> StateDict:
        return super().state_dict() | {"tracker": self._tracker and self._tracker.state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        if state["tracker"]:
            tiled_map = self._get_index().tiled_map
            self._tracker = PoseTracker.from_state_dict(state["tracker"], tiled_map)

    def propose_height(self, guess: InitialGuess, offset: float) -> None:
        """Search from `guess` if the next scan also fits `offset` meters above the tracked pose."""
        self._height_proposal = guess, offset

    def __call__(
        self, odometry: OdometryResult, scan: ScanSubmap, settings: LocalizerSettings
    ) -> PoseEstimate:
        """`scan` is the deskewed scan of `odometry`, perhaps without its movable objects."""
        if reason := odometry.reset_reason:
            self._tracker, self._is_lost = None, True
            self.relocalizer.discard_motion()
        if odometry.is_skewed:  # by up to meters
            return PoseEstimate(reason=reason or "a second scan is needed to deskew the first")
        if self._tracker:
            self._tracker.predict_pose(odometry)
            if self._is_lost:
                self._tracker.add_unconfirmed_drift(odometry, scan)
            else:
                estimate = self._track_pose(self._tracker, odometry, scan, settings)
                if estimate.map_from_odom is not None:
                    return estimate
                self._is_lost, reason = True, estimate.reason
        estimate = self._relocalize(odometry, scan, settings)
        return PoseEstimate(reason=reason) if reason and estimate.reason else estimate

    def _track_pose(
        self,
        tracker: PoseTracker,
        odometry: OdometryResult,
        scan: ScanSubmap,
        settings: LocalizerSettings,
    ) -> PoseEstimate:
        proposal, self._height_proposal = self._height_proposal, None
        if proposal and _fits_at_height(tracker, scan, proposal[1], settings):
            self._tracker, self.relocalizer = None, Relocalizer(self._get_index, proposal[0])
            return PoseEstimate(reason="the initial pose is on another floor")
        tracked = Candidate(tracker.map_from_odom, tracker.submap)
        if self.relocalizer.has_better_rival(odometry, scan, tracked):
            self._tracker = None
            return PoseEstimate(reason="the initial guess was wrong: a similar place fits better")
        overlap, reason, is_contradicted, needs_search = tracker.confirm_pose(
            odometry, scan, settings
        )
        if is_contradicted:
            self._tracker = None
        elif reason:
            tracker.add_unconfirmed_drift(odometry, scan)
        if is_contradicted or needs_search or tracker.position_std > settings.max_uncertainty:
            return PoseEstimate(reason=reason)
        map_from_odom = tracker.submap.tiled_map.origin @ tracker.map_from_odom
        return PoseEstimate(map_from_odom, tracker.covariance, reason, overlap)

    def _relocalize(
        self, odometry: OdometryResult, scan: ScanSubmap, settings: LocalizerSettings
    ) -> PoseEstimate:
        if previous := self._tracker:
            pose = previous.submap.tiled_map.origin @ previous.map_from_odom @ odometry.pose
            self.relocalizer.set_guess(
                "odometry", InitialGuess.from_odometry(pose, previous.max_error)
            )
        best, reason = self.relocalizer(odometry, scan, settings)
        if best is None:
            return PoseEstimate(reason=reason)
        (map_from_odom, submap), alignment, _ = best
        if (
            previous
            and compute_pose_distance(previous.pose, alignment.pose)[0] > previous.max_error
        ):
            return PoseEstimate(reason="the only place that fits is too far for the odometry")
        tracker = PoseTracker(map_from_odom, submap, alignment.pose, alignment.covariance)
        overlap, reason, *_ = tracker.confirm_pose(odometry, scan, settings)
        if reason:
            return PoseEstimate(reason=reason)
        self._tracker, self._is_lost = tracker, False
        self.relocalizer.finish_search(odometry)
        map_from_odom = submap.tiled_map.origin @ tracker.map_from_odom
        return PoseEstimate(map_from_odom, tracker.covariance, "", overlap)


def _fits_at_height(
    tracker: PoseTracker, scan: ScanSubmap, offset: float, settings: LocalizerSettings
) -> bool:
    """RViz sends z = 0 wherever the ground is, which must not discard a good pose."""
    guess = make_yaw_transform(0, (0, 0, offset)) @ tracker.pose
    target = copy(tracker.submap).move_to(guess)
    alignment = align_scan(scan.scan, target, guess, guess_std=(1.0, 0.0))
    measures = FitMeasures(scan, target, alignment.pose, TRACKING.sample_count)
    has_moved = abs(alignment.pose[2, 3] - tracker.pose[2, 3]) > abs(offset) / 2
    return has_moved and not verify_pose(alignment, measures, TRACKING, settings.min_overlap)
