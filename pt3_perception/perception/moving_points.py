"""Points on things that move over the ground, from free-space evidence and tracked clusters.

An object has moved if it stands where an earlier scan saw free space, or if this scan sees free
space where it stood. Evidence is pooled over each cluster of points, and follows the cluster from
scan to scan, since the side of a moving vehicle or a slow pedestrian gives little at a time.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import invert_transform, transform_points
from pt3_perception.core.state import StateDict, Stateful
from pt3_perception.models.inputs.voxelizer import HEIGHT_COLUMN
from pt3_perception.ops.downsampling import voxel_downsample
from pt3_perception.ops.visibility import FREE, OCCUPIED, UNKNOWN, VisibilityImage
from pt3_perception.terrain.leveling import LeveledScan


@dataclass(frozen=True)
class MotionRule:
    min_height: float = 0.3
    """Meters. Lower points are too close to the ground's returns to give evidence."""
    voxel_size: float = 0.25
    cluster_distance: float = 0.55
    """Meters, in x and y, within which two voxels belong to one cluster."""
    ages: tuple[float, ...] = (0.3, 0.9)
    """Seconds to the earlier scans that are compared: for fast objects, and for slow ones."""
    max_image_points: int = 40_000
    max_step: float = 1.5
    """Meters from a cluster within which its earlier points, and so its track, are sought."""
    min_free_fraction: float = 0.3
    """Of a cluster's observed voxels, averaged along its track."""
    prior_count: float = 3.0
    """Voxels that count as static in every cluster, so that a few returns prove nothing."""
    track_weight: float = 0.5
    """The weight of the previous scan's evidence in that average."""


@dataclass(frozen=True, eq=False)
class _Observation:
    time: float
    pose: Array
    """4x4 from its leveled frame to the odometry frame."""
    image_points: Array
    sensor_height: float
    voxels: Array
    """(V, 3) leveled centers of the candidate points' voxels."""
    evidence: Array
    """(V,) the free fraction of each voxel's cluster."""


class MovingPointDetector(Stateful):
    """Call `update` with consecutive scans. Nothing moves in the first one."""

    state_attributes = ("_time",)

    def __init__(self, rule: MotionRule = MotionRule()) -> None:
        self._rule, self._time = rule, 0.0
        self._history: deque[tuple[_Observation, VisibilityImage]] = deque()

    def reset(self) -> None:
        self._history.clear()

    def state_dict(self) -> StateDict:
        return super().state_dict() | {"history": [vars(entry) for entry, _ in self._history]}

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        entries = (_Observation(**entry) for entry in state["history"])
        self._history = deque(
            (e, VisibilityImage(e.image_points, e.sensor_height)) for e in entries
        )

    def update(
        self, leveled: LeveledScan, is_candidate: Array, pose: Array, interval: float
    ) -> Array:
        """The (N,) mask of the leveled points that move, among those of `is_candidate`.

        `pose` is the 4x4 from the leveled frame to the odometry frame, and `interval` is the time
        (s) since the previous scan.
        """
        rule, points = self._rule, leveled.points
        self._time += interval
        image_points = np.ascontiguousarray(points[:: len(points) // rule.max_image_points + 1, :3])
        image = VisibilityImage(image_points, leveled.sensor_height)
        rows = np.flatnonzero(is_candidate)
        candidates = points.take(rows, axis=0)
        is_raised = candidates[:, HEIGHT_COLUMN] > rule.min_height
        voxels = voxel_downsample(candidates[is_raised, :3], rule.voxel_size)
        is_moving, evidence = np.zeros(len(points), bool), np.zeros(len(voxels))
        if len(voxels) and self._history:
            tree = KDTree(voxels[:, :2])
            evidence = self._compute_evidence(voxels, tree, image, pose)
            if (is_voxel_moving := evidence > rule.min_free_fraction).any():
                distances, _ = KDTree(voxels[is_voxel_moving, :2]).query(
                    candidates[:, :2], distance_upper_bound=1.5 * rule.voxel_size
                )
                is_moving[rows] = np.isfinite(distances)
        entry = _Observation(
            self._time, pose, image_points, leveled.sensor_height, voxels, evidence
        )
        self._history.append((entry, image))
        while len(self._history) > 1 and self._history[1][0].time <= self._time - rule.ages[-1]:
            self._history.popleft()
        return is_moving

    def _compute_evidence(
        self, voxels: Array, tree: KDTree, image: VisibilityImage, pose: Array
    ) -> Array:
        """(V,) the tracked free fraction of each voxel's cluster."""
        rule, leveled_from_odom = self._rule, invert_transform(pose)
        first, second = tree.query_pairs(rule.cluster_distance, output_type="ndarray").T
        graph = sparse.coo_array((np.ones(len(first), bool), (first, second)), (len(voxels),) * 2)
        cluster_count, clusters = connected_components(graph, directed=False)

        def sum_by_cluster(voxel_rows: Array | slice, values: Array | None) -> Array:
            return np.bincount(clusters[voxel_rows], values, cluster_count)

        ages = self._time - np.array([entry.time for entry, _ in self._history])
        fractions = np.zeros(cluster_count)
        for index in {int(np.abs(ages - age).argmin()) for age in rule.ages}:
            earlier, earlier_image = self._history[index]
            current_from_earlier = leveled_from_odom @ earlier.pose
            occupancy = earlier_image.classify_points(
                transform_points(invert_transform(current_from_earlier), voxels)
            )
            free = sum_by_cluster(slice(None), occupancy == FREE)
            static = sum_by_cluster(slice(None), occupancy == OCCUPIED)
            vacated = transform_points(current_from_earlier, earlier.voxels)
            vacated = vacated[image.classify_points(vacated) == FREE]
            nearest = _find_nearest(tree, vacated, rule.max_step + 10 * ages[index])
            # An object that moves away hides its new position from the earlier scan. A cluster
            # that the earlier scan saw in place cannot be the one that has left.
            unseen = sum_by_cluster(slice(None), occupancy == UNKNOWN)
            free += np.minimum(sum_by_cluster(nearest[nearest >= 0], None), unseen)
            fractions = np.maximum(fractions, free / (free + static + rule.prior_count))

        previous = self._history[-1][0]
        previous_voxels = transform_points(leveled_from_odom @ previous.pose, previous.voxels)
        nearest = _find_nearest(tree, previous_voxels, rule.max_step)
        counts = sum_by_cluster(nearest[nearest >= 0], None)
        inherited = sum_by_cluster(nearest[nearest >= 0], previous.evidence[nearest >= 0])
        weight = rule.track_weight * (counts > 0)
        return np.asarray(
            ((1 - weight) * fractions + weight * inherited / counts.clip(1))[clusters]
        )


def _find_nearest(tree: KDTree, points: Array, max_distance: float) -> Array:
    """(N,) the index of each point's nearest neighbor in x and y, or -1 beyond `max_distance`."""
    distances, indices = tree.query(points[:, :2], distance_upper_bound=max_distance)
    return np.where(np.isfinite(distances), indices, -1)
