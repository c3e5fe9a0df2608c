"""Labeled scans of a random district, each with its own LiDAR, viewpoint and road users."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from pt3_perception.core.arrays import Array
from pt3_perception.core.classes import MOVABLE_CLASSES
from pt3_perception.core.errors import InputError
from pt3_perception.core.poses import invert_transform, make_yaw_transform
from pt3_perception.core.scan import Scan
from pt3_perception.simulation.beam_patterns import sample_beam_pattern
from pt3_perception.simulation.district import District, LandUse
from pt3_perception.simulation.drive import START_NS, SimulatedFrame
from pt3_perception.simulation.mounts import Viewpoint, sample_self_occlusion, sample_viewpoint
from pt3_perception.simulation.occupancy import is_ground_slab
from pt3_perception.simulation.population import CLASS_NAMES, sample_road_users
from pt3_perception.simulation.rays import cast_rays_with_incidence
from pt3_perception.simulation.relief import Field, intersect_relief
from pt3_perception.simulation.returns import Hits, Surfaces, compute_points, measure_returns
from pt3_perception.simulation.solids import DEPTH, ELLIPSOID, LABEL, PITCH, has_label
from pt3_perception.simulation.world import Instance, make_boxes, transform_solids
from pt3_perception.terrain.leveling import normalize_scan

SCANS_PER_SCENE = 8
_SCAN_SPACING, _MAX_RANGE, _FOUNDATION_DEPTH = 6.0, 100.0, 3.0
_MAX_SLAB_TOP = 0.35
_TRACKS_PER_SCAN = 1000
_LAND_USES: dict[LandUse, float] = {
    "street": 0.44,
    "park": 0.27,
    "plaza": 0.1,
    "parking_lot": 0.12,
    "depot": 0.07,
}


@dataclass(frozen=True)
class _GroundCriteria:
    """With less nearby ground, a scan may be leveled on another plane, so it is sampled again."""

    max_range: float = 20.0
    """Meters within which ground returns count."""
    min_fraction: float = 0.12
    """Of all the scan's returns."""
    min_points: int = 1500


_GROUND = _GroundCriteria()


def generate_scans(
    seed: int, land_use: LandUse | None = None
) -> Iterator[tuple[str, SimulatedFrame]]:
    """The LiDAR's name and the frame for each scan of one scene; `land_use` is random if None."""
    rng = np.random.default_rng([seed, SCANS_PER_SCENE])
    random_use = list(_LAND_USES)[rng.choice(len(_LAND_USES), p=list(_LAND_USES.values()))]
    scene = _Scene(rng, District(seed, SCANS_PER_SCENE * _SCAN_SPACING, land_use or random_use))
    for scan_index in range(SCANS_PER_SCENE):
        frame = None
        while frame is None or not _can_normalize(frame.scan):
            viewpoint = sample_viewpoint(rng, scene.district, scan_index * _SCAN_SPACING)
            pattern = sample_beam_pattern(rng, is_portable=viewpoint.is_portable)
            frame = scene.render_frame(rng, viewpoint, pattern.sample_directions(rng), scan_index)
        yield pattern.name, frame


def _can_normalize(scan: Scan) -> bool:
    """Training fails on a scan that `normalize_scan` rejects, as it may on very uneven ground."""
    try:
        normalize_scan(scan)
    except InputError:
        return False
    return True


def _lift_structures(solids: Array, relief: Field) -> Array:
    """`solids` moved onto `relief`. Large ones get a foundation, to meet a sloped ground."""
    solids = solids.copy()
    is_upright = (solids[:, 0] != ELLIPSOID) & (solids[:, PITCH] == 0)
    is_large = (solids[:, 4:6].max(axis=1) > 1) & (solids[:, 6] > 0.2)
    is_grounded = is_upright & is_large & (solids[:, 3] - solids[:, 6] < _MAX_SLAB_TOP)
    extension = is_grounded * _FOUNDATION_DEPTH / 2
    solids[:, 3] += relief.sample(solids[:, 1:3]) - extension
    solids[:, 6] += extension
    return solids


def _lift_pose(pose: Array, relief: Field) -> Array:
    return np.asarray(make_yaw_transform(0, (0, 0, relief.sample(pose[None, :2, 3])[0])) @ pose)


def _cast_from(
    rng: Generator, solids: Array, origin: Array, directions: Array
) -> tuple[Array, Array, Array]:
    relative = solids.copy()
    relative[:, 1:4] -= origin
    return cast_rays_with_incidence(relative, directions, _MAX_RANGE, int(rng.integers(2**31)))


