"""The paper-size networks against what the authors' code computes with the same weights."""

import os
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoints import make_seeded_state, save_checkpoint

import pt3_perception as pt3
from pt3_perception.core.poses import make_yaw_transform, transform_points, wrap_angle
from pt3_perception.models.weights import hub
from pt3_perception.models.weights.file import load_weights
from pt3_perception.models.weights.metadata import DetectorMetadata
from pt3_perception.ops.cpu.backend import CpuBackend
from pt3_perception.ops.footprints import suppress_non_maxima
from pt3_perception.ops.keys import pack_coords
from pt3_perception.ops.sites import Sites
from pt3_perception.terrain.leveling import normalize_scan

HAS_GPU = torch.cuda.is_available()
SLOW = pytest.mark.skipif(
    not HAS_GPU and "PT3_SLOW_TESTS" not in os.environ,
    reason="minutes in the interpreter: set PT3_SLOW_TESTS",
)
BACKENDS = ["cpu", "torch", "spconv", pytest.param("triton", marks=SLOW)]


@pytest.fixture(autouse=True)
def use_larger_tiles(monkeypatch):
    """The Triton interpreter's time is per tile, and these networks have many rows."""
    if not HAS_GPU:
        monkeypatch.setattr("pt3_perception.ops.gpu.launch.TILE_ROWS", 1024)


def make_float32_settings(backend):
    if backend == "spconv":
        pytest.importorskip("spconv")
    device = "cuda" if backend == "triton" and HAS_GPU else "cpu"
    return {"backend": backend, "device": device, "normalize": False, "precision": "float32"}


@pytest.fixture(scope="module")
def ptv3(shared_directory, tmp_path_factory):
    path = save_checkpoint(
        tmp_path_factory.mktemp("ptv3") / "model_best.pth",
        make_seeded_state(shared_directory, "ptv3"),
    )
    return path, np.load(shared_directory / "models/ptv3.golden.npz")


@pytest.fixture(scope="module")
def largekernel(shared_directory, tmp_path_factory):
    path = save_checkpoint(
        tmp_path_factory.mktemp("lk") / "latest.pth",
        make_seeded_state(shared_directory, "largekernel3d"),
    )
    return path, np.load(shared_directory / "models/largekernel3d.golden.npz")


def compute_point_logits(segmenter, golden):
    scan = pt3.Scan(golden["points"][:, :3], golden["points"][:, 3])
    logits, rows = segmenter.compute_logits(normalize_scan(scan, segmenter.settings))
    return logits[rows].cpu().numpy()


def make_sweep(golden):
    points = golden["points"]
    return pt3.Scan(points[:, :3], points[:, 3], time=-points[:, 4])


@pytest.mark.parametrize("backend", BACKENDS)
def test_ptv3_matches_the_golden(ptv3, backend):
    path, golden = ptv3
    segmenter = pt3.Segmenter.load(path, **make_float32_settings(backend))
    expected = golden["logits"][golden["voxel_of_point"]]
    np.testing.assert_allclose(compute_point_logits(segmenter, golden), expected, atol=1e-3, rtol=0)
    if segmenter.engine:
        labels = segmenter(pt3.Scan(golden["points"][:, :3], golden["points"][:, 3]))
        assert np.mean(labels.ids == expected.argmax(axis=1)) > 0.999
    assert segmenter.metadata.classes[10] == "driveable_surface"


def test_ptv3_matches_the_small_golden_on_triton(ptv3):
    path, golden = ptv3
    segmenter = pt3.Segmenter.load(path, **make_float32_settings("triton"))
    grid = torch.from_numpy(golden["small_grid"]).long().to(segmenter.device)
    sites, rows = Sites.from_keys(
        pack_coords(grid), tuple((grid.amax(0) + 1).tolist()), segmenter.backend
    )
    features = torch.from_numpy(golden["small_feat"]).to(segmenter.device)[rows.argsort()]
    actual = segmenter.model(features, sites)[rows].cpu()
    np.testing.assert_allclose(actual, golden["small_logits"], atol=1e-3, rtol=0)


