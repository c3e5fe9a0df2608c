"""Every command and Python call on three sizes of simulated scan, each about ten times the last."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import torch

from pt3_perception.benchmarks.timing import Benchmark, BenchmarkCase, ResultRow
from pt3_perception.core.errors import InputError
from pt3_perception.io.recording import read_scans
from pt3_perception.localization.localizer import Localizer
from pt3_perception.localization.registration.registrar import Registrar
from pt3_perception.perception.detector import Detector
from pt3_perception.perception.segmenter import Segmenter
from pt3_perception.runtime.pipeline import Pipeline

_SENSORS = ((16, 800), (64, 1900), (160, 7600))  # beams, columns
_SEED = 2027
# A child's `ru_maxrss` starts at its parent's, so the child prints its own peak (VmHWM).
_CHILD_SCRIPT = """
import atexit
from pt3_perception.cli.main import start
atexit.register(lambda: print(open("/proc/self/status").read()))
start()
"""
_COMMANDS = {
    "inspect": "inspect sim/drive.bag2",
    "map": "map sim/drive.bag2 --out map.pcd",
    "run": "run sim/drive.bag2 --out a",
    "run in the map": "run sim/drive.bag2 --out b --map map.pcd",
    "eval of a run": "eval a --truth sim/index/simulated.jsonl --report eval.html",
    "eval of a dataset": "eval sim/index/simulated.jsonl",
    "compare": "compare a b --truth sim/poses.tum --metres-lost 9 --points-lost 100",
    "register": "register sim/drive/000000.bin sim/drive/000001.bin",
    "train, 10 steps": "train segmenter sim/index/simulated.jsonl --steps 10 --out trained",
}
_FIXED_SIZE_COMMANDS = {
    "--help": "--help",
    "shapes generate": "shapes generate --out car.ply",
    "shapes upsample": "shapes upsample car.ply --side 16 --out finer.ply",
    "classify": "classify car.ply",
    "demo": "demo --out demo",
}


def _measure_command(arguments: str, directory: str) -> tuple[float, float]:
    """Run `pt3 ARGUMENTS` in a new process. Returns its wall time (s) and peak RSS (MB)."""
    command, start = [sys.executable, "-c", _CHILD_SCRIPT, *arguments.split()], perf_counter()
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    if process.returncode:
        raise InputError(
            f"`pt3 {arguments}` failed with returncode={process.returncode}: {process.stderr}"
        )
    return perf_counter() - start, int(process.stdout.rpartition("VmHWM:")[2].split()[0]) / 1e3


def _benchmark_commands(
    title: str, commands: dict[str, str], directory: str
) -> Iterator[tuple[str, ResultRow]]:
    measurements = {
        name: _measure_command(arguments, directory) for name, arguments in commands.items()
    }
    for column, unit in enumerate(("s", "MB")):
        yield f"{title} ({unit})", {name: values[column] for name, values in measurements.items()}


def benchmark_entry_points(
    scan_count: int, benchmark: Benchmark
) -> Iterator[tuple[str, ResultRow]]:
    with TemporaryDirectory() as directory:
        yield from _benchmark_commands("commands", _FIXED_SIZE_COMMANDS, directory)
    for beams, columns in _SENSORS:
        with TemporaryDirectory() as directory:
            sensor = f"--sensor.beams {beams} --sensor.columns {columns}"
            simulate = f"simulate --out sim --scans {scan_count} --seed {_SEED} {sensor}"
            size = f"{beams} beams by {columns} columns"
            yield from _benchmark_commands(
                f"{size}, commands", {"simulate": simulate} | _COMMANDS, directory
            )
            yield f"{size}, Python (ms)", _benchmark_calls(Path(directory), benchmark)


def _benchmark_calls(directory: Path, benchmark: Benchmark) -> ResultRow:
    start, scans = perf_counter(), list(read_scans(directory / "sim/drive.bag2"))
    read_milliseconds, thread_count = (
        1e3 * (perf_counter() - start) / len(scans),
        torch.get_num_threads(),
    )
    registrar = Registrar.load()
    calls: dict[str, Callable[[Any], object]] = {
        "Segmenter": Segmenter.load(),
        "Detector": Detector.load(),
        "Localizer": Localizer.load(directory / "map.pcd"),
        "Pipeline": Pipeline.load(),
    }
    times = benchmark.measure_milliseconds(
        {name: BenchmarkCase(run, thread_count) for name, run in calls.items()}, scans
    )
    pair = {"Registrar": BenchmarkCase(lambda scan: registrar(scan, scans[0]), thread_count)}
    return (
        {"points": len(scans[0]), "read_scans": read_milliseconds}
        | times
        | benchmark.measure_milliseconds(pair, scans[-2:])
    )
