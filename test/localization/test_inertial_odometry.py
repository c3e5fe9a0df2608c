"""The odometry with an IMU and wheels: biases, units, deskewing, faults and tunnels."""

from dataclasses import replace

import numpy as np
import pytest
from odometry_scenes import GRAVITY, TUNNEL, YARD, Rig, drive_along_x, run_odometry, swing_by_hand

import pt3_perception as pt3
from pt3_perception.core.context import ImuSamples
from pt3_perception.core.poses import compute_pose_update, invert_transform
from pt3_perception.localization.odometry import motion_filter
from pt3_perception.localization.odometry.motion_filter import FilterState

HANDHELD = Rig(swing_by_hand, is_spinning=True)


def make_true_state(rig, time):
    state = FilterState.from_pose(rig.get_pose(time))
    positions = rig.compute_poses(np.array([time - 1e-4, time + 1e-4])) @ (*rig.imu_position, 1)
    state.values[motion_filter.VELOCITY] = (positions[1] - positions[0])[:3] / 2e-4
    state.values[motion_filter.GYRO_BIAS] = rig.gyro_bias
    state.values[motion_filter.ACCELEROMETER_BIAS] = rig.accelerometer_bias
    state.values[motion_filter.GRAVITY] = 0, 0, -GRAVITY
    return state


@pytest.mark.parametrize("end", [0.1, -0.11])
def test_integration_follows_trajectory_in_both_directions(end):
    poses = make_true_state(HANDHELD, 1).integrate(
        HANDHELD.make_imu_samples(10), np.array([0, end])
    )[0]
    assert np.abs(compute_pose_update(poses[1], HANDHELD.get_pose(1 + end))).max() < 1e-3


def test_integration_jacobian_matches_finite_differences():
    state, imu, times = (
        make_true_state(HANDHELD, 1),
        HANDHELD.make_imu_samples(10),
        np.array([0, 0.1]),
    )
    imu = replace(imu, position=np.zeros(3))
    poses, velocity, jacobian = state.integrate(imu, times)
    for column in range(3, 9):
        offset = 1e-4 * np.eye(9)[column]
        rates, forces = imu.angular_velocity + offset[3:6], imu.acceleration + offset[6:]
        other_poses, other_velocity, _ = state.integrate(ImuSamples(imu.time, rates, forces), times)
        actual = np.r_[compute_pose_update(poses[1], other_poses[1]), other_velocity - velocity]
        np.testing.assert_allclose(jacobian[:, column], actual / 1e-4, atol=0.005)


@pytest.mark.parametrize(
    ("rate_scale", "acceleration_scale", "max_error"),
    [(1, 1, 0.05), (1, 0, 0.05), (1, 1 / GRAVITY, 0.05), (180 / np.pi, 1 / GRAVITY, 0.1)],
    ids=["si", "gyro_only", "g", "degrees_and_g"],
)
def test_imu_deskews_and_gives_its_bias_in_any_unit(rate_scale, acceleration_scale, max_error):
    results, errors = run_odometry(
        HANDHELD,
        range(25),
        lambda i: pt3.Context(imu=HANDHELD.make_imu_samples(i, rate_scale, acceleration_scale)),
    )
    assert errors.max() < max_error
    last = results[-1]
    gyro_bias = last.filter_state.values[motion_filter.GYRO_BIAS]
    np.testing.assert_allclose(gyro_bias, HANDHELD.gyro_bias, atol=0.007)
    assert last.is_up_from_imu == bool(acceleration_scale)
    if acceleration_scale:
        up = last.up @ last.timestamped.leveled.leveled_from_scan[:3, :3]
        np.testing.assert_allclose(up, HANDHELD.get_pose(2.45)[2, :3], atol=0.03)


def test_imu_with_wrong_mounting_is_named_and_not_used():
    results, errors = run_odometry(
        HANDHELD, range(10), lambda i: pt3.Context(imu=HANDHELD.make_imu_samples(i, -1))
    )
    assert all("IMU is not used" in result.warning for result in results[1:])
    np.testing.assert_allclose(errors, run_odometry(HANDHELD, range(10))[1], atol=0.02)


@pytest.mark.parametrize(
    ("first_row", "last_row", "rate"), [(20, 21, 30), (16, 30, 5), (20, 22, np.nan)]
)
def test_corrupt_imu_samples_are_rejected(first_row, last_row, rate):
    def make_context(index):
        imu = HANDHELD.make_imu_samples(index)
        if index == 6:
            imu.angular_velocity[first_row:last_row] = rate
        return pt3.Context(imu=imu)

    results, errors = run_odometry(HANDHELD, range(10), make_context)
    assert results[-1].reset_count == 0
    assert errors[-2:].max() < 0.06


