"""Whole networks on a real GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import pt3_perception as pt3
from pt3_perception.benchmarks.gpu import count_cuda_calls
from pt3_perception.core.poses import wrap_angle
from pt3_perception.ops.forward_pass import run_eagerly
from pt3_perception.simulation.drive import simulate_drive
from pt3_perception.terrain.leveling import normalize_scan

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(scope="module", params=[pt3.Segmenter, pt3.Detector])
def network(request):
    network = request.param.load()
    assert (network.backend.name, len(network.engine.buckets) > 1) == ("triton", True)
    return network


@pytest.fixture(scope="module")
def scans(frames):
    """Of 32 and of 64 beams."""
    return [frames[0].scan, frames[12].scan, *(frame.scan for frame in simulate_drive(2, seed=3))]


@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_labels_equal_the_cpus(scans, precision):
    on_gpu, on_cpu = (
        pt3.Segmenter.load(precision=precision),
        pt3.Segmenter.load(device="cpu", precision="float32"),
    )
    assert np.concatenate([on_gpu(scan).ids == on_cpu(scan).ids for scan in scans]).mean() > 0.999


@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_boxes_equal_the_cpus(scans, precision):
    on_gpu, on_cpu = (
        pt3.Detector.load(precision=precision),
        pt3.Detector.load(device="cpu", precision="float32"),
    )
    for scan in scans:
        actual, expected = on_gpu(scan), on_cpu(scan)
        assert len(actual) == len(expected) > 0
        actual = actual[
            np.linalg.norm(expected.center[:, None] - actual.center, axis=2).argmin(axis=1)
        ]
        np.testing.assert_array_equal(actual.ids, expected.ids)
        np.testing.assert_allclose(actual.center, expected.center, atol=0.05)
        np.testing.assert_allclose(actual.size, expected.size, atol=0.05)
        np.testing.assert_allclose(actual.score, expected.score, atol=0.01)
        assert np.abs(wrap_angle(actual.yaw - expected.yaw)).max() < 0.05


def test_every_bucket_gives_the_eager_result_bit_for_bit(network, scans):
    small, large = (normalize_scan(scan).points for scan in scans[1:3])
    with network.inference_context():
        expected = run_eagerly(network.forward, network.backend, network.device, small, 0.2)
        for index in range(1, len(network.engine.buckets)):
            network.engine.submit(large, 0.2, {})()
            network.engine._first_index = index
            for actual, reference in zip(
                network.engine.submit(small, 0.2, {})(), expected, strict=True
            ):
                np.testing.assert_array_equal(actual, reference)


def test_a_scan_is_one_replay_and_one_synchronization(network, scans):
    leveled = normalize_scan(scans[2])
    calls = count_cuda_calls(lambda: network.submit(leveled)())
    assert (calls["graph replays"], calls["host synchronizations"]) == (1, 1)


def test_threads_can_share_a_network(network, scans):
    inputs = [normalize_scan(scan).points for scan in scans]
    expected = [network.submit_points(points, 0.2)() for points in inputs]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda points: network.submit_points(points, 0.2)(), inputs * 10))
    np.testing.assert_equal(actual, expected * 10)


def test_a_scan_past_the_largest_bucket_is_not_truncated(network):
    rng = np.random.default_rng(0)
    points = rng.uniform((-70, -70, 0, 0.2, 0), (70, 70, 4, 4, 1), (400_000, 5)).astype(np.float32)
    with network.inference_context():
        expected = run_eagerly(network.forward, network.backend, network.device, points, 0.4)
    np.testing.assert_equal(network.submit_points(points, 0.4)(), expected)


def test_the_pipeline_uploads_a_scan_once_for_both_networks(frames, monkeypatch):
    pipeline, copies, copy = pt3.Pipeline.load(), [], np.copyto
    monkeypatch.setattr(
        np, "copyto", lambda *a, **k: (copies.append(np.shape(a[0])), copy(*a, **k))
    )
    result = pipeline(frames[0].scan)
    assert copies.count((len(normalize_scan(frames[0].scan).points), 5)) == 1
    np.testing.assert_array_equal(result.labels.ids, pipeline.segmenter(frames[0].scan).ids)


def test_a_failed_capture_falls_back_loudly(frames, monkeypatch, caplog):
    expected = pt3.Segmenter.load()(frames[0].scan)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda _: None)
    segmenter = pt3.Segmenter.load()
    assert "CUDA graphs failed" in caplog.text
    assert "no CUDA graphs" in segmenter.description
    np.testing.assert_array_equal(segmenter(frames[0].scan).ids, expected.ids)


def test_the_new_precision_options_of_torch_are_left_as_they_were(frames, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    previous = torch.backends.cudnn.conv.fp32_precision
    pt3.Detector.load(backend="torch")(frames[0].scan)
    assert torch.backends.cudnn.conv.fp32_precision == previous


def test_flat_registers(frames):
    assert pt3.Registrar.load(device="cuda")(frames[10].scan, frames[0].scan).ok


def test_the_second_stage_equals_the_cpus(frames):
    actual, expected = (
        pt3.Detector.load(second_stage="default", device=device)(frames[0].scan)
        for device in ("cuda", "cpu")
    )
    np.testing.assert_allclose(np.sort(actual.score), np.sort(expected.score), atol=0.02)
