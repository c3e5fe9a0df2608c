"""The map store: other stacks' layouts, outliers, checksums and georeferences."""

from pathlib import Path

import numpy as np
import pytest
from pypcd4 import Encoding, PointCloud
from scipy.spatial import KDTree

from pt3_perception.core.errors import InputError
from pt3_perception.core.poses import make_yaw_transform, transform_points
from pt3_perception.localization.maps import map_files, online_map, tile_spill
from pt3_perception.localization.maps.array_cache import ArrayCache
from pt3_perception.localization.maps.autoware import read_projector
from pt3_perception.localization.maps.georeference import Georeference, Projection
from pt3_perception.localization.maps.map_format import (
    MapMetadata,
    read_metadata,
    write_map,
    write_points,
)
from pt3_perception.localization.maps.tiled_map import Submap, TiledMap

FORMATS_DIRECTORY = Path(__file__).parents[1] / "formats"
POINTS = np.mgrid[-60:60:3, -60:60:3, 0:9:3].reshape(3, -1).T + 0.375
"""One point in each of their voxels, so that the store must return exactly these."""
STRAY_POINTS = POINTS[:200] + 1


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(directory := tmp_path_factory.mktemp("cache")))
    return directory


def save_cloud(path, xyz, fields=(), encoding=Encoding.BINARY):
    """Write a PCD as another tool would, with `fields` around x, y and z."""
    path.parent.mkdir(parents=True, exist_ok=True)
    names = (*fields[:1], *"xyz", *fields[1:])
    columns = [xyz[:, "xyz".index(n)] if n in ("x", "y", "z") else np.ones(len(xyz)) for n in names]
    cloud = PointCloud.from_points(np.column_stack(columns), names, [np.float32] * len(names))
    cloud.save(path, encoding)


def assert_same_points(actual, expected):
    assert len(actual) == len(expected)
    assert KDTree(actual).query(expected)[0].max() < 0.005


def load_points(path):
    tiled_map = TiledMap.from_files(path)
    return transform_points(tiled_map.origin, tiled_map.get_points_within(np.zeros(3), 1e6))


def write_autoware_map(root, tile_directory_name):
    directory = root / tile_directory_name
    with_nans = np.vstack([POINTS[:1000], np.full((5, 3), np.nan), [[np.inf, 0, 0]]])
    save_cloud(directory / "0_0.pcd", with_nans, ("intensity", "t", "rgb"))
    save_cloud(directory / "0_20.pcd", POINTS[1000:2000], encoding=Encoding.BINARY_COMPRESSED)
    save_cloud(directory / "20_0.pcd", POINTS[2000:], encoding=Encoding.ASCII)
    save_cloud(directory / "20_20.pcd", np.full((3, 3), np.nan))
    (directory / "40_0.pcd").write_text(
        "FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nWIDTH 0\nHEIGHT 1\nPOINTS 0\nDATA binary\n"
    )
    (directory / "40_20.pcd").touch()
    lines = [f"{path.name}: [0, 0]\n" for path in directory.iterdir()]
    (root / "pointcloud_map_metadata.yaml").write_text("x_resolution: 20.0\n" + "".join(lines))
    (root / "map_projector_info.yaml").write_text("projector_type: MGRS\nmgrs_grid: 54SUE\n")
    (root / "lanelet2_map.osm").write_text("<osm/>")
    save_cloud(directory / "unlisted.pcd", STRAY_POINTS)
    return directory


@pytest.mark.parametrize("name", ["pointcloud_map.pcd", "pointcloud_map", "tiles", "."])
def test_autoware_map_is_the_tiles_that_its_metadata_lists(tmp_path, name):
    directory = write_autoware_map(tmp_path, name)
    for path in (tmp_path, directory, tmp_path / "pointcloud_map_metadata.yaml"):
        assert_same_points(load_points(path), POINTS)
        assert TiledMap.from_files(path).georeference.projection.longitude == 141
    (directory / "0_20.pcd").unlink()
    with pytest.raises(InputError, match=r"lacks 1 of the 6 tiles.*0_20\.pcd"):
        load_points(tmp_path)


