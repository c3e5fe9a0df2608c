"""The report of `pt3 compare`, for two runs or for two fleets."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from pt3_perception.core.results import format_number
from pt3_perception.evaluation.comparison.noise import Difference, Outcome
from pt3_perception.evaluation.comparison.runs import RunComparison
from pt3_perception.evaluation.reporting.fleet_report import (
    JudgedInput,
    combine_verdicts,
    make_bag_tables,
)
from pt3_perception.evaluation.reporting.measures import SCAN_MEASURE_NOTES, get_display_name
from pt3_perception.evaluation.reporting.run_report import to_sentence
from pt3_perception.evaluation.reporting.score_tables import make_value_table
from pt3_perception.evaluation.reporting.settings import describe_setup, find_differences
from pt3_perception.io.results.run_files import read_map_points
from pt3_perception.report.content import (
    RUN_A,
    Cell,
    Finding,
    Level,
    Report,
    Table,
    Verdict,
    format_count,
)

_OUTCOME_LEVELS: dict[Outcome, Level] = {"better": "good", "worse": "bad"}
_NOISE_NOTE = (
    "A difference is within noise if it is tiny, or if the interval of 95% of the resamplings of "
    "these scans includes 0. Another recording may give another result."
)


def make_comparison_report(
    title: str, comparison: RunComparison, truth: Sequence[str], directory_b: Path
) -> Report:
    """The page draws the scans and the map of B."""
    differences, summary_b = find_differences(*comparison.summaries), comparison.summaries[1]
    changes = (f"{name}: {a} \N{RIGHTWARDS ARROW} {b}" for name, (a, b) in differences.items())
    subject = {
        "input": summary_b["input"],
        **{f"B's {name}": text for name, text in describe_setup(summary_b).items()},
        "from A to B": "; ".join(changes) or "no setting differs",
        "truth": ", ".join(truth) or "none, so accuracy is not compared: give --truth",
    }
    setting_rows = [[Cell(name), Cell(a), Cell(b)] for name, (a, b) in differences.items()]
    tables = [
        _make_difference_table(comparison.differences),
        Table("Settings that differ", ("", "A", "B"), setting_rows),
        _make_change_table(comparison),
    ]
    detail_tables = [
        make_value_table("Labels that changed most (% of points)", comparison.class_changes),
        make_value_table("Scans that differ most", comparison.list_worst_scans()),
    ]
    return Report(
        title,
        _judge_comparison(comparison),
        subject,
        [table for table in tables if table.rows],
        [table for table in detail_tables if table.rows],
        comparison.sampler,
        RUN_A,
        SCAN_MEASURE_NOTES,
        read_map_points(directory_b),
        has_tables_first=True,
    )


def _list_names(differences: Sequence[Difference], outcome: Outcome) -> list[str]:
    return [get_display_name(d.label, d.measure) for d in differences if d.outcome == outcome]


def _judge_comparison(comparison: RunComparison) -> Verdict:
    """It is bad exactly if the command fails."""
    failures = comparison.failures
    better, worse = (_list_names(comparison.differences, outcome) for outcome in _OUTCOME_LEVELS)
    findings = [Finding("bad", to_sentence(failure)) for failure in failures]
    findings += [Finding("warning", f"B is worse in {', '.join(worse)}.")] if worse else []
    findings += [Finding("good", f"B is better in {', '.join(better)}.")] if better else []
    notes = list(comparison.notes)
    notes += [
        f"With no limit: {change.key} {format_number(value)}."
        for change, value in comparison.changes.items()
        if value and change.limit is None
    ]
    headline = f"{format_count(len(failures), 'check')} failed" if failures else "Within the limits"
    headline += (
        f". B is better in {format_count(len(better), 'measure')} and worse in {len(worse)}."
        if better or worse
        else ". No measure differs by more than noise."
    )
    level: Level = "bad" if failures else "warning" if worse else "good"
    return Verdict(level, headline, [*findings, *(Finding("", note) for note in notes)])


def _format_signed(value: float) -> str:
    return "0" if value == 0 else f"{'+' * (value > 0)}{format_number(value)}"


def _make_difference_table(differences: Sequence[Difference]) -> Table:
    rows = [
        [
            Cell(get_display_name(label, measure)),
            Cell.from_number(a),
            Cell.from_number(b),
            Cell("" if a is None or b is None else _format_signed(b - a), is_number=True),
            Cell(measure.unit),
            Cell(outcome, _OUTCOME_LEVELS.get(outcome, "")),
            Cell(" to ".join(map(_format_signed, interval or ()))),
            Cell(measure.meaning),
        ]
        for label, measure, a, b, interval, outcome in differences
    ]
    columns = "", "A", "B", "B - A", "unit", "B is", "95% interval", "meaning"
    return Table("Better or worse", columns, rows, _NOISE_NOTE, has_explanations=True)


def _make_change_table(comparison: RunComparison) -> Table:
    rows = []
    for change, value in comparison.list_changes().items():
        limit = comparison.limits[change]
        result = Cell("past the limit", "bad") if value > limit else Cell("passes", "good")
        limit_cells = [Cell(f"{limit:g}", is_number=True), Cell(f"--{change.limit}"), result]
        if limit == math.inf:
            limit_cells = [Cell("none", is_number=True), Cell(""), Cell("")]
        rows.append([Cell(change.key), Cell.from_number(value), *limit_cells])
    note = "0 means that A and B agree. A change is not necessarily for the worse."
    return Table("How much the outputs changed", ("", "value", "limit", "option", ""), rows, note)


def make_fleet_comparison_report(
    title: str, comparisons: Mapping[str, RunComparison | str], truth: Sequence[str]
) -> Report:
    """`comparisons` has, for a bag that could not be compared, the reason."""
    rows, setting_rows = [], {}
    for name, comparison in comparisons.items():
        if isinstance(comparison, str):
            rows.append(JudgedInput(name, "bad", comparison, {}))
            continue
        verdict = _judge_comparison(comparison)
        texts = (finding.text for finding in verdict.findings if finding.level == verdict.level)
        cells = {
            get_display_name(d.label, d.measure): Cell(
                d.outcome, _OUTCOME_LEVELS.get(d.outcome, "")
            )
            for d in comparison.differences
        }
        for change, value in comparison.list_changes().items():
            is_exceeded = value > comparison.limits[change]
            cells[change.key] = Cell.from_number(value, "bad" if is_exceeded else "")
        rows.append(JudgedInput(name, verdict.level, " ".join(texts), cells))
        for key, (a, b) in find_differences(*comparison.summaries).items():
            setting_rows[key] = [Cell(key), Cell(a), Cell(b)]
    passed_count = sum(row.level != "bad" for row in rows)
    tables = make_bag_tables(rows, f"B against A. {_NOISE_NOTE}")
    if setting_rows:
        tables.append(Table("Settings that differ", ("", "A", "B"), list(setting_rows.values())))
    verdict = combine_verdicts(rows, f"{passed_count} of {len(rows)} bags are within the limits.")
    return Report(title, verdict, {"truth": ", ".join(truth) or "none"}, tables)
