"""The detector's messages, in the scan's frame or in `output_frame`."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.core.poses import invert_transform
from pt3_perception.core.results import Boxes
from pt3_perception.core.settings.inputs import FrameSettings
from pt3_perception.io.clouds.cloud import make_header
from pt3_perception.io.ros import messages, topics
from pt3_perception.io.ros.autoware_messages import make_predicted_objects, make_tracked_objects
from pt3_perception.io.ros.messages import WARN, DiagnosticStatus
from pt3_perception.io.ros.tf_buffer import TransformBuffer
from pt3_perception.runtime.inputs.scan_builder import OUTPUT_TF_TOLERANCE
from pt3_perception.runtime.output_frame import get_output_from_scan, needs_fix
from pt3_perception.runtime.pose_outputs import Publish
from pt3_perception.runtime.scan_outcome import RUNNING, ScanOutcome

_MAX_FIX_WAIT = 10.0
"""Seconds that boxes in the map frame wait for the localizer, which runs on another thread."""
_MAX_TF_LAG_NS = 500_000_000
"""How far the LiDAR odometry carries `output_frame` past the last scan that TF covers."""


class LiveGraph(NamedTuple):
    """What only a node has."""

    tf: TransformBuffer
    """Unlike a recording's, it may lag the scan."""
    has_subscribers: Callable[[topics.Topic], bool]


class BoxOutputs:
    """`graph` is None for a recording."""

    def __init__(self, frames: FrameSettings, publish: Publish, graph: LiveGraph | None) -> None:
        self._frames, self._publish, self._graph = frames, publish, graph
        self._odometry_poses: deque[tuple[int, Array]] = deque(maxlen=16)  # the latest is first

    def publish_boxes(self, outcome: ScanOutcome) -> DiagnosticStatus:
        """Raises InputError, and publishes nothing, if `output_frame` is unknown at this scan."""
        job, cloud, sensor_frames = outcome.job, outcome.cloud, outcome.sensor_frames
        assert job and job.odometry and cloud and sensor_frames  # noqa: PT018
        if job.odometry.reset_reason:
            self._odometry_poses.clear()
        if self._graph:
            self._odometry_poses.appendleft((cloud.stamp_ns, job.odometry.pose))
        groups = _list_box_groups(job.boxes, job.unknown_boxes, job.predicted_boxes)
        frame, output_groups = cloud.frame, groups
        if self._frames.output_frame:
            frame, pose = outcome.output = self._locate_frame(outcome, self._frames.output_frame)
            output_groups = [boxes.transformed(pose) for boxes in groups]
        header, boxes = make_header(cloud.stamp_ns, frame), output_groups[0]
        self._publish(topics.DETECTIONS, lambda: messages.make_detections(header, boxes))
        self._publish(topics.TRACKS, lambda: messages.make_tracks(header, output_groups))
        self._publish(topics.VELOCITIES, lambda: messages.make_velocities(header, boxes))
        outcome.has_published_boxes = True
        self._publish_markers(outcome, _list_box_groups(job.boxes, job.unknown_boxes))
        if self._graph and any(map(self._graph.has_subscribers, topics.AUTOWARE_TOPICS)):
            with suppress(InputError):  # the localizer's status says why there is no pose
                self._publish_autoware_objects(outcome, groups)
        warning = "there is no odometry, so velocities are relative to the sensor"
        return RUNNING if job.over_ground else DiagnosticStatus(WARN, warning)

    def _publish_markers(self, outcome: ScanOutcome, groups: list[Boxes]) -> None:
        """Markers may arrive before their scan's TF, which the odom frame does not need."""
        frames = outcome.sensor_frames
        assert frames is not None
        frame, pose = outcome.output or (frames.sensor_frame, np.eye(4))
        if outcome.odom_from_scan is not None:
            frame, pose = frames.odom_frame, outcome.odom_from_scan
        header = make_header(frames.stamp_ns, frame)
        self._publish(
            topics.MARKERS,
            lambda: messages.make_markers(header, *(boxes.transformed(pose) for boxes in groups)),
        )

    def _publish_autoware_objects(self, outcome: ScanOutcome, groups: list[Boxes]) -> None:
        assert outcome.cloud is not None
        frame, pose = self._locate_frame(outcome, self._frames.map_frame)
        header = make_header(outcome.cloud.stamp_ns, frame)
        groups = [boxes.transformed(pose) for boxes in groups]
        self._publish(topics.TRACKED_OBJECTS, lambda: make_tracked_objects(header, groups))
        self._publish(topics.PREDICTED_OBJECTS, lambda: make_predicted_objects(header, groups))

    def _locate_frame(self, outcome: ScanOutcome, name: str) -> tuple[str, Array]:
        """The TF frame for the setting's `name`, and the 4x4 from the scan into it."""
        job, frames = outcome.job, outcome.sensor_frames
        assert job and frames  # noqa: PT018
        frame, has_localizer = frames.resolve_frame(name), "localizer" in job.leveled_scans
        # Without the localizer, this process's odometry is not the one that TF calls odom.
        if self._graph and (
            not has_localizer or self._graph.tf.is_connected(frame, frames.sensor_frame)
        ):
            return frame, self._follow_tf(self._graph.tf, frame, frames.sensor_frame)
        settings = self._frames.model_copy(update={"output_frame": name})
        if has_localizer and needs_fix(job.context, settings):
            outcome.localized.wait(_MAX_FIX_WAIT)
        return frame, get_output_from_scan(job, settings)

    def _follow_tf(self, tf: TransformBuffer, frame: str, scan_frame: str) -> Array:
        """TF at the latest scan that it covers, advanced to this scan by the LiDAR odometry."""
        latest_ns, odom_from_scan = self._odometry_poses[0]
        for stamp_ns, odom_from_earlier in self._odometry_poses:
            pose = tf.lookup(frame, scan_frame, stamp_ns, OUTPUT_TF_TOLERANCE)
            if pose is not None and 0 <= latest_ns - stamp_ns <= _MAX_TF_LAG_NS:
                return np.asarray(pose @ invert_transform(odom_from_earlier) @ odom_from_scan)
        raise InputError(
            f"no boxes in output_frame {frame}: TF has no recent transform from {scan_frame}"
        )


def _list_box_groups(*groups: Boxes | None) -> list[Boxes]:
    return [boxes for boxes in groups if boxes is not None]