@pytest.mark.parametrize(
    ("map_names", "other_names"),
    [
        (["GlobalMap.pcd"], ["SurfMap.pcd", "trajectory.pcd", "7.pcd", "Scans/0.pcd"]),
        (["cornerMap.pcd", "surfaceMap.pcd"], ["trajectory.pcd", "key_poses.pcd", "._a.pcd"]),
        (["PCD/scans_1.pcd", "PCD/scans_2.pcd"], ["Log/pos.txt", "index.bin", "poses.csv"]),
        (["pointcloud_map/a.pcd", "pointcloud_map/b.PCD"], ["overview.pcd", "backup/a.pcd"]),
    ],
)
def test_files_beside_a_map_are_not_part_of_it(tmp_path, map_names, other_names):
    for name, points in zip(map_names, np.array_split(POINTS, len(map_names)), strict=True):
        save_cloud(tmp_path / name, points)
    for name in other_names:
        save_cloud(tmp_path / name, STRAY_POINTS)
    save_cloud(
        (tmp_path / map_names[0]).with_name("6d.pcd"), STRAY_POINTS, ("roll", "pitch", "yaw")
    )
    assert_same_points(load_points(tmp_path), POINTS)


def test_ambiguous_directory_and_truncated_tile_are_rejected(tmp_path):
    for name in ("monday/a.pcd", "tuesday/a.pcd", "tuesday/b.pcd"):
        save_cloud(tmp_path / name, POINTS)
    with pytest.raises(InputError, match="monday and tuesday"):
        load_points(tmp_path)
    (tmp_path / "tuesday/b.pcd").write_bytes((tmp_path / "tuesday/a.pcd").read_bytes()[:-20])
    with pytest.raises(InputError, match=r"b\.pcd"):
        load_points(tmp_path / "tuesday")


@pytest.mark.parametrize("outlier", [(1e5, 0, 0), (0, 0, 1), (0, -3e38, 3e38), (4e5, 5e6, 1e7)])
def test_outlier_does_not_make_a_map_too_large(tmp_path, outlier):
    expected = np.add(POINTS, (456_000, 5_430_000, 115))
    write_points(tmp_path / "a.pcd", np.array([outlier], float))
    write_points(tmp_path / "b.pcd", np.vstack([outlier, expected]))
    assert_same_points(load_points(tmp_path), expected)


def test_map_in_two_frames_is_rejected(tmp_path):
    write_points(tmp_path / "map.pcd", np.vstack([POINTS, POINTS[:500] + 1e6]))
    with pytest.raises(InputError, match=r"500 of the map's 5,300 points are over 50 km"):
        load_points(tmp_path)


def test_queries_match_brute_force_in_three_dimensions(monkeypatch):
    monkeypatch.setattr(tile_spill, "_BATCH_SIZE", 10)
    rng = np.random.default_rng(0)
    tiled_map = TiledMap.from_points(np.unique(rng.integers(-90, 90, (9000, 3)), axis=0) + 0.1)
    points = tiled_map.get_points_within(np.zeros(3), 1e3)
    assert len(points) > 8900
    for center in rng.choice(points, 10) + rng.random((10, 3)):
        for axis_count in (2, 3):
            distances = np.linalg.norm((points - center)[:, :axis_count], axis=1)
            actual = tiled_map.get_points_within(center[:axis_count], 40)
            assert_same_points(actual, points[distances < 40])
    submap = Submap(tiled_map, 0.5)
    for z in (-70, 70):
        surfel_points = submap.move_to(make_yaw_transform(0, (0, 0, z))).points
        required_points = points[np.linalg.norm(points - (0, 0, z), axis=1) < 60]
        assert KDTree(surfel_points).query(required_points)[0].max() < 0.01


def test_online_map_keeps_every_floor_and_drops_the_farthest_points(monkeypatch):
    monkeypatch.setattr(online_map, "_MAX_POINT_COUNT", 4 * len(POINTS))
    monkeypatch.setattr(online_map, "_MAX_UNMERGED_POINT_COUNT", 0)
    building = online_map.OnlineMap()
    for z in range(0, 2000, 200):
        pose = make_yaw_transform(0, (0, 0, z))
        assert building.is_keyframe(pose)
        building.add_keyframe(POINTS, pose)
        assert not building.is_keyframe(make_yaw_transform(0.01, (0.3, 0, z)))
    expected = np.concatenate([np.add(POINTS, (0, 0, z)) for z in range(1200, 2000, 200)])
    assert_same_points(building.merge_points(), expected)


