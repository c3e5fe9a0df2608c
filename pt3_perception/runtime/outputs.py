"""Runs the pipeline on clouds and TF, and builds its ROS messages, for the nodes and `pt3 run`."""

from __future__ import annotations

from dataclasses import replace

from pt3_perception.core.errors import InputError
from pt3_perception.core.pose_results import Fix
from pt3_perception.core.poses import invert_transform
from pt3_perception.core.results import Labels
from pt3_perception.core.state import Stateful
from pt3_perception.io.clouds.cloud import Cloud, make_header
from pt3_perception.io.ros import messages, topics
from pt3_perception.io.ros.frames import SensorFrames
from pt3_perception.io.ros.messages import ERROR, OK, WARN, DiagnosticStatus
from pt3_perception.io.ros.motion_buffer import MotionBuffer
from pt3_perception.runtime.box_outputs import BoxOutputs, LiveGraph
from pt3_perception.runtime.fused_odometry import FusedOdometry
from pt3_perception.runtime.inputs.cloud_group import CloudGroup
from pt3_perception.runtime.inputs.scan_builder import OUTPUT_TF_TOLERANCE, ScanBuilder
from pt3_perception.runtime.pipeline import Pipeline
from pt3_perception.runtime.pose_outputs import PoseOutputs, Publish
from pt3_perception.runtime.scan_job import ScanJob
from pt3_perception.runtime.scan_outcome import RUNNING, ScanOutcome, combine_statuses
from pt3_perception.runtime.terrain_outputs import publish_terrain


