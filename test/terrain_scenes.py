"""Simulated scans of the yard's scenes, and queries of a grid in the scene's frame."""

import numpy as np
from scipy.spatial.transform import Rotation

import pt3_perception as pt3
from pt3_perception.benchmarks.terrain import PATTERNS
from pt3_perception.core.poses import invert_transform, make_yaw_transform, transform_points
from pt3_perception.simulation.yard import simulate_site_scan
from pt3_perception.terrain.leveling import normalize_scan


def make_pose(x=0.0, z=1.0, yaw=0.0, pitch_degrees=0.0):
    pose = make_yaw_transform(0, (x, 0, z))
    pose[:3, :3] = Rotation.from_euler("ZY", (yaw, np.radians(pitch_degrees))).as_matrix()
    return pose


def make_context(height):
    return pt3.Context(base=make_pose(z=height), height=height)


def simulate(solids, pose, sensor="HDL-32E", scan_index=0):
    """The scan, and the index in `solids` of each point."""
    return simulate_site_scan(solids, PATTERNS[sensor], pose, scan_index)


def update(analyzer, scan, pose, context=pt3.Context()):  # noqa: B008
    return analyzer.update(normalize_scan(scan, analyzer.settings, context), context, pose)


def get_area(terrain, pose, x_range, y_range=(-0.4, 0.4), z=0.0):
    """The grid's values over a rectangle of the scene."""
    x, y = np.mgrid[slice(*x_range, 0.05), slice(*y_range, 0.05)].reshape(2, -1)
    xyz = np.column_stack([x, y, np.full(len(x), z)])
    return terrain.grid.get_values(transform_points(invert_transform(pose), xyz))
