"""Subscribes to the clouds: selects the topic, matches its reliability and diagnoses faults."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from rclpy.clock import Clock, ClockType
from rclpy.exceptions import InvalidTopicNameException
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy

from pt3_perception.core.errors import InputError
from pt3_perception.core.scan_clock import count_missing_scans
from pt3_perception.core.settings.inputs import NodeSettings
from pt3_perception.io.clouds.cloud import Cloud
from pt3_perception.io.clouds.lazy_cloud import LazyCloud
from pt3_perception.io.clouds.livox import decode_livox, is_livox_type
from pt3_perception.io.ros import topics
from pt3_perception.nodes.ros_messages import get_message_class


@dataclass(frozen=True)
class DiscoveryRule:
    """When to switch to another cloud topic, while the current one has no publisher."""

    poll_period: float = 0.25
    """Seconds between queries of the ROS graph."""
    stable_poll_count: int = 5
    """Consecutive polls that must list the same topics, because DDS discovers them gradually."""


@dataclass(frozen=True)
class MessageLossRule:
    """When to warn that the stamps imply scans that never arrived."""

    window_size: int = 30
    """Recent scans that are examined. At least half as many intervals are required."""
    max_lost_fraction: float = 0.25
    period_percentile: float = 15
    """The percentile of the intervals that is the scan period; low, so that it survives loss."""
    max_missing_per_interval: int = 3
    """One long interval is a pause, and not a lossy transport."""


_DISCOVERY, _LOSS = DiscoveryRule(), MessageLossRule()
_DEFAULT_TOPIC = "points"
_RAW_LIDAR_TYPE_KEYWORDS = ("Packet", "VelodyneScan")
_TRANSPORT_HINT = (
    "start the driver with FASTRTPS_DEFAULT_PROFILES_FILE set to this package's "
    "config/fastdds.xml, or make it publish reliably"
)


class CloudSubscriber:
    """Calls `on_cloud` for each PointCloud2 or Livox message on `points` and `extra_topics`."""

    def __init__(
        self,
        node: Node,
        settings: NodeSettings,
        extra_topics: tuple[str, ...],
        on_cloud: Callable[[LazyCloud], None],
    ) -> None:
        self._node, self._settings, self._on_cloud = node, settings, on_cloud
        try:
            self._topic_names = list(map(node.resolve_topic_name, (_DEFAULT_TOPIC, *extra_topics)))
        except (InvalidTopicNameException, RuntimeError) as error:
            raise InputError(f"extra_points must be topic names: {error}") from error
        self._default_topic = self.topic
        is_remapped = self.topic != node.resolve_topic_name(_DEFAULT_TOPIC, only_expand=True)
        self._may_switch_topic = settings.find_points and not is_remapped
        self._candidate_history: deque[list[str]] = deque([[]], _DISCOVERY.stable_poll_count)
        self._subscriptions: dict[int, Any] = {}
        self._stamps_ns: deque[int] = deque(maxlen=_LOSS.window_size)
        self._poll_graph()
        steady_clock = Clock(clock_type=ClockType.STEADY_TIME)
        node.create_timer(_DISCOVERY.poll_period, self._poll_graph, clock=steady_clock)

    @property
    def topic(self) -> str:
        """The resolved name of the first LiDAR's topic."""
        return str(self._topic_names[0])

    def _poll_graph(self) -> None:
        if not self._node.count_publishers(self.topic):
            self._candidate_history.append(candidates := self._find_candidate_topics())
            is_stable = self._candidate_history.count(candidates) == _DISCOVERY.stable_poll_count
            has_default = self._default_topic in candidates
            if self._may_switch_topic and is_stable and (has_default or len(candidates) == 1):
                self._topic_names[0] = self._default_topic if has_default else candidates[0]
                self._node.get_logger().info(f"subscribing to clouds on {self.topic}")
        for lidar_index, name in enumerate(self._topic_names):
            self._update_subscription(lidar_index, name)

    def _find_candidate_topics(self) -> list[str]:
        """The published cloud topics, except `extra_topics` and this package's outputs."""
        types_by_topic = dict(self._node.get_topic_names_and_types())
        return sorted(
            name
            for name, types in types_by_topic.items()
            if any(map(_is_cloud_type, types)) and name not in self._topic_names[1:]
            if self._node.count_publishers(name)
            and not topics.is_output_topic(name, types_by_topic)
        )

    def _update_subscription(self, lidar_index: int, name: str) -> None:
        """Match the publishers' reliability.

        A reliable reader gets nothing from a best-effort writer, and a best-effort reader loses
        large clouds.
        """
        publishers = self._node.get_publishers_info_by_topic(name)
        is_best_effort = any(map(_is_best_effort, publishers))
        if self._settings.reliability != "auto":
            is_best_effort = self._settings.reliability == "best_effort"
        policy = ReliabilityPolicy.BEST_EFFORT if is_best_effort else ReliabilityPolicy.RELIABLE
        livox_types = filter(is_livox_type, (publisher.topic_type for publisher in publishers))
        message_type = next(livox_types, topics.INPUT.message_type)
        try:
            message_class = get_message_class(message_type)
        except InputError:  # `diagnose_missing_input` reports it
            return
        if current := self._subscriptions.get(lidar_index):
            current_key = current.topic_name, current.qos_profile.reliability, current.msg_type
            if current_key == (name, policy, message_class) or not publishers:
                return
            self._node.destroy_subscription(current)
        # Livox's message stays serialized, since rclpy would create an object for each point.
        is_livox = is_livox_type(message_type)
        decode = decode_livox if is_livox else Cloud.from_message
        callback = partial(self._on_message, lidar_index, decode)
        self._subscriptions[lidar_index] = self._node.create_subscription(
            message_class, name, callback, QoSProfile(depth=5, reliability=policy), raw=is_livox
        )

    def _on_message(self, lidar_index: int, decode: Callable[[Any], Cloud], message: Any) -> None:
        receive_ns = self._node.get_clock().now().nanoseconds
        cloud = LazyCloud.from_decoder(lidar_index, partial(decode, message), receive_ns)
        if not lidar_index:
            self._stamps_ns.append(cloud.stamp_ns)
        self._on_cloud(cloud)

    def diagnose_message_loss(self) -> str:
        """A warning if too many recent scans never arrived; otherwise empty."""
        stamps_ns = np.array(self._stamps_ns.copy())
        intervals = np.diff(stamps_ns)
        if len(intervals) < _LOSS.window_size // 2 or intervals.min() <= 0:
            return ""
        missing_count = count_missing_scans(
            stamps_ns,
            period_percentile=_LOSS.period_percentile,
            max_per_interval=_LOSS.max_missing_per_interval,
        )
        if (fraction := missing_count / (len(intervals) + missing_count)) < _LOSS.max_lost_fraction:
            return ""
        return (
            f"about {fraction:.0%} of the scans on {self.topic} are lost in transport: "
            f"{_TRANSPORT_HINT}"
        )

    @property
    def is_waiting_for_clock(self) -> bool:
        return not self._node.get_clock().now().nanoseconds

    def diagnose_missing_input(self) -> str:
        """The most likely reason that no scans arrive, and what to change."""
        node, topic = self._node, self.topic
        if self.is_waiting_for_clock:
            return "waiting for playback to start: use_sim_time is set, and /clock has no messages"
        publishers = node.get_publishers_info_by_topic(topic)
        types = {info.topic_type for info in publishers} - {topics.INPUT.message_type}
        for message_type in filter(is_livox_type, types.copy()):
            try:
                get_message_class(message_type)
                types.remove(message_type)
            except InputError:
                return (
                    f"{topic} has type {message_type}, which is not installed here: source the "
                    "driver's workspace, or set its xfer_format to 0"
                )
        if types:
            return f"{topic} has type {', '.join(types)}, not PointCloud2. {topics.PACKETS_HINT}"
        if any(map(_is_best_effort, publishers)):
            if self._settings.reliability == "reliable":
                return f"{topic} is best effort, which is incompatible with `reliability: reliable`"
            return (
                f"no scans arrive on {topic}. DDS loses large best-effort clouds: {_TRANSPORT_HINT}"
            )
        if publishers:
            return f"no scans arrive on {topic}, though it has a publisher: check the sensor"
        if candidates := self._candidate_history[-1]:
            return f"nothing publishes {topic}: set points:= to one of {', '.join(candidates)}"
        raw_types = {
            message_type
            for _, message_types in node.get_topic_names_and_types()
            for message_type in message_types
            if any(keyword in message_type for keyword in _RAW_LIDAR_TYPE_KEYWORDS)
        }
        hint = topics.PACKETS_HINT if raw_types else "Start the driver, in this ROS_DOMAIN_ID"
        return f"nothing publishes {topic} or any other PointCloud2 topic. {hint}"


def _is_cloud_type(message_type: str) -> bool:
    return message_type == topics.INPUT.message_type or is_livox_type(message_type)


def _is_best_effort(publisher_info: Any) -> bool:
    return bool(publisher_info.qos_profile.reliability == ReliabilityPolicy.BEST_EFFORT)
