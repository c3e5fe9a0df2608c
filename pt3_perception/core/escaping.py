"""Escaping of file, topic and class names, which could otherwise control a terminal."""

from __future__ import annotations

import logging
import re

# C0 and C1 controls except tab and newline, bidirectional overrides, and undecodable bytes.
_UNSAFE_CHARACTER = re.compile("[\0-\b\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Replace each control character of `text` by its Python escape sequence."""
    return _UNSAFE_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().format(record))


def configure_logging() -> None:
    """For our own processes: log escaped text to stderr, from level INFO for this package."""
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter("%(levelname)s: %(message)s"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger(__name__.partition(".")[0]).setLevel(logging.INFO)
