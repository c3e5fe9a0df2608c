"""The map that the localizer builds from its odometry when it has no prior map."""

from __future__ import annotations

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import transform_points
from pt3_perception.core.state import Stateful
from pt3_perception.localization.maps.keyframe_spacing import is_keyframe
from pt3_perception.localization.registration.surfaces import FINE_VOXEL_SIZE
from pt3_perception.ops.downsampling import voxel_downsample

_MAX_UNMERGED_POINT_COUNT = 500_000
_MAX_POINT_COUNT = 3_000_000


class OnlineMap(Stateful):
    """Keyframes merged on a voxel grid, with no loop closure. When full, it drops the farthest."""

    state_attributes = ("_chunks", "_last_keyframe", "keyframe_count")

    def __init__(self) -> None:
        self._chunks: list[Array] = []
        self._last_keyframe: tuple[Array, int] | None = None  # its pose and number of points
        self.keyframe_count = 0

    def is_keyframe(self, pose: Array) -> bool:
        """Whether a scan at the 4x4 `pose` should be passed to `add_keyframe`."""
        if self._last_keyframe is None:
            return True
        keyframe_pose, point_count = self._last_keyframe
        return is_keyframe(keyframe_pose, pose, point_count)

    def add_keyframe(self, points: Array, pose: Array) -> None:
        """`pose` is the 4x4 transform from the frame of the (N, 3) `points` to the map."""
        self._chunks.append(transform_points(pose, points).astype(np.float32))
        self._last_keyframe, self.keyframe_count = (pose, len(points)), self.keyframe_count + 1
        if sum(map(len, self._chunks[1:])) > _MAX_UNMERGED_POINT_COUNT:
            merged = self.merge_points()
            if len(merged) > _MAX_POINT_COUNT:
                distances = np.linalg.norm(merged - pose[:3, 3], axis=1)
                merged = merged[np.argpartition(distances, _MAX_POINT_COUNT)[:_MAX_POINT_COUNT]]
            self._chunks = [merged]

    def merge_points(self) -> Array:
        """The whole map as (N, 3) float32, at `FINE_VOXEL_SIZE`."""
        points = np.concatenate([np.empty((0, 3), np.float32), *self._chunks])
        return voxel_downsample(points, FINE_VOXEL_SIZE)
