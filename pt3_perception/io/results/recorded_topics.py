"""Labels, boxes and poses from any system's topics in a bag, transformed to the scans' frame."""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.core.poses import transform_points
from pt3_perception.core.results import UNLABELED
from pt3_perception.io.bags.reader import Bag, decode_record
from pt3_perception.io.clouds.cloud import Cloud, get_stamp_ns
from pt3_perception.io.datasets.index import Box, extract_label_ids
from pt3_perception.io.datasets.label_sets import LabelSet, get_scored_labels
from pt3_perception.io.results.scan_record import PointLabels, RecordSource, ScanRecord
from pt3_perception.io.ros import topics
from pt3_perception.io.ros.motion_buffer import MotionBuffer
from pt3_perception.io.ros.tf_buffer import parse_pose
from pt3_perception.io.trajectories import Trajectory

POSE_TYPES = (
    topics.POSE.message_type,
    topics.ODOMETRY.message_type,
    "geometry_msgs/msg/PoseStamped",
)
_RESULT_TYPES = (topics.POINTS.message_type, topics.DETECTIONS.message_type, *POSE_TYPES)
_TF_TOLERANCE = 0.15  # seconds by which the nearest transform may differ from a message's stamp


def find_output_topics(bag: Bag) -> list[str]:
    """Return the nodes' labeled cloud, detection and pose topics, in any namespace."""
    outputs = topics.POINTS, topics.DETECTIONS, topics.POSE
    return [
        name
        for topic in outputs
        for name in bag.find_topics_of_type(topic)
        if name.endswith(topic.name)
    ]


def require_result_topic(bag: Bag, topic: str) -> None:
    """Raise InputError unless `topic` has messages of a type that can be evaluated."""
    if bag.message_types.get(topic) not in _RESULT_TYPES or not bag.message_counts[topic]:
        result_topics = [
            name
            for name, message_type in bag.message_types.items()
            if message_type in _RESULT_TYPES and bag.message_counts[name]
        ]
        raise InputError(
            f"{bag.path} has no labeled clouds, Detection3DArray, poses or odometry on {topic}: "
            f"use one of {', '.join(result_topics) or 'nothing'}"
        )


def read_topic_source(
    bag: Bag, topic: str, frame: str, label_set: str | None, *, is_truth: bool
) -> RecordSource:
    """Read `topic` in `frame`. A LabelInfo in the same namespace overrides `label_set`."""
    require_result_topic(bag, topic)
    name = f"{bag.path}:{topic}"
    if bag.message_types[topic] in POSE_TYPES:
        return RecordSource(name, trajectory=_read_trajectory(bag, topic, frame))
    records = (
        _read_boxes(bag, topic, frame)
        if bag.message_types[topic] == topics.DETECTIONS.message_type
        else read_labeled_clouds(bag, topic, frame, label_set, is_truth=is_truth)
    )
    stamps = [get_stamp_ns(decode_record(record)) for record in bag.read_records([topic])]
    return RecordSource(name, stamps, (partial(copy, record) for record in records))


def _read_messages(bag: Bag, topic: str, frame: str) -> Iterator[tuple[int, Any, MotionBuffer]]:
    """Yield each message's receive time, the message, and a buffer with the TF received so far.

    `/tf` is read only if static transforms do not connect the message's frame to `frame`.
    """
    buffer, tf_topics = MotionBuffer(), bag.find_topics_of_type(topics.TF)
    if topics.TF_STATIC.name in tf_topics:  # first, since it may be recorded late
        for record in bag.read_records([topics.TF_STATIC.name]):
            buffer.add_message(topics.TF_STATIC, decode_record(record))
    first = decode_record(next(bag.read_records([topic])))
    source_frame = (
        _get_child_frame(first)
        if bag.message_types[topic] in POSE_TYPES
        else first.header.frame_id.lstrip("/")
    )
    is_connected = not frame or buffer.tf.lookup(frame, source_frame, 0, 0) is not None
    needs_dynamic_tf = topics.TF.name in tf_topics and not is_connected
    for record in bag.read_records([topic, topics.TF.name] if needs_dynamic_tf else [topic]):
        if record.channel.topic == topic:
            yield record.time_ns, decode_record(record), buffer
        else:
            buffer.add_message(topics.TF, decode_record(record))


def _get_child_frame(pose: Any) -> str:
    return str(getattr(pose, "child_frame_id", "").lstrip("/") or "base_link")


def _lookup_transform(frame: str, message: Any, buffer: MotionBuffer, topic: str) -> Array:
    """Return the 4x4 transform from the message's frame to `frame`, at the message's stamp."""
    source_frame = message.header.frame_id.lstrip("/")
    if (
        pose := buffer.tf.lookup(frame, source_frame or frame, get_stamp_ns(message), _TF_TOLERANCE)
    ) is None:
        raise InputError(f"{topic} is in {source_frame}, which has no TF to {frame} in the bag")
    return pose


