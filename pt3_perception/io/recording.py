"""A bag, cloud file or directory of cloud files as one stream of clouds and motion messages."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pt3_perception.core.errors import InputError
from pt3_perception.core.scan import Scan
from pt3_perception.core.settings.inputs import FrameSettings
from pt3_perception.io.bags.reader import is_bag, open_bag
from pt3_perception.io.clouds.cloud import Cloud
from pt3_perception.io.clouds.file_stamps import order_cloud_files
from pt3_perception.io.clouds.files import find_cloud_files, read_cloud
from pt3_perception.io.clouds.lazy_cloud import LazyCloud
from pt3_perception.io.ros import topics
from pt3_perception.io.ros.bag_events import BagEvents, Event
from pt3_perception.io.ros.input_topics import DISABLED, MotionTopics
from pt3_perception.io.ros.motion_buffer import MotionBuffer

FILE_PERIOD_NS = 10**8
"""The stamp interval that is assigned to cloud files with no stamps in their names or headers."""
_DEFAULT_FRAME_SETTINGS, _AUTOMATIC_TOPICS = FrameSettings(), MotionTopics()


@dataclass(frozen=True)
class Recording:
    """A single-pass stream of events. `scan_count` counts the first LiDAR's clouds."""

    scan_count: int
    events: Iterator[Event]
    motion_topics: tuple[str, ...] = ()
    """The selected wheel odometry, IMU and GNSS topics."""
    has_invented_stamps: bool = False
    """Whether the stamps are multiples of `FILE_PERIOD_NS`, for lack of real ones."""
    problems: Sequence[str] = ()
    """How the recording is incomplete, if it is."""

    @classmethod
    def from_scans(cls, scans: Iterable[Scan], scan_count: int) -> Recording:
        clouds = (LazyCloud(0, partial(Cloud.from_scan, scan), scan.stamp_ns) for scan in scans)
        return cls(scan_count, (Event(cloud.stamp_ns, topics.INPUT, cloud) for cloud in clouds))

    def iterate_clouds(self, motion_buffer: MotionBuffer | None = None) -> Iterator[LazyCloud]:
        """Yield the first LiDAR's clouds as recorded. An invalid one raises only when it is read.

        The motion messages before each are added to `motion_buffer`.
        """
        for _, topic, message in self.events:
            if topic == topics.INPUT and not message.lidar_index:
                yield message
            elif topic != topics.INPUT and motion_buffer:
                motion_buffer.add_message(topic, message)


@contextmanager
def open_recording(
    path: str | Path,
    topic: str | None = None,
    settings: FrameSettings = _DEFAULT_FRAME_SETTINGS,
    motion_topics: MotionTopics | None = _AUTOMATIC_TOPICS,
) -> Iterator[Recording]:
    """Open a bag or cloud files. With `motion_topics` None, only the clouds are read.

    Raises InputError if `settings` or `motion_topics` name a topic that the recording lacks.
    """
    path = Path(path).expanduser()
    if is_bag(path):
        with open_bag(path) as bag:
            events = BagEvents(bag, topic, settings, motion_topics)
            yield Recording(
                events.scan_count, iter(events), events.motion_topics, problems=bag.problems
            )
        return
    files = order_cloud_files(find_cloud_files(path))
    requested = motion_topics or _AUTOMATIC_TOPICS
    options = {
        "extra_points": settings.extra_points,
        "--imu": requested.imu,
        "--odom": requested.odom,
    }
    for name, value in options.items():
        if value and value != DISABLED:
            raise InputError(f"{name} requires a bag, but {path} is cloud files, with no topics")
    stamps_ns = [
        index * FILE_PERIOD_NS if stamp_ns is None else stamp_ns
        for index, (_, stamp_ns) in enumerate(files)
    ]
    file_events = (
        Event(stamp_ns, topics.INPUT, LazyCloud(0, partial(_read_file, file, stamp_ns), stamp_ns))
        for (file, _), stamp_ns in zip(files, stamps_ns, strict=True)
    )
    first_file, first_stamp_ns = files[0]
    has_headers = first_file.suffix.lower() == ".cdr"
    yield Recording(len(files), file_events, (), first_stamp_ns is None and not has_headers)


def read_scans(path: str | Path, topic: str | None = None) -> Iterator[Scan]:
    """Yield one topic's or one directory's scans as recorded. `read_recording` also applies TF."""
    with open_recording(path, topic, motion_topics=None) as recording:
        for lazy_cloud in recording.iterate_clouds():
            yield lazy_cloud.read().scan


def _read_file(file: Path, stamp_ns: int) -> Cloud:
    cloud = read_cloud(file).to_sensor_frame()
    return replace(cloud, stamp_ns=cloud.stamp_ns or stamp_ns)
