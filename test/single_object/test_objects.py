"""Single objects and shapes, and the second segmenter, through the public API and commands."""

import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import trimesh
from huggingface_hub import snapshot_download
from PIL import Image
from support import read_json_lines

import pt3_perception as pt3
from pt3_perception.core.poses import make_yaw_transform, transform_points
from pt3_perception.io.clouds.files import write_pcd
from pt3_perception.io.datasets.objects import find_object_samples
from pt3_perception.ops import octrees, shape_voxelization
from pt3_perception.perception.second_stage import SecondStage
from pt3_perception.simulation.specimens import write_object_dataset
from pt3_perception.single_object.shape_model import read_shape
from pt3_perception.terrain.leveling import normalize_scan
from pt3_perception.training.engine import loop, optimizer


@pytest.fixture(scope="module")
def object_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("specimens")
    list(write_object_dataset(directory, 300, seed=99))
    return directory


def test_classify_is_pose_invariant_and_reports_invalid_files(run_pt3, tmp_path, frames):
    frame = frames[0]
    row = np.argmax(frame.box_point_counts * (np.array(frame.boxes.names) == "car"))
    local = (frame.scan.xyz - frame.boxes.center[row]) @ frame.boxes.rotation[row]
    car = local[(np.abs(local) < frame.boxes.size[row] / 2 + 0.05).all(axis=1) & (frame.labels > 2)]
    write_pcd(tmp_path / "car.pcd", transform_points(make_yaw_transform(2, (5e5, 4e6, 30)), car))
    np.savetxt(tmp_path / "car.xyz", car[::-1])
    np.savetxt(tmp_path / "mm.xyz", car * 1000)
    np.savetxt(tmp_path / "few.xyz", car[:3])
    names = "car.pcd", "mm.xyz", "few.xyz", "absent.ply", "car.xyz"
    status, output = run_pt3("classify", *(tmp_path / name for name in names))
    first, second = (line.split("\t") for line in output.splitlines()[:2])
    assert (status, first[1], second[1]) == (2, "car", "car")
    assert float(first[2]) == pytest.approx(float(second[2]), abs=0.03)
    assert all(cause in output for cause in ("in meters", "3 valid points", "is not a file"))


def test_second_stage_lowers_score_of_false_positive(frames, detector):
    two_stage_detector, frame = pt3.Detector.load(second_stage="default"), frames[0]
    single_stage, boxes = detector(frame.scan), two_stage_detector(frame.scan)
    best = single_stage.center[single_stage.score.argmax()]
    match_index = np.linalg.norm(boxes.center - best, axis=1).argmin()
    assert boxes.center[match_index] == pytest.approx(best)
    assert boxes.score[match_index] > single_stage.score.max()
    leveled = normalize_scan(frame.scan)
    walls = leveled.points[frame.labels[leveled.point_indices] == 4, :3]
    x, y, _ = walls[np.linalg.norm(walls, axis=1).argmin()]
    false_positive = pt3.Boxes(
        *map(np.array, ([[x, y, 0.8]], [[4.0, 2, 1.6]], [0.0], [0.6], [0])),
        single_stage.class_names,
    )
    assert (
        SecondStage(two_stage_detector.settings, single_stage.class_names)(
            false_positive, leveled
        ).score
        < 0.4
    )


def test_parts_and_normals_are_accurate_on_unseen_vehicles(run_eval, object_dataset):
    assert run_eval("--of", "parts", object_dataset / "views")["parts"]["instance mIoU"] > 80
    network, pca = run_eval("--of", "normals", object_dataset / "views").values()
    assert network["error (degrees)"] < 0.7 * pca["error (degrees)"]
    geometry = find_object_samples(object_dataset / "views", "test")[0].read()
    xyz = np.vstack([[np.nan] * 3, geometry.xyz])
    normals, parts = pt3.NormalEstimator.load()(xyz), pt3.PartSegmenter.load()(xyz, "car")
    assert np.isnan(normals[0]).all() and parts.ids[0] == 255
    assert np.median((normals[1:] * geometry.normals).sum(axis=1)) > 0.95


def test_classifier_trains_on_directory_per_class(run_pt3, run_eval, tmp_path):
    rng = np.random.default_rng(0)
    for name, size in {"crate": (1, 1, 1), "post": (0.2, 0.2, 2)}.items():
        for object_index in range(12):
            directory = tmp_path / "data" / name / ("train" if object_index > 3 else "test")
            directory.mkdir(parents=True, exist_ok=True)
            trimesh.creation.box(size * rng.uniform(0.8, 1.2, 3)).export(
                directory / f"{object_index}.off"
            )
    train = "train", "classifier", tmp_path / "data", "--start", "default", "--steps", 40
    assert run_pt3(*train, "--out", tmp_path / "run")[0] == 0
    scores = run_eval(
        "--of", "classifier", tmp_path / "data", "--weights", tmp_path / "run/weights.safetensors"
    )
    assert scores["classifier"] == {"balanced accuracy": 100, "accuracy": 100, "objects": 8}


def test_modelnet40_resampled_layout_is_read(tmp_path):
    rows = np.random.default_rng(0).normal(size=(50, 6))
    (tmp_path / "night_stand").mkdir()
    np.savetxt(tmp_path / "night_stand/night_stand_0001.txt", rows, delimiter=",")
    (tmp_path / "modelnet40_test.txt").write_text("night_stand_0001\n")
    (sample,) = find_object_samples(tmp_path, "test")
    assert sample.class_name == "night_stand"
    np.testing.assert_allclose(
        np.hstack([sample.read().xyz, sample.read().normals]), rows, atol=1e-6
    )


