"""Static objects, most of which resemble a road user in size. Each stands on z = 0; meters."""

from __future__ import annotations

import numpy as np
from numpy.random import Generator

from pt3_perception.simulation.solids import BOX, CYLINDER, ELLIPSOID, Solid, make_rod, make_solid


def _make_post(
    label: str, x: float, y: float, height: float, diameter: float, reflectivity: float = 0.3
) -> Solid:
    return make_solid(
        CYLINDER, label, (x, y, height / 2), (diameter, diameter, height), reflectivity
    )


def make_bench(rng: Generator) -> list[Solid]:
    """A seat that faces +x."""
    width, albedo = rng.uniform(1.3, 2.2), rng.uniform(0.1, 0.5)
    parts = [make_solid(BOX, "other", (0.05, 0, 0.4), (0.45, width, 0.06), albedo)]
    parts += [
        make_solid(BOX, "other", (0, y * width, 0.2), (0.4, 0.07, 0.4), albedo) for y in (-0.4, 0.4)
    ]
    if rng.random() < 0.7:
        parts.append(
            make_solid(BOX, "other", (-0.24, 0, 0.68), (0.05, width, 0.36), albedo, pitch=-0.2)
        )
    return parts


def make_cart(rng: Generator) -> list[Solid]:
    """A stroller or shopping cart, with its handle toward -x."""
    albedo, transparency = rng.uniform(0.1, 0.5), 0.5 * (rng.random() < 0.5)
    basket = make_solid(
        BOX, "other", (0.05, 0, 0.68), (0.75, 0.5, 0.5), albedo, bevel=1, transparency=transparency
    )
    frame = (make_rod("other", (0.3, y, 0), (-0.42, y, 1), 0.05, albedo) for y in (-0.24, 0.24))
    return [basket, *frame, *(_make_post("other", -0.25, y, 0.5, 0.07) for y in (-0.24, 0.24))]


def make_bin(rng: Generator) -> list[Solid]:
    """A row of wheeled bins, or a litter bin on a post."""
    albedo, height, width = rng.uniform(0.04, 0.5), rng.uniform(0.85, 1.3), rng.uniform(0.42, 0.75)
    if rng.random() < 0.4:
        drum = make_solid(CYLINDER, "other", (0.2, 0, height - 0.3), (0.38, 0.38, 0.6), albedo)
        return [drum, _make_post("other", 0, 0, height, 0.07)]
    return [
        make_solid(
            BOX, "other", (x, 0, height / 2), (width, 1.15 * width, height), albedo, bevel=0.7
        )
        for x in (width + 0.1) * np.arange(rng.integers(1, 4))
    ]


def make_pedestal(rng: Generator) -> list[Solid]:
    """A hydrant, parking meter, mailbox or ticket machine: a column under a wider head."""
    height, diameter, albedo = rng.uniform(0.6, 1.8), rng.uniform(0.08, 0.35), rng.uniform(0.1, 0.7)
    head = rng.uniform(0.2, 0.45), rng.uniform(0.25, 0.55), height * rng.uniform(0.2, 0.55)
    return [
        _make_post("other", 0, 0, height - head[2] / 2, diameter, albedo),
        make_solid(
            BOX, "other", (0, 0, height - head[2] / 2), head, albedo, bevel=rng.uniform(0, 1.6)
        ),
    ]


def make_cones(rng: Generator) -> list[Solid]:
    """A row of traffic cones or of construction barrels."""
    height, taper = (rng.uniform(0.5, 0.9), 0.3) if rng.random() < 0.7 else (1.05, 0.9)
    return [
        _make_post("other", x, 0, height * level, 0.4 * (1 - level * (1 - taper)), 0.9)
        for x in rng.uniform(1, 3) * np.arange(rng.integers(1, 4))
        for level in (0.3, 0.65, 1)
    ]


