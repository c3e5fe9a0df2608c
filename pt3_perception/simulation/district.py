"""The static part of a training scene: a street, perhaps with an open area on its right side."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy.random import Generator

from pt3_perception.core.arrays import Array
from pt3_perception.core.classes import POINT_CLASSES
from pt3_perception.simulation import objects, people, props, vehicles
from pt3_perception.simulation.objects import RoadUser
from pt3_perception.simulation.occupancy import Occupancy
from pt3_perception.simulation.relief import GRID_SIZE, Field, make_hills
from pt3_perception.simulation.solids import BOX, LABEL, Solid, make_solid
from pt3_perception.simulation.street import LANE_WIDTH, Street
from pt3_perception.simulation.world import Instance, transform_solids

LandUse = Literal["street", "park", "plaza", "parking_lot", "depot"]
_OPEN_AREA_DEPTH = 90.0
_DETAIL_MARGIN = 45.0  # small objects stand within this many meters of either end of the route
_RIGHT = -1
_PERSON = POINT_CLASSES.index("person")
# Factory, clearance length and width (m), mean count per 100 m of street side or 2,000 m² of area
_PROPS: tuple[tuple[Callable[[Generator], list[Solid]], float, float, float], ...] = (
    (props.make_container, 12, 2.5, 0.7),
    (props.make_shelter, 9, 2.5, 0.6),
    (props.make_wall, 14, 0.6, 0.8),
    (props.make_railing, 12, 0.4, 1.0),
    (objects.make_shed, 6, 3.5, 0.4),
    (props.make_thicket, 3, 3, 1.5),
    (props.make_bench, 1.6, 1.6, 1.0),
    (props.make_bin, 1.2, 0.8, 1.8),
    (props.make_pedestal, 0.5, 0.5, 1.8),
    (props.make_cones, 1, 0.5, 0.6),
    (props.make_cart, 0.9, 0.6, 0.2),
    (props.make_low_sign, 0.6, 0.6, 1.5),
    (props.make_lamp, 0.4, 0.4, 2.5),
    (props.make_pillar, 0.6, 0.6, 1.0),
    (props.make_shrub, 0.8, 0.8, 3.0),
    (props.make_sapling, 0.6, 0.6, 2.0),
    (props.make_tree, 0.8, 0.8, 2.5),
    (objects.make_bollards, 0.5, 0.4, 0.8),
    (objects.make_pole, 0.3, 0.3, 1.0),
)


class District(Street):
    """Ground, structures and parked vehicles on level ground; `relief` is added when rendering.

    `actors` is empty: moving road users are sampled anew for each scan.
    """

    def __init__(self, seed: int, length: float, land_use: LandUse) -> None:
        self.land_use, self._length = land_use, length
        self.curbs: dict[int, float] = {}
        """For each side (-1 right, 1 left), the curb's distance from the center line."""
        self.paths: list[Array] = []
        """(N, 2) station and lateral offset of each footpath in the open area."""
        self.parked: list[Instance] = []
        self._parking_rows: list[tuple[float, float, float, float]] = []
        super().__init__(seed, length, 0.0, heading_amplitude=0.3 if land_use == "street" else 0.0)
        self.actors, rng = [], self._rng
        self.long_vehicle_fraction = (
            0.6 if land_use == "depot" else float(rng.choice([0.04, 0.12, 0.35]))
        )
        # The street's own bicycles have no boxes; `_add_props` parks some that do.
        self._static_groups = [parts for parts in self._static_groups if parts[0, LABEL] != _PERSON]
        self.occupancy = Occupancy(np.concatenate(self._static_groups))
        for row in self._parking_rows:
            self._fill_parking_row(*row)
        self._add_props()
        self.relief = self._make_relief()

    @property
    def lane_offsets(self) -> Array:
        """Each lane center's lateral offset. Traffic at negative offsets moves forward."""
        return (np.arange(-self._lanes_per_side, self._lanes_per_side) + 0.5) * LANE_WIDTH

    def _add_traffic(self, ego_speed: float) -> None:
        pass

    def _add_parking_row(self, side: int, start: float, end: float, lateral: float) -> None:
        self._parking_rows.append((start, end, side * lateral, np.pi * (side > 0)))

    def _add_block(self, side: int, start: float, end: float, curb: float) -> None:
        self.curbs[side] = curb
        super()._add_block(side, start, end, curb)

    def _add_side(self, side: int) -> None:
        if side != _RIGHT or self.land_use == "street":
            super()._add_side(side)
            return
        rng = self._rng
        curb = self.curbs[side] = self._lanes_per_side * LANE_WIDTH + 2.1
        self._add_slab("road", self._span, (-curb, 0.05), 0, self._road_reflectivity)
        self._add_parking_row(side, *self._span, curb - 1.05)
        top, sidewalk_albedo = rng.uniform(0.05, 0.16), rng.uniform(0.1, 0.42)
        edge = -curb - rng.uniform(1.5, 4)
        self._add_slab("sidewalk", self._span, (edge, -curb), top, sidewalk_albedo)
        if self.land_use == "park":
            self._add_park(edge, top, sidewalk_albedo)
        elif self.land_use == "plaza":
            self._add_plaza(edge, top, sidewalk_albedo)
        else:
            self._add_parking_lot(edge, top)

    def _add_slab(
        self,
        label: str,
        stations: tuple[float, float],
        laterals: tuple[float, float],
        top: float,
        reflectivity: float,
    ) -> None:
        """One slab over two (min, max) intervals. The street must be straight."""
        length, width = stations[1] - stations[0], laterals[1] - laterals[0]
        self._add_strip(label, *stations, sum(laterals) / 2, width, top, reflectivity, step=length)

    def _add_buildings(self, lateral: float) -> None:
        """A broken row of buildings whose fronts are at about `lateral`."""
        rng, station = self._rng, self._span[0]
        while station < self._span[1]:
            length, depth = rng.uniform(12, 60), rng.uniform(10, 18)
            if rng.random() < 0.3 + 0.6 * self._building_density:
                center = station + length / 2, lateral - depth / 2 - rng.uniform(0, 6)
                self.add_solids(
                    objects.make_building(rng, length, depth), *center, rng.normal(0, 0.05)
                )
            station += length + rng.uniform(0, 15)

    def _add_path(self, start: Array, heading: float, top: float, reflectivity: float) -> None:
        """A paved path through `start` (station, lateral) that winds in both directions."""
        rng, step = self._rng, 2.5
        distances = np.arange(-70, 70, step)
        headings = heading + rng.uniform(0, 0.6) * np.sin(distances / rng.uniform(10, 35))
        points = np.cumsum(step * np.column_stack([np.cos(headings), np.sin(headings)]), axis=0)
        points += start - points[len(points) // 2]
        width = rng.uniform(1.3, rng.choice([3, 6]))
        slab = make_solid(BOX, "sidewalk", (0, 0, top - 0.5), (step + 0.6, width, 1), reflectivity)
        is_inside = points[:, 1] < -self.curbs[_RIGHT] - width / 2 - 1
        for (station, lateral), yaw in zip(points[is_inside], headings[is_inside], strict=True):
            self.add_solids([slab], station, lateral, yaw)
        self.paths.append(points[is_inside])

    def _add_park(self, edge: float, top: float, sidewalk_albedo: float) -> None:
        rng = self._rng
        area = edge - _OPEN_AREA_DEPTH, edge
        self._add_slab("terrain", self._span, area, top, rng.uniform(0.25, 0.55))
        for index in range(rng.integers(1, 5)):
            start = np.array([rng.uniform(0, self._length), edge - rng.uniform(8, 40)])
            heading = rng.uniform(0, np.pi) if index else rng.normal(0, 0.25)
            self._add_path(start, heading, top + rng.uniform(0.002, 0.02), sidewalk_albedo)
        for _ in range(rng.poisson(1.0)):
            width, length = rng.uniform(5, 16, 2)
            court = make_solid(
                BOX, "sidewalk", (0, 0, top - 0.49), (length, width, 1), sidewalk_albedo
            )
            self.add_solids(
                [court], rng.uniform(-20, self._length + 20), edge - rng.uniform(12, 55)
            )
        self._add_buildings(edge - rng.uniform(30, 80))

    def _add_plaza(self, edge: float, top: float, sidewalk_albedo: float) -> None:
        rng, depth = self._rng, self._rng.uniform(18, 55)
        self._add_slab(
            "sidewalk", self._span, (edge - _OPEN_AREA_DEPTH, edge), top, sidewalk_albedo
        )
        for station in self._sample_stations(-_DETAIL_MARGIN, self._length + _DETAIL_MARGIN, 0.07):
            length, width = rng.uniform(3, 22), rng.uniform(2, 12)
            lateral, rise = edge - width / 2 - rng.uniform(0, depth), rng.uniform(0.005, 0.15)
            is_lawn = rng.random() < 0.65
            label, reflectivity = (
                ("terrain", 0.42) if is_lawn else ("sidewalk", 0.7 * sidewalk_albedo)
            )
            center, size = (0, 0, top + rise * rise / 0.15 - 0.5), (length, width, 1)
            self.add_solids([make_solid(BOX, label, center, size, reflectivity)], station, lateral)
        self._add_buildings(edge - depth)

    def _add_parking_lot(self, edge: float, top: float) -> None:
        """Aisles between perpendicular or angled bays, with grass or paved dividers."""
        rng, is_depot = self._rng, self.land_use == "depot"
        bay_depth, aisle = (17.0, 12.0) if is_depot else (5.2, rng.uniform(5.5, 7.5))
        angle = np.pi / 2 if rng.random() < 0.75 else rng.uniform(0.9, 1.3)
        stations, lateral = (-_DETAIL_MARGIN, self._length + _DETAIL_MARGIN), edge
        for _ in range(1 if is_depot else rng.integers(1, 4)):
            divider = rng.uniform(0.6, 4)
            label, reflectivity = ("terrain", 0.42) if rng.random() < 0.7 else ("sidewalk", 0.3)
            self._add_slab(label, self._span, (lateral - divider, lateral), top, reflectivity)
            lateral, width = lateral - divider, 2 * bay_depth + aisle
            self._add_slab(
                "road", self._span, (lateral - width, lateral), 0, self._road_reflectivity
            )
            for offset in (bay_depth / 2, width - bay_depth / 2):
                self._parking_rows.append((*stations, lateral - offset, angle))
                self._mark_bays(stations, lateral - offset, angle, bay_depth)
            self.paths.append(
                np.array([(x, lateral - width / 2) for x in np.arange(*stations, 2.5)])
            )
            lateral -= width
        self._add_slab("terrain", self._span, (lateral - 40, lateral), top, 0.42)
        self._add_buildings(lateral - rng.uniform(1, 15))

    def _mark_bays(
        self, stations: tuple[float, float], lateral: float, angle: float, bay_depth: float
    ) -> None:
        line = make_solid(BOX, "road", (0, 0, -0.049), (bay_depth - 0.5, 0.12, 0.1), 0.6)
        for position in np.arange(*stations, 2.7):
            self.add_solids([line], position, lateral, angle)

    def _fill_parking_row(self, start: float, end: float, lateral: float, yaw: float) -> None:
        """Vehicles from `start` to `end`, rotated by `yaw` from the street's direction."""
        rng, is_parallel = self._rng, abs(np.sin(yaw)) < 0.1
        start, end = max(start, -_DETAIL_MARGIN - 15), min(end, self._length + _DETAIL_MARGIN + 15)
        has_room = is_parallel or self.land_use == "depot"
        while start < end - 5:
            if rng.random() > self._traffic_density:
                start += 6 if is_parallel else 2.7
                continue
            geometry = self._sample_parked_vehicle(has_room=has_room)
            extent = geometry.size[0] if is_parallel else geometry.size[1] / np.sin(yaw)
            flip = np.pi * (rng.random() < (0.1 if is_parallel else 0.5))
            position = start + extent / 2, lateral + rng.normal(0, 0.15)
            self._add_parked(
                geometry, self.compute_pose(*position, yaw + flip + rng.normal(0, 0.03))
            )
            start += extent + rng.uniform(0.5, 2.5 if has_room else 1.1)

    def _sample_parked_vehicle(self, *, has_room: bool) -> RoadUser:
        rng = self._rng
        if has_room and rng.random() < self.long_vehicle_fraction / (
            1 + (self.land_use != "depot")
        ):
            factories = vehicles.make_truck, vehicles.make_bus, vehicles.make_trailer
            return factories[rng.choice(3, p=[0.62, 0.2, 0.18])](rng)
        return people.make_motorcycle(rng) if rng.random() < 0.04 else vehicles.make_car(rng)

    def _add_parked(self, geometry: RoadUser, pose: Array) -> None:
        if self.occupancy.is_free(pose, *geometry.size[:2]):
            pose[2, 3] = self.occupancy.get_surface(pose[:2, 3])[1]
            self.occupancy.add_footprint(pose, *geometry.size[:2])
            self.parked.append(Instance(len(self.parked), geometry, pose))

    def _add_props(self) -> None:
        rng, density = self._rng, self._rng.uniform(0.4, 1.6)
        span = -_DETAIL_MARGIN, self._length + _DETAIL_MARGIN
        for side, curb in self.curbs.items():
            is_open = side == _RIGHT and self.land_use != "street"
            for make_prop, length, width, count in _PROPS:
                for station in self._sample_stations(
                    *span, count / 100 * density * (2.5 if is_open else 1)
                ):
                    offset = rng.uniform(0, 55) if is_open else rng.exponential(3)
                    yaw = rng.normal(0, 0.05) if offset < 8 and length > 2 else rng.uniform(0, 7)
                    pose = self.compute_pose(station, side * (curb + width / 2 + 0.2 + offset), yaw)
                    self._add_prop(make_prop, pose, length, width)
            for station in self._sample_stations(*span, 0.02):
                pose = self.compute_pose(
                    station, side * (curb + rng.uniform(1, 8)), rng.uniform(0, 7)
                )
                self._add_parked(people.make_bicycle(rng), pose)
        if self.land_use == "park":
            for make_prop, per_meter in (props.make_tree, 0.5), (props.make_thicket, 0.15):
                for station in self._sample_stations(
                    *self._span, per_meter * self._vegetation_density
                ):
                    lateral = -self.curbs[_RIGHT] - rng.uniform(4, _OPEN_AREA_DEPTH)
                    self._add_prop(make_prop, self.compute_pose(station, lateral), 2, 2)

    def _add_prop(
        self,
        make_prop: Callable[[Generator], list[Solid]],
        pose: Array,
        length: float,
        width: float,
    ) -> None:
        """Add the object at `pose`, unless that is occupied or on a road."""
        label, pose[2, 3] = self.occupancy.get_surface(pose[:2, 3])
        if label != "road" and self.occupancy.is_free(pose, length, width):
            self._static_groups.append(transform_solids(make_prop(self._rng), pose))
            self.occupancy.add_footprint(pose, length, width)

    def _make_relief(self) -> Field:
        """Gentle grades everywhere; a park's hills fade out toward the street at y = 0."""
        rng = self._rng
        grid = make_hills(rng, 22, rng.uniform(0.002, 0.018))
        grid += make_hills(rng, 3, rng.uniform(0.001, 0.007))
        if self.land_use == "park":
            hills = make_hills(rng, 12, rng.uniform(0.005, 0.06))
            hills += make_hills(rng, 2.5, rng.uniform(0.003, 0.025))
            distance = np.abs(np.fft.fftfreq(GRID_SIZE, 1 / GRID_SIZE))
            ramp = ((distance - max(self.curbs.values()) - 2) / 25).clip(0, 1)
            grid += hills * ramp * ramp * (3 - 2 * ramp)
        return Field(grid)
