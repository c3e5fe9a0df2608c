"""Differences between two messages of one topic. A type with no measure is compared by value."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, SupportsInt

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import invert_transform, transform_points
from pt3_perception.evaluation.comparison.boxes import BoxComparison
from pt3_perception.evaluation.comparison.changes import (
    Change,
    ChangeTotals,
    LimitName,
    Output,
    compute_pose_change,
)
from pt3_perception.evaluation.comparison.scans import SAME_POINT_DISTANCE
from pt3_perception.evaluation.metrics.point_matching import match_points
from pt3_perception.io.clouds.cloud import Cloud
from pt3_perception.io.results.recorded_topics import parse_detections
from pt3_perception.io.ros import topics
from pt3_perception.io.ros.tf_buffer import parse_pose


@dataclass(frozen=True)
class _Tolerances:
    """Each is well above the noise between devices, and below what a planner would notice."""

    value: float = 0.01
    """Of a number of unknown meaning: absolute, and relative to its magnitude."""
    point_value: float = 0.1
    """The same for a point's field, such as its confidence."""
    map_distance: float = 0.5
    """Meters between two points of a map, whose voxels move with its poses."""
    beam_range: float = 0.2
    """Meters, of a LaserScan's range."""
    speed: float = 0.5
    """m/s or rad/s, of a twist's component."""
    variance_ratio: float = 4.0
    """Twice the standard deviation."""


_TOLERANCES = _Tolerances()
_OUTPUTS_BY_NAMESPACE: dict[str, Output] = {
    "segmenter": "obstacles",
    "detector": "boxes",
    "localizer": "poses",
    "tf": "poses",
}
_LIMITS_BY_OUTPUT: dict[Output, LimitName] = {
    "labels": "labels",
    "obstacles": "obstacles",
    "boxes": "boxes",
    "poses": "other",
    "other": "other",
}
_COMPARED_POINT_FIELDS = {"x", "y", "z", "label", "rgb"}  # by position, or as the scan's labels


class TopicComparison:
    """Adds the differences between the messages of `topic` to `totals`."""

    def __init__(self, topic: str, totals: ChangeTotals, *, is_new: bool) -> None:
        """`is_new` if only B has the topic, as after an upgrade, which is no regression."""
        self._topic, self._totals, self._is_new = topic, totals, is_new
        self._output = _OUTPUTS_BY_NAMESPACE.get(topic.split("/")[1], "other")
        if topic in (topics.POINTS.name, topics.CLASSES.name):
            self._output = "labels"
        self._box_comparison = BoxComparison(totals, f"{topic}: ")

    def add_presence(self, *, is_paired: bool) -> None:
        key = f"{self._topic}: messages in only one run (%)"
        change = Change(key, self._output, None if self._is_new else "answers")
        self._totals.add_count(change, not is_paired, 1)

    def add(self, a: Any, b: Any) -> None:
        """Add two rosbags messages with one stamp and frame."""
        methods: dict[str, Callable[[Any, Any], None]] = {
            "sensor_msgs/msg/PointCloud2": self._add_clouds,
            "sensor_msgs/msg/LaserScan": self._add_laser_scans,
            "nav_msgs/msg/OccupancyGrid": self._add_grids,
            "nav_msgs/msg/Odometry": self._add_pose_estimates,
            "geometry_msgs/msg/PoseWithCovarianceStamped": self._add_pose_estimates,
            "geometry_msgs/msg/TransformStamped": self._add_transforms,
            "vision_msgs/msg/Detection3DArray": self._add_detections,
        }
        method = methods.get(a.__msgtype__) if a.__msgtype__ == b.__msgtype__ else None
        if method:
            method(a, b)
        else:
            self._add_count("messages changed", is_different(a, b), 1)

    def _add_count(self, name: str, changed_count: SupportsInt, count: SupportsInt) -> None:
        limit = _LIMITS_BY_OUTPUT[self._output]
        change = Change(f"{self._topic}: {name} (%)", self._output, limit)
        self._totals.add_count(change, int(changed_count), int(count))

    def _add_clouds(self, a: Any, b: Any) -> None:
        clouds = Cloud.from_message(a), Cloud.from_message(b)
        (a_xyz, a_points), (b_xyz, b_points) = (
            (cloud.scan.xyz[cloud.scan.valid], cloud.points.ravel()[cloud.scan.valid])
            for cloud in clouds
        )
        distance = _TOLERANCES.map_distance if self._output == "poses" else SAME_POINT_DISTANCE
        a_indices = match_points(a_xyz, b_xyz, distance)
        is_common = a_indices >= 0
        if self._topic != topics.POINTS.name:  # its points are the input's
            unmatched_count = (~is_common).sum() + (match_points(b_xyz, a_xyz, distance) < 0).sum()
            self._add_count("points in only one run", unmatched_count, len(a_xyz) + len(b_xyz))
        # A field that B lacks has changed, unless B merges LiDARs that do not all have it.
        names = set(a_points.dtype.names or ()), set(b_points.dtype.names or ())
        is_same_input = len(a_points) == len(b_points)
        all_names = names[0] if is_same_input else names[0] & names[1]
        for name in sorted(all_names - _COMPARED_POINT_FIELDS):
            changed_count = count = int(is_common.sum())
            if name in names[1]:
                values = a_points[name][a_indices[is_common]], b_points[name][is_common]
                is_changed = _find_changed_values(*values, _TOLERANCES.point_value)
                changed_count = int(is_changed.reshape(count, -1 if count else 1).any(axis=1).sum())
                if values[0].dtype.itemsize == 1 and max(v.max(initial=0) for v in values) <= 1:
                    count = int(np.count_nonzero(values[0] | values[1]))  # a mask may be sparse
            self._add_count(f"`{name}` changed", changed_count, count)

    def _add_laser_scans(self, a: Any, b: Any) -> None:
        changed_count = count = max(len(a.ranges), len(b.ranges))
        layouts = [(len(x.ranges), x.angle_min, x.angle_increment) for x in (a, b)]
        if np.allclose(layouts[0], layouts[1]):
            is_equal = np.isclose(a.ranges, b.ranges, 0, _TOLERANCES.beam_range, equal_nan=True)
            changed_count = count - int(is_equal.sum())
        self._add_count("ranges changed", changed_count, count)

    def _add_grids(self, a: Any, b: Any) -> None:
        """Occupied cells are counted apart, since they are few among the free ones."""
        for first, second in ((a, b), (b, a)):
            values, other_values = np.asarray(first.data), _sample_grid(second, first)
            is_changed = _find_changed_values(values / 100, other_values / 100, 0.1)
            is_changed |= (values < 0) != (other_values < 0)
            for name, mask in (("occupied", values >= 50), ("free", (values >= 0) & (values < 50))):
                self._add_count(f"{name} cells changed", (is_changed & mask).sum(), mask.sum())

    def _add_pose_estimates(self, a: Any, b: Any) -> None:
        self._add_poses(*(_parse_pose_message(x.pose.pose) for x in (a, b)))
        is_changed = _is_covariance_changed(a.pose.covariance, b.pose.covariance)
        self._add_count("covariances changed", is_changed, 1)
        if hasattr(a, "twist"):
            twists = [
                [getattr(v, axis) for v in (x.linear, x.angular) for axis in "xyz"]
                for x in (a.twist.twist, b.twist.twist)
            ]
            is_changed = not np.allclose(twists[0], twists[1], 0, _TOLERANCES.speed)
            is_changed |= _is_covariance_changed(a.twist.covariance, b.twist.covariance)
            self._add_count("twists changed", is_changed, 1)

    def _add_transforms(self, a: Any, b: Any) -> None:
        self._add_poses(
            *(parse_pose(x.transform.translation, x.transform.rotation) for x in (a, b))
        )

    def _add_poses(self, a: Array | None, b: Array | None) -> None:
        distance = angle = 0.0 if a is b else np.inf  # `is`: both are invalid
        if a is not None and b is not None:
            distance, angle = compute_pose_change(a, b)
        prefix = f"{self._topic}: greatest"
        self._totals.add_maximum(Change(f"{prefix} gap (m)", self._output, "pose"), distance)
        angle_change = Change(f"{prefix} angle (degrees)", self._output, "angle")
        self._totals.add_maximum(angle_change, angle)

    def _add_detections(self, a: Any, b: Any) -> None:
        self._box_comparison.add(*(parse_detections(x, np.eye(4), self._topic) for x in (a, b)))


