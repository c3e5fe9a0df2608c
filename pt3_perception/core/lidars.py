"""The LiDARs that a scan was merged from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import transform_points
from pt3_perception.core.scan import Scan


@dataclass(frozen=True, eq=False)
class LidarRows:
    """One LiDAR's contribution to a scan."""

    start: int
    stop: int
    """Its points are the scan's rows `start:stop`. There are none if it is missing."""
    pose: Array | None = None
    """4x4 `scan_from_lidar`, whose translation is the origin of its rays. None if it is missing."""
    time_offset: float = 0.0
    """Seconds from the scan's stamp to this LiDAR's, if no wheel odometry could compensate them."""

    @property
    def is_missing(self) -> bool:
        return self.pose is None


def compensate_time_offsets(
    scan: Scan, lidars: Sequence[LidarRows], predict_motion: Callable[[float], Array]
) -> Scan:
    """Move each LiDAR's rows to the scan's stamp. Returns `scan` itself if none has an offset.

    `predict_motion(seconds)` is the 4x4 from the scan's frame, that long after its stamp, to the
    frame at its stamp.
    """
    offset_lidars = [lidar for lidar in lidars if lidar.time_offset]
    if not offset_lidars:
        return scan
    xyz = scan.xyz.copy()
    for lidar in offset_lidars:
        rows, motion = xyz[lidar.start : lidar.stop], predict_motion(lidar.time_offset)
        rows[:] = transform_points(motion.astype(xyz.dtype), rows)
    return replace(scan, xyz=xyz)
