"""Halls that repeat on several floors or side by side, their scans, and their maps."""

import itertools

import numpy as np

import pt3_perception as pt3
from pt3_perception.core.poses import make_yaw_transform, transform_points
from pt3_perception.localization.maps.georeference import Projection
from pt3_perception.localization.maps.map_format import MapMetadata, write_map
from pt3_perception.ops.downsampling import voxel_downsample
from pt3_perception.simulation.rays import cast_rays
from pt3_perception.simulation.sensor import Sensor
from pt3_perception.simulation.solids import BOX, make_solid

RAYS = Sensor(beams=32, columns=480, lowest=-22, highest=22).compute_directions()
FLOOR_HEIGHT = 3.2
PROJECTION = Projection(49.0, 8.0)
METERS_PER_DEGREE_EAST = 73_171.8  # at that latitude
SCAN_INDICES = itertools.count()


def make_box(x, y, bottom, *size):
    return make_solid(BOX, "building", (x, y, bottom + size[2] / 2), size, 0.4)


def make_floor(z, seed, x=0):
    """A hall with fixed walls, rooms and pillars, and objects that depend on `seed`."""
    rng = np.random.default_rng(seed)
    boxes = [make_box(0, 0, z + dz, 40, 26, 0.15) for dz in (-0.15, 2.9)]
    boxes += [make_box(0, y, z, 40, 0.3, 2.9) for y in (-13, 13)]
    boxes += [make_box(wall_x, 0, z, 0.3, 26, 2.9) for wall_x in (-20, 20)]
    boxes += [make_box(-12, 9, z, 7, 5, 2.9), make_box(7, -9, z, 4, 7, 2.9)]
    boxes += [make_box(post, y, z, 0.5, 0.5, 2.9) for post in range(-16, 20, 7) for y in (-4, 4)]
    for _ in range(10):
        position = rng.uniform(-14, 14), rng.choice([-1, 1]) * rng.uniform(3, 11)
        boxes.append(make_box(*position, z, *rng.uniform((0.8, 0.8, 1), (2, 2, 2))))
    return [box._replace(x=box.x + x) for box in boxes]


def make_pose(x, z=1.0, yaw=0.0):
    return make_yaw_transform(yaw, (x, 0.3, z))


def simulate_scan(scene, pose):
    scan_index, solids = next(SCAN_INDICES), np.array(scene)
    solids[:, 1:4] -= pose[:3, 3]
    ranges, rows = cast_rays(solids, RAYS @ pose[:3, :3].T, 60.0, 0)
    ranges += np.random.default_rng(int(abs(pose[0, 3]) * 100)).normal(0, 0.01, len(ranges))
    return pt3.Scan((RAYS * ranges[:, None])[rows >= 0], None, 10**18 + scan_index * 10**8)


def write_scene_map(path, scene, poses, map_from_world=None, georeference=None):
    points = np.concatenate([transform_points(p, simulate_scan(scene, p).xyz) for p in poses])
    points = voxel_downsample(points, 0.2).astype(float)
    points = points if map_from_world is None else transform_points(map_from_world, points)
    write_map(path, [points], MapMetadata(georeference=georeference), 1e3)
    return path
