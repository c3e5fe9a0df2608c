"""A minimal tf2-like buffer, fed by a node's subscriptions or a bag."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import RLock
from typing import Any

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import invert_transform, scale_motion
from pt3_perception.io.clouds.cloud import get_stamp_ns
from pt3_perception.io.trajectories import make_pose_matrix


@dataclass(frozen=True)
class _HistoryLimits:
    max_length: int = 2000
    """Transforms for each frame: 10 s at 200 Hz."""
    max_disorder_ns: int = 10 * 10**9
    """tf2's cache time. Two consecutive stamps this far before the latest one are a clock jump."""
    max_silence_ns: int = 500_000_000
    """A link that ends further before a stamp is not about to reach it."""
    max_idle_time: float = 3.0
    """Seconds without a message after which a link's publisher has presumably exited."""


_LIMITS = _HistoryLimits()


def parse_pose(position: Any, orientation: Any) -> Array | None:
    """Return the 4x4 matrix, or None unless values are finite and the quaternion is near unit."""
    values = np.array(
        [
            *(getattr(position, axis) for axis in "xyz"),
            *(getattr(orientation, axis) for axis in "xyzw"),
        ]
    )
    if not np.isfinite(values).all() or not 0.5 < np.linalg.norm(values[3:]) < 2:
        return None
    return make_pose_matrix(values[:3], values[3:])


@dataclass(eq=False)
class _Link:
    """The 4x4 `parent_from_child` of one frame, in order of stamp. A static link has one."""

    parent: str
    is_static: bool
    stamps_ns: list[int] = field(default_factory=list)
    poses: list[Array] = field(default_factory=list)
    idle_time: float = 0.0
    was_outdated: bool = False
    """Whether the previous message was over `max_disorder_ns` before the latest stamp."""

    def insert(self, stamp_ns: int, pose: Array) -> None:
        limit_ns, self.idle_time = stamp_ns + _LIMITS.max_disorder_ns, 0.0
        is_outdated = bool(self.stamps_ns) and self.stamps_ns[-1] > limit_ns
        if is_outdated and self.was_outdated:
            self.discard_after(stamp_ns)
        self.was_outdated = is_outdated
        start, stop = bisect_left(self.stamps_ns, stamp_ns), bisect_right(self.stamps_ns, stamp_ns)
        self.stamps_ns[start:stop], self.poses[start:stop] = [stamp_ns], [pose]
        if len(self.poses) > _LIMITS.max_length and not is_outdated:
            del self.stamps_ns[: -_LIMITS.max_length], self.poses[: -_LIMITS.max_length]

    def discard_after(self, stamp_ns: int) -> None:
        stop = bisect_right(self.stamps_ns, stamp_ns)
        del self.stamps_ns[stop:], self.poses[stop:]

    def interpolate(self, stamp_ns: int, tolerance: float) -> Array | None:
        if self.is_static or not self.poses:
            return self.poses[0] if self.poses else None
        index = bisect_left(self.stamps_ns, stamp_ns)
        if index in (0, len(self.poses)) or self.stamps_ns[index] == stamp_ns:
            index = min(index, len(self.poses) - 1)
            is_near = abs(self.stamps_ns[index] - stamp_ns) <= tolerance * 1e9
            return self.poses[index] if is_near else None
        (start, end), (a, b) = (
            self.stamps_ns[index - 1 : index + 1],
            self.poses[index - 1 : index + 1],
        )
        fraction = (stamp_ns - start) / (end - start)
        return np.asarray(a @ scale_motion(invert_transform(a) @ b, fraction))


