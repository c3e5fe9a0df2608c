"""What the commands share: option types, progress bars, tables and output files."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Annotated, Any, TextIO, TypeVar, cast

from cyclopts import Parameter, validators

from pt3_perception.core.atomic_files import write_atomically
from pt3_perception.core.escaping import escape_control_characters

T = TypeVar("T")
PositiveInt = Annotated[int, Parameter(validator=validators.Number(gte=1))]
NonNegativeInt = Annotated[int, Parameter(validator=validators.Number(gte=0))]
PositiveFloat = Annotated[float, Parameter(validator=validators.Number(gt=0))]
NonNegativeFloat = Annotated[float, Parameter(validator=validators.Number(gte=0))]
StringTuple = Annotated[tuple[str, ...], Parameter(consume_multiple=True, show_default=False)]


class _EscapingStream:
    """Escapes what is written to `raw_stream`. It claims to be no terminal, so gets no colors."""

    def __init__(self, raw_stream: TextIO) -> None:
        self.raw_stream = raw_stream

    def write(self, text: str) -> int:
        encoding = self.raw_stream.encoding or "utf-8"
        content = escape_control_characters(text).encode(encoding, "backslashreplace")
        self.raw_stream.write(content.decode(encoding))
        return len(text)

    def isatty(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.raw_stream, name)


@contextmanager
def escape_output() -> Iterator[None]:
    """Within this block, no control character in a user's text reaches stdout or stderr."""
    stdout, stderr = (cast("TextIO", _EscapingStream(s)) for s in (sys.stdout, sys.stderr))
    with redirect_stdout(stdout), redirect_stderr(stderr):
        yield


def show_progress(
    items: Iterable[T],
    total: int,
    description: str,
    get_position: Callable[[T], tuple[int, str]] | None = None,
) -> Iterator[T]:
    """Yield `items` under a progress bar. `get_position` gives (position, note) for an item."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    terminal = getattr(sys.stderr, "raw_stream", sys.stderr)
    with (
        Progress(
            *columns, console=Console(file=terminal), disable=not terminal.isatty()
        ) as progress,
        escape_output() if terminal.isatty() else nullcontext(),  # a live bar replaces the streams
    ):
        task = progress.add_task(description, total=total)
        for count, item in enumerate(items, 1):
            yield item
            position, note = get_position(item) if get_position else (count, "")
            progress.update(task, completed=position, description=f"{description} {note}")


def print_scores(scores: Mapping[str, Mapping[str, float]]) -> None:
    from pt3_perception.cli.tables import print_tables
    from pt3_perception.evaluation.reporting.score_tables import make_score_tables

    print_tables(make_score_tables(scores))


def reserve_outputs(*paths: Path | None) -> None:
    """Create each path's directory. Raises InputError if the file exists or is unwritable."""
    from pt3_perception.io.output_files import prepare_output_directory

    for path in filter(None, paths):
        prepare_output_directory(path.parent, path.name)


def save_json(path: Path | None, values: object) -> None:
    if path:
        with write_atomically(path) as file:
            file.write(json.dumps(values, indent=2).encode() + b"\n")
