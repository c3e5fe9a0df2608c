"""`pt3 map` in worlds of boxes: loops, floors, resets, `--extend` and `--occupancy-grid`."""

import tempfile
from collections import deque
from io import BytesIO

import numpy as np
import pytest
from PIL import Image
from pypcd4 import PointCloud
from ruamel.yaml import YAML
from scipy.spatial import KDTree
from support import write_bag

import pt3_perception as pt3
from pt3_perception.core.poses import invert_transform, make_yaw_transform, transform_points
from pt3_perception.io.trajectories import read_tum
from pt3_perception.localization.mapping.fusion import fuse_points
from pt3_perception.localization.mapping.keyframe_collector import KeyframeCollector
from pt3_perception.localization.mapping.keyframe_store import Keyframe
from pt3_perception.localization.mapping.loop_closure import LoopCloser
from pt3_perception.localization.mapping.mapper import Mapper
from pt3_perception.localization.mapping.occupancy_grid import select_first_floor
from pt3_perception.localization.mapping.pose_graph import make_covariance
from pt3_perception.localization.maps.map_format import write_points
from pt3_perception.ops.downsampling import voxel_downsample

SENSOR_HEIGHT, MAX_RANGE = 1.0, 25.0
GROUND = [(-200, -200, -1), (200, 200, 0)]


def make_clutter(seed, minimum, maximum, count, z=0.0):
    """`count` boxes, each as its two corners, on the floor at `z` within a rectangle."""
    rng = np.random.default_rng(seed)
    corners = np.column_stack([rng.uniform(minimum, maximum, (count, 2)), np.full(count, z)])
    return list(np.stack([corners, corners + rng.uniform(0.6, 2.4, (count, 3))], axis=1))


def cast_scan(boxes, pose, seed):
    """(N, 3) returns of a sensor with random rays, in the frame of `pose`."""
    rng = np.random.default_rng(seed)
    azimuths, elevations = rng.uniform((0, -0.5), (2 * np.pi, 0.2), (7000, 2)).T
    rays = np.column_stack([np.cos(azimuths), np.sin(azimuths), np.tan(elevations)]).astype("f4")
    corners = (np.array(boxes) - pose[:3, 3]).astype("f4")
    corners = corners[np.linalg.norm(np.clip(0, corners[:, 0], corners[:, 1]), axis=1) < MAX_RANGE]
    slabs = corners.transpose(1, 2, 0)[..., None] / (pose[:3, :3].astype("f4") @ rays.T)[:, None]
    entries, exits = np.minimum(*slabs).max(axis=0), np.maximum(*slabs).min(axis=0)
    ranges = np.where((entries > 0) & (entries < exits), entries, np.inf).min(axis=0)
    return (rays * (ranges + rng.normal(0, 0.01, len(rays)))[:, None])[ranges < MAX_RANGE]


def make_path(waypoints, step):
    """Sensor poses, all with one heading, along the polyline of the ground points `waypoints`."""
    waypoints = np.add(waypoints, (0, 0, SENSOR_HEIGHT))
    lengths = np.r_[0, np.linalg.norm(np.diff(waypoints, axis=0), axis=1).cumsum()]
    positions = [np.interp(np.arange(0, lengths[-1], step), lengths, v) for v in waypoints.T]
    return np.array([make_yaw_transform(0, position) for position in np.transpose(positions)])


def map_with_drift(boxes, truth, drift, step_stds=(0, 0)):
    """The mapper and its position errors. `drift` is the odometry's 4x4 error, or each step's."""
    collector, pose = KeyframeCollector(BytesIO(), MAX_RANGE, None), truth[0]
    file, path_length = collector.keyframes.file, 0
    drifts = np.broadcast_to(drift, truth.shape)
    for index, true_pose in enumerate(truth):
        if index:
            step = invert_transform(truth[index - 1]) @ true_pose
            pose, path_length = (
                pose @ step @ drifts[index],
                path_length + np.linalg.norm(step[:3, 3]),
            )
        offset = file.append(voxel_downsample(cast_scan(boxes, true_pose, index), 0.25))
        arguments = (
            make_covariance(*step_stds),
            0.0,
            np.array([0, 0, 1.0]),
            offset,
            offset,
            None,
        )
        collector.keyframes.append(Keyframe(pose, 0, path_length, *arguments))
    mapper = Mapper(collector, pt3.Registrar.load(), extends_map=False)
    deque(mapper.loop_closer.close_loops(), 0)
    mapper.finish_poses(use_gnss=False)
    return mapper, np.linalg.norm((list(mapper.poses.values()) - truth)[:, :3, 3], axis=1)


