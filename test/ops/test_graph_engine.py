"""Fixed capacities give the results of exact sizes, with no wait for the device."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gpu_networks import NETWORK_NAMES, create_meta_bucket
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import pt3_perception as pt3
from pt3_perception.models.inputs.nuscenes import SweepMeanVoxelizer
from pt3_perception.models.inputs.voxelizer import DETECTOR_VOXELIZER, SEGMENTER_VOXELIZER
from pt3_perception.models.largekernel3d import network as largekernel3d
from pt3_perception.models.largekernel3d import unet
from pt3_perception.models.ptv3 import network as ptv3
from pt3_perception.models.ptv3 import pointcept
from pt3_perception.models.weights.file import save_weights
from pt3_perception.models.weights.metadata import DetectorMetadata, PTv3Metadata, UNetMetadata
from pt3_perception.ops.backend_selection import choose_device
from pt3_perception.ops.forward_pass import run_eagerly
from pt3_perception.ops.gpu import launch
from pt3_perception.ops.gpu.backend import TritonBackend
from pt3_perception.ops.gpu.engine import BucketLimits, GraphEngine
from pt3_perception.ops.reference import Backend
from pt3_perception.ops.sites import Kernel

pytestmark = pytest.mark.usefixtures("large_tiles")
DEVICE = choose_device("auto")
THRESHOLD = 0.1
SHARED_MEMORY_BYTES = {75: 64 * 1024, 87: 163 * 1024, 90: 227 * 1024, 120: 99 * 1024}
"""Per thread block, from the CUDA programming guide's table of compute capabilities."""

SMALL_PTV3 = ptv3.PTv3Config(
    inputs=16, classes=3, stem_size=3, widths=(16, 32), depths=(0, 2), decoder_widths=(16,),
    decoder_depths=(0,), patch=16, curves=(2, 1), mlp_ratio=1, shift_dilation=2, shift_patch=True,
)  # fmt: skip
SMALL_NECK = {"neck_widths": (16, 16), "neck_depths": (1, 1), "neck_output": 16, "head_width": 16}
CLASSES = {"classes": ("a", "b", "c"), "ground": ("a",), "movable": ()}
Stage = largekernel3d.StageConfig
METADATA = {
    "ptv3": PTv3Metadata(config=SMALL_PTV3, input=SEGMENTER_VOXELIZER, **CLASSES),
    "ptv3 on first points": PTv3Metadata(
        config=ptv3.PTv3Config(4, 3, 5, (16, 16), (0, 0), (16,), (0,)),
        input=pointcept.METADATA.input,
        **CLASSES,
    ),
    "unet": UNetMetadata(
        config=unet.UNetConfig(16, 3, Stage(16, Kernel.centered(1), 0), 3, (16,), (0,), (16,), 1),
        input=SEGMENTER_VOXELIZER,
        **CLASSES,
    ),
    "voting detector": DetectorMetadata(
        config=largekernel3d.LargeKernel3DConfig(
            16,
            (
                Stage(16, largekernel3d.DOWNSAMPLE_KERNEL, 1, 3, "partition"),
                Stage(16, Kernel((1, 1, 12), (1, 1, 12)), 0),
            ),
            layers=1,
            dense=False,
            tasks=(2,),
            branches=(("box", 10),),
            **SMALL_NECK,
        ),
        input=DETECTOR_VOXELIZER,
        classes=("a", "b"),
    ),
    "center-head detector": DetectorMetadata(
        config=largekernel3d.LargeKernel3DConfig(
            5, (Stage(16, Kernel((3, 3, 3), (2, 2, 2), (1, 1, 0)), 0),), tasks=(2,), **SMALL_NECK
        ),
        input=SweepMeanVoxelizer(cell=(0.5, 0.5, 0.5), corner=(-4.0, -4.0, 0.0), shape=(16, 16, 4)),
        classes=("a", "b"),
    ),
}


def create_points(count, extent=0.6, seed=0):
    points = np.random.default_rng(seed).uniform(
        (-extent, -extent, 0.2, 0, 0), (extent, extent, 0.9, 0, 1), (count, 5)
    )
    points[:, 3] = points[:, 2]
    return points.astype(np.float32)


def load_network(name, directory):
    torch.manual_seed(0)
    metadata, path = METADATA[name], directory / "weights.safetensors"
    save_weights(path, metadata, metadata.build_model())
    network_class = pt3.Detector if metadata.role == "detector" else pt3.Segmenter
    return network_class.load(path, device=str(DEVICE), backend="torch", precision="float32")


def create_engine(network, *point_capacities):
    return GraphEngine(network.forward, TritonBackend(), DEVICE, BucketLimits(point_capacities))


def assert_equals_reference(network, engine, points):
    expected = run_eagerly(network.forward, Backend(), DEVICE, points, THRESHOLD)
    for actual, reference in zip(engine.submit(points, THRESHOLD, {})(), expected, strict=True):
        np.testing.assert_allclose(actual, reference, atol=2e-4, rtol=0)
    return expected


@pytest.fixture
def nan_padding():
    """Every uninitialized float is NaN, and every uninitialized integer its largest value."""
    torch.use_deterministic_algorithms(mode=DEVICE.type == "cpu")
    yield
    torch.use_deterministic_algorithms(mode=False)


