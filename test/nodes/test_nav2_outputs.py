"""The segmenter's grid and scan over DDS, read by Nav2's rules with the shipped parameters."""

import numpy as np
import pytest
import yaml

pytest.importorskip("rclpy", reason="rclpy is not installed; it has no build for Python 3.15")

from ros_rig import make_fresh_cloud_message, open_rig
from terrain_scenes import make_pose, simulate

from pt3_perception.core.poses import transform_points
from pt3_perception.core.scan import Scan
from pt3_perception.core.terrain import FREE, OCCUPIED, UNKNOWN
from pt3_perception.io.clouds.cloud import make_header
from pt3_perception.io.ros import messages, topics
from pt3_perception.nodes.ros_messages import make_ros_message
from pt3_perception.simulation import yard

# The robot is 40 m above the odometry's origin, on a slope.
ODOM_FROM_BASE = make_pose(25, 40, yaw=0.7, pitch_degrees=-4)
BASE_FROM_SENSOR = make_pose(z=1)
SOLIDS = [
    yard.make_block(-5, 0, (0.5, 2, 0.4)),
    yard.make_block(0, -6, (3, 1, 0.3), 2.3),
    *yard.make_dock(4, 1.2),
]


def get_marked_points(scan, layer):
    """The odom positions that an ObstacleLayer marks: its defaults, height and range filters."""
    source, ranges = layer[layer["observation_sources"]], np.array(scan.ranges)
    if source.get("inf_is_valid"):
        ranges[np.isposinf(ranges)] = scan.range_max - 1e-4
    angles = scan.angle_min + scan.angle_increment * np.arange(len(ranges))
    xyz = ranges[:, None] * np.column_stack([np.cos(angles), np.sin(angles), 0 * angles])
    xyz = transform_points(ODOM_FROM_BASE, xyz)
    is_marked = (ranges >= scan.range_min) & (ranges < source.get("obstacle_max_range", 2.5))
    for parameters, default_max in ((source, 0.0), (layer, 2.0)):
        is_marked &= xyz[:, 2] >= parameters.get("min_obstacle_height", 0.0)
        is_marked &= xyz[:, 2] <= parameters.get("max_obstacle_height", default_max)
    return xyz[is_marked]


def get_static_layer_values(grid, x_range, y_range):
    """A StaticLayer's cells over a rectangle of the base frame. It ignores the origin's yaw."""
    x, y = np.mgrid[slice(*x_range, 0.05), slice(*y_range, 0.05)].reshape(2, -1)
    xy = transform_points(ODOM_FROM_BASE, np.column_stack([x, y, 0 * x]))[:, :2]
    origin = grid.info.origin.position
    columns, rows = ((xy - (origin.x, origin.y)) / grid.info.resolution).astype(int).T
    return np.reshape(grid.data, (grid.info.height, grid.info.width))[rows, columns]


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """The last grid, scan and diagnostics, after three scans with mud on the sensor's left."""
    with open_rig(tmp_path_factory.mktemp("nav2")) as rig:
        rig.start_process("segmenter", input_timeout=600.0)
        rig.subscribe(topics.OCCUPANCY_GRID, topics.LASER_SCAN, topics.DIAGNOSTICS)
        publishers = [rig.create_publisher(topic) for topic in (topics.INPUT, topics.TF_STATIC)]
        rig.wait_until(lambda: all(publisher.get_subscription_count() for publisher in publishers))
        rig.wait_until(lambda: "ready" in rig.read_log("segmenter"))
        links = (("odom", "base_link", ODOM_FROM_BASE), ("base_link", "lidar", BASE_FROM_SENSOR))
        transforms = [
            messages.make_transform_stamped(make_header(0, parent), child, pose)
            for parent, child, pose in links
        ]
        publishers[1].publish(make_ros_message(topics.TF.message_type, {"transforms": transforms}))
        rig.spin_for()
        received = rig.received_messages
        for index in range(3):
            xyz = simulate(SOLIDS, BASE_FROM_SENSOR, scan_index=index)[0].xyz
            ranges = np.linalg.norm(xyz, axis=1, keepdims=True)
            xyz = np.where(
                xyz[:, 1:2] > 0.85 * np.hypot(*xyz.T[:2])[:, None], 0.08 * xyz / ranges, xyz
            )
            publishers[0].publish(make_fresh_cloud_message(Scan(xyz)))
            rig.wait_until(lambda index=index: len(received[topics.LASER_SCAN]) > index)
        rig.wait_until(lambda: len(received[topics.OCCUPANCY_GRID]) == 3)
        rig.wait_until(lambda: "blocked" in str(received[topics.DIAGNOSTICS]))
        return {topic: values[-1] for topic, values in received.items()}


@pytest.fixture(scope="module")
def costmaps(repository_root):
    document = yaml.safe_load((repository_root / "config/nav2_costmaps.yaml").read_text())
    return {name: section[name]["ros__parameters"] for name, section in document.items()}


@pytest.mark.parametrize("name", ["local_costmap", "global_costmap"])
def test_obstacle_layer_marks_block_and_dock_on_a_hill(outputs, costmaps, name):
    scan, layer = outputs[topics.LASER_SCAN], costmaps[name]["scan_layer"]
    assert (scan.header.frame_id, layer["scan"]["topic"]) == ("base_link", topics.LASER_SCAN.name)
    assert round((scan.angle_max - scan.angle_min) / scan.angle_increment) == len(scan.ranges) - 1
    x, y, _ = transform_points(np.linalg.inv(ODOM_FROM_BASE), get_marked_points(scan, layer)).T
    is_block, is_dock = np.abs(x + 5) < 0.5, np.abs(x - 4) < 1.5
    assert np.sum(is_block & (np.abs(y) < 1)) > 30
    assert np.sum(is_dock & (np.abs(y) < 1)) > 30
    assert (is_block | is_dock).all()
    assert np.isnan(scan.ranges[520:560]).all()  # so nothing is cleared behind the mud
    default_layer = {key: value for key, value in layer.items() if "height" not in key}
    assert not len(get_marked_points(scan, default_layer))


def test_static_layer_has_free_occupied_and_unknown_cells(outputs, costmaps):
    grid, costmap = outputs[topics.OCCUPANCY_GRID], costmaps["local_costmap"]
    assert costmap["terrain_layer"]["map_topic"] == topics.OCCUPANCY_GRID.name
    assert (
        costmap["terrain_layer"]["map_subscribe_transient_local"] == topics.OCCUPANCY_GRID.latched
    )
    assert grid.header.frame_id == costmap["global_frame"]
    assert grid.info.origin.orientation.w == 1
    assert grid.info.width * grid.info.resolution >= costmap["width"]
    assert OCCUPIED in get_static_layer_values(grid, (-5, -4.6), (-0.5, 0.5))
    assert OCCUPIED in get_static_layer_values(grid, (3.6, 4.2), (-0.5, 0.5))
    assert FREE not in get_static_layer_values(grid, (4.2, 10), (-2, 2))
    assert (get_static_layer_values(grid, (-1, 1), (-8, -2.5)) == FREE).all()  # under the bridge
    assert (get_static_layer_values(grid, (-1, 1), (3, 9)) == UNKNOWN).all()
