"""The simulated training set: ray casting, relief, road users and whole scans."""

from collections import deque
from unittest.mock import Mock

import numpy as np
import pytest
from scipy.spatial import KDTree

from pt3_perception.core.boxes import is_inside_box
from pt3_perception.core.classes import GROUND_CLASSES, MOVABLE_CLASSES, POINT_CLASSES
from pt3_perception.core.errors import InputError
from pt3_perception.core.poses import make_yaw_transform, transform_points
from pt3_perception.io.datasets.index import DatasetSample, read_index
from pt3_perception.models.inputs.voxelizer import HEIGHT_COLUMN
from pt3_perception.simulation import people, vehicles
from pt3_perception.simulation.beam_patterns import BEAM_PATTERNS
from pt3_perception.simulation.export import write_training_set
from pt3_perception.simulation.occupancy import Occupancy
from pt3_perception.simulation.rays import cast_rays, cast_rays_with_incidence
from pt3_perception.simulation.relief import Field, intersect_relief, make_hills
from pt3_perception.simulation.returns import measure_returns
from pt3_perception.simulation.sensor import Sensor
from pt3_perception.simulation.solids import BOX, has_label, make_rod, make_solid
from pt3_perception.simulation.training_scans import generate_scans
from pt3_perception.simulation.world import transform_solids
from pt3_perception.terrain.leveling import normalize_scan

LAND_USES = "street", "park", "plaza", "parking_lot", "depot"


@pytest.fixture(scope="module")
def scenes():
    return {use: [frame for _, frame in generate_scans(7, use)] for use in LAND_USES}


def select_points(frame, *class_names):
    return np.isin(frame.labels, [POINT_CLASSES.index(name) for name in class_names])


def test_rays_hit_the_surface_of_a_tilted_rod():
    start, end = np.array([5.0, -1, -1]), np.array([6.0, 2, 1])
    rod = make_rod("pole", tuple(start), tuple(end), 0.4, 0.3)
    rays = Sensor(
        beams=200, lowest=-20, highest=20, columns=300, field_of_view=60
    ).compute_directions()
    ranges, hits, incidence = cast_rays_with_incidence(np.array([rod]), rays, 50.0, 0)
    rays, length = rays[hits == 0], np.linalg.norm(end - start)
    offsets, axis = rays * ranges[hits == 0, None] - start, (end - start) / length
    axial = offsets @ axis
    assert (axial.min(), axial.max()) == pytest.approx((0, length), abs=0.03)
    on_side = (axial > 1e-6) & (axial < length - 1e-6)
    normals = (offsets - axial[:, None] * axis)[on_side] / 0.2
    assert np.linalg.norm(normals, axis=1) == pytest.approx(1)
    assert incidence[hits == 0][on_side] == pytest.approx(-(normals * rays[on_side]).sum(axis=1))


@pytest.mark.parametrize(("bevel", "corner_radius"), [(0, 3**0.5), (1, 2**0.5)])
def test_bevel_clips_corners_and_keeps_faces(bevel, corner_radius):
    centers, rays = [(5, 0, 0), (5, 5, 5)], np.array([[1, 0, 0], [3**-0.5] * 3])
    cubes = np.array(
        [make_solid(BOX, "other", xyz, (2, 2, 2), 0.3, bevel=bevel) for xyz in centers]
    )
    assert cast_rays(cubes, rays, 50.0, 0)[0] == pytest.approx([4, 75**0.5 - corner_radius])


def test_rays_stop_at_their_first_intersection_with_the_relief():
    relief = Field(make_hills(np.random.default_rng(0), 8, 0.06))
    origin = np.array([0, 0, relief.grid[0, 0] + 1.5])
    rays = Sensor(beams=16, columns=90).compute_directions()
    ranges = intersect_relief(relief, origin, rays, 40.0)
    rays, ranges = rays[np.isfinite(ranges)], ranges[np.isfinite(ranges)]
    assert len(rays) > 1000
    for fraction in (0.25, 0.5, 0.75, 1):
        xyz = origin + fraction * ranges[:, None] * rays
        clearance = xyz[:, 2] - relief.sample(xyz)
        assert clearance.min() > -0.03
    assert clearance.max() < 0.03


def test_occupancy_reports_the_top_slab_and_ignores_overhead_solids():
    occupancy = Occupancy(
        np.array(
            [
                make_solid(BOX, "road", (0, 0, -0.5), (40, 40, 1), 0.2),
                make_solid(BOX, "sidewalk", (0, 10, -0.4), (40, 4, 1), 0.2),
                make_solid(BOX, "pole", (5, 0, 1), (0.2, 0.2, 2), 0.2),
                make_solid(BOX, "building", (0, 0, 5), (10, 10, 1), 0.2),
            ]
        )
    )
    assert occupancy.get_surface(np.array([0, 0])) == ("road", 0)
    assert occupancy.get_surface(np.array([0, 9])) == ("sidewalk", pytest.approx(0.1))
    assert not occupancy.is_free(make_yaw_transform(0), 12, 2.5)
    assert occupancy.is_free(make_yaw_transform(np.pi / 2), 12, 2.5)
    occupancy.add_footprint(make_yaw_transform(0, (0, 5, 0)), 1, 1)
    assert not occupancy.is_free(make_yaw_transform(np.pi / 2), 12, 2.5)


