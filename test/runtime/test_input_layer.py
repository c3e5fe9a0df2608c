"""Stamps, frozen drivers, partial sweeps and the synchronization of several LiDARs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pt3_perception as pt3
from pt3_perception.core.poses import make_yaw_transform, transform_points
from pt3_perception.io.clouds.cloud import Cloud, make_header
from pt3_perception.io.clouds.lazy_cloud import LazyCloud
from pt3_perception.io.config import read_config
from pt3_perception.io.ros import messages, topics
from pt3_perception.io.ros.bag_events import Event
from pt3_perception.io.ros.message_types import build_rosbags_message
from pt3_perception.io.ros.motion_buffer import MotionBuffer
from pt3_perception.runtime.inputs.layer import InputLayer
from pt3_perception.runtime.inputs.received_cloud import ReceivedCloud
from pt3_perception.runtime.inputs.scan_builder import ScanBuilder
from pt3_perception.runtime.inputs.synchronizer import CloudSynchronizer

START_NS, MS = 1_700_000_000 * 10**9, 10**6
TWO_LIDARS = {"extra_points": ["/second"]}
both_modes = pytest.mark.parametrize("is_live", [False, True])


def make_points(seed, degrees=(0, 360), count=400):
    rng = np.random.default_rng(seed)
    azimuths, ranges = np.radians(rng.uniform(*degrees, count)), rng.uniform(3, 30, count)
    return np.c_[ranges * np.cos(azimuths), ranges * np.sin(azimuths), -np.ones(count)].astype("f4")


def make_cloud_event(receive_ms, stamp_ms, lidar_index=0, xyz=None, frame=None):
    """Times are in milliseconds from START_NS. A `stamp_ms` of None is the stamp 0."""
    xyz = make_points([round(receive_ms), lidar_index]) if xyz is None else xyz
    stamp_ns = 0 if stamp_ms is None else START_NS + round(stamp_ms * MS)
    scan = pt3.Scan(xyz, None, stamp_ns, frame or f"lidar{lidar_index}")
    time_ns, cloud = START_NS + round(receive_ms * MS), Cloud.from_scan(scan)
    return Event(time_ns, topics.INPUT, LazyCloud(lidar_index, lambda: cloud, stamp_ns, time_ns))


def make_tf_event(receive_ms, stamp_ms, parent, child, pose):
    """A `stamp_ms` of None is static."""
    header = make_header(START_NS + round((stamp_ms or 0) * MS), parent)
    values = {"transforms": [messages.make_transform_stamped(header, child, pose)]}
    topic = topics.TF_STATIC if stamp_ms is None else topics.TF
    message = build_rosbags_message(topic.message_type, values)
    return Event(START_NS + round(receive_ms * MS), topic, message)


def iterate_scans(events, *, is_live=False, **settings):
    """Yield each group, and its `ScanInput` or None, with the events in order of arrival."""
    settings, buffer = read_config({"/**": settings}), MotionBuffer()
    layer, builder = InputLayer(settings, buffer, is_live=is_live), ScanBuilder(buffer)
    for group in layer.iterate_groups(sorted(events, key=lambda event: event.time_ns)):
        yield group, builder.build(group, settings) if group.clouds else None


def list_groups(events, **options):
    return [group for group, _ in iterate_scans(events, **options)]


def get_stamps_ms(groups):
    """For each group, its clouds' stamps."""
    return [[(cloud.stamp_ns - START_NS) / MS for cloud in group.clouds] for group in groups]


def make_stream(stamps_ms, period_ms=100):
    return [make_cloud_event(period_ms * i + 5, stamp) for i, stamp in enumerate(stamps_ms)]


@both_modes
@pytest.mark.parametrize("bad_ms", [380, 0, -4000, 600, 650, 2500, 9e6, None])
def test_one_bad_stamp_costs_only_its_scan(is_live, bad_ms):
    stamps_ms = [0, 100, 200, 300, 400, bad_ms, 600, 700, 800]
    groups = list_groups(make_stream(stamps_ms), is_live=is_live)
    assert get_stamps_ms(groups) == [[] if i == 5 else [100 * i] for i in range(9)]
    assert "stamp" in groups[5].error
    assert groups[5].keeps_pose
    assert not any(cloud.is_backward_jump for group in groups for cloud in group.clouds)


@pytest.mark.parametrize("bad_ms", [9e6, -9e6, None])
def test_recording_skips_a_bad_first_stamp(bad_ms):
    groups = list_groups(make_stream([bad_ms, 100, 200, 300]))
    assert get_stamps_ms(groups) == [[], [100], [200], [300]]


