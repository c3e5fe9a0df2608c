"""`pt3 compare` sees a change in any output, and fails a limit that it cannot check."""

import numpy as np
import pytest
from synthetic_runs import POINT_COUNT, make_labels, make_records, write_run, write_true_boxes

from pt3_perception.core.poses import make_yaw_transform
from pt3_perception.core.results import Boxes
from pt3_perception.io.clouds.cloud import make_header
from pt3_perception.io.ros import messages, topics

TRACKS = topics.Topic("/detector/tracks", topics.DETECTIONS.message_type)
FUTURE_OUTPUT = topics.Topic("/future/range", "sensor_msgs/msg/Range")


def make_grid(value):
    data = np.zeros(400, np.int8)
    data[[7, 8 + int(value)]] = 100
    info = {"resolution": 0.5, "width": 20, "height": 20, "origin": messages.make_pose(np.eye(4))}
    return {"info": info, "data": data}


def make_tracks(value):
    center = np.array([[5.0, 0, 0], [9, 3 * value, 0]])
    size, yaw, score, ids = np.ones((2, 3)), np.zeros(2), np.ones(2), np.zeros(2, int)
    tracking = np.arange(2), np.zeros((2, 3)), np.zeros((2, 6, 6))
    return messages.make_detections(
        {}, Boxes(center, size, yaw, score, ids, ("unknown",), *tracking)
    )


MESSAGE_CASES = {
    "occupied cells changed (%): 50.0": (topics.OCCUPANCY_GRID, make_grid),
    "ranges changed (%): 25.0": (
        topics.LASER_SCAN,
        lambda value: {"ranges": np.array([np.inf, np.nan, 2, 3 + value], np.float32)},
    ),
    "boxes in only one run (%): 50.0": (TRACKS, make_tracks),
    "greatest gap (m): 1.00": (
        topics.FUSED_ODOMETRY,
        lambda value: {"pose": {"pose": messages.make_pose(make_yaw_transform(0, (value, 0, 0)))}},
    ),
    "twists changed (%): 100": (
        topics.FUSED_ODOMETRY,
        lambda value: {"twist": {"twist": {"linear": {"x": value}}}},
    ),
    "messages changed (%): 100": (FUTURE_OUTPUT, lambda value: {"range": value}),
}


@pytest.fixture
def run_a(tmp_path):
    return write_run(tmp_path / "a", make_records())


@pytest.mark.parametrize("expected", MESSAGE_CASES)
def test_change_on_any_topic_fails(run_pt3, tmp_path, expected):
    topic, make_message = MESSAGE_CASES[expected]

    def write(name, value):
        def make_messages(record):
            return [(topic, make_message(value) | {"header": make_header(record.stamp_ns, "odom")})]

        return write_run(tmp_path / name, make_records(2), make_messages)

    a, similar, b = write("a", 0.0), write("similar", 0.001), write("b", 1.0)
    assert run_pt3("compare", a, similar)[0] == 0
    status, output = run_pt3("compare", a, b)
    assert (status, f"{topic.name}: {expected}, past" in output) == (1, True), output
    absent = write_run(tmp_path / "absent", make_records(2))
    assert run_pt3("compare", absent, a)[0] == 0
    status, output = run_pt3("compare", a, absent)
    assert (status, f"{topic.name}: messages in only one run (%): 100" in output) == (1, True)


def change_obstacles(record):
    record.labels = record.labels._replace(obstacles=record.labels.ids >= 4)


def change_heading(record):
    record.pose = record.pose @ make_yaw_transform(np.radians(2))


def change_size(record):
    record.boxes[0].size = (5, 2, 2)


def change_track_ids(record):
    record.boxes[0].track = record.stamp_ns


@pytest.mark.parametrize(
    ("change", "expected", "option"),
    [
        (change_obstacles, "obstacle points changed", "--obstacles"),
        (change_heading, "angle between poses (degrees): 2.00", "--angle"),
        (change_size, "matched boxes that changed (%): 50.0", "--boxes"),
        (change_track_ids, "matched boxes that changed (%): 41.7", "--boxes"),
    ],
)
def test_change_in_a_scan_fails_until_allowed(run_pt3, run_a, tmp_path, change, expected, option):
    for record in (records := make_records()):
        change(record)
    run_b = write_run(tmp_path / "b", records)
    status, output = run_pt3("compare", run_a, run_b)
    assert (status, expected in output) == (1, True), output
    assert run_pt3("compare", run_a, run_b, option, 60)[0] == 0


def test_renumbered_tracks_are_no_change(run_pt3, run_a, tmp_path):
    records = make_records()
    for box in (box for record in records for box in record.boxes):
        box.track += 40
    assert run_pt3("compare", run_a, write_run(tmp_path / "b", records), "--boxes", 0)[0] == 0


def test_sparse_point_mask_is_compared_on_its_own_points(run_pt3, tmp_path):
    masks = ((np.arange(POINT_COUNT) < count).astype(np.uint8) for count in (1, 2))
    a, b = (
        write_run(tmp_path / name, make_records(1), point_fields={"moving": mask})
        for name, mask in zip("ab", masks, strict=True)
    )
    status, output = run_pt3("compare", a, b)
    assert (status, "`moving` changed (%): 50.0" in output) == (1, True)


def test_added_lidar_is_compared_on_the_common_points(run_pt3, run_a, tmp_path):
    for record in (records := make_records()):
        record.xyz, record.intensity = np.vstack([record.xyz + 50, record.xyz]), None
        record.labels = make_labels(np.concatenate([0 * record.labels.ids, record.labels.ids]))
    run_b = write_run(tmp_path / "b", records)
    for runs in ((run_a, run_b), (run_b, run_a)):
        status, output = run_pt3("compare", *runs, "--labels", 0)
        assert (status, "points in only one run (%) 33.3" in output) == (0, True), output


def test_limit_that_cannot_be_checked_fails(run_pt3, tmp_path):
    records = make_records()
    for record in records:
        record.pose, record.state = None, "lost"
    a, same = (write_run(tmp_path / name, records, clouds=False) for name in ("a", "same"))
    assert run_pt3("compare", a, same, "--labels", 0)[0] == 0
    change_obstacles(records[3])
    b = write_run(tmp_path / "b", records, clouds=False)
    truth = "--truth", write_true_boxes(tmp_path / "truth.jsonl", records)
    for other, options, expected in (
        (b, (), "--labels"),
        (same, ("--pose", 1), "--pose"),
        (same, (*truth, "--metres-lost", 1), "--metres-lost"),
    ):
        status, output = run_pt3("compare", a, other, *options)
        assert (status, f"{expected} could not be checked" in output) == (1, True), output
    assert run_pt3("compare", a, b, "--labels", 100)[0] == 0
    assert run_pt3("compare", a, same, "--points-lost", 1)[0] == 2


def test_truth_lifts_only_the_limits_of_what_it_scores(run_pt3, run_a, tmp_path):
    truth = "--truth", write_true_boxes(tmp_path / "truth.jsonl", make_records())
    for record in (records := make_records()):
        change_size(record)
    assert run_pt3("compare", run_a, write_run(tmp_path / "b", records), *truth)[0] == 0
    change_obstacles(records[0])
    assert run_pt3("compare", run_a, write_run(tmp_path / "c", records), *truth)[0] == 1
