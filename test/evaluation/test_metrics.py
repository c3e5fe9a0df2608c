"""Each metric against its documented rules or a reference implementation."""

import motmetrics
import numpy as np
import pytest
from evo.core import metrics as evo
from evo.core.trajectory import PosePath3D
from hypothesis import given, settings
from hypothesis import strategies as st
from nuscenes.eval.common.config import config_factory
from nuscenes.eval.common.data_classes import EvalBoxes
from nuscenes.eval.detection.data_classes import DetectionBox
from nuscenes.eval.detection.evaluate import DetectionEval
from sklearn.metrics import jaccard_score

from pt3_perception.core.poses import make_yaw_transform
from pt3_perception.evaluation.metrics.boxes import AveragePrecisionScorer
from pt3_perception.evaluation.metrics.kitti import KittiScorer, compute_box_ious
from pt3_perception.evaluation.metrics.labels import LabelScorer
from pt3_perception.evaluation.metrics.nuscenes import CLASS_RANGES, NuScenesScorer
from pt3_perception.evaluation.metrics.poses import compute_drift, compute_pose_scores
from pt3_perception.evaluation.metrics.tracks import TrackScorer
from pt3_perception.io.datasets.boxed_area import ALL_AROUND, CAMERA_VIEW
from pt3_perception.io.datasets.index import Box
from pt3_perception.io.results.scan_record import PointLabels
from pt3_perception.io.trajectories import make_pose_matrix


def make_box(x, y=0.0, name="car", **overrides):
    values = {"class": name, "center": (x, y, 0), "size": (4, 2, 2), "yaw": 0, "points": 50}
    return Box.model_validate(values | overrides)


def test_iou_merges_groups_and_ignores_unscored_points_and_absent_classes():
    label_set = {"road": (40,), "vegetation|terrain": (70, 72), "pole": (80,)}
    ids, scorer = np.array([0, 0, 1, 2, 3, 0, 255], np.uint8), LabelScorer(tuple(label_set))
    labels = PointLabels(ids, ("road", "terrain", "vegetation", "pole"), np.full(7, 0.9))
    truth = PointLabels.from_ids(np.array([40, 70, 70, 72, 40, 0, 40]), label_set)
    scorer.add(labels, truth.ids, np.ones((7, 3)))
    expected = {"mIoU": 275 / 6, "road": 25, "vegetation|terrain": 200 / 3}
    assert scorer.compute_scores()["labels"] == pytest.approx(
        expected | {"calibration error": 0.9 - 3 / 6}
    )


@given(st.integers(0, 1000))
def test_iou_by_range_matches_scikit_learn(seed):
    rng, scorer = np.random.default_rng(seed), LabelScorer(tuple("abcd"))
    (predicted, truth), xyz = (
        rng.integers(4, size=(2, 900), dtype="u1"),
        rng.normal(0, 12, (900, 3)),
    )
    for indices in np.split(np.arange(900), 3):
        scorer.add(PointLabels(predicted[indices], tuple("abcd")), truth[indices], xyz[indices])
    is_in_range = np.abs(np.linalg.norm(xyz, axis=1) - 15) < 5
    for table, indices in {"labels": slice(None), "labels, 10 to 20 m": is_in_range}.items():
        ious = 100 * jaccard_score(truth[indices], predicted[indices], average=None)
        assert list(scorer.compute_scores()[table].values()) == pytest.approx([ious.mean(), *ious])


def test_average_precision_follows_the_documented_rules():
    truth = [
        make_box(10),
        make_box(20, name="van"),
        make_box(30),
        make_box(35, points=3),
        make_box(15, 6, name="truck"),
    ]
    ignored = [make_box(35.5), make_box(15, 7.5), make_box(-10), make_box(45)]
    predicted = [
        make_box(10.5, score=0.9),
        make_box(10, score=0.8),
        make_box(20, score=0.7),
        make_box(31.5, score=0.6),
    ]
    scorer = AveragePrecisionScorer("car")
    scorer.add(predicted + ignored, truth, CAMERA_VIEW)
    assert scorer.target_count == 3
    assert scorer.average_precision == pytest.approx((1 + 2 / 3) / 3)


def test_mota_counts_misses_false_positives_and_switches():
    scorer = TrackScorer("car")
    for predicted in (
        [make_box(10, track=1)],
        [],
        [make_box(10, track=2)],
        [make_box(10, track=2), make_box(25, track=3)],
    ):
        scorer.add(predicted, [make_box(10, track=7)], ALL_AROUND)
    assert scorer.compute_scores() == {"MOTA": 0.25, "IDF1": 0.5, "switches": 1}


def test_drift_is_invariant_to_initial_pose():
    truth = np.array([make_yaw_transform(0, (x, 0, 0)) for x in (0, 10)])
    predicted = make_yaw_transform(1, (5, 5, 5)) @ np.array(
        [make_yaw_transform(0), make_yaw_transform(0, (10, 0.3, 0))]
    )
    np.testing.assert_allclose(compute_drift(predicted, truth), [0, 0.3], atol=1e-9)


