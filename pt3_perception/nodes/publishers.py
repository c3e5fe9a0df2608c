"""One node's outputs: its topics, its diagnostics and its log."""

from __future__ import annotations

import logging
import math
import re
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from time import monotonic
from typing import Any

from rclpy.node import Node

from pt3_perception.core.errors import InputError
from pt3_perception.io.ros import messages, topics
from pt3_perception.io.ros.messages import ERROR, OK, WARN, DiagnosticStatus
from pt3_perception.nodes.log_bridge import write_log
from pt3_perception.nodes.ros_messages import get_message_class, make_qos_profile, make_ros_message

_LOG_INTERVAL = 5.0
"""Minimum seconds between log entries for the same fault."""
_LOG_LEVELS = {OK: logging.INFO, WARN: logging.WARNING, ERROR: logging.ERROR}


class NodePublishers:
    """The publishers of `stage`'s topics. The caller advertises /diagnostics when it is ready."""

    def __init__(self, node: Node, stage: str) -> None:
        self._node, self._last_fault = node, (OK, "")
        self._log_times: dict[tuple[int, str], float] = {}  # by level and message
        self._publishers: dict[topics.Topic, Any] = {}
        self._completion_times: deque[float] = deque(maxlen=20)
        for topic in topics.TOPICS_BY_NODE[stage]:
            self.advertise(topic)
        for topic in topics.AUTOWARE_TOPICS if stage == "detector" else ():
            with suppress(InputError):  # the package is optional
                self.advertise(topic)

    def has_topic(self, topic: topics.Topic) -> bool:
        return topic in self._publishers

    def has_subscribers(self, topic: topics.Topic) -> bool:
        return self.has_topic(topic) and bool(self._publishers[topic].get_subscription_count())

    def advertise(self, topic: topics.Topic) -> None:
        self._publishers[topic] = self._node.create_publisher(
            get_message_class(topic.message_type), topic.private_name, make_qos_profile(topic)
        )

    def publish(
        self, topic: topics.Topic, make_message: Callable[[], messages.MessageDict]
    ) -> None:
        """`make_message` is called only if `topic` is latched or has a subscriber."""
        if topic.latched or self.has_subscribers(topic):
            self._publishers[topic].publish(make_ros_message(topic.message_type, make_message()))

    def count_scan(self) -> None:
        """Count a completed scan toward the rate on /diagnostics."""
        self._completion_times.append(monotonic())

    def report_status(
        self, status: DiagnosticStatus, get_values: Callable[[], Mapping[str, object]]
    ) -> None:
        """Publish `status` on /diagnostics. Log each fault, while it lasts, and a recovery."""

        def make_message() -> messages.MessageDict:
            times = self._completion_times.copy()
            rate = (len(times) - 1) / (monotonic() - times[0]) if len(times) > 1 else 0
            return messages.make_diagnostics(
                self._node.get_clock().now().nanoseconds,
                {self._node.get_fully_qualified_name(): status},
                {"rate (Hz)": f"{rate:.1f}", **get_values()},
            )

        self.publish(topics.DIAGNOSTICS, make_message)
        # Messages that differ only in their numbers describe one fault.
        fault, now = (status.level, re.sub(r"[\d,.]+", "", status.message)), monotonic()
        is_change = fault != self._last_fault and (status.level != OK or self._last_fault[0] != OK)
        is_recent = now - self._log_times.get(fault, -math.inf) < _LOG_INTERVAL
        self._last_fault = fault
        if (is_change or status.level != OK) and not is_recent:
            self._log_times = {k: t for k, t in self._log_times.items() if now - t < _LOG_INTERVAL}
            self._log_times[fault] = now
            write_log(self._node, _LOG_LEVELS[status.level], status.message)
