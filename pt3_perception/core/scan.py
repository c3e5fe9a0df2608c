"""One LiDAR scan."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.core.point_times import (
    NO_TIMES,
    PointTimes,
    get_deskew_problem,
    normalize_point_times,
)

MAX_POINTS = 5_000_000


@dataclass(frozen=True, init=False, eq=False)
class Scan:
    """Points in meters, in the frame `frame`. Rows that are not finite, or all zero, are invalid.

    Args:
        xyz: (N, 3) coordinates.
        intensity: (N,) values on any scale.
        stamp_ns: the acquisition time, in nanoseconds.
        frame: the name of the coordinate frame.
        time: (N,) per-point time, in seconds relative to `stamp_ns`. Absolute times and other
            units are converted to that, and outliers are replaced. The attribute is None if the
            times are unusable, and `time_problem` then says why.
        origin: (3,) position of the sensor in `frame`; zero by default.
    """

    xyz: Array
    intensity: Array | None
    stamp_ns: int
    frame: str
    time: Array | None
    origin: Array

    def __init__(
        self,
        xyz: npt.ArrayLike,
        intensity: npt.ArrayLike | None = None,
        stamp_ns: int = 0,
        frame: str = "lidar",
        time: npt.ArrayLike | PointTimes | None = None,
        origin: npt.ArrayLike | None = None,
    ) -> None:
        points = _to_float_array("xyz", xyz)
        if points.ndim != 2 or points.shape[1] != 3:
            raise InputError(f"xyz must have shape (N, 3), not {points.shape}")
        per_point_shape = (len(points),)
        sensor_position = np.zeros(3) if origin is None else _to_float_array("origin", origin, (3,))
        if not np.isfinite(sensor_position).all():
            raise InputError(f"origin must be finite, not {sensor_position}")
        vars(self).update(
            xyz=points,
            intensity=None
            if intensity is None
            else _to_float_array("intensity", intensity, per_point_shape),
            stamp_ns=int(stamp_ns),
            frame=frame,
            origin=sensor_position.astype(np.float64),
        )
        times = NO_TIMES if time is None else time
        if not isinstance(times, PointTimes):
            values = _to_time_array(times, per_point_shape)
            times = normalize_point_times(values, self.valid, self.stamp_ns, expects_seconds=True)
        vars(self).update(time=times.seconds, _time_problem=times.problem)

    def __len__(self) -> int:
        return len(self.xyz)

    @cached_property
    def valid(self) -> Array:
        """(N,) mask of the rows that hold a return."""
        x, y, z = self.xyz.T
        finite = np.isfinite(x) & np.isfinite(y) & np.isfinite(z)
        return np.asarray(finite & ((x != 0) | (y != 0) | (z != 0)))

    @property
    def time_problem(self) -> str:
        """Why `time` is None although times were given; otherwise empty."""
        return str(vars(self)["_time_problem"])

    def select_deskew_times(self, period: float | None) -> tuple[Array | None, str]:
        """Return `time` if it is that of one sweep; or else None and the reason, if there is one.

        `period` is the interval between scans (s), if known. Equal times need no deskewing.
        """
        if self.time is None or not len(self) or not np.ptp(self.time):
            return None, self.time_problem
        problem = get_deskew_problem(self.time, period)
        return None if problem else self.time, problem


ScanLike: TypeAlias = Scan | Array
"""A `Scan`, or an (N, 3) array of x, y, z, or an (N, 4) array that also has the intensity."""


def to_scan(value: ScanLike) -> Scan:
    """Return a `Scan` unchanged, and convert an array. Raises InputError for any other value."""
    if isinstance(value, Scan):
        return value
    expected = "expected a pt3.Scan, or an (N, 3) or (N, 4) array of x, y, z and intensity"
    try:
        rows = _to_float_array("scan", value)
    except InputError as error:
        raise InputError(
            f"{expected}, got {type(value).__name__}; pt3.read_scans reads files and bags"
        ) from error
    if rows.ndim != 2 or rows.shape[1] not in (3, 4):
        actual = f"shape {rows.shape}" if rows.size > 1 else type(value).__name__
        raise InputError(f"{expected}, got {actual}")
    return Scan(rows[:, :3], rows[:, 3] if rows.shape[1] == 4 else None)


def _to_time_array(values: npt.ArrayLike, shape: tuple[int, ...]) -> Array:
    """Convert to floats without rounding integers to float32. NumPy's time types become seconds."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "mM":
        values = np.divide(values - np.zeros((), values.dtype), np.timedelta64(1, "s"))
    array = _to_float_array("time", values, shape)
    return array if np.asarray(values).dtype.kind == "f" else np.asarray(values, np.float64)


def _to_float_array(
    name: str, values: npt.ArrayLike, shape: tuple[int, ...] | None = None
) -> Array:
    """Convert to contiguous float32, or to float64 from a wider type. Errors cite `name`."""
    try:
        array = np.asarray(values)
        array = np.ascontiguousarray(array, "f4" if array.dtype.itemsize <= 4 else "f8")
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from error
    if shape is not None and array.shape != shape:
        raise InputError(f"{name} must have shape {shape}, not {array.shape}")
    return array
