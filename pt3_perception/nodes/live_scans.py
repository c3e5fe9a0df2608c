"""Receives a few scans from a live topic, with TF, for `pt3 inspect`."""

from __future__ import annotations

from time import monotonic

import rclpy
from rclpy.executors import SingleThreadedExecutor

from pt3_perception.core.errors import InputError
from pt3_perception.core.settings.inputs import NodeSettings
from pt3_perception.io.clouds.lazy_cloud import LazyCloud
from pt3_perception.io.ros.tf_buffer import TransformBuffer
from pt3_perception.nodes.cloud_subscriber import CloudSubscriber
from pt3_perception.nodes.motion_subscriber import MotionSubscriber

_TIMEOUT = 8.0


def receive_scans(topic: str, max_count: int) -> tuple[list[LazyCloud], TransformBuffer]:
    """The clouds that arrive within `_TIMEOUT` seconds. Raises InputError if none does."""
    rclpy.init(args=[], context=(context := rclpy.Context()))
    try:
        arguments = ["--ros-args", "-r", f"points:={topic}"]
        node = rclpy.create_node("pt3_inspect", context=context, cli_args=arguments)
        motion_subscriber = MotionSubscriber(node, subscribes_to_motion=False)
        clouds, deadline = list[LazyCloud](), monotonic() + _TIMEOUT
        subscriber = CloudSubscriber(node, NodeSettings(find_points=False), (), clouds.append)
        (executor := SingleThreadedExecutor(context=context)).add_node(node)
        while len(clouds) < max_count and monotonic() < deadline:
            executor.spin_once(timeout_sec=0.1)
        if not clouds:
            raise InputError(f"{topic} is not a file, and {subscriber.diagnose_missing_input()}")
        node.destroy_node()
        return clouds, motion_subscriber.motion_buffer.tf
    finally:
        rclpy.try_shutdown(context=context)
