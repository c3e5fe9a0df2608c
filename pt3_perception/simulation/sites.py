"""Static scenes for training the registrar: streets, campuses and buildings with several floors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.random import Generator

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import make_yaw_transform
from pt3_perception.simulation import objects, props
from pt3_perception.simulation.district import District, LandUse
from pt3_perception.simulation.mounts import sample_viewpoint
from pt3_perception.simulation.solids import BOX, CYLINDER, Solid, Triple, make_solid
from pt3_perception.simulation.world import transform_solids

_STREET_LENGTH, _SLAB_THICKNESS, _RAMP_WIDTH = 80.0, 0.3, 5.0  # m
_LAND_USES: tuple[LandUse, ...] = ("street",) * 7 + ("park", "plaza", "parking_lot", "depot")
# Factories, and the largest count on one campus
_CAMPUS_PROPS: tuple[tuple[Callable[[Generator], list[Solid]], int], ...] = (
    (props.make_tree, 110),
    (objects.make_tree, 40),
    (props.make_sapling, 25),
    (props.make_shrub, 50),
    (props.make_thicket, 25),
    (props.make_lamp, 30),
    (props.make_wall, 14),
    (props.make_railing, 12),
    (props.make_bench, 12),
    (props.make_bin, 12),
    (props.make_shelter, 4),
    (props.make_pillar, 8),
    (objects.make_flower_bed, 12),
    (objects.make_pole, 15),
)


@dataclass
class Site:
    """Groups of solids in the world frame, and the 4x4 poses on the floor where walks may start."""

    static: list[Array] = field(default_factory=list)
    movable: list[Array] = field(default_factory=list)
    """Parked vehicles and furniture, some of which are absent from each traversal."""
    starts: list[Array] = field(default_factory=list)
    road: Callable[[float], Array] | None = None
    """The 4x4 pose of a vehicle at a fraction of the site's road, if it has one."""
    is_indoors: bool = False


def _make_box(
    x: float, y: float, bottom: float, size: Triple, pitch: float = 0.0, label: str = "building"
) -> Solid:
    return make_solid(BOX, label, (x, y, bottom + size[2] / 2), size, 0.4, pitch=pitch)


def _place_solids(parts: list[Solid], x: float, y: float, z: float, yaw: float) -> Array:
    return transform_solids(parts, make_yaw_transform(yaw, (x, y, z)))


def make_street(rng: Generator) -> Site:
    land_use = _LAND_USES[rng.integers(len(_LAND_USES))]
    district = District(int(rng.integers(2**31)), _STREET_LENGTH, land_use)
    lanes = district.lane_offsets
    return Site(
        [district.static_solids],
        [transform_solids(parked.geometry.parts, parked.pose) for parked in district.parked],
        [sample_viewpoint(rng, district, station).base for station in rng.uniform(20, 60, 6)],
        lambda fraction: district.compute_pose(fraction * _STREET_LENGTH, rng.choice(lanes)),
    )


def _make_facade_building(rng: Generator, length: float, depth: float) -> list[Solid]:
    """A block with wings, and perhaps an arcade, pilasters, balconies, steps or a pitched roof."""
    height, base = rng.uniform(4, 28), rng.uniform(3, 6) * (rng.random() < 0.3)
    parts = [_make_box(0, 0, base, (length, depth, height))]
    spacing, thickness = rng.uniform(2.5, 7), rng.uniform(0.3, 0.9)
    if base:
        parts.append(_make_box(0, 0, 0, (length * rng.uniform(0.2, 0.9), depth * 0.5, base)))
    if base or rng.random() < 0.5:
        size = thickness, thickness, base + height * float(rng.choice([0.02, 1]))
        stations = np.arange(-length / 2, length / 2, spacing)
        parts += [_make_box(x, side * depth / 2, 0, size) for x in stations for side in (-1, 1)]
    if rng.random() < 0.5:
        size = length * rng.uniform(0.3, 1), depth + rng.uniform(0.5, 4), rng.uniform(0.2, 1.2)
        parts += [_make_box(0, 0, z, size) for z in np.arange(3, height, rng.uniform(3, 4.5))]
    for _ in range(rng.integers(1, 8)):
        size = rng.uniform(1, 9), depth + rng.uniform(0.5, 7), rng.uniform(2, height + 3)
        parts.append(_make_box(rng.uniform(-0.5, 0.5) * length, rng.normal(0, 1), 0, size))
    if rng.random() < 0.4:
        x, width = rng.uniform(-0.3, 0.3) * length, rng.uniform(2, 10)
        steps = range(1, rng.integers(3, 10))
        parts += [_make_box(x, 0, 0, (width, depth + 7 - 0.7 * i, 0.18 * i)) for i in steps]
    if height < 10 and rng.random() < 0.7:
        side = min(length, 12) * 0.7
        parts.append(_make_box(0, 0, base + height - side / 2, (side, depth, side), np.pi / 4))
    return parts


