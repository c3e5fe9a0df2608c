"""Tracking and registration on a drive, compared with KISS-ICP, small_gicp and KISS-Matcher."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import torch

from pt3_perception.benchmarks.timing import ResultRow
from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import (
    compute_pose_distance,
    invert_transform,
    make_yaw_transform,
    transform_points,
)
from pt3_perception.core.scan import Scan
from pt3_perception.evaluation.metrics.poses import compute_drift
from pt3_perception.io.clouds.files import write_pcd
from pt3_perception.io.datasets.index import estimate_beam_indices
from pt3_perception.localization.localizer import Localizer
from pt3_perception.localization.registration.registrar import Registrar


@dataclass(frozen=True)
class _RegistrationProtocol:
    pair_count: int = 12
    """Pairs per case, spread evenly over the drive."""
    max_translation_error: float = 2.0
    """Meters. With the next, the usual success criterion for global registration on KITTI."""
    max_rotation_error: float = 5.0
    """Degrees."""
    peer_voxel_size: float = 0.3
    """Meters: the resolution that KISS-Matcher is configured with."""


_PROTOCOL = _RegistrationProtocol()
_FULL_VIEW, _SPARSE_VIEW, _NARROW_VIEW = "whole", "a quarter of the beams", "70 degrees"
_CASES = (  # the source scan's view, and the meters between the scans
    *((_FULL_VIEW, distance) for distance in (10, 20, 30, 40, 50)),
    *((view, distance) for view in (_SPARSE_VIEW, _NARROW_VIEW) for distance in (10, 20)),
)
_MAP_CASE = "ours, in a map of every fifth scan"
_PoseEstimator = Callable[[Scan], Array | None]


def benchmark_localization(scans: Sequence[Scan], truth: Array) -> Iterator[tuple[str, ResultRow]]:
    """`truth` is (N, 4, 4). torch gets one thread; the peers' pools follow OMP_NUM_THREADS and
    the process's CPU affinity.
    """
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield from _benchmark_tracking(scans, truth)
        yield from _benchmark_registration(scans, truth)
    finally:
        torch.set_num_threads(thread_count)


def _create_kiss_icp() -> _PoseEstimator:
    from kiss_icp.config import load_config
    from kiss_icp.kiss_icp import KissICP

    config = load_config(None)
    config.data.deskew, config.registration.max_num_threads = False, 1
    odometry = KissICP(config)

    def estimate_pose(scan: Scan) -> Array:
        odometry.register_frame(scan.xyz[scan.valid].astype(np.float64), np.empty(0))
        return np.array(odometry.last_pose)

    return estimate_pose


def _create_small_gicp(voxel_size: float) -> _PoseEstimator:
    """`voxel_size` (m) is that of the map; scans are downsampled to half of it."""
    import small_gicp

    voxel_map, poses = small_gicp.GaussianVoxelMap(voxel_size), [np.eye(4)] * 2

    def estimate_pose(scan: Scan) -> Array:
        cloud, _ = small_gicp.preprocess_points(
            scan.xyz[scan.valid].astype(np.float64), voxel_size / 2
        )
        pose = poses[-1] @ np.linalg.inv(poses[-2]) @ poses[-1]  # constant velocity
        if voxel_map.size():
            pose = small_gicp.align(voxel_map, cloud, pose).T_target_source
        poses.append(pose)
        voxel_map.insert(cloud, pose)
        return poses[-1]

    return estimate_pose


def _benchmark_tracking(scans: Sequence[Scan], truth: Array) -> Iterator[tuple[str, ResultRow]]:
    with TemporaryDirectory() as directory:
        map_clouds = [
            transform_points(pose, scan.xyz[scan.valid])
            for scan, pose in zip(scans[::5], truth[::5], strict=True)
        ]
        write_pcd(path := Path(directory) / "map.pcd", np.concatenate(map_clouds))
        mapless_localizer, map_localizer = Localizer.load(), Localizer.load(path)
    estimators: dict[str, _PoseEstimator] = {
        "ours, with no map": lambda scan: mapless_localizer(scan).transform,
        _MAP_CASE: lambda scan: map_localizer(scan).transform,
    }
    if find_spec("kiss_icp"):
        estimators["KISS-ICP"] = _create_kiss_icp()
    if find_spec("small_gicp"):
        estimators["small_gicp"] = _create_small_gicp(1.0)
        estimators["small_gicp, a 0.5 m map"] = _create_small_gicp(0.5)
    poses = {name: np.full((len(scans), 4, 4), np.nan) for name in estimators}
    seconds = {name: np.empty(len(scans)) for name in estimators}
    for index, scan in enumerate(scans):  # interleaved, so that background load affects all
        for name, estimate_pose in estimators.items():
            start, pose = perf_counter(), estimate_pose(scan)
            poses[name][index], seconds[name][index] = pose, perf_counter() - start
    for name in estimators:
        if name == _MAP_CASE:
            errors = np.linalg.norm((poses[name] - truth)[:, :3, 3], axis=1)
        else:
            errors = compute_drift(poses[name], truth)
        row = {
            "median (ms)": 1e3 * np.median(seconds[name]),
            "mean (ms)": 1e3 * seconds[name][len(scans) // 20 :].mean(),
            "worst error (m)": np.nanmax(errors),
            "poses": int(np.isfinite(errors).sum()),
        }
        yield f"tracking: {name}", row


def _remove_ground(xyz: Array) -> Array:
    """Keep the points that are over 0.3 m above the lowest of their 1 m grid cell."""
    _, cell_indices = np.unique(np.floor(xyz[:, :2]) @ (1, 1e4), return_inverse=True)
    np.minimum.at(min_z := np.full(cell_indices.max() + 1, np.inf), cell_indices, xyz[:, 2])
    return np.asarray(xyz[xyz[:, 2] > min_z[cell_indices] + 0.3], np.float32)


def _register_with_kiss_matcher(source: Scan, target: Scan) -> tuple[Array, bool]:
    import kiss_matcher

    matcher = kiss_matcher.KISSMatcher(kiss_matcher.KISSMatcherConfig(_PROTOCOL.peer_voxel_size))
    solution = matcher.estimate(_remove_ground(source.xyz), _remove_ground(target.xyz))
    transform = np.eye(4)
    transform[:3, :3], transform[:3, 3] = solution.rotation, solution.translation
    return transform, solution.valid


def _restrict_view(xyz: Array, view: str) -> Array:
    if view == _FULL_VIEW:
        return xyz
    azimuth = np.arctan2(xyz[:, 1], xyz[:, 0])
    if view == _NARROW_VIEW:
        return np.asarray(xyz[np.abs(azimuth) < np.radians(35)])
    return np.asarray(xyz[estimate_beam_indices(azimuth) % 4 == 0])


def _benchmark_registration(scans: Sequence[Scan], truth: Array) -> Iterator[tuple[str, ResultRow]]:
    """For each of `_CASES`, register pairs of scans whose source has a random yaw."""
    registrar, rng = Registrar.load(), np.random.default_rng(0)

    def register_with_registrar(source: Scan, target: Scan) -> tuple[Array, bool]:
        fit = registrar(source, target)
        return fit.transform, fit.ok

    methods = {"ours": register_with_registrar}
    if find_spec("kiss_matcher"):
        methods["KISS-Matcher"] = _register_with_kiss_matcher
    distances = np.linalg.norm(truth[:, None, :3, 3] - truth[:, :3, 3], axis=2)
    max_errors = _PROTOCOL.max_translation_error, _PROTOCOL.max_rotation_error
    for view, distance in _CASES:
        candidates = np.flatnonzero(np.triu(distances).max(axis=1) > distance)
        if not len(candidates):
            continue
        trials: dict[str, list[tuple[bool, bool, float]]] = {name: [] for name in methods}
        pair_count = _PROTOCOL.pair_count
        for source_index in candidates[np.arange(pair_count) * len(candidates) // pair_count]:
            target_index = (
                source_index + (distances[source_index, source_index:] > distance).argmax()
            )
            source, target = scans[source_index], scans[target_index]
            rotation = make_yaw_transform(rng.uniform(0, 2 * np.pi))
            source_xyz = transform_points(rotation, _restrict_view(source.xyz[source.valid], view))
            pair = Scan(source_xyz), Scan(target.xyz[target.valid])
            target_from_source = invert_transform(truth[target_index]) @ truth[source_index]
            expected = target_from_source @ invert_transform(rotation)
            for name, register in methods.items():
                start, (actual, is_accepted) = perf_counter(), register(*pair)
                is_correct = bool(
                    np.less(compute_pose_distance(actual, expected), max_errors).all()
                )
                trials[name].append((is_correct, is_accepted, perf_counter() - start))
        for name, rows in trials.items():
            row = {
                "pairs": len(rows),
                "right": sum(correct for correct, _, _ in rows),
                "right and claimed": sum(correct and accepted for correct, accepted, _ in rows),
                "wrong but claimed": sum(accepted and not correct for correct, accepted, _ in rows),
                "median (ms)": 1e3 * float(np.median([seconds for _, _, seconds in rows])),
            }
            yield f"{view}, {distance} m apart: {name}", row
