"""Pairs the entries of a source with a run's scans: by stamp, by file, or in order."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.io.bags.reader import is_bag
from pt3_perception.io.clouds.file_stamps import order_cloud_files
from pt3_perception.io.clouds.files import find_cloud_files
from pt3_perception.io.datasets.index import DatasetSample
from pt3_perception.io.results.scan_record import RecordSource, ScanRecord
from pt3_perception.io.trajectories import STAMP_TOLERANCE, Trajectory

T = TypeVar("T")
Stamps = Sequence[int | None]
Indices = list[int | None]
"""For each scan, the index of its entry."""
_MAX_TRUE_POSE_INTERVAL = 0.5  # seconds between two poses that are interpolated
_MAX_CLOCK_OFFSET = 1.0  # seconds; stamps that are typically nearer than this are of one clock


class ScanSequence(NamedTuple):
    """The scans under evaluation: their recording, their TF frame and their stamps (ns)."""

    bag: Path
    frame: str
    stamps: Stamps
    has_invented_stamps: bool = False
    """The input had no stamps, so these say nothing about the truth's clock."""


class PairedSource(NamedTuple):
    records: Iterator[ScanRecord | None]
    """One for each scan."""
    method: str
    """`stamp`, `file` or `order`."""
    entry_count: int
    unpaired_entry_count: int
    unpaired_scan_count: int


def pair_source(
    source: RecordSource, scans: ScanSequence, max_pose_interval: float = _MAX_TRUE_POSE_INTERVAL
) -> PairedSource:
    """Raises InputError if no entry can be paired."""
    if source.trajectory:
        return _pair_trajectory(source.name, source.trajectory, scans, max_pose_interval)
    has_clock = not scans.has_invented_stamps and _is_clock(scans.stamps)
    has_clock = has_clock and _is_clock(source.stamps)
    method, indices = "stamp", pair_stamps(scans.stamps, source.stamps) if has_clock else []
    if not _count_pairs(indices):
        method, indices = "file", _pair_files(scans, source.samples)
    if not _count_pairs(indices):
        times = _to_seconds(source.stamps) if has_clock else None
        _require_entry_per_scan(source.name, len(source.stamps), times, scans)
        method, indices = "order", _sort_entries(source)
    records = (load() if load else None for load in reorder_stream(source.loaders, indices))
    pair_count, entry_count = _count_pairs(indices), len(source.stamps)
    return PairedSource(
        records, method, entry_count, entry_count - pair_count, len(indices) - pair_count
    )


def _sort_entries(source: RecordSource) -> Indices:
    """The entries' indices, by stamp if all have one. Another clock still gives an order."""
    stamps = [stamp for stamp in source.stamps if stamp is not None]
    if len(stamps) < len(source.stamps):
        return list(range(len(source.stamps)))
    return [*sorted(range(len(stamps)), key=stamps.__getitem__)]


def _count_pairs(indices: Indices) -> int:
    return len(indices) - indices.count(None)


def _is_clock(stamps: Stamps) -> bool:
    """False if there is no stamp, or if most repeat, as those that a driver leaves at zero."""
    known_stamps = [stamp for stamp in stamps if stamp is not None]
    return 3 * len(set(known_stamps)) > len(known_stamps)


def _to_seconds(stamps: Stamps) -> Array:
    return np.array([stamp / 1e9 for stamp in stamps if stamp is not None])


def _find_nearest(values: Array, queries: Array) -> Array:
    """For each of `queries`, the index of the nearest of `values`, which may be in any order."""
    order = np.argsort(values, kind="stable")
    after = np.searchsorted(values[order], queries).clip(max=len(values) - 1)
    before, after = order[(after - 1).clip(0)], order[after]
    is_before = np.abs(values[before] - queries) <= np.abs(values[after] - queries)
    return np.asarray(np.where(is_before, before, after))


def pair_stamps(scan_stamps: Stamps, entry_stamps: Stamps) -> Indices:
    """Pair one to one, in any order: equal stamps in turn, then the nearest in tolerance."""
    entries_by_stamp: dict[int | None, deque[int]] = defaultdict(deque)
    for index, stamp in enumerate(entry_stamps):
        if stamp is not None:
            entries_by_stamp[stamp].append(index)
    indices = [q.popleft() if (q := entries_by_stamp.get(s)) else None for s in scan_stamps]
    entries = [index for queue in entries_by_stamp.values() for index in queue]
    scans = [i for i, stamp in enumerate(scan_stamps) if indices[i] is None and stamp is not None]
    if entries and scans:
        entry_times = _to_seconds([entry_stamps[index] for index in entries])
        scan_times = _to_seconds([scan_stamps[index] for index in scans])
        nearest = _find_nearest(entry_times, scan_times)
        offsets, paired_entries = np.abs(entry_times[nearest] - scan_times), set[int]()
        for row in np.argsort(offsets, kind="stable"):
            if offsets[row] <= STAMP_TOLERANCE and nearest[row] not in paired_entries:
                paired_entries.add(nearest[row])
                indices[scans[row]] = entries[nearest[row]]
    return indices


