"""The ground plane and the height field."""

import numpy as np
import pytest
from scipy.ndimage import uniform_filter

import pt3_perception as pt3
from pt3_perception.core.settings.inputs import SensorSettings
from pt3_perception.terrain import ground
from pt3_perception.terrain.leveling import normalize_scan


@pytest.mark.parametrize("window", [3, 9, 31])
def test_box_filter_matches_scipy(window):
    grid = np.random.default_rng(0).random((140, 140), np.float32)
    expected = uniform_filter(grid, window) * window**2
    np.testing.assert_allclose(ground._sum_windows(grid, window), expected, rtol=1e-5)


def occlude_ground_with_trailer(scan):
    """A trailer's flat bed, 1 m up, that occludes the ground on one side."""
    xyz = scan.xyz.copy()
    is_occluded = (xyz[:, 1] > 1.5) & (xyz[:, 2] < -0.75)
    xyz[is_occluded] *= -0.75 / xyz[is_occluded, 2:]
    return pt3.Scan(xyz, scan.intensity)


def test_ground_filter_is_stable_under_occlusion(frames):
    ground_filter, scans = ground.GroundPlaneFilter(), [frame.scan for frame in frames[:8]]
    scans[3:6] = map(occlude_ground_with_trailer, scans[3:6])
    scans.append(pt3.Scan(scans[-1].xyz[(scans[-1].xyz[:, 2] > 0) & (scans[-1].xyz[:, 0] > 20)]))
    heights = [normalize_scan(scan, find_ground=ground_filter).sensor_height for scan in scans]
    np.testing.assert_allclose(heights, 1.75, atol=0.12)
    assert np.abs(np.diff(heights)).max() < 0.06


def test_sensor_height_setting_and_tf_override_the_measured_ground(frames):
    for sensor_height, tf_height, expected in (
        (None, 2.6, 2.6),
        (1.0, 2.6, 1.0),
        (None, 0.0, 1.72),
    ):
        leveled = normalize_scan(
            frames[0].scan,
            SensorSettings(sensor_height=sensor_height),
            pt3.Context(height=tf_height),
        )
        assert leveled.sensor_height == pytest.approx(expected, abs=0.08)


def test_scan_without_a_dominant_plane_is_leveled_on_the_nearest_ground():
    """A hilltop, whose curvature leaves no wide plane."""
    bearings, ranges = (
        values.ravel() for values in np.meshgrid(np.arange(0, 6.28, 0.01), np.arange(3, 24, 0.4))
    )
    z = -1.8 - 0.012 * (ranges - 4.5).clip(0) ** 2
    scan = pt3.Scan(np.column_stack([ranges * np.cos(bearings), ranges * np.sin(bearings), z]))
    leveled = normalize_scan(scan, find_ground=lambda _: None).require_ground()
    assert leveled.sensor_height == pytest.approx(1.8, abs=0.05)
    assert np.abs(leveled.points[ranges < 12, 3]).max() < 0.05


def test_scan_without_ground_is_returned_with_the_reason():
    wall = np.random.default_rng(0).uniform((-15, 4, -1), (15, 4.01, 4), (2000, 3))
    leveled = normalize_scan(pt3.Scan(wall))
    np.testing.assert_allclose(leveled.points[:, :3], wall, atol=1e-5)
    with pytest.raises(pt3.InputError, match="no ground was found"):
        leveled.require_ground()


def test_height_field_input_is_computed_once_and_changes_only_the_heights(frames):
    leveled = normalize_scan(frames[0].scan)
    legacy = leveled.with_heights("height_field")
    assert legacy is leveled.with_heights("height_field")
    np.testing.assert_array_equal(legacy.points[:, [0, 1, 2, 4]], leveled.points[:, [0, 1, 2, 4]])
    for variant in (leveled, legacy):
        ground_z = ground.interpolate_ground_height(variant.height_field, variant.points)
        np.testing.assert_allclose(variant.points[:, 3], variant.points[:, 2] - ground_z, atol=1e-3)
    assert not np.array_equal(legacy.points, leveled.points)
