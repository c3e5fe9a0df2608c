"""A cloud with all its fields, and its conversion from and to `sensor_msgs/PointCloud2`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.core.point_times import TIME_LIMITS, PointTimes
from pt3_perception.core.poses import invert_transform, transform_points
from pt3_perception.core.scan import MAX_POINTS, Scan
from pt3_perception.io.clouds.point_times import extract_point_times

_DTYPE_BY_DATATYPE = dict(
    enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8"), 1)
)
_DATATYPE_BY_DTYPE = {name: code for code, name in _DTYPE_BY_DATATYPE.items()}
INTENSITY_FIELDS = (
    "intensity",
    "scalar_intensity",
    "reflectivity",
    "reflectance",
    "remission",
    "i",
)
_MIN_RANGE = 0.005
"""Meters. A transformed point this close to the origin was a zero row in its sensor's frame."""


@dataclass(frozen=True, eq=False)
class Cloud:
    """A PointCloud2's points, with every field, and its header."""

    points: Array
    """A (height, width) structured array."""
    stamp_ns: int = 0
    frame: str = "lidar"
    sensor_pose: Array | None = None
    """4x4, from the sensor's frame to that of the points, if a file's header says they differ."""

    @classmethod
    def from_columns(
        cls, columns: dict[str, Array], stamp_ns: int = 0, frame: str = "lidar"
    ) -> Cloud:
        """Build an unorganized cloud from (N,) arrays by field name, which must include `x`."""
        layout = [(name, values.dtype) for name, values in columns.items()]
        points = np.empty((1, len(columns["x"])), layout)
        for name, values in columns.items():
            points[name] = values
        return cls(points, stamp_ns, frame)

    @classmethod
    def from_scan(cls, scan: Scan) -> Cloud:
        columns = dict(zip("xyz", scan.xyz.T, strict=True))
        if scan.intensity is not None:
            columns["intensity"] = scan.intensity
        if scan.time is not None:
            columns["time"] = scan.time
        return cls.from_columns(columns, scan.stamp_ns, scan.frame)

    @classmethod
    def from_message(cls, message: Any) -> Cloud:
        """View an rclpy or rosbags PointCloud2, without copying."""
        height, width, point_step = message.height, message.width, message.point_step
        require_point_count(height * width)
        dtype = _parse_point_dtype(message)
        row_step = max(message.row_step, width * point_step)  # some publishers leave it 0
        required_bytes = (height - 1) * row_step + width * point_step if height * width else 0
        if len(message.data) < required_bytes:
            raise InputError(
                f"the cloud declares {height} x {width} points of {point_step} bytes, "
                f"but holds only {len(message.data)} bytes"
            )
        points = np.empty((1, 0), dtype)
        if required_bytes:
            points = np.ndarray(
                (height, width), dtype, message.data, strides=(row_step, point_step)
            )
        return cls(points, get_stamp_ns(message), message.header.frame_id.lstrip("/"))

    @cached_property
    def _scalar_fields(self) -> dict[str, str]:
        """The names of the fields with one value per point, by their lowercase form."""
        dtype = self.points.dtype
        return {name.lower(): name for name in dtype.names or () if not dtype[name].shape}

    @cached_property
    def untimed_scan(self) -> Scan:
        """The coordinates and intensity, without per-point time."""
        if not self.points.size:
            return Scan(np.empty((0, 3), np.float32), None, self.stamp_ns, self.frame)
        dtype, scalar_fields = self.points.dtype, self._scalar_fields
        if missing := [axis for axis in "xyz" if axis not in scalar_fields]:
            raise InputError(
                f"the cloud has no field {' or '.join(missing)}; "
                f"its fields are {', '.join(dtype.names or ()) or 'none'}"
            )
        xyz = np.stack([self.points[scalar_fields[axis]].ravel() for axis in "xyz"], axis=1)
        # Ouster's low-data profile has an intensity of all zeros beside a real reflectivity.
        columns = (
            self.points[scalar_fields[name]].ravel()
            for name in INTENSITY_FIELDS
            if name in scalar_fields
        )
        intensity = next((values for values in columns if (values > 0).any()), None)
        origin = None if self.sensor_pose is None else self.sensor_pose[:3, 3]
        return Scan(xyz, intensity, self.stamp_ns, self.frame, origin=origin)

    def extract_times(self, min_duration: float = TIME_LIMITS.min_duration) -> PointTimes:
        """The per-point times, if they span at least `min_duration` (s)."""
        is_valid = self.untimed_scan.valid
        return extract_point_times(self.points, is_valid, self.stamp_ns, min_duration)

    @cached_property
    def times(self) -> PointTimes:
        return self.extract_times()

    @cached_property
    def scan(self) -> Scan:
        """The fields that perception uses, one row per point."""
        scan = self.untimed_scan
        if self.times.seconds is None and not self.times.problem:
            return scan
        return Scan(scan.xyz, scan.intensity, self.stamp_ns, self.frame, self.times, scan.origin)

    def transform(self, target_from_cloud: Array, frame: str) -> Cloud:
        """Apply a 4x4 transform into `frame`, near the sensor: x, y and z become float32.

        The other fields and the shape are preserved, and invalid rows stay invalid.
        """
        scan, cloud = self.untimed_scan, replace(self, frame=frame, sensor_pose=None)
        if not len(scan):
            return cloud
        with np.errstate(invalid="ignore", over="ignore"):
            xyz = transform_points(target_from_cloud, scan.xyz).astype(np.float32)
            xyz[np.einsum("ij,ij->i", xyz, xyz) < _MIN_RANGE**2] = 0
            xyz[~scan.valid] = scan.xyz[~scan.valid]
        columns = {self._scalar_fields[axis]: xyz[:, i] for i, axis in enumerate("xyz")}
        if any(self.points.dtype[name] != np.float32 for name in columns):
            return cloud.with_fields(**columns)
        rows, dtype = self._get_raw_rows()
        points = rows.copy().view(dtype)
        for name, values in columns.items():
            points[name] = values.reshape(points.shape)
        return replace(cloud, points=points)

    def to_sensor_frame(self) -> Cloud:
        """Return the cloud as its sensor measured it."""
        if self.sensor_pose is None:
            return self
        return self.transform(invert_transform(self.sensor_pose), self.frame)

    def _get_raw_rows(self) -> tuple[Array, np.dtype[Any]]:
        """Return each point as one little-endian void scalar, padding included, and its dtype."""
        dtype = self.points.dtype.newbyteorder("<")
        points = self.points.astype(dtype, copy=False)
        return np.ascontiguousarray(points.view(f"V{dtype.itemsize}")), dtype

    def select(self, mask: Array) -> Cloud:
        """Return the unorganized cloud of the points in the flat boolean `mask`."""
        rows, dtype = self._get_raw_rows()
        return replace(self, points=rows.ravel().take(np.flatnonzero(mask)).view(dtype)[None])

    def with_fields(self, **columns: Array) -> Cloud:
        """Append aligned fields, which replace any of the same name. The shape is preserved."""
        rows, dtype = self._get_raw_rows()
        layout = {
            name: field[:2] for name, field in (dtype.fields or {}).items() if name not in columns
        }
        end = dtype.itemsize
        for name, values in columns.items():
            end += -end % values.itemsize
            layout[name], end = (values.dtype, end), end + values.itemsize
        points = np.zeros(rows.shape, _make_structured_dtype(layout, end + -end % 4))
        points.view(_make_structured_dtype({"input": (rows.dtype, 0)}, points.itemsize))[
            "input"
        ] = rows
        for name, values in columns.items():
            points[name] = values.reshape(rows.shape)
        return replace(self, points=points)

    def to_message(self) -> dict[str, Any]:
        """Return a PointCloud2 message dictionary."""
        rows, dtype = self._get_raw_rows()
        fields = [
            {
                "name": name,
                "offset": offset,
                "datatype": _DATATYPE_BY_DTYPE[field_dtype.base.str[1:]],
                "count": field_dtype.itemsize // field_dtype.base.itemsize,
            }
            for name, (field_dtype, offset, *_) in (dtype.fields or {}).items()
            if field_dtype.base.str[1:] in _DATATYPE_BY_DTYPE
        ]
        return {
            "header": make_header(self.stamp_ns, self.frame),
            "height": rows.shape[0],
            "width": rows.shape[1],
            "fields": fields,
            "point_step": dtype.itemsize,
            "row_step": dtype.itemsize * rows.shape[1],
            "data": rows.ravel().view(np.uint8),
        }


