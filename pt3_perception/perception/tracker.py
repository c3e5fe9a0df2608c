"""Multi-object tracking: Hungarian association, confirmation, and prediction of occluded tracks."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import linear_sum_assignment

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import invert_transform
from pt3_perception.core.results import Boxes
from pt3_perception.core.scan_clock import ScanClock
from pt3_perception.core.settings.base import parse_settings
from pt3_perception.core.settings.networks import TrackerSettings
from pt3_perception.core.state import StateDict, Stateful
from pt3_perception.perception.track import Track


@dataclass(frozen=True)
class _AssociationConfig:
    gate: float = 13.8
    """Squared Mahalanobis distance: chi-squared with two degrees of freedom, 99.9%."""
    max_speed: float = 75.0
    """m/s: two vehicles that pass on a highway. An object too fast for the gate of a new track is
    linked once three detections lie on a line at a constant speed."""
    max_length_mismatch: float = 1.0
    """The absolute log ratio of a detection's length to a track's."""


@dataclass(frozen=True)
class _ConfirmationConfig:
    """A detection adds evidence: 0 at the neutral score and 1 at `start_score`. 1 confirms."""

    default_neutral_score: float = 0.45
    """Used if the caller gives no class thresholds."""
    threshold_margin: float = 0.2
    """Neutral score above the class threshold: several scans can require more than one does."""
    max_evidence: float = 4.0
    tentative_timeout: float = 0.15
    """Time (s) without a detection after which an unconfirmed track is deleted."""
    prediction_duration: float = 1.0
    """Time (s) for which an unobserved track is published; later its error exceeds a lane."""
    min_prediction_detections: int = 3
    """With fewer recent detections, the velocity is too uncertain to predict with."""


_ASSOCIATION, _CONFIRMATION = _AssociationConfig(), _ConfirmationConfig()
_VERTICAL_SPEED_STD = 0.3  # m/s: the vertical velocity is not estimated, but given as 0


class Tracker(Stateful):
    """Call it with consecutive scans' boxes. It returns those that belong to confirmed tracks."""

    state_attributes = ("_clock", "_last_track_id", "_class_names")

    def __init__(self, settings: TrackerSettings, first_track_id: int = 1) -> None:
        self.settings = settings
        self._tracks: list[Track] = []
        self._class_names: tuple[str, ...] = ()
        self._clock, self._last_track_id = ScanClock(), first_track_id - 1

    @classmethod
    def load(cls, **settings: object) -> Tracker:
        """Keywords are the `tracker` settings."""
        return cls(parse_settings(TrackerSettings, settings))

    def reset(self) -> None:
        """Delete the tracks. Their ids are not reused."""
        self._tracks, self._clock = [], ScanClock()

    def state_dict(self) -> StateDict:
        return super().state_dict() | {"tracks": [track.state_dict() for track in self._tracks]}

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        self._tracks = [Track.from_state_dict(saved) for saved in state["tracks"]]

    def __call__(
        self,
        boxes: Boxes,
        stamp_ns: int,
        pose: Array | None = None,
        thresholds: Array | None = None,
    ) -> Boxes:
        """Add `track` and `velocity`. `pose` is 4x4, from the scan to a fixed frame with z up.

        `thresholds` holds the detector's minimum score per class. A score well above it is evidence
        for a track, and a lower one is evidence against.
        """
        return self.update(boxes, stamp_ns, pose, thresholds)[0]

    def update(
        self,
        boxes: Boxes,
        stamp_ns: int,
        pose: Array | None = None,
        thresholds: Array | None = None,
    ) -> tuple[Boxes, Boxes]:
        """As a call, but also return the predicted boxes of the tracks that this scan misses."""
        pose = np.eye(4) if pose is None else pose
        if boxes.class_names != self._class_names:  # the detector's weights were replaced
            self._class_names, self._tracks = boxes.class_names, []
        self._predict_tracks(stamp_ns)
        boxes = boxes.transformed(pose)
        neutral_score = (
            _CONFIRMATION.default_neutral_score
            if thresholds is None
            else thresholds[boxes.ids] + _CONFIRMATION.threshold_margin
        )
        neutral_score = np.minimum(neutral_score, self.settings.start_score - 1e-3)
        evidence = (boxes.score - neutral_score) / (self.settings.start_score - neutral_score)
        matches = self._associate_boxes(boxes)
        matches |= self._associate_fast_boxes(boxes, matches)
        for i, track in matches.items():
            track.update_position(boxes.center[i].tolist())
        lost_tracks = [track for track in self._tracks if track.is_new]
        for i in np.flatnonzero(evidence > 0).tolist():
            if i not in matches:
                matches[i] = _start_track(boxes, i, lost_tracks)
                self._tracks.append(matches[i])
        for i, track in sorted(matches.items()):
            self._add_detection(track, boxes, i, evidence.item(i))

        indices = sorted(i for i, track in matches.items() if track.track_id and track.evidence > 0)
        observed = _fill_boxes(boxes[np.array(indices, int)], [matches[i] for i in indices])
        predicted = _predict_boxes(boxes, list(filter(_is_occluded, self._tracks)))
        scan_from_fixed = invert_transform(pose)
        return observed.transformed(scan_from_fixed), predicted.transformed(scan_from_fixed)

    def _predict_tracks(self, stamp_ns: int) -> None:
        interval = self._clock.advance(stamp_ns)
        timeouts = _CONFIRMATION.tentative_timeout, self.settings.max_unseen
        self._tracks = [
            track
            for track in self._tracks
            if interval and track.time_since_update <= timeouts[track.track_id > 0]
        ]
        for track in self._tracks:
            track.predict(interval or 0.0)

    def _add_detection(self, track: Track, boxes: Boxes, i: int, evidence: float) -> None:
        size, yaw, score = boxes.size[i].tolist(), boxes.yaw.item(i), boxes.score.item(i)
        track.update_attributes(size, yaw, boxes.ids.item(i), score)
        if boxes.covariance is not None:
            track.box_covariance = boxes.covariance[i]
        track.evidence = min(max(track.evidence, 0) + evidence, _CONFIRMATION.max_evidence)
        if not track.track_id and track.evidence >= 1:
            self._last_track_id += 1
            track.track_id = self._last_track_id

    def _associate_boxes(self, boxes: Boxes) -> dict[int, Track]:
        """The matched track for each box index that has one."""
        centers = np.array([track.position for track in self._tracks])
        variances = np.array([t.position_variance + t.measurement_variance for t in self._tracks])
        pairs = _assign_boxes(boxes, self._tracks, centers, variances)
        return {i: self._tracks[j] for i, j in pairs}

    def _associate_fast_boxes(self, boxes: Boxes, matches: dict[int, Track]) -> dict[int, Track]:
        """Match the remaining boxes to new tracks that move at one of their `fast_velocities`."""
        hypotheses = [
            (track, velocity)
            for track in self._tracks
            if track.fast_velocities and track not in matches.values()
            for velocity in track.fast_velocities
        ]
        rows = np.array([i for i in range(len(boxes)) if i not in matches], int)
        tracks = [track for track, _ in hypotheses]
        centers = np.array([t.position + v * t.time_since_update for t, v in hypotheses])
        # A linear extrapolation from two detections has five times their variance.
        variances = np.array([6 * track.measurement_variance for track in tracks])
        fast_matches: dict[int, Track] = {}
        for i, j in _assign_boxes(boxes[rows], tracks, centers, variances):
            track, velocity = hypotheses[j]
            if track not in fast_matches.values():
                track.assume_velocity(velocity)
                fast_matches[int(rows[i])] = track
        return fast_matches


