"""Prints a report in the terminal: its verdict, then aligned tables. Piped, it has no colors."""

from __future__ import annotations

import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from pt3_perception.core.escaping import escape_control_characters
from pt3_perception.report.content import LEVEL_NAMES, Cell, Level, Report, Table

_STYLES: dict[Level, str] = {"": "", "good": "green", "warning": "yellow", "bad": "red"}
_PIPED_WIDTH, _INDENT, _COLUMN_GAP = 120, "  ", "  "


def _print_lines(lines: Iterable[Text]) -> None:
    """The styles bypass `escape_output`, so every text is escaped here."""
    stream = getattr(sys.stdout, "raw_stream", sys.stdout)
    has_color = stream.isatty() and not os.environ.get("NO_COLOR")
    console = Console(file=stream, force_terminal=has_color, soft_wrap=True)
    for line in lines:
        line.rstrip()
        console.print(line)


def _escape(text: str) -> str:
    """One line, which the output's encoding can represent."""
    text = escape_control_characters(text).replace("\n", r"\n").replace("\t", r"\t")
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def print_report(report: Report, *, with_details: bool) -> None:
    level, headline, findings = report.verdict
    name = Text(f"{LEVEL_NAMES[level]}: ", f"bold {_STYLES[level]}")
    lines = [Text.assemble(name, (_escape(headline), "bold"))]
    name_width = max((len(LEVEL_NAMES[finding.level]) for finding in findings), default=0)
    for finding in findings:
        name = Text(LEVEL_NAMES[finding.level].ljust(name_width), _STYLES[finding.level])
        lines.append(Text.assemble(_INDENT, name, _COLUMN_GAP, _escape(finding.text)))
    _print_lines(lines)
    details = [t for t in report.detail_tables if with_details and not t.has_explanations]
    for table in (*report.tables, *details):
        print()
        print_tables([table])


def print_tables(tables: Sequence[Table]) -> None:
    max_width = _PIPED_WIDTH
    if getattr(sys.stdout, "raw_stream", sys.stdout).isatty():
        max_width = shutil.get_terminal_size().columns
    for index, table in enumerate(tables):
        _print_lines([*[Text()] * (index > 0), *_format_table(table, max_width)])


def _format_table(table: Table, max_width: int) -> Iterator[Text]:
    """Columns that do not fit in `max_width` continue below, with the rows' names repeated."""
    yield Text(_escape(table.title), "bold")
    for line in textwrap.wrap(table.note, max(max_width - len(_INDENT), 1)):
        yield Text(_INDENT + line, "dim")
    if not table.rows:
        return
    header = [
        Cell(name, is_number=cell.is_number)
        for name, cell in zip(table.columns, table.rows[0], strict=False)
    ]
    rows = [
        [
            cell._replace(text=_escape(cell.text))
            for cell in row[: len(row) - table.has_explanations]
        ]
        for row in filter(None, (header, *table.rows))
    ]
    widths = [max(cell_len(cell.text) for cell in column) for column in zip(*rows, strict=True)]
    for block_index, columns in enumerate(_split_columns(widths, max_width)):
        yield from [Text()] * (block_index > 0)
        for row in rows:
            cells = (_pad(row[column], widths[column]) for column in columns)
            yield Text(_INDENT) + Text(_COLUMN_GAP).join(cells)


def _split_columns(widths: Sequence[int], max_width: int) -> list[list[int]]:
    """Blocks of column indices. Each starts with column 0, and has at least one more."""
    blocks = [[0]]
    for column in range(1, len(widths)):
        width = sum(widths[index] + len(_COLUMN_GAP) for index in (*blocks[-1], column))
        if width > max_width and len(blocks[-1]) > 1:
            blocks.append([0])
        blocks[-1].append(column)
    return blocks


def _pad(cell: Cell, width: int) -> Text:
    text, padding = Text(cell.text, _STYLES[cell.level]), " " * (width - cell_len(cell.text))
    return Text.assemble(padding, text) if cell.is_number else Text.assemble(text, padding)
