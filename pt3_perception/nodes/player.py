"""Plays a recording or a simulated drive, and publishes /clock, once the nodes are ready."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import asdict
from itertools import count
from typing import Any

from pydantic import Field
from rclpy.duration import Duration
from rclpy.node import Node

from pt3_perception.core.errors import InputError
from pt3_perception.core.settings.base import parse_settings
from pt3_perception.core.settings.inputs import FrameSettings
from pt3_perception.core.settings.pipeline import SETTINGS_BY_NODE
from pt3_perception.io.clouds.cloud import Cloud, make_header
from pt3_perception.io.recording import open_recording
from pt3_perception.io.ros import messages, topics
from pt3_perception.io.ros.bag_events import Event
from pt3_perception.nodes.parameters import declare_parameters, read_overrides
from pt3_perception.nodes.ros_messages import get_message_class, make_qos_profile, make_ros_message

_CLOCK = topics.Topic("/clock", "rosgraph_msgs/msg/Clock", depth=10)
_MOTION_TOPICS = topics.WHEEL_ODOMETRY, topics.IMU, topics.GNSS
_DEMO_SCAN_COUNT = 600
_MAX_LAG = 0.02
"""Seconds of delay that playback catches up on. A longer stall shifts the schedule instead."""
TimedMessage = tuple[int, str, messages.MessageDict]
"""The time in ns, the topic name and the message."""


class PlayerSettings(FrameSettings):
    bag: str = ""
    """A bag or cloud files. If empty, a drive is simulated."""
    topic: str = ""
    """The bag's cloud topic, if it has several."""
    rate: float = Field(1.0, gt=0)
    """Playback speed, as a factor of real time."""
    loop: bool = False
    """Restart at the end."""


class Player:
    """Publishes clouds, TF and the motion inputs on the nodes' default input topics."""

    def __init__(self, node: Node) -> None:
        self._node, fields = node, PlayerSettings.model_fields
        self._settings = settings = parse_settings(PlayerSettings, read_overrides(node, fields))
        declare_parameters(node, fields)
        if settings.bag:  # fail before waiting for the nodes
            with open_recording(settings.bag, settings.topic or None, settings):
                pass
        self._lidar_topics = ["points", *settings.extra_points]
        self._topics = dict.fromkeys(self._lidar_topics, topics.INPUT)
        self._topics |= {topic.name[1:]: topic for topic in _MOTION_TOPICS}
        self._topics |= {topic.name: topic for topic in (topics.TF, topics.TF_STATIC, _CLOCK)}
        self._publishers = {
            name: node.create_publisher(
                get_message_class(topic.message_type), name, make_qos_profile(topic)
            )
            for name, topic in self._topics.items()
        }

    def run(self) -> None:
        logger, settings = self._node.get_logger(), self._settings
        while missing_nodes := sorted(SETTINGS_BY_NODE.keys() - self._find_ready_nodes()):
            logger.info(f"waiting for {', '.join(missing_nodes)}", throttle_duration_sec=10)
            time.sleep(0.1)
        time.sleep(1.0)  # discovery is asymmetric: the nodes may not have discovered this one yet
        for iteration in count(1) if settings.loop else (1,):
            logger.info(f"playing {settings.bag or 'a simulated drive'}, iteration {iteration}")
            self._play_messages(self._read_recording() if settings.bag else _simulate_drive())
        self._publishers["points"].wait_for_all_acked(Duration(seconds=5))
        logger.info("finished")

    def _find_ready_nodes(self) -> set[str]:
        """A node advertises /diagnostics when it is ready."""
        publishers = self._node.get_publishers_info_by_topic(topics.DIAGNOSTICS.name)
        namespace = self._node.get_namespace()
        return {info.node_name for info in publishers if info.node_namespace == namespace}

    def _play_messages(self, timed_messages: Iterator[TimedMessage]) -> None:
        due_time, last_ns = time.monotonic(), None
        for time_ns, name, message in timed_messages:
            interval = 0.0 if last_ns is None else (time_ns - last_ns) / 1e9
            due_time = max(due_time + interval / self._settings.rate, time.monotonic() - _MAX_LAG)
            last_ns = time_ns
            time.sleep(max(due_time - time.monotonic(), 0))
            self._publish(_CLOCK.name, {"clock": make_header(time_ns, "")["stamp"]})
            self._publish(name, message)

    def _publish(self, name: str, message: messages.MessageDict) -> None:
        self._publishers[name].publish(make_ros_message(self._topics[name].message_type, message))

    def _read_recording(self) -> Iterator[TimedMessage]:
        settings, static_transforms = self._settings, dict[str, Any]()
        with open_recording(settings.bag, settings.topic or None, settings) as recording:
            for event in recording.events:
                try:
                    yield from self._convert_event(event, static_transforms)
                except InputError as error:
                    self._node.get_logger().error(f"a message is skipped: {error}")

    def _convert_event(
        self, event: Event, static_transforms: dict[str, Any]
    ) -> Iterator[TimedMessage]:
        """Yields nothing for an empty TFMessage. `static_transforms` accumulates by child frame."""
        time_ns, topic, message = event
        if topic == topics.INPUT:
            yield time_ns, self._lidar_topics[message.lidar_index], message.read().to_message()
            return
        values = asdict(message, dict_factory=_make_ros2_fields)
        if topic == topics.TF_STATIC:  # only the last message is latched, so it must hold them all
            static_transforms |= {
                stamped["child_frame_id"]: stamped for stamped in values["transforms"]
            }
            values = {"transforms": list(static_transforms.values())}
        if values.get("transforms", True):
            yield time_ns, topic.name if topic.name in self._topics else topic.name[1:], values


def _make_ros2_fields(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """Omit a ROS 1 header's `seq`, which ROS 2 lacks, and rosbags' type annotation."""
    return {name: value for name, value in fields if name not in ("seq", "__msgtype__")}


def _simulate_drive() -> Iterator[TimedMessage]:
    from pt3_perception.simulation.drive import simulate_drive

    for frame in simulate_drive(_DEMO_SCAN_COUNT):
        yield frame.scan.stamp_ns, "points", Cloud.from_scan(frame.scan).to_message()
