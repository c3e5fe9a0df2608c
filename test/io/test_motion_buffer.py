"""The IMU samples, wheel motion and GNSS fix that a scan's context gets from messages."""

import numpy as np
import pytest
from odometry_scenes import BASE_FROM_LIDAR, START_NS, Rig, make_robot_messages, swing_by_hand

import pt3_perception as pt3
from pt3_perception.core.poses import invert_transform
from pt3_perception.io.clouds.cloud import make_header
from pt3_perception.io.ros import topics
from pt3_perception.io.ros.message_types import build_rosbags_message
from pt3_perception.io.ros.motion_buffer import MotionBuffer

RIG = Rig(swing_by_hand, gyro_bias=(0, 0, 0))
FIX = {
    "header": make_header(START_NS, "base_link"),
    "latitude": 49.0,
    "longitude": 8.4,
    "altitude": 112.0,
    "position_covariance": np.diag([1.0, 2, 3]).ravel(),
    "position_covariance_type": 2,
    "status": {"status": 0},
}


@pytest.fixture(scope="module")
def entries():
    return [e for e in make_robot_messages(RIG, 4, has_wheels=True) if e[0] != topics.INPUT]


def make_buffer(entries):
    buffer = MotionBuffer()
    for topic, values in entries:
        buffer.add_message(topic, build_rosbags_message(topic.message_type, values))
    return buffer


def make_context(entries, stamp_ms=207):
    stamps_ns = (START_NS + (stamp_ms + offset) * 10**6 for offset in (-100, 0, 50))
    return make_buffer(entries).fill_context(pt3.Context(), "lidar", "odom", *stamps_ns)


def test_context_has_motion_between_scans(entries):
    context = make_context(entries)
    expected = invert_transform(RIG.get_pose(0.107)) @ RIG.get_pose(0.207)
    np.testing.assert_allclose(context.motion, expected, atol=2e-3)
    np.testing.assert_allclose(context.turn, expected[:3, :3], atol=1e-3)
    np.testing.assert_allclose(context.imu.position, RIG.imu_position, atol=1e-9)
    assert context.imu.time[-2] < 0.05 <= context.imu.time[-1]


def test_context_depends_on_neither_arrival_order_nor_later_messages(entries):
    expected = make_context(entries[:80])
    actual = make_context(
        [entries[row] for row in np.random.default_rng(0).permutation(len(entries))]
    )
    np.testing.assert_array_equal(actual.motion, expected.motion)
    for name, values in vars(expected.imu).items():
        np.testing.assert_array_equal(getattr(actual.imu, name), values)


def test_buffer_covers_a_time_once_each_source_reaches_it_or_is_silent(entries):
    buffer = make_buffer(entries)
    assert [buffer.covers(START_NS + ms * 10**6) for ms in (400, 401, 901)] == [True, False, True]


def test_sources_without_tf_are_named(entries):
    assert make_context(entries[1:]).imu is None
    assert "from 'imu' to 'lidar'" in make_buffer(entries[1:]).describe_unusable_sources(
        "lidar", START_NS
    )


def test_context_has_fresh_gnss_fix(entries):
    fix = make_context([entries[0], (topics.GNSS, FIX)]).gnss
    assert (fix.latitude, fix.longitude, fix.altitude, fix.age) == (49, 8.4, 112, 0.207)
    np.testing.assert_array_equal(fix.covariance, np.diag([1, 2, 3]))
    np.testing.assert_allclose(fix.antenna, invert_transform(BASE_FROM_LIDAR)[:3, 3], atol=1e-9)
    assert make_context([(topics.GNSS, FIX)], stamp_ms=1600).gnss is None


@pytest.mark.parametrize(
    "changes",
    [{"status": {"status": -1}}, {"latitude": np.nan}, {"latitude": 0.0, "longitude": 0.0}],
)
def test_invalid_gnss_fix_is_ignored(changes):
    assert make_context([(topics.GNSS, FIX | changes)]).gnss is None


@pytest.mark.parametrize(
    "changes", [{"position_covariance_type": 0}, {"position_covariance": np.zeros(9)}]
)
def test_gnss_fix_without_covariance_is_not_taken_as_exact(changes):
    assert make_context([(topics.GNSS, FIX | changes)]).gnss.covariance[0, 0] == 25
