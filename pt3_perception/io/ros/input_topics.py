"""Selection of a bag's TF, IMU, wheel odometry and GNSS topics, for the robot of one LiDAR."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from pt3_perception.core.errors import InputError
from pt3_perception.core.settings.inputs import FrameSettings
from pt3_perception.io.bags.reader import Bag, decode_record
from pt3_perception.io.ros import topics
from pt3_perception.io.ros.frame_names import matches_frame

DISABLED = "none"
"""The value of `--imu` or `--odom` that switches that input off."""
_TRUTH_PATTERN = re.compile(r"truth|(?<![a-z])(gt|p3d|mocap|vicon)(?![a-z])", re.IGNORECASE)
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MotionTopics:
    """The requested motion inputs of a bag. None selects a topic automatically."""

    imu: str | None = None
    odom: str | None = None
    truth: Collection[str] = ()
    """Topics that the run is scored against, which are never inputs."""


def normalize_topic(name: str) -> str:
    return "/" + name.lstrip("/")


def read_first_message(bag: Bag, topic: str) -> Any:
    """The first message on `topic`; None if there is none, or if it is corrupt."""
    try:
        return next(map(decode_record, bag.read_records([topic])), None)
    except InputError:
        return None


def read_header_frame(bag: Bag, topic: str) -> str:
    """The `frame_id` of the first message on `topic`; empty if there is none."""
    header = getattr(read_first_message(bag, topic), "header", None)
    return str(header.frame_id.lstrip("/")) if header else ""


def select_tf_topics(bag: Bag, cloud_topic: str) -> dict[str, topics.Topic]:
    """Map the global TF topics, and those in the LiDAR's namespace, to `TF` or `TF_STATIC`.

    If there are none of either, those of the bag's only other namespace are used.
    """
    roles = {
        name: role
        for name in sorted(bag.find_topics_of_type(topics.TF), key=len)
        for role in (topics.TF, topics.TF_STATIC)
        if name.endswith(role.name)
    }
    namespaces = {name: name.removesuffix(role.name) for name, role in roles.items()}
    selected = [name for name in roles if cloud_topic.startswith(f"{namespaces[name]}/")]
    if not selected and len(set(namespaces.values())) == 1:
        selected = list(roles)
    elif roles and not selected:
        _logger.warning(
            "TF is not used: none of %s is in the namespace of %s", ", ".join(roles), cloud_topic
        )
    if any(namespaces[name] for name in selected):
        _logger.info("TF: %s", ", ".join(selected))
    return {name: roles[name] for name in selected}


def select_motion_topics(
    bag: Bag, lidar_topics: Sequence[str], requested: MotionTopics, settings: FrameSettings
) -> dict[str, topics.Topic]:
    """Map at most one topic to each of `WHEEL_ODOMETRY`, `IMU` and `GNSS`, and log the choices."""
    roles: dict[str, topics.Topic] = {}
    for role, description, option, requested_name in (
        (topics.WHEEL_ODOMETRY, "wheel odometry", "--odom", requested.odom),
        (topics.IMU, "IMU", "--imu", requested.imu),
        (topics.GNSS, "GNSS", "", None),
    ):
        names = bag.find_topics_of_type(role)
        others: list[str] = []
        if requested_name == DISABLED:
            name = ""
        elif requested_name:
            name = _require_topic(bag, option, requested_name, names, requested.truth)
        else:
            names = [name for name in names if not topics.is_output_topic(name, bag.message_types)]
            candidates = [
                name
                for name in names
                if name not in requested.truth
                and _is_measurement(bag, name, role, settings)
                and not _is_of_another_robot(bag, name, lidar_topics)
            ]
            name = min(candidates, key=lambda n: _rank(n, role, lidar_topics[0]), default="")
            others = [other for other in names if other != name and other not in requested.truth]
        if others and option:
            _logger.warning(
                "%s: %s. Select another with %s: %s",
                *(description, name or DISABLED, option, ", ".join(others)),
            )
        elif name or requested_name:
            _logger.info("%s: %s", description, name or DISABLED)
        roles |= {name: role} if name else {}
    return roles


def _require_topic(
    bag: Bag, option: str, requested_name: str, names: list[str], truth: Collection[str]
) -> str:
    name = normalize_topic(requested_name)
    if name not in names:
        raise InputError(
            f"{bag.path} has no messages for {option} on {name}: use one of "
            f"{', '.join([*names, DISABLED])}"
        )
    if name in truth:
        raise InputError(f"{name} is ground truth for this run, so it cannot also be {option}")
    return name


def _is_measurement(bag: Bag, name: str, role: topics.Topic, settings: FrameSettings) -> bool:
    """False for what is named like ground truth, and for another localizer's pose in the map."""
    is_global_pose = role == topics.WHEEL_ODOMETRY and matches_frame(
        read_header_frame(bag, name), settings.map_frame
    )
    return not is_global_pose and not _TRUTH_PATTERN.search(name)


def _is_of_another_robot(bag: Bag, name: str, lidar_topics: Sequence[str]) -> bool:
    """Whether `name` is in a namespace that has its own counterpart of the first LiDAR's topic."""
    namespace, (_, _, *cloud_path) = name.split("/")[1], lidar_topics[0].split("/")
    counterpart = "/".join(("", namespace, *cloud_path))
    return bool(cloud_path) and counterpart in bag.message_types and counterpart not in lidar_topics


def _rank(name: str, role: topics.Topic, cloud_topic: str) -> tuple[object, ...]:
    """Sorts first: the conventional name, the LiDAR's namespace, wheels, and processed data."""
    pairs = zip(name.split("/"), cloud_topic.split("/"), strict=False)
    shared_depth = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    is_conventional = name.removesuffix("/data").endswith(role.name)
    return not is_conventional, -shared_depth, "wheel" not in name, "raw" in name, len(name), name