class PipelineOutputs(Stateful):
    """`Pipeline.begin` and `run_stage`, with clouds as input and `publish` calls as output.

    Only a node gives `graph`. Its watchdog reports a silence while it lasts.
    """

    # The motion buffer is not state: a resumed run fills it again.
    state_attributes = (
        "_pipeline",
        "pose_outputs",
        "fused_odometry",
        "_scan_builder",
        "_legend_key",
    )

    def __init__(
        self,
        pipeline: Pipeline,
        motion_buffer: MotionBuffer,
        publish: Publish,
        graph: LiveGraph | None = None,
    ) -> None:
        self._pipeline, self._motion_buffer, self._publish = pipeline, motion_buffer, publish
        frames, localizer = pipeline.settings.frames, pipeline.localizer
        self.pose_outputs = PoseOutputs(localizer, frames, publish) if localizer else None
        self.fused_odometry = FusedOdometry(motion_buffer, publish)
        self._box_outputs = BoxOutputs(frames, publish, graph)
        self._scan_builder, self._is_live = ScanBuilder(motion_buffer), graph is not None
        self._legend_key: tuple[str, ...] = ()  # the frame and the class names

    def publish_latched(self, stamp_ns: int) -> None:
        """Publish the class names and the map. Call at the start, and after the last scan."""
        if segmenter := self._pipeline.segmenter:
            header, class_names = make_header(stamp_ns, ""), segmenter.metadata.classes
            self._publish(topics.CLASSES, lambda: messages.make_label_info(header, class_names))
        if self.pose_outputs:
            self.pose_outputs.publish_map()

    def invalidate_pose(self) -> None:
        """Publish that there is no current pose, as when scans have stopped."""
        if self.pose_outputs:
            self.pose_outputs.invalidate_pose()

    def begin(self, group: CloudGroup) -> ScanOutcome:
        """Merge the clouds, and call `Pipeline.begin`.

        An unusable cloud publishes no result: an empty list of boxes would mean a clear road.
        """
        outcome, pipeline = ScanOutcome(group), self._pipeline
        if group.preceding_silence and not self._is_live:
            self.invalidate_pose()
        errors = filter(None, [group.error]) if self._is_live else group.errors
        outcome.input_statuses = [DiagnosticStatus(ERROR, error) for error in errors]
        try:
            scan_input = self._scan_builder.build(group, pipeline.settings)
            outcome.cloud, outcome.context = scan_input.cloud, scan_input.context
            outcome.sensor_frames = sensor_frames = scan_input.sensor_frames
            outcome.input_statuses += [DiagnosticStatus(WARN, text) for text in scan_input.warnings]
            self.fused_odometry.publish_until(scan_input.end_ns)
            job = outcome.job = pipeline.begin(scan_input.cloud.scan, scan_input.context)
            outcome.cloud = _update_coordinates(scan_input.cloud, job)
            if "localizer" in job.leveled_scans and job.odometry:
                outcome.odom_from_scan = sensor_frames.get_odom_from_sensor(job.odometry.pose)
                outcome.has_fused_tf = self.fused_odometry.set_odometry(
                    job.odometry, sensor_frames, pipeline.odometry.settings.max_uncertainty
                )
        except InputError as error:
            if not group.keeps_pose:
                self.invalidate_pose()
            status = combine_statuses(DiagnosticStatus(ERROR, str(error)), *outcome.input_statuses)
            stages = filter(pipeline.active_stages.__contains__, pipeline.descriptions)
            outcome.statuses = dict.fromkeys(stages, status)
        return outcome

    def run_stage(self, outcome: ScanOutcome, stage: str) -> None:
        """Run `stage` on a scan that `begin` accepted, publish its messages and set its status."""
        job, cloud, sensor_frames = outcome.job, outcome.cloud, outcome.sensor_frames
        assert job and cloud and sensor_frames  # noqa: PT018
        status = RUNNING
        try:
            self._pipeline.run_stage(job, stage)
            if stage == "segmenter" and job.labels:
                status = self._publish_labels(cloud, job.labels)
                status = combine_statuses(status, self._publish_terrain(outcome))
            elif stage == "localizer" and job.fix:
                status = self._publish_fix(
                    sensor_frames, job.fix, has_fused_tf=outcome.has_fused_tf
                )
                if job.odometry and job.odometry.warning:
                    status = combine_statuses(status, DiagnosticStatus(WARN, job.odometry.warning))
            elif stage == "detector" and job.boxes is not None:
                status = self._box_outputs.publish_boxes(outcome)
                if job.terrain and job.terrain.problems and "segmenter" not in job.leveled_scans:
                    warning = DiagnosticStatus(WARN, "; ".join(job.terrain.problems))
                    status = combine_statuses(status, warning)
        except InputError as error:
            status = DiagnosticStatus(ERROR, str(error))
            if stage == "localizer":
                self.invalidate_pose()
        finally:
            if stage == "localizer":
                outcome.localized.set()
        outcome.statuses[stage] = combine_statuses(status, *outcome.input_statuses)

    def _publish_labels(self, cloud: Cloud, labels: Labels) -> DiagnosticStatus:
        publish = self._publish
        publish(topics.OBSTACLES, lambda: cloud.select(labels.obstacles).to_message())
        publish(topics.POINTS, lambda: messages.make_labeled_cloud(cloud, labels))
        publish(topics.GROUND, lambda: cloud.select(labels.ground).to_message())
        if (legend_key := (cloud.frame, *labels.class_names)) != self._legend_key:
            self._legend_key = legend_key
            publish(topics.LEGEND, lambda: messages.make_legend(cloud.frame, labels.class_names))
        return DiagnosticStatus(WARN, labels.warning) if labels.warning else RUNNING

    def _publish_terrain(self, outcome: ScanOutcome) -> DiagnosticStatus | None:
        job, frames = outcome.job, outcome.sensor_frames
        if not (job and job.terrain and frames):
            return None
        if (odom_from_scan := outcome.odom_from_scan) is None:
            # Lagging TF, as from a localizer in another process, would displace the grid.
            lookup = frames.odom_frame, frames.sensor_frame, frames.stamp_ns
            odom_from_scan = self._motion_buffer.tf.lookup(*lookup, OUTPUT_TF_TOLERANCE)
        base = frames.base_frame, invert_transform(frames.sensor_from_base)
        odom = None if odom_from_scan is None else (frames.odom_frame, odom_from_scan)
        return publish_terrain(self._publish, job.terrain, frames.stamp_ns, base, odom)

    def _publish_fix(
        self, sensor_frames: SensorFrames, fix: Fix, *, has_fused_tf: bool
    ) -> DiagnosticStatus:
        assert self.pose_outputs is not None
        status = DiagnosticStatus(OK, fix.state)
        if fix.state != "tracking":
            status = DiagnosticStatus(WARN, f"{fix.state}: {fix.reason}")
        transforms, fused_frame = [], sensor_frames.odom_frame if has_fused_tf else None
        try:
            for transform in sensor_frames.make_transforms(fix):
                if transform["header"]["frame_id"] != fused_frame:
                    transforms.append(transform)  # noqa: PERF401 (those before an error are kept)
        except InputError as error:
            status = DiagnosticStatus(WARN, f"{status.message}; {error}")
        if transforms:
            self._publish(topics.TF, lambda: {"transforms": transforms})
        frame, stamp_ns = sensor_frames.sensor_frame, sensor_frames.stamp_ns
        self.pose_outputs.publish_fix(fix, sensor_frames, stamp_ns)
        warning = self._motion_buffer.describe_unusable_sources(frame, stamp_ns)
        return combine_statuses(status, DiagnosticStatus(WARN, warning) if warning else None)


def _update_coordinates(cloud: Cloud, job: ScanJob) -> Cloud:
    """`cloud`, with the coordinates that the stages use: the pipeline may move a LiDAR's rows."""
    leveled = next(iter(job.leveled_scans.values()), None)
    if leveled is None or not any(lidar.time_offset for lidar in job.context.lidars):
        return cloud
    points = cloud.points.copy()
    for axis, values in zip("xyz", leveled.scan.xyz.T, strict=True):
        points[axis] = values
    return replace(cloud, points=points)
