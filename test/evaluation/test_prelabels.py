"""`pt3 export --format`, and the files that the labeling tools save."""

import json
import math

import numpy as np
import pytest
from synthetic_runs import make_labels, make_records, write_run

from pt3_perception.core.classes import POINT_CLASSES
from pt3_perception.core.errors import InputError
from pt3_perception.io.datasets.label_sets import get_training_labels
from pt3_perception.io.datasets.layouts import open_datasets
from pt3_perception.training.data.validation import validate_boxes, validate_labels

OWN_CLASSES = ("floor", "rack", "a <b> & c", *"defghi")
CALIBRATION = "R0_rect: 1 0 0 0 1 0 0 0 1\nTr_velo_to_cam: 0 -1 0 0 0 0 -1 0 1 0 0 0\n"
CORNER_SIGNS = [(x, y, z) for z in (-1, 1) for x, y in ((-1, -1), (-1, 1), (1, 1), (1, -1))]


def read_samples(directory):
    with open_datasets([directory]) as samples:
        return samples


@pytest.mark.parametrize("class_names", [POINT_CLASSES, OWN_CLASSES])
@pytest.mark.parametrize("format_name", ["semantickitti", "pcd", "labelcloud-segmentation"])
def test_point_labels_round_trip(run_pt3, run_eval, tmp_path, format_name, class_names):
    for record in (records := make_records()):
        record.xyz[50], record.labels.ids[50:52] = np.nan, 255
        record.labels = make_labels(record.labels.ids, class_names)
    run, out = write_run(tmp_path / "run", records), tmp_path / "out"
    assert run_pt3("export", run, "--format", format_name, "--out", out, "--scans", 4, 1)[0] == 0
    validate_labels(samples := read_samples(out), class_names)
    scan = samples[1].read_scan()
    assert np.array_equal(scan.xyz, np.delete(records[4].xyz, 50, 0))
    assert np.array_equal(scan.intensity, np.delete(records[4].intensity, 50))
    names = {
        i: name for name, ids in get_training_labels(samples[1].label_set).items() for i in ids
    }
    expected = [(*class_names, *[""] * 256)[i] for i in np.delete(records[4].labels.ids, 50)]
    assert [names[i] for i in samples[1].read_labels(len(scan))] == expected
    scores = run_eval(run, "--truth", out)
    assert (scores["labels"]["mIoU"], "poses" in scores) == (100, False)


@pytest.mark.parametrize("format_name", ["kitti", "labelcloud"])
def test_boxes_round_trip(run_pt3, run_eval, tmp_path, format_name):
    records, out = make_records(), tmp_path / "out"
    run = write_run(tmp_path / "run", records, stamps_invented=True)
    arguments = "export", run, "--format", format_name, "--out", out, "--every", 2
    assert run_pt3(*arguments)[0] == 0
    validate_boxes(samples := read_samples(out), [], ["car"])
    for actual, expected in zip(samples[1].boxes, records[2].boxes, strict=True):
        assert actual.name == expected.name
        assert actual.values == pytest.approx(expected.values, abs=1e-3)
    scores = run_eval(run, "--truth", out)
    assert [(scores[n]["AP"], scores[n]["targets"]) for n in ("car", "pedestrian")] == [(1, 3)] * 2
    assert "not overwritten" in run_pt3(*arguments)[1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "run"]


def make_centroid_object(yaw):
    return {
        "name": "Car",
        "centroid": {"x": -6, "y": 2, "z": 1},
        "dimensions": {"length": 4, "width": 2, "height": 1},
        "rotations": {"x": 0, "y": 0, "z": yaw},
    }


def write_project(directory, files):
    for name in ("pointclouds", "labels/segmentation", "calib"):
        (directory / name).mkdir(parents=True)
    for stem in ("labeled", "unlabeled"):
        (directory / f"pointclouds/{stem}.xyz").write_text("1 2 3\nnan nan nan\n4 5 6\n")
    for name, content in files.items():
        text = content if isinstance(content, str) else json.dumps(content)
        (directory / name).write_text(text)
    return directory


@pytest.mark.parametrize(
    "files",
    [
        {"labels/labeled.json": {"objects": [make_centroid_object(90)]}},
        {
            "labels/labeled.json": {"objects": [make_centroid_object(math.pi / 2)]},
            "labels/_classes.json": {"format": "centroid_rel"},
        },
        {
            "labels/labeled.json": {
                "objects": [
                    {
                        "name": "car",
                        "vertices": [(-6 - y, 2 + 2 * x, 1 + z / 2) for x, y, z in CORNER_SIGNS],
                    }
                ]
            }
        },
        {"labels/labeled.txt": f"car 0 0 0 0 0 0 0 1 2 4 -6 2 1 {math.pi / 2}"},
        {
            "labels/labeled.txt": "Car 0 0 0 0 0 0 0 1 2 4 -2 -0.5 -6 0",
            "calib/labeled.txt": CALIBRATION,
        },
    ],
    ids=["centroid_abs", "centroid_rel", "vertices", "kitti_untransformed", "kitti"],
)
def test_labelcloud_formats_give_one_box(tmp_path, files):
    labeled, unlabeled = read_samples(write_project(tmp_path, files))
    assert (labeled.boxes[0].name, labeled.boxed_area, unlabeled.boxes) == ("car", "all", None)
    assert labeled.boxes[0].values == pytest.approx([-6, 2, 1, 4, 2, 1, math.pi / 2])


def test_labelcloud_rotation_of_unknown_unit_is_refused(tmp_path):
    write_project(tmp_path, {"labels/labeled.json": {"objects": [make_centroid_object(2)]}})
    with pytest.raises(InputError, match="degrees or radians"):
        read_samples(tmp_path)


def test_labelcloud_segmentation_omits_nan_points(tmp_path):
    classes = [{"name": "unassigned", "id": 0}, {"name": "floor", "id": 3}]
    files = {
        "labels/_classes.json": {"type": "semantic_segmentation", "classes": classes},
        "labels/segmentation/labeled.bin": "\0\3",
    }
    sample, _ = read_samples(write_project(tmp_path, files))
    assert sample.read_labels(3).tolist() == [0, 65535, 3]
    assert sample.label_set == {"floor": (3,), "": (0, 65535)}
