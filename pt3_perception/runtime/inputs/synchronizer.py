"""Groups the clouds of several LiDARs by stamp, whatever their order of arrival."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pt3_perception.runtime.inputs.received_cloud import (
    DEFAULT_PERIOD_NS,
    PeriodEstimator,
    ReceivedCloud,
)


@dataclass(frozen=True)
class _PairingRule:
    offset_periods: tuple[float, float] = (-0.5, 0.7)
    """A cloud matches if its stamp is this many of its own periods from the trigger's. The window
    is wider than one period, for jitter, but excludes a synchronized LiDAR's adjacent sweeps."""
    max_offset_ns: int = 150_000_000
    """Beyond this offset, moving objects are too far apart, however slow the LiDAR is."""
    failover_periods: float = 1.5
    """After this silence plus `sync_timeout`, the next LiDAR's clouds trigger the scans."""
    missing_periods: float = 2.5
    """After this silence plus `sync_timeout`, a LiDAR is no longer waited for."""
    max_clock_offset_ns: int = 5 * 10**9
    """Stamps that are further apart are on different clocks."""
    max_age_ns: int = 10**9
    """A cloud that arrived this long before a trigger is discarded."""
    max_queue_length: int = 32


_RULE = _PairingRule()


class _Entry(NamedTuple):
    received: ReceivedCloud
    period_ns: int | None
    """Its LiDAR's period when it arrived, which does not depend on the other LiDARs' arrivals."""


@dataclass(eq=False)
class _Lidar:
    queue: deque[_Entry] = field(default_factory=lambda: deque(maxlen=_RULE.max_queue_length))
    stamp_period: PeriodEstimator = field(default_factory=PeriodEstimator)
    arrival_period: PeriodEstimator = field(default_factory=PeriodEstimator)
    silence_start_ns: int = 0
    """Its last arrival, moved forward by any time in which all LiDARs paused."""
    stamp_ns: int | None = None

    @property
    def period_ns(self) -> int:
        """The time between clouds, which is longer than their stamps say if a bag plays slowly."""
        stamp_period_ns = self.stamp_period.period_ns or DEFAULT_PERIOD_NS
        return max(stamp_period_ns, self.arrival_period.period_ns or 0)


class Pairing(NamedTuple):
    """The clouds of one scan."""

    trigger: ReceivedCloud
    clouds: list[ReceivedCloud]
    """The usable ones, at most one for each LiDAR, in order of `lidar_index`."""
    missing_reasons: dict[int, str]
    """Why each other LiDAR has none, by `lidar_index`."""


