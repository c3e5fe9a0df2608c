"""A verified pose in a map: FLAT relocalizes globally, and ICP tracks from scan to scan."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import numpy.typing as npt

from pt3_perception.core.arrays import Array
from pt3_perception.core.clock_jumps import JumpRollback
from pt3_perception.core.context import NO_CONTEXT, Context, GnssFix
from pt3_perception.core.pose_results import Fix, LocalizationState
from pt3_perception.core.poses import make_block_rotation, transform_points
from pt3_perception.core.results import Labels
from pt3_perception.core.scan import ScanLike, to_scan
from pt3_perception.core.settings.base import parse_settings
from pt3_perception.core.settings.localization import LocalizerSettings
from pt3_perception.core.state import StateDict, Stateful
from pt3_perception.localization.covariances import move_covariance
from pt3_perception.localization.map_localizer import MapLocalizer, PoseEstimate
from pt3_perception.localization.maps.online_map import OnlineMap
from pt3_perception.localization.maps.tiled_map import TiledMap
from pt3_perception.localization.odometry.lidar_odometry import LidarOdometry, OdometryResult
from pt3_perception.localization.registration.flat_matcher import FlatMatcher
from pt3_perception.localization.registration.scan_submap import ScanSubmap
from pt3_perception.localization.registration.verification import DEGENERATE_REASON
from pt3_perception.localization.relocalization.initial_guess import InitialGuess
from pt3_perception.localization.relocalization.last_pose import LastPoseFile
from pt3_perception.localization.relocalization.map_index import MapIndex
from pt3_perception.terrain.ground import GroundPlaneFilter
from pt3_perception.terrain.leveling import normalize_scan


@dataclass(frozen=True)
class _LocalizerConfig:
    min_static_point_count: int = 200
    """Points of structure that must remain without vehicles and people; otherwise those are kept,
    as in a parking lot."""
    acceleration_std: tuple[float, float] = (0.3, 0.025)
    """Linear (m/s²) and angular (rad/s²) acceleration that the deskewing model misses."""


_CONFIG = _LocalizerConfig()


class Localizer(Stateful):
    """Call it with consecutive scans. With no map it builds one, from the first pose."""

    # _map_localizer follows _online_map, because its candidates are loaded into that map.
    state_attributes = (
        "odometry",
        "_ground_filter",
        "_online_map",
        "_map_localizer",
        "_online_map_from_odom",
        "_online_drift_std",
        "_state",
        "_last_pose",
        "_reset_count",
    )

    def __init__(self, settings: LocalizerSettings, map_path: str | Path | None = None) -> None:
        self.settings, self.matcher = settings, FlatMatcher(settings)
        self.description, self.device = self.matcher.description, self.matcher.device
        self.prior_index: MapIndex | None = None
        if map_path := map_path or settings.map:
            tiled_map = TiledMap.from_files(Path(map_path).expanduser())
            self.prior_index = MapIndex(tiled_map, self.matcher)
        self._last_pose_file: LastPoseFile | None = None
        self.reset()

    @classmethod
    def load(cls, map_path: str | Path | None = None, **settings: object) -> Localizer:
        """Keywords are the `localizer` settings."""
        return cls(parse_settings(LocalizerSettings, settings), map_path)

    def reset(self) -> None:
        """Discard the pose, the odometry and the online map."""
        self.odometry, self._ground_filter = LidarOdometry(self.settings), GroundPlaneFilter()
        self._reset_count, self._rollback = 0, JumpRollback()
        self._reset_map_state()

    def _reset_map_state(self, guess: InitialGuess | None = None) -> None:
        self._online_map, self._map_localizer = OnlineMap(), MapLocalizer(self._get_index, guess)
        self._online_index: tuple[int, MapIndex] | None = None  # cached by `map_version`
        # Set while the online map is being extended, and None while the pose in it is unknown.
        self._online_map_from_odom = np.eye(4) if self.builds_map else None
        self._online_drift_std = 0.0
        self._state: LocalizationState = "tracking" if self.builds_map else "searching"
        self._last_pose: Array | None = None  # map_from_scan, while tracking or dead reckoning

    def load_state_dict(self, state: StateDict) -> None:
        self.reset()
        super().load_state_dict(state)

    def adopt(self, loaded: Localizer) -> None:
        """Take the settings, the weights and the map of `loaded`, and keep the odometry.

        The pose is kept if the map is the same, and is otherwise an initial guess in the new one.
        """
        old_key, new_key = (m and m.key for m in (self.prior_map, loaded.prior_map))
        self.settings = self.odometry.settings = loaded.settings
        self.matcher, self.prior_index = loaded.matcher, loaded.prior_index
        self.description, self.device, self._online_index = loaded.description, loaded.device, None
        if old_key != new_key:
            pose, self._last_pose_file = self._last_pose, None
            self._reset_map_state(None if pose is None else InitialGuess.from_user(pose))

    def relocalize(self, near: npt.ArrayLike | None = None) -> None:
        """Search again, unless `near` agrees with the pose: x, y (m) and optionally yaw, or 4x4.

        The whole map is searched. `near` only chooses among the poses that fit equally well.

        Raises:
            InputError: `near` has another shape, is not finite, or is no rigid transform.
        """
        guess = None if near is None else InitialGuess.from_user(near)
        if guess and self._last_pose is not None and guess.matches_horizontally(self._last_pose):
            if not guess.matches_height(self._last_pose) and not self.builds_map:
                self._map_localizer.propose_height(guess, guess.pose[2, 3] - self._last_pose[2, 3])
        elif not self.builds_map or self._online_map.keyframe_count:
            self._map_localizer, self._state = MapLocalizer(self._get_index, guess), "searching"
            self._online_map_from_odom = self._last_pose = None

    @property
    def prior_map(self) -> TiledMap | None:
        return self.prior_index.tiled_map if self.prior_index else None

    @property
    def builds_map(self) -> bool:
        return self.prior_index is None

    @property
    def map_version(self) -> int:
        """Increases whenever the result of `get_map_points` changes."""
        return self._online_map.keyframe_count

    def get_map_points(self) -> Array:
        """(N, 3) float64 in the map frame: the online map, or a subsample of the prior map."""
        if self.prior_map:
            return transform_points(self.prior_map.origin, self.prior_map.get_preview_points())
        return self._online_map.merge_points().astype(np.float64)

    def _get_index(self) -> MapIndex:
        if self.prior_index:
            return self.prior_index
        if (cached := self._online_index) is None or cached[0] != self.map_version:
            version, tiled_map = self.map_version, TiledMap.from_points(self.get_map_points())
            cached = self._online_index = version, MapIndex(tiled_map, self.matcher)
        return cached[1]

    def __call__(
        self, scan: ScanLike, labels: Labels | None = None, context: Context = NO_CONTEXT
    ) -> Fix:
        """`labels` exclude vehicles and people from matching; `context` gives motion and GNSS."""
        scan = to_scan(scan)
        if not context.has_verified_stamp:
            self._rollback.prepare(self, scan.stamp_ns)
        leveled = normalize_scan(scan, self.settings, context, self._ground_filter)
        return self.localize(self.odometry(leveled, scan.stamp_ns, context), labels, context.gnss)

    def localize(
        self, odometry: OdometryResult, labels: Labels | None, gnss: GnssFix | None = None
    ) -> Fix:
        """The second half of `__call__`, for a scan that `self.odometry` has processed."""
        scan = odometry.timestamped.leveled.scan
        if odometry.reset_count != self._reset_count and not odometry.reset_reason:
            odometry = replace(odometry, reset_reason="the odometry failed while this was inactive")
        self._reset_count = odometry.reset_count
        if odometry.reset_reason and (self.prior_map or self._online_map.keyframe_count):
            self._online_map_from_odom = None
        if self._online_map_from_odom is not None:
            estimate = self._extend_online_map(self._online_map_from_odom, odometry, labels)
        else:
            self._collect_guesses(scan.frame, gnss)
            static_scan = _exclude_movable_points(odometry, labels)
            estimate = self._map_localizer(odometry, static_scan, self.settings)
            if self.builds_map and estimate.map_from_odom is not None:
                self._online_map_from_odom, self._online_drift_std = estimate.map_from_odom, 0.0
                self._map_localizer = MapLocalizer(self._get_index)
        fix = self._make_fix(odometry, estimate)
        self._state, self._last_pose = fix.state, fix.predicted_transform
        if self._last_pose_file and self.settings.restore_last_pose:
            if fix.transform is not None:
                self._last_pose_file.save_pose(fix.transform, scan.stamp_ns)
            elif fix.predicted_transform is None:
                self._last_pose_file.discard_pose()
        return fix

    def _collect_guesses(self, frame: str, gnss: GnssFix | None) -> None:
        if (prior_map := self.prior_map) is None:
            return
        relocalizer = self._map_localizer.relocalizer
        if self.settings.restore_last_pose and self._last_pose_file is None:
            self._last_pose_file = LastPoseFile(prior_map.key, frame)
            if self._last_pose is None:
                relocalizer.set_guess("last pose", self._last_pose_file.read_guess())
        if gnss and prior_map.georeference and self._last_pose is None:
            relocalizer.set_guess("GNSS", InitialGuess.from_gnss(gnss, prior_map.georeference))

    def _make_fix(self, odometry: OdometryResult, estimate: PoseEstimate) -> Fix:
        map_from_odom, covariance, reason, overlap = estimate
        motion = odometry.pose, odometry.covariance
        if map_from_odom is None or covariance is None:
            state: LocalizationState = "searching" if self._state == "searching" else "lost"
            return Fix(state, None, None, *motion, reason)
        # ICP gives the pose of the leveled frame at mid_time, which is extrapolated to the stamp.
        pose, scan = map_from_odom @ odometry.pose, odometry.timestamped
        rotation = map_from_odom[:3, :3] @ odometry.odom_from_deskewed[:3, :3]
        covariance = move_covariance(covariance, rotation @ scan.leveled.leveled_from_scan[:3, 3])
        extrapolation = scan.mid_time * (odometry.interval or 1.0)
        covariance += np.diag(np.repeat(_CONFIG.acceleration_std, 3) * extrapolation) ** 2
        if reason:
            return Fix("dead_reckoning", None, None, *motion, reason, None, pose, covariance)
        return Fix("tracking", pose, covariance, *motion, "", overlap, pose, covariance)

    def _extend_online_map(
        self, map_from_odom: Array, odometry: OdometryResult, labels: Labels | None
    ) -> PoseEstimate:
        """With no prior map the odometry gives the pose, and its keyframes are added to the map."""
        map_from_deskewed = map_from_odom @ odometry.odom_from_deskewed
        is_usable = not (odometry.is_skewed or odometry.prediction_reason)
        if is_usable and self._online_map.is_keyframe(map_from_deskewed):
            points = _exclude_movable_points(odometry, labels).scan.fine_points[:, :3]
            self._online_map.add_keyframe(points, map_from_deskewed)
        rotation, covariance = make_block_rotation(map_from_odom[:3, :3]), odometry.covariance
        if odometry.drift_std:
            self._online_drift_std += odometry.drift_std
            covariance = covariance * (self._online_drift_std / odometry.drift_std) ** 2
        else:
            self._online_drift_std = 0.0
        if self._online_drift_std > self.settings.max_uncertainty:
            return PoseEstimate(reason=odometry.prediction_reason or DEGENERATE_REASON)
        covariance = rotation @ covariance @ rotation.T
        return PoseEstimate(map_from_odom, covariance, odometry.prediction_reason, odometry.overlap)


def _exclude_movable_points(odometry: OdometryResult, labels: Labels | None) -> ScanSubmap:
    """The deskewed scan without `labels.movable`, unless too few points would remain."""
    scan = odometry.deskewed
    if labels is not None:
        timestamped = odometry.timestamped
        static = timestamped.deskew(
            odometry.motion, labels.movable[timestamped.leveled.point_indices]
        )
        scan = (
            static if len(static.verification_points[0]) >= _CONFIG.min_static_point_count else scan
        )
    return ScanSubmap(scan, up=odometry.up)
