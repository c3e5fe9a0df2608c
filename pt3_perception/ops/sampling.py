"""Farthest-point sampling."""

from __future__ import annotations

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.ops.jit import kernel


def sample_farthest_points(xyz: Array, count: int) -> Array:
    """`count` row indices of (N, 3) `xyz`, each the farthest from those before it.

    If N < `count` they repeat. The first is the farthest from the centroid, so the order of the
    points does not matter.
    """
    centered = np.ascontiguousarray((xyz - xyz.mean(axis=0)).T, np.float32)
    return np.resize(_sample_farthest(centered, min(count, len(xyz))), count)


@kernel
def _sample_farthest(axes: Array, count: int) -> Array:
    x, y, z = axes[0], axes[1], axes[2]
    rows, min_squared_distances = np.empty(count, np.int64), np.full(len(x), np.inf, np.float32)
    row = np.argmax(x * x + y * y + z * z)
    for sample_index in range(count):
        rows[sample_index], u, v, w = row, x[row], y[row], z[row]
        for i in range(len(x)):
            squared_distance = (x[i] - u) ** 2 + (y[i] - v) ** 2 + (z[i] - w) ** 2
            min_squared_distances[i] = (
                squared_distance
                if squared_distance < min_squared_distances[i]
                else min_squared_distances[i]
            )
        row = np.argmax(min_squared_distances.view(np.int32))  # non-negative floats sort as int32
    return rows
