"""Feeds a recording through the input layer and the pipeline, into a `Recorder`."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain
from threading import get_ident
from typing import Any

from pt3_perception.core.errors import InputError
from pt3_perception.core.settings.pipeline import SETTINGS_BY_NODE
from pt3_perception.core.state import Stateful
from pt3_perception.io.clouds.cloud import Cloud
from pt3_perception.io.clouds.lazy_cloud import LazyCloud
from pt3_perception.io.recording import Recording
from pt3_perception.io.ros import messages, topics
from pt3_perception.io.ros.bag_events import Event
from pt3_perception.io.ros.motion_buffer import MotionBuffer
from pt3_perception.io.state_codec import encode_state
from pt3_perception.replay.recorded_tf import TransformRecorder
from pt3_perception.replay.recorder import LazyMessage, Recorder
from pt3_perception.runtime.inputs.cloud_group import CloudGroup
from pt3_perception.runtime.inputs.layer import InputLayer
from pt3_perception.runtime.outputs import PipelineOutputs
from pt3_perception.runtime.pipeline import Pipeline
from pt3_perception.runtime.scan_outcome import ScanOutcome
from pt3_perception.runtime.scheduler import OVERLAPPED, Scheduler, divide_torch_threads

CHECKPOINT_INTERVAL = 100
"""Scans between checkpoints, and so in each file of the output bag."""
_MIN_FINAL_SILENCE = 1.0
"""Seconds by which a bag's other topics may outlast its clouds: recorders stop topic by topic."""
ShowProgress = Callable[[Iterable[CloudGroup], int], Iterable[CloudGroup]]
"""Wraps the scans, given their count."""