@pytest.mark.parametrize(
    "make_road_user",
    [
        vehicles.make_car,
        vehicles.make_bus,
        vehicles.make_tram,
        vehicles.make_truck,
        vehicles.make_trailer,
        people.make_pedestrian,
        people.make_sitting_person,
        people.make_cyclist,
        people.make_motorcycle,
    ],
)
def test_box_tightly_encloses_the_road_user(make_road_user):
    rng = np.random.default_rng(0)
    rays = Sensor(
        beams=80, lowest=-8, highest=22, columns=500, field_of_view=110
    ).compute_directions()
    for _ in range(25):
        geometry, center = make_road_user(rng), np.array([12, 0, -1.0])
        pose = make_yaw_transform(np.pi / 2, center)
        solids = transform_solids(geometry.parts, pose)
        ranges, hits = cast_rays(solids[has_label(solids, *MOVABLE_CLASSES)], rays, 50.0, 0)
        xyz = ((rays * ranges[:, None])[hits >= 0] - center) @ pose[:3, :3]
        assert (
            np.abs(xyz - (0, 0, geometry.size[2] / 2)) < np.divide(geometry.size, 2) + 0.05
        ).all()
        assert np.ptp(xyz[:, 0]) > geometry.size[0] - 0.35
        assert xyz[:, 2].max() > geometry.size[2] - 0.35


def test_pandar64_beams_concentrate_near_the_horizon():
    (pattern,) = (pattern for pattern in BEAM_PATTERNS if pattern.name == "Pandar64")
    directions = pattern.sample_directions(np.random.default_rng(0))
    elevations = np.degrees(np.arcsin(directions[:, 0, 2]))
    assert directions.shape == (64, 1800, 3)
    assert np.count_nonzero((elevations > -6.5) & (elevations < 2.5)) == 49


def test_dark_and_grazing_surfaces_drop_more_returns():
    def compute_detection_rate(reflectivity, incidence):
        columns = (np.full(2000, value) for value in (40.0, reflectivity, incidence, 0))
        return measure_returns(np.random.default_rng(0), *columns)[2].mean()

    assert compute_detection_rate(0.3, 1.0) > 0.93
    assert compute_detection_rate(0.02, 1.0) < 0.9
    assert compute_detection_rate(0.3, 0.005) < 0.5


@pytest.mark.parametrize("land_use", LAND_USES)
def test_boxes_contain_every_road_user_point(scenes, land_use):
    for frame in scenes[land_use]:
        xyz, boxes = frame.scan.xyz[select_points(frame, *MOVABLE_CLASSES)], frame.boxes
        is_boxed = np.zeros(len(xyz), bool)
        for center, rotation, size in zip(boxes.center, boxes.rotation, boxes.size, strict=True):
            is_boxed |= is_inside_box(xyz, center, rotation, size / 2 + 0.15)
        assert is_boxed.all()
        assert frame.box_point_counts.sum() == len(xyz)
    names = {name for frame in scenes[land_use] for name in frame.boxes.names}
    assert names >= {"car", "pedestrian"}
    assert names & {"truck", "bus"}


@pytest.mark.parametrize("land_use", LAND_USES)
def test_normalize_levels_every_scan_on_its_labeled_ground(scenes, land_use):
    for frame in scenes[land_use]:
        leveled = normalize_scan(frame.scan)
        is_ground = select_points(frame, *GROUND_CLASSES)[leveled.point_indices]
        assert np.median(np.abs(leveled.points[is_ground, HEIGHT_COLUMN])) < 0.15


@pytest.mark.parametrize(
    ("land_use", "expected"), [("street", "road"), ("park", "terrain"), ("plaza", "sidewalk")]
)
def test_ground_near_the_sensor_follows_the_land_use(scenes, land_use, expected):
    nearby_labels = [
        frame.labels[select_points(frame, *GROUND_CLASSES) & (np.hypot(*frame.scan.xyz.T[:2]) < 7)]
        for frame in scenes[land_use]
    ]
    assert POINT_CLASSES[np.bincount(np.concatenate(nearby_labels)).argmax()] == expected


def test_poses_align_the_ground_of_consecutive_scans(scenes):
    clouds = [
        transform_points(f.pose, f.scan.xyz[select_points(f, "terrain")]) for f in scenes["park"]
    ]
    source, target = clouds[0], np.concatenate(clouds[1:])
    distances, indices = KDTree(target[:, :2]).query(source[:, :2])
    errors = np.abs(source[:, 2] - target[indices, 2])[distances < 0.2]
    assert len(errors) > 100
    assert np.median(errors) < 0.04


def test_scan_that_normalize_rejects_is_resampled(scenes, monkeypatch):
    mock_normalize = Mock(side_effect=[InputError("no ground"), None])
    monkeypatch.setattr("pt3_perception.simulation.training_scans.normalize_scan", mock_normalize)
    _, frame = next(generate_scans(7, "park"))
    assert frame.scan is mock_normalize.call_args.args[0]
    assert not np.array_equal(frame.pose, scenes["park"][0].pose)


def test_training_set_is_reproducible_from_its_seed(tmp_path):
    scans = []
    for index, seed in enumerate((1, 1, 2)):
        deque(write_training_set(tmp_path / str(index), 1, seed))
        samples = read_index(tmp_path / str(index) / "index/simulated.jsonl", DatasetSample)
        assert len(samples) == 8
        scans.append([(sample.root / sample.scan).read_bytes() for sample in samples])
    assert scans[0] == scans[1] != scans[2]
