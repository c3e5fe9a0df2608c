"""State that persists between scans, as plain data, so that a run can be resumed exactly."""

from __future__ import annotations

from collections import Counter, deque
from typing import Any, ClassVar

StateDict = dict[str, Any]
"""Nested dicts, lists and tuples of arrays, numbers, strings and None; see `io/state_codec.py`."""


class Stateful:
    """Saves and loads the attributes in `state_attributes`, as a torch module does its buffers.

    Each is plain data, a deque or Counter of plain data, or another `Stateful`. A class with any
    other state extends both methods. Settings, networks and caches are not state.
    """

    state_attributes: ClassVar[tuple[str, ...]] = ()

    def state_dict(self) -> StateDict:
        """Return the state. It aliases this object's memory: encode it before the next update."""
        state: StateDict = {}
        for name in self.state_attributes:
            value = getattr(self, name)
            if isinstance(value, Stateful):
                value = value.state_dict()
            state[name] = list(value) if isinstance(value, deque) else value
        return state

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the state of an object that was constructed with the same settings."""
        for name in self.state_attributes:
            current, value = getattr(self, name), state[name]
            if isinstance(current, Stateful):
                current.load_state_dict(value)
            elif isinstance(current, deque):
                setattr(self, name, deque(value, current.maxlen))
            else:
                setattr(self, name, Counter(value) if isinstance(current, Counter) else value)
