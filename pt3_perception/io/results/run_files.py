"""The output directory of `pt3 run` (docs/recordings.md): formatting and reading its files."""

from __future__ import annotations

import json
import zlib
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.io.bags.reader import Bag, decode_record, is_bag, open_bag
from pt3_perception.io.clouds.cloud import Cloud
from pt3_perception.io.clouds.files import translate_read_errors
from pt3_perception.io.datasets.frame_boxes import FrameBoxes
from pt3_perception.io.datasets.index import iterate_index
from pt3_perception.io.recording import FILE_PERIOD_NS
from pt3_perception.io.results.point_masks import SubsetReader
from pt3_perception.io.results.recorded_topics import read_labeled_clouds
from pt3_perception.io.results.scan_record import ScanRecord
from pt3_perception.io.results.scene import Scene, format_scene, parse_scene
from pt3_perception.io.ros import topics
from pt3_perception.io.trajectories import (
    format_tum_line,
    parse_pose_values,
    read_tum,
    to_pose_values,
)

FORMAT_VERSION = 1
BAG, SUMMARY, REPORT = "result", "summary.json", "report.html"
POSES, BOXES, SCENE, SCANS = LINE_FILES = "poses.tum", "boxes.jsonl", "scene.jsonl", "scans.jsonl"
CHECKPOINT = "unfinished.zip"
FILES = (BAG, *LINE_FILES, SUMMARY, REPORT)
_BOX_FIELDS = {"name", "score", "center", "size", "yaw", "track", "velocity"}


def format_lines(record: ScanRecord, measures: dict[str, float]) -> dict[str, str]:
    """Return the text that one scan appends to each of `LINE_FILES`, by file name."""
    header, odometry = {"stamp_ns": record.stamp_ns, "frame": record.frame or None}, record.odometry
    labels = record.labels
    boxes, box_header = record.boxes or [], dict[str, object](header)
    if record.output:
        box_header["frame"], output_from_scan = record.output
        box_header["from_scan"] = to_pose_values(output_from_scan)
        boxes = [box.transform(output_from_scan, up=output_from_scan[2, :3]) for box in boxes]
    rows = [box.model_dump(include=_BOX_FIELDS, by_alias=True) for box in boxes]
    scan = {
        "used": record.is_used,
        "labelled": labels is not None,
        "label_checksum": labels.compute_checksum()
        if labels and labels.ground is not None
        else None,
        "state": record.state,
        "problems": record.problems,
        "odometry": None if odometry is None else to_pose_values(odometry),
        "measures": measures,
    }
    pose_line = ""
    if record.state == "tracking" and record.pose is not None and record.stamp_ns is not None:
        pose_line = format_tum_line(record.stamp_ns, record.pose) + "\n"
    return {
        POSES: pose_line,
        BOXES: json.dumps(box_header | {"boxes": None if record.boxes is None else rows}) + "\n",
        SCENE: format_scene(record.scene) + "\n",
        SCANS: json.dumps(header | scan) + "\n",
    }


def is_run(directory: Path) -> bool:
    """Whether `directory` holds the output of a run or a batch of runs, finished or not."""
    return (directory / SUMMARY).is_file() or (directory / SCANS).is_file()


def read_summary(directory: Path) -> dict[str, Any]:
    if not (directory / SUMMARY).is_file():
        hint = (
            ": it was killed; repeat the `pt3 run` command to resume" if is_run(directory) else ""
        )
        raise InputError(f"{directory} is not the directory of a finished run{hint}")
    try:
        summary: dict[str, Any] = json.loads((directory / SUMMARY).read_bytes())
        if summary["format"] != FORMAT_VERSION:
            raise InputError(f"{directory} has results format {summary['format']}: upgrade pt3")
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
        raise InputError(
            f"{directory / SUMMARY} was not written by `pt3 run`, or is damaged. Repeat the run"
        ) from error
    return summary


def _read_scenes(directory: Path) -> Iterator[Scene]:
    """Yields nothing for a run of 0.1.0, which stored none."""
    if (path := directory / SCENE).exists():
        try:
            with path.open() as lines:
                yield from map(parse_scene, lines)
        except (KeyError, TypeError, ValueError, zlib.error) as error:
            raise InputError(f"{path} is damaged. Remove it to read the run without it") from error


