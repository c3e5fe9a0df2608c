"""The segmenter and the detector, with the shipped weights, on simulated scans."""

import json

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from scipy.spatial.transform import Rotation
from support import transform_scan

import pt3_perception as pt3
from pt3_perception.core.boxes import is_inside_box
from pt3_perception.core.poses import make_yaw_transform, transform_points
from pt3_perception.models.weights.file import SHIPPED_DIRECTORY, load_weights, save_weights
from pt3_perception.models.weights.metadata import SegmenterMetadata
from pt3_perception.simulation.drive import simulate_drive, simulate_scans
from pt3_perception.simulation.sensor import Sensor
from pt3_perception.simulation.street import Street
from pt3_perception.terrain.leveling import normalize_scan

NON_COMMERCIAL = "CC BY-NC-SA 4.0, non-commercial use only"


def make_mounting_transform(degrees, translation=(0, 0, 0)):
    pose = make_yaw_transform(0, translation)
    pose[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    return pose


def get_visible_cars(frame):
    boxes = frame.boxes
    is_near = np.linalg.norm(boxes.center, axis=1) < 30
    return boxes[is_near & (frame.box_point_counts > 100) & (np.array(boxes.names) == "car")]


@pytest.mark.parametrize(
    "pose",
    [
        np.eye(4),
        make_mounting_transform((0, 0, 130), (0, 0, 1.6)),
        make_mounting_transform((8, -15, 40)),
    ],
)
def test_results_are_correct_for_any_sensor_mounting(frames, segmenter, detector, pose):
    frame = frames[0]
    scan = pt3.Scan(transform_points(pose, frame.scan.xyz), frame.scan.intensity * 255)
    assert np.mean(segmenter(scan).ids == frame.labels) > 0.85
    cars, detections = get_visible_cars(frame).transformed(pose), detector(scan)
    distances = np.linalg.norm(cars.center[:, None] - detections.center, axis=2)
    assert len(cars) >= 2
    assert distances.min(axis=1).max() < 0.8
    matched = detections[distances.argmin(axis=1)]
    assert np.abs(np.sin(matched.yaw - cars.yaw)).max() < 0.2
    np.testing.assert_allclose(matched.size, cars.size, rtol=0.25)


def test_up_setting_corrects_inverted_sensor(frames):
    scan = transform_scan(frames[0].scan, make_mounting_transform((180, 0, 0)))
    assert np.mean(pt3.Segmenter.load(up=(0, 0, -1))(scan).ids == frames[0].labels) > 0.85


def test_invalid_rows_are_unlabeled_and_do_not_affect_others(frames, segmenter):
    scan = frames[0].scan
    invalid_xyz = np.array([[np.nan, 1, 1], [0, 0, 0], [np.inf, 0, 1], [1e30, 0, 0]], np.float32)
    labels = segmenter(
        pt3.Scan(np.vstack([invalid_xyz, scan.xyz]), np.r_[[np.nan] * 4, scan.intensity])
    )
    assert labels.ids[:4].tolist() == [255] * 4
    assert not (
        labels.confidence[:4].any() or labels.obstacles[:4].any() or labels.ground[:4].any()
    )
    np.testing.assert_array_equal(labels.ids[4:], segmenter(scan).ids)


def test_results_depend_on_neither_history_nor_threads(frames, segmenter, detector):
    scan, thread_count = frames[0].scan, torch.get_num_threads()
    labels, boxes = segmenter(scan), detector(scan)
    segmenter(frames[9].scan), detector(frames[9].scan)
    torch.set_num_threads(1)
    try:
        np.testing.assert_array_equal(segmenter(scan).ids, labels.ids)
        np.testing.assert_allclose(detector(scan).center, boxes.center, atol=1e-5)
    finally:
        torch.set_num_threads(thread_count)


def test_default_precision_keeps_the_labels(frames, segmenter):
    reference = pt3.Segmenter.load(precision="float32")
    assert reference.backend.precision == "float32"
    assert np.mean(reference(frames[0].scan).ids == segmenter(frames[0].scan).ids) > 0.99


def test_road_is_ground_and_objects_are_obstacles(frames, segmenter):
    frame = frames[0]
    labels = segmenter(frame.scan)
    assert labels.ground[frame.labels == 0].mean() > 0.95
    assert labels.obstacles[frame.labels == 6].mean() > 0.97


def test_empty_ground_has_no_detections(detector):
    xyz = np.random.default_rng(0).uniform((-20, -20, -1.7), (20, 20, -1.69), (20_000, 3))
    assert len(detector(pt3.Scan(xyz))) == 0


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda xyz: xyz[:0], "empty"),
        (lambda xyz: xyz * np.nan, "valid"),
        (lambda xyz: xyz / 200, "covered"),
        (lambda xyz: xyz * 1000, "meters"),
        (lambda xyz: xyz * 100, "centimeters"),
        (lambda xyz: xyz * (1, -1, -1), "upside down"),
        (lambda xyz: (xyz + np.array([0, 0, 1.3])) * (1, -1, -1), "upside down"),
        (lambda xyz: xyz[:, :2], "shape"),
    ],
)
def test_unusable_scans_raise_input_error(frames, segmenter, detector, modify, message):
    for network in (segmenter, detector):
        with pytest.raises(pt3.InputError, match=message):
            network(pt3.Scan(modify(frames[0].scan.xyz)))