def make_ring(seed, z=0.0):
    """A block of 40 m by 40 m, with a clear lane around it between random objects."""
    clutter = np.array(make_clutter(seed, (-36, -36), (34, 34), 260, z))
    distances = np.abs(clutter.mean(axis=1)[:, :2]).max(axis=1)
    is_beside_lane = (distances > 19) & (np.abs(distances - 24) > 3)
    return [[(-20, -20, z), (20, 20, z + 2.9)], *clutter[is_beside_lane]]


LAP = [(-24, -24), (24, -24), (24, 24), (-24, 24), (-24, -24)]


def test_loop_closure_corrects_drift_of_over_a_meter():
    truth = make_path([(x, y, 0) for x, y in [*LAP, (0, -24)]], 3)
    drift = make_yaw_transform(2e-4, (0.005, 0.012, 0.006))
    mapper, errors = map_with_drift([GROUND, *make_ring(1)], truth, drift)
    assert np.linalg.norm((mapper.keyframes[-1].odom_pose - truth[-1])[:3, 3]) > 1
    assert errors[-1] < 0.15 and errors.max() < 0.5


@pytest.mark.parametrize("step_std", [0, 0.2])
def test_identical_floors_are_not_a_loop(step_std):
    slabs = [[(-40, -40, z - 0.3), (40, 40, z)] for z in (0, 3.2, 6.4)]
    waypoints = [*((x, y, 0) for x, y in LAP), (-24, -24, 3.2), (-8, -24, 3.2)]
    truth = make_path(waypoints, 3.2)
    boxes = [*slabs, *make_ring(1), *make_ring(1, 3.2)]
    mapper, errors = map_with_drift(boxes, truth, np.eye(4), (step_std, 0))
    assert errors.max() < 0.1
    for loop in mapper.loop_closer.loops:
        expected = invert_transform(truth[loop.first_index]) @ truth[loop.second_index]
        np.testing.assert_allclose(loop.first_from_second, expected, atol=0.1)


def test_slip_of_a_weak_step_is_corrected_without_a_loop():
    truth = make_path([(-24, -24, 0), (0, -24, 0)], 2)
    drifts = np.array([make_yaw_transform(0.02 * (index == 3)) for index in range(len(truth))])
    mapper, errors = map_with_drift([GROUND, *make_ring(1)], truth, drifts, (0.01, 0.01))
    assert np.linalg.norm((mapper.keyframes[-1].odom_pose - truth[-1])[:3, 3]) > 0.3
    assert errors.max() < 0.08 and not mapper.loop_closer.loops


def test_fused_label_is_that_with_most_confidence():
    rows = np.array(
        [(0.1, 0, 0, 1, 0.4), (0.2, 0, 0, 1, 0.4), (0.15, 0, 0, 0, 0.7), (9, 0, 0, 255, 0)]
    )
    rows[:, 1] = 5_430_000.001
    (actual,) = fuse_points([rows[:1], rows[1:]], class_count=2)
    expected = [(0.15, 5_430_000.001, 0, 1), (9, 5_430_000.001, 0, 255)]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


def test_grid_has_one_floor_of_a_garage_and_all_of_a_hill():
    lap = [(0, 0), (60, 0), (60, 20), (0, 20), (0, 0)]
    waypoints = [*((x, y, 0) for x, y in lap), (-30, 0, 3), (0, 10, 3), (60, 10, 3), (60, 20, 3)]
    positions = make_path(waypoints, 2)[:, :3, 3]
    is_used = select_first_floor(positions)
    assert is_used[:80].all() and not is_used[(positions[:, 2] > 3.5) & (positions[:, 0] > 0)].any()
    hill = make_path([(0, 0, 0), (90, 0, 9), (90, 12, 10), (0, 12, 19)], 2)[:, :3, 3]
    assert select_first_floor(hill).all()


