"""A cloud of a recording or a topic, before it is decoded."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from pt3_perception.core.errors import InputError
from pt3_perception.io.clouds.cloud import Cloud


class LazyCloud(NamedTuple):
    """A cloud that is decoded on demand."""

    lidar_index: int
    """0 for the first LiDAR; the topics of `extra_points` follow from 1."""
    read: Callable[[], Cloud]
    """Raises InputError if the cloud is invalid."""
    stamp_ns: int = 0
    receive_ns: int | None = None
    """When it arrived, on the bag's or the node's clock. None for a file, which has no driver."""

    @classmethod
    def from_decoder(
        cls, lidar_index: int, decode: Callable[[], Cloud], receive_ns: int | None
    ) -> LazyCloud:
        """Call `decode` now, for the stamp. Its InputError is raised again by `read`."""
        try:
            cloud = decode()
        except InputError as error:
            message = str(error)

            def raise_error() -> Cloud:
                raise InputError(message)

            return cls(lidar_index, raise_error, receive_ns or 0, receive_ns)
        return cls(lidar_index, lambda: cloud, cloud.stamp_ns, receive_ns)
