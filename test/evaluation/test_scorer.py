"""Datasets, runs and recorded topics share one scorer."""

import numpy as np
import pytest

from pt3_perception.core.errors import InputError
from pt3_perception.evaluation.scorer import Scorer
from pt3_perception.io.results.scan_record import PointLabels, ScanRecord

XYZ = np.column_stack([np.arange(1.0, 5), np.zeros((4, 2))])


def make_record(xyz, ids, class_names=("road", "pole")):
    return ScanRecord(None, xyz=xyz, labels=PointLabels(np.array(ids, np.uint8), class_names))


@pytest.mark.parametrize(
    ("xyz", "order"),
    [(XYZ, 1), (XYZ.copy(), 1), (XYZ[::-1], -1)],
    ids=["shared", "copied", "reversed"],
)
def test_label_scores_do_not_depend_on_point_order(xyz, order):
    scorer = Scorer({"labels"})
    errors = scorer.add(make_record(xyz, [0, 1, 1, 1][::order]), make_record(XYZ, [0, 0, 1, 1]))
    assert errors.measures == {"wrong labels (%)": 25}
    assert errors.is_mislabeled.tolist() == [False, True, False, False][::order]
    expected = {"mIoU": 175 / 3, "road": 50, "pole": 200 / 3}
    assert scorer.compute_scores()["labels"] == pytest.approx(expected)


def test_scorer_rejects_mixed_label_sets():
    scorer, record = Scorer({"labels"}), make_record(XYZ, [0, 0, 1, 1])
    scorer.add(record, record)
    with pytest.raises(InputError, match="one label set"):
        scorer.add(record, make_record(XYZ, [0, 0, 1, 1], ("pole", "road")))