def _assign_boxes(
    boxes: Boxes, tracks: list[Track], centers: Array, variances: Array
) -> list[tuple[int, int]]:
    """Pairs of box and track index, given the tracks' complex positions and their variances."""
    if not tracks:
        return []
    lengths = np.array([track.size[0] for track in tracks])
    mahalanobis = np.abs(boxes.center[:, :1] + 1j * boxes.center[:, 1:2] - centers) ** 2 / variances
    mismatch = np.abs(np.log(boxes.size[:, :1] / lengths))
    is_in_gate = (mahalanobis < _ASSOCIATION.gate) & (mismatch < _ASSOCIATION.max_length_mismatch)
    # The negative log-likelihood, so that a precise track wins over an uncertain one.
    costs = np.minimum(mahalanobis + 2 * np.log(variances) + 4 * mismatch - 20, -1e-3)
    box_indices, track_indices = linear_sum_assignment(np.where(is_in_gate, costs, 0))
    pairs = zip(box_indices.tolist(), track_indices.tolist(), strict=True)
    return [(i, j) for i, j in pairs if is_in_gate[i, j]]


def _start_track(boxes: Boxes, i: int, lost_tracks: list[Track]) -> Track:
    """A track for box `i`. It may be one of `lost_tracks`, which were detected only once."""
    track = Track(boxes.size[i].tolist(), boxes.center[i].tolist(), len(boxes.class_names))
    velocities = (
        (track.position - lost.position) / lost.time_since_update
        for lost in lost_tracks
        if lost.class_id == boxes.ids[i]
    )
    track.fast_velocities = [v for v in velocities if abs(v) < _ASSOCIATION.max_speed]
    return track


def _is_occluded(track: Track) -> bool:
    return (
        0 < track.time_since_update <= _CONFIRMATION.prediction_duration + 1e-6
        and len(track.history) >= _CONFIRMATION.min_prediction_detections
        and track.track_id > 0
        and track.evidence > 0
    )


def _fill_boxes(boxes: Boxes, tracks: list[Track]) -> Boxes:
    """`boxes`, one for each of `tracks`, with the tracks' filtered values."""
    velocities = np.array([track.velocity * track.is_moving for track in tracks], complex)
    variances = [(t.velocity_variance, t.velocity_variance, _VERTICAL_SPEED_STD**2) for t in tracks]
    return replace(
        boxes,
        size=np.array([track.size for track in tracks]).reshape(-1, 3),
        yaw=np.array([track.yaw for track in tracks]),
        ids=np.array([track.class_id for track in tracks], int),
        track=np.array([track.track_id for track in tracks], int),
        velocity=np.column_stack([velocities.real, velocities.imag, np.zeros(len(tracks))]),
        yaw_rate=np.array([track.yaw_rate for track in tracks]),
        velocity_covariance=np.reshape(variances, (-1, 3, 1)) * np.eye(3),
    )


def _predict_boxes(template: Boxes, tracks: list[Track]) -> Boxes:
    """The predicted boxes of `tracks`, with the classes and the up axis of `template`."""
    covariance = np.array([track.box_covariance for track in tracks]).reshape(-1, 6, 6)
    covariance[:, [0, 1], [0, 1]] += np.array([t.position_variance for t in tracks])[:, None]
    centers = np.array([track.predicted_center for track in tracks]).reshape(-1, 3)
    scores = np.array([track.score for track in tracks])
    return _fill_boxes(
        replace(template, center=centers, score=scores, covariance=covariance), tracks
    )
