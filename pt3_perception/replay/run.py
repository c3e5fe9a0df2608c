"""`pt3 run`: processes every scan of a recording, and writes the results to a directory."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

from pt3_perception.core.atomic_files import write_atomically
from pt3_perception.core.error_text import describe_error
from pt3_perception.core.errors import is_keyboard_interrupt
from pt3_perception.evaluation.reporting.run_report import make_run_report
from pt3_perception.evaluation.runs import scoring
from pt3_perception.evaluation.runs.sources import find_truth_topics
from pt3_perception.evaluation.runs.summary import RunSummary, require_results
from pt3_perception.io.output_files import require_writable
from pt3_perception.io.recording import Recording, open_recording
from pt3_perception.io.results import run_files
from pt3_perception.io.ros.input_topics import MotionTopics
from pt3_perception.replay.recorder import Recorder, read_checkpoint
from pt3_perception.replay.run_config import RunConfig, describe_settings
from pt3_perception.replay.runner import ReplayRunner, ShowProgress
from pt3_perception.report.page import write_report
from pt3_perception.runtime.pipeline import Pipeline, make_search_blocking


def replay(
    config: RunConfig, show_progress: ShowProgress | None = None, recording: Recording | None = None
) -> dict[str, Any]:
    """Start or resume the run, and return the content of its `summary.json`.

    `recording` replaces `config.input`. However the run ends, the completed scans are readable.
    """
    if recording is None:
        truth_topics = find_truth_topics(config.truth, config.input)
        arguments = config.settings.frames, MotionTopics(config.imu, config.odom, truth_topics)
        with open_recording(config.input, config.topic, *arguments) as input_recording:
            return replay(config, show_progress, input_recording)
    scoring.validate_truth_sources(config.truth, config.input, config.label_set)
    # Another --truth can select other motion topics, with which a run must not be resumed.
    identity = " ".join((config.compute_identity(), *recording.motion_topics))
    directory = config.output_directory
    require_writable(directory)
    if directory.exists():  # reject another run's directory before loading the networks
        read_checkpoint(directory, identity)
    pipeline = Pipeline(make_search_blocking(config.settings), config.map_path)
    pipeline.warm_up()
    run_summary = RunSummary(str(config.input), pipeline.descriptions)
    recorder = Recorder(directory, identity, run_summary, records_clouds=config.records_clouds)
    runner = ReplayRunner(pipeline, recorder)
    completed_count = recorder.open(runner.load_state_dict)
    try:
        runner.run(recording, completed_count, show_progress)
        recorder.close(suppress_errors=False)
    except BaseException as error:
        recorder.close(suppress_errors=True)
        stop_reason = "interrupted" if is_keyboard_interrupt(error) else describe_error(error)
        with suppress(OSError):
            _write_summary_and_report(
                config, recorder, runner.describe_input(recording), stop_reason
            )
        raise
    else:
        summary = _write_summary_and_report(config, recorder, runner.describe_input(recording), "")
    finally:
        recorder.release_lock()
    require_results(summary)
    return summary


def _write_summary_and_report(
    config: RunConfig, recorder: Recorder, input_values: dict[str, Any], stop_reason: str
) -> dict[str, Any]:
    """A complete run, whose `stop_reason` is empty, is also scored and loses its checkpoint."""
    directory, sampler = config.output_directory, recorder.sampler
    summary: dict[str, Any] = recorder.summary.to_dict(stop_reason) | {
        "path": str(config.input.resolve()),
        "clouds": config.records_clouds,
        "identity": config.compute_identity(),
        "settings": describe_settings(config),
    }
    summary["input_problems"] = input_values.pop("problems")
    input_problems = dict.fromkeys(summary["input_problems"], 1)
    summary |= input_values | {"problems": input_problems | summary["problems"]}

    def write_summary() -> None:
        with write_atomically(directory / run_files.SUMMARY) as file:
            file.write(json.dumps(summary, indent=2).encode() + b"\n")

    write_summary()
    try:
        if config.truth and summary["used"] and not stop_reason:
            scores, sampler, _ = scoring.score_run(directory, config.truth, config.label_set)
            summary["scores"] = scores
            write_summary()
    finally:
        report = make_run_report(summary, config.truth, sampler, directory)
        write_report(report, directory / run_files.REPORT)
        if not stop_reason:
            (directory / run_files.CHECKPOINT).unlink()
    return summary
