"""The networks on a GPU, from leveled points on the host to results on the host."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from pt3_perception.benchmarks.gpu_peers import AUTHORS_PACKAGE, Runner, list_peers
from pt3_perception.benchmarks.timing import OWN_CASE, Benchmark, ResultRow
from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.core.poses import make_yaw_transform
from pt3_perception.core.scan import Scan
from pt3_perception.models.largekernel3d import centerpoint
from pt3_perception.models.ptv3 import pointcept
from pt3_perception.models.weights.file import save_weights
from pt3_perception.ops.forward_pass import run_eagerly
from pt3_perception.perception.detector import Detector
from pt3_perception.perception.segmenter import Segmenter
from pt3_perception.runtime.pipeline import Pipeline
from pt3_perception.terrain.leveling import LeveledScan, normalize_scan

_SWEEP_COUNT = 10
_SWEEP_STEP = np.array([0.1, 0.013, 0, 0, 0.05], np.float32)
"""From one sweep to the one before it: meters of a slow vehicle, and seconds of age."""
_MAX_BOX_DISTANCE = 0.1


def benchmark_default_networks(
    scans: Sequence[Scan], benchmark: Benchmark
) -> Iterator[tuple[str, ResultRow]]:
    for network_class in (Segmenter, Detector):
        network = network_class.load(device=str(benchmark.device))
        row = benchmark_network(network, scans, benchmark.round_count)
        yield f"default {network.metadata.role}", row
    yield "Pipeline", _benchmark_pipeline(scans, benchmark.device)


def benchmark_paper_networks(
    scans: Sequence[Scan], benchmark: Benchmark
) -> Iterator[tuple[str, ResultRow]]:
    """With random weights. LargeKernel3D gets ten shifted copies of a scan as its sweeps."""
    for name, metadata, network_class in (
        ("paper-size PTv3", pointcept.METADATA, Segmenter),
        ("paper-size LargeKernel3D", centerpoint.METADATA, Detector),
    ):
        with TemporaryDirectory() as directory:
            torch.manual_seed(0)
            save_weights(
                path := Path(directory) / "random.safetensors", metadata, metadata.build_model()
            )
            network = network_class.load(path, device=str(benchmark.device))
        yield name, benchmark_network(network, scans, benchmark.round_count)


def _rotate_scans(scans: Sequence[Scan], round_count: int) -> list[LeveledScan]:
    """Each scan at another heading in each round, so that no size that a cache has seen repeats."""
    rng, leveled_scans, rotated = np.random.default_rng(0), list(map(normalize_scan, scans)), []
    for leveled in leveled_scans * round_count:
        points = leveled.points.copy()
        points[:, :2] = points[:, :2] @ make_yaw_transform(rng.uniform(0, 2 * np.pi))[:2, :2]
        rotated.append(replace(leveled, points=points))
    return rotated


def benchmark_network(
    network: Segmenter | Detector, scans: Sequence[Scan], round_count: int
) -> ResultRow:
    """Medians. All runners run on each input in turn; a first round warms them up."""
    if network.engine is None:
        raise InputError(f"the benchmark needs CUDA graphs, got {network.description}")
    threshold = network.candidate_threshold if isinstance(network, Detector) else 0.0
    peers = dict(list_peers(network, threshold))
    runners: dict[str, Runner] = {
        OWN_CASE: lambda points: network.submit_points(points, threshold)(),
        "ours, no graph": partial(
            run_eagerly, network.forward, network.backend, network.device, threshold=threshold
        ),
        **peers,
    }
    seconds: dict[str, list[float]] = {}
    agreements: dict[str, list[float]] = {name: [] for name in peers if name != AUTHORS_PACKAGE}
    for leveled in _rotate_scans(scans, round_count + 1):
        points, outputs = network.get_input(leveled), {}
        submit: Callable[[LeveledScan], Callable[[], object]] = network.submit
        if isinstance(network, Detector) and network.requires_sweeps:
            points = np.concatenate([points + age * _SWEEP_STEP for age in range(_SWEEP_COUNT)])
            submit = partial(network.submit, sweeps=points)
        for name, run in runners.items():
            start = perf_counter()
            with torch.inference_mode():
                outputs[name] = run(points)
            seconds.setdefault(name, []).append(perf_counter() - start)
        start = perf_counter()
        submit(leveled)()
        seconds.setdefault("ours, as Labels or Boxes", []).append(perf_counter() - start)
        for name, fractions in agreements.items():
            fractions.append(
                measure_agreement(network.metadata.role, outputs[OWN_CASE], outputs[name])
            )
    medians = {name: 1e3 * float(np.median(times[len(scans) :])) for name, times in seconds.items()}
    row = {"points": float(len(points))} | {
        f"{name} (ms)": median for name, median in medians.items()
    }
    if peers:
        row["speed-up on the fastest peer"] = (
            min(medians[name] for name in peers) / medians[OWN_CASE]
        )
    row |= {
        f"agreement with {name}": float(np.mean(fractions))
        for name, fractions in agreements.items()
    }
    return row | count_cuda_calls(partial(runners[OWN_CASE], points))


def measure_agreement(role: str, actual: list[Array], expected: list[Array]) -> float:
    """The fraction of equal labels, or of the expected boxes with an actual one within 10 cm."""
    if role == "segmenter":
        return float(np.mean(actual[1][actual[0]] == expected[1][expected[0]]))
    centers, expected_centers = (
        np.concatenate(outputs[1:])[:, :3] for outputs in (actual, expected)
    )
    is_match = np.linalg.norm(centers[:, None] - expected_centers, axis=2) < _MAX_BOX_DISTANCE
    return float(is_match.any(axis=0).mean()) if len(expected_centers) else float(not len(centers))


def count_cuda_calls(run: Callable[[], object]) -> ResultRow:
    """The host's calls into CUDA during `run`, less those of the profiler itself."""

    def record_calls(function: Callable[[], object]) -> Counter[str]:
        with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
            function()
        return Counter(event.name for event in profiler.events())

    run()
    calls = record_calls(run) - record_calls(lambda: None)
    return {
        label: float(
            sum(count for name, count in calls.items() if name.startswith("cu") and part in name)
        )
        for label, part in (
            ("graph replays", "GraphLaunch"),
            ("other kernel launches", "LaunchKernel"),
            ("host synchronizations", "Synchronize"),
        )
    }


def _benchmark_pipeline(scans: Sequence[Scan], device: torch.device) -> ResultRow:
    """The median of each step on consecutive scans. A network's is what the host still waits."""
    pipeline = Pipeline.load(
        {stage: {"device": str(device)} for stage in ("segmenter", "detector")}
    )
    pipeline.warm_up()
    steps = []
    for scan in scans:
        start = perf_counter()
        steps.append(pipeline(scan).seconds | {"total": perf_counter() - start})
    return {
        f"{name} (ms)": 1e3 * float(np.median([step[name] for step in steps])) for name in steps[0]
    }
