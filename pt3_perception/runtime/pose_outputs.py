"""The localizer's messages: state, pose, odometry, path, map and map preview."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.core.pose_results import Fix, LocalizationState
from pt3_perception.core.poses import (
    invert_transform,
    make_block_rotation,
    make_yaw_transform,
    to_rotation_vector,
)
from pt3_perception.core.scan import Scan
from pt3_perception.core.scan_clock import ScanClock
from pt3_perception.core.settings.inputs import FrameSettings
from pt3_perception.core.state import Stateful
from pt3_perception.io.clouds.cloud import Cloud, make_header
from pt3_perception.io.ros import messages, topics
from pt3_perception.io.ros.frames import SensorFrames
from pt3_perception.io.ros.messages import MessageDict
from pt3_perception.localization.localizer import Localizer
from pt3_perception.localization.maps.tiles import MAX_PREVIEW_POINTS

Publish = Callable[[topics.Topic, Callable[[], MessageDict]], None]
"""Takes a topic and a function that builds its message, which may be called later or never."""

_UNKNOWN_TWIST_VARIANCE = 1e4


@dataclass(frozen=True)
class DisplayRule:
    """Limits the size and rate of the messages that are only for visualization."""

    path_spacing: float = 2.0
    """Minimum meters between the path's poses."""
    max_path_pose_count: int = 500
    """With `path_spacing`, the path covers the last kilometer."""
    map_growth_factor: float = 1.25
    """A growing map is a large message, so it is republished only after growing by this factor."""
    preview_depth: float = 8.0
    """Meters from the odom origin down to the preview's center, so that it hides no scan."""


_DISPLAY = DisplayRule()


