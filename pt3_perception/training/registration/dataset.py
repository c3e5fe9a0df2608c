"""Pairs of overlapping clouds, from scans with poses and from single scans."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.core.poses import invert_transform, to_rotation_matrix, transform_points
from pt3_perception.io.datasets.index import DatasetSample
from pt3_perception.localization.registration.landmarks import level_points, select_landmarks
from pt3_perception.models.flat.network import FlatConfig
from pt3_perception.models.flat.pyramid import build_pyramid_arrays
from pt3_perception.ops.downsampling import voxel_downsample
from pt3_perception.ops.neighbors import find_nearest_neighbors
from pt3_perception.training.data.scan_sampler import WeightedChoice, compute_balanced_weights
from pt3_perception.training.task import Arrays, retry_draw

MATCH_RADIUS = 0.6
"""Distance (m) within which two points correspond."""
_GROUP_FRACTIONS = {"posed and simulated": 0.55, "posed and real": 0.12, "unposed": 0.33}


@dataclass(frozen=True)
class _PairSampling:
    map_probability: float = 0.55
    """That the target is a map of several scans, and not a scan or a submap."""
    map_scan_counts: tuple[int, int] = (3, 8)
    submap_scan_counts: tuple[int, ...] = (1, 1, 1, 2, 3, 4)
    max_scan_spacing: float = 12.0
    """Distance (m) up to which consecutive scans of a place form a submap."""
    max_pair_distance: float = 58.0
    narrow_probability: float = 0.2
    sparse_probability: float = 0.35
    sparse_point_counts: tuple[float, float] = (1200, 9000)
    scan_radii: tuple[float, float] = (35.0, 65.0)
    map_radii: tuple[float, float] = (25.0, 45.0)
    max_point_count: int = 11_000
    """Per cloud, on the finest level. The nearest points are kept."""
    gravity_probability: float = 0.4
    """That the up vector is given. A map from another tool has none."""
    up_std: float = 0.025
    min_point_count: int = 300
    min_matched_count: int = 150
    min_superpoint_count: int = 12


_SAMPLING = _PairSampling()


def _transform(pose: Array, points: Array) -> Array:
    return transform_points(pose.astype(np.float32), points)


class RegistrationDataset:
    """A sample has the pyramid arrays of two clouds, prefixed with `source_` and `target_`.

    It also has `aligned` (the source's points in the target's frame), `patch_pairs` (P, 2) and
    their `overlaps` (P,). Scans, or their poses' world frame, must have z up.
    """

    def __init__(self, config: FlatConfig, entries: Sequence[DatasetSample]) -> None:
        self._config, self._entries = config, list(entries)
        poses = (entry.read_pose() for entry in entries)
        self._poses = {index: pose for index, pose in enumerate(poses) if pose is not None}
        if not self._poses:
            raise InputError("the training data has no scans with poses")
        self._indices_by_place = defaultdict(list)
        for index in self._poses:
            self._indices_by_place[entries[index].place].append(index)
        weights = np.zeros(len(entries))
        groups = np.array([self._get_group(index) for index in range(len(entries))])
        for group, fraction in _GROUP_FRACTIONS.items():
            if members := [entries[i] for i in np.flatnonzero(groups == group).tolist()]:
                weights[groups == group] = fraction * compute_balanced_weights(members)
        self._choice = WeightedChoice(weights)

    def _get_group(self, index: int) -> str:
        if index not in self._poses:
            return "unposed"
        return "posed and simulated" if self._entries[index].is_simulated else "posed and real"

    def draw_sample(self, rng: Generator) -> Arrays:
        return retry_draw(lambda: self._draw_pair(rng), "two overlapping clouds")

    def _read_points(self, index: int) -> Array:
        xyz = self._entries[index].read_scan().xyz
        return np.asarray(xyz.compress(np.einsum("ij,ij->i", xyz, xyz) < 1e4, axis=0), np.float32)

    def _accumulate_scans(
        self, indices: Sequence[int], center: Array, rng: Generator, *, can_crop: bool
    ) -> Array:
        """The scans `indices` in the world's axes, relative to `center`, with odometry's noise."""
        is_narrow = can_crop and rng.random() < _SAMPLING.narrow_probability
        min_cosine, bearing = np.cos(rng.uniform(0.55, 1.6)), rng.normal(0, 0.8)
        parts = []
        for index in indices:
            points, pose = self._read_points(index), self._poses[index].copy()
            if is_narrow:
                forward = points[:, 0] * np.cos(bearing) + points[:, 1] * np.sin(bearing)
                points = points[forward > min_cosine * np.hypot(points[:, 0], points[:, 1])]
            pose[:3, :3] = to_rotation_matrix(rng.normal(0, 0.001, 3)) @ pose[:3, :3]
            pose[:3, 3] += rng.normal(0, 0.02, 3) - center
            parts.append(_transform(pose, points))
        return np.concatenate(parts)

    def _draw_submap_indices(self, index: int, rng: Generator) -> list[int]:
        indices = [index]
        for later in range(index + 1, index + int(rng.choice(_SAMPLING.submap_scan_counts))):
            if later not in self._poses or self._entries[later].place != self._entries[index].place:
                break
            step = self._poses[later][:3, 3] - self._poses[later - 1][:3, 3]
            if np.linalg.norm(step) > _SAMPLING.max_scan_spacing:
                break
            indices.append(later)
        return indices

    def _draw_clouds(self, rng: Generator) -> list[tuple[Array, Array, float]] | None:
        """The source and the target in one frame, each with the center and radius of its crop."""
        index, origin = self._choice.draw_index(rng), np.zeros(3)
        radii = rng.uniform(*_SAMPLING.scan_radii, 2)
        if index not in self._poses:
            views = _split_scan(self._read_points(index), rng)
            return [
                (v, rng.normal(0, (10, 10, 0)), 0.8 * r) for v, r in zip(views, radii, strict=True)
            ]
        source_indices, center = self._draw_submap_indices(index, rng), self._poses[index][:3, 3]
        place_indices = self._indices_by_place[self._entries[index].place]
        others = np.array([i for i in place_indices if i not in source_indices] or [index])
        offsets = np.array([self._poses[i][:3, 3] - center for i in others])
        distances = np.linalg.norm(offsets, axis=1)
        if not (is_near := distances < _SAMPLING.max_pair_distance).any():
            return None
        if rng.random() < _SAMPLING.map_probability:
            order = np.argsort(rng.exponential(size=len(others)) * (distances + 10))
            indices = others[order[: rng.integers(*_SAMPLING.map_scan_counts)]].tolist()
            target = self._accumulate_scans(indices, center, rng, can_crop=False)
            crop = rng.normal(0, (9, 9, 1)), rng.uniform(*_SAMPLING.map_radii)
        else:  # distant pairs are the rare and difficult ones
            row = WeightedChoice(is_near * (distances + 8)).draw_index(rng)
            indices = self._draw_submap_indices(others[row], rng)
            indices = [i for i in indices if i not in source_indices] or [index]
            target = self._accumulate_scans(indices[:2], center, rng, can_crop=False)
            crop = offsets[row], radii[1]
        source = self._accumulate_scans(source_indices, center, rng, can_crop=True)
        return [(source, origin, radii[0]), (target, *crop)]

    def _draw_pair(self, rng: Generator) -> Arrays | None:
        if (clouds := self._draw_clouds(rng)) is None:
            return None
        # Both clouds get the same stretch and mirroring, which synthesizes a new scene.
        scene = np.diag([*rng.uniform(0.82, 1.22, 3) * [1, rng.choice([-1, 1]), 1], 1.0])
        scene[:3, :3] = scene[:3, :3] @ to_rotation_matrix(np.array([0, 0, rng.uniform(0, 7)]))
        has_gravity = rng.random(2) < _SAMPLING.gravity_probability
        has_gravity[1] = has_gravity[int(rng.random() < 0.15)]
        inputs, views = [], []
        for (points, center, radius), is_given in zip(clouds, has_gravity, strict=True):
            view = np.eye(4)
            tilt = rng.normal(0, rng.choice([0.01, 0.2, 3.0]), 2)
            view[:3, :3] = Rotation.from_euler("zxy", [rng.uniform(0, 7), *tilt]).as_matrix()
            view[:3, 3] = rng.uniform(-5, 5, 3)
            points = self._crop_cloud(points, center, radius, view @ scene, rng)
            if len(points) < _SAMPLING.min_point_count:
                return None
            up = view[:3, 2] + rng.normal(0, _SAMPLING.up_std, 3)
            up /= np.linalg.norm(up)
            if self._config.backbone.upright:
                points, leveled_from_view = level_points(points, up, "surface")
                points, view = select_landmarks(points), leveled_from_view @ view
                inputs.append(voxel_downsample(points, self._config.backbone.cell))
            else:
                up_columns = np.broadcast_to(is_given * up, points.shape)
                inputs.append(np.hstack([points, up_columns], dtype=np.float32))
            views.append(view)
        return _make_sample(
            inputs[0], inputs[1], views[1] @ invert_transform(views[0]), self._config
        )

    def _crop_cloud(
        self, points: Array, center: Array, radius: float, pose: Array, rng: Generator
    ) -> Array:
        """The voxel means, after `pose`, of the `points` within `radius` of `center`."""
        if rng.random() < _SAMPLING.sparse_probability:
            points = voxel_downsample(points, rng.uniform(0.25, 0.5))
            count = np.exp(rng.uniform(*np.log(_SAMPLING.sparse_point_counts)))
            points = points[rng.random(len(points)) * len(points) < count]
        backbone = self._config.backbone  # leveling needs finer points than FLAT does
        points = voxel_downsample(
            _transform(pose, points), backbone.cell / (1 + 0.5 * backbone.upright)
        )
        offsets = points - _transform(pose, center.astype(np.float32))
        squared, max_squared = np.einsum("ij,ij->i", offsets, offsets), radius**2
        if len(points) > (max_count := _SAMPLING.max_point_count * (1 + 2 * backbone.upright)):
            max_squared = min(max_squared, np.partition(squared, max_count)[max_count])
        return points.compress(squared < max_squared, axis=0)


def _split_scan(points: Array, rng: Generator) -> list[Array]:
    """Two views of one scan with no point in common.

    Each keeps stripes of elevation as seen from a viewpoint of its own, and is thinned with the
    distance from it, so that the real sensor's rings do not reveal the correspondences.
    """
    points = voxel_downsample(points, 0.15)
    is_first, views = rng.random(len(points)) < 0.5, []
    for half in (points[is_first], points[~is_first]):
        offsets = half - rng.normal((0, 0, 1), (14, 14, 0.5)).astype(np.float32)
        ranges = np.hypot(offsets[:, 0], offsets[:, 1])
        phases = np.arctan2(offsets[:, 2], ranges) / np.radians(rng.uniform(0.8, 3))
        is_kept = (phases % 1 < rng.uniform(0.35, 0.9)) & (rng.random(len(half)) * ranges**2 < 500)
        views.append(half[is_kept] + rng.normal(0, 0.02, (is_kept.sum(), 3)).astype(np.float32))
    return views


def _make_sample(
    source: Array, target: Array, target_from_source: Array, config: FlatConfig
) -> Arrays | None:
    """Both clouds are already on the finest grid. Returns None if they overlap too little."""
    if min(len(source), len(target)) < _SAMPLING.min_point_count:
        return None
    aligned = _transform(target_from_source, source[:, :3])
    forward = find_nearest_neighbors(aligned, target, 1, MATCH_RADIUS)[:, 0]
    if (forward >= 0).sum() < _SAMPLING.min_matched_count:
        return None
    pyramids = [build_pyramid_arrays(c, config.backbone, config.patch) for c in (source, target)]
    shape = len(pyramids[0]["patches"]), len(pyramids[1]["patches"])
    is_same_grid = (len(pyramids[0]["points0"]), len(pyramids[1]["points0"])) == (
        len(source),
        len(target),
    )
    if min(shape) < _SAMPLING.min_superpoint_count or not is_same_grid:
        return None
    source_patches, target_patches = (pyramid.pop("superpoint") for pyramid in pyramids)
    backward = find_nearest_neighbors(target, aligned, 1, MATCH_RADIUS)[:, 0]
    overlap = np.zeros(shape, np.float32)
    for matrix, patches, other_patches, nearest in (
        (overlap, source_patches, target_patches, forward),
        (overlap.T, target_patches, source_patches, backward),
    ):
        rows, columns = patches[nearest >= 0], other_patches[nearest[nearest >= 0]]
        np.add.at(matrix, (rows, columns), np.float32(0.5 / np.bincount(patches)[rows]))
    sample = {
        f"{prefix}_{name}": array
        for prefix, pyramid in zip(("source", "target"), pyramids, strict=True)
        for name, array in pyramid.items()
    }
    pairs = np.argwhere(overlap > 0)
    return sample | {"aligned": aligned, "patch_pairs": pairs, "overlaps": overlap[overlap > 0]}
