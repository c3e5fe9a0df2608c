"""The subscriptions to TF, wheel odometry and the IMU."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy

from pt3_perception.io.clouds.cloud import get_stamp_ns
from pt3_perception.io.ros import messages, topics
from pt3_perception.io.ros.motion_buffer import MotionBuffer
from pt3_perception.nodes.ros_messages import get_message_class, make_qos_profile

_MAX_IGNORED_COUNT = 1000


class MotionSubscriber:
    """Fills `motion_buffer` from TF and, with `subscribes_to_motion`, from its other sources.

    `on_motion` is called after each message from the IMU or the wheels.
    """

    def __init__(self, node: Node, *, subscribes_to_motion: bool) -> None:
        self.motion_buffer = MotionBuffer()
        self.on_motion: Callable[[], None] = lambda: None
        # An ordered set of (child frame, stamp in ns, checksum).
        self._ignored_keys: OrderedDict[tuple[str, int, float], None] = OrderedDict()
        for topic in (topics.TF, topics.TF_STATIC):
            message_class, profile = get_message_class(topic.message_type), make_qos_profile(topic)
            on_transforms = partial(self._on_transforms, topic)
            node.create_subscription(message_class, topic.name, on_transforms, profile)
        for topic in (
            (topics.WHEEL_ODOMETRY, topics.IMU, topics.GNSS) if subscribes_to_motion else ()
        ):
            # Best effort is compatible with every publisher, and loses no messages this small.
            profile = QoSProfile(depth=topic.depth, reliability=ReliabilityPolicy.BEST_EFFORT)
            message_class, relative_name = get_message_class(topic.message_type), topic.name[1:]
            on_message = partial(self._on_measurement, topic)
            node.create_subscription(message_class, relative_name, on_message, profile)

    def ignore_transforms(self, message: messages.MessageDict) -> None:
        """Register a TFMessage from this process, so that it is not taken for another node's."""
        for stamped in message["transforms"]:
            stamp, transform = stamped["header"]["stamp"], stamped["transform"]
            stamp_ns = stamp["sec"] * 10**9 + stamp["nanosec"]
            checksum = transform["translation"]["x"] + transform["rotation"]["y"]
            self._ignored_keys[stamped["child_frame_id"], stamp_ns, checksum] = None
        while len(self._ignored_keys) > _MAX_IGNORED_COUNT:
            self._ignored_keys.popitem(last=False)

    def _on_measurement(self, topic: topics.Topic, message: Any) -> None:
        self.motion_buffer.add_message(topic, message)
        if topic != topics.GNSS:
            self.on_motion()

    def _on_transforms(self, topic: topics.Topic, message: Any) -> None:
        for stamped in message.transforms:
            checksum = stamped.transform.translation.x + stamped.transform.rotation.y
            if (stamped.child_frame_id, get_stamp_ns(stamped), checksum) not in self._ignored_keys:
                self.motion_buffer.tf.add_message(stamped, static=topic.latched)
