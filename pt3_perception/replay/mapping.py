"""The steps of `pt3 map`: a recording goes through the pipeline, and then the mapper."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

from pt3_perception.core.atomic_files import write_atomically
from pt3_perception.core.errors import InputError
from pt3_perception.core.settings.pipeline import PipelineSettings
from pt3_perception.core.settings.terrain import TerrainSettings
from pt3_perception.io.recording import Recording
from pt3_perception.io.ros.motion_buffer import MotionBuffer
from pt3_perception.io.trajectories import format_tum_line
from pt3_perception.localization.mapping import map_outputs
from pt3_perception.localization.mapping.keyframe_collector import KeyframeCollector
from pt3_perception.localization.mapping.mapper import Mapper
from pt3_perception.localization.mapping.pose_review import PoseReviewer
from pt3_perception.localization.maps.map_files import find_map_files
from pt3_perception.localization.registration.registrar import Registrar
from pt3_perception.runtime.inputs.layer import iterate_cloud_groups
from pt3_perception.runtime.outputs import PipelineOutputs
from pt3_perception.runtime.pipeline import Pipeline, make_search_blocking
from pt3_perception.runtime.scan_job import ScanJob
from pt3_perception.runtime.scheduler import INLINE, Scheduler
from pt3_perception.terrain.analyzer import TerrainAnalyzer

_SEARCH_LENGTH, _SEARCH_PERIOD = 20, 200
"""After a reset the localizer searches its online map in this many of every so many scans. That is
slow, and never succeeds if the recording goes on to somewhere new."""
_log = logging.getLogger(__name__)


class MappingRun:
    """Exhaust `collect_keyframes`, `review_poses` and `compute_poses`, and then save the outputs.

    Args:
        settings: With the localizer enabled. Its `map` is ignored.
        keyframe_file: An empty temporary file.
        existing_path: The map to extend, if any.
        makes_grid: Whether `save_occupancy_grid` will be called.
    """

    def __init__(
        self,
        settings: PipelineSettings,
        keyframe_file: IO[bytes],
        existing_path: Path | None,
        *,
        makes_grid: bool,
    ) -> None:
        assert settings.localizer
        overrides = {"map": "", "restore_last_pose": False}
        localizer_settings = settings.localizer.model_copy(update=overrides)
        settings = settings.model_copy(update={"localizer": localizer_settings})
        self._pipeline = Pipeline(make_search_blocking(settings), existing_path)
        assert self._pipeline.localizer
        self._localizer, self._existing = self._pipeline.localizer, None
        if existing_path and (tiled_map := self._localizer.prior_map):
            files = find_map_files(existing_path.expanduser())
            self._existing = map_outputs.ExistingMap(files, tiled_map)
        self._analyzer = TerrainAnalyzer(settings.segmenter or TerrainSettings())
        self.collector = KeyframeCollector(
            keyframe_file, localizer_settings.max_range, self._analyzer if makes_grid else None
        )

    def collect_keyframes(self, recording: Recording) -> Iterator[None]:
        """Localize every scan, and run the networks on keyframes only. Yields after each scan."""
        motion_buffer, collector, scheduler = MotionBuffer(), self.collector, Scheduler(INLINE)
        outputs = PipelineOutputs(self._pipeline, motion_buffer, publish=lambda *_: None)
        groups = iterate_cloud_groups(recording.events, self._pipeline.settings, motion_buffer)
        lost_count = 0
        for scan_index, group in enumerate(groups):
            job = (outcome := outputs.begin(group)).job
            if job is None or job.odometry is None:
                _log.warning("scan %d: %s", scan_index, "; ".join(dict.fromkeys(outcome.problems)))
            else:
                if reason := job.odometry.reset_reason or job.odometry.prediction_reason:
                    _log.warning("scan %d: %s", scan_index, reason)
                is_keyframe = collector.add_odometry(job.odometry)
                skipped_stages: tuple[str, ...] = () if is_keyframe else ("segmenter", "detector")
                lost_count = 0 if job.odometry.reset_reason else lost_count
                if lost_count % _SEARCH_PERIOD >= _SEARCH_LENGTH and not self._existing:
                    skipped_stages += ("localizer",)
                scheduler.submit(job, partial(self._run_stage, job), skipped_stages=skipped_stages)
                lost_count = 0 if job.fix and job.fix.state == "tracking" else lost_count + 1
                if is_keyframe:
                    collector.add_keyframe(job.odometry, job.result)
                collector.add_fixes(job.odometry, job.fix, outcome.context.gnss)
            yield

    def _run_stage(self, job: ScanJob, stage: str) -> None:
        with suppress(InputError):  # a keyframe needs no labels or boxes
            self._pipeline.run_stage(job, stage)

    def review_poses(self) -> Iterator[None]:
        """Review the poses in the map to extend, if any. Yields after each keyframe."""
        if map_index := self._localizer.prior_index:
            min_overlap = self._localizer.settings.min_overlap
            yield from PoseReviewer(self.collector.keyframes, map_index, min_overlap).review_poses()

    def compute_poses(self) -> Iterator[None]:
        """Close the loops and apply the GNSS fixes. Yields after each keyframe."""
        registrar = Registrar(self._localizer.settings, self._localizer.matcher)
        self._mapper = Mapper(self.collector, registrar, extends_map=self._existing is not None)
        yield from self._mapper.loop_closer.close_loops()
        is_georeferenced = self._existing and self._existing.tiled_map.georeference
        self._mapper.finish_poses(use_gnss=not is_georeferenced)

    def save_map(self, path: Path) -> str:
        """Write the map, and return a summary of it."""
        mapper, segmenter = self._mapper, self._pipeline.segmenter
        class_names = tuple(segmenter.metadata.classes) if segmenter else ()
        point_count = map_outputs.save_map(path, mapper, class_names, self._existing)
        summary = (
            f"{point_count:,} points from {len(mapper.poses)} keyframes, "
            f"{len(mapper.loop_closer.loops)} loop closures."
        )
        if georeference := mapper.georeference:
            std = max(georeference.compute_std(pose[:3, 3]) for pose in mapper.poses.values())
            summary += f" Georeferenced, with a standard deviation of up to {std:.1f} m."
        return summary

    def save_poses(self, path: Path) -> None:
        with write_atomically(path) as file:
            for stamp_ns, pose in self.collector.iterate_trajectory(self._mapper.poses):
                file.write(f"{format_tum_line(stamp_ns, pose)}\n".encode())

    def save_occupancy_grid(self, path: Path) -> None:
        map_outputs.save_occupancy_grid(path, self._mapper, self._analyzer, self._existing)

    def count_unplaced_scans(self) -> int:
        """The scans that have odometry, but no link to the map."""
        trajectory = self.collector.iterate_trajectory(self._mapper.poses)
        return self.collector.scan_count - sum(1 for _ in trajectory)