def require_point_count(point_count: int) -> None:
    """Raise InputError if a message's `point_count` is over the limit for a scan."""
    if point_count > MAX_POINTS:
        raise InputError(f"the cloud has {point_count:,} points; the limit is {MAX_POINTS:,}")


def make_header(stamp_ns: int, frame: str) -> dict[str, Any]:
    """Return a `std_msgs/Header` message dictionary."""
    sec, nanosec = divmod(stamp_ns, 10**9)
    return {"stamp": {"sec": sec, "nanosec": nanosec}, "frame_id": frame}


def get_stamp_ns(message: Any) -> int:
    return int(message.header.stamp.sec * 10**9 + message.header.stamp.nanosec)


def _make_structured_dtype(layout: dict[str, tuple[Any, ...]], itemsize: int) -> np.dtype[Any]:
    """Build a structured dtype from `{name: (format, byte offset)}`."""
    formats, offsets = ([field[i] for field in layout.values()] for i in (0, 1))
    return np.dtype(
        {"names": list(layout), "formats": formats, "offsets": offsets, "itemsize": itemsize}
    )


def _parse_point_dtype(message: Any) -> np.dtype[Any]:
    """Return the structured dtype of a PointCloud2's points, after validating its fields."""
    layout: dict[str, tuple[Any, ...]] = {}
    if message.point_step >= 2**31:
        raise InputError(f"the cloud's point_step must be below 2**31, got {message.point_step}")
    for field in message.fields:
        if (
            field.datatype not in _DTYPE_BY_DATATYPE
        ):  # a datatype of a newer ROS: its bytes become padding
            continue
        field_dtype = np.dtype("<>"[message.is_bigendian] + _DTYPE_BY_DATATYPE[field.datatype])
        count = field.count or 1
        if field.offset + field_dtype.itemsize * count > message.point_step:
            raise InputError(
                f"the cloud's field {field.name} ends past its point_step of {message.point_step}"
            )
        layout.setdefault(
            field.name, (field_dtype if count == 1 else (field_dtype, count), field.offset)
        )
    return _make_structured_dtype(layout, message.point_step)
