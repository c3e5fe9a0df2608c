"""`pt3 bench`."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pt3_perception.cli.terminal import PositiveInt, print_scores, reserve_outputs, save_json
from pt3_perception.core.errors import InputError

if TYPE_CHECKING:
    from pt3_perception.core.arrays import Array
    from pt3_perception.core.scan import Scan

_DEFAULT_SCAN_COUNTS = {"networks": 8, "optional": 8, "width": 30, "terrain": 8}
_PEER_MODULES = {"networks": "spconv", "localization": "kiss_matcher", "terrain": "pypatchworkpp"}


def bench(
    input: Path | None = None,  # noqa: A002
    /,
    *,
    of: Literal[
        "networks", "localization", "nodes", "soak", "optional", "width", "terrain"
    ] = "networks",
    topic: str | None = None,
    scans: PositiveInt | None = None,
    rounds: PositiveInt = 3,
    paper: bool = False,
    poses: Path | None = None,
    device: str = "auto",
    out: Path | None = None,
) -> None:
    """Time this package against other libraries, if they are installed.

    Args:
        input: A bag or cloud files. By default, simulated 64-beam scans.
        of: `networks` against spconv; `localization` against KISS-ICP, small_gicp and
            KISS-Matcher; the `nodes` over DDS; or a `soak` of them, with injected faults; the
            `optional` networks; `width`: every command and Python call, at three scan sizes;
            or the `terrain` against Patchwork++, with the smallest obstacles and drops it marks.
        topic: The bag's PointCloud2 topic, if it has several.
        scans: How many scans to take from the start: 8 for networks and the terrain, 30 for
            `width`, else 160.
        rounds: For networks, timed passes over the scans. For a soak, thousands of scans.
        paper: Also time the paper-size networks. A CPU takes minutes, on the first scan alone.
        poses: For localization on a recording: its true trajectory, as a TUM file.
        device: `cpu`, `cuda` or `cuda:N`.
        out: A new JSON file for the results.
    """
    from pt3_perception.benchmarks import machine, timing
    from pt3_perception.ops.backend_selection import choose_device

    if input and of == "width":
        raise InputError("--of width simulates its own inputs")
    reserve_outputs(out)
    benchmark = timing.Benchmark(choose_device(device), rounds)
    input_scans, truth = _load_scans(
        input, topic, poses, scans or _DEFAULT_SCAN_COUNTS.get(of, 160)
    )
    header = {
        "machine": machine.describe_device(benchmark.device),
        "input": str(input or "simulated"),
        "scans": len(input_scans),
        "points": sum(map(len, input_scans)) // len(input_scans),
    }
    print("{machine}; {scans} scans of {points:,} points: {input}".format(**header))
    rows: Iterable[tuple[str, dict[str, float]]]
    if of == "networks" and benchmark.device.type == "cuda":
        from pt3_perception.benchmarks import gpu

        rows = gpu.benchmark_default_networks(input_scans, benchmark)
        rows = chain(rows, gpu.benchmark_paper_networks(input_scans, benchmark) if paper else ())
    elif of == "networks":
        from pt3_perception.benchmarks import layers, networks

        rows = chain(
            layers.benchmark_layers(input_scans[0], benchmark),
            networks.benchmark_default_networks(input_scans, benchmark),
        )
        rows = chain(
            rows, networks.benchmark_paper_networks(input_scans[0], benchmark) if paper else ()
        )
    elif of == "localization":
        from pt3_perception.benchmarks.localization import benchmark_localization

        if truth is None or len(truth) != len(input_scans):
            raise InputError(
                f"--of localization needs --poses with {len(input_scans)} lines, one per scan"
            )
        rows = benchmark_localization(input_scans, truth)
    elif of == "optional":
        from pt3_perception.benchmarks.optional_networks import benchmark_optional_networks

        rows = benchmark_optional_networks(input_scans, benchmark)
    elif of == "terrain":
        from pt3_perception.benchmarks.terrain import benchmark_terrain

        rows = benchmark_terrain(input_scans, benchmark)
    elif of == "width":
        from pt3_perception.benchmarks.entry_points import benchmark_entry_points

        rows = benchmark_entry_points(len(input_scans), benchmark)
    elif find_spec("rclpy"):
        from pt3_perception.nodes import benchmark as nodes

        rows = (
            nodes.measure_latencies(input_scans)
            if of == "nodes"
            else nodes.run_soak_test(input_scans, 1000 * rounds)
        )
    else:
        raise InputError(f"--of {of} needs ROS 2: source its setup file")
    results = {}
    for name, row in rows:
        results[name] = row
        print_scores({name: row})
    if of in _PEER_MODULES and not find_spec(_PEER_MODULES[of]):
        print("For the comparison, install this package's extra `peers`.", file=sys.stderr)
    save_json(out, {**header, "results": results})


def _load_scans(
    path: Path | None, topic: str | None, poses: Path | None, scan_count: int
) -> tuple[list[Scan], Array | None]:
    """The first scans of a recording or a simulation, and their true poses if those are known."""
    import numpy as np

    from pt3_perception.io.recording import read_scans
    from pt3_perception.io.trajectories import read_tum
    from pt3_perception.simulation.drive import simulate_drive

    if path:
        scans = list(islice(read_scans(path, topic), scan_count))
        return scans, read_tum(poses)[1][:scan_count] if poses else None
    frames = list(simulate_drive(scan_count))
    return [frame.scan for frame in frames], np.array([frame.pose for frame in frames])