@pytest.mark.parametrize("name", METADATA)
def test_padding_and_earlier_scans_never_reach_a_result(name, tmp_path, nan_padding, monkeypatch):
    monkeypatch.delattr("pt3_perception.ops.gpu.engine.run_eagerly")  # no way around the bucket
    network = load_network(name, tmp_path)
    with network.inference_context():
        engine = create_engine(network, 512)
        full = np.tile(np.vstack([create_points(48), create_points(16, 3.5)]), (8, 1))
        assert len(assert_equals_reference(network, engine, full)[-1]) > 1
        assert_equals_reference(network, engine, create_points(1, seed=1))
        empty = engine.submit(create_points(0), THRESHOLD, {})()
    assert not empty[0].any()  # no point's row, or a voxel count of 0
    assert name == "center-head detector" or not len(empty[-1])  # a dense head has its biases


def test_a_scan_that_overflows_runs_again_in_a_larger_bucket(tmp_path, monkeypatch):
    network, used_capacities = load_network("ptv3", tmp_path), []
    with network.inference_context():
        engine = create_engine(network, 32, 128)
        for bucket in engine.buckets:

            def enqueue(*arguments, bucket=bucket, original=bucket.enqueue):
                used_capacities.append(bucket.point_capacity)
                return original(*arguments)

            monkeypatch.setattr(bucket, "enqueue", enqueue)
        voxel_capacity = engine.buckets[0].capacities[1] - 1
        for point_count, voxel_count, expected_capacities in (
            (32, voxel_capacity, [32]),
            (32, voxel_capacity + 1, [32, 128]),
            (32, 3, [128]),  # it starts where the previous scan fitted
            (32, 3, [32]),
            (100, 100, [128]),  # and then eagerly
            (200, 3, []),
        ):
            points = create_points(point_count, 0.05)
            points[:, :3] = 0.1 + 0.2 * np.column_stack(
                np.unravel_index(np.arange(point_count) % voxel_count, (25, 2, 2))
            )
            used_capacities.clear()
            assert_equals_reference(network, engine, points)
            assert used_capacities == expected_capacities


def test_results_are_identical_in_every_bucket(tmp_path):
    network, points = load_network("voting detector", tmp_path), create_points(60)
    with network.inference_context():
        small, large, eager = (
            *(
                create_engine(network, capacity).submit(points, THRESHOLD, {})()[1]
                for capacity in (256, 700)
            ),
            run_eagerly(network.forward, TritonBackend(), DEVICE, points, THRESHOLD)[1],
        )
    assert len(eager)
    # Only the CPU's own trigonometry rounds a vector's last elements differently.
    for actual in (small, large):
        np.testing.assert_allclose(actual, eager, atol=1e-6 * (DEVICE.type == "cpu"), rtol=0)


def test_the_replay_check_catches_a_wrong_replay(tmp_path):
    network = load_network("ptv3 on first points", tmp_path)
    with network.inference_context():
        engine = create_engine(network, 64)
        engine.check_replay(THRESHOLD)
        (bucket,) = engine.buckets
        bucket.enqueue = lambda points, threshold, original=bucket.enqueue: original(
            -points, threshold
        )
        with pytest.raises(AssertionError):
            engine.check_replay(THRESHOLD)


@pytest.mark.parametrize("name", ["ptv3", "voting detector", "center-head detector"])
def test_an_overflow_in_float16_is_an_error(name, tmp_path):
    network = load_network(name, tmp_path)
    network.backend = TritonBackend(low_precision=True)
    next(network.model.parameters()).mul_(1e6)
    with pytest.raises(pt3.InputError, match="set `precision` to float32"):
        network.submit_points(create_points(20), THRESHOLD)()


@pytest.mark.parametrize("name", NETWORK_NAMES)
def test_the_captured_region_never_waits_for_or_copies_from_the_host(name, tmp_path, monkeypatch):
    class HostTensorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            outputs = function(*args, **kwargs or {})
            tensors = filter(torch.is_tensor, tree_leaves([args, kwargs, outputs]))
            if function is torch.ops.aten.lift_fresh.default or any(
                not t.is_meta and t.dim() for t in tensors
            ):
                host_calls.append(function)
            return outputs

    host_calls, kernels = [], []
    monkeypatch.setattr(launch, "launch_kernel", lambda kernel, *_, **__: kernels.append(kernel))
    bucket = create_meta_bucket(name, tmp_path)
    with torch.no_grad(), HostTensorRecorder():
        bucket.run_pass()
        assert not host_calls
        torch.zeros(2).to("meta")
    assert host_calls
    assert kernels


def test_kernels_compile_pipelined_and_within_shared_memory():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    targets = (
        ["{}{}".format(*torch.cuda.get_device_capability())]
        if DEVICE.type == "cuda"
        else list(map(str, SHARED_MEMORY_BYTES))
    )
    command = [sys.executable, (Path(__file__).parents[1] / "compile_triton.py"), *targets]
    variants = list(map(json.loads, subprocess.check_output(command, env=environment).splitlines()))
    assert {str(variant["target"]) for variant in variants} == set(targets)
    assert len({variant["kernel"] for variant in variants}) == 14
    for variant in variants:
        assert variant["shared_bytes"] <= SHARED_MEMORY_BYTES.get(variant["target"], 99 * 1024), (
            variant
        )
        if variant["kernel"] in ("_gather_gemm", "_patch_attention") and "16" in variant["dtype"]:
            has_async_copies = variant["target"] >= 80
            assert variant["tensor_cores"] or not has_async_copies, variant
            if variant["has_loop"]:
                assert (variant["synchronous_tile_loads"] == 0) == has_async_copies, variant
