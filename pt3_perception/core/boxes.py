"""The point-in-box test."""

from __future__ import annotations

import numpy as np

from pt3_perception.core.arrays import Array


def is_inside_box(points: Array, center: Array, rotation: Array, half_size: Array) -> Array:
    """Return the (N,) mask of the (N, D) `points` that lie in an oriented box, bounds included.

    The box extends `half_size` from `center` along each of its axes, which are the columns of the
    (D, D) `rotation`. D is 3, or 2 for a footprint.
    """
    is_inside = np.abs(points[:, 0] - center[0]) <= np.abs(rotation[0]) @ half_size
    candidates = np.flatnonzero(is_inside)  # most points are rejected by x alone
    offsets = (points[candidates] - center) @ rotation
    is_inside[candidates] = (np.abs(offsets) <= half_size).all(axis=1)
    return np.asarray(is_inside)
