"""Tracks as `autoware_perception_msgs`. Boxes are in the map frame, as Autoware expects."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.paths import predict_paths
from pt3_perception.core.results import Boxes
from pt3_perception.io.ros.messages import MessageDict, make_vector
from pt3_perception.io.trajectories import to_quaternion

_LABELS = {
    "car": 1, "truck": 2, "construction_vehicle": 2, "bus": 3, "trailer": 4, "motorcycle": 5,
    "bicycle": 6, "cyclist": 6, "pedestrian": 7,
}  # fmt: skip
"""`ObjectClassification`'s constant for each class name. Any other class is `UNKNOWN`, 0."""
_SIGN_UNKNOWN, _AVAILABLE = 1, 2  # values of `orientation_availability`
_BOUNDING_BOX = 0
_PATH_STEP_NS, _PATH_STEP_COUNT = 500_000_000, 8
_YAW_RATE_STD = 0.2  # rad/s
_ACCELERATION = {"covariance": np.eye(6).ravel() * 3.0**2}  # not estimated: 0, within 3 m/s²


class _Object(NamedTuple):
    """What the two kinds of message share."""

    fields: MessageDict
    pose: MessageDict
    twist: MessageDict
    is_stationary: bool


def _iterate_objects(boxes: Boxes) -> Iterator[_Object]:
    assert boxes.track is not None and boxes.covariance is not None  # noqa: PT018
    assert boxes.velocity is not None and boxes.velocity_covariance is not None  # noqa: PT018
    assert boxes.yaw_rate is not None
    for row, (name, rotation) in enumerate(zip(boxes.names, boxes.rotation, strict=True)):
        fields = {
            "object_id": {"uuid": list(int(boxes.track[row]).to_bytes(16, "big"))},
            "existence_probability": boxes.score[row],
            "classification": [{"label": _LABELS.get(name, 0), "probability": 1.0}],
            "shape": {"type": _BOUNDING_BOX, "dimensions": make_vector(boxes.size[row])},
        }
        pose = {
            "pose": _make_pose(boxes.center[row], to_quaternion(rotation)),
            "covariance": boxes.covariance[row].ravel(),
        }
        # Autoware's twist is along the object's own axes.
        covariance = np.eye(6) * _YAW_RATE_STD**2
        covariance[:3, :3] = rotation.T @ boxes.velocity_covariance[row] @ rotation
        linear, angular = make_vector(boxes.velocity[row] @ rotation), {"z": boxes.yaw_rate[row]}
        twist = {"twist": {"linear": linear, "angular": angular}, "covariance": covariance.ravel()}
        yield _Object(fields, pose, twist, not boxes.velocity[row].any())


def _make_pose(position: Array, quaternion: Array) -> MessageDict:
    return {"position": make_vector(position), "orientation": make_vector(quaternion)}


def make_tracked_objects(header: MessageDict, box_groups: Sequence[Boxes]) -> MessageDict:
    """Build a TrackedObjects. Only motion tells an object's front from its back reliably."""
    objects = [
        item.fields
        | {
            "kinematics": {
                "pose_with_covariance": item.pose,
                "twist_with_covariance": item.twist,
                "acceleration_with_covariance": _ACCELERATION,
                "orientation_availability": _SIGN_UNKNOWN if item.is_stationary else _AVAILABLE,
                "is_stationary": item.is_stationary,
            }
        }
        for boxes in box_groups
        for item in _iterate_objects(boxes)
    ]
    return {"header": header, "objects": objects}


def make_predicted_objects(header: MessageDict, box_groups: Sequence[Boxes]) -> MessageDict:
    """Build a PredictedObjects with one path for each object, which starts at its pose."""
    objects = []
    for boxes in box_groups:
        centers, yaws = predict_paths(boxes, _PATH_STEP_NS / 1e9, _PATH_STEP_COUNT)
        quaternions = np.stack([0 * yaws, 0 * yaws, np.sin(yaws / 2), np.cos(yaws / 2)], axis=2)
        for row, item in enumerate(_iterate_objects(boxes)):
            path = {
                "path": list(map(_make_pose, centers[row], quaternions[row])),
                "time_step": {"nanosec": _PATH_STEP_NS},
                "confidence": 1.0,
            }
            kinematics = {
                "initial_pose_with_covariance": item.pose,
                "initial_twist_with_covariance": item.twist,
                "initial_acceleration_with_covariance": _ACCELERATION,
                "predicted_paths": [path],
            }
            objects.append(item.fields | {"kinematics": kinematics})
    return {"header": header, "objects": objects}
