"""Correspondence between the points of two clouds of one scan."""

from __future__ import annotations

import numpy as np
from scipy.spatial import KDTree

from pt3_perception.core.arrays import Array


def match_points(xyz: Array, query_xyz: Array, max_distance: float) -> Array:
    """Return each query point's index in `xyz`, or -1 if none is within `max_distance` meters.

    A system may downsample, reorder or extend a cloud. If it kept the order, so does the result.
    """
    if xyz.shape == query_xyz.shape:
        is_finite = np.isfinite(xyz) & np.isfinite(query_xyz)
        if (
            is_finite.any()
            and (np.abs(xyz[is_finite] - query_xyz[is_finite]) <= max_distance).all()
        ):
            return np.arange(len(xyz))
    finite, query_finite = (np.flatnonzero(np.isfinite(p).all(axis=1)) for p in (xyz, query_xyz))
    tree = KDTree(xyz[finite], balanced_tree=False)
    _, nearest = tree.query(query_xyz[query_finite], distance_upper_bound=max_distance)
    indices = np.full(len(query_xyz), -1)
    indices[query_finite] = np.append(finite, -1)[nearest]
    return indices
