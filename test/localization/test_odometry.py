"""LiDAR odometry with no other sensor: any orientation, gaps, traffic and degenerate scenes."""

from dataclasses import replace

import numpy as np
import pytest
from odometry_scenes import (
    FLOOR,
    TUNNEL,
    YARD,
    Rig,
    drive_along_x,
    make_buildings,
    make_poses,
    run_odometry,
    swing_by_hand,
)

import pt3_perception as pt3
from pt3_perception.core.poses import (
    apply_pose_update,
    compute_pose_update,
    invert_transform,
    transform_points,
)
from pt3_perception.core.settings.localization import LocalizerSettings
from pt3_perception.io.state_codec import decode_state, encode_state
from pt3_perception.localization.odometry.lidar_odometry import LidarOdometry
from pt3_perception.localization.registration.icp import align_scan
from pt3_perception.localization.registration.surfaces import DownsampledScan, SurfelMap


def make_alignment_inputs(rig, target_from_world):
    """Scan 3 with no ground label, a map of its neighbors in another frame, and the true pose."""
    clouds = [
        transform_points(target_from_world @ rig.get_pose(index / 10), rig.simulate_scan(index).xyz)
        for index in (0, 1, 2, 4, 5, 6)
    ]
    source = DownsampledScan.from_points(rig.simulate_scan(3).xyz, 0.5, 0, has_ground=False)
    return source, SurfelMap(np.vstack(clouds), 0.5), target_from_world @ rig.get_pose(0.3)


@pytest.mark.parametrize("seed", range(3))
def test_icp_converges_in_map_of_any_orientation(seed):
    rng = np.random.default_rng(seed)
    target_from_world = make_poses(rng.uniform(-50, 50, (1, 3)), rng.uniform(-3, 3, (1, 3)))[0]
    source, target, expected = make_alignment_inputs(Rig(swing_by_hand), target_from_world)
    guess = apply_pose_update(expected, rng.choice([-1, 1], 6) * np.repeat([0.6, 0.04], 3))
    alignment = align_scan(source, target, guess, guess_std=(0.6, 0.04))
    error = compute_pose_update(expected, alignment.pose)
    assert np.linalg.norm(error[:3]) < 0.02
    assert np.linalg.norm(error[3:]) < 0.002
    assert error @ alignment.information @ error < 50
    assert not len(alignment.degenerate_directions)


@pytest.mark.parametrize(("boxes", "free_axes"), [(TUNNEL, [0]), (FLOOR, [0, 1, 5])])
def test_icp_keeps_guess_along_degenerate_directions(boxes, free_axes):
    rig = Rig(drive_along_x(lambda t: 100 + 3 * t), boxes)
    source, target, expected = make_alignment_inputs(rig, np.eye(4))
    offset = np.array([0.2, 0.1, 0.1, 0, 0, 0.01])
    alignment = align_scan(source, target, apply_pose_update(expected, offset))
    assert len(alignment.degenerate_directions) == len(free_axes)
    expected_error = np.where(np.isin(range(6), free_axes), offset, 0)
    np.testing.assert_allclose(
        compute_pose_update(expected, alignment.pose), expected_error, atol=0.01
    )
    assert np.abs(alignment.information @ alignment.degenerate_directions.T).max() < 1e-3


def test_icp_on_empty_map_is_degenerate_in_all_directions():
    source = DownsampledScan.from_points(
        Rig(swing_by_hand).simulate_scan(0).xyz, 0.5, 0, has_ground=False
    )
    alignment = align_scan(source, SurfelMap(np.empty((0, 3)), 0.5), np.eye(4), coarse_first=True)
    assert (len(alignment.degenerate_directions), alignment.inlier_fraction) == (6, 0)
    np.testing.assert_allclose(alignment.pose, np.eye(4))


def test_odometry_follows_violent_motion_with_no_ground_in_view():
    corners = np.random.default_rng(0).uniform((-12, -12, -6), (14, 12, 7), (50, 3))
    boxes = [(corner, corner + 2.5) for corner in corners if abs(corner[1] + 1) > 4]
    results, errors = run_odometry(Rig(swing_by_hand, boxes), range(16))
    assert not any(result.reset_reason or result.prediction_reason for result in results)
    assert errors.max() < 0.1


