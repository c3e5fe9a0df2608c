"""The simulated trials in the registrar's model card. Arguments are trial names; default: all."""

from __future__ import annotations

import resource
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
from pyproj import Proj

import pt3_perception as pt3
from pt3_perception.core.context import GnssFix
from pt3_perception.core.poses import (
    compute_pose_distance,
    invert_transform,
    make_yaw_transform,
    to_rotation_vector,
    transform_points,
)
from pt3_perception.io.clouds.files import write_pcd
from pt3_perception.localization.maps import map_format
from pt3_perception.localization.maps.georeference import Georeference, Projection
from pt3_perception.ops.downsampling import voxel_downsample
from pt3_perception.simulation.drive import SimulatedFrame, simulate_scans
from pt3_perception.simulation.indoors import Warehouse
from pt3_perception.simulation.sensor import Sensor
from pt3_perception.simulation.street import Street

MAPPING_SENSOR = Sensor(beams=48, columns=900, lowest=-22, highest=14, max_range=60)
QUERY_SENSOR = Sensor(beams=32, columns=1200, lowest=-20, highest=8, height=1.5)
WIDE_ANGLE_SENSOR = Sensor(beams=32, columns=900, lowest=-22, highest=22, height=0.6)
SCAN_INDEX_OFFSET = 50  # so that the traffic differs from that in the map
TOWN_PROJECTION = Proj(proj="tmerc", lat_0=49.0, lon_0=8.0, ellps="WGS84")
CHI_SQUARED_95 = 12.59


def write_map(frames: Iterable[SimulatedFrame], path: Path) -> Path:
    chunks = [
        voxel_downsample(transform_points(frame.pose, frame.scan.xyz), 0.2) for frame in frames
    ]
    write_pcd(path, np.concatenate(chunks))
    return path


def translate_frames(frames: Iterable[SimulatedFrame], y: float) -> Iterator[SimulatedFrame]:
    return (replace(frame, pose=make_yaw_transform(0, (0, y, 0)) @ frame.pose) for frame in frames)


def measure_cold_start(
    localizer: pt3.Localizer, frames: Iterable[SimulatedFrame], yaw: float
) -> tuple[float, float]:
    """Time (s) to the first pose, at least 0.1 s per scan, and that pose's position error (m)."""
    localizer.reset()
    elapsed, rotation = 0.0, make_yaw_transform(yaw)
    for frame in frames:
        scan = pt3.Scan(transform_points(rotation, frame.scan.xyz), None, frame.scan.stamp_ns)
        start_time = perf_counter()
        fix, elapsed = localizer(scan), elapsed + max(perf_counter() - start_time, 0.1)
        if fix.transform is not None:
            return elapsed, compute_pose_distance(fix.transform @ rotation, frame.pose)[0]
    return np.inf, np.nan


def write_town(path: Path) -> list[Street]:
    """Eight streets of 1 km, from one generator, 125 m apart."""
    streets = [Street(seed, 1000, 9, heading_amplitude=0.02) for seed in range(8)]
    chunks = (
        voxel_downsample(transform_points(frame.pose, frame.scan.xyz), 0.25)
        for i, street in enumerate(streets)
        for frame in translate_frames(
            simulate_scans(street, MAPPING_SENSOR, 10, range(0, 1000, 15)), 125 * i
        )
    )
    georeference = Georeference(Projection(49.0, 8.0), np.eye(4))
    map_format.write_map(path, chunks, map_format.MapMetadata(georeference=georeference), 2e3)
    return streets


def simulate_start(
    streets: list[Street], trial: int, rng: np.random.Generator
) -> Iterator[SimulatedFrame]:
    first_index = int(rng.integers(20, 1500))
    scan_indices = range(first_index, first_index + 20)
    frames = simulate_scans(streets[trial % 8], QUERY_SENSOR, 6, scan_indices)
    return translate_frames(frames, 125 * (trial % 8))


def run_town_trial(directory: Path) -> None:
    """Cold starts with no initial guess."""
    streets, rng = write_town(path := directory / "town.pcd"), np.random.default_rng(0)
    start_time = perf_counter()
    localizer = pt3.Localizer.load(path)
    print(f"town: prepared in {perf_counter() - start_time:.0f} s")
    results = [
        measure_cold_start(localizer, simulate_start(streets, trial, rng), rng.uniform(0, 7))
        for trial in range(24)
    ]
    seconds, errors = np.array(results).T
    print(
        f"town: {(seconds < 10).sum()} of 24 within 10 s, median {np.median(seconds):.1f} s; "
        f"maximum error {np.nanmax(errors):.2f} m"
    )