@both_modes
@pytest.mark.parametrize("jump_ms", [-500, -60_000, 800, 3.6e6])
def test_clock_jump_loses_no_scan(is_live, jump_ms):
    stamps_ms = [100 * i + jump_ms * (i >= 6) for i in range(10)]
    groups = list_groups(make_stream(stamps_ms), is_live=is_live)
    assert get_stamps_ms(groups) == [[stamp] for stamp in stamps_ms]
    jumps = [i for i, group in enumerate(groups) if group.clouds[0].is_backward_jump]
    assert jumps == [6] * (jump_ms < 0)


@both_modes
def test_zero_stamps_become_receive_times(is_live):
    scans = list(iterate_scans(make_stream([None] * 5, period_ms=200), is_live=is_live))
    assert [scan.cloud.stamp_ns for _, scan in scans] == [
        START_NS + (200 * i + 5) * MS for i in range(5)
    ]
    assert all("receive times" in scan.warnings[0] for _, scan in scans)


def test_constant_stamp_advances_by_receive_time():
    groups = list_groups(make_stream([0] * 4, period_ms=200))
    assert get_stamps_ms(groups) == [[0], [200], [400], [600]]


@pytest.mark.parametrize("is_restamped", [False, True])
def test_frozen_driver_is_an_error_and_times_out(is_restamped):
    events = make_stream([0, 100, 200, 300])
    xyz = events[-1].message.read().scan.xyz
    events += [
        make_cloud_event(ms + 5, ms if is_restamped else 300, xyz=xyz)
        for ms in range(400, 1000, 100)
    ]
    groups = list_groups([*events, make_cloud_event(1005, 1000)])
    assert all("frozen" in group.error for group in groups[4:10])
    assert [group.keeps_pose for group in groups[4:10]] == [True] * 3 + [False] * 3
    assert get_stamps_ms(groups[10:]) == [[1000]]
    allowed_groups = list_groups(events, allow_identical_clouds=True)
    assert sum(bool(group.clouds) for group in allowed_groups) == (10 if is_restamped else 4)


def test_silence_and_old_scans_are_reported():
    times_ms = [(5, 0), (105, 100), (205, 200), (1205, 1200), (1305, 1300), (2000, 1400)]
    groups = list_groups([make_cloud_event(*times) for times in times_ms])
    assert [group.preceding_silence for group in groups] == [0, 0, 0, 1.0, 0, 0]
    assert [group.error for group in groups[:5]] == [""] * 5
    assert "0.6 s old" in groups[5].error
    assert not any(
        group.errors
        for group in list_groups([make_cloud_event(*t) for t in times_ms], input_timeout=2)
    )


@both_modes
@pytest.mark.parametrize(("part_count", "view"), [(2, 360), (3, 360), (6, 360), (2, 200)])
def test_partial_clouds_are_joined_into_sweeps(is_live, part_count, view):
    width, part_ms = view / part_count, 100 / part_count
    starts = [i % part_count * width for i in range(4 * part_count)]
    events = [
        make_cloud_event(i * part_ms, i * part_ms, xyz=make_points(i, (start, start + width)))
        for i, start in enumerate(starts)
    ]
    scans = [scan.cloud.scan for _, scan in iterate_scans(events, is_live=is_live)]
    assert [len(scan) for scan in scans] == [400 * part_count] * 4
    assert [scan.stamp_ns for scan in scans] == [START_NS + 100 * MS * i for i in range(4)]
    np.testing.assert_allclose(
        scans[2].time[::400], np.arange(part_count) * part_ms / 1e3, atol=1e-6
    )


def test_narrow_sensor_is_not_joined_or_delayed():
    events = [make_cloud_event(100 * i, 100 * i, xyz=make_points(i, (-35, 35))) for i in range(5)]
    groups = list_groups(events, is_live=True)
    assert get_stamps_ms(groups) == [[100 * i] for i in range(5)]
    assert [group.wait for group in groups[1:]] == [0] * 4


def make_mounting_event():
    return make_tf_event(-1, None, "lidar0", "lidar1", make_yaw_transform(3, (-2, 0, 0)))


