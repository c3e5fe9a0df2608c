"""The odometry's target: surfel maps at three voxel sizes, which grow scan by scan."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.state import StateDict, Stateful
from pt3_perception.localization.registration.surfaces import DownsampledScan, SurfelMap
from pt3_perception.localization.registration.surfels import (
    COLUMN_COUNT,
    TYPE_COLUMN,
    UNFITTED,
    SurfelGrid,
    transform_point,
)
from pt3_perception.ops.downsampling import build_voxel_table, find_or_add_voxel_row, pack_key
from pt3_perception.ops.jit import kernel


@dataclass(frozen=True)
class _LocalMapConfig:
    level_count: int = 3
    max_voxel_weight: float = 16.0
    """Cap (points) on the weight of a voxel's mean, so that new scans still update it."""
    max_age: float = 60.0
    """Path length (m) after which a voxel that was not seen again is dropped. The odometry drifts,
    so on a revisit the old surfaces would compete with the new ones."""
    pruning_interval: float = 15.0
    """Path length (m) between two prunings."""


_CONFIG = _LocalMapConfig()
_HIT_COUNT, _PATH_LENGTH = range(2)  # columns of a voxel's statistics


class _GrowingSurfelMap(SurfelMap):
    """A `SurfelMap` with `capacity` rows, of which `state` fills the first."""

    def __init__(self, voxel_size: float, state: StateDict | None, capacity: int) -> None:
        self.voxel_size, self._count = voxel_size, len(state["keys"]) if state else 0
        self.capacity = capacity
        self._means = np.zeros((capacity, 3), np.float32)
        self._statistics = np.zeros((capacity, 2), np.float32)
        self._keys, self.surfels = (
            np.zeros(capacity, np.int64),
            np.zeros((capacity, COLUMN_COUNT), np.float32),
        )
        if state:
            for name, array in self._get_arrays().items():
                array[: self._count] = state[name]
        self.grid = (
            self._means,
            build_voxel_table(self._keys, self._count),
            float(voxel_size),
            self.surfels,
        )
        self.points = self._means[: self._count]

    def _get_arrays(self) -> dict[str, Array]:
        means, statistics = self._means, self._statistics
        return {
            "keys": self._keys,
            "means": means,
            "statistics": statistics,
            "surfels": self.surfels,
        }

    def state_dict(self) -> StateDict:
        return {name: array[: self._count] for name, array in self._get_arrays().items()}

    def reserve(self, point_count: int) -> _GrowingSurfelMap:
        """This map if it has room for `point_count` more voxels, or else a larger copy."""
        if (count := self._count + point_count) <= self.capacity:
            return self
        return _GrowingSurfelMap(self.voxel_size, self.state_dict(), 2 * count)

    def insert(self, points: Array, pose: Array, path_length: float) -> None:
        """Merge `points`, transformed by the 4x4 `pose`. Requires `reserve`."""
        self._count = _insert_points(
            self.grid,
            self._statistics,
            self._count,
            points,
            pose,
            path_length,
            _CONFIG.max_voxel_weight,
        )
        self.points = self._means[: self._count]


class LocalMap(Stateful):
    """Its frame is the odometry's, translated by `origin` so that float32 stays precise."""

    state_attributes = ("origin", "_path_length")

    def __init__(self, voxel_size: float, origin: Array) -> None:
        self.origin, self._path_length = origin.copy(), 0.0
        voxel_sizes = (voxel_size * 2**level for level in range(_CONFIG.level_count))
        self._set_levels([_GrowingSurfelMap(size, None, 0) for size in voxel_sizes])

    def _set_levels(self, levels: list[_GrowingSurfelMap]) -> None:
        self._levels, self.target = levels, levels[0]
        for level, coarser in zip(levels, levels[1:], strict=False):  # noqa: RUF007
            level.coarse = coarser

    def state_dict(self) -> StateDict:
        levels = [(level.voxel_size, level.state_dict(), level.capacity) for level in self._levels]
        return super().state_dict() | {"levels": levels}

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        self._set_levels([_GrowingSurfelMap(*arguments) for arguments in state["levels"]])

    def to_local(self, pose: Array) -> Array:
        """The 4x4 `pose`, from the odometry's frame into that of `target`."""
        local_pose = pose.copy()
        local_pose[:3, 3] -= self.origin
        return local_pose

    def insert(self, scan: DownsampledScan, pose: Array, distance: float) -> None:
        """Merge `scan` at the 4x4 `pose`, which is `distance` (m) from the last one."""
        points = np.ascontiguousarray(scan.surfel_map.points)
        self._path_length += distance
        if self._path_length > _CONFIG.pruning_interval:
            self._prune(pose[:3, 3])
        self._set_levels([level.reserve(len(points)) for level in self._levels])
        for level in self._levels:
            level.insert(points, self.to_local(pose), self._path_length)

    def _prune(self, position: Array) -> None:
        """Drop the old voxels, and move `origin` by whole voxels to near `position`."""
        coarsest_size, levels = self._levels[-1].voxel_size, []
        offset = np.round((position - self.origin) / coarsest_size) * coarsest_size
        for level in self._levels:
            state = level.state_dict()
            ages = self._path_length - state["statistics"][:, _PATH_LENGTH]
            rows = np.flatnonzero(ages < _CONFIG.max_age)
            state = {name: array.take(rows, axis=0) for name, array in state.items()}
            state["statistics"][:, _PATH_LENGTH] -= self._path_length
            state["means"] -= offset.astype(np.float32)
            state["keys"] -= pack_key(*np.round(offset / level.voxel_size).astype(int).tolist())
            levels.append(_GrowingSurfelMap(level.voxel_size, state, level.capacity))
        self.origin, self._path_length = self.origin + offset, 0.0
        self._set_levels(levels)


@kernel
def _insert_points(
    grid: SurfelGrid,
    statistics: Array,
    count: int,
    points: Array,
    pose: Array,
    path_length: float,
    max_weight: float,
) -> int:
    """Returns the new number of voxels. A surfel is fitted again whenever its hits double."""
    means, table, voxel_size, surfels = grid
    # Two passes, so that the cache misses of the second overlap.
    rows, scale = np.empty(len(points), np.int64), 1 / voxel_size
    for i in range(len(points)):
        x, y, z = transform_point(pose, points, i)
        u, v, w = int(np.floor(x * scale)), int(np.floor(y * scale)), int(np.floor(z * scale))
        rows[i] = find_or_add_voxel_row(table, u, v, w, count)
        count += rows[i] == count
    for i, row in enumerate(rows):
        x, y, z = transform_point(pose, points, i)
        hit_count = int(statistics[row, _HIT_COUNT]) + 1
        fraction = 1 / min(hit_count, max_weight)
        means[row, 0] += (x - means[row, 0]) * fraction
        means[row, 1] += (y - means[row, 1]) * fraction
        means[row, 2] += (z - means[row, 2]) * fraction
        statistics[row, _HIT_COUNT], statistics[row, _PATH_LENGTH] = hit_count, path_length
        if hit_count & (hit_count - 1) == 0 or hit_count % 16 == 0:
            surfels[row, TYPE_COLUMN] = UNFITTED
    return count
