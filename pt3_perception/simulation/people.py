"""Articulated people and two-wheelers. Each stands on z = 0 and faces +x; meters and radians."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from pt3_perception.simulation import objects, props
from pt3_perception.simulation.objects import RoadUser
from pt3_perception.simulation.solids import (
    BOX,
    ELLIPSOID,
    YAW,
    Solid,
    Triple,
    compute_extents,
    has_label,
    make_rod,
    make_solid,
)

LimbAngles = Sequence[tuple[float, float]]
"""For the right and left limb: its upper and lower segments' angles forward of straight down."""
_LEG_SEGMENT, _ARM_SEGMENT, _TORSO = 0.255, 0.19, 0.32  # fractions of the stature
_MIN_FOOTPRINT, _BOX_MARGIN = 0.5, 0.08


def _fit_box(class_name: str, parts: list[Solid]) -> RoadUser:
    """Center `parts` on the box around those labeled person; a bench or cart stays outside it."""
    solids = np.array(parts)
    solids = solids[has_label(solids, "person")]
    extents = compute_extents(solids)
    cos, sin = np.abs(np.cos(solids[:, [YAW]])), np.abs(np.sin(solids[:, [YAW]]))
    extents[:, :2] = cos * extents[:, :2] + sin * extents[:, 1::-1]
    low, high = (solids[:, 1:4] - extents).min(axis=0), (solids[:, 1:4] + extents).max(axis=0)
    x, y = ((low + high)[:2] / 2).tolist()
    length, width = ((high - low)[:2] + _BOX_MARGIN).clip(_MIN_FOOTPRINT).tolist()
    centered = [Solid(part[0], part[1] - x, part[2] - y, *part[3:]) for part in parts]
    return RoadUser(class_name, (length, width, float(high[2])), centered)


def _make_limb(
    joint: Triple, angles: Sequence[float], length: float, diameter: float, reflectivity: float
) -> list[Solid]:
    """One segment of `length` per angle, each thinner than the last, hanging from `joint`."""
    parts = []
    for angle in angles:
        end = joint[0] + length * math.sin(angle), joint[1], joint[2] - length * math.cos(angle)
        parts.append(make_rod("person", joint, end, diameter, reflectivity))
        joint, diameter = end, 0.75 * diameter
    return parts


def _make_figure(
    rng: Generator, stature: float, hip: Triple, lean: float, legs: LimbAngles, arms: LimbAngles
) -> list[Solid]:
    """A body with its pelvis at `hip`, and its torso pitched forward by `lean`."""
    width_scale = (stature / 1.75) ** 0.8 * rng.uniform(0.88, 1.25)
    torso_reflectivity, leg_reflectivity = np.exp(rng.uniform(-2.8, -0.3, 2)).tolist()
    torso = _TORSO * stature

    def locate_on_spine(distance: float, x: float = 0.0, y: float = 0.0) -> Triple:
        return hip[0] + distance * math.sin(lean) + x, y, hip[2] + distance * math.cos(lean)

    chest = 0.25 * width_scale, 0.37 * width_scale, 1.1 * torso
    head = locate_on_spine(0.49 * stature - 0.12, x=0.02)
    parts = [
        make_solid(
            BOX,
            "person",
            locate_on_spine(0.47 * torso),
            chest,
            torso_reflectivity,
            pitch=lean,
            bevel=1.55,
        ),
        make_solid(
            ELLIPSOID,
            "person",
            hip,
            (0.27 * width_scale, 0.37 * width_scale, 0.3 * width_scale),
            leg_reflectivity,
        ),
        make_solid(ELLIPSOID, "person", head, (0.21, 0.17, 0.26), rng.uniform(0.1, 0.4)),
    ]
    for side, leg, arm in zip((-1, 1), legs, arms, strict=True):
        socket = locate_on_spine(0, y=side * 0.095 * width_scale)
        shoulder = locate_on_spine(0.93 * torso, y=side * 0.215 * width_scale)
        parts += _make_limb(
            socket, leg, _LEG_SEGMENT * stature, 0.165 * width_scale, leg_reflectivity
        )
        parts += _make_limb(
            shoulder, arm, _ARM_SEGMENT * stature, 0.1 * width_scale, torso_reflectivity
        )
    if rng.random() < 0.22:  # a backpack
        center = locate_on_spine(0.55 * torso, x=-0.19 * width_scale)
        size = 0.2 * width_scale, 0.31 * width_scale, 0.8 * torso
        parts.append(
            make_solid(BOX, "person", center, size, leg_reflectivity, pitch=lean, bevel=1.2)
        )
    return parts


def _compute_hip_height(stature: float, legs: LimbAngles) -> float:
    """The pelvis height at which the lower foot touches the ground."""
    return _LEG_SEGMENT * stature * max(math.cos(thigh) + math.cos(shin) for thigh, shin in legs)