def test_invalid_weights_raise_input_error(tmp_path):
    metadata, model = load_weights("default", SegmenterMetadata)
    save_weights(tmp_path / "short", metadata, model.stem)
    save_file({"x": torch.zeros(1)}, tmp_path / "foreign")
    (tmp_path / "truncated").write_bytes(
        (SHIPPED_DIRECTORY / "segmenter.safetensors").read_bytes()[:99_999]
    )
    for path, message in {
        tmp_path / "absent": "no weights file",
        tmp_path / "short": "does not match",
        tmp_path / "foreign": "not written by",
        tmp_path / "truncated": "not a readable",
        SHIPPED_DIRECTORY / "detector.safetensors": "holds a detector",
    }.items():
        with pytest.raises(pt3.InputError, match=message):
            pt3.Segmenter.load(path)


@pytest.mark.parametrize(
    "path", sorted(SHIPPED_DIRECTORY.glob("*.safetensors")), ids=lambda path: path.stem
)
def test_shipped_weights_are_small_and_state_their_terms(path):
    with safe_open(path, "pt") as file:
        terms = json.loads(file.metadata()["card"])["terms"]
    assert path.stat().st_size <= 8e6
    assert terms == ("Apache-2.0" if path.stem in ("parts", "normals") else NON_COMMERCIAL)
    assert terms in path.with_suffix(".md").read_text()


def test_out_of_distribution_scenes_warn_and_cap_confidence(frames, segmenter, caplog):
    sensor = Sensor(beams=32, columns=900, lowest=-25, highest=35, height=0.8)
    street = frames[0].scan.xyz
    assert not segmenter(frames[0].scan).warning
    for reason, xyz in {
        "ceiling": next(simulate_drive(1, 0, sensor, place="tunnel")).scan.xyz,
        "within 13 m": street[np.linalg.norm(street, axis=1) < 10],
    }.items():
        labels = segmenter(pt3.Scan(xyz))
        assert reason in labels.warning
        assert reason in caplog.text
        assert labels.confidence.max() <= 0.4
    try:
        assert segmenter(pt3.Scan(street[street[:, 2] > -1.3])).warning
    except pt3.InputError as error:
        assert "no ground" in str(error)  # noqa: PT017 (either outcome reports the cause)


def test_low_unclassified_objects_are_obstacles(frames, segmenter):
    frame, rng = frames[0], np.random.default_rng(0)
    xyz, road = frame.scan.xyz.copy(), frame.scan.xyz[frame.labels == 0]
    heights_added = np.zeros(len(xyz))
    for center in rng.choice(road[np.hypot(*road[:, :2].T) < 20], 25):
        is_on_obstacle = (np.abs(xyz[:, :2] - center[:2]) < rng.uniform(0.15, 0.5)).all(axis=1)
        heights_added[is_on_obstacle & (frame.labels == 0)] = rng.uniform(0.17, 0.4)
    xyz[:, 2] += heights_added
    labels = segmenter(pt3.Scan(xyz, frame.scan.intensity))
    assert labels.obstacles[heights_added > 0].mean() > 0.99


def test_ground_mask_follows_slope(frames, segmenter):
    frame = frames[0]
    xyz = frame.scan.xyz + 0.1 * np.maximum(frame.scan.xyz[:, :1] - 8, 0) * (0, 0, 1)
    labels = segmenter(pt3.Scan(xyz, frame.scan.intensity))
    assert labels.ground[(frame.labels == 0) & (xyz[:, 0] > 8)].mean() > 0.9


def test_ego_vehicle_is_not_detected_and_body_setting_excludes_it(frames, detector):
    frame = frames[0]
    car = get_visible_cars(frame)[np.array([0])]
    ego_points = frame.scan.xyz[
        is_inside_box(frame.scan.xyz, car.center[0], car.rotation[0], car.size[0] / 2)
    ]
    scan = pt3.Scan(np.vstack([ego_points - car.center * (1, 1, 0), frame.scan.xyz]))
    assert np.linalg.norm(detector(scan).center[:, :2], axis=1).min() > 2.5
    labels = pt3.Segmenter.load(body=(-3, -1.5, -1.8, 3, 1.5, 1))(scan)
    assert (labels.ids[: len(ego_points)] == 255).all()
    assert not labels.obstacles[: len(ego_points)].any()


def test_empty_streets_give_no_vehicles_and_few_false_tracks():
    pipeline, names = pt3.Pipeline.load({"segmenter": False, "localizer": False}), []
    for seed in range(10, 14):
        street = Street(seed, 20, 6)
        street.actors.clear()
        for frame in simulate_scans(street, Sensor(columns=1200), 6, range(12)):
            names += pipeline(frame.scan).boxes.names
    assert not {"car", "truck"} & set(names)
    assert len(names) < 30  # parked bicycles are detected as cyclists, and bushes as people


def test_detector_scores_do_not_depend_on_cloud_extent(frames):
    detector = pt3.Detector.load(device="cpu", precision="float32")
    points = normalize_scan(frames[0].scan).points
    for limit in (12.0, 12.2, 12.3, 12.5):
        cropped = points[np.abs(points[:, :2]).max(axis=1) < limit]
        extended = np.vstack([cropped, np.float32([[75, 75, 1, 1, 0.5], [-75, -75, 1, 1, 0.5]])])
        heatmaps = []
        for cloud in (cropped, extended):
            voxels = detector.metadata.input(
                detector.metadata.input.select_points(torch.from_numpy(cloud)), detector.backend
            )
            heatmaps.append(detector.model(voxels.features, voxels.sites)[1][0]["hm"])
        torch.testing.assert_close(heatmaps[0], heatmaps[1][1:-1], atol=1e-4, rtol=0)