class ReplayRunner(Stateful):
    """Submits the scans to an `OVERLAPPED` scheduler, and their messages to the recorder.

    Messages are buffered by thread, so that the bag's order does not depend on timing.
    """

    state_attributes = (
        "_outputs",
        "_recorder",
        "_tf_recorder",
        "_latest_stamp_ns",
        "_tf_motion_input",
    )

    def __init__(self, pipeline: Pipeline, recorder: Recorder) -> None:
        self._recorder, self._motion_buffer = recorder, MotionBuffer()
        self._messages_by_thread: dict[int, list[LazyMessage]] = defaultdict(list)
        self._outputs = PipelineOutputs(pipeline, self._motion_buffer, self._buffer_message)
        self._network_count = 2 if pipeline.segmenter and pipeline.detector else 1
        self._settings, self._tf_recorder = pipeline.settings, TransformRecorder()
        self._latest_stamp_ns: int | None = None
        self._tf_motion_input = ""
        self._final_problems: list[str] = []

    def describe_input(self, recording: Recording) -> dict[str, Any]:
        """The entries of `summary.json` that are about the input, with its `problems` as a list."""
        return {
            "motion_inputs": list(filter(None, (*recording.motion_topics, self._tf_motion_input))),
            "stamps_invented": recording.has_invented_stamps,
            "problems": [*recording.problems, *self._final_problems],
        }

    def _buffer_message(
        self, topic: topics.Topic, make_message: Callable[[], messages.MessageDict]
    ) -> None:
        self._messages_by_thread[get_ident()].append((topic, make_message))

    def _pop_messages(self) -> list[LazyMessage]:
        """Remove and return the messages that the current thread has published."""
        return self._messages_by_thread.pop(get_ident(), [])

    def run(
        self, recording: Recording, completed_count: int, show_progress: ShowProgress | None
    ) -> None:
        """Process the scans after the first `completed_count`, which the loaded state covers."""
        recorder, scheduler = self._recorder, Scheduler(OVERLAPPED)
        events = scheduler.prefetch(_decode_clouds(recording.events, completed_count))
        input_layer = InputLayer(self._settings, self._motion_buffer)
        groups: Iterable[CloudGroup] = input_layer.iterate_groups(events)
        with closing(events), divide_torch_threads(self._network_count), closing(scheduler):
            if show_progress:
                groups = show_progress(groups, recording.scan_count)
            for scan_count, group in enumerate(groups, 1):
                if scan_count <= completed_count:
                    continue
                self._submit_scan(scheduler, group)
                if scan_count % CHECKPOINT_INTERVAL == 0:
                    scheduler.wait()
                    snapshot = encode_state(self.state_dict())
                    scheduler.submit_output(partial(recorder.write_checkpoint, snapshot))
            self._outputs.publish_latched(self._latest_stamp_ns or 0)
            silence = input_layer.get_silence() or 0.0
            if silence > max(input_layer.timeout, _MIN_FINAL_SILENCE):
                self._report_final_silence(silence)
            scheduler.submit_output(partial(recorder.write_messages, self._pop_messages()))
            scheduler.wait()

    def _report_final_silence(self, silence: float) -> None:
        problem = (
            f"no usable scan arrived in the last {silence:.1f} s: the sensor is silent or frozen"
        )
        logging.getLogger(__name__).warning("%s: %s", self._recorder.summary.source, problem)
        self._final_problems.append(problem)
        self._outputs.invalidate_pose()
        stages = (stage for stage in SETTINGS_BY_NODE if getattr(self._settings, stage))
        statuses = dict.fromkeys(stages, messages.DiagnosticStatus(messages.ERROR, problem))
        stamp_ns = (self._latest_stamp_ns or 0) + round(1e9 * silence)
        diagnostics = messages.make_diagnostics(stamp_ns, statuses, {})
        self._buffer_message(topics.DIAGNOSTICS, lambda: diagnostics)

    def _submit_scan(self, scheduler: Scheduler, group: CloudGroup) -> None:
        outcome, background_messages = self._outputs.begin(group), list[LazyMessage]()
        tf, output_frame = self._motion_buffer.tf, self._settings.frames.output_frame
        self._tf_recorder.publish_links(outcome, tf, output_frame, self._buffer_message)
        frames = outcome.sensor_frames
        if frames and frames.odom_frame in tf.get_chain_to_root(frames.sensor_frame)[1:]:
            is_measured = tf.has_dynamic_link(frames.sensor_frame)
            self._tf_motion_input = f"tf:{frames.odom_frame}" if is_measured else ""
        if outcome.job:
            scheduler.submit(outcome.job, partial(self._run_stage, outcome, background_messages))
        if outcome.cloud:
            if self._latest_stamp_ns is None:
                self._outputs.publish_latched(outcome.cloud.stamp_ns)
            self._latest_stamp_ns = max(self._latest_stamp_ns or 0, outcome.cloud.stamp_ns)
        # `chain` is lazy: `background_messages` is complete when the output task iterates it.
        scan_messages = chain(self._pop_messages(), background_messages)
        scheduler.submit_output(partial(self._recorder.add_scan, outcome, scan_messages))

    def _run_stage(
        self, outcome: ScanOutcome, background_messages: list[LazyMessage], stage: str
    ) -> None:
        self._outputs.run_stage(outcome, stage)
        if stage in OVERLAPPED.background_stages:
            background_messages += self._pop_messages()


def _decode_clouds(events: Iterable[Event], skipped_scan_count: int) -> Iterator[Event]:
    """Yield `events` with their clouds decoded, but for the first `skipped_scan_count` files."""
    for index, event in enumerate(events):
        if event.topic != topics.INPUT:
            yield event
            continue
        lidar_index, read, _, receive_ns = event.message
        is_skipped_file = receive_ns is None and index < skipped_scan_count
        decode = _skip_file if is_skipped_file else partial(_read_with_scan, read)
        yield event._replace(message=LazyCloud.from_decoder(lidar_index, decode, receive_ns))


def _skip_file() -> Cloud:
    raise InputError("the checkpoint covers this scan")


def _read_with_scan(read: Callable[[], Cloud]) -> Cloud:
    cloud = read()
    cloud.scan  # noqa: B018 (fills the cached property)
    return cloud
