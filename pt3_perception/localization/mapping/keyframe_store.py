"""The keyframes of a recording. Their points are on disk, so that its length is not limited."""

from __future__ import annotations

from dataclasses import dataclass
from typing import IO

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import invert_transform
from pt3_perception.localization.registration.scan_submap import PosedScan, ScanSubmap

LABEL_COLUMN, CONFIDENCE_COLUMN, MOVABLE_COLUMN = 4, 5, 6
"""The columns of the static points, after x, y, z and the height above the ground."""
_MAX_SUBMAP_SIZE = 15  # keyframes


@dataclass(eq=False)
class Keyframe:
    """A scan that becomes part of the map. Its frame is that of the deskewed scan."""

    odom_pose: Array
    """4x4, to the odometry frame."""
    segment: int
    """The number of odometry resets before it. Poses of different segments are unrelated."""
    path_length: float
    """Distance (m) traveled since the first keyframe, without that between segments."""
    covariance: Array
    """6x6 of the odometry since the previous keyframe, along the odometry frame's axes."""
    sensor_height: float
    """The sensor is at (0, 0, `sensor_height`)."""
    up: Array | None
    """(3,) unit vector against gravity, if it is known."""
    scan_offset: int
    static_offset: int
    view_offset: int | None
    """Of its `GridView`, if it has one."""
    localized_pose: Array | None = None
    """4x4, to the localizer's map, if it verified a pose here."""
    localized_covariance: Array | None = None


class ArrayFile:
    """Arrays that are appended to the temporary `file`, and read back by their offset."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def append(self, *arrays: Array) -> int:
        offset = self._file.seek(0, 2)
        for values in arrays:
            np.save(self._file, values)
        return offset

    def read(self, offset: int, array_count: int) -> list[Array]:
        self._file.seek(offset)
        return [np.load(self._file) for _ in range(array_count)]


class KeyframeStore(list[Keyframe]):
    """A list of keyframes, with the `file` that their offsets refer to."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__()
        self.file = ArrayFile(file)

    def read_scan(self, index: int) -> Array:
        """(N, 3): all the fine voxels, whose rays show the free space."""
        return self.file.read(self[index].scan_offset, 1)[0]

    def read_static_points(self, index: int) -> Array:
        """(N, 7): the fine voxels of the points that are not known to move."""
        return self.file.read(self[index].static_offset, 1)[0]

    def build_submap(self, index: int, half_length: float = 6.0) -> ScanSubmap:
        """The keyframes within `half_length` (m) of path from `index`, in its frame."""
        center = self[index]
        indices = [
            other
            for other, keyframe in enumerate(self)
            if keyframe.segment == center.segment
            and abs(keyframe.path_length - center.path_length) <= half_length
        ]
        submap_from_odom = invert_transform(center.odom_pose)
        scans = [
            PosedScan(
                self.read_static_points(other)[:, :3],
                submap_from_odom @ self[other].odom_pose,
                np.array([0, 0, self[other].sensor_height]),
            )
            for other in indices[:: len(indices) // (_MAX_SUBMAP_SIZE + 1) + 1]
        ]
        return ScanSubmap(scans, up=center.up)
