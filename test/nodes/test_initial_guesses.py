"""GNSS fixes, `/initialpose` and dead reckoning, over DDS."""

import numpy as np
import pytest

pytest.importorskip("rclpy", reason="rclpy is not installed; it has no build for Python 3.15")

from repeated_halls import (
    FLOOR_HEIGHT,
    METERS_PER_DEGREE_EAST,
    PROJECTION,
    make_box,
    make_floor,
    make_pose,
    simulate_scan,
    write_scene_map,
)
from ros_rig import make_cloud_message, open_rig

from pt3_perception.io.ros import messages, topics
from pt3_perception.localization.maps.georeference import Georeference
from pt3_perception.nodes.ros_messages import make_ros_message


def test_node_is_guided_by_gnss_and_initial_pose_and_dead_reckons(tmp_path):
    """Three identical halls: two floors at x = 0, and one at x = 400."""
    halls = (0, 0), (0, FLOOR_HEIGHT), (400, 0)
    scene = [box for x, z in halls for box in make_floor(z, seed=1, x=x)]
    poses = [make_pose(x + offset, z + 1) for x, z in halls for offset in range(-16, 18, 4)]
    path = write_scene_map(
        tmp_path / "map.pcd", scene, poses, None, Georeference(PROJECTION, np.eye(4))
    )
    with open_rig(tmp_path) as rig:
        rig.start_process("localizer", map=path, wait_for_search=True, input_timeout=600.0)
        rig.subscribe(topics.POSE, topics.ODOMETRY, topics.STATE)
        publishers = cloud_publisher, gnss_publisher, pose_publisher = [
            rig.create_publisher(topic)
            for topic in (topics.INPUT, topics.GNSS, topics.POSE._replace(name="/initialpose"))
        ]
        rig.wait_until(lambda: all(publisher.get_subscription_count() for publisher in publishers))
        rig.wait_until(lambda: "ready" in rig.read_log("localizer"))
        rig.spin_for()

        def process_scan(solids, fix_x=None):
            scan, odometry = (
                simulate_scan(solids, make_pose(-5)),
                rig.received_messages[topics.ODOMETRY],
            )
            if fix_x is not None:
                fix = {
                    "header": messages.make_header(scan.stamp_ns, scan.frame),
                    "status": {"status": 0},
                    "latitude": 49.0,
                    "longitude": 8.0 + fix_x / METERS_PER_DEGREE_EAST,
                    "position_covariance": np.eye(3).ravel() * 4,
                    "position_covariance_type": 2,
                }
                gnss_publisher.publish(make_ros_message(topics.GNSS.message_type, fix))
            rig.spin_for(0.3)
            previous_count = len(odometry)
            cloud_publisher.publish(make_cloud_message(scan))
            rig.wait_until(lambda: len(odometry) > previous_count)

        def wait_for_pose(count):
            rig.wait_until(lambda: len(rig.received_messages[topics.POSE]) == count)
            position = rig.received_messages[topics.POSE][-1].pose.pose.position
            return position.x, position.z

        process_scan(scene, fix_x=397)
        assert wait_for_pose(1) == pytest.approx((395, 1), abs=0.1)
        initial_pose = {"pose": messages.make_pose(make_pose(-5.5, FLOOR_HEIGHT + 1))}
        message = {"header": messages.make_header(0, "map"), "pose": initial_pose}
        pose_publisher.publish(make_ros_message(topics.POSE.message_type, message))
        process_scan([*scene, make_box(0, 0, 0, 0.3, 0.3, 0.3)])
        assert wait_for_pose(2) == pytest.approx((-5, FLOOR_HEIGHT + 1), abs=0.1)
        walls = [make_box(-5, y, 0, 6, 0.1, 2.9) for y in (-2, 2.5)]
        process_scan(scene + walls + [make_box(x, 0, 0, 0.1, 5, 2.9) for x in (-8, -2)])
        rig.wait_until(lambda: rig.received_messages[topics.STATE][-1].data == "dead_reckoning")
        assert len(rig.received_messages[topics.POSE]) == 2
