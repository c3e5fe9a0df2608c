"""Perturbations of a scan that imitate another sensor or mounting, for `pt3 eval --stress`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import make_yaw_transform, transform_points
from pt3_perception.core.scan import Scan
from pt3_perception.io.datasets.index import estimate_beam_indices
from pt3_perception.terrain.leveling import normalize_scan


class Perturbation(NamedTuple):
    name: str
    scan: Scan
    point_indices: Array
    """Each point's index in the original scan."""
    perturbed_from_scan: Array
    """The 4x4 transform from the original scan's frame."""
    hides_targets: bool = False
    """It removes whole objects, so AP before and after is not comparable."""


def perturb_scan(scan: Scan, rng: np.random.Generator) -> Iterator[Perturbation]:
    """Yield each perturbation. Beams are dropped only if the point order reveals them."""
    all_indices, identity = np.arange(len(scan)), np.eye(4)

    def perturb(
        name: str, indices: Array = all_indices, transform: Array = identity, gain: float = 1
    ) -> Perturbation:
        intensity = None if scan.intensity is None or not gain else scan.intensity[indices] * gain
        xyz = transform_points(transform, scan.xyz[indices])
        xyz = np.where(scan.valid[indices, None], xyz, np.nan).astype(np.float32)
        return Perturbation(name, Scan(xyz, intensity), indices, transform)

    height, tilt = normalize_scan(scan).require_ground().sensor_height, np.eye(4)
    tilt_axis = make_yaw_transform(rng.uniform(0, 2 * np.pi))[:3, 0]
    tilt[:3, :3] = Rotation.from_rotvec(np.radians(20) * tilt_axis).as_matrix()
    yield perturb("any heading", transform=make_yaw_transform(rng.uniform(0, 2 * np.pi)))
    yield perturb("origin on the ground", transform=make_yaw_transform(0, (0, 0, height)))
    yield perturb("origin 3 m up", transform=make_yaw_transform(0, (0, 0, height - 3)))
    yield perturb("tilted 20 degrees", transform=tilt)
    yield perturb("intensity x 255", gain=255)
    yield perturb("intensity x 65535", gain=65535)
    yield perturb("shuffled", rng.permutation(all_indices))
    yield perturb("no intensity", gain=0)
    azimuth = np.arctan2(scan.xyz[:, 1], scan.xyz[:, 0])
    front_indices = np.flatnonzero(np.abs(azimuth) < np.radians(70) / 2)
    yield perturb("70-degree view", front_indices)._replace(hides_targets=True)
    if (beam_indices := estimate_beam_indices(azimuth)).any():
        yield perturb("half of the beams", np.flatnonzero(beam_indices % 2 == 0))
        yield perturb("a quarter of the beams", np.flatnonzero(beam_indices % 4 == 0))
