"""`Pipeline`'s partial results, history and settings, on a simulated drive."""

from dataclasses import replace

import numpy as np
import pytest

import pt3_perception as pt3
from pt3_perception.core.boxes import is_inside_box
from pt3_perception.perception.box_evidence import remove_static_detections
from pt3_perception.simulation.drive import simulate_drive
from pt3_perception.simulation.sensor import Sensor


@pytest.fixture(scope="module")
def results(frames):
    pipeline = pt3.Pipeline.load()
    return [pipeline(frame.scan) for frame in frames[:6]]


def test_scan_that_the_networks_reject_still_gets_a_pose(frames):
    scan = replace(frames[0].scan, xyz=frames[0].scan.xyz * np.float32([1, -1, -1]))
    result = pt3.Pipeline.load()(scan)
    assert (result.labels, result.boxes, result.fix.state) == (None, None, "tracking")
    assert all("upside down" in result.problems[stage] for stage in ("segmenter", "detector"))
    with pytest.raises(pt3.InputError, match="upside down"):
        pt3.Pipeline.load({"localizer": False})(scan)


def test_first_scan_equals_the_stateless_labels(frames, results, segmenter):
    labels = segmenter(frames[0].scan)
    np.testing.assert_array_equal(results[0].labels.ids, labels.ids)
    assert labels.moving is None
    assert not results[0].labels.moving.any()


def test_moving_points_are_those_of_moving_objects():
    pipeline = pt3.Pipeline.load({"detector": False, "localizer": False})
    traffic = list(simulate_drive(8, 0, Sensor(beams=32, columns=1200, lowest=-20, highest=6)))
    results, intersection, union = [pipeline(frame.scan) for frame in traffic], 0, 0
    for frame, result in zip(traffic[4:], results[4:], strict=True):
        boxes = frame.boxes[np.linalg.norm(frame.boxes.velocity, axis=1) > 0.5]
        expected = np.zeros(len(frame.scan), bool)
        for center, rotation, size in zip(boxes.center, boxes.rotation, boxes.size, strict=True):
            expected |= is_inside_box(frame.scan.xyz, center, rotation, size / 2 + 0.1)
        expected &= frame.labels > 2
        intersection += np.sum(expected & result.labels.moving)
        union += np.sum(expected | result.labels.moving)
    assert intersection / union > 0.9


@pytest.mark.parametrize("offset_ns", [-120 * 10**6, -(10**15), 10**15])
def test_one_bad_stamp_costs_only_its_scan(frames, results, offset_ns):
    pipeline = pt3.Pipeline.load()
    for index, frame in enumerate(frames[:6]):
        result = pipeline(
            replace(frame.scan, stamp_ns=frame.scan.stamp_ns + offset_ns * (index == 3))
        )
    assert result.fix.state == "tracking"
    np.testing.assert_allclose(result.fix.odometry, results[5].fix.odometry, atol=0.05)
    expected_ids = set(results[2].boxes.track) & set(results[5].boxes.track)
    assert len(expected_ids & set(result.boxes.track)) >= 0.8 * len(expected_ids) > 0


def test_one_bad_stamp_does_not_reset_a_lone_localizer(frames, results):
    localizer = pt3.Localizer.load()
    for index, frame in enumerate(frames[:6]):
        fix = localizer(replace(frame.scan, stamp_ns=frame.scan.stamp_ns - 10**9 * (index == 3)))
    assert fix.state == "tracking"
    np.testing.assert_allclose(fix.odometry, results[5].fix.odometry, atol=0.05)


def test_tracked_boxes_honor_min_score_by_class(frames, results):
    scores = np.concatenate([r.boxes.score[r.boxes.ids == 0] for r in results[:4]])
    min_score = float(np.median(scores))
    config = {"segmenter": False, "localizer": False, "detector": {"min_score": {"car": min_score}}}
    pipeline = pt3.Pipeline.load(config)
    boxes = [pipeline(frame.scan).boxes for frame in frames[:4]]
    car_scores = np.concatenate([b.score[b.ids == 0] for b in boxes])
    assert len(car_scores) > 0
    assert car_scores.min() >= min_score


@pytest.mark.parametrize(
    ("min_score", "message"), [({"bus": 0.5}, "'bus'.*car, truck"), ({"car": 5}, "less than")]
)
def test_invalid_class_scores_are_refused(min_score, message):
    with pytest.raises(pt3.InputError, match=message):
        pt3.Detector.load(min_score=min_score)


def test_detection_around_a_confident_pole_is_removed():
    xyz = np.array([(x, 0, z) for x in (5, 10, 15) for z in np.linspace(0.3, 1.6, 12)])
    ids = np.repeat(np.uint8([0, 1, 0]), 12)
    confidence = np.repeat([0.9, 0.9, 0.4], 12)
    labels = pt3.Labels(ids, confidence, ("pole", "person"), np.zeros(36, bool), ids == 1)
    centers = np.array([(x, 0, 0.9) for x in (5.0, 10.0, 15.0)])
    size, zeros = np.tile([0.7, 0.7, 1.8], (3, 1)), np.zeros(3, int)
    boxes = pt3.Boxes(centers, size, zeros, np.full(3, 0.6), zeros, ("pedestrian",))
    kept = remove_static_detections(boxes, pt3.Scan(xyz), labels, np.array([0.5]))
    assert kept.center[:, 0].tolist() == [10, 15]


def test_every_stage_takes_a_bare_array(frames, segmenter, detector):
    scan = frames[0].scan
    rows = np.column_stack([scan.xyz, scan.intensity])
    np.testing.assert_array_equal(segmenter(rows).ids, segmenter(scan).ids)
    np.testing.assert_array_equal(detector(rows).center, detector(scan).center)
    assert pt3.Localizer.load()(rows).state == "tracking"
    np.testing.assert_allclose(pt3.Registrar.load()(rows, scan).transform, np.eye(4), atol=0.02)
    with pytest.raises(pt3.InputError, match=r"pt3\.Scan"):
        pt3.Pipeline.load({"detector": False, "localizer": False})("scan.pcd")
