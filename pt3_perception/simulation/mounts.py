"""Sensor poses for training scans: on a vehicle's roof, on a small robot or handheld."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from pt3_perception.core.arrays import Array
from pt3_perception.simulation.district import District

_PORTABLE_PROBABILITY = {
    "street": 0.22,
    "park": 0.92,
    "plaza": 0.8,
    "parking_lot": 0.3,
    "depot": 0.2,
}
_ROOF_SIZE = 3.8, 1.7


class Viewpoint(NamedTuple):
    station: float
    lateral: float
    base: Array
    """4x4, from the level frame on the ground under the sensor to the world without relief."""
    mount: Array
    """4x4, from the sensor to `base`."""
    is_portable: bool

    @property
    def footprint(self) -> tuple[float, float]:
        """Length and width (m) that the carrier keeps clear."""
        return (1.4, 1.4) if self.is_portable else (_ROOF_SIZE[0] + 1.2, _ROOF_SIZE[1] + 0.2)


def _sample_lateral_offset(
    rng: Generator, district: District, station: float, *, is_portable: bool
) -> float:
    curb, draw = district.curbs[-1], rng.random()
    if district.paths and draw < (0.45 if district.land_use == "park" else 0.8):
        path = district.paths[0 if is_portable else rng.integers(len(district.paths))]
        if is_portable or district.land_use != "park":
            return float(path[np.abs(path[:, 0] - station).argmin(), 1] + rng.normal(0, 0.5))
    if not is_portable:
        lanes = district.lane_offsets
        return float(rng.choice(lanes[lanes < 0]) + rng.normal(0, 0.25))
    if district.land_use == "street":
        return -curb - rng.uniform(-1, 5)
    return -curb - rng.uniform(1, 42 if district.land_use == "park" else 25)


def sample_viewpoint(rng: Generator, district: District, station: float) -> Viewpoint:
    """A free position near `station`, with a random height and tilt."""
    while True:
        is_portable = rng.random() < _PORTABLE_PROBABILITY[district.land_use]
        lateral = _sample_lateral_offset(rng, district, station, is_portable=is_portable)
        if is_portable:
            height = rng.uniform(0.4, 1.2) if rng.random() < 0.4 else rng.uniform(1.2, 2.2)
            yaw, tilt = rng.uniform(0, 7), rng.normal(0, rng.choice([1.5, 6]), 2).clip(-14, 14)
        else:
            height = rng.uniform(1.6, 2.0) if rng.random() < 0.8 else rng.uniform(2, 2.5)
            yaw, tilt = rng.normal(0, 0.03), rng.normal(0, 0.7, 2)
        base, mount = district.compute_pose(station, lateral, yaw), np.eye(4)
        base[2, 3] = district.occupancy.get_surface(base[:2, 3])[1]
        mount[:3, :3] = Rotation.from_euler("xy", tilt, degrees=True).as_matrix()
        mount[2, 3] = height
        viewpoint = Viewpoint(station, lateral, base, mount, is_portable)
        if district.occupancy.is_free(base, *viewpoint.footprint):
            return viewpoint
        station += rng.normal(0, 0.5)


def sample_self_occlusion(rng: Generator, viewpoint: Viewpoint, directions: Array) -> Array:
    """(N,) mask of the sensor-frame `directions` that the roof, or the operator behind, blocks."""
    x, y, z = directions.T
    if viewpoint.is_portable:
        half_angle = rng.uniform(0.1, 0.6) * (rng.random() < 0.4)
        return np.asarray(np.abs(y) < -x * np.tan(half_angle))
    height_above_roof = rng.uniform(0.3, 0.9)
    length, width = _ROOF_SIZE
    slope = np.maximum(np.abs(x) / length, np.abs(y) / width) * 2 * height_above_roof
    return np.asarray(slope < -z)
