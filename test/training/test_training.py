"""Training on simulation alone."""

import json
import socket
import subprocess
import sys
from collections import deque
from dataclasses import replace
from itertools import count, islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import pt3_perception as pt3
from pt3_perception.core.classes import POINT_CLASSES
from pt3_perception.io.datasets.index import DatasetSample, read_index
from pt3_perception.simulation.drive import simulate_drive
from pt3_perception.simulation.export import write_drive, write_training_set
from pt3_perception.simulation.sensor import Sensor
from pt3_perception.training import tasks
from pt3_perception.training.data.teachers import Teachers
from pt3_perception.training.engine import loop, optimizer
from pt3_perception.training.engine.distributed import DistributedContext
from pt3_perception.training.recipe import Recipe
from pt3_perception.training.registration import dataset as registration

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def index_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("streets")
    deque(write_training_set(directory, 1, seed=3))
    return directory / "index/simulated.jsonl"


def start_run(network, index_path, output_directory, wrap_loss=None, **options):
    """Return the model, and the iterator of its steps."""
    recipe = Recipe(**{"rate": 1e-2} | options)
    entries, cache_directory = (
        read_index(index_path, DatasetSample),
        index_path.parents[1] / "cache",
    )
    task, model = tasks.prepare_task(network, entries, [], recipe, CPU, cache_directory)
    task = replace(task, loss=wrap_loss(task.loss)) if wrap_loss else task
    return model, loop.train(task, model, output_directory, recipe, DistributedContext(CPU))


