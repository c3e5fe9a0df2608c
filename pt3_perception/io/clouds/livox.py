"""Livox's `CustomMsg`, decoded from its serialized bytes without a Python object per point."""

from __future__ import annotations

import re
import struct

import numpy as np

from pt3_perception.core.errors import InputError
from pt3_perception.io.clouds.cloud import Cloud, require_point_count

LIVOX_TYPES = (
    "livox_ros_driver2/msg/CustomMsg",
    "livox_interfaces/msg/CustomMsg",
    "livox_ros_driver/msg/CustomMsg",
)
"""The type in each driver's package. All have the same definition."""
# `reflectivity` is renamed to `intensity`, as in the drivers' own PointCloud2.
_POINT = np.dtype(
    [("offset_time", "<u4"), *((axis, "<f4") for axis in "xyz")]
    + [(name, "u1") for name in ("intensity", "tag", "line")],
    align=True,
)
_PACKED_POINT_BYTES = 19
_BYTE_ORDER_BY_ENCAPSULATION = {b"\0\0": ">", b"\0\1": "<"}
_TIMEBASE_OFFSET_NS = 10**5, 10**9
"""A `timebase` that differs from the stamp by less is equal to it; by more, on another clock."""


def is_livox_type(message_type: str) -> bool:
    """Whether `message_type`, in ROS 1's or ROS 2's spelling, is a Livox driver's `CustomMsg`."""
    return re.fullmatch(r"livox\w*/(msg/)?CustomMsg", message_type) is not None


def decode_livox(data: bytes, *, is_ros1: bool = False) -> Cloud:
    """Decode a `CustomMsg` in CDR, or in ROS 1's serialization. Raises InputError if corrupt."""
    byte_order = "<" if is_ros1 else _BYTE_ORDER_BY_ENCAPSULATION.get(bytes(data[:2]))
    if byte_order is None:
        raise InputError(f"the Livox message has the unknown encapsulation {bytes(data[:2]).hex()}")
    try:
        # The first 4 bytes are CDR's encapsulation, or ROS 1's `header.seq`.
        sec, nanosec, frame_length = struct.unpack_from(f"{byte_order}iII", data, 4)
        offset = 16 + frame_length
        frame = bytes(data[16:offset]).rstrip(b"\0").decode(errors="replace").lstrip("/")
        offset += 0 if is_ros1 else -(offset - 4) % 8
        # Skips `point_num`, `lidar_id` and `rsvd`: the sequence has its own length.
        timebase, point_count = struct.unpack_from(f"{byte_order}Q8xI", data, offset)
    except struct.error as error:
        raise InputError(f"the Livox message's {len(data)} bytes end within its header") from error
    require_point_count(point_count)
    offset, step = offset + 20, _PACKED_POINT_BYTES if is_ros1 else _POINT.itemsize
    if point_count and len(data) < offset + (point_count - 1) * step + _PACKED_POINT_BYTES:
        raise InputError(
            f"the Livox message declares {point_count:,} points, but holds only {len(data):,} bytes"
        )
    rows = np.zeros((point_count, _POINT.itemsize), np.uint8)
    if point_count:
        shape = point_count, _PACKED_POINT_BYTES
        rows[:, :_PACKED_POINT_BYTES] = np.ndarray(shape, np.uint8, data, offset, (step, 1))
    points = rows.view(_POINT.newbyteorder(">" if byte_order == ">" else "<")).reshape(1, -1)
    stamp_ns = sec * 10**9 + nanosec or timebase % 2**63
    cloud, (min_offset_ns, max_offset_ns) = Cloud(points, stamp_ns, frame), _TIMEBASE_OFFSET_NS
    if min_offset_ns < abs(timebase - stamp_ns) < max_offset_ns:
        seconds = (points["offset_time"].astype(np.int64) + (timebase - stamp_ns)) / 1e9
        return cloud.with_fields(time=seconds.astype(np.float32))
    return cloud
