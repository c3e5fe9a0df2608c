"""The terrain over time: memory, blockage and the plane under the robot."""

from dataclasses import replace

import numpy as np
import pytest
from terrain_scenes import get_area, make_context, make_pose, simulate, update

import pt3_perception as pt3
from pt3_perception.core.lidars import LidarRows
from pt3_perception.core.poses import make_yaw_transform, transform_points
from pt3_perception.core.terrain import FREE, OCCUPIED, UNKNOWN
from pt3_perception.io.state_codec import decode_state, encode_state
from pt3_perception.simulation import yard
from pt3_perception.simulation.yard import make_block, make_floor
from pt3_perception.terrain.ground import GroundPlaneFilter
from pt3_perception.terrain.leveling import normalize_scan
from pt3_perception.terrain.planar_views import align_grid, compute_ranges

POSE = make_pose()


def drive(solids, poses, sensor="VLP-16", context=pt3.Context()):  # noqa: B008
    """Yield each pose and its terrain."""
    analyzer = pt3.TerrainAnalyzer.load()
    for index, pose in enumerate(poses):
        yield pose, update(analyzer, simulate(solids, pose, sensor, index)[0], pose, context)


def test_low_obstacle_is_kept_between_beams_and_under_the_lowest():
    solids = [make_block(8, 0, (0.45, 1.7, 0.28)), make_floor()]
    poses = [make_pose(x, 0.7, yaw=0.1 * x) for x in np.arange(0, 7, 0.23)]
    is_marked = [
        OCCUPIED in get_area(terrain, pose, (7.6, 8.3)) for pose, terrain in drive(solids, poses)
    ]
    assert all(is_marked[8:])


def test_dock_is_kept_under_the_lowest_beam_and_the_way_to_it_is_free():
    *_, (pose, terrain) = drive(
        yard.make_dock(8, 1.2), [make_pose(x) for x in np.arange(0, 7, 0.2)]
    )
    assert OCCUPIED in get_area(terrain, pose, (7.5, 8.2))
    assert FREE not in get_area(terrain, pose, (8.1, 20))
    assert (get_area(terrain, pose, (5, 7.3)) == FREE).all()


@pytest.mark.parametrize("height", [0.4, 1.7])
def test_moving_obstacle_leaves_no_trail(height):
    analyzer = pt3.TerrainAnalyzer.load()
    for index, y in enumerate(np.arange(-3, 3, 0.5)):
        scan, _ = simulate(
            [make_block(6, y, (0.5, 0.5, height)), make_floor()], POSE, "VLP-16", index
        )
        terrain = update(analyzer, scan, POSE)
    assert OCCUPIED in get_area(terrain, POSE, (5.5, 6.5), (2, 3))
    assert (get_area(terrain, POSE, (5.5, 6.5), (-3.5, 1.5)) == FREE).all()


def test_stray_return_is_not_in_the_grid():
    scan, _ = simulate([make_floor()], POSE)
    terrain = pt3.TerrainAnalyzer.load()(np.vstack([scan.xyz, np.float32([[5, 0, 0]])]))
    assert terrain.obstacles[-1]
    assert OCCUPIED not in terrain.grid.values


@pytest.mark.parametrize("context", [make_context(0.7), pt3.Context()], ids=["TF", "no TF"])
@pytest.mark.parametrize(("grade", "width"), [(0.08, 2), (0.15, 4)])
def test_lane_is_clear_while_climbing_a_narrow_ramp(context, grade, width):
    poses = []
    for x in np.arange(0, 14, 0.5):
        rear_z, z, front_z = grade * np.clip(x + np.array([-0.5, 0, 0.5]) - 4, 0, 9)
        poses.append(make_pose(x, z + 0.7, pitch_degrees=-np.degrees(np.arctan(front_z - rear_z))))
    for pose, terrain in drive(yard.make_ramp(4, 9, grade, width), poses, context=context):
        x, _, z = pose[:3, 3]
        assert OCCUPIED not in get_area(terrain, pose, (x, x + 6), z=z - 0.7), x


def test_lower_floor_is_not_free_when_nothing_else_is_in_view():
    poses = [make_pose(x) for x in np.arange(0, 11.5, 0.5)]
    *_, (pose, terrain) = drive(yard.make_dock(12, 1.2), poses, "solid-state 60")
    assert FREE not in get_area(terrain, pose, (12.1, 30))
    assert OCCUPIED in get_area(terrain, pose, (11.3, 12.3))


