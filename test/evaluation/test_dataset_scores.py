"""The rules by which datasets are read and scored, and the comparison of two networks."""

import json
import math

import numpy as np
import pytest
from nuscenes.utils.splits import create_splits_scenes
from sklearn.metrics import precision_recall_curve
from synthetic_runs import make_box

import pt3_perception as pt3
from pt3_perception.core.errors import InputError
from pt3_perception.evaluation.metrics.box_summary import BoxScorer
from pt3_perception.evaluation.metrics.differences import compare_ious
from pt3_perception.evaluation.metrics.labels import LabelScorer
from pt3_perception.evaluation.scorer import Scorer
from pt3_perception.io.datasets.boxed_area import ALL_AROUND, infer_half_angle
from pt3_perception.io.datasets.index import DatasetSample, serialize_boxes
from pt3_perception.io.datasets.label_set_selection import apply_user_classes
from pt3_perception.io.datasets.nuscenes_splits import get_splits
from pt3_perception.io.datasets.objects import CATEGORIES_FILE, resolve_object_directory
from pt3_perception.io.results.scan_record import PointLabels, ScanRecord
from pt3_perception.models.weights.file import SHIPPED_DIRECTORY


def make_target(x, y=0.0, name="car"):
    return make_box(x, y, name, points=50)


def score_boxes(detections, truth, area=ALL_AROUND, candidates=()):
    scorer = BoxScorer(("car", "truck", "pedestrian"))
    scorer.add(detections, truth, area, candidates)
    return scorer.compute_scores()


def test_bus_counts_as_a_truck_which_matches_within_two_meters():
    detections = [make_box(11.9, name="truck"), make_box(22.1, name="truck"), make_box(31.1)]
    scores = score_boxes(
        detections, [make_target(10, name="bus"), make_target(20, name="truck"), make_target(30)]
    )
    assert [scores["truck"][key] for key in ("targets", "found", "false")] == [2, 1, 1]
    assert scores["car"]["found"] == 0


def test_boxed_degrees_and_classes_limit_targets_and_false_positives():
    area = DatasetSample(id="", scan="", boxed_degrees=29, boxed_classes=["Pedestrian"]).area
    truth = [make_target(10, y, "pedestrian") for y in (0, 6)] + [make_target(20)]
    detections = [make_box(10, y, "pedestrian") for y in (0, -6, -5)] + [make_box(30)]
    scores = score_boxes(detections, truth, area)
    assert [scores["pedestrian"][key] for key in ("targets", "found", "false")] == [1, 1, 1]
    assert "car" not in scores


@pytest.mark.parametrize(
    ("center", "degrees"), [((20, 16), 40), ((2, 3), 40), ((10, 17), 60), ((-9, 1), 180)]
)
def test_labeled_area_is_inferred_from_the_boxes(center, degrees):
    boxes = np.array([make_box(30).values, make_box(*center).values])
    assert math.degrees(infer_half_angle(boxes)) == pytest.approx(degrees)


def test_box_confusion_counts_classes_misses_and_false_positives():
    truth = [make_target(10), make_target(20), make_target(30, name="truck")]
    scores = score_boxes([make_box(10), make_box(30), make_box(0, 9)], truth)
    assert scores["car boxes are called"] == {"car": 1, "(none)": 1}
    assert scores["truck boxes are called"] == scores["(none) boxes are called"]
    assert scores["truck boxes are called"] == {"car": 1, "(none)": 0}