def read_map_points(directory: Path) -> Array | None:
    """(N, 3) sample of the map, as the localizer last published it; None if it published none."""
    with open_bag(directory / BAG) as bag:
        records = deque(bag.read_records([topics.MAP.name]), maxlen=1)
        return Cloud.from_message(decode_record(records[0])).scan.xyz if records else None


def read_scan_rows(directory: Path) -> Iterator[dict[str, Any]]:
    """Yield each line of `scans.jsonl`."""
    with translate_read_errors(directory / SCANS), (directory / SCANS).open() as lines:
        yield from map(json.loads, lines)


def read_stamps(directory: Path) -> tuple[list[int | None], str]:
    """Return every scan's `stamp_ns`, and the first non-empty frame."""
    stamps, frame = [], ""
    for row in read_scan_rows(directory):
        stamps.append(row["stamp_ns"])
        frame = frame or row["frame"]
    return stamps, frame or ""


def has_invented_stamps(directory: Path) -> bool:
    """Whether the run's input had no stamps. 0.1.0 did not record that, so its stamps decide."""
    summary = read_summary(directory)
    if "stamps_invented" in summary:
        return bool(summary["stamps_invented"])
    stamps = read_stamps(directory)[0]
    is_regular = all(stamp in (None, i * FILE_PERIOD_NS) for i, stamp in enumerate(stamps))
    return is_regular and not is_bag(Path(summary["path"]))


def read_run(directory: Path, *, with_masks: bool = False) -> Iterator[ScanRecord]:
    """Yield a run's scans. They have points and labels only if `result/` has labeled clouds.

    `with_masks` also reads `ground` and `obstacles` of the labels. Raises InputError if a file
    holds fewer scans than the summary counts.
    """
    summary, scan_count = read_summary(directory), 0
    poses = iter(read_tum(directory / POSES)[1] if summary["localizer"].get("tracking") else ())
    with open_bag(directory / BAG) as bag:
        clouds = _read_clouds(bag, with_masks=with_masks)
        box_rows, scenes = iterate_index(directory / BOXES, FrameBoxes), _read_scenes(directory)
        for row, box_row in zip(read_scan_rows(directory), box_rows, strict=False):
            has_cloud = row["labelled"] and summary["clouds"]
            record = next(clouds, None) if has_cloud else ScanRecord(row["stamp_ns"])
            pose = next(poses, None) if row["state"] == "tracking" else None
            if record is None or (pose is None and row["state"] == "tracking"):
                break
            record.frame, record.boxes = row["frame"] or "", box_row.read_scan_boxes()
            record.state, record.problems, record.pose = row["state"], row["problems"], pose
            record.is_used, record.measures = row["used"], row["measures"]
            record.label_checksum, record.scene = row.get("label_checksum"), next(scenes, Scene())
            record.has_unstored_labels = row["labelled"] and not has_cloud
            if row["odometry"]:
                record.odometry = parse_pose_values(row["odometry"])
            if box_row.from_scan:
                record.output = str(box_row.frame), parse_pose_values(box_row.from_scan)
            scan_count += 1
            yield record
    if scan_count < summary["scans"] and not summary["stopped"]:
        raise InputError(
            f"{directory} is damaged: its files hold {scan_count} of {summary['scans']} scans"
        )


def _read_clouds(bag: Bag, *, with_masks: bool) -> Iterator[ScanRecord]:
    if not bag.message_counts[topics.POINTS.name]:
        return
    mask_topics = (topics.GROUND, topics.OBSTACLES) if with_masks else ()
    readers = [SubsetReader(bag, topic.name) for topic in mask_topics]
    for record in read_labeled_clouds(bag, topics.POINTS.name, "", None, is_truth=False):
        if readers and record.labels:
            ground, obstacles = (reader.read_mask(record) for reader in readers)
            if ground is not None and obstacles is not None:
                record.labels = record.labels._replace(ground=ground, obstacles=obstacles)
        yield record
