"""Checks one LiDAR's clouds for a frozen driver, missing stamps, bad stamps and clock jumps."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from pt3_perception.core.scan_clock import describe_stamp_jump, is_continuous
from pt3_perception.io.clouds.cloud import Cloud
from pt3_perception.runtime.inputs.received_cloud import (
    DEFAULT_PERIOD_NS,
    PeriodEstimator,
    ReceivedCloud,
)


@dataclass(frozen=True)
class _StampRule:
    max_lead_periods: float = 0.9
    """A stamp may exceed the expected one by this much: the next one is then still in order."""
    max_reordering_periods: float = 3.0
    """A stamp that goes back by less is an error or a reordered message, never a clock jump."""
    max_confirmation_interval_ns: int = 60 * 10**9
    """A jump is real if the next stamp follows the jumped one within this time."""
    max_clock_disagreement_ns: int = 500_000_000
    """A backward jump is real at once if the receive time jumps equally, as simulated time does."""
    max_hold_ns: int = 10**9
    """The longest wait for the next cloud, which tells a bad stamp from a jump."""
    startup_count: int = 3
    """With lookahead, this many clouds show whether the very first stamp is bad."""
    comparison_stride: int = 257
    """Two clouds are first compared at every such row, which nearly always shows a difference."""


_RULE = _StampRule()
_ZERO_WARNING = "the clouds' stamps are 0, so receive times are used: set the driver's time source"
_STUCK_WARNING = "the clouds' stamps do not advance, so receive times are used: check the driver"
_FROZEN_ERROR = "the driver is frozen: it repeats one cloud"
_IDENTICAL_HINT = " with new stamps. For a simulator with no noise, set allow_identical_clouds"


class StampValidator:
    """Passes on each cloud, in order: with a usable stamp, or as a placeholder with an error.

    A cloud whose stamp jumps is held until the next one shows whether the clock itself jumped.
    `has_lookahead` also holds the first clouds, which costs a recording nothing.
    """

    def __init__(self, *, allows_identical_clouds: bool, has_lookahead: bool) -> None:
        self._allows_identical_clouds, self._has_lookahead = allows_identical_clouds, has_lookahead
        self._startup_clouds: list[ReceivedCloud] | None = []
        self._previous: ReceivedCloud | None = None  # decodable, with its original stamp
        self._accepted: ReceivedCloud | None = None
        self._suspect: ReceivedCloud | None = None
        self._is_suspect_held = False
        self._period = PeriodEstimator()

    @property
    def is_starting(self) -> bool:
        """Whether the first clouds are being held."""
        return bool(self._startup_clouds)

    def add_cloud(self, received: ReceivedCloud) -> Iterator[ReceivedCloud]:
        if (clouds := self._startup_clouds) is None:
            yield from self._validate(received)
            return
        clouds.append(received)
        may_be_unstamped = len(clouds) == 1 and received.cloud and received.stamp_ns == 0
        if not (len(clouds) < _RULE.startup_count if self._has_lookahead else may_be_unstamped):
            yield from self._finish_startup()

    def poll(self, now_ns: float) -> Iterator[ReceivedCloud]:
        """Release the clouds that have been held for too long at `now_ns`."""
        max_hold_ns = max(_RULE.max_hold_ns, 2 * (self._period.period_ns or 0))
        if self._startup_clouds and now_ns - self._startup_clouds[-1].arrival_ns > max_hold_ns:
            yield from self._finish_startup()
        suspect, accepted = self._suspect, self._accepted
        if suspect and accepted and now_ns - suspect.arrival_ns > max_hold_ns:
            if self._is_suspect_held and is_continuous(accepted.stamp_ns, suspect.stamp_ns):
                yield self._accept(suspect)
            else:
                yield from self._reject_suspect()

    def _finish_startup(self) -> Iterator[ReceivedCloud]:
        clouds, self._startup_clouds = self._startup_clouds or [], None
        stamps_ns = [received.stamp_ns for received in clouds if received.cloud]
        if clouds[0].cloud and stamps_ns[:2] == [0, 0]:
            self._previous = first = clouds.pop(0)
            yield self._accept(first.with_stamp(first.receive_ns or 0, _ZERO_WARNING))
        elif len(stamps_ns) == _RULE.startup_count and _is_first_stamp_outlier(*stamps_ns):
            first, second_ns, third_ns = clouds.pop(0), *stamps_ns[1:]
            error = "the first scan's stamp is far from the next ones', so the scan is skipped"
            yield self._reject(replace(first, stamp_ns=2 * second_ns - third_ns), error)
        for received in clouds:
            yield from self._validate(received)

    def _validate(self, received: ReceivedCloud) -> Iterator[ReceivedCloud]:
        previous = self._previous
        if received.cloud is None:
            yield from self._reject_suspect()
            estimate = replace(received, stamp_ns=self._estimate_stamp(received), header=None)
            yield received if received.header and self._is_plausible(received) else estimate
            return
        self._previous = received
        is_same_stamp = previous is not None and received.stamp_ns == previous.stamp_ns
        is_duplicate = is_same_stamp and received.stamp_ns != 0
        may_be_frozen = is_duplicate or not self._allows_identical_clouds
        if may_be_frozen and previous and _have_equal_points(previous.cloud, received.cloud):
            yield from self._reject_suspect()
            yield self._reject(received, _FROZEN_ERROR + ("" if is_duplicate else _IDENTICAL_HINT))
        elif is_same_stamp and not (self._suspect and self._is_plausible(received)):
            yield from self._restamp(received)
        else:
            yield from self._validate_stamp(received)

    def _restamp(self, received: ReceivedCloud) -> Iterator[ReceivedCloud]:
        """Replace a stamp that equals the previous cloud's."""
        suspect = self._suspect
        if received.stamp_ns == 0:
            if suspect and self._is_suspect_held:
                yield self._accept(suspect.with_stamp(suspect.receive_ns or 0, _ZERO_WARNING))
            yield self._accept(received.with_stamp(received.receive_ns or 0, _ZERO_WARNING))
            return
        yield from self._reject_suspect()
        yield self._accept(received.with_stamp(self._estimate_stamp(received), _STUCK_WARNING))

    def _validate_stamp(self, received: ReceivedCloud) -> Iterator[ReceivedCloud]:
        if (suspect := self._suspect) and self._confirms_jump(suspect, received):
            if not self._is_suspect_held:
                yield self._accept(received)
                return
            yield self._accept(suspect)
        yield from self._reject_suspect()
        if self._accepted is None or self._is_plausible(received):
            yield self._accept(received)
            return
        interval_ns = received.stamp_ns - self._accepted.stamp_ns
        max_reordering_ns = _RULE.max_reordering_periods * self._get_period_ns()
        if -max_reordering_ns < interval_ns <= 0:
            yield self._reject(received, describe_stamp_jump(interval_ns))
        else:
            self._suspect, self._is_suspect_held = received, True

    def _get_period_ns(self) -> int:
        return self._period.period_ns or DEFAULT_PERIOD_NS

    def _is_plausible(self, received: ReceivedCloud) -> bool:
        """Whether the stamp is about one period later, or has moved as the receive time has."""
        if (accepted := self._accepted) is None:
            return True
        interval_ns, period_ns = received.stamp_ns - accepted.stamp_ns, self._get_period_ns()
        receive_interval_ns = (received.receive_ns or 0) - (accepted.receive_ns or 0)
        if interval_ns > 0:
            lead_ns = interval_ns - max(period_ns, receive_interval_ns)
            return lead_ns < _RULE.max_lead_periods * period_ns
        disagreement_ns = abs(interval_ns - receive_interval_ns)
        return (
            receive_interval_ns < -period_ns and disagreement_ns < _RULE.max_clock_disagreement_ns
        )

    def _confirms_jump(self, suspect: ReceivedCloud, received: ReceivedCloud) -> bool:
        assert self._accepted is not None
        resumes_old_clock = suspect.stamp_ns <= self._accepted.stamp_ns < received.stamp_ns
        interval_ns = received.stamp_ns - suspect.stamp_ns
        return 0 < interval_ns <= _RULE.max_confirmation_interval_ns and not resumes_old_clock

    def _estimate_stamp(self, received: ReceivedCloud) -> int:
        """The last accepted stamp, plus the time between the two clouds' arrivals."""
        if (accepted := self._accepted) is None:
            return received.stamp_ns
        return accepted.stamp_ns + max((received.receive_ns or 0) - (accepted.receive_ns or 0), 0)

    def _accept(self, received: ReceivedCloud) -> ReceivedCloud:
        is_backward = self._accepted is not None and received.stamp_ns < self._accepted.stamp_ns
        self._accepted, self._suspect, self._is_suspect_held = received, None, False
        self._period.add_time(received.stamp_ns)
        return replace(received, is_backward_jump=is_backward)

    def _reject(self, received: ReceivedCloud, error: str) -> ReceivedCloud:
        stamp_ns = self._estimate_stamp(received)
        return replace(received, cloud=None, stamp_ns=stamp_ns, error=error, is_stamp_error=True)

    def _reject_suspect(self) -> Iterator[ReceivedCloud]:
        """Reject the held cloud. It stays the suspect, so that the next one can confirm a jump."""
        if self._suspect and self._accepted and self._is_suspect_held:
            self._is_suspect_held = False
            interval_ns = self._suspect.stamp_ns - self._accepted.stamp_ns
            yield self._reject(self._suspect, describe_stamp_jump(interval_ns))


def _is_first_stamp_outlier(first_ns: int, second_ns: int, third_ns: int) -> bool:
    is_far = first_ns >= third_ns or second_ns - first_ns > _RULE.max_confirmation_interval_ns
    return is_far and second_ns < third_ns and is_continuous(second_ns, third_ns)


def _have_equal_points(first: Cloud | None, second: Cloud | None) -> bool:
    if first is None or second is None or first.points.shape != second.points.shape:
        return False
    first_xyz, second_xyz = first.untimed_scan.xyz, second.untimed_scan.xyz
    return all(
        np.array_equal(first_xyz[::stride], second_xyz[::stride], equal_nan=True)
        for stride in (_RULE.comparison_stride, 1)
    )
