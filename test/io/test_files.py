"""Text clouds, PLY, configs and bags: format variants, truncation and corruption."""

import shutil
import sqlite3
import struct
from contextlib import closing, suppress

import laspy
import numpy as np
import pytest
import trimesh
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from pypcd4 import Encoding, PointCloud
from rosbags import rosbag1, rosbag2

import pt3_perception as pt3
from pt3_perception.io.clouds import ply
from pt3_perception.io.clouds.cloud import Cloud
from pt3_perception.io.clouds.files import READERS
from pt3_perception.io.config import read_config
from pt3_perception.io.ros import topics
from pt3_perception.io.ros.message_types import build_rosbags_message, get_type_store

ROWS = [[1.5, -2.25, 3, 10], [-4, 5.5, 0.125, 20]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "1.5 -2.25 3 10\n-4 5.5 .125 20",
        "x,y,z,intensity\r\n1.5,-2.25,3,10\r\n\r\n-4,5.5,0.125,20\r\n,,,\r\n",
        "X, Y, Z, Intensity\r1.5, -2.25, 3, 10\r-4, 5.5, 1.25e-1, 20\r",
        "sep=;\nx (m);y (m);z (m);Intensity;Höhe\n1,5;-2,25;3;10;a\n-4;5,5;0,125;20;b\n",
        "//X Y Z Intensity\n2\n  1.5\t-2.25  3 10 \n# a note\n-4 5.5 0.125 20\n",
        "# x y z i\n1,5 -2,25 3 10\n-4 5,5 0,125 20\n",
        "x [m]\ty [m]\tz [m]\tintensity\n1,5\t-2,25\t3\t10\n-4\t5,5\t0,125\t20\n",
        ",intensity,z,y,x\n0,10,3,-2.25,1.5\n1,20,0.125,5.5,-4\n",
        '"Points:0","Points:1","Points:2","intensity"\n"1,5","-2,25","3","10"\n-4,5.5,0.125,20\n',
        "1.5,-2.25,3,10,\n-4,5.5,0.125,20,\n",
        "name,x,y,z,intensity\nfirst,1.5,-2.25,3,10\nsecond,-4,5.5,0.125,20\n",
    ],
)
def test_text_cloud_parses_in_any_dialect_and_encoding(tmp_path, text, encoding):
    (tmp_path / "cloud.CSV").write_bytes(text.encode(encoding))
    (scan,) = pt3.read_scans(tmp_path / "cloud.CSV")
    assert np.column_stack([scan.xyz, scan.intensity]).tolist() == ROWS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("lat,lon,alt\n1,2,3\n", "names no x, y and z"),
        ("x (mm),y (mm),z (mm)\n1,2,3\n", "in mm"),
        ("1,2,3\n4,5\n", "row 2"),
        ("1,5,2,5,3,5\n7,25,8,5,9,75\n", "decimal commas"),
        ("", "no line"),
    ],
)
def test_ambiguous_text_cloud_error_gives_cause(tmp_path, text, cause):
    (tmp_path / "cloud.xyz").write_text(text)
    with pytest.raises(pt3.InputError, match=cause):
        next(pt3.read_scans(tmp_path / "cloud.xyz"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_config_with_non_ascii_comment_parses_in_any_encoding(tmp_path, encoding):
    (tmp_path / "a.yaml").write_bytes(
        "# Höhe\r\ndetector:\r\n  min_score: 4e-1\r\n".encode(encoding)
    )
    assert read_config(tmp_path / "a.yaml").detector.min_score == 0.4


@pytest.fixture(scope="module")
def sample_directory(tmp_path_factory):
    directory, xyz = tmp_path_factory.mktemp("samples"), np.tile(np.float32(ROWS)[:, :3], (20, 1))
    for encoding in (Encoding.ASCII, Encoding.BINARY, Encoding.BINARY_COMPRESSED):
        PointCloud.from_xyz_points(xyz).save(directory / f"{encoding.value}.pcd", encoding)
    for encoding in ("ascii", "binary"):
        trimesh.PointCloud(xyz).export(directory / f"{encoding}.ply", encoding=encoding)
    np.savetxt(directory / "text.csv", xyz, "%g", ",", header="x,y,z")
    return directory


def build_ply(encoding, newline, with_list):
    """ROWS as vertices, after a scalar element and a list element and before another element."""
    header = f"""ply
        format {encoding} 1.0
        comment made by a test
        element camera 1
        property short id
        element face 2
        property list uchar int vertex_indices
        element vertex 2
        property double x
        property float32 y
        {"property list uint8 float weights" if with_list else "obj_info no list"}
        property float z
        property ushort intensity
        element edge 1
        property int first
        end_header
        """
    rows = [("h", 7), ("B3i", 3, 0, 1, 0), ("B4i", 4, 1, 0, 1, 0)]
    for length, (x, y, z, intensity) in enumerate(ROWS, 1):
        list_format, items = (f"B{length}f", [length, *[9] * length]) if with_list else ("", [])
        rows.append((f"df{list_format}fH", x, y, *items, z, intensity))
    rows.append(("i", 1))
    header = newline.join(map(str.strip, header.splitlines())).encode()
    if encoding == "ascii":
        return header + "".join(" ".join(map(str, row[1:])) + newline for row in rows).encode()
    byte_order = ">" if "big" in encoding else "<"
    return header + b"".join(struct.pack(byte_order + row[0], *row[1:]) for row in rows)


@pytest.mark.parametrize("with_list", [False, True])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian", "binary_big_endian"])
def test_ply_reader_skips_other_elements_and_lists(tmp_path, encoding, newline, with_list):
    path, content = tmp_path / "cloud.ply", build_ply(encoding, newline, with_list)
    path.write_bytes(content)
    (scan,) = pt3.read_scans(path)
    assert np.column_stack([scan.xyz, scan.intensity]).tolist() == ROWS
    chunks = [cloud.scan.xyz.tolist() for cloud in READERS[".ply"](path, 1)[1]]
    assert chunks == [[row[:3]] for row in ROWS]
    path.write_bytes(content[:-10])
    with pytest.raises(pt3.InputError, match=r"cannot read .*cloud\.ply"):
        next(pt3.read_scans(path))


def test_ply_reader_and_writer_agree_with_trimesh(sample_directory, tmp_path):
    for path in sample_directory / "ascii.ply", sample_directory / "binary.ply":
        np.testing.assert_array_equal(next(pt3.read_scans(path)).xyz, trimesh.load(path).vertices)
    xyz = np.random.default_rng(0).uniform(0, 5e6, (9, 3))
    with (tmp_path / "written.ply").open("wb") as file:
        ply.write_points(file, xyz, "a comment")
    np.testing.assert_array_equal(trimesh.load(tmp_path / "written.ply").vertices, xyz)


def test_laz_without_lazrs_names_the_missing_library(tmp_path, monkeypatch):
    monkeypatch.setattr(laspy.LazBackend, "detect_available", tuple)
    las = laspy.create(point_format=6)
    las.x, las.y, las.z = np.array(ROWS)[:, :3].T
    las.write(tmp_path / "cloud.las")
    assert len(next(pt3.read_scans(tmp_path / "cloud.las"))) == len(ROWS)
    content = bytearray((tmp_path / "cloud.las").read_bytes())
    content[104] |= 0x80  # the compression bit of the header's point format
    (tmp_path / "cloud.laz").write_bytes(content)
    with pytest.raises(pt3.InputError, match="pip install lazrs"):
        next(pt3.read_scans(tmp_path / "cloud.laz"))


def test_oversized_point_count_is_rejected(sample_directory, tmp_path):
    for path in sample_directory.glob("*.p??"):
        for count in (b" 4000000\n", b" 400000000000\n"):
            (tmp_path / path.name).write_bytes(path.read_bytes().replace(b" 40\n", count))
            with pytest.raises(pt3.InputError, match="more than its"):
                next(pt3.read_scans(tmp_path / path.name))
    with (tmp_path / "huge.bin").open("wb") as file:
        file.truncate(16 * 10**9)
    with pytest.raises(pt3.InputError, match="limit for a scan"):
        next(pt3.read_scans(tmp_path / "huge.bin"))


@settings(max_examples=400)
@given(st.data())
def test_corrupt_file_parses_or_raises_input_error(sample_directory, tmp_path_factory, data):
    path = data.draw(st.sampled_from(sorted(sample_directory.iterdir())))
    content = bytearray(path.read_bytes())
    for _ in range(2):
        offset = data.draw(st.integers(0, 220))
        replacement = st.binary(max_size=4) | st.sampled_from(
            [b"9" * 12, b"-1", b"\n", b" ", b"nan"]
        )
        content[offset : offset + data.draw(st.integers(0, 9))] = data.draw(replacement)
    (corrupt_path := tmp_path_factory.getbasetemp() / path.name).write_bytes(content)
    with suppress(pt3.InputError):
        assert len(next(pt3.read_scans(corrupt_path))) <= 45


def serialize_cloud(stamp_ns, point_count=30_000):
    xyz = np.random.default_rng(stamp_ns).random((point_count, 3), np.float32)
    values = Cloud.from_scan(pt3.Scan(xyz, stamp_ns=stamp_ns)).to_message()
    return bytes(
        get_type_store().serialize_cdr(
            build_rosbags_message(topics.INPUT.message_type, values), topics.INPUT.message_type
        )
    )


def write_ros2_bag(path, stamps_ns, plugin="SQLITE3", compression=None):
    writer = rosbag2.Writer(path, version=8, storage_plugin=rosbag2.StoragePlugin[plugin])
    if compression:
        writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
    with writer:
        connection = writer.add_connection(
            "/points", topics.INPUT.message_type, typestore=get_type_store()
        )
        for stamp_ns in stamps_ns:
            writer.write(connection, stamp_ns, serialize_cloud(stamp_ns))
    return next(file for file in path.iterdir() if file.name != "metadata.yaml")


def write_ros1_bag(path, stamps_ns, compression=None):
    writer, store = rosbag1.Writer(path), get_type_store()
    if compression:
        writer.set_compression(rosbag1.Writer.CompressionFormat[compression])
    with writer:
        connection = writer.add_connection("points", topics.INPUT.message_type, typestore=store)
        for stamp_ns in stamps_ns:
            writer.write(
                connection,
                stamp_ns,
                store.cdr_to_ros1(serialize_cloud(stamp_ns), topics.INPUT.message_type),
            )
    return path


def read_stamps(path):
    return [scan.stamp_ns for scan in pt3.read_scans(path)]


@pytest.mark.parametrize("plugin", ["SQLITE3", "MCAP"])
@pytest.mark.parametrize("compression", [None, "FILE", "MESSAGE"])
def test_split_or_compressed_bag_opens_without_metadata(tmp_path, plugin, compression):
    (tmp_path / "bag").mkdir()
    for split in (0, 2, 10):
        file = write_ros2_bag(tmp_path / str(split), (split, split + 1), plugin, compression)
        assert read_stamps(file.parent) == [split, split + 1]
        file.rename(tmp_path / "bag" / f"bag_{file.name}")
    assert read_stamps(tmp_path / "bag") == [0, 1, 2, 3, 10, 11]


@pytest.mark.parametrize(
    "write",
    [
        lambda directory: write_ros2_bag(directory / "bag", range(12), "MCAP"),
        lambda directory: write_ros2_bag(directory / "bag", range(12)),
        lambda directory: write_ros2_bag(directory / "bag", range(12), "MCAP", "FILE"),
        lambda directory: write_ros1_bag(directory / "a.bag", range(12)),
        lambda directory: write_ros1_bag(directory / "a.bag", range(12), "LZ4"),
        lambda directory: write_ros1_bag(directory / "a.bag", range(12), "BZ2"),
    ],
)
def test_truncated_bag_yields_complete_scans(tmp_path, write, caplog):
    file = write(tmp_path)
    assert read_stamps(file) == list(range(12))
    assert not caplog.text
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 4 // 5])
    assert read_stamps(file) == list(range(9))
    assert "cut short" in caplog.text


def test_sqlite_reader_includes_write_ahead_log(tmp_path):
    file = write_ros2_bag(tmp_path / "bag", range(2))
    with closing(sqlite3.connect(file)) as database:
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("DROP TABLE message_definitions")
        database.execute("INSERT INTO messages VALUES (3, 1, 2, ?)", (serialize_cloud(2),))
        database.commit()
        shutil.copytree(file.parent, tmp_path / "killed")
    assert read_stamps(tmp_path / "killed") == [0, 1, 2]


def test_oversized_compressed_message_is_rejected(tmp_path):
    file = write_ros2_bag(tmp_path / "bag", range(1))
    compressor = zstandard.ZstdCompressor().compressobj(size=2**31)
    with closing(sqlite3.connect(file)) as database:
        database.execute(
            "UPDATE messages SET data = ?",
            (
                compressor.compress(bytes(10**6))
                + compressor.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK),
            ),
        )
        database.commit()
    with pytest.raises(pt3.InputError, match="over 1 GiB"):
        read_stamps(file)


@settings(max_examples=60)
@given(st.integers(0, 9000), st.binary(min_size=1, max_size=6))
def test_corrupt_ros1_bag_parses_or_raises_input_error(tmp_path_factory, offset, replacement):
    directory = tmp_path_factory.mktemp("bag")
    content = bytearray(write_ros1_bag(directory / "a.bag", range(1)).read_bytes()[:-50])
    content[offset : offset + len(replacement)] = replacement
    (directory / "a.bag").write_bytes(content)
    with suppress(pt3.InputError):
        assert len(read_stamps(directory / "a.bag")) <= 1