class PoseOutputs(Stateful):
    """Publishes each `Fix`, and keeps the history that the twist, path and map messages need."""

    state_attributes = (
        "_map_from_odom",
        "_preview_offset",
        "_is_preview_visible",
        "_base_from_sensor",
        "_path",
        "_last_path_position",
        "_base_frame",
        "_odom_frame",
        "_last_odom_from_sensor",
        "_clock",
        "_published_map_version",
        "state",
    )

    def __init__(self, localizer: Localizer, frames: FrameSettings, publish: Publish) -> None:
        self._localizer, self._frames, self._publish = localizer, frames, publish
        self._map_from_odom: Array | None = None
        self._preview_offset = np.zeros(3)
        self._is_preview_visible, self._base_from_sensor = False, np.eye(4)
        self._path: deque[MessageDict] = deque(maxlen=_DISPLAY.max_path_pose_count)
        self._last_path_position, self._last_odom_from_sensor = np.full(3, np.inf), np.eye(4)
        self._base_frame, self._odom_frame = "", frames.add_prefix(frames.odom_frame)
        self._clock, self._published_map_version = ScanClock(), -1
        self.state: LocalizationState | None = None

    def _set_state(self, state: LocalizationState) -> None:
        if state != self.state:
            self.state = state
            self._publish(topics.STATE, lambda: {"data": state})

    def invalidate_pose(self) -> None:
        self._set_state("searching" if self.state in (None, "searching") else "lost")

    def reset_map(self) -> None:
        """Forget the pose and the path in the previous map, and publish the localizer's new one."""
        self._map_from_odom, self._published_map_version = None, -1
        self._is_preview_visible = False
        self._clear_path()
        self.publish_map()

    def _clear_path(self) -> None:
        self._path.clear()
        self._last_path_position = np.full(3, np.inf)

    def publish_map(self, min_growth_factor: float = 1.0) -> None:
        """Publish a subsampled map, if its version grew by more than `min_growth_factor`."""
        if self._localizer.map_version > min_growth_factor * self._published_map_version:
            self._published_map_version = self._localizer.map_version
            if len(points := self._localizer.get_map_points()):
                self._publish_points(topics.MAP, points, self._frames.map_frame)

    def _publish_points(self, topic: topics.Topic, points: Array, frame: str) -> None:
        """The stamp is 0, "latest": RViz drops a latched cloud that is older than its TF buffer."""
        subsample = points[:: len(points) // MAX_PREVIEW_POINTS + 1].astype(np.float32)
        self._publish(topic, Cloud.from_scan(Scan(subsample, None, 0, frame)).to_message)

    def _update_preview(self, *, is_visible: bool) -> None:
        """With no pose there is no TF to the map, so a copy is shown below the odom origin."""
        if is_visible != self._is_preview_visible and not self._localizer.builds_map:
            self._is_preview_visible, preview_points = is_visible, np.empty((0, 3))
            if is_visible:
                points = self._localizer.get_map_points()
                center = np.median(points, axis=0)
                self._preview_offset = np.add(center, (0, 0, _DISPLAY.preview_depth))
                preview_points = points - self._preview_offset
            self._publish_points(topics.MAP_PREVIEW, preview_points, self._odom_frame)

    def convert_initial_pose(self, frame: str, pose: Array) -> Array:
        """The sensor's 4x4 pose in the map, from the base's 4x4 `pose` in `frame`."""
        if frame == self._odom_frame and self._is_preview_visible:
            pose = make_yaw_transform(0, self._preview_offset) @ pose
        elif frame == self._odom_frame and self._map_from_odom is not None:
            pose = self._map_from_odom @ pose
        elif frame not in ("", self._frames.map_frame):
            raise InputError(f"frame_id must be {self._frames.map_frame}, got {frame}")
        return np.asarray(pose @ self._base_from_sensor)

    def publish_fix(self, fix: Fix, sensor_frames: SensorFrames, stamp_ns: int) -> None:
        """Publish the state and odometry; and the pose, path and map while tracking."""
        if fix.state == "tracking" and self.state not in ("tracking", "dead_reckoning"):
            # RViz had no TF for the map that it last got.
            self._published_map_version = -1
        self._set_state(fix.state)
        if sensor_frames.base_frame != self._base_frame:  # as when the mounting's TF comes late
            self._clear_path()
        self._base_frame, self._odom_frame = sensor_frames.base_frame, sensor_frames.odom_frame
        self._update_preview(is_visible=fix.predicted_transform is None)
        self._base_from_sensor = invert_transform(sensor_frames.sensor_from_base)
        self._publish_odometry(fix, sensor_frames, stamp_ns)
        if fix.predicted_transform is None:
            return
        if (odom_from_sensor := sensor_frames.external_odom_from_sensor) is None:
            odom_from_sensor = fix.odometry
        self._map_from_odom = fix.predicted_transform @ invert_transform(odom_from_sensor)
        self.publish_map(_DISPLAY.map_growth_factor)
        if fix.transform is None or fix.covariance is None or not sensor_frames.has_base:
            return
        map_from_base = fix.transform @ sensor_frames.sensor_from_base
        header = make_header(stamp_ns, sensor_frames.map_frame)
        pose_message = _make_pose_with_covariance(map_from_base, fix.covariance)
        self._publish(topics.POSE, lambda: {"header": header, "pose": pose_message})
        position = map_from_base[:3, 3]
        if np.linalg.norm(position - self._last_path_position) > _DISPLAY.path_spacing:
            self._last_path_position = position
            self._path.append({"header": header, "pose": pose_message["pose"]})
            self._publish(topics.PATH, partial(dict, header=header, poses=list(self._path)))

    def _publish_odometry(self, fix: Fix, sensor_frames: SensorFrames, stamp_ns: int) -> None:
        """The twist is the finite difference of consecutive poses, in the base's frame."""
        odom_from_base = fix.odometry @ sensor_frames.sensor_from_base
        last_odom_from_base = self._last_odom_from_sensor @ sensor_frames.sensor_from_base
        motion = invert_transform(last_odom_from_base) @ odom_from_base
        self._last_odom_from_sensor = fix.odometry
        twist: MessageDict = {"covariance": (_UNKNOWN_TWIST_VARIANCE * np.eye(6)).ravel().tolist()}
        if (interval := self._clock.advance(stamp_ns)) is not None:
            rotation = make_block_rotation(odom_from_base[:3, :3])
            covariance = 2 * rotation.T @ fix.odometry_covariance @ rotation / interval**2
            twist = {
                "twist": {
                    "linear": messages.make_vector(motion[:3, 3] / interval),
                    "angular": messages.make_vector(to_rotation_vector(motion) / interval),
                },
                "covariance": covariance.ravel().tolist(),
            }
        message = {
            "header": make_header(stamp_ns, sensor_frames.odometry_frame),
            "child_frame_id": sensor_frames.base_frame,
            "pose": _make_pose_with_covariance(odom_from_base, fix.odometry_covariance),
            "twist": twist,
        }
        self._publish(topics.ODOMETRY, lambda: message)


def _make_pose_with_covariance(pose: Array, covariance: Array) -> MessageDict:
    return {"pose": messages.make_pose(pose), "covariance": covariance.ravel().tolist()}
