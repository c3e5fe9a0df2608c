"""Run directories with chosen contents, written without the networks."""

import json
import re
from contextlib import closing

import numpy as np

import pt3_perception as pt3
from pt3_perception.core.classes import POINT_CLASSES
from pt3_perception.core.poses import make_yaw_transform
from pt3_perception.evaluation.runs.summary import RunSummary
from pt3_perception.io.bags.writer import BagWriter
from pt3_perception.io.clouds.cloud import Cloud, make_header
from pt3_perception.io.datasets.index import Box
from pt3_perception.io.results import run_files
from pt3_perception.io.results.scan_record import PointLabels, ScanRecord
from pt3_perception.io.ros import messages, topics

START_NS, PERIOD_NS, POINT_COUNT = 1_700_000_000 * 10**9, 10**8, 300


def make_box(x, y=0.0, name="car", **overrides):
    values = {"class": name, "center": (x, y, 0), "size": (4, 2, 2), "yaw": 0.3}
    return Box.model_validate(values | overrides)


def make_labels(ids, class_names=POINT_CLASSES):
    return PointLabels(ids, class_names, np.ones(len(ids), np.float32), ids < 3, ids >= 3)


def make_records(scan_count=6):
    """Scans with a car ahead that moves 3 m a scan, and a pedestrian behind. Both have points."""
    records = []
    for index in range(scan_count):
        rng = np.random.default_rng(index)
        boxes = [make_box(10 + 3 * index, track=1), make_box(-8, 3, "pedestrian", track=2)]
        xyz = rng.uniform(-20, 20, (POINT_COUNT, 3))
        xyz[:40] = np.repeat([box.center for box in boxes], 20, 0) + rng.uniform(-0.5, 0.5, (40, 3))
        labels = make_labels(rng.integers(len(POINT_CLASSES), size=POINT_COUNT, dtype=np.uint8))
        pose = make_yaw_transform(0.05 * index, (index, 0.1 * index**2, 0))
        stamp_ns = START_NS + index * PERIOD_NS
        record = ScanRecord(stamp_ns, "lidar", xyz.astype(np.float32), labels, boxes)
        record.pose, record.odometry, record.state = pose, pose, "tracking"
        record.intensity = rng.random(POINT_COUNT, np.float32)
        records.append(record)
    return records


def write_run(directory, records, make_messages=lambda _: (), point_fields=None, **summary_values):
    """`make_messages(record)` gives more (topic, message); `point_fields` more cloud fields."""
    stages = dict.fromkeys(("segmenter", "detector", "localizer"), "synthetic")
    summary, lines = RunSummary("input", stages), dict.fromkeys(run_files.LINE_FILES, "")
    values = {"path": str(directory / "absent"), "clouds": True, "motion_inputs": []}
    values |= {"stamps_invented": False} | summary_values
    directory.mkdir(parents=True)
    with closing(BagWriter(directory / run_files.BAG)) as bag:
        label_info = messages.make_label_info(make_header(0, ""), records[0].labels.class_names)
        bag.write(topics.CLASSES, 0, label_info)
        time_ns = 0
        for record in records:
            time_ns = max(time_ns, record.stamp_ns)
            for name, line in run_files.format_lines(record, summary.add(record)[0]).items():
                lines[name] += line
            clouds = _make_clouds(record, point_fields or {}) if values["clouds"] else ()
            for topic, message in (*clouds, *make_messages(record)):
                bag.write(topic, time_ns, message)
    for name, text in lines.items():
        (directory / name).write_text(text)
    (directory / run_files.SUMMARY).write_text(json.dumps(summary.to_dict() | values))
    return directory


def _make_clouds(record, point_fields):
    cloud = Cloud.from_scan(pt3.Scan(record.xyz, record.intensity, record.stamp_ns, record.frame))
    labels = record.labels
    labeled = cloud.with_fields(label=labels.ids, confidence=labels.confidence, **point_fields)
    yield topics.POINTS, labeled.to_message()
    yield topics.GROUND, cloud.select(labels.ground).to_message()
    yield topics.OBSTACLES, cloud.select(labels.obstacles).to_message()


def read_page_data(path):
    """The JSON that the viewer of the report at `path` draws."""
    return json.loads(re.search('<script id="data"[^>]*>(.*?)</script>', path.read_text())[1])


def write_true_boxes(path, records, **row_values):
    rows = (
        {
            "stamp_ns": record.stamp_ns,
            "boxes": [box.model_dump(by_alias=True, exclude_unset=True) for box in record.boxes],
        }
        for record in records
    )
    path.write_text("".join(json.dumps(row | row_values) + "\n" for row in rows))
    return path
