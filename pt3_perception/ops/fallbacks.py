"""This process's fallbacks to a slower implementation, which nodes publish as diagnostics."""

from __future__ import annotations

import logging

_log = logging.getLogger(__name__)
_messages: list[str] = []


def report_fallback(message: str) -> None:
    """Log `message` as a warning and record it, once."""
    if message not in _messages:
        _messages.append(message)
        _log.warning("%s", message)


def get_fallbacks() -> tuple[str, ...]:
    """The message of each fallback so far, oldest first. Any thread may call this."""
    return tuple(_messages)