def test_wiring_setting_selects_v152_and_default_logs_warning(ptv3, caplog):
    path, golden = ptv3
    actual = compute_point_logits(
        pt3.Segmenter.load(path, wiring="v1.5.2", **make_float32_settings("cpu")), golden
    )
    first = np.unique(golden["voxel_of_point"], return_index=True)[1]
    np.testing.assert_allclose(actual[first][::8], golden["logits_later_wiring"], atol=1e-3, rtol=0)
    assert "wiring" not in caplog.text
    pt3.Segmenter.load(path)
    assert "set `wiring`" in caplog.text


def test_default_precision_keeps_99_percent_of_ptv3_labels(ptv3):
    path, golden = ptv3
    actual = compute_point_logits(pt3.Segmenter.load(path, normalize=False), golden).argmax(axis=1)
    assert np.mean(actual == golden["logits"].argmax(axis=1)[golden["voxel_of_point"]]) >= 0.99


@pytest.mark.parametrize("backend", BACKENDS)
def test_largekernel3d_matches_the_golden(largekernel, backend):
    path, golden = largekernel
    detector, outputs = pt3.Detector.load(path, **make_float32_settings(backend)), []
    detector.model.register_forward_hook(lambda *call: outputs.extend(call[2][1]))
    boxes = detector(make_sweep(golden))
    if backend == "triton" and HAS_GPU:  # the boxes are from a graph's replay, which calls no hook
        assert not outputs
        detector.engine = None
        detector(make_sweep(golden))
    y, x = golden["head_at"].astype(int).T
    for name in ("hm", "reg", "height", "dim", "rot", "vel"):
        actual = torch.cat([task[name] for task in outputs], dim=1).cpu()[x * 180 + y]
        np.testing.assert_allclose(
            actual, golden[f"head_{name}"].reshape(len(x), -1), atol=1e-4, rtol=0
        )
    np.testing.assert_array_equal(boxes.ids, golden["labels"])
    errors = np.column_stack([boxes.center, boxes.size, boxes.yaw]) - golden["boxes_ros"]
    assert np.abs([*errors[:, :6].ravel(), *wrap_angle(errors[:, 6])]).max() < 1e-4
    np.testing.assert_allclose(boxes.score, golden["scores"], atol=1e-4)
    np.testing.assert_allclose(boxes.velocity[:, :2], golden["boxes"][:, 6:8], atol=1e-4)


def test_default_precision_keeps_largekernel3d_boxes(largekernel):
    path, golden = largekernel
    boxes = pt3.Detector.load(path, normalize=False)(make_sweep(golden))
    is_confident = golden["scores"] > 0.11
    distances = np.linalg.norm(golden["boxes_ros"][is_confident, None, :3] - boxes.center, axis=2)
    assert np.mean(distances.min(axis=1) < 0.1) >= 0.99


