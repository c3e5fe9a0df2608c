"""The verdict of `pt3 eval` on datasets, whose tables are named "TABLE: DATASET, SENSOR"."""

from __future__ import annotations

from pt3_perception.core.results import Scores, format_number
from pt3_perception.evaluation.reporting.fleet_report import JudgedInput, combine_verdicts
from pt3_perception.evaluation.reporting.measures import RATING_NAMES, rate_figures
from pt3_perception.evaluation.reporting.score_tables import make_score_tables
from pt3_perception.evaluation.runs.summary import label_headline_metrics
from pt3_perception.report.content import Finding, Report, get_worst_level

_CHANGE_PREFIX = "change in "


def make_dataset_report(scores: Scores) -> Report:
    groups: dict[str, Scores] = {}
    for title, row in scores.items():
        table, _, group = title.partition(": ")
        groups.setdefault(group, {})[table] = row
    rows = [_judge_group(name, group_scores) for name, group_scores in groups.items()]
    good_count = sum(row.level == "good" for row in rows)
    verdict = combine_verdicts(
        rows, f"the scores are good on {good_count} of {len(rows)} datasets."
    )
    changes = [
        Finding("", f"{name}, against the baseline: {text}.")
        for name, group_scores in groups.items()
        if (text := _describe_changes(group_scores))
    ]
    verdict = verdict._replace(findings=[*changes, *verdict.findings])
    return Report("", verdict, tables=make_score_tables(scores))


def _judge_group(name: str, scores: Scores) -> JudgedInput:
    figures = rate_figures(label_headline_metrics(scores), {"scores": scores})
    texts = (
        f"{RATING_NAMES[figure.level]} {figure.name}, {figure.describe_value()}"
        for figure in figures
        if figure.level in ("warning", "bad")
    )
    return JudgedInput(
        name, get_worst_level(figure.level for figure in figures), "; ".join(texts), {}
    )


def _describe_changes(scores: Scores) -> str:
    """Of mIoU and each AP, from `--against`. Higher is better for both."""
    texts = []
    for table, row in scores.items():
        if table.startswith(_CHANGE_PREFIX) and not table.endswith(" IoU"):
            outcome = "better" if row["change"] > 0 else "worse"
            if "from" not in row:
                outcome = "on too few scans to judge"
            elif row["from"] <= 0 <= row["to"]:
                outcome = "within noise"
            change = f"{'+' * (row['change'] > 0)}{format_number(row['change'])}"
            texts.append(f"{table.removeprefix(_CHANGE_PREFIX)} {change}, {outcome}")
    return "; ".join(texts)
