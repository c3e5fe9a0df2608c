"""Relocalization, initial guesses and dead reckoning, in buildings and towns that repeat."""

import numpy as np
import pytest
from repeated_halls import (
    FLOOR_HEIGHT,
    METERS_PER_DEGREE_EAST,
    PROJECTION,
    make_box,
    make_floor,
    make_pose,
    simulate_scan,
    write_scene_map,
)

import pt3_perception as pt3
from pt3_perception.core.context import GnssFix
from pt3_perception.core.poses import (
    compute_pose_distance,
    invert_transform,
    to_rotation_matrix,
)
from pt3_perception.localization.maps.georeference import Georeference
from pt3_perception.terrain.leveling import normalize_scan


def localize(localizer, scene, pose, **context):
    return localizer(simulate_scan(scene, pose), context=pt3.Context(**context))


def assert_tracking_at(fix, expected):
    assert fix.state == "tracking", fix.reason
    assert np.less(compute_pose_distance(fix.transform, expected), (0.1, 0.5)).all()


def write_building_map(directory, scene, **options):
    poses = [make_pose(x, z + 1) for x in range(-16, 18, 4) for z in (0, FLOOR_HEIGHT)]
    return write_scene_map(directory / "map.pcd", scene, poses, **options)


FURNISHED = make_floor(0, seed=1) + make_floor(FLOOR_HEIGHT, seed=2)
IDENTICAL = make_floor(0, seed=1) + make_floor(FLOOR_HEIGHT, seed=1)
UPPER_POSE = make_pose(-5, FLOOR_HEIGHT + 1, yaw=2.0)
LOWER_POSE = make_pose(-5, 1, yaw=2.0)


@pytest.fixture(scope="module")
def furnished_map(tmp_path_factory):
    return write_building_map(tmp_path_factory.mktemp("furnished"), FURNISHED)


@pytest.fixture(scope="module")
def identical_map(tmp_path_factory):
    return write_building_map(tmp_path_factory.mktemp("identical"), IDENTICAL)


def test_objects_identify_the_floor_despite_a_wrong_initial_pose(furnished_map):
    localizer = pt3.Localizer.load(furnished_map)
    localizer.relocalize(LOWER_POSE)
    assert_tracking_at(localize(localizer, FURNISHED, UPPER_POSE), UPPER_POSE)


def test_unmapped_floor_with_the_same_plan_is_not_accepted(furnished_map):
    fix = localize(pt3.Localizer.load(furnished_map), make_floor(0, seed=3), LOWER_POSE)
    assert fix.state == "searching"
    assert "ambiguous" in fix.reason


def test_height_of_initial_pose_selects_among_identical_floors(identical_map):
    localizer = pt3.Localizer.load(identical_map)
    localizer.relocalize((-5, 0.3, 2.0))
    assert "2 places" in localize(localizer, IDENTICAL, UPPER_POSE).reason
    localizer.relocalize(UPPER_POSE)
    assert_tracking_at(localize(localizer, IDENTICAL, UPPER_POSE), UPPER_POSE)
    localizer.relocalize(LOWER_POSE)
    assert_tracking_at(localize(localizer, IDENTICAL, LOWER_POSE), LOWER_POSE)


def test_correct_initial_pose_keeps_the_pose_without_a_search(furnished_map, monkeypatch):
    localizer = pt3.Localizer.load(furnished_map)
    assert_tracking_at(localize(localizer, FURNISHED, UPPER_POSE), UPPER_POSE)
    monkeypatch.setattr(localizer.matcher, "encode", lambda *_: pytest.fail("it searched"))
    for near in ((-4.2, 1.0), make_pose(-4.5, 4.0, yaw=2.2), make_pose(-5, -30, yaw=2.0)):
        localizer.relocalize(near)
        assert_tracking_at(localize(localizer, FURNISHED, UPPER_POSE), UPPER_POSE)


@pytest.mark.parametrize("near", [(1,), (1, np.nan), np.ones((4, 4)), "dock", np.eye(3)])
def test_invalid_initial_pose_raises_input_error(near):
    with pytest.raises(pt3.InputError, match="near must be"):
        pt3.Localizer.load().relocalize(near)


def test_last_pose_is_restored_only_if_enabled_and_confirmed(identical_map, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))

    def restart(pose, **settings):
        return localize(pt3.Localizer.load(identical_map, **settings), IDENTICAL, pose)

    localizer = pt3.Localizer.load(identical_map, restore_last_pose=True)
    localizer.relocalize(UPPER_POSE)
    localize(localizer, IDENTICAL, UPPER_POSE)
    assert restart(UPPER_POSE).state == "searching"
    assert_tracking_at(restart(UPPER_POSE, restore_last_pose=True), UPPER_POSE)
    assert restart(make_pose(12), restore_last_pose=True).state == "searching"
    (path,) = tmp_path.rglob("*.json")
    path.write_text("[")
    assert restart(UPPER_POSE, restore_last_pose=True).state == "searching"


