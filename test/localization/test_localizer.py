"""Registration and localization, on simulated streets."""

from itertools import pairwise
from threading import Event

import numpy as np
import pytest
from support import make_corridor_scan, transform_scan

import pt3_perception as pt3
from pt3_perception.core.poses import (
    compute_pose_distance,
    invert_transform,
    make_yaw_transform,
    transform_points,
)
from pt3_perception.evaluation.metrics.poses import compute_drift
from pt3_perception.io.clouds.files import write_pcd
from pt3_perception.localization.relocalization import relocalizer
from pt3_perception.simulation.drive import simulate_drive, simulate_scans
from pt3_perception.simulation.indoors import Tunnel, Warehouse
from pt3_perception.simulation.sensor import Sensor
from pt3_perception.simulation.street import Street

UTM = make_yaw_transform(0.7, (456_000, 5_430_000, 115))


def assert_close(actual, expected, max_distance=0.15):
    distance, degrees = compute_pose_distance(actual, expected)
    assert distance < max_distance
    assert degrees < 1


def with_stamp(scan, stamp_ns):
    return pt3.Scan(scan.xyz, scan.intensity, stamp_ns)


@pytest.fixture(scope="module")
def unmapped_scan():
    return next(simulate_drive(1, seed=99)).scan


@pytest.fixture(scope="module")
def utm_localizer(frames, tmp_path_factory):
    path = tmp_path_factory.mktemp("map") / "utm.pcd"
    write_pcd(
        path, np.concatenate([transform_points(UTM @ f.pose, f.scan.xyz) for f in frames[::5]])
    )
    return pt3.Localizer.load(path)


@pytest.fixture
def localizer(utm_localizer):
    utm_localizer.reset()
    return utm_localizer


@pytest.mark.parametrize("yaw", [0.0, 1.9, 3.3])
def test_registration_needs_no_initial_guess(frames, yaw):
    fit = pt3.Registrar.load()(
        transform_scan(frames[17].scan, make_yaw_transform(yaw)), frames[0].scan
    )
    assert fit.ok
    assert_close(
        fit.transform, invert_transform(frames[0].pose) @ frames[17].pose @ make_yaw_transform(-yaw)
    )


def test_registration_rejects_unrelated_and_degenerate_scenes(frames, unmapped_scan):
    registrar = pt3.Registrar.load()
    for pair in (
        (unmapped_scan, frames[0].scan),
        (make_corridor_scan(seed=1), make_corridor_scan(seed=2)),
    ):
        fit = registrar(*pair)
        assert not fit.ok
        assert fit.reason


@pytest.mark.parametrize(("scan_count", "speed"), [(80, 6.0), (25, 30.0)])
def test_drift_without_prior_map_is_below_20_cm(scan_count, speed):
    localizer = pt3.Localizer.load()
    fixes, true_poses = zip(
        *((localizer(f.scan), f.pose) for f in simulate_drive(scan_count, 11, speed=speed)),
        strict=True,
    )
    assert {fix.state for fix in fixes} == {"tracking"}
    assert (
        compute_drift(np.array([fix.transform for fix in fixes]), np.array(true_poses)).max() < 0.2
    )
    np.testing.assert_allclose(fixes[0].transform[:3, 3], (0, 0, Sensor().height), atol=0.06)
    assert np.linalg.eigvalsh(fixes[-1].covariance).min() > 0


def test_localizer_tracks_in_georeferenced_map(frames, localizer):
    for frame in frames[2:]:
        fix = localizer(transform_scan(frame.scan, make_yaw_transform(2.5)))
        assert_close(fix.transform, UTM @ frame.pose @ make_yaw_transform(-2.5))


def test_localizer_recovers_from_kidnapping(frames, localizer, unmapped_scan):
    assert localizer(with_stamp(unmapped_scan, 0)).state == "searching"
    before = localizer(with_stamp(frames[3].scan, 10**8))
    lost = localizer(with_stamp(unmapped_scan, 2 * 10**8))
    recovered = localizer(with_stamp(frames[16].scan, 3 * 10**8))
    assert (before.state, lost.state, recovered.state) == ("tracking", "lost", "tracking")
    assert lost.transform is None
    assert lost.reason
    assert compute_pose_distance(before.odometry, lost.odometry)[0] < 0.5
    assert_close(recovered.transform, UTM @ frames[16].pose)


def test_relocalization_retries_with_backoff(frames, localizer, unmapped_scan, monkeypatch):
    searches, search = [], relocalizer.search_map
    monkeypatch.setattr(
        relocalizer, "search_map", lambda *args: searches.append(1) or search(*args)
    )
    assert {localizer(unmapped_scan).state for _ in range(7)} == {"searching"}
    assert len(searches) == 4
    assert [localizer(frame.scan).state for frame in frames[:6]][-1] == "tracking"


