"""Which scans become part of a map, online or offline."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import compute_pose_distance


@dataclass(frozen=True)
class _KeyframeSpacing:
    """A scan with fewer voxels is a keyframe sooner, so that any sensor gives a dense map."""

    voxels_per_meter: float = 5000.0
    """Fine voxels that the keyframes hold, per meter traveled."""
    distance_range: tuple[float, float] = (0.4, 2.5)
    """Bounds (m) on the distance between keyframes."""
    degrees_per_meter: float = 8.0
    """The rotation that counts as much as a distance."""


_SPACING = _KeyframeSpacing()


def is_keyframe(keyframe_pose: Array, pose: Array, voxel_count: int) -> bool:
    """Whether a scan of `voxel_count` fine voxels is far enough from the last keyframe (4x4)."""
    distance, angle = compute_pose_distance(keyframe_pose, pose)
    spacing = np.clip(voxel_count / _SPACING.voxels_per_meter, *_SPACING.distance_range)
    return bool(max(distance, angle / _SPACING.degrees_per_meter) > spacing)
