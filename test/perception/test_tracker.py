"""Track ids, velocities and confirmation, on synthetic boxes."""

from dataclasses import replace

import numpy as np
import pytest

import pt3_perception as pt3
from pt3_perception.core.poses import invert_transform, make_yaw_transform


def make_cars(*centers, yaw=0.0, score=0.95):
    count = len(centers)
    return pt3.Boxes(
        np.array(centers, float).reshape(-1, 3),
        np.tile([4.2, 1.8, 1.5], (count, 1)),
        np.full(count, yaw),
        np.full(count, score),
        np.zeros(count, int),
        ("car",),
    )


def test_velocity_is_over_ground_in_scan_axes():
    tracker, rng, ids = pt3.Tracker.load(), np.random.default_rng(0), set()
    for step in range(30):
        pose = make_yaw_transform(0.03 * step, (step, 0, 0))
        world_boxes = make_cars((20, 5, 0), (10 + 1.2 * step, -3, 0))
        world_boxes.center[:] += rng.normal(0, 0.05, (2, 3))
        tracked = tracker(world_boxes.transformed(invert_transform(pose)), step * 10**8, pose)
        ids.add(tuple(tracked.track))
    assert len(ids) == 1
    np.testing.assert_allclose(tracked.velocity @ pose[:3, :3].T, [[0, 0, 0], [12, 0, 0]], atol=0.4)


def test_track_id_survives_short_occlusion_but_not_timeout_or_time_jump():
    tracker = pt3.Tracker.load()

    def update_tracker(step, *, is_occluded=False):
        return tracker(
            make_cars() if is_occluded else make_cars((0.5 * step, 0, 0)), step * 10**8
        ).track.tolist()

    first_ids = [update_tracker(step) for step in range(10)][-1]
    assert not any(update_tracker(step, is_occluded=True) for step in range(10, 21))
    assert update_tracker(21) == first_ids
    assert not any(update_tracker(step, is_occluded=True) for step in range(22, 40))
    second_ids = update_tracker(40)
    assert len({*first_ids, *second_ids, *update_tracker(39)}) == 3


def test_heading_does_not_flip():
    tracker = pt3.Tracker.load()
    yaws = [
        tracker(make_cars((9, 0, 0), yaw=np.pi * (i % 4 == 3)), i * 10**8).yaw[0] for i in range(20)
    ]
    np.testing.assert_allclose(yaws, 0, atol=1e-6)


@pytest.mark.parametrize(
    ("scores", "expected_counts"),
    [
        ([0.4, 0.4, 0.4, 0.4], [0, 0, 0, 0]),
        ([0.62, 0.62, 0.62, 0.62], [0, 0, 1, 1]),
        ([0.95, 0.26, 0.26, 0.26], [1, 1, 1, 0]),
    ],
)
def test_track_confirmation_accumulates_scores(scores, expected_counts):
    tracker = pt3.Tracker.load()
    assert [
        len(tracker(make_cars((9, 0, 0), score=score), 0)) for score in scores
    ] == expected_counts


def test_stationary_track_has_no_velocity_and_irregular_intervals_keep_ids():
    tracker, rng, ids, time = pt3.Tracker.load(), np.random.default_rng(1), set(), 0.0
    for _ in range(40):
        time += rng.choice([0.05, 0.1, 0.3])
        detections = make_cars((20, 5, 0), (10 * time, -3, 0), (20, 9 + 0.8 * time, 0))
        detections.center[:] += rng.normal(0, 0.08, (3, 3))
        tracked = tracker(detections, round(time * 1e9))
        ids.add(tuple(tracked.track))
        assert time < 1 or np.linalg.norm(tracked.velocity[0]) < 0.3
    assert len(ids) == 1
    np.testing.assert_allclose(tracked.velocity[1:, :2], [[10, 0], [0, 0.8]], atol=0.5)


@pytest.mark.parametrize("size", [(0.7, 0.7, 1.7), (2.1, 0.8, 1.5), (4.2, 1.8, 1.5)])
@pytest.mark.parametrize("speed", [15, 30, 65])
def test_every_size_is_tracked_at_closing_speed(size, speed):
    tracker, rng, ids = pt3.Tracker.load(), np.random.default_rng(speed), []
    for step in range(15):
        center = np.array([60 - 0.1 * speed * step, 3, 0]) + rng.normal(0, 0.08, 3)
        boxes = replace(make_cars(center, yaw=np.pi, score=0.75), size=np.array([size]))
        tracked = tracker(boxes, step * 10**8)
        ids += tracked.track.tolist()
    assert ids == [1] * len(ids) and len(ids) >= 13
    np.testing.assert_allclose(tracked.velocity[0], (-speed, 0, 0), atol=1.5)


def test_unrelated_single_detections_form_no_fast_track():
    tracker = pt3.Tracker.load()
    for step, center in enumerate([(0, 0, 0), (5, 0, 0), (5, 5, 0), (10, 2, 0), (6, -3, 0)]):
        boxes = replace(make_cars(center, score=0.75), size=np.array([[0.7, 0.7, 1.7]]))
        assert not len(tracker(boxes, step * 10**8))


@pytest.mark.parametrize(("size", "speed"), [((0.7, 0.7, 1.7), 1.4), ((4.2, 1.8, 1.5), 3.0)])
@pytest.mark.parametrize("seed", range(5))
def test_moving_object_faces_its_course_whatever_the_detections(size, speed, seed):
    tracker, rng, yaws = pt3.Tracker.load(), np.random.default_rng(seed), []
    for step in range(40):
        boxes = make_cars((0.1 * speed * step, 0, 0), yaw=np.pi * rng.integers(2))
        tracked = tracker(replace(boxes, size=np.array([size])), step * 10**8)
        yaws += tracked.yaw[tracked.velocity.any(axis=1)].tolist()
    assert len(yaws) > 30
    np.testing.assert_allclose(yaws, 0, atol=1e-6)


def test_reversing_vehicle_keeps_its_heading():
    tracker, x = pt3.Tracker.load(), 0.0
    for step, speed in enumerate([*[2] * 20, *np.linspace(2, -2, 20), *[-2] * 20]):
        x += 0.1 * speed
        tracked = tracker(make_cars((x, 0, 0)), step * 10**8)
        assert tracked.yaw[0] == pytest.approx(0)
    assert tracked.velocity[0, 0] == pytest.approx(-2, abs=0.2)


def test_occluded_track_is_predicted_briefly_with_growing_covariance():
    tracker, variances = pt3.Tracker.load(), []
    for step in range(10):
        observed, predicted = tracker.update(make_cars((step, 0, 0)), step * 10**8)
        assert (len(observed), len(predicted)) == (1, 0)
    for step in range(10, 20):
        missing, predicted = tracker.update(make_cars(), step * 10**8)
        assert (len(missing), predicted.track.tolist()) == (0, observed.track.tolist())
        np.testing.assert_allclose(predicted.center[0], (step, 0, 0), atol=0.2)
        variances.append((predicted.covariance[0, 0, 0], predicted.velocity_covariance[0, 0, 0]))
    assert (np.diff(variances, axis=0) > 0).all()
    assert not len(tracker.update(make_cars(), 20 * 10**8)[1])
