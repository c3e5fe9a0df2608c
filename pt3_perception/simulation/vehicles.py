"""Vehicles with varied shapes for the training set. Each stands on z = 0 and faces +x; meters."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from pt3_perception.simulation.objects import RoadUser
from pt3_perception.simulation.solids import BOX, Solid, make_rod, make_solid

Interval = tuple[float, float]
_DARK, _GLASS, _RETROREFLECTOR = 0.05, 0.025, 1.5
_BOX_MARGIN = 0.06


class _CarStyle(NamedTuple):
    class_name: str
    probability: float
    length: Interval
    width: Interval
    height: Interval
    cabin: Interval
    """The cabin's rear and front ends, as fractions of the length from the center."""
    has_cargo_body: bool = False


_CAR_STYLES = {
    "city": _CarStyle("car", 0.06, (2.7, 3.7), (1.5, 1.68), (1.42, 1.75), (-0.48, 0.34)),
    "hatchback": _CarStyle("car", 0.22, (3.7, 4.4), (1.62, 1.82), (1.4, 1.56), (-0.48, 0.27)),
    "sedan": _CarStyle("car", 0.25, (4.2, 5.0), (1.7, 1.9), (1.35, 1.52), (-0.37, 0.25)),
    "wagon": _CarStyle("car", 0.08, (4.4, 4.9), (1.72, 1.88), (1.42, 1.6), (-0.49, 0.24)),
    "suv": _CarStyle("car", 0.2, (4.2, 5.2), (1.8, 2.02), (1.6, 1.95), (-0.49, 0.25)),
    "pickup": _CarStyle("car", 0.06, (5.0, 5.8), (1.82, 2.05), (1.72, 1.98), (-0.17, 0.27)),
    "minivan": _CarStyle("van", 0.06, (4.3, 5.2), (1.7, 1.98), (1.75, 2.0), (-0.49, 0.37)),
    "van": _CarStyle(
        "van", 0.07, (4.5, 6.2), (1.8, 2.08), (1.9, 2.6), (-0.1, 0.4), has_cargo_body=True
    ),
}


def _make_block(
    x: Interval,
    width: float,
    z: Interval,
    reflectivity: float,
    *,
    y: float = 0.0,
    bevel: float = 0.0,
    transparency: float = 0.0,
) -> Solid:
    """A box that spans the intervals `x` and `z`, centered on `y`."""
    center, size = ((x[0] + x[1]) / 2, y, (z[0] + z[1]) / 2), (x[1] - x[0], width, z[1] - z[0])
    return make_solid(
        BOX, "vehicle", center, size, reflectivity, bevel=bevel, transparency=transparency
    )


def _make_axles(positions: list[float], width: float, diameter: float) -> list[Solid]:
    """Two wheels at each x in `positions`."""
    outer, inner, z = width / 2, width / 2 - 0.35 * diameter, diameter / 2
    return [
        make_rod("vehicle", (x, side * inner, z), (x, side * outer, z), diameter, 0.08)
        for x in positions
        for side in (-1, 1)
    ]


def _make_reflectors(length: float, width: float, lamp_height: float) -> list[Solid]:
    """License plates and tail lamps, which are far brighter than paint."""
    rear, front = (-length / 2 - 0.01, -length / 2 + 0.1), (length / 2 - 0.1, length / 2 + 0.01)
    lamp_x, lamp_z = (rear[0] + 0.12, rear[1] + 0.2), (lamp_height - 0.12, lamp_height)
    return [
        *(_make_block(x, 0.5, (0.45, 0.57), _RETROREFLECTOR) for x in (rear, front)),
        *(_make_block(lamp_x, 0.2, lamp_z, 0.9, y=y * width) for y in (-0.35, 0.35)),
    ]


def _assemble(class_name: str, length: float, width: float, parts: list[Solid]) -> RoadUser:
    height = max(part.z + part.half_z for part in parts if not part.pitch)
    return RoadUser(class_name, (length + _BOX_MARGIN, width + _BOX_MARGIN, height), parts)