@pytest.mark.parametrize("seed", range(3))
def test_curves_and_best_threshold_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    scores = rng.random(24).round(1).clip(0.1)
    is_true = rng.random(24) < scores
    centers = [(3 * (i % 6), 3 * (i // 6)) for i in range(24)]
    boxes = [make_box(*center, score=score) for center, score in zip(centers, scores, strict=True)]
    truth = [make_target(*centers[i]) for i in np.flatnonzero(is_true)]
    detections, candidates = ([b for b in boxes if (b.score > 0.7) == x] for x in (True, False))
    tables = score_boxes(detections, truth, candidates=candidates)
    precision, recall, thresholds = precision_recall_curve(is_true, scores)
    for index, key in enumerate(f"{threshold:.2f}" for threshold in thresholds):
        assert tables["car, precision by threshold"][key] == pytest.approx(precision[index])
        assert tables["car, recall by threshold"][key] == pytest.approx(recall[index])
    best, max_f1 = tables["car, best threshold"], max(2 * precision * recall / (precision + recall))
    is_kept = scores >= best["threshold"]
    actual_f1 = 2 * (is_kept & is_true).sum() / (is_kept.sum() + is_true.sum())
    assert best["F1"] == pytest.approx(max_f1) == actual_f1
    assert tables["car"]["found"] == (is_true & (scores > 0.7)).sum()


def test_ground_errors_leave_out_vegetation_terrain_and_far_points():
    truth = PointLabels.from_true_ids(np.array([40, 48, 40, 50, 99, 10, 70, 72]), "semantickitti")
    xyz, is_ground = np.ones((8, 3)), np.array([1, 0, 0, 1, 0, 0, 1, 0], bool)
    xyz[2] = 30
    labels = PointLabels(np.zeros(8, np.uint8), ("Road",), None, is_ground, ~is_ground)
    scorer = Scorer({"labels"})
    scorer.add(ScanRecord(None, xyz=xyz, labels=labels), ScanRecord(None, xyz=xyz, labels=truth))
    scores = scorer.compute_scores()
    assert list(scores["ground"].values()) == pytest.approx([50, 100 / 3])
    assert scores["sidewalk points are called"]["road"] == 1


def test_point_truth_with_no_predicted_class_is_refused():
    predicted, truth = (
        ScanRecord(None, xyz=np.ones((1, 3)), labels=PointLabels(np.zeros(1, np.uint8), names))
        for names in (("road",), ("floor", "rack"))
    )
    with pytest.raises(InputError, match="Its classes are: floor, rack"):
        Scorer({"labels"}).add(predicted, truth)


def test_paired_interval_finds_a_small_gain_among_unlike_scans():
    rng, scorers = np.random.default_rng(0), [LabelScorer(("a", "b")) for _ in range(3)]
    for error_rate in np.linspace(0.1, 0.5, 30):
        truth = rng.integers(2, size=2000, dtype=np.uint8)
        for scorer, gain in zip(scorers, (0, 0, 0.02), strict=True):
            ids = truth ^ (rng.random(2000) < error_rate - gain)
            scorer.add(PointLabels(ids, ("a", "b")), truth, np.ones((2000, 3)))
    equal, better = (compare_ious(scorers[0], s, ["x"] * 30)["change in mIoU"] for s in scorers[1:])
    assert equal["from"] < 0 < equal["to"]
    assert 0 < better["from"] < better["change"] < better["to"] < 4
    assert better["groups of scans"] == 10


def test_splits_match_the_nuscenes_devkit():
    splits = create_splits_scenes()
    names = splits["train"] + splits["val"] + splits["test"]
    for split in ("train", "val", "test", "mini_train", "mini_val"):
        assert {name for name in names if split in get_splits(name)} == set(splits[split])


def test_user_classes_replace_a_declared_label_set_unless_that_is_ambiguous():
    def apply(*rows):
        samples = [
            DatasetSample(id="", scan="", labels="x", label_set=name, dataset=dataset)
            for name, dataset in rows
        ]
        apply_user_classes(samples, {"floor": (40,)})
        return [sample.label_set == {"floor": (40,)} for sample in samples]

    assert apply(("semantickitti", "real"), ("pt3", "simulated")) == [True, False]
    assert apply((None, "real"), ("semantickitti", "real")) == [True, False]
    with pytest.raises(InputError, match="mcd, semantickitti"):
        apply(("semantickitti", "real"), ("mcd", "real"))


def test_simulated_object_root_resolves_to_the_networks_directory(tmp_path):
    (tmp_path / "views").mkdir()
    assert resolve_object_directory(tmp_path, "parts") == tmp_path
    (tmp_path / "views" / CATEGORIES_FILE).touch()
    actual = [resolve_object_directory(tmp_path, name).name for name in ("parts", "shapes")]
    assert actual == ["views", "meshes"]


def test_refused_scan_counts_as_wrong_across_label_sets(
    run_eval, tmp_path, frames, segmenter, detector
):
    """The truth is the networks' own output, on a scan and on its copy in millimeters."""
    scan = pt3.Scan(frames[0].scan.xyz[::2], frames[0].scan.intensity[::2])
    ids = segmenter(scan).ids
    boxes = serialize_boxes(detector(scan), points=np.full(len(detector(scan)), 50))
    (tmp_path / "index").mkdir()
    rows = []
    for name, scale, road_id in (("nuscenes-11", 1, 0), ("nuscenes", 1000, 24)):
        np.column_stack([scan.xyz * scale, scan.intensity]).astype("<f4").tofile(
            tmp_path / f"{name}.bin"
        )
        np.where(ids == 0, road_id, 31).astype("<u4").tofile(tmp_path / f"{name}.label")
        row = {"id": name, "scan": f"{name}.bin", "labels": f"{name}.label", "label_set": name}
        rows.append(json.dumps(row | {"boxes": boxes, "dataset": "d", "sensor": "s"}))
    (index := tmp_path / "index/scans.jsonl").write_text("\n".join(rows))
    scores = run_eval(index)
    assert scores["labels: d, s"]["road"] == pytest.approx(50, abs=0.1)
    assert (scores["car: d, s"]["AP"], scores["car: d, s"]["false"]) == (0.5, 0)
    assert scores["scans with boxes: d, s"] == {"scored": 2, "refused": 1}
    weights = SHIPPED_DIRECTORY / "detector.safetensors"
    scores = run_eval(index, "--weights", weights, "--against", "default")
    assert "labels: d, s" not in scores
    expected = {"baseline": 0.5, "new": 0.5, "change": 0, "groups of scans": 2}
    assert scores["change in car AP: d, s"] == expected