class _Scene:
    """A district on its relief. Ground slabs stay level; see `_cast_rays`."""

    def __init__(self, rng: Generator, district: District) -> None:
        self.district, self._surfaces = district, Surfaces(rng)
        is_slab = is_ground_slab(district.static_solids)
        self._slabs = district.static_solids[is_slab]
        self._slabs[:, DEPTH] = 0  # `Surfaces` models the grass
        self._structures = _lift_structures(district.static_solids[~is_slab], district.relief)
        self._parked, self._parked_solids = self._lift_instances(district.parked)

    def _lift_instances(self, instances: list[Instance]) -> tuple[list[Instance], list[Array]]:
        """`instances` on the relief, and the world-frame solids of each."""
        lifted = [i._replace(pose=_lift_pose(i.pose, self.district.relief)) for i in instances]
        return lifted, [
            transform_solids(instance.geometry.parts, instance.pose) for instance in lifted
        ]

    def _cast_rays(
        self, rng: Generator, solids: Array, viewpoint: Viewpoint, origin: Array, rays: Array
    ) -> Hits:
        """Cast world-frame `rays` at `solids`, whose first rows are the slabs.

        Slabs cannot bend. A ray that meets the relief is therefore aimed at the same xy in the
        level world, and the slab that it hits there gives its label and its curb-sized offset.
        """
        slab_count, height = len(self._slabs), viewpoint.mount[2, 3]
        ranges, rows, incidence = _cast_from(rng, solids[slab_count:], origin, rays)
        rows[rows >= 0] += slab_count

        level_origin = viewpoint.base[:3, 3] + (0, 0, height)
        above_relief = origin - (0, 0, viewpoint.base[2, 3])
        relief_ranges = intersect_relief(self.district.relief, above_relief, rays, _MAX_RANGE)
        indices = np.flatnonzero(relief_ranges < 1.5 * ranges)
        targets = rays[indices] * relief_ranges[indices, None]
        targets[:, 2] = -height
        lengths = np.sqrt(np.einsum("ij,ij->i", targets, targets))
        slab_ranges, slab_rows, slab_incidence = _cast_from(
            rng, self._slabs, level_origin, targets / lengths[:, None]
        )
        slab_ranges *= relief_ranges[indices] / lengths
        is_nearer = (slab_rows >= 0) & (slab_ranges < ranges[indices])
        indices = indices[is_nearer]
        ranges[indices], rows[indices] = slab_ranges[is_nearer], slab_rows[is_nearer]
        incidence[indices] = slab_incidence[is_nearer]

        indices = np.flatnonzero(rows >= 0)
        xyz = origin + rays[indices] * ranges[indices, None]
        return Hits(indices, rows[indices], ranges[indices], incidence[indices], xyz)

    def render_frame(
        self, rng: Generator, viewpoint: Viewpoint, directions: Array, scan_index: int
    ) -> SimulatedFrame | None:
        """A scan along (beams, columns, 3) `directions`, or None if it shows too little ground."""
        first_track = (scan_index + 1) * _TRACKS_PER_SCAN
        moving, moving_solids = self._lift_instances(
            sample_road_users(rng, self.district, viewpoint, first_track)
        )
        instances = self._parked + moving
        groups = [self._slabs, self._structures, *self._parked_solids, *moving_solids]
        solids = np.concatenate(groups)
        pose = _lift_pose(viewpoint.base, self.district.relief) @ viewpoint.mount

        beams = np.repeat(np.arange(len(directions)), directions.shape[1])
        directions = directions.reshape(-1, 3)
        is_clear = ~sample_self_occlusion(rng, viewpoint, directions)
        beams, directions = beams[is_clear], directions[is_clear]
        hits = self._cast_rays(rng, solids, viewpoint, pose[:3, 3], directions @ pose[:3, :3].T)
        detail = self._surfaces.add_detail(rng, solids, hits)
        ranges, intensity, is_detected = measure_returns(rng, *detail, beams[hits.ray_indices])
        ranges, rows = ranges[is_detected], hits.solid_indices[is_detected]
        ground_count = np.count_nonzero((rows < len(self._slabs)) & (ranges < _GROUND.max_range))
        if ground_count < max(_GROUND.min_points, _GROUND.min_fraction * len(rows)):
            return None

        ray_indices = hits.ray_indices[is_detected]
        xyz = compute_points(rng, directions[ray_indices], ranges, beams[ray_indices])
        stamp_ns = START_NS + scan_index * 10**9
        scan = Scan(xyz, intensity[is_detected].astype("f4"), stamp_ns)
        owners = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
        is_movable = has_label(solids, *MOVABLE_CLASSES)
        point_counts = np.bincount(owners[rows[is_movable[rows]]], minlength=len(groups))[2:]
        visible = [instances[index] for index in np.flatnonzero(point_counts)]
        boxes = make_boxes(visible, CLASS_NAMES).transformed(invert_transform(pose))
        labels = solids[rows, LABEL].astype(np.uint8)
        return SimulatedFrame(scan, labels, boxes, point_counts[point_counts > 0], pose)
