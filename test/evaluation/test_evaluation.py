"""`pt3 eval` and `compare` on runs and on recorded topics, and their reports."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest
from support import BASE_FROM_LIDAR, make_tf_link, read_json_lines, write_bag, write_ideal_outputs
from synthetic_runs import read_page_data

from pt3_perception.cli.main import main
from pt3_perception.core.poses import invert_transform
from pt3_perception.io.bags.reader import open_bag
from pt3_perception.io.bags.writer import BagWriter
from pt3_perception.io.clouds.cloud import Cloud
from pt3_perception.io.ros import topics

DRIVE_NAME = "<img src=x onerror=alert(1)> & é"
SMALL_DRIVE_OPTIONS = (
    "--scans",
    "10",
    "--seed",
    "7",
    "--sensor.beams",
    "32",
    "--sensor.columns",
    "900",
)


def run_successfully(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(list(map(str, arguments)))
    assert not exit_info.value.code


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    """A simulated drive, its run `a`, and its run `b` with worse settings."""
    runs_directory = tmp_path_factory.mktemp("runs")
    run_successfully("simulate", "--out", runs_directory / DRIVE_NAME, *SMALL_DRIVE_OPTIONS)
    (runs_directory / "worse.yaml").write_text(
        "detector: {min_score: 0.85}\nsegmenter: {normalize: false}"
    )
    run_successfully(
        "run", runs_directory / DRIVE_NAME / "drive.bag2", "--out", runs_directory / "a"
    )
    run_successfully(
        "run",
        runs_directory / DRIVE_NAME / "drive.bag2",
        "--out",
        runs_directory / "b",
        "--config",
        runs_directory / "worse.yaml",
    )
    return runs_directory


def test_scores_are_equal_for_all_truth_formats(run_eval, runs_directory, tmp_path):
    drive = runs_directory / DRIVE_NAME
    index_scores = run_eval(runs_directory / "a", "--truth", drive / "index/simulated.jsonl")
    assert index_scores["labels"]["mIoU"] > 50 < index_scores["labels, 0 to 10 m"]["road"]
    assert index_scores["poses"]["ATE (m)"] < 0.05
    assert index_scores["car tracks"]["IDF1"] > 0.6
    assert index_scores["with no truth"]["time tracked (%)"] == 100
    file_scores = run_eval(
        runs_directory / "a", "--truth", "{bag}/../poses.tum", drive / "boxes.jsonl"
    )
    assert file_scores["car tracks"] == index_scores["car tracks"]
    assert file_scores["poses"] == pytest.approx(index_scores["poses"], abs=1e-4)

    for name in ("velodyne", "labels"):  # SemanticKITTI's layout, with the simulator's ids
        (tmp_path / "00" / name).mkdir(parents=True)
    for path in (drive / "drive").iterdir():
        shutil.copy(path, tmp_path / "00" / ("labels" if path.suffix == ".label" else "velodyne"))
    poses = [
        (row["pose"] @ BASE_FROM_LIDAR)[:3].ravel()
        for row in read_json_lines(drive / "index/simulated.jsonl")
    ]
    np.savetxt(tmp_path / "00/poses.txt", poses)
    (tmp_path / "00/calib.txt").write_text(
        f"Tr: {' '.join(map(str, invert_transform(BASE_FROM_LIDAR)[:3].ravel()))}"
    )
    kitti_scores = run_eval(runs_directory / "a", "--truth", tmp_path / "00", "--label-set", "pt3")
    assert kitti_scores["labels"] == index_scores["labels"]
    assert kitti_scores["poses"] == pytest.approx(index_scores["poses"])


def test_eval_scores_system_topics_against_truth_topics(run_pt3, run_eval, tmp_path, frames):
    path = tmp_path / "bag"
    with closing(BagWriter(path)) as bag:
        bag.write(
            topics.TF_STATIC,
            0,
            {"transforms": [make_tf_link(0, "base_link", "lidar", BASE_FROM_LIDAR)]},
        )
        for scan_index, frame in enumerate(frames[:10]):
            bag.write(topics.INPUT, frame.scan.stamp_ns, Cloud.from_scan(frame.scan).to_message())
            write_ideal_outputs(bag, "/truth", frame, 0)
            if scan_index != 4:
                write_ideal_outputs(bag, "/system", frame, 30 * 10**6, slice(None, None, -1))
    system, truth = (
        [f"{namespace}/{n}" for n in ("points", "detections", "odometry")]
        for namespace in ("/system", "/truth")
    )
    assert "--label-set" in run_pt3("eval", path, "--system", *system)[1]
    assert "use one of" in run_pt3("eval", path, "--system", "/absent")[1]
    actual = run_eval(path, "--system", *system, "--truth", *truth, "--label-set", "pt3")
    assert actual["labels"]["road"] == pytest.approx(90, abs=1)
    assert actual["car tracks"]["MOTA"] == pytest.approx(0.9, abs=0.03)
    assert actual["car"]["centre error (m)"] < 1e-6 > actual["poses"]["ATE (m)"]
    assert actual["poses"]["tracked (%)"] == 90
    assert actual["with no truth"]["latency (ms)"] == 30
    assert actual["with no truth"]["scans with no result"] == 1

    arguments = (
        "run",
        path,
        "--topic",
        "/points",
        "--out",
        tmp_path / "out",
        "--label-set",
        "pt3",
        "--truth",
    )
    assert run_pt3(*arguments, "/mistyped")[0] == 2
    assert not (tmp_path / "out").exists()
    assert run_pt3(*arguments, *truth)[0] == 0
    run_scores = json.loads((tmp_path / "out/summary.json").read_text())["scores"]
    assert run_scores["labels"]["road"] > 80 > 0.05 > run_scores["poses"]["worst drift (m)"]
    assert run_scores["car"]["AP"] > 0.6


def test_truth_without_common_clock_is_matched_in_order(
    run_pt3, run_eval, runs_directory, tmp_path
):
    rows = np.loadtxt(runs_directory / DRIVE_NAME / "poses.tum")
    rows[:, 0] = 0.13 * np.arange(len(rows))
    np.savetxt(tmp_path / "truth.tum", rows)
    assert (
        run_pt3(
            "run", runs_directory / DRIVE_NAME / "drive", "--out", tmp_path / "out", "--no-clouds"
        )[0]
        == 0
    )
    assert run_eval(tmp_path / "out", "--truth", tmp_path / "truth.tum")["poses"]["ATE (m)"] < 0.05
    with open_bag(tmp_path / "out/result") as bag:
        cloud_topics = bag.find_topics_of_type(topics.POINTS)
    assert set(cloud_topics) <= {topics.MAP.name, topics.MAP_PREVIEW.name}


def test_recorded_topics_score_same_as_their_run(run_eval, runs_directory):
    truth = "--truth", runs_directory / DRIVE_NAME / "index/simulated.jsonl"
    run, recorded = (
        run_eval(path, *truth) for path in (runs_directory / "a", runs_directory / "a/result")
    )
    for table in ("labels", "car", "car tracks", "poses"):
        assert recorded[table] == pytest.approx(run[table], abs=1e-4)


def test_fleet_uses_per_bag_truth(run_pt3, runs_directory, tmp_path):
    shutil.copytree(runs_directory / DRIVE_NAME / "drive.bag2", tmp_path / "fleet/monday")
    shutil.copytree(runs_directory / DRIVE_NAME / "drive.bag2", tmp_path / "fleet/no_truth")
    shutil.copy(runs_directory / DRIVE_NAME / "poses.tum", tmp_path / "fleet/monday.tum")
    arguments = (
        "run",
        tmp_path / "fleet",
        "--out",
        tmp_path / "out",
        "--jobs",
        1,
        "--truth",
        "{bag}.tum",
    )
    status, output = run_pt3(*arguments)
    assert status == 2
    assert "no_truth.tum does not exist" in output
    bags = json.loads((tmp_path / "out/summary.json").read_text())["bags"]
    assert bags["monday"]["figures"]["ATE (m)"] < 0.05


def test_eval_rejects_truth_with_other_stamps(run_pt3, runs_directory, tmp_path):
    (tmp_path / "other.tum").write_text("1.0 0 0 0 0 0 0 1\n2.0 1 0 0 0 0 0 1\n")
    status, output = run_pt3("eval", runs_directory / "a", "--truth", tmp_path / "other.tum")
    assert status == 2
    assert "2 entries for 10 scans" in output


def test_compare_enforces_change_and_regression_limits(run_pt3, runs_directory, tmp_path, frames):
    a, b, truth = (
        runs_directory / "a",
        runs_directory / "b",
        ("--truth", runs_directory / DRIVE_NAME / "index/simulated.jsonl"),
    )
    assert run_pt3("compare", a, a, "--labels", 0, "--boxes", 0, "--pose", 0)[0] == 0
    status, output = run_pt3("compare", a, b)
    assert status == 1
    assert all(text in output for text in ("labels changed", "past the limit", "in scan"))
    assert run_pt3("compare", a, b, "--labels", 100, "--boxes", 100)[0] == 0
    status, output = run_pt3("compare", a, b, *truth)
    assert status == 1
    assert "mIoU went from" in output
    assert run_pt3("compare", b, a, *truth, "--points-lost", 5)[0] == 0
    assert (
        run_pt3("run", write_bag(tmp_path / "bag", [frames[0].scan]), "--out", tmp_path / "c")[0]
        == 0
    )
    assert run_pt3("compare", a, tmp_path / "c")[0] == 2


def test_report_of_a_real_run_has_every_output(run_pt3, runs_directory, tmp_path):
    """`test/report` drives the page in a browser; this checks what the pipeline gives it."""
    path, truth = tmp_path / "report.html", runs_directory / DRIVE_NAME / "index/simulated.jsonl"
    assert run_pt3("eval", runs_directory / "b", "--truth", truth, "--report", path)[0] == 0
    assert "detector.min_score: 0.85" in path.read_text()
    assert DRIVE_NAME not in path.read_text()
    own, scored = (
        read_page_data(p)["frames"][-1] for p in (runs_directory / "b/report.html", path)
    )
    assert own["grid"]["values"] == scored["grid"]["values"]
    assert {"class", "ground", "moving", "confidence"} <= set(own["fields"])
    assert set(scored["fields"]) == {*own["fields"], "different"}
    assert {box["source"] for box in own["objects"]} >= {"detected", "unknown"}
    last_record = read_json_lines(runs_directory / "b/boxes.jsonl")[-1]
    assert own["boxCount"] == len(last_record["boxes"])
    assert any(box["isMatched"] for box in scored["objects"])
    assert "The path over the map" in (runs_directory / "b/report.html").read_text()
