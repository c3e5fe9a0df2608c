"""Road users and street furniture for drives. Each stands on z = 0 and faces +x; meters."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from pt3_perception.simulation.solids import BOX, CYLINDER, ELLIPSOID, Solid, Triple, make_solid

VEHICLE_PARTS = ("body", "wheel", "cabin", "load")
_WHEEL_PART_NAMES = ("wheel",) * 4


class RoadUser(NamedTuple):
    """An object's box class, its box size (length, width, height) and its solids."""

    name: str
    size: Triple
    parts: list[Solid]
    part_names: tuple[str, ...] = ()
    """For a vehicle: which of `VEHICLE_PARTS` each solid is."""


def _make_wheels(length: float, width: float, diameter: float) -> list[Solid]:
    size = (diameter, 0.3, diameter)
    return [
        make_solid(ELLIPSOID, "vehicle", (x, y, diameter / 2), size, 0.08)
        for x in (-0.31 * length, 0.31 * length)
        for y in (0.15 - width / 2, width / 2 - 0.15)
    ]


def make_car(rng: Generator) -> RoadUser:
    is_van = rng.random() < 0.15
    length = rng.uniform(4.5, 5.6) if is_van else rng.uniform(3.4, 4.8)
    width = rng.uniform(1.8, 2.0) if is_van else rng.uniform(1.55, 1.85)
    height = rng.uniform(1.85, 2.4) if is_van else rng.uniform(1.4, 1.7)
    albedo, beltline = rng.uniform(0.02, 0.5), rng.uniform(0.85, 1.05)
    cabin_length = length * (0.8 if is_van else rng.uniform(0.45, 0.65))
    cabin_x = -min(0.14 * length, (length - cabin_length) / 2)
    cabin_height = height - beltline
    body_size = length - 0.6, width - 0.1, 0.3
    glass = (cabin_x, 0, beltline), (cabin_length * 1.2, width, 2 * cabin_height)
    cabin_center = cabin_x, 0, beltline + cabin_height / 2
    cabin = cabin_center, (cabin_length * 0.85, width - 0.3, cabin_height)
    roof = (cabin_x, 0, height - 0.04), (cabin_length * 0.8, width - 0.35, 0.08)
    parts = [
        make_solid(BOX, "vehicle", (0, 0, 0.5), (length - 0.3, width, 0.5), albedo),
        make_solid(CYLINDER, "vehicle", (0, 0, 0.5), (length, width, 0.45), albedo),
        make_solid(BOX, "vehicle", (-0.1, 0, beltline - 0.15), body_size, albedo),
        make_solid(ELLIPSOID, "vehicle", *glass, albedo, transparency=0.5),
        make_solid(BOX, "vehicle", *cabin, albedo, transparency=0.1 if is_van else 0.6),
        make_solid(BOX, "vehicle", *roof, albedo),
    ]
    part_names = ("body",) * 3 + ("cabin",) * 3 + _WHEEL_PART_NAMES
    return RoadUser(
        "car", (length, width, height), parts + _make_wheels(length, width, 0.64), part_names
    )


def make_truck(rng: Generator) -> RoadUser:
    length, width, height = rng.uniform(6, 17), rng.uniform(2.2, 2.6), rng.uniform(2.7, 4)
    albedo = rng.uniform(0.1, 0.6)
    if rng.random() < 0.35:  # a bus
        part_names = "body", "cabin", "body"
        parts = [
            make_solid(BOX, "vehicle", (0, 0, 0.85), (length, width, 1.1), albedo),
            make_solid(BOX, "vehicle", (0, 0, 1.9), (length, width, 1.0), albedo, transparency=0.6),
            make_solid(
                BOX, "vehicle", (0, 0, height / 2 + 1.2), (length, width, height - 2.4), albedo
            ),
        ]
    else:
        part_names = "cabin", "load", "body"
        load = (length - 2.1, width, height - 1)
        parts = [
            make_solid(
                BOX, "vehicle", (length / 2 - 0.95, 0, 1.5), (1.9, width - 0.1, 2.2), albedo
            ),
            make_solid(BOX, "vehicle", (-1.05, 0, height / 2 + 0.5), load, albedo),
            make_solid(BOX, "vehicle", (0, 0, 0.75), (length - 0.3, width - 0.8, 0.5), 0.1),
        ]
    parts += _make_wheels(length, width, 1.0)
    return RoadUser("truck", (length, width, height), parts, part_names + _WHEEL_PART_NAMES)