def test_wrong_initial_pose_does_not_delay_the_global_search(frames, localizer):
    localizer.relocalize(near=(0, 0))
    assert_close(localizer(frames[0].scan).transform, UTM @ frames[0].pose)


def test_time_jump_relocalizes_in_online_map(frames):
    localizer = pt3.Localizer.load()
    first_pass = [localizer(frame.scan) for frame in frames]
    repeated = localizer(frames[0].scan)
    assert_close(repeated.transform, first_pass[0].transform)
    assert_close(repeated.odometry, first_pass[-1].odometry)


def test_degenerate_corridor_reports_lost():
    localizer = pt3.Localizer.load()
    fixes = [localizer(make_corridor_scan(index * 10**8, index)) for index in range(3)]
    assert [fix.state for fix in fixes[1:]] == ["lost", "lost"]
    assert "corridor" in fixes[1].reason


def test_invalid_maps_raise_input_error(tmp_path, frames):
    write_pcd(tmp_path / "millimeters.pcd", frames[0].scan.xyz * 1000)
    write_pcd(tmp_path / "tiny.pcd", frames[0].scan.xyz[:5])
    for name, message in (
        ("absent", "does not exist"),
        ("millimeters", "must be in meters"),
        ("tiny", "only 5"),
    ):
        with pytest.raises(pt3.InputError, match=message):
            pt3.Localizer.load(tmp_path / f"{name}.pcd")


SENSOR_32_BEAMS = Sensor(beams=32, columns=900, lowest=-20, highest=10)


def make_localizer(directory, frames, modify=lambda xyz: xyz, **settings):
    points = np.concatenate([transform_points(frame.pose, frame.scan.xyz) for frame in frames])
    write_pcd(directory / "map.pcd", modify(points))
    return pt3.Localizer.load(directory / "map.pcd", **settings)


def compute_position_errors(localizer, frames):
    fixes = ((localizer(frame.scan), frame.pose) for frame in frames)
    return np.array(
        [
            np.inf if f.transform is None else compute_pose_distance(f.transform, p)[0]
            for f, p in fixes
        ]
    )


@pytest.fixture(scope="module")
def street():
    return Street(4, 120, 30)


@pytest.fixture(scope="module")
def mapping_frames(street):
    return list(simulate_scans(street, Sensor(columns=900), 30, range(0, 42, 2)))


def test_tracking_survives_high_speed_dropped_scans_and_map_changes(
    street, mapping_frames, tmp_path
):
    def displace_blocks(xyz):
        blocks = np.floor(xyz[:, :2] / 8) @ (1, 2)
        return xyz + np.where((blocks % 5 == 0) & (xyz[:, 2] > 0.3), 2.0, 0)[:, None] * (1, 1, 0)

    scan_indices = np.flatnonzero(np.random.default_rng(0).random(40) < 0.5).tolist()
    assert (
        compute_position_errors(
            make_localizer(tmp_path, mapping_frames, displace_blocks),
            simulate_scans(street, SENSOR_32_BEAMS, 30, scan_indices),
        ).max()
        < 0.1
    )


def test_scans_with_point_times_are_deskewed(street, mapping_frames, tmp_path):
    skewed = list(
        simulate_scans(street, SENSOR_32_BEAMS.model_copy(update={"turning": True}), 25, range(12))
    )
    assert compute_position_errors(make_localizer(tmp_path, mapping_frames), skewed)[1:].max() < 0.1
    assert (
        compute_position_errors(
            pt3.Localizer.load(tmp_path / "map.pcd", deskew=False), skewed
        ).min()
        > 0.5
    )


def test_covariance_is_consistent_for_other_sensor_and_reverse_direction(
    street, mapping_frames, tmp_path
):
    localizer, is_in_95_percent_region = make_localizer(tmp_path, mapping_frames), []
    sparse_sensor = Sensor(beams=16, columns=1200, lowest=-15, highest=15, height=1.0)
    for index, frame in enumerate(simulate_scans(street, sparse_sensor, 10, range(100, 60, -1))):
        fix = localizer(
            with_stamp(transform_scan(frame.scan, make_yaw_transform(np.pi)), index * 10**8)
        )
        error = (fix.transform - frame.pose)[:3, 3]
        assert np.linalg.norm(error) < 0.1
        is_in_95_percent_region.append(
            error @ np.linalg.solve(fix.covariance[:3, :3], error) < 7.81
        )
        assert np.linalg.eigvalsh(fix.covariance[:3, :3]).max() < 0.05**2
    assert np.mean(is_in_95_percent_region) > 0.85


