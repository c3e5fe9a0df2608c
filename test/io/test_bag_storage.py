"""Bags: which files they are, their stored definitions, and damage."""

import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from bag_fuzzing import SCAN_COUNT, count_scans, run_trial, write_seed_files
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

import pt3_perception as pt3
from pt3_perception.io.bags.reader import decode_record, find_bags, is_bag, open_bag
from pt3_perception.io.bags.records import Channel, Record
from pt3_perception.io.bags.split_writer import SplitBagWriter
from pt3_perception.io.clouds.cloud import Cloud
from pt3_perception.io.ros import topics


@pytest.fixture
def split_bag(tmp_path):
    """Three splits, each with two scans that are stamped 1 to 6."""
    writer = SplitBagWriter(tmp_path / "bag")
    for stamp_ns in range(1, 7):
        cloud = Cloud.from_scan(pt3.Scan(np.ones((2000, 3), np.float32), stamp_ns=stamp_ns))
        writer.write(topics.INPUT, stamp_ns, cloud.to_message())
        if stamp_ns % 2 == 0:
            writer.close_split()
    return tmp_path / "bag"


def read_stamps(path):
    with open_bag(path) as bag:
        records = bag.read_records([bag.select_cloud_topic(None)])
        return [decode_record(record).header.stamp.nanosec for record in records]


def test_missing_split_is_named(split_bag, caplog):
    (split_bag / "bag_1.mcap").unlink()
    with pytest.raises(pt3.InputError, match=r"lacks bag_1\.mcap"):
        read_stamps(split_bag)
    (split_bag / "metadata.yaml").unlink()
    assert read_stamps(split_bag) == [1, 2, 5, 6]
    assert "no split between bag_0.mcap and bag_2.mcap" in caplog.text


def test_unlisted_file_is_named_and_skipped(split_bag, caplog):
    shutil.copy(split_bag / "bag_0.mcap", split_bag / "bag_0 (copy).mcap")
    assert read_stamps(split_bag) == [1, 2, 3, 4, 5, 6]
    assert "bag_0 (copy).mcap is not listed" in caplog.text


def test_damaged_metadata_is_reported_and_not_needed(split_bag, caplog):
    (split_bag / "metadata.yaml").write_bytes(bytes(500))
    assert read_stamps(split_bag) == [1, 2, 3, 4, 5, 6]
    assert "metadata.yaml is damaged" in caplog.text