def _make_figure(rng: Generator, height: float, stride: float) -> list[Solid]:
    albedo = rng.uniform(0.1, 0.5)
    parts = [
        make_solid(ELLIPSOID, "person", (0, 0, 0.67 * height), (0.32, 0.44, 0.46 * height), albedo),
        make_solid(ELLIPSOID, "person", (0.03, 0, height - 0.12), (0.2, 0.17, 0.24), 0.3),
    ]
    for side in (-1, 1):
        leg, arm = (side * stride, side * 0.1), (-side * stride / 2, side * 0.24)
        parts.append(
            make_solid(CYLINDER, "person", (*leg, height / 4), (0.17, 0.15, height / 2), albedo)
        )
        parts.append(make_solid(CYLINDER, "person", (*arm, 0.63 * height), (0.1, 0.1, 0.6), albedo))
    return parts


def make_pedestrian(rng: Generator) -> RoadUser:
    height, stride = rng.uniform(1.45, 1.92), rng.uniform(0, 0.25)
    return RoadUser(
        "pedestrian", (0.5 + 2 * stride, 0.62, height), _make_figure(rng, height, stride)
    )


def make_bicycle(rng: Generator) -> list[Solid]:
    albedo = rng.uniform(0.1, 0.4)
    parts = [
        make_solid(ELLIPSOID, "person", (x, 0, 0.35), (0.7, 0.08, 0.7), 0.1, transparency=0.4)
        for x in (-0.53, 0.53)
    ]
    parts.append(
        make_solid(BOX, "person", (0.1, 0, 0.7), (0.9, 0.08, 0.3), albedo, transparency=0.4)
    )
    parts.append(make_solid(BOX, "person", (0.35, 0, 1.08), (0.3, 0.55, 0.1), albedo))
    return parts


def make_cyclist(rng: Generator) -> RoadUser:
    height = rng.uniform(1.6, 1.85)
    return RoadUser(
        "cyclist", (1.76, 0.62, height), make_bicycle(rng) + _make_figure(rng, height, 0.12)
    )


def make_tree(rng: Generator) -> list[Solid]:
    trunk, crown, diameter = rng.uniform(1.8, 4.5), rng.uniform(2, 7), rng.uniform(0.15, 0.6)
    parts = [
        make_solid(
            CYLINDER, "vegetation", (0, 0, trunk * 0.6), (diameter, diameter, trunk * 1.2), 0.3
        )
    ]
    for _ in range(4):
        x, y, z = rng.normal(0, crown / 5, 3)
        width, height = crown * rng.uniform(0.5, 1, 2)
        center, depth = (x, y, trunk + crown * 0.4 + z / 2), rng.uniform(0.4, 1.6)
        parts.append(
            make_solid(ELLIPSOID, "vegetation", center, (width, width, height), 0.35, depth=depth)
        )
    return parts


def make_bush(rng: Generator) -> list[Solid]:
    length, width, height = rng.uniform(0.7, 4), rng.uniform(0.7, 2.5), rng.uniform(0.6, 2.6)
    size, depth = (length, width, height * 1.4), rng.uniform(0.05, 0.35)
    return [make_solid(ELLIPSOID, "vegetation", (0, 0, height * 0.3), size, 0.38, depth=depth)]