def test_context_turn_predicts_rotation_that_no_search_reaches():
    rig = Rig(drive_along_x(lambda t: t, yaw_amplitude=2.5))
    results, errors = run_odometry(
        rig,
        range(0, 12, 2),
        lambda i: pt3.Context(
            turn=(invert_transform(rig.get_pose(i / 10 - 0.2)) @ rig.get_pose(i / 10))[:3, :3]
        ),
    )
    assert results[-1].reset_count == 0
    assert errors.max() < 0.05


@pytest.mark.parametrize("jump", [-40, -2, 0.6, np.nan])
def test_jump_of_wheel_odometry_is_rejected_in_tunnel(jump):
    rig = Rig(drive_along_x(lambda t: 100 + 3 * t), TUNNEL)

    def make_context(index):
        motion = rig.make_wheel_motion(index)
        motion[0, 3] += jump if index == 3 else 0
        return pt3.Context(motion=motion)

    results, errors = run_odometry(rig, range(6), make_context)
    assert ["jumped" in result.warning for result in results] == [index == 3 for index in range(6)]
    assert errors.max() < 0.03


def test_frozen_wheels_are_overruled_by_the_scene():
    rig = Rig(drive_along_x(lambda t: 4 * t))
    results, errors = run_odometry(rig, range(8), lambda _: pt3.Context(motion=np.eye(4)))
    assert errors.max() < 0.05
    assert "wheel odometry" in results[-1].warning


def test_wheels_overrule_a_truck_that_pulls_away_in_tunnel():
    def make_scene(time):
        return [*TUNNEL, ((106 + time**2, -1.3, 0.3), (118 + time**2, 1.3, 3.8))]

    rig = Rig(drive_along_x(lambda t: 100 + 0 * t), make_scene)
    results, errors = run_odometry(rig, range(15), lambda _: pt3.Context(motion=np.eye(4)))
    assert results[-1].reset_count == 0
    assert errors.max() < 0.05


@pytest.mark.parametrize(("has_imu", "has_wheels"), [(True, False), (False, True), (True, True)])
def test_aided_odometry_follows_braking_in_tunnel(has_imu, has_wheels):
    rig = Rig(
        drive_along_x(lambda t: 10 * t - 2 * np.maximum(t - 3, 0) ** 2), TUNNEL, is_spinning=True
    )

    def make_context(index):
        return pt3.Context(
            motion=rig.make_wheel_motion(index, 1.01) if has_wheels else None,
            imu=rig.make_imu_samples(index) if has_imu else None,
        )

    results, errors = run_odometry(rig, range(45), make_context)
    drift_stds = np.cumsum([result.drift_std for result in results])
    assert results[-1].reset_count == 0
    assert errors.max() < 0.3
    assert 0.1 < drift_stds[-1] < 1
    assert (errors < 0.1 + 2 * drift_stds).all()


@pytest.mark.parametrize(
    ("times", "rates", "message"),
    [([0, 1], np.zeros((3, 3)), "angular_velocity"), ([1, 0], np.zeros((2, 3)), "increasing")],
)
def test_invalid_imu_samples_raise_input_error(times, rates, message):
    with pytest.raises(pt3.InputError, match=message):
        ImuSamples(times, rates)


def test_wheels_carry_the_odometry_through_a_blocked_view():
    def make_scene(time):
        x = 2 * time
        walls = [((x - 2, y, 0), (x + 2, y + 0.1, 3)) for y in (-2, 2)]
        walls += [((x + offset, -2, 0), (x + offset + 0.1, 2, 3)) for offset in (-2, 2)]
        return YARD + walls * (0.25 < time < 1.35)

    rig = Rig(drive_along_x(lambda t: 2 * t), make_scene)
    results, errors = run_odometry(
        rig, range(16), lambda i: pt3.Context(motion=rig.make_wheel_motion(i))
    )
    assert results[3].prediction_reason
    assert results[-1].reset_count == 0
    assert errors.max() < 0.2  # following the walls would give 2.2 m
    assert errors[-1] < 0.02


def test_sudden_stop_of_the_wheels_is_no_jump():
    rig = Rig(drive_along_x(lambda t: 100 + 8 * np.minimum(t, 0.3)), TUNNEL)
    results, errors = run_odometry(
        rig, range(6), lambda i: pt3.Context(motion=rig.make_wheel_motion(i))
    )
    assert not any(result.warning for result in results)
    assert errors.max() < 0.03