def test_odometry_origin_is_on_the_ground():
    results, _ = run_odometry(Rig(drive_along_x(lambda t: t)), range(2))
    np.testing.assert_allclose(
        [r.pose[:3, 3] for r in results], [(0, 0, 1.5), (0.1, 0, 1.5)], atol=0.03
    )
    np.testing.assert_allclose(results[1].up, (0, 0, 1), atol=0.01)


@pytest.mark.parametrize("compute_x", [lambda t: 0.3 * t, lambda t: np.minimum(5 * t, 3)])
def test_gap_in_time_is_no_reset_if_next_scan_registers(compute_x):
    results, errors = run_odometry(Rig(drive_along_x(compute_x, 0.3)), [0, 1, 2, 3, 393, 394, 395])
    assert [result.reset_count for result in results] == [0] * 7
    assert results[4].interval == pytest.approx(39)
    assert errors.max() < 0.1


def test_odometry_resets_in_another_place_and_after_backward_jump():
    elsewhere = FLOOR + make_buildings(-18, 30, seed=5)
    rig = Rig(drive_along_x(lambda t: t), lambda time: YARD if time < 0.35 else elsewhere)
    results, _ = run_odometry(rig, [*range(12), 5])
    assert all(result.prediction_reason for result in results[4:9])
    assert [index for index, result in enumerate(results) if result.reset_reason] == [9, 12]
    assert "jumped back" in results[12].reset_reason


def test_stationary_sensor_is_not_dragged_by_passing_trucks():
    def make_scene(time):
        corners = [(x + 5 * time + 3 * y, y) for x in range(-45, 30, 18) for y in (-4, 2)]
        return YARD + [((x, y, 0.3), (x + 11, y + 2.5, 3.7)) for x, y in corners]

    assert run_odometry(Rig(drive_along_x(lambda t: 0 * t), make_scene), range(12))[1].max() < 0.05


@pytest.mark.parametrize("speed", [3, 20, 31])
def test_odometry_starts_at_speed_between_periodic_posts(speed):
    posts = [((x, y, 0), (x + 0.2, y + 0.2, 2)) for x in range(-24, 36, 2) for y in (-4, 4)]
    buildings = [((15, 9, 0), (22, 17, 8)), ((-15, -16, 0), (-9, -8, 7))]
    rig = Rig(drive_along_x(lambda t: speed * t), FLOOR + posts + buildings)
    assert run_odometry(rig, range(3))[1].max() < 0.1


def test_drift_covers_emergency_braking_in_tunnel():
    rig = Rig(drive_along_x(lambda t: 15 * t - 8 - 3.5 * np.maximum(t - 2, 0) ** 2), TUNNEL)
    results, errors = run_odometry(rig, range(40))
    count = next(index for index, result in enumerate(results) if result.reset_reason)
    drift_stds = np.cumsum([result.drift_std for result in results[:count]])
    assert errors[count - 1] > 1
    assert (errors[:count] < 0.3 + 4 * drift_stds).all()


def test_restored_odometry_continues_exactly():
    rig = Rig(drive_along_x(lambda t: 25 * t - 10, 0.1), is_spinning=True)

    def make_context(index):
        return replace(
            pt3.Context(imu=rig.make_imu_samples(index)), motion=rig.make_wheel_motion(index)
        )

    expected, odometry = (
        run_odometry(rig, range(10), make_context)[0],
        LidarOdometry(LocalizerSettings()),
    )
    for index in range(10):
        state, odometry = encode_state(odometry.state_dict()), LidarOdometry(LocalizerSettings())
        odometry.load_state_dict(decode_state(state))
        (actual,), _ = run_odometry(rig, [index], make_context, odometry)
        np.testing.assert_array_equal(actual.pose, expected[index].pose)
    assert (invert_transform(expected[0].pose) @ actual.pose)[0, 3] == pytest.approx(22.5, abs=0.1)
