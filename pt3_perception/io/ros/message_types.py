"""Message definitions that rosbags lacks, and conversion of dictionaries to rosbags messages."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

if TYPE_CHECKING:
    from rosbags.typesys.store import Typestore

VISION_MSGS = {
    "ObjectHypothesis": "string class_id\nfloat64 score",
    "ObjectHypothesisWithPose": (
        "ObjectHypothesis hypothesis\ngeometry_msgs/PoseWithCovariance pose"
    ),
    "BoundingBox3D": "geometry_msgs/Pose center\ngeometry_msgs/Vector3 size",
    "Detection3D": (
        "std_msgs/Header header\nObjectHypothesisWithPose[] results\nBoundingBox3D bbox\nstring id"
    ),
    "Detection3DArray": "std_msgs/Header header\nDetection3D[] detections",
    "VisionClass": "uint16 class_id\nstring class_name",
    "LabelInfo": "std_msgs/Header header\nVisionClass[] class_map\nfloat32 threshold",
}
_PRIMITIVE_DEFAULTS = {"string": "", "bool": False}


@cache
def get_type_store() -> Typestore:
    store = get_typestore(Stores.ROS2_JAZZY)
    for name, definition in VISION_MSGS.items():
        store.register(get_types_from_msg(definition, f"vision_msgs/msg/{name}"))
    return store


@cache
def get_ros1_type_store() -> Typestore:
    store = get_typestore(Stores.ROS1_NOETIC)
    definition = "geometry_msgs/TransformStamped[] transforms"
    store.register(get_types_from_msg(definition, "tf2_msgs/msg/TFMessage"))
    return store


def build_rosbags_message(message_type: str, values: dict[str, Any]) -> Any:
    """Build a message from nested dictionaries. Fields missing from `values` get defaults."""
    store = get_type_store()
    fields = {
        name: _build_field(node, values.get(name))
        for name, node in store.fielddefs[message_type][1]
    }
    return store.types[message_type](**fields)


@cache
def _get_default_message(message_type: str) -> Any:
    return build_rosbags_message(
        message_type, {"w": 1.0} if message_type == "geometry_msgs/msg/Quaternion" else {}
    )


def _build_field(node: Any, value: Any) -> Any:
    node_type, detail = node
    if node_type == Nodetype.BASE:
        return _PRIMITIVE_DEFAULTS.get(detail[0], 0) if value is None else value
    if node_type == Nodetype.NAME:
        return (
            _get_default_message(detail) if value is None else build_rosbags_message(detail, value)
        )
    element, length = detail
    if element[0] == Nodetype.BASE and element[1][0] != "string":
        return np.asarray(np.zeros(length) if value is None else value, element[1][0])
    return [_build_field(element, item) for item in value or ()]