def _resolve_label_set(bag: Bag, topic: str, label_set: str | None) -> str | LabelSet:
    info_topics = [
        name
        for name in bag.find_topics_of_type(topics.CLASSES)
        if _get_namespace(name) == _get_namespace(topic)
    ]
    if info_topics:
        classes = decode_record(next(bag.read_records(info_topics[:1]))).class_map
        if len(classes) >= UNLABELED:
            raise InputError(f"{info_topics[0]} names {len(classes)} classes; the limit is 254")
        return {entry.class_name: (entry.class_id,) for entry in classes}
    if label_set is None:
        raise InputError(
            f"no vision_msgs/LabelInfo in the namespace of {topic} defines its label ids: "
            "give --label-set, such as pt3 or semantickitti"
        )
    get_scored_labels(label_set)  # validates the name
    return label_set


def _get_namespace(topic: str) -> str:
    return topic.rpartition("/")[0]


def read_labeled_clouds(
    bag: Bag, topic: str, frame: str, label_set: str | None, *, is_truth: bool
) -> Iterator[ScanRecord]:
    """Read `topic` in `frame`, or if that is empty in its own. The truth gets ground masks."""
    return _read_labels(
        bag, topic, frame, _resolve_label_set(bag, topic, label_set), is_truth=is_truth
    )


def _read_labels(
    bag: Bag, topic: str, frame: str, label_set: str | LabelSet, *, is_truth: bool
) -> Iterator[ScanRecord]:
    for time_ns, message, buffer in _read_messages(bag, topic, frame):
        cloud = Cloud.from_message(message)
        points, xyz = cloud.points.ravel(), cloud.scan.xyz
        if frame and cloud.frame != frame:
            transformed = transform_points(_lookup_transform(frame, message, buffer, topic), xyz)
            xyz = np.where(cloud.scan.valid[:, None], transformed, np.nan)
        confidence = points["confidence"] if "confidence" in (points.dtype.names or ()) else None
        ids = extract_label_ids(points, topic)
        labels = (
            PointLabels.from_true_ids(ids, label_set)
            if is_truth
            else PointLabels.from_ids(ids, get_scored_labels(label_set), confidence)
        )
        if "moving" in (points.dtype.names or ()):
            labels = labels._replace(moving=points["moving"] != 0)
        yield ScanRecord(
            cloud.stamp_ns, frame, xyz, labels, recorded_ns=time_ns, intensity=cloud.scan.intensity
        )


def _read_boxes(bag: Bag, topic: str, frame: str) -> Iterator[ScanRecord]:
    for time_ns, message, buffer in _read_messages(bag, topic, frame):
        frame_from_message = (
            _lookup_transform(frame, message, buffer, topic) if message.detections else np.eye(4)
        )
        boxes = parse_detections(message, frame_from_message, topic)
        yield ScanRecord(get_stamp_ns(message), frame, boxes=boxes, recorded_ns=time_ns)


def parse_detections(message: Any, frame_from_message: Array, topic: str) -> list[Box]:
    """The boxes of a Detection3DArray of `topic`, moved by the 4x4 `frame_from_message`."""
    return [
        _convert_detection(detection, frame_from_message, topic)
        for detection in message.detections
        if detection.results
    ]


def _convert_detection(detection: Any, frame_from_message: Array, topic: str) -> Box:
    best = max((result.hypothesis for result in detection.results), key=lambda h: h.score)
    pose = parse_pose(detection.bbox.center.position, detection.bbox.center.orientation)
    size = [getattr(detection.bbox.size, axis) for axis in "xyz"]
    if pose is None or not min(size) > 0:
        raise InputError(f"a box on {topic} has no valid pose or size")
    pose = frame_from_message @ pose
    values = {
        "class": best.class_id.lower(),
        "score": best.score,
        "center": pose[:3, 3].tolist(),
        "size": size,
        "yaw": np.arctan2(pose[1, 0], pose[0, 0]),
        "track": detection.id or None,
    }
    return Box.model_validate(values)


def _read_trajectory(bag: Bag, topic: str, frame: str) -> Trajectory:
    """Read the poses of the sensor's `frame`.

    A message without `child_frame_id` is base_link's pose. If TF does not connect the child frame
    to `frame`, the pose is assumed to be the sensor's.
    """
    stamps, poses, recorded_ns = [], [], []
    for time_ns, message, buffer in _read_messages(bag, topic, frame):
        pose_message = getattr(message.pose, "pose", message.pose)
        if (pose := parse_pose(pose_message.position, pose_message.orientation)) is not None:
            child_from_sensor = buffer.tf.lookup(
                _get_child_frame(message), frame, get_stamp_ns(message), _TF_TOLERANCE
            )
            stamps.append(get_stamp_ns(message) / 1e9)
            poses.append(pose if child_from_sensor is None else pose @ child_from_sensor)
            recorded_ns.append(time_ns)
    if not poses:
        raise InputError(f"{topic} has no valid pose")
    return Trajectory(np.array(stamps), np.array(poses), np.array(recorded_ns))
