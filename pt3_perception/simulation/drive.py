"""Scan sequences with ground truth, from a sensor that moves through a simulated world."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from pt3_perception.core.arrays import Array
from pt3_perception.core.classes import BOX_CLASSES
from pt3_perception.core.errors import InputError
from pt3_perception.core.poses import invert_transform
from pt3_perception.core.results import Boxes
from pt3_perception.core.scan import Scan
from pt3_perception.ops.shape_voxelization import Shape
from pt3_perception.simulation.indoors import Tunnel, Warehouse
from pt3_perception.simulation.obstacles import add_roadside_obstacles
from pt3_perception.simulation.rays import cast_rays
from pt3_perception.simulation.sensor import Place, Sensor
from pt3_perception.simulation.solids import LABEL, REFLECTIVITY
from pt3_perception.simulation.street import Street
from pt3_perception.simulation.world import Instance, World, make_boxes, transform_solids
from pt3_perception.simulation.yard import Yard

START_NS = 1_700_000_000 * 10**9
_ROOF_SENSOR = Sensor()
_SECTOR_COUNT = 24
"""A spinning sensor's scan is cast in this many azimuth sectors, each from its own pose."""


@dataclass(frozen=True)
class _LoopLimits:
    min_circumference: float = 400.0
    """Meters, along the centerline."""
    overlap: float = 20.0
    """Meters driven past the start, so that the loop can be closed."""


_LOOP = _LoopLimits()


@dataclass(frozen=True, eq=False)
class SimulatedFrame:
    """A scan, and the ground truth at its stamp."""

    scan: Scan
    labels: Array
    """(N,) indices into `POINT_CLASSES`."""
    boxes: Boxes
    """Every road user with at least one return, in the scan frame."""
    box_point_counts: Array
    """The number of returns from each of `boxes`."""
    pose: Array
    """4x4, scan to world."""


def simulate_drive(
    scan_count: int,
    seed: int = 0,
    sensor: Sensor = _ROOF_SENSOR,
    speed: float = 6.0,
    place: Place = "street",
    obstacles: Sequence[Shape] = (),
) -> Iterator[SimulatedFrame]:
    """Simulate `scan_count` scans from a vehicle that keeps its lane at `speed` m/s."""
    length = scan_count / sensor.rate * speed
    if place == "loop" and length < (min_length := _LOOP.min_circumference + _LOOP.overlap):
        raise InputError(
            f"a loop needs {min_length:g} m, got {length:g} m: increase scans={scan_count} "
            f"or speed={speed:g}"
        )
    world_factories: dict[Place, Callable[[], World]] = {
        "street": lambda: Street(seed, length, speed),
        "loop": lambda: Street(seed, length - _LOOP.overlap, speed, loop=True),
        "warehouse": lambda: Warehouse(seed, length),
        "tunnel": lambda: Tunnel(seed, length),
        "yard": lambda: Yard(seed, length),
    }
    world = world_factories[place]()
    if obstacles:
        add_roadside_obstacles(world, obstacles, length)
    return simulate_scans(world, sensor, speed, range(scan_count), seed)


def simulate_scans(
    world: World, sensor: Sensor, speed: float, scan_indices: Iterable[int], seed: int = 0
) -> Iterator[SimulatedFrame]:
    """Simulate the scans at `scan_indices` of a drive that passes station 0 at scan index 0."""
    directions, sway = sensor.compute_directions(), min(speed / 6, 1)

    def compute_sensor_pose(time: float) -> Array:
        pose = world.compute_pose(
            speed * time, world.sensor_offset + 0.2 * np.sin(time * sway), z_offset=sensor.height
        )
        tilt = 0.4 * sway * np.sin(1.7 * time), sensor.pitch + 0.5 * sway * np.sin(2.3 * time)
        pose[:3, :3] = pose[:3, :3] @ Rotation.from_euler("xy", tilt, degrees=True).as_matrix()
        return pose

    for scan_index in scan_indices:
        rng = np.random.default_rng([seed, scan_index])
        yield _render_frame(
            world, sensor, directions, compute_sensor_pose, scan_index / sensor.rate, rng
        )


def _render_frame(
    world: World,
    sensor: Sensor,
    directions: Array,
    compute_sensor_pose: Callable[[float], Array],
    time: float,
    rng: np.random.Generator,
) -> SimulatedFrame:
    """Ray-cast one scan that starts at `time` s."""
    pose, actors = compute_sensor_pose(time), world.locate_actors(time)
    actors = [
        entry for entry in actors if np.hypot(*(entry[2] - pose)[:2, 3]) < sensor.max_range + 9
    ]
    static = world.static_solids
    min_ranges = np.hypot(*(static[:, 1:3] - pose[:2, 3]).T) - np.hypot(*static[:, 4:6].T)
    moving = (transform_solids(actor.geometry.parts, actor_pose) for _, actor, actor_pose in actors)
    groups = [static[min_ranges < sensor.max_range], *moving]
    owners = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    solids, sector_count = np.concatenate(groups), _SECTOR_COUNT if sensor.turning else 1
    sectors = np.arange(len(directions)) % sensor.columns * sector_count // sensor.columns
    ranges, hits = np.empty(len(directions)), np.empty(len(directions), int)
    for sector in range(sector_count):
        sector_pose = compute_sensor_pose(time + sector / sector_count / sensor.rate)
        mask = sectors == sector
        relative = solids.copy()
        relative[:, 1:4] -= sector_pose[:3, 3]
        rays = directions[mask] @ sector_pose[:3, :3].T
        ranges[mask], hits[mask] = cast_rays(
            relative, rays, sensor.max_range, int(rng.integers(2**31))
        )
    ranges += np.repeat(rng.normal(0, sensor.noise / 2, sensor.beams), sensor.columns)
    reflectivity = solids[hits, REFLECTIVITY]
    dropout = 0.02 + 0.5 * (ranges / sensor.max_range) ** 2 + 0.3 * (reflectivity < 0.07)
    is_detected = (hits >= 0) & (rng.random(len(hits)) > dropout)
    gain = np.repeat(rng.normal(1, 0.1, sensor.beams), sensor.columns)
    intensity = (reflectivity * gain + rng.normal(0, 0.06, len(hits))).clip(0, 1)
    xyz = directions * (ranges + rng.normal(0, sensor.noise, len(hits)))[:, None]
    xyz = sensor.apply_dirt(xyz, directions)
    stamp_ns = START_NS + round(time * 1e9)
    times = (
        (sectors[is_detected] / sector_count / sensor.rate).astype("f4") if sensor.turning else None
    )
    scan = Scan(
        xyz[is_detected].astype("f4"), intensity[is_detected].astype("f4"), stamp_ns, time=times
    )

    point_counts = np.bincount(owners[hits[is_detected]], minlength=len(groups))[1:]
    instances = [
        Instance(track, actor.geometry, actor_pose, actor.speed)
        for track, actor, actor_pose in actors
    ]
    boxes = make_boxes(instances, BOX_CLASSES)
    labels = solids[hits[is_detected], LABEL].astype(np.uint8)
    return SimulatedFrame(
        scan,
        labels,
        boxes[point_counts > 0].transformed(invert_transform(pose)),
        point_counts[point_counts > 0],
        pose,
    )
