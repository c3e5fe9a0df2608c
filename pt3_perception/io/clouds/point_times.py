"""The field that holds a cloud's per-point times, under each driver's name and datatype."""

from __future__ import annotations

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.point_times import NO_TIMES, PointTimes, normalize_point_times

TIME_FIELDS = (
    "time",
    "t",
    "timestamp",
    "time_stamp",
    "timestamps",
    "offset_time",
    "stamps",
    "time_offset",
    "point_time_offset",
    "scalar_time",
    "scalar_timestamp",
)


def extract_point_times(
    points: Array, is_valid: Array, stamp_ns: int, min_duration: float
) -> PointTimes:
    """Read the first usable time field of the structured `points`, or report the first problem."""
    names, result = {name.lower(): name for name in points.dtype.names or ()}, NO_TIMES
    for name in (names[field] for field in TIME_FIELDS if field in names and points.size):
        values = points[name].reshape(points.size, -1)
        if values.shape[1] > 1 and values[0].nbytes == 8:  # one uint64, as narrower integers
            values = np.ascontiguousarray(values, values.dtype.newbyteorder("<")).view("<i8")
        if values.shape[1] == 1:
            times = normalize_point_times(
                values[:, 0], is_valid, stamp_ns, name, min_duration=min_duration
            )
        else:
            times = PointTimes(None, problem := f"`{name}` has an unsupported layout", problem)
        if times.seconds is not None:
            return times
        result = times if result is NO_TIMES else result
    return result
