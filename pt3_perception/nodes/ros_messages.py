"""Converts nested dictionaries to rclpy messages, using the installed ROS's message packages."""

from __future__ import annotations

from array import array
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from rclpy.qos import DurabilityPolicy, QoSProfile

from pt3_perception.core.errors import InputError
from pt3_perception.io.ros.topics import Topic


@cache
def get_message_class(message_type: str) -> Any:
    """`message_type` is `package/msg/Name` or `package/Name`."""
    package, *_, name = message_type.split("/")
    try:
        return getattr(import_module(f"{package}.msg"), name)
    except (ImportError, AttributeError) as error:
        apt_package = f"ros-$ROS_DISTRO-{package.replace('_', '-')}"
        raise InputError(
            f"ROS has no message {message_type}: install or upgrade {apt_package}"
        ) from error


def make_qos_profile(topic: Topic) -> QoSProfile:
    durability = DurabilityPolicy.TRANSIENT_LOCAL if topic.latched else DurabilityPolicy.VOLATILE
    return QoSProfile(depth=topic.depth, durability=durability)


def make_ros_message(message_type: str, values: dict[str, Any]) -> Any:
    """Fields that are not in `values` keep their defaults."""
    return _set_fields(get_message_class(message_type)(), values)


def _set_fields(message: Any, values: dict[str, Any]) -> Any:
    for name, value in values.items():
        field = getattr(message, name)
        if isinstance(value, dict):
            _set_fields(field, value)
        elif isinstance(field, array):  # rclpy copies any other type element by element
            field.frombytes(np.ascontiguousarray(value, field.typecode).view(np.uint8).data)
        elif isinstance(field, np.ndarray):
            field[:] = value
        elif isinstance(field, list):
            sequence_type = message.get_fields_and_field_types()[name]
            item_type = sequence_type.removeprefix("sequence<").rstrip(">")
            field.extend(
                make_ros_message(item_type, item) if isinstance(item, dict) else item
                for item in value
            )
        elif isinstance(field, bytes):
            setattr(message, name, bytes([value]))
        else:  # rclpy serializes a number of the wrong type incorrectly, with no error
            setattr(message, name, type(field)(value))
    return message
