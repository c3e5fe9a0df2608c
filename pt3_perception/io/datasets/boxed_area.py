"""The part of a scan, and the classes, that a dataset annotates with boxes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array


class BoxedArea(NamedTuple):
    """Outside it the truth is unknown, so a detection there is neither correct nor false."""

    half_angle: float = math.pi
    """Radians to each side of +x."""
    classes: tuple[str, ...] | None = None
    """The annotated classes; None for all."""

    def contains(self, center: Sequence[float] | Array, max_range: float = math.inf) -> bool:
        """Whether the x and y of `center` are within `half_angle` and `max_range` meters."""
        x, y, _ = center
        return math.hypot(x, y) <= max_range and abs(math.atan2(y, x)) <= self.half_angle


ALL_AROUND = BoxedArea()
CAMERA_VIEW = BoxedArea(math.radians(40))
"""What KITTI's front camera sees."""
_MAX_CAMERA_ANGLE = math.radians(45)  # of a box's nearest corner, if any of it is in the image
_OUTLIER_FRACTION = 0.001  # of the boxes; a large dataset has a few annotation errors


def infer_half_angle(boxes: Array) -> float:
    """The annotated half-angle, in radians, of a dataset that does not state it.

    `boxes` is (N, 7), as `Box.values`. If all reach into the camera's view, it is the camera's. If
    all are ahead of the sensor, it is the smallest that contains them. Otherwise it is pi.
    """
    x, y, _, length, width, _, _ = boxes.astype(float).reshape(-1, 7).T
    angles, outlier_count = np.abs(np.arctan2(y, x)), int(len(x) * _OUTLIER_FRACTION)
    radius_ratios = np.hypot(length, width) / 2 / np.hypot(x, y).clip(1e-6)
    is_out_of_view = angles - np.arcsin(radius_ratios.clip(max=1)) > _MAX_CAMERA_ANGLE
    if np.count_nonzero(is_out_of_view) <= outlier_count:
        return CAMERA_VIEW.half_angle
    max_angle = float(np.sort(angles)[-1 - outlier_count])
    return math.radians(math.ceil(math.degrees(max_angle))) if max_angle < math.pi / 2 else math.pi
