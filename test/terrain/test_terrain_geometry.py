"""Ground, obstacles and drops in single scans."""

import numpy as np
import pytest
from terrain_scenes import get_area, make_context, make_pose, simulate

import pt3_perception as pt3
from pt3_perception.benchmarks.terrain import PATTERNS, is_hazard_marked
from pt3_perception.core.terrain import FREE, OCCUPIED, UNKNOWN
from pt3_perception.simulation import yard
from pt3_perception.simulation.drive import simulate_drive
from pt3_perception.simulation.sensor import Sensor
from pt3_perception.simulation.yard import make_block, make_floor
from pt3_perception.terrain import polar_grid
from pt3_perception.terrain.clustering import find_unknown_boxes
from pt3_perception.terrain.leveling import normalize_scan

POSE = make_pose()
analyze = pt3.TerrainAnalyzer.load()


@pytest.mark.parametrize("sensor", ["VLP-16", "HDL-32E", "OS1-64"])
@pytest.mark.parametrize(("grade", "width"), [(0.08, 2), (0.15, 400), (-0.08, 400), (-0.15, 400)])
def test_ramp_is_ground(sensor, grade, width):
    scan, _ = simulate(yard.make_ramp(4, 30, grade, width), POSE, sensor)
    terrain, (x, y, _) = analyze(scan), scan.xyz.T
    assert terrain.ground[(x > 0) & (x < 15) & (np.abs(y) < 0.5)].all()
    assert OCCUPIED not in get_area(terrain, POSE, (0, 15))


def test_surface_follows_curb_and_marks_it_only_above_obstacle_height():
    scan, solid_indices = simulate([make_floor(5, z=0.12), make_floor()], POSE)
    terrain = analyze(scan)
    assert terrain.ground.mean() > 0.995
    assert np.median(np.abs(terrain.height[solid_indices == 0])) < 0.02
    assert OCCUPIED not in get_area(terrain, POSE, (4, 6))
    assert OCCUPIED in get_area(
        pt3.TerrainAnalyzer.load(obstacle_height=0.06)(scan), POSE, (4.9, 6)
    )


@pytest.mark.parametrize(
    "solids",
    [
        yard.make_dock(4, 1.2),
        yard.make_dock(4, 0.3),
        yard.make_dock(4, None),
        yard.make_hole(4, 1.5, 1.5, 1),
        yard.make_stairs(4, -12, 2),
    ],
    ids=["dock", "step", "quay", "hole", "stairs"],
)
@pytest.mark.parametrize("yaw", [0, np.pi])
def test_drop_is_occupied_and_never_free(solids, yaw):
    pose = make_pose(yaw=yaw)
    terrain = analyze(simulate(solids, pose)[0])
    assert (get_area(terrain, pose, (3.6, 4.2)) == OCCUPIED).reshape(-1, 16).any(axis=0).all()
    assert FREE not in get_area(terrain, pose, (4.1, 5.3))
    assert (get_area(terrain, pose, (2, 3.3)) == FREE).all()
    assert terrain.negative_obstacles.sum() >= 10
    assert np.abs(terrain.drop_edges[:, 0]).min() == pytest.approx(3.7, abs=0.35)
    assert not terrain.problems


def test_floor_below_dock_is_not_ground():
    scan, solid_indices = simulate(yard.make_dock(4, 1.2), POSE)
    terrain, is_ahead = analyze(scan), np.abs(scan.xyz[:, 1]) < 3
    assert terrain.negative_obstacles[is_ahead & (solid_indices == 1)].all()
    assert terrain.ground[scan.xyz[:, 0] < 3].mean() > 0.99


@pytest.mark.parametrize("hazard", [("drop", 0.3, 4), ("drop", 1, 8), ("block", 0.3, 10)])
def test_32_beams_mark_hazards_at_documented_ranges(hazard):
    scan_count = 6 if hazard[0] == "block" else 1
    pattern = PATTERNS["HDL-32E"]
    assert sum(is_hazard_marked(pattern, 1, hazard, seed, scan_count) for seed in range(20)) >= 19


