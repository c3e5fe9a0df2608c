"""`pt3 run` after a kill, with a full disk, and on many bags concurrently."""

import json
import resource
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from mcap.reader import make_reader
from mcap_ros2.decoder import DecoderFactory
from rosbags.rosbag2 import Reader
from support import read_json_lines, read_messages, write_bag

import pt3_perception as pt3
from pt3_perception.io.bags.reader import find_bags
from pt3_perception.io.clouds.files import write_pcd
from pt3_perception.io.results.run_files import CHECKPOINT
from pt3_perception.io.ros import topics
from pt3_perception.replay import runner as replay
from pt3_perception.runtime.outputs import PipelineOutputs
from pt3_perception.simulation.drive import simulate_drive
from pt3_perception.simulation.sensor import Sensor

PT3_COMMAND = sys.executable, "-m", "pt3_perception"


@pytest.fixture(scope="module")
def scans():
    return [
        f.scan for f in simulate_drive(140, 7, Sensor(beams=16, columns=500, lowest=-18, highest=4))
    ]


def read_bag_messages(directory):
    """Read with rosbags, which relies on the metadata and the indexes."""
    with Reader(directory / "result") as bag:
        bag_messages = [
            (connection.topic, time_ns, bytes(data)) for connection, time_ns, data in bag.messages()
        ]
        assert len(bag_messages) == bag.message_count
    return bag_messages


def read_results(directory):
    rows = read_json_lines(directory / "scans.jsonl")
    for row in rows:
        row["measures"].pop("latency (ms)", None)
    return (
        read_bag_messages(directory),
        rows,
        *((directory / name).read_text() for name in ("poses.tum", "boxes.jsonl")),
    )


def wait_until(process, condition):
    deadline = time.monotonic() + 90
    while not condition():
        if time.monotonic() > deadline or process.poll() is not None:
            process.kill()
            pytest.fail(f"the run exited or timed out first: {process.communicate()[0]}")
        time.sleep(0.005)


def count_lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def test_killed_run_resumes_to_identical_bytes(run_pt3, tmp_path, scans, monkeypatch):
    bag, uninterrupted, killed = (
        write_bag(tmp_path / "bag", scans),
        tmp_path / "uninterrupted",
        tmp_path / "killed",
    )
    assert run_pt3("run", bag, "--out", uninterrupted)[0] == 0
    with subprocess.Popen([*PT3_COMMAND, "run", bag, "--out", killed]) as process:
        wait_until(process, lambda: count_lines(killed / "scans.jsonl") > 103)
        process.kill()
    assert len(read_messages(killed / "result", topics.POINTS)) >= 100
    assert "it was killed" in run_pt3("eval", killed)[1]
    (tmp_path / "other.yaml").write_text("detector: false")
    status, output = run_pt3("run", bag, "--out", killed, "--config", tmp_path / "other.yaml")
    assert status == 2
    assert "unfinished run of another" in output

    begin_calls, begin = [], PipelineOutputs.begin
    monkeypatch.setattr(
        PipelineOutputs, "begin", lambda *arguments: begin_calls.append(1) or begin(*arguments)
    )
    assert "140 of 140 scans used" in run_pt3("run", bag, "--out", killed)[1]
    assert len(begin_calls) == 40
    assert read_results(killed) == read_results(uninterrupted)
    assert not (killed / CHECKPOINT).exists()


@pytest.mark.parametrize("has_map", [False, True])
def test_run_resumes_during_relocalization(run_pt3, tmp_path, frames, monkeypatch, has_map):
    """The clock jumps before the checkpoint, so the localizer is lost and must search."""
    late_scans = [pt3.Scan(f.scan.xyz, stamp_ns=f.scan.stamp_ns + 10**10) for f in frames[9:14]]
    bag = write_bag(tmp_path / "bag", [*(f.scan for f in frames[:9]), *late_scans])
    write_pcd(tmp_path / "map.pcd", frames[6].scan.xyz)
    arguments = "run", bag, *["--map", tmp_path / "map.pcd"] * has_map, "--out"
    monkeypatch.setattr(replay, "CHECKPOINT_INTERVAL", 10)
    assert run_pt3(*arguments, tmp_path / "uninterrupted")[0] == 0
    begin = pt3.Pipeline.begin

    def interrupt_at_scan(pipeline, scan, context):
        if scan.stamp_ns == late_scans[3].stamp_ns:
            raise KeyboardInterrupt
        return begin(pipeline, scan, context)

    with monkeypatch.context() as patch:
        patch.setattr(pt3.Pipeline, "begin", interrupt_at_scan)
        assert run_pt3(*arguments, tmp_path / "interrupted")[0] == 130
    assert len(read_json_lines(tmp_path / "interrupted/boxes.jsonl")) == 12
    assert "Stopped early" in (tmp_path / "interrupted/report.html").read_text()
    assert run_pt3(*arguments, tmp_path / "interrupted")[0] == 0
    assert read_results(tmp_path / "interrupted") == read_results(tmp_path / "uninterrupted")


