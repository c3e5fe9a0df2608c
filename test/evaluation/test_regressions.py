"""Which changes in the scores `pt3 compare` counts as regressions."""

from copy import deepcopy
from dataclasses import replace

import pytest

from pt3_perception.evaluation.comparison.limits import Limits, find_regressions
from pt3_perception.evaluation.metrics.definitions import ATE, MIOU, select_headline_metrics

LIMITS = Limits({})
# The keys are spelled as results of format 1 store them.
SCORES = {
    "labels": {"mIoU": 60.0, "road": 90.0},
    "labels, 0 to 10 m": {"mIoU": 70.0},
    "cart, small": {"AP": 0.8, "targets": 9},
    "cart, small tracks": {"MOTA": 0.7, "IDF1": 0.6},
    "nuScenes' scores": {"mAP": 0.4, "NDS": 0.5},
    "poses": {"ATE (m)": 0.2, "RPE (m)": 0.01, "tracked (%)": 95.0},
}


def compare_scores(before, after):
    return find_regressions(*map(select_headline_metrics, (before, after)), LIMITS)


@pytest.mark.parametrize(
    ("table", "key", "label", "allowed_change"),
    [
        ("labels", "mIoU", "mIoU", -1),
        ("cart, small", "AP", "cart, small AP", -0.01),
        ("cart, small tracks", "MOTA", "cart, small MOTA", -0.01),
        ("cart, small tracks", "IDF1", "cart, small IDF1", -0.01),
        ("nuScenes' scores", "NDS", "NDS", -0.01),
        ("poses", "ATE (m)", "ATE (m)", 0.05),
        ("poses", "tracked (%)", "tracked (%)", -1),
    ],
)
def test_metric_regresses_only_past_its_limit(table, key, label, allowed_change):
    after = deepcopy(SCORES)
    for factor, expected in ((-3, []), (0.9, []), (1.1, [label])):
        after[table][key] = SCORES[table][key] + factor * allowed_change
        assert [text.partition(" went")[0] for text in compare_scores(SCORES, after)] == expected
    del after[table][key]
    assert "B has none" in compare_scores(SCORES, after)[0]
    assert compare_scores(after, SCORES) == []


def test_direction_and_limit_do_not_depend_on_the_key():
    error, score = replace(ATE, key="error"), replace(MIOU, key="score (m)")
    assert find_regressions({error: 1.0, score: 50.0}, {error: 0.0, score: 60.0}, LIMITS) == []
    assert len(find_regressions({error: 1.0, score: 50.0}, {error: 1.1, score: 48.0}, LIMITS)) == 2
