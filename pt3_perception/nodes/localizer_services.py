"""The localizer node's `initialpose` subscription, and its `relocalize` and `save_map` services."""

from __future__ import annotations

from contextlib import AbstractContextManager
from datetime import datetime
from pathlib import Path
from typing import Any

from geometry_msgs.msg import PoseWithCovarianceStamped
from rclpy.node import Node
from std_srvs.srv import Trigger

from pt3_perception.core.errors import InputError
from pt3_perception.io.ros.tf_buffer import parse_pose
from pt3_perception.localization.localizer import Localizer
from pt3_perception.localization.maps.map_format import write_points
from pt3_perception.runtime.pose_outputs import PoseOutputs


class LocalizerServices:
    """The callbacks run on an executor's thread, so they hold `pipeline_lock` between scans."""

    def __init__(
        self,
        node: Node,
        localizer: Localizer,
        pose_outputs: PoseOutputs,
        pipeline_lock: AbstractContextManager[Any],
    ) -> None:
        self._node, self._localizer = node, localizer
        self._pose_outputs, self._pipeline_lock = pose_outputs, pipeline_lock
        node.create_subscription(PoseWithCovarianceStamped, "initialpose", self._on_initial_pose, 1)
        node.create_service(Trigger, "~/relocalize", self._relocalize)
        node.create_service(Trigger, "~/save_map", self._save_map)

    def _on_initial_pose(self, message: Any) -> None:
        pose_message, frame = message.pose.pose, message.header.frame_id.lstrip("/")
        pose = parse_pose(pose_message.position, pose_message.orientation)
        try:
            if pose is None:
                raise InputError(
                    "pose requires finite values and a quaternion norm in (0.5, 2), "
                    f"got {pose_message}"
                )
            with self._pipeline_lock:
                self._localizer.relocalize(self._pose_outputs.convert_initial_pose(frame, pose))
        except InputError as error:
            self._node.get_logger().error(f"initialpose is ignored: {error}")

    def _relocalize(self, _: Any, response: Any) -> Any:
        with self._pipeline_lock:
            self._localizer.relocalize()
        response.success, response.message = True, "searching from the next scan"
        return response

    def _save_map(self, _: Any, response: Any) -> Any:
        response.message = "no map was built: the parameter `map` is set, or no scan has arrived"
        if self._localizer.builds_map and self._localizer.map_version:
            try:
                path = Path.cwd() / f"map-{datetime.now().astimezone():%Y%m%d-%H%M%S}.pcd"
                with self._pipeline_lock:
                    points = self._localizer.get_map_points()
                write_points(path, points)
                response.success, response.message = True, str(path)
            except OSError as error:
                response.message = str(error)
        return response