def make_car(rng: Generator) -> RoadUser:
    """A car or van. Most rays pass through its glass, to the seats and the far pillars."""
    styles = list(_CAR_STYLES.values())
    style = styles[rng.choice(len(styles), p=[style.probability for style in styles])]
    length, width = rng.uniform(*style.length), rng.uniform(*style.width)
    height, albedo = rng.uniform(*style.height), float(np.exp(rng.uniform(-4, -0.6)))
    beltline = min(height * rng.uniform(0.6, 0.67), 1.35)
    clearance = height * rng.uniform(0.1, 0.16)
    rear, front = (length * (end + rng.uniform(-0.01, 0.02)) for end in style.cabin)
    middle = (rear + front) / 2
    cabin_length = front - rear
    hood = beltline - rng.uniform(0.03, 0.16)
    roof_x = middle - 0.38 * cabin_length, middle + 0.29 * cabin_length
    diameter, glass_z = 0.42 + 0.15 * height, (max(2 * beltline - height, clearance), height - 0.02)
    parts = [
        _make_block((-length / 2, length / 2), width, (clearance, hood), albedo,
                    bevel=rng.uniform(0.9, 1.35)),
        _make_block((-length / 2 + 0.05, front + 0.2), width - 0.06, (clearance + 0.1, beltline),
                    albedo, bevel=0.9),
        _make_block((rear, front), width - 0.12, glass_z, _GLASS, bevel=rng.uniform(1.25, 1.55),
                    transparency=rng.triangular(0.3, 0.95, 0.98)),
        _make_block(roof_x, 0.78 * width, (height - 0.16, height), albedo, bevel=1.2),
        *_make_axles([-0.29 * length, 0.31 * length], width, diameter),
        *_make_reflectors(length, width, hood - 0.05),
    ]  # fmt: skip
    pillars = (rear + 0.15, roof_x[0] + 0.1), (middle, middle), (front - 0.15, roof_x[1] - 0.1)
    for side in (-1, 1):
        for (low_x, high_x), diameter in zip(pillars, (0.22, 0.13, 0.1), strict=True):
            low = low_x, side * 0.43 * width, beltline - 0.1
            high = high_x, side * 0.35 * width, height - 0.12
            parts.append(make_rod("vehicle", low, high, diameter, albedo))
        seat_x, seat_z = (middle - 0.1, middle + 0.1), (hood, (beltline + height) / 2 + 0.05)
        parts.append(_make_block(seat_x, 0.4, seat_z, 0.15, y=side * 0.2 * width, bevel=1.2))
    if style.has_cargo_body:
        cargo_x = -length / 2 + 0.02, 0.2 * length
        parts.append(_make_block(cargo_x, width - 0.05, (0.4, height), albedo, bevel=0.55))
    return _assemble(style.class_name, length, width, parts)


def _make_coach_body(
    rng: Generator, length: float, width: float, height: float, section_count: int
) -> list[Solid]:
    """A bus or tram body: sections with window bands, joined by narrower bellows."""
    albedo, clearance = rng.uniform(0.08, 0.6), rng.uniform(0.2, 0.4)
    sill, roof = rng.uniform(1.0, 1.6), height - rng.uniform(0.1, 0.35)
    glazing, bevel = rng.triangular(0.3, 0.95, 0.98), rng.uniform(0.1, 0.5)
    windows = [(sill, 2.1), (2.9, roof - 0.35)] if height > 4 else [(sill, roof - 0.45)]
    levels = [clearance, *(z for window in windows for z in window), roof]
    panels = list(zip(levels[::2], levels[1::2], strict=True))
    joints, parts = np.linspace(-length / 2, length / 2, section_count + 1).tolist(), []
    for index in range(section_count):
        x = joints[index] + 0.4 * (index > 0), joints[index + 1] - 0.4 * (index < section_count - 1)
        parts += [_make_block(x, width, z, albedo, bevel=bevel) for z in panels]
        parts += [_make_block(x, width - 0.04, z, _GLASS, transparency=glazing) for z in windows]
        for pillar in np.linspace(x[0] + 0.1, x[1] - 0.3, int((x[1] - x[0]) / 1.5) + 1).tolist():
            pillar_x, sides = (pillar, pillar + 0.16), (0.05 - width / 2, width / 2 - 0.05)
            parts += [_make_block(pillar_x, 0.1, (sill, roof), albedo, y=y) for y in sides]
            seats_x, seats_z = (pillar, pillar + 0.15), (sill, sill + 0.35)
            parts.append(_make_block(seats_x, width - 0.3, seats_z, 0.2, transparency=0.3))
        equipment = rng.uniform(x[0], x[1] - 2.5)
        parts.append(_make_block((equipment, equipment + 2.5), 1.7, (roof, height), albedo))
        if index:
            parts.append(_make_block((x[0] - 0.8, x[0]), width - 0.2, (0.4, roof - 0.1), 0.12))
    if rng.random() < 0.5:  # an engine bay in place of the rear window
        parts.append(_make_block((-length / 2, 0.5 - length / 2), width, (sill, roof), albedo))
    return parts + _make_reflectors(length, width, sill)


