"""A node's input layer: clouds arrive on an executor's thread, and a worker takes the scans."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from threading import Condition
from time import monotonic_ns

from pt3_perception.io.clouds.lazy_cloud import LazyCloud
from pt3_perception.runtime.inputs.cloud_group import CloudGroup
from pt3_perception.runtime.inputs.layer import InputLayer


@dataclass(frozen=True)
class _PollingRule:
    waiting_period: float = 0.002
    """Seconds between polls while a scan waits, since motion messages do not wake the worker."""
    idle_period: float = 0.05
    """Seconds between polls otherwise: the resolution of `input_timeout`."""
    min_first_timeout: float = 3.0
    """The least timeout (s) for the first cloud, since DDS must first discover the driver."""
    max_inbox_length: int = 32
    """Clouds for each LiDAR that are kept while the worker is busy."""


_RULE = _PollingRule()


class LiveInputs:
    """`put_cloud` may be called from any thread, and everything else from one worker."""

    def __init__(self, create_layer: Callable[[], InputLayer]) -> None:
        self._create_layer, self._condition = create_layer, Condition()
        self.layer, self._start_ns = create_layer(), monotonic_ns()
        lidar_count = 1 + len(self.layer.settings.frames.extra_points)
        self._inbox: deque[tuple[LazyCloud, int]]
        self._inbox = deque(maxlen=_RULE.max_inbox_length * lidar_count)
        self._poll_ns = self._start_ns
        self.overflow_count = 0
        """The first LiDAR's clouds that were discarded undecoded, because the worker was busy."""

    def put_cloud(self, cloud: LazyCloud) -> None:
        with self._condition:
            is_full = len(self._inbox) == self._inbox.maxlen
            self.overflow_count += is_full and not self._inbox[0][0].lidar_index
            self._inbox.append((cloud, monotonic_ns()))
            self._condition.notify()

    def take_groups(self) -> list[CloudGroup]:
        """Wait briefly for a cloud, and return the scans that have become complete, in order."""
        arrivals = self._take_arrivals()
        groups = [group for arrival in arrivals for group in self.layer.add_cloud(*arrival)]
        return [*groups, *self.layer.poll(self._poll_ns)]

    def discard_clouds(self) -> None:
        """Wait as `take_groups` does, but decode nothing and start again, as an inactive node."""
        self._take_arrivals()
        self.layer, self._start_ns = self._create_layer(), self._poll_ns

    @property
    def is_timed_out(self) -> bool:
        """Whether, at the last poll, no usable cloud had arrived for the layer's `timeout`."""
        if (silence := self.layer.get_silence(self._poll_ns)) is None:
            return (self._poll_ns - self._start_ns) / 1e9 > max(
                self.layer.timeout, _RULE.min_first_timeout
            )
        return silence > self.layer.timeout

    def _take_arrivals(self) -> list[tuple[LazyCloud, int]]:
        timeout = _RULE.waiting_period if self.layer.is_waiting else _RULE.idle_period
        with self._condition:
            self._condition.wait_for(lambda: self._inbox, timeout)
            arrivals, self._poll_ns = list(self._inbox), monotonic_ns()
            self._inbox.clear()
        return arrivals
