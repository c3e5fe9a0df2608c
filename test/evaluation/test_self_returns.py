"""The `body` that `pt3 inspect` suggests."""

import re
from functools import partial

import numpy as np
import pytest

import pt3_perception as pt3
from pt3_perception.evaluation.inspection import inspect_clouds
from pt3_perception.io.clouds.cloud import Cloud
from pt3_perception.io.clouds.lazy_cloud import LazyCloud
from pt3_perception.io.ros.tf_buffer import TransformBuffer

MAST = [[-0.45, -0.1, -0.3], [-0.35, 0.1, 0.4]]
HOOD = [[1.2, -0.7, -0.4], [2.2, 0.7, -0.35]]
CABINET = [[0.9, -1.0, -0.8], [1.3, -0.7, 0.3]]


def cast_scan(half_size, boxes, x=0.0, scan_index=0):
    """A scan from 0.8 m above the floor, at `x` in a room. `boxes` are relative to the sensor."""
    azimuth, elevation = np.radians(np.mgrid[0.3:360:0.6, -31:32:2]).reshape(2, -1)
    rays = np.c_[np.cos(azimuth), np.sin(azimuth), np.tan(elevation)]
    room = np.array([[-half_size[0] - x, -half_size[1], -0.8], [half_size[0] - x, half_size[1], 9]])
    room[1, 2] = 1.6 if min(half_size) < 5 else 9
    ranges = (room[:, None] / rays).max(axis=0).min(axis=1)
    for box in boxes:
        bounds = np.array(box)[:, None] / rays
        near, far = bounds.min(axis=0).max(axis=1), bounds.max(axis=0).min(axis=1)
        ranges = np.where((near > 0) & (near < far), np.minimum(near, ranges), ranges)
    return pt3.Scan(rays * ranges[:, None], stamp_ns=(scan_index + 1) * 10**8)


def suggest_body(*scans):
    clouds = [LazyCloud(0, partial(Cloud.from_scan, scan)) for scan in scans]
    inspection = inspect_clouds(clouds, TransformBuffer())
    assert float(inspection.properties["height"].split()[0]) == pytest.approx(0.8, abs=0.05)
    match = re.search(r"body: \[(.*)\]", "\n".join(inspection.faults))
    return match and np.array(match[1].split(","), float).reshape(2, 3)


@pytest.mark.parametrize("half_size", [(2, 1.8), (20, 0.7), (5, 4)])
def test_walls_and_furniture_are_not_suggested(half_size):
    assert suggest_body(cast_scan(half_size, [CABINET])) is None


@pytest.mark.parametrize("half_size", [(2, 1.8), (5, 4)])
def test_mast_is_suggested_without_the_room(half_size):
    body = suggest_body(cast_scan(half_size, [MAST, CABINET]))
    np.testing.assert_allclose(body[:, :2], [[-0.4, -0.15], [-0.3, 0.15]], atol=0.02)


def test_hood_is_suggested_outdoors_and_a_passer_by_is_not():
    passer_by = [[-1.5, 1.0, -0.8], [-1.1, 1.4, 1.0]]
    scans = cast_scan((30, 25), [HOOD]), cast_scan((30, 25), [HOOD, passer_by], scan_index=1)
    np.testing.assert_allclose(suggest_body(*scans)[0, :2], [1.15, -0.75], atol=0.1)


def test_motion_separates_a_long_robot_from_the_room():
    first, last = cast_scan((4, 6), [HOOD], -1), cast_scan((4, 6), [HOOD], 0.5, 1)
    assert suggest_body(last) is None
    np.testing.assert_allclose(suggest_body(first, last)[0, :2], [1.15, -0.75], atol=0.1)
