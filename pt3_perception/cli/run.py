"""`pt3 run`."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from pt3_perception.cli.terminal import PositiveInt, StringTuple, show_progress
from pt3_perception.core.errors import InputError

if TYPE_CHECKING:
    from pt3_perception.replay.run_config import RunConfig
    from pt3_perception.report.content import Report


def run(
    input: Path,  # noqa: A002
    /,
    *,
    out: Path,
    map: Path | None = None,  # noqa: A002
    topic: str | None = None,
    imu: str | None = None,
    odom: str | None = None,
    config: Path | None = None,
    namespace: str | None = None,
    truth: StringTuple = (),
    label_set: str | None = None,
    clouds: Annotated[bool, Parameter(negative="--no-clouds")] = True,
    jobs: PositiveInt | None = None,
    ray: str | None = None,
) -> None:
    """Replay a recording, or a directory of bags: labeled clouds, boxes, poses and a report.

    Repeat the command to resume an interrupted run.

    Args:
        input: A ROS 1 or ROS 2 bag, a cloud file, or a directory of cloud files or of bags.
        out: The output directory. A finished run in it is never overwritten.
        map: A PCD, PLY or LAS map, or a directory of tiles, to localize in.
        topic: The bag's cloud topic, if it has several.
        imu: The bag's IMU topic, or none. By default the likeliest, which is logged.
        odom: The bag's wheel odometry topic, or none, which also ignores the odometry in TF.
        config: A parameter file, as for the nodes.
        namespace: The robot whose sections of the config apply, if it has several.
        truth: Ground truth to score the run against, as for `pt3 eval`.
        label_set: The label set of the ground truth's ids, such as semantickitti.
        clouds: Record the labeled clouds, which are nearly all of the output's size.
        jobs: For a directory of bags: the number of concurrent runs. By default one for each core.
        ray: For a directory of bags: the address of a Ray cluster to run them on.
    """
    from pt3_perception.io.bags.reader import find_bags
    from pt3_perception.io.config import read_config
    from pt3_perception.replay.run_config import RunConfig

    settings = read_config(config, namespace)
    run_config = RunConfig(input, out, settings, map, topic, clouds, truth, label_set, imu, odom)
    if bags := find_bags(input, out):
        _run_fleet(run_config, bags, jobs, ray)
    elif jobs or ray:
        _run_fleet(run_config, {input.resolve().name: input}, jobs, ray)
    else:
        from pt3_perception.replay.run import replay

        print_summary(replay(run_config, partial(show_progress, description="scans")), out)


def _run_fleet(
    config: RunConfig, bags: dict[str, Path], job_count: int | None, ray_address: str | None
) -> None:
    from pt3_perception.replay import fleet
    from pt3_perception.replay.workers import connect_ray_workers, start_local_workers

    directory = config.output_directory
    output = fleet.FleetOutput(config, bags)
    completed_bags: dict[str, dict[str, Any]] = {}
    with (
        connect_ray_workers(len(bags), job_count, ray_address)
        if ray_address
        else start_local_workers(len(bags), job_count)
    ) as workers:
        try:
            output.write_report({})  # so that a killed run's settings are known
            results = fleet.run_fleet(output.configs, workers)
            completed_bags.update(show_progress(results, len(bags), "bags"))
        finally:
            report = output.write_report(completed_bags)
    _print_with_path(report, directory)
    if failed_names := [name for name, bag in sorted(completed_bags.items()) if bag["error"]]:
        raise InputError(f"these bags failed: {', '.join(failed_names)}")


def print_summary(summary: dict[str, Any], output_directory: Path) -> None:
    from pt3_perception.evaluation.reporting.run_report import make_run_report

    _print_with_path(make_run_report(summary), output_directory)


def _print_with_path(report: Report, output_directory: Path) -> None:
    from pt3_perception.cli.tables import print_report
    from pt3_perception.io.results.run_files import REPORT

    print_report(report, with_details=False)
    print(f"\nReport: {(output_directory / REPORT).resolve()}")