def make_boundary(rng: Generator, length: float) -> list[Solid]:
    """A hedge, a fence or a wall."""
    height, draw = rng.uniform(0.6, 2.1), rng.random()
    center = (0, 0, height / 2)
    if draw < 0.45:
        size = (length, rng.uniform(0.6, 1.5), height)
        return [make_solid(BOX, "vegetation", center, size, 0.4, depth=rng.uniform(0.05, 0.25))]
    transparency = rng.uniform(0.2, 0.75) if draw < 0.75 else 0.0
    size = (length, 0.05 if transparency else 0.25, height)
    return [
        make_solid(BOX, "building", center, size, rng.uniform(0.15, 0.5), transparency=transparency)
    ]


def make_building(rng: Generator, length: float, depth: float) -> list[Solid]:
    height, albedo = rng.uniform(3, 16), rng.uniform(0.15, 0.55)
    parts = [make_solid(BOX, "building", (0, 0, height / 2), (length, depth, height), albedo)]
    for _ in range(rng.integers(5)):  # porches, bays and balconies
        width = rng.uniform(0.5, 4)
        protrusion = rng.uniform(0.2, 2.5)
        part_height = rng.uniform(1, 3)
        center = (rng.uniform(-0.4, 0.4) * length, 0, part_height / 2 + float(rng.choice([0, 2.6])))
        parts.append(
            make_solid(
                BOX, "building", center, (width, depth + protrusion, part_height), albedo * 0.8
            )
        )
    return parts


def make_pole(rng: Generator) -> list[Solid]:
    is_sign = rng.random() < 0.5
    height = (
        rng.uniform(2.2, 3.4)
        if is_sign
        else float(rng.choice([1.0, rng.uniform(4, 9)], p=[0.2, 0.8]))
    )
    diameter = rng.uniform(0.06, 0.1) if is_sign else rng.uniform(0.1, 0.25)
    parts = [make_solid(CYLINDER, "pole", (0, 0, height / 2), (diameter, diameter, height), 0.3)]
    if is_sign:
        width, part_height = rng.uniform(0.4, 0.9, 2)
        parts.append(
            make_solid(
                BOX, "pole", (0.05, 0, height - part_height / 2), (0.03, width, part_height), 0.9
            )
        )
    return parts


def make_bollards(rng: Generator) -> list[Solid]:
    diameter, height, spacing = rng.uniform(0.07, 0.3), rng.uniform(0.7, 1.6), rng.uniform(1.2, 3)
    size, positions = (diameter, diameter, height), spacing * np.arange(rng.integers(1, 5))
    return [make_solid(CYLINDER, "pole", (x, 0, height / 2), size, 0.35) for x in positions]


def make_shed(rng: Generator) -> list[Solid]:
    """A garage, hut or shelter: a hard negative of the size of a van."""
    length, width, height = rng.uniform(1.5, 7), rng.uniform(1.2, 4), rng.uniform(1.4, 3)
    albedo, eaves = rng.uniform(0.03, 0.5), rng.uniform(0, 0.8)
    roof = make_solid(
        BOX, "building", (0, 0, height), (length + eaves, width + eaves, 0.12), albedo
    )
    return [make_solid(BOX, "building", (0, 0, height / 2), (length, width, height), albedo), roof]


def make_flower_bed(rng: Generator) -> list[Solid]:
    size = rng.uniform(1.5, 7), rng.uniform(1, 3), rng.uniform(0.5, 0.9)
    return [
        make_solid(BOX, "vegetation", (0, 0, size[2] / 2), size, 0.38, depth=rng.uniform(0.2, 0.8))
    ]


def make_clutter(rng: Generator) -> list[Solid]:
    """A bin, cabinet, cone or crate."""
    length, width, height = rng.uniform(0.3, 1.5), rng.uniform(0.3, 0.9), rng.uniform(0.4, 1.5)
    shape, albedo = int(rng.integers(3)), rng.uniform(0.1, 0.7)
    return [make_solid(shape, "other", (0, 0, height / 2), (length, width, height), albedo)]