def test_no_corrupt_byte_in_the_cache_changes_the_map(tmp_path, cache_directory):
    write_points(path := tmp_path / "map.pcd", POINTS[::12])
    load_points(path)
    (cache_path,) = cache_directory.rglob("*.npz")
    content = np.fromfile(cache_path, np.uint8)
    for offset in range(0, len(content), 131):
        corrupt = content.copy()
        corrupt[offset] ^= 1
        cache_path.write_bytes(corrupt.tobytes())
        assert_same_points(load_points(path), POINTS[::12])
    tiled_map = TiledMap.from_files(path)
    with cache_path.open("r+b") as file:
        file.write(bytes(len(content) // 2))
    assert len(tiled_map.get_points_within(np.zeros(3), 1e3)) == len(POINTS[::12])


def test_format_1_cache_and_map_open():
    path = FORMATS_DIRECTORY / "cache-1.npz"
    with np.load(path) as archive:
        cache, expected = ArrayCache(path, str(archive["key"]), pytest.fail), archive["shown"]
    assert_same_points(TiledMap(cache).get_points_within(np.zeros(3), 1e3), expected)
    (chunk,) = map_files.read_map_chunks([FORMATS_DIRECTORY / "map-1.pcd"], ("road",))
    assert chunk.shape == (7595, 4) and (chunk[:, 3] == 255).all()


def test_format_2_map_opens():
    path = FORMATS_DIRECTORY / "map-2.pcd"
    (chunk,) = map_files.read_map_chunks([path], ("building", "road"))
    assert len(chunk) == 200 and (chunk[:, 3] == (chunk[:, 2] < 1)).all()
    position = TiledMap.from_files(path).georeference.to_map(49.001, 8.4, 115)  # 111.2 m north
    np.testing.assert_allclose(position, (3 - 111.2, 4, 5), atol=0.02)


def test_map_file_keeps_labels_and_georeference_and_detects_damage(tmp_path):
    georeference = Georeference(
        Projection(49.0, 8.4), make_yaw_transform(1, (3, 4, -110)), np.ones(3), 2.0, 0.01
    )
    rows = np.column_stack([POINTS, np.resize([0, 1, 255], len(POINTS))])
    metadata, path = MapMetadata(("road", "pôle\n"), georeference), tmp_path / "map.pcd"
    assert write_map(path, np.array_split(rows, 3), metadata, 100) == len(rows)
    np.testing.assert_array_equal(PointCloud.from_path(path).numpy(), rows)
    assert read_metadata(path).georeference.to_json() == georeference.to_json()
    (chunk,) = map_files.read_map_chunks([path], ("wall", "other", "road"))
    assert chunk[:3, 3].tolist() == [2, 255, 255]
    content = path.read_bytes()
    for damaged in (content[:-99] + bytes(99), content.replace(b"49.0", b"48.0", 1)):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="checksum"):
            load_points(path)
    path.write_bytes(content.replace(b"format 2", b"format 3", 1))
    with pytest.raises(InputError, match="upgrade pt3"):
        load_points(path)


ORIGIN = "map_origin: {latitude: 35.6762, longitude: 139.6503, altitude: 30}"


@pytest.mark.parametrize(
    ("projector", "fix", "expected"),
    [  # the expected values are from the packages mgrs, utm and geographiclib
        ("MGRS\nmgrs_grid: 54SUE", (35.6762, 139.6503), (77855.776, 48874.392)),
        ("MGRS\nmgrs_grid: 56HLH", (-33.8568, 151.2153), (34900.570, 52288.753)),
        ("MGRS\nmgrs_grid: 32UMV", (49.0112, 8.4229), (57799.013, 28861.262)),
        (f"LocalCartesianUTM\n{ORIGIN}", (35.68, 139.66), (883.626, 409.471)),
        (f"LocalCartesian\n{ORIGIN}", (35.68, 139.66), (878.107, 421.665)),
        (f"TransverseMercator\n{ORIGIN}", (35.68, 139.66), (877.756, 421.496)),
    ],
)
def test_autoware_projectors(tmp_path, projector, fix, expected):
    (path := tmp_path / "projector.yaml").write_text(f"projector_type: {projector}")
    np.testing.assert_allclose(read_projector(path).to_map(*fix, 40), (*expected, 40), atol=0.02)


@pytest.mark.parametrize("projector", ["Local", "MGRS", "MGRS\nmgrs_grid: 99", "Polar", "[", ""])
def test_unusable_projector_leaves_the_map_usable(tmp_path, projector, caplog):
    save_cloud(tmp_path / "pointcloud_map.pcd", POINTS)
    (tmp_path / "map_projector_info.yaml").write_text(f"projector_type: {projector}")
    assert TiledMap.from_files(tmp_path).georeference is None
    assert ("map_projector_info.yaml" in caplog.text) == (projector != "Local")