def make_campus(rng: Generator) -> Site:
    """Buildings, terraces and vegetation on both sides of a path along the x axis."""
    site = Site([np.array([_make_box(0, 0, -1, (400, 400, 1), label="road")])])
    clearance, grid_yaw = rng.uniform(3.5, rng.choice([8, 25])), rng.normal(0, 0.15)
    for side in (-1, 1):
        x, occupancy = -90.0, rng.uniform(0.3, 1)
        while x < 90:
            length, depth = rng.uniform(8, rng.choice([16, 50])), rng.uniform(8, 20)
            y = side * (clearance + depth / 2 + 3 + 0.1 * length + rng.exponential(6))
            yaw = grid_yaw if rng.random() < 0.75 else rng.normal(0, 0.4)
            if rng.random() < occupancy:
                parts = _make_facade_building(rng, length, depth)
                site.static.append(_place_solids(parts, x + length / 2, y, 0, yaw))
            x += length + rng.uniform(1, 16)
    for _ in range(rng.integers(10)):  # terraces, and embankments that slope
        size = rng.uniform(4, 25), rng.uniform(3, 12), rng.uniform(3.3, 5.5)
        pitch = rng.uniform(0.05, 0.35) * (rng.random() < 0.5)
        y = rng.choice([-1, 1]) * (3 + size[1] / 2 + rng.exponential(12))
        parts = [_make_box(0, 0, -3, size, pitch)]
        site.static.append(_place_solids(parts, rng.uniform(-70, 70), y, 0, grid_yaw))

    def sample_position() -> tuple[float, float]:
        return rng.uniform(-85, 85), rng.choice([-1, 1]) * (2.5 + rng.exponential(clearance + 6))

    for make_prop, max_count in _CAMPUS_PROPS:
        for _ in range(int(max_count * rng.random() ** 1.5)):
            yaw = grid_yaw + rng.choice([0, 0, np.pi / 2, rng.uniform(0, 7)])
            site.static.append(_place_solids(make_prop(rng), *sample_position(), 0, yaw))
    site.movable = [
        _place_solids(objects.make_car(rng).parts, *sample_position(), 0, grid_yaw)
        for _ in range(rng.integers(25))
    ]
    site.starts = [make_yaw_transform(0, (x, 0, 0)) for x in rng.uniform(-22, 22, 6)]
    site.road = lambda fraction: make_yaw_transform(0, (80 * fraction - 40, rng.normal(0, 0.4), 0))
    return site


def _make_partitions(rng: Generator, length: float, width: float, height: float) -> list[Solid]:
    """Rooms with doorways, on both sides of a corridor along the x axis."""
    parts, half_corridor = [], rng.uniform(1, 2.5)
    for side in (-1, 1):
        x = -length / 2
        while x < length / 2 - 3:
            room_length, door = rng.uniform(3, 12), rng.uniform(0.9, 2.5)
            y, depth = side * (half_corridor + rng.choice([0, 0, 1.5])), width / 2 - half_corridor
            if rng.random() < 0.8:
                size = room_length - door, 0.15, height
                parts.append(_make_box(x + size[0] / 2, y, 0, size))
                parts.append(_make_box(x, y + side * depth / 2, 0, (0.15, depth, height)))
            x += room_length
    return parts