def make_bus(rng: Generator) -> RoadUser:
    """A minibus, a city bus or coach, a double-decker or an articulated bus."""
    lengths, heights, section_count = (
        ((6.8, 9), (2.6, 3.0), 1),
        ((10.5, 13.5), (2.85, 3.7), 1),
        ((10.5, 12.5), (4.1, 4.4), 1),
        ((17, 18.7), (2.9, 3.4), 2),
    )[rng.choice(4, p=[0.15, 0.58, 0.1, 0.17])]
    length, width = rng.uniform(*lengths), rng.uniform(2.35, 2.65)
    parts = _make_coach_body(rng, length, width, rng.uniform(*heights), section_count)
    axles = np.linspace(-0.27 * length, 0.32 * length, section_count + 1).tolist()
    return _assemble("bus", length, width, parts + _make_axles(axles, width + 0.02, 0.98))


def make_tram(rng: Generator) -> RoadUser:
    length, width = rng.uniform(14, 30), rng.uniform(2.2, 2.65)
    parts = _make_coach_body(rng, length, width, rng.uniform(3.3, 3.7), round(length / 8))
    bogies = [x * length + offset for x in (-0.36, 0, 0.36) for offset in (-0.9, 0.9)]
    return _assemble("tram", length, width, parts + _make_axles(bogies, 1.6, 0.65))


def _make_cab(
    rng: Generator, front: float, width: float, height: float
) -> tuple[list[Solid], float]:
    """A truck's cab, with or without a hood, and the x of its rear wall."""
    albedo, hood = rng.uniform(0.04, 0.6), rng.uniform(0.9, 1.7) * (rng.random() < 0.25)
    x = front - hood - rng.uniform(0.6, 0.75) * height, front - hood
    sill, header = 0.58 * height, 0.83 * height
    parts = [
        _make_block(x, width, (0.4, sill), albedo, bevel=0.5),
        _make_block((x[0], x[1] - 0.08), width - 0.1, (sill, header), _GLASS, transparency=0.85),
        _make_block((x[0], x[1] - 1), width - 0.04, (sill, header), albedo),
        _make_block((x[0], x[1] - 0.12), width - 0.06, (header, height), albedo, bevel=0.8),
    ]
    if hood:
        parts.append(_make_block((x[1] - 0.2, front), 0.85 * width, (0.4, sill), albedo, bevel=0.8))
    return parts, x[0]


