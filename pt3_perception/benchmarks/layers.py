"""Single convolutions on a CPU, each with its neighbor search, and the CPU's peak throughput."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from pt3_perception.benchmarks.timing import Benchmark, BenchmarkCase, ResultRow, make_timing_row
from pt3_perception.core.scan import Scan
from pt3_perception.models.inputs.nuscenes import SweepMeanVoxelizer
from pt3_perception.ops.backend_selection import choose_backend
from pt3_perception.ops.reference import GROUP_COUNT, Backend
from pt3_perception.ops.sites import Grid, Kernel, Sites
from pt3_perception.perception.nuscenes_sweeps import convert_to_sweep
from pt3_perception.terrain.leveling import normalize_scan

_MAX_SITE_COUNT = 20_000  # spconv's kernel map for 17x17x17 takes 40 kB per site
_LAYERS = ((3, 16), (3, 32), (3, 64), (7, 16), (17, 16))  # kernel size, channel count
_MATRIX_SIZE = 1024


def benchmark_layers(scan: Scan, benchmark: Benchmark) -> Iterator[tuple[str, ResultRow]]:
    """Time each of `_LAYERS` on the middle of `scan`, in the released LargeKernel3D's voxels."""
    points, voxelizer = (
        torch.from_numpy(convert_to_sweep(normalize_scan(scan))),
        SweepMeanVoxelizer(),
    )
    full_grid = voxelizer(voxelizer.select_points(points), Backend()).sites.grid
    keys = full_grid.keys[max(len(full_grid) - _MAX_SITE_COUNT, 0) // 2 :][:_MAX_SITE_COUNT]
    for size, channels in _LAYERS:
        shapes = (len(keys), channels), (GROUP_COUNT, channels, channels), (size**3, channels)
        x, weight, embedding = map(torch.randn, shapes)
        cases = {}
        for name, (backend, precision) in benchmark.backend_options.items():
            ops = choose_backend(backend, benchmark.device, low_precision=precision == "auto")
            cases[name] = BenchmarkCase(partial(_run_layer, ops, size, x, weight, embedding))
        title = f"{'' if size == 3 else 'grouped '}{size}x{size}x{size}, {channels} channels"
        grids = [Grid(keys, full_grid.shape) for _ in range(5 if size < 17 else 1)]
        yield title, make_timing_row(benchmark.measure_milliseconds(cases, grids))


def _run_layer(
    ops: Backend, size: int, x: Tensor, weight: Tensor, embedding: Tensor, grid: Grid
) -> Tensor:
    neighbors = Sites(grid, ops).get_submanifold_map(Kernel.centered(size))
    if size == 3:
        return ops.conv(x, weight, None, neighbors)
    return ops.partition_conv(x, weight, embedding, None, neighbors)


def measure_peak_gflops(benchmark: Benchmark, precision: str) -> float:
    """GFLOP/s of one large dense matrix product: the higher of torch's and our own."""
    x, weight = torch.randn(2, _MATRIX_SIZE, _MATRIX_SIZE)
    ops = choose_backend("auto", benchmark.device, low_precision=precision != "float32")
    cases = {
        "ours": BenchmarkCase(lambda _: ops.linear(x, weight, None)),
        "torch": BenchmarkCase(lambda _: x @ x),  # in float32: torch has no fast int16 product
    }
    milliseconds = min(benchmark.measure_milliseconds(cases, [None] * 3).values())
    return 2 * _MATRIX_SIZE**3 / 1e6 / milliseconds
