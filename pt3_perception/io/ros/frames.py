"""The sensor's TF lookups, and the transforms that the localizer publishes (REP 105)."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import takewhile

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.core.pose_results import Fix
from pt3_perception.core.poses import invert_transform
from pt3_perception.core.settings.inputs import FrameSettings
from pt3_perception.io.clouds.cloud import make_header
from pt3_perception.io.ros import messages
from pt3_perception.io.ros.frame_names import matches_frame
from pt3_perception.io.ros.tf_buffer import TransformBuffer

_FLEET_HINT = "If that is another robot's, launch each with frame_prefix or namespaced_tf"


class SensorFrames:
    """The TF lookups for one scan, whose frame is `sensor_frame`.

    `map_frame`, `odom_frame` and `base_frame` are the configured ones, or those above the sensor
    that differ only by a prefix. If TF has no such base, it is the topmost frame that is fixed to
    the sensor.
    """

    def __init__(
        self, tf: TransformBuffer, settings: FrameSettings, sensor_frame: str, stamp_ns: int
    ) -> None:
        self._tf, self._settings = tf, settings
        self.sensor_frame, self.stamp_ns = sensor_frame, stamp_ns
        self.tolerance = settings.transform_tolerance
        self._chain = chain = tf.get_chain_to_root(sensor_frame)
        self.map_frame = self._resolve_frame(settings.map_frame, settings.map_frame)
        self.odom_frame = self._resolve_frame(
            settings.odom_frame, settings.add_prefix(settings.odom_frame)
        )
        world_frames = self.odom_frame, self.map_frame
        robot_frames = list(takewhile(lambda frame: frame not in world_frames, chain))
        robot_frames = robot_frames or [sensor_frame]
        self._robot_root, self._ancestors = robot_frames[-1], chain[len(robot_frames) :]
        self.base_frame = self._expected_base = self._resolve_frame(
            settings.base_frame, settings.add_prefix(settings.base_frame)
        )
        base_from_sensor = self.lookup_from_sensor(self.base_frame)
        self._has_expected_base = base_from_sensor is not None
        if base_from_sensor is None:
            moving_frames = (frame for frame in robot_frames if not tf.is_static(frame))
            self.base_frame = next(moving_frames, self._robot_root)
            base_from_sensor = self.lookup_from_sensor(self.base_frame)
        self.sensor_from_base = invert_transform(
            np.eye(4) if base_from_sensor is None else base_from_sensor
        )
        self.has_base = self._has_expected_base or self._expected_base not in tf.get_frames()
        """False if TF has the base but does not link it to the sensor, so its pose is unknown."""

    def _resolve_frame(self, name: str, prefixed_name: str) -> str:
        """`prefixed_name`, unless the sensor's tree has `name` only under another prefix."""
        chain = self._chain
        if self._tf.is_connected(prefixed_name, self.sensor_frame):
            return prefixed_name
        if self._settings.frame_prefix:  # any other prefix is another robot's
            return name if name in chain else prefixed_name
        if matches := [frame for frame in chain if matches_frame(frame, name)]:
            return matches[-1]
        prefix, separator, _ = chain[-1].rpartition("/")
        sibling = prefix + separator + name
        return sibling if prefix and sibling in self._tf.get_frames() else prefixed_name

    def resolve_frame(self, name: str) -> str:
        """The TF frame that a setting's `name` stands for, such as `robot/odom` for `odom`."""
        settings = self._settings
        standard_frames = {
            settings.map_frame: self.map_frame,
            settings.odom_frame: self.odom_frame,
            settings.base_frame: self._expected_base,
        }
        if name in standard_frames:
            return standard_frames[name]
        prefixed_name = settings.add_prefix(name)
        return prefixed_name if self._tf.is_connected(prefixed_name, self.sensor_frame) else name

    @property
    def leveled_base_from_sensor(self) -> Array:
        """`Context.base`. For a sensor that is fixed in `map` with no base, only the map's tilt."""
        if not self._has_expected_base and self._is_fixed_in_map:
            rotation = np.eye(4)
            map_from_sensor = self.lookup_from_sensor(self.map_frame)
            rotation[:3, :3] = (rotation if map_from_sensor is None else map_from_sensor)[:3, :3]
            return rotation
        return invert_transform(self.sensor_from_base)

    @property
    def _is_fixed_in_map(self) -> bool:
        links = takewhile(lambda frame: frame != self.map_frame, self._chain)
        return self.map_frame in self._ancestors and all(map(self._tf.is_static, links))

    @property
    def footprint_from_sensor(self) -> Array | None:
        """The 4x4 to REP 120's `base_footprint`, which is on the ground, if TF has that frame."""
        pose = self.lookup_from_sensor(self.base_frame.removesuffix("base_link") + "base_footprint")
        return self.lookup_from_sensor("base_footprint") if pose is None else pose

    @property
    def sensor_height(self) -> float | None:
        """The sensor's height (m) above `base_footprint`, if TF has that frame."""
        pose = self.footprint_from_sensor
        return None if pose is None else float(pose[2, 3])

    @property
    def external_odom_from_sensor(self) -> Array | None:
        """The 4x4 transform from another node's odometry, if that is used and available."""
        return self.lookup_from_sensor(self.odom_frame) if self.has_external_odom else None

    def get_odom_from_sensor(self, lidar_odometry: Array) -> Array | None:
        """Return `odom_from_sensor` as TF will have it after `make_transforms`, or None."""
        if self._find_conflict():
            return None
        return self.external_odom_from_sensor if self.has_external_odom else lidar_odometry

    @property
    def has_external_odom(self) -> bool:
        """Whether the transform from `odom_frame` is another node's, even if it is not linked."""
        mode = self._settings.publish_odom_tf
        is_published = bool(self._ancestors or self._tf.get_children(self.odom_frame))
        return mode == "never" or (mode == "auto" and is_published)

    @property
    def odometry_frame(self) -> str:
        """The LiDAR odometry's frame: `odom_frame`, plus `_lidar` if another node owns that."""
        return self.odom_frame + ("_lidar" if self.has_external_odom else "")

    def lookup_from_sensor(self, frame: str) -> Array | None:
        """Return the 4x4 transform from the sensor to `frame`, at the scan's stamp."""
        return self._tf.lookup(frame, self.sensor_frame, self.stamp_ns, self.tolerance)

    def get_odom_child(self) -> tuple[str, Array] | None:
        """The frame that the localizer links to `odom`, and its 4x4 `sensor_from_frame`.

        None if the localizer must not publish that link.
        """
        if self.has_external_odom or self._find_conflict():
            return None
        if (root_from_sensor := self.lookup_from_sensor(self._robot_root)) is None:
            return None
        return self._robot_root, invert_transform(root_from_sensor)

    def _find_conflict(self) -> str:
        """Why the localizer can publish no transform at all; empty if it can."""
        sensor_frame, map_frame = self.sensor_frame, self.map_frame
        if sensor_frame in (self.odom_frame, map_frame, ""):
            return f"scans must be in a frame on the robot, not {sensor_frame!r}"
        if self._ancestors[:1] == [map_frame]:
            hint = ". A fixed sensor needs no localizer" if self._is_fixed_in_map else ""
            return f"another node publishes {map_frame} to {self._robot_root}{hint}"
        odom_frames = [f for f in self._chain[1:] if matches_frame(f, self._settings.odom_frame)]
        if odom_frames and self.odom_frame not in odom_frames:
            return (
                f"{sensor_frame} is in the tree of another robot's {odom_frames[0]}: give each "
                "robot's frames its own frame_prefix, or use namespaced_tf"
            )
        if not self.has_base:
            return (
                f"{sensor_frame} has no transform to base_frame {self._expected_base}: publish the "
                "sensor's mounting"
            )
        return ""

    def make_transforms(self, fix: Fix) -> Iterator[messages.MessageDict]:
        """Yield `odom` to the robot's root, unless it is external, and then `map` to `odom`.

        Raises InputError at the first transform that conflicts with the tree or lacks an input.
        Those already yielded are safe to publish.
        """
        odom_frame, map_frame, tolerance = self.odom_frame, self.map_frame, self.tolerance
        if conflict := self._find_conflict():
            raise InputError(f"no TF: {conflict}")
        odom_from_sensor = self.external_odom_from_sensor
        if odom_child := self.get_odom_child():
            (root_frame, sensor_from_root), odom_from_sensor = odom_child, fix.odometry
            header = make_header(self.stamp_ns, odom_frame)
            yield messages.make_transform_stamped(
                header, root_frame, fix.odometry @ sensor_from_root
            )
        if len(self._tf.get_chain_to_root(odom_frame)) > 1:
            raise InputError(
                f"no {map_frame} to {odom_frame}: another node gives {odom_frame} a parent. "
                + _FLEET_HINT
            )
        if odom_from_sensor is None:
            raise InputError(
                f"no {map_frame} to {odom_frame}: TF has no {odom_frame} to {self.sensor_frame} "
                f"within transform_tolerance ({tolerance} s) of the scan"
            )
        if fix.predicted_transform is not None:  # also while dead reckoning
            postdated_header = make_header(self.stamp_ns + round(tolerance * 1e9), map_frame)
            yield messages.make_transform_stamped(
                postdated_header,
                odom_frame,
                fix.predicted_transform @ invert_transform(odom_from_sensor),
            )
