"""The report of one run, or of one system's recorded topics."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from pt3_perception.core.errors import InputError
from pt3_perception.core.pose_results import LocalizationState
from pt3_perception.evaluation.metrics.definitions import (
    BOX_CONFUSION_TABLE,
    FALSE_GROUND,
    NO_CLASS,
)
from pt3_perception.evaluation.reporting.measures import (
    RATING_NAMES,
    SCAN_MEASURE_NOTES,
    Figure,
    rate_figures,
)
from pt3_perception.evaluation.reporting.score_tables import (
    make_score_tables,
    make_table,
    make_value_table,
)
from pt3_perception.evaluation.reporting.settings import describe_setup
from pt3_perception.evaluation.runs.summary import describe_pairing, label_headline_metrics
from pt3_perception.io.results.run_files import read_map_points
from pt3_perception.report.content import (
    LEVELS,
    TRUTH,
    Cell,
    Finding,
    Level,
    Report,
    Table,
    Verdict,
    format_count,
    get_worst_level,
    make_scan_link,
)
from pt3_perception.report.sampler import ReportSampler

_MAX_TOPIC_COUNT = 4  # in a headline
Summary = Mapping[str, Any]
"""The content of a run's `summary.json`, with any `scores` against the truth."""


def make_run_report(
    summary: Summary,
    truth: Sequence[str] = (),
    sampler: ReportSampler | None = None,
    run_directory: Path | None = None,
) -> Report:
    """The page draws the scans of `sampler`, and the map that `run_directory` holds."""
    scores, sampler = summary.get("scores", {}), sampler or ReportSampler()
    figures = rate_figures(label_headline_metrics(scores) | summary["checks"], summary)
    truth_text = ", ".join(truth) if scores else "none, so accuracy is not measured: give --truth"
    map_points = None
    if run_directory and sampler.map_path:
        with suppress(InputError):  # a run that a failed write stopped may have no readable bag
            map_points = read_map_points(run_directory)
    return Report(
        summary["input"],
        judge_run(summary, figures, sampler.frames),
        describe_setup(summary) | {"truth": truth_text},
        [_make_figure_table(figures)],
        _make_detail_tables(summary),
        sampler,
        TRUTH if scores else None,
        SCAN_MEASURE_NOTES,
        map_points,
    )


def judge_run(
    summary: Summary, figures: Sequence[Figure], frames: Sequence[Mapping[str, Any]] = ()
) -> Verdict:
    """The worst findings are first. A problem links to the first of `frames` that has it."""
    faults = [
        *_find_input_faults(summary, frames),
        *_find_poor_figures(figures),
        *_find_unscored_false_boxes(summary.get("scores", {})),
    ]
    faults.sort(key=lambda fault: -LEVELS.index(fault[1].level))
    level = get_worst_level(["good", *(finding.level for _, finding in faults)])
    topics = list(dict.fromkeys(topic for topic, finding in faults if finding.level == level))
    if len(topics) > _MAX_TOPIC_COUNT:
        topics[_MAX_TOPIC_COUNT - 1 :] = [f"and {len(topics) - _MAX_TOPIC_COUNT + 1} more"]
    no_fault = (
        "No faults were found, and the scores are good"
        if summary.get("scores")
        else "No faults were found. Without truth, accuracy is not measured"
    )
    totals = f"{summary['used']} of {summary['scans']} scans used"
    if summary["localizer"]:
        totals += f", {summary['localizer'].get('tracking', 0)} with a pose"
    track_count = format_count(sum(summary["tracks"].values()), "track")
    notes = [f"{totals}; {summary['metres']:.0f} m, {track_count}."]
    notes += describe_pairing(summary.get("scores", {}))
    findings = [*(finding for _, finding in faults), *(Finding("", note) for note in notes)]
    return Verdict(level, to_sentence("; ".join(topics) or no_fault), findings)


def to_sentence(text: str) -> str:
    """`text` with a final period. Its case is kept, since it may start with a name."""
    return text if text.endswith(".") else f"{text}."


