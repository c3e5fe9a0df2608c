"""Off-street terrain: docks, ramps, stairs, holes, overhangs and rooms.

Each function returns solids in a frame whose floor is z = 0. Distances run along +x, in meters.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.scan import Scan
from pt3_perception.simulation.beam_patterns import BeamPattern
from pt3_perception.simulation.rays import cast_rays
from pt3_perception.simulation.solids import BOX, Solid, Triple, make_solid
from pt3_perception.simulation.world import World

_EXTENT = 200.0  # m from the origin to the end of a floor
_THICKNESS = 10.0  # m of a floor, so that no ray passes under it
_REFLECTIVITY = 0.4
_MAX_RANGE, _RANGE_NOISE, _DROPOUT = 100.0, 0.015, 0.02
_STAIR_RISE, _STAIR_TREAD = 0.17, 0.28


def make_block(x: float, y: float, size: Triple, bottom: float = 0, label: str = "other") -> Solid:
    """A box centered on `x`, `y`. With a `bottom` above the floor it is an overhang."""
    return make_solid(BOX, label, (x, y, bottom + size[2] / 2), size, _REFLECTIVITY)


def make_floor(
    start: float = -_EXTENT,
    end: float = _EXTENT,
    z: float = 0,
    y: float = 0,
    width: float = 2 * _EXTENT,
) -> Solid:
    size = end - start, width, _THICKNESS
    return make_block((start + end) / 2, y, size, z - _THICKNESS, "road")


def make_dock(edge: float, depth: float | None) -> list[Solid]:
    """A floor that drops by `depth` at `edge`. With None it is a quay: water gives no returns."""
    return [make_floor(end=edge), *([] if depth is None else [make_floor(edge, z=-depth)])]


def make_ramp(start: float, length: float, grade: float, width: float = 2 * _EXTENT) -> list[Solid]:
    """A ramp with a floor before it and a landing behind it. A negative `grade` descends."""
    angle, rise, half = np.arctan(grade), grade * length, _THICKNESS / 2
    center = start + length / 2 + half * np.sin(angle), 0, rise / 2 - half * np.cos(angle)
    size = length / np.cos(angle), width, _THICKNESS
    slope = make_solid(BOX, "road", center, size, _REFLECTIVITY, pitch=-angle)
    floor = make_floor() if grade > 0 else make_floor(end=start)
    return [slope, make_floor(start + length, z=rise, width=width), floor]


def make_hole(start: float, length: float, width: float, depth: float) -> list[Solid]:
    """A floor with a rectangular pit."""
    end, side = start + length, (width + _EXTENT) / 2
    sides = [make_floor(start, end, y=y, width=_EXTENT) for y in (-side, side)]
    return [make_floor(end=start), make_floor(end), make_floor(start, end, -depth), *sides]


def make_stairs(start: float, step_count: int, width: float) -> list[Solid]:
    """A floor with stairs and a landing. A negative `step_count` descends, in a stairwell."""
    count, rise = abs(step_count), np.copysign(_STAIR_RISE, step_count)
    starts, end = start + _STAIR_TREAD * np.arange(count), start + _STAIR_TREAD * count + 2
    ends = [*starts[1:], end]
    steps = [
        make_floor(starts[index], ends[index], rise * (index + 1), width=width)
        for index in range(count)
    ]
    floor = [make_floor()] if rise > 0 else make_hole(start, end - start, width, -rise * count)
    return [*steps, *floor]


def make_room(length: float, width: float, height: float) -> list[Solid]:
    """The walls and ceiling of a room that is centered on the origin."""
    walls = [(x, 0.0, (0.1, width, height)) for x in (-length / 2, length / 2)]
    walls += [(0.0, y, (length, 0.1, height)) for y in (-width / 2, width / 2)]
    ceiling = make_block(0, 0, (length, width, 0.1), height, "building")
    return [ceiling, *(make_block(x, y, size, label="building") for x, y, size in walls)]


def simulate_site_scan(
    solids: Sequence[Solid], pattern: BeamPattern, pose: Array, scan_index: int = 0
) -> tuple[Scan, Array]:
    """A 10 Hz scan from the 4x4 `pose`, and the index in `solids` of each point's solid."""
    rng, relative = np.random.default_rng(scan_index), np.array(solids)
    directions = pattern.sample_directions(rng).reshape(-1, 3)
    relative[:, 1:4] -= pose[:3, 3]
    ranges, hits = cast_rays(relative, directions @ pose[:3, :3].T, _MAX_RANGE, scan_index)
    is_detected = (hits >= 0) & (rng.random(len(hits)) > _DROPOUT)
    xyz = directions * (ranges + rng.normal(0, _RANGE_NOISE, len(hits)))[:, None]
    return Scan(xyz[is_detected].astype("f4"), stamp_ns=scan_index * 10**8), hits[is_detected]


class Yard(World):
    """The route follows a loading dock, 1.2 m above the yard on its right, and ends at its edge.

    On the left are ramps, stairs, rooms with a door, pallets and trailer beds. Bridges cross it.
    """

    def __init__(self, seed: int, length: float) -> None:
        super().__init__(seed, length)
        end, uniform = length + 4, self._rng.uniform
        floors = [make_floor(-60, end, y=26, width=60), make_floor(-100, end + 100, -1.2)]
        self.add_solids(floors, 0, 0)
        for index, station in enumerate(np.arange(-24, end - 4, 8.0)):
            ramp, landing, _ = make_ramp(0, 8, uniform(0.05, 0.12), 2.5)
            door_side = [make_block(0, y, (0.1, 1.9, 2.6), label="building") for y in (-1.55, 1.55)]
            ceiling, _, *walls = make_room(5, 5, 2.6)
            features = (
                [ramp, make_floor(8, 12, landing.z + landing.half_z, width=2.5)],
                [make_block(0.6, 0, (1.2, 0.8, uniform(0.2, 1.2)))],
                make_stairs(0, 8, 2)[:-1],
                [make_block(4, 0, (8, 2.5, 0.3), 1.1), make_block(6.5, 0, (1, 2.4, 1.1))],
                [*door_side, *(part._replace(x=part.x + 2.5) for part in (ceiling, *walls))],
                [make_block(0, 0, (0.5, 0.5, 4), label="pole"), make_block(-5, 0, (12, 3, 0.5), 4)],
            )
            self.add_solids(features[index % len(features)], station, uniform(3, 5), np.pi / 2)
