"""Compares two runs, or two fleets bag by bag."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pt3_perception.core.errors import InputError
from pt3_perception.core.results import Scores
from pt3_perception.evaluation.comparison.changes import Change, ChangeTotals
from pt3_perception.evaluation.comparison.limits import (
    Limits,
    find_exceeded_limits,
    find_regressions,
    find_scored_outputs,
)
from pt3_perception.evaluation.comparison.noise import (
    Difference,
    compare_figures,
    make_check_resamplers,
    make_score_resamplers,
)
from pt3_perception.evaluation.comparison.scans import ScanComparison
from pt3_perception.evaluation.comparison.topics import compare_bags
from pt3_perception.evaluation.metrics.definitions import select_headline_metrics
from pt3_perception.evaluation.runs.pairing import Indices, pair_stamps, reorder_stream
from pt3_perception.evaluation.runs.scoring import score_run
from pt3_perception.evaluation.runs.summary import describe_pairing, label_headline_metrics
from pt3_perception.io.results import run_files
from pt3_perception.io.ros import topics
from pt3_perception.report.sampler import ReportSampler

_MIN_PAIRED_FRACTION = 0.5  # of the longer run's scans; with fewer, the inputs are not the same
_MASK_TOPICS = (topics.GROUND.name, topics.OBSTACLES.name)


class RunComparison(NamedTuple):
    """Each sequence of two holds A's value, and then B's."""

    summaries: Sequence[dict[str, Any]]
    figures: Sequence[dict[str, float]]
    """The headline scores, and the checks that need no truth, by label."""
    differences: list[Difference]
    changes: dict[Change, float]
    limits: dict[Change, float]
    """Of each change; infinite if it has none."""
    class_changes: dict[str, float]
    failures: list[str]
    """The limits that are exceeded, or that could not be checked."""
    notes: list[str]
    sampler: ReportSampler

    def list_changes(self) -> dict[Change, float]:
        """A topic's measures are many, so only those that are not 0 are listed."""
        return {c: value for c, value in self.changes.items() if value or c.key[0] != "/"}

    def list_worst_scans(self) -> dict[str, float]:
        return {
            f"{measure} in scan {frame['index']}": value
            for measure, ranked in self.sampler.worst_frames.items()
            for value, frame in ranked
        }

    def to_scores(self) -> Scores:
        """The content of `--out`."""
        row_a, row_b = self.figures
        scores = {
            "changes": {change.key: value for change, value in self.list_changes().items()},
            "labels that changed most (% of points)": self.class_changes,
            "A": row_a,
            "B": row_b,
            "B less A": {key: row_b[key] - value for key, value in row_a.items() if key in row_b},
            "scans that differ most": self.list_worst_scans(),
        }
        return {table: row for table, row in scores.items() if row}


def compare_fleets(
    a: Path, b: Path, limits: Limits, truth: Sequence[str], label_set: str | None
) -> dict[str, RunComparison | str]:
    """Each bag's comparison, without its frames, or why it has none. Empty for single runs."""
    fleets = [run_files.read_summary(directory).get("bags") for directory in (a, b)]
    if any(fleets) and not all(fleets):
        raise InputError(f"only one of {a} and {b} is a run of many bags")
    comparisons: dict[str, RunComparison | str] = {}
    for name in sorted({name for bags in fleets for name in bags or ()}):
        try:
            comparison = compare_runs(a / name, b / name, limits, truth, label_set)
            comparisons[name] = comparison._replace(sampler=ReportSampler())
        except InputError as error:
            comparisons[name] = str(error)
    return comparisons


def compare_runs(
    a: Path, b: Path, limits: Limits, truth: Sequence[str], label_set: str | None
) -> RunComparison:
    summaries = [run_files.read_summary(directory) for directory in (a, b)]
    for directory, summary in zip((a, b), summaries, strict=True):
        if summary["stopped"]:
            raise InputError(f"{directory} stopped early: repeat its `pt3 run` to resume it")
    if not any(summary["used"] for summary in summaries):
        raise InputError(f"neither {a} nor {b} has a result for any scan")
    totals, sampler = ChangeTotals(), ReportSampler()
    class_changes = _measure_changes(a, b, summaries, totals, sampler)
    true_scores: list[Scores] = [{}, {}]
    resamplers = [make_check_resamplers(run_files.read_scan_rows(run)) for run in (a, b)]
    for index, run in enumerate((a, b) if truth else ()):
        true_scores[index], _, scorer = score_run(run, truth, label_set)
        resamplers[index] |= make_score_resamplers(scorer)
    before, after = map(select_headline_metrics, true_scores)
    scored_outputs = find_scored_outputs(before)
    failures = find_exceeded_limits(totals, limits, scored_outputs)
    failures += find_regressions(before, after, limits)

    changes = totals.compute_values()
    figures = [
        label_headline_metrics(scores) | summary["checks"]
        for scores, summary in zip(true_scores, summaries, strict=True)
    ]
    topic_names = {change.key.partition(":")[0] for change in changes if change.key[0] == "/"}
    notes = [f"{len(topic_names)} topics were compared.", *describe_pairing(true_scores[1])]
    if scored_outputs:
        notes.append(f"Judged by the truth: {', '.join(sorted(scored_outputs))}.")
    return RunComparison(
        summaries,
        figures,
        compare_figures(figures, resamplers),
        changes,
        {change: limits.get_limit(change, scored_outputs) for change in changes},
        class_changes,
        failures,
        notes,
        sampler,
    )


def _measure_changes(
    a: Path, b: Path, summaries: list[dict[str, Any]], totals: ChangeTotals, sampler: ReportSampler
) -> dict[str, float]:
    """Fill `totals` and `sampler`. Returns the most frequent changes of class."""
    comparison = ScanComparison(totals)
    indices, unpaired_count = _pair_scans(a, b)
    records_a = reorder_stream(run_files.read_run(a, with_masks=True), indices)
    for record_a, record_b in zip(records_a, run_files.read_run(b, with_masks=True), strict=True):
        if record_a:
            sampler.add(record_b, *comparison.add(record_a, record_b))
        else:
            sampler.add(record_b, {"answered by only one run": 1})
    comparison.add_unpaired(unpaired_count)
    has_clouds = all(summary["clouds"] for summary in summaries)
    compare_bags(
        (a / run_files.BAG, b / run_files.BAG),
        totals,
        skipped_topics=() if has_clouds else (topics.POINTS.name, *_MASK_TOPICS),
        compared_topics=_MASK_TOPICS if comparison.has_compared_masks else (),
    )
    return comparison.compute_class_changes()


def _pair_scans(a: Path, b: Path) -> tuple[Indices, int]:
    """The index in A of each scan of B, and the count of the scans that only one run has."""
    stamps_a, stamps_b = (run_files.read_stamps(directory)[0] for directory in (a, b))
    if stamps_a == stamps_b:
        return list(range(len(stamps_a))), 0
    indices = pair_stamps(stamps_b, stamps_a)
    pair_count = len(indices) - indices.count(None)
    is_too_few = pair_count < _MIN_PAIRED_FRACTION * max(len(stamps_a), len(stamps_b))
    if is_too_few or any(map(run_files.has_invented_stamps, (a, b))):
        raise InputError(f"{a} and {b} are not runs of the same scans: their stamps differ")
    return indices, len(stamps_a) + len(stamps_b) - 2 * pair_count