def test_changed_point_in_result_bag_fails_its_crc(split_bag):
    content = bytearray((path := split_bag / "bag_1.mcap").read_bytes())
    content[len(content) // 3] ^= 1
    path.write_bytes(content)
    with pytest.raises(pt3.InputError, match=r"bag_1\.mcap \(crc validation failed"):
        read_stamps(split_bag)


def test_zeroed_message_without_crc_is_detected(tmp_path):
    with rosbag2.Writer(
        tmp_path / "bag", version=8, storage_plugin=rosbag2.StoragePlugin.MCAP
    ) as writer:
        store = get_typestore(Stores.LATEST)
        connection = writer.add_connection("/text", "std_msgs/msg/String", typestore=store)
        for index in range(3):
            writer.write(connection, index, b"data%d" % index)
    content = (path := tmp_path / "bag/bag.mcap").read_bytes()
    end = content.index(b"data1") + 5
    path.write_bytes(content[: end - 36] + bytes(36) + content[end:])  # four empty records
    with open_bag(path) as bag, pytest.raises(pt3.InputError, match="3 messages on /text, and 2"):
        list(bag.read_records(["/text"]))


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def test_counter_first_splits_are_one_bag(tmp_path):
    create_files(
        tmp_path,
        *(f"ring/{index}_drive_2026_03_04-10_15_{index:02}.mcap" for index in (9, 10, 11)),
        *(f"two/0_drive_2026_03_04-10_15_{second}.mcap" for second in (10, 20)),
    )
    bags = find_bags(tmp_path, tmp_path / "output")
    assert [name.partition("/")[0] for name in bags] == ["ring", "two", "two"]


def test_find_bags_follows_links_and_names_what_it_skips(tmp_path, caplog):
    fleet = tmp_path / "fleet"
    create_files(tmp_path, "disk/a/x.mcap", "disk/b/x.mcap")
    create_files(fleet, "top.mcap", "year/month/day/x.bag", ".trash/x.bag", "clouds/0.pcd")
    (fleet / "metadata.yaml").write_text("vehicle: truck1\n")
    links = {"robot": "../disk", "latest": "year/month/day", "parent": "..", "unmounted": "absent"}
    for name, target in links.items():
        (fleet / name).symlink_to(target)
    bags = find_bags(fleet, tmp_path / "output")
    assert set(bags) == {"top.mcap", "year/month/day", "robot/a", "robot/b"}
    skipped_names = ".trash", "clouds", "latest", "parent", "unmounted"
    assert len(caplog.messages) == len(skipped_names)
    assert all(f"{fleet / name}:" in caplog.text for name in skipped_names)
    (fleet / "top.mcap").unlink()
    assert not is_bag(fleet)


def build_message(store, message_type, **values):
    """Fields that are not in `values` are zero or empty."""
    for name, (node_type, detail) in store.fielddefs[message_type][1]:
        if name in values:
            continue
        if node_type.name == "NAME":
            values[name] = build_message(store, detail)
        elif node_type.name == "BASE":
            values[name] = "" if detail[0] == "string" else 0
        else:
            (element_type, element), length = detail
            values[name] = [] if element_type.name == "NAME" else np.zeros(length, element[0])
    return store.types[message_type](**values)


@pytest.mark.parametrize("storage", ["MCAP", "SQLITE3", "no definitions", "ROS 1"])
def test_older_detections_decode_to_the_current_layout(storage, tmp_path):
    is_ros1, array_type = storage == "ROS 1", topics.DETECTIONS.message_type
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_FOXY)
    tracking = {} if is_ros1 else {"is_tracking": True, "tracking_id": "7"}
    for name, definition in {
        "ObjectHypothesisWithPose": f"{'int64' if is_ros1 else 'string'} id\nfloat64 score\n"
        "geometry_msgs/PoseWithCovariance pose",
        "BoundingBox3D": "geometry_msgs/Pose center\ngeometry_msgs/Vector3 size",
        "Detection3D": "std_msgs/Header header\nObjectHypothesisWithPose[] results\n"
        "BoundingBox3D bbox\nsensor_msgs/PointCloud2 source_cloud\n"
        + "bool is_tracking\nstring tracking_id"
        * bool(tracking),
        "Detection3DArray": "std_msgs/Header header\nDetection3D[] detections",
    }.items():
        store.register(get_types_from_msg(definition, f"vision_msgs/msg/{name}"))
    result = build_message(
        store, "vision_msgs/msg/ObjectHypothesisWithPose", id=3 if is_ros1 else "3", score=0.25
    )
    detection = build_message(store, "vision_msgs/msg/Detection3D", results=[result], **tracking)
    detection.bbox.size.x = 4.5
    message = build_message(store, array_type, detections=[detection] * 2)
    path, plugin = tmp_path / "boxes.bag", "MCAP" if storage == "MCAP" else "SQLITE3"
    with (
        rosbag1.Writer(path)
        if is_ros1
        else rosbag2.Writer(path, version=8, storage_plugin=rosbag2.StoragePlugin[plugin])
    ) as writer:
        data = (store.serialize_ros1 if is_ros1 else store.serialize_cdr)(message, array_type)
        writer.write(writer.add_connection("/boxes", array_type, typestore=store), 1, data)
    if storage == "no definitions":
        with closing(sqlite3.connect(next(path.glob("*.db3")))) as database:
            database.execute("DROP TABLE message_definitions")
    with open_bag(path) as bag:
        actual = decode_record(next(bag.read_records(["/boxes"]))).detections[1]
    hypothesis = actual.results[0].hypothesis
    assert (hypothesis.class_id, hypothesis.score, actual.bbox.size.x) == ("3", 0.25, 4.5)
    assert actual.id == tracking.get("tracking_id", "")


def test_unknown_type_decodes_by_its_idl():
    idl = "module robot { module msg { struct Load { int16 mass; }; }; };"
    channel = Channel("/load", "robot/msg/Load", False, f"{'=' * 80}\nIDL: robot/msg/Load\n{idl}")
    assert decode_record(Record(channel, 0, b"\0\1\0\0\x2a\0")).mass == 42


def test_mutated_bag_is_read_or_raises_input_error(tmp_path, caplog):
    files = write_seed_files(tmp_path)
    assert [count_scans(file) for file in files] == [SCAN_COUNT] * len(files)
    assert not caplog.text
    for seed in range(15 * len(files)):
        run_trial(files, seed)
