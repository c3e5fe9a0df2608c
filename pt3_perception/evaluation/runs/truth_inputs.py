"""Refuses to score a run against a topic that was one of its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pt3_perception.core.errors import InputError
from pt3_perception.evaluation.runs.sources import find_truth_topics, locate_source
from pt3_perception.io.bags.reader import Bag, decode_record, open_bag
from pt3_perception.io.results.recorded_topics import POSE_TYPES
from pt3_perception.io.ros import topics


def require_independent_truth(summary: dict[str, Any], truth: Sequence[str]) -> None:
    """Raise InputError if the run that `summary` describes took its motion from `truth`."""
    input_path = Path(summary["path"])
    for name in truth:
        for topic in find_truth_topics([name], input_path):
            with open_bag(locate_source(name, input_path).path) as bag:
                if bag.message_types.get(topic) not in POSE_TYPES or not bag.message_counts[topic]:
                    continue
                inputs = summary.get("motion_inputs")
                inputs = _find_unrecorded_inputs(bag) if inputs is None else inputs
                frame = decode_record(next(bag.read_records([topic]))).header.frame_id.lstrip("/")
            if topic in inputs or f"tf:{frame}" in inputs:
                source = "it" if topic in inputs else f"the TF from its frame {frame}"
                raise InputError(
                    f"the truth {topic} cannot score this run, which used {source} as odometry. "
                    f"Repeat `pt3 run` with `--truth {topic}` or `--odom none`"
                )


def _find_unrecorded_inputs(bag: Bag) -> list[str]:
    """The odometry topic that 0.1.0 selected, which its `summary.json` does not name."""
    names = [
        name
        for name in bag.find_topics_of_type(topics.WHEEL_ODOMETRY)
        if not topics.is_output_topic(name, bag.message_types)
    ]
    conventional_names = [name for name in names if name.removesuffix("/data").endswith("/odom")]
    return next((group for group in (names, conventional_names) if len(group) == 1), [])