@pytest.mark.parametrize("scale", [0.08, np.nan], ids=["returning", "absorbing"])
@pytest.mark.parametrize("center", [0, 180])
@pytest.mark.parametrize("sensor", ["VLP-16", "Mid-360"])
def test_blocked_sector_is_named_and_unknown(sensor, center, scale):
    analyzer, pose, terrains = pt3.TerrainAnalyzer.load(), make_pose(z=0.5), []
    for index in range(7):
        scan, _ = simulate([make_floor()], pose, sensor, index)
        xyz, ranges = scan.xyz.copy(), np.linalg.norm(scan.xyz, axis=1, keepdims=True)
        is_covered = (np.cos(np.radians(center)) * xyz[:, :1] > 0.7 * ranges) & (3 <= index < 6)
        xyz = np.where(is_covered, scale * xyz / ranges, xyz)
        terrains.append(update(analyzer, replace(scan, xyz=xyz), pose))
    assert not any(terrains[index].problems for index in (0, 1, 2, 6))
    (sector,) = terrains[5].blocked_sectors
    np.testing.assert_allclose(np.degrees(sector[1:]), (center - 45, center + 45), atol=7)
    assert "blocked" in terrains[5].problems[0]
    x_range = (1, 15) if center == 0 else (-15, -1)
    assert (get_area(terrains[5], pose, x_range) == UNKNOWN).all()


def test_moving_gap_of_an_incomplete_sweep_is_no_fault():
    analyzer = pt3.TerrainAnalyzer.load()
    for index in range(8):
        scan, _ = simulate([make_floor()], POSE, "VLP-16", index)
        is_kept = (np.arctan2(scan.xyz[:, 1], scan.xyz[:, 0]) - 0.3 * index) % (2 * np.pi) > 1
        assert not update(analyzer, replace(scan, xyz=scan.xyz[is_kept]), POSE).problems


def test_open_field_and_narrow_view_are_no_fault():
    for sensor in ("Mid-360", "solid-state 60"):
        analyzer, pose = pt3.TerrainAnalyzer.load(), make_pose(z=0.6)
        for index in range(6):
            solids = [make_floor(), *(yard.make_room(20, 20, 6) if index < 3 else ())]
            assert not update(analyzer, simulate(solids, pose, sensor, index)[0], pose).problems


def test_area_of_a_dead_lidar_is_unknown():
    analyzer, rear_pose = pt3.TerrainAnalyzer.load(), make_yaw_transform(np.pi)
    for index in range(5):
        scan, _ = simulate([make_floor()], POSE, "solid-state 120", index)
        rear = transform_points(rear_pose, scan.xyz)[: len(scan) * (index < 2)]
        rows = LidarRows(len(scan), len(scan) + len(rear), rear_pose)
        context = pt3.Context(lidars=(LidarRows(0, len(scan), np.eye(4)), rows))
        terrain = update(analyzer, replace(scan, xyz=np.vstack([scan.xyz, rear])), POSE, context)
        assert (get_area(terrain, POSE, (-8, -5)) == (FREE if index < 2 else UNKNOWN)).all()
    assert "LiDAR 1" in terrain.problems[0]
    assert (get_area(terrain, POSE, (5, 8)) == FREE).all()


def test_ground_filter_does_not_hide_a_changed_tf():
    scan, ground_filter = simulate([make_floor()], POSE)[0], GroundPlaneFilter()
    assert not normalize_scan(
        scan, context=make_context(1), find_ground=ground_filter
    ).ground_problem
    context = pt3.Context(base=make_pose(pitch_degrees=45), height=1)
    leveled = normalize_scan(scan, context=context, find_ground=ground_filter)
    assert "TF" in leveled.ground_problem + leveled.ground.mounting_warning


def test_state_resumes_exactly():
    solids = [make_block(4, 0, (0.4, 1, 0.3)), *yard.make_dock(7, 1)]
    analyzer, resumed = pt3.TerrainAnalyzer.load(), pt3.TerrainAnalyzer.load()
    for index in range(8):
        resumed.load_state_dict(decode_state(encode_state(analyzer.state_dict())))
        pose = make_pose(0.37 * index, 0.7, yaw=0.2 * index)
        scan, _ = simulate(solids, pose, "VLP-16", index)
        expected, actual = update(analyzer, scan, pose), update(resumed, scan, pose)
    np.testing.assert_array_equal(actual.grid.values, expected.grid.values)
    assert (expected.grid.values != analyzer(scan).grid.values).any()


@pytest.mark.parametrize("yaw", [0.0, 0.8, -2.5])
def test_planar_views_keep_obstacles_in_place(yaw):
    scan, _ = simulate([make_block(5.5, 0, (1, 2, 1)), make_floor()], POSE)
    grid = pt3.TerrainAnalyzer.load()(scan.xyz[scan.xyz[:, 0] > 0]).grid
    frame_from_scan = make_yaw_transform(yaw, (31.23, -7.77, 50))
    values, origin = align_grid(grid, frame_from_scan)
    xy = origin[:2] + (np.argwhere(values == OCCUPIED)[:, ::-1] + 0.5) * grid.resolution
    x, y = ((xy - frame_from_scan[:2, 3]) @ frame_from_scan[:2, :2]).T
    np.testing.assert_allclose([x.min(), x.max(), y.min(), y.max()], [5, 5, -1, 1], atol=0.15)
    assert origin[2] == pytest.approx(49, abs=0.03)
    ranges, _ = compute_ranges(grid, make_yaw_transform(yaw, (0, 0, 1)))
    ranges = np.roll(ranges, -round(np.degrees(yaw) * 2))
    np.testing.assert_allclose(ranges[345:376], 5, atol=0.15)
    assert np.isposinf(ranges[420:520]).all()
    assert np.isnan(ranges[:150]).all()
