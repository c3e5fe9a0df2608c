"""Scans with poses along drives and handheld walks through sites: the registrar's training set."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import invert_transform, make_yaw_transform, transform_points
from pt3_perception.io.output_files import prepare_output_directory
from pt3_perception.ops.downsampling import voxel_downsample
from pt3_perception.simulation import objects, sites
from pt3_perception.simulation.beam_patterns import BEAM_PATTERNS, BeamPattern, sample_beam_pattern
from pt3_perception.simulation.rays import cast_rays
from pt3_perception.simulation.relief import Field, make_hills
from pt3_perception.simulation.sensor import make_directions
from pt3_perception.simulation.solids import has_label
from pt3_perception.simulation.world import transform_solids

_SITE_PROBABILITIES = {sites.make_street: 0.35, sites.make_campus: 0.38, sites.make_building: 0.27}
_HDL_64E = next(pattern for pattern in BEAM_PATTERNS if pattern.name == "HDL-64E")
_HANDHELD_PATTERNS = (
    next(pattern for pattern in BEAM_PATTERNS if pattern.is_rosette),
    BeamPattern("dome 360", ((0, 52), (39, -7)), 500, (0, 0)),
)


@dataclass(frozen=True)
class _TraversalConfig:
    traversal_count: int = 4
    scan_count: int = 7
    """Per traversal."""
    max_range: float = 70.0
    max_ray_count: int = 40_000
    voxel_size: float = 0.3
    """Resolution (m) at which scans are stored: half of FLAT's finest voxel."""
    groundless_probability: float = 0.08
    """That a traversal has no returns from the ground."""
    min_point_count: int = 200


_CONFIG = _TraversalConfig()


def _cast_from(solids: Array, origin: Array, rays: Array, rng: Generator) -> tuple[Array, Array]:
    relative = solids.copy()
    relative[:, 1:4] -= origin
    return cast_rays(relative, rays, _CONFIG.max_range, int(rng.integers(2**31)))


def _make_pose(position: Array, yaw: float, tilt: Array) -> Array:
    pose = make_yaw_transform(0, position)
    pose[:3, :3] = Rotation.from_euler("xyz", [*tilt, yaw]).as_matrix()
    return pose


def _sample_walk(site: sites.Site, solids: Array, rng: Generator) -> Iterator[Array]:
    """Sensor poses of a walk that turns away from obstacles and follows ramps and steps."""
    height, step = rng.uniform(0.5, 2), rng.uniform(0.8, 3 if site.is_indoors else 5)
    position = site.starts[rng.integers(len(site.starts))][:3, 3] + (0, 0, height)
    heading, swing = rng.choice([0, np.pi]) + rng.normal(0, 0.2), rng.choice([0.03, 0.2, 0.5])
    mount_tilt, down = rng.normal(0, rng.choice([0.02, 0.25]), 2), np.array([[1e-3, 0, -1.0]])
    for _ in range(_CONFIG.scan_count):
        tilt = mount_tilt + rng.normal(0, swing / 3, 2)
        yield _make_pose(position, heading + rng.normal(0, swing), tilt)
        nearby = solids[np.hypot(*(solids[:, 1:3] - position[:2]).T) < solids[:, 4:7].sum(1) + 7]
        headings = heading + rng.normal(0, np.linspace(0.1, 2.5, 12))
        rays = make_directions(np.zeros(1), headings)
        for index in np.flatnonzero(_cast_from(nearby, position, rays, rng)[0] > step + 0.7):
            ahead = position + step * rays[index]
            if abs(drop := _cast_from(nearby, ahead, down, rng)[0][0] - height) < 0.25 * step:
                position, heading = ahead - (0, 0, drop), headings[index]
                break


def _sample_drive(site: sites.Site, rng: Generator) -> Iterator[Array]:
    assert site.road is not None
    height, span = rng.uniform(1.5, 2.2), rng.uniform(0.3, 0.85)
    for fraction in rng.uniform(0, 1 - span) + np.linspace(0, span, _CONFIG.scan_count):
        yield site.road(fraction) @ _make_pose(np.array([0, 0, height]), 0, rng.normal(0, 0.012, 2))