@pytest.mark.parametrize("rotation_vector", [(0.5, 0.4, 0.0), (3.0, 0.3, 0.2)])
def test_map_may_have_any_tilt(tmp_path, rotation_vector):
    map_from_world, scene = np.eye(4), make_floor(0, seed=1)
    map_from_world[:3, :3] = to_rotation_matrix(np.array(rotation_vector))
    poses = [make_pose(x) for x in range(-16, 18, 4)]
    localizer = pt3.Localizer.load(
        write_scene_map(tmp_path / "map.pcd", scene, poses, map_from_world)
    )
    assert_tracking_at(localize(localizer, scene, LOWER_POSE), map_from_world @ LOWER_POSE)


def test_gnss_rules_out_only_distant_repetitions(tmp_path):
    """Three identical halls. Multipath could put a fix in the neighboring one."""
    centers = 0, 50, 400
    scene = [box for x in centers for box in make_floor(0, seed=1, x=x)]
    poses = [make_pose(center + x) for center in centers for x in range(-16, 18, 4)]
    georeference = Georeference(PROJECTION, np.eye(4))
    localizer = pt3.Localizer.load(
        write_scene_map(tmp_path / "map.pcd", scene, poses, None, georeference)
    )

    def start_at(x, fix_x, std):
        localizer.reset()
        fix = GnssFix(49.0, 8.0 + fix_x / METERS_PER_DEGREE_EAST, np.nan, np.eye(3) * std**2)
        return localize(localizer, scene, make_pose(x), gnss=fix)

    assert_tracking_at(start_at(395, 398, std=2.0), make_pose(395))
    assert start_at(-5, 45, std=1.0).state == "searching"
    assert start_at(395, 398, std=200.0).state == "searching"


def drive_with_wheels(localizer, steps):
    """`steps` are (scene, pose)."""
    previous_poses = [steps[0][1], *(pose for _, pose in steps[:-1])]
    return [
        localize(localizer, scene, pose, motion=invert_transform(previous) @ pose)
        for (scene, pose), previous in zip(steps, previous_poses, strict=True)
    ]


def test_blocked_view_dead_reckons_with_growing_covariance(furnished_map):
    def make_blocked_step(x):
        walls = [make_box(x, y, 0, 6, 0.1, 2.9) for y in (-2, 2.5)]
        walls += [make_box(x + dx, 0, 0, 0.1, 5, 2.9) for dx in (-3, 3)]
        return FURNISHED + walls, make_pose(x)

    positions = -5 + 0.1 * np.arange(9)
    steps = [
        make_blocked_step(x) if 3 <= i < 7 else (FURNISHED, make_pose(x))
        for i, x in enumerate(positions)
    ]
    fixes = drive_with_wheels(pt3.Localizer.load(furnished_map), steps)
    assert [fix.state for fix in fixes] == ["tracking"] * 3 + ["dead_reckoning"] * 4 + [
        "tracking"
    ] * 2
    stds = [fix.predicted_covariance[0, 0] ** 0.5 for fix in fixes]
    assert (np.diff(stds[2:7]) > 0).all()
    assert stds[7] < stds[3]
    for fix, x, std in list(zip(fixes, positions, stds, strict=True))[3:7]:
        assert fix.transform is None
        assert abs(fix.predicted_transform[0, 3] - x) < 0.02 + 3 * std


def test_floor_is_unknown_after_an_elevator_ride(identical_map):
    cabin = [make_box(-5, y, 0, 2, 0.1, 2.9) for y in (-0.6, 1.2)]
    cabin += [make_box(x, 0.3, 0, 0.1, 2, 2.9) for x in (-6, -4)]
    localizer = pt3.Localizer.load(identical_map)
    localizer.relocalize(make_pose(-5))
    steps = [(IDENTICAL, make_pose(-5))] * 2 + [(IDENTICAL + cabin, make_pose(-5))] * 25
    fixes = drive_with_wheels(localizer, steps)
    assert fixes[1].state == "tracking"
    assert {fix.state for fix in fixes[2:]} == {"dead_reckoning"}
    for _ in range(2):
        fix = localize(localizer, IDENTICAL, make_pose(-5, FLOOR_HEIGHT + 1), motion=np.eye(4))
        assert fix.transform is None


def test_adopting_a_map_keeps_the_odometry_and_verifies_the_pose(furnished_map, identical_map):
    localizer = pt3.Localizer.load(furnished_map)
    before = localize(localizer, FURNISHED, LOWER_POSE)
    localizer.adopt(pt3.Localizer.load(identical_map))
    after = localize(localizer, FURNISHED, LOWER_POSE)
    assert_tracking_at(after, LOWER_POSE)
    assert compute_pose_distance(before.odometry, after.odometry)[0] < 0.02


def test_odometry_reset_during_skipped_scans_is_noticed():
    localizer, hall = pt3.Localizer.load(), make_floor(0, seed=1)
    assert localize(localizer, hall, LOWER_POSE).state == "tracking"
    room = [box._replace(x=box.x / 3, y=box.y / 3) for box in make_floor(0, seed=4)]
    for _ in range(2):  # another frame resets the odometry
        scan = pt3.Scan(simulate_scan(room, make_pose(0)).xyz, None, 0, "other")
        odometry = localizer.odometry(normalize_scan(scan), scan.stamp_ns)
    assert odometry.reset_count
    assert not odometry.reset_reason
    assert localizer.localize(odometry, None).state == "lost"
