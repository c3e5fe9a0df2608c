"""A training run's output directory and cache: damage, reuse, and what they record."""

import shutil

import numpy as np
import pytest
from safetensors import safe_open

import pt3_perception as pt3
from pt3_perception.cli.train import train
from pt3_perception.core.classes import POINT_CLASSES
from pt3_perception.io.config import read_yaml
from pt3_perception.io.datasets.layouts import open_datasets
from pt3_perception.training.data.sample_cache import CacheOptions, SampleCache
from pt3_perception.training.data.teachers import Teachers
from pt3_perception.training.recipe import Recipe

OPTIONS = "--steps", "1", "--teacher", "default"


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory, frames):
    """Holds `data`, one labeled scan in KITTI's layout, and `run`, a training run on it."""
    directory, xyz = tmp_path_factory.mktemp("trained"), frames[0].scan.xyz[::3]
    for name in ("velodyne", "labels"):
        (directory / "data" / name).mkdir(parents=True)
    np.pad(xyz, ((0, 0), (0, 1))).astype("<f4").tofile(directory / "data/velodyne/0.bin")
    np.where(xyz[:, 2] < -1.4, 40, 50).astype("<u4").tofile(directory / "data/labels/0.label")
    recipe = Recipe(steps=1, teacher="default")
    train("segmenter", directory / "data", out=directory / "run", options=recipe)
    return directory


@pytest.fixture
def train_again(trained_directory, tmp_path, run_pt3):
    """Copies the data and the run to `tmp_path`. The function repeats the command there."""
    shutil.copytree(trained_directory, tmp_path, dirs_exist_ok=True)
    return lambda *options, out="run": run_pt3(
        "train", "segmenter", tmp_path / "data", "--out", tmp_path / out, *OPTIONS, *options
    )


def test_run_records_its_recipe_and_its_teachers_terms(trained_directory, segmenter):
    recipe = read_yaml(trained_directory / "run/recipe.yaml", Recipe.model_validate)
    assert recipe.model_dump() == Recipe(steps=1, teacher="default").model_dump()
    terms = pt3.Segmenter.load(trained_directory / "run/weights.safetensors").metadata.terms
    assert terms.endswith(f"from its teacher, {segmenter.metadata.terms}")


def test_new_weights_take_surface_heights_and_a_student_its_teachers(
    trained_directory, tmp_path, segmenter
):
    train("segmenter", trained_directory / "data", out=tmp_path / "new", options=Recipe(steps=1))
    with safe_open(path := tmp_path / "new/weights.safetensors", "pt") as file:
        assert file.metadata()["pt3_format"] == "2"
    assert pt3.Segmenter.load(path).metadata.heights == "surface"
    student = pt3.Segmenter.load(trained_directory / "run/weights.safetensors")
    assert student.metadata.heights == segmenter.metadata.heights


def test_finished_run_is_reported_and_rejects_other_options(train_again, caplog):
    assert train_again()[0] == 0
    assert "nothing was trained" in caplog.text
    status, output = train_again("--batch", 2)
    assert status == 2
    assert "with batch=1, not 2" in output


def test_changed_labels_under_the_same_names_are_another_dataset(train_again, tmp_path):
    labels = np.fromfile(path := tmp_path / "data/labels/0.label", "<u4")
    labels[-1] = 70
    labels.tofile(path)
    status, output = train_again()
    assert status == 2
    assert "another dataset" in output


@pytest.mark.parametrize("is_truncated", [False, True])
def test_damaged_checkpoint_names_the_way_to_continue(train_again, tmp_path, is_truncated):
    content = bytearray((path := tmp_path / "run/checkpoint.pt").read_bytes())
    middle = len(content) // 2
    content[middle : None if is_truncated else middle + 4096] = bytes(4096)
    path.write_bytes(content)
    status, output = train_again()
    assert status == 2
    assert "checkpoint.pt is damaged" in output
    assert f"--start {tmp_path}/run/weights.safetensors" in output


def test_truncated_scan_with_labels_is_skipped(train_again, tmp_path, caplog):
    shutil.copy(tmp_path / "data/labels/0.label", tmp_path / "data/labels/1.label")
    (tmp_path / "data/velodyne/1.bin").write_bytes(bytes(70))
    assert train_again(out="new")[0] == 0
    assert "1.bin" in caplog.text
    assert "skipped 1 of 2" in caplog.text


def test_damaged_cached_sample_is_rebuilt(trained_directory, tmp_path):
    with open_datasets([trained_directory / "data"]) as entries:
        arguments = entries, Teachers(POINT_CLASSES), CacheOptions(tmp_path)
        expected = SampleCache(*arguments).load_sample(0).points.copy()
        (path,) = tmp_path.iterdir()
        content = path.read_bytes()
        path.write_bytes(content[: len(content) // 4].ljust(len(content), b"\0"))
        np.testing.assert_array_equal(SampleCache(*arguments).load_sample(0).points, expected)


def test_unreadable_object_is_skipped(run_pt3, tmp_path, caplog):
    for name in ("box", "pole"):
        (tmp_path / "data" / name).mkdir(parents=True)
        np.savetxt(tmp_path / "data" / name / "0.xyz", np.random.default_rng(0).random((50, 3)))
    (tmp_path / "data/box/1.pcd").write_text("damaged")
    options = "--steps", 1, "--out", tmp_path / "run"
    assert run_pt3("train", "classifier", tmp_path / "data", *options)[0] == 0
    assert "1.pcd" in caplog.text
    assert "(1 so far)" in caplog.text
