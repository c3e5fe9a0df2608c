"""The second pass of mapping: the keyframes' poses in the map, and the map's points."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.core.poses import invert_transform, make_leveling_transform, transform_points
from pt3_perception.localization.mapping.dynamic_points import FreeSpaceFilter
from pt3_perception.localization.mapping.gnss_alignment import GnssTrack
from pt3_perception.localization.mapping.keyframe_collector import KeyframeCollector
from pt3_perception.localization.mapping.keyframe_store import (
    CONFIDENCE_COLUMN,
    LABEL_COLUMN,
    KeyframeStore,
)
from pt3_perception.localization.mapping.loop_closure import ODOMETRY_STD, LoopCloser
from pt3_perception.localization.mapping.pose_graph import (
    Edge,
    PoseGraph,
    make_covariance,
    rotate_covariance,
)
from pt3_perception.localization.mapping.refinement import find_refining_edges
from pt3_perception.localization.maps.georeference import Georeference
from pt3_perception.localization.registration.registrar import Registrar


@dataclass(frozen=True)
class _EdgeModel:
    min_distance: float = 0.1
    """The distance (m) that a turn on the spot counts as."""
    localization_std: tuple[float, float] = (0.03, 1e-3)
    """Error (m, rad) that is added to a pose in an existing map, which has errors of its own."""
    relocalization_std: tuple[float, float] = (0.1, 3e-3)
    """Error (m, rad) of a pose in the online map, which has no loop closure."""


_MODEL = _EdgeModel()


class Mapper:
    """Exhaust `loop_closer.close_loops`, call `finish_poses`, and then read the results.

    Attributes:
        poses: The 4x4 pose in the map of each keyframe that could be placed, by its index.
        up: (3,) unit vector against gravity in the map.
        georeference: Fitted to the recording's GNSS fixes, if it has any.
    """

    def __init__(
        self, collector: KeyframeCollector, registrar: Registrar, *, extends_map: bool
    ) -> None:
        """With `extends_map` the localized poses are in an existing map, whose frame is kept."""
        self._collector, self.keyframes = collector, collector.keyframes
        if not self.keyframes:
            raise InputError("no scan could be mapped")
        odom_poses = np.array([keyframe.odom_pose for keyframe in self.keyframes])
        self._graph = PoseGraph(odom_poses, _make_odometry_edges(self.keyframes))
        self._anchor = self._add_prior_edges() if extends_map else None
        self.loop_closer = LoopCloser(self.keyframes, self._graph, registrar)
        self.loop_closer.join_segments()
        if not extends_map:
            self._add_relocalization_edges()
        self.poses: dict[int, Array] = {}
        self.up = np.array([0.0, 0.0, 1.0])
        self.georeference: Georeference | None = None

    def _get_localized_poses(self) -> dict[int, Array]:
        poses = {index: keyframe.localized_pose for index, keyframe in enumerate(self.keyframes)}
        return {index: pose for index, pose in poses.items() if pose is not None}

    def _add_prior_edges(self) -> tuple[int, Array]:
        """Link the localized keyframes to a new pose. Returns its index and its 4x4 in the map."""
        if not (poses := self._get_localized_poses()):
            raise InputError(
                "no scan was localized in the map to extend: the recording must pass through a "
                "part of it that looks like no other"
            )
        # The map's own origin may be thousands of kilometers away, which is ill-conditioned.
        map_from_anchor = next(iter(poses.values()))
        anchor_index = self._graph.add_pose(np.eye(4))
        anchor_from_map = invert_transform(map_from_anchor)
        for index, pose in poses.items():
            covariance = self.keyframes[index].localized_covariance
            assert covariance is not None
            covariance = rotate_covariance(covariance, anchor_from_map[:3, :3])
            covariance += make_covariance(*_MODEL.localization_std)
            self._graph.add_edge(
                Edge(anchor_index, index, anchor_from_map @ pose, covariance, is_robust=True)
            )
        self._graph.optimize()
        return anchor_index, map_from_anchor

    def _add_relocalization_edges(self) -> None:
        """Join each segment that the localizer found in its online map to the nearest keyframe.

        One that continues the previous segment has been joined already, and that is trusted more:
        a new floor may look like a mapped one.
        """
        poses = self._get_localized_poses()
        indices, positions = list(poses), np.array([pose[:3, 3] for pose in poses.values()])
        for row, (previous, index) in enumerate(pairwise(indices), 1):
            if self._graph.roots[previous] != self._graph.roots[index]:
                nearest = indices[np.linalg.norm(positions[:row] - positions[row], axis=1).argmin()]
                measured = invert_transform(poses[nearest]) @ poses[index]
                covariance = make_covariance(*_MODEL.relocalization_std)
                self._graph.add_edge(Edge(nearest, index, measured, covariance, is_robust=True))

    def finish_poses(self, *, use_gnss: bool) -> None:
        """Refine the graph, and keep its largest component, or that of the existing map."""
        graph, roots = self._graph, self._graph.roots[: len(self.keyframes)]
        for edge in list(find_refining_edges(self.keyframes, graph)):
            graph.add_edge(edge)
        graph.optimize()
        root = graph.roots[self._anchor[0]] if self._anchor else np.bincount(roots).argmax()
        indices = np.flatnonzero(roots == root).tolist()
        fixes = [fix for index, fix in self._collector.gnss_fixes.items() if roots[index] == root]
        track = GnssTrack(fixes, graph.poses) if fixes and use_gnss else None
        if track:
            track.constrain_graph(graph, self._estimate_up(graph.poses, indices))
        if self._anchor:
            map_from_graph = self._anchor[1] @ invert_transform(graph.poses[self._anchor[0]])
        else:
            map_from_graph = make_leveling_transform(self._estimate_up(graph.poses, indices))
        poses = map_from_graph @ graph.poses
        self.poses = {index: poses[index] for index in indices}
        self.up = self._estimate_up(poses, indices)
        self.georeference = track.fit_georeference(poses, self.up) if track else None

    def _estimate_up(self, poses: Array, indices: list[int]) -> Array:
        """The keyframes' median, since the first may be on a ramp; otherwise the odometry's z."""
        ups = [poses[i, :3, :3] @ up for i in indices if (up := self.keyframes[i].up) is not None]
        first = indices[0]
        odom_z = poses[first, :3, :3] @ self.keyframes[first].odom_pose[2, :3]
        up = np.median(ups or [odom_z], axis=0)
        return np.asarray(up / np.linalg.norm(up))

    def iterate_static_points(self) -> Iterator[Array]:
        """Each placed keyframe's (N, 5) points in the map: x, y, z, label and confidence."""
        free_space_filter = FreeSpaceFilter(self.keyframes, self.poses)
        for index, pose in self.poses.items():
            rows = free_space_filter.filter_static_points(index)
            xyz = transform_points(pose, rows[:, :3])
            yield np.column_stack([xyz, rows[:, [LABEL_COLUMN, CONFIDENCE_COLUMN]]])


def _make_odometry_edges(keyframes: KeyframeStore) -> list[Edge]:
    edges = []
    for index, (previous, keyframe) in enumerate(pairwise(keyframes), 1):
        if previous.segment == keyframe.segment:
            previous_from_odom = invert_transform(previous.odom_pose)
            distance = max(keyframe.path_length - previous.path_length, _MODEL.min_distance)
            covariance = rotate_covariance(keyframe.covariance, previous_from_odom[:3, :3])
            covariance += make_covariance(*ODOMETRY_STD) * distance
            edges.append(
                Edge(index - 1, index, previous_from_odom @ keyframe.odom_pose, covariance)
            )
    return edges