def make_low_sign(rng: Generator) -> list[Solid]:
    """A plate at a person's height, on one or two posts."""
    height, width = rng.uniform(1.1, 2.3), rng.uniform(0.3, 1.1)
    size = 0.04, width, rng.uniform(0.3, 0.6) * height
    offsets = (-width / 2, width / 2) if width > 0.7 else (0.0,)
    plate = make_solid(BOX, "pole", (0.04, 0, height - size[2] / 2), size, rng.uniform(0.3, 1.5))
    return [plate, *(_make_post("pole", 0, y, height, 0.07) for y in offsets)]


def make_lamp(rng: Generator) -> list[Solid]:
    """A lamp or signal mast, with a thicker base and an arm."""
    height, diameter, arm = rng.uniform(3, 9), rng.uniform(0.08, 0.22), rng.uniform(0.1, 2)
    return [
        _make_post("pole", 0, 0, height, diameter),
        _make_post("pole", 0, 0, rng.uniform(0.5, 1.5), diameter * rng.uniform(1, 2)),
        make_rod("pole", (0, 0, height), (0, arm, height + 0.2), 0.08, 0.3),
        make_solid(ELLIPSOID, "pole", (0, arm, height + 0.2), (0.35, 0.6, 0.25), 0.4),
    ]


def make_pillar(rng: Generator) -> list[Solid]:
    """A masonry gatepost or column."""
    width, height = rng.uniform(0.3, 0.7), rng.uniform(1.2, 3)
    size, albedo = (width, width, height), rng.uniform(0.15, 0.55)
    return [
        make_solid(int(rng.choice([BOX, CYLINDER])), "building", (0, 0, height / 2), size, albedo)
    ]


def _make_foliage(
    rng: Generator, z: float, width: float, height: float, clump_count: int, depth: float
) -> list[Solid]:
    """Porous clumps in a crown centered at height `z`. Rays enter them by `depth` on average."""
    centers = rng.uniform(-0.3, 0.3, (clump_count, 3)) * (width, width, height) + (0, 0, z)
    sizes = rng.uniform(0.35, 0.7, (clump_count, 3)) * (width, width, height)
    return [
        make_solid(ELLIPSOID, "vegetation", center, size, rng.uniform(0.22, 0.5), depth=depth)
        for center, size in zip(centers.tolist(), sizes.tolist(), strict=True)
    ]


def make_shrub(rng: Generator) -> list[Solid]:
    """A bush about as large as a person."""
    width, height = rng.uniform(0.5, 1.3), rng.uniform(0.8, 2.2)
    size, depth = (0.7 * width, 0.7 * width, 1.1 * height), rng.uniform(0.04, 0.3)
    core = make_solid(ELLIPSOID, "vegetation", (0, 0, 0.42 * height), size, 0.38, depth=depth)
    return [core, *_make_foliage(rng, height / 2, width, height, int(rng.integers(5)), depth)]


def make_thicket(rng: Generator) -> list[Solid]:
    """An irregular bush about as large as a vehicle."""
    width, height = rng.uniform(2, 6), rng.uniform(1, 3.5)
    return _make_foliage(rng, 0.35 * height, width, height, 9, rng.uniform(0.08, 0.5))


def make_sapling(rng: Generator) -> list[Solid]:
    """A young tree, sometimes between stakes."""
    height, crown = rng.uniform(1.2, 2.8), rng.uniform(0.6, 2)
    parts = [_make_post("vegetation", 0, 0, height, rng.uniform(0.04, 0.14))]
    if rng.random() < 0.3:
        parts += [_make_post("vegetation", 0, y, 0.7 * height, 0.07) for y in (-0.3, 0.3)]
    return parts + _make_foliage(
        rng, height + crown / 4, crown, 1.2 * crown, 4, rng.uniform(0.2, 1)
    )


