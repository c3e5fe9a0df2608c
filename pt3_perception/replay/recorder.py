"""Writes a run's output directory: each scan's results, and the checkpoint to resume from."""

from __future__ import annotations

import errno
import fcntl
import json
import logging
import shutil
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from pt3_perception.core.atomic_files import write_atomically
from pt3_perception.core.errors import InputError
from pt3_perception.core.scan_clock import is_continuous
from pt3_perception.core.state import StateDict, Stateful
from pt3_perception.evaluation.runs.summary import UNRANKED_MEASURES, RunSummary
from pt3_perception.io.bags.split_writer import SplitBagWriter
from pt3_perception.io.datasets.index import to_box_list
from pt3_perception.io.output_files import prepare_output_directory
from pt3_perception.io.results import run_files
from pt3_perception.io.results.run_files import BAG, CHECKPOINT, LINE_FILES, SCANS
from pt3_perception.io.results.scan_record import PointLabels, ScanRecord
from pt3_perception.io.results.scene import Scene
from pt3_perception.io.ros import messages, topics
from pt3_perception.io.state_codec import decode_state
from pt3_perception.replay.file_checksums import Checksums, extend_checksums, find_damaged_file
from pt3_perception.report.sampler import ReportSampler
from pt3_perception.runtime.inputs.received_cloud import DEFAULT_PERIOD_NS
from pt3_perception.runtime.scan_outcome import ScanOutcome

LazyMessage = tuple[topics.Topic, Callable[[], messages.MessageDict]]
"""A topic, and a function that builds its message."""
_CLOUD_TOPICS = (topics.POINTS, topics.GROUND, topics.OBSTACLES)
_PROGRESS_FILE, _SNAPSHOT_FILE = "state.json", "snapshot.npz"
_INITIAL_PROGRESS: dict[str, Any] = {"scans": 0, "time_ns": 0, "files": {}, "bag": None}
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DiskReserve:
    """A run stops while this much space is free, to close the bag and write the report."""

    fixed_bytes: int = 2**22
    bytes_per_scan: int = 2**18
    """The report's size grows with the number of scans."""
    max_scan_count: int = 70
    """Beyond this many scans, the report samples them and stops growing."""
    cloud_size_factor: int = 4
    """Bytes of the next scan's output clouds, for each byte of its input cloud."""


_RESERVE = DiskReserve()


def read_checkpoint(directory: Path, identity: str) -> tuple[dict[str, Any], bytes] | None:
    """The progress and the encoded snapshot of the run `identity`; None if it has not started.

    Raises InputError if `directory` holds a finished run or another run's files.
    """
    if not (directory / CHECKPOINT).exists():
        prepare_output_directory(directory, *run_files.FILES)
        return None
    try:
        with ZipFile(directory / CHECKPOINT) as archive:
            progress = json.loads(archive.read(_PROGRESS_FILE))
            has_this_layout = "files" in progress and _SNAPSHOT_FILE in archive.namelist()
            is_same_run = progress["identity"] == identity and has_this_layout
            snapshot = archive.read(_SNAPSHOT_FILE) if is_same_run else b""
    except (BadZipFile, EOFError, KeyError, RuntimeError, ValueError) as error:
        raise InputError(f"{directory / CHECKPOINT} is damaged: choose a new --out") from error
    if not is_same_run:
        raise InputError(
            f"{directory} already holds an unfinished run of another input, map, config, weights "
            "or version. Nothing is overwritten: choose a new --out"
        )
    return progress, snapshot