def _parse_pose_message(pose: Any) -> Array | None:
    return parse_pose(pose.position, pose.orientation)


def _is_covariance_changed(a: Array, b: Array) -> bool:
    variances = np.array([a, b]).reshape(2, 6, 6).diagonal(axis1=1, axis2=2)
    max_variances = _TOLERANCES.variance_ratio * variances.min(axis=0) + _TOLERANCES.value**2
    return not (variances.max(axis=0) <= max_variances).all()


def _sample_grid(grid: Any, query_grid: Any) -> Array:
    """The values of the OccupancyGrid `grid` at the cell centers of `query_grid`; -1 outside."""
    info, query_info = grid.info, query_grid.info
    frame_from_grid, frame_from_query = (_parse_pose_message(i.origin) for i in (info, query_info))
    values = np.full(len(query_grid.data), -1, np.int8)
    if frame_from_grid is None or frame_from_query is None:
        return values
    rows, columns = np.divmod(np.arange(len(values)), max(query_info.width, 1))
    centers = np.column_stack([columns + 0.5, rows + 0.5, 0 * rows]) * query_info.resolution
    positions = transform_points(invert_transform(frame_from_grid) @ frame_from_query, centers)
    x, y = np.floor(positions[:, :2] / info.resolution).astype(int).T
    is_inside = (x >= 0) & (x < info.width) & (y >= 0) & (y < info.height)
    values[is_inside] = np.asarray(grid.data)[(y * info.width + x)[is_inside]]
    return values


def _find_changed_values(a: Array, b: Array, tolerance: float) -> Array:
    """Elementwise: integers must be equal, and floats within `tolerance`, absolute or relative."""
    if a.dtype.kind != "f" and b.dtype.kind != "f":
        return np.asarray(a != b)
    return np.asarray(~np.isclose(a, b, tolerance, tolerance, equal_nan=True))


def is_different(a: Any, b: Any) -> bool:
    """Whether any field of two rosbags messages differs, at any depth. Headers are not compared."""
    if is_dataclass(a) and is_dataclass(b):
        return any(
            is_different(getattr(a, field.name), getattr(b, field.name, None))
            for field in fields(a)
            if field.name != "header"
        )
    if isinstance(a, list) and isinstance(b, list):
        return len(a) != len(b) or any(map(is_different, a, b))
    if isinstance(a, np.ndarray | float) and isinstance(b, np.ndarray | float):
        return np.shape(a) != np.shape(b) or bool(
            _find_changed_values(np.asarray(a), np.asarray(b), _TOLERANCES.value).any()
        )
    return type(a) is not type(b) or bool(a != b)
