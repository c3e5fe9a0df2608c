"""The order of cloud files, and the stamps in their names."""

from pathlib import Path

import pytest

from pt3_perception.io.clouds.file_stamps import order_cloud_files

STAMPS_NS = [1_700_000_000_523_000_000 + index * 50_000_000 for index in range(30)]
UPTIMES_NS = [8_523_456_789 + index * 50_000_000 for index in range(40)]


@pytest.mark.parametrize(
    ("stamps_ns", "format_name"),
    [
        (STAMPS_NS, lambda sec, nanosec: f"{sec}.{nanosec:09d}.pcd"),
        (STAMPS_NS, lambda sec, nanosec: f"{sec}.{nanosec}.pcd"),
        (STAMPS_NS, lambda sec, nanosec: f"cloud_{sec}_{nanosec // 1000}.ply"),
        (STAMPS_NS, lambda sec, nanosec: f"{sec}.{nanosec:09d}".rstrip("0") + ".pcd"),
        (STAMPS_NS, lambda sec, nanosec: f"{sec}{nanosec:09d}.bin"),
        (STAMPS_NS, lambda sec, nanosec: f"{sec}{nanosec // 10**6:03d}.npy"),
        (
            STAMPS_NS,
            lambda sec, nanosec: (
                f"n015-2018-07-24-11-22-45__TOP__{sec}{nanosec // 1000:06d}.pcd.bin"
            ),
        ),
        (STAMPS_NS, lambda sec, nanosec: f"2023-11-14-22-13-{sec % 60}-{nanosec // 10**6:03d}.pcd"),
        (UPTIMES_NS, lambda sec, nanosec: f"{sec}.{nanosec}.pcd"),
    ],
)
def test_stamps_in_names_give_the_order(stamps_ns, format_name):
    files = [Path(format_name(*divmod(stamp_ns, 10**9))) for stamp_ns in stamps_ns]
    assert order_cloud_files(sorted(files, reverse=True)) == list(
        zip(files, stamps_ns, strict=True)
    )


@pytest.mark.parametrize(
    "name_format",
    [
        "{}.pcd",
        "{:010d}.bin",
        "scan.{}.pcd",
        "3.{:06d}.pcd",
        "1700000000_{}.pcd",
        "20231114_221320_{:04d}.pcd",
    ],
)
def test_counters_give_the_order_but_no_stamps(name_format):
    files = [Path(name_format.format(index)) for index in range(1, 25)]
    assert order_cloud_files(files[::-1]) == [(file, None) for file in files]