HALL = [
    GROUND,
    *([(-8, y, 0), (48, y + 0.3, 3)] for y in (-6.3, 6)),
    *([(x, -6, 0), (x + 0.3, 6, 3)] for x in (-8.3, 48)),
    *make_clutter(3, (-8, 2), (46, 4), 14),
    *make_clutter(4, (-8, -6), (46, -4), 14),
    [(5, -1.5, 2.6), (6, 1.5, 2.9)],  # a beam, which the robot passes under
]


def write_hall_bag(path, poses, restart_index=np.inf):
    """A walker crosses at x = 3 m in the first 8 scans. A new frame resets the odometry."""
    stamps = 10**18 + np.arange(len(poses)) * 2 * 10**8
    walkers = [[(3, y, 0), (3.4, y + 0.4, 1.7)] for y in np.arange(len(poses)) * 0.25 - 1.5]
    scans = [
        pt3.Scan(
            cast_scan(HALL + walkers[i : i + (i < 8)], pose, i),
            None,
            stamp_ns,
            "ab"[i >= restart_index],
        )
        for i, (pose, stamp_ns) in enumerate(zip(poses, stamps, strict=True))
    ]
    return write_bag(path, scans)


@pytest.fixture
def run_map(run_pt3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.yaml").write_text("segmenter: false\ndetector: false\n")
    outputs = "--out", "map.pcd", "--poses", "map.tum", "--config", "config.yaml"
    return lambda *arguments: run_pt3("map", *arguments, *outputs)


def read_grid(yaml_path):
    """A function from (N, 2) positions to 0, 100 or -1, by the rule of Nav2's map_server."""
    metadata = YAML(typ="safe").load(yaml_path)
    assert (metadata["mode"], metadata["negate"], metadata["origin"][2]) == ("trinary", 0, 0)
    occupancy = 1 - np.array(Image.open(yaml_path.parent / metadata["image"]))[::-1] / 255
    conditions = occupancy > metadata["occupied_thresh"], occupancy < metadata["free_thresh"]
    values = np.select(conditions, (100, 0), -1)

    def look_up(positions):
        x, y = ((positions - metadata["origin"][:2]) // metadata["resolution"]).astype(int).T
        return values[y, x]

    return look_up


def sample_rectangle(minimum, maximum, map_from_world):
    xy = np.mgrid[minimum[0] : maximum[0] : 0.1, minimum[1] : maximum[1] : 0.1].reshape(2, -1).T
    return transform_points(map_from_world, np.pad(xy, ((0, 0), (0, 1))))[:, :2]


def assert_grid_matches_hall(yaml_path, map_from_world, min_x, max_x):
    look_up = read_grid(yaml_path)
    aisle = look_up(sample_rectangle((min_x, -1.3), (max_x, 1.7), map_from_world))
    assert (aisle == 0).mean() > 0.95 and not (aisle == 100).any()
    assert (look_up(sample_rectangle((min_x, 6.5), (max_x, 9), map_from_world)) == -1).all()
    for (x0, y0, _), (x1, y1, _) in HALL[5:-1]:
        if min_x < x0 < max_x - 2 and min(abs(y0), abs(y1)) < 2.6:  # it faces the aisle
            outline = sample_rectangle((x0 - 0.1, y0 - 0.1), (x1 + 0.1, y1 + 0.1), map_from_world)
            interior = sample_rectangle((x0 + 0.3, y0 + 0.3), (x1 - 0.2, y1 - 0.2), map_from_world)
            assert (look_up(outline) == 100).sum() > 5 and not (look_up(interior) == 0).any()


def test_occupancy_grid_is_free_occupied_and_unknown(run_map, tmp_path, monkeypatch):
    (scratch_directory := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch_directory))
    finish_poses, leftovers = Mapper.finish_poses, []

    def list_leftovers(*args, **kwargs):  # what would remain if the process were killed now
        leftovers.append(list(scratch_directory.iterdir()))
        finish_poses(*args, **kwargs)

    monkeypatch.setattr(Mapper, "finish_poses", list_leftovers)
    truth = make_path([(-4, 0, 0), (14, 0, 0)], 0.6)
    status, printed = run_map(
        write_hall_bag(tmp_path / "bag", truth), "--occupancy-grid", "a/b.yaml"
    )
    assert (status, leftovers) == (0, [[]]), printed
    map_from_world = read_tum(tmp_path / "map.tum")[1][0] @ invert_transform(truth[0])
    assert_grid_matches_hall(tmp_path / "a/b.yaml", map_from_world, -3, 13)


def test_extended_map_holds_the_old_one_in_its_frame(run_map, tmp_path):
    map_from_world = make_yaw_transform(2, (456_000, 5_430_000, 115))
    old_poses = make_path([(-6, 0, 0), (12, 0, 0)], 0.5)
    old = [
        transform_points(pose, cast_scan(HALL, pose, 99 + i)) for i, pose in enumerate(old_poses)
    ]
    old = transform_points(map_from_world, voxel_downsample(np.concatenate(old), 0.2).astype(float))
    write_points(tmp_path / "old.pcd", old)
    truth = make_path([(42, 0, 0), (15, 0, 0)], 0.7)
    bag = write_hall_bag(tmp_path / "bag", truth)
    status, printed = run_map(bag, "--extend", "old.pcd", "--occupancy-grid", "map.yaml")
    assert status == 0, printed
    np.testing.assert_allclose(read_tum(tmp_path / "map.tum")[1], map_from_world @ truth, 0, 0.1)
    points = PointCloud.from_path(tmp_path / "map.pcd").numpy()
    np.testing.assert_array_equal(points[: len(old)], old)
    far_wall = transform_points(map_from_world, np.array([(48, y, 1) for y in (-1, 0, 1)]))
    assert KDTree(points).query(far_wall)[0].max() < 0.25 < KDTree(old).query(far_wall)[0].min()
    assert_grid_matches_hall(tmp_path / "map.yaml", map_from_world, -3, 42)


def test_extending_the_map_of_another_site_writes_nothing(run_map, tmp_path):
    poses = make_path([(-24, -24, 0), (-10, -24, 0)], 2)
    old = [transform_points(pose, cast_scan([GROUND, *make_ring(1)], pose, 0)) for pose in poses]
    write_points(tmp_path / "old.pcd", np.concatenate(old))
    bag = write_hall_bag(tmp_path / "bag", make_path([(0, 0, 0), (3, 0, 0)], 0.7))
    status, printed = run_map(bag, "--extend", "old.pcd")
    assert status == 2 and "no scan was localized" in printed
    assert not list(tmp_path.glob("map.*"))


@pytest.mark.parametrize("is_adjacent", [True, False])
def test_recording_is_joined_across_a_reset(run_map, tmp_path, monkeypatch, is_adjacent):
    if not is_adjacent:  # as if the previous segment had ended far away
        monkeypatch.setattr(LoopCloser, "join_segments", lambda _: None)
    starts = 8, 17 if is_adjacent else 9.3
    truth = np.concatenate([make_path([(x, 0, 0), (x + 9, 0, 0)], 0.75) for x in starts])
    status, printed = run_map(write_hall_bag(tmp_path / "bag", truth, restart_index=12))
    assert status == 0, printed
    poses = read_tum(tmp_path / "map.tum")[1]
    np.testing.assert_allclose(truth[0] @ invert_transform(poses[0]) @ poses, truth, atol=0.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--occupancy-grid", "map.pgm"), "must end in .yaml"),
        (("--occupancy-grid", "config.yaml"), "already holds config.yaml"),
        (("--occupancy-grid", "config.yaml/map.yaml"), "config.yaml"),
        (("--extend", "absent.pcd"), "absent.pcd does not exist"),
    ],
)
def test_invalid_options_are_rejected_before_the_work(run_map, tmp_path, arguments, message):
    np.zeros((1, 4), "f4").tofile(tmp_path / "scan.bin")  # which would be reported as invalid
    status, printed = run_map("scan.bin", *arguments)
    assert status == 2 and message in printed and "scan 0" not in printed
