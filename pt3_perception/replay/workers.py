"""Worker pools for a fleet's runs: local processes, or a Ray cluster."""

from __future__ import annotations

import logging
import os
import re
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from multiprocessing import get_context, parent_process
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any, NamedTuple

from pt3_perception.core.error_text import describe_error
from pt3_perception.core.errors import InputError
from pt3_perception.core.escaping import configure_logging
from pt3_perception.evaluation.runs.scoring import score_run
from pt3_perception.evaluation.runs.summary import make_fleet_row, require_results
from pt3_perception.io.results import run_files
from pt3_perception.ops.cpu.allocator import retain_freed_memory
from pt3_perception.replay.run_config import RunConfig

RunResult = tuple[str, dict[str, float]]
"""The error message, which is empty on success; and the run's metrics."""
_BYTES_PER_WORKER = 1.5e9


class WorkerDiedError(Exception):
    """The worker's process ended without a result, as when it is killed for lack of memory."""


class WorkerPool(NamedTuple):
    size: int
    """The maximum number of concurrent `run_bag` calls."""
    run_bag: Callable[[RunConfig], RunResult]
    """Blocks until a worker has run the bag, or raises WorkerDiedError."""


def _run_in_worker(config: RunConfig, thread_count: int) -> RunResult:
    retain_freed_memory()
    configure_logging()
    try:
        if (summary := _read_finished_summary(config)) is None:
            import torch

            from pt3_perception.replay.run import replay

            torch.set_num_threads(thread_count)
            summary = replay(config)
        else:
            require_results(summary)
            directory, truth = config.output_directory, config.truth
            summary["scores"] = score_run(directory, truth, config.label_set)[0] if truth else {}
    except (InputError, OSError) as error:
        return describe_error(error), {}
    except Exception as error:
        logging.getLogger(__name__).exception("%s failed", config.input)
        return describe_error(error), {}
    return "", make_fleet_row(summary)


def _read_finished_summary(config: RunConfig) -> dict[str, Any] | None:
    """The summary, if the output directory holds a finished run with `config`'s identity."""
    directory = config.output_directory
    if (directory / run_files.CHECKPOINT).exists() or not (directory / run_files.SUMMARY).exists():
        return None
    summary = run_files.read_summary(directory)
    return summary if summary.get("identity") == config.compute_identity() else None


def _start_parent_monitor() -> None:
    """Exit this worker when its parent exits, so that a killed `pt3 run` leaves no orphans."""

    def exit_after_parent() -> None:
        if parent := parent_process():
            parent.join()
            os._exit(1)

    Thread(target=exit_after_parent, daemon=True).start()


def _create_process_executor() -> ProcessPoolExecutor:
    """It has one process, because a process that dies breaks its whole executor."""
    return ProcessPoolExecutor(1, get_context("spawn"), _start_parent_monitor)


@contextmanager
def start_local_workers(bag_count: int, job_count: int | None) -> Iterator[WorkerPool]:
    """`job_count` processes; by default one for each core, as far as memory allows."""
    core_count = len(os.sched_getaffinity(0))
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    default_count = max(min(core_count, int(memory_bytes / _BYTES_PER_WORKER)), 1)
    worker_count = min(bag_count, job_count or default_count)
    idle_executors: SimpleQueue[ProcessPoolExecutor] = SimpleQueue()

    def run_bag(config: RunConfig) -> RunResult:
        executor = idle_executors.get()
        try:
            return executor.submit(_run_in_worker, config, core_count // worker_count or 1).result()
        except BrokenProcessPool as error:
            executor = _create_process_executor()
            raise WorkerDiedError from error
        finally:
            idle_executors.put(executor)

    for _ in range(worker_count):
        idle_executors.put(_create_process_executor())
    try:
        yield WorkerPool(worker_count, run_bag)
    finally:
        while not idle_executors.empty():
            idle_executors.get().shutdown()


@contextmanager
def connect_ray_workers(
    bag_count: int, job_count: int | None, address: str
) -> Iterator[WorkerPool]:
    """Every Ray node needs this package, and the bags and the output at the same paths."""
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")  # its escape sequences would be shown as text
    try:
        import ray
    except ImportError as error:
        raise InputError("--ray needs this package's extra `ray`") from error
    try:
        if match := re.fullmatch(r"([\w.-]+):(\d+)", address):  # Ray itself retries for minutes
            socket.create_connection((match[1], int(match[2])), timeout=10).close()
        ray.init(address, logging_level=logging.WARNING)
    except (OSError, OverflowError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot connect to a Ray cluster at {address}: {error}") from error
    resources, working_directory = ray.cluster_resources(), Path.cwd()
    # Each GPU is shared by as many runs as there are cores per GPU, and by four at most.
    gpus_per_core = min(resources.get("GPU", 0) / resources.get("CPU", 1), 1)
    gpu_fraction = gpus_per_core and max(gpus_per_core, 0.25)
    task = ray.remote(num_cpus=1, num_gpus=gpu_fraction, max_retries=0)(_run_in_directory)

    def run_bag(config: RunConfig) -> RunResult:
        try:
            result: RunResult = ray.get(task.remote(working_directory, config))
        except ray.exceptions.RayTaskError as error:
            return describe_error(error.cause), {}
        except ray.exceptions.RayError as error:
            raise WorkerDiedError from error
        return result

    try:
        yield WorkerPool(min(bag_count, job_count or int(resources.get("CPU", 1))), run_bag)
    finally:
        ray.shutdown()


def _run_in_directory(working_directory: Path, config: RunConfig) -> RunResult:
    os.chdir(working_directory)  # `config` may hold relative paths
    return _run_in_worker(config, 1)