def run_elsewhere_trial(directory: Path, trial_count: int = 120) -> None:
    """False accepts of scans from other streets, at 360 and 70 degrees field of view."""
    mapping_frames = simulate_scans(Street(0, 200, 9), MAPPING_SENSOR, 10, range(0, 200, 6))
    localizer, accepted = pt3.Localizer.load(write_map(mapping_frames, directory / "street.pcd")), 0
    for seed in range(100, 100 + trial_count // 20):
        for frame in simulate_scans(Street(seed, 150, 9), QUERY_SENSOR, 10, range(0, 150, 15)):
            xyz = frame.scan.xyz
            for points in (xyz, xyz[np.abs(np.arctan2(xyz[:, 1], xyz[:, 0])) < np.radians(35)]):
                localizer.reset()
                accepted += localizer(pt3.Scan(points)).transform is not None
    print(f"elsewhere: {accepted} of {trial_count} accepted")


def run_covariance_trial(directory: Path) -> None:
    """Tracking with three sensors, in maps from a different one."""
    mahalanobis, errors = [], []
    sparse = Sensor(beams=16, lowest=-15, highest=15, noise=0.03)
    sensors = QUERY_SENSOR, sparse, QUERY_SENSOR.model_copy(update={"turning": True})
    for seed in range(20, 26):
        street = Street(seed, 150, 10)
        mapping_frames = simulate_scans(street, MAPPING_SENSOR, 12, range(0, 125, 3))
        localizer = pt3.Localizer.load(write_map(mapping_frames, directory / f"{seed}.pcd"))
        for frame in simulate_scans(
            street, sensors[seed % 3], 10, range(SCAN_INDEX_OFFSET, SCAN_INDEX_OFFSET + 40)
        ):
            fix = localizer(frame.scan)
            if fix.transform is not None and fix.covariance is not None:
                error = np.r_[
                    (fix.transform - frame.pose)[:3, 3],
                    to_rotation_vector(fix.transform @ invert_transform(frame.pose)),
                ]
                mahalanobis.append(error @ np.linalg.solve(fix.covariance, error))
                errors.append(np.linalg.norm(error[:3]))
    coverage = np.mean(np.less(mahalanobis, CHI_SQUARED_95))
    print(
        f"covariance: {coverage:.1%} of {len(errors)} in the 95% region; "
        f"maximum error {max(errors):.3f} m"
    )


def run_warehouse_trial(directory: Path) -> None:
    """Cold starts among racks that look alike."""
    warehouse, rng = Warehouse(0, 50), np.random.default_rng(0)
    mapping_drives: list[SimulatedFrame] = []
    for warehouse.sensor_offset in (-5.4, 5.4, 0.0):
        mapping_drives += simulate_scans(warehouse, WIDE_ANGLE_SENSOR, 1, range(0, 500, 25))
    localizer = pt3.Localizer.load(write_map(mapping_drives, directory / "warehouse.pcd"))
    starts = [
        simulate_scans(warehouse, WIDE_ANGLE_SENSOR, 0.7, range(first_index, first_index + 30))
        for first_index in range(7, 700, 70)
    ]
    seconds, errors = np.array(
        [measure_cold_start(localizer, frames, rng.uniform(0, 7)) for frames in starts]
    ).T
    print(
        f"warehouse: {(seconds < 10).sum()} of 10 starts; maximum error {np.nanmax(errors):.2f} m"
    )


def run_gnss_trial(directory: Path) -> None:
    """The town with a georeference. Each start has fixes of 2 m, or fixes that are 50 m wrong."""
    streets, rng = write_town(directory / "town.pcd"), np.random.default_rng(0)
    localizer = pt3.Localizer.load(directory / "town.pcd")
    for offset in (0.0, 50.0):
        scan_counts, wrong_count = [], 0
        for trial in range(16):
            localizer.reset()
            error = offset * make_yaw_transform(trial * np.pi / 4)[:2, 0]
            for scan_count, frame in enumerate(simulate_start(streets, trial, rng), 1):
                east, north = frame.pose[:2, 3] + error + rng.normal(0, 2, 2)
                longitude, latitude = TOWN_PROJECTION(east, north, inverse=True)
                gnss = GnssFix(latitude, longitude, np.nan, 4 * np.eye(3))
                pose = localizer(frame.scan, context=pt3.Context(gnss=gnss)).transform
                if pose is not None:
                    scan_counts.append(scan_count)
                    wrong_count += compute_pose_distance(pose, frame.pose)[0] > 1
                    break
        print(
            f"gnss, {offset:g} m wrong: {np.less_equal(scan_counts, 3).sum()} of 16 within three "
            f"scans, {len(scan_counts)} within 20; {wrong_count} wrong"
        )


def run_large_trial(directory: Path) -> None:
    """100 million points at UTM coordinates: one street, and translated copies at a 10 cm pitch."""
    street = Street(0, 400, 9)
    mapping_frames = simulate_scans(street, MAPPING_SENSOR, 10, range(0, 400, 4))
    points = np.concatenate([transform_points(f.pose, f.scan.xyz) for f in mapping_frames])
    point_count, rng = 0, np.random.default_rng(0)
    while point_count < 10**8:
        copy_index = point_count // len(points)
        translated = points * (1, 1 + copy_index // 4 * 0.2, 1) + (
            456_000,
            5_430_000 + 300 * (copy_index // 4),
            0,
        )
        write_pcd(directory / f"{copy_index}.pcd", translated + rng.normal(0, 0.02, points.shape))
        point_count += len(points)
    for name in ("first start", "from the cache"):
        start_time, localizer = perf_counter(), pt3.Localizer.load(directory)
        print(f"large: {point_count:,} points, {name}: {perf_counter() - start_time:.1f} s")
    frames = [
        replace(f, pose=make_yaw_transform(0, (456_000, 5_430_000, 0)) @ f.pose)
        for f in simulate_scans(street, QUERY_SENSOR, 6, range(300, 320))
    ]
    peak_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        "large: a pose after {:.1f} s, {:.2f} m off;".format(
            *measure_cold_start(localizer, frames, 1)
        ),
        f"{peak_memory:.1f} GB at most",
    )


if __name__ == "__main__":
    trials: dict[str, Callable[[Path], None]] = {
        "large": run_large_trial,
        "town": run_town_trial,
        "elsewhere": run_elsewhere_trial,
        "covariance": run_covariance_trial,
        "warehouse": run_warehouse_trial,
        "gnss": run_gnss_trial,
    }
    for name in sys.argv[1:] or trials:
        with TemporaryDirectory() as directory:
            trials[name](Path(directory))
