"""Writers for simulated data: a training set, or a bag with its ground truth."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from pt3_perception.io.bags.writer import BagWriter
from pt3_perception.io.clouds.cloud import Cloud
from pt3_perception.io.datasets.index import serialize_boxes
from pt3_perception.io.output_files import prepare_output_directory
from pt3_perception.io.ros.topics import INPUT
from pt3_perception.io.trajectories import format_tum_line
from pt3_perception.simulation.drive import SimulatedFrame
from pt3_perception.simulation.sensor import Sensor
from pt3_perception.simulation.training_scans import generate_scans


def write_training_set(output_directory: Path, scene_count: int, seed: int) -> Iterator[None]:
    """Write eight scans from each of `scene_count` scenes. Yields after each scene."""
    prepare_output_directory(output_directory, "index")
    rng = np.random.default_rng(seed)
    for _ in range(scene_count):
        scene_seed = int(rng.integers(10**6, 10**9))
        for scan_index, (sensor_name, frame) in enumerate(generate_scans(scene_seed)):
            _write_sample(output_directory, f"street-{scene_seed}", scan_index, frame, sensor_name)
        yield


def write_drive(
    output_directory: Path, frames: Iterable[SimulatedFrame], sensor: Sensor
) -> Iterator[None]:
    """Write a bag, and its ground truth as a run's files and an index. Yields after each scan."""
    prepare_output_directory(
        output_directory, "drive.bag2", "poses.tum", "boxes.jsonl", "drive", "index"
    )
    with (
        closing(BagWriter(output_directory / "drive.bag2")) as bag,
        (output_directory / "poses.tum").open("x") as poses,
        (output_directory / "boxes.jsonl").open("x") as boxes,
    ):
        for scan_index, frame in enumerate(frames):
            stamp_ns = frame.scan.stamp_ns
            bag.write(INPUT, stamp_ns, Cloud.from_scan(frame.scan).to_message())
            print(format_tum_line(stamp_ns, frame.pose), file=poses)
            rows = serialize_boxes(frame.boxes, points=frame.box_point_counts)
            line = {
                "stamp_ns": stamp_ns,
                "frame": frame.scan.frame,
                "boxed_area": "all",
                "boxes": rows,
            }
            print(json.dumps(line), file=boxes)
            _write_sample(output_directory, "drive", scan_index, frame, f"{sensor.beams} beams")
            yield


def _write_sample(
    output_directory: Path,
    scene_name: str,
    scan_index: int,
    frame: SimulatedFrame,
    sensor_name: str,
) -> None:
    """Write one scan and its labels, and append its row to `index/simulated.jsonl`."""
    name = f"{scene_name}/{scan_index:06d}"
    for directory in (scene_name, "index"):
        (output_directory / directory).mkdir(parents=True, exist_ok=True)
    assert frame.scan.intensity is not None
    np.column_stack([frame.scan.xyz, frame.scan.intensity]).tofile(output_directory / f"{name}.bin")
    frame.labels.astype("<u4").tofile(output_directory / f"{name}.label")
    row = {
        "id": name,
        "dataset": "simulated",
        "sensor": sensor_name,
        "place": scene_name,
        "scan": f"{name}.bin",
        "labels": f"{name}.label",
        "label_set": "pt3",
        "boxes": serialize_boxes(frame.boxes, points=frame.box_point_counts),
        "boxed_area": "all",
        "pose": frame.pose.tolist(),
    }
    with (output_directory / "index/simulated.jsonl").open("a") as index:
        print(json.dumps(row), file=index)
