"""The scheduler's policies, with stub stages. Events, not sleeps, order the threads."""

from contextlib import closing
from functools import partial
from queue import SimpleQueue
from threading import Event, current_thread

import pytest

from pt3_perception.runtime.scan_job import STAGE_ORDER, ScanJob
from pt3_perception.runtime.scheduler import INLINE, LIVE, OVERLAPPED, Scheduler

TIMEOUT = 60


def make_job(stages=STAGE_ORDER, **seconds):
    return ScanJob(dict.fromkeys(stages), seconds=seconds)


def find_foreground_stages(scheduler, job, **options):
    """Submit `job`, wait for all of its stages, and return those that ran on this thread."""
    caller, calls = current_thread(), SimpleQueue()
    scheduler.submit(job, lambda stage: calls.put((stage, current_thread())), **options)
    count = len(job.leveled_scans) - len(options.get("skipped_stages", ()))
    threads = dict(calls.get(timeout=TIMEOUT) for _ in range(count))
    return [stage for stage, thread in threads.items() if thread is caller]


@pytest.mark.parametrize(
    ("policy", "skipped_stages", "expected"),
    [
        (INLINE, (), ["segmenter", "localizer", "detector"]),
        (INLINE, ("localizer",), ["segmenter", "detector"]),
        (OVERLAPPED, (), ["segmenter", "localizer"]),
        (LIVE, (), ["segmenter", "localizer"]),
    ],
)
def test_policy_assigns_stages_to_threads(policy, skipped_stages, expected):
    with closing(Scheduler(policy)) as scheduler:
        actual = find_foreground_stages(scheduler, make_job(), skipped_stages=skipped_stages)
    assert actual == expected


def test_overlapped_policy_overlaps_scans_and_keeps_their_order():
    calls, second_scan_started = [], Event()

    def run_stage(scan_index, stage):
        if (scan_index, stage) == (0, "detector"):
            assert second_scan_started.wait(TIMEOUT)
        calls.append((scan_index, stage))
        if scan_index == 1:
            second_scan_started.set()

    with closing(Scheduler(OVERLAPPED)) as scheduler:
        for scan_index in scheduler.prefetch(range(20)):
            scheduler.submit(make_job(), partial(run_stage, scan_index))
            scheduler.submit_output(partial(calls.append, (scan_index, "output")))
        scheduler.wait()
    assert calls.index((1, "segmenter")) < calls.index((0, "detector"))
    steps = [*STAGE_ORDER, "output"]
    for step in steps:
        assert [index for index, name in calls if name == step] == list(range(20))
    for scan_index in range(20):
        assert [name for index, name in calls if index == scan_index] == steps


def test_background_exception_is_raised_and_cancels_later_outputs():
    outputs = []

    def run_stage(scan_index, stage):
        if (scan_index, stage) == (3, "detector"):
            raise OSError("detector failed")

    def run_scans(scheduler):
        for scan_index in range(20):
            scheduler.submit(make_job(), partial(run_stage, scan_index))
            scheduler.submit_output(partial(outputs.append, scan_index))
        scheduler.wait()

    with closing(Scheduler(OVERLAPPED)) as scheduler, pytest.raises(OSError, match="detector"):
        run_scans(scheduler)
    assert outputs == [0, 1, 2]


def test_live_policy_drops_stale_background_stages_but_no_pose():
    scheduler, localized, detected, may_finish = Scheduler(LIVE), [], SimpleQueue(), Event()

    def run_stage(scan_index, stage):
        if stage == "detector":
            detected.put(scan_index)
            may_finish.wait(TIMEOUT)
        elif stage == "localizer":
            localized.append(scan_index)

    scheduler.submit(make_job(), partial(run_stage, 0))
    assert detected.get(timeout=TIMEOUT) == 0
    for scan_index in range(1, 5):
        scheduler.submit(make_job(), partial(run_stage, scan_index))
    may_finish.set()
    assert detected.get(timeout=TIMEOUT) == 4
    assert (localized, scheduler.dropped_count) == ([0, 1, 2, 3, 4], 3)


@pytest.mark.parametrize(
    ("policy", "stages", "scan_period", "expected"),
    [
        (LIVE, STAGE_ORDER, 200, ["segmenter", "localizer"]),
        (LIVE, STAGE_ORDER, 105, ["localizer"]),
        (LIVE, ["segmenter"], 105, ["segmenter"]),
        (OVERLAPPED, STAGE_ORDER, 105, ["segmenter", "localizer"]),
    ],
)
def test_segmenter_moves_to_background_if_the_pose_would_be_late(
    policy, stages, scan_period, expected
):
    with closing(Scheduler(policy)) as scheduler:
        job = make_job(stages, normalize=10, odometry=40, localizer=50)
        for _ in range(policy.duration_window):
            find_foreground_stages(scheduler, job)
        assert find_foreground_stages(scheduler, job, scan_period=scan_period) == expected
