"""Opens labels, boxes or poses from a file, a dataset or a bag's topic."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pt3_perception.core.errors import InputError
from pt3_perception.io.bags.reader import is_bag, open_bag
from pt3_perception.io.datasets.frame_boxes import read_frame_boxes
from pt3_perception.io.datasets.index import DatasetSample
from pt3_perception.io.datasets.label_set_selection import apply_default_label_set
from pt3_perception.io.datasets.layouts import open_datasets
from pt3_perception.io.results import run_files
from pt3_perception.io.results.recorded_topics import read_topic_source
from pt3_perception.io.results.scan_record import PointLabels, RecordSource, ScanRecord
from pt3_perception.io.text_files import open_text
from pt3_perception.io.trajectories import Trajectory
from pt3_perception.io.trajectory_files import read_trajectory

_TOPIC_PATTERN = r"(?:/[A-Za-z_]\w*)+"


class SourceLocation(NamedTuple):
    path: Path
    topic: str | None = None
    """If set, `path` is a bag."""


def locate_source(name: str, bag: Path) -> SourceLocation:
    """`name` is a path, `BAG:/topic`, or a topic of `bag`. `{bag}` in it stands for `bag`."""
    path = Path(name.replace("{bag}", str(bag))).expanduser()
    if match := re.fullmatch(f"(.+):({_TOPIC_PATTERN})", str(path)):
        if not is_bag(Path(match[1])):
            raise InputError(f"{match[1]} is not a bag")
        return SourceLocation(Path(match[1]), match[2])
    if not path.exists():
        if re.fullmatch(_TOPIC_PATTERN, name) and is_bag(bag):
            return SourceLocation(bag, name)
        raise InputError(f"{path} does not exist, and is not a topic of a bag")
    if is_bag(path):
        raise InputError(f"{path} is a bag: specify its topic, as in {path}:/topic")
    return SourceLocation(path)


def find_truth_topics(truth: Iterable[str], bag: Path) -> set[str]:
    """The topics that `truth` names in `bag` or in a copy of it, none of which may be an input."""
    locations = (locate_source(name, bag) for name in truth)
    return {topic for path, topic in locations if topic and _is_same_recording(path, bag, topic)}


def _is_same_recording(path: Path, bag: Path, topic: str) -> bool:
    """Whether the bag `path` has the `topic` of `bag`. Assumed if `bag` has since been moved."""
    if not bag.exists() or path.samefile(bag):
        return True
    if not is_bag(bag):
        return False
    with open_bag(path) as first, open_bag(bag) as second:
        records = [next(each.read_records([topic]), None) for each in (first, second)]
    return len({record and record.data for record in records}) == 1


def open_source(
    name: str, bag: Path, frame: str, label_set: str | None, stack: ExitStack
) -> RecordSource:
    """Open `name`, as `locate_source` reads it, for the scans of `bag`, which are in `frame`."""
    path, topic = locate_source(name, bag)
    if topic:
        truth_bag = stack.enter_context(open_bag(path))
        return read_topic_source(truth_bag, topic, frame, label_set, is_truth=True)
    if path.is_file() and not _is_dataset_file(path):
        source = _open_boxes(path) if _is_json_lines(path) else _open_trajectory(path)
        return _drop_invented_stamps(source, path)
    samples = stack.enter_context(open_datasets([path]))
    if label_set:
        apply_default_label_set(samples, label_set)
    return RecordSource(
        str(path),
        [sample.stamp_ns for sample in samples],
        (partial(_read_true_record, sample) for sample in samples),
        samples=samples,
    )


def _read_first_line(path: Path) -> str:
    with open_text(path) as file:
        return next(filter(str.strip, iter(partial(file.readline, 2**24), "")), "").lstrip()


def _is_json_lines(path: Path) -> bool:
    return ".json" in path.suffix or _read_first_line(path).startswith("{")


def _is_dataset_file(path: Path) -> bool:
    """Whether `path` is an index, or a single labeled cloud."""
    is_cloud = path.suffix.lower() in (".pcd", ".ply")
    return is_cloud or bool(re.search(r'"scan"\s*:', _read_first_line(path)))


def _open_boxes(path: Path) -> RecordSource:
    stamps, rows = read_frame_boxes(path)
    loaders = (
        partial(ScanRecord, row.stamp_ns, boxes=row.boxes, boxed_area=row.area) for row in rows
    )
    return RecordSource(str(path), stamps, loaders)


def _open_trajectory(path: Path) -> RecordSource:
    return RecordSource(str(path), trajectory=read_trajectory(path))


def _drop_invented_stamps(source: RecordSource, path: Path) -> RecordSource:
    """The files of another run have stamps of no clock, if its input had none."""
    is_run_file = path.name in run_files.LINE_FILES and (path.parent / run_files.SCANS).is_file()
    if not (is_run_file and run_files.has_invented_stamps(path.parent)):
        return source
    if source.trajectory:
        return source._replace(trajectory=Trajectory(None, source.trajectory.poses))
    return source._replace(stamps=[None] * len(source.stamps))


def _read_true_record(sample: DatasetSample) -> ScanRecord:
    record = ScanRecord(sample.stamp_ns, boxes=sample.boxes, boxed_area=sample.area)
    if sample.source_scan_index is None:  # the poses of an export are our own odometry
        record.pose = sample.read_pose()
    if sample.labels or sample.boxes:
        record.xyz = sample.read_scan().xyz
        if sample.labels:
            ids = sample.read_labels(len(record.xyz))
            record.labels = PointLabels.from_true_ids(ids, sample.label_set)
    return record