def _sample_rays(pattern: BeamPattern, rng: Generator) -> Array:
    rays = pattern.sample_directions(rng)
    return rays[:, :: rays[..., 0].size // _CONFIG.max_ray_count + 1].reshape(-1, 3)


def generate_traversals(seed: int) -> Iterator[tuple[str, Array, Array]]:
    """The LiDAR's name, its (N, 3) points and its 4x4 pose, for each scan of one site."""
    rng = np.random.default_rng(seed)
    factories, probabilities = zip(*_SITE_PROBABILITIES.items(), strict=True)
    site = factories[rng.choice(len(factories), p=probabilities)](rng)
    # Rays are cast in a level world, and hills then displace the returns and the sensor alike.
    slope = 0.0 if site.is_indoors else rng.uniform(0, rng.choice([0.02, 0.08]))
    relief = Field(make_hills(rng, 16, slope) + make_hills(rng, 2.5, slope / 4))
    road_users = [objects.make_pedestrian(rng).parts, objects.make_car(rng).parts]
    drive_probability = 0.0 if site.road is None else rng.choice([0.15, 0.85])
    presence = rng.choice([1, 0.95, 0.7])
    for _ in range(_CONFIG.traversal_count):
        solids = np.concatenate(
            [*site.static, *(m for m in site.movable if rng.random() < presence)]
        )
        is_drive = rng.random() < drive_probability
        pattern = sample_beam_pattern(rng, is_portable=not is_drive)
        if rng.random() < 0.4:
            pattern = _HDL_64E if is_drive else _HANDHELD_PATTERNS[int(rng.random() < 0.3)]
        rays, noise = _sample_rays(pattern, rng), rng.uniform(0.005, 0.035)
        is_groundless = rng.random() < _CONFIG.groundless_probability
        for pose in _sample_drive(site, rng) if is_drive else _sample_walk(site, solids, rng):
            origin, groups = pose[:3, 3].copy(), [solids]
            for _ in range(rng.poisson(2)):
                is_car = is_drive and rng.random() < 0.6
                offset = rng.choice([-1, 1]) * rng.uniform(4, 30), rng.normal(0, 2), -1.7
                moving_pose = make_yaw_transform(0, origin + offset)
                groups.append(transform_solids(road_users[int(is_car)], moving_pose))
            scene, world_rays = np.concatenate(groups), rays @ pose[:3, :3].T
            ranges, rows = _cast_from(scene, origin, world_rays, rng)
            is_kept = (rows >= 0) & (ranges > 0.6)
            if is_groundless:
                is_kept &= ~has_label(scene, "road", "sidewalk", "terrain")[rows]
            ranges = ranges[is_kept] + rng.normal(0, noise, is_kept.sum())
            points = voxel_downsample(
                origin + world_rays[is_kept] * ranges[:, None], _CONFIG.voxel_size
            )
            if len(points) >= _CONFIG.min_point_count:
                points[:, 2] += relief.sample(points.astype(float))
                pose[2, 3] += relief.sample(origin[None])[0]
                yield pattern.name, transform_points(invert_transform(pose), points), pose


def write_traversals(output_directory: Path, site_count: int, seed: int) -> Iterator[None]:
    """Write the scans of `site_count` sites, and their index. Yields after each site."""
    prepare_output_directory(output_directory, "index")
    (output_directory / "index").mkdir()
    for site_seed in np.random.default_rng(seed).integers(10**6, 10**12, site_count).tolist():
        site_name, lines = f"site-{site_seed}", []
        (output_directory / site_name).mkdir(exist_ok=True)
        for scan_index, (sensor_name, points, pose) in enumerate(generate_traversals(site_seed)):
            name = f"{site_name}/{scan_index:06d}"
            np.pad(points, ((0, 0), (0, 1))).astype("<f4").tofile(output_directory / f"{name}.bin")
            row = {"id": name, "dataset": "simulated", "sensor": sensor_name, "place": site_name}
            lines.append(json.dumps(row | {"scan": f"{name}.bin", "pose": pose.tolist()}) + "\n")
        with (output_directory / "index/simulated.jsonl").open("a") as index:
            index.write("".join(lines))
        yield
