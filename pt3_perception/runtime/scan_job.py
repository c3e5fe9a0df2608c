"""The inputs and results of the stages for one scan."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import Event
from time import perf_counter

from pt3_perception.core.arrays import Array
from pt3_perception.core.context import NO_CONTEXT, Context
from pt3_perception.core.errors import InputError
from pt3_perception.core.pose_results import Fix
from pt3_perception.core.results import Boxes, Labels, Result
from pt3_perception.core.terrain import Terrain
from pt3_perception.localization.odometry.lidar_odometry import OdometryResult
from pt3_perception.terrain.leveling import LeveledScan

STAGE_ORDER = ("segmenter", "localizer", "detector")
"""The segmenter is first, because the localizer uses the labels if they are available."""
SHARED_STEPS = ("normalize", "odometry")
"""The keys in `ScanJob.seconds` of the work that `Pipeline.begin` does for all stages."""


@dataclass(eq=False)
class ScanJob:
    """`Pipeline.begin` sets the inputs, and each `Pipeline.run_stage` adds one result."""

    leveled_scans: dict[str, LeveledScan] = field(default_factory=dict)
    """The input of each active stage, in `STAGE_ORDER`."""
    context: Context = NO_CONTEXT
    finishers: dict[str, Callable[[ScanJob], None]] = field(default_factory=dict)
    """By stage: completes it. A GPU may already be running its network."""
    odometry: OdometryResult | None = None
    labels: Labels | None = None
    terrain: Terrain | None = None
    boxes: Boxes | None = None
    unknown_boxes: Boxes | None = None
    predicted_boxes: Boxes | None = None
    fix: Fix | None = None
    segmenter_finished: Event = field(default_factory=Event)
    """Set by the scheduler once `labels` is final, even if None. The detector waits for it."""
    over_ground: bool = True
    """False if there is no odometry, so that box velocities are relative to the sensor."""
    seconds: dict[str, float] = field(default_factory=dict)
    """The duration of each completed stage and shared step."""
    problems: dict[str, str] = field(default_factory=dict)
    """Why each failed stage could not use the scan, by stage."""

    @property
    def result(self) -> Result:
        problems = self.problems.copy()
        if self.terrain and self.terrain.problems:
            problems["terrain"] = "; ".join(self.terrain.problems)
        return Result(
            self.labels,
            self.boxes,
            self.fix,
            self.over_ground,
            self.seconds.copy(),
            problems,
            self.terrain,
            self.unknown_boxes,
            self.predicted_boxes,
        )

    @property
    def tracked_pose(self) -> Array | None:
        """4x4 `odom_from_scan`; None unless it is accurate enough to overlay earlier scans."""
        odometry = self.odometry
        if odometry is None or odometry.reset_reason or odometry.prediction_reason:
            return None
        return odometry.pose

    @contextmanager
    def record_problem(self, stage: str) -> Iterator[None]:
        """Store an InputError as the problem of `stage`, so that the other stages continue."""
        try:
            yield
        except InputError as error:
            self.problems[stage] = str(error)

    @contextmanager
    def measure_duration(self, name: str) -> Iterator[None]:
        start_time = perf_counter()
        yield
        self.seconds[name] = perf_counter() - start_time
