"""Limits the effect of one bad stamp to its own scan, for callers that have no receive times."""

from __future__ import annotations

from copy import deepcopy

from pt3_perception.core.scan_clock import is_continuous
from pt3_perception.core.state import StateDict, Stateful


class JumpRollback:
    """A discontinuous stamp is processed as a clock jump, which is undone if the next denies it."""

    def __init__(self) -> None:
        self._last_ns: int | None = None
        self._before_jump: tuple[int, StateDict] | None = None

    def prepare(self, target: Stateful, stamp_ns: int) -> None:
        """Call before `target` processes the scan at `stamp_ns`."""
        if self._before_jump and is_continuous(self._before_jump[0], stamp_ns):
            self._last_ns, state = self._before_jump
            target.load_state_dict(state)
        self._before_jump = None
        if self._last_ns is not None and not is_continuous(self._last_ns, stamp_ns):
            self._before_jump = self._last_ns, deepcopy(target.state_dict())
        self._last_ns = stamp_ns