def read_log(directory):
    return list(map(json.loads, (directory / "log.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("network", ["segmenter", "detector", "registrar"])
def test_training_lowers_the_loss_and_its_weights_load(network, index_path, tmp_path, monkeypatch):
    """The baseline draws the same samples, at a learning rate that changes nothing."""
    monkeypatch.setattr(loop, "_CHECKPOINT_INTERVAL", 5)
    monkeypatch.setattr(optimizer, "_MUON", replace(optimizer._MUON, warm_up_steps=1))
    small_clouds = replace(registration._SAMPLING, max_point_count=1500)
    monkeypatch.setattr(registration, "_SAMPLING", small_clouds)
    totals = []
    for rate in (1e-30, 5e-3):
        *_, (state, _) = start_run(network, index_path, tmp_path / str(rate), steps=20, rate=rate)[
            1
        ]
        totals.append(sum(loss for name, loss in state.losses.items() if "right" not in name))
    baseline, trained = totals
    assert trained < 0.9 * baseline
    assert getattr(pt3, network.capitalize()).load(tmp_path / "0.005/weights.safetensors").metadata


def test_largekernel3d_trains_as_a_segmenter_with_any_kernel(run_pt3, index_path, tmp_path, frames):
    options = "--architecture", "largekernel3d", "--kernel", 9, "--steps", 2
    assert run_pt3("train", "segmenter", index_path, "--out", tmp_path, *options)[0] == 0
    segmenter = pt3.Segmenter.load(tmp_path / "weights.safetensors")
    assert len(segmenter.model.encoder[0].blocks[0].conv1.embedding) == 9**3
    assert segmenter(frames[0].scan).ids.max() < 9


def test_resumed_run_with_workers_equals_uninterrupted_run(index_path, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_CHECKPOINT_INTERVAL", 2)
    uninterrupted, run = start_run("segmenter", index_path, tmp_path / "whole", steps=4)
    deque(run)
    deque(islice(start_run("segmenter", index_path, tmp_path / "parts", steps=4)[1], 3))
    resumed, run = start_run("segmenter", index_path, tmp_path / "parts", steps=4, workers=2)
    assert [state.step for state, _ in run] == [3, 4]
    torch.testing.assert_close(
        resumed.state_dict(), uninterrupted.state_dict(), atol=1e-5, rtol=1e-3
    )


def test_time_budget_persists_across_resume(index_path, tmp_path, monkeypatch):
    clock = SimpleNamespace(seconds=1.0, monotonic=lambda: clock.seconds)
    monkeypatch.setattr(loop, "time", clock)
    monkeypatch.setattr(loop, "_CHECKPOINT_INTERVAL", 3)

    def advance_clock_in_loss(loss):
        def compute(model, batch):
            clock.seconds += 10
            return loss(model, batch)

        return compute

    run = start_run("detector", index_path, tmp_path, advance_clock_in_loss, minutes=1)[1]
    assert [progress for _, progress in islice(run, 3)] == pytest.approx([0, 0.2, 0.4])
    run = start_run("detector", index_path, tmp_path, advance_clock_in_loss, minutes=1)[1]
    assert [state.step for state, _ in run] == [4, 5, 6, 7]  # 36 seconds were left
    assert read_log(tmp_path)[-1]["step"] == 7


def corrupt_steps(is_corrupt):
    """Return a wrapper for a loss that gives its model NaN intensities at the chosen calls."""
    calls = count(1)

    def wrap(loss):
        def compute(model, batch):
            if is_corrupt(next(calls)):
                batch["points"][:, 4] = torch.nan
            return loss(model, batch)

        return compute

    return wrap


def test_non_finite_step_is_skipped_and_reported(index_path, tmp_path, caplog):
    wrap = corrupt_steps(lambda step: step == 2)
    model, run = start_run("segmenter", index_path, tmp_path, wrap, steps=3)
    heads = [model.head.weight.clone() for _ in run]
    assert torch.equal(heads[0], heads[1]) and not torch.equal(heads[1], heads[2])
    assert "skipped step 2" in caplog.text
    assert read_log(tmp_path)[-1]["skipped_steps"] == 1
    assert pt3.Segmenter.load(tmp_path / "weights.safetensors").metadata


@pytest.mark.parametrize("reason", ["no gradient", "the loss rose", "a weight is not finite"])
def test_diverged_run_keeps_last_checkpoint(reason, index_path, tmp_path):
    deque(start_run("segmenter", index_path, tmp_path, steps=1)[1])
    saved = {path: path.read_bytes() for path in tmp_path.iterdir()}
    wrap = {
        "no gradient": corrupt_steps(lambda _: True),
        "the loss rose": lambda loss: lambda *inputs: {"entropy": 50 * loss(*inputs)["entropy"]},
    }.get(reason)
    model, run = start_run("segmenter", index_path, tmp_path, wrap, steps=3)
    next(run)
    if not wrap:
        model.stem.weight.data[0, 0, 0] = 1e5
    with pytest.raises(pt3.InputError, match=reason):
        deque(run)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == saved


@pytest.mark.parametrize("network", ["segmenter", "detector"])
def test_large_teacher_distills_into_compact_network(run_pt3, network, index_path, tmp_path):
    train = "train", network, index_path, "--steps", 1
    assert run_pt3(*train, "--size", "large", "--out", tmp_path / "large")[0] == 0
    teacher = tmp_path / "large/weights.safetensors"
    assert run_pt3(*train, "--teacher", teacher, "--out", tmp_path)[0] == 0
    assert read_log(tmp_path)[0]["distillation"] > 0
    assert teacher.stat().st_size > 2 * (tmp_path / "weights.safetensors").stat().st_size


def test_teacher_with_different_classes_is_rejected(run_pt3, index_path, tmp_path):
    options = "--teacher", "default", "--box-classes", "car", "--out", tmp_path
    status, output = run_pt3("train", "detector", index_path, *options)
    assert status == 2
    assert "has classes" in output


def test_fine_tuning_keeps_terms_and_rejects_mismatched_checkpoint(run_pt3, index_path, tmp_path):
    assert (
        run_pt3(
            "train", "detector", index_path, "--out", tmp_path, "--steps", 1, "--start", "default"
        )[0]
        == 0
    )
    assert "non-commercial" in pt3.Detector.load(tmp_path / "weights.safetensors").description
    assert json.loads((tmp_path / "log.jsonl").read_text())["step"] == 1
    status, output = run_pt3("train", "segmenter", index_path, "--out", tmp_path)
    assert status == 2
    assert "another network" in output
    (subset := index_path.with_name("subset.jsonl")).write_text(
        index_path.read_text().partition("\n")[2]
    )
    for data, seed, cause in ((subset, 0, "another dataset"), (index_path, 5, "another seed")):
        options = "--out", tmp_path, "--start", "default", "--seed", seed
        status, output = run_pt3("train", "detector", data, *options)
        assert status == 2
        assert cause in output


def test_distributed_run_matches_single_process(run_pt3, index_path, tmp_path):
    options = (
        "train",
        "detector",
        index_path,
        "--steps",
        3,
        "--batch",
        2,
        "--micro-batch",
        1,
        "--optimizer",
        "adamw",
        "--out",
    )
    assert run_pt3(*options, tmp_path / "one")[0] == 0
    launcher = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2
    rendezvous = "--master-addr", "127.0.0.1", "--master-port", find_free_port()
    command = *launcher, *rendezvous, "-m", "pt3_perception", *options, tmp_path / "two"
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    one, two = (load_file(tmp_path / name / "weights.safetensors") for name in ("one", "two"))
    assert (one["shared.weight"] - two["shared.weight"]).abs().mean() < 2e-4  # a step is 3e-3


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_teachers_pseudo_label_unannotated_scan(tmp_path):
    deque(write_drive(tmp_path, simulate_drive(1, 3, Sensor()), Sensor()))
    (entry,) = read_index(tmp_path / "index/simulated.jsonl", DatasetSample)
    truth = Teachers(POINT_CLASSES).read_sample(entry)
    unannotated = entry.model_copy(update={"labels": None, "boxes": None})
    pseudo_labeled = Teachers(POINT_CLASSES, "default", "default").read_sample(unannotated)
    assert np.mean(pseudo_labeled.class_bitmask & truth.class_bitmask > 0) > 0.9
    assert np.mean(pseudo_labeled.class_bitmask == truth.class_bitmask) > 0.5
    distances = np.linalg.norm(pseudo_labeled.boxes[:, None, :2] - truth.boxes[:, :2], axis=2).min(
        axis=1
    )
    assert len(distances) > 0
    assert np.median(distances) < 0.5
    assert 0 < (~pseudo_labeled.unboxed).sum() < len(pseudo_labeled.unboxed) / 2
