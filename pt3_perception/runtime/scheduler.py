"""Decides when, and on which thread, each stage of a scan runs.

Every entry point calls `Pipeline.begin` on its own thread, in scan order, and then submits the job
here. Only the `Policy` differs between them.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from statistics import median
from threading import Lock, Thread
from time import monotonic
from typing import TypeVar

import torch

from pt3_perception.runtime.latest_slot import LatestSlot
from pt3_perception.runtime.prefetch import SerialExecutor, Task, prefetch
from pt3_perception.runtime.scan_job import SHARED_STEPS, ScanJob

T = TypeVar("T")


@dataclass(frozen=True)
class Policy:
    background_stages: tuple[str, ...] = ()
    """These run on a background thread, in parallel with the caller's thread."""
    queue_depth: int = 0
    """Scans by which the input, background and output threads may each lead or lag the caller."""
    drops_stale_scans: bool = False
    """If true, `submit` never blocks on the background thread: a job replaces one that waits."""
    max_pose_period_fraction: float | None = None
    """If labels and pose together need more than this fraction of the scan period, the segmenter
    also runs in the background, and the localizer runs without labels. None is no deadline."""
    duration_window: int = 5
    """Scans over which the median durations for that deadline are taken, to ignore one outlier."""


INLINE = Policy()
"""Every stage on the caller's thread: `Pipeline.__call__` and `pt3 map`."""
OVERLAPPED = Policy(("detector",), queue_depth=2)
"""The highest throughput, with nothing dropped and `INLINE`'s results: `pt3 run`."""
LIVE = Policy(("detector",), drops_stale_scans=True, max_pose_period_fraction=0.9)
"""The lowest latency, with priority for the pose: the nodes."""


class Scheduler:
    """Call its methods from one thread. It starts only the threads that it uses."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        # Each scan queues two tasks here: its stages, and the forwarding of its output.
        self._background = SerialExecutor("background", 2 * policy.queue_depth)
        self._output = SerialExecutor("output", policy.queue_depth)
        self._latest_task, self._segmenter_lock = LatestSlot[Task](), Lock()
        self._pose_durations = deque([0.0], policy.duration_window)
        self._segmenter_durations = deque([0.0], policy.duration_window)
        if policy.drops_stale_scans:
            Thread(target=self._run_latest_tasks, name="background", daemon=True).start()

    @property
    def dropped_count(self) -> int:
        """The number of jobs whose background stages were replaced by a later job's."""
        return self._latest_task.dropped_count

    def prefetch(self, items: Iterable[T]) -> Generator[T, None, None]:
        """Iterate `items` on the input thread. Requires `queue_depth` > 0."""
        return prefetch(items, self._policy.queue_depth)

    def submit(
        self,
        job: ScanJob,
        run_stage: Callable[[str], None],
        *,
        skipped_stages: Collection[str] = (),
        scan_period: float = math.inf,
    ) -> None:
        """Call `run_stage(stage)` for each of `job`'s stages; background ones may finish later.

        An exception in the background is raised by a later `submit`, `submit_output` or `wait`.
        With `drops_stale_scans`, `run_stage` must handle its own exceptions. `scan_period`, in
        seconds, sets the pose's deadline.
        """
        stages = [stage for stage in job.leveled_scans if stage not in skipped_stages]
        if "segmenter" not in stages:
            job.segmenter_finished.set()
        background_stages = self._select_background_stages(stages, scan_period)
        background_task = partial(self._run_stages, job, background_stages, run_stage)
        # Starting first gives the lowest latency, and starting last a deterministic stage order.
        if background_stages and self._policy.drops_stale_scans:
            self._latest_task.put(background_task)
        foreground_stages = [stage for stage in stages if stage not in background_stages]
        self._run_stages(job, foreground_stages, run_stage)
        if background_stages and not self._policy.drops_stale_scans:
            self._background.submit(background_task)
        pose_steps = (*SHARED_STEPS, "localizer")
        self._pose_durations.append(sum(job.seconds.get(name, 0) for name in pose_steps))

    def submit_output(self, task: Task) -> None:
        """Run `task` on the output thread, after every stage and output submitted before it.

        Stages under `drops_stale_scans` are not waited for, here or by `wait`.
        """
        self._background.submit(partial(self._output.submit, task))

    def wait(self) -> None:
        """Block until every submitted stage and output is complete."""
        self._background.wait()
        self._output.wait()

    def close(self) -> None:
        """Like `wait`, but raises no task's exception, and joins the threads."""
        self._background.close()
        self._output.close()

    def _select_background_stages(self, stages: list[str], scan_period: float) -> list[str]:
        selected = set(self._policy.background_stages)
        if (fraction := self._policy.max_pose_period_fraction) is not None:
            duration = median(self._pose_durations) + median(self._segmenter_durations)
            is_late = len(stages) > 1 and duration >= fraction * scan_period
            # While an earlier scan holds the lock, segmenting on this thread would block the pose.
            if is_late or self._segmenter_lock.locked():
                selected.add("segmenter")
        return [stage for stage in stages if stage in selected]

    def _run_stages(
        self, job: ScanJob, stages: list[str], run_stage: Callable[[str], None]
    ) -> None:
        for stage in stages:
            if stage == "segmenter":  # the only stage that moves between threads
                with self._segmenter_lock:
                    start_time = monotonic()
                    try:
                        run_stage(stage)
                    finally:
                        job.segmenter_finished.set()
                    self._segmenter_durations.append(monotonic() - start_time)
            else:
                run_stage(stage)

    def _run_latest_tasks(self) -> None:
        while task := self._latest_task.get():
            task()


@contextmanager
def divide_torch_threads(network_count: int) -> Iterator[None]:
    """Give each of `network_count` concurrent networks an equal part of torch's threads.

    That has a higher throughput than running each network on all of the threads.
    """
    thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count // network_count or 1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