def _make_floor_plan(rng: Generator, use: str, length: float, width: float, height: float) -> Array:
    """Walls, cores, pillars, beams and racks of one floor, with its surface at z = 0."""
    wall_height = height if use != "garage" or rng.random() < 0.6 else 1.1
    parts = [_make_box(0, side * width / 2, 0, (length, 0.3, wall_height)) for side in (-1, 1)]
    parts += [_make_box(side * length / 2, 0, 0, (0.3, width, wall_height)) for side in (-1, 1)]
    for _ in range(rng.integers(1, 6)):
        size = rng.uniform(2, 8), rng.uniform(2, 6), min(height, rng.uniform(2.5, 9))
        y = rng.choice([-1, 1]) * rng.uniform(5, max(width / 2, 6))
        core = _make_box(rng.uniform(-0.45, 0.45) * length, y, 0, size)
        parts.append(core._replace(yaw=rng.uniform(0, 2) * (rng.random() < 0.33)))
    if use == "office":
        return np.array(parts + _make_partitions(rng, length, width, height))
    spacing, thickness, shape = (
        rng.uniform(5, 10, 2),
        rng.uniform(0.3, 0.9),
        int(rng.choice([BOX, CYLINDER])),
    )
    lanes = np.arange(spacing[1] / 2, width / 2, spacing[1])
    beam_depth = rng.uniform(0.3, 0.8) * (rng.random() < 0.6)
    for x in np.arange(-length / 2 + 3, length / 2, spacing[0]):
        for y in (*lanes, *-lanes):
            size = thickness, thickness, height
            parts.append(make_solid(shape, "pole", (x, y, height / 2), size, 0.4))
            if use == "hall" and rng.random() < 0.6:
                size = (
                    spacing[0] * rng.uniform(0.3, 1),
                    rng.uniform(1, 2),
                    height * rng.uniform(0.2, 0.8),
                )
                parts.append(_make_box(x + spacing[0] / 2, y, 0, size))
        if beam_depth:
            bottom = height - _SLAB_THICKNESS - beam_depth
            parts.append(_make_box(x, 0, bottom, (0.4, width, beam_depth)))
    return np.array(parts)


def make_building(rng: Generator) -> Site:
    """A garage, an office or a hall. Ramps along one wall join floors that may share a plan."""
    use = str(rng.choice(["garage", "office", "hall"], p=[0.4, 0.4, 0.2]))
    length, width = rng.uniform(30, 90), rng.uniform(16, 50)
    height = rng.uniform(5, 11) if use == "hall" else rng.uniform(2.7, 4.2)
    floor_count, ramp_length = 1 if use == "hall" else rng.integers(1, 4), min(length - 12, 28)
    site, plan = Site(is_indoors=True), _make_floor_plan(rng, use, length, width, height)
    ramp_y, landing_length = (_RAMP_WIDTH - width) / 2, (length - ramp_length) / 2
    for floor in range(floor_count + 1):
        z, slabs = floor * height, [(0.0, 0.0, length + 40 * (not floor), width + 40 * (not floor))]
        if 0 < floor < floor_count:
            slabs = [(0.0, _RAMP_WIDTH / 2, length, width - _RAMP_WIDTH)]
            ends = np.array([-1, 1]) * (length - landing_length) / 2
            slabs += [(x, ramp_y, landing_length, _RAMP_WIDTH) for x in ends]
            size = float(np.hypot(ramp_length, height)), _RAMP_WIDTH, 0.2
            pitch = -np.arctan2(height, ramp_length)
            site.static.append(np.array([_make_box(0, ramp_y, z - height / 2 - 0.2, size, pitch)]))
            site.starts.append(make_yaw_transform(0, (0, ramp_y, z - height / 2)))
        bottom, label = z - _SLAB_THICKNESS, "building" if floor else "road"
        parts = [_make_box(x, y, bottom, (a, b, _SLAB_THICKNESS), 0, label) for x, y, a, b in slabs]
        site.static.append(np.array(parts))
        if floor == floor_count:
            break
        plan = plan if rng.random() < 0.6 else _make_floor_plan(rng, use, length, width, height)
        site.static.append(plan + z * np.eye(plan.shape[1])[3])
        site.starts += [make_yaw_transform(0, (x, 0, z)) for x in rng.normal(0, 0.12 * length, 3)]
        for _ in range(int(length * width * rng.uniform(0.004, 0.04))):
            size = rng.uniform(0.4, 2.5), rng.uniform(0.4, 1.5), rng.uniform(0.5, 2.2)
            is_car = use == "garage" and rng.random() < 0.5
            parts = objects.make_car(rng).parts if is_car else [_make_box(0, 0, 0, size)]
            x, y = (
                rng.uniform(-0.48, 0.48) * length,
                rng.choice([-1, 1]) * rng.uniform(4, width / 2),
            )
            yaw = float(rng.choice([0, np.pi / 2, np.pi / 2, rng.uniform(0, 7)]))
            site.movable.append(_place_solids(parts, x, y, z, yaw))
    return site
