"""Whole networks on a CPU, from a scan to its results. `gpu.py` times them on a GPU."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from pt3_perception.benchmarks.flop_counter import FlopCountingBackend
from pt3_perception.benchmarks.layers import measure_peak_gflops
from pt3_perception.benchmarks.timing import (
    OWN_CASE,
    SPCONV_CASE,
    Benchmark,
    BenchmarkCase,
    ResultRow,
    make_timing_row,
)
from pt3_perception.core.results import Boxes, Labels
from pt3_perception.core.scan import Scan
from pt3_perception.models.inputs.nuscenes import FirstPointVoxelizer
from pt3_perception.models.largekernel3d import centerpoint
from pt3_perception.models.ptv3 import pointcept
from pt3_perception.models.weights.file import save_weights
from pt3_perception.ops.reference import CURVES, Backend
from pt3_perception.perception.detector import Detector
from pt3_perception.perception.nuscenes_sweeps import convert_to_sweep
from pt3_perception.perception.segmenter import Segmenter
from pt3_perception.terrain.leveling import normalize_scan


def benchmark_default_networks(
    scans: Sequence[Scan], benchmark: Benchmark
) -> Iterator[tuple[str, ResultRow]]:
    yield "default segmenter", _benchmark_network(Segmenter, "default", scans, benchmark, {})
    yield "default detector", _benchmark_network(Detector, "default", scans, benchmark, {})


def benchmark_paper_networks(scan: Scan, benchmark: Benchmark) -> Iterator[tuple[str, ResultRow]]:
    """With random weights, which take as long as trained ones."""
    scans = [Scan(scan.xyz, scan.intensity, time=np.zeros(len(scan)))]  # explicitly one sweep
    with TemporaryDirectory() as directory:
        path = Path(directory) / "random.safetensors"
        save_weights(path, pointcept.METADATA, pointcept.METADATA.build_model())
        has_peer = all(map(find_spec, ("torch_pointcloud", "ocnn", "torchvision", "spconv")))
        peers = {"torch-pointcloud": _create_torch_pointcloud_case()} if has_peer else {}
        yield "paper-size PTv3", _benchmark_network(Segmenter, path, scans, benchmark, peers)
        save_weights(path, centerpoint.METADATA, centerpoint.METADATA.build_model())
        yield "paper-size LargeKernel3D", _benchmark_network(Detector, path, scans, benchmark, {})


def _benchmark_network(
    network_class: type[Segmenter | Detector],
    weights: str | Path,
    scans: Sequence[Scan],
    benchmark: Benchmark,
    peers: dict[str, BenchmarkCase],
) -> ResultRow:
    """Each backend's time, the agreement with spconv, and the fraction of peak GFLOP/s."""
    networks = {
        name: network_class.load(weights, device="cpu", backend=backend, precision=precision)
        for name, (backend, precision) in benchmark.backend_options.items()
    }
    network, cases = (
        networks[OWN_CASE],
        {name: BenchmarkCase(run) for name, run in networks.items()},
    )
    if (os.cpu_count() or 1) > 1:
        cases["two threads"] = BenchmarkCase(network, thread_count=2)
    milliseconds = benchmark.measure_milliseconds(cases | peers, scans)
    row = make_timing_row(milliseconds, (SPCONV_CASE, *peers))
    if "two threads" in milliseconds:
        row["gain from two threads"] = milliseconds[OWN_CASE] / milliseconds["two threads"]
    if SPCONV_CASE in networks and weights == "default":
        fractions = [_measure_agreement(network(s), networks[SPCONV_CASE](s)) for s in scans]
        row["agreement"] = float(np.mean(fractions))

    counting_network = network_class.load(weights, device="cpu")
    counting_network.backend = counter = FlopCountingBackend()
    for scan in scans:
        counting_network(scan)
    row["GFLOP"] = counter.flop_count / len(scans) / 1e9
    row["peak (GFLOP/s)"] = measure_peak_gflops(benchmark, network.backend.precision)
    row["share of peak"] = 1e3 * row["GFLOP"] / milliseconds[OWN_CASE] / row["peak (GFLOP/s)"]
    return row


def _measure_agreement(actual: Labels | Boxes, expected: Labels | Boxes) -> float:
    """The fraction of equal labels, or of the expected boxes with an actual one within 10 cm."""
    if isinstance(actual, Labels) or isinstance(expected, Labels):
        return float(np.mean(actual.ids == expected.ids))
    is_match = np.linalg.norm(actual.center[:, None] - expected.center, axis=2) < 0.1
    return float(is_match.any(axis=0).mean()) if len(expected) else float(not len(actual))


def _create_torch_pointcloud_case() -> BenchmarkCase:
    """Its PTv3 at the paper's sizes, after our voxelizer. FlashAttention needs a GPU."""
    from spconv.pytorch import SubMConv3d
    from torch_pointcloud.models.point_transformer_v3 import PointTransformerV3Segmentation

    patch_sizes = (pointcept.METADATA.config.patch,) * 5
    model = PointTransformerV3Segmentation(
        in_channels=4,
        num_classes=16,
        serialization_orders=CURVES,
        encoder_patch_size=patch_sizes,
        decoder_patch_size=patch_sizes[1:],
        use_flash_attn=False,
    ).eval()
    for module in model.modules():  # spconv's CPU build accepts a bias only in training mode
        module.training = isinstance(module, SubMConv3d)

    def segment_scan(scan: Scan) -> object:
        points = torch.from_numpy(convert_to_sweep(normalize_scan(scan)))
        voxels = FirstPointVoxelizer()(points, Backend())
        coords = voxels.sites.grid.coords
        logits = model(voxels.features, coords, coords.new_zeros(len(coords)))
        return logits.argmax(1)[voxels.rows]

    return BenchmarkCase(segment_scan)