def _find_input_faults(
    summary: Summary, frames: Sequence[Mapping[str, Any]]
) -> Iterator[tuple[str, Finding]]:
    """Each is a few words for the headline, and a finding."""
    if summary["stopped"]:
        text = f"Stopped early: {to_sentence(summary['stopped'])} The same command resumes the run."
        yield "the run stopped early", Finding("bad", text)
    if not summary["used"]:
        text = "No scan could be used. `pt3 inspect` on the input names its faults."
        yield "there are no results", Finding("bad", text)
    input_problems = summary.get("input_problems", ())
    for problem in input_problems:
        yield "the recording is incomplete", Finding("bad", to_sentence(problem))
    for problem, count in summary["problems"].items():
        if problem not in input_problems:
            level: Level = "bad" if 2 * count > summary["scans"] else "warning"
            links = (
                make_scan_link(frame["index"])
                for frame in frames
                if _remove_numbers(problem) in map(_remove_numbers, frame["problems"])
            )
            text = f"In {count} of {summary['scans']} scans: {to_sentence(problem)}"
            yield _abbreviate(problem), Finding(level, text, next(links, ""))


def _remove_numbers(text: str) -> str:
    return re.sub(r"[\d,.]+", "", text)


def _abbreviate(problem: str) -> str:
    """Its first clause, which omits the details and what to do."""
    state = problem.partition(":")[0]
    if state in get_args(LocalizationState):
        return f"the localizer is {state.replace('_', ' ')}"
    clauses = re.split(r"[,;:.] | \(", problem)
    return next((clause for clause in clauses if " " in clause), problem)  # not only a file's name


def _find_poor_figures(figures: Sequence[Figure]) -> Iterator[tuple[str, Finding]]:
    """The figures that share a rating and an advice are one finding."""
    groups: dict[tuple[Level, str], list[Figure]] = {}
    for figure in figures:
        if figure.level in ("warning", "bad"):
            groups.setdefault((figure.level, figure.measure.advice), []).append(figure)
    for (level, advice), group in groups.items():
        rating, first = RATING_NAMES[level], group[0]
        values = "; ".join(f"{figure.name} {figure.describe_value()}" for figure in group)
        topic = f"{rating} {first.name}" + (f" and {len(group) - 1} more" if group[1:] else "")
        text = f"{rating.capitalize()}: {values}."
        if first.measure.is_scan_count:
            topic = (
                f"{first.value:.0f} {first.name if first.value != 1 else 'scan' + first.name[5:]}"
            )
            text = f"{topic}."
        yield topic, Finding(level, f"{text} {advice}")


def _find_unscored_false_boxes(scores: Mapping[str, Any]) -> Iterator[tuple[str, Finding]]:
    """A class with no true box has no AP, so no figure counts its false boxes."""
    scored_names = {name.lower() for name in scores}
    for name, count in scores.get(BOX_CONFUSION_TABLE.format(NO_CLASS), {}).items():
        if count and name != NO_CLASS and name not in scored_names:
            text = f"False boxes of the class {name}, which the truth has none of: {count}."
            yield f"false {name} boxes", Finding("warning", text)


def _make_figure_table(figures: Sequence[Figure]) -> Table:
    rows = [
        [
            Cell(figure.name),
            Cell.from_number(figure.value, figure.level),
            Cell(figure.measure.unit),
            Cell(RATING_NAMES[figure.level], figure.level),
            Cell(figure.good_range),
            Cell(figure.measure.meaning),
        ]
        for figure in figures
    ]
    columns = "", "value", "unit", "rating", "good is", "meaning"
    note = "Ratings are rules of thumb for a street; your vehicle may need more."
    return Table("Figures", columns, rows, note, has_explanations=True)


def _make_detail_tables(summary: Summary) -> list[Table]:
    scores = {k: row for k, row in summary.get("scores", {}).items() if k != FALSE_GROUND.table}
    point_count = sum(summary["points"].values()) or 1
    percentages = {name: 100 * count / point_count for name, count in summary["points"].items()}
    tables = [
        *make_score_tables(scores),
        make_value_table("Points by class (%)", percentages),
        make_value_table("Tracks by class", summary["tracks"]),
        make_table("Time per scan (ms)", summary["milliseconds"], "95% of scans take under p95."),
    ]
    return [table for table in tables if table.rows]
