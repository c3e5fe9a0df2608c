"""The geometric primitives (box, cylinder, ellipsoid) of which every scene is composed."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.classes import POINT_CLASSES

BOX, CYLINDER, ELLIPSOID = 0, 1, 2
YAW, LABEL, REFLECTIVITY, DEPTH, PITCH = 7, 8, 9, 11, 12
"""Column indices in an array of `Solid` rows."""
Triple = tuple[float, float, float]


class Solid(NamedTuple):
    """One primitive, and one row of the (N, 14) array that rays are cast at. Meters and radians."""

    shape: float
    x: float
    y: float
    z: float
    half_x: float
    half_y: float
    half_z: float
    yaw: float
    label: float
    reflectivity: float
    """The surface's albedo; above 1 for a retroreflector."""
    transparency: float
    """The probability that a ray passes through, as with glass or mesh."""
    depth: float
    """Mean penetration depth (m) of a ray, as with leaves or grass."""
    pitch: float = 0.0
    """Rotation (rad) about the solid's own y axis. A positive one tilts its top toward its +x."""
    bevel: float = 0.0
    """Clips the unit box to a sphere of squared radius `3 - bevel`: 0 is sharp, 2 is a sphere."""


def make_solid(
    shape: int,
    label: str,
    center: Triple,
    size: Triple,
    reflectivity: float,
    *,
    transparency: float = 0.0,
    depth: float = 0.0,
    pitch: float = 0.0,
    bevel: float = 0.0,
) -> Solid:
    """Return an axis-aligned `shape` of full `size`, whose point class is `label`."""
    half_size = size[0] / 2, size[1] / 2, size[2] / 2
    label_id = POINT_CLASSES.index(label)
    return Solid(
        shape, *center, *half_size, 0.0, label_id, reflectivity, transparency, depth, pitch, bevel
    )


def make_rod(label: str, start: Triple, end: Triple, diameter: float, reflectivity: float) -> Solid:
    """A cylinder whose axis runs from `start` to `end`."""
    x, y, z = end[0] - start[0], end[1] - start[1], end[2] - start[2]
    center = start[0] + x / 2, start[1] + y / 2, start[2] + z / 2
    size, pitch = (diameter, diameter, math.hypot(x, y, z)), math.atan2(math.hypot(x, y), z)
    rod = make_solid(CYLINDER, label, center, size, reflectivity, pitch=pitch)
    return rod._replace(yaw=math.atan2(y, x))


def compute_extents(solids: Array) -> Array:
    """(N, 3) half sizes of the upright box, at each solid's yaw, that encloses it."""
    half_x, half_y, half_z = solids[:, 4:7].T
    cos, sin = np.abs(np.cos(solids[:, PITCH])), np.abs(np.sin(solids[:, PITCH]))
    return np.column_stack([cos * half_x + sin * half_z, half_y, sin * half_x + cos * half_z])


def has_label(solids: Array, *labels: str) -> Array:
    """(N,) mask of the solids whose point class is among `labels`."""
    return np.isin(solids[:, LABEL], [POINT_CLASSES.index(label) for label in labels])
