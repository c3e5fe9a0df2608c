"""Opening text files with encoding detection, and reading their lines in bounded memory."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO


def open_text(path: Path) -> TextIO:
    """Open UTF-8, -16 or -32 text. Undecodable bytes, as in a cp1252 comment, are replaced."""
    with path.open("rb") as file:
        return path.open(encoding=json.detect_encoding(file.read(4)), errors="replace")


def iterate_lines(file: TextIO, max_length: int = 2**18) -> Iterator[str]:
    """Yield the lines without their ends, reading `max_length` characters at a time.

    Raises ValueError on reaching a zero byte, or a block that ends no line.
    """
    remainder = ""
    while block := file.read(max_length):
        text, zero, _ = block.partition("\0")
        *lines, remainder = (remainder + text).split("\n")
        yield from lines
        if zero:
            raise ValueError("it has zero bytes: it is not text, or its copy was interrupted")
        if len(remainder) > max_length:
            raise ValueError(f"it has a line of over {max_length:,} characters")
    yield remainder
