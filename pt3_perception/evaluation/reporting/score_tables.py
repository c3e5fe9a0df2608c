"""Arranges `Scores` as tables: rows with the same keys share one, as does a confusion matrix."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from pt3_perception.evaluation.metrics.definitions import BOX_CONFUSION_TABLE, POINT_CONFUSION_TABLE
from pt3_perception.report.content import Cell, Table

Rows = Mapping[str, Mapping[str, float]]
_CONFUSION_TITLE = re.compile(
    f"(.+?)((?:{POINT_CONFUSION_TABLE.format('')}|{BOX_CONFUSION_TABLE.format('')}).*)", re.DOTALL
)
_MIN_COMMON_KEY_FRACTION = 0.5  # of the keys that either of two rows has
_INTERVAL = "95% of the resamplings of the scans lie between `from` and `to`."
_DESCRIPTIONS = (
    # A pattern for a row's title and first key, joined by a tab; a table's title; and its note.
    (r"^labels\b.*\tmIoU$", "Point labels", "IoU (%) of each class; 100 is best. Calibration "
     "error is the gap between confidence and accuracy, from 0 (best) to 1."),
    (r"\tAP$", "Boxes", f"AP is from 0 to 1 (best); {_INTERVAL} `targets` counts true boxes, and "
     "errors are medians."),
    (r"\tMOTA$", "Tracks", "MOTA and IDF1 are at most 1 (best). `switches` counts changes of id."),
    (r"\tATE \(m\)$", "Poses", "ATE is the error of the path, and RPE of each step; lower is "
     "better. `compared` counts scans."),
    (r"\tthreshold$", "Best thresholds", "The min_score with the greatest F1, from 0 to 1 (best)."),
    (r"by threshold.*\t", "Precision and recall by min_score", "From 0 to 1 (best)."),
    (r"recall by range.*\t", "Recall by range", "Detected fraction of the true boxes, whose count "
     "is in parentheses."),
    (r"KITTI's AP.*\t", "KITTI's AP", "By that benchmark's rules; higher is better."),
    (r"^nuScenes' scores.*\t", "nuScenes' scores", "mAP and NDS are from 0 to 1 (best). The others "
     "are errors, of position (m), scale (1 - IoU), heading (rad), velocity (m/s) and attribute."),
    (r"\tbaseline$", "Change from the baseline", f"{_INTERVAL} If that includes 0, it is noise."),
    (r"\tentries$", "Truth", "What has no counterpart is not scored."),
    (r"(mIoU|AP) lost.*\t", "Loss under each perturbation", "Lower is better."),
    (r"\tscored$", "Scans", "A refused scan counts as all wrong."),
    (r"^ground\b.*\t", "Ground", "Lower is better."),
)  # fmt: skip


class _Heading(NamedTuple):
    title: str
    note: str = ""
    is_matrix: bool = False


def make_score_tables(scores: Rows) -> list[Table]:
    groups: list[tuple[_Heading, dict[str, Mapping[str, float]]]] = []
    for title, row in scores.items():
        if not row:
            continue
        name, heading = _find_heading(title, next(iter(row)))
        for group_heading, rows in groups:
            first_row = next(iter(rows.values()))
            if group_heading == heading and (heading.is_matrix or _are_alike(row, first_row)):
                rows[name] = row
                break
        else:
            groups.append((heading, {name: row}))
    return [_make_group_table(heading, rows) for heading, rows in groups]


def _find_heading(title: str, first_key: str) -> tuple[str, _Heading]:
    """The name of the row `title`, and the heading of its table."""
    if match := _CONFUSION_TITLE.fullmatch(title):
        matrix_title = f"% of each true class's{match[2].replace(' are', ' that are', 1)}"
        return match[1], _Heading(matrix_title, is_matrix=True)
    text = f"{title}\t{first_key}"
    headings = (_Heading(*row[1:]) for row in _DESCRIPTIONS if re.search(row[0], text))
    return title, next(headings, _Heading("Scores"))


def _are_alike(a: Mapping[str, float], b: Mapping[str, float]) -> bool:
    if all(map(_is_threshold, (*a, *b))):
        return True
    return len(a.keys() & b.keys()) >= _MIN_COMMON_KEY_FRACTION * len(a.keys() | b.keys())


def _is_threshold(key: str) -> bool:
    return bool(re.fullmatch(r"\d\.\d+", key))


def make_table(title: str, rows: Rows, note: str = "") -> Table:
    """A row for each of `rows`, and a column for each key that any has."""
    keys = list(dict.fromkeys(key for row in rows.values() for key in row))
    keys = sorted(keys) if all(map(_is_threshold, keys)) else keys
    cells = [
        [Cell(name), *(Cell.from_number(row.get(key)) for key in keys)]
        for name, row in rows.items()
    ]
    return Table(title, ["", *keys], cells, note)


def make_value_table(title: str, values: Mapping[str, float], note: str = "") -> Table:
    """A row for each of `values`, with no header."""
    rows = [[Cell(key), Cell.from_number(value)] for key, value in values.items()]
    return Table(title, (), rows, note)


def _make_group_table(heading: _Heading, rows: Rows) -> Table:
    if heading.is_matrix:
        return _make_matrix(heading.title, rows)
    if len(rows) > 1:
        return make_table(heading.title, rows, heading.note)
    return make_value_table(*next(iter(rows.items())), heading.note)


def _make_matrix(title: str, rows: Rows) -> Table:
    """Each row in percent of its total, which is the last column."""
    keys, cells = list(dict.fromkeys(key for row in rows.values() for key in row)), []
    for name, row in rows.items():
        total = sum(row.values())
        texts = (*(f"{100 * row.get(key, 0) / (total or 1):.1f}" for key in keys), f"{total}")
        cells.append([Cell(name), *(Cell(text, is_number=True) for text in texts)])
    return Table(title, ["", *keys, "count"], cells)