def test_dark_patch_is_unknown():
    scan, _ = simulate([make_floor()], POSE)
    x, y, _ = scan.xyz.T
    terrain = analyze(scan.xyz[(x < 3) | (x > 7) | (np.abs(y) > 1.5)])
    assert (get_area(terrain, POSE, (3.3, 6.7)) == UNKNOWN).all()
    assert not len(terrain.drop_edges)


def test_pitched_sensor_has_no_drop_at_the_edge_of_its_view():
    pose = make_pose(pitch_degrees=25)
    assert not len(analyze(simulate([make_floor()], pose)[0]).drop_edges)


def test_reflections_under_wet_road_change_nothing():
    scan, solid_indices = simulate([make_block(9, 0, (1, 3, 1.5)), make_floor()], POSE)
    rng, xyz, (x, y, _) = np.random.default_rng(0), scan.xyz.copy(), scan.xyz.T
    is_reflected = (solid_indices == 1) & (rng.random(len(xyz)) < 0.05)
    xyz[is_reflected] *= rng.uniform(1.3, 2.5, (is_reflected.sum(), 1))
    is_puddle = (solid_indices == 1) & (x > 4) & (x < 7) & (np.abs(y) < 0.7)
    xyz[is_puddle] = scan.xyz[is_puddle] * 8.5 / x[is_puddle, None]  # the block's mirror image
    terrain = analyze(xyz)
    assert terrain.ground[(solid_indices == 1) & ~is_reflected & ~is_puddle].mean() > 0.999
    assert not terrain.negative_obstacles.any()
    assert OCCUPIED not in get_area(terrain, POSE, (-20, 8), (-8, 8))


@pytest.mark.parametrize(("sensor", "height"), [("VLP-16", 0.7), ("Mid-360", 0.5)])
def test_low_obstacle_with_a_few_returns_is_marked(sensor, height):
    pose, visible_count = make_pose(z=height), 0
    for distance in np.arange(3, 19.5, 0.75):
        solids = [make_block(distance, 0, (0.45, 1.7, 0.28)), make_floor()]
        scan, solid_indices = simulate(solids, pose, sensor)
        if np.sum((solid_indices == 0) & (scan.xyz[:, 2] + height > 0.17)) >= 5:
            values = get_area(analyze(scan), pose, (distance - 0.3, distance + 0.3), (-0.9, 0.9))
            assert OCCUPIED in values, distance
            visible_count += 1
    assert visible_count >= 4


@pytest.mark.parametrize(("max_height", "expected"), [(2.0, OCCUPIED), (1.0, FREE)])
def test_overhang_counts_below_max_obstacle_height(max_height, expected):
    bed, ceiling = make_block(6, 0, (2, 4, 0.3), 1.1), make_block(0, 0, (40, 40, 0.2), 2.5)
    scan, solid_indices = simulate([bed, ceiling, make_floor()], POSE)
    terrain = pt3.TerrainAnalyzer.load(max_obstacle_height=max_height)(scan)
    assert get_area(terrain, POSE, (4.9, 5.2)).max() == expected
    assert terrain.overhangs[solid_indices == 1].all()
    assert terrain.obstacles[solid_indices < 2].all()
    assert OCCUPIED not in get_area(terrain, POSE, (-19, -2))


def test_stairs_and_the_space_behind_them_are_not_free():
    terrain = analyze(simulate(yard.make_stairs(5, 10, 2), POSE)[0])
    assert OCCUPIED in get_area(terrain, POSE, (4.9, 5.5))
    assert FREE not in get_area(terrain, POSE, (5.5, 15))


def test_labels_add_obstacles_but_cannot_block_open_ground():
    scan, solid_indices = simulate([make_block(5, 0, (1, 1, 1)), make_floor()], POSE)
    leveled, expected = normalize_scan(scan), analyze(scan)
    trusting, doubting = (
        analyze.analyze(leveled, ground_probabilities=np.full(len(scan), probability, "f4"))
        for probability in (1, 0)
    )
    np.testing.assert_array_equal(trusting.ids, expected.ids)
    assert doubting.obstacles[solid_indices == 0].all()
    assert doubting.ground[solid_indices == 1].mean() > 0.995
    np.testing.assert_array_equal(doubting.grid.values, expected.grid.values)