@pytest.mark.parametrize("layout", ["as released", "spconv 2.2", "spconv 1"])
def test_every_kernel_layout_loads_and_untied_taps_are_kept(
    shared_directory, largekernel, layout, tmp_path
):
    golden, state = largekernel[1], make_seeded_state(shared_directory, "largekernel3d", tie=False)
    for key, tensor in state.items():
        if tensor.dim() == 5 and layout != "as released":
            tensor = tensor if len(tensor) >= 16 else tensor.permute(3, 0, 1, 2, 4)
            state[key] = tensor if layout == "spconv 2.2" else tensor.permute(1, 2, 3, 4, 0)
    metadata, model = load_weights(save_checkpoint(tmp_path / "w.pth", state), DetectorMetadata)
    voxels = metadata.input(
        metadata.input.select_points(torch.from_numpy(golden["points"])), CpuBackend()
    )
    actual, sites = model.stages[0](voxels.features, voxels.sites)
    rows = torch.searchsorted(
        sites.grid.keys, pack_coords(torch.from_numpy(golden["conv1_at"]).long().flip(1))
    )
    assert len(sites) == len(golden["voxel_coords"])
    np.testing.assert_allclose(actual[rows], golden["conv1_untied_rows"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", ["a", "b"])
def test_nms_matches_the_golden(largekernel, case):
    boxes, scores, expected = (
        largekernel[1][f"nms_{case}_{name}"] for name in ("boxes", "scores", "keep")
    )
    footprints = np.column_stack([boxes[:, [0, 1, 4, 3]], -boxes[:, 6] - np.pi / 2])
    kept = suppress_non_maxima(
        torch.from_numpy(footprints), torch.from_numpy(scores), 0.2, 1000, 83
    )
    assert kept.tolist() == expected.tolist()


def test_gpu_config_runs_both_networks_and_merges_sweeps(
    ptv3, largekernel, frames, tmp_path, monkeypatch
):
    digest = sha256(ptv3[0].read_bytes()).hexdigest()
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: ptv3[0])
    with pytest.raises(pt3.InputError, match="SHA-256"):
        pt3.Segmenter.load("ptv3-nuscenes")
    monkeypatch.setitem(
        hub.PUBLISHED, "ptv3-nuscenes", hub.PUBLISHED["ptv3-nuscenes"]._replace(digest=digest)
    )
    monkeypatch.setenv("HOME", str(tmp_path))
    saved = tmp_path / ".cache/pt3_perception/largekernel3d-nuscenes.pth"
    saved.parent.mkdir(parents=True)
    saved.symlink_to(largekernel[0])

    pipeline, ages = pt3.Pipeline.load(Path(__file__).parents[2] / "config/gpu.yaml"), []
    pipeline.detector.engine = None  # a graph's replay calls no hook
    pipeline.detector.model.register_forward_pre_hook(
        lambda _, args: ages.append(float(args[0][:, 4].max()))
    )
    for frame in frames[:2]:
        result = pipeline(
            pt3.Scan(frame.scan.xyz[::3], frame.scan.intensity[::3], frame.scan.stamp_ns)
        )
    assert ages == pytest.approx([0, 0.1])
    assert (len(result.labels.class_names), len(result.boxes.class_names)) == (16, 10)


def test_input_is_normalized_to_nuscenes_height_and_intensity(ptv3, frames):
    segmenter, inputs = pt3.Segmenter.load(ptv3[0]), []
    segmenter.engine = None  # a graph's replay calls no hook
    segmenter.model.register_forward_pre_hook(lambda _, args: inputs.append(args[0].cpu()))
    scan = frames[0].scan
    segmenter(
        pt3.Scan(
            transform_points(make_yaw_transform(0, (0, 0, 1.5)), scan.xyz[::9]),
            scan.intensity[::9] * 6e4,
        )
    )
    assert np.percentile(inputs[0][:, 2], 20) == pytest.approx(-1.82, abs=0.1)
    assert 255 * inputs[0][:, 3].sqrt().mean() ** 2 == pytest.approx(15.7, abs=1)


def test_mismatched_checkpoint_is_rejected(shared_directory, largekernel, tmp_path):
    state = make_seeded_state(shared_directory, "largekernel3d")
    key = "bbox_head.tasks.0.hm.3.bias"
    for changed, message in (
        (state | {key: torch.zeros(3)}, f"{key} has the shape"),
        ({name: tensor for name, tensor in state.items() if name != key}, f"missing.*{key}"),
    ):
        with pytest.raises(pt3.InputError, match=message):
            pt3.Detector.load(save_checkpoint(tmp_path / "w.pth", changed))
    with pytest.raises(pt3.InputError, match="holds a detector"):
        pt3.Segmenter.load(largekernel[0])
