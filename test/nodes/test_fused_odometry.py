"""The fused odometry, with real rclpy over DDS."""

import numpy as np
import pytest

pytest.importorskip("rclpy", reason="rclpy is not installed; it has no build for Python 3.15")

from odometry_scenes import Rig, compute_fused_errors, make_robot_messages, swing_by_hand
from ros_rig import open_rig

from pt3_perception.io.clouds.cloud import get_stamp_ns
from pt3_perception.io.ros import topics
from pt3_perception.nodes.ros_messages import make_ros_message


def test_node_answers_each_imu_message_with_pose_and_tf(tmp_path):
    """In lockstep: an IMU message is answered before the next scan, or any later one, is sent."""
    sensors = Rig(swing_by_hand, is_spinning=True)
    with open_rig(tmp_path) as rig:
        rig.start_process("localizer", input_timeout=600.0)
        rig.subscribe(topics.FUSED_ODOMETRY, topics.ODOMETRY, topics.TF)
        publishers = {
            t: rig.create_publisher(t) for t in (topics.TF_STATIC, topics.IMU, topics.INPUT)
        }
        rig.wait_until(lambda: all(p.get_subscription_count() for p in publishers.values()))
        rig.wait_until(lambda: "ready" in rig.read_log("localizer"))
        rig.spin_for()
        fused, per_scan = (
            rig.received_messages[t] for t in (topics.FUSED_ODOMETRY, topics.ODOMETRY)
        )
        for topic, values in make_robot_messages(sensors, 12):
            publishers[topic].publish(message := make_ros_message(topic.message_type, values))
            if topic == topics.TF_STATIC:
                rig.spin_for(0.5)
            elif topic == topics.INPUT or len(per_scan) >= 2:
                answers, stamp_ns = (
                    per_scan if topic == topics.INPUT else fused,
                    get_stamp_ns(message),
                )
                rig.wait_until(lambda a=answers, s=stamp_ns: a and get_stamp_ns(a[-1]) == s)

        def get_link_stamps():
            links = (link for m in rig.received_messages[topics.TF] for link in m.transforms)
            return [get_stamp_ns(link) for link in links if link.child_frame_id == "base_link"]

        rig.wait_until(lambda: get_link_stamps()[-1] == get_stamp_ns(fused[-1]))
    assert set(np.diff([get_stamp_ns(message) for message in fused])) == {5 * 10**6}
    assert get_link_stamps()[2:] == list(map(get_stamp_ns, fused))
    errors = compute_fused_errors(sensors, fused[-120:], per_scan[8])[0]
    assert np.linalg.norm(errors, axis=1).max() < 0.05
