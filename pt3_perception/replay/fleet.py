"""Runs many bags concurrently, and writes their common report. A failure affects one bag only."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pt3_perception import __version__
from pt3_perception.core.atomic_files import write_atomically
from pt3_perception.core.errors import InputError
from pt3_perception.evaluation.reporting.fleet_report import make_fleet_report
from pt3_perception.io.output_files import prepare_output_directory
from pt3_perception.io.results import run_files
from pt3_perception.replay.run_config import RunConfig, describe_settings
from pt3_perception.replay.workers import WorkerDiedError, WorkerPool
from pt3_perception.report.content import Report
from pt3_perception.report.page import write_report

_MAX_ATTEMPT_COUNT = 3


def _run_with_retries(config: RunConfig, workers: WorkerPool) -> dict[str, Any]:
    """The bag's entry in `summary.json`. If a worker dies, another resumes from the checkpoint."""
    for crash_count in range(_MAX_ATTEMPT_COUNT):
        with suppress(WorkerDiedError):
            error, metrics = workers.run_bag(config)
            return {"error": error or None, "workers_died": crash_count, "figures": metrics}
    error = (
        f"its worker died {_MAX_ATTEMPT_COUNT} times, possibly from lack of memory: lower --jobs"
    )
    return {"error": error, "workers_died": _MAX_ATTEMPT_COUNT, "figures": {}}


def run_fleet(
    configs: Mapping[str, RunConfig], workers: WorkerPool
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each bag's name and entry, in order of completion. Finished runs are not repeated."""
    executor = ThreadPoolExecutor(workers.size)
    try:
        names_by_future = {
            executor.submit(_run_with_retries, config, workers): name
            for name, config in configs.items()
        }
        for future in as_completed(names_by_future):
            yield names_by_future[future], future.result()
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


class FleetOutput:
    """A batch run's directory. Later runs with the same settings add their bags to its summary."""

    def __init__(self, config: RunConfig, bags: Mapping[str, Path]) -> None:
        """Raises InputError, and writes nothing, if `bags` would contradict what it holds."""
        self._config, directory = config, config.output_directory
        self.configs = {
            name: replace(config, input=bag_path, output_directory=directory / name)
            for name, bag_path in bags.items()
        }
        self._identity = replace(config, input=Path(os.devnull)).compute_identity()
        summary = run_files.read_summary(directory) if run_files.is_run(directory) else {}
        reserved_names = () if "bags" in summary else (*run_files.FILES, run_files.CHECKPOINT)
        prepare_output_directory(directory, *reserved_names)
        self._previous_bags: dict[str, Mapping[str, Any]] = {
            name: bag
            for name, bag in summary.get("bags", {}).items()
            if run_files.is_run(directory / name)
        }
        if self._previous_bags and summary.get("identity") != self._identity:
            raise InputError(
                f"{directory} already holds a batch run with another map, config, weights or "
                "version. Nothing is overwritten: choose a new --out"
            )
        self._bag_identities = {name: _identify_bag(bag) for name, bag in self.configs.items()}
        for name in sorted(self._previous_bags.keys() & bags.keys()):
            if self._previous_bags[name].get("identity") != self._bag_identities[name]:
                raise InputError(
                    f"{directory / name} holds the run of another bag than {bags[name]}, or it has "
                    "changed since. Nothing is overwritten: move that run, or choose a new --out"
                )

    def write_report(self, completed_bags: Mapping[str, Mapping[str, Any]]) -> Report:
        """Write the summary and the report. A bag that no run has completed was interrupted."""
        config, bags = self._config, dict(self._previous_bags)
        interrupted_bag = {
            "error": "it was interrupted: repeat the command to resume",
            "workers_died": 0,
            "figures": {},
        }
        for name, identity in self._bag_identities.items():
            bag = completed_bags.get(name) or bags.get(name, interrupted_bag)
            bags[name] = {**bag, "identity": identity}
        summary = {
            "format": run_files.FORMAT_VERSION,
            "version": __version__,
            "input": str(config.input),
            "identity": self._identity,
            "settings": describe_settings(config),
            "bags": dict(sorted(bags.items())),
        }
        with write_atomically(config.output_directory / run_files.SUMMARY) as file:
            file.write(json.dumps(summary, indent=2).encode())
        report = make_fleet_report(summary, config.output_directory, config.truth, has_links=True)
        write_report(report, config.output_directory / run_files.REPORT)
        return report


def _identify_bag(config: RunConfig) -> str:
    """Empty for an unreadable bag, whose own run reports the error."""
    try:
        return config.compute_identity()
    except OSError:
        return ""
