"""How a run's scans are paired with the truth, and which truth is refused."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import write_bag
from synthetic_runs import PERIOD_NS, make_records, write_run, write_true_boxes

from pt3_perception.core.poses import make_yaw_transform
from pt3_perception.evaluation.runs.pairing import pair_stamps, reorder_stream
from pt3_perception.io.clouds.cloud import make_header
from pt3_perception.io.results import run_files
from pt3_perception.io.ros import messages, topics
from pt3_perception.io.trajectories import format_tum_line


def write_true_poses(path, records):
    path.write_text("".join(format_tum_line(r.stamp_ns, r.pose) + "\n" for r in records))
    return path


def make_unstamped_records():
    records = make_records()
    for index, record in enumerate(records):
        record.stamp_ns = index * PERIOD_NS
    return records


@given(st.permutations(range(12)), st.integers(0, 12), st.integers(-9, 9))
def test_stamps_are_paired_in_any_order(order, entry_count, offset_ms):
    entries = order[:entry_count]
    stamps = [index * PERIOD_NS + offset_ms * 10**6 for index in entries]
    indices = pair_stamps([index * PERIOD_NS for index in range(12)], stamps)
    expected = [index if index in entries else None for index in range(12)]
    assert list(reorder_stream(entries, indices)) == expected


def test_entry_is_paired_once_and_only_within_the_tolerance():
    assert pair_stamps([5, 5, None, 10**8], [None, 5, 10**8 + 11 * 10**6]) == [1, None, None, None]


def test_shuffled_truth_scores_past_an_outlier_stamp_which_is_reported(run_pt3, tmp_path):
    records = make_records()
    truth = write_true_boxes(tmp_path / "truth.jsonl", records[::-1], frame=0)
    records[1].stamp_ns += 3600 * 10**9
    run, scores_path = write_run(tmp_path / "run", records), tmp_path / "scores.json"
    status, output = run_pt3("eval", run, "--truth", truth, "--out", scores_path)
    scores = json.loads(scores_path.read_text())
    assert (status, scores["car"]["targets"], scores["car"]["AP"]) == (0, 5, 1)
    assert "1 of its 6 entries have no scan, and 1 scans have no entry" in output


def test_truth_topic_is_paired_in_any_order(run_eval, tmp_path):
    truth_run = write_run(tmp_path / "truth", make_records()[::-1])
    run = write_run(tmp_path / "run", make_records())
    scores = run_eval(run, "--truth", f"{truth_run / 'result'}:{topics.POINTS.name}")
    assert scores["labels"]["mIoU"] == 100
    assert scores["ground"] == {"false obstacles (%)": 0, "false ground (%)": 0}


@pytest.mark.parametrize("write_truth", [write_true_boxes, write_true_poses])
def test_invented_stamps_pair_nothing(run_pt3, tmp_path, write_truth):
    records = make_unstamped_records()
    run = write_run(tmp_path / "run", records, stamps_invented=True)
    status, output = run_pt3("eval", run, "--truth", write_truth(tmp_path / "truth", records[:4]))
    assert status == 2
    assert "4 entries for 6 scans, and the scans have no stamps of their own" in output


def test_files_are_paired_with_their_copies_in_a_larger_dataset(run_eval, tmp_path):
    for name in ("scans", "truth/velodyne", "truth/labels"):
        (tmp_path / name).mkdir(parents=True)
    records = make_records()
    for index, record in enumerate(records):
        points = np.column_stack([record.xyz, record.intensity])
        points.tofile(path := tmp_path / f"truth/velodyne/{index:06d}.bin")
        record.labels.ids.astype("<u4").tofile(tmp_path / f"truth/labels/{index:06d}.label")
        if index % 2:
            shutil.copy(path, tmp_path / "scans")
    path = str(tmp_path / "scans")
    run = write_run(tmp_path / "run", records[1::2], path=path, stamps_invented=True)
    scores = run_eval(run, "--truth", tmp_path / "truth", "--label-set", "pt3")
    assert scores["labels"]["mIoU"] == 100
    assert scores[f"truth {tmp_path / 'truth'}, paired by file"]["unpaired entries"] == 3


def test_labeled_files_are_paired_by_the_stamps_in_their_names(run_pt3, run_eval, tmp_path):
    run, out = write_run(tmp_path / "run", records := make_records()), tmp_path / "out"
    assert run_pt3("export", run, "--format", "pcd", "--scans", 2, 5, "--out", out)[0] == 0
    (out / "export.json").unlink()
    for index in (2, 5):
        (out / f"{index:06d}.pcd").rename(out / f"{records[index].stamp_ns}.pcd")
    assert run_eval(run, "--truth", out)["labels"]["mIoU"] == 100


def test_offset_clock_is_refused_even_with_one_entry_per_scan(run_pt3, tmp_path):
    run, records = write_run(tmp_path / "run", make_records()), make_records()
    for record in records:
        record.stamp_ns += 30 * 10**6
    status, output = run_pt3(
        "eval", run, "--truth", write_true_boxes(tmp_path / "t.jsonl", records)
    )
    assert (status, "offset is 0.030 s" in output) == (2, True)


def test_unfinished_run_is_scored_and_fails(run_pt3, tmp_path):
    run = write_run(tmp_path / "run", make_records(3), stopped="interrupted")
    truth = write_true_poses(tmp_path / "truth.tum", make_records())
    status, output = run_pt3("eval", run, "--truth", truth)
    assert status == 1
    assert all(text in output for text in ("Stopped early", "3 of its 6 entries", "ATE"))


def test_truncated_run_is_refused(run_pt3, tmp_path):
    run = write_run(tmp_path / "run", make_records())
    lines = (run / "boxes.jsonl").read_text().splitlines(keepends=True)
    (run / "boxes.jsonl").write_text("".join(lines[:4]))
    for arguments in (("eval", run), ("compare", run, run)):
        status, output = run_pt3(*arguments)
        assert (status, "4 of 6 scans" in output) == (2, True)


@pytest.mark.parametrize(
    ("motion_inputs", "expected_status"),
    [(["/odom"], 2), (["tf:odom"], 2), (None, 2), (["/imu", "tf:wheels"], 0)],
)
def test_truth_that_was_an_input_is_refused(run_pt3, tmp_path, motion_inputs, expected_status):
    odometry = (
        {"header": make_header(r.stamp_ns, "odom"), "pose": {"pose": messages.make_pose(r.pose)}}
        for r in make_records()
    )
    bag = write_bag(tmp_path / "bag", [(topics.WHEEL_ODOMETRY, message) for message in odometry])
    run = write_run(tmp_path / "run", make_records(), path=str(bag), motion_inputs=motion_inputs)
    for name in ("/odom", f"{shutil.copytree(bag, tmp_path / 'copy')}:/odom"):
        status, output = run_pt3("eval", run, "--truth", name)
        assert (status, "--odom none" in output) == (expected_status, bool(expected_status))


def test_class_names_match_in_any_case_and_unknown_ones_are_listed(run_pt3, run_eval, tmp_path):
    run, truth = write_run(tmp_path / "run", make_records()), tmp_path / "truth.jsonl"
    text = write_true_boxes(truth, make_records()).read_text()
    truth.write_text(text.replace('"car"', '"CAR"'))
    assert run_eval(run, "--truth", truth)["car"]["AP"] == 1
    truth.write_text(text.replace('"car"', '"Auto"').replace('"pedestrian"', '"walker"'))
    status, output = run_pt3("eval", run, "--truth", truth)
    assert (status, "Its classes are: Auto, walker" in output) == (2, True)


def test_boxes_in_an_output_frame_are_read_in_the_scan_frame(tmp_path):
    (record,) = make_records(1)
    record.output = "map", make_yaw_transform(np.pi / 2, (100, 0, 0))
    run = write_run(tmp_path / "run", [record])
    stored = json.loads((run / "boxes.jsonl").read_text())
    assert stored["frame"] == "map"
    assert stored["boxes"][0]["center"] == pytest.approx([100, 10, 0])
    assert stored["boxes"][0]["yaw"] == pytest.approx(0.3 + np.pi / 2)
    (actual,) = run_files.read_run(run)
    assert actual.boxes[0].values == pytest.approx(record.boxes[0].values, abs=1e-6)
