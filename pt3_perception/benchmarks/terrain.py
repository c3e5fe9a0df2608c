"""The terrain stage: its time beside Patchwork++, and the smallest hazards that it marks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec

import numpy as np

from pt3_perception.benchmarks.timing import (
    OWN_CASE,
    Benchmark,
    BenchmarkCase,
    ResultRow,
    make_timing_row,
)
from pt3_perception.core.context import Context
from pt3_perception.core.poses import make_yaw_transform
from pt3_perception.core.scan import Scan
from pt3_perception.core.terrain import OCCUPIED
from pt3_perception.simulation.beam_patterns import BEAM_PATTERNS, MID_360, BeamPattern
from pt3_perception.simulation.yard import make_block, make_dock, make_floor, simulate_site_scan
from pt3_perception.terrain.analyzer import TerrainAnalyzer
from pt3_perception.terrain.leveling import normalize_scan

PATTERNS = {pattern.name: pattern for pattern in (*BEAM_PATTERNS, MID_360)}
_PEER_CASE = "Patchwork++"
_SENSOR_HEIGHTS = {"VLP-16": 0.7, "Mid-360": 0.5, "HDL-32E": 1.0, "OS1-128": 1.0, "HDL-64E": 1.75}
_RANGES = (2.0, 4.0, 8.0, 10.0, 15.0)  # m
_SIZES = (0.2, 0.3, 0.5, 1.0)  # m
_BLOCK_WIDTH = 0.5  # m
_APPROACH_STEP, _APPROACH_SCAN_COUNT = 0.4, 6  # m between scans: the last 2 m of an approach
_TRIAL_COUNT, _MAX_MISS_COUNT = 20, 1


def benchmark_terrain(
    scans: Sequence[Scan], benchmark: Benchmark
) -> Iterator[tuple[str, ResultRow]]:
    """The time per scan on one thread, then each sensor's smallest block and drop (m) by range."""
    analyzer = TerrainAnalyzer.load()
    leveled_scans = [normalize_scan(scan) for scan in scans]
    cases = {
        OWN_CASE: BenchmarkCase(lambda index: analyzer(scans[index])),
        "after leveling": BenchmarkCase(lambda index: analyzer.analyze(leveled_scans[index])),
    }
    if find_spec("pypatchworkpp"):
        module = import_module("pypatchworkpp")
        parameters = module.Parameters()
        parameters.sensor_height = leveled_scans[0].sensor_height
        peer = module.patchworkpp(parameters)
        clouds = [
            np.pad(scan.xyz[scan.valid], ((0, 0), (0, 1)), constant_values=1) for scan in scans
        ]
        cases[_PEER_CASE] = BenchmarkCase(lambda index: peer.estimateGround(clouds[index]))
    milliseconds = benchmark.measure_milliseconds(cases, range(len(scans)))
    yield "terrain", make_timing_row(milliseconds, (_PEER_CASE,))
    for name, height in _SENSOR_HEIGHTS.items():
        for hazard in ("block", "drop"):
            row = {
                f"at {distance:g} m": _find_smallest_size(PATTERNS[name], height, hazard, distance)
                for distance in _RANGES
            }
            title = f"{name}, {height:g} m up: smallest {hazard} (m)"
            yield title, {key: size for key, size in row.items() if size is not None}


def _find_smallest_size(
    pattern: BeamPattern, height: float, hazard: str, distance: float
) -> float | None:
    """The first of `_SIZES` that is marked in 95% of the trials."""
    for size in _SIZES:
        miss_count = 0
        for seed in range(_TRIAL_COUNT):
            miss_count += not is_hazard_marked(pattern, height, (hazard, size, distance), seed)
            if miss_count > _MAX_MISS_COUNT:
                break
        else:
            return size
    return None


def is_hazard_marked(
    pattern: BeamPattern,
    sensor_height: float,
    hazard: tuple[str, float, float],
    seed: int,
    scan_count: int = _APPROACH_SCAN_COUNT,
) -> bool:
    """Whether the grid has an occupied cell at a hazard, after `scan_count` scans of an approach.

    `hazard` is "block" or "drop", its height or depth (m), and its final distance (m). `seed`
    varies that distance by 10%, the sensor's height by 5%, and its yaw.
    """
    (hazard_type, size, distance), rng = hazard, np.random.default_rng(seed)
    distance, height = (distance, sensor_height) * rng.uniform((0.9, 0.95), (1.1, 1.05))
    block = make_block(distance + _BLOCK_WIDTH / 2, 0, (_BLOCK_WIDTH, _BLOCK_WIDTH, size))
    solids = [block, make_floor()] if hazard_type == "block" else make_dock(distance, size)
    analyzer, context = (
        TerrainAnalyzer.load(),
        Context(make_yaw_transform(0, (0, 0, height)), height),
    )
    yaw = rng.uniform(-np.pi, np.pi)
    for index in range(scan_count):
        pose = make_yaw_transform(yaw, ((index + 1 - scan_count) * _APPROACH_STEP, 0, height))
        scan, _ = simulate_site_scan(solids, pattern, pose, seed * scan_count + index)
        grid = analyzer.update(normalize_scan(scan, context=context), context, pose).grid
    x, y = np.mgrid[-0.3:0.6:0.05, -0.3:0.31:0.05].reshape(2, -1)
    xyz = np.column_stack([distance + x, y, np.full(len(x), -height)]) @ pose[:3, :3]
    return bool((grid.get_values(xyz) == OCCUPIED).any())
