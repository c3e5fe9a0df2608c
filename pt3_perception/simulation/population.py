"""Traffic and people around one viewpoint in a district."""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy

import numpy as np
from numpy.random import Generator

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import make_yaw_transform
from pt3_perception.simulation import people, vehicles
from pt3_perception.simulation.district import District
from pt3_perception.simulation.mounts import Viewpoint
from pt3_perception.simulation.objects import RoadUser
from pt3_perception.simulation.world import Instance

CLASS_NAMES = (
    *("car", "van", "truck", "bus", "tram", "trailer"),
    *("pedestrian", "person_sitting", "cyclist", "bicycle", "motorcycle"),
)
_TRAFFIC_RANGE = 65.0
_ALONGSIDE_PROBABILITY = 0.3
_Candidate = tuple[RoadUser, Array, float]
"""A body, its 4x4 pose at z = 0 and its speed in m/s."""


def sample_road_users(
    rng: Generator, district: District, viewpoint: Viewpoint, first_track: int
) -> list[Instance]:
    """Road users that overlap nothing, with track ids from `first_track` up."""
    occupancy, instances = copy(district.occupancy), list[Instance]()
    occupancy.add_footprint(viewpoint.base, *viewpoint.footprint)
    for sample in (_sample_traffic, _sample_people):
        for geometry, pose, speed in sample(rng, district, viewpoint):
            if occupancy.is_free(pose, *geometry.size[:2]):
                occupancy.add_footprint(pose, *geometry.size[:2])
                pose[2, 3] = occupancy.get_surface(pose[:2, 3])[1]
                instances.append(Instance(first_track + len(instances), geometry, pose, speed))
    return instances


def _sample_vehicle(rng: Generator, long_vehicle_fraction: float) -> RoadUser:
    if rng.random() < long_vehicle_fraction:
        return vehicles.make_long_vehicle(rng)
    draw = rng.random()
    if draw < 0.05:
        return people.make_motorcycle(rng, has_rider=True)
    return people.make_cyclist(rng) if draw < 0.15 else vehicles.make_car(rng)


def _sample_traffic(
    rng: Generator, district: District, viewpoint: Viewpoint
) -> Iterator[_Candidate]:
    """Sometimes a long vehicle in the next lane; then a queue or free flow in every lane."""

    def make_candidate(geometry: RoadUser, station: float, lane: float, speed: float) -> _Candidate:
        yaw = np.pi * (lane > 0) + rng.normal(0, 0.02)
        return geometry, district.compute_pose(station, lane + rng.normal(0, 0.2), yaw), speed

    if rng.random() < _ALONGSIDE_PROBABILITY:
        lanes = district.lane_offsets
        lane = lanes[np.abs(np.abs(lanes - viewpoint.lateral) - rng.uniform(3, 4)).argmin()]
        station = viewpoint.station + rng.uniform(-11, 11)
        yield make_candidate(vehicles.make_long_vehicle(rng), station, lane, rng.uniform(0, 12))
    for lane in district.lane_offsets:
        mean_spacing = rng.choice([4, 25, 60, 150], p=[0.1, 0.3, 0.35, 0.25])
        station = viewpoint.station - _TRAFFIC_RANGE
        speed = min(mean_spacing / 3, rng.uniform(5, 14))
        while (station := station + 1 + rng.exponential(mean_spacing)) < (
            viewpoint.station + _TRAFFIC_RANGE
        ):
            geometry = _sample_vehicle(rng, district.long_vehicle_fraction)
            yield make_candidate(geometry, station + geometry.size[0] / 2, lane, speed)
            station += geometry.size[0]
    for _ in range(rng.poisson(0.7)):  # turning, or on a driveway or side road
        station = viewpoint.station + rng.uniform(-35, 35)
        lateral = viewpoint.lateral + rng.normal(0, 10)
        pose = district.compute_pose(station, lateral, rng.uniform(0, 7))
        if district.occupancy.get_surface(pose[:2, 3])[0] != "terrain":
            yield _sample_vehicle(rng, district.long_vehicle_fraction), pose, rng.uniform(0, 4)


def _sample_group_position(rng: Generator, district: District, viewpoint: Viewpoint) -> Array:
    """World xy: on a sidewalk or path, next to an obstacle, or anywhere near the sensor."""
    draw, station = rng.random(), viewpoint.station + rng.normal(0, 16)
    if draw < 0.25 and district.paths:
        path = district.paths[rng.integers(len(district.paths))]
        station, lateral = path[np.abs(path[:, 0] - station).argmin()] + rng.normal(0, 0.6, 2)
    elif draw < 0.5:
        side = int(rng.choice([-1, 1]))
        lateral = side * (district.curbs[side] + rng.uniform(0.3, 3))
    else:
        lateral = viewpoint.lateral + rng.normal(0, 9)
    xy = district.compute_pose(station, lateral)[:2, 3]
    if draw > 0.78:
        return district.occupancy.sample_beside_obstacle(rng, xy, rng.uniform(0.38, 0.7))
    return xy


def _sample_people(
    rng: Generator, district: District, viewpoint: Viewpoint
) -> Iterator[_Candidate]:
    """Individuals, groups that walk together and standing crowds."""
    for _ in range(rng.poisson(rng.choice([0.5, 6, 16], p=[0.15, 0.5, 0.35]))):
        xy, draw = _sample_group_position(rng, district, viewpoint), rng.random()
        street_pose = district.compute_pose(viewpoint.station, 0, np.pi * rng.integers(2))
        heading = np.arctan2(street_pose[1, 0], street_pose[0, 0]) + rng.normal(0, 0.15)
        heading = heading if rng.random() < 0.5 else rng.uniform(0, 7)
        if draw < 0.07:
            yield people.make_cyclist(rng), make_yaw_transform(heading, (*xy, 0)), rng.uniform(2, 6)
        elif draw < 0.14 and district.occupancy.get_surface(xy)[0] != "road":
            yield people.make_sitting_person(rng), make_yaw_transform(heading, (*xy, 0)), 0.0
        else:
            count = rng.choice([1, 2, 4, 12], p=[0.62, 0.24, 0.11, 0.03])
            is_walking = rng.random() < 0.65
            for index in range(count):
                offset = rng.normal(0, 0.55 * np.sqrt(count), 2) * (index > 0)
                yaw = heading + rng.normal(0, 0.15 if is_walking else 2)
                pose = make_yaw_transform(yaw, (*(xy + offset), 0))
                yield people.make_pedestrian(rng), pose, 1.3 * is_walking
