"""TF lookups, and the transforms that the localizer publishes (REP 105)."""

from contextlib import suppress

import numpy as np
import pytest

import pt3_perception as pt3
from pt3_perception.core.poses import invert_transform, make_yaw_transform
from pt3_perception.core.settings.inputs import FrameSettings
from pt3_perception.io.clouds.cloud import make_header
from pt3_perception.io.ros import messages
from pt3_perception.io.ros.frames import SensorFrames
from pt3_perception.io.ros.message_types import build_rosbags_message
from pt3_perception.io.ros.tf_buffer import TransformBuffer

MESSAGE_TYPE = "geometry_msgs/msg/TransformStamped"
BASE_FROM_LIDAR = make_yaw_transform(0.4, (1, 0, 1.7))
MAP_FROM_LIDAR = make_yaw_transform(2.0, (30, 40, 1.7))
ODOM_FROM_LIDAR = make_yaw_transform(0.1, (5, 0, 0))
FIX = pt3.Fix(
    "dead_reckoning", None, None, ODOM_FROM_LIDAR, np.eye(6), predicted_transform=MAP_FROM_LIDAR
)


def make_buffer(*links):
    """Build a buffer from (parent, child, pose, stamp_ns) links. A stamp of None is static."""
    buffer = TransformBuffer()
    for parent, child, pose, stamp_ns in links:
        values = messages.make_transform_stamped(make_header(stamp_ns or 0, parent), child, pose)
        buffer.add_message(build_rosbags_message(MESSAGE_TYPE, values), static=stamp_ns is None)
    return buffer


def publish_transforms(buffer, **settings):
    """Add the localizer's transforms to `buffer`, and return their (parent, child) frames."""
    published = []
    with suppress(pt3.InputError):
        for values in SensorFrames(
            buffer, FrameSettings(**settings), "lidar", 10**9
        ).make_transforms(FIX):
            published.append(build_rosbags_message(MESSAGE_TYPE, values))  # noqa: PERF401
    for stamped in published:
        buffer.add_message(stamped, static=False)
    return [(stamped.header.frame_id, stamped.child_frame_id) for stamped in published]


LIDAR_LINK = ("base_link", "lidar", BASE_FROM_LIDAR, None)


@pytest.mark.parametrize(
    ("links", "expected"),
    [
        ([], [("odom", "lidar")]),
        ([LIDAR_LINK], [("odom", "base_link")]),
        (
            [LIDAR_LINK, ("/footprint", "base_link", make_yaw_transform(0, (0, 0, 0.3)), None)],
            [("odom", "footprint")],
        ),
        ([LIDAR_LINK, ("odom", "base_link", make_yaw_transform(1, (7, 8, 0)), 10**9)], []),
    ],
)
def test_published_transforms_connect_map_to_sensor_with_unique_parents(links, expected):
    buffer = make_buffer(*links)
    assert publish_transforms(buffer) == [*expected, ("map", "odom")]
    np.testing.assert_allclose(buffer.lookup("map", "lidar", 10**9, 0.2), MAP_FROM_LIDAR, atol=1e-9)


def test_map_to_odom_is_not_published_on_conflict_or_stale_odometry():
    assert (
        publish_transforms(make_buffer(LIDAR_LINK, ("map", "base_link", BASE_FROM_LIDAR, 10**9)))
        == []
    )
    assert (
        publish_transforms(make_buffer(LIDAR_LINK, ("odom", "base_link", BASE_FROM_LIDAR, 10**8)))
        == []
    )
    assert publish_transforms(
        make_buffer(LIDAR_LINK, ("world", "odom", BASE_FROM_LIDAR, None))
    ) == [("odom", "base_link")]
    assert publish_transforms(make_buffer(LIDAR_LINK), publish_odom_tf="never") == []


def test_lookup_interpolates_and_ignores_cycles():
    buffer = make_buffer(
        ("a", "b", make_yaw_transform(0), 10),
        ("a", "b", make_yaw_transform(1, (4, 0, 0)), 50),
        ("b", "a", BASE_FROM_LIDAR, None),
    )
    np.testing.assert_allclose(
        buffer.lookup("b", "a", 20, 0),
        invert_transform(make_yaw_transform(0.25, (1, 0, 0))),
        atol=1e-9,
    )
    assert buffer.lookup("a", "c", 20, 0) is None


def test_transforms_are_inserted_in_any_order():
    stamps_ns = np.random.default_rng(0).permutation(30) * 10**8
    links = [
        ("a", "b", make_yaw_transform(0, ((ns / 1e9) ** 2, 0, 0)), int(ns)) for ns in stamps_ns
    ]
    buffer = make_buffer(*links, ("a", "b", np.eye(4), 10**15), ("a", "b", np.eye(4), 31 * 10**8))
    for ns in stamps_ns.tolist():
        assert buffer.lookup("a", "b", ns, 0)[0, 3] == pytest.approx((ns / 1e9) ** 2)


def test_nothing_is_published_until_the_mounting_links_sensor_and_base():
    buffer = make_buffer(("odom", "base_link", make_yaw_transform(1, (7, 8, 0)), 10**9))
    assert publish_transforms(buffer) == []
    assert not SensorFrames(buffer, FrameSettings(), "lidar", 10**9).has_base
    buffer.set_transform("base_link", "lidar", 0, BASE_FROM_LIDAR, static=True)
    assert publish_transforms(buffer) == [("map", "odom")]


@pytest.mark.parametrize(
    ("base", "odom", "settings", "expected"),
    [
        ("r/base_link", "r/odom", {}, [("map", "r/odom")]),
        ("r_base_link", "r_odom", {}, [("map", "r_odom")]),
        (
            "r/base_link",
            None,
            {"frame_prefix": "r"},
            [("r/odom", "r/base_link"), ("map", "r/odom")],
        ),
        ("chassis", "wheels", {}, [("odom", "wheels"), ("map", "odom")]),
    ],
)
def test_base_is_found_under_other_names(base, odom, settings, expected):
    odometry_links = [(odom, base, make_yaw_transform(1, (7, 8, 0)), 10**9)] if odom else []
    buffer = make_buffer((base, "lidar", BASE_FROM_LIDAR, None), *odometry_links)
    assert SensorFrames(buffer, FrameSettings(**settings), "lidar", 10**9).base_frame == base
    assert publish_transforms(buffer, **settings) == expected
    np.testing.assert_allclose(buffer.lookup("map", "lidar", 10**9, 0.2), MAP_FROM_LIDAR, atol=1e-9)


def test_prefixed_robot_never_joins_another_robots_tree():
    buffer = make_buffer(LIDAR_LINK, ("a/odom", "base_link", np.eye(4), 10**9))
    assert publish_transforms(buffer, frame_prefix="b/") == []
