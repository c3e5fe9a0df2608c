"""One scan's input, job and diagnostics, from which its messages are built."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from threading import Event

from pt3_perception.core.arrays import Array
from pt3_perception.core.context import NO_CONTEXT, Context
from pt3_perception.io.clouds.cloud import Cloud
from pt3_perception.io.ros.frames import SensorFrames
from pt3_perception.io.ros.messages import OK, DiagnosticStatus
from pt3_perception.runtime.inputs.cloud_group import CloudGroup
from pt3_perception.runtime.scan_job import ScanJob

RUNNING = DiagnosticStatus(OK, "running")


@dataclass(eq=False)
class ScanOutcome:
    """For an unusable scan `job` is None: see `statuses`."""

    group: CloudGroup
    cloud: Cloud | None = None
    context: Context = NO_CONTEXT
    sensor_frames: SensorFrames | None = None
    job: ScanJob | None = None
    statuses: dict[str, DiagnosticStatus] = field(default_factory=dict)
    """By stage."""
    input_statuses: list[DiagnosticStatus] = field(default_factory=list)
    """The input layer's faults, which every stage's status includes."""
    has_fused_tf: bool = False
    """Whether the fused odometry publishes the transform from `odom`, in place of this scan."""
    odom_from_scan: Array | None = None
    """The 4x4 that TF gives for this scan; None unless the localizer runs in this pipeline."""
    has_published_boxes: bool = False
    output: tuple[str, Array] | None = None
    """The name of `output_frame` and the 4x4 into it, once boxes have been published there."""
    localized: Event = field(default_factory=Event)
    """Set when the localizer's stage has ended, however it ended."""

    @property
    def problems(self) -> list[str]:
        """The message of each status whose level is not OK."""
        return [status.message for status in self.statuses.values() if status.level != OK]

    @property
    def duration_values(self) -> dict[str, str]:
        """Diagnostic values for the duration of each stage and shared step completed so far."""
        durations = {"input wait": self.group.wait, **(self.job.seconds.copy() if self.job else {})}
        return {f"{name} (ms)": f"{1e3 * seconds:.1f}" for name, seconds in durations.items()}

    @property
    def cloud_values(self) -> dict[str, str]:
        """Diagnostic values that describe the input cloud."""
        return {"point times": self.cloud.times.description} if self.cloud and self.job else {}


def combine_statuses(
    status: DiagnosticStatus, *others: DiagnosticStatus | None
) -> DiagnosticStatus:
    """The worst level, with the message of each fault; `status` itself if there is none."""
    faults: Iterable[DiagnosticStatus] = (s for s in (status, *others) if s and s.level != OK)
    faults = sorted(faults, key=lambda fault: -fault.level)
    messages = dict.fromkeys(fault.message for fault in faults)
    return DiagnosticStatus(faults[0].level, "; ".join(messages)) if faults else status