def make_pedestrian(rng: Generator) -> RoadUser:
    """An adult or child who stands, walks, bends over, or carries or pushes something."""
    is_child = rng.random() < 0.1
    stature = (
        rng.uniform(0.95, 1.45) if is_child else float(np.clip(rng.normal(1.72, 0.1), 1.45, 2))
    )
    stride = rng.uniform(0.1, 0.42) if rng.random() < 0.65 else rng.uniform(0, 0.06)
    legs = [(stride, stride * rng.uniform(0, 1)), (-0.6 * stride, -stride * rng.uniform(1, 2))]
    arms = [(swing * stride, swing * stride + rng.exponential(0.4)) for swing in (-0.8, 0.8)]
    if rng.random() < 0.5:
        legs, arms = legs[::-1], arms[::-1]
    hip_height, lean = _compute_hip_height(stature, legs), rng.uniform(-0.03, 0.12)
    activity, extras = 1.0 if is_child else rng.random(), []
    if activity < 0.08:
        arms, lean = [(0.4, 1.2)] * 2, lean + 0.1
        extras = [part._replace(x=part.x + 1.0) for part in props.make_cart(rng)]
    elif activity < 0.22:  # a bag
        center = 0.0, float(rng.choice([-0.28, 0.28])), hip_height * rng.uniform(0.6, 1.05)
        size = rng.uniform(0.25, 0.45), 0.14, rng.uniform(0.25, 0.4)
        extras = [make_solid(BOX, "person", center, size, rng.uniform(0.1, 0.6), bevel=0.8)]
    elif activity < 0.34:  # a coat or skirt
        size = 0.36, 0.46, hip_height * rng.uniform(0.7, 1.1)
        extras = [make_solid(BOX, "person", (0, 0, 0.9 * hip_height), size, 0.3, bevel=1.7)]
    elif activity < 0.38:
        lean = rng.uniform(0.3, 1)
    figure = _make_figure(rng, stature, (0, 0, hip_height), lean, legs, arms)
    return _fit_box("pedestrian", figure + extras)


def make_sitting_person(rng: Generator) -> RoadUser:
    """A person on a bench or on the ground."""
    stature, is_on_bench = rng.uniform(1.5, 1.9), rng.random() < 0.75
    thigh, shin = (1.5, rng.uniform(-0.2, 0.4)) if is_on_bench else (2.1, rng.uniform(0.7, 0.8))
    legs, arms = [(thigh, shin)] * 2, [(rng.uniform(0, 0.5), rng.uniform(1, 1.8))] * 2
    hip = 0.0, 0.0, _compute_hip_height(stature, legs) + 0.04
    parts = _make_figure(rng, stature, hip, rng.uniform(-0.15, 0.4), legs, arms)
    return _fit_box("person_sitting", parts + (props.make_bench(rng) if is_on_bench else []))


def make_bicycle(rng: Generator) -> RoadUser:
    return _fit_box("bicycle", objects.make_bicycle(rng))


def make_cyclist(rng: Generator) -> RoadUser:
    crank = rng.uniform(-0.35, 0.35)
    legs = [(0.85 + crank, -0.15 - crank / 2), (0.85 - crank, -0.15 + crank / 2)]
    hip, lean = (-0.25, 0.0, rng.uniform(0.9, 1.02)), rng.uniform(0.15, 0.7)
    rider = _make_figure(rng, rng.uniform(1.58, 1.9), hip, lean, legs, [(0.6, 1.0)] * 2)
    return _fit_box("cyclist", objects.make_bicycle(rng) + rider)


def make_motorcycle(rng: Generator, *, has_rider: bool = False) -> RoadUser:
    albedo, axle = rng.uniform(0.03, 0.4), rng.uniform(0.6, 0.78)
    parts = [
        *(make_rod("person", (x, -0.07, 0.3), (x, 0.07, 0.3), 0.6, 0.06) for x in (-axle, axle)),
        make_solid(BOX, "person", (-0.1, 0, 0.58), (2.1 * axle, 0.42, 0.55), albedo, bevel=1.4),
        make_solid(
            BOX, "person", (axle - 0.2, 0, 0.85), (0.3, 0.4, 0.6), albedo, pitch=-0.4, bevel=1.3
        ),
        make_rod("person", (axle - 0.35, -0.33, 1.08), (axle - 0.35, 0.33, 1.08), 0.06, albedo),
    ]
    if rng.random() < 0.4:  # a top case
        parts.append(
            make_solid(BOX, "person", (-axle, 0, 1.02), (0.4, 0.42, 0.32), albedo, bevel=1)
        )
    if has_rider:
        legs, arms = [(1.3, -0.3)] * 2, [(0.7, 1.2)] * 2
        parts += _make_figure(rng, rng.uniform(1.6, 1.9), (-0.25, 0, 0.85), 0.25, legs, arms)
    return _fit_box("motorcycle", parts)
