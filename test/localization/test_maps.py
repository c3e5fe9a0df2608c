"""Mapping, loading of third-party map formats, and the map cache."""

import os
import sys
from pathlib import Path

import laspy
import numpy as np
import pytest
from pypcd4 import PointCloud
from scipy.spatial import KDTree
from support import read_map, write_bag

import pt3_perception as pt3
from pt3_perception.core.boxes import is_inside_box
from pt3_perception.core.classes import POINT_CLASSES
from pt3_perception.core.poses import (
    compute_pose_distance,
    make_yaw_transform,
    transform_points,
)
from pt3_perception.evaluation.metrics.poses import compute_drift
from pt3_perception.io.clouds import ply
from pt3_perception.io.clouds.files import write_pcd
from pt3_perception.io.trajectories import read_tum
from pt3_perception.localization.maps import map_files, tiles
from pt3_perception.localization.maps.map_format import read_metadata, write_points
from pt3_perception.simulation.drive import simulate_scans
from pt3_perception.simulation.sensor import Sensor
from pt3_perception.simulation.street import Street

UTM = make_yaw_transform(0, (456_000, 5_430_000, 115))


@pytest.fixture(scope="module")
def points(frames):
    xyz = np.concatenate([transform_points(frame.pose, frame.scan.xyz) for frame in frames[::6]])
    return xyz[np.linalg.norm(xyz - frames[0].pose[:3, 3], axis=1) < 45]


def compute_position_error(path, frame, map_from_world=UTM):
    fix = pt3.Localizer.load(path)(frame.scan)
    return compute_pose_distance(fix.transform, map_from_world @ frame.pose)[0]


def test_third_party_formats_keep_precision_at_utm_coordinates(
    points, frames, tmp_path, monkeypatch
):
    monkeypatch.setattr(map_files, "_CHUNK_SIZE", 30_000)
    utm_points = transform_points(UTM, points)
    las = laspy.create(point_format=6)
    las.header.offsets, las.header.scales = UTM[:3, 3], [0.001] * 3
    las.x, las.y, las.z = utm_points.T
    las_name = "map.laz" if sys.version_info < (3, 15) else "map.las"  # as setup.py installs lazrs
    las.write(tmp_path / las_name)
    with (tmp_path / "map.ply").open("wb") as file:
        ply.write_points(file, utm_points, "UTM")
    (tmp_path / "tiles").mkdir()
    (tmp_path / "tiles/notes.txt").write_text("not a cloud file")
    for index, chunk in enumerate(np.array_split(utm_points[utm_points[:, 0].argsort()], 3)):
        write_pcd(tmp_path / f"tiles/{index}.pcd", chunk)
    write_pcd(tmp_path / "local.pcd", points)
    assert compute_position_error(tmp_path / "local.pcd", frames[3], np.eye(4)) < 0.03
    for name in (las_name, "map.ply", "tiles"):
        assert compute_position_error(tmp_path / name, frames[3]) < 0.03


def test_cache_is_reused_and_rebuilt_if_corrupt_stale_or_unwritable(
    points, frames, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    builds, cut_tiles, path = [], tiles.cut_tiles, tmp_path / "map.pcd"
    monkeypatch.setattr(tiles, "cut_tiles", lambda *args: builds.append(1) or cut_tiles(*args))

    def assert_localizes(build_count, map_from_world=UTM):
        assert compute_position_error(path, frames[3], map_from_world) < 0.03
        assert len(builds) == build_count

    write_pcd(path, transform_points(UTM, points))
    assert_localizes(1)
    assert_localizes(1)
    (cache,) = (tmp_path / "cache").rglob("*.npz")
    content = cache.read_bytes()
    cache.write_bytes(content[: len(content) // 2])
    assert_localizes(2)
    cache.write_bytes(
        content[:5000] + bytes(len(content) // 2) + content[5000 + len(content) // 2 :]
    )
    assert_localizes(3)
    old_stat, new_origin = path.stat(), make_yaw_transform(0, (456_010, 5_430_000, 115))
    path.unlink()
    write_pcd(path, transform_points(new_origin, points))
    os.utime(path, ns=(old_stat.st_atime_ns, old_stat.st_mtime_ns))
    assert_localizes(4, new_origin)
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))  # a file, so that the cache is unwritable
    assert_localizes(5, new_origin)


def test_failed_map_write_leaves_no_file(points, tmp_path, monkeypatch):
    def fail_fsync(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fail_fsync)
    with pytest.raises(OSError, match="No space"):
        write_points(tmp_path / "map.pcd", points)
    assert not list(Path(tmp_path).iterdir())


def test_mapper_closes_loop_and_removes_dynamic_objects(run_pt3, tmp_path):
    sensor = Sensor(beams=32, columns=700, lowest=-20, highest=8, max_range=50, rate=5)
    street = Street(2, 400, 16, loop=True)
    frames = list(simulate_scans(street, sensor, 16, range(132)))
    bag, path = write_bag(tmp_path / "bag", [frame.scan for frame in frames]), tmp_path / "map.pcd"
    (config := tmp_path / "config.yaml").write_text("detector: false\n")
    status, printed = run_pt3(
        "map", bag, "--out", path, "--poses", tmp_path / "map.tum", "--config", config
    )
    assert status == 0
    assert " 0 loop closures" not in printed
    poses = read_tum(tmp_path / "map.tum")[1]
    errors = compute_drift(poses, np.array([frame.pose for frame in frames]))
    assert errors[-1] < 0.1
    assert errors.max() < 0.5

    tree, moving_in_map, static_in_map = KDTree(read_map(path)), [], []
    for frame, pose in zip(frames[10:120:5], poses[10:120:5], strict=True):
        xyz, moving = frame.scan.xyz, frame.boxes[np.linalg.norm(frame.boxes.velocity, axis=1) > 2]
        is_moving = np.zeros(len(xyz), bool)
        for center, size, rotation in zip(moving.center, moving.size, moving.rotation, strict=True):
            is_moving |= is_inside_box(xyz, center, rotation, size / 2 + 0.1)
        is_in_map = tree.query(transform_points(pose, xyz))[0] < 0.3
        moving_in_map.append(is_in_map[is_moving & (xyz[:, 2] > -1.2)])
        static_in_map.append(is_in_map[frame.labels == 4])
    assert np.concatenate(moving_in_map).mean() < 0.15
    assert np.concatenate(static_in_map).mean() > 0.95

    assert read_metadata(path).class_names == POINT_CLASSES
    map_labels, frame = PointCloud.from_path(path).pc_data["label"], frames[60]
    actual = map_labels[tree.query(transform_points(poses[60], frame.scan.xyz))[1]]
    for class_id in map(POINT_CLASSES.index, ("road", "building")):
        assert (actual[frame.labels == class_id] == class_id).mean() > 0.8
