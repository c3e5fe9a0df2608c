"""Cloud files as people save them: raw rows, arrays, tables, PLY headers and sensor poses."""

import tracemalloc

import numpy as np
import pytest
from numpy.lib.recfunctions import unstructured_to_structured
from scipy.spatial.transform import Rotation

import pt3_perception as pt3
from pt3_perception.core.poses import transform_points
from pt3_perception.io.clouds.cloud import Cloud
from pt3_perception.io.clouds.files import READERS, find_cloud_files, read_cloud

POINT_COUNT = 1680  # divisible by every width, so that the size decides nothing


@pytest.fixture(scope="module")
def points(frames):
    scan = frames[0].scan
    rows = np.c_[scan.xyz, scan.intensity][scan.valid]
    return rows[:: len(rows) // POINT_COUNT][:POINT_COUNT].astype("f4")


def read_rows(path):
    scan = read_cloud(path).scan
    return scan.xyz if scan.intensity is None else np.c_[scan.xyz, scan.intensity]


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_bin_width_and_type_are_detected(tmp_path, points, dtype, is_shuffled):
    rng = np.random.default_rng(0)
    points = rng.permutation(points) if is_shuffled else points
    xyz, ring = points[:, :3], np.arange(POINT_COUNT) % 32
    color, normals = rng.integers(0, 256, xyz.shape), xyz / np.linalg.norm(xyz, axis=1)[:, None]
    for expected, *extra_columns in [
        [xyz],
        [points],
        [points, ring],
        [points, ring, np.linspace(0, 0.1, POINT_COUNT)],
        [xyz, color],
        [xyz, normals],
        [points, color],
        [points, normals, ring],
    ]:
        np.column_stack([expected, *extra_columns]).astype(dtype).tofile(tmp_path / "scan.bin")
        np.testing.assert_array_equal(read_rows(tmp_path / "scan.bin"), expected)


@pytest.mark.parametrize("width", [3, 4])
def test_alternating_beams_do_not_double_the_width(tmp_path, width):
    azimuth = np.linspace(0, 6.28, POINT_COUNT)
    ranges, z = np.tile([[3, 40], [-1.7, 5]], POINT_COUNT // 2)
    rows = np.c_[ranges * np.cos(azimuth), ranges * np.sin(azimuth), z, ranges / 50].astype("f4")
    rows[:, :width].tofile(tmp_path / "scan.bin")
    np.testing.assert_array_equal(read_rows(tmp_path / "scan.bin"), rows[:, :width])


def test_unreadable_bin_error_gives_cause(tmp_path, points):
    rng = np.random.default_rng(0)
    for content, cause in [
        (points.tobytes()[:-4], "truncated"),
        (points[:, :3].tobytes()[:-16], "truncated"),
        (rng.normal(size=(POINT_COUNT, 3)).astype("f4").tobytes(), "how many floats"),
        (points.astype("f2").tobytes(), "not rows of float32"),
        ((points * 1000).astype("i4").tobytes(), "not rows of float32"),
        (rng.bytes(4800), "not rows of float32"),
    ]:
        (tmp_path / "scan.bin").write_bytes(content)
        with pytest.raises(pt3.InputError, match=f"{cause}.*columns.txt"):
            read_cloud(tmp_path / "scan.bin")


@pytest.mark.parametrize("suffix", [".bin", ".npy", ".txt"])
def test_columns_file_declares_the_layout(tmp_path, points, suffix):
    (tmp_path / "columns.txt").write_text("ring:u2 intensity z y x time:f8\n")
    seconds = np.linspace(0, 0.1, POINT_COUNT)
    rows, path = np.c_[np.ones(POINT_COUNT), points[:, ::-1], seconds], tmp_path / f"scan{suffix}"
    if suffix == ".bin":
        unstructured_to_structured(rows, np.dtype("u2,f4,f4,f4,f4,f8")).tofile(path)
    else:
        (np.save if suffix == ".npy" else np.savetxt)(path, rows)
    (scan,) = pt3.read_scans(tmp_path)
    np.testing.assert_array_equal(np.c_[scan.xyz, scan.intensity], points)
    np.testing.assert_allclose(scan.time, seconds, atol=1e-6)


def test_npy_is_read_in_each_layout(tmp_path, points):
    path, names = tmp_path / "scan.npy", ["X", "Y", "Z", "intensity"]
    image, structured = points.reshape(40, -1, 4), unstructured_to_structured(points, names=names)
    for array in (
        points.astype(">f8"),
        np.asfortranarray(points),
        points.T,
        points[None],
        np.c_[np.arange(POINT_COUNT), points],
        image,
        np.moveaxis(image, -1, 0),
        structured,
        structured.reshape(40, -1),
    ):
        np.save(path, array)
        np.testing.assert_array_equal(read_rows(path), points)
        chunks = [cloud.scan.xyz for cloud in READERS[".npy"](path, 500)[1]]
        np.testing.assert_array_equal(np.concatenate(chunks), points[:, :3])
    np.save(path, points[:0])
    assert not len(read_rows(path))


@pytest.mark.parametrize(
    "array", [np.zeros(40), np.zeros((40, 2)), np.zeros((40, 4, 4)), np.array([{}] * 3)]
)
def test_npy_that_is_no_cloud_is_rejected(tmp_path, array):
    np.save(tmp_path / "scan.npy", array)
    with pytest.raises(pt3.InputError, match=r"of shape|Python objects"):
        read_cloud(tmp_path / "scan.npy")


@pytest.mark.parametrize("suffix", [".bin", ".npy", ".csv"])
def test_sidecar_files_are_not_scans(tmp_path, suffix):
    for name in ("poses.npy", "1_labels.npy", "extrinsics.npy", "notes.txt", "timestamps.csv"):
        (tmp_path / name).write_text("0")
    expected = [tmp_path / f"{index}{suffix}" for index in (1, 2)]
    for path in expected:
        path.write_bytes(bytes(1000))
    if suffix == ".npy":
        (tmp_path / "extrinsics.npy").unlink()
    assert find_cloud_files(tmp_path) == expected


@pytest.mark.parametrize(
    ("header", "row_format"),
    [
        (" x y z intensity", "{0} {1} {2} {3} {4}"),
        ("x,y,z,intensity", "{0},{1},{2},{3},{4}"),
        ("x,y,z,intensity", "7,{0},{1},{2},{3},{4}"),
        ("\tx\ty\tz\tintensity", "{0}\t{1}\t{2}\t{3}\t{4}"),
        ('"x" "y" "z" "intensity"', '"point {0}" {1} {2} {3} {4}'),
        ('"V1" "V2" "V3" "V4"', '"{0}" {1} {2} {3} {4}'),
        (",0,1,2,3", "{0},{1},{2},{3},{4}"),
        (" 0 1 2 3", "{0} {1} {2} {3} {4}"),
        ("x,y,z,intensity", "1700000000.5,{1},{2},{3},{4}"),
        ("0,1,2,3", "{1},{2},{3},{4}"),
        ("", "{0} {1} {2} {3} {4}"),
        ("", "p{0};{1};{2};{3};{4}"),
        ("", "1700000000.5 {1} {2} {3} {4}"),
        ("x y z intensity", "{1} {2} {3} {4} {0}"),
        ("# fields: x y z intensity", "{1} {2} {3} {4}"),
        ("Point ID X Y Z Intensity", "{0} {1} {2} {3} {4}"),
        ("x,y,z,intensity,time", "{1},{2},{3},{4},2024-05-01T10:00:00"),
    ],
)
def test_text_index_column_is_not_a_coordinate(tmp_path, points, header, row_format):
    expected = points[::10].astype(float).round(3)
    rows = [row_format.format(3 * index, *row) for index, row in enumerate(expected)]
    (tmp_path / "scan.txt").write_text("\n".join([header, *rows]))
    np.testing.assert_array_equal(read_rows(tmp_path / "scan.txt"), expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x y z\n5 1 2 3\n2 4 5 6\n", "name every column"),
        ("Point ID X Y Z Return Number\n1 1.5 2.5 3.5 1\n", "quote any name"),
        ("x,y,z\n" + "1,2,3\n" * 3000 + "1,2\n", "row 3,001"),
    ],
    ids=["integers", "spaces", "truncated"],
)
def test_ambiguous_table_error_gives_cause(tmp_path, text, cause):
    (tmp_path / "scan.txt").write_text(text)
    with pytest.raises(pt3.InputError, match=cause):
        read_cloud(tmp_path / "scan.txt")


@pytest.mark.parametrize("text", [",x,y,z\n0,,,\n1,1.5,2,3", 'x y z\n"1" NA NA NA\n"2" 1.5 2 3'])
def test_missing_values_keep_their_row(tmp_path, text):
    (tmp_path / "scan.txt").write_text(text)
    np.testing.assert_array_equal(read_rows(tmp_path / "scan.txt"), [[np.nan] * 3, [1.5, 2, 3]])


def build_ply(xyz, encoding="ascii", pose=None):
    """With a `pose`, the file has PCL's empty face element and camera element."""
    lines = ["ply", f"format {encoding} 1.0", "comment yard", f"element vertex {len(xyz)}"]
    lines, elements = lines + [f"property float {axis}" for axis in "xyz"], [np.float32(xyz)]
    if pose is not None:
        prefixes = "view_p", "x_axis", "y_axis", "z_axis"
        lines += ["element face 0", "element camera 1"]
        lines += [f"property float {prefix}{axis}" for prefix in prefixes for axis in "xyz"]
        elements.append(np.float32([[*pose[:3, 3], *pose[:3, :3].ravel()]]))
    header = "\n".join([*lines, "end_header\n"]).encode()
    if encoding != "ascii":
        return header + b"".join(element.tobytes() for element in elements)
    rows = (" ".join(map(str, row)) + "\n" for element in elements for row in element)
    return header + "".join(rows).encode()


def build_pcd(xyz, pose):
    x, y, z, w = Rotation.from_matrix(pose[:3, :3]).as_quat()
    viewpoint = " ".join(map(str, [*pose[:3, 3], w, x, y, z]))
    header = f"FIELDS x y z\nSIZE 8 8 8\nWIDTH {len(xyz)}\nVIEWPOINT {viewpoint}\nDATA binary\n"
    return header.encode() + np.float64(xyz).tobytes()


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"yard", "München 東京\u2028property".encode()),
        (b"yard", "Höhe\x85".encode("latin-1")),
        (b"yard", b"wrapped\nover two lines, before end_header"),
        (b"yard", b"a" * 100_000),
        (b"ply\n", b"\xef\xbb\xbfply\n"),
        (b"ply\n", b"PLY \r\n"),
        (b"end_header\n", b"\n end_header \t\r\n"),
        (b"property float", b"property\tfloat32 "),
    ],
    ids=range(8),
)
def test_ply_header_text_is_tolerated(tmp_path, encoding, old, new):
    expected = [[1, 2, 3], [4, 5, 6]]
    (tmp_path / "scan.ply").write_bytes(build_ply(expected, encoding).replace(old, new))
    assert read_rows(tmp_path / "scan.ply").tolist() == expected


