"""The segmenter, localizer and detector on one scan, with shared leveling and odometry."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from pt3_perception.core.clock_jumps import JumpRollback
from pt3_perception.core.context import NO_CONTEXT, Context, ImuSamples
from pt3_perception.core.errors import InputError
from pt3_perception.core.lidars import compensate_time_offsets
from pt3_perception.core.results import Result
from pt3_perception.core.scan import Scan, ScanLike, to_scan
from pt3_perception.core.scan_clock import ScanClock
from pt3_perception.core.settings.inputs import SensorSettings
from pt3_perception.core.settings.localization import LocalizerSettings
from pt3_perception.core.settings.pipeline import SETTINGS_BY_NODE, PipelineSettings
from pt3_perception.core.state import StateDict, Stateful
from pt3_perception.io.config import read_config
from pt3_perception.localization.localizer import Localizer
from pt3_perception.localization.odometry.lidar_odometry import LidarOdometry
from pt3_perception.ops.forward_pass import Uploads
from pt3_perception.perception.detector import Detector
from pt3_perception.perception.segmenter import Segmenter
from pt3_perception.runtime.detector_stage import DetectorStage
from pt3_perception.runtime.output_frame import convert_to_output_frame
from pt3_perception.runtime.scan_job import STAGE_ORDER, ScanJob
from pt3_perception.runtime.scheduler import INLINE, Scheduler
from pt3_perception.runtime.segmenter_stage import SegmenterStage
from pt3_perception.terrain.ground import GroundPlaneFilter
from pt3_perception.terrain.leveling import LeveledScan, normalize_scan

_log = logging.getLogger(__name__)
_EXTRA_POINTS_WARNING = (
    "extra_points is not applied to a scan from read_scans or Scan: use pt3.read_recording"
)
_BODY_WARNING = (
    "body is applied in the scan's frame, since the context has no base: use pt3.read_recording or "
    "Context(base=...)"
)


class Pipeline(Stateful):
    """Labels, tracked boxes and a pose for each scan. A stage whose settings are None is disabled.

    The nodes and `pt3 run` use `begin` and `run_stage`, with a `Scheduler`, to overlap the stages.
    """

    state_attributes = (
        *("_last_frame", "_clock", "_odometry"),
        *("_segmenter_stage", "_detector_stage", "localizer"),
    )

    def __init__(self, settings: PipelineSettings, map_path: str | Path | None = None) -> None:
        if map_path is not None and settings.localizer is None:
            raise InputError(f"the map {map_path} requires the localizer, which is disabled")
        self.settings = settings
        self.segmenter = Segmenter(settings.segmenter) if settings.segmenter else None
        self.detector = Detector(settings.detector) if settings.detector else None
        self.localizer = Localizer(settings.localizer, map_path) if settings.localizer else None
        self.active_stages, self._logged_warnings = frozenset(self.descriptions), set[str]()
        self.reset()

    @classmethod
    def load(
        cls,
        config: str | Path | Mapping[str, object] | None = None,
        map_path: str | Path | None = None,
        namespace: str | None = None,
    ) -> Pipeline:
        """`config` is the path of a YAML parameter file, or its content as a dictionary.

        `namespace` selects one robot's sections, if the file has several.
        """
        return cls(read_config(config, namespace), map_path)

    @property
    def descriptions(self) -> dict[str, str]:
        """For each enabled stage: its weights, their license terms, and its device."""
        return {
            name: stage.description for name in SETTINGS_BY_NODE if (stage := getattr(self, name))
        }

    @property
    def odometry(self) -> LidarOdometry:
        """The localizer's, or else a separate one: labels and tracks need it too."""
        return self.localizer.odometry if self.localizer else self._odometry

    def reset(self) -> None:
        """Clear the ground, the fused labels, the tracks, the pose and any map built online."""
        self._segmenter_stage = self.segmenter and SegmenterStage(self.segmenter)
        self._detector_stage = self.detector and DetectorStage(self.detector, self.settings.tracker)
        self._odometry, self._rollback = LidarOdometry(LocalizerSettings()), JumpRollback()
        self._ground_filters: dict[str, GroundPlaneFilter] = defaultdict(GroundPlaneFilter)
        self._last_frame, self._clock = "", ScanClock()
        if self.localizer:
            self.localizer.reset()

    def state_dict(self) -> StateDict:
        grounds = {key: ground.state_dict() for key, ground in self._ground_filters.items()}
        return super().state_dict() | {"grounds": grounds}

    def load_state_dict(self, state: StateDict) -> None:
        """This pipeline must have the settings, weights and map of the one that saved `state`."""
        super().load_state_dict(state)
        self._ground_filters.clear()
        for key, ground_state in state["grounds"].items():
            self._ground_filters[key].load_state_dict(ground_state)

    def update_settings(self, settings: PipelineSettings) -> None:
        """Apply new values of the `DYNAMIC_SETTINGS`, keeping all state."""
        if self.detector and settings.detector:
            self.detector.get_configured_thresholds(settings.detector)  # raises before any change
        self.settings = settings
        for name in self.descriptions:
            getattr(self, name).settings = getattr(settings, name)
        if self._detector_stage:
            self._detector_stage.tracker.settings = settings.tracker
        self.odometry.settings = settings.localizer or self.odometry.settings

    @staticmethod
    def load_stage(stage: str, settings: PipelineSettings) -> Pipeline:
        """A warmed-up pipeline of only `stage`, for `replace_stage`. Any thread may call it."""
        disabled = {name: None for name in SETTINGS_BY_NODE if name != stage}
        loaded = Pipeline(settings.model_copy(update=disabled))
        loaded.warm_up()
        return loaded

    def replace_stage(self, stage: str, loaded: Pipeline, settings: PipelineSettings) -> None:
        """Take the weights or the map of `stage` from `loaded`. Call it between two scans.

        Jobs that have begun finish on the old network. Odometry and tracks continue.
        """
        if stage == "localizer" and self.localizer and loaded.localizer:
            self.localizer.adopt(loaded.localizer)
        elif stage == "segmenter" and loaded.segmenter:
            self.segmenter, self._segmenter_stage = loaded.segmenter, loaded._segmenter_stage
        elif self._detector_stage and loaded.detector:
            self.detector = self._detector_stage.detector = loaded.detector
        self.update_settings(settings)

    def warm_up(self) -> None:
        """Compile or load the kernels on a synthetic scan, so that no real one waits; and reset."""
        rng, settings = np.random.default_rng(0), self.settings
        xyz = rng.uniform((-20, -20, 0), (20, 20, 0), (8000, 3)).astype(np.float32)
        xyz[:4000] = np.round(xyz[:4000] / 8) * 8 + rng.uniform(0, (1, 1, 3), (4000, 3))
        self.update_settings(make_search_blocking(settings))
        imu = ImuSamples(np.arange(-30, 30) / 200, np.zeros((60, 3)), np.tile([0, 0, 9.8], (60, 1)))
        context = Context(imu=imu, frames=dict.fromkeys(settings.body_frames))
        for _ in range(2):
            with suppress(InputError):  # the sensor settings may reject the synthetic scan
                self._run_inline(Scan(xyz, rng.random(len(xyz), np.float32)), context)
            if self.localizer and self.localizer.builds_map:
                self.localizer.relocalize()
        self.update_settings(settings)
        self.reset()

    def __call__(self, scan: ScanLike, context: Context = NO_CONTEXT) -> Result:
        """Run every stage. One that cannot use the scan is named in `result.problems`.

        Raises:
            InputError: no stage can use the scan. The next call is valid.
        """
        scan = to_scan(scan)
        self._warn_of_unapplied_settings(context)
        if not context.has_verified_stamp:
            self._rollback.prepare(self, scan.stamp_ns)
        job = self._run_inline(scan, context)
        if job.problems and job.problems.keys() == job.leveled_scans.keys():
            raise InputError("; ".join(dict.fromkeys(job.problems.values())))
        return convert_to_output_frame(job, self.settings.frames)

    def _run_inline(self, scan: Scan, context: Context) -> ScanJob:
        job = self.begin(scan, context)
        Scheduler(INLINE).submit(job, partial(self._finish_stage, job))
        return job

    def _warn_of_unapplied_settings(self, context: Context) -> None:
        has_body = any(getattr(self.settings, stage).body for stage in self.active_stages)
        for warning, applies in (
            (_EXTRA_POINTS_WARNING, self.settings.frames.extra_points and not context.lidars),
            (_BODY_WARNING, has_body and context.base is None),
        ):
            if applies and warning not in self._logged_warnings:
                self._logged_warnings.add(warning)
                _log.warning("%s", warning)

    def begin(self, scan: Scan, context: Context) -> ScanJob:
        """Level `scan`, submit the networks and run the odometry. Call in order, on one thread."""
        job = ScanJob(context=context)
        if self._clock.advance(scan.stamp_ns) is None or scan.frame != self._last_frame:
            self._ground_filters.clear()
        self._last_frame = scan.frame
        with job.measure_duration("normalize"):
            if motion := self.odometry.motion:
                scan = compensate_time_offsets(scan, context.lidars, motion.scale_to_duration)
            job.leveled_scans = self._normalize_for_stages(scan, context)
        # Both networks are submitted first, so that a GPU runs them during the CPU's odometry.
        uploads: Uploads = {}
        stages = {"segmenter": self._segmenter_stage, "detector": self._detector_stage}
        for name, leveled in job.leveled_scans.items():
            if stage := stages.get(name):
                with job.record_problem(name):
                    job.finishers[name] = stage.submit(leveled, uploads)
        for name in ("localizer", "detector", "segmenter"):
            if odometry_input := job.leveled_scans.get(name):
                with job.measure_duration("odometry"):
                    job.odometry = self.odometry(odometry_input, scan.stamp_ns, context)
                job.over_ground = not job.odometry.reset_reason or context.motion is not None
                break
        job.finishers["localizer"] = self._localize
        return job

    def _normalize_for_stages(self, scan: Scan, context: Context) -> dict[str, LeveledScan]:
        """The input of each active stage. Stages with equal sensor settings share one object."""
        by_settings: dict[str, LeveledScan] = {}
        by_stage = {}
        for stage in filter(self.active_stages.__contains__, STAGE_ORDER):
            settings = getattr(self.settings, stage)
            key = repr([getattr(settings, name) for name in SensorSettings.model_fields])
            if key not in by_settings:
                ground_filter = self._ground_filters[key]
                by_settings[key] = normalize_scan(scan, settings, context, ground_filter)
            by_stage[stage] = by_settings[key]
        return by_stage

    def _localize(self, job: ScanJob) -> None:
        if self.localizer and job.odometry:
            job.fix = self.localizer.localize(job.odometry, job.labels, job.context.gnss)

    def run_stage(self, job: ScanJob, stage: str) -> None:
        """Add the result of `stage` to `job`. Different stages may run concurrently.

        Raises:
            InputError: this stage cannot use the scan. `job.problems` has the message too.
        """
        self._finish_stage(job, stage)
        if stage in job.problems:
            raise InputError(job.problems[stage])

    def _finish_stage(self, job: ScanJob, stage: str) -> None:
        if stage not in job.problems:
            with job.record_problem(stage), job.measure_duration(stage):
                job.finishers.pop(stage)(job)


def make_search_blocking(settings: PipelineSettings) -> PipelineSettings:
    """Copy `settings` with `wait_for_search` set, so that results do not depend on timing."""
    if settings.localizer is None:
        return settings
    localizer = settings.localizer.model_copy(update={"wait_for_search": True})
    return settings.model_copy(update={"localizer": localizer})
