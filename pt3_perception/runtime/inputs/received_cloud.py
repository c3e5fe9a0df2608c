"""A decoded cloud on its way through the input layer, and the period of a LiDAR."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, replace
from statistics import median_low

from pt3_perception.core.errors import InputError
from pt3_perception.io.clouds.cloud import Cloud
from pt3_perception.io.clouds.lazy_cloud import LazyCloud

DEFAULT_PERIOD_NS = 10**8
"""The scan period that is assumed until it has been measured. Most LiDARs run at 10 Hz."""
_PERIOD_WINDOW = 9


@dataclass(frozen=True, eq=False)
class ReceivedCloud:
    """One LiDAR's cloud; or, if `cloud` is None, a placeholder for one that `error` rejects."""

    lidar_index: int
    cloud: Cloud | None
    stamp_ns: int
    """For a placeholder, an estimate of the correct stamp."""
    receive_ns: int | None
    """As in `LazyCloud`: on the clock that the stamps should be on."""
    arrival_ns: int
    """On the input layer's monotonic clock, which all timeouts use."""
    error: str = ""
    warning: str = ""
    header: tuple[int, str] | None = None
    """A placeholder's own stamp and frame, if they could be read and the stamp is plausible."""
    is_stamp_error: bool = False
    """Whether `error` is about time alone, so that the previous pose is still valid."""
    is_backward_jump: bool = False
    """Whether the clock has jumped back, as when a bag loops."""

    @classmethod
    def decode(cls, lazy_cloud: LazyCloud, arrival_ns: int) -> ReceivedCloud:
        """A cloud with no points is a placeholder too, so its header cannot disturb the clock."""
        lidar_index, read, stamp_ns, receive_ns = lazy_cloud
        header = None
        try:
            cloud = read()
            stamp_ns, _ = header = cloud.stamp_ns, cloud.frame
            if not len(scan := cloud.untimed_scan):
                raise InputError("the scan is empty: check the driver and any filter after it")
            if not scan.valid.any():
                raise InputError(
                    f"none of the scan's {len(scan)} points are valid (finite, not zero)"
                )
        except InputError as error:
            times_ns = stamp_ns, receive_ns, arrival_ns
            return cls(lidar_index, None, *times_ns, error=str(error), header=header)
        return cls(lidar_index, cloud, stamp_ns, receive_ns, arrival_ns)

    def with_stamp(self, stamp_ns: int, warning: str) -> ReceivedCloud:
        cloud = self.cloud and replace(self.cloud, stamp_ns=stamp_ns)
        return replace(self, cloud=cloud, stamp_ns=stamp_ns, warning=warning)


class PeriodEstimator:
    """The median of the latest positive intervals between times."""

    def __init__(self) -> None:
        self.period_ns: int | None = None
        self._last_ns: int | None = None
        self._intervals_ns: deque[int] = deque(maxlen=_PERIOD_WINDOW)

    def add_time(self, time_ns: int) -> None:
        if self._last_ns is not None and time_ns > self._last_ns:
            self._intervals_ns.append(time_ns - self._last_ns)
            self.period_ns = median_low(self._intervals_ns)
        self._last_ns = time_ns
