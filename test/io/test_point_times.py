"""Per-point times, through `Scan` and through a PointCloud2; and arrays passed as scans."""

from dataclasses import replace

import numpy as np
import pytest

import pt3_perception as pt3
from pt3_perception.core.scan import to_scan
from pt3_perception.io.clouds.cloud import Cloud
from pt3_perception.io.ros import topics
from pt3_perception.io.ros.message_types import build_rosbags_message

STAMP_NS = 1_714_506_077_250_967_979
SECONDS = np.linspace(0, 0.1, 5000)
NANOSECONDS = (SECONDS * 1e9).astype("i8")
XYZ = np.ones((len(SECONDS), 3), "f4")


def build_directly(values, stamp_ns=STAMP_NS):
    return pt3.Scan(XYZ, stamp_ns=stamp_ns, time=values)


def build_from_message(values, stamp_ns=STAMP_NS):
    cloud = Cloud.from_columns(dict(zip("xyzt", [*XYZ.T, values], strict=True)), stamp_ns)
    message = build_rosbags_message(topics.INPUT.message_type, cloud.to_message())
    return Cloud.from_message(message).scan


each_entry_point = pytest.mark.parametrize("build", [build_directly, build_from_message])


@each_entry_point
@pytest.mark.parametrize("outlier_count", [0, 3, 150])
@pytest.mark.parametrize(
    ("values", "stamp_ns", "start"),
    [
        ((SECONDS - 0.1).astype("f4"), STAMP_NS, -0.1),
        (SECONDS * 1e3 - 50, STAMP_NS, -0.05),
        (NANOSECONDS.astype("u4"), STAMP_NS, 0),
        ((NANOSECONDS - 10**8).astype("i4"), STAMP_NS, -0.1),
        ((STAMP_NS + NANOSECONDS).astype("u8"), STAMP_NS, 0),
        (STAMP_NS + NANOSECONDS - 10**8, STAMP_NS, -0.1),
        ((STAMP_NS + NANOSECONDS) // 1000, STAMP_NS, 0),
        (STAMP_NS / 1e9 + SECONDS, STAMP_NS, 0),
        (STAMP_NS / 1e9 + SECONDS, 0, 0),
        (0.3 + SECONDS, 4 * 10**8, -0.1),
        (SECONDS, 10**8, 0),
    ],
)
def test_times_become_seconds_from_the_stamp(build, values, stamp_ns, start, outlier_count):
    values, rng = values.copy(), np.random.default_rng(0)
    span = values[-1] - values[0]
    outliers = [
        values[-1] + 3 * span,
        values[-1] + 15 * span,
        np.nan if span % 1 else values[-1] + 4 * span,
    ]
    values[rng.choice(len(values), outlier_count)] = np.resize(outliers, outlier_count)
    scan = build(values, stamp_ns)
    times, problem = scan.select_deskew_times(0.1)
    assert not problem
    np.testing.assert_allclose(times, SECONDS + start, atol=1e-4)
    np.testing.assert_array_equal(replace(scan).time, times)


@each_entry_point
def test_zeros_among_absolute_times_are_replaced(build):
    values = (STAMP_NS + NANOSECONDS).astype("u8")
    values[::100] = 0
    np.testing.assert_allclose(build(values).time, SECONDS, atol=1e-4)


@each_entry_point
def test_blocked_sector_is_not_an_outlier(build):
    seconds = np.where(SECONDS < 0.08, SECONDS / 8, SECONDS)
    np.testing.assert_allclose(build(seconds).time, seconds, atol=1e-7)


@each_entry_point
@pytest.mark.parametrize(
    "values",
    [
        (STAMP_NS / 1e9 + SECONDS).astype("f4"),
        (SECONDS + 3599.95) % 3600,
        np.where(np.arange(len(SECONDS)) % 3, SECONDS, 100),
        np.full(len(SECONDS), np.nan),
        STAMP_NS / 1e9 + 300 * SECONDS,
        SECONDS * 10,
    ],
    ids=["float32", "wrapped", "outliers", "nan", "30 s", "normalized"],
)
def test_unusable_times_give_a_reason(build, values):
    times, problem = build(values).select_deskew_times(0.1)
    assert times is None
    assert problem


@each_entry_point
@pytest.mark.parametrize(("sweep_count", "period"), [(2, 0.1), (10, 0.05), (10, 0.1), (3, 0.5)])
def test_merged_sweeps_keep_their_ages_and_are_not_deskewed(build, sweep_count, period):
    ages = (np.arange(len(XYZ)) * sweep_count // len(XYZ) * period).astype("f4")
    scan = build(-ages)
    np.testing.assert_array_equal(scan.time, -ages)
    assert scan.select_deskew_times(0.1) == (
        None,
        "the per-point times are the ages of merged sweeps",
    )


def test_merged_sweeps_may_keep_their_own_point_times():
    seconds = SECONDS - np.arange(len(XYZ)) % 3 * 0.5
    scan = build_directly(seconds)
    np.testing.assert_allclose(scan.time, seconds, atol=1e-6)
    assert "scan periods" in scan.select_deskew_times(0.1)[1]


def test_scan_accepts_zeros_and_numpy_time_types():
    scan = build_directly(np.zeros(len(XYZ)))
    assert (scan.time.tolist(), scan.select_deskew_times(0.1)) == ([0] * len(XYZ), (None, ""))
    for values in NANOSECONDS.astype("m8[ns]"), (STAMP_NS + NANOSECONDS).astype("M8[ns]"):
        np.testing.assert_allclose(build_directly(values).time, SECONDS, atol=1e-6)


def test_array_converts_to_a_scan():
    rows = np.arange(8.0).reshape(2, 4)
    assert to_scan(rows).intensity.tolist() == [3, 7]
    assert to_scan(rows[:, :3]).xyz.tolist() == rows[:, :3].tolist()
    for value in (np.zeros((9, 5)), np.zeros(3), None, "scan.pcd", {}, np.zeros(9, "f4,f4,f4")):
        with pytest.raises(pt3.InputError, match=r"expected a pt3\.Scan"):
            to_scan(value)
