"""The pose graph, and the GNSS fixes that constrain and georeference it."""

import numpy as np
import pytest
from pyproj import Geod
from scipy.spatial.transform import Rotation

from pt3_perception.core.context import GnssFix
from pt3_perception.core.poses import invert_transform, make_yaw_transform, scale_motion
from pt3_perception.localization.mapping.gnss_alignment import GnssTrack, KeyframeFix
from pt3_perception.localization.mapping.pose_graph import Edge, PoseGraph, make_covariance

CIRCLE = np.array(
    [
        make_yaw_transform(a) @ make_yaw_transform(0, (50, 0, 0))
        for a in np.linspace(0, 2 * np.pi, 60)
    ]
)
UP = np.array([0, 0, 1.0])


def make_drifted_graph(truth, bias, stds=(0.02, 2e-3)):
    poses, edges = [truth[0]], []
    for index in range(len(truth) - 1):
        measured = invert_transform(truth[index]) @ truth[index + 1] @ bias
        edges.append(Edge(index, index + 1, measured, make_covariance(*stds)))
        poses.append(poses[-1] @ measured)
    return PoseGraph(np.array(poses), edges)


def compute_errors(graph, truth):
    return np.linalg.norm((graph.poses[: len(truth)] - truth)[:, :3, 3], axis=1)


def test_pose_graph_distributes_loop_error():
    graph = make_drifted_graph(CIRCLE, scale_motion(make_yaw_transform(0.1, (1, 0, 2)), 1 / 60))
    assert compute_errors(graph, CIRCLE).max() > 4
    graph.add_edge(Edge(0, 59, np.eye(4), make_covariance(0.01, 1e-4), is_robust=True))
    graph.optimize()
    assert compute_errors(graph, CIRCLE).max() < 0.7
    assert compute_errors(graph, CIRCLE)[-1] < 0.05


def test_covariance_matches_sampled_drift():
    rng, truth, errors = np.random.default_rng(0), CIRCLE[:12], []
    graph = make_drifted_graph(truth, np.eye(4))
    for _ in range(600):
        pose = np.eye(4)
        for index in range(2, 11):
            step = graph.get_relative_pose(index, index + 1)
            step[:3, :3] = Rotation.from_rotvec(rng.normal(0, 2e-3, 3)).as_matrix() @ step[:3, :3]
            pose = pose @ make_yaw_transform(0, rng.normal(0, 0.02, 3)) @ step
        errors.append(pose[:3, 3])
    expected = np.cov(np.array(errors).T)
    np.testing.assert_allclose(graph.compute_covariance(2, 11)[:3, :3], expected, atol=0.004)
    assert expected.max() > 0.02


@pytest.mark.parametrize("ends", [(9, 30), (30, 9)])
def test_edge_between_components_moves_the_later_one(ends):
    def make_edge(first, second):
        measured = invert_transform(CIRCLE[first]) @ CIRCLE[second]
        return Edge(first, second, measured, make_covariance(0.02, 2e-3))

    poses = np.concatenate([CIRCLE[:20], make_yaw_transform(3, (900, 0, 9)) @ CIRCLE[20:]])
    graph = PoseGraph(poses, [make_edge(i, i + 1) for i in range(59) if i != 19])
    assert set(graph.roots) == {0, 20}
    graph.add_edge(make_edge(*ends))
    graph.optimize()
    assert set(graph.roots) == {0}
    np.testing.assert_allclose(graph.poses, CIRCLE, atol=1e-6)


def to_geodetic(position, origin):
    """Latitude, longitude and altitude of a position in east, north and up."""
    azimuth = np.degrees(np.arctan2(*position[:2]))
    longitude, latitude, _ = Geod(ellps="WGS84").fwd(
        *origin[::-1], azimuth, np.hypot(*position[:2])
    )
    return latitude, longitude, 300 + position[2]


def make_fixes(enu_poses, origin, std, antenna=(0, 0, 0)):
    rng = np.random.default_rng(0)
    positions = (enu_poses @ (*antenna, 1))[:, :3] + rng.normal(0, std, (len(enu_poses), 3))
    return [
        KeyframeFix(i, np.array(antenna), GnssFix(*to_geodetic(p, origin), np.eye(3) * std**2))
        for i, p in enumerate(positions)
    ]


@pytest.mark.parametrize("origin", [(49.0, 8.4), (-16.8, 179.9999), (78.2, 15.6)])
@pytest.mark.parametrize("has_altitude", [True, False])
def test_georeference_of_a_tilted_map_ignores_bad_fixes(origin, has_altitude):
    map_from_enu = make_yaw_transform(2, (5e5, 5e6, 30))
    map_from_enu[:3, :3] = Rotation.from_euler("xz", (0.35, 2)).as_matrix()
    fixes = make_fixes(CIRCLE, origin, 0.5, antenna=(-3, 0, 1))
    for index, fix in enumerate(fixes):
        values = vars(fix.fix) | ({} if has_altitude else {"altitude": np.nan})
        values["latitude"] += 5e-4 * (10 <= index < 20)  # multipath of 55 m
        values |= {"latitude": 0, "longitude": 0} if index < 3 else {}
        fixes[index] = fix._replace(fix=GnssFix(**values))
    poses = map_from_enu @ CIRCLE
    georeference = GnssTrack(fixes, poses).fit_georeference(poses, map_from_enu[:3, 2])
    for position in np.array([(0, 0, 0, 1), (-60, 60, 0, 1)]):
        latitude, longitude, altitude = to_geodetic(position, origin)
        actual = georeference.to_map(latitude, longitude, altitude if has_altitude else np.nan)
        error = map_from_enu[:3, :3].T @ (actual - (map_from_enu @ position)[:3])
        assert np.hypot(*error[:2]) < min(0.6, georeference.compute_std(actual))
        assert abs(error[2]) < 1.5


def test_georeference_of_a_stationary_recording_admits_its_unknown_heading():
    poses = CIRCLE[:1]
    georeference = GnssTrack(make_fixes(poses, (49, 8), 1), poses).fit_georeference(poses, UP)
    assert georeference.compute_std(poses[0, :3, 3]) == pytest.approx(1, abs=0.01)
    assert georeference.compute_std(np.add(poses[0, :3, 3], (40, 0, 0))) > 40


def test_fixes_bound_the_drift_of_a_long_drive():
    truth = np.array([make_yaw_transform(0, (x, 0, 0)) for x in range(0, 3000, 10)])
    graph = make_drifted_graph(truth, make_yaw_transform(1e-4), (0.05, 1e-3))
    track = GnssTrack(make_fixes(truth, (49, 8), 1), graph.poses)

    def compute_end_error():
        actual = track.fit_georeference(graph.poses, UP).to_map(*to_geodetic((2990, 0, 0), (49, 8)))
        return np.linalg.norm(actual - graph.poses[len(truth) - 1, :3, 3])

    assert compute_end_error() > 6
    track.constrain_graph(graph, UP)
    assert compute_end_error() < 1.5
