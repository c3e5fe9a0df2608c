"""Acceptance tests on real scans that are not in the training data."""

import json

import numpy as np
import pytest
import torch
from support import transform_scan

import pt3_perception as pt3
from pt3_perception.core.poses import compute_pose_distance, make_yaw_transform, transform_points
from pt3_perception.io.clouds.files import write_pcd
from pt3_perception.io.datasets.index import DatasetSample, read_index
from pt3_perception.io.trajectories import read_tum
from pt3_perception.models.flat.network import COMPACT
from pt3_perception.models.weights.file import save_weights
from pt3_perception.models.weights.metadata import RegistrarMetadata
from pt3_perception.ops.downsampling import voxel_downsample

METADATA = RegistrarMetadata(config=COMPACT)


@pytest.fixture(scope="module")
def drive(real_data_directory, shared_directory):
    poses = read_tum(shared_directory / "data/drive-lidar-poses.tum")[1]
    return list(zip(pt3.read_scans(real_data_directory / "drive.bag2"), poses, strict=True))


@pytest.fixture(scope="module")
def drive_map(drive, tmp_path_factory):
    path = tmp_path_factory.mktemp("map") / "map.pcd"
    write_pcd(
        path,
        voxel_downsample(
            np.concatenate([transform_points(pose, scan.xyz) for scan, pose in drive[::5]]), 0.2
        ),
    )
    return path


def compute_cold_start_errors(localizer, drive):
    """Position errors (m) of cold starts from scans that are not in the map; inf if no pose."""
    errors = []
    for index, (scan, pose) in enumerate(drive[2::15]):
        localizer.reset()
        rotation = make_yaw_transform(0.5 + index * 0.57)
        fix = localizer(transform_scan(scan, rotation))
        errors.append(
            np.inf
            if fix.transform is None
            else compute_pose_distance(fix.transform @ rotation, pose)[0]
        )
    return np.array(errors)


def test_validation_scores_meet_thresholds(run_pt3, real_data_directory, tmp_path):
    indexes = (real_data_directory / f"index/val-{task}.jsonl" for task in ("labels", "boxes"))
    assert run_pt3("eval", *indexes, "--out", tmp_path / "scores.json")[0] == 0
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["labels: SemanticKITTI, Velodyne HDL-64E"]["mIoU"] > 60
    assert scores["car: KITTI object, Velodyne HDL-64E"]["AP"] > 0.9


def test_kitti_drive_meets_drift_and_mota_thresholds(
    run_pt3, real_data_directory, shared_directory, tmp_path
):
    assert (
        "154 of 154 scans used, 154 with a pose"
        in run_pt3("run", real_data_directory / "drive.bag2", "--out", tmp_path)[1]
    )
    truth = (
        "--truth",
        shared_directory / "data/drive-lidar-poses.tum",
        real_data_directory / "drive/boxes.jsonl",
    )
    assert run_pt3("eval", tmp_path, *truth, "--out", tmp_path / "scores.json")[0] == 0
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["poses"]["compared"] == 154
    assert scores["poses"]["worst drift (m)"] < 0.3
    assert scores["car tracks"]["MOTA"] > 0.7


def test_localizer_initializes_at_any_yaw_and_tracks_the_drive(drive, drive_map):
    localizer, rotation = pt3.Localizer.load(drive_map), make_yaw_transform(2.2)
    assert compute_cold_start_errors(localizer, drive).max() < 0.15
    localizer.reset()
    for scan, pose in drive[1:]:
        assert (
            compute_pose_distance(
                localizer(transform_scan(scan, rotation)).transform @ rotation, pose
            )[0]
            < 0.15
        )


def test_random_weights_rarely_localize_and_are_never_wrong(drive, drive_map, tmp_path):
    torch.manual_seed(0)
    save_weights(tmp_path / "random.safetensors", METADATA, METADATA.build_model())
    localizer = pt3.Localizer.load(drive_map, weights=tmp_path / "random.safetensors")
    errors = compute_cold_start_errors(localizer, drive)
    # Random features still describe shape a little, so a start may succeed, but is never wrong.
    assert np.isinf(errors).mean() > 0.7
    assert (np.isinf(errors) | (errors < 0.15)).all()


def test_scans_outside_the_map_get_no_pose(real_data_directory, drive_map):
    localizer = pt3.Localizer.load(drive_map)
    for sample in read_index(real_data_directory / "index/val-boxes.jsonl", DatasetSample)[::4]:
        xyz = sample.read_scan().xyz
        for points in (xyz, xyz[np.abs(np.arctan2(xyz[:, 1], xyz[:, 0])) < 0.6]):
            localizer.reset()
            assert localizer(pt3.Scan(points)).state == "searching", sample.id


@pytest.mark.parametrize("skipped_scan_count", [20, 45, 100])
def test_kidnapping_within_the_map_gives_no_wrong_pose(drive, drive_map, skipped_scan_count):
    localizer, errors = pt3.Localizer.load(drive_map), []
    for index, (scan, pose) in enumerate(
        [*drive[10:14], *drive[14 + skipped_scan_count : 20 + skipped_scan_count]]
    ):
        fix = localizer(pt3.Scan(scan.xyz, stamp_ns=index * 10**8))
        errors.append(0 if fix.transform is None else compute_pose_distance(fix.transform, pose)[0])
    assert max(errors) < 0.1
    assert fix.state == "tracking"


def test_registrar_solves_pairs_from_other_datasets(real_data_directory):
    registrar = pt3.Registrar.load()
    for pair in map(
        json.loads, (real_data_directory / "index/pairs.jsonl").read_text().splitlines()
    ):
        if pair["dataset"] != "3DMatch":
            source, target = (
                next(pt3.read_scans(real_data_directory / pair[key]))
                for key in ("source", "target")
            )
            fit = registrar(transform_scan(source, make_yaw_transform(2.0)), target)
            assert fit.ok, (pair["id"], fit.reason)
            assert np.less(
                compute_pose_distance(
                    fit.transform @ make_yaw_transform(2.0), np.array(pair["transform"])
                ),
                (2, 5),
            ).all()
