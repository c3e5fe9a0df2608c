"""What a report says, independent of whether it is shown as a page or in a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple
from urllib.parse import urlencode

from pt3_perception.core.arrays import Array
from pt3_perception.core.results import format_number
from pt3_perception.report.sampler import ReportSampler

Level = Literal["", "good", "warning", "bad"]
"""Empty for a statement that is neither good nor bad."""
LEVELS: tuple[Level, ...] = ("", "good", "warning", "bad")
LEVEL_NAMES: dict[Level, str] = {"good": "OK", "warning": "WARNING", "bad": "FAULT", "": "NOTE"}


def get_worst_level(levels: Iterable[Level]) -> Level:
    return max(levels, key=LEVELS.index, default="")


def format_count(count: int, noun: str) -> str:
    """Such as "1 scan" or "2 scans"."""
    return f"{count} {noun}{'s' * (count != 1)}"


def make_scan_link(scan_index: int, object_key: str = "") -> str:
    """The URL fragment that shows a scan, centered on the object if one is given."""
    values = {"scan": str(scan_index)} | ({"object": object_key} if object_key else {})
    return "#" + urlencode(values, errors="replace")


class Finding(NamedTuple):
    level: Level
    text: str
    """A sentence, with what to do if something is wrong."""
    link: str = ""
    """A relative URL that shows it."""


class Verdict(NamedTuple):
    level: Level
    headline: str
    findings: Sequence[Finding] = ()


class Cell(NamedTuple):
    text: str
    level: Level = ""
    link: str = ""
    is_number: bool = False

    @classmethod
    def from_number(cls, value: float | None, level: Level = "") -> Cell:
        return cls("" if value is None else format_number(value), level, is_number=True)


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    """Empty for a table with no header."""
    rows: Sequence[Sequence[Cell]]
    """The first cell of a row names it."""
    note: str = ""
    has_explanations: bool = False
    """The last column explains its row, in a sentence that a terminal omits."""


class Reference(NamedTuple):
    """What the scans are compared with, and the display names of the differences from it."""

    name: str
    matched: str
    unmatched: str
    """A box of the run that the reference lacks."""
    missing: str
    """A box of the reference that the run lacks."""
    different_points: str


TRUTH = Reference("the truth", "correct", "false", "missed", "wrong class")
RUN_A = Reference("A", "in both", "only in B", "only in A", "another class in A")


@dataclass
class Report:
    title: str
    verdict: Verdict
    subject: Mapping[str, str] = field(default_factory=dict)
    """The weights, settings and truth that the report is about, by their display name."""
    tables: Sequence[Table] = ()
    """The figures that the verdict rests on."""
    detail_tables: Sequence[Table] = ()
    sampler: ReportSampler = field(default_factory=ReportSampler)
    reference: Reference | None = None
    measure_notes: Mapping[str, str] = field(default_factory=dict)
    """What each per-scan measure of `sampler` means."""
    map_points: Array | None = None
    """(N, 3) in the frame of the records' poses."""
    has_tables_first: bool = False
    """The page shows `tables` before the viewer, not after it."""
