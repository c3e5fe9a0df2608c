"""Training on the user's own layouts and classes, and the papers' recipes."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from pypcd4 import PointCloud
from scipy.spatial.transform import Rotation
from support import write_bag

import pt3_perception as pt3
from pt3_perception.core.poses import invert_transform, make_yaw_transform, transform_points
from pt3_perception.io.datasets.index import DatasetSample, read_index, serialize_boxes
from pt3_perception.io.datasets.layouts import open_datasets
from pt3_perception.models.largekernel3d import center_head, centerpoint
from pt3_perception.models.largekernel3d import network as largekernel3d
from pt3_perception.models.ptv3 import network as ptv3
from pt3_perception.models.ptv3 import pointcept
from pt3_perception.ops.reference import Backend
from pt3_perception.simulation.drive import simulate_drive
from pt3_perception.simulation.sensor import Sensor
from pt3_perception.training.detection.paper import compute_center_losses, compute_center_targets
from pt3_perception.training.segmentation.loss import compute_lovasz_softmax

CONFIG_DIRECTORY = Path(__file__).parents[2] / "config"
KITTI_IDS = np.array([40, 48, 72, 70, 50, 80, 10, 30, 99], "<u4")
NUSCENES_IDS = np.array([24, 26, 27, 30, 28, 28, 17, 2, 12], "u1")
ROBOT_SENSOR = Sensor(beams=12, columns=900, lowest=-30, highest=40, height=0.35, noise=0.05)


def write_pcd_dataset(directory, frames, ids=np.arange(9)):  # noqa: B008
    directory.mkdir()
    for scan_index, frame in enumerate(frames):
        columns = [*frame.scan.xyz.T, ids[frame.labels].astype("u4")]
        cloud = PointCloud.from_points(columns, (*"xyz", "label"), (*[np.float32] * 3, np.uint32))
        cloud.save(directory / f"{scan_index}.pcd")
    return directory


def write_kitti_dataset(directory, frames):
    for name in ("velodyne", "labels"):
        (directory / "sequences/00" / name).mkdir(parents=True)
    for scan_index, frame in enumerate(frames):
        rows = np.column_stack([frame.scan.xyz, frame.scan.intensity])
        rows.tofile(directory / f"sequences/00/velodyne/{scan_index:06d}.bin")
        (KITTI_IDS[frame.labels] + 7 * 2**16).tofile(
            directory / f"sequences/00/labels/{scan_index:06d}.label"
        )
    return directory


def evaluate_segmenter(run_pt3, directory, data, weights):
    (config := directory / "weights.yaml").write_text(f"segmenter:\n  weights: {weights}\n")
    (output_path := directory / "scores.json").unlink(missing_ok=True)
    assert run_pt3("eval", data, "--config", config, "--out", output_path)[0] == 0
    return next(iter(json.loads(output_path.read_text()).values()))


def test_fine_tuning_on_ten_scans_raises_miou_on_new_sensor(run_pt3, tmp_path):
    frames = [next(simulate_drive(1, seed, ROBOT_SENSOR)) for seed in range(200, 214)]
    training_data, validation_data = (
        write_pcd_dataset(tmp_path / "mine", frames[:10]),
        write_pcd_dataset(tmp_path / "other", frames[10:]),
    )
    assert (
        run_pt3(
            "train",
            "segmenter",
            training_data,
            "--start",
            "default",
            "--steps",
            150,
            "--out",
            tmp_path,
        )[0]
        == 0
    )
    before, after = (
        evaluate_segmenter(run_pt3, tmp_path, validation_data, w)["mIoU"]
        for w in ("default", tmp_path / "weights.safetensors")
    )
    print(f"mIoU {before:.1f} before, {after:.1f} after")
    assert after > before + 3


def test_custom_classes_inherit_weights_by_name_and_are_scored(run_pt3, tmp_path, frames):
    data = write_pcd_dataset(tmp_path / "mine", frames[:2], np.array([5, 6, 6, 7, 8, 8, 9, 0, 0]))
    (recipe := tmp_path / "recipe.yaml").write_text(
        "start: default\nsteps: 9\nignore: [0]\nground: [road, verge]\n"
        "classes: {verge: 6, road: 5, fixed: [7, 8], vehicle: 9}\n"
    )
    assert (
        run_pt3("train", "segmenter", data, "--config", recipe, "--steps", 2, "--out", tmp_path)[0]
        == 0
    )
    metadata = pt3.Segmenter.load(tmp_path / "weights.safetensors").metadata
    assert (metadata.classes[0], metadata.ground, metadata.movable) == (
        "verge",
        ("road", "verge"),
        ("vehicle",),
    )
    scores = evaluate_segmenter(run_pt3, tmp_path, data, tmp_path / "weights.safetensors")
    assert scores["road"] > 40
    assert "fixed" in scores


def test_label_id_minus_one_can_be_ignored(run_pt3, tmp_path, frames):
    (tmp_path / "mine").mkdir()
    columns = [*frames[0].scan.xyz.T, np.where(frames[0].labels == 0, 0, -1).astype("i4")]
    cloud = PointCloud.from_points(columns, (*"xyz", "label"), (*[np.float32] * 3, np.int32))
    cloud.save(tmp_path / "mine/0.pcd")
    train = "train", "segmenter", tmp_path / "mine", "--steps", 1, "--out", tmp_path
    for ignored_id, expected_status in ((-2, 2), (1, 2), (-1, 0)):
        (recipe := tmp_path / "recipe.yaml").write_text(
            f"classes: {{road: 0}}\nignore: [{ignored_id}]"
        )
        assert run_pt3(*train, "--config", recipe)[0] == expected_status


def test_invalid_label_file_is_rejected_before_training(run_pt3, tmp_path, frames):
    data, output_path = write_kitti_dataset(tmp_path / "kitti", frames[:3]), tmp_path / "out"
    label_path = data / "sequences/00/labels/000002.label"
    valid_labels = np.fromfile(label_path, "<u4")
    for labels, cause in (
        (valid_labels[:-5], "labels for"),
        (np.r_[valid_labels[1:], 77].astype("<u4"), "unknown ids: 77"),
    ):
        labels.tofile(label_path)
        status, output = run_pt3("train", "segmenter", data, "--out", output_path)
        assert (status, output_path.exists()) == (2, False)
        assert "000002.label" in output
        assert cause in output
    valid_labels.tofile(label_path)
    assert run_pt3("train", "segmenter", data, "--steps", 1, "--out", output_path)[0] == 0


def test_detector_trains_on_bag_with_custom_box_classes(run_pt3, tmp_path, frames):
    write_bag(tmp_path / "bag", [frame.scan for frame in frames[:4]])
    with (tmp_path / "boxes.jsonl").open("w") as file:
        for frame in frames[1:3]:
            boxes = replace(frame.boxes, class_names=("car", "forklift", "worker", "worker"))
            print(
                json.dumps({"stamp_ns": frame.scan.stamp_ns, "boxes": serialize_boxes(boxes)}),
                file=file,
            )
    train = (
        "train",
        "detector",
        tmp_path,
        "--start",
        "default",
        "--steps",
        2,
        "--out",
        tmp_path / "out",
    )
    status, output = run_pt3(*train, "--box-classes", "boat")
    assert status == 2
    assert "worker" in output
    assert run_pt3(*train, "--box-classes", "worker", "--box-classes", "car")[0] == 0
    detections = pt3.Detector.load(tmp_path / "out/weights.safetensors")(frames[0].scan)
    assert detections.class_names == ("worker", "car")
    assert "car" in detections.names


def test_kitti_layout_boxes_match_index(real_data_directory):
    expected_entry = next(
        i
        for i in read_index(real_data_directory / "index/train-boxes.jsonl", DatasetSample)
        if len(i.boxes) > 4
    )
    with open_datasets([real_data_directory / "kitti"]) as entries:
        entry = next(entry for entry in entries if entry.id.endswith(expected_entry.scan))
    for actual, expected in zip(entry.boxes, expected_entry.boxes, strict=True):
        assert actual.name == expected.name
        assert actual.difficulty == expected.difficulty or expected.difficulty not in (
            "easy",
            "moderate",
            "hard",
        )
        np.testing.assert_allclose(actual.values, expected.values, atol=0.02)
        assert actual.with_point_count(entry.read_scan().xyz).points == pytest.approx(
            expected.points, rel=0.1, abs=2
        )


def write_nuscenes_dataset(directory, frames):
    """Every second scan is a key frame, with the tables that the real dataset has."""
    base_from_lidar, tables = make_yaw_transform(-np.pi / 2, (0.9, 0, 1.8)), {}

    def add_row(table, token, pose=None, **row):
        if pose is not None:
            row["translation"] = pose[:3, 3].tolist()
            row["rotation"] = np.roll(Rotation.from_matrix(pose[:3, :3]).as_quat(), 1).tolist()
        tables.setdefault(table, {})[token] = {"token": token, **row}

    (directory / "v1.0-mini").mkdir(parents=True)
    add_row("scene", "s", name="scene-0001")
    add_row("calibrated_sensor", "c", base_from_lidar)
    add_row("category", "k", name="vehicle.car")
    for scan_index, frame in enumerate(frames):
        xyz, stamp_us, name = frame.scan.xyz, frame.scan.stamp_ns // 1000, f"{scan_index}.pcd.bin"
        np.column_stack([xyz, frame.scan.intensity * 255, xyz[:, 0] * 0]).tofile(directory / name)
        add_row("ego_pose", f"e{scan_index}", frame.pose @ invert_transform(base_from_lidar))
        links = {
            "ego_pose_token": f"e{scan_index}",
            "calibrated_sensor_token": "c",
            "sample_token": f"m{scan_index | 1}",
        }
        previous_token = f"d{scan_index - 1}" if scan_index else ""
        add_row(
            "sample_data",
            f"d{scan_index}",
            filename=name,
            timestamp=stamp_us,
            is_key_frame=scan_index % 2 == 1,
            prev=previous_token,
            **links,
        )
        if scan_index % 2:
            add_row("sample", f"m{scan_index}", timestamp=stamp_us, scene_token="s")
            NUSCENES_IDS[frame.labels].tofile(directory / f"{scan_index}_lidarseg.bin")
            add_row(
                "lidarseg",
                f"l{scan_index}",
                sample_data_token=f"d{scan_index}",
                filename=f"{scan_index}_lidarseg.bin",
            )
            for row in serialize_boxes(frame.boxes.transformed(frame.pose)):
                (length, width, height), track = row["size"], row["track"]
                add_row("instance", f"i{track}", category_token="k")
                links = {"sample_token": f"m{scan_index}", "instance_token": f"i{track}"}
                links |= {
                    "prev": f"a{track}-{scan_index - 2}",
                    "next": f"a{track}-{scan_index + 2}",
                }
                pose = make_yaw_transform(row["yaw"], row["center"])
                add_row(
                    "sample_annotation",
                    f"a{track}-{scan_index}",
                    pose,
                    size=[width, length, height],
                    num_lidar_pts=20,
                    **links,
                )
    for table, rows in tables.items():
        (directory / f"v1.0-mini/{table}.json").write_text(json.dumps(list(rows.values())))
    return directory


def test_nuscenes_tables_give_labels_boxes_velocities_and_sweeps(tmp_path, frames):
    with open_datasets([write_nuscenes_dataset(tmp_path, frames[:4])]) as (_, entry):
        truth = frames[3].boxes
        np.testing.assert_array_equal(
            entry.read_labels(entry.count_points()), NUSCENES_IDS[frames[3].labels]
        )
    np.testing.assert_allclose([box.center for box in entry.boxes], truth.center, atol=1e-6)
    np.testing.assert_allclose([box.size for box in entry.boxes], truth.size)
    np.testing.assert_allclose(np.cos([box.yaw for box in entry.boxes] - truth.yaw), 1, atol=1e-4)
    has_velocity = [box.velocity is not None for box in entry.boxes]
    np.testing.assert_allclose(
        [b.velocity for b in entry.boxes if b.velocity], truth.velocity[has_velocity], atol=0.8
    )
    assert [round(sweep.age, 3) for sweep in entry.sweeps] == [0.1, 0.2, 0.3]
    np.testing.assert_allclose(
        transform_points(np.array(entry.sweeps[2].pose), np.zeros(3)),
        (invert_transform(frames[3].pose) @ frames[0].pose)[:3, 3],
        atol=1e-6,
    )


def test_run_is_scored_on_nuscenes_keyframes(run_pt3, run_eval, tmp_path, frames):
    tables = write_nuscenes_dataset(tmp_path / "nuscenes", frames[:8])
    bag = write_bag(tmp_path / "bag", [frame.scan for frame in frames[2:8]])
    assert run_pt3("run", bag, "--out", tmp_path / "out")[0] == 0
    scores = run_eval(tmp_path / "out", "--truth", tables)
    assert (scores["poses"]["compared"], scores["nuScenes' scores"]["classes"]) == (3, 10)
    assert scores["labels"]["road"] > 80
    assert scores["car tracks"]["IDF1"] > 0.4
    assert 0 < scores["nuScenes' scores"]["mAP"] <= 0.1  # the tables have one class of the ten


def test_paper_recipes_train_narrow_networks(run_pt3, tmp_path, frames, monkeypatch):
    data = write_nuscenes_dataset(
        tmp_path / "nuscenes", list(simulate_drive(2, 7, Sensor(beams=16, columns=400)))
    )
    narrow = replace(ptv3.COMPACT, inputs=4, wiring="v1.5.1")
    monkeypatch.setattr(
        pointcept, "METADATA", pointcept.METADATA.model_copy(update={"config": narrow})
    )
    paper = largekernel3d.LargeKernel3DConfig()
    stages = tuple(replace(stage, width=16, blocks=0) for stage in paper.stages)
    small = replace(
        paper,
        stages=stages,
        neck_widths=(16, 16),
        neck_depths=(1, 1),
        neck_output=16,
        head_width=16,
    )
    monkeypatch.setattr(
        centerpoint, "METADATA", centerpoint.METADATA.model_copy(update={"config": small})
    )
    for network, name, classes in (("segmenter", "ptv3", 16), ("detector", "largekernel3d", 10)):
        recipe = (
            "--config",
            CONFIG_DIRECTORY / f"train-{name}-nuscenes.yaml",
            "--epochs",
            1,
            "--batch",
            1,
        )
        assert run_pt3("train", network, data, *recipe, "--out", tmp_path / name)[0] == 0
        assert np.isfinite(
            list(json.loads((tmp_path / name / "log.jsonl").read_text()).values())
        ).all()
        trained = getattr(pt3, network.capitalize()).load(tmp_path / name / "weights.safetensors")
        assert len(trained(frames[0].scan).class_names) == classes


def test_lovasz_equals_one_minus_iou_for_one_hot_predictions():
    truth, predicted = torch.tensor([0, 0, 0, 1, 1]), torch.tensor([0, 0, 1, 1, 1])
    assert compute_lovasz_softmax(torch.eye(3)[predicted].T, truth) == pytest.approx(
        1 - (2 / 3 + 2 / 3) / 2
    )


def test_center_head_targets_decode_to_boxes():
    corners = torch.cartesian_prod(torch.arange(40), torch.arange(40)) * 0.6 - 12
    boxes = torch.tensor(
        [[3.1, -7.7, -1, 4.5, 1.9, 1.6, 0.7, 2, -1, 1], [50, 0, 0, 1, 1, 1, 0, 0, 0, 0]]
    )
    _, rows, values, classes = compute_center_targets(corners, 0.6, boxes)
    outputs = torch.zeros(len(corners), 10).index_copy(0, rows, values).split([2, 1, 3, 2, 2], 1)
    task = dict(zip(("reg", "height", "dim", "rot", "vel"), outputs, strict=True))
    task["hm"] = torch.full((len(corners), 2), -9.0).index_put((rows, classes), torch.tensor(9.0))
    np.testing.assert_allclose(
        center_head.decode_detections([task], corners, 0.6, torch.tensor(0.5), Backend())[0][:, :9],
        boxes[:1, :9],
        atol=1e-5,
    )
    assert sum(compute_center_losses([task], corners, 0.6, boxes).values()) < 1e-3
    assert compute_center_losses([task], corners + 0.6, 0.6, boxes)["score"] > 1