@pytest.mark.parametrize("network", ["parts", "normals", "shapes"])
def test_training_lowers_the_loss(run_pt3, object_dataset, tmp_path, network, monkeypatch):
    """The baseline draws the same samples, at a learning rate that changes nothing."""
    monkeypatch.setattr(loop, "_CHECKPOINT_INTERVAL", 4)
    monkeypatch.setattr(optimizer, "_MUON", replace(optimizer._MUON, warm_up_steps=1))
    monkeypatch.setattr("pt3_perception.training.objects.pct._OBJECTS_PER_SAMPLE", 8)
    data = object_dataset / ("meshes/car" if network == "shapes" else "views")
    final_losses = []
    for rate in ("1e-30", "3e-3"):
        options = "--steps", 12, "--rate", rate, "--out", tmp_path / rate
        assert run_pt3("train", network, data, *options)[0] == 0
        final_losses.append(list(read_json_lines(tmp_path / rate / "log.jsonl")[-1].values())[1])
    baseline, trained = final_losses
    assert trained < 0.95 * baseline


def test_pct_paper_recipe_trains(run_pt3, object_dataset, tmp_path, monkeypatch, repository_root):
    monkeypatch.setattr("pt3_perception.training.objects.pct._OBJECTS_PER_SAMPLE", 2)
    recipe = "--config", repository_root / "config/train-pct.yaml", "--steps", 1, "--out", tmp_path
    assert run_pt3("train", "classifier", object_dataset / "meshes", *recipe)[0] == 0
    assert pt3.Classifier.load(tmp_path / "weights.safetensors").metadata.config.fused == 1024


def test_mesh_voxelization_fills_interior():
    ball = trimesh.creation.icosphere(3)
    assert shape_voxelization.voxelize_mesh(
        ball.vertices, ball.faces, 64
    ).grid.mean() == pytest.approx(np.pi / 6, rel=0.08)


def test_shape_is_generated_upsampled_and_simulated(run_pt3, tmp_path):
    coarse, fine = tmp_path / "coarse.ply", tmp_path / "fine.ply"
    assert run_pt3("shapes", "generate", "--out", coarse, "--side", 16, "--seed", 3)[0] == 0
    assert run_pt3("shapes", "generate", "--out", coarse)[0] == 2
    assert "got sofa" in run_pt3("shapes", "generate", "--out", fine, "--kind", "sofa")[1]
    assert run_pt3("shapes", "upsample", coarse, "--out", fine)[0] == 0
    assert len(Image.open(fine.with_suffix(".png")).getcolors()) == 4
    before, after = (read_shape(path, 64, 16) for path in (coarse, fine))
    assert (before.name, len(before.grid), len(after.grid)) == ("car", 16, 64)
    assert 0.4 < after.grid.sum() / octrees.upsample_grid(before.grid, 4).sum() < 0.95
    np.testing.assert_allclose(after.xyz.mean(axis=0), before.xyz.mean(axis=0), atol=0.2)

    sim = "simulate", "--out", tmp_path / "sim", "--scans", 1, "--obstacles", fine
    assert run_pt3(*sim)[0] == 0
    boxes = read_json_lines(tmp_path / "sim/boxes.jsonl")[0]["boxes"]
    size = np.ptp(after.xyz, axis=0)
    assert any(
        box["points"] > 100
        and np.allclose(box["size"], size, atol=0.25)
        and 12 < box["center"][0] < 16
        for box in boxes
    )


def test_classifier_and_shape_model_meet_thresholds_on_real_data(
    run_eval, real_data_directory, monkeypatch
):
    monkeypatch.setattr("pt3_perception.evaluation.shapes._MAX_UPSAMPLED_SHAPES", 4)
    index = real_data_directory / "index/val-boxes.jsonl"
    scores = run_eval("--of", "classifier", index)
    assert scores["classifier: KITTI object"]["balanced accuracy"] > 92
    assert scores["classifier"]["balanced accuracy"] > 83
    bits, upsampled = run_eval("--of", "shapes", index).values()
    assert bits["saved (%)"] > 15
    assert upsampled["ours"] > upsampled["nearest neighbour"]


def test_rangevit_labels_scan_and_rejects_modified_encoder(hub, frames, tmp_path):
    labels = pt3.Segmenter.load("rangevit")(frames[0].scan)
    assert np.mean(labels.ids == frames[0].labels) > 0.75
    shutil.copytree(
        snapshot_download(
            "facebook/dinov2-small", allow_patterns=["config.json", "model.safetensors"]
        ),
        tmp_path / "copy",
    )
    assert pt3.Segmenter.load("rangevit", encoder=tmp_path / "copy").metadata.encoder
    with (tmp_path / "copy/model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"else")
    with pytest.raises(pt3.InputError, match="not the encoder"):
        pt3.Segmenter.load("rangevit", encoder=tmp_path / "copy")


def test_rangevit_trains_with_frozen_encoder(hub, run_pt3, tmp_path):
    assert run_pt3("simulate", "--out", tmp_path / "sim", "--scans", 2)[0] == 0
    train = "train", "segmenter", tmp_path / "sim/index/simulated.jsonl", "--steps", 2
    assert run_pt3(*train, "--architecture", "rangevit", "--out", tmp_path)[0] == 0
    assert (tmp_path / "weights.safetensors").stat().st_size < 8e6
    assert pt3.Segmenter.load(tmp_path / "weights.safetensors").metadata.architecture == "rangevit"


def test_default_pipeline_imports_no_optional_network():
    script = "import sys, pt3_perception as p; p.Pipeline.load(); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    optional = {
        f"pt3_perception.models.{name}.network"
        for name in ("pct", "vit", "rangevit", "octree_transformer")
    }
    assert "pt3_perception.models.ptv3.network" in loaded
    assert not (optional | {"trimesh", "huggingface_hub", "PIL"}) & set(loaded)
