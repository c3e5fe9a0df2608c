"""GNSS fixes of a recording: they bound the drift of its pose graph, and georeference its map."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.context import GnssFix
from pt3_perception.core.poses import invert_transform, make_yaw_transform, transform_points
from pt3_perception.localization.mapping.pose_graph import Edge, PoseGraph, make_covariance
from pt3_perception.localization.maps.georeference import Georeference, Projection


@dataclass(frozen=True)
class _GnssModel:
    min_std: float = 0.3
    """Error (m) of any fix, since the antenna's position and the fix's latency may be unknown."""
    max_distance: float = 1000.0
    """A fix that is this much (m) farther from the others than the map is wide is invalid."""
    outlier_scale: float = 2.0
    """Width (standard deviations) of the Cauchy kernel of the fit."""
    iteration_count: int = 30
    up_std: float = 0.03
    """Error (rad) of the map's up direction, which fixes along a line do not determine."""
    edge_spacing: float = 50.0
    """Distance (m) between the fixes that become edges, over which their errors decorrelate."""
    min_edge_count: int = 5
    """With fewer, the odometry is more accurate than any receiver."""
    edge_std_scale: float = 2.0
    """Factor on the error of such a fix, since receivers understate multipath."""
    axis_scales: tuple[float, float, float] = (1.0, 1.0, 3.0)
    """A fix's error east, north and up, relative to its horizontal error."""


_MODEL = _GnssModel()
_UNCONSTRAINED_STD = 1e4


class KeyframeFix(NamedTuple):
    keyframe_index: int
    antenna: Array
    """(3,) position of the antenna at the time of `fix`, in the keyframe's frame."""
    fix: GnssFix


class GnssTrack:
    """The valid ones of at least one `fixes`, projected. `poses` are the keyframes', (N, 4, 4)."""

    def __init__(self, fixes: Sequence[KeyframeFix], poses: Array) -> None:
        geodetic = np.array([(f.latitude, f.longitude, f.altitude) for _, _, f in fixes])
        latitude, longitude, _ = geodetic[np.argsort(geodetic[:, 0])[len(fixes) // 2]].tolist()
        self._projection = Projection(latitude, longitude)
        projected = self._projection.project(*geodetic.T)
        indices = np.array([fix.keyframe_index for fix in fixes])
        width = np.linalg.norm(np.ptp(poses[indices, :3, 3], axis=0))
        is_valid = np.hypot(*projected[:, :2].T) < width + _MODEL.max_distance
        variances = np.array([np.trace(fix.covariance[:2, :2]) / 2 for _, _, fix in fixes])
        self._indices, self._projected = indices[is_valid], projected[is_valid]
        self._antennas = np.array([fix.antenna for fix in fixes])[is_valid]
        self._stds = np.sqrt(np.maximum(variances[is_valid], _MODEL.min_std**2))

    def _locate_antennas(self, poses: Array, up: Array) -> tuple[Array, Array]:
        """(F, 3) in the frame of `poses`, and projected, with unknown altitudes from the former."""
        poses = poses[self._indices]
        positions = (poses[:, :3, :3] @ self._antennas[..., None])[..., 0] + poses[:, :3, 3]
        projected, heights = self._projected.copy(), positions @ up
        is_known = np.isfinite(projected[:, 2])
        offset = np.median((projected[:, 2] - heights)[is_known]) if is_known.any() else 0
        projected[~is_known, 2] = heights[~is_known] + offset
        return positions, projected

    def fit_georeference(self, poses: Array, up: Array) -> Georeference:
        """The robust rigid fit to the (N, 4, 4) `poses`, in whose frame the unit `up` is given."""
        positions, projected = self._locate_antennas(poses, up)
        weights = self._stds**-2
        for _ in range(_MODEL.iteration_count):
            weights /= weights.sum()
            center, projected_center = weights @ positions, weights @ projected
            # The fixes' errors are correlated, so together they weigh as much as one.
            std = float(weights @ self._stds)
            correlation = (weights * (positions - center).T) @ (projected - projected_center)
            correlation[:, 2] += up * (std / _MODEL.up_std) ** 2
            u, _, vt = np.linalg.svd(correlation)
            pose = np.eye(4)
            pose[:3, :3] = u * (1, 1, np.linalg.det(u @ vt)) @ vt
            pose[:3, 3] = center - pose[:3, :3] @ projected_center
            errors = transform_points(invert_transform(pose), positions) - projected
            distances = np.linalg.norm(errors / _MODEL.axis_scales, axis=1)
            stds = self._stds * max(1, np.median(distances / self._stds))
            weights = 1 / (stds**2 + (distances / _MODEL.outlier_scale) ** 2)
        std = float(np.hypot(std, np.median(distances)))
        radius = np.sqrt(weights @ np.square(positions - center).sum(axis=1) / weights.sum())
        heading_std = min(std / max(float(radius), 1e-3), np.pi / 2)
        return Georeference(self._projection, pose, center, std, heading_std)

    def constrain_graph(self, graph: PoseGraph, up: Array) -> None:
        """Add the projection's frame to `graph` as a free pose, with an edge for some fixes."""
        positions, projected = self._locate_antennas(graph.poses, up)
        path_lengths = np.r_[0, np.linalg.norm(np.diff(positions, axis=0), axis=1).cumsum()]
        rows = np.unique(path_lengths // _MODEL.edge_spacing, return_index=True)[1]
        if len(rows) < _MODEL.min_edge_count:
            return
        frame_pose = self.fit_georeference(graph.poses, up).map_from_projected
        frame_index, first_index = graph.add_pose(frame_pose), int(self._indices[0])
        covariance = make_covariance(_UNCONSTRAINED_STD, _MODEL.up_std)
        prior = graph.get_relative_pose(frame_index, first_index)
        graph.add_edge(Edge(frame_index, first_index, prior, covariance))
        for row in rows:
            measured = graph.get_relative_pose(frame_index, index := int(self._indices[row]))
            error = projected[row] - transform_points(measured, self._antennas[row])
            stds = np.multiply(_MODEL.axis_scales, _MODEL.edge_std_scale * self._stds[row])
            stds = np.r_[stds, [_UNCONSTRAINED_STD] * 3]
            measured = make_yaw_transform(0, error) @ measured
            graph.add_edge(Edge(frame_index, index, measured, np.diag(stds**2), is_robust=True))
        graph.optimize()