class Recorder(Stateful):
    """Appends scans to the bag and the line files. Call `open`, `close`, then `release_lock`."""

    state_attributes = ("summary", "sampler", "_time_offset_ns", "_written_ns")

    def __init__(
        self, directory: Path, identity: str, summary: RunSummary, *, records_clouds: bool
    ) -> None:
        self._directory, self._identity, self._records_clouds = directory, identity, records_clouds
        self.summary, self.sampler = summary, ReportSampler(UNRANKED_MEASURES)
        self._time_ns = self._time_offset_ns = self._written_ns = 0
        self._pending_messages: list[LazyMessage] = []

    def open(self, load_snapshot: Callable[[StateDict], None]) -> int:
        """Lock the directory and roll it back to the last checkpoint. Returns its scan count."""
        directory = self._directory
        if read_checkpoint(directory, self._identity) is None:
            self._write_archive(_INITIAL_PROGRESS, b"")
        self._files = {name: (directory / name).open("ab", buffering=0) for name in LINE_FILES}
        try:
            fcntl.flock(self._files[SCANS], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.release_lock()
            raise InputError(f"another process is writing {directory}") from None
        progress, snapshot = read_checkpoint(directory, self._identity) or ({}, b"")
        if damaged_path := find_damaged_file(directory, progress["files"]):
            _logger.warning("%s is truncated or damaged: the run restarts at scan 0", damaged_path)
            progress, snapshot = _INITIAL_PROGRESS, b""
        try:
            if snapshot:
                load_snapshot(decode_state(snapshot))
        except (BadZipFile, EOFError, LookupError, TypeError, ValueError) as error:
            self.release_lock()
            raise InputError(f"{directory / CHECKPOINT} is damaged: choose a new --out") from error
        for name in (run_files.SUMMARY, run_files.REPORT):
            (directory / name).unlink(missing_ok=True)
        self._checksums: Checksums = progress["files"]
        self._file_sizes = {name: self._checksums.get(name, (0, 0))[0] for name in LINE_FILES}
        self._truncate_line_files()
        self._bag = SplitBagWriter(directory / BAG, progress["bag"])
        self._time_ns = progress["time_ns"]
        return int(progress["scans"])

    def _truncate_line_files(self) -> None:
        """Remove whatever follows the last scan that is complete in all of them."""
        for name, file in self._files.items():
            file.truncate(self._file_sizes[name])

    def add_scan(self, outcome: ScanOutcome, scan_messages: Iterable[LazyMessage]) -> None:
        """Record a scan's results, and the messages that the nodes would publish, at its stamp."""
        self._require_disk_space(outcome)
        record, scan_index = _make_scan_record(outcome), self.summary.scan_count
        stamp_ns = outcome.group.stamp_ns if record.stamp_ns is None else record.stamp_ns
        if stamp_ns is not None:
            is_backward_jump = any(cloud.is_backward_jump for cloud in outcome.group.clouds[:1])
            self._advance_time(stamp_ns, is_backward_jump=is_backward_jump)
        statuses = messages.make_diagnostics(self._time_ns, outcome.statuses, outcome.cloud_values)
        self._pending_messages += [*scan_messages, (topics.DIAGNOSTICS, lambda: statuses)]
        if stamp_ns is not None:  # otherwise the messages wait for a scan that has one
            self.write_messages([])
        measures, problems = self.summary.add(record)
        for name, line in run_files.format_lines(record, measures).items():
            if self._files[name].write(data := line.encode()) != len(data):
                raise OSError(errno.ENOSPC, "No space left on device", str(self._directory / name))
        self._file_sizes = {name: _get_size(self._directory / name) for name in LINE_FILES}
        self.sampler.add(record, measures)
        for problem in problems:
            _logger.warning("%s, scan %d: %s", self.summary.source, scan_index, problem)

    def _advance_time(self, stamp_ns: int, *, is_backward_jump: bool) -> None:
        """A bag is played in order of time, so its time continues where the stamps jump back."""
        time_ns = stamp_ns + self._time_offset_ns
        if is_backward_jump or (
            time_ns > self._time_ns and not is_continuous(self._time_ns, time_ns)
        ):
            self._time_offset_ns = max(self._time_ns + DEFAULT_PERIOD_NS - stamp_ns, 0)
        self._time_ns = max(self._time_ns, stamp_ns + self._time_offset_ns)

    def _require_disk_space(self, outcome: ScanOutcome) -> None:
        scan_count = min(self.summary.scan_count, _RESERVE.max_scan_count)
        required_bytes = _RESERVE.fixed_bytes + _RESERVE.bytes_per_scan * scan_count
        if outcome.cloud and self._records_clouds:
            required_bytes += _RESERVE.cloud_size_factor * outcome.cloud.points.nbytes
        if shutil.disk_usage(self._directory).free < required_bytes:
            message = "No space left on device. Free some, and repeat the command to resume"
            raise OSError(errno.ENOSPC, message, str(self._directory))

    def write_messages(self, new_messages: Iterable[LazyMessage]) -> None:
        """Write the pending messages, and then `new_messages`, to the bag."""
        all_messages, self._pending_messages = [*self._pending_messages, *new_messages], []
        for topic, make_message in all_messages:
            if self._records_clouds or topic not in _CLOUD_TOPICS:
                message, time_ns = make_message(), self._time_ns
                if topic in (topics.FUSED_ODOMETRY, topics.TF):  # these also occur between scans
                    stamp = message.get("transforms", [message])[0]["header"]["stamp"]
                    stamp_ns = stamp["sec"] * 10**9 + stamp["nanosec"]
                    time_ns = min(stamp_ns + self._time_offset_ns, time_ns)
                self._written_ns = max(self._written_ns, time_ns)
                self._bag.write(topic, self._written_ns, message)

    def write_checkpoint(self, snapshot: bytes) -> None:
        """Close the bag's current split, and store every file's checksum with `snapshot`."""
        self.write_messages([])
        self._bag.close_split()
        bag_files = (f"{BAG}/{name}" for name in self._bag.files)
        bag_sizes = {name: _get_size(self._directory / name) for name in bag_files}
        sizes = self._file_sizes | bag_sizes
        self._checksums = extend_checksums(self._directory, self._checksums, sizes)
        progress = {
            "scans": self.summary.scan_count,
            "time_ns": self._time_ns,
            "bag": self._bag.metadata,
            "files": self._checksums,
        }
        self._write_archive(progress, snapshot)

    def _write_archive(self, progress: dict[str, Any], snapshot: bytes) -> None:
        with write_atomically(self._directory / CHECKPOINT) as file, ZipFile(file, "w") as archive:
            archive.writestr(_PROGRESS_FILE, json.dumps({"identity": self._identity, **progress}))
            archive.writestr(_SNAPSHOT_FILE, snapshot)

    def close(self, *, suppress_errors: bool) -> None:
        """Finalize the files. `suppress_errors` keeps an OSError from masking an earlier error."""
        with suppress(OSError) if suppress_errors else nullcontext():
            self._truncate_line_files()
            self._bag.close_split()

    def release_lock(self) -> None:
        for file in self._files.values():
            file.close()


def _get_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _make_scan_record(outcome: ScanOutcome) -> ScanRecord:
    cloud, job = outcome.cloud, outcome.job
    stamp_ns, frame = (cloud.stamp_ns, cloud.frame) if cloud else outcome.group.header or (None, "")
    record = ScanRecord(stamp_ns, frame)
    record.problems, record.is_used = outcome.problems, job is not None
    if cloud is None or job is None:
        return record
    record.xyz = cloud.scan.xyz
    durations_ms = {stage: 1e3 * seconds for stage, seconds in job.seconds.items()}
    # "all" estimates the nodes' latency, where the detector overlaps the other two stages.
    foreground_ms = durations_ms.get("segmenter", 0) + durations_ms.get("localizer", 0)
    overlap_ms = min(durations_ms.get("detector", 0), foreground_ms)
    record.milliseconds = durations_ms | {"all": sum(durations_ms.values()) - overlap_ms}
    if job.labels:
        record.labels = PointLabels.from_labels(job.labels)
    if job.boxes is not None and outcome.has_published_boxes:
        record.boxes, record.output = to_box_list(job.boxes), outcome.output
    record.scene = Scene.from_result(job.result, cloud.scan, job.context.lidars)
    record.odometry = job.odometry.pose if job.odometry else None
    if fix := job.fix:
        record.state, record.pose, record.map_overlap = fix.state, fix.transform, fix.overlap
    return record
