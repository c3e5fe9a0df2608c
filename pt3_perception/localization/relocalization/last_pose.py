"""The last verified pose in a map, kept in a file across restarts."""

from __future__ import annotations

import hashlib
import json
import logging
from contextlib import suppress
from dataclasses import dataclass

from pt3_perception.core.arrays import Array
from pt3_perception.core.atomic_files import write_atomically
from pt3_perception.core.errors import InputError
from pt3_perception.core.poses import compute_pose_distance
from pt3_perception.core.user_directories import find_state_directory
from pt3_perception.localization.relocalization.initial_guess import InitialGuess

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _WritePolicy:
    """The file is written only after motion, and rarely, which spares flash memory."""

    min_interval: float = 1.0
    """Seconds between the stamps of two writes."""
    min_distance: float = 0.1
    """Meters."""
    min_angle: float = 2.0
    """Degrees."""


_POLICY = _WritePolicy()


class LastPoseFile:
    """There is one file for each map and sensor frame, so robots that share a host do not mix."""

    def __init__(self, map_key: str, frame: str) -> None:
        name = hashlib.sha256(f"{map_key} {frame}".encode(errors="replace")).hexdigest()[:32]
        directory = find_state_directory()
        self.path = directory and directory / f"last_pose/{name}.json"
        if self.path is None:
            _log.warning("restore_last_pose needs a home directory: set HOME or XDG_STATE_HOME")
        self._saved: tuple[Array, int] | None = None
        self._has_warned = False

    def read_guess(self) -> InitialGuess | None:
        if self.path is None:
            return None
        try:
            return InitialGuess.from_user(json.loads(self.path.read_bytes())["map_from_scan"])
        except FileNotFoundError:
            return None
        except (OSError, ValueError, KeyError, TypeError, InputError) as error:
            _log.warning("restore_last_pose ignores the unreadable %s: %s", self.path, error)
            return None

    def save_pose(self, map_from_scan: Array, stamp_ns: int) -> None:
        if self.path is None:
            return
        if self._saved is not None:
            distance, angle = compute_pose_distance(self._saved[0], map_from_scan)
            has_moved = distance > _POLICY.min_distance or angle > _POLICY.min_angle
            if not has_moved or 0 < stamp_ns - self._saved[1] < 1e9 * _POLICY.min_interval:
                return
        self._saved = map_from_scan, stamp_ns
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with write_atomically(self.path, durable=False) as file:
                file.write(json.dumps({"map_from_scan": map_from_scan.tolist()}).encode())
        except OSError as error:
            if not self._has_warned:
                _log.warning("restore_last_pose cannot write %s: %s", self.path, error)
            self._has_warned = True

    def discard_pose(self) -> None:
        """Delete the pose that this process saved: a lost robot may move far from it."""
        if self.path and self._saved is not None:
            self._saved = None
            with suppress(OSError):  # `save_pose` has reported it
                self.path.unlink()
