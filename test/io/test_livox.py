"""Livox's CustomMsg, against rosbags' serializers."""

import numpy as np
import pytest
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

import pt3_perception as pt3
from pt3_perception.io.clouds.livox import LIVOX_TYPES, decode_livox, is_livox_type

STAMP_NS = 1_700_000_000_123_456_789
DEFINITIONS = {
    "CustomPoint": "uint32 offset_time\nfloat32 x\nfloat32 y\nfloat32 z\n"
    "uint8 reflectivity\nuint8 tag\nuint8 line",
    "CustomMsg": "std_msgs/Header header\nuint64 timebase\nuint32 point_num\nuint8 lidar_id\n"
    "uint8[3] rsvd\nCustomPoint[] points",
}


@pytest.fixture(scope="module")
def serialize():
    store = get_typestore(Stores.ROS2_JAZZY)
    for name, definition in DEFINITIONS.items():
        store.register(get_types_from_msg(definition, f"livox_ros_driver2/msg/{name}"))

    def serialize_message(encoding, frame="livox", point_count=11, stamp_ns=STAMP_NS):
        types, message_type = store.types, LIVOX_TYPES[0]
        stamp = types["builtin_interfaces/msg/Time"](*divmod(stamp_ns, 10**9))
        points = [
            types["livox_ros_driver2/msg/CustomPoint"](10**7 * i, i + 1, -i, 0.5, 20 * i, 16, i % 4)
            for i in range(point_count)
        ]
        header, reserved = types["std_msgs/msg/Header"](stamp, frame), np.zeros(3, "u1")
        message = types[message_type](header, STAMP_NS, point_count, 1, reserved, points)
        data = store.serialize_cdr(message, message_type, little_endian=encoding != "big")
        return bytes(store.cdr_to_ros1(data, message_type) if encoding == "ros1" else data)

    return serialize_message


@pytest.mark.parametrize("encoding", ["little", "big", "ros1"])
def test_message_decodes_at_any_alignment(serialize, encoding):
    index = np.arange(11)
    for frame in ("f" * length for length in range(9)):
        cloud = decode_livox(serialize(encoding, frame), is_ros1=encoding == "ros1")
        assert (cloud.stamp_ns, cloud.frame) == (STAMP_NS, frame)
        assert cloud.scan.xyz.tolist() == [[i + 1, -i, 0.5] for i in range(11)]
        np.testing.assert_array_equal(cloud.scan.intensity, 20 * index)
        np.testing.assert_array_equal(cloud.points["line"][0], index % 4)
        np.testing.assert_allclose(cloud.scan.time, index / 100, atol=1e-7)
    empty = decode_livox(serialize(encoding, point_count=0), is_ros1=encoding == "ros1")
    assert not len(empty.scan)


@pytest.mark.parametrize(
    ("stamp_ns", "expected_stamp_ns", "start"),
    [(STAMP_NS + 10**8, STAMP_NS + 10**8, -0.1), (0, STAMP_NS, 0), (5 * 10**9, 5 * 10**9, 0)],
)
def test_times_follow_the_timebase(serialize, stamp_ns, expected_stamp_ns, start):
    scan = decode_livox(serialize("little", stamp_ns=stamp_ns)).scan
    assert scan.stamp_ns == expected_stamp_ns
    np.testing.assert_allclose(scan.time, start + np.arange(11) / 100, atol=1e-7)


@pytest.mark.parametrize("encoding", ["little", "ros1"])
def test_truncated_message_is_rejected(serialize, encoding):
    data = serialize(encoding)
    for length in range(len(data)):
        with pytest.raises(pt3.InputError, match="Livox message"):
            decode_livox(data[:length], is_ros1=encoding == "ros1")


def test_type_names():
    assert all(map(is_livox_type, (*LIVOX_TYPES, "livox_ros_driver/CustomMsg")))
    assert not any(map(is_livox_type, ("robot/msg/CustomMsg", "livox_ros_driver/CustomPoint")))