def test_tf_that_contradicts_the_scan_is_named():
    scan, _ = simulate([make_floor(), *yard.make_room(20, 16, 5)], POSE)
    assert not analyze(scan, make_context(1)).problems
    corrected = analyze(scan, pt3.Context(base=make_pose(pitch_degrees=20), height=1))
    assert "TF" in corrected.problems[0]
    assert corrected.ground.sum() == pytest.approx(analyze(scan).ground.sum(), rel=0.01)
    for pitch_degrees in (45, -60):
        with pytest.raises(pt3.InputError, match="TF"):
            analyze(scan, pt3.Context(base=make_pose(pitch_degrees=pitch_degrees), height=1))


def test_unknown_boxes_are_free_standing_obstacles():
    forklift = make_block(7, 3, (2.4, 1.2, 1.5))._replace(yaw=-0.5)
    others = [make_block(-4, 0, (1.2, 0.8, 0.3)), make_block(0, 6, (0.3, 0.3, 6))]
    scan, _ = simulate(
        [forklift, *others, *yard.make_room(30, 24, 7), make_floor()], POSE, "OS0-64"
    )
    leveled = normalize_scan(scan)
    boxes = find_unknown_boxes(leveled, analyze.analyze(leveled))
    boxes = boxes[np.abs(boxes.center[:, :2]).max(axis=1) < 11]
    pallet, actual = boxes.values[np.argsort(boxes.center[:, 0])]
    np.testing.assert_allclose(actual, (7, 3, -0.25, 2.4, 1.2, 1.5, -0.5), atol=0.25)
    np.testing.assert_allclose(pallet[[0, 1, 5]], (-4, 0, 0.3), atol=0.25)
    assert boxes.names == ["unknown"] * 2


def test_simulated_yard_has_a_dock_and_a_dirty_sensor():
    sensor = Sensor(beams=32, columns=900, lowest=-30, highest=10, height=1, dirt=60)
    frame = next(simulate_drive(1, sensor=sensor, place="yard"))
    terrain = analyze(frame.scan)
    assert np.median(terrain.drop_edges[:, 1]) == pytest.approx(-3.7, abs=0.5)
    np.testing.assert_allclose(np.degrees(terrain.blocked_sectors[0][1:]), (-30, 30), atol=6)


@pytest.mark.parametrize("seed", range(12))
def test_random_clouds_are_partitioned(seed):
    rng = np.random.default_rng(seed)
    xyz = rng.normal(0, rng.uniform(1, 80), (4000, 3)) * (1, 1, rng.uniform(0, 0.3)) - (0, 0, 1)
    xyz[rng.random(len(xyz)) < 0.1] = rng.choice([np.nan, np.inf, 0])
    xyz[:3] = (0, 0, -1), (9000, 0, 0), (-5, 0, -1)
    settings = {"grid_range": rng.uniform(2, 30), "grid_resolution": rng.uniform(0.08, 0.5)}
    analyzer, scan = pt3.TerrainAnalyzer.load(sensor_height=1, **settings), pt3.Scan(xyz)
    leveled = normalize_scan(scan, pt3.TerrainAnalyzer.load(normalize=False).settings)
    for pose in (POSE, make_pose(x=rng.uniform(-3, 3), yaw=rng.uniform(-3, 3))):
        terrain = analyzer.update(leveled, pt3.Context(), pose)
    np.testing.assert_array_equal(terrain.ground ^ terrain.obstacles, scan.valid)
    np.testing.assert_array_equal(np.isfinite(terrain.height), scan.valid)
    assert set(np.unique(terrain.grid.values)) <= {FREE, OCCUPIED, UNKNOWN}


def test_polar_sectors_match_arctan2():
    xy = np.random.default_rng(0).normal(0, 20, (2000, 2))
    expected = (np.arctan2(xy[:, 1], xy[:, 0]) + np.pi) / polar_grid.SECTOR_ANGLE
    np.testing.assert_allclose(polar_grid.compute_polar_coordinates(xy)[1], expected, atol=0.03)