class CloudSynchronizer:
    """Each cloud of the first LiDAR that is alive triggers a scan, with the others' nearest clouds.

    A scan waits at most `timeout_ns` after its trigger's arrival, for those clouds and for
    `is_motion_ready(clouds)`. Any order of arrival within that time gives the same scans.
    """

    def __init__(
        self,
        lidar_count: int,
        timeout_ns: int,
        is_motion_ready: Callable[[Sequence[ReceivedCloud]], bool],
    ) -> None:
        self._lidars = [_Lidar() for _ in range(lidar_count)]
        self._timeout_ns, self._is_motion_ready = timeout_ns, is_motion_ready
        self._last_arrival_ns: int | None = None
        self._lead_index = self._last_sender_index = 0
        self._released: ReceivedCloud | None = None  # the first cloud of the last usable scan
        self.is_waiting = False
        """Whether the last `poll` left a scan waiting."""

    @property
    def period_ns(self) -> int:
        """The time between scans."""
        return self._lidars[self._lead_index].period_ns

    @property
    def has_period(self) -> bool:
        return self._lidars[self._lead_index].arrival_period.period_ns is not None

    @property
    def is_full(self) -> bool:
        """Whether so many triggers wait that they must be released, before any is overwritten."""
        return len(self._lidars[self._lead_index].queue) > _RULE.max_queue_length // 2

    def get_period_ns(self, lidar_index: int) -> int:
        return self._lidars[lidar_index].period_ns

    def add_cloud(self, received: ReceivedCloud) -> None:
        lidar, self._last_sender_index = self._lidars[received.lidar_index], received.lidar_index
        pause_ns = received.arrival_ns - (self._last_arrival_ns or 0)
        # After a common pause, the LiDAR that resumes first must still wait for the others.
        if self._last_arrival_ns is None or pause_ns > _RULE.failover_periods * lidar.period_ns:
            for other in self._lidars:
                other.silence_start_ns += pause_ns
        self._last_arrival_ns = max(self._last_arrival_ns or 0, received.arrival_ns)
        lidar.arrival_period.add_time(received.arrival_ns)
        lidar.silence_start_ns = received.arrival_ns
        if received.cloud:
            lidar.stamp_period.add_time(received.stamp_ns)
            lidar.stamp_ns = received.stamp_ns
        lidar.queue.append(_Entry(received, lidar.stamp_period.period_ns))

    def poll(self, now_ns: int, *, is_final: bool = False) -> Iterator[Pairing]:
        """Yield the scans that are complete or overdue at `now_ns`; with `is_final`, all."""
        self.is_waiting = False
        while queue := self._select_lead(now_ns).queue:
            entry = queue[0]
            if entry.received.cloud and self._is_superseded(entry):
                queue.popleft()
                continue
            pairing, is_complete = self._pair(entry, now_ns)
            wait_ns = now_ns - entry.received.arrival_ns
            is_overdue = is_final or self.is_full or wait_ns > self._timeout_ns
            if not (is_overdue or (is_complete and self._is_motion_ready(pairing.clouds))):
                self.is_waiting = True
                return
            queue.popleft()
            self._released = next(iter(pairing.clouds), self._released)
            self._discard_before(entry.received.arrival_ns - _RULE.max_age_ns)
            yield pairing

    def _select_lead(self, now_ns: int) -> _Lidar:
        """The first LiDAR that is alive. One that died still leads until its queue is empty."""
        alive_indices = (
            index
            for index, lidar in enumerate(self._lidars)
            if (lidar.queue and index == self._lead_index)
            or not self._is_silent(lidar, now_ns, _RULE.failover_periods)
        )
        # If all are silent, the last one to send may still hold a cloud that no scan has used.
        self._lead_index = next(alive_indices, self._last_sender_index)
        return self._lidars[self._lead_index]

    def _is_silent(self, lidar: _Lidar, now_ns: int, period_count: float) -> bool:
        limit_ns = period_count * lidar.period_ns + self._timeout_ns
        return now_ns - lidar.silence_start_ns > limit_ns

    def _is_superseded(self, entry: _Entry) -> bool:
        """Whether a scan that another LiDAR triggered has already covered this cloud's time."""
        released, received = self._released, entry.received
        if released is None or received.is_backward_jump:
            return False
        interval_ns = received.stamp_ns - released.stamp_ns
        is_other_lidar = received.lidar_index != released.lidar_index
        min_interval_ns = (entry.period_ns or DEFAULT_PERIOD_NS) // 2
        return is_other_lidar and -_RULE.max_clock_offset_ns < interval_ns <= min_interval_ns

    def _pair(self, trigger: _Entry, now_ns: int) -> tuple[Pairing, bool]:
        """The scan of `trigger` so far, and whether no further cloud is due for it."""
        pairing, is_complete = Pairing(trigger.received, [], {}), True
        for index, lidar in enumerate(self._lidars):
            is_trigger = index == trigger.received.lidar_index
            match = trigger.received if is_trigger else self._find_match(trigger, lidar)
            if match and match.cloud:
                pairing.clouds.append(match)
            elif match:
                pairing.missing_reasons[index] = match.error
            else:
                reason, is_due = self._explain_absence(trigger.received, lidar, now_ns)
                pairing.missing_reasons[index], is_complete = reason, is_complete and not is_due
        return pairing, is_complete

    def _find_match(self, trigger: _Entry, lidar: _Lidar) -> ReceivedCloud | None:
        """The nearest cloud within the window, or else a placeholder within it."""
        stamp_ns, matches = trigger.received.stamp_ns, []
        # A placeholder's scan takes its time from the match, so that must not have been used.
        released = None if trigger.received.cloud else self._released
        for received, period_ns in lidar.queue:
            period_ns = period_ns or trigger.period_ns or DEFAULT_PERIOD_NS
            offset_ns, (min_periods, max_periods) = (
                received.stamp_ns - stamp_ns,
                _RULE.offset_periods,
            )
            if released and received.stamp_ns - released.stamp_ns <= period_ns // 2:
                continue
            is_near = abs(offset_ns) <= _RULE.max_offset_ns
            if is_near and min_periods * period_ns <= offset_ns <= max_periods * period_ns:
                matches.append(received)
        return min(
            matches,
            key=lambda match: (match.cloud is None, abs(match.stamp_ns - stamp_ns)),
            default=None,
        )

    def _explain_absence(
        self, trigger: ReceivedCloud, lidar: _Lidar, now_ns: int
    ) -> tuple[str, bool]:
        """Why `lidar` has no cloud for `trigger`, and whether one may still arrive."""
        if self._is_silent(lidar, now_ns, _RULE.missing_periods):
            return "it is silent", False
        offset_ns = -1 if lidar.stamp_ns is None else lidar.stamp_ns - trigger.stamp_ns
        if abs(offset_ns) > _RULE.max_clock_offset_ns:
            reason = f"its stamps are {abs(offset_ns) / 1e9:.0f} s off: synchronize the clocks"
            # After a jump, this LiDAR's first cloud on the new clock may be about to arrive.
            released = self._released
            jump_ns = abs(trigger.stamp_ns - released.stamp_ns) if released else 0
            return reason, jump_ns > _RULE.max_clock_offset_ns
        if offset_ns > 0 and not trigger.is_backward_jump:
            return "its cloud for this scan was lost", False
        return f"its cloud did not arrive within sync_timeout ({self._timeout_ns / 1e9:g} s)", True

    def _discard_before(self, arrival_ns: int) -> None:
        for lidar in self._lidars:
            while lidar.queue and lidar.queue[0].received.arrival_ns < arrival_ns:
                lidar.queue.popleft()
