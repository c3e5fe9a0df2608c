"""Indoor worlds that test the localizer: repetitive aisles, and a featureless tunnel."""

from __future__ import annotations

import numpy as np

from pt3_perception.simulation import objects
from pt3_perception.simulation.solids import BOX, Solid, Triple, make_solid
from pt3_perception.simulation.world import ROUTE_MARGIN, Actor, World

_BAY_LENGTH, _AISLE_WIDTH, _RACK_DEPTH = 2.8, 3.2, 2.2  # meters
_SIDE_AISLE_COUNT = 2  # on each side of the middle aisle
_SHELF_HEIGHTS = (0.1, 1.7, 3.3)
_CEILING_HEIGHT = 7.0


def _make_box(center: Triple, size: Triple, label: str = "building") -> Solid:
    return make_solid(BOX, label, center, size, 0.4)


class Warehouse(World):
    """The centerline follows the middle aisle. Racks differ only in their loads."""

    def __init__(self, seed: int, length: float) -> None:
        super().__init__(seed, length)
        start = -12.0
        end = length + 12
        half_width = (_SIDE_AISLE_COUNT + 1) * (_AISLE_WIDTH + _RACK_DEPTH) + 1
        side_wall_size = (end - start, 0.2, _CEILING_HEIGHT)
        end_wall_size = (0.2, 2 * half_width, _CEILING_HEIGHT)
        hall = [
            _make_box((0, 0, -0.1), (end - start, 2 * half_width, 0.2), "road"),
            _make_box((0, 0, _CEILING_HEIGHT), (end - start, 2 * half_width, 0.2)),
            *(
                _make_box((0, side * half_width, _CEILING_HEIGHT / 2), side_wall_size)
                for side in (-1, 1)
            ),
            *(
                _make_box((side * (end - start) / 2, 0, _CEILING_HEIGHT / 2), end_wall_size)
                for side in (-1, 1)
            ),
        ]
        self.add_solids(hall, (start + end) / 2, 0)
        for bay, station in enumerate(np.arange(start + 6, end - 6, _BAY_LENGTH)):
            for row in range(-_SIDE_AISLE_COUNT - 1, _SIDE_AISLE_COUNT + 1) if bay % 8 != 7 else ():
                self.add_solids(
                    self._make_bay(), station, (row + 0.5) * (_AISLE_WIDTH + _RACK_DEPTH)
                )
        for station in self._sample_stations(start + 3, end - 3, 0.06):
            pedestrian = objects.make_pedestrian(self._rng)
            self.actors.append(
                Actor(pedestrian, station, float(self._rng.choice([-1.15, 1.15])), 0.2)
            )

    def _make_bay(self) -> list[Solid]:
        rng, parts = self._rng, []
        for side in (-1, 1):
            parts.append(
                _make_box((_BAY_LENGTH / 2, side * _RACK_DEPTH / 2, 2.4), (0.1, 0.1, 4.8), "pole")
            )
            parts += [
                _make_box((0, side * _RACK_DEPTH / 2, z), (_BAY_LENGTH, 0.06, 0.12), "other")
                for z in _SHELF_HEIGHTS[1:]
            ]
            for x, z in ((x, z) for x in (-0.7, 0.7) for z in _SHELF_HEIGHTS if rng.random() < 0.6):
                size = rng.uniform(0.6, 1.2), rng.uniform(0.6, 1), rng.uniform(0.4, 1.4)
                parts.append(_make_box((x, side * _RACK_DEPTH / 4, z + size[2] / 2), size, "other"))
        return parts


class Tunnel(World):
    """A road between featureless walls. Only its first 20 m have pillars."""

    def __init__(self, seed: int, length: float) -> None:
        super().__init__(seed, length)
        total_length = length + 3 * ROUTE_MARGIN
        walls = (_make_box((0, side * 5, 3), (total_length, 0.2, 6)) for side in (-1, 1))
        floor = _make_box((0, 0, -0.1), (total_length, 10, 0.2), "road")
        roof = _make_box((0, 0, 6), (total_length, 10, 0.2))
        self.add_solids([floor, roof, *walls], length / 2, 0)
        for station in self._sample_stations(-30, 20, 0.5):
            size = self._rng.uniform(0.4, 2), self._rng.uniform(1, 4), self._rng.uniform(2, 6)
            self.add_solids(
                [_make_box((0, 0, size[2] / 2), size)], station, int(self._rng.choice([-5, 5]))
            )