@given(
    st.sampled_from([(100, 0), (100, -30), (100, 40), (50, 0)]),
    st.lists(st.floats(0, 1), min_size=24, max_size=24),
    st.booleans(),
)
def test_any_arrival_order_within_the_timeout_gives_identical_scans(timing, fractions, is_live):
    period_ms, offset_ms = timing
    max_delay_ms = min(99 - abs(offset_ms), period_ms - 1)

    def run(delays_ms):
        delays_ms, events = iter(delays_ms), [make_mounting_event()]
        events += [make_tf_event(-1, ms, "odom", "lidar0", np.eye(4)) for ms in (-period_ms, -1)]
        for index in range(8):
            ms = index * period_ms
            for lidar, stamp_ms in enumerate((ms, ms + offset_ms)):
                xyz = make_points([index, lidar])
                events.append(make_cloud_event(stamp_ms + next(delays_ms), stamp_ms, lidar, xyz))
            tf_ms, pose = ms + max(offset_ms, 0), make_yaw_transform(index**2 / 99, (index, 0, 0))
            events.append(make_tf_event(tf_ms + next(delays_ms), tf_ms, "odom", "lidar0", pose))
        return list(iterate_scans(events, is_live=is_live, **TWO_LIDARS))

    expected, actual = run([0] * 24), run([fraction * max_delay_ms for fraction in fractions])
    assert get_stamps_ms(group for group, _ in actual) == [
        [i * period_ms, i * period_ms + offset_ms] for i in range(8)
    ]
    for (_, first), (group, second) in zip(expected, actual, strict=True):
        assert first.cloud.points.tobytes() == second.cloud.points.tobytes()
        np.testing.assert_array_equal(first.context.motion, second.context.motion)
        assert not second.warnings
        assert group.wait <= 0.1 or not is_live


def make_two_lidar_events(first_indices, second_indices):
    return [
        make_mounting_event(),
        *(make_cloud_event(100 * i + 5, 100 * i) for i in first_indices),
        *(make_cloud_event(100 * i + 6, 100 * i, 1) for i in second_indices),
    ]


def test_lost_or_late_sweep_is_never_replaced_by_a_stale_one():
    events = make_two_lidar_events(range(12), [0, 1, 2, 4, 5])
    scans = list(iterate_scans(events, is_live=True, **TWO_LIDARS))
    assert get_stamps_ms(group for group, _ in scans) == [
        [100 * i] * (2 if i in (0, 1, 2, 4, 5) else 1) for i in range(12)
    ]
    assert "/second is left out" in scans[3][1].warnings[0]
    assert [lidar.is_missing for lidar in scans[3][1].context.lidars] == [False, True]
    assert "silent" in scans[-1][1].warnings[0]
    assert scans[-1][0].wait == 0
    assert not scans[3][0].error
    assert "/second has sent no usable cloud" in scans[-1][0].error


@both_modes
def test_second_lidar_takes_over_and_hands_back(is_live):
    events = make_two_lidar_events([0, 1, 2, 3, 10, 11, 12], range(13))
    scans = list(iterate_scans(events, is_live=is_live, **TWO_LIDARS))
    assert get_stamps_ms(group for group, _ in scans) == [
        [100 * i] * (1 if 4 <= i < 10 else 2) for i in range(13)
    ]
    assert {scan.cloud.frame for _, scan in scans} == {"lidar0"}


def test_lidars_are_paired_after_a_common_pause():
    indices = [0, 1, 2, 3, 20, 21]
    events = make_two_lidar_events(indices, [])
    events += [make_cloud_event(100 * i + 4, 100 * i, 1) for i in indices]
    groups = list_groups(events, is_live=True, **TWO_LIDARS)
    assert get_stamps_ms(groups) == [[100 * i] * 2 for i in indices]


def test_frozen_first_lidar_leaves_the_second_in_use():
    events = make_two_lidar_events(range(4), range(10))
    frozen_xyz = events[4].message.read().scan.xyz
    events += [make_cloud_event(100 * i + 5, 300, xyz=frozen_xyz) for i in range(4, 10)]
    scans = list(iterate_scans(events, **TWO_LIDARS))
    assert get_stamps_ms(group for group, _ in scans[4:]) == [[100 * i] for i in range(4, 10)]
    assert all(
        "the first LiDAR is left out: the driver is frozen" in s.warnings[0] for _, s in scans[4:]
    )


def test_slower_lidar_contributes_its_nearest_sweep():
    events = make_two_lidar_events(range(9), range(0, 9, 2))
    stamps_ms = get_stamps_ms(list_groups(events, **TWO_LIDARS))
    assert stamps_ms[3:] == [[100 * i, 100 * (i - i % 2)] for i in range(3, 9)]


@pytest.mark.parametrize(
    ("world_frame", "links", "expected_frame"),
    [
        ("odom", [("base_link", "velodyne")], "velodyne"),
        ("robot/odom", [("robot/base_link", "robot/imu")], "robot/base_link"),
        ("camera_init", [("body", "imu")], "body"),
    ],
)
def test_cloud_in_a_world_frame_is_moved_to_its_sensor(world_frame, links, expected_frame):
    (robot_frame, child_frame), xyz = links[0], make_points(0)
    mounting, pose = make_yaw_transform(1, (1, 0, 2)), make_yaw_transform(2, (40, 5, 0))
    world_from_sensor = pose @ mounting if expected_frame == child_frame else pose
    events = [
        make_tf_event(0, None, robot_frame, child_frame, mounting),
        make_cloud_event(1, 0, xyz=transform_points(world_from_sensor, xyz), frame=world_frame),
        make_tf_event(2, 0, world_frame, robot_frame, pose),
    ]
    ((_, scan),) = iterate_scans(events)
    assert scan.cloud.frame == expected_frame
    np.testing.assert_allclose(scan.cloud.scan.xyz, xyz, atol=1e-4)