@given(st.integers(0, 1000))
def test_tracking_scores_match_motmetrics(seed):
    rng, scorer = np.random.default_rng(seed), TrackScorer("car")
    reference, track_ids = motmetrics.MOTAccumulator(auto_id=True), np.arange(4)
    for scan_index in range(15):
        truth = [make_box(5 + scan_index, 0.9 * lane, track=lane) for lane in range(4)]
        track_ids = np.where(rng.random(4) < 0.1, track_ids + 4, track_ids)
        predicted = [
            make_box(*rng.normal(target.center[:2], 0.5), track=int(track_id))
            for target, track_id in zip(truth, track_ids, strict=True)
            if rng.random() < 0.8
        ]
        scorer.add(predicted, truth, ALL_AROUND)
        distances = np.array(
            [[np.hypot(*np.subtract(a.center, b.center)[:2]) for b in predicted] for a in truth]
        )
        reference.update(
            range(4), [b.track for b in predicted], np.where(distances <= 1, distances, np.nan)
        )
    expected = motmetrics.metrics.create().compute(
        reference, metrics=["mota", "idf1", "num_switches"]
    )
    assert list(scorer.compute_scores().values()) == pytest.approx(list(expected.iloc[0]))


@given(st.integers(0, 1000))
def test_pose_errors_match_evo(seed):
    rng = np.random.default_rng(seed)
    truth = make_pose_matrix(rng.normal(size=(30, 3)).cumsum(axis=0), rng.normal(size=(30, 4)))
    noise = make_pose_matrix(rng.normal(0, 0.2, (30, 3)), rng.normal((0, 0, 0, 1), 0.03, (30, 4)))
    predicted = make_yaw_transform(1, (5, 5, 5)) @ truth @ noise
    paths = [PosePath3D(poses_se3=list(poses)) for poses in (truth, predicted)]
    paths[1].align(paths[0])
    translation, rotation = evo.PoseRelation.translation_part, evo.PoseRelation.rotation_angle_deg
    for name, metric in {
        "ATE (m)": evo.APE(translation),
        "RPE (m)": evo.RPE(translation),
        "RPE (degrees)": evo.RPE(rotation),
    }.items():
        metric.process_data(tuple(paths))
        expected = metric.get_statistic(evo.StatisticsType.rmse)
        assert compute_pose_scores(predicted, truth)[name] == pytest.approx(expected)


def make_devkit_box(token, box):
    return DetectionBox(
        token,
        box.center,
        (box.size[1], box.size[0], box.size[2]),
        (np.cos(box.yaw / 2), 0, 0, np.sin(box.yaw / 2)),
        (box.velocity or (np.nan,) * 2)[:2],
        detection_name=box.name,
        detection_score=box.score,
        attribute_name=box.attribute,
    )


@settings(max_examples=8)
@given(st.integers(0, 1000))
def test_nuscenes_scores_match_devkit(seed):
    rng, scorer, reference = (
        np.random.default_rng(seed),
        NuScenesScorer(),
        object.__new__(DetectionEval),
    )
    reference.cfg, reference.verbose = config_factory("detection_cvpr_2019"), False
    reference.gt_boxes, reference.pred_boxes = EvalBoxes(), EvalBoxes()

    def make_random_box(x, y, name, **overrides):
        velocity, attribute = (
            (*rng.normal(0, 0.5, 2), 0),
            rng.choice(["vehicle.moving", "vehicle.parked"]),
        )
        fields = {
            "size": rng.uniform(1, 2, 3),
            "yaw": rng.normal(),
            "velocity": velocity,
            "attribute": attribute,
        }
        return make_box(x, y, name, **fields | overrides)

    for token in "abcdef":
        missing_fields = [{}, {}, {"velocity": None}, {"attribute": ""}] * 10
        truth = [
            make_random_box(
                *rng.uniform(-12, 12, 2), rng.choice(list(CLASS_RANGES)[1:]), **overrides
            )
            for overrides in missing_fields
        ]
        predicted = [
            make_random_box(
                *rng.normal(target.center[:2], 0.7),
                target.name,
                score=round(rng.uniform(0.1, 1), 1),
            )
            for target in rng.choice(truth, 45)
        ]
        scorer.add(
            [*predicted, make_box(51)], [*truth, make_box(0, 51), make_box(0, points=0)], ALL_AROUND
        )
        reference.gt_boxes.add_boxes(token, [make_devkit_box(token, target) for target in truth])
        reference.pred_boxes.add_boxes(
            token, [make_devkit_box(token, target) for target in predicted]
        )
    expected = reference.evaluate()[0]
    assert list(scorer.compute_scores(all_classes=True).values()) == pytest.approx(
        [expected.mean_ap, expected.nd_score, *expected.tp_errors.values(), 10]
    )


def test_kitti_ap_uses_iou_and_difficulty():
    raised = make_box(10).model_copy(update={"center": (10, 0, 0.5)})
    np.testing.assert_allclose(compute_box_ious([raised], [make_box(10)]).ravel(), [0.6, 1])
    truth = [
        make_box(10, difficulty="easy"),
        make_box(20, difficulty="hard"),
        make_box(30, name="van"),
    ]
    scorer = KittiScorer("car")
    scorer.add(
        [make_box(30), raised.model_copy(update={"score": 0.9}), make_box(20, score=0.8)], truth
    )
    expected = {
        "3D easy (1)": 0,
        "3D hard (2)": 0.25,
        "bird's-eye easy (1)": 1,
        "bird's-eye hard (2)": 1,
    }
    assert expected.items() <= scorer.compute_scores().items()
