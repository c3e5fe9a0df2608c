"""`pt3.read_recording`: the input layer for Python."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from pt3_perception.core.context import Context
from pt3_perception.core.errors import InputError
from pt3_perception.core.scan import Scan
from pt3_perception.io.config import read_config
from pt3_perception.io.recording import open_recording
from pt3_perception.io.ros.input_topics import MotionTopics
from pt3_perception.io.ros.motion_buffer import MotionBuffer
from pt3_perception.runtime.inputs.layer import iterate_cloud_groups
from pt3_perception.runtime.inputs.scan_builder import ScanBuilder

_logger = logging.getLogger(__name__)


def read_recording(
    path: str | Path,
    config: str | Path | Mapping[str, object] | None = None,
    *,
    topic: str | None = None,
    imu: str | None = None,
    odom: str | None = None,
    namespace: str | None = None,
) -> Iterator[tuple[Scan, Context]]:
    """Yield the `(scan, context)` pairs that `pt3 run` gives its pipeline, with the same options.

    An unusable scan is skipped. The first fault of each kind is logged as a warning.

    Raises:
        InputError: the recording or the config is invalid, or none of its scans is usable.
    """
    settings, motion_buffer = read_config(config, namespace), MotionBuffer()
    builder, first_problems, used_count = ScanBuilder(motion_buffer), dict[str, str](), 0
    with open_recording(path, topic, settings.frames, MotionTopics(imu, odom)) as recording:
        groups = iterate_cloud_groups(recording.events, settings, motion_buffer)
        for scan_index, group in enumerate(groups):
            try:
                scan_input = builder.build(group, settings)
                problems = [*group.errors, *scan_input.warnings]
            except InputError as error:
                scan_input, problems = None, [str(error)]
            for problem in problems:
                if (problem_type := re.sub(r"[\d,.]+", "", problem)) not in first_problems:
                    first_problems[problem_type] = problem
                    _logger.warning("%s, scan %d: %s", path, scan_index, problem)
            if scan_input:
                used_count += 1
                yield scan_input.cloud.scan, scan_input.context
    if first_problems and not used_count:
        raise InputError(f"no scan of {path} could be used: {next(iter(first_problems.values()))}")