def make_tree(rng: Generator) -> list[Solid]:
    """A conifer, or a leaning trunk with branches and dense, sparse or no foliage."""
    diameter = rng.uniform(0.18, 0.8)
    crown = rng.uniform(3.5, 11)
    reflectivity = rng.uniform(0.2, 0.45)
    if rng.random() < 0.2:
        base, height = rng.uniform(0.5, 3), rng.uniform(5, 15)
        parts = [_make_post("vegetation", 0, 0, height, 0.6 * diameter, reflectivity)]
        for level in np.linspace(0, 0.9, 6).tolist():
            width, center = 0.6 * crown * (1 - level), (0, 0, base + 0.5 + level * height)
            size = width, width, height / 4
            parts.append(make_solid(ELLIPSOID, "vegetation", center, size, 0.3, depth=0.5))
        return parts
    fork = rng.normal(0, 0.2), rng.normal(0, 0.2), rng.uniform(1.5, 5)
    parts = [make_rod("vegetation", (0, 0, -0.3), fork, diameter, reflectivity)]
    clumps = _make_foliage(rng, fork[2] + 0.4 * crown, crown, crown, 7, rng.uniform(0.4, 3))
    for clump in clumps[:5]:
        tip = clump.x, clump.y, clump.z
        parts.append(
            make_rod("vegetation", fork, tip, diameter * rng.uniform(0.2, 0.5), reflectivity)
        )
    return parts + clumps


def make_container(rng: Generator) -> list[Solid]:
    """A shipping container, site cabin or dumpster: a truck's load with no wheels or clearance."""
    length = float(rng.choice([2.0, 3.5, 6.1, 12.2]))
    width, height = (2.44, rng.uniform(2.4, 2.9)) if length > 4 else (1.6, rng.uniform(1.1, 1.7))
    label, albedo = "building" if length > 4 else "other", rng.uniform(0.1, 0.6)
    return [make_solid(BOX, label, (0, 0, height / 2), (length, width, height), albedo)]


def make_shelter(rng: Generator) -> list[Solid]:
    """A bus shelter or carport: a roof on posts, with glass on three sides."""
    length, width, height = rng.uniform(3, 10), rng.uniform(1.4, 2.8), rng.uniform(2.2, 3)
    albedo, transparency = rng.uniform(0.1, 0.5), rng.uniform(0.2, 0.95)
    parts = [make_solid(BOX, "building", (0, 0, height), (length + 0.3, width + 0.3, 0.15), albedo)]
    panes = [((0.0, width / 2), (length, 0.04))]
    for x in (-length / 2, length / 2):
        panes.append(((x, 0.0), (0.04, width)))
        parts += [_make_post("building", x, y, height, 0.1) for y in (-width / 2, width / 2)]
    return parts + [
        make_solid(BOX, "building", (*xy, height / 2), (*size, height - 0.3), 0.1,
                   transparency=transparency)
        for xy, size in panes
    ]  # fmt: skip


def make_wall(rng: Generator) -> list[Solid]:
    """A freestanding wall as long as a vehicle, straight or with a corner."""
    length, height, albedo = rng.uniform(4, 18), rng.uniform(0.5, 4), rng.uniform(0.1, 0.55)
    parts = [make_solid(BOX, "building", (0, 0, height / 2), (length, 0.3, height), albedo)]
    if rng.random() < 0.4:
        parts.append(
            make_solid(BOX, "building", (length / 2, 1.2, height / 2), (0.3, 2.4, height), albedo)
        )
    return parts


def make_railing(rng: Generator) -> list[Solid]:
    """A guardrail or railing on posts."""
    length, height, rail = rng.uniform(3, 16), rng.uniform(0.7, 1.2), rng.uniform(0.05, 0.3)
    positions = np.linspace(-length / 2, length / 2, int(length / 1.8) + 1).tolist()
    return [
        *(
            make_solid(BOX, "building", (0, 0, z), (length, 0.06, rail), 0.4)
            for z in (height / 2, height)
        ),
        *(_make_post("building", x, 0, height, 0.08) for x in positions),
    ]
