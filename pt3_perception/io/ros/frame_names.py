"""Recognition of TF frames by name, with or without a robot's prefix."""

from __future__ import annotations

import re

from pt3_perception.core.settings.inputs import FrameSettings

_OTHER_WORLD_FRAMES = ("world", "camera_init")  # of simulators, and of the LOAM family
_LIDAR_PATTERN = re.compile(
    "lidar|velodyne|vlp|ouster|os1?_sensor|livox|hesai|pandar|robosense", re.IGNORECASE
)


def matches_frame(frame: str, name: str) -> bool:
    """Whether `frame` is `name`, or `name` after a prefix such as `robot/` or `robot_`."""
    return frame == name or frame.endswith((f"/{name}", f"_{name}"))


def is_world_frame(frame: str, settings: FrameSettings) -> bool:
    """Whether `frame` is named like one that does not move with the robot."""
    names = settings.odom_frame, settings.map_frame, *_OTHER_WORLD_FRAMES
    return any(matches_frame(frame, name) for name in names)


def is_lidar_frame(frame: str) -> bool:
    return _LIDAR_PATTERN.search(frame) is not None