def test_cloud_in_the_base_frame_gets_its_sensor_origin_and_height():
    events = [
        make_tf_event(0, None, "base_footprint", "base_link", make_yaw_transform(0, (0, 0, 0.3))),
        make_tf_event(0, None, "base_link", "os_sensor", make_yaw_transform(1, (1, 0, 1.5))),
        make_cloud_event(1, 0, frame="base_link"),
    ]
    ((_, scan),) = iterate_scans(events)
    assert scan.cloud.frame == "base_link"
    np.testing.assert_allclose(scan.cloud.scan.origin, (1, 0, 1.5))
    assert scan.context.height == pytest.approx(1.8)
    ((_, scan),) = iterate_scans(events, sensor_height=0.3)
    assert not scan.cloud.scan.origin.any()


def test_idle_odometry_publisher_no_longer_owns_odom():
    events = [make_tf_event(100 * i, 100 * i, "odom", "lidar0", np.eye(4)) for i in range(5)]
    events += make_stream(range(0, 5000, 100))
    is_external = [scan.sensor_frames.has_external_odom for _, scan in iterate_scans(events)]
    assert all(is_external[:30])
    assert not any(is_external[36:])


def test_undecodable_cloud_keeps_its_position_in_the_stream():
    def raise_error():
        raise pt3.InputError("the message is corrupt")

    events = make_stream(range(0, 500, 100))
    events[3] = events[3]._replace(message=events[3].message._replace(read=raise_error))
    groups = list_groups(events)
    assert get_stamps_ms(groups) == [[0], [100], [200], [], [400]]
    assert (groups[3].error, groups[3].keeps_pose) == ("the message is corrupt", False)


@both_modes
@pytest.mark.parametrize("lidar_count", [1, 2])
def test_isolated_random_faults_cost_only_their_scans(is_live, lidar_count):
    """Every scan has the right stamp, and holds each cloud that had no fault."""
    rng, events, healthy_keys = np.random.default_rng(lidar_count), [make_mounting_event()], set()
    for index, lidar in np.ndindex(200, lidar_count):
        ms, xyz = 100 * index, make_points([index, lidar], count=100)
        faults = [
            (ms - 130, xyz),
            (ms + 9e5, xyz),
            (None, xyz),
            (ms, xyz[:0]),
            (ms + 450, xyz),
            None,
        ]
        is_faulty = index % 5 == 4 and rng.random() < 0.7
        if not is_faulty:
            healthy_keys.add((ms, lidar))
        if message := faults[rng.integers(len(faults))] if is_faulty else (ms, xyz):
            events.append(make_cloud_event(ms + rng.uniform(5, 35), message[0], lidar, message[1]))
    settings = TWO_LIDARS if lidar_count == 2 else {}
    groups = [group for group in list_groups(events, is_live=is_live, **settings) if group.clouds]
    stamps_ms = get_stamps_ms(groups)
    assert all(len(set(stamps)) == 1 for stamps in stamps_ms)
    assert (np.diff([stamps[0] for stamps in stamps_ms]) > 0).all()
    used_keys = {
        (stamps[0], cloud.lidar_index)
        for stamps, group in zip(stamps_ms, groups, strict=True)
        for cloud in group.clouds
    }
    assert {key for key in used_keys if key[0] < 19_900} <= healthy_keys
    # A sweep of the second LiDAR is unused if the first one's for that scan was lost.
    assert all(lidar and (ms, 0) not in healthy_keys for ms, lidar in healthy_keys - used_keys)


def test_lone_second_cloud_after_a_common_pause_is_released():
    synchronizer, stamps_ms = CloudSynchronizer(2, 100 * MS, lambda _: True), []
    arrivals = [*((100 * i, 100 * i, lidar) for i in range(5) for lidar in (0, 1)), (900, 500, 1)]
    for arrival_ms, stamp_ms, lidar_index in arrivals:
        event = make_cloud_event(arrival_ms, stamp_ms, lidar_index)
        synchronizer.add_cloud(ReceivedCloud.decode(event.message, event.time_ns))
        stamps_ms += get_stamps_ms(synchronizer.poll(event.time_ns))
    stamps_ms += get_stamps_ms(synchronizer.poll(START_NS + 2000 * MS))
    assert stamps_ms == [*([100 * i] * 2 for i in range(5)), [500]]
