"""`pt3 eval` on a bag that recorded the output topics of our nodes or of another system."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pt3_perception.core.errors import InputError
from pt3_perception.evaluation.runs.pairing import (
    PairedSource,
    ScanSequence,
    merge_records,
    pair_source,
)
from pt3_perception.evaluation.runs.scoring import score_records
from pt3_perception.evaluation.runs.sources import find_truth_topics
from pt3_perception.evaluation.runs.summary import RunSummary
from pt3_perception.evaluation.runs.truth_inputs import require_independent_truth
from pt3_perception.evaluation.scorer import OutputType
from pt3_perception.io.bags.reader import Bag, decode_record, open_bag
from pt3_perception.io.clouds.cloud import get_stamp_ns
from pt3_perception.io.datasets.index import LABEL_FIELDS
from pt3_perception.io.results import run_files
from pt3_perception.io.results.recorded_topics import (
    find_output_topics,
    read_topic_source,
    require_result_topic,
)
from pt3_perception.io.results.scan_record import ScanRecord
from pt3_perception.io.ros import topics
from pt3_perception.report.sampler import ReportSampler

_MAX_POSE_INTERVAL = 0.15  # seconds; a longer one spans a dropped scan, so it is not interpolated
_MESSAGE_OUTPUTS: dict[str, OutputType] = {
    topics.POINTS.message_type: "labels",
    topics.DETECTIONS.message_type: "boxes",
}


def score_recorded_outputs(
    path: Path,
    system_topics: Sequence[str],
    truth: Sequence[str],
    input_topic: str | None,
    label_set: str | None,
) -> tuple[dict[str, Any], ReportSampler]:
    """Return a summary like a run's, with its `scores`. `input_topic` has the system's scans."""
    with open_bag(path) as bag:
        system_topics = ["/" + name.lstrip("/") for name in system_topics] or find_output_topics(
            bag
        )
        if not system_topics:
            raise InputError(
                f"{path} has none of our outputs: name a system's topics with --system"
            )
        for name in find_truth_topics(truth, path).intersection(system_topics):
            raise InputError(f"{name} is both the truth and a topic of the system that is scored")
        input_topic = _select_input_topic(bag, input_topic, (*system_topics, *truth))
        for name in system_topics:
            require_result_topic(bag, name)
        stamps, receive_times, frame = [], [], ""
        for bag_record in bag.read_records([input_topic or system_topics[0]]):
            message = decode_record(bag_record)
            stamps.append(get_stamp_ns(message))
            receive_times.append(bag_record.time_ns if input_topic else None)
            frame = frame or message.header.frame_id.lstrip("/")
        scans = ScanSequence(path, frame, stamps)
        sources = {
            name: pair_source(
                read_topic_source(bag, name, frame, label_set, is_truth=False),
                scans,
                _MAX_POSE_INTERVAL,
            )
            for name in system_topics
        }
        if (
            run := path.resolve().parent / run_files.SUMMARY
        ).is_file() and path.name == run_files.BAG:
            require_independent_truth(run_files.read_summary(run.parent), truth)
            scans = scans._replace(has_invented_stamps=run_files.has_invented_stamps(run.parent))
        message_types = {name: bag.message_types[name] for name in system_topics}
        outputs = {_MESSAGE_OUTPUTS.get(name, "poses") for name in message_types.values()}
        summary = RunSummary(str(path), message_types)
        records = _iterate_records(
            zip(stamps, receive_times, strict=True), sources, summary, has_poses="poses" in outputs
        )
        scores, sampler, _ = score_records(records, scans, outputs, truth, label_set)
    return summary.to_dict(is_replay=False) | {"scores": scores}, sampler


def _select_input_topic(
    bag: Bag, requested_topic: str | None, excluded_topics: Collection[str]
) -> str | None:
    """`requested_topic`, or the unlabeled cloud topic; None if the input was not recorded."""
    candidates = [
        name
        for name in bag.find_topics_of_type(topics.INPUT)
        if name not in excluded_topics
        and not topics.is_output_topic(name, bag.message_types)
        and not _has_label_field(bag, name)
    ]
    if not (requested_topic or candidates):
        return None
    only_candidate = candidates[0] if len(candidates) == 1 else None
    return bag.select_cloud_topic(requested_topic or only_candidate)


def _has_label_field(bag: Bag, topic: str) -> bool:
    fields = decode_record(next(bag.read_records([topic]))).fields
    return any(field.name.lower() in LABEL_FIELDS for field in fields)


def _iterate_records(
    scan_times: Iterable[tuple[int, int | None]],
    sources: dict[str, PairedSource],
    summary: RunSummary,
    *,
    has_poses: bool,
) -> Iterator[ScanRecord]:
    """Yield the merged outputs for each (stamp, receive time) in ns, and add them to `summary`."""
    for stamp_ns, received_ns in scan_times:
        matches = {topic: next(source.records, None) for topic, source in sources.items()}
        record = merge_records(stamp_ns, matches.values())
        record.problems = [
            f"no message on {topic}" for topic, match in matches.items() if not match
        ]
        record.is_used, record.odometry = any(matches.values()), record.pose
        if has_poses:
            record.state = "lost" if record.pose is None else "tracking"
        if received_ns is not None:
            latencies = {
                topic: (match.recorded_ns - received_ns) / 1e6
                for topic, match in matches.items()
                if match and match.recorded_ns
            }
            record.milliseconds = latencies | {"all": max(latencies.values())} if latencies else {}
        record.measures = summary.add(record)[0]
        yield record
