"""Metrics that need no ground truth: label flicker, track breaks and skipped scans."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import transform_points
from pt3_perception.core.results import UNLABELED
from pt3_perception.core.state import Stateful
from pt3_perception.io.results.scan_record import ScanRecord


@dataclass(frozen=True)
class _FlickerRule:
    voxel_size: float = 0.2
    """Meters. Consecutive scans never repeat a point, so labels are compared per voxel."""
    max_point_count: int = 16_000
    """Points sampled per scan, which bounds the time."""
    min_shared_voxel_count: int = 50
    """With fewer voxels in both scans, the fraction is too noisy to report."""


@dataclass(frozen=True)
class _TrackBreakRule:
    max_age: float = 2.0
    """Seconds for which a lost track is extrapolated at constant velocity."""
    max_distance: float = 2.0
    """Meters from that prediction within which a new track is taken to be the same object."""


_FLICKER, _TRACK_BREAK = _FlickerRule(), _TrackBreakRule()


class FlickerMeter(Stateful):
    """Compares each scan's labels with the previous scan's, in the odometry frame."""

    state_attributes = ("_previous_voxels",)

    def __init__(self) -> None:
        self._previous_voxels: tuple[Array, Array] | None = None  # sorted keys, class ids

    def __call__(self, record: ScanRecord) -> float | None:
        """The fraction of the voxels in both scans whose class changed; None if unknown."""
        previous, self._previous_voxels = self._previous_voxels, None
        if record.labels is None or record.xyz is None or record.odometry is None:
            return None
        stride = len(record.xyz) // _FLICKER.max_point_count + 1
        ids = record.labels.ids[::stride]
        xyz, ids = record.xyz[::stride][ids != UNLABELED], ids[ids != UNLABELED]
        odom_xyz = np.nan_to_num(transform_points(record.odometry, xyz))
        voxel_indices = np.floor(odom_xyz / _FLICKER.voxel_size).astype(np.int64)
        keys, first_indices = np.unique(voxel_indices @ (1 << 42, 1 << 21, 1), return_index=True)
        self._previous_voxels = keys, ids[first_indices]
        if previous is None or not len(previous[0]):
            return None
        previous_keys, previous_ids = previous
        indices = np.searchsorted(previous_keys, keys).clip(max=len(previous_keys) - 1)
        is_shared = previous_keys[indices] == keys
        changed = previous_ids[indices[is_shared]] != ids[first_indices[is_shared]]
        return float(changed.mean()) if len(changed) >= _FLICKER.min_shared_voxel_count else None


class TrackBreakCounter(Stateful):
    """Counts breaks (a new track where a lost one is predicted) and gaps (a track resumes)."""

    state_attributes = ("_recent_tracks", "_previous_time")

    def __init__(self) -> None:
        # track id -> (time, class name, center, velocity), in the odometry frame
        self._recent_tracks: dict[Hashable, tuple[float, str, Array, Array]] = {}
        self._previous_time = -math.inf

    def __call__(self, record: ScanRecord) -> tuple[int, int]:
        """This scan's break count and gap count."""
        now = (record.stamp_ns or 0) / 1e9
        odom_from_scan = np.eye(4) if record.odometry is None else record.odometry
        boxes = {box.track: box for box in record.boxes or [] if box.track is not None}
        tracks = {
            track_id: track
            for track_id, track in self._recent_tracks.items()
            if 0 <= now - track[0] <= _TRACK_BREAK.max_age
        }
        lost_ids = [track_id for track_id in tracks if track_id not in boxes]
        break_count = gap_count = 0
        for track_id, box in boxes.items():
            center = transform_points(odom_from_scan, np.array(box.center))
            if track_id in tracks:
                gap_count += tracks[track_id][0] != self._previous_time
            else:
                for lost_id in lost_ids:
                    time, class_name, position, velocity = tracks[lost_id]
                    if class_name == box.name and (
                        math.dist(position + velocity * (now - time), center)
                        < _TRACK_BREAK.max_distance
                    ):
                        break_count += 1
                        lost_ids.remove(lost_id)
                        del tracks[lost_id]
                        break
            velocity = odom_from_scan[:3, :3] @ (box.velocity or (0, 0, 0))
            tracks[track_id] = now, box.name, center, velocity
        self._recent_tracks, self._previous_time = tracks, now
        return break_count, gap_count


def count_skipped_scans(stamps: Array, durations: Array) -> int:
    """How many scans a live pipeline that always takes the newest scan would skip.

    `stamps` and the processing `durations` are (N,), in seconds.
    """
    backlog, skipped_count = 0.0, 0
    for interval, duration in zip(np.diff(stamps).tolist(), durations.tolist(), strict=False):
        is_skipped = backlog > interval > 0
        skipped_count += is_skipped
        backlog = max(backlog + duration * (not is_skipped) - interval, 0) if interval > 0 else 0
    return skipped_count