@pytest.mark.parametrize("filler", [b"\0", b"7"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("scan.csv", b"x,y,z\n1,2,3\n"),
        ("scan.pcd", b"FIELDS x y z\nWIDTH 9\nDATA ascii\n1 2 3\n"),
        ("scan.ply", build_ply([[1, 2, 3]]).replace(b"vertex 1", b"vertex 9")),
    ],
    ids=["csv", "pcd", "ply"],
)
def test_corrupt_text_is_rejected_in_bounded_memory(tmp_path, name, content, filler):
    import pypcd4  # noqa: F401 (its import is not the reader's memory)

    (tmp_path / name).write_bytes(content + filler * 2**23)
    tracemalloc.start()
    with pytest.raises(pt3.InputError, match=r"zero bytes|a line of over"):
        read_cloud(tmp_path / name)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2**22


@pytest.mark.parametrize("is_world_frame", [False, True])
@pytest.mark.parametrize(
    ("name", "translation", "degrees"),
    [
        ("scan.pcd", (4e5, 5e6, 300), (130, 2, -3)),
        ("scan.pcd", (2, -1, 0.2), (-70, 0, 0)),
        ("scan.pcd", (0, 0, 0), (0, 0, 90)),
        ("scan.pcd", (0, 0, 0), (0, 0, 180)),
        ("ascii.ply", (30, 10, 2), (40, 10, 0)),
        ("binary_little_endian.ply", (30, 10, 2), (40, 10, 0)),
    ],
)
def test_header_pose_gives_the_sensor_frame(
    tmp_path, frames, name, translation, degrees, is_world_frame
):
    pose, path = np.eye(4), tmp_path / name
    pose[:3, :3], pose[:3, 3] = Rotation.from_euler("zyx", degrees, True).as_matrix(), translation
    expected = np.r_[np.zeros((1, 3)), frames[0].scan.xyz[::3]]
    xyz = transform_points(pose, expected) if is_world_frame else expected
    path.write_bytes(
        build_pcd(xyz, pose) if name == "scan.pcd" else build_ply(xyz, path.stem, pose)
    )
    cloud = read_cloud(path)
    np.testing.assert_allclose(cloud.scan.xyz, xyz, atol=1e-4)
    np.testing.assert_allclose(cloud.scan.origin, np.multiply(translation, is_world_frame))
    (scan,) = pt3.read_scans(path)
    np.testing.assert_allclose(scan.xyz, expected, atol=1e-4)
    assert not scan.valid[0]
    assert not scan.origin.any()


def test_transform_preserves_fields_and_invalid_rows():
    xyz = np.float32([[1, 2, 3], [0, 0, 0], [np.inf, 0, 0]])
    cloud = Cloud.from_scan(pt3.Scan(xyz, [4, 5, 6]))
    pose = np.eye(4)
    pose[0, 3] = 10
    scan = cloud.transform(pose, "base_link").scan
    assert scan.xyz.tolist() == [[11, 2, 3], [0, 0, 0], [np.inf, 0, 0]]
    assert (scan.intensity.tolist(), scan.frame) == ([4, 5, 6], "base_link")
    assert cloud.points["x"][0, 0] == 1
