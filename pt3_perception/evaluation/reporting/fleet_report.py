"""The report of a batch run: a verdict and the figures of each bag."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from pt3_perception.core.errors import InputError
from pt3_perception.evaluation.reporting.measures import find_measure, rate_figures
from pt3_perception.evaluation.reporting.run_report import judge_run, to_sentence
from pt3_perception.evaluation.reporting.settings import describe_setup
from pt3_perception.io.results import run_files
from pt3_perception.report.content import (
    LEVEL_NAMES,
    LEVELS,
    Cell,
    Finding,
    Level,
    Report,
    Table,
    Verdict,
    get_worst_level,
)

_MAX_FINDING_COUNT = 20  # more would hide the table, which has every bag


class JudgedInput(NamedTuple):
    """One bag or dataset of several."""

    name: str
    level: Level
    text: str
    """What is wrong, or else a remark or nothing."""
    cells: Mapping[str, Cell]
    link: str = ""


def combine_verdicts(rows: Sequence[JudgedInput], headline: str) -> Verdict:
    """A finding for each of the worst `rows` that have a text."""
    rows = _sort_by_level(rows)
    findings = [
        Finding(row.level, f"{row.name}: {to_sentence(row.text)}", row.link)
        for row in rows
        if row.text
    ]
    if omitted_count := len(findings[_MAX_FINDING_COUNT:]):
        findings[_MAX_FINDING_COUNT:] = [Finding("", f"The tables have {omitted_count} more.")]
    return Verdict(get_worst_level(row.level for row in rows), headline, findings)


def _sort_by_level(rows: Sequence[JudgedInput]) -> list[JudgedInput]:
    return sorted(rows, key=lambda row: (-LEVELS.index(row.level), row.name))


def make_bag_tables(rows: Sequence[JudgedInput], note: str) -> list[Table]:
    """The bags' figures, worst first; and the texts that the verdict has no space for."""
    rows, keys = _sort_by_level(rows), list(dict.fromkeys(key for row in rows for key in row.cells))
    cells = [
        [
            Cell(row.name, link=row.link),
            Cell(LEVEL_NAMES[row.level], row.level),
            *(row.cells.get(key, Cell.from_number(None)) for key in keys),
        ]
        for row in rows
    ]
    texts = [[Cell(row.name, link=row.link), Cell(row.text)] for row in rows if row.text]
    tables = [
        Table("Recordings", ["", "verdict", *keys], cells, note),
        Table("Further findings", (), texts[_MAX_FINDING_COUNT:]),
    ]
    return [table for table in tables if table.rows]


def make_fleet_report(
    summary: Mapping[str, Any], directory: Path, truth: Sequence[str], *, has_links: bool
) -> Report:
    """`summary` is that of the batch run in `directory`. Links work from that directory only."""
    rows, stages = [], dict[str, str]()
    for name, bag in summary["bags"].items():
        bag_summary: dict[str, Any] = {}
        with suppress(InputError):  # a bag that did not open has none
            bag_summary = run_files.read_summary(directory / name)
        stages |= bag_summary.get("stages", {})
        page = f"{name}/{run_files.REPORT}"
        has_page = has_links and (directory / page).exists()
        link = f"./{quote(page, errors='surrogateescape')}" if has_page else ""
        rows.append(_judge_bag(name, bag, bag_summary)._replace(link=link))
    finished_count = sum(not bag["error"] for bag in summary["bags"].values())
    headline = f"{finished_count} of {len(rows)} bags finished"
    for level, noun in (("bad", "faults"), ("warning", "warnings")):
        if count := sum(r.level == level and not summary["bags"][r.name]["error"] for r in rows):
            headline += f", {count} of them with {noun}"
    labels = dict.fromkeys(label for row in rows for label in row.cells)
    glossary = [
        [Cell(label), Cell(match[0].unit), Cell(match[0].meaning)]
        for label in labels
        if (match := find_measure(label))
    ]
    columns = "", "unit", "meaning"
    return Report(
        summary["input"],
        combine_verdicts(rows, f"{headline}."),
        describe_setup({**summary, "stages": stages}) | {"truth": ", ".join(truth) or "none"},
        make_bag_tables(rows, "The worst are first. Each bag's own report rates its figures."),
        [Table("The columns", columns, glossary, has_explanations=True)] if glossary else [],
    )


def _judge_bag(name: str, bag: Mapping[str, Any], bag_summary: Mapping[str, Any]) -> JudgedInput:
    figures = rate_figures(bag["figures"], bag_summary)
    levels = {figure.label: figure.level for figure in figures}
    cells = {k: Cell.from_number(value, levels.get(k, "")) for k, value in bag["figures"].items()}
    if bag["error"] or not bag_summary:
        return JudgedInput(
            name, "bad", bag["error"] or "its results are missing: repeat the run", cells
        )
    verdict = judge_run(bag_summary, figures)
    level, text = verdict.level, "" if verdict.level == "good" else verdict.headline
    if bag["workers_died"]:
        level = get_worst_level([level, "warning"])
        text = f"its worker died, and it was resumed. {text}".strip()
    return JudgedInput(name, level, text, cells)