class TransformBuffer:
    """A tree of frames. As in tf2, transforms may arrive in any order."""

    def __init__(self) -> None:
        self._lock = RLock()  # a node's subscriptions write while its worker reads
        self._links: dict[str, _Link] = {}

    def add_message(self, stamped: Any, *, static: bool) -> None:
        """Add a `geometry_msgs/TransformStamped`. As in tf2, an invalid one is ignored."""
        parent, child = stamped.header.frame_id.lstrip("/"), stamped.child_frame_id.lstrip("/")
        pose = parse_pose(stamped.transform.translation, stamped.transform.rotation)
        if pose is not None:
            self.set_transform(parent, child, get_stamp_ns(stamped), pose, static=static)

    def set_transform(
        self, parent: str, child: str, stamp_ns: int, pose: Array, *, static: bool
    ) -> None:
        """Store `pose`, the 4x4 `parent_from_child`, unless it would create a cycle."""
        with self._lock:
            if not parent or not child or child in self.get_chain_to_root(parent):
                return
            link = self._links.get(child)
            if link is None or static or link.is_static or link.parent != parent:
                link = self._links[child] = _Link(parent, static)
            link.insert(stamp_ns, pose)

    def discard_after(self, stamp_ns: int) -> None:
        """Remove the dynamic transforms that are later than `stamp_ns`, after a clock jump."""
        with self._lock:
            for link in self._links.values():
                if not link.is_static:
                    link.discard_after(stamp_ns)

    def expire_links(self, elapsed_time: float, is_parent: Callable[[str], bool]) -> None:
        """Age the dynamic links whose parent satisfies `is_parent`, and remove the idle ones."""
        with self._lock:
            for child, link in list(self._links.items()):
                if not link.is_static and is_parent(link.parent):
                    link.idle_time += elapsed_time
                    if link.idle_time > _LIMITS.max_idle_time:
                        del self._links[child]

    def get_chain_to_root(self, frame: str) -> list[str]:
        """Return `frame` and its ancestors, ending with the root."""
        chain = [frame]
        with self._lock:
            while link := self._links.get(chain[-1]):
                chain.append(link.parent)
        return chain

    def get_children(self, frame: str) -> list[str]:
        with self._lock:
            return sorted(child for child, link in self._links.items() if link.parent == frame)

    def get_frames(self) -> set[str]:
        with self._lock:
            return {*self._links, *(link.parent for link in self._links.values())}

    def is_static(self, child: str) -> bool:
        """Whether `child` has a static transform to its parent."""
        link = self._links.get(child)
        return link is not None and link.is_static

    def is_connected(self, first: str, second: str) -> bool:
        """Whether the two frames are in one tree, at any time."""
        return self.get_chain_to_root(first)[-1] == self.get_chain_to_root(second)[-1]

    def has_dynamic_link(self, frame: str) -> bool:
        """Whether any transform between `frame` and its root is not static."""
        return not all(map(self.is_static, self.get_chain_to_root(frame)[:-1]))

    def covers(self, target: str, source: str, stamp_ns: int) -> bool:
        """False if a link between the frames ends shortly before `stamp_ns`, so more is due."""
        with self._lock:
            links = (link for side in self._find_path(target, source) or () for link in side)
            return not any(
                0 < stamp_ns - link.stamps_ns[-1] <= _LIMITS.max_silence_ns
                for link in links
                if link.stamps_ns and not link.is_static
            )

    def lookup(self, target: str, source: str, stamp_ns: int, tolerance: float) -> Array | None:
        """Return the 4x4 `target_from_source`, interpolated at `stamp_ns`.

        None if the frames are not connected, or `stamp_ns` is more than `tolerance` seconds outside
        a link's history.
        """
        poses = [np.eye(4), np.eye(4)]
        with self._lock:
            if (path := self._find_path(target, source)) is None:
                return None
            for side, links in enumerate(path):
                for link in links:
                    if (pose := link.interpolate(stamp_ns, tolerance)) is None:
                        return None
                    poses[side] = pose @ poses[side]
        return np.asarray(invert_transform(poses[0]) @ poses[1])

    def _find_path(self, target: str, source: str) -> list[list[_Link]] | None:
        """The links from each of the two frames up to their common ancestor, if they have one."""
        chains = self.get_chain_to_root(target), self.get_chain_to_root(source)
        ancestor = next((frame for frame in chains[0] if frame in chains[1]), None)
        if ancestor is None:
            return None
        return [
            [self._links[child] for child in chain[: chain.index(ancestor)]] for chain in chains
        ]
