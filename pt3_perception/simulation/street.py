"""A winding street with side roads, buildings, vegetation, parked cars and traffic."""

from __future__ import annotations

import numpy as np

from pt3_perception.simulation import objects
from pt3_perception.simulation.solids import BOX, ELLIPSOID, make_solid
from pt3_perception.simulation.world import ROUTE_MARGIN, Actor, World

LANE_WIDTH = 3.3


class Street(World):
    """Traffic in the sensor's lane moves at `speed` m/s.

    With `loop`, the centerline is closed. `heading_amplitude` (rad) bounds each sinusoid in its
    heading. In the methods, `side` is -1 for the right and 1 for the left.
    """

    sensor_offset = -LANE_WIDTH / 2

    def __init__(
        self,
        seed: int,
        length: float,
        speed: float,
        *,
        loop: bool = False,
        heading_amplitude: float = 0.3,
    ) -> None:
        super().__init__(seed, length)
        rng, self._span = self._rng, (-ROUTE_MARGIN, length + ROUTE_MARGIN)
        sinusoids = np.sin(self._stations[:, None] / rng.uniform(30, 120, 2) + rng.uniform(0, 7, 2))
        self._set_heading(sinusoids @ rng.uniform(0, heading_amplitude, 2))
        if loop:
            self._loop_length, self._span = round(length), (0, length)
            loop_heading = 2 * np.pi * self._stations / self._loop_length
            self._set_heading(loop_heading + heading_amplitude * np.sin(2 * loop_heading))
        self._lanes_per_side = int(rng.choice([1, 2, 3], p=[0.62, 0.26, 0.12]))
        self._building_density, self._vegetation_density, self._traffic_density = rng.uniform(
            0.15, 1, 3
        )
        self._road_reflectivity = rng.uniform(0.1, 0.35)
        self._add_strip("terrain", *self._span, 0, 600, -0.03, rng.uniform(0.25, 0.45), step=40)
        for side in (-1, 1):
            self._add_side(side)
        if rng.random() < 0.6:
            self._add_lane_markings()
        self._add_traffic(speed)

    def _add_lane_markings(self) -> None:
        dash = make_solid(BOX, "road", (0, 0, -0.049), (3, 0.14, 0.1), self._rng.uniform(0.45, 0.9))
        for station in np.arange(*self._span, 8.0):
            for line_index in range(1 - self._lanes_per_side, self._lanes_per_side):
                self.add_solids([dash], station, line_index * LANE_WIDTH)

    def _add_side(self, side: int) -> None:
        rng = self._rng
        has_parking = rng.random() < 0.65
        curb = self._lanes_per_side * LANE_WIDTH + (2.1 if has_parking else rng.uniform(0, 0.6))
        reflectivity = self._road_reflectivity
        self._add_strip("road", *self._span, side * curb / 2, curb + 0.1, 0, reflectivity)
        start = self._span[0]
        while start < self._span[1]:
            end = start + rng.uniform(25, 90)
            self._add_block(side, start, end, curb)
            if has_parking:
                self._add_parking_row(side, start, end, curb - 1.05)
            start = end + rng.uniform(6, 12)
            side_road = make_solid(
                BOX, "road", (0, 0, -0.5), (start - end + 1, 70, 1), reflectivity
            )
            self.add_solids([side_road], (start + end) / 2, side * 35)
            for lateral in self._sample_stations(curb + 4, 50, 0.05 * self._traffic_density):
                yaw = rng.choice([-1, 1]) * np.pi / 2
                self.actors.append(Actor(objects.make_car(rng), end + 1.5, side * lateral, yaw=yaw))

    def _add_block(self, side: int, start: float, end: float, curb: float) -> None:
        """Add the verge, sidewalk, pedestrians, props and lots between two side roads."""
        rng = self._rng
        curb_height = rng.uniform(0.04, 0.17)
        verge_width = rng.uniform(0.8, 3) * (rng.random() < 0.35)
        sidewalk_albedo = self._road_reflectivity * rng.uniform(0.85, 1.3) + rng.uniform(0, 0.1)
        sidewalk_width = rng.uniform(1.3, rng.choice([3, 4, 4, 8])) * (
            rng.random() < 0.5 + self._building_density / 2
        )
        edge = curb + verge_width + sidewalk_width
        if verge_width:
            self._add_strip(
                "terrain",
                start,
                end,
                side * (curb + verge_width / 2),
                verge_width,
                curb_height + 0.04,
                0.4,
            )
        if sidewalk_width:
            center = side * (edge - sidewalk_width / 2)
            self._add_strip(
                "sidewalk", start, end, center, sidewalk_width, curb_height, sidewalk_albedo
            )
            for station in self._sample_stations(start, end, 0.08 * self._traffic_density):
                speed = rng.choice([-1, 0, 1]) * rng.uniform(0.8, 1.7)
                yaw = np.pi * (speed < 0) if speed else rng.uniform(0, 7)
                lateral = center + rng.uniform(-0.3, 0.45) * sidewalk_width
                self.actors.append(
                    Actor(objects.make_pedestrian(rng), station, lateral, speed, yaw, curb_height)
                )
        self._add_gardens(side, start, end, edge, (curb_height, sidewalk_albedo))
        for make_prop, per_meter, min_offset, max_offset in (
            (objects.make_pole, 0.06, curb + 0.3, edge + 0.5),
            (objects.make_bollards, 0.012, curb + 0.3, edge + 3),
            (objects.make_bicycle, 0.012, edge - 0.3, edge + 4),
            (objects.make_shed, 0.025, edge + 2, edge + 15),
            (objects.make_flower_bed, 0.06 * self._vegetation_density, edge + 1.5, edge + 8),
            (objects.make_clutter, 0.04, curb + 0.5, edge + 2),
            (
                objects.make_tree,
                0.1 * self._vegetation_density * bool(verge_width),
                curb + 0.4,
                curb + verge_width + 0.4,
            ),
            (objects.make_tree, 0.25 * self._vegetation_density, edge + 1, edge + 35),
            (objects.make_bush, 0.25 * self._vegetation_density, edge + 1.2, edge + 14),
        ):
            for station in self._sample_stations(start, end, per_meter):
                self.add_solids(
                    make_prop(rng),
                    station,
                    side * rng.uniform(min_offset, max_offset),
                    rng.normal(0, 0.4),
                )
        self._add_lots(side, start, end, edge)

    def _add_gardens(
        self, side: int, start: float, end: float, edge: float, sidewalk: tuple[float, float]
    ) -> None:
        """Add lawns, between driveways that have the (height, reflectivity) of `sidewalk`."""
        rng, is_paved = self._rng, False
        while start < end:
            stop = min(start + (rng.uniform(2.5, 10) if is_paved else rng.uniform(8, 40)), end)
            lawn = (
                sidewalk[0] + rng.uniform(0.02, 0.15),
                self._road_reflectivity + rng.uniform(0.05, 0.25),
            )
            label, surface = ("sidewalk", sidewalk) if is_paved else ("terrain", lawn)
            self._add_strip(label, start, stop, side * (edge + 7), 14, *surface)
            start, is_paved = stop, not is_paved and rng.random() < 0.3 + self._building_density / 2

    def _add_lots(self, side: int, start: float, end: float, edge: float) -> None:
        """Add a building or a mound to each lot behind `edge`, some with a fence."""
        rng = self._rng
        while start < end - 6:
            length = min(rng.uniform(8, 26), end - start)
            center, setback = start + length / 2, rng.choice([0.1, *rng.uniform(2, 12, 2)])
            if rng.random() < self._building_density:
                depth = rng.uniform(7, 16)
                house = objects.make_building(rng, length * rng.uniform(0.6, 1), depth)
                self.add_solids(
                    house, center, side * (edge + setback + depth / 2), rng.normal(0, 0.04)
                )
            else:
                size = (length, rng.uniform(6, 14), rng.uniform(0.6, 3))
                mound = make_solid(ELLIPSOID, "terrain", (0, 0, 0), size, 0.4, depth=0.08)
                self.add_solids([mound], center, side * (edge + size[1] / 2))
            if setback > 1 and rng.random() < 0.6:
                fence = objects.make_boundary(rng, length * rng.uniform(0.5, 1))
                self.add_solids(fence, center, side * (edge + 0.5))
            start += length

    def _add_parking_row(self, side: int, start: float, end: float, lateral: float) -> None:
        rng = self._rng
        while start < end - 5:
            geometry = objects.make_truck(rng) if rng.random() < 0.05 else objects.make_car(rng)
            if rng.random() < self._traffic_density:
                yaw = np.pi * (side > 0) + rng.normal(0, 0.04)
                self.actors.append(
                    Actor(geometry, start + geometry.size[0] / 2, side * lateral, yaw=yaw)
                )
            start += geometry.size[0] + rng.uniform(0.6, 3)

    def _add_traffic(self, ego_speed: float) -> None:
        rng = self._rng
        for lane in range(-self._lanes_per_side, self._lanes_per_side):
            lateral = (lane + 0.5) * LANE_WIDTH
            speed = ego_speed if lane == -1 else rng.uniform(3, 13) * -np.sign(lateral)
            factories = [objects.make_car] * 6 + [objects.make_truck, objects.make_cyclist]
            station, last_station = (
                (0, self._loop_length - 13) if self._loop_length else self._stations[[0, -1]]
            )
            while (
                station := station + 18 + rng.exponential(20 / self._traffic_density)
            ) < last_station:
                if lane != -1 or abs(station) > 13:
                    geometry = factories[rng.integers(len(factories))](rng)
                    self.actors.append(
                        Actor(geometry, station, lateral, speed, np.pi * (lateral > 0))
                    )
