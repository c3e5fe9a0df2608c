"""The topics that the nodes subscribe to and publish, and that `pt3 run` records."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple


class Topic(NamedTuple):
    """A default topic name, its message type, and its QoS: `latched` is transient local."""

    name: str
    message_type: str
    latched: bool = False
    depth: int = 5

    @property
    def private_name(self) -> str:
        """The name as `~/...`, so that it follows the node's name and namespace."""
        node, _, name = self.name[1:].partition("/")
        return f"~/{name}" if name and node else self.name


_CLOUD_TYPE = "sensor_msgs/msg/PointCloud2"

INPUT = Topic("/points", _CLOUD_TYPE)
WHEEL_ODOMETRY = Topic("/odom", "nav_msgs/msg/Odometry", depth=50)
IMU = Topic("/imu", "sensor_msgs/msg/Imu", depth=200)
GNSS = Topic("/gps/fix", "sensor_msgs/msg/NavSatFix")

POINTS = Topic("/segmenter/points", _CLOUD_TYPE)
GROUND = Topic("/segmenter/ground", _CLOUD_TYPE)
OBSTACLES = Topic("/segmenter/obstacles", _CLOUD_TYPE)
OCCUPANCY_GRID = Topic("/segmenter/occupancy_grid", "nav_msgs/msg/OccupancyGrid")
LASER_SCAN = Topic("/segmenter/scan", "sensor_msgs/msg/LaserScan")
CLASSES = Topic("/segmenter/classes", "vision_msgs/msg/LabelInfo", latched=True, depth=1)
LEGEND = Topic("/segmenter/legend", "visualization_msgs/msg/MarkerArray", latched=True, depth=1)

DETECTIONS = Topic("/detector/detections", "vision_msgs/msg/Detection3DArray")
TRACKS = Topic("/detector/tracks", "vision_msgs/msg/Detection3DArray")
VELOCITIES = Topic("/detector/velocities", "sensor_msgs/msg/MultiDOFJointState")
MARKERS = Topic("/detector/markers", "visualization_msgs/msg/MarkerArray")
TRACKED_OBJECTS = Topic("/detector/tracked_objects", "autoware_perception_msgs/msg/TrackedObjects")
PREDICTED_OBJECTS = Topic(
    "/detector/predicted_objects", "autoware_perception_msgs/msg/PredictedObjects"
)
AUTOWARE_TOPICS = TRACKED_OBJECTS, PREDICTED_OBJECTS
"""The detector node has these where their package is installed. They are not recorded."""

POSE = Topic("/localizer/pose", "geometry_msgs/msg/PoseWithCovarianceStamped")
ODOMETRY = Topic("/localizer/odometry", "nav_msgs/msg/Odometry")
FUSED_ODOMETRY = Topic("/localizer/fused_odometry", "nav_msgs/msg/Odometry", depth=50)
PATH = Topic("/localizer/path", "nav_msgs/msg/Path", latched=True, depth=1)
MAP = Topic("/localizer/map", _CLOUD_TYPE, latched=True, depth=1)
MAP_PREVIEW = Topic("/localizer/map_preview", _CLOUD_TYPE, latched=True, depth=1)
STATE = Topic("/localizer/state", "std_msgs/msg/String", latched=True, depth=1)

TF = Topic("/tf", "tf2_msgs/msg/TFMessage", depth=100)
TF_STATIC = Topic("/tf_static", "tf2_msgs/msg/TFMessage", latched=True, depth=100)
DIAGNOSTICS = Topic("/diagnostics", "diagnostic_msgs/msg/DiagnosticArray")

PACKETS_HINT = "Raw packets must first be played through the sensor's driver"
"""Advice for a source that has no cloud topic."""

TOPICS_BY_NODE = {
    "segmenter": (CLASSES, POINTS, GROUND, OBSTACLES, OCCUPANCY_GRID, LASER_SCAN, LEGEND),
    "detector": (DETECTIONS, TRACKS, VELOCITIES, MARKERS),
    "localizer": (STATE, POSE, ODOMETRY, FUSED_ODOMETRY, PATH, MAP, MAP_PREVIEW, TF),
}
"""Each node's outputs. `is_output_topic` recognizes a node by the first one."""


def is_output_topic(name: str, all_names: Collection[str]) -> bool:
    """Whether `name` is an output of one of these nodes, under any node name and namespace."""
    node, _, base_name = name.rpartition("/")
    return any(
        f"{node}/{identifying_topic.name.rpartition('/')[2]}" in all_names
        and f"~/{base_name}" in (topic.private_name for topic in other_topics)
        for identifying_topic, *other_topics in TOPICS_BY_NODE.values()
    )