def _pair_files(scans: ScanSequence, samples: Sequence[DatasetSample]) -> Indices:
    """Pair by the scan index that `pt3 export` stored, the files that the run read, or the stamps
    in the files' names.
    """
    if scans.has_invented_stamps and any(s.source_scan_index is not None for s in samples):
        by_scan_index = {sample.source_scan_index: index for index, sample in enumerate(samples)}
        return [by_scan_index.get(index) for index in range(len(scans.stamps))]
    true_files = [sample.root / sample.scan for sample in samples]
    if samples and scans.bag.exists() and not is_bag(scans.bag):
        files = [file for file, _ in order_cloud_files(find_cloud_files(scans.bag))]
        if len(files) == len(scans.stamps) and (indices := _pair_copies(files, true_files)):
            return indices
    stamps_by_file = {} if scans.has_invented_stamps else dict(order_cloud_files(true_files))
    indices = pair_stamps(scans.stamps, [stamps_by_file.get(file) for file in true_files])
    # A name may hold the time of saving, which is near a scan's stamp only by chance.
    return indices if 2 * _count_pairs(indices) > min(len(samples), len(indices)) else []


def _pair_copies(files: Sequence[Path], true_files: Sequence[Path]) -> Indices:
    key_functions: tuple[Callable[[Path], Hashable], ...] = (Path.resolve, _identify_copy)
    for get_key in key_functions:
        counts = Counter(keys := list(map(get_key, true_files)))
        by_key = {key: index for index, key in enumerate(keys) if counts[key] == 1}
        if _count_pairs(indices := [by_key.get(get_key(file)) for file in files]):
            return indices
    return []


def _identify_copy(path: Path) -> Hashable:
    """A key that a copy of the file shares: its name, and the start of its content."""
    if not path.is_file():
        return path
    with path.open("rb") as file:
        return path.name, hash(file.read(2**12))


def _require_entry_per_scan(
    name: str, entry_count: int, entry_times: Array | None, scans: ScanSequence
) -> None:
    """Raise InputError unless the entries can be paired in order. `entry_times` paired no scan."""
    if entry_times is None:
        cause = (
            "the scans have no stamps of their own"
            if scans.has_invented_stamps
            else ("it or the scans have no stamps to pair by")
        )
    else:
        scan_times = _to_seconds(scans.stamps)
        offsets = np.abs(scan_times[_find_nearest(scan_times, entry_times)] - entry_times)
        if (offset := float(np.median(offsets))) < _MAX_CLOCK_OFFSET:
            raise InputError(
                f"no stamp of {name} is within {STAMP_TOLERANCE:g} s of a scan's: "
                f"the median offset is {offset:.3f} s"
            )
        cause = "its stamps do not overlap theirs"
    if entry_count != len(scans.stamps):
        raise InputError(
            f"{name} has {entry_count} entries for {len(scans.stamps)} scans, and {cause}"
        )


def _pair_trajectory(
    name: str, trajectory: Trajectory, scans: ScanSequence, max_interval: float
) -> PairedSource:
    times, entry_count = trajectory.stamps, len(trajectory.stamps)
    has_clock = trajectory.has_stamps and not scans.has_invented_stamps
    has_clock = has_clock and _is_clock(scans.stamps) and _is_clock(times.tolist())
    records = [
        _interpolate_record(trajectory, stamp_ns, max_interval) if has_clock else None
        for stamp_ns in scans.stamps
    ]
    if not any(records):
        _require_entry_per_scan(name, entry_count, times if has_clock else None, scans)
        stamped_poses = zip(scans.stamps, trajectory.poses, strict=True)
        in_order = (ScanRecord(stamp_ns, pose=pose) for stamp_ns, pose in stamped_poses)
        return PairedSource(in_order, "order", entry_count, 0, 0)
    # Poses between two scans are no fault of the truth. Those with no scan around them count.
    scan_times = _to_seconds(scans.stamps)
    offsets = np.abs(scan_times[_find_nearest(scan_times, times)] - times)
    is_outside = (times < scan_times.min()) | (times > scan_times.max())
    is_unpaired = offsets > np.where(is_outside, STAMP_TOLERANCE, max_interval)
    return PairedSource(
        iter(records), "stamp", entry_count, int(is_unpaired.sum()), records.count(None)
    )


def _interpolate_record(
    trajectory: Trajectory, stamp_ns: int | None, max_interval: float
) -> ScanRecord | None:
    if (
        stamp_ns is None
        or (pose := trajectory.interpolate_pose(stamp_ns / 1e9, max_interval)) is None
    ):
        return None
    index, times_ns = trajectory.find_nearest_index(stamp_ns / 1e9), trajectory.recorded_ns
    recorded_ns = 0 if index is None or times_ns is None else int(times_ns[index])
    return ScanRecord(stamp_ns, pose=pose, recorded_ns=recorded_ns)


def reorder_stream(items: Iterable[T], indices: Indices) -> Iterator[T | None]:
    """Yield the item at each of the distinct `indices`. Only those that come early are buffered."""
    stream, needed_indices, buffer = enumerate(items), set(indices), dict[int, T]()
    for requested_index in indices:
        if requested_index is not None and requested_index not in buffer:
            for index, item in stream:
                if index in needed_indices:
                    buffer[index] = item
                if index == requested_index:
                    break
        yield None if requested_index is None else buffer.pop(requested_index, None)


def merge_records(stamp_ns: int | None, records: Iterable[ScanRecord | None]) -> ScanRecord:
    """Merge the labels, boxes and poses of one scan. A later record overrides an earlier one."""
    merged = ScanRecord(stamp_ns)
    for record in filter(None, records):
        if record.labels or merged.xyz is None:
            merged.xyz, merged.labels = record.xyz, record.labels
        if record.boxes is not None:
            merged.boxes, merged.boxed_area = record.boxes, record.boxed_area
        if record.pose is not None:
            merged.pose = record.pose
    return merged
