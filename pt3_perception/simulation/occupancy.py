"""Footprints in the world's xy plane: to find free space, and the ground under a position."""

from __future__ import annotations

import math

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.classes import GROUND_CLASSES, POINT_CLASSES
from pt3_perception.simulation.solids import BOX, LABEL, YAW, compute_extents, has_label

_HEADROOM = 2.0


def is_ground_slab(solids: Array) -> Array:
    """(N,) mask of the flat boxes that make up the ground. A mound is not one."""
    return np.asarray(has_label(solids, *GROUND_CLASSES) & (solids[:, 0] == BOX))


def _make_footprints(solids: Array) -> Array:
    """(6, N): x, y, half length, half width, and the cosine and sine of the yaw."""
    half_sizes, yaw = compute_extents(solids)[:, :2], solids[:, YAW]
    return np.vstack([solids[:, 1:3].T, half_sizes.T, np.cos(yaw), np.sin(yaw)])


def _compute_distances(footprints: Array, xy: Array) -> Array:
    """(M, N) distances from (M, 2) positions to the footprints; 0 inside one."""
    x, y, half_length, half_width, cos, sin = footprints
    dx, dy = xy[:, :1] - x, xy[:, 1:] - y
    longitudinal = np.maximum(np.abs(cos * dx + sin * dy) - half_length, 0)
    lateral = np.maximum(np.abs(cos * dy - sin * dx) - half_width, 0)
    return np.asarray(np.sqrt(longitudinal * longitudinal + lateral * lateral))


class Occupancy:
    """The ground slabs among `solids`, and the obstacles that reach below head height.

    `copy.copy` gives an independent instance, since `add_footprint` mutates no array.
    """

    def __init__(self, solids: Array) -> None:
        is_slab = is_ground_slab(solids)
        slabs, is_low = solids[is_slab], solids[:, 3] - compute_extents(solids)[:, 2] < _HEADROOM
        self._slab_footprints, self._slab_labels = _make_footprints(slabs), slabs[:, LABEL]
        self._slab_tops = slabs[:, 3] + slabs[:, 6]
        self._obstacles = _make_footprints(solids[is_low & ~is_slab])

    def get_surface(self, xy: Array) -> tuple[str, float]:
        """The class and z of the highest slab at `xy`."""
        is_under = _compute_distances(self._slab_footprints, xy[None])[0] == 0
        index = np.where(is_under, self._slab_tops, -np.inf).argmax()
        return POINT_CLASSES[int(self._slab_labels[index])], float(self._slab_tops[index])

    def is_free(self, pose: Array, length: float, width: float) -> bool:
        """Whether a footprint centered on the 4x4 `pose`, taken as a capsule, hits no obstacle."""
        x, y, half_length, half_width = self._obstacles[:4]
        max_offset = half_length + half_width + max(length, width) / 2
        is_near = (np.abs(x - pose[0, 3]) < max_offset) & (np.abs(y - pose[1, 3]) < max_offset)
        if not is_near.any():
            return True
        half_axis = max(length - width, 0) / 2
        offsets = np.linspace(-half_axis, half_axis, math.ceil(length / width) + 1)
        centers = pose[:2, 3] + offsets[:, None] * pose[:2, 0]
        return bool(_compute_distances(self._obstacles[:, is_near], centers).min() > width / 2)

    def add_footprint(self, pose: Array, length: float, width: float) -> None:
        footprint = *pose[:2, 3], length / 2, width / 2, *pose[:2, 0]
        self._obstacles = np.column_stack([self._obstacles, footprint])

    def sample_beside_obstacle(self, rng: np.random.Generator, xy: Array, spacing: float) -> Array:
        """A position `spacing` meters from the long side of the obstacle nearest to `xy`."""
        index = _compute_distances(self._obstacles, xy[None])[0].argmin()
        x, y, half_length, half_width, cos, sin = self._obstacles[:, index]
        longitudinal = rng.uniform(-half_length, half_length)
        lateral = math.copysign(half_width + spacing, cos * (xy[1] - y) - sin * (xy[0] - x))
        return np.array(
            [x + cos * longitudinal - sin * lateral, y + sin * longitudinal + cos * lateral]
        )