def _make_load(rng: Generator, x: Interval, width: float, z: Interval) -> list[Solid]:
    """A cargo box, a tank, a tipper body or a flatbed with freight, over side guards."""
    albedo, style = rng.uniform(0.1, 0.7), rng.random()
    parts = [_make_block(x, width, (z[0] - 0.15, z[0]), 0.2)]
    if style < 0.6:
        parts.append(_make_block(x, width, z, albedo))
    elif style < 0.7:
        diameter = min(width, z[1] - z[0])
        axis_z = z[0] + diameter / 2
        parts.append(make_rod("vehicle", (x[0], 0, axis_z), (x[1], 0, axis_z), diameter, albedo))
        parts.append(_make_block(x, 0.5, (axis_z, z[0] + diameter + 0.05), albedo))
    elif style < 0.85:
        parts.append(_make_block(x, width, (z[0], z[0] + rng.uniform(0.4, 1.5)), albedo, bevel=0.2))
    else:
        for start in np.arange(x[0], x[1] - 1.4, 1.6).tolist():
            freight_z = z[0], z[0] + (z[1] - z[0]) * rng.uniform(0.05, 0.9)
            parts.append(_make_block((start, start + 1.4), width - 0.3, freight_z, albedo))
    guard_x = 0.6 * x[0] + 0.4 * x[1], 0.25 * x[0] + 0.75 * x[1]
    parts.append(_make_block(guard_x, width - 0.1, (0.4, z[0] - 0.2), 0.2, bevel=0.3,
                             transparency=rng.uniform(0, 0.9)))  # fmt: skip
    parts.append(_make_block((x[0], x[0] + 0.1), width - 0.2, (0.42, 0.56), 0.5))
    return parts


def make_truck(rng: Generator) -> RoadUser:
    """A light, rigid or articulated truck. A tractor and its semi-trailer share one box."""
    lengths, widths, cab_heights, heights, diameter = (
        ((5, 7), (1.9, 2.3), (2.0, 2.4), (2.4, 3.2), 0.72),
        ((7, 12), (2.35, 2.6), (2.6, 3.3), (3.1, 4), 1.0),
        ((13, 18.5), (2.48, 2.62), (3.0, 3.9), (3.6, 4.1), 1.04),
    )[rng.choice(3, p=[0.3, 0.38, 0.32])]
    length, width = rng.uniform(*lengths), rng.uniform(*widths)
    rear, front = -length / 2, length / 2
    parts, cab_rear = _make_cab(rng, front, width - rng.uniform(0, 0.2), rng.uniform(*cab_heights))
    axles, spacing = [front - 1.3, rear + 0.24 * length], rng.uniform(0.1, 0.4)
    if length > 12.5:
        axles += [axles[1] - 1.3, axles[1] + 1.3, cab_rear - 2.6]
        spacing = rng.uniform(0.4, 1.3)
    elif length > 9:
        axles.append(axles[1] + 1.3)
    deck = diameter + rng.uniform(0.1, 0.25)
    parts += _make_load(rng, (rear, cab_rear - spacing), width, (deck, rng.uniform(*heights)))
    parts.append(_make_block((rear + 0.2, cab_rear), 1.0, (0.6 * diameter, deck - 0.1), _DARK))
    parts += _make_axles(axles, width - 0.05, diameter) + _make_reflectors(length, width, deck)
    return _assemble("truck", length, width, parts)


def make_trailer(rng: Generator) -> RoadUser:
    """An unhitched semi-trailer on its landing legs, or a car trailer with a drawbar."""
    if rng.random() < 0.6:
        length, width = rng.uniform(7, 13.7), rng.uniform(2.45, 2.6)
        parts = _make_load(rng, (-length / 2, length / 2), width, (1.2, rng.uniform(3.5, 4)))
        parts += _make_axles([1.6 - length / 2, 2.9 - length / 2], width - 0.05, 1.0)
        legs_x = length / 2 - 2.6, length / 2 - 2.45
        parts += [_make_block(legs_x, 0.15, (0, 1.1), 0.2, y=y) for y in (-0.6, 0.6)]
    else:
        length, width = rng.uniform(3, 6.5), rng.uniform(1.5, 2.3)
        x, z = (-length / 2, length / 2 - 1), (0.45, rng.uniform(0.95, 2.6))
        parts = [
            _make_block(x, width - 0.1, z, rng.uniform(0.1, 0.6), bevel=rng.uniform(0, 0.8)),
            _make_block((x[1], length / 2), 0.15, (0.4, 0.52), 0.3),
            *_make_axles([-0.6], width, 0.6),
        ]
    return _assemble("trailer", length, width, parts)


def make_long_vehicle(rng: Generator) -> RoadUser:
    """A truck, bus or tram."""
    return (make_truck, make_bus, make_tram)[rng.choice(3, p=[0.64, 0.31, 0.05])](rng)
