"""Recovers a run's ground and obstacle masks, which its bag holds as clouds of their own."""

from __future__ import annotations

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.io.bags.reader import Bag, decode_record
from pt3_perception.io.clouds.cloud import Cloud, get_stamp_ns
from pt3_perception.io.results.scan_record import ScanRecord

_HASH_FACTORS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9], np.uint64)


class SubsetReader:
    """Reads a topic whose clouds are subsets of the labeled clouds, in step with those."""

    def __init__(self, bag: Bag, topic: str) -> None:
        self._records = bag.read_records([topic])
        self._next_record = next(self._records, None)

    def read_mask(self, record: ScanRecord) -> Array | None:
        """The mask of `record.xyz` in the subset with its stamp; None if there is no such cloud."""
        while self._next_record and self._next_record.time_ns <= record.recorded_ns:
            message, self._next_record = decode_record(self._next_record), next(self._records, None)
            if get_stamp_ns(message) == record.stamp_ns and record.xyz is not None:
                subset_xyz = Cloud.from_message(message).scan.xyz
                return np.isin(_hash_points(record.xyz), _hash_points(subset_xyz))
        return None


def _hash_points(xyz: Array) -> Array:
    """(N,) 64-bit hashes of the float32 bits of (N, 3) `xyz`."""
    return np.asarray(np.ascontiguousarray(xyz, np.float32).view(np.uint32) @ _HASH_FACTORS)
