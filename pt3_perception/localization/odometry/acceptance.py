"""Whether a scan that fits the local map worse than usual has registered all the same."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pt3_perception.core.poses import invert_transform, transform_points
from pt3_perception.localization.registration.icp import Alignment
from pt3_perception.localization.registration.surfaces import is_parallel_plane, subsample_evenly
from pt3_perception.localization.registration.surfels import COUNT_COLUMN, fit_surfels
from pt3_perception.ops.visibility import FREE, UNKNOWN, VisibilityImage


@dataclass(frozen=True)
class _AcceptanceRule:
    """Past a door most of a scan is new, but it contradicts nothing. In another place, it does."""

    min_overlap: float = 0.25
    overlap_margin: float = 0.15
    """By which the overlap must exceed the conflict."""
    max_gap_conflict: float = 0.2
    """After a gap in time the sensor may be in any similar place."""
    max_extension_conflict: float = 0.4
    """A door that opens contradicts one wall of a cabin."""
    prior_count: int = 20
    """Points of adverse evidence that are added to each, so that little evidence is not enough."""
    min_dense_count: int = 5
    """Voxels in a point's surfel. A sparser surface is sampled elsewhere by each scan."""
    sparse_distance: float = 3.0
    """Voxels within which a sparse point lies on the map; the others must be within one."""
    conflict_range: float = 30.0
    """Meters."""
    conflict_point_count: int = 3000
    min_height: float = 0.5
    """Meters above the ground, which no ray passes through at any pose."""


_RULE = _AcceptanceRule()


def may_extend_map(alignment: Alignment) -> bool:
    """Whether a scan of little overlap shows new space or an obstruction, not another place."""
    free_count, observed_count = _count_conflicts(alignment)
    return free_count <= _RULE.max_extension_conflict * (observed_count + _RULE.prior_count)


def verify_alignment(alignment: Alignment, *, follows_gap: bool) -> str:
    """Why the scan does not lie on the local map; empty if it does."""
    if (overlap := _measure_overlap(alignment)) < _RULE.min_overlap:
        return f"overlap with the earlier scans is {overlap:.0%} (minimum {_RULE.min_overlap:.0%})"
    max_conflict = min(overlap - _RULE.overlap_margin, _RULE.max_gap_conflict if follows_gap else 1)
    free_count, observed_count = _count_conflicts(alignment)
    conflict = (free_count + _RULE.prior_count / 2) / (observed_count + _RULE.prior_count)
    if conflict > max_conflict:
        return (
            f"the scan's rays pass through {conflict:.0%} of the earlier scans' points "
            f"(maximum {max_conflict:.0%})"
        )
    return ""


def _measure_overlap(alignment: Alignment) -> float:
    """The fraction of the scan's surfaces on the map, with a tolerance that follows its density."""
    (points, surfels), target = alignment.fit.source.verification_points, alignment.fit.target
    is_dense, distance = surfels[:, COUNT_COLUMN] >= _RULE.min_dense_count, target.voxel_size
    dense_count = target.count_near_points(points[is_dense], alignment.pose, distance)
    sparse_count = target.coarse.coarse.count_near_points(
        points[~is_dense], alignment.pose, _RULE.sparse_distance * distance
    )
    return (dense_count + sparse_count) / (len(points) + _RULE.prior_count)


def _count_conflicts(alignment: Alignment) -> tuple[int, int]:
    """How many of the map's points are in the scan's free space, and how many it observes."""
    scan, target = alignment.fit.source, alignment.fit.target
    points = transform_points(invert_transform(alignment.pose).astype(np.float32), target.points)
    is_tested = np.einsum("ij,ij->i", points, points) < _RULE.conflict_range**2
    if scan.has_ground:
        is_tested &= points[:, 2] > _RULE.min_height
    indices = subsample_evenly(np.flatnonzero(is_tested), _RULE.conflict_point_count)
    if not scan.has_ground:
        fit_surfels(target.grid, indices)
        normal = alignment.pose[:3, :3] @ scan.dominant_normal
        indices = indices[~is_parallel_plane(target.surfels[indices], normal)]
    # An image takes a sensor at height 0 for an unknown one, which only holds on the ground.
    lift = np.array([0, 0, 0 if scan.has_ground else 1], np.float32)
    image = VisibilityImage(scan.fine_points[:, :3] + lift, scan.sensor_height + float(lift[2]))
    occupancy = image.classify_points(points[indices] + lift)
    return int((occupancy == FREE).sum()), int((occupancy != UNKNOWN).sum())