def test_ambiguous_pose_is_resolved_by_motion_or_hint(street, mapping_frames, tmp_path):
    def duplicate_street_start(xyz):
        return np.vstack(
            [xyz, xyz[xyz[:, 0] < mapping_frames[8].pose[0, 3]] + np.array([0, 300, 0])]
        )

    localizer, frames = (
        make_localizer(tmp_path, mapping_frames, duplicate_street_start),
        list(simulate_scans(street, SENSOR_32_BEAMS, 20, range(30))),
    )
    fix = localizer(frames[0].scan)
    assert fix.state == "searching"
    assert "2 places" in fix.reason
    errors = compute_position_errors(localizer, frames[1:])
    assert errors[-1] < 0.1
    assert (np.isinf(errors) | (errors < 0.1)).all()

    localizer.reset()
    x, y = frames[0].pose[:2, 3]
    localizer.relocalize((x + 5, y + 305, 1.0))
    assert_close(
        localizer(frames[0].scan).transform, make_yaw_transform(0, (0, 300, 0)) @ frames[0].pose
    )


@pytest.mark.parametrize("has_wheels", [False, True])
def test_covariance_grows_in_tunnel_until_pose_is_lost(tmp_path, has_wheels):
    tunnel, sensor = Tunnel(0, 150), SENSOR_32_BEAMS.model_copy(update={"max_range": 30.0})
    localizer, stds = (
        make_localizer(tmp_path, simulate_scans(tunnel, sensor, 15, range(0, 90, 2))),
        [],
    )
    frames = list(simulate_scans(tunnel, sensor, 15, range(75)))
    for previous, frame in pairwise(frames):
        context = pt3.Context(
            motion=invert_transform(previous.pose) @ frame.pose if has_wheels else None
        )
        fix = localizer(frame.scan, context=context)
        if fix.transform is None:
            stds.append(np.inf)
        else:
            stds.append(fix.covariance[0, 0] ** 0.5)
            assert compute_pose_distance(fix.transform, frame.pose)[0] < 0.2 + 2 * stds[-1]
    assert stds[0] < 0.05
    index = 45 if has_wheels else 38  # with no wheels, the covariance allows for hard braking
    assert 0.3 < stds[index] < 2
    assert np.isfinite(stds[: index + 1]).all()
    assert np.isfinite(stds[-1]) == has_wheels or stds[-1] > 2 * stds[index]


def test_localizer_tracks_slow_robot_in_warehouse(tmp_path):
    warehouse = Warehouse(1, 20)
    sensor = Sensor(beams=32, columns=700, lowest=-22, highest=22, height=0.6)
    localizer = make_localizer(tmp_path, simulate_scans(warehouse, sensor, 1, range(0, 200, 20)))
    assert (
        compute_position_errors(
            localizer, simulate_scans(warehouse, sensor, 0.5, range(130, 160))
        ).max()
        < 0.05
    )


def test_background_search_does_not_block_scans(frames, localizer, monkeypatch):
    can_start, is_done, search = Event(), Event(), relocalizer.search_map

    def search_when_released(*args):
        assert can_start.wait(60)
        return search(*args)

    monkeypatch.setattr(relocalizer, "search_map", search_when_released)
    monkeypatch.setattr(
        localizer, "settings", localizer.settings.model_copy(update={"wait_for_search": False})
    )
    assert {localizer(frame.scan).state for frame in frames[:10]} == {"searching"}
    localizer._map_localizer.relocalizer._search.add_done_callback(lambda _: is_done.set())
    can_start.set()
    assert is_done.wait(120)
    assert_close(localizer(frames[10].scan).transform, UTM @ frames[10].pose)


def test_aliased_aisles_give_no_wrong_pose(tmp_path):
    sensor = Sensor(beams=32, columns=900, lowest=-22, highest=22, height=0.6)
    rng = np.random.default_rng(0)
    warehouse, mapping_frames = Warehouse(0, 50), []
    for warehouse.sensor_offset in (-5.4, 5.4, 0.0):
        mapping_frames += simulate_scans(warehouse, sensor, 1, range(0, 500, 25))
    localizer, errors = make_localizer(tmp_path, mapping_frames), []
    for world in (
        warehouse,
        Warehouse(5, 50),
    ):  # the second has the same racks, with different loads
        for frame in simulate_scans(world, sensor, 0.7, (7, 217, 287)):
            localizer.reset()
            fix = localizer(
                transform_scan(frame.scan, rotation := make_yaw_transform(rng.uniform(0, 7)))
            )
            if fix.transform is not None:
                errors.append(compute_pose_distance(fix.transform @ rotation, frame.pose)[0])
    assert len(errors) > 0
    assert max(errors) < 0.1