def test_full_disk_leaves_a_valid_bag_and_a_report(run_pt3, tmp_path, scans, monkeypatch):
    bag, out = write_bag(tmp_path / "bag", scans[:12]), tmp_path / "out"
    usage = shutil.disk_usage(tmp_path)

    def get_disk_usage(_):
        return usage._replace(free=0 if count_lines(out / "scans.jsonl") >= 7 else usage.free)

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", get_disk_usage)
        status, output = run_pt3("run", bag, "--out", out)
    assert status == 2
    assert "No space left" in output
    assert sum(topic == topics.POINTS.name for topic, *_ in read_bag_messages(out)) == 7
    assert "7 of 7 scans used" in (out / "report.html").read_text()
    assert "12 of 12 scans used" in run_pt3("run", bag, "--out", out)[1]


def test_write_error_leaves_completed_scans_readable(run_pt3, tmp_path, scans):
    bag, out = write_bag(tmp_path / "bag", scans[:30]), tmp_path / "out"
    process = subprocess.run(
        [*PT3_COMMAND, "run", bag, "--out", out],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4 * 10**6,) * 2),
        capture_output=True,
        text=True,
    )
    assert process.returncode == 2
    assert "Traceback" not in process.stderr
    assert (
        5
        < len(read_messages(out / "result", topics.POINTS))
        <= len(read_json_lines(out / "boxes.jsonl")) + 1
        < 30
    )
    assert run_pt3("eval", out)[0] == 1  # scored, but unfinished


def test_results_decode_with_foxglove_and_rerun(run_pt3, tmp_path, scans):
    out, recording = tmp_path / "out", tmp_path / "run.rrd"
    assert run_pt3("run", write_bag(tmp_path / "bag", scans[:4]), "--out", out)[0] == 0
    with (out / "result/result_0.mcap").open("rb") as file:
        decoded = make_reader(file, decoder_factories=[DecoderFactory()]).iter_decoded_messages()
        last_messages = {channel.topic: message for _, channel, _, message in decoded}
    assert last_messages[topics.POINTS.name].width == len(scans[3])
    assert len(last_messages[topics.DETECTIONS.name].detections) == len(
        read_json_lines(out / "boxes.jsonl")[3]["boxes"]
    )
    assert run_pt3("export", out, "--out", recording)[0] == 0
    rerun = sys.executable, "-m", "rerun_cli", "rrd"
    subprocess.run([*rerun, "verify", recording], check=True)
    printed_recording = subprocess.run(
        [*rerun, "print", recording], capture_output=True, text=True
    ).stdout
    assert all(
        name in printed_recording for name in ("/world/sensor/points", "/world/sensor/boxes")
    )


def test_find_bags_distinguishes_bags_from_splits(tmp_path):
    for name in (
        *("split/run_0.mcap", "split/run_1.mcap", "loose/a.mcap", "loose/b_1.db3", "notes/a.txt"),
        *("ros1/x_2020-01-01-10-00-00_0.bag", "ros1/x_2020-01-01-10-05-00_1.bag"),
        *(
            "deep/day/metadata.yaml",
            "out/a/result/result_0.mcap",
            "robots/robot_1.bag",
            "robots/robot_2.bag",
        ),
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert set(find_bags(tmp_path, tmp_path / "out")) == {
        *("split", "ros1", "deep/day", "loose/a.mcap", "loose/b_1.db3"),
        *("robots/robot_1.bag", "robots/robot_2.bag"),
    }
    assert not find_bags(tmp_path / "split", tmp_path / "out")


@pytest.fixture(params=["processes", "ray"])
def worker_options(request, monkeypatch):
    """Command-line options for two workers: local processes, or a local Ray cluster."""
    if request.param == "processes":
        yield "--jobs", "2"
        return
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps Ray on localhost
    pytest.importorskip("ray", reason="Ray is not installed; it has no build for Python 3.15")
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "object_store_memory": 10**8, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        cluster.add_node(**node)
        yield "--ray", cluster.address
    finally:
        cluster.shutdown()


def test_fleet_tolerates_a_corrupt_bag_and_a_killed_worker(
    run_pt3, tmp_path, scans, worker_options
):
    fleet, out = tmp_path / "fleet", tmp_path / "out"
    fleet.mkdir()
    write_bag(fleet / "long", scans)
    write_bag(fleet / "short <b>", scans[:5])
    (fleet / "broken.mcap").write_bytes(b"not a bag")
    command = [*PT3_COMMAND, "run", fleet, "--out", out, *worker_options]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        wait_until(process, lambda: count_lines(out / "long/scans.jsonl") > 2)
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):  # it may have exited
                if str(out / "long/scans.jsonl") in (file.path for file in child.open_files()):
                    child.kill()
        output = process.communicate()[0]
    assert process.returncode == 2, output
    assert "2 of 3 bags finished" in output
    bags = json.loads((out / "summary.json").read_text())["bags"]
    assert (bags["long"]["workers_died"], bags["long"]["figures"]["scans"]) == (1, 140)
    assert (bags["short <b>"]["workers_died"], bags["short <b>"]["error"]) == (0, None)
    page = (out / "report.html").read_text()
    assert all(
        text in page for text in ("broken.mcap: ", "long: its worker died", "short &lt;b&gt;")
    )

    (fleet / "broken.mcap").unlink()
    modification_time_ns = (out / "long/boxes.jsonl").stat().st_mtime_ns
    assert run_pt3("run", fleet, "--out", out)[0] == 0
    assert (out / "long/boxes.jsonl").stat().st_mtime_ns == modification_time_ns
    assert "2 of 2 bags are within the limits" in run_pt3("compare", out, out)[1]
    assert "label flicker" in run_pt3("eval", out)[1]
